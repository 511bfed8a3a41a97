"""Sending rows to one W&B run: no faster than W&B advises, and each once when a job resumes."""

import json
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from sb3_twotimescale.callbacks.wandb_runs import STEP_KEY, SUBSTITUTE_SEPARATOR, get_original_id

Row = dict[str, float]

#: A burst and a minute at the steady rate stay under the 1,000 rows a minute that W&B advises.
BURST_ROWS = 300
ROWS_PER_SECOND = 11
#: W&B writes and uploads every 15 seconds, so a killed job loses up to this many rows that it had already logged.
UNSAFE_ROWS = BURST_ROWS + 18 * ROWS_PER_SECOND


class RowSender:
    """Logs rows to ``run``. Each row has its timestep under ``STEP_KEY``.

    Rows that come too fast wait, and a waiting row gives way to a newer one with the same keys. A rare kind of row,
    such as an evaluation, is therefore not crowded out by a frequent one.

    :param run: the W&B run
    """

    def __init__(self, run: Any) -> None:
        self.run = run
        #: The latest rows, which a checkpoint keeps because W&B may not have stored them yet.
        self.recent: deque[Row] = deque(maxlen=UNSAFE_ROWS)
        self._stored_until: tuple[float, set[str]] | None = None  # after a resume: W&B's last timestep, and its keys
        self._waiting: dict[frozenset[str], Row] = {}
        self._allowance, self._counted_at = float(BURST_ROWS), time.monotonic()

    def send(self, row: Row) -> None:
        """Log ``row``, now or when its turn comes."""
        if self._is_stored(row):
            self._remember(row)
            return
        self._waiting.pop(frozenset(row), None)
        self._waiting[frozenset(row)] = row
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._counted_at) * ROWS_PER_SECOND, BURST_ROWS)
        self._counted_at = now
        while self._waiting and self._allowance >= 1:
            self._log(self._waiting.pop(next(iter(self._waiting))))

    def flush(self) -> None:
        """Log the rows that are waiting."""
        while self._waiting:
            self._log(self._waiting.pop(next(iter(self._waiting))))

    def resume(self, recent: list[Row]) -> None:
        """Go on after the last row that W&B has stored, which can lie before or after the checkpoint.

        :param recent: ``recent`` at the checkpoint
        """
        stored = _last_stored_rows(self.run)
        stored = recent if stored is None else stored
        step = max((row[STEP_KEY] for row in stored), default=-1)
        self._stored_until = step, {key for row in stored if row[STEP_KEY] == step for key in row}
        for row in recent:
            (self._remember if self._is_stored(row) else self._log)(row)

    def stop_catching_up(self) -> None:
        """Take every row from now on, since a later ``learn`` may count its timesteps from zero."""
        self._stored_until = None

    def _is_stored(self, row: Row) -> bool:
        if self._stored_until is None:
            return False
        step, keys = self._stored_until
        return row[STEP_KEY] < step or (row[STEP_KEY] == step and row.keys() <= keys)

    def _remember(self, row: Row) -> None:
        if self.recent and row[STEP_KEY] < self.recent[-1][STEP_KEY]:
            self.recent.clear()  # they are from an earlier `learn`
        self.recent.append(row)

    def _log(self, row: Row) -> None:
        self._remember(row)
        self._allowance -= 1
        self.run.log(dict(row))  # the timestep is a column: W&B's `step=` drops a row whose step isn't the highest yet


def _last_stored_rows(run: Any) -> list[Row] | None:
    """The last rows of the run's earlier attempts, from the server and from the files that ``wandb sync`` uploads.

    :return: ``None`` if neither knows of an earlier attempt
    """
    if run.disabled:
        return None
    own = Path(run.dir).parent
    folders = own.parent.glob("*run-*" if run.offline else "offline-run-*")
    stem = f"run-{get_original_id(run)}"
    files = [file for folder in folders if folder != own for file in folder.glob("run-*.wandb")]
    files = [file for file in files if file.stem.partition(SUBSTITUTE_SEPARATOR)[0] == stem]
    rows = [{key: run.summary[key] for key in run.summary.keys()}] if run.resumed else []  # noqa: SIM118
    for file in files:
        command = [sys.executable, "-m", "wandb", "leet", "history", str(file), "--keys", "*", "--last", "20"]
        result = subprocess.run(command, capture_output=True)
        if result.returncode == 0:  # a file that can't be read can't be uploaded either
            rows += json.loads(result.stdout)["rows"]
    return [row for row in rows if row.get(STEP_KEY) is not None] if files or run.resumed else None
