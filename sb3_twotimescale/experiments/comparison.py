"""``compare``: train the missing runs of a study, and write its report."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import loky
from tqdm import tqdm

from sb3_twotimescale.checks import choice, flag, integer
from sb3_twotimescale.experiments.naming import assign_run_names, load_run_names
from sb3_twotimescale.experiments.output_directory import OutputDirectory
from sb3_twotimescale.experiments.pools import DaskPool, LocalPool, Pool
from sb3_twotimescale.experiments.runs import Record, Run, get_software_versions
from sb3_twotimescale.experiments.study import Study, load_study
from sb3_twotimescale.zoo import CLASS_NAMES

FIGURE_FORMATS = ("svg", "png", "pdf")


@dataclass(frozen=True)
class Comparison:
    """The result of ``compare``.

    :param summary: the rows of ``summary.csv``, one for each arm on each env
    :param runs: the rows of ``runs.csv``, one for each run
    :param records: the record of each finished or diverged run, by run name (the ``run`` column of ``runs``)
    :param failed: the error of each run that failed in this call, by run name
    :param report: the path of ``report.html``
    :param aggregate: the rows of ``aggregate.csv``, one for each arm; empty unless arms ran on several envs
    """

    summary: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    records: dict[str, Record]
    failed: dict[str, str]
    report: Path
    aggregate: list[dict[str, Any]]


def compare(
    study: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    workers: int | None = None,
    scheduler: str | None = None,
    wandb: str | None = None,
    figures: str | Sequence[str] = (),
    keep_models: bool = False,
    report_only: bool = False,
    verbose: bool = True,
    **keys: object,
) -> Comparison:
    """Train arms × envs × grid × seeds, and write tables, curves, figures and a report.

    Runs that are stored in ``out`` are reused, unless their resolved settings or their env have changed.
    An invalid study raises a ``ValueError`` before any run starts. A run that fails later is listed in the result
    and does not stop the other runs.

    :param study: a study file, the name of a bundled study, or a mapping with the same keys; none by default
    :param out: the output directory
    :param workers: the maximum number of concurrent runs; by default one for each core, or unlimited on a cluster
    :param scheduler: the address of a Dask scheduler; by default the runs are trained on this machine
    :param wandb: the Weights & Biases project for the runs and a summary; by default nothing is uploaded
    :param figures: figure formats in addition to SVG: ``"png"``, ``"pdf"``; none by default
    :param keep_models: whether to save each trained model under ``models/``; false by default
    :param report_only: whether to skip training and report on the runs stored in ``out``; false by default
    :param verbose: whether to show progress; true by default
    :param keys: study keys, such as ``algos``, ``envs``, ``seeds`` and ``steps``, which override ``study``.
        An algorithm can be a name, a custom class or a fixed policy.
    """
    loaded_study = load_study(study, **keys)
    output_directory = OutputDirectory(Path(out))
    figure_formats = _parse_figure_formats(figures)
    if workers is not None:
        workers = integer("workers", workers, 1)
    keep_models = flag("keep_models", keep_models)

    def log_message(message: str) -> None:
        if verbose:
            tqdm.write(message, file=sys.stderr)

    uploader = None
    if wandb is not None:
        from sb3_twotimescale.experiments.tracking import WandbUploader

        uploader = WandbUploader(wandb, output_directory)

    errors: dict[str, str] = {}
    if report_only:
        loaded_study = load_run_names(loaded_study, output_directory)
        records = _load_stored_records(loaded_study, output_directory, log_message)
        if not records:
            raise ValueError(f"report_only=True, but {output_directory.path} contains no run of this study")
    else:
        run_count = len(loaded_study.runs)
        with closing(_make_pool(scheduler, workers, run_count)) as pool:
            loaded_study, probe_failures = assign_run_names(loaded_study, pool, output_directory, log_message)
            records = _load_stored_records(loaded_study, output_directory, log_message)
            pending_runs = _get_pending_runs(loaded_study, records, output_directory, keep_models)
            pending_count = len(pending_runs)
            run_count = len(loaded_study.runs)  # fingerprints can separate runs with equal requests
            reused_count = run_count - pending_count
            log_message(
                f"{run_count} runs: {reused_count} reused from {output_directory.path}, {pending_count} to train"
            )

            labels = {run.name: cell.label for cell in loaded_study.cells for run in cell.runs}
            results = _train_runs(pool, pending_runs, probe_failures)
            progress = tqdm(results, total=pending_count, unit="run", leave=False, disable=None if verbose else True)
            for count, (run, record) in enumerate(progress, 1):
                output_directory.save_record(run, record)
                description = f"{labels[run.name]} on {run.env}, seed {run.seed}"
                log_message(f"[{count}/{pending_count}] {description}: {_format_outcome(record)}")
                if record.status == "failed":
                    errors[run.name] = record.message
                    continue
                records[run.name] = record
                if uploader:
                    uploader.upload_runs(loaded_study, {run.name: record})

    # Imported here because it loads SciPy and Matplotlib, which the workers do not need.
    from sb3_twotimescale.experiments.outputs import Outputs

    outputs = Outputs(loaded_study, records, errors, _find_model_paths(loaded_study, output_directory))
    archive_directory = output_directory.write_outputs(records, outputs.render_files(figure_formats))
    if archive_directory:
        log_message(f"The previous outputs were moved to {archive_directory}")
    if uploader:
        uploader.upload_runs(loaded_study, records)
        uploader.upload_summary(loaded_study, outputs)
    report_path = output_directory.path / "report.html"
    return Comparison(outputs.summary, outputs.runs, records, errors, report_path, outputs.aggregate)


def _parse_figure_formats(figures: str | Sequence[str]) -> list[str]:
    if isinstance(figures, str):
        figures = [figures]
    formats = [choice("figures", name, FIGURE_FORMATS) for name in ("svg", *figures)]
    return list(dict.fromkeys(formats))


def _make_pool(scheduler: str | None, workers: int | None, run_count: int) -> Pool:
    if scheduler:
        return DaskPool(scheduler, workers)
    return LocalPool(min(workers or loky.cpu_count(), run_count))


def _get_pending_runs(
    study: Study, records: dict[str, Record], output_directory: OutputDirectory, keep_models: bool
) -> list[Run]:
    """Return the runs that have no record and, if ``keep_models`` is true, those that have no saved model."""

    def is_model_missing(run: Run) -> bool:
        is_trained = run.steps > 0 and records[run.name].status == "finished"
        return is_trained and output_directory.find_model_path(run) is None

    runs = [run for run in study.runs if run.name not in records or (keep_models and is_model_missing(run))]
    return [replace(run, keep_model=keep_models) for run in runs]


def _train_runs(pool: Pool, runs: list[Run], probe_failures: dict[str, Record]) -> Iterator[tuple[Run, Record]]:
    """Yield each run with its record. The runs in ``probe_failures`` come first and are not trained."""
    for run in runs:
        if run.name in probe_failures:
            yield run, probe_failures[run.name]
    yield from pool.map("train", [run for run in runs if run.name not in probe_failures])


def _format_outcome(record: Record) -> str:
    if record.score is None:
        last_line = record.message.strip().splitlines()[-1]
        return f"{record.status}. {last_line}"
    if record.steps:
        return f"{record.score:.1f} in {record.seconds:.1f} s of wall time"
    return f"{record.score:.1f}"


def _find_model_paths(study: Study, output_directory: OutputDirectory) -> dict[str, Path]:
    """Return the path of each saved model relative to ``output_directory``, by run name."""
    paths = {run.name: output_directory.find_model_path(run) for run in study.runs}
    return {name: path.relative_to(output_directory.path) for name, path in paths.items() if path}


def _load_stored_records(
    study: Study, output_directory: OutputDirectory, log_message: Callable[[str], None]
) -> dict[str, Record]:
    """Load the stored records of ``study``, and log a message if other package versions produced any of them."""
    records = output_directory.load_records(study.runs)
    two_timescale_run_names = {run.name for run in study.runs if run.algo in CLASS_NAMES}
    changed_packages = {}
    for name, record in records.items():
        for package, version in record.software.items():
            affects_run = package != "sb3-twotimescale" or name in two_timescale_run_names
            if affects_run and version != get_software_versions().get(package):
                changed_packages[name] = package
    if changed_packages:
        package_names = ", ".join(sorted(set(changed_packages.values())))
        log_message(
            f"{len(changed_packages)} stored runs were trained by another version of {package_names}. "
            "To retrain them, use a new output directory."
        )
    return records
