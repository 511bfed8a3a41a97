"""Exact analysis of one Markov chain, which may be periodic and have several recurrent classes."""

from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from sb3_twotimescale.tabular.exact.linear import LinearSystem, Method, factorize_matrix
from sb3_twotimescale.tabular.exact.preconditioner import select_local_transitions
from sb3_twotimescale.tabular.problem.arrays import get_row_indices


class MarkovChain:
    """The recurrent classes of a chain, and the linear equations of its long-run behaviour.

    The nullity of I − P is the number of recurrent classes. Adding 1 to each recurrent row, in the column of the first
    state of its class (the class's anchor), makes it nonsingular. All methods solve systems with the one matrix
    M = I − γP + γ Σ_k 1_k e_kᵀ.

    :param matrix: the (S, S) transition matrix P
    :param gamma: the discount factor; 1 for the long-run average
    :param method: see ``LinearSystem``
    """

    def __init__(self, matrix: sparse.csr_array, gamma: float = 1.0, method: Method = Method.BICGSTAB) -> None:
        self.matrix = matrix
        self.gamma = gamma
        self.n_states = matrix.shape[0]
        self._method = method
        self._rows = get_row_indices(matrix)

        # A strongly connected component is transient if a transition leaves it.
        n_components, components = csgraph.connected_components(matrix, connection="strong")
        source_components = components[self._rows]
        leaves_component = source_components != components[matrix.indices]
        self.is_transient = np.isin(components, source_components[leaves_component], kind="table")

        first_states = np.full(n_components, self.n_states)
        np.minimum.at(first_states, components, np.arange(self.n_states))
        self.anchors = np.sort(first_states[~self.is_transient[first_states]])
        self.anchor_by_state = np.where(self.is_transient, self.anchors[0], first_states[components])

    @cached_property
    def period(self) -> int:
        """The least common multiple of the periods of the recurrent classes."""
        depths = csgraph.dijkstra(self.matrix, indices=self.anchors, unweighted=True, min_only=True)
        is_recurrent_entry = ~self.is_transient[self._rows]
        sources = self._rows[is_recurrent_entry]
        targets = self.matrix.indices[is_recurrent_entry]
        periods = np.zeros(self.n_states, dtype=int)
        np.gcd.at(periods, self.anchor_by_state[sources], (depths[sources] + 1 - depths[targets]).astype(int))
        return int(np.lcm.reduce(periods[self.anchors]))

    @cached_property
    def system(self) -> LinearSystem:
        """The linear system with the matrix M."""
        off_diagonal = self.matrix.tocoo(copy=True)
        off_diagonal.data *= self.gamma * (off_diagonal.col != off_diagonal.row)
        # Sum the exit probabilities, since 1 − γP[s, s] would lose a small one to rounding.
        diagonal = 1 - self.gamma + np.bincount(off_diagonal.row, off_diagonal.data, self.n_states)
        anchor_weights = self.gamma * ~self.is_transient
        terms = (off_diagonal, diagonal, self.anchor_by_state, anchor_weights)
        return LinearSystem(_assemble_matrix(*terms), partial(_make_preconditioner, *terms), self._method)

    def solve_poisson_equation(
        self, costs: np.ndarray, initial_guess: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gains g and the relative values h: g = Pg and h = c − g + Ph, with h = 0 at the anchors.

        :param initial_guess: an estimate of h + g
        """
        rhs = costs
        if initial_guess is not None:
            # The first solve determines only the recurrent rows, so give the transient rows a zero initial residual.
            rhs = np.where(self.is_transient, self.system.matrix @ initial_guess, costs)
        solution = self.system.solve(rhs, initial_guess)
        gains = self._average_over_classes(solution[self.anchor_by_state])
        relative_values = self._extend_to_transient_states(solution - gains, costs - gains)
        return gains, relative_values

    def compute_discounted_values(self, costs: np.ndarray, initial_guess: np.ndarray | None = None) -> np.ndarray:
        """Solve V = c + γPV.

        :param initial_guess: an estimate of V
        """
        if initial_guess is not None:
            initial_guess = initial_guess - self.gamma * initial_guess[self.anchor_by_state]
        solution = self.system.solve(costs, initial_guess)
        values = solution + self.gamma / (1 - self.gamma) * solution[self.anchor_by_state]
        return self._extend_to_transient_states(values, costs)

    def compute_transient_totals(self, costs: np.ndarray) -> np.ndarray:
        """Return the expected (discounted) sum of ``costs`` until the chain enters a recurrent class."""
        return self._extend_to_transient_states(np.zeros(self.n_states), costs)

    def compute_time_average(self, values: np.ndarray) -> np.ndarray:
        """Return the long-run time average of ``values`` for each initial state."""
        class_means = np.bincount(self.anchor_by_state, self._class_distributions * values)
        return self._average_over_classes(class_means[self.anchor_by_state])

    def compute_transient_visits(self, start: np.ndarray) -> np.ndarray:
        """Return the expected (discounted) number of visits to each transient state, and 0 for recurrent states."""
        return self.is_transient * self.system.solve(start * self.is_transient, transposed=True)

    def compute_occupancy(self, start: np.ndarray) -> np.ndarray:
        """Return the fraction of (discounted) time in each state, for the initial distribution ``start``."""
        if self.gamma == 1 and len(self.anchors) == 1:
            return self._class_distributions
        visits = self.compute_transient_visits(start)
        arrivals = ~self.is_transient * (start + self.gamma * (visits @ self.matrix))
        class_arrivals = np.bincount(self.anchor_by_state, arrivals, self.n_states)
        if self.gamma == 1:
            return self._class_distributions * class_arrivals[self.anchor_by_state]
        rhs = (1 - self.gamma) * arrivals + self.gamma * class_arrivals
        recurrent_occupancy = self.system.solve(rhs, transposed=True)
        occupancy = np.where(self.is_transient, (1 - self.gamma) * visits, recurrent_occupancy)
        return np.maximum(occupancy, 0)

    @cached_property
    def _class_distributions(self) -> np.ndarray:
        """The stationary probability of each state within its recurrent class; 0 for transient states."""
        initial_guess = ~self.is_transient / np.bincount(self.anchor_by_state)[self.anchor_by_state]
        rhs = np.bincount(self.anchors, minlength=self.n_states).astype(float)
        probabilities = self.system.solve(rhs, initial_guess, transposed=True)
        return np.maximum(probabilities, 0) * ~self.is_transient

    def _average_over_classes(self, class_values: np.ndarray) -> np.ndarray:
        """Replace each transient entry of the (S,) ``class_values`` by its expectation over the class entered."""
        minimum = class_values[self.anchors].min()
        excess = np.where(self.is_transient, 0, class_values - minimum)
        if excess.any():
            excess = self._extend_to_transient_states(excess, 0.0)
        return minimum + excess

    def _extend_to_transient_states(self, values: np.ndarray, costs: np.ndarray | float) -> np.ndarray:
        """Keep ``values`` on the recurrent states, and solve u = costs + γPu on the transient states."""
        if not self.is_transient.any():
            return values
        recurrent_values = np.where(self.is_transient, 0, values)
        rhs = self.is_transient * (costs + self.gamma * (self.matrix @ recurrent_values))
        transient_values = self.system.solve(rhs, values - recurrent_values)
        return np.where(self.is_transient, transient_values, values)


def _assemble_matrix(
    off_diagonal: sparse.coo_array, diagonal: np.ndarray, anchor_by_state: np.ndarray, anchor_weights: np.ndarray
) -> sparse.coo_array:
    """Return diag(``diagonal``) − ``off_diagonal``, plus ``anchor_weights`` in the anchor column of each row."""
    states = np.arange(len(diagonal))
    rows = np.concatenate([off_diagonal.row, states, states])
    columns = np.concatenate([off_diagonal.col, states, anchor_by_state])
    data = np.concatenate([-off_diagonal.data, diagonal, anchor_weights])
    return sparse.coo_array((data, (rows, columns)), shape=off_diagonal.shape)


def _make_preconditioner(
    off_diagonal: sparse.coo_array, diagonal: np.ndarray, anchor_by_state: np.ndarray, anchor_weights: np.ndarray
) -> sparse.coo_array:
    """Return M restricted to the local transitions.

    Each class is anchored at the state with the longest expected time to a non-local transition, for the best scaling.
    """
    local_transitions = select_local_transitions(off_diagonal)
    unanchored = _assemble_matrix(local_transitions, diagonal + 1e-12, anchor_by_state, np.zeros_like(anchor_weights))
    exit_times = factorize_matrix(unanchored).solve(np.ones(len(diagonal)))
    order = np.argsort(exit_times * anchor_weights)
    new_anchors = anchor_by_state.copy()
    new_anchors[anchor_by_state[order]] = order  # for a repeated index, NumPy keeps the last assignment
    return _assemble_matrix(local_transitions, diagonal, new_anchors[anchor_by_state], anchor_weights)
