"""Step sizes, and the papers' conditions on a slow and a fast one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from sb3_twotimescale.checks import number, refuse_unknown


def power_law(scale: float, power: float, offset: float, n: Any) -> Any:
    """``scale / (1 + n / offset) ** power``, as a plain function that numba can compile."""
    return scale / (1.0 + n / offset) ** power


@dataclass(frozen=True)
class PowerLaw:
    """The step size ``scale / (1 + n / offset) ** power`` after ``n`` updates.

    ``n`` runs on across ``learn`` calls and saves. A power law is not callable, so that stock SB3 refuses it
    and can't mistake it for a function of the progress remaining.

    >>> PowerLaw(0.1, power=1, offset=100).at(100)
    0.05

    :param scale: the first step
    :param power: how fast the steps decay; 0 keeps them constant
    :param offset: about how many updates pass before the decay sets in
    """

    scale: float
    power: float
    offset: float = 1.0

    def __post_init__(self) -> None:
        for name in ("scale", "power", "offset"):
            object.__setattr__(self, name, number(name, getattr(self, name), 0, above=name == "offset"))

    def at(self, n: Any) -> Any:
        """The step size after ``n`` updates; ``n`` may be an array."""
        return power_law(self.scale, self.power, self.offset, n)


StepSize = float | PowerLaw | Callable[[float], float]
#: The settings that take one.
STEP_SIZES = ("learning_rate", "actor_learning_rate", "tau")


def read_step_size(name: str, value: Any, high: float = math.inf) -> StepSize:
    """Read a number, a ``PowerLaw``, a mapping of its fields, or a function of the progress remaining.

    :param name: the argument's name, for error messages
    :param high: the largest step allowed
    """
    if isinstance(value, Mapping):
        try:
            refuse_unknown(value, ("scale", "power", "offset"), "power-law key")
            value = PowerLaw(**value)
        except TypeError:
            raise ValueError(f"`{name}`: a power law needs `scale` and `power`, but got {dict(value)}") from None
        except ValueError as error:
            raise ValueError(f"`{name}`: {error}") from None
    if isinstance(value, PowerLaw):
        number(name, value.scale, 0, high)
        return value
    if callable(value):
        number(name, value(1.0), 0, high)
        return value
    return number(name, value, 0, high)


def step_at(step: StepSize, n: int, progress_remaining: float) -> float:
    """The value of any kind of step size after ``n`` updates."""
    if isinstance(step, PowerLaw):
        return step.at(n)
    if callable(step):
        return float(step(max(progress_remaining, 0.0)))  # a rollout can overshoot `total_timesteps`
    return step


def is_zero_step_size(step: StepSize | None) -> bool:
    """Whether ``step`` is 0 at every update. That isn't known for a function other than SB3's ``ConstantSchedule``."""
    if isinstance(step, PowerLaw):
        return step.scale == 0
    return getattr(getattr(step, "value_schedule", step), "val", step) == 0


@dataclass(frozen=True)
class StepSizeReport:
    """Which of the papers' conditions a pair of step sizes meets.

    :param assumption_3_1: the bilevel paper's Assumption 3.1
    :param a1: Tadić's A1
    :param b1: Tadić's B1
    :param reasons: one sentence for each condition that fails
    """

    assumption_3_1: bool
    a1: bool
    b1: bool
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.reasons) or "Assumption 3.1, A1 and B1 all hold."


def check_step_sizes(slow: Any, fast: Any, *, verbose: bool = True) -> StepSizeReport:
    """Say which convergence conditions hold for slow steps α ~ n^-a and fast steps β ~ n^-b.

    Only the powers matter: α is a fraction of a distance and β multiplies a gradient, so α > β is no fault.

    >>> check_step_sizes(PowerLaw(0.02, 0.9), PowerLaw(0.003, 0.6)).b1
    True

    :param slow: α, as a ``PowerLaw``, a number or a schedule
    :param fast: β, in the same forms
    :param verbose: print why a condition fails; True by default
    """
    powers = []
    for name, given in (("slow", slow), ("fast", fast)):
        step = read_step_size(name, given)
        if callable(step):
            return _report([f"No condition holds: the {name} step follows a finite run's progress."] * 3, verbose)
        if step_at(step, 0, 1.0) == 0:
            return _report([f"No condition holds: the {name} step is zero."] * 3, verbose)
        powers.append(Fraction(repr(step.power)) if isinstance(step, PowerLaw) else Fraction(0))  # 3 · 0.9 − 2 = 0.7
    a, b = powers
    conditions = (
        ("Assumption 3.1", "1/2 < b < a ≤ 1", 0.5 < b < a <= 1),
        ("A1", "0 < b < a ≤ 1", 0 < b < a <= 1),
        ("B1", "a ≤ 1 and 1/2 < b < 3a − 2", a <= 1 and 0.5 < b < 3 * a - 2),
    )
    found = f"the slow step decays with power a = {float(a):g} and the fast one with b = {float(b):g}"
    return _report(
        [None if holds else f"{name} needs {rule}, but {found}." for name, rule, holds in conditions], verbose
    )


def _report(failures: list[Any], verbose: bool) -> StepSizeReport:
    assumption_3_1, a1, b1 = (failure is None for failure in failures)
    report = StepSizeReport(assumption_3_1, a1, b1, tuple(dict.fromkeys(filter(None, failures))))
    if verbose and report.reasons:
        print(report)
    return report
