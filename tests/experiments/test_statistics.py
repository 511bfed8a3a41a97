import numpy as np
import pytest
from scipy import stats

from sb3_twotimescale.experiments.statistics import (
    compute_moving_average,
    estimate_improvement_probability,
    estimate_iqm,
    estimate_performance_profile,
    estimate_stratified_iqm,
)


def test_iqm_ignores_outer_quartiles():
    estimate = estimate_iqm([-1e9, 0, 1, 2, 3, 4, 5, 1e9])
    assert estimate.value == 2.5
    assert estimate.low < 2.5 < estimate.high


def test_single_seed_has_nan_interval():
    value, low, high = estimate_iqm([3.0])
    assert value == 3
    assert np.isnan([low, high]).all()


def test_interval_coverage_is_near_95_percent():
    estimate = estimate_iqm(np.random.default_rng(0).normal(size=(300, 20)))
    assert 0.9 <= np.mean((estimate.low < 0) & (estimate.high > 0)) <= 0.98


def test_improvement_probability_equals_mann_whitney_u():
    scores, baseline_scores = np.random.default_rng(0).integers(5, size=(2, 9))  # includes ties
    baseline_scores = baseline_scores[:7]
    expected = stats.mannwhitneyu(scores, baseline_scores).statistic / (9 * 7)
    assert estimate_improvement_probability([(scores, baseline_scores)]).value == pytest.approx(expected)


def test_improvement_probability_weights_envs_equally():
    score_pairs = [([1e6, 2e6], [0, 1]), ([0, 0, 0], [0, 0])]
    assert tuple(estimate_improvement_probability(score_pairs)) == (0.75, 0.75, 0.75)


@pytest.mark.parametrize("shape", [(2, 3), (3, 5), (4, 4)])
def test_stratified_iqm_equals_pooled_iqm_for_equal_run_counts(shape):
    scores = np.random.default_rng(0).normal(size=shape)
    assert estimate_stratified_iqm(scores).value == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


def test_stratified_estimates_weight_envs_equally_for_unequal_run_counts():
    scores = [[0] * 2, [1] * 10]
    assert tuple(estimate_stratified_iqm(scores)) == pytest.approx((0.5, 0.5, 0.5))
    profile = estimate_performance_profile(scores, thresholds=np.array([-1, 0, 0.5, 1]))
    np.testing.assert_array_equal(profile, [[1, 0.5, 0.5, 0]] * 3)


def test_moving_average_uses_step_window_and_fills_gaps():
    average = compute_moving_average([10, 20, 25, 90], [1, 3, 5, 7], np.array([5, 10, 20, 30, 60, 90]), window=20)
    np.testing.assert_array_equal(average, [np.nan, 1, 2, 4, 5, 7])
