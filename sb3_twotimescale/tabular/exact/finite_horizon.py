"""Finite-horizon returns, by backward induction."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sb3_twotimescale.checks import integer, number
from sb3_twotimescale.tabular.problem.arrays import read_array, read_policy
from sb3_twotimescale.tabular.problem.model import Model

MAX_VALUE_COUNT = 2**27  # horizon · states; 1 GB of float64
MAX_HORIZON = 10**7


class FiniteHorizonEvaluation:
    """A policy's expected return over the first H steps of an episode, in the problem's sign and units.

    ``values`` is (H + 1, S): the remaining return before each step, followed by the final values. ``value`` is the mean
    of ``values[0]`` over ``mdp.start``. ``policy`` is (H, S): the most likely action at each step.

    :param mdp: the problem
    :param policy_at: maps a step to the (S, A) action probabilities; ``None`` selects the optimal actions
    :param horizon: H, the number of steps
    :param gamma: the discount factor, or None for no discount
    :param final_values: (S,), the value of each state after the last step, or None for zeros
    """

    def __init__(
        self,
        mdp: Model,
        policy_at: Callable[[int], np.ndarray] | None,
        horizon: int,
        gamma: float | None,
        final_values: ArrayLike | None,
    ) -> None:
        self.mdp = mdp
        self.horizon = horizon
        self.gamma = 1.0 if gamma is None else number("gamma", gamma, 0, 1)
        self.values = np.zeros((horizon + 1, mdp.n_states))
        self.policy = np.zeros((horizon, mdp.n_states), dtype=np.int32)
        if final_values is not None:
            final_values = read_array("final_values", final_values)
            if final_values.shape != (mdp.n_states,) or not np.isfinite(final_values).all():
                raise ValueError(f"`final_values` must be finite, with shape ({mdp.n_states},), not {final_values}.")
            self.values[-1] = final_values
        self._unavailable_penalty = np.where(mdp.available, 0, mdp.sign * np.inf)

        states = np.arange(mdp.n_states)
        for step in reversed(range(horizon)):
            q_values = self._compute_q_values(step)
            if policy_at is None:
                self.policy[step] = (mdp.sign * (q_values + self._unavailable_penalty)).argmin(axis=1)
                self.values[step] = q_values[states, self.policy[step]]
            else:
                probabilities = policy_at(step)
                self.policy[step] = probabilities.argmax(axis=1)
                self.values[step] = np.einsum("sa,sa->s", probabilities, q_values)
        self.value = float(mdp.start @ self.values[0])

    def __repr__(self) -> str:
        return f"FiniteHorizonEvaluation(value={self.value:.10g}, horizon={self.horizon}, gamma={self.gamma})"

    @cached_property
    def q_values(self) -> np.ndarray:
        """(H, S, A): payoff(s, a) + γ E V(s') at each step. An unavailable action has the cost inf."""
        return np.stack([self._compute_q_values(step) for step in range(self.horizon)]) + self._unavailable_penalty

    def _compute_q_values(self, step: int) -> np.ndarray:
        next_values = self.mdp.continuing @ self.values[step + 1]
        return self.mdp.payoffs + self.gamma * next_values.reshape(self.mdp.available.shape)


def solve_finite_horizon(
    mdp: Model, horizon: int | None, gamma: float | None, final_values: ArrayLike | None
) -> FiniteHorizonEvaluation:
    """Return the evaluation of the optimal policy, which may depend on the step."""
    return FiniteHorizonEvaluation(mdp, None, _read_horizon(mdp, horizon), gamma, final_values)


def evaluate_finite_horizon(
    mdp: Model, policy: ArrayLike | None, horizon: int | None, gamma: float | None, final_values: ArrayLike | None
) -> FiniteHorizonEvaluation:
    """Evaluate ``policy``, which is either stationary or has one entry per step."""
    horizon = _read_horizon(mdp, horizon)
    policy_array = None if policy is None else read_array("policy", policy)
    if policy_array is None or not _is_time_dependent(policy_array, mdp, horizon):
        probabilities = read_policy(policy_array, mdp.available)
        return FiniteHorizonEvaluation(mdp, lambda step: probabilities, horizon, gamma, final_values)

    def read_step_policy(step: int) -> np.ndarray:
        return read_policy(policy_array[step], mdp.available, f"policy[{step}]")

    return FiniteHorizonEvaluation(mdp, read_step_policy, horizon, gamma, final_values)


def _read_horizon(mdp: Model, horizon: int | None) -> int:
    if horizon is None:
        raise ValueError("`final_values` needs a `horizon`, but `horizon` is None.")
    horizon = integer("horizon", horizon, 1, MAX_HORIZON)
    integer("horizon · states", horizon * mdp.n_states, high=MAX_VALUE_COUNT)
    return horizon


def _is_time_dependent(policy: np.ndarray, mdp: Model, horizon: int) -> bool:
    if policy.shape != (horizon, mdp.n_states):
        return policy.shape == (horizon, *mdp.available.shape)
    if policy.shape != mdp.available.shape:
        return True
    # H = S = A, so the shape is ambiguous and the values have to decide.
    is_integer = bool(np.all(policy == policy.round()))
    is_normalized = bool(np.all(policy.sum(axis=1) == 1))
    if is_integer and is_normalized and mdp.n_states > 1:
        raise ValueError(
            f"`policy` with shape {policy.shape} could be (states, actions) probabilities or (steps, states) actions. "
            "Give one action for each state, or (steps, states, actions) probabilities."
        )
    return is_integer and not is_normalized
