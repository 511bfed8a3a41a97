"""Small envs and models for the tests of the neural algorithms."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_twotimescale import (
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleSAC,
    TwoTimescaleTD,
    TwoTimescaleTD3,
)

SMALL_REPLAY = {"learning_starts": 20, "batch_size": 8, "buffer_size": 1000, "train_freq": 4}
SMALL = {
    TwoTimescaleDQN: SMALL_REPLAY,
    TwoTimescaleQRDQN: SMALL_REPLAY,
    TwoTimescaleTD: SMALL_REPLAY,
    TwoTimescaleSAC: SMALL_REPLAY | {"exploration_steps": 60},
    TwoTimescaleTD3: SMALL_REPLAY | {"exploration_steps": 60},
    TwoTimescaleA2C: {"n_steps": 5},
    TwoTimescalePPO: {"n_steps": 20, "batch_size": 10, "n_epochs": 2},
}
CONTINUOUS = (TwoTimescaleSAC, TwoTimescaleTD3)
sac_and_td3 = pytest.mark.parametrize("kind", CONTINUOUS)
both_engines = pytest.mark.parametrize("engine", ["fused", "torch"])
every_class = pytest.mark.parametrize("kind", SMALL)
dqn_and_a2c = pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C])


def random_actor(observations):
    return np.random.randint(
        2, size=len(next(iter(observations.values())) if type(observations) is dict else observations)
    )


def unsaved(kind):
    """What a file doesn't hold."""
    return {"actor": random_actor} if kind is TwoTimescaleTD else {}


class SmoothCartPole(CartPoleEnv):
    """CartPole with a force of any strength, so that all classes meet the same observations."""

    def __init__(self, render_mode=None):
        super().__init__()
        self.action_space = spaces.Box(-2, 2, (1,))

    def step(self, action):
        assert self.action_space.contains(action)
        smooth, self.action_space, self.force_mag = self.action_space, spaces.Discrete(2), 5 * float(action[0])
        result, self.action_space = super().step(1), smooth
        return result

    def get_checkpoint_state(self):
        return {"state": np.array(self.state), "beyond": self.steps_beyond_terminated}

    def set_checkpoint_state(self, state):
        self.state, self.steps_beyond_terminated = state["state"], state["beyond"]


gym.register("SmoothCartPole-v0", SmoothCartPole, max_episode_steps=500)


def task(kind):
    return "SmoothCartPole-v0" if issubclass(kind, CONTINUOUS) else "CartPole-v1"


def actions_for(kind, discrete=None):
    return spaces.Box(-0.5, 2, (2,)) if issubclass(kind, CONTINUOUS) else discrete or spaces.Discrete(2)


def small(kind, env=None, policy="MlpPolicy", **settings):
    base = next(known for known in SMALL if issubclass(kind, known))
    layout = {"policy_kwargs": {"net_arch": [8]} | settings.pop("policy_kwargs", {})}
    return kind(
        policy,
        task(kind) if env is None else env,
        **{"seed": 0, "device": "cpu"} | SMALL[base] | unsaved(base) | layout | settings,
    )


def more(model, steps, callback=None):
    return model.learn(steps, callback, reset_num_timesteps=False)


def weights(model):
    return flat(model.policy.parameters())


def flat(parameters):
    return th.cat([parameter.detach().flatten() for parameter in parameters]).numpy()


def assert_same(first, second):
    np.testing.assert_array_equal(weights(first), weights(second))


class At(BaseCallback):
    """Calls ``action(model)`` at one timestep, and stops training if that returns False."""

    def __init__(self, timestep, action):
        super().__init__()
        self.timestep, self.action = timestep, action

    def _on_step(self):
        return self.num_timesteps != self.timestep or self.action(self.model) is not False


class OneState(gym.Env):
    """One state that never ends, and a noisy reward for each action."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, rewards, noise=0.0, action_space=None):
        self.rewards, self.noise, self.action_space = rewards, noise, action_space or spaces.Discrete(len(rewards))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        action = int(action[0] > 0) if np.ndim(action) else action
        return np.zeros(1, np.float32), self.rewards[action] + self.noise * self.np_random.normal(), False, False, {}


class Sampled(gym.Env):
    """Random observations from any space, in episodes of 7 steps. It checks and keeps the actions that it gets."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,))
        self.action_space, self.actions = action_space or spaces.Discrete(2), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        self.actions.append(action)
        return self.observation_space.sample(), self.np_random.normal(), False, len(self.actions) % 7 == 0, {}


class Counter(gym.Env):
    """Observes its step within the episode and pays 1, so a transition that never happened shows."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.array([self.count], np.float32), 1.0, False, False, {}


class GivenBatches(ReplayBuffer):
    """Returns ``self.batch``: observations, actions, next observations, dones and rewards."""

    def sample(self, batch_size, env=None):
        observations, actions, next_observations, dones, rewards = map(th.as_tensor, self.batch)
        return ReplayBufferSamples(observations, actions[:, None], next_observations, dones[:, None], rewards[:, None])


def random_batch(rng, size, n_inputs, n_actions):
    observations, next_observations = rng.normal(size=(2, size, n_inputs)).astype(np.float32)
    dones, rewards = (rng.random(size) < 0.2).astype(np.float32), rng.normal(size=size).astype(np.float32)
    return observations, rng.integers(n_actions, size=size), next_observations, dones, rewards


def zero_weights(model):
    model.policy.load_state_dict({name: 0 * value for name, value in model.policy.state_dict().items()})
    return model


def count_warnings(caught):
    """Their number, without those for files that the collector happened to close meanwhile."""
    return sum(warning.category is not ResourceWarning for warning in caught)
