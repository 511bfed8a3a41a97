"""``solve``: selects and runs the fastest applicable algorithm for the optimal policy."""

import math
import time
import warnings
from typing import overload

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from sb3_twotimescale.checks import flag, number
from sb3_twotimescale.tabular.exact import banded, sweeps
from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation, DiscountedEvaluation
from sb3_twotimescale.tabular.exact.finite_horizon import FiniteHorizonEvaluation, solve_finite_horizon
from sb3_twotimescale.tabular.exact.policy_iteration import PolicyIteration
from sb3_twotimescale.tabular.problem.model import Model

WARM_START_GAMMA = 1 - 1e-9  # the discounted problem that gives the initial policy of an undiscounted one
MAX_SWEEP_GAMMA = 1 - 1e-6  # above it, the constant component of the values hides the differences between actions
PROGRESS_BAR_DELAY_SECONDS = 2.0


@overload
def solve(mdp: Model, *, gamma: None = None, progress_bar: bool | None = None) -> AverageEvaluation: ...
@overload
def solve(mdp: Model, *, gamma: float, progress_bar: bool | None = None) -> DiscountedEvaluation: ...
@overload
def solve(
    mdp: Model, *, horizon: int, gamma: float | None = None, final_values: ArrayLike | None = None
) -> FiniteHorizonEvaluation: ...
def solve(
    mdp: Model,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    final_values: ArrayLike | None = None,
    progress_bar: bool | None = None,
) -> AverageEvaluation | DiscountedEvaluation | FiniteHorizonEvaluation:
    """Find and evaluate a deterministic policy that is optimal from every state. Supports multichain problems.

    The default criterion is the long-run average over consecutive episodes.

    :param mdp: a ``FiniteMDP``
    :param gamma: the discount factor, to optimise the return of one episode; 1 gives the undiscounted return
    :param horizon: the number of steps of a finite-horizon return; undiscounted unless ``gamma`` is given
    :param final_values: (S,), the payoff of the state reached at the ``horizon``; by default 0
    :param progress_bar: show the number of policy iterations and of changed actions. By default they are shown on a
        terminal after two seconds
    """
    if not isinstance(mdp, Model):
        raise ValueError(f"`mdp` must be a FiniteMDP, not {mdp!r}. For a toy-text env, use FiniteMDP.from_gymnasium.")
    if horizon is not None or final_values is not None:
        return solve_finite_horizon(mdp, horizon, gamma, final_values)

    progress = _ProgressBar(None if progress_bar is None else flag("progress_bar", progress_bar))
    try:
        if gamma is not None:
            discounted_optimum = _solve_discounted(mdp, number("gamma", gamma, 0, 1), progress)
            return discounted_optimum.validate("under every policy, nonzero payoffs can recur forever")
        optimum = _solve_average(mdp, progress).validate()
    finally:
        progress.close()
    if mdp.episodic and not _has_recurrent_termination(optimum):
        warnings.warn(
            f"Finishing episodes doesn't improve the gain: the returned policy has the optimal gain {optimum.gain:g} "
            "and never terminates. To optimise the return of an episode, give `gamma` (1 for no discount).",
            stacklevel=2,
        )
    return optimum


def _solve_average(mdp: Model, progress: "_ProgressBar") -> AverageEvaluation:
    solver = PolicyIteration(mdp.restarting, mdp.typical_payoff, progress.update)
    relative_values = np.zeros(mdp.n_states)
    gain = sweeps.run_modified_policy_iteration(solver.transitions, solver.costs, 1.0, relative_values, solver.policy)
    if math.isfinite(gain):
        return solver.solve_average(mdp, initial_guess=mdp.sign * relative_values)
    # The problem mixes slowly. The sojourn times of a poor policy can then exceed the precision of float64, which
    # makes its average-cost equations singular. The discounted equations are always nonsingular.
    solver.solve_discounted(WARM_START_GAMMA)
    return solver.solve_average(mdp)


def _solve_discounted(mdp: Model, gamma: float, progress: "_ProgressBar") -> DiscountedEvaluation:
    solver = PolicyIteration(mdp.absorbing, 0.0, progress.update)
    values = None
    if gamma == 1:
        solver.solve_discounted(WARM_START_GAMMA)
        solver.solve_undiscounted()
    else:
        optimal_costs = _try_compiled_solvers(solver, gamma)
        if optimal_costs is None:
            solver.solve_discounted(gamma)
        else:
            values = mdp.sign * optimal_costs
    return DiscountedEvaluation(mdp, solver.probabilities[: mdp.n_states], gamma, solver.method, values)


def _try_compiled_solvers(solver: PolicyIteration, gamma: float) -> np.ndarray | None:
    """Improve ``solver.policy`` by banded elimination or sweeps. Return the optimal values, or ``None`` on failure."""
    if gamma > MAX_SWEEP_GAMMA:
        return None
    values = banded.solve_banded(solver.transitions, solver.costs, gamma, solver.policy)
    if values is not None:
        return values
    relative_values = np.zeros(len(solver.policy))
    gain = sweeps.run_modified_policy_iteration(solver.transitions, solver.costs, gamma, relative_values, solver.policy)
    if not math.isfinite(gain):
        return None
    return relative_values + gain / (1 - gamma)


def _has_recurrent_termination(evaluation: AverageEvaluation) -> bool:
    """Return whether the policy can end an episode in a state with positive stationary probability."""
    can_terminate = (evaluation.probabilities * evaluation.mdp.end_probabilities).any(axis=1)
    return bool((can_terminate & (evaluation.stationary > 0)).any())


class _ProgressBar:
    """Counts policy iterations. The tqdm bar is created lazily, since that takes longer than a small solve.

    :param enabled: whether to show the bar; ``None`` shows it on a terminal after ``PROGRESS_BAR_DELAY_SECONDS``
    """

    def __init__(self, enabled: bool | None) -> None:
        self.enabled = enabled
        self.n_iterations = 0
        self.start_time = time.perf_counter()
        self.bar: tqdm | None = None

    def update(self, n_changes: int) -> None:
        if self.bar is None and (self.enabled or time.perf_counter() - self.start_time > PROGRESS_BAR_DELAY_SECONDS):
            disable = None if self.enabled is None else not self.enabled  # with None, tqdm checks for a terminal
            self.bar = tqdm(desc="Policy iteration", initial=self.n_iterations, unit=" iterations", disable=disable)
        self.n_iterations += 1
        if self.bar is not None:
            self.bar.set_postfix_str(f"{n_changes:,} actions changed", refresh=False)
            self.bar.update()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
