"""Algorithm 2's update is held against its transcription in the tests of DQN, whose code it shares."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_twotimescale import PowerLaw, TwoTimescaleA2C, TwoTimescaleTD
from sb3_twotimescale.tabular import FiniteMDP
from tests.support import GivenBatches, Sampled, assert_same, both_engines, flat, more, small


def test_the_defaults_recover_the_exact_values_of_a_finite_mdp():
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(5), (5, 2)), rng.uniform(0, 2, (5, 2))
    states, policy = np.arange(5), np.array([0, 1, 1, 0, 1])
    exact = np.linalg.solve(np.eye(5) - 0.9 * transitions[states, policy], rewards[states, policy])
    env = FiniteMDP(transitions, rewards=rewards).to_env()
    model = TwoTimescaleTD("MlpPolicy", env, actor=lambda s: policy[s], gamma=0.9, seed=0).learn(30_000)
    np.testing.assert_allclose(model.predict_value(states), exact, rtol=0.02)
    assert model.predict_value(3).shape == ()


@both_engines
def test_it_converges_on_bairds_counterexample_where_td_0_diverges(engine):
    features = np.zeros((7, 8), np.float32)
    features[np.arange(6), np.arange(6)], features[:6, 7], features[6, 6:] = 2, 1, (1, 2)
    start, successors = np.array([1, 1, 1, 1, 1, 1, 10, 1.0]), features[[6] * 7]
    plain = start.copy()
    for _ in range(1500):
        plain += 0.3 * (0.9 * successors @ plain - features @ plain) @ features / 7
    assert np.abs(features @ plain).max() > 1e3

    settings = {"learning_rate": PowerLaw(0.5, 0.6, 1e4), "tau": PowerLaw(0.1, 0.9, 1e4), "gamma": 0.9}
    layout = {"net_arch": [], "optimizer_class": th.optim.SGD}
    env = Sampled(spaces.Box(0, 2, (8,)))
    model = small(
        TwoTimescaleTD, env, replay_buffer_class=GivenBatches, policy_kwargs=layout, engine=engine, **settings
    )
    model.policy.load_from_vector(np.tile([*start, 0], 2))
    zeros = np.zeros(7, np.float32)
    model.replay_buffer.batch = (features, zeros, successors, zeros, zeros)
    model.train(1500)
    assert np.abs(model.predict_value(features)).max() < 1e-3


@pytest.mark.parametrize("kind", [TwoTimescaleA2C, PPO])
def test_it_evaluates_a_model_reproducibly_and_leaves_it_alone(kind, tmp_path):
    actor = kind("MlpPolicy", "Pendulum-v1")
    before = flat(actor.policy.parameters())
    model = small(TwoTimescaleTD, make_vec_env("Pendulum-v1", 2), actor=actor).learn(80)
    model.save_checkpoint(tmp_path / "run")
    resumed = TwoTimescaleTD.load_checkpoint(tmp_path / "run", make_vec_env("Pendulum-v1", 2), actor=actor)
    assert_same(more(model, 80), more(resumed, 80))
    np.testing.assert_array_equal(flat(actor.policy.parameters()), before)


def test_a_loaded_model_predicts_and_asks_for_its_actor_to_learn(tmp_path):
    model = small(TwoTimescaleTD).learn(60)
    model.save(tmp_path / "values")
    loaded = TwoTimescaleTD.load(tmp_path / "values", "CartPole-v1")
    assert loaded.predict_value(np.ones(4)) == model.predict_value(np.ones(4))
    with pytest.raises(ValueError, match="`actor` is missing"):
        loaded.learn(10)


@pytest.mark.parametrize(
    ("actor", "message"),
    [(None, "missing"), (3, "must be"), (lambda _: 0, "one action for each env"), (PPO, "observation_space")],
)
def test_a_bad_actor_is_named(actor, message):
    actor = PPO("MlpPolicy", gym.make("Acrobot-v1")) if actor is PPO else actor
    with pytest.raises(ValueError, match=f"`actor`.*{message}"):
        small(TwoTimescaleTD, make_vec_env("CartPole-v1", 2), actor=actor).learn(10)


@pytest.mark.parametrize("env", [None, FiniteMDP(np.ones((1, 1, 1)), rewards=np.ones((1, 1)))])
def test_what_is_no_env_is_pointed_to_the_tabular_learner(env):
    with pytest.raises(ValueError, match=r"mdp\.to_env\(\).*TabularTD"):
        TwoTimescaleTD("MlpPolicy", env, actor=lambda observations: observations)
