import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from stable_baselines3 import A2C

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleA2C, TwoTimescaleDQN
from tests.support import At, Counter, assert_same, both_engines, dqn_and_a2c, small

forking = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork and signals")


def job(kind, folder, steps=400, save_freq=50, extra=(), **settings):
    """The same command, however often it has been run."""
    return small(kind, **settings).learn(steps, [*extra, ResumableCheckpoint(folder, save_freq, keep=2)])


def start(*args, **kwargs):
    process = multiprocessing.get_context("fork").Process(target=job, args=args, kwargs=kwargs)
    process.start()
    return process


def send(number):
    return lambda _: os.kill(os.getpid(), number)


@forking
@dqn_and_a2c
@both_engines
def test_a_run_that_is_killed_three_times_ends_like_an_unbroken_one(kind, engine, tmp_path):
    settings = {"engine": engine, "learning_rate": lambda left: 1e-2 * left}
    unbroken = small(kind, **settings).learn(400)
    for step, number, status in [(77, signal.SIGKILL, -9), (163, signal.SIGTERM, 143), (290, signal.SIGKILL, -9)]:
        process = start(kind, tmp_path, extra=[At(step, send(number))], **settings)
        process.join(60)
        assert process.exitcode == status
    assert [path.name.split("_")[2] for path in ResumableCheckpoint(tmp_path).checkpoints()] == ["213", "263"]
    for _ in range(2):  # a finished run is only restored
        assert_same(job(kind, tmp_path, **settings), unbroken)


@forking
def test_after_each_of_50_kills_the_newest_checkpoint_loads(tmp_path):
    job(TwoTimescaleDQN, tmp_path, 40)
    folder, steps, mid_save = ResumableCheckpoint(tmp_path), [40], 0
    for pause in np.random.default_rng(0).uniform(0, 0.03, 50):
        newest = folder.checkpoints()[-1]
        process = start(TwoTimescaleDQN, tmp_path, 10**6, save_freq=1)
        while process.is_alive() and folder.checkpoints()[-1] == newest:
            time.sleep(0.002)
        time.sleep(pause)
        process.kill()
        process.join()
        mid_save += any(tmp_path.glob(".*.partial"))
        steps.append(TwoTimescaleDQN.load_checkpoint(folder.checkpoints()[-1], "CartPole-v1").num_timesteps)
    assert steps == sorted(set(steps))
    assert mid_save > 5
    assert_same(job(TwoTimescaleDQN, tmp_path, steps[-1] + 40), small(TwoTimescaleDQN).learn(steps[-1] + 40))
    assert len([path for path in tmp_path.iterdir() if path.name != ".lock"]) == 2


def test_other_settings_are_refused_and_the_folder_is_kept(tmp_path):
    job(TwoTimescaleA2C, tmp_path)
    files = sorted(tmp_path.iterdir())
    with pytest.raises(ValueError, match=r"`gamma` = 0\.9.*, but this model has 0\.5"):
        job(TwoTimescaleA2C, tmp_path, gamma=0.5)
    with pytest.raises(ValueError, match="two-timescale model"):
        A2C("MlpPolicy", "CartPole-v1").learn(5, ResumableCheckpoint(tmp_path))
    assert sorted(tmp_path.iterdir()) == files
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_an_env_without_state_goes_on_from_new_episodes(tmp_path):
    job(TwoTimescaleDQN, tmp_path, 40, env=Counter())
    with pytest.warns(UserWarning, match="new episodes"):
        buffer = job(TwoTimescaleDQN, tmp_path, 80, env=Counter()).replay_buffer
    np.testing.assert_array_equal(buffer.observations[:80].ravel(), np.tile(np.arange(40), 2))
    assert buffer.timeouts[39] == 1
