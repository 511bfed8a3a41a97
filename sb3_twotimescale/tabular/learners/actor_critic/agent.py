"""``TabularActorCritic``."""

import math
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_twotimescale.checks import integer, number
from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular.exact import assumptions
from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation, DiscountedEvaluation
from sb3_twotimescale.tabular.exact.solver import solve
from sb3_twotimescale.tabular.learners import reporting
from sb3_twotimescale.tabular.learners.actor_critic import kernels, state
from sb3_twotimescale.tabular.learners.actor_critic.settings import get_default_settings, select_method
from sb3_twotimescale.tabular.learners.base import TabularLearner
from sb3_twotimescale.tabular.learners.experience import BoundKernels, EnvExperience
from sb3_twotimescale.tabular.learners.step_sizes import read_power_law, read_radius
from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem import sampling
from sb3_twotimescale.tabular.problem.arrays import read_array, read_features, read_policy

# In units of the cost range. The optimistic initial critic of "bilevel" makes its actor explore unvisited states.
INITIAL_VALUE_OPTIMISM = 2.0
# The probability of an action that `initial_policy` never takes, relative to the most likely action. The on-policy
# methods update an action only when they take it, so they need a larger ratio than "exploring".
ON_POLICY_MIN_PROBABILITY_RATIO = 1e-3
EXPLORING_MIN_PROBABILITY_RATIO = math.exp(-kernels.EXPLORING_LOGIT_RANGE)
OPTIONAL_SETTINGS = (
    "gamma",
    "gain_step_ratio",
    "exploration_rate",
    "restart_probability",
    "trace_decay",
    "projection_radius",
    "regeneration_state",
)


class TabularActorCritic(TabularLearner):
    """Learns a softmax policy for the long-run average or, given ``gamma``, for an episode's discounted return.

    The step sizes, ``gain_step_ratio``, ``projection_radius``, ``exploration_rate`` and ``restart_probability`` can be
    assigned at any time.

    :param env: a ``FiniteMDP``, or a Gymnasium env with Discrete spaces or its id
    :param method: for the average, ``"exploring"`` (the default for a ``FiniteMDP``), or one of the methods that follow
        one trajectory: ``"natural"`` (the default for an env), ``"gradient"`` and Tadić's ``"tadic"``. With ``gamma``
        it is ``"bilevel"``, the bilevel paper's Algorithm 3. A method-specific setting selects its method
    :param gamma: the discount factor; by default there is none, and the long-run average is learned
    :param learning_rate: β, the critic's fast step size; by default a ``PowerLaw`` that depends on the method
    :param actor_learning_rate: α, the slow step size, for costs scaled to a range of 1; by default a ``PowerLaw``
    :param gain_step_ratio: the gain estimate's step size divided by β; by default 0.1 for ``"natural"`` and
        ``"gradient"``, and otherwise 1
    :param projection_radius: project the actor's parameters onto the ball of this radius; by default no projection
    :param initial_policy: (S, A) probabilities or one action for each state; by default the uniform policy
    :param exploration_rate: the probability that ``"exploring"`` takes a uniformly random action; 0.5 by default
    :param restart_probability: the probability per step that ``"exploring"`` restarts in a uniformly random state of a
        ``FiniteMDP``; 0.2 by default
    :param policy_features: (S, A, p), for the log-linear policy q ∝ exp(features · x); by default a table of logits
    :param critic_features: (S, A, q), by default the policy's scores; with ``gamma``, (S, q), by default a table
    :param trace_decay: λ, for a TD(λ) trace; by default ``"tadic"`` has the regenerative one
    :param regeneration_state: i*; by default the uniform policy's most visited state, or an env's first observation
    :param reward_range: the minimum and the maximum reward of a step; required for an env
    :param seed: seeds the learner and an env's resets; by default a random seed
    :param verbose: 1 prints a line at each report; 0 by default
    """

    SAVED_CLASS_NAME = "TabularActorCritic"

    def __init__(
        self,
        env: FiniteMDP | gym.Env | str,
        method: str | None = None,
        *,
        gamma: float | None = None,
        learning_rate: float | PowerLaw | None = None,
        actor_learning_rate: float | PowerLaw | None = None,
        gain_step_ratio: float | None = None,
        projection_radius: float | None = None,
        initial_policy: ArrayLike | None = None,
        exploration_rate: float | None = None,
        restart_probability: float | None = None,
        policy_features: ArrayLike | None = None,
        critic_features: ArrayLike | None = None,
        trace_decay: float | None = None,
        regeneration_state: int | None = None,
        reward_range: tuple[float, float] | None = None,
        seed: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(env, seed, verbose)
        self.gamma = None if gamma is None else number("gamma", gamma, 0, 1)
        self.projection_radius = projection_radius
        self.learning_rate = learning_rate
        self.actor_learning_rate = actor_learning_rate
        self.gain_step_ratio = gain_step_ratio
        self.trace_decay = trace_decay
        self.regeneration_state = regeneration_state
        self.exploration_rate = exploration_rate
        self.restart_probability = restart_probability
        self.method = select_method(
            method,
            has_model=self.mdp is not None,
            policy_features=policy_features,
            critic_features=critic_features,
            **self._get_optional_settings(),
        )

        available = self._experience.available
        policy_features = read_features("policy_features", policy_features, available)
        critic_features = self._read_critic_features(critic_features)
        self._arrays = state.make_arrays(available, policy_features, critic_features, self.method)
        self._setup_cost_scaling(reward_range)
        self._simulator = None if self.mdp is None else sampling.make_simulator(self.mdp)
        self._apply_default_settings()
        self._settings = self._read_settings()

        if self.gamma == 1 and self.mdp is not None:
            solve(self.mdp, gamma=1)  # raises if the return is not finite
            self._check_no_absorbing_states()
        if self.method == "bilevel" and critic_features is None:
            self._arrays.values[:] = -INITIAL_VALUE_OPTIMISM
        if initial_policy is not None:
            self._initialize_from_policy(read_policy(initial_policy, available, "initial_policy"))

        if self.gamma is None:
            violations = assumptions.find_e3_violations(available, policy_features, critic_features)
            if self.mdp is not None:
                violations += assumptions.find_fatal_e2_violations(self.mdp, self._settings.regeneration_state)
            for violation in violations:
                warnings.warn(violation, stacklevel=2)

    @property
    def actor(self) -> np.ndarray:
        """A copy of x: the (S, A) logits, or the weights of ``policy_features``."""
        arrays = self._arrays
        return np.array(arrays.actor[0] if arrays.policy_features.size else arrays.actor)

    @property
    def critic(self) -> np.ndarray:
        """A copy of the critic, in the problem's sign and units.

        It holds the weights of the critic's features, the (S, A) advantages w, or with ``gamma`` the (S,) values.
        """
        arrays = self._arrays
        scale = self._experience.sign * self._cost_range
        if self.gamma is not None and not arrays.critic_features.size:
            return scale * arrays.values + self._experience.sign * self._value_offset
        weights = scale * state.compute_flushed_critic(arrays)
        return weights[0] if arrays.policy_features.size or arrays.critic_features.size else weights

    @property
    def estimated_gain(self) -> float:
        """z, the estimate of the gain, in the problem's sign and units. NaN before the first step or with ``gamma``."""
        if self.n_updates == 0 or self.gamma is not None:
            return np.nan
        scaled_gain = self._arrays.status["z"][0]
        return float(self._experience.sign * (self._cost_offset + self._cost_range * scaled_gain))

    @property
    def _value_offset(self) -> float:
        """The discounted value of the constant cost ``_cost_offset``."""
        if self._cost_offset == 0:  # always the case for γ = 1
            return self._cost_offset
        return self._cost_offset / (1 - self._settings.gamma)

    def _read_critic_features(self, features: ArrayLike | None) -> np.ndarray | None:
        available = self._experience.available
        if features is None or self.gamma is None:
            return read_features("critic_features", features, available)
        n_states = len(available)
        features = read_array("critic_features", features)
        if features.ndim != 2 or len(features) != n_states:
            raise ValueError(
                f"`critic_features` has shape {features.shape}, but with `gamma` needs (states, k) = ({n_states}, k)."
            )
        return read_features("critic_features", features[:, None], np.ones((n_states, 1), dtype=bool))

    def _setup_cost_scaling(self, reward_range: tuple[float, float] | None) -> None:
        """Set ``_cost_offset`` and ``_cost_range``, which scale the costs to a range of 1."""
        experience = self._experience
        self.reward_range = None
        if isinstance(experience, EnvExperience):
            if reward_range is None or np.shape(reward_range) != (2,):
                raise ValueError(f"To learn from an env, give `reward_range=(lowest, highest)`, not {reward_range!r}.")
            min_reward = number("reward_range[0]", reward_range[0])
            max_reward = number("reward_range[1]", reward_range[1], min_reward)
            self.reward_range = (min_reward, max_reward)
            experience.reward_range = self.reward_range
            min_cost = -max_reward
            max_cost = -min_reward
        elif reward_range is None:
            costs = experience.mdp.costs[experience.available]
            min_cost = float(costs.min())
            max_cost = float(costs.max())
        else:
            raise ValueError(f"reward_range={reward_range!r} is for an env. For a FiniteMDP, the range is computed.")

        if self.gamma is None:
            self._cost_offset = min_cost
        elif self.mdp is None or self.mdp.episodic or self.gamma == 1 or self._arrays.critic_features.size:
            # In these cases, an offset would change the solution.
            self._cost_offset = 0.0
            min_cost = min(min_cost, 0.0)
            max_cost = max(max_cost, 0.0)
        else:
            self._cost_offset = self.mdp.sign * self.mdp.typical_payoff
        self._cost_range = max_cost - min_cost or 1.0

    def _apply_default_settings(self) -> None:
        """Replace the settings that are ``None`` by the method's defaults."""
        defaults = get_default_settings(
            self.method,
            n_parameters=self._arrays.actor.size,
            policy_feature_scale=_compute_feature_scale(self._arrays.policy_features),
            critic_feature_scale=_compute_feature_scale(self._arrays.critic_features),
        )
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        if self.method == "tadic" and self.trace_decay is None and self.regeneration_state is None:
            self.regeneration_state = self._select_regeneration_state()

    def _select_regeneration_state(self) -> int:
        if isinstance(self._experience, EnvExperience):
            return self._experience.reset_with_seed(self._rng)
        return int(self._experience.mdp.evaluate().stationary.argmax())

    def _initialize_from_policy(self, policy: np.ndarray) -> None:
        """Set the actor and, with a model, a tabular critic, since an untrained critic would degrade a good policy."""
        arrays = self._arrays
        min_ratio = EXPLORING_MIN_PROBABILITY_RATIO if self.method == "exploring" else ON_POLICY_MIN_PROBABILITY_RATIO
        state.set_policy(arrays, policy, min_ratio)
        if self.method == "tadic" or arrays.critic_features.size:
            return
        evaluation = self._evaluate_policy()
        sign = self._experience.sign
        if isinstance(evaluation, DiscountedEvaluation):
            values = np.nan_to_num(sign * evaluation.values, nan=0, posinf=0, neginf=0)
            arrays.values[:] = (values - self._value_offset) / self._cost_range
        elif isinstance(evaluation, AverageEvaluation):
            arrays.values[:] = sign * evaluation.bias / self._cost_range
            advantages = sign * evaluation.q_values / self._cost_range - arrays.values[:, None]
            arrays.critic[:] = np.where(arrays.available, advantages, 0)
            arrays.status["z"] = (sign * evaluation.gain - self._cost_offset) / self._cost_range
            arrays.status["z_step"] = 0

    def _get_optional_settings(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in OPTIONAL_SETTINGS}

    def _read_trace_settings(self) -> tuple[int, float]:
        """Return the zero-based i*, or −1 if there is none, and λ, which is 1 for the regenerative trace."""
        if self.trace_decay is not None and self.regeneration_state is not None:
            raise ValueError(
                "Give `trace_decay` for the TD(λ) trace or `regeneration_state` for the regenerative one, not both."
            )
        if self.trace_decay is not None:
            trace_decay = number("trace_decay", self.trace_decay, 0, 1)
            if trace_decay == 1:
                raise ValueError("`trace_decay` must be below 1. Omit it for the regenerative trace, which has λ = 1.")
            return -1, trace_decay
        if self.regeneration_state is not None:
            first = int(self.observation_space.start)
            last = first + int(self.observation_space.n) - 1
            return integer("regeneration_state", self.regeneration_state, first, last) - first, 1.0
        return -1, 1.0

    def _read_settings(self) -> kernels.Settings:
        """Validate the current attributes, and convert them for the kernels."""
        select_method(self.method, has_model=True, **self._get_optional_settings())
        regeneration_state, trace_decay = self._read_trace_settings()
        if self.gamma is None:
            gamma = 1.0
            gain_step_ratio = number("gain_step_ratio", self.gain_step_ratio, 0, above=True)
        elif self.gain_step_ratio is None:
            gamma = self._read_gamma()
            gain_step_ratio = 0.0
        else:
            raise ValueError(
                f"gain_step_ratio={self.gain_step_ratio!r} is for the long-run average, "
                f"and cannot be combined with gamma={self.gamma!r}."
            )
        return kernels.Settings(
            method=kernels.METHODS.index(self.method),
            slow_step=read_power_law("actor_learning_rate", self.actor_learning_rate),
            fast_step=read_power_law("learning_rate", self.learning_rate),
            gain_step_ratio=gain_step_ratio,
            regeneration_state=regeneration_state,
            trace_decay=trace_decay,
            radius=read_radius(self.projection_radius),
            gamma=gamma,
            exploration_rate=number("exploration_rate", self.exploration_rate or 0, 0, 1),
            restart_probability=number("restart_probability", self.restart_probability or 1 - gamma, 0, 1),
            cost_offset=self._cost_offset,
            cost_range=self._cost_range,
        )

    def _refresh_settings(self) -> kernels.Settings:
        """Apply the attributes assigned since the last step, and return the settings."""
        settings = self._read_settings()
        if settings.method != self._settings.method or settings.gamma != self._settings.gamma:
            raise ValueError(
                f"`method` and `gamma` cannot change after construction, "
                f"but are now method={self.method!r} and gamma={self.gamma!r}."
            )
        if settings != self._settings:
            self._settings = settings
            self._invalidate_cached_settings()
        return settings

    def _bind_kernels(self) -> BoundKernels:
        arrays = self._arrays
        settings = self._refresh_settings()
        can_end = settings.restart_probability > 0 or (self.mdp is not None and self.mdp.episodic)
        return BoundKernels(
            status=arrays.status,
            start_trajectory=partial(kernels.start_trajectory, arrays, settings),
            update=partial(kernels.update, arrays, settings),
            simulate=partial(kernels.simulate, arrays, settings, self._simulator),
            n_uniforms=4 if can_end else 2,
            operations_per_step=state.estimate_operations_per_step(arrays, settings),
            concatenates_episodes=self.gamma is None,
            reset_probability=1 - settings.gamma,
        )

    def _compute_probabilities(self, states: np.ndarray | slice) -> np.ndarray:
        return state.compute_probabilities(self._arrays, states)

    def _estimate_score(self) -> float:
        """Return the critic's estimate of the gain or, with ``gamma``, of the value of the initial distribution."""
        if self.gamma is None:
            return self.estimated_gain
        features = self._arrays.critic_features
        values = features[:, 0] @ self.critic if features.size else self.critic
        return float(self._experience.start @ values)

    def _compute_metrics(self) -> dict[str, float]:
        arrays = self._arrays
        evaluation = self._evaluate_policy()
        gradient_norm = np.nan
        if evaluation is not None:
            gradient = evaluation.gradient
            if arrays.policy_features.size:
                gradient = np.tensordot(gradient, arrays.policy_features)
            gradient_norm = float(np.linalg.norm(gradient))
        slow_norm = float(np.linalg.norm(arrays.actor))
        fast_norm = math.hypot(np.linalg.norm(state.compute_flushed_critic(arrays)), np.linalg.norm(arrays.values))
        return {
            f"estimated_{self._score_name}": self._estimate_score(),
            self._score_name: getattr(evaluation, self._score_name, np.nan),
            "gradient_norm": gradient_norm,
            **reporting.compute_timescale_metrics(arrays.status, slow_norm, fast_norm),
        }

    def _get_divergence_hint(self) -> str:
        return "" if self.regeneration_state is None else ", or give `trace_decay` if i* is rarely visited"

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        return state.get_saved_arrays(self._arrays)

    def _invalidate_cached_settings(self) -> None:
        state.refresh_cached_values(self._arrays)

    def _get_saved_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = self._arrays
        settings = self._refresh_settings()
        saved_settings: dict[str, Any] = {
            name: None if value is None else float(value) for name, value in self._get_optional_settings().items()
        }
        if self.regeneration_state is not None:
            saved_settings["regeneration_state"] = int(self.regeneration_state)
        saved_settings["actor_learning_rate"] = vars(PowerLaw(*settings.slow_step))
        saved_settings["learning_rate"] = vars(PowerLaw(*settings.fast_step))
        saved_settings["reward_range"] = self.reward_range

        fixed_arguments = {"method": self.method, "gamma": saved_settings.pop("gamma")}
        if arrays.policy_features.size:
            fixed_arguments["policy_features"] = arrays.policy_features
        if arrays.critic_features.size:
            features = arrays.critic_features
            fixed_arguments["critic_features"] = features if self.gamma is None else features[:, 0]
        return saved_settings, fixed_arguments

    @classmethod
    def _drop_overridden_arguments(
        cls, arguments: dict[str, Any], env: FiniteMDP | gym.Env | str, changes: dict[str, Any]
    ) -> None:
        if isinstance(env, FiniteMDP):
            arguments["reward_range"] = None
        if changes.get("trace_decay") is not None:
            arguments["regeneration_state"] = None
        if changes.get("regeneration_state") is not None:
            arguments["trace_decay"] = None


def _compute_feature_scale(features: np.ndarray) -> float:
    """Return the largest squared norm of the (S, A, k) ``features``, or 1 if they are empty or all 0."""
    return float(np.square(features).sum(axis=2).max(initial=0)) or 1.0
