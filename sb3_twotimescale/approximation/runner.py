"""``iterate``: validates its arguments, then runs the recursion for each replica."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
from numba.extending import is_jitted
from numpy.typing import ArrayLike

from sb3_twotimescale.approximation import recursion
from sb3_twotimescale.approximation.recursion import Direction, Iterate, NoiseFunction, Projection, Sample
from sb3_twotimescale.checks import DivergenceError, choice, integer, number
from sb3_twotimescale.schedules import PowerLaw, StepSize, read_step_size, step_at

DEFAULT_SLOW_STEP = PowerLaw(0.05, power=0.9, offset=100)
DEFAULT_FAST_STEP = PowerLaw(0.1, power=0.6, offset=100)
CHUNK_SIZE = 2**15  # the steps between checks for Ctrl-C
MAX_TRAJECTORY_SIZE = 2**28  # 2 GB of float64


@dataclass(frozen=True)
class Run:
    """The result of ``iterate``. With ``replicas``, every field but ``steps`` has the replica as its first axis.

    :param x: the last slow iterate
    :param y: the last fast iterate
    :param steps: the step counts at which the iterates were recorded, from 0 to the last
    :param xs: the slow iterate at each of ``steps``
    :param ys: the fast iterate at each of ``steps``
    :param diverged_at: the first step that exceeded ``bound``, from which the iterates are NaN; 0 if none did
    :param x_average: the Polyak-Ruppert average: the mean of x over the steps after ``average_from``
    :param y_average: the Polyak-Ruppert average of y
    """

    x: np.ndarray
    y: np.ndarray
    steps: np.ndarray
    xs: np.ndarray
    ys: np.ndarray
    diverged_at: np.ndarray
    x_average: np.ndarray
    y_average: np.ndarray


def iterate(
    F: Direction,
    G: Direction,
    x0: ArrayLike,
    y0: ArrayLike,
    steps: int | None = None,
    *,
    noise: NoiseFunction | ArrayLike | None = None,
    noise0: Sample = 0.0,
    slow_step: StepSize = DEFAULT_SLOW_STEP,
    fast_step: StepSize = DEFAULT_FAST_STEP,
    projection_radius: float | None = None,
    fast_projection_radius: float | None = None,
    projection: Projection | None = None,
    fast_projection: Projection | None = None,
    average_from: int | None = None,
    replicas: int | None = None,
    record_every: int | None = None,
    bound: float = 1e12,
    on_divergence: str = "raise",
    seed: int | None = None,
) -> Run:
    """Run ``x ← x + α F(x, y, ξ)`` and ``y ← y + β G(x, y, ξ)``, compiled if all the functions are jitted.

    >>> run = iterate(lambda x, y, xi: 3 - y, lambda x, y, xi: x - y, 0.0, 0.0, steps=5000)
    >>> round(float(run.x), 3)
    3.0

    :param F: ``F(x, y, xi)``, the slow direction, shaped like x
    :param G: ``G(x, y, xi)``, the fast direction, shaped like y
    :param x0: the initial x, a number or an array
    :param y0: the initial y, a number or an array
    :param steps: the number of steps; by default one for each row of an array ``noise``
    :param noise: a function ``noise(x, y, xi, rng)`` that returns ξ_{n+1} from x_n, y_n, ξ_n and a NumPy generator,
        or an array of data with one ξ in each row, used in order. By default ξ stays at ``noise0``
    :param noise0: ξ_0, the first ξ passed to a function ``noise``; 0.0 by default
    :param slow_step: α, as a number, a ``PowerLaw`` or a function of the progress remaining; by default
        ``PowerLaw(0.05, 0.9, 100)``
    :param fast_step: β, in the same forms; by default ``PowerLaw(0.1, 0.6, 100)``
    :param projection_radius: project x onto the ball of this radius; by default there is no projection
    :param fast_projection_radius: the same for y
    :param projection: ``projection(x)`` returns the feasible point nearest to x, instead of a ball; none by default
    :param fast_projection: the same for y
    :param average_from: the number of initial steps that the averages exclude; by default the first half
    :param replicas: the number of independent runs; by default one, without a replica axis. Replica k does not depend
        on this number
    :param record_every: steps between recorded iterates; by default about 1,000 are recorded
    :param bound: the norm above which an iterate has diverged; 1e12 by default
    :param on_divergence: ``"raise"`` a ``DivergenceError``, as by default, or ``"mark"`` the replica and continue
    :param seed: seeds the generators passed to ``noise``; by default a random seed
    """
    noise_function = noise if callable(noise) else None
    data = None if noise is None or callable(noise) else _read_data(noise, steps, replicas)
    if steps is None and data is not None:
        steps = len(data)
    steps = integer("steps", steps, 1, 1e15)
    n_replicas = 1 if replicas is None else integer("replicas", replicas, 1, 1e6)
    record_every = math.ceil(steps / 1000) if record_every is None else integer("record_every", record_every, 1, 1e15)
    average_from = steps // 2 if average_from is None else integer("average_from", average_from, 0, steps - 1)
    slow_step = read_step_size("slow_step", slow_step)
    fast_step = read_step_size("fast_step", fast_step)
    limits = recursion.Limits(
        slow_radius=_read_radius("projection", projection_radius, projection),
        fast_radius=_read_radius("fast_projection", fast_projection_radius, fast_projection),
        divergence_bound=number("bound", bound, 0, above=True),
    )
    choice("on_divergence", on_divergence, ("raise", "mark"))
    x0 = _read_initial_value("x0", x0)
    y0 = _read_initial_value("y0", y0)
    recorded_steps, xs, ys = _allocate_trajectory(x0, y0, steps, record_every, n_replicas)

    executor = _ChunkExecutor(F, G, noise_function, projection, fast_projection, limits)
    generators = np.random.default_rng(None if seed is None else integer("seed", seed, 0)).spawn(n_replicas)
    states = [(deepcopy(x0), deepcopy(y0), 0 * x0, 0 * y0, deepcopy(noise0)) for _ in range(n_replicas)]
    diverged_at = np.zeros(n_replicas, dtype=np.int64)
    for chunk_start in range(0, steps, CHUNK_SIZE):
        step_indices = np.arange(chunk_start, min(chunk_start + CHUNK_SIZE, steps))
        is_recorded = ((step_indices + 1) % record_every == 0) | (step_indices + 1 == steps)
        schedule = executor.make_schedule(
            alphas=_compute_step_sizes(slow_step, step_indices, steps),
            betas=_compute_step_sizes(fast_step, step_indices, steps),
            average_weights=(step_indices >= average_from) / (steps - average_from),
            record_indices=np.where(is_recorded, step_indices // record_every + 1, -1),
        )
        chunk_data = None if data is None else data[step_indices]
        for replica in np.flatnonzero(diverged_at == 0):
            states[replica], n_completed = executor.run_chunk(
                states[replica], generators[replica], chunk_data, schedule, xs[replica], ys[replica]
            )
            if n_completed == len(step_indices):
                continue
            diverged_at[replica] = chunk_start + n_completed + 1
            if on_divergence == "raise":
                subject = "The iterates" if replicas is None else f"The iterates of replica {replica}"
                x_norm, y_norm = map(recursion.compute_norm, states[replica][:2])
                raise DivergenceError(
                    f"{subject} exceeded the bound {limits.divergence_bound:g} at step {diverged_at[replica]} "
                    f"(‖x‖ = {x_norm:.3g}, ‖y‖ = {y_norm:.3g}, α = {schedule.alphas[n_completed]:.3g}, "
                    f"β = {schedule.betas[n_completed]:.3g}). The theorems assume bounded iterates: check the signs of "
                    "`F` and `G`, lower `slow_step` and `fast_step`, or give a `projection_radius`."
                )
        if diverged_at.all():
            break

    x_averages = np.array([x_average for _, _, x_average, _, _ in states])
    y_averages = np.array([y_average for _, _, _, y_average, _ in states])
    x_averages[diverged_at > 0] = np.nan
    y_averages[diverged_at > 0] = np.nan
    index = 0 if replicas is None else slice(None)
    return Run(
        x=xs[index, -1],
        y=ys[index, -1],
        steps=recorded_steps,
        xs=xs[index],
        ys=ys[index],
        diverged_at=diverged_at[index],
        x_average=x_averages[index],
        y_average=y_averages[index],
    )


class _ChunkExecutor:
    """Runs chunks of the recursion: compiled if all of the user's functions are jitted, and otherwise in Python."""

    def __init__(
        self,
        F: Direction,
        G: Direction,
        noise: NoiseFunction | None,
        projection: Projection | None,
        fast_projection: Projection | None,
        limits: recursion.Limits,
    ) -> None:
        functions: list[Callable | None] = [F, G, noise, projection, fast_projection]
        self.is_compiled = all(function is None or is_jitted(function) for function in functions)
        if noise is None:
            noise = recursion.compiled_repeat_sample if self.is_compiled else recursion.repeat_sample
        elif not self.is_compiled and is_jitted(noise):
            noise = noise.py_func  # passing a Generator to numba at each step is slower
        self.F = F
        self.G = G
        self.noise = noise
        self.projection = projection
        self.fast_projection = fast_projection
        self.limits = limits
        self._are_results_checked = False
        self._sample_noise = partial(recursion.call_with_deferred_sigint, noise) if self.is_compiled else noise
        self._run_chunk: Callable[..., tuple[recursion.State, int]] = recursion.run_chunk
        if self.is_compiled:
            self._run_chunk = partial(recursion.call_with_deferred_sigint, recursion.compiled_run_chunk)

    def make_schedule(self, **columns: np.ndarray) -> recursion.Schedule:
        """Return the ``Schedule``. The Python loop gets lists, whose items are faster than NumPy scalars."""
        if not self.is_compiled:
            columns = {name: column.tolist() for name, column in columns.items()}
        return recursion.Schedule(**columns)

    def run_chunk(
        self,
        state: recursion.State,
        rng: np.random.Generator,
        data: np.ndarray | None,
        schedule: recursion.Schedule,
        xs: np.ndarray,
        ys: np.ndarray,
    ) -> tuple[recursion.State, int]:
        """Sample the first ξ of the chunk, and call ``recursion.run_chunk``."""
        x, y, x_average, y_average, xi = state
        xi = self._sample_noise(deepcopy(x), deepcopy(y), xi, rng)
        if not self._are_results_checked:
            self._check_results(x, y, recursion.get_sample(data, 0, xi))
            self._are_results_checked = True
        functions = (self.F, self.G, self.noise, self.projection, self.fast_projection)
        return self._run_chunk(*functions, (x, y, x_average, y_average, xi), rng, data, schedule, self.limits, xs, ys)

    def _check_results(self, x: Iterate, y: Iterate, xi: Sample) -> None:
        """Call each of the user's functions once, and validate the type and the shape of its result."""
        _check_result("F", self.F(deepcopy(x), deepcopy(y), xi), "x0", x)
        _check_result("G", self.G(deepcopy(x), deepcopy(y), xi), "y0", y)
        if self.projection is not None:
            _check_result("projection", self.projection(deepcopy(x)), "x0", x)
        if self.fast_projection is not None:
            _check_result("fast_projection", self.fast_projection(deepcopy(y)), "y0", y)


def _check_result(name: str, result: Iterate, initial_name: str, initial_value: Iterate) -> None:
    if isinstance(result, list | tuple) or np.asarray(result).dtype.kind not in "biuf":
        raise ValueError(f"`{name}` must return a real number or a NumPy array, not {result!r}")
    expected_shape = np.shape(initial_value)
    if np.shape(result) != expected_shape:
        raise ValueError(f"`{name}` returns shape {np.shape(result)}, but `{initial_name}` has {expected_shape}")


def _read_data(noise: ArrayLike, steps: int | None, replicas: int | None) -> np.ndarray:
    """Validate an array ``noise``, which may have a structured dtype."""
    data = np.asarray(noise)
    if data.ndim == 0 or len(data) == 0 or not (data.dtype.kind in "biuf" or data.dtype.names):
        raise ValueError(
            "`noise` must be a function, or an array of numbers with a row for each step, "
            f"not a {type(noise).__name__} of shape {data.shape} and type {data.dtype}."
        )
    n_steps = len(data) if steps is None else integer("steps", steps, 1)
    if n_steps > len(data):
        raise ValueError(f"`noise` has {len(data):,} rows, too few for {steps} steps. For several passes, repeat them.")
    if replicas is not None:
        raise ValueError(f"replicas={replicas!r} requires a function `noise`; an array gives identical replicas.")
    fields = [data[name] for name in data.dtype.names] if data.dtype.names else [data]
    for field in fields:
        if field.dtype.kind == "f" and not np.isfinite(field[:n_steps]).all():
            row = np.argwhere(~np.isfinite(field[:n_steps]))[0, 0]
            raise ValueError(f"`noise` is not finite in row {row}: {data[row]}.")
    return data


def _read_radius(name: str, radius: float | None, projection: Projection | None) -> float:
    if projection is not None and (radius is not None or not callable(projection)):
        raise ValueError(
            f"Give either a function as `{name}` or a number as `{name}_radius`, "
            f"not {name}={projection!r} with {name}_radius={radius!r}."
        )
    return math.inf if radius is None else number(f"{name}_radius", radius, 0, above=True)


def _read_initial_value(name: str, value: ArrayLike) -> Iterate:
    if np.ndim(value) == 0:
        return number(name, value)
    array = np.array(value, dtype=float, order="C")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, not {value!r}")
    return array


def _allocate_trajectory(
    x0: Iterate, y0: Iterate, steps: int, record_every: int, n_replicas: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the recorded step counts, and the arrays ``xs`` and ``ys``, which are NaN after the initial values."""
    n_records = math.ceil(steps / record_every) + 1
    size = n_replicas * n_records * (np.size(x0) + np.size(y0))
    if size > MAX_TRAJECTORY_SIZE:
        raise ValueError(
            f"With record_every={record_every}, the trajectory has {size:,} elements, which exceeds the limit of "
            f"{MAX_TRAJECTORY_SIZE:,}. Increase `record_every`."
        )
    xs = np.full((n_replicas, n_records, *np.shape(x0)), np.nan)
    ys = np.full((n_replicas, n_records, *np.shape(y0)), np.nan)
    xs[:, 0] = x0
    ys[:, 0] = y0
    recorded_steps = np.minimum(record_every * np.arange(n_records), steps)
    return recorded_steps, xs, ys


def _compute_step_sizes(step_size: StepSize, step_indices: np.ndarray, total_steps: int) -> np.ndarray:
    if isinstance(step_size, PowerLaw):
        return step_size.at(step_indices)
    if callable(step_size):
        return np.array([step_at(step_size, step, 1 - step / total_steps) for step in step_indices.tolist()])
    return np.full(len(step_indices), step_size)
