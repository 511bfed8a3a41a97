"""Compute the statistics and the curves of each arm on each env from its records."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_twotimescale.experiments.runs import ALGORITHMS, Record
from sb3_twotimescale.experiments.statistics import (
    Estimate,
    compute_moving_average,
    estimate_improvement_probability,
    estimate_iqm,
)
from sb3_twotimescale.experiments.study import Cell, Study
from sb3_twotimescale.zoo import CLASS_NAMES

CURVE_POINT_COUNT = 200
NAN_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


class Curve(NamedTuple):
    """A learning curve. ``seconds`` is the median over seeds of the wall time at each of ``steps``."""

    steps: np.ndarray
    seconds: np.ndarray
    returns: Estimate


class OverallImprovement(NamedTuple):
    """An arm's probability of improvement over a baseline, averaged over ``env_count`` envs."""

    arm_title: str
    baseline_title: str
    env_count: int
    probability: Estimate


@dataclass(eq=False)
class ArmResult:
    """A cell of the study with its records.

    :param records: the records of the runs that finished or diverged
    :param diverged_score: the score of a diverged run. Omitting such runs would bias the arm's score upward.
    """

    cell: Cell
    records: list[Record]
    diverged_score: float

    @property
    def finished_records(self) -> list[Record]:
        return [record for record in self.records if record.status == "finished"]

    @property
    def is_trained(self) -> bool:
        """False for a fixed policy."""
        return self.cell.runs[0].steps > 0

    @property
    def diverged_count(self) -> int:
        return len(self.records) - len(self.finished_records)

    @property
    def scores(self) -> list[float]:
        return [self.diverged_score if record.score is None else record.score for record in self.records]

    @cached_property
    def iqm(self) -> Estimate:
        """The interquartile mean of ``scores``."""
        return estimate_iqm(self.scores) if self.finished_records else NAN_ESTIMATE

    def compute_median(self, field_name: str) -> float:
        """Return the median of a ``Record`` field over the finished runs; NaN for a fixed policy."""
        if not (self.is_trained and self.finished_records):
            return np.nan
        return float(np.median([getattr(record, field_name) for record in self.finished_records]))

    def compute_training_iqm(self) -> float:
        """Return the IQM of the training return over the last 20% of the steps; NaN for a fixed policy."""
        if not (self.is_trained and self.finished_records):
            return np.nan
        total_steps = self.cell.runs[0].steps
        [returns] = self._compute_training_returns(np.array([total_steps]), window=total_steps / 5)
        return float(estimate_iqm(returns).value)

    def get_times_to_target(self, target: float, unit: str) -> list[float]:
        """Return the time of each run's first evaluation with a mean of at least ``target``; infinite if there is none.

        :param unit: ``"step"`` or ``"seconds"``
        """
        times = []
        for record in self.records:
            successful_times = (row[unit] for row in record.evaluations if np.mean(row["returns"]) >= target)
            times.append(next(successful_times, np.inf))
        return times

    def compute_training_curve(self, window: float, band: str) -> Curve:
        """Return the moving average of the training returns over ``window`` steps."""
        steps = np.linspace(0, self.cell.runs[0].steps, CURVE_POINT_COUNT + 1)[1:]
        returns = self._compute_training_returns(steps, window)
        return self._make_curve(steps, returns, band)

    def compute_evaluation_curve(self, band: str) -> Curve:
        """Return the mean return of each evaluation."""
        longest_evaluations = max((record.evaluations for record in self.records), key=len)
        steps = np.array([row["step"] for row in longest_evaluations])
        returns = np.full((len(steps), len(self.records)), self.diverged_score)
        for run_index, record in enumerate(self.records):
            mean_returns = [np.mean(row["returns"]) for row in record.evaluations]
            returns[: len(mean_returns), run_index] = mean_returns
        return self._make_curve(steps, returns, band)

    def compute_metric_curve(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which the logger key ``key`` was finite, and its median over runs at each step."""
        values_by_step: dict[float, list[float]] = {}
        for record in self.records:
            for row in record.logs:
                if np.isfinite(row.get(key, np.nan)):
                    values_by_step.setdefault(row["step"], []).append(row[key])
        steps = sorted(values_by_step)
        medians = [np.median(values_by_step[step]) for step in steps]
        return np.array(steps), np.array(medians)

    def _compute_training_returns(self, steps: np.ndarray, window: float) -> np.ndarray:
        """Return the moving averages, with shape ``(len(steps), len(self.records))``."""
        columns = []
        for record in self.records:
            averages = compute_moving_average(record.episodes["step"], record.episodes["return"], steps, window)
            if record.status == "diverged":
                averages = np.where(steps > record.steps, self.diverged_score, averages)
            columns.append(averages)
        return np.stack(columns, axis=-1)

    def _make_curve(self, steps: np.ndarray, returns: np.ndarray, band: str) -> Curve:
        is_finite = np.isfinite(returns).all(axis=-1)
        steps = steps[is_finite]
        returns = returns[is_finite]
        seconds = [_interpolate_seconds(record, steps) for record in self.finished_records or self.records]
        if band == "interval" and len(steps) > 0:
            estimate = estimate_iqm(returns)
        else:
            mean = returns.mean(axis=-1)
            half_width = returns.std(axis=-1)
            if band == "half_std":
                half_width = half_width / 2
            estimate = Estimate(mean, mean - half_width, mean + half_width)
        return Curve(steps, np.median(seconds, axis=0), estimate)


@dataclass
class EnvResult:
    """The results of all arms on one env.

    :param baseline: the arm that the other arms are compared with
    :param window: the number of steps in the moving average of the training curves
    :param target: the score for the ``*_to_target`` columns, if any
    """

    env: str
    arms: list[ArmResult]
    baseline: ArmResult
    window: int
    target: float | None

    @cached_property
    def improvements(self) -> dict[ArmResult, Estimate]:
        """The probability of improvement over the baseline, for each other arm with records."""
        if not self.baseline.records:
            return {}
        arms = [arm for arm in self.arms if arm is not self.baseline and arm.records]
        return {arm: estimate_improvement_probability([(arm.scores, self.baseline.scores)]) for arm in arms}

    def make_summary_rows(self) -> list[dict[str, Any]]:
        """Return the row of ``summary.csv`` for each arm."""
        rows = []
        for arm in self.arms:
            run = arm.cell.runs[0]
            row = {
                "env": self.env,
                "arm": arm.cell.label,
                "algo": run.algo,
                "steps": run.steps,
                "finished": len(arm.finished_records),
                "diverged": arm.diverged_count,
                "missing": len(arm.cell.runs) - len(arm.records),
                **make_estimate_columns("iqm", arm.iqm),
                "training_iqm": arm.compute_training_iqm(),
                "seconds": arm.compute_median("seconds"),
                "cpu_seconds": arm.compute_median("cpu_seconds"),
                "baseline": self.baseline.cell.label,
                **make_estimate_columns("improves", self.improvements.get(arm, NAN_ESTIMATE)),
                **self._make_target_columns(arm),
            }
            rows.append(replace_non_finite(row))
        return rows

    def _make_target_columns(self, arm: ArmResult) -> dict[str, float | None]:
        if self.target is None or not arm.records:
            return {"target": self.target, "reached": None, "steps_to_target": None, "seconds_to_target": None}
        steps = arm.get_times_to_target(self.target, "step")
        seconds = arm.get_times_to_target(self.target, "seconds")
        return {
            "target": self.target,
            "reached": int(np.isfinite(steps).sum()),
            "steps_to_target": float(np.median(steps)),
            "seconds_to_target": float(np.median(seconds)) if arm.is_trained else None,
        }


def make_estimate_columns(name: str, estimate: Estimate) -> dict[str, float]:
    """Return the CSV columns ``{name}``, ``{name}_low`` and ``{name}_high``."""
    return {name: float(estimate.value), f"{name}_low": float(estimate.low), f"{name}_high": float(estimate.high)}


def replace_non_finite(row: Mapping[str, object]) -> dict[str, Any]:
    """Return ``row`` with ``None`` for each NaN or infinity."""
    return {key: None if isinstance(value, float) and not np.isfinite(value) else value for key, value in row.items()}


def group_records(study: Study, records: Mapping[str, Record]) -> list[EnvResult]:
    """Group ``records``, which are keyed by run name, by env and arm."""
    results = []
    for env_id in dict.fromkeys(cell.env for cell in study.cells):
        cells = [cell for cell in study.cells if cell.env == env_id]
        env_records = [records[run.name] for cell in cells for run in cell.runs if run.name in records]
        diverged_score = _find_lowest_return(env_records)
        arms = []
        for cell in cells:
            cell_records = [records[run.name] for run in cell.runs if run.name in records]
            arms.append(ArmResult(cell, cell_records, diverged_score))
        baseline = _select_baseline(arms, study.baseline)
        min_steps = min((arm.cell.runs[0].steps for arm in arms if arm.is_trained), default=0)
        window = study.windows.get(env_id, max(min_steps // 10, 1))
        results.append(EnvResult(env_id, arms, baseline, window, study.targets.get(env_id)))
    return results


def compute_overall_improvements(results: list[EnvResult]) -> list[OverallImprovement]:
    """Return the probability of improvement for each pair of an arm and a baseline that share several envs."""
    score_pairs_by_titles: dict[tuple[str, str], list[tuple[list[float], list[float]]]] = {}
    for result in results:
        for arm in result.improvements:
            titles = (arm.cell.title, result.baseline.cell.title)
            score_pairs_by_titles.setdefault(titles, []).append((arm.scores, result.baseline.scores))
    return [
        OverallImprovement(arm_title, baseline_title, len(score_pairs), estimate_improvement_probability(score_pairs))
        for (arm_title, baseline_title), score_pairs in score_pairs_by_titles.items()
        if len(score_pairs) > 1
    ]


def _select_baseline(arms: list[ArmResult], baseline_name: str | None) -> ArmResult:
    """Return the arm named ``baseline_name``, else the first arm from SB3 or sb3-contrib, else the first arm."""
    for arm in arms:
        if baseline_name in (arm.cell.arm, arm.cell.label):
            return arm
    for arm in arms:
        algo = arm.cell.runs[0].algo
        if algo in ALGORITHMS and algo not in CLASS_NAMES:
            return arm
    return arms[0]


def _find_lowest_return(records: list[Record]) -> float:
    """Return the lowest finite return of any training or evaluation episode, or NaN if there is none."""
    returns = []
    for record in records:
        returns.extend(record.episodes["return"])
        for evaluation in record.evaluations:
            returns.extend(evaluation["returns"])
    return min(filter(np.isfinite, returns), default=np.nan)


def _interpolate_seconds(record: Record, steps: np.ndarray) -> np.ndarray:
    """Return the wall time of the run at each of ``steps``."""
    points = [(row["step"], row["seconds"]) for row in (*record.logs, *record.evaluations)]
    points += [(0, 0.0), (record.steps, record.seconds)]
    known_steps, known_seconds = zip(*sorted(points), strict=True)
    return np.interp(steps, known_steps, known_seconds)
