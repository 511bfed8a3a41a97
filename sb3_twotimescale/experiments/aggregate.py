"""The normalized score and the performance profile of each arm over several envs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_twotimescale.experiments.results import EnvResult, make_estimate_columns, replace_non_finite
from sb3_twotimescale.experiments.statistics import Estimate, estimate_performance_profile, estimate_stratified_iqm

PROFILE_POINT_COUNT = 201


@dataclass(frozen=True)
class ArmAggregate:
    """The scores of one arm on all envs of an aggregate.

    :param label: the arm's name in the CSV files
    :param title: the arm's name in the report
    :param scores_by_env: the normalized scores of its runs on each env
    :param iqm: the stratified interquartile mean of those scores
    """

    label: str
    title: str
    scores_by_env: list[np.ndarray]
    iqm: Estimate


@dataclass(frozen=True)
class Aggregate:
    """The arms that ran on a common set of envs. Means over different sets of envs would not be comparable.

    :param score_ranges: the scores that are normalized to 0 and 1, by env id
    :param arms: the arms that have runs on all of these envs
    :param excluded_titles: the titles of the other arms
    """

    score_ranges: dict[str, tuple[float, float]]
    arms: list[ArmAggregate]
    excluded_titles: list[str]

    def make_rows(self) -> list[dict[str, Any]]:
        """Return the rows of ``aggregate.csv``."""
        rows = []
        for arm in self.arms:
            row = {
                "arm": arm.label,
                "envs": len(self.score_ranges),
                "runs": sum(len(scores) for scores in arm.scores_by_env),
                **make_estimate_columns("iqm", arm.iqm),
            }
            rows.append(replace_non_finite(row))
        return rows

    def compute_profile(self, arm: ArmAggregate) -> tuple[np.ndarray, Estimate]:
        """Return thresholds that span the scores of all arms, and the fraction of the runs of ``arm`` above each."""
        score_arrays = [scores for other_arm in self.arms for scores in other_arm.scores_by_env]
        all_scores = np.concatenate([[0, 1], *score_arrays])
        margin = 0.02 * np.ptp(all_scores)
        thresholds = np.linspace(all_scores.min() - margin, all_scores.max() + margin, PROFILE_POINT_COUNT)
        return thresholds, estimate_performance_profile(arm.scores_by_env, thresholds)


def compute_aggregate(results: list[EnvResult], score_ranges: dict[str, tuple[float, float]]) -> Aggregate | None:
    """Aggregate over the set of envs that covers the most (arm, env) pairs; ``None`` if no arm ran on several envs.

    :param score_ranges: the scores that are normalized to 0 and 1, by env id. For the other envs, they are the lowest
        and the highest score of any run.
    """
    scores_by_label: dict[str, dict[str, list[float]]] = {}  # indexed by arm label, then by env id
    titles = {}
    for result in results:
        for arm in result.arms:
            titles[arm.cell.label] = arm.cell.title
            arm_scores = scores_by_label.setdefault(arm.cell.label, {})
            if arm.records and np.isfinite(arm.scores).all():
                arm_scores[result.env] = arm.scores

    def find_complete_arms(env_ids: list[str]) -> list[str]:
        return [label for label, arm_scores in scores_by_label.items() if arm_scores.keys() >= set(env_ids)]

    def rank_env_set(env_ids: list[str]) -> tuple[bool, int]:
        arm_count = len(find_complete_arms(env_ids))
        return arm_count > 1, arm_count * len(env_ids)

    candidate_env_sets = [list(arm_scores) for arm_scores in scores_by_label.values() if len(arm_scores) > 1]
    if not candidate_env_sets:
        return None
    env_ids = max(candidate_env_sets, key=rank_env_set)
    labels = find_complete_arms(env_ids)

    resolved_ranges = {}
    for env_id in env_ids:
        scores = [score for arm_scores in scores_by_label.values() for score in arm_scores.get(env_id, [])]
        resolved_ranges[env_id] = score_ranges.get(env_id, (min(scores), max(scores)))
    arms = []
    for label in labels:
        normalized = [_normalize_scores(scores_by_label[label][env_id], *resolved_ranges[env_id]) for env_id in env_ids]
        arms.append(ArmAggregate(label, titles[label], normalized, estimate_stratified_iqm(normalized)))
    excluded_titles = [title for label, title in titles.items() if label not in labels]
    return Aggregate(resolved_ranges, arms, excluded_titles)


def _normalize_scores(scores: list[float], low: float, high: float) -> np.ndarray:
    """Map ``low`` to 0 and ``high`` to 1. If they are equal, every score becomes 0.5."""
    if high > low:
        return (np.array(scores) - low) / (high - low)
    return np.full(len(scores), 0.5)
