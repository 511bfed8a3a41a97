"""Heat maps of the final score over a grid of slow and fast step sizes."""

from collections.abc import Collection, Iterator
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from sb3_twotimescale.experiments.parsing import format_value
from sb3_twotimescale.experiments.plot_utils import FIGURE_WIDTH, format_label, make_figure
from sb3_twotimescale.experiments.results import ArmResult, EnvResult

SLOW_STEP_SIZES = ("tau", "actor_learning_rate")
FAST_STEP_SIZES = ("learning_rate",)


def draw_heat_maps(result: EnvResult) -> Iterator[tuple[str, Figure]]:
    """Yield a title and a figure for each arm whose grid varies both step sizes, at each point of its other axes."""
    arms_by_title: dict[str, list[ArmResult]] = {}
    for arm in result.arms:
        step_size_keys = _get_grid_keys(arm, SLOW_STEP_SIZES + FAST_STEP_SIZES)
        assignments = [
            f"{key}={format_value(value)}" for key, value in arm.cell.point.items() if key not in step_size_keys
        ]
        title = ", ".join([arm.cell.arm, *assignments])
        arms_by_title.setdefault(title, []).append(arm)

    for title, arms in arms_by_title.items():
        slow_keys = _get_grid_keys(arms[0], SLOW_STEP_SIZES)
        fast_keys = _get_grid_keys(arms[0], FAST_STEP_SIZES)
        arms_by_labels = {(_format_point(arm, slow_keys), _format_point(arm, fast_keys)): arm for arm in arms}
        row_labels = list(dict.fromkeys(row_label for row_label, _ in arms_by_labels))
        column_labels = list(dict.fromkeys(column_label for _, column_label in arms_by_labels))
        if len(row_labels) < 2 or len(column_labels) < 2 or not any(arm.finished_records for arm in arms):
            continue
        table = [[arms_by_labels[row, column] for column in column_labels] for row in row_labels]
        figure = _draw_heat_map(table, row_labels, column_labels)
        axes = figure.axes[0]
        axes.set_xlabel(f"Fast step β ({', '.join(fast_keys)})")
        axes.set_ylabel(f"Slow step α ({', '.join(slow_keys)})")
        axes.set_title(format_label(f"{title} on {result.env}"))
        yield title, figure


def _get_grid_keys(arm: ArmResult, setting_names: Collection[str]) -> list[str]:
    """Return the grid keys of ``arm`` that vary one of ``setting_names`` or one of their fields."""
    return [key for key in arm.cell.point if key.partition(".")[0] in setting_names]


def _format_point(arm: ArmResult, keys: list[str]) -> str:
    return ", ".join(format_value(arm.cell.point[key]) for key in keys)


def _draw_heat_map(table: list[list[ArmResult]], row_labels: list[str], column_labels: list[str]) -> Figure:
    row_indices = range(len(row_labels))
    column_indices = range(len(column_labels))
    label_width = 0.06 * max(map(len, row_labels))
    figure = make_figure(
        height=max(2.6, 1.1 + 0.45 * len(row_labels)),
        width=min(FIGURE_WIDTH, 2.0 + label_width + 0.65 * len(column_labels)),
    )
    axes = figure.subplots()
    scores = np.array([[arm.iqm.value for arm in row] for row in table])
    colormap = mpl.colormaps["viridis"].with_extremes(bad="#dddddd")
    mesh = axes.pcolormesh(column_indices, row_indices, scores, cmap=colormap, edgecolors="white", linewidth=0.5)
    for y, x in np.ndindex(scores.shape):
        arm = table[y][x]
        is_dark = np.isfinite(scores[y, x]) and mesh.to_rgba(scores[y, x])[1] < 0.65
        color = "white" if is_dark else "black"
        font_size = 6.5 if arm.diverged_count else 8
        axes.text(x, y, _format_annotation(arm), ha="center", va="center", color=color, fontsize=font_size)

    tick_kwargs: dict[str, Any] = {}
    if max(map(len, column_labels)) > 9:
        tick_kwargs = {"rotation": 30, "ha": "right"}
    axes.set_xticks(column_indices, [format_label(label) for label in column_labels], **tick_kwargs)
    axes.set_yticks(row_indices, [format_label(label) for label in row_labels])
    axes.tick_params(length=0)
    axes.grid(visible=False)
    axes.spines[:].set_visible(False)
    colorbar = figure.colorbar(mesh, label="Final evaluation return")
    colorbar.ax.spines[:].set_visible(False)
    return figure


def _format_annotation(arm: ArmResult) -> str:
    score = arm.iqm.value
    lines = []
    if np.isfinite(score):
        lines.append(f"{score:.0f}" if abs(score) >= 100 else f"{score:.3g}")
    if arm.diverged_count:
        lines.append(f"{arm.diverged_count} diverged")
    return "\n".join(lines).replace("-", "−")
