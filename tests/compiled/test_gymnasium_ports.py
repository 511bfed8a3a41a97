"""The built-in compiled envs against their Gymnasium originals."""

import copy
import ctypes
import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_twotimescale import TwoTimescalePPO, make_compiled_env
from sb3_twotimescale.tabular import FiniteMDP

# Lower and upper state bounds that include terminal states, position limits and velocity limits.
STATE_BOUNDS = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Acrobot-v1": ([-3.14, -3.14, -12.5, -28], [3.14, 3.14, 12.5, 28]),
    "Pendulum-v1": ([-20, -8], [20, 8]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
TOY_TEXT_IDS = ["FrozenLake-v1", "CliffWalkingSlippery-v1", "Taxi-v4"]


def sample_actions(env, n_steps):
    env.action_space.seed(0)
    return [np.array([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(n_steps)]


def assert_rollouts_equal(env, reference, n_steps):
    np.testing.assert_allclose(env.reset(), reference.reset(), atol=1e-6)
    for actions in sample_actions(env, n_steps):
        *arrays, infos = env.step(actions)
        *expected_arrays, expected_infos = reference.step(actions)
        for actual, expected in zip(arrays, expected_arrays, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(actual, expected, atol=1e-4)
        for info, expected_info in zip(infos, expected_infos, strict=True):
            for key in ("TimeLimit.truncated", "terminal_observation"):
                assert info.get(key) == pytest.approx(expected_info.get(key), abs=1e-4)
            if "episode" in expected_info:
                for key in ("r", "l"):
                    assert info["episode"][key] == pytest.approx(expected_info["episode"][key], abs=1e-3)


@pytest.mark.parametrize("env_id", STATE_BOUNDS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_step_matches_gymnasium_from_random_states(env_id, seed):
    rng = np.random.default_rng(seed)
    original = gym.make(env_id).unwrapped
    env = make_compiled_env(env_id, 16)
    env.reset()
    low, high = STATE_BOUNDS[env_id]
    states = rng.uniform(low, high, (16, len(low)))
    env.states[:, : states.shape[1]] = states
    space = original.action_space
    actions = rng.uniform(-3, 3, (16, 1)).astype(np.float32) if space.shape else rng.integers(space.n, size=16)
    observations, rewards, dones, infos = env.step(actions)
    for i in range(16):
        original.reset()
        original.state = states[i]
        observation, reward, terminated, _, _ = original.step(actions[i])
        np.testing.assert_allclose(infos[i].get("terminal_observation", observations[i]), observation, atol=2e-6)
        assert rewards[i] == pytest.approx(reward, rel=1e-6)
        assert dones[i] == terminated


@pytest.mark.parametrize("env_id", [*STATE_BOUNDS, *TOY_TEXT_IDS])
def test_seeded_episodes_match_make_vec_env(env_id):
    options = {"env_kwargs": {"max_episode_steps": 25}}
    assert_rollouts_equal(make_compiled_env(env_id, 3, 7, **options), make_vec_env(env_id, 3, 7, **options), 120)


def test_finite_mdp_port_matches_to_env():
    rng = np.random.default_rng(0)
    available = np.column_stack([rng.random((6, 2)) < 0.6, np.ones(6, bool)])
    mdp = FiniteMDP(
        rng.dirichlet(np.ones(6), (6, 3)), costs=rng.random((6, 3)), available=available, ends=rng.random((6, 3)) / 4
    )
    env = make_compiled_env(mdp, 2, 1)
    reference = DummyVecEnv([mdp.to_env] * 2)
    reference.seed(1)
    assert_rollouts_equal(env, reference, 200)
    np.testing.assert_array_equal(env.env_method("action_masks"), reference.env_method("action_masks"))


@pytest.mark.parametrize("env_id", [*STATE_BOUNDS, *TOY_TEXT_IDS])
def test_render_matches_gymnasium(env_id):
    options = {"env_kwargs": {"render_mode": "rgb_array"}}
    env = make_compiled_env(env_id, 2, 0, **options)
    reference = make_vec_env(env_id, 2, 0, **options)
    assert_rollouts_equal(env, reference, 1)
    assert np.mean(env.render() != reference.render()) < 1e-4


def test_policy_trained_on_port_has_equal_score_on_original():
    model = TwoTimescalePPO("MlpPolicy", make_compiled_env("CartPole-v1", 4), seed=0, n_steps=128).learn(15_000)
    compiled_score, _ = evaluate_policy(model, make_compiled_env("CartPole-v1", 8, 5), 8)
    gymnasium_score, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 8, 5), 8)
    assert compiled_score == gymnasium_score > 100


def test_c_function_matches_step_wait_and_reports_full_log(tmp_path):
    env = make_compiled_env("CartPole-v1", 64, 0, monitor_dir=tmp_path)
    reference = make_compiled_env("CartPole-v1", 64, 0)
    env.reset()
    reference.reset()
    steps = env.steps
    returns = []
    status = 0
    step_function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(steps.function)
    while status == 0:
        previous_version = env.get_state_version()
        status = step_function(steps.context)
        observations, _, _, infos = reference.step(np.zeros(64))
        assert np.array_equal(observations, steps.observations)
        assert env.get_state_version() != previous_version
        returns += [info["episode"]["r"] for info in infos if "episode" in info]
    assert status == 1
    assert step_function(steps.context) < 0
    assert [episode["r"] for episode in env.pop_episodes()] == returns == load_results(tmp_path)["r"].tolist()


def test_copied_and_restored_envs_continue_like_original(tmp_path):
    env = make_compiled_env("CartPole-v1", 2, 0, monitor_dir=tmp_path)
    restored = make_compiled_env("CartPole-v1", 2)
    env.reset()
    env.set_attr("gravity", 20, indices=1)
    env.step(np.ones(2))
    restored.set_checkpoint_state(env.get_checkpoint_state())
    envs = [env, restored, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    rollouts = [[instance.step(actions)[0].tolist() for actions in sample_actions(env, 80)] for instance in envs]
    assert rollouts[1:] == [rollouts[0]] * 3
    assert restored.history.get_columns()["returns"].tolist() == load_results(tmp_path)["r"].tolist()
