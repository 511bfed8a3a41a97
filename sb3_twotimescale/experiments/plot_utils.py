"""The size, the style and the text escaping that all figures share."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

FIGURE_WIDTH = 7.0  # in inches; the text width of a two-column page
# The colorblind-safe palette of Okabe and Ito, with dark red instead of yellow
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#333333")
GREY = "#8a8a8a"
RC_PARAMS: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "sb3-twotimescale",
    "pdf.fonttype": 42,
}


@contextmanager
def apply_style() -> Iterator[None]:
    """Use ``RC_PARAMS`` within the block."""
    with mpl.rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser renders the text of an SVG
        yield


@dataclass
class Plot:
    """A figure with its caption.

    :param env: the id of the env, or ``None`` for the aggregate
    :param name: the stem of the file name
    """

    env: str | None
    name: str
    caption: str
    figure: Figure
    _image_cache: dict[str, bytes] = field(default_factory=dict)

    def render_image(self, file_format: str) -> bytes:
        """Return the figure in ``file_format``: ``"svg"``, ``"png"`` or ``"pdf"``."""
        if file_format not in self._image_cache:
            # Without a date, equal figures produce equal files.
            metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
            with apply_style(), io.BytesIO() as file:
                self.figure.savefig(file, format=file_format, dpi=200, metadata=metadata)
                self._image_cache[file_format] = file.getvalue()
        return self._image_cache[file_format]


def format_label(label: str, width: int = 60) -> str:
    """Wrap ``label`` at ``width`` characters, and escape it.

    Matplotlib parses ``$x$`` as math, and omits legend entries that start with an underscore.
    """
    text = textwrap.fill(label, width, max_lines=3, placeholder="…").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def format_tick(value: float, _position: int | None = None) -> str:
    """Format ``value`` with the suffix k or M, for a ``FuncFormatter``."""
    if abs(value) >= 1e6:
        return f"{value / 1e6:g}M"
    if abs(value) >= 1e3:
        return f"{value / 1e3:g}k"
    return f"{value:g}"


def make_figure(height: float, width: float = FIGURE_WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def configure_step_axis(axes: Axes, max_intervals: int = 5) -> None:
    """Set the label, the limit and the ticks of an x-axis that shows env steps."""
    axes.set_xlabel("Environment steps")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(max_intervals, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(format_tick))


def add_legend(figure: Figure, labels: list[str], colors: dict[str, str]) -> None:
    """Add a legend below ``figure``, and increase the figure's height by that of the legend."""
    texts = [format_label(label, width=100) for label in labels]
    column_width = max(map(len, texts)) + 7  # in characters, including the handle
    column_count = max(1, min(len(texts), 4, 105 // column_width))
    row_count = math.ceil(len(texts) / column_count)
    figure.set_figheight(figure.get_figheight() + 0.18 * row_count)
    handles = [Line2D([], [], color=colors[label], linewidth=2) for label in labels]
    figure.legend(handles, texts, loc="outside lower center", ncols=column_count)
