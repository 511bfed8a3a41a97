"""The fused engine matches the torch engine after each update."""

import copy
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_twotimescale import PowerLaw, TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleQRDQN
from sb3_twotimescale.core.on_policy import act
from sb3_twotimescale.engines.randomness import Stream
from tests.support import Sampled, count_warnings, flat, more, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:`projection_radius`")


def make_optimizer_settings(optimizer_class, **optimizer_kwargs):
    return {"policy_kwargs": {"optimizer_class": optimizer_class, "optimizer_kwargs": optimizer_kwargs}}


class ResidualExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=6)
        self.input_layer = nn.Linear(3, 6)
        self.residual_block = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.SiLU())

    def forward(self, observations):
        hidden = self.input_layer(observations).relu()
        return hidden + self.residual_block(hidden)


NORMALIZED_RELU = partial(nn.Sequential, nn.GroupNorm(1, 1, affine=False), nn.ReLU())
COMMON_CASES = [
    make_optimizer_settings(th.optim.Adam, eps=1e-4),
    make_optimizer_settings(th.optim.Adam, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1),
    make_optimizer_settings(th.optim.AdamW, eps=1e-4, weight_decay=0.3),
    make_optimizer_settings(th.optim.RMSprop, alpha=0.9, eps=1e-4, weight_decay=0.1),
    make_optimizer_settings(th.optim.SGD),
    make_optimizer_settings(th.optim.SGD, momentum=0.9, weight_decay=0.1),
    {"policy_kwargs": {"activation_fn": nn.Tanh, "net_arch": [40, 9, 70]}},
    {"policy_kwargs": {"activation_fn": nn.ReLU, "net_arch": [40, 9, 70]}},
    *(
        {"policy_kwargs": {"activation_fn": activation}}
        for activation in (nn.ELU, nn.LeakyReLU, nn.SiLU, nn.GELU, NORMALIZED_RELU)
    ),
    {"policy_kwargs": {"features_extractor_class": ResidualExtractor}},
    {"policy_kwargs": {"net_arch": []}},
    {"max_grad_norm": 0.01},
    {"max_grad_norm": None, "projection_radius": None},
    {"projection_radius": 1.0},
    {"env": lambda: Sampled(spaces.Box(np.float32([0, -0.01]), np.float32([200, 0.01])))},
    {"env": lambda: Sampled(spaces.Discrete(5))},
    {"env": lambda: Sampled(spaces.MultiDiscrete([2, 4]))},
    {"env": lambda: Sampled(spaces.Box(0, 255, (1, 3, 3), np.uint8))},
    {
        "env": lambda: Sampled(spaces.Dict(b=spaces.Box(-1, 1, (2, 2)), a=spaces.Discrete(3))),
        "policy": "MultiInputPolicy",
    },
]
BOX_ACTIONS = {"env": lambda: Sampled(action_space=spaces.Box(-1, 1, (2,)))}
COMPOUND_ACTION_SPACES = [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
DQN_CASES = [
    *COMMON_CASES,
    *({"double_q": double_q, "loss": loss} for double_q in (True, False) for loss in ("huber", "mse")),
    {"batch_size": 1},
    {"batch_size": 77},
    {"n_steps": 1},
]
QRDQN_CASES = [{"double_q": double_q, "policy_kwargs": {"n_quantiles": 11}} for double_q in (True, False)]
A2C_CASES = [
    *COMMON_CASES,
    *(case | {"ent_coef": 0.3, "vf_coef": 2, "n_steps": 45} for case in ({}, BOX_ACTIONS)),
    {"normalize_advantage": True, "policy_kwargs": {"share_features_extractor": False}},
]
PPO_CASES = [
    *(case | {"clip_range": 0.01, "clip_range_vf": 0.01, "ent_coef": 0.1} for case in ({}, BOX_ACTIONS)),
    {"policy_kwargs": {"features_extractor_class": ResidualExtractor, "share_features_extractor": False}},
    *({"env": partial(Sampled, None, space), "ent_coef": 0.1} for space in COMPOUND_ACTION_SPACES),
    BOX_ACTIONS | {"use_sde": True},
    {"target_kl": 1.0, "batch_size": 20, "scale_observations": False},
]
CASES = [
    *((TwoTimescaleDQN, case) for case in DQN_CASES),
    *((TwoTimescaleQRDQN, case) for case in QRDQN_CASES),
    *((TwoTimescaleA2C, case) for case in A2C_CASES),
    *((TwoTimescalePPO, case) for case in PPO_CASES),
]


def train_once(model):
    if hasattr(model, "replay_buffer"):
        model.train(gradient_steps=1)
    else:
        model.train()


@pytest.mark.parametrize(("algorithm_class", "case"), CASES)
def test_each_fused_update_matches_torch_engine(algorithm_class, case):
    settings = {"learning_rate": PowerLaw(3e-3, 0.6, 5)} | case
    make_env = settings.pop("env", Sampled)
    fused = small(algorithm_class, make_env(), engine="fused", **settings).learn(60)
    reference = copy.deepcopy(fused)
    reference.engine = "torch"
    if "target_kl" in case:  # a threshold at which the first updates are applied, and later ones are cancelled
        fused.target_kl = reference.target_kl = fused._run.metrics["approx_kl"] * 8

    has_changed = []
    for _ in range(5):
        previous_weights = weights(fused)
        train_once(fused)
        train_once(reference)
        np.testing.assert_allclose(weights(fused), weights(reference), atol=3e-6)
        assert fused._run.metrics == pytest.approx(reference._run.metrics, abs=1e-5, rel=1e-4)
        has_changed.append((weights(fused) != previous_weights).any())
    if "target_kl" in case:
        assert has_changed[0]
        assert not has_changed[-1]
    else:
        assert all(has_changed)
    assert fused.engine_name == "fused"
    assert reference.engine_name == "torch"

    observations = fused.env.reset()
    actual_actions, _ = fused.predict(observations, deterministic=True)
    expected_actions, _ = reference.predict(observations, deterministic=True)
    np.testing.assert_allclose(actual_actions, expected_actions, atol=1e-5)


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-9, 9, (2,)), *COMPOUND_ACTION_SPACES])
@pytest.mark.parametrize("sample_count", [3, 4000])
def test_sampled_actions_match_torch_distribution(action_space, sample_count):
    policy_kwargs = {"ortho_init": False, "log_std_init": -1}
    model = small(TwoTimescaleA2C, Sampled(action_space=action_space), policy_kwargs=policy_kwargs)
    observations = np.ones((sample_count, 3), np.float32)
    actions, values, log_probs = model._current_engine().evaluate(act, observations, Stream(0))
    with th.no_grad():
        expected_values, expected_log_probs, _ = model.policy.evaluate_actions(
            th.as_tensor(observations), th.as_tensor(actions)
        )
    np.testing.assert_allclose([values, log_probs], [expected_values.flatten(), expected_log_probs], atol=1e-5)
    if isinstance(action_space, spaces.Box):
        np.testing.assert_allclose(actions.std(0), np.exp(-1), atol=1.2 / np.sqrt(sample_count))
    else:
        unique_rows, counts = np.unique(np.column_stack([actions, log_probs]), axis=0, return_counts=True)
        probabilities = np.exp(unique_rows[:, -1])
        np.testing.assert_allclose(counts / sample_count, probabilities, atol=2 / np.sqrt(sample_count))


class CallCountingPolicy(DQNPolicy):
    call_count = 0

    def _predict(self, obs, deterministic=True):
        self.call_count += 1
        return super()._predict(obs)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"policy_kwargs": {"activation_fn": nn.RReLU}}, "rrelu"),
        (make_optimizer_settings(RMSpropTFLike), "RMSpropTFLike"),
        (make_optimizer_settings(th.optim.Adam, amsgrad=True), "amsgrad"),
        ({"policy": CallCountingPolicy}, "CallCountingPolicy._predict` sets `call_count`"),
    ],
)
def test_unsupported_settings_fall_back_to_torch_with_reason(settings, reason):
    with pytest.warns(UserWarning, match=f"torch engine, because .*{reason}") as caught:
        model = more(small(TwoTimescaleDQN, **settings).learn(40), 40)
    assert count_warnings(caught) == 1
    assert model.engine_name == "torch"
    assert reason in model.explain()
    with pytest.raises(ValueError, match=f"engine.*{reason}"):
        small(TwoTimescaleDQN, engine="fused", **settings)


def test_forward_hook_is_called_and_frozen_layer_is_unchanged():
    model = small(TwoTimescaleDQN)
    hook_calls = []
    handle = model.q_net.q_net[0].register_forward_hook(lambda *_: hook_calls.append(1))
    model.predict(np.zeros(4))
    handle.remove()
    assert hook_calls == [1]
    assert model.engine_name == "fused"

    model.q_net.q_net[0].requires_grad_(False)
    frozen_weights = flat(model.q_net.q_net[0].parameters())
    model.learn(60)
    np.testing.assert_array_equal(flat(model.q_net.q_net[0].parameters()), frozen_weights)


def test_optimizer_state_is_shared_when_switching_engines():
    reference = small(TwoTimescaleDQN)
    switching_model = small(TwoTimescaleDQN)
    for engine in ("fused", "torch", "fused"):
        switching_model.engine = engine
        more(switching_model, 40)
    more(reference, 120)
    step_counts = {state["step"].item() for state in reference.policy.optimizer.state.values()}
    assert step_counts == {25}
    np.testing.assert_allclose(weights(reference), weights(switching_model), atol=1e-5)


def test_observation_outside_discrete_space_raises_value_error():
    with pytest.raises(ValueError, match="outside the observation space"):
        small(TwoTimescaleDQN, Sampled(spaces.Discrete(5))).predict(5)
