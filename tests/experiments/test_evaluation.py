"""A trained model acts in a study as in training, and evaluations do not change training."""

import random
from dataclasses import replace

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN
from sb3_twotimescale.experiments import tasks
from sb3_twotimescale.experiments.runs import Run
from tests.experiments.utils import make_policy_run
from tests.support import small

EPISODE_LENGTH = 5


class ConstantObservationEnv(gym.Env):
    """The observation is always 100, the reward is the action, and only action 2 is valid."""

    observation_space = gym.spaces.Box(0, 200, (1,))

    def __init__(self, is_continuous=False):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_continuous else gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        return np.float32([100]), {}

    def step(self, action):
        return np.float32([100]), float(np.sum(action)), False, False, {}

    def action_masks(self):
        return np.arange(9) == 2


class GlobalNoiseEnv(ConstantObservationEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + random.random() + np.random.random() + th.rand(()).item(), *rest


gym.register("ConstantDiscrete-v0", ConstantObservationEnv, max_episode_steps=EPISODE_LENGTH)
gym.register("ConstantBox-v0", ConstantObservationEnv, max_episode_steps=EPISODE_LENGTH, kwargs={"is_continuous": True})
gym.register("GlobalNoise-v0", GlobalNoiseEnv, max_episode_steps=EPISODE_LENGTH)


def make_model_run(model, env_id):
    """Pickle and unpickle ``model``, as sending it to a worker does."""
    return make_policy_run(cloudpickle.loads(cloudpickle.dumps(model)), env_id)


def make_normalized_env():
    env = VecNormalize(make_vec_env(lambda: gym.make("ConstantBox-v0")), training=False)
    env.obs_rms.mean[:] = 100.5
    return env


@pytest.mark.parametrize("algorithm", [TwoTimescaleA2C, A2C])
def test_loaded_model_gets_normalized_observations(algorithm, tmp_path):
    model = algorithm("MlpPolicy", make_normalized_env(), seed=0, device="cpu")
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", make_normalized_env() if algorithm is A2C else None, device="cpu")
    expected = EPISODE_LENGTH * model.predict(np.float32([-0.5]), deterministic=True)[0].item()
    [evaluation] = tasks.train(make_model_run(loaded, "ConstantBox-v0")).evaluations
    assert evaluation["returns"] == pytest.approx([expected] * 2, abs=2e-6)

    digests = tasks.check_arm(make_model_run(loaded, "ConstantBox-v0")).digests
    loaded.get_vec_normalize_env().obs_rms.mean += 1
    assert tasks.check_arm(make_model_run(loaded, "ConstantBox-v0")).digests != digests


def test_sb3_model_without_normalization_statistics_fails_check(tmp_path):
    A2C("MlpPolicy", make_normalized_env(), device="cpu").learn(5).save(tmp_path / "model")
    record = tasks.check_arm(make_model_run(A2C.load(tmp_path / "model", device="cpu"), "ConstantBox-v0"))
    assert "trained under a VecNormalize" in record.message


@pytest.mark.parametrize(
    "make_model",
    [
        lambda env: small(TwoTimescaleDQN, env, use_masking=True, engine="torch"),
        lambda env: MaskablePPO("MlpPolicy", env, seed=0, device="cpu"),
        lambda env: MaskablePPO("MlpPolicy", env, seed=0, device="cpu").policy,
    ],
)
def test_model_gets_action_masks(make_model):
    model = make_model(gym.make("ConstantDiscrete-v0"))
    [evaluation] = tasks.train(make_model_run(model, "ConstantDiscrete-v0")).evaluations
    assert evaluation["returns"] == [2 * EPISODE_LENGTH] * 2
    assert "action_masks()" in tasks.check_arm(make_model_run(model, "CartPole-v1")).message


@pytest.mark.parametrize("algo", ["dqn", "tt_dqn"])
def test_periodic_evaluations_do_not_change_training(algo):
    settings = {"learning_starts": 10, "buffer_size": 100, "exploration_final_eps": 0.5}
    run = Run(algo, "GlobalNoise-v0", 0, 60, settings, eval_episodes=2, eval_every=None, eval_deterministic=False)
    final_only = tasks.train(run)
    periodic = tasks.train(replace(run, eval_every=20))
    assert len(periodic.evaluations) == 3
    assert periodic.episodes["return"] == final_only.episodes["return"]
