"""Format the summary as text tables, for the report, LaTeX and the terminal."""

import math
from typing import Any, NamedTuple

_TO_ASCII = str.maketrans("−–", "--")


class Table(NamedTuple):
    """The column names and the formatted cells of a table."""

    header: list[str]
    rows: list[list[str]]


def _format_number(value: float | None, decimals: int) -> str:
    if value is None or math.isnan(value):
        return "–"
    return f"{value:,.{decimals}f}".replace("-", "−")


def _choose_decimals(values: list[float | None]) -> int:
    """Return the number of decimals, from 1 to 8, that gives the largest of ``values`` three significant digits."""
    largest = max((abs(value) for value in values if value), default=1)
    decimals = 2 - math.floor(math.log10(largest))
    return min(max(decimals, 1), 8)


def format_interval(value: float | None, low: float | None, high: float | None, decimals: int) -> str:
    """Return ``value [low, high]``, or only ``value`` if the bounds are unknown."""
    text = _format_number(value, decimals)
    if low is None or math.isnan(low):
        return text
    return f"{text} [{_format_number(low, decimals)}, {_format_number(high, decimals)}]"


def format_score_range(low: float, high: float) -> str:
    """Return ``low to high``."""
    decimals = _choose_decimals([low, high])
    return f"{_format_number(low, decimals)} to {_format_number(high, decimals)}"


def make_summary_tables(summary_rows: list[dict[str, Any]]) -> dict[str, Table]:
    """Format the rows of ``summary.csv`` as one table for each env id."""
    rows_by_env: dict[str, list[dict[str, Any]]] = {}
    for row in summary_rows:
        rows_by_env.setdefault(row["env"], []).append(row)
    return {env_id: _make_env_table(rows) for env_id, rows in rows_by_env.items()}


def _make_env_table(rows: list[dict[str, Any]]) -> Table:
    """Format the summary rows of one env. The improvement and target columns appear only if they have values."""
    score_decimals = _choose_decimals([row["iqm"] for row in rows])
    times = [row[key] for row in rows for key in ("seconds", "seconds_to_target") if row[key]]
    time_decimals = 2 if any(seconds < 1 for seconds in times) else 1
    has_improvements = any(row["improves"] is not None for row in rows)

    formatted_rows = []
    for row in rows:
        record_count = row["finished"] + row["diverged"]
        notes = [f"{row[status]} {status}" for status in ("diverged", "missing") if row[status]]
        cells = {
            "Arm": row["arm"],
            "Steps": f"{row['steps']:,}",
            "Runs": f"{record_count + row['missing']} ({', '.join(notes)})" if notes else str(record_count),
            "Final IQM": format_interval(row["iqm"], row["iqm_low"], row["iqm_high"], score_decimals),
            "Training": _format_number(row["training_iqm"], score_decimals),
            "Wall (s)": _format_number(row["seconds"], time_decimals),
            "CPU (s)": _format_number(row["cpu_seconds"], time_decimals),
        }
        if has_improvements:
            probability = format_interval(row["improves"], row["improves_low"], row["improves_high"], decimals=2)
            cells["P(improvement)"] = "baseline" if row["arm"] == row["baseline"] else probability
        if row["target"] is not None:
            cells["Reached"] = f"{row['reached'] or 0}/{record_count}"
            cells["Wall to target (s)"] = _format_number(row["seconds_to_target"], time_decimals)
        formatted_rows.append(cells)
    return Table(list(formatted_rows[0]), [list(cells.values()) for cells in formatted_rows])


def make_aggregate_table(aggregate_rows: list[dict[str, Any]]) -> Table:
    """Format the rows of ``aggregate.csv``."""
    rows = [
        [row["arm"], str(row["runs"]), format_interval(row["iqm"], row["iqm_low"], row["iqm_high"], decimals=2)]
        for row in aggregate_rows
    ]
    return Table(["Arm", "Runs", "Normalised IQM"], rows)


def print_summary(summary_rows: list[dict[str, Any]], aggregate_rows: list[dict[str, Any]]) -> None:
    """Print an aligned table for each env, and one for the aggregate if there is one."""
    for env_id, table in make_summary_tables(summary_rows).items():
        _print_table(env_id, table)
    if aggregate_rows:
        _print_table(f"Over {aggregate_rows[0]['envs']} envs", make_aggregate_table(aggregate_rows))


def _print_table(heading: str, table: Table) -> None:
    lines = [[heading, *table.header[1:]]]
    for label, *cells in table.rows:
        lines.append([label, *(cell.translate(_TO_ASCII) for cell in cells)])
    label_width, *cell_widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for label, *cells in lines:
        aligned_cells = [cell.rjust(width) for cell, width in zip(cells, cell_widths, strict=True)]
        print(label.ljust(label_width), *aligned_cells, sep="  ")
    print()
