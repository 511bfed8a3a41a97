"""Upload a study to Weights & Biases.

The process that called ``compare`` uploads the records, so the workers need no login and training is not slowed.
"""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from sb3_twotimescale.callbacks.wandb_runs import STEP_KEY, import_wandb, plot_by_timestep, start_run
from sb3_twotimescale.experiments.output_directory import OutputDirectory
from sb3_twotimescale.experiments.runs import Record, Run, compute_digest
from sb3_twotimescale.experiments.study import Study

if TYPE_CHECKING:
    from wandb import Run as WandbRun

    from sb3_twotimescale.experiments.outputs import Outputs

INDEX_FILE_NAME = "wandb.json"
#: A run's rows are uploaded at once. With the log rows, this stays below W&B's recommended 1,000 rows per minute.
MAX_EVALUATION_ROWS = 800
MAX_GROUP_NAME_LENGTH = 128


class WandbUploader:
    """Uploads each run to ``project`` once. An index file in ``output_directory`` lists the uploaded runs."""

    def __init__(self, project: str, output_directory: OutputDirectory) -> None:
        self.wandb = import_wandb()
        self.project = project
        self.output_directory = output_directory
        try:
            self.wandb.Settings(project=project)
        except self.wandb.errors.UsageError as error:
            raise ValueError(str(error)) from None
        self.index = output_directory.read_json(INDEX_FILE_NAME)
        self.uploaded_run_ids = self.index.setdefault(project, {})
        self.is_offline = False

    def upload_runs(self, study: Study, records: Mapping[str, Record]) -> None:
        """Create a W&B run for each of ``records`` that is not uploaded yet, grouped by arm."""
        for cell in study.cells:
            for run in cell.runs:
                key = f"{run.name} {cell.label}"
                if run.name in records and key not in self.uploaded_run_ids:
                    self._upload_run(key, cell.label, run, records[run.name])

    def _upload_run(self, key: str, label: str, run: Run, record: Record) -> None:
        config = record.config | {"arm": label, "env": run.env, "seed": run.seed, "total_timesteps": run.steps}
        with self._open_wandb_run(
            key,
            name=f"{label}, {run.env}, seed {run.seed}",
            group=_make_group_name(label),
            job_type="train",
            config=config,
            may_take_assigned_id=False,
        ) as wandb_run:
            plot_by_timestep(wandb_run)
            for row in _make_history_rows(record):
                wandb_run.log(row)
            outcome = {name: getattr(record, name) for name in ("status", "score", "seconds", "cpu_seconds")}
            wandb_run.summary.update(outcome)

    def upload_summary(self, study: Study, outputs: "Outputs") -> None:
        """Create a W&B run with the summary table, the figures and the report, unless the summary is unchanged.

        Under a sweep agent or with ``WANDB_RUN_ID``, this run receives the assigned id.
        """
        key = f"summary {compute_digest(outputs.summary)}"
        if key in self.uploaded_run_ids:
            return
        with self._open_wandb_run(key, name=f"{study.title}: summary", job_type="summary") as wandb_run:
            columns = list(outputs.summary[0])
            rows = [list(row.values()) for row in outputs.summary]
            data = {
                "summary": self.wandb.Table(columns, rows, allow_mixed_types=True),
                "report": self.wandb.Html(outputs.report, inject=False, data_is_not_path=True),
            }
            for plot in outputs.plots:
                image = Image.open(io.BytesIO(plot.render_image("png")))
                data[f"figures/{plot.name}"] = self.wandb.Image(image)
            for row in outputs.summary:
                data[f"iqm/{row['env']}/{row['arm']}"] = row["iqm"]
            wandb_run.log(data)

    @contextmanager
    def _open_wandb_run(self, key: str, **init_kwargs: Any) -> Iterator["WandbRun"]:
        """Start a W&B run for the block, and then store its id in the index under ``key``."""
        # This process did not train, so its console output and system metrics are irrelevant.
        settings = self.wandb.Settings(quiet=True, console="off", x_disable_stats=True)
        if self.is_offline:
            init_kwargs["mode"] = "offline"  # otherwise each run would wait for the network timeout again
        directory = self.output_directory.path
        with start_run(project=self.project, dir=directory, settings=settings, **init_kwargs) as wandb_run:
            if wandb_run.offline and not self.is_offline:
                self.is_offline = True
                pattern = directory / "wandb" / "offline-run-*"
                warnings.warn(
                    f"This study is logged offline. Upload it later with `wandb sync {pattern}`.", stacklevel=2
                )
            yield wandb_run
            run_id = wandb_run.id
            is_disabled = wandb_run.disabled
        if not is_disabled:
            self.uploaded_run_ids[key] = run_id
            self.output_directory.write_json(INDEX_FILE_NAME, self.index)


def _make_group_name(label: str) -> str:
    """Return ``label``, truncated and followed by its digest if it exceeds ``MAX_GROUP_NAME_LENGTH``."""
    if len(label) <= MAX_GROUP_NAME_LENGTH:
        return label
    suffix = f" {compute_digest(label)}"
    return label[: MAX_GROUP_NAME_LENGTH - len(suffix)] + suffix


def _make_history_rows(record: Record) -> list[dict[str, float]]:
    """Return the log rows and at most ``MAX_EVALUATION_ROWS`` evaluations, including the last one, sorted by step."""
    stride = len(record.evaluations) // MAX_EVALUATION_ROWS + 1
    evaluation_rows = [
        {"step": row["step"], "seconds": row["seconds"], "eval/mean_reward": float(np.mean(row["returns"]))}
        for row in reversed(record.evaluations[::-stride])
    ]
    rows = sorted([*record.logs, *evaluation_rows], key=lambda row: row["step"])
    wandb_keys = {"step": STEP_KEY, "seconds": "time/training_seconds"}
    return [{wandb_keys.get(key, key): value for key, value in row.items()} for row in rows]
