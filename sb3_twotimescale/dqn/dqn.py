"""Two-timescale Q-learning: Algorithm 1 of the bilevel paper."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_twotimescale.buffers.replay import Transitions
from sb3_twotimescale.checks import choice
from sb3_twotimescale.core.exploration import STOCK_Q_LEARNING, QLearning
from sb3_twotimescale.core.off_policy import PRIORITY_DEFAULTS
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.engines.losses import Loss, penalties
from sb3_twotimescale.policies.policies import TwoTimescaleDQNPolicy
from sb3_twotimescale.schedules import PowerLaw, StepSize
from sb3_twotimescale.settings import DEFAULT, Default, setting


@documented
class TwoTimescaleDQN(QLearning, DQN):
    """DQN whose target network ω is a slow variable with its own step size, projected onto a ball::

        δ = Q_θ(s, a) − r − γ max Q_ω(s′, ·)
        θ ← θ − β δ ∇Q_θ(s, a)        ω ← Π[(1 − α) ω + α θ]

    It takes every argument of SB3's ``DQN``. A step size is a number, a function of the progress remaining, or a
    ``PowerLaw``.

    :param learning_rate: β, the step size of the Q-network.
    :param loss: ``"mse"`` for δ²/2, or ``"huber"``.
    """

    STOCK_CLASS = DQN
    OWN_POLICY = TwoTimescaleDQNPolicy
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(1e-3, power=0.6, offset=2e4),
        "tau": PowerLaw(1e-2, power=0.9, offset=5e4),
        "buffer_size": 1_000_000,
        "learning_starts": 100,
        "batch_size": 32,
        "train_freq": 1,
        "gradient_steps": 1,
        "n_steps": 4,
        "loss": "mse",
        "double_q": True,
        "max_grad_norm": 10,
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
        "policy_kwargs": {"net_arch": [64, 64]},
    }
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "scale_values": False,
        "layer_norm": False,
        "cut_returns": False,
        "n_steps": 3,
        "learning_rate": PowerLaw(1e-4, power=0.6, offset=2e6),
        "tau": PowerLaw(4e-3, power=0.9, offset=2e6),
        "buffer_size": 100_000,
        "batch_size": 32,
        "train_freq": 4,
        "loss": "huber",
        "exploration_steps": 250_000,
        "exploration_final_eps": 0.01,
        "exploration_hold": 1,
        "policy_kwargs": {},
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "sb3": STOCK_Q_LEARNING | {"loss": "huber"},
        "paper": {
            "learning_rate": PowerLaw(1e-2, power=0.6, offset=1e4),
            "tau": PowerLaw(1e-2, power=0.9, offset=1e4),
            "n_steps": 1,
            "loss": "mse",
            "double_q": False,
            "max_grad_norm": None,
            "policy_kwargs": {"optimizer_class": th.optim.SGD},
        },
    }

    loss: str = setting(choice, ("huber", "mse"))

    def __init__(
        self,
        policy: str | type[DQNPolicy],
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
        loss: str | None = None,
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
        """The mean of δ²/2, or of Huber's loss.

        :param batch: transitions whose actions, dones, rewards and discounts (γⁿ) have the shape (batch, 1)
        """
        with th.no_grad():
            next_values = self.q_net_target(batch.next_observations)
            if self.double_q:
                choices = self.among_legal(self.q_net(batch.next_observations), batch).argmax(1, keepdim=True)
                best = next_values.gather(1, choices)
            else:
                best = self.among_legal(next_values, batch).amax(1, keepdim=True)
            targets = batch.rewards + (1 - batch.dones) * batch.discounts * best
        errors = self.standardized(self.q_net(batch.observations).gather(1, batch.actions.long()) - targets)
        return Loss(self.average(penalties(errors, self.loss), batch), targets=targets, priorities=errors)
