"""The properties of the running statistics that docs/scaling.md states."""

import itertools
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.utils import ConstantSchedule
from torch import nn

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleSAC, TwoTimescaleTD3
from sb3_twotimescale.policies.initialization import get_linear_layers
from sb3_twotimescale.policies.layers import InputScaler, Switchable, ValueHead
from sb3_twotimescale.policies.statistics import get_active_layers
from tests.support import SMALL, At, OneState, assert_same, both_engines, more, small, task

all_classes = pytest.mark.parametrize("cls", SMALL)
OBSERVATIONS = th.tensor(np.random.default_rng(0).normal(0, 0.1, (64, 4)), dtype=th.float32)


@th.no_grad()
def apply_changes(changes):
    for tensor, value in changes:
        tensor.copy_(value)


def update_scaler(scaler, *batches):
    for batch in batches:
        apply_changes(scaler.compute_update(th.as_tensor(batch, dtype=th.float32)))
    return scaler


def update_head(head, targets, value_bound=0.0):
    changes = head.compute_update(targets, th.tensor(value_bound), 0.1, starts_wide=False)
    apply_changes(head.compute_rescaling(changes[0][1], changes[1][1]) + changes)


def compute_outputs(model, observations=OBSERVATIONS):
    """The differentiable outputs of the network that chooses the actions."""
    policy = model.policy
    if hasattr(policy, "actor"):
        return policy._predict(observations, deterministic=True)
    if hasattr(policy, "action_net"):
        return policy.get_distribution(observations).distribution.logits
    return (policy.quantile_net if hasattr(policy, "quantile_net") else policy.q_net)(observations)


def pretrain(model):
    """Fit the first output to the third observation entry, and return the relative error."""
    optimizer = th.optim.Adam(model.policy.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        outputs = compute_outputs(model).flatten(1)[:, 0]
        loss = (outputs - outputs.mean() - 3 * OBSERVATIONS[:, 2]).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item() / (3 * OBSERVATIONS[:, 2]).square().mean().item()


def get_switches(model):
    return [module.active for module in model.policy.modules() if isinstance(module, Switchable)]


def make_rescaled_env(cls, factor):
    space = spaces.Box(-np.inf, np.inf, (4,))
    env = gym.wrappers.TransformObservation(gym.make(task(cls)), lambda x: np.float32(factor * x), space)
    return gym.wrappers.TransformReward(env, lambda reward: reward / factor)


def test_input_statistics_are_the_weighted_moments_of_the_batches():
    batches = np.random.default_rng(0).normal([5000, 0, -1], [1000, 1e-6, 1], (50, 32, 3))
    scaler = update_scaler(InputScaler(3), *batches)
    samples, weights = batches.reshape(-1, 3), np.arange(1, 51).repeat(32)
    mean = np.average(samples, 0, weights)
    np.testing.assert_allclose(scaler.mean, mean, rtol=1e-4)
    np.testing.assert_allclose(scaler.gain**-2, np.average((samples - mean) ** 2, 0, weights), rtol=1e-4)


def test_layers_are_the_identity_without_statistics():
    inputs = th.tensor([[1e-9, -30.0, 1e12]])
    assert th.equal(InputScaler(3)(inputs), inputs)
    layer = nn.Linear(3, 2)
    assert th.equal(ValueHead.from_linear(layer)(inputs), layer(inputs))


@all_classes
def test_networks_can_be_trained_by_the_user_until_the_first_update(cls):
    model = small(cls).learn(100, At(3, lambda _: False))
    assert model._n_updates == 0
    assert pretrain(model) < 0.3


def test_network_can_be_trained_by_a_callback_during_the_warmup():
    errors = []
    model = small(TwoTimescaleDQN, learning_rate=1e-12).learn(40, At(10, lambda model: errors.append(pretrain(model))))
    outputs = model.q_net_target(OBSERVATIONS)[:, 0].detach()
    assert errors[0] < 0.3
    assert np.corrcoef(outputs, OBSERVATIONS[:, 2])[0, 1] > 0.8


@pytest.mark.parametrize("value", [0.0, 0.1, 0.5, -3e7])
def test_constant_entry_has_no_influence_until_it_varies(value):
    batches = np.random.default_rng(0).normal([0, value], [1, 0], (3, 2047, 2))
    scaler = update_scaler(InputScaler(2), *batches)
    changed = value * 1.001 + 1e-5
    assert scaler(th.tensor([[0.0, changed], [0.0, 1e9]]))[:, 1].tolist() == [0, 0]
    update_scaler(scaler, [[0.0, value], [0.0, changed]])
    assert scaler(th.tensor([[0.0, changed]]))[0, 1].abs() > 1


def test_compression_is_strictly_increasing_and_finite():
    scaler = update_scaler(InputScaler(1), np.random.default_rng(0).normal(0, 1e-3, (999, 1)))
    magnitudes = th.logspace(-4, 25, 300)
    outputs = scaler(th.cat([-magnitudes.flip(0), magnitudes])[:, None])[:, 0]
    assert (outputs.diff() > 0).all()
    assert scaler(th.tensor([[np.finfo(np.float32).max]])).item() < 300


@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_rare_values_reach_the_variance(noise):
    rng = np.random.default_rng(0)
    shape = (2000, 32, 1)
    batches = rng.integers(1, 4, shape) * (rng.random(shape) < 0.005) + rng.normal(0, noise, shape)
    expected_deviation = batches.std()
    for _ in range(50):  # the fixed point at which the compressed values have a variance of 1
        sizes = np.abs(batches - batches.mean()) / expected_deviation
        compressed = np.minimum(sizes, 10) + 4 * np.log1p(np.maximum(sizes - 10, 0) / 4)
        expected_deviation *= np.sqrt(np.mean(compressed**2))
    scaler = update_scaler(InputScaler(1), *batches)
    assert scaler.variance.sqrt().item() == pytest.approx(expected_deviation, rel=0.1)
    assert scaler(th.tensor([[1.0], [2.0], [3.0]]))[:, 0].diff().min() > 1.5


def test_single_outlier_leaves_the_usual_values_distinguishable():
    batches = np.random.default_rng(0).normal(size=(300, 32, 1))
    batches[-1, 0] = 1e9
    assert update_scaler(InputScaler(1), *batches).gain.item() > 0.6


def test_share_of_compressed_inputs_is_logged():
    factors = np.ones(4)
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: np.float32(x * factors), None)
    model = small(TwoTimescaleA2C, env, n_steps=50).learn(500)
    assert model.logger.name_to_value["train/compressed_inputs"] == 0
    factors[1] = 1e9
    model.learn(50)
    assert model.logger.name_to_value["train/compressed_inputs"] == pytest.approx(2 / 12 / 4, rel=0.1)


class PriceSeries(gym.Env):
    """The observation is a price and a random offer near it. Accepting earns the price minus the offer."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = np.float32(100 + self.np_random.normal(0, 1) + self.np_random.normal(0, 1, 2))
        return self.prices, {}

    def step(self, action):
        return self.prices, float(action * (self.prices[0] - self.prices[1])), True, False, {}


def test_policy_distinguishes_prices_beyond_the_training_range():
    model = TwoTimescaleDQN("MlpPolicy", PriceSeries(), seed=0).learn(3_000)
    prices = 100 + np.sqrt(2) * np.arange(12, 20, 0.5)  # 12 to 20 standard deviations above the mean
    cheap, expensive = (np.stack([prices, prices + margin], 1) for margin in (-4, 4))
    values = model.q_net(th.tensor(np.concatenate([cheap, expensive]), dtype=th.float32))
    cheap_advantages, expensive_advantages = (values[:, 1] - values[:, 0]).chunk(2)
    assert (cheap_advantages > expensive_advantages).all()


@all_classes
@pytest.mark.parametrize("step_count", [0, 60])
def test_loading_own_weights_changes_no_switch(cls, step_count):
    model = small(cls).learn(step_count)
    expected_switches, expected = get_switches(model), compute_outputs(model)
    state = deepcopy(model.policy.state_dict())
    truncated = deepcopy(state)
    del truncated[next(name for name in state if name.endswith("is_active"))]
    parameters = {name: state[name] for name, _ in model.policy.named_parameters()}
    for subset in (state, truncated, parameters, dict([*parameters.items()][:2]), {}):
        model.policy.load_state_dict(subset, strict=False)
        model.set_parameters({"policy": subset}, exact_match=False)
        assert get_switches(model) == expected_switches
        assert th.equal(compute_outputs(model), expected)


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescalePPO])
def test_parameters_without_statistics_load_only_if_their_source_is_known(cls):
    model = small(cls).learn(60)
    expected = compute_outputs(model)
    parameters = {name: value.detach().clone() for name, value in model.policy.named_parameters()}
    model.policy.load_state_dict(parameters)
    with pytest.raises(ValueError, match="strict=False"):
        model.policy.load_state_dict({name: value + 1 for name, value in parameters.items()})
    assert th.equal(compute_outputs(model), expected)


@pytest.mark.parametrize(("cls", "stock_cls"), [(TwoTimescaleA2C, A2C), (TwoTimescaleSAC, SAC)])
@pytest.mark.parametrize(
    ("step_count", "convert", "strict"),
    [(0, deepcopy, False), (60, deepcopy, False), (0, dict, True), (60, deepcopy, True)],
)
def test_stock_state_dict_gives_the_stock_function(cls, stock_cls, step_count, convert, strict):
    stock = stock_cls("MlpPolicy", task(cls), policy_kwargs={"net_arch": [8]}, device="cpu")
    model = small(cls).learn(step_count)
    model.policy.load_state_dict(convert(stock.policy.state_dict()), strict=strict)
    assert th.equal(compute_outputs(model), compute_outputs(stock))
    assert not any(get_switches(model))


def test_subset_of_stock_weights_gives_the_stock_actor():
    stock = A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [8]}, device="cpu")
    model = small(TwoTimescaleA2C)
    model.policy.load_state_dict({k: v for k, v in stock.policy.state_dict().items() if "value" not in k}, strict=False)
    assert th.equal(compute_outputs(model), compute_outputs(stock))


@all_classes
def test_pretrained_weights_keep_their_function(cls):
    model = small(cls, learning_rate=1e-12)
    pretrain(model)
    expected, expected_actions = (
        compute_outputs(model),
        model.policy.predict(OBSERVATIONS.numpy(), deterministic=True)[0],
    )
    model.learn(60)
    th.testing.assert_close(compute_outputs(model), expected, atol=1e-4, rtol=1e-4)
    actions = model.policy.predict(OBSERVATIONS.numpy(), deterministic=True)[0]
    np.testing.assert_allclose(actions, expected_actions, atol=1e-4)


def test_weights_that_were_copied_in_place_keep_their_function():
    stock = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, policy_kwargs={"net_arch": [8]}, device="cpu"
    ).learn(64)
    model = small(TwoTimescalePPO, learning_rate=1e-12)
    model.policy.load_from_vector(stock.policy.parameters_to_vector())
    th.testing.assert_close(compute_outputs(model.learn(40)), compute_outputs(stock))


def test_linear_controller_keeps_its_function():
    model = small(TwoTimescalePPO, learning_rate=1e-12, policy_kwargs={"net_arch": []})
    model.policy.action_net.weight.data[1] = th.tensor([0.0, 0.0, 10.0, 2.0])
    expected = compute_outputs(model)
    th.testing.assert_close(compute_outputs(model.learn(40)), expected)


def initialize_orthogonally(layer):
    nn.init.orthogonal_(layer.weight, 2.0)
    nn.init.zeros_(layer.bias)


def initialize_with_constant_bias(layer):
    nn.init.xavier_uniform_(layer.weight, 2.0)
    nn.init.constant_(layer.bias, 0.01)


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleTD3])
@pytest.mark.parametrize("layer_count", [1, None])
@pytest.mark.parametrize(
    "initialize",
    [
        nn.Linear.reset_parameters,
        initialize_orthogonally,
        initialize_with_constant_bias,
        lambda layer: nn.init.normal_(layer.weight),
    ],
)
def test_new_initialization_keeps_the_statistics(cls, layer_count, initialize):
    models = [small(cls, make_rescaled_env(cls, factor)) for factor in (1, 2**20)]
    for model in models:
        th.manual_seed(0)
        for layer in get_linear_layers(model.policy)[:layer_count]:
            initialize(layer)
    assert_same(*(model.learn(40) for model in models))


@both_engines
@pytest.mark.parametrize("step_count", [0, 60])
@pytest.mark.parametrize("cls", [TwoTimescaleA2C, TwoTimescalePPO, TwoTimescaleSAC])
def test_frozen_actor_keeps_its_function_while_the_critic_learns(cls, step_count, engine):
    model = small(cls, engine=engine).learn(step_count)
    for name, parameter in model.policy.named_parameters():
        parameter.requires_grad_("value" in name or "critic" in name)
    expected = compute_outputs(model)
    head = get_active_layers(model.policy, ValueHead)[0]
    update_count = head.count.item()
    assert th.equal(compute_outputs(more(model, 60)), expected)
    assert head.count > update_count


@pytest.mark.parametrize("tau", [0, ConstantSchedule(0)])
def test_target_with_zero_step_size_keeps_its_function(tau):
    model = small(TwoTimescaleDQN).learn(60)
    model.tau = tau
    expected = model.q_net_target(OBSERVATIONS)
    assert th.equal(more(model, 60).q_net_target(OBSERVATIONS), expected)


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescaleA2C])
def test_statistics_start_when_a_new_network_is_unfrozen(cls):
    model = small(cls)
    model.policy.requires_grad_(False)
    model.learn(80, At(41, lambda model: model.policy.requires_grad_(True)))
    assert all(scaler.count > 0 for scaler in model.policy.modules() if isinstance(scaler, InputScaler))


def test_values_are_preserved_when_their_statistics_change():
    head, features = ValueHead.from_linear(nn.Linear(3, 2)), th.randn(5, 3)
    expected = head(features)
    for targets in (th.randn(32) * 30 + 100, th.randn(32) - 40):
        update_head(head, targets)
        th.testing.assert_close(head(features), expected, atol=1e-4, rtol=0)
    assert head.scale > 30


def test_value_scale_does_not_collapse_for_constant_targets():
    head = ValueHead.from_linear(nn.Linear(3, 1))
    update_head(head, th.tensor([-1.0, 1.0]))
    for _ in range(300):
        update_head(head, th.zeros(2))
    assert head.scale.item() == pytest.approx(0.01)


def test_a2c_stays_at_the_optimum_of_a_bandit():
    env = gym.wrappers.TimeLimit(OneState([0, -1]), 1)
    model = TwoTimescaleA2C("MlpPolicy", env, gamma=0, n_steps=5, ent_coef=0, seed=0).learn(20_000)
    assert model.predict(np.zeros((100, 1)))[0].sum() <= 2


@both_engines
@pytest.mark.parametrize("cls", [TwoTimescaleA2C, TwoTimescaleDQN])
def test_value_scale_is_bounded_at_a_large_step_size(cls, engine):
    model = small(cls, learning_rate=0.9, gamma=0.9, layer_norm=False, engine=engine)
    model.learn(600)
    assert get_active_layers(model.policy, ValueHead)[0].max_scale < 10.1


def make_env_with_large_rewards(cls, steps):
    counter = itertools.count(1)
    return gym.wrappers.TransformReward(gym.make(task(cls)), lambda reward: -1e9 if next(counter) in steps else reward)


@both_engines
@pytest.mark.parametrize("cls", [TwoTimescalePPO, TwoTimescaleDQN, TwoTimescaleSAC])
def test_large_reward_enters_the_value_scale_only_if_it_recurs(cls, engine):
    isolated, recurring = (
        small(cls, make_env_with_large_rewards(cls, steps), gamma=0.9, engine=engine).learn(100)
        for steps in ([5], range(5, 50, 4))
    )
    assert get_active_layers(isolated.policy, ValueHead)[0].max_scale < 1e3
    assert get_active_layers(recurring.policy, ValueHead)[0].max_scale > 1e7


def test_file_from_the_first_rollout_can_be_trained_by_the_user(tmp_path):
    small(TwoTimescalePPO).learn(10, At(3, lambda model: model.save(tmp_path / "model")))
    assert pretrain(TwoTimescalePPO.load(tmp_path / "model")) < 0.2


def test_loss_without_targets_trains_alike_in_one_call_or_two():
    class WithoutTargets(TwoTimescaleDQN):
        def compute_loss(self, batch):
            return super().compute_loss(batch).value

    assert_same(more(small(WithoutTargets).learn(32), 28), small(WithoutTargets).learn(60))
