"""``TabularQLearning``: the bilevel paper's Algorithm 1."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import lsqr

from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular.exact.solver import solve
from sb3_twotimescale.tabular.learners.values.learner import ValueLearner
from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem.arrays import MatrixLike, read_policy


class TabularQLearning(ValueLearner):
    """Learns the optimal action values, as a table or as linear in features, with a slow target ω.

    The result is ω, and the policy is greedy in it. ``gamma``, the step sizes, ``projection_radius`` and
    ``exploration_rate`` can be assigned at any time.

    :param env: a ``FiniteMDP``, or a Gymnasium env with Discrete spaces or its id
    :param gamma: the discount factor, 0.99 by default; 1 learns the undiscounted return
    :param learning_rate: β, the fast step size of θ; by default a ``PowerLaw`` scaled by the feature norms
    :param tau: α, the Polyak coefficient of ω; by default a ``PowerLaw`` scaled by the number of weights
    :param projection_radius: project ω onto the ball of this radius; by default there is no projection
    :param features: (S, A, k), or a dense or sparse (S·A, k) matrix; by default the values are a table
    :param sampling: the distribution of each step's state and action: ``"uniform"`` (the default for a ``FiniteMDP``),
        (S, A) weights, or an ε-greedy ``"trajectory"`` (the only choice for an env)
    :param exploration_rate: ε, the probability that a trajectory takes a uniformly random action; 0.3 by default
    :param initial_weights: the initial θ and ω, as (S, A) or (k,). By default 0, or for a table on a ``FiniteMDP``
        without episodes, a typical payoff ÷ (1 − γ)
    :param initial_policy: start from the exact action values of this policy in the ``FiniteMDP``, given as (S, A)
        probabilities or one action for each state; not used by default
    :param seed: seeds the learner and an env's resets; by default a random seed
    :param verbose: 1 prints a line at each report; 0 by default
    """

    SAVED_CLASS_NAME = "TabularQLearning"
    HORIZONS_BEFORE_DECAY = 0.7  # decay early: noise changes the greedy policy, and a constant error does not

    def __init__(
        self,
        env: FiniteMDP | gym.Env | str,
        *,
        gamma: float = 0.99,
        learning_rate: float | PowerLaw | None = None,
        tau: float | PowerLaw | None = None,
        projection_radius: float | None = None,
        features: MatrixLike | None = None,
        sampling: str | ArrayLike | None = None,
        exploration_rate: float = 0.3,
        initial_weights: ArrayLike | None = None,
        initial_policy: ArrayLike | None = None,
        seed: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(env, seed, verbose)
        self.gamma = gamma
        self.projection_radius = projection_radius
        self.exploration_rate = exploration_rate
        if sampling is None:
            sampling = "trajectory" if self.mdp is None else "uniform"
        self._setup_model(None, features, sampling, initial_weights, tau, learning_rate)
        if initial_policy is not None:
            if initial_weights is not None:
                raise ValueError("Give either `initial_policy` or `initial_weights`, not both.")
            self._initialize_from_policy(initial_policy)

    def _initialize_from_policy(self, initial_policy: ArrayLike) -> None:
        """Set θ and ω to the least-squares fit of the exact action values of ``initial_policy``."""
        if self.mdp is None:
            raise ValueError(f"`initial_policy` needs a FiniteMDP, but `env` is {self.env}.")
        policy = read_policy(initial_policy, self.mdp.available, "initial_policy")
        q_values = self.mdp.evaluate(policy, gamma=self.gamma).q_values
        finite_rows = np.flatnonzero(np.isfinite(q_values))
        weights = lsqr(self._features[finite_rows], q_values.ravel()[finite_rows], atol=1e-12, btol=1e-12)[0]
        self._set_weights(weights.reshape(self._weight_shape))

    @property
    def q_values(self) -> np.ndarray:
        """The (S, A) action values under ω, in the problem's sign and units; infinite for unavailable actions."""
        return np.where(self._value_mask, self._compute_values(), self._experience.sign * np.inf)

    def _compute_probabilities(self, states: np.ndarray | slice) -> np.ndarray:
        costs = self._experience.sign * self._compute_values(states)
        costs = np.where(self._value_mask[states], costs, np.inf)
        is_greedy = costs == costs.min(axis=-1, keepdims=True)
        return is_greedy / is_greedy.sum(axis=-1, keepdims=True)

    def _get_typical_payoff(self, mdp: FiniteMDP) -> float:
        return mdp.typical_payoff

    def _compute_exact_values(self, mdp: FiniteMDP) -> np.ndarray:
        return solve(mdp, gamma=self.gamma).q_values

    def _compute_metrics(self) -> dict[str, float]:
        sign = self._experience.sign
        state_values = sign * (sign * self.q_values).min(axis=1)
        return self._make_metrics(state_values)

    def _get_saved_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, fixed_arguments = super()._get_saved_arguments()
        return settings | {"exploration_rate": self._settings.exploration_rate}, fixed_arguments
