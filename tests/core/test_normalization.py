"""Running statistics, the slow answer and exploration: what makes the defaults independent of an env's units."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleQRDQN, TwoTimescaleTD
from sb3_twotimescale.policies.layers import InputScaler, Scaler, ValueHead
from sb3_twotimescale.policies.statistics import get_active_layers
from tests.support import (
    CONTINUOUS,
    OneState,
    Sampled,
    assert_same,
    both_engines,
    dqn_and_a2c,
    every_class,
    more,
    small,
    task,
    weights,
)


def in_units(gain, reward, bound=np.inf, keyed=False, name="CartPole-v1"):
    space = spaces.Box(-bound, bound, (4,))
    space, wrap = (spaces.Dict(x=space), lambda x: {"x": x}) if keyed else (space, lambda x: x)
    env = gym.wrappers.TransformObservation(gym.make(name), lambda x: wrap(np.float32(gain * x)), space)
    return gym.wrappers.TransformReward(env, lambda r: reward * r)


@every_class
@both_engines
@pytest.mark.parametrize("keyed", [False, True])
def test_powers_of_two_and_declared_bounds_change_no_bit(kind, engine, keyed):
    units = [(1, 1, 100), (2.0 ** np.array([-20, 20, 3, 0]), 2.0**-17), (2.0**9, 2.0**19, 1e-3)]
    policy = "MultiInputPolicy" if keyed else "MlpPolicy"
    plain, *others = (
        small(kind, in_units(*each, keyed=keyed, name=task(kind)), policy, engine=engine).learn(200) for each in units
    )
    for other in others:
        assert_same(plain, other)
        assert [x["l"] for x in plain.ep_info_buffer] == [x["l"] for x in other.ep_info_buffer]


@both_engines
@pytest.mark.parametrize("kind", [TwoTimescaleTD, TwoTimescaleA2C])
def test_values_come_in_the_envs_units_also_after_rewards_that_were_zero_for_long(kind, engine):
    env = OneState([0, 0])
    model = small(kind, env, gamma=0.5, engine=engine, learning_rate=0.03).learn(400)
    values = model.policy.predict_values if kind is TwoTimescaleA2C else model.policy.q_net
    assert values(th.zeros(1, 1)).item() == 0
    env.rewards, env.noise = [3e5, 3e5], 1e4
    if kind is TwoTimescaleTD:
        model.replay_buffer.reset()
    assert values(th.zeros(1, 1)).item() == 0
    more(model, 2000)
    assert values(th.zeros(1, 1)).item() == pytest.approx(6e5, rel=0.05)


@dqn_and_a2c
def test_predicting_leaves_the_statistics_alone_and_files_keep_them(kind, tmp_path):
    model = small(kind, in_units(1000, 1000)).learn(100)
    for parameter in model.policy.parameters():  # so that the actions depend on the observations
        parameter.data.normal_(0, parameter.ndim - 1, generator=th.Generator().manual_seed(0))
    state = [x.clone() for x in model.policy.buffers()]
    scaler = next(module for module in model.policy.modules() if isinstance(module, InputScaler))
    observations = np.random.default_rng(0).normal(scaler.mean, 3 * scaler.variance.sqrt(), (99, 4))
    actions = model.predict(observations, deterministic=True)[0]
    assert all(map(th.equal, state, model.policy.buffers()))
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for each in (model.policy, kind.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy", "cpu")):
        np.testing.assert_array_equal(each.predict(observations, deterministic=True)[0], actions)
    assert len(set(actions)) == 2


@dqn_and_a2c
@pytest.mark.parametrize(
    ("options", "left"), [({}, set()), ({"norm_obs": False}, {InputScaler}), ({"norm_reward": False}, {ValueHead})]
)
def test_they_step_aside_under_vec_normalize(kind, options, left):
    model = small(kind, VecNormalize(make_vec_env("CartPole-v1"), **options)).learn(40)
    assert set(map(type, get_active_layers(model.policy, Scaler))) == left


@pytest.mark.parametrize(("kind", "stock_kind"), [(TwoTimescaleDQN, DQN), (TwoTimescaleA2C, A2C)])
def test_imported_weights_mean_what_they_did_before_and_after_training_and_saving(kind, stock_kind, tmp_path):
    stock = stock_kind("MlpPolicy", "MountainCar-v0", policy_kwargs={"net_arch": [8]}, device="cpu")
    model = small(kind, "MountainCar-v0", learning_rate=0).learn(40)
    model.set_parameters({"policy": stock.policy.state_dict()}, exact_match=False)
    model.learn(40).save(tmp_path / "model")
    inputs, name = th.randn(9, 2), "q_net" if kind is TwoTimescaleDQN else "predict_values"
    assert th.equal(
        *(getattr(each.policy, name)(inputs) for each in (kind.load(tmp_path / "model", device="cpu"), stock))
    )


def test_a_policy_that_was_trained_before_learn_keeps_what_it_has_learned():
    model, inputs = small(TwoTimescalePPO, learning_rate=0), th.randn(64, 4)
    optimizer, labels = th.optim.Adam(model.policy.parameters(), 0.05), (inputs[:, 2] > 0).long()
    for _ in range(60):
        optimizer.zero_grad()
        (-model.policy.evaluate_actions(inputs, labels)[1].mean()).backward()
        optimizer.step()
    np.testing.assert_array_equal(model.learn(40).predict(inputs.numpy(), deterministic=True)[0], labels)


@both_engines
@pytest.mark.parametrize(
    ("settings", "network"),
    [({}, "q_net_target"), ({"predict_with": "fast"}, "q_net"), ({"target_update_interval": 70}, "q_net")],
)
def test_the_slow_network_answers_unless_it_is_a_hard_copy(settings, network, engine):
    model = small(TwoTimescaleDQN, engine=engine, learning_rate=0.05, **settings).learn(200)
    inputs = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32) / 5
    greedy = {name: getattr(model, name)(th.as_tensor(inputs)).argmax(1).numpy() for name in ("q_net", "q_net_target")}
    assert (greedy["q_net"] != greedy["q_net_target"]).any()
    for each in (model, model.policy):
        np.testing.assert_array_equal(each.predict(inputs, deterministic=True)[0], greedy[network])
    model.predict_with = "slow"
    np.testing.assert_array_equal(model.predict(inputs, deterministic=True)[0], greedy["q_net_target"])


def test_the_fast_network_acts_in_training_whichever_answers():
    own = type("Own", (TwoTimescaleDQN,), {"predict": lambda *args, **kwargs: TwoTimescaleDQN.predict(*args, **kwargs)})
    for kind in (TwoTimescaleDQN, own):
        assert_same(*(small(kind, exploration_steps=0, predict_with=x).learn(200) for x in ("slow", "fast")))


@pytest.mark.parametrize("cut", [True, False])
def test_a_return_ends_before_an_action_that_is_not_greedy(cut):
    settings = {"gradient_steps": 0, "scale_observations": False, "exploration_steps": 0, "exploration_final_eps": 0.5}
    model = small(TwoTimescaleDQN, OneState([0, 1, 2]), cut_returns=cut, **settings).learn(500)
    buffer, greedy = model.replay_buffer, model.predict(np.zeros(1), deterministic=True)[0]
    is_warmup = np.arange(1, 500) < model.learning_starts
    np.testing.assert_array_equal(buffer.timeouts[:499, 0], cut & (is_warmup | (buffer.actions[1:500, 0, 0] != greedy)))


@pytest.mark.parametrize(("differs_at", "until"), [(None, 2000), (600, 600)])
def test_random_actions_are_held_only_while_epsilon_falls_and_all_rewards_are_equal(differs_at, until):
    inner = Sampled(action_space=spaces.Discrete(1000))
    env = gym.wrappers.TransformReward(inner, lambda _: float(len(inner.actions) == differs_at))
    small(TwoTimescaleDQN, env, gradient_steps=0, exploration_steps=2000, exploration_final_eps=0.5).learn(4200)
    actions = np.array(inner.actions)
    repeats = (actions[1:] == actions[:-1]) & (actions[1:] != np.bincount(actions).argmax())
    assert repeats[:until].mean() > 0.4
    assert repeats[until + 100 :].mean() < 0.01


@every_class
def test_the_presets_and_raw_observations_give_a_plain_network(kind):
    for settings in [{"scale_observations": False}, *({"preset": preset} for preset in kind.PRESETS)]:
        model = small(kind, **settings)
        assert not list(model.policy.buffers())
        assert (weights(model) != 0).any()


def test_many_envs_explore_for_more_steps_unless_told_otherwise():
    envs = make_vec_env("CartPole-v1", 8)
    assert TwoTimescaleDQN("MlpPolicy", "CartPole-v1").exploration_steps == 10_000
    assert TwoTimescaleDQN("MlpPolicy", envs).exploration_steps == 20_000
    assert TwoTimescaleDQN("MlpPolicy", envs, exploration_steps=500).exploration_steps == 500
    assert TwoTimescaleDQN("MlpPolicy", envs, exploration_fraction=0.2).exploration_steps is None


@both_engines
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 9, (3,), np.int32),
        spaces.Box(0, 1, (3,), bool),
        spaces.Dict(a=spaces.Box(0, 9, (3,), np.uint8), b=spaces.Discrete(3)),
    ],
)
def test_normalised_integers_are_stored_as_the_floats_that_the_policy_saw(space, late, engine):
    plain, is_dict = make_vec_env(lambda: Sampled(space), 2), isinstance(space, spaces.Dict)
    env, policy = VecNormalize(plain, norm_obs_keys=["a"] * is_dict or None), "MultiInput" if is_dict else "Mlp"
    model = small(TwoTimescaleA2C, plain if late else env, f"{policy}Policy", scale_observations=False, engine=engine)
    model.set_env(env)
    model.learn(40)
    stored = model.rollout_buffer.observations
    stored = stored["a"] if is_dict else stored
    assert stored.min() < 0 and np.mean(stored != np.round(stored)) > 0.9


@pytest.mark.parametrize(("kind", "name"), [(TwoTimescaleDQN, "q_net"), (TwoTimescaleQRDQN, "quantile_net")])
def test_a_q_network_is_saved_and_loaded_without_its_policy(kind, name, tmp_path):
    model, inputs = small(kind).learn(60), th.randn(5, 4)
    network = getattr(model, name)
    network.save(tmp_path / "network")
    assert model.engine_name == "fused" and get_active_layers(network, ValueHead)
    assert th.equal(type(network).load(tmp_path / "network", "cpu")(inputs), network(inputs))


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleQRDQN, TwoTimescaleTD, *CONTINUOUS])
def test_a_constant_reward_leaves_no_huge_gradient_in_adams_memory(kind):
    model = small(kind, n_steps=1, max_grad_norm=None).learn(60)
    squares = [state["exp_avg_sq"].max() for state in model._optimizers()[0].state.values()]
    assert 0 < max(squares) < 1
