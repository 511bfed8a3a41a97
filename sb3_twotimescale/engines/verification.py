"""Checking a traced program against the torch code that it was traced from, on real data.

A trace records operators, so it misses whatever reaches a tensor in another way. No list of such ways is complete.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_twotimescale.engines.fused.program import CannotFuse
from sb3_twotimescale.engines.fused.tracing import DISPATCH_MODE_LOCK

Outputs = dict[str, np.ndarray]  # by a description, such as "the gradient of `q_net.0.weight`"

INTERVAL_GROWTH = 16  # the factor between the call counts of two verifications
ALWAYS_VERIFIED_CHANGES = 3  # of each setting; later ones are verified at growing intervals too
RELATIVE_TOLERANCE = 1e-3  # of an output's norm
GROUP_TOLERANCE = 1e-5  # of the norm of all outputs that are compared together
# A larger difference may still be amplified rounding error, as at a ReLU's kink or in a saturated tanh. It is accepted
# if it is within SENSITIVITY_FACTOR times the change in torch's own result when the rounding is perturbed.
PERTURBATION = 3e-7
PERTURBATION_TRIALS = 16
SENSITIVITY_FACTOR = 10.0
# The operators whose rounding differs between the engines. The error of a sum is relative to its terms.
SUMMING_OPERATORS = {"mm", "addmm", "sum", "mean", "logsumexp", "_log_softmax"}
ELEMENTWISE_OPERATORS = {"tanh", "sigmoid", "exp", "expm1", "log", "log1p", "erf", "pow", "_softmax", "asinh"}


class VerificationSchedule:
    """When to verify: at calls 0, 1, 16, 256 and so on, and after a setting has changed."""

    def __init__(self) -> None:
        self.update_count = 0
        self._next_count = 0
        self._settings: dict[str, Any] = {}
        self._change_counts: Counter[str] = Counter()

    def count_updates_until_due(self, settings: dict[str, Any]) -> int:
        """:param settings: the current values of the program's inputs besides the batch"""
        if settings != self._settings:
            for name in (name for name, value in settings.items() if self._settings.get(name, value) != value):
                self._change_counts[name] += 1
                change_count = self._change_counts[name]
                if change_count <= ALWAYS_VERIFIED_CHANGES or change_count in (INTERVAL_GROWTH**k for k in range(9)):
                    self._next_count = self.update_count
            self._settings = settings
        return max(self._next_count - self.update_count, 0)

    def record_verification(self) -> None:
        self._next_count = max(self.update_count * INTERVAL_GROWTH, self.update_count + 1)


class NoiseReplay(TorchDispatchMode):
    """Replaces the results of torch's random operators with those that a program has drawn, in order."""

    def __init__(self, noise: Sequence[np.ndarray]) -> None:
        super().__init__()
        self._noise = iter(noise)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if th.Tag.nondeterministic_seeded in operator.tags:
            result.copy_(th.from_numpy(next(self._noise)).reshape(result.shape))
        return result


class RoundingPerturbation(TorchDispatchMode):
    """Adds random errors of the size of float32 rounding to the results of inexact operators."""

    def __init__(self, generator: np.random.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if name in SUMMING_OPERATORS | ELEMENTWISE_OPERATORS and result.is_floating_point():
            magnitude = result.abs().nan_to_num(posinf=0.0)
            if name in SUMMING_OPERATORS:
                magnitude = magnitude + magnitude.mean()
            errors = th.tensor(self._generator.uniform(-PERTURBATION, PERTURBATION, result.shape), dtype=result.dtype)
            result += magnitude * errors
        return result


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The Euclidean distance, where equal infinities and NaNs count as equal and unequal ones as infinitely far."""
    with np.errstate(invalid="ignore"):
        difference = np.subtract(first.ravel(), second.ravel(), dtype=np.float64)
    if not np.isfinite(difference).all():
        is_equal = (first.ravel() == second.ravel()) | (np.isnan(first.ravel()) & np.isnan(second.ravel()))
        difference = np.where(is_equal, 0.0, np.nan_to_num(difference, nan=np.inf, posinf=np.inf, neginf=np.inf))
    return float(np.linalg.norm(difference))


def _compute_finite_norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)].astype(np.float64)))


def find_mismatch(
    actual: Sequence[Outputs], compute_expected: Callable[[], Sequence[Outputs]], noise: Sequence[np.ndarray]
) -> str | None:
    """Describe the first of a program's outputs that differs from torch's by more than rounding explains.

    :param actual: groups of outputs, each of which has one unit
    :param compute_expected: runs the torch code without side effects, and returns the same groups
    :param noise: the results of the program's random operators
    """

    def run_torch(*modes: TorchDispatchMode) -> Outputs:
        with DISPATCH_MODE_LOCK, ExitStack() as stack:
            if noise:
                stack.enter_context(th.random.fork_rng([]))
                stack.enter_context(NoiseReplay(noise))
            for mode in modes:
                stack.enter_context(mode)
            return {name: value for group in compute_expected() for name, value in group.items()}

    try:
        expected = run_torch()
    except Exception as error:  # the torch engine will raise it again, for the user to see
        return f"torch raises {type(error).__name__} on real data, and its trace doesn't"
    excesses = {}
    for group in actual:
        norms = {name: _compute_finite_norm(expected[name]) for name in group.keys() & expected.keys()}
        group_tolerance = GROUP_TOLERANCE * float(np.linalg.norm([*norms.values()]))
        for name in (name for name in group if name in norms):
            distance = _compute_distance(group[name], expected[name])
            if distance > RELATIVE_TOLERANCE * norms[name] + group_tolerance:
                excesses[name] = distance

    generator = np.random.default_rng(0)
    for _ in range(PERTURBATION_TRIALS):
        if not excesses:
            return None
        perturbed = run_torch(RoundingPerturbation(generator))
        excesses = {
            name: distance
            for name, distance in excesses.items()
            if name in perturbed and distance > SENSITIVITY_FACTOR * _compute_distance(perturbed[name], expected[name])
        }
    return next((f"{name} differs by {x:.3g} between its trace and torch" for name, x in excesses.items()), None)


def _iter_generators(space: spaces.Space) -> Iterator[np.random.BitGenerator]:
    yield space.np_random.bit_generator
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _iter_generators(part)


@contextmanager
def forbid_space_sampling(reachable_spaces: Sequence[spaces.Space]) -> Iterator[None]:
    """Undo any draw from these spaces in the block, and raise ``CannotFuse``: a trace would make it a constant."""
    states = {generator: generator.state for space in reachable_spaces for generator in _iter_generators(space)}
    try:
        yield
    finally:
        used = [generator for generator, state in states.items() if generator.state != state]
        for generator in used:
            generator.state = states[generator]
    if used:
        raise CannotFuse("it samples from a space; use torch's generator")
