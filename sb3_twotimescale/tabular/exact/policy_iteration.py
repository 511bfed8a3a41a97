"""Policy iteration on a non-episodic MDP, for the discounted, the undiscounted and the average cost."""

from collections.abc import Callable

import numpy as np

from sb3_twotimescale.tabular.exact import reachability, sweeps, total_cost
from sb3_twotimescale.tabular.exact.chain import MarkovChain
from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation
from sb3_twotimescale.tabular.exact.linear import Method
from sb3_twotimescale.tabular.problem.model import Model

RELATIVE_TOLERANCE = 1e-12  # a smaller improvement, relative to the values, may be rounding error
MIN_RELATIVE_TOLERANCE = 1e-15
ITERATIONS_BEFORE_SHORTEST_PATH = 2
GOAL_NEIGHBORHOOD_RADIUS = 50  # within this distance of the goal, the shortest-path policy keeps the current actions
SWEEPS_PER_EVALUATION = 20
SWEEPS_PER_EXPENSIVE_EVALUATION = 200


class PolicyIteration:
    """Holds a deterministic policy and improves it in place. All payoffs are converted to costs.

    :param mdp: a problem without episodes
    :param offset: subtracted from every payoff
    :param on_evaluation: called with the number of states whose action has changed since the previous call
    """

    def __init__(self, mdp: Model, offset: float, on_evaluation: Callable[[int], None]) -> None:
        self.mdp = mdp
        self.on_evaluation = on_evaluation
        self.transitions = (mdp.transitions.indptr, mdp.transitions.indices, mdp.transitions.data)
        self.costs = mdp.payoffs - offset if mdp.sign > 0 else offset - mdp.payoffs
        self.costs[~mdp.available] = np.inf
        self.states = np.arange(mdp.n_states)
        self.policy = sweeps.find_min_cost_actions(self.costs)
        self.method = Method.BICGSTAB
        self._previous_policy: np.ndarray | int = -1

    @property
    def probabilities(self) -> np.ndarray:
        """The policy as an (S, A) one-hot array."""
        probabilities = np.zeros(self.costs.size)
        probabilities[self.states * self.mdp.n_actions + self.policy] = 1
        return probabilities.reshape(self.costs.shape)

    def solve_discounted(self, gamma: float) -> None:
        """Run policy iteration with Gauss-Seidel sweeps as the improvement step."""
        costs = self.costs
        values = None
        goal_state = -1
        policy_hashes: set[int] = set()
        while self._register_policy(policy_hashes):
            chain = self._make_chain(self.policy, gamma)
            values = chain.compute_discounted_values(costs[self.states, self.policy], values)
            if abs(values.min()) > np.ptp(values):
                # Shift all costs by a constant, so that the values stay small as γ approaches 1.
                costs = costs - (1 - gamma) * values.min()
                values = chain.compute_discounted_values(costs[self.states, self.policy], values - values.min())
            self.method = chain.system.method
            tolerance = RELATIVE_TOLERANCE * abs(values).max()

            if len(policy_hashes) > ITERATIONS_BEFORE_SHORTEST_PATH and goal_state != values.argmin():
                # The lowest value is propagating slowly, so evaluate a shortest-path policy to its state. Taking the
                # action of the better policy in each state gives a policy that is at least as good as both.
                goal_state = int(values.argmin())
                candidate_policy = self._make_shortest_path_policy(goal_state)
                candidate_chain = self._make_chain(candidate_policy, gamma)
                candidate_values = candidate_chain.compute_discounted_values(costs[self.states, candidate_policy])
                is_better = candidate_values < values - tolerance
                self.policy[is_better] = candidate_policy[is_better]
                values[is_better] = candidate_values[is_better]

            is_expensive = self.method not in (Method.BICGSTAB, Method.LU)
            for _ in range(SWEEPS_PER_EXPENSIVE_EVALUATION if is_expensive else SWEEPS_PER_EVALUATION):
                n_changes = sweeps.run_gauss_seidel(self.transitions, costs, gamma, values, self.policy, tolerance)
                if n_changes == 0:
                    break

    def solve_undiscounted(self) -> None:
        """Run policy iteration with γ = 1, among the policies whose total is finite wherever some policy's total is.

        A total is finite if the chain eventually takes only zero-cost steps. From such a policy, a strict improvement
        either keeps the total finite or closes a cycle with a negative mean cost.
        """
        mdp = self.mdp
        zero_cost_actions = reachability.find_safe_actions(mdp, self.costs == 0, np.zeros(mdp.n_states, dtype=bool))
        has_zero_cost_policy = zero_cost_actions.sum(axis=1) > 0
        has_finite_total, reaching_policy = reachability.find_almost_sure_reach_set(mdp, has_zero_cost_policy)
        fallback_policy = np.where(has_zero_cost_policy, zero_cost_actions.argmax(axis=1), reaching_policy)

        policy_hashes: set[int] = set()
        while self._register_policy(policy_hashes):
            chain = self._make_chain(self.policy, 1.0)
            values = total_cost.compute_totals(chain, self.costs[self.states, self.policy])
            self.method = chain.system.method
            unbounded_states = np.flatnonzero(values == -np.inf)
            if len(unbounded_states):
                raise total_cost.make_infinite_total_error(unbounded_states[0], "some policy has an unbounded return")
            values[np.isnan(values)] = np.inf
            tolerance = RELATIVE_TOLERANCE * abs(values[np.isfinite(values)]).max(initial=0)
            needs_fallback = (has_finite_total & np.isinf(values)) | (has_zero_cost_policy & (values > tolerance))
            if needs_fallback.any():
                self.policy[needs_fallback] = fallback_policy[needs_fallback]
            else:
                self._improve_policy(self.costs + mdp.compute_expectation(values), tolerance)

    def solve_average(self, original_mdp: Model, initial_guess: np.ndarray | None = None) -> AverageEvaluation:
        """Run Howard's multichain policy iteration: minimise the gains, and then the bias among the tied actions.

        :param original_mdp: the problem to evaluate, such that ``self.mdp`` is ``original_mdp.restarting``
        :param initial_guess: an estimate of the relative values
        """
        mdp = self.mdp
        fine_tolerance = MIN_RELATIVE_TOLERANCE
        policy_hashes: set[int] = set()
        while self._register_policy(policy_hashes):
            evaluation = AverageEvaluation(original_mdp, self.probabilities, self.method, initial_guess)
            self.method = evaluation.chain.system.method
            initial_guess = evaluation.relative_values
            gains = mdp.sign * evaluation.centered_gains
            values = mdp.sign * evaluation.relative_values
            q_values = self.costs + mdp.compute_expectation(values)

            if np.ptp(gains) > 0:
                next_gains = np.where(mdp.available, mdp.compute_expectation(gains), np.inf)
                recurrent_costs = self.costs[self.states, self.policy][~evaluation.chain.is_transient]
                gain_tolerance = RELATIVE_TOLERANCE * abs(recurrent_costs).max()
                if self._improve_policy(next_gains, gain_tolerance):
                    continue
                q_values[next_gains > next_gains[self.states, self.policy, None] + gain_tolerance] = np.inf

            scale = abs(values).max() + abs(gains).max()
            if not self._improve_policy(q_values, 100 * RELATIVE_TOLERANCE * scale):
                # The values can span many orders of magnitude, so small improvements may be real. Accept them, with
                # a tolerance that grows each time to ensure termination.
                self._improve_policy(q_values, fine_tolerance * scale)
                fine_tolerance *= 10
        return evaluation

    def _make_chain(self, policy: np.ndarray, gamma: float) -> MarkovChain:
        rows = self.states * self.mdp.n_actions + policy
        return MarkovChain(self.mdp.transitions[rows], gamma, self.method)

    def _make_shortest_path_policy(self, goal_state: int) -> np.ndarray:
        """Return the current policy near ``goal_state``, and elsewhere the action that minimises the distance to it."""
        mdp = self.mdp
        graph = mdp.compute_policy_transitions(mdp.available.astype(float))
        distances = reachability.compute_distances(graph, self.states == goal_state)
        next_distances = mdp.compute_expectation(np.minimum(distances, mdp.n_states))
        shortest_path_actions = np.where(mdp.available, next_distances, np.inf).argmin(axis=1)
        return np.where(distances <= GOAL_NEIGHBORHOOD_RADIUS, self.policy, shortest_path_actions)

    def _improve_policy(self, q_values: np.ndarray, tolerance: float) -> bool:
        """Take the greedy action where it is better by more than ``tolerance``. Return whether any action changed."""
        is_better = q_values < q_values[self.states, self.policy, None] - tolerance
        states = np.unique(np.flatnonzero(is_better) // self.mdp.n_actions)
        self.policy[states] = q_values[states].argmin(axis=1)
        return len(states) > 0

    def _register_policy(self, policy_hashes: set[int]) -> bool:
        """Add the policy to ``policy_hashes``. Return False for a repeat: convergence, or a cycle among ties."""
        policy_hash = hash(self.policy.tobytes())
        if policy_hash in policy_hashes:
            return False
        policy_hashes.add(policy_hash)
        self.on_evaluation(int(np.count_nonzero(self.policy != self._previous_policy)))
        self._previous_policy = self.policy.copy()
        return True
