"""CUDA graphs against eager calls and against the CPU."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_twotimescale import (
    PowerLaw,
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleSAC,
    TwoTimescaleTD3,
)
from sb3_twotimescale.engines import graphs
from tests.support import At

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")

FAST, SLOW = PowerLaw(1e-3, 0.6, 2), PowerLaw(1e-3, 0.9, 2)  # a frozen step would soon be ten times too large
SETTINGS = {
    TwoTimescaleDQN: {"tau": PowerLaw(0.5, 0.9, 2), "learning_starts": 20, "train_freq": 4, "buffer_size": 200},
    TwoTimescaleA2C: {"actor_learning_rate": SLOW, "n_steps": 5},
    TwoTimescalePPO: {"actor_learning_rate": SLOW, "n_steps": 32, "batch_size": 16, "n_epochs": 2},
}
SETTINGS[TwoTimescaleQRDQN] = SETTINGS[TwoTimescaleDQN]


def trained(kind, policy="MlpPolicy", env="CartPole-v1", device="cuda", **settings):
    settings = {"learning_rate": FAST, "seed": 0, "engine": "torch"} | SETTINGS[kind] | settings
    return kind(policy, env, device=device, **settings).learn(160)


def captured(model):
    return [graph.captured is not None for graph in model._update_runner().call.graphs.values()]


def assert_close(first, second, tolerance=1e-5):
    vectors = (model.policy.parameters_to_vector() for model in (first, second))
    np.testing.assert_allclose(*vectors, atol=tolerance, rtol=0)


@pytest.mark.filterwarnings("ignore:`projection_radius`")
@pytest.mark.parametrize("optimizer", [th.optim.Adam, th.optim.RMSprop, th.optim.SGD])
@pytest.mark.parametrize("kind", SETTINGS)
def test_graphs_agree_with_eager_updates_under_decaying_steps(kind, optimizer, monkeypatch):
    settings = {"policy_kwargs": {"optimizer_class": optimizer}, "projection_radius": 5.0}
    replayed = trained(kind, **settings)
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 10**9)
    eager = trained(kind, **settings)
    assert (captured(replayed), captured(eager)) == ([True], [False])
    assert_close(replayed, eager)
    assert replayed.logger.name_to_value["timescale/slow_norm"] <= 5.0001


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C])
def test_images_stay_bytes_and_graphs_agree(kind, monkeypatch):
    def env():
        images = FakeImageEnv(screen_height=40, screen_width=40)
        images.observation_space.seed(0)
        return images

    replayed = trained(kind, "CnnPolicy", env(), device="auto")
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 10**9)
    assert_close(replayed, trained(kind, "CnnPolicy", env()), 1e-4)
    (graph,) = replayed._update_runner().call.graphs.values()
    assert graph.captured is not None
    assert graph._inputs[0].dtype == th.uint8


def test_the_gpu_agrees_with_the_cpu():
    assert_close(trained(TwoTimescaleDQN), trained(TwoTimescaleDQN, device="cpu"), 1e-4)


def test_small_networks_take_the_cpu():
    assert TwoTimescaleDQN("MlpPolicy", "CartPole-v1").engine_name == "fused"
    assert TwoTimescaleDQN("MlpPolicy", "CartPole-v1", device="cuda").engine_name == "torch"


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations * (2 if observations.sum().item() > 0 else 1)


class Counting(FlattenExtractor):
    calls = 0

    def forward(self, observations):
        self.calls += 1
        return observations * (1 + self.calls / 100)


class Noisy(FlattenExtractor):
    def forward(self, observations):
        return observations + np.random.normal(scale=0.1)


@pytest.mark.parametrize("extractor", [Branching, Counting, Noisy])
def test_a_policy_that_cannot_be_captured_runs_eagerly(extractor):
    settings = {"policy_kwargs": {"features_extractor_class": extractor}}
    model = trained(TwoTimescaleDQN, **settings)
    assert not any(captured(model))
    assert_close(model, trained(TwoTimescaleDQN, device="cpu", **settings), 1e-4)


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C])
def test_checkpoints_continue_on_the_gpu_and_load_on_the_cpu(kind, tmp_path):
    model = trained(kind)
    model.save_checkpoint(tmp_path / "run")
    kind.load(tmp_path / "run", "CartPole-v1", device="cpu").learn(200)
    resumed = kind.load_checkpoint(tmp_path / "run", "CartPole-v1", device="cuda")
    assert_close(*(each.learn(100, reset_num_timesteps=False) for each in (model, resumed)))


def test_gsde_and_early_stopping_run_eagerly():
    model = trained(TwoTimescalePPO, env="Pendulum-v1", use_sde=True, target_kl=1e-3)
    assert not any(captured(model))
    assert np.isfinite(model.policy.parameters_to_vector()).all()


def test_a_hook_that_is_added_during_a_run_is_called_at_every_update():
    model, calls = trained(TwoTimescaleA2C), []
    model.learn(100, At(50, lambda m: m.policy.value_net.weight.register_hook(lambda _: calls.append(1))))
    assert len(calls) == 11


def test_a_setting_that_a_loss_reads_keeps_moving_in_a_graph(monkeypatch):
    def annealed():
        model = trained(TwoTimescaleA2C, ent_coef=0.0)
        return model.learn(200, lambda *_: setattr(model, "ent_coef", model.num_timesteps / 100) or True)

    replayed = annealed()
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 10**9)
    assert captured(replayed) == [True]
    assert_close(replayed, annealed())


def test_divergence_is_reported():
    with pytest.raises(ValueError, match="diverged"):
        trained(TwoTimescaleDQN, learning_rate=1e6)


def controller(kind, policy="MlpPolicy", env="Pendulum-v1", **settings):
    settings = {"learning_rate": FAST, "seed": 0, "device": "cuda"} | SETTINGS[TwoTimescaleDQN] | settings
    return kind(policy, env, **settings).learn(160)


@pytest.mark.parametrize(("kind", "n_graphs"), [(TwoTimescaleSAC, 1), (TwoTimescaleTD3, 2)])
@pytest.mark.parametrize("prioritized", [False, True])
def test_continuous_control_replays_a_graph_for_each_kind_of_update(kind, n_graphs, prioritized, monkeypatch):
    replayed = controller(kind, prioritized_replay=prioritized)
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 10**9)
    assert captured(replayed) == [True] * n_graphs
    assert_close(replayed, controller(kind, prioritized_replay=prioritized), 1e-4)


def test_td3_without_noise_agrees_with_the_cpu():
    settings = {"target_policy_noise": 0.0, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    assert_close(controller(TwoTimescaleTD3, **settings), controller(TwoTimescaleTD3, device="cpu", **settings), 1e-4)


@pytest.mark.parametrize("kind", [TwoTimescaleSAC, TwoTimescaleTD3])
def test_a_checkpoint_continues_the_draws_of_the_gpu(kind, tmp_path):
    model = controller(kind)
    model.save_checkpoint(tmp_path / "run")
    kind.load(tmp_path / "run", "Pendulum-v1", device="cpu").learn(40)
    resumed = kind.load_checkpoint(tmp_path / "run", "Pendulum-v1", device="cuda")
    assert_close(*(each.learn(100, reset_num_timesteps=False) for each in (model, resumed)), 1e-4)


@pytest.mark.parametrize("kind", [TwoTimescaleSAC, TwoTimescaleTD3])
def test_continuous_control_on_images_takes_the_gpu(kind):
    model = controller(
        kind, "CnnPolicy", FakeImageEnv(screen_height=40, screen_width=40, discrete=False), device="auto"
    )
    assert set(captured(model)) == {True}
    assert np.isfinite(model.policy.parameters_to_vector()).all()


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescalePPO])
def test_graphs_read_each_step_s_masks(kind, monkeypatch):
    replayed = trained(kind, env="Taxi-v4", use_masking=True)
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 10**9)
    assert captured(replayed) == [True]
    assert_close(replayed, trained(kind, env="Taxi-v4", use_masking=True))
