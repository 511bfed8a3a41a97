"""Twin delayed deterministic policy gradient on three timescales."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch as th
from stable_baselines3 import TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.td3.policies import TD3Policy

from sb3_twotimescale.buffers.replay import Transitions
from sb3_twotimescale.checks import integer, number
from sb3_twotimescale.core.continuous import ContinuousControl
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.engines.losses import Loss
from sb3_twotimescale.engines.phases import Delay, Phase
from sb3_twotimescale.policies.policies import TwoTimescaleTD3Policy
from sb3_twotimescale.schedules import StepSize
from sb3_twotimescale.settings import DEFAULT, Default, setting


@documented
class TwoTimescaleTD3(ContinuousControl, TD3):
    """TD3 with fast critics θ, a slow actor ω and slower targets θ′ and ω′. The last three are projected onto a ball::

        y = r + γ min_i Q_θ′i(s′, μ_ω′(s′) + clipped noise)
        θ ← θ − β ∇ Σ_i (Q_θi(s, a) − y)²
        ω ← ω + α ∇Q_θ1(s, μ_ω(s))        θ′ ← (1 − τ) θ′ + τ θ        ω′ ← (1 − τ) ω′ + τ ω

    The last line runs once in ``policy_delay`` updates. It takes every argument of SB3's ``TD3``. A step size is a
    number, a function of the progress remaining, or a ``PowerLaw``, which counts the critics' updates.

    :param learning_rate: β, the step size of the critics.
    :param tau: τ, the step size of the targets.
    :param exploration_steps: the env steps over which the share of uniformly random actions falls from 1 to 0.
        Without images, the default is multiplied by the cube root of the number of envs.
    :param exploration_hold: the most steps for which such an action is held; 1 turns holding off. Holds are cut
        short in an env whose reward changes under most of them.
    :param cut_returns: whether an n-step return ends before such an action.
    :param policy_delay: the critics' updates for each one of the actor and the targets.
    :param target_policy_noise: the standard deviation of the noise on the target's actions.
    :param target_noise_clip: the bound on that noise.
    """

    STOCK_CLASS = TD3
    OWN_POLICY = TwoTimescaleTD3Policy
    FOLLOWED = ("critic", "actor")
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = ContinuousControl.VECTOR_DEFAULTS | {"exploration_noise": 0.1}

    policy_delay: int = setting(integer, 1)
    target_policy_noise: float = setting(number, 0)
    target_noise_clip: float = setting(number, 0)

    def __init__(
        self,
        policy: str | type[TD3Policy],
        env: GymEnv | str | None,
        learning_rate: StepSize | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: StepSize | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str | None = None,
        prioritized_replay: bool | None = None,
        priority_exponent: float | None = None,
        importance_sampling_exponent: float | None = None,
        actor_learning_rate: StepSize | None = None,
        exploration_steps: int | None = None,
        exploration_hold: int | None = None,
        exploration_noise: float | None = None,
        cut_returns: bool | None = None,
        max_grad_norm: float | Default | None = DEFAULT,
        projection_radius: float | str | Default | None = DEFAULT,
        scale_observations: bool | None = None,
        scale_values: bool | None = None,
        layer_norm: bool | None = None,
        engine: str = "auto",
    ) -> None:
        self._construct(locals())

    def compute_targets(self, batch: Transitions) -> th.Tensor:
        """y, in shape (batch, 1).

        :param batch: transitions whose dones, rewards and discounts (γⁿ) have the shape (batch, 1)
        """
        actions, bound = self.actor_target(batch.next_observations), self.target_noise_clip
        noise = (th.randn_like(actions) * self.target_policy_noise).clamp(-bound, bound)
        values = th.cat(self.critic_target(batch.next_observations, (actions + noise).clamp(-1, 1)), 1)
        return batch.rewards + (1 - batch.dones) * batch.discounts * values.amin(1, keepdim=True)

    def compute_loss(self, batch: Transitions) -> Loss | th.Tensor:
        """The sum of the critics' mean squared errors.

        :param batch: transitions whose actions lie in [−1, 1]
        """
        return self._critics_loss(batch, 1.0)

    def compute_actor_loss(self, batch: Transitions) -> Loss | th.Tensor:
        """The mean of −Q_θ1(s, μ_ω(s)).

        :param batch: the one that the critics have just learned from
        """
        return Loss(
            -self.standardized(self.critic.q1_forward(batch.observations, self.actor(batch.observations))).mean()
        )

    def make_update(self) -> Sequence[Phase]:
        """The critics move, and if the update is due, so does all that is slow: the running statistics too."""
        slow = [*self._actor_phases([self.actor.optimizer]), *self._target_phases(), *self._tracking()]
        return [*self._critic_phases(), Delay(), *slow, *self._projection()]

    def _update_options(self) -> tuple[Any, ...]:
        return ()

    def _delay(self) -> tuple[int, int]:
        return self.policy_delay, self._n_updates + 1

    def _count_updates(self, updates: int) -> None:
        self._run.n_slow_steps += (self._n_updates % self.policy_delay + updates) // self.policy_delay
        super()._count_updates(updates)
