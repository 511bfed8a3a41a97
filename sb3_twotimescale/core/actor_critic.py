"""A slow actor ω and a fast critic θ: what the bilevel paper's Algorithm 3 and PPO share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from sb3_twotimescale.checks import flag, number
from sb3_twotimescale.core.loop.on_policy import CompiledRounds, OnPolicyLoop
from sb3_twotimescale.core.on_policy import OnPolicy
from sb3_twotimescale.core.optimizers import side_parameters, split_by_timescale
from sb3_twotimescale.core.timescales import actor_step
from sb3_twotimescale.engines.phases import Gradient, Phase, Project, Report, Step
from sb3_twotimescale.jit import guarded_kernel
from sb3_twotimescale.policies.layers import NormalizedReLUForTanh
from sb3_twotimescale.policies.policies import TwoTimescaleActorCriticPolicy, TwoTimescaleMaskablePolicy
from sb3_twotimescale.policies.statistics import compute_value_bound
from sb3_twotimescale.schedules import StepSize
from sb3_twotimescale.settings import SlowStep, setting

# What the preset "sb3" makes of the settings that SB3's actor-critics lack.
STOCK_ACTOR_CRITIC = {"joint_clipping": True, "projection_radius": None}
# What `use_masking` makes of a policy's class.
MASKABLE: dict[Any, Any] = {kind: MaskablePPO.policy_aliases[name] for name, kind in PPO.policy_aliases.items()}
MASKABLE[TwoTimescaleActorCriticPolicy] = TwoTimescaleMaskablePolicy


@guarded_kernel
def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """1 − Var[returns − values] / Var[returns]. NumPy would take as long for this as an update of A2C does."""
    mean_error = mean_return = error_squares = return_squares = 0.0
    for i in range(len(returns)):
        mean_error += (returns[i] - values[i]) / len(returns)
        mean_return += returns[i] / len(returns)
    for i in range(len(returns)):
        error_squares += (returns[i] - values[i] - mean_error) ** 2
        return_squares += (returns[i] - mean_return) ** 2
    return 1 - error_squares / return_squares if return_squares else np.nan


class ActorCritic(OnPolicy):
    """β is ``learning_rate`` and α is ``actor_learning_rate``. ω is all that the policy depends on."""

    SLOW_SETTING = "actor_learning_rate"

    OWN_POLICY = TwoTimescaleActorCriticPolicy
    NORMALIZED_ACTIVATION = NormalizedReLUForTanh
    LEAST_VALUE_RATE = 1e-2

    actor_learning_rate: Any = SlowStep()
    ent_coef: float = setting(number)
    vf_coef: float = setting(number, 0)
    normalize_advantage: bool = setting(flag)
    joint_clipping: bool = setting(flag)
    use_masking: bool = setting(flag, fixed=True)

    def make_update(self, joint_clipping: bool) -> Sequence[Phase]:
        """θ ← θ − β ∇_θ loss and ω ← Π[ω − α ∇_ω loss], from one gradient at the old θ and ω.

        :param joint_clipping: clip both sides' gradients as one vector, and not each on its own
        """
        fast, slow = self._fast_parameters(), self._slow_parameters()
        groups = [fast + slow] if joint_clipping else [fast, slow]
        return [Gradient(self, "compute_loss", groups), Step(self.policy.optimizer), Project(slow)]

    def evaluate_batch(self, batch: RolloutBufferSamples) -> tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor]:
        """What an actor-critic loss is made of.

        :param batch: the argument of ``compute_loss``
        :return: the values, the actions' log-probabilities, the entropies, and the advantages, scaled as the settings
            say; each of shape (batch,). Without a closed form, −log π stands in for the entropy.
        """
        actions = batch.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions
        masks = {"action_masks": batch.action_masks} if self.use_masking else {}  # type: ignore[attr-defined]
        values, log_prob, entropy = self.policy.evaluate_actions(batch.observations, actions, **masks)
        advantages = self.standardized(batch.advantages)
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return values.flatten(), log_prob, -log_prob if entropy is None else entropy, advantages

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        if given["use_masking"]:  # so that the aids are built in as they are for the names of these classes
            given["policy"] = next((x for x, masked in MASKABLE.items() if masked is given["policy"]), given["policy"])
        return super()._defaults(given)

    def _derived_slow_step(self) -> StepSize:
        return actor_step(self)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.use_masking:
            self.policy_class = MASKABLE.get(self.policy_class, self.policy_class)
        if self.use_masking != issubclass(self.policy_class, MaskableActorCriticPolicy):
            raise ValueError(
                f"`use_masking=True` goes with a policy that extends sb3-contrib's MaskableActorCriticPolicy, but this "
                f"model has `use_masking={self.use_masking}` and {self.policy_class.__name__}"
            )
        if self.use_masking and self.use_sde:
            raise ValueError("`use_sde` needs continuous actions, so it can't be combined with `use_masking`")
        if self.normalize_advantage and self.n_steps * self.n_envs == 1:
            raise ValueError("`normalize_advantage` needs more than one sample: raise `n_steps`, or use more envs")

    def _update_options(self) -> tuple[Any, ...]:
        return (self.joint_clipping,)

    def _adopt_policy(self) -> None:
        super()._adopt_policy()
        split_by_timescale(self.policy)  # at once, since the next callback may address a group by its number

    def _fast_parameters(self) -> list[th.Tensor]:
        split_by_timescale(self.policy)  # the user may have given it a new optimiser, or another group
        return side_parameters(self.policy.optimizer, "fast")

    def _slow_parameters(self) -> list[th.Tensor]:
        split_by_timescale(self.policy)
        return side_parameters(self.policy.optimizer, "slow")

    def _update_learning_rate(self, optimizers: Any) -> None:
        if "timescale" not in self.policy.optimizer.param_groups[-1]:
            split_by_timescale(self.policy)
        super()._update_learning_rate(optimizers)

    def _passes(self) -> tuple[int, int | None]:
        """The passes over a rollout, and the size of their shuffled minibatches; None takes the rollout as it is."""
        raise NotImplementedError

    def _loop_class(self) -> type:
        return OnPolicyLoop

    def train(self) -> None:
        """Update both sides from the rollout buffer."""
        if (plan := self._plan) is None:
            with self._training():
                return ActorCritic.train(self)
        self._read_schedules()
        self._start_statistics()
        rounds = self._passes()[1] and plan.compiled(CompiledRounds, whole_loop=False)
        if not (rounds and rounds.learn()):
            self._learn_from_rollout()
        if plan.watched and hasattr(self, "_logger"):
            self._record_training()

    def _learn_from_rollout(self, is_tracked: bool = False) -> None:
        """The passes end early if the loss says so.

        :param is_tracked: whether the running statistics have been updated from this rollout already
        """
        (n_epochs, batch_size), reports, steps = self._passes(), list[Report](), self._run.n_gradient_steps
        if batch_size is not None and not is_tracked:
            self._track_buffer()  # first, so that the updates see this rollout in its own units
        for _ in range(n_epochs):
            self._n_updates, last_epoch = self._n_updates + 1, len(reports)
            for batch in self._plan.buffer(self.rollout_buffer).batches(batch_size):
                if batch_size is None:
                    self._track_buffer(batch)
                reports += filter(None, [self._update(batch)])  # a GPU reports one update late
                if reports and reports[-1].stopped:
                    break
            if reports and reports[-1].stopped:
                break
        self._run.n_slow_steps += self._run.n_gradient_steps - steps
        if batch_size is not None:
            reports += [report for report in self._settle() if report.metrics]  # the statistics' step has none
            self._summarise(list(reports[0].metrics), np.array([[*x.metrics.values()] for x in reports]), last_epoch)

    def _summarise(self, names: list[str], metrics: np.ndarray, last_epoch: int) -> None:
        """As in SB3, the loss is the last minibatch's, the KL estimate the last epoch's mean, and all else the mean.

        :param metrics: of shape (updates, names)
        """
        if len(metrics) == 1:
            self._run.metrics = dict(zip(names, metrics[0].tolist(), strict=True))
            return
        starts = {"loss": -1, "approx_kl": last_epoch}
        self._run.metrics = {name: float(metrics[starts.get(name, 0) :, i].mean()) for i, name in enumerate(names)}

    def _track_buffer(self, batch: Any = None) -> None:
        """:param batch: the whole rollout, if the caller has it"""
        if not self._tracks:
            return
        if self._value_head is not None:
            self._value_head.value_bound.fill_(compute_value_bound(self._run.largest_reward, self.gamma))
        self._run_phases(self._tracking, batch or self._plan.buffer(self.rollout_buffer).whole())

    def _projection(self) -> list[Phase]:
        return [Project(self._slow_parameters())]

    def _finish_foreign_update(self) -> None:
        self._run.n_slow_steps += 1
        self._run_phases(self._projection)

    def _record_training(self) -> None:
        super()._record_training()
        buffer, log_std = self.rollout_buffer, self.policy._parameters.get("log_std")
        if buffer.full:
            explained = explained_variance(buffer.values.ravel(), buffer.returns.ravel())
            self.logger.record("train/explained_variance", explained)
        if log_std is not None:
            self.logger.record("train/std", float(np.exp(log_std.numpy(force=True)).sum()) / log_std.numel())

    def _tracking_error(self) -> float:
        """‖returns − values‖ / ‖returns‖ over the last rollout."""
        size = np.linalg.norm(self.rollout_buffer.returns)
        return float(np.linalg.norm(self.rollout_buffer.advantages) / size) if size else math.nan
