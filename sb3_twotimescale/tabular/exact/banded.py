"""Discounted policy iteration for an MDP with a banded transition matrix, such as a queue."""

import numpy as np

from sb3_twotimescale.tabular.compiling import allocating_kernel, kernel, subroutine
from sb3_twotimescale.tabular.exact.sweeps import CsrArrays, select_greedy_action

MAX_MULTIPLICATIONS_PER_STATE = 1024
MAX_BAND_SIZE = 2 * 10**7  # states · bandwidth
MAX_ITERATIONS = 30
RELATIVE_TOLERANCE = 1e-14


def solve_banded(transitions: CsrArrays, costs: np.ndarray, gamma: float, policy: np.ndarray) -> np.ndarray | None:
    """Improve ``policy`` in place.

    :return: the optimal values, or ``None`` if the band is too wide or ``MAX_ITERATIONS`` is exceeded
    """
    n_states, n_actions = costs.shape
    max_bandwidth = min(MAX_MULTIPLICATIONS_PER_STATE, MAX_BAND_SIZE // n_states)
    lower_bandwidth, upper_bandwidth = _compute_bandwidths(transitions, n_actions, max_bandwidth)
    if lower_bandwidth < 0:
        return None
    return _run_policy_iteration(transitions, costs, gamma, policy, lower_bandwidth, upper_bandwidth)


@kernel
def _compute_bandwidths(transitions: CsrArrays, n_actions: int, max_bandwidth: int) -> tuple[int, int]:
    """Return the lower and the upper bandwidth, or (−1, −1) if they exceed a limit. Requires sorted indices."""
    indptr, indices, _ = transitions
    lower_bandwidth = 0
    upper_bandwidth = 0
    for state in range((len(indptr) - 1) // n_actions):
        for row in range(state * n_actions, (state + 1) * n_actions):
            if indptr[row] < indptr[row + 1]:
                lower_bandwidth = max(lower_bandwidth, state - indices[indptr[row]])
                upper_bandwidth = max(upper_bandwidth, indices[indptr[row + 1] - 1] - state)
        if (
            lower_bandwidth * upper_bandwidth > MAX_MULTIPLICATIONS_PER_STATE
            or lower_bandwidth + upper_bandwidth > max_bandwidth
        ):
            return -1, -1
    return lower_bandwidth, upper_bandwidth


@allocating_kernel
def _run_policy_iteration(
    transitions: CsrArrays,
    costs: np.ndarray,
    gamma: float,
    policy: np.ndarray,
    lower_bandwidth: int,
    upper_bandwidth: int,
) -> np.ndarray | None:
    n_states = len(costs)
    upper_factor = np.empty((n_states, upper_bandwidth))
    stop_probabilities = np.empty(n_states)
    values = np.empty(n_states)
    band_row = np.empty(lower_bandwidth + 1 + upper_bandwidth)
    for _ in range(MAX_ITERATIONS):
        _evaluate_policy(transitions, costs, gamma, policy, band_row, upper_factor, stop_probabilities, values)
        n_changes = 0
        for state in range(n_states):
            tolerance = RELATIVE_TOLERANCE * (abs(values[state]) + abs(costs[state, policy[state]]))
            action = select_greedy_action(transitions, costs, gamma, values, state, policy[state], tolerance)[0]
            n_changes += action != policy[state]
            policy[state] = action
        if n_changes == 0:
            return values
    return None


@subroutine
def _evaluate_policy(
    transitions: CsrArrays,
    costs: np.ndarray,
    gamma: float,
    policy: np.ndarray,
    band_row: np.ndarray,
    upper_factor: np.ndarray,
    stop_probabilities: np.ndarray,
    values: np.ndarray,
) -> None:
    """Solve V = c + γPV by Gaussian elimination, and write V to ``values``.

    The discount is treated as a probability 1 − γ of stopping. Each pivot is the sum of the probabilities of stopping
    and of leaving the state, so there is no subtraction and no cancellation (the Grassmann-Taksar-Heyman method).
    ``band_row``, ``upper_factor`` and ``stop_probabilities`` are work arrays.
    """
    indptr, indices, data = transitions
    n_states, upper_bandwidth = upper_factor.shape
    lower_bandwidth = len(band_row) - 1 - upper_bandwidth

    # Forward elimination
    for state in range(n_states):
        for j in range(len(band_row)):
            band_row[j] = 0.0
        row = state * costs.shape[1] + policy[state]
        for entry in range(indptr[row], indptr[row + 1]):
            band_row[lower_bandwidth + indices[entry] - state] = gamma * data[entry]
        cost = costs[state, policy[state]]
        stop_probability = 1 - gamma
        for i in range(max(lower_bandwidth - state, 0), lower_bandwidth):
            weight = band_row[i]
            eliminated_state = state - lower_bandwidth + i
            cost += weight * values[eliminated_state]
            stop_probability += weight * stop_probabilities[eliminated_state]
            for j in range(upper_bandwidth):
                band_row[i + 1 + j] += weight * upper_factor[eliminated_state, j]
        pivot = stop_probability
        for j in range(upper_bandwidth):
            pivot += band_row[lower_bandwidth + 1 + j]
        scale = 1 / pivot
        values[state] = cost * scale
        stop_probabilities[state] = stop_probability * scale
        for j in range(upper_bandwidth):
            upper_factor[state, j] = band_row[lower_bandwidth + 1 + j] * scale

    # Back substitution
    for state in range(n_states - 2, -1, -1):
        value = values[state]
        for j in range(min(upper_bandwidth, n_states - 1 - state)):
            value += upper_factor[state, j] * values[state + 1 + j]
        values[state] = value
