"""Soft actor-critic on three timescales."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.sac.policies import SACPolicy

from sb3_twotimescale.buffers.replay import Transitions
from sb3_twotimescale.checks import flag, integer
from sb3_twotimescale.core import gsde
from sb3_twotimescale.core.continuous import ContinuousControl
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.engines.losses import Loss
from sb3_twotimescale.engines.phases import Delay, Phase
from sb3_twotimescale.policies.policies import TwoTimescaleSACPolicy
from sb3_twotimescale.sac import entropy
from sb3_twotimescale.schedules import StepSize
from sb3_twotimescale.settings import DEFAULT, Default, setting


@documented
class TwoTimescaleSAC(ContinuousControl, SAC):
    """SAC with fast critics θ, a slow actor ω and slower targets θ′. The last two are projected onto a ball::

        y = r + γ [min_i Q_θ′i(s′, a′) − c log π_ω(a′|s′)], where a′ ~ π_ω(·|s′)
        θ ← θ − β ∇ Σ_i (Q_θi(s, a) − y)² / 2
        ω ← ω + α ∇[min_i Q_θi(s, ã) − c log π_ω(ã|s)], where ã ~ π_ω(·|s)
        θ′ ← (1 − τ) θ′ + τ θ

    It takes every argument of SB3's ``SAC``. A step size is a number, a function of the progress remaining, or a
    ``PowerLaw``.

    :param learning_rate: β, the step size of the critics and of a learned entropy coefficient.
    :param tau: τ, the step size of the target critics.
    :param exploration_steps: the env steps over which the share of uniformly random actions falls from 1 to 0.
        Without images, the default is multiplied by the cube root of the number of envs.
    :param exploration_hold: the most steps for which such an action is held; 1 turns holding off. Holds are cut
        short in an env whose reward changes under most of them.
    :param cut_returns: whether an n-step return ends before such an action.
    :param ent_coef: c, the weight of the entropy. ``"auto"`` learns it, and ``"auto_0.1"`` does so from 0.1. With
        ``scale_values``, plain ``"auto"`` learns it in units of the rewards' mean magnitude.
    :param target_entropy: the entropy that a learned c aims at; ``"auto"`` is minus the size of an action.
    :param target_update_interval: the updates for each step of the targets.
    :param use_sde_at_warmup: whether gSDE, and not chance, chooses the actions before ``learning_starts``.
    """

    STOCK_CLASS = SAC
    OWN_POLICY = TwoTimescaleSACPolicy
    FOLLOWED = ("critic",)
    # An n-step return would lack the entropy of its intermediate steps.
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = ContinuousControl.VECTOR_DEFAULTS | {"n_steps": 1}

    ent_coef: Any = setting(entropy.read_ent_coef)
    target_entropy: Any = setting(entropy.read_target_entropy)
    target_update_interval: int = setting(integer, 1)
    use_sde: bool = setting(flag, fixed=True)
    sde_sample_freq: int = setting(integer, -1)
    use_sde_at_warmup: bool = setting(flag)
    log_ent_coef: Any

    def __init__(
        self,
        policy: str | type[SACPolicy],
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
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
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

    def entropy_coefficient(self) -> th.Tensor:
        """c in the env's units of reward, as a scalar without a gradient."""
        if not entropy.is_learned(self):
            return self.ent_coef_tensor
        learned, unit = self.log_ent_coef.detach().exp().reshape(()), entropy.unit(self.policy)
        return learned if unit is None else learned * unit

    def sample_actions(self, observations: Any) -> tuple[th.Tensor, th.Tensor]:
        """Actions in [−1, 1] from the actor, and their log-probabilities in shape (batch, 1). Both have gradients.

        :param observations: a batch of them as tensors
        """
        with gsde.own_noise(self.actor) if self.use_sde else nullcontext():
            actions, log_prob = self.actor.action_log_prob(observations)
        return actions, log_prob.reshape(-1, 1)

    def compute_targets(self, batch: Transitions) -> th.Tensor:
        """y, in shape (batch, 1).

        :param batch: transitions whose dones, rewards and discounts (γⁿ) have the shape (batch, 1)
        """
        actions, log_prob = self.sample_actions(batch.next_observations)
        values = th.cat(self.critic_target(batch.next_observations, actions), 1).amin(1, keepdim=True)
        return batch.rewards + (1 - batch.dones) * batch.discounts * (values - self.entropy_coefficient() * log_prob)

    def compute_loss(self, batch: Transitions) -> Loss | th.Tensor:
        """Half the sum of the critics' mean squared errors.

        :param batch: transitions whose actions lie in [−1, 1]
        """
        return self._critics_loss(batch, 0.5)

    def compute_actor_loss(self, batch: Transitions) -> Loss | th.Tensor:
        """The mean of c log π − min Q, plus the loss of a learned c, which no weight has a part in.

        :param batch: the one that the critics have just learned from
        """
        (actions, log_prob), coefficient = self.sample_actions(batch.observations), self.entropy_coefficient()
        values = th.cat(self.critic(batch.observations, actions), 1).min(1, keepdim=True).values
        loss = self.standardized(coefficient * log_prob - values).mean()
        if not entropy.is_learned(self):
            return Loss(loss, {"ent_coef": coefficient})
        tuning = -(self.log_ent_coef * (log_prob.detach() + self.target_entropy).mean()).sum()
        if (unit := entropy.unit(self.policy)) is not None:  # it is 0 while all rewards have been
            tuning = tuning * (unit > 0)
        return Loss(loss + tuning, {"actor_loss": loss, "ent_coef": coefficient, "ent_coef_loss": tuning})

    def make_update(self, delays_targets: bool, ent_coef_optimizer: th.optim.Optimizer | None) -> Sequence[Phase]:
        """The critics move, then the actor and c, and then the targets follow the new critics.

        :param delays_targets: whether the targets move only in some updates
        :param ent_coef_optimizer: None for a fixed c
        """
        optimizers = [self.actor.optimizer, *filter(None, [ent_coef_optimizer])]
        steps, slow = (
            [*self._critic_phases(), *self._actor_phases(optimizers)],
            [*self._tracking(), *self._projection()],
        )
        if delays_targets:
            return [*steps, *slow, Delay(), *self._target_phases(), *self._projection()]
        return [*steps, *self._target_phases(), *slow]

    def _update_options(self) -> tuple[Any, ...]:
        return self.target_update_interval > 1, self.ent_coef_optimizer

    def _delay(self) -> tuple[int, int]:
        """SB3 counts within each round, so with one update a round its interval has no effect."""
        return self.target_update_interval, -1 if self.preset == "sb3" else self._n_updates

    def _count_updates(self, updates: int) -> None:
        super()._count_updates(updates)
        self._run.n_slow_steps += updates

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [*super()._optimizers(), *filter(None, [self.ent_coef_optimizer])]

    def _build_policy(self) -> Any:
        self.policy_kwargs["use_sde"], self.log_ent_coef = self.use_sde, None
        return super()._build_policy()

    def _adopt_policy(self) -> None:
        if (variable := vars(self).get("ent_coef_tensor", self.log_ent_coef)) is not None:
            variable.data = variable.data.to(self.policy.device)
        super()._adopt_policy()

    def _setup_model(self) -> None:
        super()._setup_model()
        self._follow_entropy_settings()

    def _follow_entropy_settings(self) -> None:
        if self.target_entropy == "auto":
            vars(self)["target_entropy"] = -float(math.prod(self.action_space.shape or ()))
        entropy.follow_setting(self)

    def _on_setting(self, name: str) -> None:
        super()._on_setting(name)
        if name in ("ent_coef", "target_entropy") and "policy" in vars(self):
            self._follow_entropy_settings()

    def _after_stock_variables(self) -> None:
        unit = entropy.unit(self.policy)
        if entropy.is_learned(self) and unit is not None and unit > 0:
            self.log_ent_coef.data -= unit.log()

    def _fit_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """c may have been fixed and now be learned, or the reverse."""
        name, optimizer = "ent_coef_optimizer", self.ent_coef_optimizer
        if optimizer is None:
            return {key: state for key, state in weights.items() if key != name}
        return {name: optimizer.state_dict()} | weights
