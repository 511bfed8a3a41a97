"""A fast network θ and its slow target ω: what the bilevel paper's Algorithms 1 and 2 share."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.utils import get_parameters_by_name

from sb3_twotimescale.checks import choice, integer
from sb3_twotimescale.core.off_policy import OffPolicy
from sb3_twotimescale.core.timescales import relative_distance
from sb3_twotimescale.engines.phases import Follow, Gradient, Limits, Phase, Project, Report, Step, optimized
from sb3_twotimescale.loops.off_policy import NO_TARGET, Target
from sb3_twotimescale.policies.policies import TargetAnswers
from sb3_twotimescale.schedules import PowerLaw, StepSize
from sb3_twotimescale.settings import SlowStep, setting

STOCK_INTERVAL = 10_000  # env steps between SB3's hard copies


class TargetLearning(OffPolicy):
    """β is ``learning_rate`` and α is ``tau``. With a ``target_update_interval``, ω moves once in that many steps."""

    SLOW_SETTING = "tau"
    NETWORK: ClassVar[str] = "q_net"  # the policy's attribute for θ; ω's ends in `_target`

    LEAST_VALUE_RATE = 3e-4

    predict_with: str = setting(choice, ("auto", "slow", "fast"))
    tau: Any = SlowStep(high=1.0)
    target_update_interval: Any = setting(integer, 1, optional=True)

    _n_calls = 0

    def make_update(self, moves_target: bool) -> Sequence[Phase]:
        """θ ← θ − β ∇_θ loss(θ, ω) and ω ← Π[(1 − α) ω + α θ]. Both read the old θ and ω, so ω moves first.

        :param moves_target: False if ω follows an interval instead
        """
        optimizer, (follow, project), tracking = self.policy.optimizer, self._target_phases(), self._tracking()
        gradient = Gradient(self, "compute_loss", [optimized(optimizer)], prioritizes=self.prioritized_replay)
        phases = [gradient, *[follow] * moves_target, Step(optimizer)]
        return [*phases, *tracking, project] if moves_target or tracking else phases  # tracking rescales ω's last layer

    def _target_phases(self) -> list[Phase]:
        online, target = self._networks()
        return [Follow(target, online), Project(list(target.parameters()))]

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = super()._defaults(given)
        if isinstance(defaults["tau"], PowerLaw):
            self._choices.tau = defaults.pop("tau")
        return defaults

    def _derived_slow_step(self) -> StepSize:
        return self._choices.tau or 1.0 if self.target_update_interval is None else 1.0

    def _interval(self) -> int | None:
        """The env steps between two steps of ω, or None for one with every update."""
        return self.target_update_interval or (STOCK_INTERVAL if vars(self)["tau"] == 1 else None)

    def _on_setting(self, name: str) -> None:
        super()._on_setting(name)
        if name in ("predict_with", "tau", "target_update_interval") and "policy" in vars(self):
            self._choose_answer()

    def _setup_model(self) -> None:
        super()._setup_model()
        self._choose_answer()
        if self.n_envs > (self.target_update_interval or self.n_envs):
            warnings.warn(  # scripts filter SB3's warning by its first words
                f"The number of environments used is greater than `target_update_interval` ({self.n_envs} against "
                f"{self.target_update_interval}), so the target moves only once for each step of them all.",
                stacklevel=2,
            )

    def _choose_answer(self) -> None:
        """Tell the policy which network ``predict`` asks. A target that is a rare copy of θ is only an older θ."""
        if isinstance(self.policy, TargetAnswers):
            follows = self._interval() is None
            self.policy.uses_target = self.predict_with == "slow" or (self.predict_with == "auto" and follows)
        elif self.predict_with == "slow":
            raise ValueError(f'`predict_with="slow"` needs a policy that extends {self.OWN_POLICY.__name__}')

    def _update_options(self) -> tuple[Any, ...]:
        return (self._interval() is None,)

    def _networks(self) -> tuple[Any, Any]:
        return getattr(self.policy, self.NETWORK), getattr(self.policy, f"{self.NETWORK}_target")

    def _fast_parameters(self) -> list[th.Tensor]:
        return list(self._networks()[0].parameters())

    def _slow_parameters(self) -> list[th.Tensor]:
        return list(self._networks()[1].parameters())

    def _tracking_error(self) -> float:
        return relative_distance(*self._networks())

    def _adopt_policy(self) -> None:
        super()._adopt_policy()
        self._create_aliases()  # type: ignore[attr-defined]
        self.batch_norm_stats, self.batch_norm_stats_target = (
            get_parameters_by_name(network, ["running_"]) for network in self._networks()
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "batch_norm_stats", "batch_norm_stats_target"]

    def _learn_from(self, batch: Any, due: bool) -> Report | None:
        return self._update(batch, self._timescales.slow_step() if self._interval() is None else 0.0)

    def _on_step(self) -> None:
        """After each step of the envs: move ω if it follows an interval and one has passed."""
        self._n_calls += 1
        if (period := self._period()) and self._n_calls % period == 0:
            self._move_target()

    def _period(self) -> int | None:
        """The steps of all envs between two steps of ω, if it follows an interval."""
        interval = self._interval()
        return interval and max(interval // self.n_envs, 1)

    def _target_interval(self) -> tuple[Target, float]:
        if (period := self._period()) is None:
            return super()._target_interval()
        self._plan.mover = mover = self._plan.engine.updater(self._target_phases).runner(None)
        if mover.name != "fused" or type(self.tau) is not float:
            return NO_TARGET, period - self._n_calls % period - 1
        mover.numbers[:] = Limits(math.inf, self.tau, self.radius)
        return Target(mover.program.code, mover.report, period, self._n_calls), math.inf

    def _count_steps(self, steps: int) -> None:
        if period := self._period():
            self._run.n_slow_steps += (self._n_calls % period + steps) // period
        self._n_calls += steps

    def _count_updates(self, updates: int) -> None:
        super()._count_updates(updates)
        self._run.n_slow_steps += updates * (self._interval() is None)

    def _move_target(self) -> None:
        self._run.n_slow_steps += 1
        self._run_phases(self._target_phases, tau=self._timescales.slow_step())

    def _finish_foreign_update(self) -> None:
        if self._interval() is None:
            self._move_target()
