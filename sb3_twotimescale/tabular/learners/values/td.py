"""``TabularTD``: the bilevel paper's Algorithm 2."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular.learners.values.empirical_mdp import build_empirical_mdp
from sb3_twotimescale.tabular.learners.values.learner import ValueLearner
from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem.arrays import MatrixLike, read_array, read_policy


class TabularTD(ValueLearner):
    """Learns the state values of a given policy, as a table or as linear in features, with a slow target ω.

    The result is ω. ``gamma``, the step sizes and ``projection_radius`` can be assigned at any time.

    :param env: a ``FiniteMDP``, or a Gymnasium env with Discrete spaces or its id
    :param policy: (S, A) probabilities, or one zero-based action for each state; by default the uniform policy
    :param gamma: the discount factor, 0.99 by default; 1 learns the undiscounted return
    :param learning_rate: β, the fast step size of θ; by default a ``PowerLaw`` scaled by the feature norms
    :param tau: α, the Polyak coefficient of ω; by default a ``PowerLaw`` scaled by the number of weights
    :param projection_radius: project ω onto the ball of this radius; by default there is no projection
    :param features: a dense or sparse (S, k) matrix; by default the values are a table
    :param sampling: the distribution of each step's state: ``"uniform"`` (the default for a table on a ``FiniteMDP``),
        (S,) weights, or the policy's own ``"trajectory"`` (the default with features, and the only choice for an env)
    :param initial_weights: the initial θ and ω, as (S,) or (k,). By default 0, or for a table on a ``FiniteMDP``
        without episodes, the first step's mean payoff ÷ (1 − γ)
    :param seed: seeds the learner and an env's resets; by default a random seed
    :param verbose: 1 prints a line at each report; 0 by default
    """

    SAVED_CLASS_NAME = "TabularTD"
    HORIZONS_BEFORE_DECAY = 2.0

    def __init__(
        self,
        env: FiniteMDP | gym.Env | str,
        policy: ArrayLike | None = None,
        *,
        gamma: float = 0.99,
        learning_rate: float | PowerLaw | None = None,
        tau: float | PowerLaw | None = None,
        projection_radius: float | None = None,
        features: MatrixLike | None = None,
        sampling: str | ArrayLike | None = None,
        initial_weights: ArrayLike | None = None,
        seed: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(env, seed, verbose)
        self.gamma = gamma
        self.projection_radius = projection_radius
        if sampling is None:
            sampling = "uniform" if self.mdp is not None and features is None else "trajectory"
        # Saved without normalization, since normalizing twice can change the last bit.
        self._given_policy = None if policy is None else read_array("policy", policy)
        probabilities = read_policy(self._given_policy, self._experience.available)
        self._setup_model(probabilities, features, sampling, initial_weights, tau, learning_rate)

    @classmethod
    def from_transitions(
        cls,
        observations: ArrayLike,
        rewards: ArrayLike,
        next_observations: ArrayLike,
        terminated: ArrayLike | None = None,
        *,
        n_states: int | None = None,
        **settings: Any,
    ) -> "TabularTD":
        """Create a learner for the values of the policy that generated a dataset of transitions.

        It samples from ``mdp``, the dataset's empirical chain. The exact metrics in ``history`` refer to that chain.

        :param observations: (n,), the zero-based state of each transition
        :param rewards: (n,), the reward of each transition
        :param next_observations: (n,), the next state of each transition; ignored where the episode terminated
        :param terminated: (n,), True on termination and False on truncation; by default all False
        :param n_states: S; by default the number of rows of ``features``, or the highest state plus 1
        :param settings: passed to the constructor, such as ``gamma`` or ``features``
        """
        features = settings.get("features")
        if n_states is None and features is not None and np.ndim(features):
            n_states = np.shape(features)[0]
        mdp, counts = build_empirical_mdp(observations, rewards, next_observations, terminated, n_states)
        unobserved_states = np.flatnonzero((counts == 0) & (counts @ mdp.continuing > 0))
        if features is None and len(unobserved_states):
            raise ValueError(
                f"{len(unobserved_states)} states occur in `next_observations` but not in `observations`, such as "
                f"state {unobserved_states[0]}, so a table cannot learn their values or those of their predecessors. "
                "Set `terminated` if episodes end there; otherwise remove the rows that lead there, or give `features`."
            )
        # A table's fixed point does not depend on ρ, and uniform weights make rare states converge faster.
        settings.setdefault("sampling", counts if features is not None else counts > 0)
        return cls(mdp, **settings)

    @property
    def values(self) -> np.ndarray:
        """The (S,) values under ω, in the problem's sign and units."""
        return self._compute_values()

    def predict_value(self, observation: ArrayLike) -> np.ndarray:
        """Return the value of an observation, or the values of an array of them.

        :param observation: an element of ``observation_space``, or an array of them
        """
        return self._compute_values(self._read_states(observation))

    def _compute_probabilities(self, states: np.ndarray | slice) -> np.ndarray:
        return self._arrays.policy[states].copy()

    def _get_typical_payoff(self, mdp: FiniteMDP) -> float:
        return float(mdp.start @ (self._arrays.policy * mdp.payoffs).sum(axis=1))

    def _compute_exact_values(self, mdp: FiniteMDP) -> np.ndarray:
        return mdp.evaluate(self._arrays.policy, gamma=self.gamma).values

    def _compute_score(self) -> float:
        if self.mdp is None:
            return np.nan
        is_initial_state = self.mdp.start > 0
        return float(self.mdp.start[is_initial_state] @ self._get_exact_values(self.mdp)[is_initial_state])

    def _compute_metrics(self) -> dict[str, float]:
        return self._make_metrics(self.values)

    def _get_saved_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, fixed_arguments = super()._get_saved_arguments()
        return settings, fixed_arguments | {"policy": self._given_policy}
