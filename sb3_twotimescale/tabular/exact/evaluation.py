"""Exact evaluation of one policy. Derived quantities are computed on first access."""

from functools import cached_property

import numpy as np

from sb3_twotimescale.checks import number
from sb3_twotimescale.tabular.exact import total_cost
from sb3_twotimescale.tabular.exact.chain import MarkovChain
from sb3_twotimescale.tabular.exact.linear import Method
from sb3_twotimescale.tabular.problem.model import Model

# In steps. Each step adds an error of about 1e-16 times the payoff range to the gain.
MAX_SOJOURN_TIME = 1e12


class _Evaluation:
    """The base class of the infinite-horizon evaluations.

    :param model: the non-episodic equivalent of ``mdp``, which may have one extra absorbing state
    """

    def __init__(self, mdp: Model, model: Model, probabilities: np.ndarray, gamma: float, method: Method) -> None:
        self.mdp = mdp
        self.probabilities = probabilities
        self.gamma = gamma
        self._model = model
        self._method = method
        self._model_probabilities = probabilities
        if model.n_states > mdp.n_states:
            self._model_probabilities = np.vstack([probabilities, model.available[mdp.n_states :]])

    @cached_property
    def chain(self) -> MarkovChain:
        """The Markov chain under the policy."""
        matrix = self._model.compute_policy_transitions(self._model_probabilities)
        return MarkovChain(matrix, self.gamma, self._method)

    @property
    def policy(self) -> np.ndarray:
        """The most likely action in each state."""
        return self.probabilities.argmax(axis=1)

    def _compute_state_payoffs(self, offset: float) -> np.ndarray:
        """Return the expected payoff in each state under the policy, minus ``offset``."""
        return np.einsum("sa,sa->s", self._model_probabilities, self._model.payoffs - offset)

    def _compute_policy_gradient(self, weights: np.ndarray, q_values: np.ndarray) -> np.ndarray:
        """Return weights(s) q(s, a) (Q(s, a) − Σ_l q(s, l) Q(s, l)): the policy gradient for softmax logits."""
        q_values = np.where((self.probabilities > 0) & (weights[:, None] != 0), q_values, 0)
        advantages = q_values - (self.probabilities * q_values).sum(axis=1, keepdims=True)
        return weights[:, None] * self.probabilities * advantages

    def _mask_unavailable(self, q_values: np.ndarray) -> np.ndarray:
        return np.where(self.mdp.available, q_values, self.mdp.sign * np.inf)

    def _check_conditioning(self, totals: np.ndarray, payoffs: np.ndarray) -> None:
        if not abs(totals).max() <= MAX_SOJOURN_TIME * abs(payoffs).max():
            raise np.linalg.LinAlgError(
                f"Under this policy the chain stays in some states for over {MAX_SOJOURN_TIME:g} steps, so its "
                "undiscounted equations are too ill-conditioned for float64. Give `gamma` below 1, or `horizon`."
            )


class AverageEvaluation(_Evaluation):
    """A policy's long-run average, in the problem's sign and units. Returned by ``FiniteMDP.evaluate`` and ``solve``.

    ``gains`` is the average payoff per step from each initial state, and ``gain`` is its mean over ``mdp.start``.
    ``relative_values`` is the bias minus its value at the first state of each recurrent class.

    :param mdp: the problem
    :param probabilities: the policy, in shape (S, A)
    :param method: the first linear solver to try; BiCGSTAB by default
    :param guess: (S,), an initial estimate of the relative values, up to a constant; none by default
    """

    def __init__(
        self,
        mdp: Model,
        probabilities: np.ndarray,
        method: Method = Method.BICGSTAB,
        guess: np.ndarray | None = None,
    ) -> None:
        super().__init__(mdp, mdp.restarting, probabilities, 1.0, method)
        self._centered_payoffs = self._compute_state_payoffs(mdp.typical_payoff)
        if guess is not None:
            anchor_by_state = self.chain.anchor_by_state
            estimated_gains = (self._centered_payoffs + self.chain.matrix @ guess - guess)[anchor_by_state]
            guess = guess - guess[anchor_by_state] + estimated_gains
        self.centered_gains, self.relative_values = self.chain.solve_poisson_equation(self._centered_payoffs, guess)
        self.gains = mdp.typical_payoff + self.centered_gains
        self.gain = float(self.gains[0] + mdp.start @ (self.gains - self.gains[0]))

    def __repr__(self) -> str:
        return f"AverageEvaluation(gain={self.gain:.10g}, policy={self.policy})"

    def validate(self) -> "AverageEvaluation":
        """Raise ``LinAlgError`` if the equations are ill-conditioned, and otherwise return ``self``."""
        self._check_conditioning(self.relative_values, self._centered_payoffs)
        return self

    @cached_property
    def stationary(self) -> np.ndarray:
        """The long-run fraction of time in each state, from ``mdp.start``."""
        return self.chain.compute_occupancy(self.mdp.start)

    @cached_property
    def bias(self) -> np.ndarray:
        """The expected sum of payoff − gain from each initial state. Its long-run mean is 0."""
        return self.relative_values - self.chain.compute_time_average(self.relative_values)

    @cached_property
    def q_values(self) -> np.ndarray:
        """payoff(s, a) − gain(s) + E bias(s'). An unavailable action has the cost inf, or the reward −inf."""
        q_values = self.mdp.payoffs - self.gains[:, None] + self.mdp.compute_expectation(self.bias)
        return self._mask_unavailable(q_values)

    @cached_property
    def gradient(self) -> np.ndarray:
        """∇J(x): the (S, A) gradient of ``gain`` with respect to the logits of a softmax policy."""
        gradient = self._compute_policy_gradient(self.stationary, self.q_values)
        if len(self.chain.anchors) > 1:  # the actions in transient states affect which class is entered
            visits = self.chain.compute_transient_visits(self.mdp.start)
            gradient += self._compute_policy_gradient(visits, self.mdp.compute_expectation(self.centered_gains))
        return gradient


class DiscountedEvaluation(_Evaluation):
    """A policy's expected discounted return over one episode, in the problem's sign and units.

    ``values`` is the return from each initial state, and ``value`` is its mean over ``mdp.start``. With ``gamma=1``, a
    state outside the support of ``mdp.start`` may have an infinite value, or NaN if the sum has no limit.

    :param mdp: the problem
    :param probabilities: the policy, in shape (S, A)
    :param gamma: the discount factor
    :param method: the first linear solver to try; BiCGSTAB by default
    :param values: the policy's values in ``mdp.absorbing``, if they are known; by default they are computed
    """

    def __init__(
        self,
        mdp: Model,
        probabilities: np.ndarray,
        gamma: float,
        method: Method = Method.BICGSTAB,
        values: np.ndarray | None = None,
    ) -> None:
        super().__init__(mdp, mdp.absorbing, probabilities, number("gamma", gamma, 0, 1), method)
        if values is None:
            values = self._compute_values()
        self.values = values[: mdp.n_states]
        start_values = self.values
        if self.gamma == 1:  # avoids 0 · inf
            start_values = np.where(mdp.start > 0, self.values, 0)
        self.value = float(mdp.start @ start_values)

    def __repr__(self) -> str:
        return f"DiscountedEvaluation(value={self.value:.10g}, gamma={self.gamma}, policy={self.policy})"

    def _compute_values(self) -> np.ndarray:
        if self.gamma == 1:
            return total_cost.compute_totals(self.chain, self._compute_state_payoffs(0))
        offset = self._model.typical_payoff
        centered_values = self.chain.compute_discounted_values(self._compute_state_payoffs(offset))
        return offset / (1 - self.gamma) + centered_values

    def validate(self, reason: str = "under this policy, nonzero payoffs can recur forever") -> "DiscountedEvaluation":
        """With ``gamma=1``, raise if an initial state's value is not finite or is ill-conditioned. Return ``self``.

        :param reason: the explanation in the ``InfiniteTotalError``
        """
        if self.gamma == 1:
            is_finite = np.isfinite(self.values)
            invalid_states = np.flatnonzero(~is_finite & (self.mdp.start > 0))
            if len(invalid_states):
                raise total_cost.make_infinite_total_error(invalid_states[0], reason)
            self._check_conditioning(self.values[is_finite], self._compute_state_payoffs(0))
        return self

    @cached_property
    def visits(self) -> np.ndarray:
        """Σ γⁿ P(s_n = s) over an episode, from ``mdp.start``. With ``gamma=1``, it is 0 for recurrent states."""
        if self.gamma == 1:
            visits = self.chain.compute_transient_visits(self._model.start)
        else:
            visits = self.chain.compute_occupancy(self._model.start) / (1 - self.gamma)
        return visits[: self.mdp.n_states]

    @cached_property
    def occupancy(self) -> np.ndarray:
        """``visits``, normalized to sum to 1."""
        return self.visits / (self.visits.sum() or 1.0)

    @cached_property
    def q_values(self) -> np.ndarray:
        """payoff(s, a) + γ E V(s'), with V = 0 after termination. An unavailable action has the cost inf."""
        next_values = (self.mdp.continuing @ self.values).reshape(self.mdp.available.shape)
        return self._mask_unavailable(self.mdp.payoffs + self.gamma * next_values)

    @cached_property
    def gradient(self) -> np.ndarray:
        """The (S, A) gradient of ``value`` with respect to the logits of a softmax policy."""
        return self._compute_policy_gradient(self.visits, self.q_values)
