"""The base class of Q-learning and TD: linear weights θ, their slow target ω, and the sampling distribution ρ."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_twotimescale.checks import choice, number
from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular.learners import reporting
from sb3_twotimescale.tabular.learners.base import TabularLearner
from sb3_twotimescale.tabular.learners.experience import BoundKernels
from sb3_twotimescale.tabular.learners.step_sizes import read_power_law, read_radius
from sb3_twotimescale.tabular.learners.values import kernels
from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem.arrays import MatrixLike, read_array
from sb3_twotimescale.tabular.problem.model import cast_indices_to_int32
from sb3_twotimescale.tabular.problem.sampling import Distribution, make_distribution, make_simulator

INITIAL_FAST_STEP = 0.7  # for features of norm 1
MIN_WEIGHT_COUNT = 100  # smaller problems use the step sizes of this count, so that ω averages out the noise in θ


class ValueLearner(TabularLearner):
    """Learns values of shape (S, A) or (S,). The subclasses document the arguments."""

    # Before the step sizes decay, each weight receives about HORIZONS_BEFORE_DECAY / (1 − γ) updates.
    HORIZONS_BEFORE_DECAY: ClassVar[float]
    gamma: float
    projection_radius: float | None
    exploration_rate = 0.0
    _exact_values_cache: tuple[float, np.ndarray] | None = None  # a discount factor and its exact values

    def _setup_model(
        self,
        policy: np.ndarray | None,
        features: MatrixLike | None,
        sampling: str | ArrayLike,
        initial_weights: ArrayLike | None,
        tau: float | PowerLaw | None,
        learning_rate: float | PowerLaw | None,
    ) -> None:
        """Create the arrays and validate the settings.

        :param policy: the (S, A) policy to evaluate, or ``None`` to learn the optimal action values
        """
        available = self._experience.available
        self._value_mask = available if policy is None else np.ones(len(available), dtype=bool)
        self._is_table = features is None
        self._features = _read_features(features, self._value_mask)
        self._weight_shape = self._value_mask.shape if self._is_table else self._features.shape[1:]
        self._arrays = _make_arrays(self._features, self._value_mask, policy)

        default_tau, default_learning_rate = self._get_default_step_sizes()
        self.tau = default_tau if tau is None else tau
        self.learning_rate = default_learning_rate if learning_rate is None else learning_rate
        self._settings = self._read_settings()
        self.gamma = self._settings.gamma

        self._sampling = self._read_sampling(sampling)
        self._rho = Distribution(np.empty(0, np.int64), np.empty(0))
        self._simulator = None
        if self.mdp is not None:
            self._simulator = make_simulator(self.mdp)
            if _is_trajectory(self._sampling):
                self._check_no_absorbing_states()
            elif policy is None:
                self._rho = make_distribution(self._sampling_weights)
            else:
                self._rho = make_distribution(self._sampling_weights[:, None] * policy)
            if self.gamma == 1:
                self._get_exact_values(self.mdp)  # raises if the return is not finite

        if initial_weights is not None:
            self._set_weights(initial_weights)
        elif self.mdp is not None and self._is_table and not self.mdp.episodic and self.gamma < 1:
            # A sweep reduces a constant error only by the factor γ, so initialize at the typical value.
            typical_value = self._get_typical_payoff(self.mdp) / (1 - self.gamma)
            self._set_weights(np.full(self._weight_shape, typical_value))

    def _get_default_step_sizes(self) -> tuple[PowerLaw, PowerLaw]:
        """Return the default α and β, which satisfy Assumption 3.1.

        The time constant of ω is one sweep of the weights, and the values need one sweep per step of the horizon.
        """
        n_weights = int(self._value_mask.sum()) if self._is_table else self._features.shape[1]
        n_weights = max(n_weights, MIN_WEIGHT_COUNT)
        # In an episodic problem, termination limits the effective horizon before γ does.
        max_horizon = 100 if self.mdp is None or self.mdp.episodic else 10**4
        horizon = max(1 / max(1 - self._read_gamma(), 1 / max_horizon), 50)
        offset = round(self.HORIZONS_BEFORE_DECAY * horizon * n_weights)
        max_squared_norm = float(self._features.power(2).sum(axis=1).max()) or 1.0
        return PowerLaw(1 / n_weights, 0.9, offset), PowerLaw(INITIAL_FAST_STEP / max_squared_norm, 0.6, offset)

    @abstractmethod
    def _get_typical_payoff(self, mdp: FiniteMDP) -> float:
        """Return an estimate of the payoff per step under the policy whose values are learned."""

    @abstractmethod
    def _compute_exact_values(self, mdp: FiniteMDP) -> np.ndarray:
        """Return the exact values for the current ``gamma``."""

    @property
    def weights(self) -> np.ndarray:
        """A copy of the slow weights ω, which are the result: the table, or one weight per feature."""
        arrays = self._arrays
        omega = arrays.status["theta_scale"] * arrays.theta + arrays.status["lag_scale"] * arrays.lag
        return self._experience.sign * omega.reshape(self._weight_shape)

    @property
    def fast_weights(self) -> np.ndarray:
        """A copy of the fast weights θ."""
        return self._experience.sign * self._arrays.theta.reshape(self._weight_shape)

    def _compute_values(self, states: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the values of ``states`` under ω. The time does not depend on the number of other states."""
        n_states, values_per_state = self._arrays.available.shape
        if isinstance(states, slice):
            states = np.arange(n_states)
        values = np.empty(states.shape + self._value_mask.shape[1:])
        flat_states = states.ravel().astype(np.int64)
        kernels.compute_target_values(self._arrays, flat_states, values.reshape(states.size, values_per_state))
        return self._experience.sign * values

    def _set_weights(self, weights: ArrayLike) -> None:
        weights = read_array("initial_weights", weights)
        if weights.shape != self._weight_shape:
            raise ValueError(f"`initial_weights` has shape {weights.shape}, expected {self._weight_shape}.")
        if self._is_table:
            weights[~self._value_mask] = 0  # the exact values of unavailable actions are infinite
        if not np.isfinite(weights).all():
            raise ValueError(f"`initial_weights` must be finite, but contains {weights[~np.isfinite(weights)][0]}.")
        self._arrays.theta[:] = self._experience.sign * weights.ravel()
        self._arrays.status["largest_cost"] = abs(self._compute_values()).max()
        self._invalidate_cached_settings()

    @property
    def _sampling_weights(self) -> np.ndarray:
        """The unnormalized ρ, in the shape of the values. Uniform unless ``sampling`` is an array."""
        return self._value_mask.astype(float) if isinstance(self._sampling, str) else self._sampling

    def _read_sampling(self, sampling: str | ArrayLike) -> str | np.ndarray:
        result: str | np.ndarray
        if isinstance(sampling, str):
            result = choice("sampling", sampling, ("uniform", "trajectory"))
        else:
            result = _read_sampling_weights(sampling, self._value_mask)
        if self.mdp is None and not _is_trajectory(result):
            raise ValueError(f"sampling={result!r} requires a FiniteMDP. An env supports only sampling='trajectory'.")
        return result

    def _read_settings(self) -> kernels.Settings:
        return kernels.Settings(
            slow_step=read_power_law("tau", self.tau, high=1),
            fast_step=read_power_law("learning_rate", self.learning_rate),
            gamma=self._read_gamma(),
            radius=read_radius(self.projection_radius),
            exploration_rate=number("exploration_rate", self.exploration_rate, 0, 1),
        )

    def _refresh_settings(self) -> kernels.Settings:
        """Apply the attributes assigned since the last step, and return the settings."""
        settings = self._read_settings()
        if settings != self._settings:
            if settings.gamma != self._settings.gamma:
                self._initial_score = None
            self._settings = settings
            self._invalidate_cached_settings()
        return settings

    def _bind_kernels(self) -> BoundKernels:
        arrays = self._arrays
        settings = self._refresh_settings()
        initial_alpha = settings.slow_step[0]
        lag_decay = 1 - initial_alpha or kernels.MIN_LAG_SCALE
        resets_per_step = min(math.log(lag_decay) / math.log(kernels.MIN_LAG_SCALE), 1)
        return BoundKernels(
            status=arrays.status,
            start_trajectory=partial(kernels.set_state, arrays, settings),
            update=partial(kernels.update, arrays, settings),
            simulate=partial(kernels.simulate, arrays, settings, self._simulator, self._rho),
            n_uniforms=4 if _is_trajectory(self._sampling) else 3,
            operations_per_step=20 + 3 * len(arrays.data) / len(arrays.available) + resets_per_step * len(arrays.theta),
        )

    def _compute_value_error(self) -> float:
        """Return the ρ-weighted root mean square error of the learned values, over the finite exact values."""
        if self.mdp is None:
            return np.nan
        exact_values = self._get_exact_values(self.mdp)
        weights = self._sampling_weights
        mask = (weights > 0) & np.isfinite(exact_values)
        errors = (self._compute_values() - exact_values)[mask]
        return math.sqrt(np.average(errors**2, weights=weights[mask]))

    def _get_exact_values(self, mdp: FiniteMDP) -> np.ndarray:
        if self._exact_values_cache is None or self._exact_values_cache[0] != self.gamma:
            self._exact_values_cache = (self.gamma, self._compute_exact_values(mdp))
        return self._exact_values_cache[1]

    def _make_metrics(self, state_values: np.ndarray) -> dict[str, float]:
        """Return the history row for the learned (S,) ``state_values``."""
        slow_norm = float(np.linalg.norm(self.weights))
        fast_norm = float(np.linalg.norm(self._arrays.theta))
        return {
            "estimated_value": float(self._experience.start @ state_values),
            "value": self._compute_score(),
            "value_error": self._compute_value_error(),
            **reporting.compute_timescale_metrics(self._arrays.status, slow_norm, fast_norm),
        }

    def _get_divergence_hint(self) -> str:
        return "" if self._is_table else " or `tau`, or give a `projection_radius`: with features, ω itself can diverge"

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        arrays = self._arrays
        return {"status": arrays.status.view(kernels.SAVED_STATUS_DTYPE), "theta": arrays.theta, "lag": arrays.lag}

    def _invalidate_cached_settings(self) -> None:
        self._arrays.status["refresh_at"] = 0
        kernels.reset_scales(self._arrays)

    def _get_saved_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = self._refresh_settings()
        saved_settings = {
            "gamma": settings.gamma,
            "tau": vars(PowerLaw(*settings.slow_step)),
            "learning_rate": vars(PowerLaw(*settings.fast_step)),
            "projection_radius": None if self.projection_radius is None else settings.radius,
        }
        fixed_arguments = {"features": None if self._is_table else self._features, "sampling": self._sampling}
        return saved_settings, fixed_arguments

    @classmethod
    def _drop_overridden_arguments(
        cls, arguments: dict[str, Any], env: FiniteMDP | gym.Env | str, changes: dict[str, Any]
    ) -> None:
        if not isinstance(env, FiniteMDP):
            arguments["sampling"] = "trajectory"


def _make_arrays(
    features: sparse.csr_array, value_mask: np.ndarray, policy: np.ndarray | None
) -> kernels.LearnerArrays:
    """Return the kernels' arrays for θ = ω = 0."""
    status = np.zeros(1, kernels.STATUS_DTYPE)
    status["state"] = -1
    status["theta_scale"] = 1
    status["lag_scale"] = 1
    available = value_mask.reshape(len(value_mask), -1)
    n_weights = features.shape[1]
    return kernels.LearnerArrays(
        status=status,
        available=available,
        policy=np.empty((0, 0)) if policy is None else policy,
        indptr=features.indptr,
        indices=features.indices,
        data=features.data,
        theta=np.zeros(n_weights),
        lag=np.zeros(n_weights),
        action_values=np.zeros(available.shape[1]),
    )


def _is_trajectory(sampling: str | np.ndarray) -> bool:
    return isinstance(sampling, str) and sampling == "trajectory"


def _read_sampling_weights(sampling: ArrayLike, value_mask: np.ndarray) -> np.ndarray:
    weights = read_array("sampling", sampling)
    if weights.shape != value_mask.shape:
        raise ValueError(f"`sampling` has shape {weights.shape}, expected {value_mask.shape}.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights[value_mask].any()):
        raise ValueError(
            "`sampling` weights must be finite, non-negative and not all 0 on the available actions, "
            f"but range from {weights.min():g} to {weights.max():g}."
        )
    return weights * value_mask


def _read_features(features: MatrixLike | None, value_mask: np.ndarray) -> sparse.csr_array:
    """Return one sparse row of features per entry of ``value_mask``. ``None`` gives the identity, for a table."""
    if features is None:
        return cast_indices_to_int32(sparse.eye_array(value_mask.size, format="csr"))
    array: sparse.sparray = features if sparse.issparse(features) else read_array("features", features)
    if array.shape[:-1] not in (value_mask.shape, (value_mask.size,)) or array.shape[-1] == 0:
        expected_axes = ", ".join(map(str, value_mask.shape))
        raise ValueError(f"`features` has shape {array.shape}, expected ({expected_axes}, k).")
    matrix = sparse.csr_array(array.reshape(value_mask.size, -1), dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.data[np.repeat(~value_mask.ravel(), np.diff(matrix.indptr))] = 0
    matrix.eliminate_zeros()
    nonfinite_rows = matrix.tocoo().row[~np.isfinite(matrix.data)]
    if len(nonfinite_rows):
        state = np.unravel_index(nonfinite_rows[0], value_mask.shape)[0]
        raise ValueError(f"`features` is not finite at state {state}.")
    return cast_indices_to_int32(matrix)
