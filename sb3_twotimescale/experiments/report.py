"""The report: a self-contained HTML page without scripts or external resources."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from sb3_twotimescale.experiments.aggregate import Aggregate
from sb3_twotimescale.experiments.plot_utils import Plot
from sb3_twotimescale.experiments.results import EnvResult, compute_overall_improvements
from sb3_twotimescale.experiments.runs import Record
from sb3_twotimescale.experiments.settings_table import SETTINGS_HEADER, make_settings_rows
from sb3_twotimescale.experiments.study import STEP_SIZE_SYMBOLS, Study
from sb3_twotimescale.experiments.tables import (
    format_interval,
    format_score_range,
    make_aggregate_table,
    make_summary_tables,
)
from sb3_twotimescale.zoo import CLASS_NAMES

STYLESHEET = """
body { font: 16px/1.5 Charter, Georgia, serif; color: #1b1b1b; background: #fff; max-width: 56rem;
       margin: 2.5rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.8rem; line-height: 1.2; margin-bottom: .4rem }
h2 { font-size: 1.25rem; margin-top: 2.6rem; break-after: avoid }
.table { overflow-x: auto; margin: 1.2rem 0 }
table { border-collapse: collapse; width: 100%; font-size: .88rem; border-block: 1.5px solid }
thead { border-bottom: .75px solid }
th, td { padding: .25rem .55rem; text-align: left; vertical-align: top }
th { vertical-align: bottom }
.numbers :is(td, th):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums }
.numbers td:not(:first-child) { white-space: nowrap }
.text tbody tr + tr { border-top: .5px solid #ccc }
figure { margin: 1.8rem 0; break-inside: avoid }
img { display: block; margin: 0 auto .4rem; max-width: 100% }
caption, figcaption { font-size: .88rem; text-align: left; color: #333 }
caption { margin-bottom: .4rem }
.notice { border-left: 3px solid #d55e00; padding-left: .8rem }
"""
#: A string, or a pair of a bold line and a regular line.
TableCell = str | tuple[str, str]


class _HtmlBuilder:
    """Accumulates the elements of the page, and escapes their text."""

    def __init__(self) -> None:
        self.elements: list[str] = []
        self.table_count = 0
        self.figure_count = 0

    def add_element(self, tag: str, text: str, css_class: str = "") -> None:
        attributes = f' class="{css_class}"' if css_class else ""
        self.elements.append(f"<{tag}{attributes}>{escape(text)}</{tag}>")

    def add_table(
        self, caption: str, header: Sequence[str], rows: Iterable[Sequence[TableCell]], css_class: str = "numbers"
    ) -> None:
        self.table_count += 1
        body = "".join(_render_row("td", row) for row in rows)
        self.elements.append(
            f'<div class="table"><table class="{css_class}">'
            f"<caption><b>Table {self.table_count}.</b> {escape(caption)}</caption>"
            f"<thead>{_render_row('th', header)}</thead>"
            f"<tbody>{body}</tbody></table></div>"
        )

    def add_figures(self, plots: Iterable[Plot]) -> None:
        for plot in plots:
            self.figure_count += 1
            pixel_width = plot.figure.get_figwidth() * 120
            encoded_image = b64encode(plot.render_image("svg")).decode()
            self.elements.append(
                f'<figure><img alt="{escape(plot.name)}" width="{pixel_width:.0f}" '
                f'src="data:image/svg+xml;base64,{encoded_image}">'
                f"<figcaption><b>Figure {self.figure_count}.</b> {escape(plot.caption)}</figcaption></figure>"
            )

    def render_page(self, title: str) -> str:
        body = "\n".join(self.elements)
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(title)}</title><style>{STYLESHEET}</style></head>\n"
            f"<body>\n{body}\n</body></html>\n"
        )


def _render_row(tag: str, cells: Sequence[TableCell]) -> str:
    elements = []
    for cell in cells:
        content = escape(cell) if isinstance(cell, str) else f"<b>{escape(cell[0])}</b><br>{escape(cell[1])}"
        elements.append(f"<{tag}>{content}</{tag}>")
    return f"<tr>{''.join(elements)}</tr>"


def render_report(
    study: Study,
    results: list[EnvResult],
    aggregate: Aggregate | None,
    summary_rows: list[dict[str, Any]],
    run_rows: list[dict[str, Any]],
    plots: list[Plot],
) -> str:
    """Return the HTML of the report.

    :param summary_rows: the rows of ``summary.csv``
    :param run_rows: the rows of ``runs.csv``
    """
    records = [record for result in results for arm in result.arms for record in arm.records]
    page = _HtmlBuilder()
    _add_introduction(page, study)
    missing_count = sum(row["missing"] for row in summary_rows)
    if missing_count:
        notice = f"Incomplete: {missing_count} of {len(run_rows)} runs failed or have not run, and are left out."
        page.add_element("p", notice, css_class="notice")
    if not all(record.warmed_up for record in records):
        notice = "Some runs are from version 0.1.0, whose times can include start-up and compilation."
        page.add_element("p", notice, css_class="notice")

    _add_aggregate_section(page, results, aggregate, plots)
    tables = make_summary_tables(summary_rows)
    for result in results:
        table = tables[result.env]
        rows = [[arm.cell.title, *row[1:]] for arm, row in zip(result.arms, table.rows, strict=True)]
        page.add_element("h2", result.env)
        page.add_table(_make_env_caption(result), table.header, rows)
        page.add_figures(plot for plot in plots if plot.env == result.env)
    _add_unfinished_runs_section(page, run_rows)
    _add_settings_section(page, results, records)
    return page.render_page(study.title)


def _add_introduction(page: _HtmlBuilder, study: Study) -> None:
    seeds = [run.seed for run in study.cells[0].runs]
    interval_note = ", which run too narrow with fewer than ten" if len(seeds) < 10 else ""
    page.add_element("h1", study.title)
    page.add_element(
        "p",
        f"Each arm ran with {_format_seeds(seeds)}, one thread a run. A run's score is "
        "its mean return in a final evaluation on a separately seeded environment. IQM is the interquartile mean of "
        f"the scores. Brackets hold 95% percentile bootstrap intervals over seeds{interval_note}.",
    )
    grid_keys = {key for cell in study.cells if cell.runs[0].algo in CLASS_NAMES for key in cell.point}
    if not grid_keys.isdisjoint(STEP_SIZE_SYMBOLS):
        page.add_element(
            "p", "α is the slow step size and β the fast one; α₀ and β₀ are the first steps of their power laws."
        )


def _add_aggregate_section(
    page: _HtmlBuilder, results: list[EnvResult], aggregate: Aggregate | None, plots: list[Plot]
) -> None:
    improvements = compute_overall_improvements(results)
    if aggregate or improvements:
        page.add_element("h2", "Over all environments")
    if aggregate:
        table = make_aggregate_table(aggregate.make_rows())
        rows = [[arm.title, *row[1:]] for arm, row in zip(aggregate.arms, table.rows, strict=True)]
        page.add_table(_make_aggregate_caption(aggregate), table.header, rows)
        page.add_figures(plot for plot in plots if plot.env is None)
    if improvements:
        rows = [
            [arm_title, baseline_title, str(env_count), format_interval(*probability, decimals=2)]
            for arm_title, baseline_title, env_count, probability in improvements
        ]
        caption = "The probability that a run of the arm beats a run of the baseline, averaged over environments."
        page.add_table(caption, ["Arm", "Baseline", "Environments", "P(improvement)"], rows)


def _add_unfinished_runs_section(page: _HtmlBuilder, run_rows: list[dict[str, Any]]) -> None:
    columns = ("env", "arm", "seed", "status", "message")
    rows = [[str(row[column]) for column in columns] for row in run_rows if row["status"] in ("diverged", "failed")]
    if rows:
        page.add_element("h2", "Runs that did not finish")
        header = ["Environment", "Arm", "Seed", "Status", "Reason"]
        page.add_table("Diverged and failed runs.", header, rows, css_class="text")


def _add_settings_section(page: _HtmlBuilder, results: list[EnvResult], records: list[Record]) -> None:
    page.add_element("h2", "Settings")
    caption = "What the study gave each arm, in bold, and the values that its other settings took."
    page.add_table(caption, SETTINGS_HEADER, make_settings_rows(results), css_class="text")
    versions = {item for record in records for item in record.software.items()}
    if versions:
        version_list = ", ".join(f"{package} {version}" for package, version in sorted(versions))
        page.add_element("p", f"Trained with {version_list}.")


def _format_seeds(seeds: list[int]) -> str:
    """Return, for example, ``5 seeds (0 to 4)`` or ``2 seeds (8, 10)``."""
    noun = "seed" if len(seeds) == 1 else "seeds"
    is_range = len(seeds) > 2 and seeds == list(range(seeds[0], seeds[0] + len(seeds)))
    values = f"{seeds[0]} to {seeds[-1]}" if is_range else ", ".join(map(str, seeds))
    return f"{len(seeds)} {noun} ({values})"


def _make_aggregate_caption(aggregate: Aggregate) -> str:
    ranges = "; ".join(
        f"{format_score_range(low, high)} on {env_id}" for env_id, (low, high) in aggregate.score_ranges.items()
    )
    caption = f"Final scores, with each environment weighted equally. The scale from 0 to 1 stands for {ranges}."
    if aggregate.excluded_titles:
        caption += f" Left out, since they lack one of these environments: {'; '.join(aggregate.excluded_titles)}."
    return caption


def _make_env_caption(result: EnvResult) -> str:
    caption = (
        "Final scores, the IQM of the training return over the last fifth of the steps, and the median wall and CPU "
        "time of training, without start-up and evaluations."
    )
    if result.improvements:
        caption += f" P(improvement) is the probability that a run beats a run of {result.baseline.cell.title}."
    if result.target is not None:
        caption += f" The target is reached at the first evaluation with a mean of {result.target:g} or more."
    if any(arm.diverged_count for arm in result.arms) and any(arm.finished_records for arm in result.arms):
        caption += f" A diverged run scores {result.baseline.diverged_score:g}, the lowest return of any episode here."
    return caption
