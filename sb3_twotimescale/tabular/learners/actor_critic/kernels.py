"""The compiled actor-critic updates. Numbers in parentheses refer to Tadić's equations (section V).

Costs are scaled to a range of 1. The actor x and the critic y are matrices. With tabular features, state s uses only
row s; with user features, all states use row 0. A step therefore accesses at most two rows.

The critic update y += β d e is lazy. ``status.credit`` accumulates β d · ``trace_scale``, and a row of y receives its
pending updates when it is next read.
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
from sb3_twotimescale.tabular.problem.sampling import Simulator, sample_entry, sample_outcome

METHODS = ("natural", "gradient", "tadic", "exploring", "bilevel")
NATURAL, GRADIENT, TADIC, EXPLORING, BILEVEL = range(5)
# These two methods clip each logit to this distance below the largest logit of its state.
NATURAL_LOGIT_RANGE = 10.0
EXPLORING_LOGIT_RANGE = 15.0
# The advantage step of "exploring", as a fraction of β. Advantages are small relative to the noise in the values.
ADVANTAGE_STEP_FRACTION = 0.05
MIN_TD_ERROR_AVERAGING_RATE = 0.01
MIN_TRACE_SCALE = 1e-6
MIN_TRACE_NORM = 1e-20

# The field names and the field order of these two records are part of the file format.
STATE_STATISTICS_DTYPE = np.dtype(
    [
        ("n", np.int64),  # the visit count
        ("refresh_at", np.int64),  # the visit count at which alpha and beta are recomputed
        ("alpha", np.float64),
        ("beta", np.float64),
        ("error", np.float64),  # the running mean of the absolute TD error
    ]
)
STATUS_DTYPE = np.dtype(
    [
        ("n", np.int64),  # the update count
        ("state", np.int64),  # the pending state, or −1 if no trajectory has started
        ("action", np.int64),  # the pending action
        ("refresh_at", np.int64),  # the update count at which alpha and beta are recomputed
        ("n_traced", np.int64),  # the number of rows with a nonzero trace
        ("n_projected", np.int64),  # the number of updates in which the projection was active
        ("alpha", np.float64),
        ("beta", np.float64),
        ("z", np.float64),  # the gain estimate
        ("z_step", np.float64),  # the step size of the next update of z
        ("trace_scale", np.float64),
        ("credit", np.float64),  # the cumulative sum of β d · trace_scale
        ("square_norm", np.float64),  # ‖x‖², maintained only with a projection
    ]
)


class Settings(NamedTuple):
    """The hyperparameters, which are constant during a kernel call."""

    method: int  # an index into METHODS
    slow_step: PowerLawTuple
    fast_step: PowerLawTuple
    gain_step_ratio: float
    regeneration_state: int  # i*, or −1 for TD(λ)
    trace_decay: float  # λ, or 1 for the regenerative trace
    radius: float
    gamma: float  # 1 for the long-run average
    exploration_rate: float
    restart_probability: float  # per step; "exploring" restarts in a uniform state, and "bilevel" in an initial state
    cost_offset: float
    cost_range: float


class LearnerArrays(NamedTuple):
    """The learner's arrays. Feature arrays are empty if the user gave none."""

    status: np.ndarray  # one STATUS_DTYPE record
    available: np.ndarray
    policy_features: np.ndarray
    critic_features: np.ndarray
    actor: np.ndarray  # x
    critic: np.ndarray  # y: the critic's weights, or the (S, A) table w of the methods that learn advantages
    values: np.ndarray  # v: the (S,) table of state values
    state_statistics: np.ndarray  # for "exploring", one STATE_STATISTICS_DTYPE record per state
    policy: np.ndarray  # q(x, s, ·), as of the last `refresh_policy` of s
    trace: np.ndarray  # the eligibility trace is e = trace_scale · trace
    applied_credit: np.ndarray  # `credit` at the last flush of each row of y; NaN for a row with no trace
    traced_rows: np.ndarray  # the first `n_traced` entries are the rows with a trace
    psi: np.ndarray  # work array for the direction of the actor update
    phi: np.ndarray  # work array for the critic's features


@kernel
def simulate(arrays: LearnerArrays, settings: Settings, simulator: Simulator, uniforms: np.ndarray) -> bool:
    """Sample and learn from one transition per row of ``uniforms``. Return False on divergence.

    :param uniforms: the columns select the next state and the next action. If a trajectory can end, two more columns
        select whether it ends and where it restarts
    """
    status = arrays.status[0]
    can_end = uniforms.shape[1] > 2
    for step in range(len(uniforms)):
        row = status.state * arrays.policy.shape[1] + status.action
        entry = sample_entry(simulator, row, uniforms[step, 0])  # (15)
        next_state = np.int64(simulator.indices[entry])
        terminated = False
        should_restart = False
        if can_end:
            end_probability = simulator.ends[entry] if simulator.episodic else 0.0
            terminated = uniforms[step, 2] < end_probability
            should_restart = uniforms[step, 2] >= 1 - settings.restart_probability * (1 - end_probability)
            if terminated:
                next_state = sample_outcome(simulator.start, uniforms[step, 3])
        cost = simulator.costs[status.state, status.action]
        if not update(arrays, settings, cost, next_state, terminated, uniforms[step, 1]):
            return False
        if should_restart:
            if settings.method == EXPLORING:
                restart_state = int(uniforms[step, 3] * len(arrays.policy))
            else:
                restart_state = sample_outcome(simulator.start, uniforms[step, 3])
            start_trajectory(arrays, settings, restart_state, uniforms[step, 1])
    return True


@kernel
def start_trajectory(arrays: LearnerArrays, settings: Settings, state: int, uniform: float) -> None:
    """Start a new trajectory in ``state``, and select its first action with ``uniform``."""
    status = arrays.status[0]
    if arrays.policy_features.size or settings.radius < math.inf:
        refresh_policy(arrays, state)
    status.state = state
    status.action = sample_action(arrays, settings, state, uniform)
    if settings.method == TADIC:
        update_trace(arrays, 0.0, compute_critic_features(arrays, state, status.action))


@kernel
def update(
    arrays: LearnerArrays, settings: Settings, cost: float, next_state: int, terminated: bool, uniform: float
) -> bool:
    """Learn from the outcome of the pending action, and select the next action. Return False on divergence.

    :param terminated: the episode ended, and ``next_state`` starts the next one. Only "bilevel" uses this flag
    """
    status = arrays.status[0]
    cost = (cost - settings.cost_offset) / settings.cost_range
    if status.n >= status.refresh_at:
        status.alpha, status.beta, status.refresh_at = compute_step_sizes(
            settings.slow_step, settings.fast_step, status.n
        )
    if settings.method in (NATURAL, GRADIENT, TADIC):
        status.z += status.z_step * (cost - status.z)  # (11), delayed by one step until the cost is observed
        status.z_step = settings.gain_step_ratio * status.beta

    # With features or a projection, an actor update changes the policy in all states, so the cached rows are stale.
    if arrays.policy_features.size or settings.radius < math.inf:
        refresh_policy(arrays, next_state)
    if settings.radius < math.inf or (settings.method == BILEVEL and arrays.policy_features.size):
        refresh_policy(arrays, status.state)
    next_action = sample_action(arrays, settings, next_state, uniform)  # (14)

    if settings.method == TADIC:
        is_bounded = apply_tadic_update(arrays, settings, cost, next_state, next_action)
    elif settings.method == EXPLORING:
        is_bounded = apply_exploring_update(arrays, settings, cost, next_state)
    elif settings.method == BILEVEL:
        is_bounded = apply_bilevel_update(arrays, settings, cost, next_state, terminated)
    else:
        is_bounded = apply_advantage_update(arrays, settings, cost, next_state)
    status.state = next_state
    status.action = next_action
    status.n += 1
    return is_bounded


@subroutine
def apply_tadic_update(
    arrays: LearnerArrays, settings: Settings, cost: float, next_state: int, next_action: int
) -> bool:
    """Apply equations (9), (10), (12) and (13), with the corrections in docs/tabular_actor_critic.md."""
    status = arrays.status[0]
    continues = next_state != settings.regeneration_state
    value = compute_critic_value(arrays, compute_critic_features(arrays, status.state, status.action))
    next_row = compute_critic_features(arrays, next_state, next_action)
    next_value = compute_critic_value(arrays, next_row)
    td_error = cost - status.z + continues * next_value - value  # (12)
    actor_step = status.alpha * next_value
    if not (abs(td_error) < DIVERGENCE_THRESHOLD and abs(actor_step) < DIVERGENCE_THRESHOLD):
        return False
    status.credit += status.beta * td_error * status.trace_scale  # (10), applied by `flush_critic_row`
    update_trace(arrays, continues * settings.trace_decay, next_row)  # (13)
    if arrays.critic_features.size:  # otherwise φ = ψ, which is already computed
        compute_score(arrays, next_state, next_action)
    update_actor(arrays, settings, next_state, actor_step)  # (9)
    return True


@subroutine
def apply_advantage_update(arrays: LearnerArrays, settings: Settings, cost: float, next_state: int) -> bool:
    """Apply TD(0) to Q(s, j) = v[s] + A(s, j), with A(s, j) = w[s, j] − Σ_l q(s, l) w[s, l]. The actor descends A."""
    status = arrays.status[0]
    state = status.state
    action = status.action
    advantages = arrays.critic
    mean_advantage = compute_mean_advantage(arrays, state)
    q_value = arrays.values[state] + advantages[state, action] - mean_advantage
    td_error = cost - status.z + arrays.values[next_state] - q_value
    if not (abs(td_error) < DIVERGENCE_THRESHOLD and status.alpha < DIVERGENCE_THRESHOLD):
        return False
    critic_step = status.beta * td_error
    for j in range(advantages.shape[1]):
        weight = 1.0 if settings.method == NATURAL else arrays.policy[state, j]
        arrays.psi[j] = (advantages[state, j] - mean_advantage) * weight
        advantages[state, j] -= critic_step * arrays.policy[state, j]
    advantages[state, action] += critic_step
    arrays.values[state] += critic_step
    update_actor(arrays, settings, state, status.alpha)
    return True


@subroutine
def apply_exploring_update(arrays: LearnerArrays, settings: Settings, cost: float, next_state: int) -> bool:
    """Apply off-policy TD(0) to Q(s, j) = v[s] + w[s, j], with w centred under the policy. The actor descends w."""
    status = arrays.status[0]
    state = status.state
    action = status.action
    advantages = arrays.critic
    statistics = arrays.state_statistics[state]
    if statistics.n >= statistics.refresh_at:
        statistics.alpha, statistics.beta, _ = compute_step_sizes(settings.slow_step, settings.fast_step, statistics.n)
        statistics.refresh_at = statistics.n + 1 + statistics.n // 256
    status.alpha = statistics.alpha
    status.beta = statistics.beta
    td_error = cost - status.z + arrays.values[next_state] - arrays.values[state] - advantages[state, action]
    if not abs(td_error) < DIVERGENCE_THRESHOLD:
        return False

    epsilon = settings.exploration_rate
    critic_step = statistics.beta * td_error
    probability = arrays.policy[state, action]
    behavior_probability = (1 - epsilon) * probability + epsilon / count_available_actions(arrays, state)
    importance_weight = probability / behavior_probability
    # z follows the TD error, whose mean at the fixed point is 0 under any state distribution.
    status.z += settings.gain_step_ratio * critic_step / len(advantages)
    advantages[state, action] += ADVANTAGE_STEP_FRACTION * critic_step
    mean_advantage = compute_mean_advantage(arrays, state)
    arrays.values[state] += (1 - ADVANTAGE_STEP_FRACTION) * importance_weight * critic_step + mean_advantage

    statistics.n += 1
    statistics.error += max(1 / statistics.n, MIN_TD_ERROR_AVERAGING_RATE) * (abs(td_error) - statistics.error)
    actor_step_size = statistics.alpha / (statistics.error + 1e-12)
    for j in range(advantages.shape[1]):
        advantages[state, j] = advantages[state, j] - mean_advantage if arrays.available[state, j] else 0.0
        arrays.psi[j] = min(max(actor_step_size * advantages[state, j], -1.0), 1.0)
    update_actor(arrays, settings, state, 1.0)
    return True


@subroutine
def apply_bilevel_update(
    arrays: LearnerArrays, settings: Settings, cost: float, next_state: int, terminated: bool
) -> bool:
    """Apply the bilevel paper's Algorithm 3, for costs: TD(0) on V, and x ← Π[x − α δ ψ]."""
    status = arrays.status[0]
    state = status.state
    discounted_next_value = 0.0 if terminated else settings.gamma * compute_state_value(arrays, next_state)
    td_error = cost + discounted_next_value - compute_state_value(arrays, state)
    if not (abs(td_error) < DIVERGENCE_THRESHOLD and status.alpha < DIVERGENCE_THRESHOLD):
        return False
    if arrays.critic_features.size:
        for k in range(arrays.critic.shape[1]):
            arrays.critic[0, k] += status.beta * td_error * arrays.critic_features[state, 0, k]
    else:
        arrays.values[state] += status.beta * td_error
    compute_score(arrays, state, status.action)
    update_actor(arrays, settings, state, status.alpha * td_error)
    return True


@subroutine
def compute_mean_advantage(arrays: LearnerArrays, state: int) -> float:
    """Return Σ_j q(s, j) w[s, j]."""
    mean = 0.0
    for action in range(arrays.critic.shape[1]):
        mean += arrays.policy[state, action] * arrays.critic[state, action]
    return mean


@subroutine
def compute_state_value(arrays: LearnerArrays, state: int) -> float:
    value = arrays.values[state]  # 0 if there are critic features
    for k in range(arrays.critic_features.shape[2]):
        value += arrays.critic_features[state, 0, k] * arrays.critic[0, k]
    return value


@subroutine
def update_actor(arrays: LearnerArrays, settings: Settings, state: int, step_size: float) -> None:
    """Apply x ← Π[x − step_size · psi] to the row of x that ``state`` uses."""
    status = arrays.status[0]
    actor = arrays.actor
    row = 0 if arrays.policy_features.size else state
    has_projection = settings.radius < math.inf
    if has_projection:
        status.square_norm -= compute_squared_norm(actor, row)
    for k in range(actor.shape[1]):
        actor[row, k] -= step_size * arrays.psi[k]
    if settings.method in (NATURAL, EXPLORING):
        clip_logits(arrays, row, -NATURAL_LOGIT_RANGE if settings.method == NATURAL else -EXPLORING_LOGIT_RANGE)
    if has_projection:
        status.square_norm += compute_squared_norm(actor, row)
        if status.square_norm > settings.radius**2:
            project_actor(arrays, settings.radius)
    refresh_policy(arrays, state)


@subroutine
def clip_logits(arrays: LearnerArrays, state: int, min_logit: float) -> None:
    """Shift the logits of ``state`` to a maximum of 0, and clip them at ``min_logit``."""
    logits = arrays.actor
    max_logit = -math.inf
    for action in range(logits.shape[1]):
        if arrays.available[state, action]:
            max_logit = max(max_logit, logits[state, action])
    for action in range(logits.shape[1]):
        is_available = arrays.available[state, action]
        logits[state, action] = max(logits[state, action] - max_logit, min_logit) if is_available else 0.0


@subroutine
def project_actor(arrays: LearnerArrays, radius: float) -> None:
    """Scale x, whose norm exceeds ``radius``, onto the ball."""
    status = arrays.status[0]
    actor = arrays.actor
    factor = compute_shrink_factor(math.sqrt(status.square_norm), radius)
    status.square_norm = 0.0
    status.n_projected += 1
    for row in range(actor.shape[0]):
        for k in range(actor.shape[1]):
            actor[row, k] *= factor
        status.square_norm += compute_squared_norm(actor, row)


@subroutine
def compute_squared_norm(matrix: np.ndarray, row: int) -> float:
    total = 0.0
    for k in range(matrix.shape[1]):
        total += matrix[row, k] * matrix[row, k]
    return total


@subroutine
def refresh_policy(arrays: LearnerArrays, state: int) -> None:
    """Set ``policy[state]`` to the softmax of the logits of the available actions."""
    policy = arrays.policy
    n_actions = policy.shape[1]
    logits = policy if arrays.policy_features.size else arrays.actor
    if arrays.policy_features.size:
        for action in range(n_actions):
            logit = 0.0
            for k in range(arrays.actor.shape[1]):
                logit += arrays.policy_features[state, action, k] * arrays.actor[0, k]
            logits[state, action] = logit

    shift = -math.inf
    for action in range(n_actions):
        if arrays.available[state, action]:
            shift = max(shift, logits[state, action])
    shift += 1  # the softmax is shift-invariant, and this avoids the mispredicted special case of exp(0)
    total = 0.0
    for action in range(n_actions):
        policy[state, action] = math.exp(logits[state, action] - shift) if arrays.available[state, action] else 0.0
        total += policy[state, action]
    scale = 1 / total
    for action in range(n_actions):
        policy[state, action] *= scale


@subroutine
def count_available_actions(arrays: LearnerArrays, state: int) -> int:
    count = 0
    for action in range(arrays.policy.shape[1]):
        count += arrays.available[state, action]
    return count


@subroutine
def sample_action(arrays: LearnerArrays, settings: Settings, state: int, uniform: float) -> int:
    """Sample from the policy or, with probability ``exploration_rate``, uniformly from the available actions."""
    epsilon = settings.exploration_rate
    random_probability = epsilon / count_available_actions(arrays, state) if epsilon else 0.0
    action = 0
    cumulative = 0.0
    for j in range(arrays.policy.shape[1] - 1):
        cumulative += (1 - epsilon) * arrays.policy[state, j] + random_probability * arrays.available[state, j]
        action += cumulative <= uniform
    while not arrays.available[state, action]:  # rounding can leave the sum of the probabilities below `uniform`
        action -= 1
    return action


@subroutine
def compute_score(arrays: LearnerArrays, state: int, action: int) -> None:
    """Write the score ψ(x, s, a) = ∇ log q(x, s, a) to ``arrays.psi``."""
    psi = arrays.psi
    if arrays.policy_features.size:
        for k in range(len(psi)):
            psi[k] = arrays.policy_features[state, action, k]
        for j in range(arrays.policy.shape[1]):
            for k in range(len(psi)):
                psi[k] -= arrays.policy[state, j] * arrays.policy_features[state, j, k]
    else:
        for j in range(len(psi)):
            psi[j] = (j == action) - arrays.policy[state, j]


@subroutine
def compute_critic_features(arrays: LearnerArrays, state: int, action: int) -> int:
    """Write φ(x, s, a) to ``arrays.phi``, and return the row of y that it multiplies."""
    phi = arrays.phi
    if arrays.critic_features.size:
        for k in range(len(phi)):
            phi[k] = arrays.critic_features[state, action, k]
        return 0
    compute_score(arrays, state, action)
    for k in range(len(phi)):
        phi[k] = arrays.psi[k]
    return 0 if arrays.policy_features.size else state


@subroutine
def compute_critic_value(arrays: LearnerArrays, row: int) -> float:
    """Return phi · y[row]."""
    flush_critic_row(arrays, row)
    value = 0.0
    for k in range(len(arrays.phi)):
        value += arrays.phi[k] * arrays.critic[row, k]
    return value


@subroutine
def flush_critic_row(arrays: LearnerArrays, row: int) -> None:
    """Apply the updates β d e that have accumulated since ``row`` of y was last flushed."""
    credit = arrays.status[0].credit
    pending_credit = credit - arrays.applied_credit[row]
    if not math.isnan(pending_credit):
        for k in range(arrays.critic.shape[1]):
            arrays.critic[row, k] += pending_credit * arrays.trace[row, k]
        arrays.applied_credit[row] = credit


@subroutine
def update_trace(arrays: LearnerArrays, decay: float, row: int) -> None:
    """Apply e ← decay · e + phi. Only ``row`` is accessed, unless the trace needs rescaling."""
    status = arrays.status[0]
    status.trace_scale *= decay
    if status.trace_scale < MIN_TRACE_SCALE:
        rescale_trace(arrays)
    flush_critic_row(arrays, row)
    if math.isnan(arrays.applied_credit[row]):
        arrays.traced_rows[status.n_traced] = row
        arrays.applied_credit[row] = status.credit
        status.n_traced += 1
    inverse_scale = 1 / status.trace_scale
    for k in range(len(arrays.phi)):
        arrays.trace[row, k] += inverse_scale * arrays.phi[k]


@subroutine
def rescale_trace(arrays: LearnerArrays) -> None:
    """Flush the traced rows, multiply them by ``trace_scale``, and drop those with a norm below ``MIN_TRACE_NORM``."""
    status = arrays.status[0]
    n_kept = 0
    for index in range(status.n_traced):
        row = arrays.traced_rows[index]
        flush_critic_row(arrays, row)
        is_negligible = status.trace_scale**2 * compute_squared_norm(arrays.trace, row) < MIN_TRACE_NORM**2
        for k in range(arrays.trace.shape[1]):
            arrays.trace[row, k] *= 0.0 if is_negligible else status.trace_scale
        arrays.applied_credit[row] = math.nan if is_negligible else 0.0
        arrays.traced_rows[n_kept] = row
        n_kept += not is_negligible
    status.n_traced = n_kept
    status.trace_scale = 1.0
    status.credit = 0.0
