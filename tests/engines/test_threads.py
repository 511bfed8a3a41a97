"""Multithreaded updates are bitwise equal to single-threaded ones, also in a forked process."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch as th

from sb3_twotimescale import TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleTD3
from sb3_twotimescale.engines.fused import instructions, threads
from tests.support import assert_same, more, small

pytestmark = pytest.mark.skipif(
    not threads.get_fork_addresses(), reason="torch's OpenMP library lacks the GNU interface"
)


@pytest.fixture(autouse=True)
def restore_thread_count():
    thread_count = th.get_num_threads()
    yield
    th.set_num_threads(thread_count)


@pytest.mark.parametrize(
    ("algorithm_class", "settings"),
    [
        (TwoTimescaleDQN, {"batch_size": 128, "policy_kwargs": {"net_arch": [256, 256]}}),
        (TwoTimescaleTD3, {"batch_size": 101, "policy_kwargs": {"net_arch": [301, 203]}}),
        (TwoTimescalePPO, {"n_steps": 70, "batch_size": 70, "policy_kwargs": {"net_arch": [333, 300]}}),
    ],
)
def test_weights_are_independent_of_thread_count(algorithm_class, settings):
    models = []
    for thread_count in (1, 3):
        th.set_num_threads(1)
        model = small(algorithm_class, **settings).learn(28)
        th.set_num_threads(thread_count)
        models.append(more(model, 20))
        opcodes = model._update_runner().program.code[:, instructions.OPCODE]
        assert (instructions.FORK in opcodes) == (thread_count > 1)
    assert_same(*models)


FORK_SCRIPT = """
import multiprocessing, torch
from tests.support import TwoTimescaleDQN, more, small, weights
torch.set_num_threads(2)
model = small(TwoTimescaleDQN, batch_size=128, policy_kwargs={"net_arch": [256, 256]}).learn(40)
def continue_training(_):
    return weights(more(model, 40))
with multiprocessing.get_context("fork").Pool(1) as pool:
    (child_weights,) = pool.map(continue_training, [0])
    assert (child_weights == continue_training(0)).all()
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_training_after_fork_matches_parent():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], check=True, timeout=120, cwd=Path(__file__).parents[2])
