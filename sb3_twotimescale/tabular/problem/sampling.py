"""Inverse-CDF sampling of transitions and initial states inside a kernel."""

from typing import NamedTuple

import numpy as np

from sb3_twotimescale.jit import jit
from sb3_twotimescale.tabular.compiling import subroutine
from sb3_twotimescale.tabular.problem.model import Model

MAX_LINEAR_SEARCH_LENGTH = 8


class Distribution(NamedTuple):
    """A categorical distribution, restricted to the outcomes with positive probability."""

    outcomes: np.ndarray
    cumulative_probabilities: np.ndarray


class Simulator(NamedTuple):
    """An MDP in CSR form. Entries ``indptr[s·A + a]`` to ``indptr[s·A + a + 1]`` are the outcomes of (s, a)."""

    indptr: np.ndarray
    indices: np.ndarray  # the next state of each entry
    cumulative_probabilities: np.ndarray  # within each row
    ends: np.ndarray  # the termination probability of each entry
    episodic: bool
    costs: np.ndarray  # (S, A)
    start: Distribution


def make_distribution(weights: np.ndarray) -> Distribution:
    """Return the distribution over the flat indices of ``weights`` that is proportional to ``weights``."""
    outcomes = np.flatnonzero(weights)
    cumulative_weights = weights.ravel()[outcomes].cumsum(dtype=float)
    return Distribution(outcomes, cumulative_weights / cumulative_weights[-1])


def make_simulator(model: Model) -> Simulator:
    """Return the arrays from which the kernels sample ``model``."""
    matrix = model.transitions
    return Simulator(
        indptr=matrix.indptr,
        indices=matrix.indices,
        cumulative_probabilities=_accumulate_rows(matrix.indptr, matrix.data),
        ends=model.ends,
        episodic=model.episodic,
        costs=model.costs,
        start=make_distribution(model.start),
    )


@subroutine
def sample_entry(simulator: Simulator, row: int, uniform: float) -> int:
    """Return the index of the entry in the state-action ``row`` that ``uniform``, in [0, 1), selects."""
    first = np.int64(simulator.indptr[row])
    last = simulator.indptr[row + 1] - 1
    return _search_cumulative(simulator.cumulative_probabilities, first, last, uniform)


@subroutine
def sample_outcome(distribution: Distribution, uniform: float) -> int:
    """Return the outcome that ``uniform``, in [0, 1), selects."""
    cumulative = distribution.cumulative_probabilities
    index = int(uniform * len(cumulative))  # exact for a uniform distribution, which avoids the search
    if not (uniform < cumulative[index] and (index == 0 or cumulative[index - 1] <= uniform)):
        index = _search_cumulative(cumulative, 0, len(cumulative) - 1, uniform)
    return distribution.outcomes[index]


@subroutine
def _search_cumulative(cumulative: np.ndarray, first: int, last: int, uniform: float) -> int:
    """Return the first index in [first, last) where ``cumulative`` exceeds ``uniform``, or ``last`` if none does."""
    length = last - first
    while length > MAX_LINEAR_SEARCH_LENGTH:
        half = length // 2
        first += half * (cumulative[first + half] <= uniform)
        length -= half
    offset = 0
    for index in range(first, first + length):  # branch-free, to avoid mispredictions
        offset += cumulative[index] <= uniform
    return first + offset


@jit
def _accumulate_rows(indptr: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Return the cumulative sums within each row of a CSR matrix."""
    cumulative = data.copy()
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row] + 1, indptr[row + 1]):
            cumulative[entry] += cumulative[entry - 1]
    return cumulative
