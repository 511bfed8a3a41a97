"""The tables, the figures and the report of a study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_twotimescale.experiments.aggregate import compute_aggregate
from sb3_twotimescale.experiments.latex import render_latex_table
from sb3_twotimescale.experiments.output_directory import to_csv
from sb3_twotimescale.experiments.parsing import format_value
from sb3_twotimescale.experiments.plots import draw_plots
from sb3_twotimescale.experiments.report import render_report
from sb3_twotimescale.experiments.results import EnvResult, group_records
from sb3_twotimescale.experiments.runs import Record, Run
from sb3_twotimescale.experiments.study import Cell, Study


class Outputs:
    """Computes the tables, the figures and the report of ``study``.

    :param records: the records of the finished and diverged runs, by run name
    :param errors: the errors of the failed runs, by run name
    :param model_paths: the paths of the saved models relative to the output directory, by run name
    """

    def __init__(
        self, study: Study, records: Mapping[str, Record], errors: Mapping[str, str], model_paths: Mapping[str, Path]
    ) -> None:
        results = group_records(study, records)
        aggregate = compute_aggregate(results, study.score_ranges)
        self.aggregate = aggregate.make_rows() if aggregate else []
        self.summary = _make_summary_rows(study, results)
        self.runs = [
            _make_run_row(cell, run, records.get(run.name), errors.get(run.name), model_paths.get(run.name))
            for cell in study.cells
            for run in cell.runs
        ]
        self.plots = draw_plots(results, aggregate, study.band)
        self.report = render_report(study, results, aggregate, self.summary, self.runs, self.plots)

    def render_files(self, figure_formats: Sequence[str]) -> dict[str, bytes]:
        """Return the content of each output file, by its path relative to the output directory."""
        files = {}
        tables = {"summary.csv": self.summary, "runs.csv": self.runs, "aggregate.csv": self.aggregate}
        for file_name, rows in tables.items():
            if rows:
                files[file_name] = to_csv(list(rows[0]), [row.values() for row in rows])
        files["summary.tex"] = render_latex_table(self.summary, self.aggregate).encode()
        for plot in self.plots:
            for file_format in figure_formats:
                files[f"figures/{plot.name}.{file_format}"] = plot.render_image(file_format)
        files["report.html"] = self.report.encode()
        return files


def _make_summary_rows(study: Study, results: list[EnvResult]) -> list[dict[str, Any]]:
    """Return the rows of ``summary.csv``, with a column for each grid key of any arm."""
    rows = [row for result in results for row in result.make_summary_rows()]
    grid_keys = dict.fromkeys(key for cell in study.cells for key in cell.point)
    for row, cell in zip(rows, study.cells, strict=True):
        for key in grid_keys:
            value = cell.point.get(key)
            row[f"grid.{key}"] = format_value(value) if isinstance(value, dict | list) else value
    return rows


def _make_run_row(
    cell: Cell, run: Run, record: Record | None, error: str | None, model_path: Path | None
) -> dict[str, Any]:
    if record is not None:
        status = record.status
        message = record.message
    else:
        status = "not run" if error is None else "failed"
        message = error or ""
    return {
        "env": run.env,
        "arm": cell.label,
        "algo": run.algo,
        "seed": run.seed,
        "status": status,
        **{name: getattr(record, name, None) for name in ("score", "steps", "seconds", "cpu_seconds")},
        "run": run.name,
        "message": message.strip().rpartition("\n")[2],
        "model": model_path.as_posix() if model_path else None,
    }
