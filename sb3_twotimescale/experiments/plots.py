"""The figures of the report."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from sb3_twotimescale.experiments.aggregate import Aggregate
from sb3_twotimescale.experiments.heat_maps import draw_heat_maps
from sb3_twotimescale.experiments.plot_utils import (
    COLORS,
    GREY,
    Plot,
    add_legend,
    apply_style,
    configure_step_axis,
    format_label,
    format_tick,
    make_figure,
)
from sb3_twotimescale.experiments.results import ArmResult, Curve, EnvResult
from sb3_twotimescale.experiments.runs import compute_digest, make_slug
from sb3_twotimescale.experiments.statistics import Estimate

BAND_CAPTIONS = {
    "interval": "Lines are interquartile means over seeds, and shades 95% bootstrap intervals.",
    "std": "Lines are means μ over seeds, and shades μ ± σ.",
    "half_std": "Lines are means μ over seeds, and shades μ ± σ/2.",
}
#: The panel title of each ``timescale/`` logger key.
TIMESCALE_METRIC_TITLES = {
    "slow_step": "Slow step α",
    "fast_step": "Fast step β",
    "step_ratio": "Ratio α/β",
    "slow_norm": "Slow norm ‖ω‖",
    "fast_norm": "Fast norm ‖θ‖",
    "tracking_error": "Tracking error",
    "projection_rate": "Projection rate",
}
TIMESCALE_COLUMN_COUNT = 4


def draw_plots(results: list[EnvResult], aggregate: Aggregate | None, band: str) -> list[Plot]:
    """Draw every figure that ``results`` has data for."""
    all_titles = list(dict.fromkeys(arm.cell.title for result in results for arm in result.arms))
    slugs = [make_slug(result.env) for result in results]
    plots = []
    with apply_style():
        if aggregate:
            plots.append(_draw_aggregate(aggregate, all_titles))
        for result, slug in zip(results, slugs, strict=True):
            prefix = slug if slugs.count(slug) == 1 else f"{slug}-{compute_digest(result.env)}"
            for name, caption, figure in _draw_env_figures(result, all_titles, band):
                plots.append(Plot(result.env, f"{prefix}_{name}", caption, figure))
    return plots


def _assign_colors(all_titles: list[str], visible_titles: list[str]) -> dict[str, str]:
    """Return the color of each arm, by title. If the palette suffices for all arms, it is the same in every figure."""
    titles = all_titles if len(all_titles) <= len(COLORS) else visible_titles
    return dict(zip(titles, COLORS, strict=False))


def _draw_aggregate(aggregate: Aggregate, all_titles: list[str]) -> Plot:
    ranked_arms = sorted(aggregate.arms, key=lambda arm: -arm.iqm.value)
    best_titles = [arm.title for arm in ranked_arms[: len(COLORS)]]
    arms = [arm for arm in aggregate.arms if arm.title in best_titles]
    titles = [arm.title for arm in arms]
    colors = _assign_colors(all_titles, titles)

    figure = make_figure(height=2.7)
    iqm_axes, profile_axes = figure.subplots(1, 2, width_ratios=[2, 3])
    for row, arm in enumerate(arms):
        color = colors[arm.title]
        _draw_interval(iqm_axes, row, arm.iqm, color)
        thresholds, profile = aggregate.compute_profile(arm)
        profile_axes.plot(thresholds, profile.value, color=color, drawstyle="steps-post")
        profile_axes.fill_between(
            thresholds, profile.low, profile.high, step="post", color=color, alpha=0.16, linewidth=0
        )
    iqm_axes.set_yticks(range(len(arms)), [format_label(title, width=24) for title in titles])
    iqm_axes.set(xlabel="Normalised IQM", ylim=(len(arms) - 0.4, -0.6))
    iqm_axes.grid(axis="y", visible=False)
    iqm_axes.tick_params(axis="y", length=0)
    profile_axes.set(xlabel="Normalised score τ", ylabel="Share of runs above τ", ylim=(-0.03, 1.03))
    add_legend(figure, titles, colors)

    caption = (
        "Left: the interquartile mean of the normalised scores. Right: performance profiles, in which a higher curve "
        "is better. Bars and shades are 95% bootstrap intervals, with each environment resampled apart."
    )
    if len(arms) < len(aggregate.arms):
        caption += f" Shown are the best {len(arms)} arms."
    return Plot(None, "aggregate", caption, figure)


def _draw_interval(axes: Axes, row: int, estimate: Estimate, color: str) -> None:
    width = estimate.high - estimate.low
    axes.barh(row, width, height=0.55, left=estimate.low, color=color, alpha=0.35, linewidth=0)
    axes.vlines(estimate.value, row - 0.33, row + 0.33, color=color, linewidth=2)
    axes.use_sticky_edges = False


def _select_visible_arms(arms: list[ArmResult], baseline: ArmResult) -> list[ArmResult]:
    """Return the baseline and the best other arms, at most one for each color, in their original order."""

    def get_sort_key(arm: ArmResult) -> tuple[bool, float]:
        return arm is not baseline, -np.nan_to_num(arm.iqm.value, nan=-np.inf)

    best_arms = sorted(arms, key=get_sort_key)[: len(COLORS)]
    return [arm for arm in arms if arm in best_arms]


def _draw_env_figures(result: EnvResult, all_titles: list[str], band: str) -> Iterator[tuple[str, str, Figure]]:
    """Yield the name, the caption and the figure of each plot for one env."""
    arms = [arm for arm in result.arms if arm.records]
    if not arms:
        return
    visible_arms = _select_visible_arms(arms, result.baseline)
    colors = _assign_colors(all_titles, [arm.cell.title for arm in visible_arms])
    fixed_scores = {
        arm.cell.title: arm.iqm.value for arm in visible_arms if not arm.is_trained and arm.finished_records
    }

    selection_note = ""
    if visible_arms != arms:
        selection_note = f" Shown are the baseline and the best {len(visible_arms) - 1} of the other arms."
    curve_note = f"{BAND_CAPTIONS[band]} Wall time is the median over seeds, without evaluations.{selection_note}"
    if result.target is not None:
        curve_note += " The dashed line is the target."
    if fixed_scores:
        curve_note += " A dotted line is the score of a fixed policy."

    trained_arms = [arm for arm in visible_arms if arm.is_trained]
    if trained_arms:
        curves = {arm.cell.title: arm.compute_training_curve(result.window, band) for arm in trained_arms}
        caption = f"Return of the training episodes, as a moving average over {result.window:,} steps. {curve_note}"
        yield "training", caption, _draw_curves(result, curves, fixed_scores, colors, "Training return")

    evaluated_arms = [arm for arm in visible_arms if arm.cell.runs[0].eval_every]
    if evaluated_arms:
        curves = {arm.cell.title: arm.compute_evaluation_curve(band) for arm in evaluated_arms}
        caption = f"Mean return of the periodic evaluations. {curve_note}"
        yield "evaluation", caption, _draw_curves(result, curves, fixed_scores, colors, "Evaluation return")

    caption = "Final evaluation: the interquartile mean with its 95% bootstrap interval, and a dot for each seed."
    if any(arm.diverged_count for arm in arms):
        caption += " A cross is a run that diverged."
    if result.improvements:
        caption += f" Right: the probability that a run beats a run of {result.baseline.cell.title}."
    yield "scores", caption, _draw_scores(result, arms, colors)

    if figure := _draw_timescales(result, visible_arms, colors):
        yield "timescales", f"The two timescales along training, as medians over seeds.{selection_note}", figure

    for count, (title, figure) in enumerate(draw_heat_maps(result), 1):
        name = "heatmap" if count == 1 else f"heatmap{count}"
        caption = f"Interquartile mean of the final evaluation of {title}, by slow step α and fast step β."
        yield name, caption, figure


def _draw_curves(
    result: EnvResult, curves: dict[str, Curve], fixed_scores: dict[str, float], colors: dict[str, str], y_label: str
) -> Figure:
    """Draw ``curves`` against env steps and against wall time, with a horizontal line for each of ``fixed_scores``."""
    figure = make_figure(height=2.7)
    step_axes, time_axes = figure.subplots(1, 2, sharey=True)
    for title, curve in curves.items():
        for axes, x in ((step_axes, curve.steps), (time_axes, curve.seconds)):
            axes.plot(x, curve.returns.value, color=colors[title], marker="o" if len(x) == 1 else "")
            axes.fill_between(x, curve.returns.low, curve.returns.high, color=colors[title], alpha=0.16, linewidth=0)
    for axes in (step_axes, time_axes):
        for title, score in fixed_scores.items():
            axes.axhline(score, color=colors[title], linestyle=":")
        if result.target is not None:
            axes.axhline(result.target, color=GREY, linestyle="--", linewidth=0.8)

    step_axes.set_ylabel(y_label)
    configure_step_axis(step_axes)
    time_axes.set_xlabel("Wall time in training (s)")
    durations = [curve.seconds[-1] for curve in curves.values() if len(curve.seconds) and curve.seconds[-1] > 0]
    if durations and max(durations) > 15 * min(durations):
        time_axes.set_xscale("log")
        time_axes.set_xlim(left=min(durations) / 30)
        time_axes.xaxis.set_major_formatter(FuncFormatter(format_tick))
    else:
        time_axes.set_xlim(left=0)
    figure.suptitle(format_label(result.env), fontsize=9.5)
    add_legend(figure, [*curves, *fixed_scores], colors)
    return figure


def _draw_scores(result: EnvResult, arms: list[ArmResult], colors: dict[str, str]) -> Figure:
    """Draw the final scores and, if there are any, the probabilities of improvement."""
    tick_labels = [format_label(arm.cell.title, width=48) for arm in arms]
    max_line_count = max(label.count("\n") + 1 for label in tick_labels)
    figure = make_figure(height=0.85 + len(arms) * (0.1 + 0.14 * max_line_count))
    width_ratios = [3, 2] if result.improvements else [1]
    [panels] = figure.subplots(1, len(width_ratios), sharey=True, squeeze=False, width_ratios=width_ratios)

    for row, arm in enumerate(arms):
        color = colors.get(arm.cell.title, GREY)
        _draw_interval(panels[0], row, arm.iqm, color)
        for status, marker in (("finished", "."), ("diverged", "x")):
            scores = [score for score, record in zip(arm.scores, arm.records, strict=True) if record.status == status]
            panels[0].plot(scores, [row] * len(scores), marker, color="#222222", markersize=3.5, alpha=0.6)
        if arm in result.improvements:
            _draw_interval(panels[1], row, result.improvements[arm], color)
        elif result.improvements:
            panels[1].text(0.5, row, "baseline", color=GREY, ha="center", va="center", backgroundcolor="white")

    panels[0].set_yticks(range(len(arms)), tick_labels)
    panels[0].set(xlabel="Final evaluation return", ylim=(len(arms) - 0.4, -0.6))
    if result.improvements:
        panels[1].set(xlabel="Probability of improvement", xlim=(-0.03, 1.03), xticks=[0, 0.25, 0.5, 0.75, 1])
        panels[1].axvline(0.5, color=GREY, linewidth=0.6, zorder=1)
    for axes in panels:
        axes.grid(axis="y", visible=False)
        axes.tick_params(axis="y", length=0)
    figure.suptitle(format_label(result.env), fontsize=9.5)
    return figure


def _draw_timescales(result: EnvResult, arms: list[ArmResult], colors: dict[str, str]) -> Figure | None:
    """Draw a panel for each ``timescale/`` metric. Return ``None`` if no arm logged one."""
    curves_by_metric: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = {}
    for metric in TIMESCALE_METRIC_TITLES:
        for arm in arms:
            steps, values = arm.compute_metric_curve(f"timescale/{metric}")
            if len(steps) > 0:
                curves_by_metric.setdefault(metric, {})[arm.cell.title] = (steps, values)
    if not curves_by_metric:
        return None

    row_count = math.ceil(len(curves_by_metric) / TIMESCALE_COLUMN_COUNT)
    figure = make_figure(height=0.4 + 1.55 * row_count)
    panels = figure.subplots(row_count, TIMESCALE_COLUMN_COUNT, gridspec_kw={"hspace": 0.1})
    for axes, metric in itertools.zip_longest(panels.flat, curves_by_metric):
        if metric is None:
            axes.remove()
            continue
        curves = curves_by_metric[metric]
        for title, (steps, values) in curves.items():
            axes.plot(steps, values, color=colors[title], linewidth=1.1)
        _configure_metric_axis(axes, metric, np.concatenate([values for _, values in curves.values()]))
        axes.set_title(TIMESCALE_METRIC_TITLES[metric])
        configure_step_axis(axes, max_intervals=3)
        axes.set_xlabel("Steps")
    figure.suptitle(format_label(result.env), fontsize=9.5)
    titles = dict.fromkeys(title for curves in curves_by_metric.values() for title in curves)
    add_legend(figure, list(titles), colors)
    return figure


def _configure_metric_axis(axes: Axes, metric: str, values: np.ndarray) -> None:
    """Set the scale and the ticks of the y-axis. It is logarithmic if ``values`` span a factor of more than 20."""
    if metric == "projection_rate":
        axes.set_ylim(-0.05, 1.05)
    elif values.min() > 0 and values.max() > 20 * values.min():
        axes.set_yscale("log")
        tick_multiples = [1] if values.max() > 200 * values.min() else [1, 3]
        axes.yaxis.set_major_locator(LogLocator(subs=tick_multiples, numticks=6))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.08 * values.max() or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(format_tick))
