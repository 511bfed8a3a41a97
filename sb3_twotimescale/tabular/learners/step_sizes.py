"""The step sizes, the projection radius and the divergence threshold of the learners' kernels."""

import math
from dataclasses import astuple

from numba import njit

from sb3_twotimescale import projection, schedules
from sb3_twotimescale.checks import number
from sb3_twotimescale.schedules import PowerLaw, read_step_size
from sb3_twotimescale.tabular.compiling import KERNEL_OPTIONS, subroutine

PowerLawTuple = tuple[float, float, float]  # scale, power and offset

REFRESH_FRACTION = 1e-4  # α and β are recomputed when n + offset has grown by this fraction
MAX_REFRESH_INTERVAL = 1e6
DIVERGENCE_THRESHOLD = 1e12  # for a TD error or an actor step, relative to the costs

compute_power_law = njit(**KERNEL_OPTIONS)(schedules.power_law)
compute_shrink_factor = njit(**KERNEL_OPTIONS)(projection.shrink_factor)


def read_power_law(name: str, value: float | PowerLaw | None, high: float = math.inf) -> PowerLawTuple:
    """Validate the step size ``name``: a number or a ``PowerLaw`` whose initial value is at most ``high``."""
    step_size = read_step_size(name, value, high)
    if callable(step_size):
        raise ValueError(
            f"`{name}` must be a number or a PowerLaw, not {value!r}: a compiled loop cannot call a Python schedule."
        )
    if not isinstance(step_size, PowerLaw):
        step_size = PowerLaw(step_size, power=0)
    return astuple(step_size)


def read_radius(radius: float | None) -> float:
    """Validate ``projection_radius``. ``None`` gives infinity."""
    return math.inf if radius is None else number("projection_radius", radius, 0, above=True)


@subroutine
def compute_step_sizes(slow_step: PowerLawTuple, fast_step: PowerLawTuple, n_updates: int) -> tuple[float, float, int]:
    """Return α and β after ``n_updates`` updates, and the update count at which to recompute them."""
    slow_scale, slow_power, slow_offset = slow_step
    fast_scale, fast_power, fast_offset = fast_step
    refresh_interval = min(REFRESH_FRACTION * (n_updates + min(slow_offset, fast_offset)), MAX_REFRESH_INTERVAL)
    alpha = compute_power_law(slow_scale, slow_power, slow_offset, n_updates)
    beta = compute_power_law(fast_scale, fast_power, fast_offset, n_updates)
    return alpha, beta, n_updates + 1 + int(refresh_interval)
