"""Buffers hold and return the data that they were given, whatever the envs and callbacks do."""

import random
import threading

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor
from torch.distributions import Distribution

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO
from tests.support import GivenBatches, Sampled, assert_same, both_engines, more, random_batch, small

on_policy_classes = pytest.mark.parametrize("cls", [TwoTimescaleA2C, TwoTimescalePPO])


def sample_for_update(model, size):
    with model._training():
        return model._plan.buffer(model.replay_buffer).sample(size, model.gamma)


@pytest.mark.parametrize("sample", [sample_for_update, lambda model, size: model.replay_buffer.sample(size)])
@pytest.mark.parametrize("variant", ["default", "prioritized", "frames"])
def test_n_step_returns_continue_only_between_contiguous_rows(variant, sample):
    """State s leads to s + 1 with the reward 1. Each env's rows are runs of 1 to 3 states, in shuffled order."""
    env = make_vec_env(lambda: Sampled(spaces.Box(0, 255, (1, 2, 2), np.float32)), 2)
    env = VecFrameStack(env, 2, "first") if variant == "frames" else env
    model = small(TwoTimescaleDQN, env, n_steps=4, gamma=1, prioritized_replay=variant == "prioritized")
    runs = [[10], [20, 21], [30, 31, 32], [40], [50, 51]]
    for states in zip(*(np.concatenate(order) for order in (runs, runs[::-1])), strict=True):
        observations = np.float32(states).reshape(2, 1, 1, 1) * np.ones(env.observation_space.shape, np.float32)
        model.replay_buffer.add(observations, observations + 1, np.zeros(2), np.ones(2), np.zeros(2), [{}, {}])
    batch = sample(model, 300)
    starts, ends = (np.asarray(x)[:, 0, 0, 0] for x in (batch.observations, batch.next_observations))
    run_ends = {state: run[-1] + 1 for run in runs for state in run}
    np.testing.assert_array_equal(ends, [run_ends[start] for start in starts])
    np.testing.assert_array_equal(np.asarray(batch.rewards)[:, 0], ends - starts)
    assert not np.asarray(batch.dones).any()
    assert not model.replay_buffer.timeouts.any()


class ArrayKeeper(BaseCallback):
    """Keeps a view of the rollout's rewards, and a copy, from the rollout that has ``timestep``."""

    def __init__(self, timestep):
        super().__init__()
        self.timestep = timestep

    def _on_step(self):
        if self.num_timesteps == self.timestep:
            self.view = self.model.rollout_buffer.rewards[:2]
            self.copy = self.view.copy()
        return True


@on_policy_classes
@both_engines
@pytest.mark.parametrize("timestep", [3, 63, 80])
def test_rollout_array_that_a_callback_keeps_is_not_overwritten(cls, engine, timestep):
    keeper = ArrayKeeper(timestep)
    model = small(cls, Sampled(), engine=engine).learn(140, keeper)
    np.testing.assert_array_equal(keeper.view, keeper.copy)
    assert_same(model, small(cls, Sampled(), engine=engine).learn(140))


@on_policy_classes
def test_rollout_array_is_not_overwritten_by_the_next_learn(cls):
    model = small(cls, Sampled()).learn(40)
    rewards = model.rollout_buffer.rewards
    expected = rewards.copy()
    more(model, 40)
    np.testing.assert_array_equal(rewards, expected)


@on_policy_classes
@both_engines
def test_advantages_may_have_a_trailing_axis(cls, engine):
    class AxisAdder(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            buffer = self.model.rollout_buffer
            buffer.advantages, buffer.returns = buffer.advantages[..., None], buffer.returns[..., None]

    assert_same(*(small(cls, make_vec_env("CartPole-v1", 2), engine=engine).learn(80, x) for x in (AxisAdder(), None)))


class DuckTypedVecEnv:
    """It has no ``unwrapped``, a ``buf_obs`` of its own, and time limits without a terminal observation."""

    num_envs, render_mode = 2, None
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self):
        self.buf_obs, self.step_count = np.zeros((2, 1), np.float32), 0
        return self.buf_obs

    def seed(self, seed):
        pass

    def step_async(self, actions):
        self.step_count += 1

    def step_wait(self):
        self.buf_obs[:, 0] = np.sin([self.step_count, 2 * self.step_count])
        dones = self.step_count % np.array([3, 5]) == 0
        return self.buf_obs, np.ones(2, np.float32), dones, [{"TimeLimit.truncated": done} for done in dones]


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescalePPO])
def test_both_loops_store_the_same_from_a_third_party_vec_env(cls):
    stepwise_cls = type("Stepwise", (cls,), {"_update_info_buffer": lambda *args: None})
    compiled, stepwise = (small(each, VecMonitor(DuckTypedVecEnv())).learn(120) for each in (cls, stepwise_cls))
    assert "Loop: compiled" in compiled.explain()
    assert "Loop: step by step" in stepwise.explain()
    assert_same(compiled, stepwise)


def test_models_in_threads_restore_the_global_state():
    def get_global_state():
        numpy_key = np.random.get_state()[1].tolist()
        return random.getstate(), numpy_key, th.get_rng_state().tolist(), Distribution._validate_args

    models = [small(TwoTimescaleDQN, replay_buffer_class=GivenBatches) for _ in range(2)]
    for model in models:
        model.replay_buffer.batch = random_batch(np.random.default_rng(0), 8, 4, 2)
    first_started, second_started = threading.Event(), threading.Event()
    expected = get_global_state()

    def wait_in_first(*_):
        first_started.set()
        return second_started.wait(60)

    def wait_in_second(*_):  # so that the models end in the order in which they started
        second_started.set()
        if models[1].num_timesteps == 60:
            thread.join(60)
        return True

    thread = threading.Thread(target=models[0].learn, args=(60, wait_in_first))
    thread.start()
    first_started.wait(60)
    models[1].learn(60, wait_in_second)
    assert [model._n_updates for model in models] == [10, 10]
    assert get_global_state() == expected
