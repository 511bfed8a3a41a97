"""The compiled updates of the bilevel paper's Algorithms 1 and 2, for linear values. All payoffs are costs.

    δ = Q_θ(s, a) − c − γ min Q_ω(s', ·)        θ ← θ − β δ φ(s, a)        ω ← Π[(1 − α) ω + α θ]

Policy evaluation is the special case of one value per state, and a table is the special case of one-hot features.

Every step changes all of ω, so ω is stored as ``theta_scale · theta + lag_scale · lag``. The slow step and the
projection change only the two scalars, and the fast step accesses only the weights of the nonzero features.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_twotimescale.tabular.compiling import kernel, subroutine
from sb3_twotimescale.tabular.learners.step_sizes import (
    DIVERGENCE_THRESHOLD,
    PowerLawTuple,
    compute_shrink_factor,
    compute_step_sizes,
)
from sb3_twotimescale.tabular.problem.sampling import Distribution, Simulator, sample_entry, sample_outcome

MIN_LAG_SCALE = 1e-50

# The field order is part of the file format.
STATUS_DTYPE = np.dtype(
    [
        ("n", np.int64),  # the update count
        ("state", np.int64),  # the pending state, or −1 if no trajectory has started
        ("action", np.int64),  # the pending action
        ("refresh_at", np.int64),  # the update count at which alpha and beta are recomputed
        ("n_projected", np.int64),  # the number of updates in which the projection was active
        ("alpha", np.float64),
        ("beta", np.float64),
        ("theta_scale", np.float64),
        ("lag_scale", np.float64),
        ("largest_cost", np.float64),  # the scale of the divergence threshold
        # The inner products of theta and lag, which give ‖ω‖. They are maintained only with a projection.
        ("theta_theta", np.float64),
        ("theta_lag", np.float64),
        ("lag_lag", np.float64),
    ]
)
# The same memory layout, with the field names of saved files.
SAVED_FIELD_NAMES = {"theta_scale": "pull", "lag_scale": "fade"}
SAVED_STATUS_DTYPE = np.dtype([(SAVED_FIELD_NAMES.get(field[0], field[0]), field[1]) for field in STATUS_DTYPE.descr])


class Settings(NamedTuple):
    """The hyperparameters, which are constant during a kernel call."""

    slow_step: PowerLawTuple
    fast_step: PowerLawTuple
    gamma: float
    radius: float
    exploration_rate: float


class LearnerArrays(NamedTuple):
    """The learner's arrays. W is the number of values per state: A for Q-learning, and 1 for policy evaluation."""

    status: np.ndarray  # one STATUS_DTYPE record
    available: np.ndarray  # (S, W)
    policy: np.ndarray  # the (S, A) policy to evaluate; empty for Q-learning
    indptr: np.ndarray  # with `indices` and `data`, the (S·W, k) feature matrix in CSR form
    indices: np.ndarray
    data: np.ndarray
    theta: np.ndarray
    lag: np.ndarray
    action_values: np.ndarray  # (W,), a work array


@kernel
def simulate(
    arrays: LearnerArrays, settings: Settings, simulator: Simulator, rho: Distribution, uniforms: np.ndarray
) -> bool:
    """Sample and learn from one transition per row of ``uniforms``. Return False on divergence.

    :param rho: the distribution of each step's state-action pair; empty to follow a trajectory
    :param uniforms: the columns select the next state, the action, termination, and a trajectory's initial state
    """
    status = arrays.status[0]
    n_actions = simulator.costs.shape[1]
    follows_trajectory = len(rho.outcomes) == 0
    for step in range(len(uniforms)):
        if not follows_trajectory:
            pair = np.uint32(sample_outcome(rho, uniforms[step, 1]))
            status.state = pair // np.uint32(n_actions)
            status.action = pair % np.uint32(n_actions)
        entry = sample_entry(simulator, status.state * n_actions + status.action, uniforms[step, 0])
        next_state = np.int64(simulator.indices[entry])
        terminated = simulator.episodic and uniforms[step, 2] < simulator.ends[entry]
        cost = simulator.costs[status.state, status.action]
        if not update_weights(arrays, settings, cost, next_state, terminated):
            return False
        if follows_trajectory:
            if terminated:
                next_state = sample_outcome(simulator.start, uniforms[step, 3])
            set_state(arrays, settings, next_state, uniforms[step, 1])
    return True


@kernel
def update(
    arrays: LearnerArrays, settings: Settings, cost: float, next_state: int, terminated: bool, uniform: float
) -> bool:
    """Learn from the outcome of the pending action, and select the next action. Return False on divergence."""
    if not update_weights(arrays, settings, cost, next_state, terminated):
        return False
    set_state(arrays, settings, next_state, uniform)
    return True


@kernel
def set_state(arrays: LearnerArrays, settings: Settings, state: int, uniform: float) -> None:
    """Set the pending ``state``, and select its action with ``uniform``: from the policy, or ε-greedily under θ."""
    if arrays.policy.size:
        action = sample_policy_action(arrays, state, uniform)
    else:
        action = sample_epsilon_greedy_action(arrays, settings.exploration_rate, state, uniform)
    arrays.status[0].state = state
    arrays.status[0].action = action


@subroutine
def sample_policy_action(arrays: LearnerArrays, state: int, uniform: float) -> int:
    selected_action = 0
    for action in range(arrays.policy.shape[1]):
        if arrays.policy[state, action] > 0 and uniform >= 0:
            selected_action = action
            uniform -= arrays.policy[state, action]
    return selected_action


@subroutine
def sample_epsilon_greedy_action(arrays: LearnerArrays, epsilon: float, state: int, uniform: float) -> int:
    """Sample uniformly from the available actions with probability ``epsilon``, and otherwise from the greedy ones."""
    q_values = arrays.action_values
    n_actions = len(q_values)
    is_random = uniform < epsilon
    min_q_value = math.inf
    n_ties = 0
    for action in range(n_actions):
        if not arrays.available[state, action]:
            q_values[action] = math.nan
        elif is_random:
            q_values[action] = 0.0  # all available actions tie
        else:
            q_values[action] = multiply_features(arrays, state * n_actions + action, arrays.theta)
        if q_values[action] <= min_q_value:
            n_ties = 1 + n_ties * (q_values[action] == min_q_value)
            min_q_value = q_values[action]

    # Rescale `uniform` to [0, 1) within its branch, and reuse it to break the tie.
    tie_uniform = uniform / epsilon if is_random else (uniform - epsilon) / (1 - epsilon)
    n_ties_to_skip = int(n_ties * tie_uniform)
    selected_action = 0
    for action in range(n_actions):
        if q_values[action] == min_q_value and n_ties_to_skip >= 0:
            selected_action = action
            n_ties_to_skip -= 1
    return selected_action


@subroutine
def update_weights(arrays: LearnerArrays, settings: Settings, cost: float, next_state: int, terminated: bool) -> bool:
    """Update θ and ω for the pending state and action. Both updates read the old θ and ω."""
    status = arrays.status[0]
    values_per_state = len(arrays.action_values)
    if status.n >= status.refresh_at:
        status.alpha, status.beta, status.refresh_at = compute_step_sizes(
            settings.slow_step, settings.fast_step, status.n
        )
    next_value = math.inf
    for j in range(values_per_state):
        if arrays.available[next_state, j]:
            value = compute_target_value(arrays, next_state * values_per_state + j)
            next_value = value if value < next_value else next_value
    row = status.state if arrays.policy.size else status.state * values_per_state + status.action
    prediction = multiply_features(arrays, row, arrays.theta)
    td_error = prediction - cost - (0.0 if terminated else settings.gamma * next_value)
    status.largest_cost = max(status.largest_cost, abs(cost))
    if not abs(td_error) <= DIVERGENCE_THRESHOLD * status.largest_cost:
        return False

    apply_slow_step(arrays, settings.radius)
    apply_fast_step(arrays, row, -status.beta * td_error, settings.radius < math.inf)
    status.n += 1
    return True


@subroutine
def apply_slow_step(arrays: LearnerArrays, radius: float) -> None:
    """Apply ω ← Π[(1 − α) ω + α θ]."""
    status = arrays.status[0]
    theta_scale = status.theta_scale + status.alpha * (1 - status.theta_scale)
    lag_scale = status.lag_scale * (1 - status.alpha)
    if radius < math.inf:
        squared_norm = (
            theta_scale * (theta_scale * status.theta_theta + 2 * lag_scale * status.theta_lag)
            + lag_scale * lag_scale * status.lag_lag
        )
        if squared_norm > radius**2:
            factor = compute_shrink_factor(math.sqrt(squared_norm), radius)
            theta_scale *= factor
            lag_scale *= factor
            status.n_projected += 1
    status.theta_scale = theta_scale
    status.lag_scale = lag_scale
    if lag_scale < MIN_LAG_SCALE:
        reset_scales(arrays)


@subroutine
def apply_fast_step(arrays: LearnerArrays, row: int, step: float, has_projection: bool) -> None:
    """Apply θ ← θ + step · φ[row], and compensate in ``lag`` so that ω does not change."""
    status = arrays.status[0]
    scale_ratio = status.theta_scale / status.lag_scale
    for entry in range(np.uint64(arrays.indptr[row]), np.uint64(arrays.indptr[row + 1])):
        index = np.uint32(arrays.indices[entry])
        old_theta = arrays.theta[index]
        old_lag = arrays.lag[index]
        change = step * arrays.data[entry]
        arrays.theta[index] = old_theta + change
        arrays.lag[index] = old_lag - scale_ratio * change
        if has_projection:
            status.theta_theta += arrays.theta[index] ** 2 - old_theta**2
            status.theta_lag += arrays.theta[index] * arrays.lag[index] - old_theta * old_lag
            status.lag_lag += arrays.lag[index] ** 2 - old_lag**2


@subroutine
def multiply_features(arrays: LearnerArrays, row: int, weights: np.ndarray) -> float:
    """Return φ[row] · ``weights``. Unsigned indices avoid numba's check for negative indices."""
    total = 0.0
    entry = np.uint64(arrays.indptr[row])
    row_stop = np.uint64(arrays.indptr[row + 1])
    while entry < row_stop:
        total += arrays.data[entry] * weights[np.uint32(arrays.indices[entry])]
        entry += np.uint64(1)
    return total


@subroutine
def compute_target_value(arrays: LearnerArrays, row: int) -> float:
    """Return φ[row] · ω."""
    status = arrays.status[0]
    theta_term = status.theta_scale * multiply_features(arrays, row, arrays.theta)
    lag_term = status.lag_scale * multiply_features(arrays, row, arrays.lag)
    return theta_term + lag_term


@kernel
def compute_target_values(arrays: LearnerArrays, states: np.ndarray, out: np.ndarray) -> None:
    """Write the values of ``states`` under ω to the (len(states), W) array ``out``."""
    values_per_state = out.shape[1]
    for i in range(len(states)):
        for j in range(values_per_state):
            out[i, j] = compute_target_value(arrays, states[i] * values_per_state + j)


@kernel
def reset_scales(arrays: LearnerArrays) -> None:
    """Rewrite the same ω as theta + lag, with both scales equal to 1, and recompute the inner products."""
    status = arrays.status[0]
    theta_theta = 0.0
    theta_lag = 0.0
    lag_lag = 0.0
    for index in range(len(arrays.theta)):
        theta = arrays.theta[index]
        lag = (status.theta_scale - 1) * theta + status.lag_scale * arrays.lag[index]
        arrays.lag[index] = lag
        theta_theta += theta * theta
        theta_lag += theta * lag
        lag_lag += lag * lag
    status.theta_scale = 1.0
    status.lag_scale = 1.0
    status.theta_theta = theta_theta
    status.theta_lag = theta_lag
    status.lag_lag = lag_lag
