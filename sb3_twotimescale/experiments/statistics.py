"""Statistics for a small number of seeds (Agarwal et al., 2021), with 95% percentile bootstrap intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

RESAMPLE_COUNT = 2000
CURVE_RESAMPLE_COUNT = 500


class Estimate(NamedTuple):
    """A value and its confidence interval, as floats or as arrays along a curve. With one seed, the bounds are NaN."""

    value: Any
    low: Any
    high: Any


def _bootstrap_statistic(
    statistic: Callable[..., np.ndarray], samples: Sequence[np.ndarray], resample_count: int = RESAMPLE_COUNT
) -> Estimate:
    """Estimate ``statistic`` over the last axis of ``samples``, each of which is resampled independently."""
    value = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2 or np.isnan(value).any():
        return Estimate(value, value * np.nan, value * np.nan)
    result = stats.bootstrap(
        samples, statistic, n_resamples=resample_count, batch=250, axis=-1, vectorized=True, method="percentile", rng=0
    )
    return Estimate(value, result.confidence_interval.low, result.confidence_interval.high)


def estimate_iqm(scores: ArrayLike) -> Estimate:
    """Estimate the interquartile mean (IQM), the mean of the middle 50%, over the last axis of ``scores``."""

    def compute_iqm(sample: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(sample, 0.25, axis=axis)

    scores = np.asarray(scores, dtype=float)
    resample_count = RESAMPLE_COUNT if scores.ndim == 1 else CURVE_RESAMPLE_COUNT
    return _bootstrap_statistic(compute_iqm, [scores], resample_count)


def estimate_improvement_probability(score_pairs: Sequence[tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """Estimate the probability that a run of one arm outscores a run of another, averaged over envs. Ties count 0.5.

    :param score_pairs: for each env, the scores of the two arms
    """

    def compute_probability(*samples: np.ndarray, axis: int) -> np.ndarray:
        mean_signs = []
        for scores, baseline_scores in zip(samples[::2], samples[1::2], strict=True):
            differences = scores[..., None] - baseline_scores[..., None, :]
            mean_signs.append(np.sign(differences).mean(axis=(-2, -1)))
        return 0.5 + np.mean(mean_signs, axis=0) / 2

    samples = [np.asarray(scores, dtype=float) for pair in score_pairs for scores in pair]
    return _bootstrap_statistic(compute_probability, samples)


def estimate_stratified_iqm(scores_by_env: Sequence[ArrayLike]) -> Estimate:
    """Estimate the IQM of the runs on all envs, with equal weight for each env.

    :param scores_by_env: the normalized scores on each env. If their counts are equal, the result is the pooled IQM.
    """
    samples = [np.asarray(scores, dtype=float) for scores in scores_by_env]
    weights = np.concatenate([np.full(len(sample), 1 / len(sample) / len(samples)) for sample in samples])
    trim_fraction = len(weights) // 4 / len(weights)

    def compute_weighted_iqm(*samples: np.ndarray, axis: int) -> np.ndarray:
        pooled = np.concatenate(samples, axis=-1)
        cumulative_weights = np.cumsum(weights[pooled.argsort(axis=-1)], axis=-1)
        cumulative_weights = cumulative_weights.clip(trim_fraction, 1 - trim_fraction)
        trimmed_weights = np.diff(cumulative_weights, axis=-1, prepend=trim_fraction)
        return (np.sort(pooled, axis=-1) * trimmed_weights).sum(axis=-1) / (1 - 2 * trim_fraction)

    return _bootstrap_statistic(compute_weighted_iqm, samples)


def estimate_performance_profile(scores_by_env: Sequence[ArrayLike], thresholds: np.ndarray) -> Estimate:
    """Estimate the fraction of runs that score above each of ``thresholds``, averaged over envs.

    :param scores_by_env: the normalized scores on each env
    """

    def compute_fractions(*samples: np.ndarray, axis: int) -> np.ndarray:
        fractions_by_env = [np.less.outer(thresholds, sample).mean(axis=-1) for sample in samples]
        return np.mean(fractions_by_env, axis=0)

    samples = [np.asarray(scores, dtype=float) for scores in scores_by_env]
    return _bootstrap_statistic(compute_fractions, samples, CURVE_RESAMPLE_COUNT)


def compute_moving_average(steps: ArrayLike, values: ArrayLike, query_steps: np.ndarray, window: float) -> np.ndarray:
    """Return the mean of the values whose step is in ``(t - window, t]``, for each ``t`` in ``query_steps``.

    For an empty window, the result is the last value before it, or NaN if there is none.
    """
    cumulative_sums = np.concatenate([[0.0], np.cumsum(values)])
    end = np.searchsorted(steps, query_steps, side="right")
    start = np.searchsorted(steps, query_steps - window, side="right")
    start = np.minimum(start, np.maximum(end - 1, 0))
    means = (cumulative_sums[end] - cumulative_sums[start]) / np.maximum(end - start, 1)
    return np.where(end > 0, means, np.nan)
