"""Settings for every test: one thread, a fresh kernel cache, seeded properties, and nothing sent anywhere."""

import atexit
import gc
import os
import shutil
import signal
import tempfile
import warnings

import pytest
from hypothesis import Phase, settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy", MPLBACKEND="agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")
if "NUMBA_CACHE_DIR" not in os.environ:  # numba misses edits to a callee in another file
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(prefix="numba-")
    atexit.register(shutil.rmtree, os.environ["NUMBA_CACHE_DIR"], ignore_errors=True)

gc.set_threshold(100_000)  # among all of torch's and numba's objects, frequent collections are slow

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell's background job ignores SIGINT, and the tests of Ctrl-C would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def open_files_are_no_error():
    """SB3 leaves its log files to the collector, which may close them during any later test that forbids warnings."""
    warnings.simplefilter("ignore", ResourceWarning)
