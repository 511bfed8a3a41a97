"""SAC and TD3 against the stock classes, and against values that are known in closed form."""

import copy
import inspect
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_twotimescale import Loss, PowerLaw, TwoTimescaleSAC, TwoTimescaleTD3, check_step_sizes
from sb3_twotimescale.engines.fused import rules
from tests.support import At, OneState, Sampled, both_engines, flat, more, sac_and_td3, small, weights

TORQUES = spaces.Box(np.float32([-1, 0]), np.float32([3, 2]))


def pattern(shape):
    return np.sin(1.0 + 7 * np.arange(np.prod(shape))).reshape(shape).astype(np.float32) * 2


@contextmanager
def fixed_noise():
    """The engines and SB3 draw in different ways, so here each draw of one shape gives the same numbers."""
    normal = th.Tensor.normal_

    def fill(tensor, mean=0, std=1, **options):
        if th.utils._python_dispatch.is_in_torch_dispatch_mode():
            return normal(tensor, mean, std, **options)
        return tensor.copy_(mean + std * th.from_numpy(pattern(tensor.shape)))

    with (
        mock.patch.object(rules, "_standard_normal", lambda like: like.like(pattern(like.shape))),
        mock.patch.object(th.Tensor, "normal_", fill),
        mock.patch.object(th, "randn_like", lambda like: th.empty_like(like).normal_()),
    ):
        yield


class Trunk(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.Tanh())

    def forward(self, observations):
        return self.layers(observations)


def pair(kind, engine="auto", **settings):
    def build(cls, **own):
        env = make_vec_env(lambda: Sampled(action_space=TORQUES), 2)
        return cls("MlpPolicy", env, seed=0, device="cpu", **copy.deepcopy(settings), **own)

    return build(kind, preset="sb3", engine=engine), build(kind.STOCK_CLASS)


@sac_and_td3
def test_the_preset_has_the_stock_settings_and_networks(kind):
    ours, stock = pair(kind)
    for name in inspect.signature(kind.STOCK_CLASS).parameters.keys() & ours.get_settings().keys():
        assert name.endswith("buffer_class") or getattr(ours, name) == getattr(stock, name), name
    assert str(ours.policy) == str(stock.policy)
    assert isinstance(ours, kind.STOCK_CLASS)
    np.testing.assert_array_equal(weights(ours), weights(stock))


SHARED = {"features_extractor_class": Trunk, "share_features_extractor": True}


@both_engines
@pytest.mark.parametrize(
    ("kind", "options", "layout"),
    [
        (TwoTimescaleSAC, {}, {}),
        (TwoTimescaleSAC, {"ent_coef": 0.3, "n_steps": 3, "target_update_interval": 2}, {"n_critics": 3}),
        (TwoTimescaleSAC, {"ent_coef": "auto_0.1", "target_entropy": 0.5}, SHARED),
        (TwoTimescaleSAC, {"use_sde": True}, {"log_std_init": -2}),
        (TwoTimescaleTD3, {}, {}),
        (TwoTimescaleTD3, {"policy_delay": 3, "n_steps": 3, "target_noise_clip": 0.1}, SHARED | {"n_critics": 1}),
    ],
)
def test_the_preset_makes_the_stock_updates(kind, options, layout, engine):
    layout = layout | {"net_arch": [16, 16], "optimizer_kwargs": {"eps": 1e-5}}
    ours, stock = pair(kind, engine, learning_starts=999, tau=0.1, policy_kwargs=layout, **options)
    stock._setup_learn(100)
    stock.replay_buffer, stream = ours.learn(100).replay_buffer, copy.deepcopy(ours._stream)
    before = weights(ours)
    with fixed_noise():
        for steps in (1, 1, 3, 1, 4, 1, 1):
            ours.train(steps, 50)
            stream.sampling(stock.train, steps, 50)
            np.testing.assert_allclose(weights(ours), weights(stock), atol=3e-6)
    assert np.abs(weights(ours) - before).max() > 1e-3
    assert ours._n_updates == stock._n_updates == 12
    for key, value in stock.logger.name_to_value.items():
        assert ours.logger.name_to_value[key] == pytest.approx(value, rel=1e-3, abs=1e-6), key
    if getattr(stock, "log_ent_coef", None) is not None:
        assert ours.log_ent_coef.item() == pytest.approx(stock.log_ent_coef.item(), abs=1e-6)


class Parabola(OneState):
    """Pays ``unit · (1 − (a − 1)²)``."""

    def __init__(self, unit=1.0):
        self.unit, self.action_space = unit, spaces.Box(-2, 2, (1,))

    def step(self, action):
        return np.zeros(1, np.float32), self.unit * (1 - (action[0] - 1) ** 2), False, False, {}


LEARNER = {"gamma": 0.5, "batch_size": 64, "train_freq": 1, "n_steps": 1, "policy_kwargs": {"net_arch": [32, 32]}}


def q_value(model, action):
    return model.critic(th.zeros(1, 1), th.tensor([[action / 2]]))[0].item()


def test_td3_finds_the_best_action_and_its_value_in_the_envs_units():
    model = small(TwoTimescaleTD3, Parabola(1e4), target_policy_noise=0, exploration_noise=0.3, **LEARNER).learn(5000)
    assert model.predict(np.zeros(1))[0] == pytest.approx(1, abs=0.1)
    assert q_value(model, 1) == pytest.approx(2e4, rel=0.05)


def test_sac_finds_the_boltzmann_policy_and_its_soft_value():
    """π ∝ exp(r / c) is normal with variance c / 2, and V = c log ∫ exp(r / c) / (1 − γ), over actions in [−1, 1]."""
    c = 0.2
    model = small(TwoTimescaleSAC, Parabola(), ent_coef=c, **LEARNER).learn(6000)
    actions = model.predict(np.zeros((4000, 1)))[0]
    assert (actions.mean(), actions.std()) == pytest.approx((1, (c / 2) ** 0.5), abs=0.06)
    assert q_value(model, 1) == pytest.approx(1 + (1 + c * np.log((np.pi * c) ** 0.5 / 2)), abs=0.08)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_learned_coefficient_meets_the_target_entropy_in_any_units(unit):
    model = small(TwoTimescaleSAC, Parabola(unit), target_entropy=-0.5, **LEARNER).learn(6000)
    assert -model.sample_actions(th.zeros(4000, 1))[1].mean().item() == pytest.approx(-0.5, abs=0.15)
    assert model.logger.name_to_value["train/ent_coef"] == pytest.approx(2 * 4 / (2 * np.pi * np.e**2) * unit, rel=0.4)


@sac_and_td3
@both_engines
def test_each_step_size_moves_its_own_side(kind, engine):
    def moved(**steps):
        model = small(kind, engine=engine, scale_observations=False, **steps)
        model.critic_target.qf0[0].bias.data += 1
        networks = (model.critic, model.actor, model.critic_target)
        before = [flat(network.parameters()) for network in networks]
        model.learn(60)
        return [(flat(network.parameters()) != old).any() for network, old in zip(networks, before, strict=True)]

    assert moved(learning_rate=1e-2, actor_learning_rate=0, tau=0) == [True, False, False]
    assert moved(learning_rate=0, actor_learning_rate=1e-2, tau=0) == [False, True, False]
    assert moved(learning_rate=0, tau=PowerLaw(0.1, 1)) == [False, False, True]


@sac_and_td3
def test_the_default_step_sizes_are_ordered_power_laws_and_are_logged(kind):
    model = small(kind).learn(60)
    assert check_step_sizes(model.actor_learning_rate, model.learning_rate).assumption_3_1
    assert check_step_sizes(model.tau, model.actor_learning_rate).assumption_3_1
    assert model.logger.name_to_value["timescale/target_step"] == model.tau.at(10)
    assert model.actor.optimizer.param_groups[0]["lr"] == model.actor_learning_rate.at(9)


@sac_and_td3
@both_engines
@pytest.mark.filterwarnings("ignore:`projection_radius`")
def test_the_actor_and_the_targets_stay_in_one_ball(kind, engine):
    model = small(kind, engine=engine, projection_radius=1.5).learn(60)
    slow = [x for name, x in model.policy.named_parameters() if not name.startswith("critic.")]
    assert np.linalg.norm(flat(slow)) == pytest.approx(1.5, rel=1e-3)
    assert np.linalg.norm(flat(model.critic.parameters())) > 1.6


def test_the_targets_interval_counts_across_rounds():
    model = small(TwoTimescaleSAC, target_update_interval=3, scale_observations=False).learn(20)
    states = [flat(model.critic_target.parameters())]
    states += [flat(more(model, 4).critic_target.parameters()) for _ in range(6)]
    assert list(np.diff(states, axis=0).any(1)) == [True, False, False] * 2


def test_an_own_actor_loss_is_fused():
    class Cloning(TwoTimescaleTD3):
        def compute_actor_loss(self, batch):
            gap = (self.actor(batch.observations) - batch.actions).square().mean()
            return super().compute_actor_loss(batch) + Loss(gap + self.critic.q_networks[0][0].bias.sum(), {"gap": gap})

    model = small(Cloning, engine="fused").learn(100)
    assert model.logger.name_to_value["train/gap"] > 0
    assert "Loop: compiled" in model.explain()
    assert (weights(model) != weights(small(TwoTimescaleTD3).learn(100))).any()


@pytest.mark.parametrize(("kind", "stock"), [(TwoTimescaleSAC, SAC), (TwoTimescaleTD3, TD3)])
def test_a_subclass_may_bring_the_stock_train(kind, stock):
    model = small(type("Own", (kind,), {"train": lambda *args, **kwargs: stock.train(*args, **kwargs)}))
    before = flat(model.critic_target.parameters())
    assert (flat(model.learn(60).critic_target.parameters()) != before).any()
    assert (model._n_updates, type(model.tau)) == (10, PowerLaw)


@both_engines
def test_the_entropy_coefficient_can_be_changed_in_a_run_and_on_load(engine, tmp_path):
    def logged(model):
        return more(model, 20).logger.name_to_value["train/ent_coef"]

    model = small(TwoTimescaleSAC, engine=engine).learn(60)
    model.save(tmp_path / "auto")
    learned = model.entropy_coefficient()
    assert TwoTimescaleSAC.load(tmp_path / "auto", ent_coef="auto").entropy_coefficient() == learned
    assert model.to_stock().log_ent_coef.exp().item() == pytest.approx(learned.item())
    assert logged(more(model, 20, At(70, lambda m: setattr(m, "ent_coef", 0.25)))) == 0.25
    model.ent_coef_tensor = th.tensor(0.5)
    assert logged(model) == 0.5
    model.save(tmp_path / "fixed")
    assert TwoTimescaleSAC.load(tmp_path / "fixed").entropy_coefficient() == 0.5
    for name in ("auto", "fixed"):
        assert logged(TwoTimescaleSAC.load(tmp_path / name, model.env, ent_coef=0.125, learning_starts=0)) == 0.125
    again = TwoTimescaleSAC.load(tmp_path / "fixed", model.env, ent_coef="auto_2", learning_starts=0)
    assert 1.9 < logged(again) < 2


@pytest.mark.parametrize(("settings", "first"), [({}, 0.03), ({"preset": "sb3"}, 1.0), ({"ent_coef": "auto_0.5"}, 0.5)])
def test_the_first_entropy_coefficient_suits_normalized_rewards(settings, first):
    model = small(TwoTimescaleSAC, VecNormalize(make_vec_env("Pendulum-v1")), **settings)
    assert model.entropy_coefficient().item() == pytest.approx(first)


@sac_and_td3
def test_a_stock_file_brings_its_networks_settings_and_entropy_coefficient(kind, tmp_path):
    layout = {"policy_kwargs": {"net_arch": [8]}, "learning_starts": 10, "batch_size": 8, "learning_rate": 0.02}
    stock = kind.STOCK_CLASS("MlpPolicy", "Pendulum-v1", gamma=0.9, device="cpu", **layout).learn(30)
    stock.save(tmp_path / "stock")
    model, observations = kind.from_stock(tmp_path / "stock", "Pendulum-v1"), pattern((5, 3))
    np.testing.assert_allclose(*(x.predict(observations, deterministic=True)[0] for x in (model, stock)), atol=1e-5)
    assert (model.gamma, model.tau, model.actor_learning_rate) == (0.9, 0.005, 0.02)
    assert kind is TwoTimescaleTD3 or model.entropy_coefficient() == stock.log_ent_coef.exp() < 0.9
    assert model.learn(30)._n_updates == 20


@sac_and_td3
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_noise": 0.1}, "`action_noise` must be an ActionNoise"),
        ({"ent_coef": "auto_-1", "policy_delay": 0}, "`ent_coef`|`policy_delay`"),
        ({"target_entropy": "low", "target_noise_clip": -1}, "`target_entropy`|`target_noise_clip`"),
    ],
)
def test_bad_arguments_are_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        small(kind, **{name: value for name, value in settings.items() if name in kind._setting_names()})
