"""Checkpoints from which a pre-empted job goes on with the same command."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_twotimescale.callbacks import folder
from sb3_twotimescale.callbacks.job import Job
from sb3_twotimescale.checks import integer
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm


class ResumableCheckpoint(BaseCallback):
    """Keeps the last few checkpoints of a job, and starts from the newest one that it finds.

    It saves at the start, at an interval, at the end, and on SIGTERM, after which the process exits with status 143.
    The other callbacks and the log files resume too, wherever it stands among the callbacks. Give each job a folder
    of its own: one of another job is refused.

    :param save_path: the job's folder
    :param save_freq: the env steps between two checkpoints, counted over all envs; 100,000 by default
    :param keep: how many checkpoints to keep, besides the final one of each earlier ``learn`` call; 3 by default
    :param allow_pickle: as for ``load_checkpoint``, and False by default. It is needed only for a custom buffer that
        holds more than plain data.
    :param verbose: 1 prints the checkpoint that a job goes on from; 0 by default
    """

    model: TwoTimescaleAlgorithm

    def __init__(
        self,
        save_path: str | os.PathLike[str],
        save_freq: int = 100_000,
        keep: int = 3,
        allow_pickle: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.save_path = Path(save_path)
        self.save_freq, self.keep = integer("save_freq", save_freq, 1), integer("keep", keep, 1)
        self.allow_pickle = allow_pickle
        self._job: Job | None = None
        self._has_finished_call = False

    def checkpoints(self) -> list[Path]:
        """The folder's checkpoints, the newest last."""
        return [file for _, file in folder.numbered(self.save_path)]

    def steps_until_due(self) -> int:
        """The vector steps until the next checkpoint, and at least 1."""
        return self._job.steps_until_due() if self._job else 1

    @contextmanager
    def _supervise(self, callback: BaseCallback) -> Iterator[Job]:
        """Hold the folder and SIGTERM for one ``learn``, and give it a callback to call in the place of its own."""
        job = Job(callback, self, self._has_finished_call)
        with folder.locked(self.save_path), _deferring_sigterm(job):
            self._job = job
            try:
                yield job
            finally:
                self._job = None
                if job.has_started:
                    self._has_finished_call = job.is_finished
                    job.record_exit()

    def _on_training_start(self) -> None:
        if not isinstance(self.model, TwoTimescaleAlgorithm):
            raise ValueError(f"ResumableCheckpoint needs a two-timescale model, not a {type(self.model).__name__}")
        if self._job is None:
            raise ValueError("Give ResumableCheckpoint to `learn` itself, alone or in a list or a `CallbackList`")

    def _on_step(self) -> bool:
        return True  # the job saves once every callback has seen the step


@contextmanager
def _deferring_sigterm(job: Job) -> Iterator[None]:
    """Have SIGTERM only ask the job to end, and pass it on to the script's own handler afterwards."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def ask(number: int, frame: Any) -> None:
        job.terminating = True

    previous = signal.signal(signal.SIGTERM, ask) or signal.SIG_DFL
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        if job.terminating and callable(previous):
            previous(signal.SIGTERM, None)
    if job.terminating:
        raise SystemExit(128 + signal.SIGTERM)
