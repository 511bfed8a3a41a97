"""Two-timescale quantile regression DQN."""

from typing import Any, ClassVar

import torch as th
from sb3_contrib import QRDQN
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv

from sb3_twotimescale.buffers.replay import Transitions
from sb3_twotimescale.core.exploration import STOCK_Q_LEARNING, QLearning
from sb3_twotimescale.core.off_policy import PRIORITY_DEFAULTS
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.engines.losses import Loss, quantile_huber_loss
from sb3_twotimescale.policies.policies import TwoTimescaleQRDQNPolicy
from sb3_twotimescale.schedules import PowerLaw, StepSize
from sb3_twotimescale.settings import DEFAULT, Default


def _of_actions(quantiles: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """The quantiles (batch, quantiles) of ``actions`` (batch, 1)."""
    return quantiles.gather(2, actions[:, None].expand(-1, quantiles.shape[1], 1)).squeeze(2)


@documented
class TwoTimescaleQRDQN(QLearning, QRDQN):
    """QR-DQN whose target network is a slow variable with its own step size, projected onto a ball::

        z′ = r + γ z_ω(s′, a′), where a′ has the largest mean of z_ω(s′, ·)
        θ ← θ − β ∇ Σ_i mean_j |τ_i − 1[z′_j < z_i]| huber(z_i − z′_j)        ω ← Π[(1 − α) ω + α θ]

    z are the quantiles z_θ(s, a) at the levels τ. It takes every argument of sb3-contrib's ``QRDQN``.

    :param learning_rate: β, the step size of the quantile network.
    """

    STOCK_CLASS = QRDQN
    NETWORK = "quantile_net"
    OWN_POLICY = TwoTimescaleQRDQNPolicy
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(2e-3, power=0.6, offset=1e4),
        "tau": PowerLaw(1e-2, power=0.9, offset=5e4),
        "buffer_size": 1_000_000,
        "learning_starts": 100,
        "batch_size": 32,
        "train_freq": 1,
        "gradient_steps": 1,
        "n_steps": 5,
        "double_q": True,
        "max_grad_norm": None,
        "projection_radius": "auto",
        **PRIORITY_DEFAULTS,
        "scale_observations": True,
        "scale_values": True,
        "layer_norm": True,
        "predict_with": "auto",
        "cut_returns": True,
        "exploration_steps": 10_000,
        "exploration_initial_eps": 1.0,
        "exploration_final_eps": 0.05,
        "exploration_hold": 100,
        "hold_throughout": False,
        "policy_kwargs": {"net_arch": [64, 64], "n_quantiles": 16},
    }
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "scale_values": False,
        "layer_norm": False,
        "cut_returns": False,
        "n_steps": 3,
        "learning_rate": PowerLaw(5e-5, power=0.6, offset=2e6),
        "tau": PowerLaw(4e-3, power=0.9, offset=2e6),
        "buffer_size": 100_000,
        "batch_size": 32,
        "train_freq": 4,
        "exploration_steps": 250_000,
        "exploration_final_eps": 0.01,
        "exploration_hold": 1,
        "policy_kwargs": {},
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {"sb3": STOCK_Q_LEARNING}

    def __init__(
        self,
        policy: str | type[QRDQNPolicy],
        env: GymEnv | str | None,
        learning_rate: StepSize | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: StepSize | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | Default | None = DEFAULT,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str | None = None,
        use_masking: bool = False,
        prioritized_replay: bool | None = None,
        priority_exponent: float | None = None,
        importance_sampling_exponent: float | None = None,
        double_q: bool | None = None,
        exploration_steps: int | None = None,
        exploration_hold: int | None = None,
        hold_throughout: bool | None = None,
        cut_returns: bool | None = None,
        projection_radius: float | str | Default | None = DEFAULT,
        scale_observations: bool | None = None,
        scale_values: bool | None = None,
        layer_norm: bool | None = None,
        predict_with: str | None = None,
        engine: str = "auto",
    ) -> None:
        self._construct(locals())

    def compute_loss(self, batch: Transitions) -> Loss | th.Tensor:
        """The mean quantile Huber loss. The networks' outputs have the shape (batch, quantiles, actions).

        :param batch: transitions whose actions, dones, rewards and discounts (γⁿ) have the shape (batch, 1)
        """
        with th.no_grad():
            next_quantiles = self.quantile_net_target(batch.next_observations)
            judge = self.quantile_net(batch.next_observations) if self.double_q else next_quantiles
            best = _of_actions(next_quantiles, self.among_legal(judge.mean(1), batch).argmax(1, keepdim=True))
            targets = batch.rewards + (1 - batch.dones) * batch.discounts * best
        quantiles = _of_actions(self.quantile_net(batch.observations), batch.actions.long())
        losses = quantile_huber_loss(self.standardized(quantiles), self.standardized(targets))[:, None]
        return Loss(self.average(losses, batch), targets=targets, priorities=losses)
