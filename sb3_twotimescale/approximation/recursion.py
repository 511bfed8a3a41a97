"""Tadić's recursion, equations (1) to (8). The same source runs as Python or is compiled by numba."""

import math
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numba import njit, types
from numba.extending import overload, register_jitable

from sb3_twotimescale.jit import jit
from sb3_twotimescale.projection import shrink_factor

T = TypeVar("T")
Iterate: TypeAlias = float | np.ndarray
Sample: TypeAlias = Any  # ξ, whose type the user chooses
Direction: TypeAlias = Callable[[Any, Any, Sample], Iterate]  # F or G
NoiseFunction: TypeAlias = Callable[[Any, Any, Sample, np.random.Generator], Sample]
Projection: TypeAlias = Callable[[Any], Iterate]
# x_n, y_n, the partial sums of their averages, and ξ_{n+1}
State: TypeAlias = tuple[Iterate, Iterate, Iterate, Iterate, Sample]

register_jitable(shrink_factor)


class Schedule(NamedTuple):
    """One entry per step of a chunk."""

    alphas: np.ndarray
    betas: np.ndarray
    average_weights: np.ndarray
    record_indices: np.ndarray  # the row of `xs` and `ys` that records the step, or −1


class Limits(NamedTuple):
    """The limits on the norms of the iterates."""

    slow_radius: float
    fast_radius: float
    divergence_bound: float


def compute_norm(value: Iterate) -> float:
    """Return the Euclidean norm of a number or an array."""
    return abs(value) if isinstance(value, float) else math.sqrt(np.vdot(value, value))


# The overloads have no annotations, because numba requires the same signature as the lambdas.
@overload(compute_norm)
def _overload_compute_norm(value):  # type: ignore[no-untyped-def]
    if isinstance(value, types.Array):
        return lambda value: math.sqrt(np.sum(value * value))
    return lambda value: abs(value)


def get_sample(data: np.ndarray | None, step: int, xi: Sample) -> Sample:
    """Return ``data[step]``, or ``xi`` if ``data`` is ``None``."""
    return xi if data is None else data[step]


@overload(get_sample)
def _overload_get_sample(data, step, xi):  # type: ignore[no-untyped-def]
    if isinstance(data, types.Array):
        return lambda data, step, xi: data[step]
    return lambda data, step, xi: xi


def run_chunk(
    F: Direction,
    G: Direction,
    noise: NoiseFunction,
    slow_projection: Projection | None,
    fast_projection: Projection | None,
    state: State,
    rng: np.random.Generator,
    data: np.ndarray | None,
    schedule: Schedule,
    limits: Limits,
    xs: np.ndarray,
    ys: np.ndarray,
) -> tuple[State, int]:
    """Take one step per entry of ``schedule``, and record the iterates in ``xs`` and ``ys``.

    :param data: ξ for each of these steps, or ``None`` to sample it from ``noise``
    :return: the new state, and the number of steps that stayed within the divergence bound
    """
    x, y, x_average, y_average, xi = state
    alphas, betas, average_weights, record_indices = schedule
    slow_radius, fast_radius, divergence_bound = limits
    # `1.0 * x` copies an array, in case a user's function modifies its arguments, and accepts a float too.
    for step in range(len(alphas)):
        if step > 0:  # the caller samples the first ξ, so that n steps call `noise` n times
            xi = noise(1.0 * x, 1.0 * y, xi, rng)
        sample = get_sample(data, step, xi)
        next_x = x + alphas[step] * F(1.0 * x, 1.0 * y, sample)  # (7)
        y = y + betas[step] * G(1.0 * x, 1.0 * y, sample)  # (8)
        x = next_x

        # Only finite iterates are projected, so that a projection cannot hide divergence.
        if slow_projection is not None and compute_norm(x) < math.inf:
            x = slow_projection(x)
        if fast_projection is not None and compute_norm(y) < math.inf:
            y = fast_projection(y)
        x_norm = compute_norm(x)
        y_norm = compute_norm(y)
        if slow_radius < x_norm < math.inf:
            x = x * shrink_factor(x_norm, slow_radius)
            x_norm = 0.0  # a projected iterate is exempt from the divergence bound
        if fast_radius < y_norm < math.inf:
            y = y * shrink_factor(y_norm, fast_radius)
            y_norm = 0.0
        if not (x_norm <= divergence_bound and y_norm <= divergence_bound):  # also detects NaN
            return (x, y, x_average, y_average, xi), step

        if average_weights[step] > 0:
            x_average = x_average + average_weights[step] * x
            y_average = y_average + average_weights[step] * y
        if record_indices[step] >= 0:
            xs[record_indices[step]] = x
            ys[record_indices[step]] = y
    return (x, y, x_average, y_average, xi), len(alphas)


def repeat_sample(x: Iterate, y: Iterate, xi: Sample, rng: np.random.Generator) -> Sample:
    """The default ``noise``: return ξ unchanged."""
    return xi


compiled_run_chunk = njit(run_chunk)  # not cached on disk, since it is specialised to the user's functions
compiled_repeat_sample = jit(repeat_sample)


def call_with_deferred_sigint(function: Callable[..., T], *arguments: object) -> T:
    """Defer SIGINT until ``function`` returns, because numba crashes if it arrives while it unboxes a Generator."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        return function(*arguments)  # no Python signal handler can run here
    pending_signals = []
    previous_handler = signal.signal(signal.SIGINT, lambda signal_number, frame: pending_signals.append(signal_number))
    try:
        return function(*arguments)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if pending_signals:
            signal.raise_signal(signal.SIGINT)
