"""A model with trained weights acts on them from its first step, also with a saved VecNormalize."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy

from sb3_twotimescale import (
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleSAC,
    TwoTimescaleTD,
    TwoTimescaleTD3,
    evaluate_policy,
)
from tests.support import SMALL, more, small, task

OBSERVATIONS = np.random.default_rng(0).normal(0, 0.1, (300, 4)).astype(np.float32)
STOCK_CLASSES = {TwoTimescaleDQN: DQN, TwoTimescaleSAC: SAC, TwoTimescaleTD3: TD3}
WITHOUT_UPDATES = {"gradient_steps": 0, "buffer_size": 1_000, "seed": 0}


def predict_actions(model, observations=OBSERVATIONS):
    return model.predict(observations, deterministic=True)[0]


def compute_random_share(model):
    """The share of the stored actions that are far from the deterministic ones."""
    buffer = model.replay_buffer
    actions = buffer.actions[: buffer.pos, 0, 0]
    expected = model.policy._predict(th.as_tensor(buffer.observations[: buffer.pos, 0]), deterministic=True)
    return np.mean(np.abs(actions - expected.detach().numpy().ravel()) > 0.45)


@pytest.fixture(scope="module")
def stock_models():
    models = {}
    for cls, stock_cls in STOCK_CLASSES.items():
        options = {"learning_rate": 0.02, "learning_starts": 80, "train_freq": 2, "batch_size": 8, "buffer_size": 200}
        models[cls] = stock_cls("MlpPolicy", task(cls), policy_kwargs={"net_arch": [8]}, seed=0, **options).learn(100)
    log_std = models[TwoTimescaleSAC].actor.log_std
    log_std.weight.data.zero_()
    log_std.bias.data.fill_(-5)
    return models


@pytest.mark.parametrize("cls", STOCK_CLASSES)
@pytest.mark.parametrize("method", ["from_stock", "set_parameters", "load_state_dict"])
def test_given_weights_act_from_the_first_step(cls, method, stock_models, tmp_path):
    stock = stock_models[cls]
    stock.save(tmp_path / "stock")
    model = cls("MlpPolicy", task(cls), policy_kwargs={"net_arch": [8]}, **WITHOUT_UPDATES)
    if method == "from_stock":
        model = cls.from_stock(tmp_path / "stock", task(cls), **WITHOUT_UPDATES)
    elif method == "set_parameters":
        model.set_parameters(tmp_path / "stock")
    else:
        model.policy.load_state_dict(stock.policy.state_dict())
    assert compute_random_share(model.learn(150)) < 0.07
    model.save(tmp_path / "model")
    assert compute_random_share(cls.load(tmp_path / "model", task(cls)).learn(150)) < 0.07


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescaleTD3])
@pytest.mark.parametrize("settings", [{"exploration_steps": 10_000}, {"preset": "sb3", "learning_starts": 500}])
def test_requested_exploration_applies_to_given_weights(cls, settings, stock_models):
    model = cls("MlpPolicy", task(cls), policy_kwargs={"net_arch": [8]}, **WITHOUT_UPDATES | settings)
    model.set_parameters(stock_models[cls].get_parameters())
    assert compute_random_share(model.learn(400)) > 0.2


@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_that_are_loaded_after_updates_end_exploration(is_loaded, stock_models):
    model = small(TwoTimescaleDQN, learning_rate=0.02).learn(60)
    if is_loaded:
        model.q_net.load_state_dict(stock_models[TwoTimescaleDQN].q_net.state_dict())
    assert (more(model, 10).exploration_rate == model.exploration_final_eps) == is_loaded


def test_weights_of_an_untrained_model_do_not_end_exploration():
    model = TwoTimescaleDQN("MlpPolicy", "CartPole-v1", **WITHOUT_UPDATES)
    model.set_parameters(TwoTimescaleDQN("MlpPolicy", "CartPole-v1", buffer_size=10, seed=1).get_parameters())
    assert model.learn(600).exploration_rate > 0.9


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescaleQRDQN])
def test_predict_uses_the_final_epsilon_after_learn(cls):
    model = small(cls).learn(60)
    assert model.exploration_rate > 0.99
    assert np.mean(model.predict(OBSERVATIONS)[0] != predict_actions(model)) < 0.06
    assert model.to_stock().exploration_rate == model.exploration_final_eps
    model.exploration_rate = 1.0
    assert np.mean(model.predict(OBSERVATIONS)[0] != predict_actions(model)) > 0.4


@pytest.mark.parametrize("cls", [cls for cls in SMALL if cls is not TwoTimescaleTD])
@pytest.mark.parametrize("normalizes", [False, True])
def test_from_stock_reads_the_output_of_to_stock(cls, normalizes, tmp_path):
    env = make_vec_env(task(cls))
    model = small(cls, VecNormalize(env, clip_obs=2.0) if normalizes else env).learn(60)
    stock = model.to_stock()
    stock.save(tmp_path / "stock")
    loaded = cls.from_stock(tmp_path / "stock", task(cls))
    inputs = loaded.get_vec_normalize_env().normalize_obs(OBSERVATIONS) if normalizes else OBSERVATIONS
    np.testing.assert_allclose(predict_actions(loaded, inputs), predict_actions(stock), atol=1e-4)
    if cls is TwoTimescaleSAC:
        th.testing.assert_close(loaded.entropy_coefficient(), model.entropy_coefficient())


@pytest.mark.parametrize(
    ("cls", "stock_policy"),
    [
        (TwoTimescaleDQN, DQNPolicy),
        (TwoTimescaleQRDQN, QRDQNPolicy),
        (TwoTimescaleA2C, ActorCriticPolicy),
        (TwoTimescaleSAC, SACPolicy),
    ],
)
def test_saved_policy_loads_with_the_stock_class(cls, stock_policy, tmp_path):
    model = small(cls, learning_rate=0.02).learn(100)
    model.policy.save(tmp_path / "policy")
    loaded = stock_policy.load(tmp_path / "policy", "cpu")
    np.testing.assert_allclose(predict_actions(loaded), predict_actions(model), atol=1e-5)
    if cls is TwoTimescaleA2C:
        th.testing.assert_close(*(x.predict_values(th.as_tensor(OBSERVATIONS)) for x in (loaded, model.policy)))


@pytest.fixture
def normalized_model(tmp_path):
    """A model that was loaded without an env. Its statistics are far from the identity, and frozen."""
    env = VecNormalize(make_vec_env("SmoothCartPole-v0", seed=0))
    small(TwoTimescalePPO, env, policy_kwargs={"ortho_init": False}).learn(100)
    env.training = False
    small(TwoTimescalePPO, env, policy_kwargs={"ortho_init": False}).save(tmp_path / "model")
    return TwoTimescalePPO.load(tmp_path / "model")


@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env])
def test_set_env_keeps_the_saved_statistics(normalized_model, wrap):
    expected = normalized_model.get_vec_normalize_env().obs_rms.var
    normalized_model.set_env(wrap(make_vec_env("SmoothCartPole-v0")))
    np.testing.assert_array_equal(normalized_model.get_env().obs_rms.var, expected)


def test_evaluate_policy_applies_the_saved_statistics(normalized_model):
    actual, expected = (
        evaluate_policy(model, make_vec_env("SmoothCartPole-v0", seed=1), 5, return_episode_rewards=True)
        for model in (normalized_model, normalized_model.to_stock())
    )
    assert actual == expected


@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env])
def test_td_actor_gets_its_own_normalization(normalized_model, wrap):
    observations, actions = [], []

    class Recorder(gym.Wrapper):
        def step(self, action):
            observations.append(np.float32(self.unwrapped.state))
            actions.append(action)
            return super().step(action)

    env = wrap(make_vec_env("SmoothCartPole-v0", wrapper_class=Recorder))
    more(small(TwoTimescaleTD, env, actor=normalized_model, deterministic=True), 30)
    np.testing.assert_allclose(actions, predict_actions(normalized_model.to_stock(), np.array(observations)), atol=1e-4)


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescaleSAC])
def test_vec_normalize_under_frame_stack_stores_what_the_policy_saw(cls):
    env = VecFrameStack(VecNormalize(make_vec_env(task(cls))), 2)
    model = small(cls, env).learn(40)
    np.testing.assert_array_equal(model.replay_buffer.next_observations[39], env.stacked_obs.stacked_obs)
    assert model._n_updates > 0
