"""Several `learn` calls of one script that share a checkpoint directory."""

from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleA2C, TwoTimescaleDQN
from tests.callbacks.test_job_logs import raise_interrupt
from tests.support import At, assert_same, small


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_script(directory, algorithm, reset, shares_callback=True, interrupted_call=None, first_stop=None):
    """Make three calls, and return the weights, timestep and Monitor rows after each."""
    model = small(algorithm, make_vec_env("CartPole-v1", seed=0, monitor_dir=directory))
    callback = ResumableCheckpoint(directory, 30, keep=1)
    results = []
    for call_index in range(3):
        start = 0 if reset else model.num_timesteps
        callbacks = [callback if shares_callback else ResumableCheckpoint(directory, 30, keep=1)]
        if call_index == interrupted_call:
            callbacks.append(At(start + 45, raise_interrupt))
        if call_index == 0:
            callbacks.append(At(first_stop, lambda _: False))
        model.learn(60, callbacks, reset_num_timesteps=reset)
        episode_lengths = load_results(directory)["l"].tolist()
        results.append((model.policy.parameters_to_vector(), model.num_timesteps, episode_lengths))
        model.gamma -= 0.1
    return results


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (TwoTimescaleDQN, {"reset": False}),
        (TwoTimescaleA2C, {"reset": True, "shares_callback": False}),
    ],
)
def test_script_interrupted_in_each_call_matches_uninterrupted_run(algorithm, options):
    expected = run_script("expected", algorithm, **options)
    assert not np.array_equal(expected[0][0], expected[1][0])
    for call_index in range(3):
        with pytest.raises(KeyboardInterrupt):
            run_script("resumed", algorithm, interrupted_call=call_index, **options)
    for _ in range(2):
        np.testing.assert_equal(run_script("resumed", algorithm, **options), expected)


@pytest.mark.parametrize("algorithm", [TwoTimescaleDQN, TwoTimescaleA2C])
def test_call_that_a_callback_stopped_is_not_continued_once_it_has_a_successor(algorithm):
    expected = run_script("expected", algorithm, reset=False, first_stop=44)
    with pytest.raises(KeyboardInterrupt):
        run_script("resumed", algorithm, reset=False, interrupted_call=1, first_stop=44)
    np.testing.assert_equal(run_script("resumed", algorithm, reset=False, first_stop=44), expected)


def test_changed_or_missing_earlier_call_is_refused_and_latest_checkpoint_continues():
    model = small(TwoTimescaleA2C).learn(20, ResumableCheckpoint("job"))
    model.learn(20, ResumableCheckpoint("job"), reset_num_timesteps=False)
    with pytest.raises(ValueError, match="this call has total_timesteps=30"):
        small(TwoTimescaleA2C).learn(30, ResumableCheckpoint("job"))
    Path("job/learn_1_total_20.zip").unlink()
    with pytest.raises(ValueError, match="call 2 of its script, and call 1 left no final checkpoint"):
        small(TwoTimescaleA2C).learn(20, ResumableCheckpoint("job"))
    callback = ResumableCheckpoint("job")
    loaded = TwoTimescaleA2C.load_checkpoint(callback.checkpoints()[-1], "CartPole-v1", device="cpu")
    assert_same(loaded.learn(20, callback, reset_num_timesteps=False), small(TwoTimescaleA2C).learn(60))


def test_callback_shared_by_two_models_is_refused():
    callback = ResumableCheckpoint("job")
    small(TwoTimescaleA2C, seed=None).learn(20, callback)
    with pytest.raises(ValueError, match="finished the job of another model"):
        small(TwoTimescaleA2C, seed=None).learn(20, callback)


def test_later_call_keeps_its_tensorboard_points():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator

    def read_steps_after_script():
        model = small(TwoTimescaleA2C, tensorboard_log="logs")
        for reset in (True, False):
            model.learn(20, ResumableCheckpoint("job"), log_interval=1, reset_num_timesteps=reset)
        [run_directory] = Path("logs").iterdir()
        return [point.step for point in reader(str(run_directory)).Reload().Scalars("time/fps")]

    assert read_steps_after_script() == read_steps_after_script() == list(range(5, 41, 5))
