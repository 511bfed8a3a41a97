"""Files of format 1 open whole, act as they did, and go on training."""

import json
import shutil

import numpy as np
import pytest
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleDQN
from tests.common.format_1_runs import FIXTURES, RUNS, behaviour, outputs, pickled_layout_job
from tests.support import assert_same, dqn_and_a2c, more, small

EXPECTED = json.loads((FIXTURES / "format_1_runs.json").read_text())


def assert_behaves(model, name):
    for key, value in behaviour(model).items():
        np.testing.assert_allclose(value, EXPECTED[name][key], rtol=1e-5, atol=1e-6, err_msg=key)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_acts_as_before_and_survives_the_new_format(name, tmp_path):
    kind, make_env, _ = RUNS[name]
    model = kind.load_checkpoint(FIXTURES / f"format_1_{name}.zip", make_env(), device="cpu")
    assert_behaves(model, name)
    model.save_checkpoint(tmp_path / "new")
    again = kind.load_checkpoint(tmp_path / "new", make_env(), device="cpu")
    assert_behaves(again, name)
    updates = model._n_updates
    assert_same(more(model, 94), more(again, 94))
    assert (model.num_timesteps, model._n_updates > updates) == (160, True)


def test_the_newest_checkpoint_of_a_folder(tmp_path):
    newest = ResumableCheckpoint(shutil.copytree(FIXTURES / "format_1_folder", tmp_path / "job")).checkpoints()[-1]
    assert_behaves(TwoTimescaleDQN.load_checkpoint(newest, "CartPole-v1", device="cpu"), "folder")


@dqn_and_a2c
def test_a_job_whose_layout_is_a_pickle_resumes_with_the_defaults_that_it_began_with(kind, tmp_path):
    name = f"pickled_layout_{kind.__name__}"
    folder = shutil.copytree(FIXTURES / f"format_1_{name}", tmp_path / "job")
    assert_behaves(pickled_layout_job(kind, folder, 40), name)
    for steps in (80, 120):
        assert pickled_layout_job(kind, folder, steps).num_timesteps == steps


def test_a_policy_that_was_saved_alone():
    policy = DQNPolicy.load(FIXTURES / "format_1_policy.pth", "cpu")
    np.testing.assert_allclose(outputs(policy), EXPECTED["scaled"]["outputs"], atol=1e-6)


def test_a_pickled_frame_buffer():
    model = small(TwoTimescaleDQN, RUNS["frames"][1](), buffer_size=50)
    model.load_replay_buffer(FIXTURES / "format_1_frames.pkl")
    assert model.replay_buffer.frames.sum() == EXPECTED["stacks"]
    assert model.learn(40)._n_updates > 0
