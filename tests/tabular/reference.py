"""Dense reference implementations of the solvers and the learners, and generators of test MDPs."""

import numpy as np
from scipy import optimize, sparse

from sb3_twotimescale.tabular import FiniteMDP


def get_dense_transitions(mdp):
    return mdp.transitions.toarray().reshape(mdp.n_states, mdp.n_actions, mdp.n_states)


def compute_softmax(logits, available):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True)) * available
    return weights / weights.sum(axis=-1, keepdims=True)


def make_random_mdp(seed, n_states, n_actions, branching):
    """With a small ``branching``, the MDP is often periodic or multichain. The integer payoffs cause ties."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((n_states, n_actions, n_states))
    for state, action in np.ndindex(n_states, n_actions):
        min_next_state = state // 2 if seed % 3 == 0 else 0  # makes the low states transient
        next_states = rng.integers(min_next_state, n_states, branching)
        np.add.at(transitions[state, action], next_states, rng.integers(1, 5, branching))
        if rng.random() < 0.1:
            transitions[state, action] = np.arange(n_states) == state
    transitions /= transitions.sum(axis=2, keepdims=True)
    available = rng.random((n_states, n_actions)) < 0.7
    available[np.arange(n_states), rng.integers(n_actions, size=n_states)] = True
    payoffs = {rng.choice(["costs", "rewards"]): rng.integers(-3, 7, available.shape)}
    return FiniteMDP(transitions, available=available, layout="sas", start=rng.dirichlet(np.ones(n_states)), **payoffs)


def make_shift_matrix(n_states, offset):
    states = np.arange(n_states)
    return sparse.csr_array((np.ones(n_states), (states, (states + offset) % n_states)), shape=(n_states, n_states))


def make_ring(costs, slip):
    forward = make_shift_matrix(len(costs), 1)
    backward = make_shift_matrix(len(costs), -1)
    return FiniteMDP([(1 - slip) * forward + slip * backward, (1 - slip) * backward + slip * forward], costs=costs)


def make_queue(n_states, service_rates=(0.25, 0.32, 0.45), service_costs=(0, 10, 60)):
    """Customers arrive with probability 0.3 per step and cost 1 each. The action selects the service rate."""
    transitions = []
    for rate in service_rates:
        departure = np.full(n_states - 1, rate)
        unchanged = np.r_[0.7, np.full(n_states - 2, 0.7 - rate), 1 - rate]
        arrival = np.full(n_states - 1, 0.3)
        transitions.append(sparse.diags_array([departure, unchanged, arrival], offsets=[-1, 0, 1]))
    return FiniteMDP(transitions, costs=np.arange(n_states)[:, None] + np.array(service_costs))


def compute_limit_matrix(chain):
    """Return the Cesàro limit of the powers of ``chain``, which equals the limit for the lazy chain (P + I) / 2."""
    limit = (chain + np.eye(len(chain))) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(axis=1, keepdims=True)
    return limit


def compute_gains_and_bias(mdp, policy):
    chain = np.einsum("sa,sat->st", policy, get_dense_transitions(mdp))
    payoffs = (policy * mdp.payoffs).sum(axis=1)
    limit = compute_limit_matrix(chain)
    gains = limit @ payoffs
    bias = np.linalg.solve(np.eye(len(chain)) - chain + limit, payoffs - gains)
    return gains, bias


def solve_linear_program(mdp, gamma=None):
    """Return the optimal gains, from the multichain primal program, or with ``gamma`` the optimal values."""
    rows = mdp.available.ravel()
    transitions = get_dense_transitions(mdp).reshape(-1, mdp.n_states)[rows]
    identity = np.repeat(np.eye(mdp.n_states), mdp.n_actions, axis=0)[rows]
    costs = mdp.costs.ravel()[rows]
    ones = np.ones(mdp.n_states)
    if gamma is None:  # maximise Σg subject to g ≤ Pg and g + h ≤ c + Ph
        matrix = np.block([[identity - transitions, 0 * identity], [identity, identity - transitions]])
        result = optimize.linprog(-np.r_[ones, 0 * ones], matrix, np.r_[0 * costs, costs], bounds=(None, None))
    else:
        result = optimize.linprog(-ones, identity - gamma * transitions, costs, bounds=(None, None))
    return mdp.sign * result.x[: mdp.n_states]


def sample_index(probabilities, uniform):
    return int(np.searchsorted(probabilities.cumsum(), uniform, side="right"))


def sample_transition(mdp, state, action, uniforms):
    """Return the next state and the termination flag. ``mdp.ends`` must not depend on the next state."""
    next_state = sample_index(get_dense_transitions(mdp)[state, action], uniforms[0])
    terminated = uniforms[2] < mdp.end_probabilities[state, action]
    return next_state, terminated


def start_trajectory(mdp, seed):
    """Return the generator and the initial state of a learner with this ``seed``."""
    rng = np.random.default_rng(seed).spawn(2)[0]
    return rng, rng.choice(mdp.n_states, p=mdp.start)


def normalize_costs(mdp):
    available_costs = mdp.costs[mdp.available]
    return (mdp.costs - available_costs.min()) / np.ptp(available_costs)


def project(x, radius):
    return x if radius is None else x * min(1, radius / max(np.linalg.norm(x), 1e-300))


def run_tadic(
    mdp,
    steps,
    seed,
    slow_step,
    fast_step,
    policy_features=None,
    critic_features=None,
    regeneration_state=None,
    trace_decay=1,
    radius=None,
):
    """Run Tadić's equations (9) to (15), with the corrections. Return x, y and z for costs scaled to [0, 1]."""
    rng, state = start_trajectory(mdp, seed)
    costs = normalize_costs(mdp)
    transitions = get_dense_transitions(mdp)
    if policy_features is None:
        policy_features = np.eye(costs.size).reshape(*costs.shape, -1)

    def compute_policy(state):
        return compute_softmax(policy_features[state] @ x, mdp.available[state])

    def compute_score(state, action):
        return policy_features[state, action] - compute_policy(state) @ policy_features[state]

    def compute_features(state, action):
        return compute_score(state, action) if critic_features is None else critic_features[state, action]

    x = np.zeros(policy_features.shape[2])
    action = sample_index(compute_policy(state), rng.random())
    trace = compute_features(state, action)
    y = np.zeros_like(trace)
    z = costs[state, action]
    for n in range(steps):
        next_state = sample_index(transitions[state, action], rng.random())
        next_action = sample_index(compute_policy(next_state), rng.random())
        continues = next_state != regeneration_state
        next_features = compute_features(next_state, next_action)
        td_error = costs[state, action] - z + continues * next_features @ y - compute_features(state, action) @ y
        x = project(x - slow_step.at(n) * compute_score(next_state, next_action) * (next_features @ y), radius)
        y = y + fast_step.at(n) * td_error * trace
        trace = continues * trace_decay * trace + next_features
        previous_z = z
        z = z + fast_step.at(n) * (costs[next_state, next_action] - z)
        state = next_state
        action = next_action
    return x, y, previous_z


def run_advantage_method(mdp, steps, seed, slow_step, fast_step, natural, radius=None):
    """Run the "natural" or the "gradient" method. Return x, w and z for costs scaled to [0, 1]."""
    rng, state = start_trajectory(mdp, seed)
    costs = normalize_costs(mdp)
    transitions = get_dense_transitions(mdp)
    x = np.zeros(costs.shape)
    w = np.zeros(costs.shape)
    values = np.zeros(mdp.n_states)
    action = sample_index(compute_softmax(x[state], mdp.available[state]), rng.random())
    z = costs[state, action]
    for n in range(steps):
        next_state = sample_index(transitions[state, action], rng.random())
        next_action = sample_index(compute_softmax(x[next_state], mdp.available[next_state]), rng.random())
        available = mdp.available[state]
        policy = compute_softmax(x[state], available)
        advantages = w[state] - policy @ w[state]
        td_error = costs[state, action] - z + values[next_state] - values[state] - advantages[action]
        values[state] += fast_step.at(n) * td_error
        w[state] += fast_step.at(n) * td_error * ((np.arange(mdp.n_actions) == action) - policy)
        x[state] -= slow_step.at(n) * advantages * (available if natural else policy)
        if natural:
            x[state, available] = np.maximum(x[state, available] - x[state, available].max(), -10)
        x = project(x, radius)
        previous_z = z
        z = z + 0.1 * fast_step.at(n) * (costs[next_state, next_action] - z)
        state = next_state
        action = next_action
    return x, w, previous_z


def run_exploring_method(mdp, steps, seed, slow_step, fast_step, epsilon=0.5, restart_probability=0.2):
    """Run the "exploring" method, for under 256 visits per state. Return x, w and z for costs scaled to [0, 1]."""
    rng, state = start_trajectory(mdp, seed)
    costs = normalize_costs(mdp)
    x = np.zeros(costs.shape)
    w = np.zeros(costs.shape)
    values = np.zeros(mdp.n_states)
    visit_counts = np.zeros(mdp.n_states)
    mean_errors = np.zeros(mdp.n_states)
    z = 0.0

    def compute_behavior_policy(state):
        available = mdp.available[state]
        return (1 - epsilon) * compute_softmax(x[state], available) + epsilon * available / available.sum()

    action = sample_index(compute_behavior_policy(state), rng.random())
    for uniforms in rng.random((steps, 4)):
        next_state, terminated = sample_transition(mdp, state, action, uniforms)
        if terminated:
            next_state = sample_index(mdp.start, uniforms[3])
        next_action = sample_index(compute_behavior_policy(next_state), uniforms[1])
        available = mdp.available[state]
        policy = compute_softmax(x[state], available)
        alpha = slow_step.at(visit_counts[state])
        beta = fast_step.at(visit_counts[state])
        td_error = costs[state, action] - z + values[next_state] - values[state] - w[state, action]
        importance_weight = policy[action] / compute_behavior_policy(state)[action]

        z += beta * td_error / mdp.n_states
        w[state, action] += 0.05 * beta * td_error
        values[state] += 0.95 * beta * td_error * importance_weight + policy @ w[state]
        w[state, available] -= policy @ w[state]
        visit_counts[state] += 1
        mean_errors[state] += max(1 / visit_counts[state], 0.01) * (abs(td_error) - mean_errors[state])
        x[state] -= np.clip(alpha * w[state] / (mean_errors[state] + 1e-12), -1, 1)
        x[state, available] = np.maximum(x[state, available] - x[state, available].max(), -15)

        if uniforms[2] >= 1 - restart_probability * (1 - mdp.end_probabilities[state, action]):
            next_state = int(uniforms[3] * mdp.n_states)
            next_action = sample_index(compute_behavior_policy(next_state), uniforms[1])
        state = next_state
        action = next_action
    return x, w, z


def run_bilevel_actor_critic(
    mdp, steps, seed, slow_step, fast_step, gamma, radius, policy_features=None, critic_features=None
):
    """Run the bilevel paper's Algorithm 3 on an episodic MDP with rewards of both signs. Return ω and θ."""
    rng, state = start_trajectory(mdp, seed)
    reward_range = np.ptp(mdp.rewards[mdp.available])
    initial_value = 0.0
    if policy_features is None:
        policy_features = np.eye(mdp.rewards.size).reshape(*mdp.rewards.shape, -1)
    if critic_features is None:
        critic_features = np.eye(mdp.n_states)
        initial_value = 2 * reward_range
    omega = np.zeros(policy_features.shape[2])
    theta = np.full(critic_features.shape[1], initial_value)

    def compute_policy(state):
        return compute_softmax(policy_features[state] @ omega, mdp.available[state])

    action = sample_index(compute_policy(state), rng.random())
    for n, uniforms in enumerate(rng.random((steps, 4))):
        next_state, terminated = sample_transition(mdp, state, action, uniforms)
        next_value = 0.0 if terminated else critic_features[next_state] @ theta
        td_error = mdp.rewards[state, action] + gamma * next_value - critic_features[state] @ theta
        if terminated:
            next_state = sample_index(mdp.start, uniforms[3])
        next_action = sample_index(compute_policy(next_state), uniforms[1])

        score = policy_features[state, action] - compute_policy(state) @ policy_features[state]
        theta = theta + fast_step.at(n) * td_error * critic_features[state]
        omega = project(omega + slow_step.at(n) / reward_range * td_error * score, radius)

        if uniforms[2] >= 1 - (1 - gamma) * (1 - mdp.end_probabilities[state, action]):
            next_state = sample_index(mdp.start, uniforms[3])
            next_action = sample_index(compute_policy(next_state), uniforms[1])
        state = next_state
        action = next_action
    return omega, theta


def run_value_learning(mdp, steps, seed, slow_step, fast_step, gamma, features, rho, radius):
    """Run Algorithm 1 for (S, A, k) ``features`` or Algorithm 2 for (S, k), sampling from ``rho``. Return ω and θ."""
    rng, _ = start_trajectory(mdp, seed)
    rng.random()  # the learner samples an initial action
    omega = np.zeros(features.shape[-1])
    theta = np.zeros(features.shape[-1])
    for n, uniforms in enumerate(rng.random((steps, 3))):
        state, action = divmod(sample_index(rho.ravel() / rho.sum(), uniforms[1]), mdp.n_actions)
        next_state, terminated = sample_transition(mdp, state, action, uniforms)
        if features.ndim == 3:
            phi = features[state, action]
            next_value = (features[next_state] @ omega)[mdp.available[next_state]].max()
        else:
            phi = features[state]
            next_value = features[next_state] @ omega
        td_error = phi @ theta - mdp.rewards[state, action] - gamma * (not terminated) * next_value
        omega = project((1 - slow_step.at(n)) * omega + slow_step.at(n) * theta, radius)
        theta = theta - fast_step.at(n) * td_error * phi
    return omega, theta
