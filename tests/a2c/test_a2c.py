import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_twotimescale import PowerLaw, TwoTimescaleA2C, TwoTimescalePPO
from tests import naive
from tests.support import OneState, Sampled, both_engines, flat, more, small, weights, zero_weights

pytestmark = pytest.mark.filterwarnings("ignore:`projection_radius`")
ALGORITHM_3 = {"preset": "paper", "n_steps": None}


def sides(model):
    fast, slow = model.policy.optimizer.param_groups
    return flat(fast["params"]), flat(slow["params"])


@both_engines
@pytest.mark.parametrize("radius", [100.0, 2.0])
def test_algorithm_3_update_by_update(radius, engine):
    alpha, beta, seen = PowerLaw(0.05, 0.9, 9), PowerLaw(0.1, 0.6, 9), []
    settings = {"learning_rate": beta, "actor_learning_rate": alpha, "gamma": 0.9, "projection_radius": radius}
    layout = {"optimizer_class": th.optim.SGD, "activation_fn": th.nn.Tanh}
    model = small(TwoTimescaleA2C, policy_kwargs=layout, engine=engine, **settings, **ALGORITHM_3)

    def watch(names, _):
        step = (model._last_obs, *(names[name] for name in ("actions", "new_obs", "dones", "rewards")))
        seen.append([column[0] for column in step])
        return True

    theta, omega = (side.astype(float) for side in sides(model))
    for n in range(60):
        more(model, 1, watch)
        theta, omega = naive.actor_critic(theta, omega, seen[n], alpha.at(n), beta.at(n), 0.9, radius)
        np.testing.assert_allclose(np.concatenate(sides(model)), np.concatenate([theta, omega]), atol=1e-5)
    assert any(done for _, _, _, done, _ in seen)
    assert (np.linalg.norm(omega) < 2.001) == (radius == 2)


def test_theorem_4_4():
    model = TwoTimescaleA2C(
        "MlpPolicy",
        make_vec_env(lambda: OneState((1, 0)), 8),
        learning_rate=PowerLaw(0.1, 0.6, 30),
        actor_learning_rate=PowerLaw(0.1, 0.9, 100),
        gamma=0.5,
        projection_radius=1,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD},
        seed=0,
        **ALGORITHM_3,
    )
    zero_weights(model).learn(80_000)
    np.testing.assert_allclose(model.policy.action_net.bias.tolist(), np.array([1, -1]) / 2**0.5, atol=0.01)
    assert model.policy.value_net.bias.item() == pytest.approx(2 / (1 + np.exp(-(2**0.5))), abs=0.03)


@both_engines
def test_the_optimisers_state_comes_along_from_a_stock_model(engine):
    stock = A2C("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", policy_kwargs={"net_arch": [8]}).learn(20)
    ours = small(TwoTimescaleA2C, "Pendulum-v1", preset="sb3", engine=engine).learn(5)
    ours.set_parameters(stock.get_parameters())
    stock.rollout_buffer = copy.deepcopy(ours.rollout_buffer)
    for model in (ours, stock):
        model.train()
    np.testing.assert_allclose(weights(ours), weights(stock), atol=1e-6)


@pytest.mark.parametrize("kind", [TwoTimescaleA2C, TwoTimescalePPO])
@pytest.mark.parametrize(
    "case",
    [
        {"engine": "fused", "env": "Pendulum-v1"},
        {"engine": "torch", "env": "Pendulum-v1", "use_sde": True},
        {"policy": "CnnPolicy", "env": FakeImageEnv(screen_height=36, screen_width=36)},
    ],
)
def test_with_actor_rate_0_only_the_critic_moves(kind, case):
    model = small(kind, actor_learning_rate=0, **case)
    before = (untrained := copy.deepcopy(model.policy)).state_dict()
    changed = {name for name, x in model.learn(40).policy.state_dict().items() if not th.equal(x, before[name])}
    assert changed
    assert all("value_net" in name or name.endswith(("is_active", "fresh_norm")) for name in changed)
    observations = th.as_tensor(model.env.reset())
    assert th.equal(*(x.extract_features(observations) for x in (model.policy, untrained)))


def test_separate_trunks_go_to_their_own_sides():
    env = FakeImageEnv(screen_height=36, screen_width=36)
    policy = small(TwoTimescaleA2C, env, "CnnPolicy", policy_kwargs={"share_features_extractor": False}).policy
    fast, slow = (set(group["params"]) for group in policy.optimizer.param_groups)
    assert set(policy.vf_features_extractor.parameters()) <= fast
    assert set(policy.pi_features_extractor.parameters()) <= slow


@both_engines
def test_each_side_keeps_its_rate_through_training_and_loading(engine, tmp_path):
    model = small(TwoTimescaleA2C, learning_rate=1e-2, actor_learning_rate=1e-4, engine=engine).learn(20)
    model.save(tmp_path / "model")
    for each in (model, TwoTimescaleA2C.load(tmp_path / "model", "CartPole-v1").learn(20)):
        assert [(g["timescale"], g["lr"]) for g in each.policy.optimizer.param_groups] == [
            ("fast", 1e-2),
            ("slow", 1e-4),
        ]


@both_engines
def test_a_large_value_error_does_not_shrink_the_actors_step(engine):
    settings = {"engine": engine, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    calm, loud = (sides(small(TwoTimescaleA2C, vf_coef=c, **settings).learn(5))[1] for c in (0.5, 1e4))
    np.testing.assert_array_equal(calm, loud)


@pytest.mark.parametrize("kind", [TwoTimescaleA2C, TwoTimescalePPO])
@pytest.mark.parametrize("learning_rate", [7e-4, lambda left: 7e-4])
def test_a_number_or_a_schedule_drives_the_actor_too(kind, learning_rate):
    groups = small(kind, learning_rate=learning_rate).learn(40).policy.optimizer.param_groups
    assert [group["lr"] for group in groups] == [7e-4, 7e-4]


@pytest.mark.parametrize("learning_rate", [None, PowerLaw(1e-3, 0.6, 100)])
def test_under_a_power_law_an_actor_rate_that_is_not_given_falls_behind(learning_rate):
    model, ratios = small(TwoTimescaleA2C, learning_rate=learning_rate), []
    for _ in range(2):
        ratios.append(more(model, 100).logger.name_to_value["timescale/step_ratio"])
    assert 1 > ratios[0] > ratios[1] > 0


@pytest.mark.parametrize(
    "action_space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), spaces.Box(-1, 1, (2, 2))]
)
def test_every_action_space(action_space):
    model = small(TwoTimescaleA2C, Sampled(action_space=action_space))
    before = weights(model)
    assert (weights(model.learn(20)) != before).any()
    assert model.predict(np.zeros(3))[0].shape == action_space.shape


class CountingRollouts(RolloutBuffer):
    calls = 0

    def get(self, batch_size=None):
        self.calls += 1
        return super().get(batch_size)


@both_engines
def test_a_users_buffer_is_used_and_gives_the_same_update(engine):
    own, stock = (
        small(TwoTimescaleA2C, rollout_buffer_class=c, engine=engine).learn(20) for c in (CountingRollouts, None)
    )
    assert own.rollout_buffer.calls == 4
    np.testing.assert_allclose(weights(own), weights(stock), atol=1e-5)


def test_the_defaults_learn_cartpole():
    model = TwoTimescaleA2C("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=0).learn(60_000)
    assert evaluate_policy(model, model.get_env(), 8)[0] > 150  # random play scores about 22
