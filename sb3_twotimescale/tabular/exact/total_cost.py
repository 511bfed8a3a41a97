"""Undiscounted returns, and the detection of those that are not finite."""

import numpy as np

from sb3_twotimescale.tabular.exact.chain import MarkovChain
from sb3_twotimescale.tabular.exact.reachability import compute_distances

ZERO_GAIN_TOLERANCE = 1e-12  # relative to the mean absolute payoff


class InfiniteTotalError(ValueError):
    """With ``gamma=1``, the expected return is not finite."""


def compute_totals(chain: MarkovChain, payoffs: np.ndarray) -> np.ndarray:
    """Return the expected sum of the (S,) ``payoffs`` from each state: ±inf if it diverges, NaN if it has no limit."""
    totals = chain.compute_transient_totals(payoffs)
    has_recurrent_payoff = ~chain.is_transient & (payoffs != 0)
    if not has_recurrent_payoff.any():
        return totals
    gains = chain.compute_time_average(has_recurrent_payoff * payoffs)
    tolerance = ZERO_GAIN_TOLERANCE * chain.compute_time_average(has_recurrent_payoff * abs(payoffs))
    # A class with nonzero payoffs and zero gain counts in both directions, which gives NaN.
    diverges_up = np.isfinite(compute_distances(chain.matrix, has_recurrent_payoff & (gains >= -tolerance)))
    diverges_down = np.isfinite(compute_distances(chain.matrix, has_recurrent_payoff & (gains <= tolerance)))
    return np.select([diverges_up & diverges_down, diverges_up, diverges_down], [np.nan, np.inf, -np.inf], totals)


def make_infinite_total_error(state: int, reason: str) -> InfiniteTotalError:
    """Return the error for a return from ``state`` that is not finite."""
    return InfiniteTotalError(
        f"With `gamma=1` the return from state {state} is not finite: {reason}. "
        "Use a `gamma` below 1 or a `horizon`, or omit `gamma` for the long-run average."
    )
