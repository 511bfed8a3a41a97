"""The tasks of a worker. Each takes a run and returns a record, which also reports any exception."""

import threading
import traceback
from collections.abc import Callable

import torch as th
from threadpoolctl import threadpool_limits

from sb3_twotimescale.checks import DivergenceError
from sb3_twotimescale.experiments.inspection import inspect_arm, inspect_env
from sb3_twotimescale.experiments.runs import Record, Run, get_software_versions
from sb3_twotimescale.experiments.training import train_and_evaluate

# SB3 uses the global random generators, so concurrent runs on the threads of one Dask worker would affect each other.
_TASK_LOCK = threading.Lock()


def check_arm(run: Run) -> Record:
    """Build the env and the model of ``run`` without training. An error is reported in one line."""
    return _run_task(inspect_arm, run, _format_single_line)


def probe_env(run: Run) -> Record:
    """Compute the digests of the env of ``run``."""
    return _run_task(inspect_env, run, _format_traceback)


def train(run: Run) -> Record:
    """Train and evaluate ``run``."""
    return _run_task(train_and_evaluate, run, _format_traceback)


def _format_single_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or repr(error)


def _format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _run_task(task: Callable[[Run, Record], None], run: Run, format_error: Callable[[BaseException], str]) -> Record:
    record = Record(software=get_software_versions())
    with _TASK_LOCK, threadpool_limits(1):
        th.set_num_threads(1)
        try:
            task(run, record)
        except DivergenceError as error:
            record.status = "diverged"
            record.message = str(error)
        except Exception as error:
            record.status = "failed"
            record.message = format_error(error)
        except BaseException as error:  # otherwise an env that calls `sys.exit()` would terminate the study
            exit_error = RuntimeError(f"The env or the arm tried to terminate the process with {error!r}.")
            exit_error.__cause__ = error
            record.status = "failed"
            record.message = format_error(exit_error)
    return record
