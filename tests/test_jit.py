"""The kernel cache, in processes of their own on a copy of the files that it needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_twotimescale

CALLER = """
from sb3_twotimescale.loops.callee import (
    constant,
)
from sb3_twotimescale.jit import kernel

@kernel
def answer():
    return constant()
"""
CALLEE = "from sb3_twotimescale.jit import subroutine\nconstant = subroutine(lambda: {})"
REPORT = "from sb3_twotimescale.caller import answer; print(answer(), sum(answer.stats.cache_hits.values()))"


@pytest.fixture
def run(tmp_path):
    package = tmp_path / "sb3_twotimescale"
    (package / "loops").mkdir(parents=True)
    for name in ("__init__.py", "jit.py", "files.py"):
        shutil.copy(Path(sb3_twotimescale.__file__).with_name(name), package)
    (package / "caller.py").write_text(CALLER)

    def run(constant=1, before="", **variables):
        """The kernel's result, and whether it came from the cache."""
        (package / "loops" / "callee.py").write_text(CALLEE.format(constant))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""} | variables
        command = [sys.executable, "-B", "-c", f"{before}\n{REPORT}"]
        return tuple(map(int, subprocess.check_output(command, cwd=tmp_path, env=environment).split()))

    return run


def test_an_upgrade_of_a_callee_replaces_the_cached_caller(run, tmp_path):
    assert [run(1), run(1), run(2)] == [(1, 0), (1, 1), (2, 0)]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_two_kinds_of_cpu_share_a_folder(run):
    other = {"NUMBA_CPU_NAME": "generic"}
    assert [run(), run(**other), run(), run(**other)] == [(1, 0), (1, 0), (1, 1), (1, 1)]


def test_a_damaged_file_is_compiled_again(run, tmp_path):
    run()
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(file.read_bytes()[:100])
    assert [run(), run()] == [(1, 0), (1, 1)]


def test_no_folder_is_writable(run, tmp_path):
    (blocked := tmp_path / "sb3_twotimescale" / "__pycache__").touch()  # a file, since root may write to any folder
    assert run(**dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(blocked))) == (1, 0)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_the_disk_is_full(run, tmp_path):
    assert run(before="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))") == (1, 0)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
