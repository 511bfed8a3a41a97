"""The slow/fast pair around each update: step sizes, the ball, divergence, and the ``timescale/`` metrics."""

import math
import warnings
from functools import lru_cache
from typing import TYPE_CHECKING

import torch as th

from sb3_twotimescale.checks import DivergenceError, number
from sb3_twotimescale.engines.autograd import total_norm
from sb3_twotimescale.engines.phases import Report
from sb3_twotimescale.schedules import PowerLaw, StepSize, step_at

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm

AUTO_RADIUS = 1000.0  # times the initial norm of the slow weights, or times 1 if that is more
# Weights have blown up once their norm passes both these multiples: of the automatic radius, and of the largest
# value that the rewards so far could add up to.
RADII_TO_DIVERGE, VALUES_TO_DIVERGE = 10.0, 100.0


@th.no_grad()
def norm(tensors: list[th.Tensor]) -> float:
    return total_norm(tensors).item()


@lru_cache(maxsize=64)
def slower(step: float | PowerLaw, ratio: PowerLaw) -> PowerLaw:
    """``step`` times a decaying ratio, as one power law whose power stays at most 1 where it can."""
    if not isinstance(step, PowerLaw):
        return PowerLaw(step * ratio.scale, ratio.power, ratio.offset)
    power = round(step.power + ratio.power, 12)
    return PowerLaw(step.scale * ratio.scale, min(power, 1) if step.power < 1 else power, step.offset)


@th.no_grad()
def relative_distance(network: th.nn.Module, target: th.nn.Module) -> float:
    """‖θ − ω‖ / ‖ω‖."""
    slow: list[th.Tensor] = [*target.parameters()]
    return norm([*th._foreach_sub([*network.parameters()], slow)]) / (norm(slow) or math.nan)


def actor_step(model: "TwoTimescaleAlgorithm") -> StepSize:
    """What a model's ``actor_learning_rate`` is while it is None."""
    step, ratio = model.learning_rate, model._choices.actor_ratio
    if ratio is None or not (isinstance(step, PowerLaw) or model._choices.ratio_for_any_rate):
        return step
    if isinstance(step, float | PowerLaw):
        return slower(step, ratio)
    return lambda progress_remaining: step(progress_remaining) * ratio.at(model._run.n_gradient_steps)


class Timescales:
    """A model's two sides. What it must remember is in the model's ``RunState``."""

    def __init__(self, model: "TwoTimescaleAlgorithm") -> None:
        self._model = model

    def value(self, name: str, step: StepSize) -> float:
        """The present value of a step size or a schedule, which must not be negative, nor for ``tau`` above 1."""
        if type(step) is float:
            return step
        model = self._model
        if type(step) is PowerLaw:
            return step.at(model._run.n_gradient_steps)
        value = step_at(step, model._run.n_gradient_steps, model._current_progress_remaining)
        high = 1.0 if name == "tau" else math.inf
        return value if 0 <= value <= high else number(name, value, 0, high)

    def step(self, name: str) -> float:
        """The present value of the model's step size of this name."""
        return self.value(name, getattr(self._model, name))

    def fast_step(self) -> float:
        return self.step("learning_rate")

    def slow_step(self) -> float:
        return self.step(self._model.SLOW_SETTING)

    def reset_radius(self) -> None:
        self._model._run.auto_radius = AUTO_RADIUS * max(norm(self._model._slow_parameters()), 1.0)

    def _warn_about_radius(self, message: str) -> None:
        if not self._model._run.radius_warned:
            self._model._run.radius_warned = True
            warnings.warn(message, stacklevel=2)

    def warn_if_outside(self) -> None:
        radius = self._model.projection_radius
        if isinstance(radius, float) and (size := norm(self._model._slow_parameters())) > 1.001 * radius:
            self._warn_about_radius(
                f"`projection_radius` = {radius:g} is below the slow weights' norm of {size:.3g}, "
                "so their next step will shrink them."
            )

    def account(self, report: Report | None) -> None:
        """Take in an engine's report of an update."""
        if report is None:
            return
        model, run = self._model, self._model._run
        if report.metrics:
            model._take_metrics(report.metrics)
        if report.projected:
            run.n_projections += 1
            if model.projection_radius == "auto":
                self._warn_about_radius(
                    f"The slow weights have reached the automatic `projection_radius` of {model.radius:.3g} after "
                    f"{run.n_gradient_steps} updates. The step sizes may be too large; if not, give a larger radius."
                )
        if not report.norm <= RADII_TO_DIVERGE * run.auto_radius:
            self.refuse_divergence(report.norm)

    def safe_norms(self) -> tuple[float, float]:
        """A norm of the weights that is no divergence, and one that is none for each unit of the largest reward."""
        return RADII_TO_DIVERGE * self._model._run.auto_radius, VALUES_TO_DIVERGE / max(1 - self._model.gamma, 1e-4)

    def refuse_divergence(self, size: float) -> None:
        """Raise unless the rewards so far explain weights of this norm."""
        model, run = self._model, self._model._run
        if size <= self.safe_norms()[1] * run.largest_reward:
            return
        what = f"the weights' norm has grown to {size:.3g}" if size < math.inf else "weights or gradients aren't finite"
        raise DivergenceError(
            f"Training diverged at update {run.n_gradient_steps} (step {model.num_timesteps}): {what}. The step "
            f"sizes are `learning_rate` = {self.fast_step():.3g} and "
            f"`{model.SLOW_SETTING}` = {self.slow_step():.3g}. Lower them, or scale the rewards and observations."
        )

    def metrics(self) -> dict[str, float]:
        model, run, fast, slow = self._model, self._model._run, self.fast_step(), self.slow_step()
        return {
            "slow_step": slow,
            "fast_step": fast,
            "step_ratio": slow / fast if fast else math.nan,
            "slow_norm": norm(model._slow_parameters()),
            "fast_norm": norm(model._fast_parameters()),
            "projection_rate": min(run.n_projections / max(run.n_slow_steps, 1), 1.0),
            "tracking_error": model._tracking_error(),
        }
