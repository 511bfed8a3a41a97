"""The preset "sb3" against the stock classes: the same settings, and from the same data the same updates."""

import copy
import inspect
import re

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3.common.env_util import make_vec_env

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleQRDQN, TwoTimescaleTD
from tests.support import both_engines, every_class, small, weights

WITH_STOCK = [TwoTimescaleDQN, TwoTimescaleQRDQN, TwoTimescaleA2C, TwoTimescalePPO]


def pair(kind, env, engine="auto", **settings):
    settings |= {"seed": 0, "device": "cpu"}
    ours = kind("MlpPolicy", make_vec_env(env, 2), preset="sb3", engine=engine, **settings)
    return ours, kind.STOCK_CLASS("MlpPolicy", make_vec_env(env, 2), **settings)


@pytest.mark.parametrize("kind", WITH_STOCK)
def test_it_has_the_stock_settings_and_networks(kind):
    ours, stock = pair(kind, "MountainCar-v0")
    for name in inspect.signature(kind.STOCK_CLASS).parameters.keys() & ours.get_settings().keys() & vars(stock).keys():
        own, theirs = getattr(ours, name), getattr(stock, name)
        assert name.endswith("buffer_class") or own == theirs or repr(own) == repr(theirs), name
    assert str(ours.policy) == str(stock.policy)
    assert ours.policy.optimizer.defaults == stock.policy.optimizer.defaults
    np.testing.assert_array_equal(weights(ours), weights(stock))


def assert_same_update(ours, stock):
    np.testing.assert_allclose(weights(ours), weights(stock), atol=3e-6)
    assert ours._n_updates == stock._n_updates
    for key, value in stock.logger.name_to_value.items():
        if key.startswith("train/"):
            assert ours.logger.name_to_value[key] == pytest.approx(value, rel=1e-3, abs=1e-6), key


@both_engines
@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleQRDQN])
@pytest.mark.parametrize("options", [{}, {"n_steps": 3, "max_grad_norm": 0.05, "tau": 0.5}])
def test_q_learning_makes_the_stock_updates(kind, options, engine):
    layout = {"policy_kwargs": {"n_quantiles": 21}} if kind.STOCK_CLASS is QRDQN else {}
    ours, stock = pair(kind, "CartPole-v1", engine, target_update_interval=10, learning_starts=999, **options, **layout)
    stock._setup_learn(100)
    stock.replay_buffer, stream = ours.learn(100).replay_buffer, copy.deepcopy(ours._stream)
    stock._n_calls = ours._n_calls
    for _ in range(20):
        ours.train(1)
        stream.sampling(stock.train, 1, 32)
        assert_same_update(ours, stock)
        for model in (ours, stock):
            model._on_step()


PPO_OPTIONS = {"n_steps": 50, "batch_size": 32, "n_epochs": 4, "clip_range": 0.01, "ent_coef": 0.1}


@both_engines
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TwoTimescaleA2C, {}),
        (TwoTimescaleA2C, {"normalize_advantage": True, "ent_coef": 0.1, "gae_lambda": 0.9}),
        (TwoTimescalePPO, PPO_OPTIONS | {"clip_range_vf": 0.01}),
        (TwoTimescalePPO, PPO_OPTIONS | {"target_kl": 3e-6}),
    ],
)
def test_actor_critics_make_the_stock_updates(kind, options, env, engine):
    ours, stock = pair(kind, env, engine, **options)
    callback, _ = (model._setup_learn(1000)[1] for model in (ours, stock))
    for _ in range(3):
        ours.collect_rollouts(ours.env, callback, ours.rollout_buffer, ours.n_steps)
        stock.rollout_buffer, stream = copy.deepcopy(ours.rollout_buffer), copy.deepcopy(ours._stream)
        last_values = stock.policy.predict_values(th.as_tensor(ours._last_obs)).detach()
        stock.rollout_buffer.compute_returns_and_advantage(last_values, ours._last_episode_starts)
        ours.train()
        stream.sampling(stock.train)
        assert_same_update(ours, stock)
    assert ours._run.n_gradient_steps > 0
    assert "target_kl" not in options or ours._n_updates < 12


def test_a_given_argument_wins_and_is_saved(tmp_path):
    small(TwoTimescaleDQN, preset="sb3", double_q=True, max_grad_norm=None, projection_radius="auto").save(
        tmp_path / "m"
    )
    model = TwoTimescaleDQN.load(tmp_path / "m", preset="sb3")
    assert (model.double_q, model.max_grad_norm, model.projection_radius, model.loss) == (True, None, "auto", "huber")
    with pytest.raises(ValueError, match="`preset` can't change on load"):
        TwoTimescaleDQN.load(tmp_path / "m", preset="paper")


@pytest.mark.parametrize(
    ("kind", "preset"), [(TwoTimescalePPO, "paper"), (TwoTimescaleTD, "sb3"), (TwoTimescaleA2C, "SB3")]
)
def test_a_preset_that_a_class_lacks_is_refused(kind, preset):
    with pytest.raises(ValueError, match=f"`preset` must be .* for {kind.__name__}"):
        small(kind, preset=preset)


@every_class
def test_every_public_parameter_is_documented(kind):
    methods = [getattr(kind, name) for name in dir(kind) if name[0].islower() and callable(getattr(kind, name))]
    for function in [kind, *(x for x in methods if getattr(x, "__module__", "").startswith("sb3_twotimescale"))]:
        assert re.match(r"[^:\s].*\w \w", inspect.getdoc(function) or ""), f"{function} has no description"
        for name in inspect.signature(function).parameters.keys() - {"self"}:
            assert re.search(rf":param {name}: \S", inspect.getdoc(function)), (function, name)


def test_an_interval_that_is_shorter_than_a_step_of_all_envs_is_pointed_out():
    with pytest.warns(UserWarning, match="once for each step of them all"):
        TwoTimescaleDQN("MlpPolicy", make_vec_env("CartPole-v1", 2), preset="sb3", target_update_interval=1)
