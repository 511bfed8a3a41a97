import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_twotimescale import PowerLaw, TwoTimescaleDQN, TwoTimescaleTD, make_atari_env
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from tests import naive
from tests.support import (
    GivenBatches,
    OneState,
    Sampled,
    both_engines,
    flat,
    more,
    random_batch,
    small,
    weights,
    zero_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:`projection_radius`")
ALGORITHM_1 = {"preset": "paper"}


@both_engines
@pytest.mark.parametrize("radius", [100.0, 1.5])
@pytest.mark.parametrize(
    ("kind", "exact", "n_outputs"), [(TwoTimescaleDQN, ALGORITHM_1, 2), (TwoTimescaleTD, ALGORITHM_1, 1)]
)
def test_algorithms_1_and_2_update_by_update(kind, exact, n_outputs, radius, engine):
    alpha, beta, rng = PowerLaw(0.6, 0.9, 3), PowerLaw(0.1, 0.6, 3), np.random.default_rng(0)
    layout = {"activation_fn": th.nn.Tanh}
    settings = {"learning_rate": beta, "tau": alpha, "gamma": 0.9, "projection_radius": radius, "engine": engine}
    model = small(kind, replay_buffer_class=GivenBatches, policy_kwargs=layout, **settings, **exact)
    theta, omega = np.split(weights(model).astype(float), 2)
    for n in range(30):
        model.replay_buffer.batch = batch = random_batch(rng, 1 + n * 3, 4, n_outputs)
        model.train(1)
        theta, omega = naive.q_learning(theta, omega, batch, alpha.at(n), beta.at(n), 0.9, radius)
        np.testing.assert_allclose(weights(model), np.concatenate([theta, omega]), atol=2e-6)
    assert (model._run.n_projections > 0) == (radius < 100)


@pytest.mark.parametrize(("radius", "omega", "theta"), [(10, (3, 4), (3, 4)), (2 * 13**0.5 / 3, (4 / 3, 2), (2, 3))])
def test_theorem_4_2(radius, omega, theta):
    model = TwoTimescaleDQN(
        "MlpPolicy",
        OneState((1, 2), noise=0.5),
        learning_rate=PowerLaw(0.1, 0.6, 100),
        tau=PowerLaw(0.05, 0.9, 200),
        gamma=0.5,
        projection_radius=radius,
        exploration_final_eps=1.0,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD},
        seed=0,
        **ALGORITHM_1,
    )
    zero_weights(model).learn(30_000)
    biases = [network.q_net[0].bias.tolist() for network in (model.q_net_target, model.q_net)]
    np.testing.assert_allclose(biases, [omega, theta], atol=0.04)
    assert (model.logger.name_to_value["timescale/projection_rate"] > 0.5) == (radius < 10)


def test_the_defaults_learn_cartpole():
    model = TwoTimescaleDQN("MlpPolicy", "CartPole-v1", seed=0).learn(20_000)
    assert model.engine_name == "fused"
    assert evaluate_policy(model, model.get_env(), 3)[0] > 150  # random play scores about 22


@pytest.mark.parametrize(("settings", "interval"), [({"target_update_interval": 50}, 50), ({"tau": 1}, 10_000)])
def test_the_hard_copy_is_a_special_case(settings, interval):
    model = small(TwoTimescaleDQN, **settings, train_freq=1, scale_values=False)
    start = flat(model.q_net_target.parameters())
    before = flat(model.learn(interval - 1).q_net.parameters())
    np.testing.assert_array_equal(flat(model.q_net_target.parameters()), start)
    np.testing.assert_array_equal(flat(more(model, 1).q_net_target.parameters()), before)


def test_assigned_settings_take_effect():
    model = small(TwoTimescaleDQN, scale_values=False).learn(40)
    model.tau, model.lr_schedule = 0, lambda _: 0.0
    before = weights(model)
    np.testing.assert_array_equal(weights(more(model, 40)), before)
    model.tau, model.target_update_interval = None, 1
    model._on_step()
    assert model.tau == 1
    np.testing.assert_array_equal(*np.split(weights(model), 2))


class Normalised(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.flatten = th.nn.BatchNorm1d(self.features_dim)


def test_the_targets_running_statistics_follow():
    model = small(TwoTimescaleDQN, policy_kwargs={"features_extractor_class": Normalised}).learn(60)
    online, target = (network.features_extractor.flatten.running_mean for network in model._networks())
    assert online.abs().sum() > 0
    assert th.equal(online, target)


@pytest.mark.parametrize("hold", [1, 100])
def test_epsilon_is_the_share_of_random_steps_however_long_they_are_held(hold):
    env = make_vec_env(lambda: Sampled(action_space=spaces.Discrete(100)), 8)
    settings = {"exploration_steps": 0, "exploration_final_eps": 0.2, "exploration_hold": hold, "learning_starts": 0}
    settings["hold_throughout"] = True
    zero_weights(small(TwoTimescaleDQN, env, gradient_steps=0, **settings)).learn(24_000)
    actions = np.array(env.get_attr("actions"))
    assert (actions != 0).mean() == pytest.approx(0.2, abs=0.04)
    assert ((actions[:, 1:] == actions[:, :-1])[actions[:, 1:] != 0].mean() > 0.5) == (hold > 1)


def test_a_stock_argument_gives_sb3s_exploration():
    rates = []
    for kind in (TwoTimescaleDQN, DQN):
        rates.append([])
        model = kind("MlpPolicy", "CartPole-v1", exploration_fraction=0.5, learning_starts=1000, train_freq=1)
        model.learn(100, lambda names, _: rates[-1].append(names["self"].exploration_rate) or True)
    assert rates[0] == pytest.approx(rates[1])
    assert small(TwoTimescaleDQN, exploration_final_eps=0.1).exploration_hold == 1


def test_default_n_step_returns_give_way():
    assert isinstance(small(TwoTimescaleDQN).replay_buffer, NStepReplayBuffer)
    assert small(TwoTimescaleDQN, replay_buffer_class=ReplayBuffer).n_steps == 1
    memory = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    assert small(TwoTimescaleDQN, **memory).learn(40)._n_updates == 5


@pytest.mark.filterwarnings("error")
def test_hindsight_replay_updates_and_restarts():
    model = small(TwoTimescaleDQN, BitFlippingEnv(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    assert (model.learn(44).learn(44)._n_updates, model.engine_name) == (12, "fused")


def test_stacked_frames_are_stored_once():
    model = small(TwoTimescaleDQN, make_atari_env("PongNoFrameskip-v4", 2), "CnnPolicy").learn(32)
    assert type(model.replay_buffer) is FrameStackReplayBuffer
    assert (model.engine_name, model._n_updates) == ("torch", 2)
