"""Compiled sweeps over the states: modified policy iteration, and the improvement step of policy iteration.

``transitions`` is the (S·A, S) transition matrix as (indptr, indices, data). Unavailable actions have infinite cost.
The inner loops use conditional expressions, which compile to branch-free code.
"""

import math

import numpy as np

from sb3_twotimescale.tabular.compiling import allocating_kernel, subroutine

CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]

MAX_ITERATIONS = 50
MIN_SWEEPS = 2  # per iteration, while the policy changes
STABLE_POLICY_SWEEPS = 100  # per iteration, after one that changed no action
MAX_CONTRACTION_RATE = 0.97  # if the sweeps converge more slowly, a linear solve is faster
# A state is slow to converge if its change exceeds this fraction of the previous sweep's largest change.
SLOW_STATE_FRACTION = 0.1
MAX_SLOW_STATE_SWEEPS = 16
RELATIVE_TOLERANCE = 1e-12
ROUNDING_TOLERANCE = 2e-15


@allocating_kernel
def run_modified_policy_iteration(
    transitions: CsrArrays, costs: np.ndarray, gamma: float, values: np.ndarray, policy: np.ndarray
) -> float:
    """Solve h = min(c − g + γPh), updating ``values`` (h, initially 0) and ``policy`` in place.

    With γ = 1, g is the gain. Otherwise V = h + g / (1 − γ), and the update of g removes the constant component of the
    error, which a sweep reduces only by the factor γ.

    :return: g, or NaN if the chain mixes too slowly for sweeps
    """
    indptr, indices, _ = transitions
    n_states, n_actions = costs.shape

    # Copy the policy's rows to contiguous memory, since they are swept many times per improvement step.
    policy_indptr = np.zeros(n_states + 1, indptr.dtype)
    for state in range(n_states):
        max_row_length = 0
        for row in range(state * n_actions, (state + 1) * n_actions):
            max_row_length = max(max_row_length, indptr[row + 1] - indptr[row])
        policy_indptr[state + 1] = policy_indptr[state] + max_row_length
    policy_rows = (policy_indptr, np.empty(policy_indptr[-1], indices.dtype), np.empty(policy_indptr[-1]))
    policy_costs = np.empty(n_states)
    for state in range(n_states):
        policy_costs[state] = _copy_action_row(transitions, costs, state, policy[state], policy_rows)

    # `drift` accumulates the span of the value changes. A state's action stays greedy until the drift has grown by its
    # action gap, so the improvement step skips the state until then.
    drift = 0.0
    recheck_drifts = np.full(n_states, -1.0)
    previous_values = np.zeros(n_states)
    slow_states = np.empty(n_states, np.int32)
    gain = policy_costs.mean()
    gain_sensitivity = 1.0  # the change of the mean value in one sweep, per unit change of g
    tolerance = RELATIVE_TOLERANCE * abs(gain)
    max_change = 0.0
    n_policy_changes = n_states
    for iteration in range(MAX_ITERATIONS):
        if 3 * n_policy_changes > n_states:
            zero_costs = np.zeros(n_states)
            unit_change = _sweep_policy(policy_rows, zero_costs, gamma, -1.0, np.zeros(n_states), math.inf, slow_states)
            gain_sensitivity = unit_change[0] / n_states

        # Partial policy evaluation
        n_sweeps = MIN_SWEEPS + iteration * iteration // 8 if n_policy_changes else STABLE_POLICY_SWEEPS
        midpoint_change = 0.0
        last_sweep_gain = gain
        for sweep in range(n_sweeps):
            total_change, max_change, n_slow_states = _sweep_policy(
                policy_rows, policy_costs, gamma, gain, values, SLOW_STATE_FRACTION * max_change, slow_states
            )
            last_sweep_gain = gain
            gain += total_change / (n_states * gain_sensitivity)
            if sweep <= n_sweeps // 2:
                midpoint_change = max_change
            if max_change <= tolerance:
                break
            # A few states on short cycles converge much more slowly than the others, and are cheap to sweep again.
            for _ in range(min(n_states // (16 * n_slow_states + 1), MAX_SLOW_STATE_SWEEPS)):
                for state in slow_states[:n_slow_states]:
                    values[state] = policy_costs[state] - gain + gamma * _multiply_row(policy_rows, state, values)

        min_difference = math.inf
        max_difference = -math.inf
        max_abs_value = 0.0
        for state in range(n_states):
            min_difference = min(min_difference, values[state] - previous_values[state])
            max_difference = max(max_difference, values[state] - previous_values[state])
            max_abs_value = max(max_abs_value, abs(values[state]))
            previous_values[state] = values[state]
        drift += max_difference - min_difference
        tolerance = RELATIVE_TOLERANCE * (abs(gain) + (1 - gamma) * max_abs_value) + ROUNDING_TOLERANCE * max_abs_value

        # Policy improvement
        n_policy_changes = 0
        for state in range(n_states):
            if recheck_drifts[state] <= drift:
                action, gap = select_greedy_action(transitions, costs, gamma, values, state, policy[state], tolerance)
                recheck_drifts[state] = drift + gap
                if action != policy[state]:
                    policy[state] = action
                    policy_costs[state] = _copy_action_row(transitions, costs, state, action, policy_rows)
                    n_policy_changes += 1

        if max_change <= tolerance:
            if n_policy_changes == 0:
                return last_sweep_gain
        elif n_sweeps > 8 and not max_change < midpoint_change * MAX_CONTRACTION_RATE ** (n_sweeps - 1 - n_sweeps // 2):
            break
    return math.nan


@subroutine
def select_greedy_action(
    transitions: CsrArrays,
    costs: np.ndarray,
    gamma: float,
    values: np.ndarray,
    state: int,
    current_action: int,
    tolerance: float,
) -> tuple[int, float]:
    """Select the greedy action in ``state``, or ``current_action`` if its Q-value is within ``tolerance`` of the best.

    :return: the action, and the gap between the two lowest Q-values
    """
    n_actions = costs.shape[1]
    best_action = 0
    best_q = math.inf
    second_best_q = math.inf
    current_q = 0.0
    for action in range(n_actions):
        q_value = costs[state, action] + gamma * _multiply_row(transitions, state * n_actions + action, values)
        best_action = action if q_value < best_q else best_action
        current_q = q_value if action == current_action else current_q
        higher_q = best_q if q_value < best_q else q_value
        best_q = q_value if q_value < best_q else best_q
        second_best_q = higher_q if higher_q < second_best_q else second_best_q
    selected_action = best_action if best_q < current_q - tolerance else current_action
    return selected_action, second_best_q - best_q


@subroutine
def _multiply_row(matrix: CsrArrays, row: int, values: np.ndarray) -> float:
    """Return ``matrix[row] @ values``. Unsigned indices avoid numba's check for negative indices."""
    indptr, indices, data = matrix
    total = 0.0
    entry = np.uint64(indptr[np.uint64(row)])
    row_stop = np.uint64(indptr[np.uint64(row + 1)])
    while entry < row_stop:
        total += data[entry] * values[np.uint32(indices[entry])]
        entry += np.uint64(1)
    return total


@subroutine
def _copy_action_row(
    transitions: CsrArrays, costs: np.ndarray, state: int, action: int, policy_rows: CsrArrays
) -> float:
    """Copy the row of (``state``, ``action``) to row ``state`` of ``policy_rows``, zero-padded. Return its cost."""
    indptr, indices, data = transitions
    policy_indptr, policy_indices, policy_data = policy_rows
    row = state * costs.shape[1] + action
    source = indptr[row]
    for destination in range(policy_indptr[state], policy_indptr[state + 1]):
        if source < indptr[row + 1]:
            policy_indices[destination] = indices[source]
            policy_data[destination] = data[source]
        else:
            policy_indices[destination] = indices[indptr[row]]
            policy_data[destination] = 0.0
        source += 1
    return costs[state, action]


@subroutine
def _sweep_policy(
    policy_rows: CsrArrays,
    policy_costs: np.ndarray,
    gamma: float,
    gain: float,
    values: np.ndarray,
    threshold: float,
    slow_states: np.ndarray,
) -> tuple[float, float, int]:
    """Apply h ← c − g + γPh in place, and write the states whose change exceeds ``threshold`` to ``slow_states``.

    :return: the sum of the changes, the largest absolute change, and the number of slow states
    """
    total_change = 0.0
    max_change = 0.0
    n_slow_states = 0
    for state in range(len(values)):
        new_value = policy_costs[state] - gain + gamma * _multiply_row(policy_rows, state, values)
        change = new_value - values[state]
        values[state] = new_value
        total_change += change
        max_change = max_change if max_change > abs(change) else abs(change)
        slow_states[np.uint64(n_slow_states)] = state
        n_slow_states += abs(change) > threshold
    return total_change, max_change, n_slow_states


@allocating_kernel
def find_min_cost_actions(costs: np.ndarray) -> np.ndarray:
    """Return ``costs.argmin(axis=1)``, which is slow in NumPy for short rows."""
    policy = np.empty(len(costs), np.int64)
    for state in range(len(costs)):
        best_action = 0
        min_cost = math.inf
        for action in range(costs.shape[1]):
            cost = costs[state, action]
            best_action = action if cost < min_cost else best_action
            min_cost = cost if cost < min_cost else min_cost
        policy[state] = best_action
    return policy


@allocating_kernel
def run_gauss_seidel(
    transitions: CsrArrays, costs: np.ndarray, gamma: float, values: np.ndarray, policy: np.ndarray, tolerance: float
) -> int:
    """Update ``values`` and ``policy`` in place, in one ascending and one descending sweep over the states.

    Each state reads the updated values of its neighbours, so one sweep propagates a change along a whole ring or
    queue, whereas a step of policy iteration propagates it by one state.

    :return: the number of action changes
    """
    indptr, indices, data = transitions
    n_states, n_actions = costs.shape
    n_changes = 0
    for position in range(2 * n_states):
        state = min(position, 2 * n_states - 1 - position)
        best_action = 0
        best_q = np.inf
        current_q = 0.0
        for action in range(n_actions):
            row = state * n_actions + action
            exit_value = 0.0
            exit_probability = 0.0
            for entry in range(indptr[row], indptr[row + 1]):
                if indices[entry] != state:
                    exit_value += data[entry] * values[indices[entry]]
                    exit_probability += data[entry]
            # The value of repeating the action until the state changes
            q_value = (costs[state, action] + gamma * exit_value) / (1 - gamma + gamma * exit_probability)
            if q_value < best_q:
                best_q = q_value
                best_action = action
            if action == policy[state]:
                current_q = q_value
        if best_q < current_q - tolerance:
            policy[state] = best_action
            current_q = best_q
            n_changes += 1
        values[state] = current_q
    return n_changes
