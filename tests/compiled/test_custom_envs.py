"""User-defined `CompilableEnv`s: compiled and Python runs are equal, and errors name their cause."""

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env

from examples.inventory import make_inventory
from sb3_twotimescale import CompilableEnv, DivergenceError, make_compiled_env
from tests.compiled.test_gymnasium_ports import assert_rollouts_equal

GAIN = 1.0


def reset(state, params, rng):
    state[0] = rng.random()


def make_env_with_step(step):
    return make_compiled_env(CompilableEnv(reset, step, Box(-9, 9, (1,)), Discrete(2)))


def test_compiled_inventory_example_matches_python_env():
    check_env(make_inventory())
    env = make_compiled_env("Inventory-v1", 2, 3)
    reference = make_vec_env("Inventory-v1", 2, 3)
    assert_rollouts_equal(env, reference, 130)
    np.testing.assert_array_equal(env.env_method("action_masks"), reference.env_method("action_masks"))
    model = MaskablePPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(128)
    assert len(model.ep_info_buffer) == 2


def test_integer_parameter_rejects_fractional_value():
    env = CompilableEnv(reset, lambda *_: (0.0, False), Box(-9, 9, (1,)), Discrete(2), params={"gain": 1})
    with pytest.raises(ValueError, match="`gain` is int64"):
        env.reset(options={"gain": 0.5})


def test_multi_binary_and_multi_discrete_spaces():
    def step(state, action, params, rng):
        state[0] = np.sum(params.weights[1] * action) % 4
        return state[0], state[0] == 3

    def observe(state, observation, params):
        observation[int(state[0])] = 1

    def make_env():
        options = {"params": {"weights": [[0, 0], [1, 2]]}, "observe": observe, "max_episode_steps": 4}
        return CompilableEnv(reset, step, MultiBinary(4), MultiDiscrete([2, 3]), **options)

    assert_rollouts_equal(make_compiled_env(make_env, 2, 0), make_vec_env(make_env, 2, 0), 40)


def test_new_env_uses_modified_global(monkeypatch):
    def step(state, action, params, rng):
        return GAIN, False

    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        env = make_env_with_step(step)
        env.reset()
        assert env.step([0])[1] == gain


@numba.njit
def write_out_of_bounds(state):
    state[10**9] = 1


def step_with_errors(state, action, params, rng):
    if state[0] == 1:
        write_out_of_bounds(state)
    if state[0] == 2:
        raise KeyError("user error")
    return 1 / (state[0] - 3), False


@pytest.mark.parametrize(
    ("state", "action", "error", "message"),
    [
        (1, 0, IndexError, "`step` of env 0 used an out-of-bounds index"),
        (2, 0, RuntimeError, "KeyError.*user error"),
        (3, 0, DivergenceError, "reward inf"),
        (1e300, 0, DivergenceError, "has the observation .inf"),
        (0, 2, ValueError, "not in Discrete"),
    ],
)
def test_step_error_names_cause_and_reset_recovers(state, action, error, message):
    env = make_env_with_step(step_with_errors)
    env.reset()
    env.states[0] = state
    with pytest.raises(error, match=message):
        env.step([action])
    env.reset()
    assert env.step([0])[1] < 0


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, action, params, rng: (params.missing, False), "numba can't compile the env's `step"),
        (lambda state, action, params, rng: 1.0, "must return"),
        (lambda state, action: (1.0, False), "must be `step.state, action, params, rng"),
        (lambda state, action, params, rng: (np.random.rand(), False), "global random generator"),
    ],
)
def test_uncompilable_step_raises_type_error(step, message):
    with pytest.raises(TypeError, match=message):
        make_env_with_step(step)


def test_unsupported_wrapper_env_and_step_before_reset_raise():
    with pytest.raises(ValueError, match="wrapper ClipReward"):
        make_compiled_env(gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 1))
    with pytest.raises(ValueError, match="no compiled implementation"):
        make_compiled_env("Blackjack-v1")
    with pytest.raises(RuntimeError, match="Call `reset`"):
        make_compiled_env("CartPole-v1").step([0])
