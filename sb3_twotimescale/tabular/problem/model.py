"""The validated arrays of a finite MDP, and the non-episodic MDPs that are equivalent to an episodic one."""

from functools import cached_property

import numpy as np
from scipy import sparse

MAX_TRANSITIONS = 10**8


class Model:
    """The input of the solvers and the learners. ``FiniteMDP`` builds one from a user's arrays.

    Checkpoints identify a ``FiniteMDPEnv`` by these attributes, so their names are part of the file format.

    :param transitions: (S·A, S); row ``s·A + a`` sums to 1, or is empty if the action is unavailable
    :param available: (S, A), the mask of available actions
    :param objective: ``"costs"`` or ``"rewards"``
    :param payoffs: (S, A), the expected costs or rewards
    :param start: (S,), the initial state distribution
    :param ends: the termination probability of each entry of ``transitions.data``; ``None`` for zeros
    """

    def __init__(
        self,
        transitions: sparse.csr_array,
        available: np.ndarray,
        objective: str,
        payoffs: np.ndarray,
        start: np.ndarray,
        ends: np.ndarray | None = None,
    ) -> None:
        self.transitions = transitions
        self.available = available
        self.payoffs = payoffs
        self.start = start
        self.objective = objective
        self.sign = 1.0 if objective == "costs" else -1.0  # converts payoffs to costs
        self.n_states, self.n_actions = available.shape
        self.ends = np.zeros(transitions.nnz) if ends is None else ends
        self.episodic = ends is not None and bool(ends.any())
        for array in (self.available, self.payoffs, self.start, self.ends):
            array.flags.writeable = False  # tables derived from them are cached

    @property
    def costs(self) -> np.ndarray:
        """The (S, A) expected costs, which are the negated rewards."""
        return self.sign * self.payoffs

    @property
    def rewards(self) -> np.ndarray:
        """The (S, A) expected rewards, which are the negated costs."""
        return -self.costs

    @cached_property
    def typical_payoff(self) -> float:
        """The median over the states of the best payoff. Solvers subtract it to avoid a loss of precision."""
        min_costs = np.where(self.available, self.costs, np.inf).T.copy().min(axis=0)
        return self.sign * float(np.quantile(min_costs, 0.5, method="lower"))

    def compute_policy_transitions(self, probabilities: np.ndarray) -> sparse.csr_array:
        """Return the (S, S) transition matrix of ``restarting`` under the (S, A) action ``probabilities``."""
        transitions = self.restarting.transitions
        rows = np.flatnonzero(probabilities).astype(np.int32)
        is_deterministic = np.array_equal(rows // self.n_actions, np.arange(self.n_states))
        if is_deterministic:
            return transitions[rows]
        indptr = np.searchsorted(rows, self.n_actions * np.arange(self.n_states + 1)).astype(np.int32)
        weights = sparse.csr_array((probabilities.ravel()[rows], rows, indptr), shape=transitions.shape[::-1])
        return weights @ transitions

    def compute_expectation(self, values: np.ndarray) -> np.ndarray:
        """Return the (S, A) expectation of the (S,) ``values`` at the next state of ``restarting``."""
        return (self.restarting.transitions @ values).reshape(self.available.shape)

    @cached_property
    def continuing(self) -> sparse.csr_array:
        """The (S·A, S) probabilities of the transitions that do not end the episode."""
        return self._scale_transitions(1 - self.ends) if self.episodic else self.transitions

    @cached_property
    def end_probabilities(self) -> np.ndarray:
        """The (S, A) probabilities that a step ends the episode."""
        return self._scale_transitions(self.ends).sum(axis=1).reshape(self.available.shape)

    @property
    def restarting(self) -> "Model":
        """The MDP for the long-run average: a terminating transition leads to a state drawn from ``start``."""
        return self._restarting if self.episodic else self

    @property
    def absorbing(self) -> "Model":
        """The MDP for an episode's return: a terminating transition leads to an extra zero-cost absorbing state."""
        return self._absorbing if self.episodic else self

    @cached_property
    def _restarting(self) -> "Model":
        end_column = sparse.csr_array(self.end_probabilities.reshape(-1, 1))
        start_row = sparse.csr_array(self.start[None])
        if end_column.nnz * start_row.nnz > MAX_TRANSITIONS:
            raise ValueError(
                f"The long-run average needs transitions from {end_column.nnz:,} terminating state-action pairs to "
                f"{start_row.nnz:,} initial states, which exceeds the limit of {MAX_TRANSITIONS:,} transitions. "
                "Give a `start` with fewer states, or `gamma`."
            )
        transitions = cast_indices_to_int32(self.continuing + end_column @ start_row)
        return Model(transitions, self.available, self.objective, self.payoffs, self.start)

    @cached_property
    def _absorbing(self) -> "Model":
        end_column = sparse.csr_array(self.end_probabilities.reshape(-1, 1))
        original_rows = sparse.hstack([self.continuing, end_column], format="csr")
        # The absorbing state has the index `n_states`. Its only available action is 0, a self-loop.
        absorbing_rows = sparse.csr_array(([1.0], ([0], [self.n_states])), shape=(self.n_actions, self.n_states + 1))
        model = Model(
            transitions=cast_indices_to_int32(sparse.vstack([original_rows, absorbing_rows], format="csr")),
            available=np.vstack([self.available, np.arange(self.n_actions) == 0]),
            objective=self.objective,
            payoffs=np.pad(self.payoffs, ((0, 1), (0, 0))),
            start=np.append(self.start, 0),
        )
        # An episode's return stays bounded as γ approaches 1, whereas offset / (1 − γ) does not.
        model.typical_payoff = 0.0
        return model

    def _scale_transitions(self, weights: np.ndarray) -> sparse.csr_array:
        matrix = self.transitions.copy()
        matrix.data *= weights
        matrix.eliminate_zeros()
        return matrix


def cast_indices_to_int32(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return ``matrix`` with int32 indices, the type for which the kernels are compiled."""
    indices, indptr = sparse.safely_cast_index_arrays(matrix, np.int32)
    return sparse.csr_array((matrix.data, indices, indptr), shape=matrix.shape)
