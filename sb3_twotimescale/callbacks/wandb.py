"""Logging to Weights & Biases straight from SB3's logger."""

import inspect
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from sb3_twotimescale.callbacks.model_info import model_config, save_with_statistics
from sb3_twotimescale.callbacks.wandb_rows import RowSender
from sb3_twotimescale.callbacks.wandb_runs import STEP_KEY, get_original_id, import_wandb, plot_by_timestep, start_run
from sb3_twotimescale.checks import refuse_unknown

#: By id, the runs that callbacks have started and not finished. A ``learn`` that raises leaves its run here.
_open_runs: dict[str, Any] = {}


class WandbCallback(BaseCallback):
    """Send what SB3's logger writes to a W&B run, with the timestep as the axis and the model's settings as the config.

    It joins a run that you started and leaves it open. Otherwise it starts one for each ``learn`` and finishes it;
    inside a ``with`` block, one run spans all calls of ``learn``. A job that resumes from a checkpoint goes on in the
    run that it had.

    :param project: the project of a new run; by default W&B chooses it
    :param run: the run to log to; by default ``wandb.run``, unless ``project`` or ``init_kwargs`` ask for a new one
    :param config: more entries for the run's config; none by default
    :param save_model: upload the model as an artifact when ``learn`` ends; false by default
    :param verbose: as for any SB3 callback, 0 by default. This one prints nothing.
    :param init_kwargs: more arguments of ``wandb.init``, such as ``name``, ``group``, ``tags`` or ``mode``
    """

    needs_steps = False  # our models then keep the loop that they have without callbacks

    def __init__(
        self,
        project: str | None = None,
        *,
        run: Any = None,
        config: Mapping[str, Any] | None = None,
        save_model: bool = False,
        verbose: int = 0,
        **init_kwargs: Any,
    ):
        super().__init__(verbose)
        self._wandb = import_wandb()
        refuse_unknown(init_kwargs, [*inspect.signature(self._wandb.init).parameters, "save_model"], "argument")
        self._init_kwargs = init_kwargs if project is None else {"project": project, **init_kwargs}
        if run is not None and self._init_kwargs:
            raise ValueError(f"`{next(iter(self._init_kwargs))}` is for a new run, but `run` was given too")
        self.config, self.save_model = dict(config or {}), save_model
        #: The run being logged to, or the last one.
        self.run: Any = run
        self._given_run = run
        self._owns_run = self._held_open = False
        self._writer: _Writer | None = None
        self._rows: RowSender | None = None
        self._restored: dict[str, Any] | None = None

    def get_checkpoint_state(self) -> dict[str, Any]:
        """The run's id and its latest rows, as plain data for a checkpoint."""
        if self._restored or self._rows is None:
            return self._restored or {}
        self._rows.flush()
        return {"run_id": get_original_id(self.run), "recent_rows": list(self._rows.recent)}

    def set_checkpoint_state(self, state: Mapping[str, Any]) -> None:
        """Have the next ``learn`` go on in the run of a checkpoint, with only the rows that this run still lacks.

        :param state: what ``get_checkpoint_state`` returned
        """
        self._restored = dict(state) or None

    def __enter__(self) -> "WandbCallback":
        self._held_open = True
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._held_open = False
        self._detach()
        self._finish(failed=error_type is not None)

    def _on_training_start(self) -> None:
        self._detach()
        if not self._held_open:
            self._finish(failed=True)  # still open only if the last `learn` raised
        restored, self._restored = self._restored, None
        if not self._owns_run:
            self._join_or_start(restored["run_id"] if restored else None)
        plot_by_timestep(self.run)
        if self._rows is None or self._rows.run is not self.run:
            self._rows = RowSender(self.run)
        self._rows.stop_catching_up()
        if restored and restored["run_id"] == get_original_id(self.run):
            self._rows.resume(restored["recent_rows"])
        elif restored and not self.run.disabled:
            warnings.warn(
                f"This job began in the W&B run {restored['run_id']}, but goes on in {self.run.id}, which the script "
                f"chose. To keep one run, let the callback start it, or give `wandb.init` a fixed `id` and "
                f'`resume="allow"`.',
                stacklevel=2,
            )
        budget = {key: self.locals[key] for key in ("total_timesteps",) if key in self.locals}
        self.run.config.setdefaults(model_config(self.model) | budget | self.config)
        self._writer = _Writer(self._rows, self.model)
        self._formats = self.logger.output_formats
        self._formats[:] = [*(old for old in self._formats if not _is_stale(old)), self._writer]

    def _join_or_start(self, resumed_id: str | None) -> None:
        current = self._wandb.run
        users_run = None if self._init_kwargs or current in _open_runs.values() else current
        if joined := self._given_run or users_run:
            self.run = joined
            return
        init_kwargs = self._init_kwargs
        if resumed_id and init_kwargs.get("id") in (None, resumed_id):
            init_kwargs = init_kwargs | {"id": resumed_id, "resume": "allow"}
            for run in list(_open_runs.values()):
                if get_original_id(run) == resumed_id:  # the job was interrupted in this process
                    _open_runs.pop(run.id).finish(exit_code=1)
        self.run, self._owns_run = start_run(**init_kwargs), True
        _open_runs[self.run.id] = self.run

    def update_locals(self, locals_: dict[str, Any]) -> None:
        """Skip the copy that SB3 makes at every step. Nothing here reads it."""

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self._writer is None:
            return  # the zoo ends its first callback twice
        # The tabular learner reports its last step by itself, and another model may just have done so.
        is_new = scalars(self.logger.name_to_value).items() - self._writer.last_row.items()
        reported = self._writer.last_step == self.model.num_timesteps and not is_new
        if hasattr(self.model, "dump_logs") and not reported:
            self.model.dump_logs()
        self._detach()
        if self._rows and not (self._held_open and self._owns_run):
            self._rows.flush()
        if self.save_model:
            self._upload_model()
        if not self._held_open:
            self._finish(failed=False)

    def _detach(self) -> None:
        if self._writer is not None and self._writer in self._formats:
            self._formats.remove(self._writer)
        self._writer = None

    def _finish(self, failed: bool) -> None:
        if self._owns_run and self.run in _open_runs.values():  # else a resumed job has taken it over
            if self._rows:
                self._rows.flush()
            _open_runs.pop(self.run.id).finish(exit_code=int(failed))
        self._owns_run = False

    def _upload_model(self) -> None:
        name = re.sub(r"[^\w.-]", "-", f"{type(self.model).__name__}-{self.run.id}", flags=re.ASCII)
        artifact = self._wandb.Artifact(name, type="model", metadata={STEP_KEY: self.model.num_timesteps})
        with tempfile.TemporaryDirectory() as folder:
            save_with_statistics(self.model, Path(folder))
            artifact.add_dir(folder)  # copies the files
        self.run.log_artifact(artifact)


class _Writer(KVWriter):
    """One W&B row for each dump of the logger during one ``learn``."""

    def __init__(self, rows: RowSender, model: Any) -> None:
        self.rows, self.model, self.started = rows, model, getattr(model, "start_time", None)
        self.last_step: int | None = None
        self.last_row: dict[str, Any] = {}

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = scalars({key: value for key, value in key_values.items() if "wandb" not in key_excluded.get(key, ())})
        if row and not _is_stale(self):
            step = int(step or self.model.num_timesteps)
            self.rows.send({**row, STEP_KEY: step})
            if "time/fps" in row:  # the model's own dump, and not a callback's
                self.last_step, self.last_row = step, row

    def close(self) -> None:
        pass


def _is_stale(writer: KVWriter) -> bool:
    """A ``learn`` that raises leaves its writer in a custom logger, where it must not log the next one."""
    return isinstance(writer, _Writer) and writer.started != getattr(writer.model, "start_time", None)


def scalars(values: Mapping[str, Any]) -> dict[str, float]:
    """The single numbers among a logger's values, as Python's own."""
    row = {}
    for key, value in values.items():
        if getattr(value, "ndim", None) == 0:  # from NumPy or torch
            value = value.item()
        if isinstance(value, (int, float)):
            row[key] = value
    return row
