"""Worker pools: local processes or a Dask cluster. Workers receive runs and return records."""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from importlib import import_module
from typing import TYPE_CHECKING, Literal, Protocol

import loky

from sb3_twotimescale.experiments.runs import Record, Run

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

_TASKS_MODULE = "sb3_twotimescale.experiments.tasks"
#: The name of a function in ``_TASKS_MODULE``. Tasks are passed by name because that module imports torch.
TaskName = Literal["check_arm", "probe_env", "train"]

_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "2e9",  # by default, loky treats the first compilation as a memory leak
}


class Pool(Protocol):
    """Workers that are reused until ``close``, because importing torch takes seconds."""

    def map(self, task_name: TaskName, runs: list[Run]) -> Iterator[tuple[Run, Record]]:
        """Execute the task for each of ``runs``, and yield each run with its record in order of completion."""

    def close(self) -> None:
        """Cancel the tasks that are still running."""


def _execute_task(task_name: TaskName, run: Run, env_spec: "EnvSpec | None") -> Record:
    if env_spec is not None:
        import_module("gymnasium").registry[run.env] = env_spec
    task = getattr(import_module(_TASKS_MODULE), task_name)
    record = task(run)
    gc.collect()  # a model, its buffer and its envs form reference cycles, which would accumulate over runs
    return record


def _get_env_spec(run: Run) -> "EnvSpec | None":
    """Return the env's registration in this process, so that workers can build the envs that a script registered."""
    gym = sys.modules.get("gymnasium")
    return gym.registry.get(run.env) if gym else None


def _initialize_worker(parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent also receives SIGINT, and terminates its workers
    if os.getppid() == parent_pid:  # false in a Windows venv, where the direct parent is a launcher
        threading.Thread(target=exit_with_parent, daemon=True).start()
    import_module(_TASKS_MODULE)
    gc.freeze()  # excludes the objects that torch and numba created on import from later collections


class LocalPool:
    """Processes on this machine. Each has a separate executor, so that a crash fails only one run.

    :param worker_count: the number of processes
    """

    def __init__(self, worker_count: int) -> None:
        self.executors = [self._start_executor() for _ in range(worker_count)]

    @staticmethod
    def _start_executor() -> loky.ProcessPoolExecutor:
        executor = loky.ProcessPoolExecutor(
            max_workers=1, initializer=_initialize_worker, initargs=(os.getpid(),), env=dict(_WORKER_ENVIRONMENT)
        )
        executor.submit(int)  # a no-op that starts the process now, so that the workers import in parallel
        return executor

    def map(self, task_name: TaskName, runs: list[Run]) -> Iterator[tuple[Run, Record]]:
        pending_runs = deque(runs)
        active_futures: dict[Future[Record], tuple[int, Run]] = {}

        def submit_next_run(worker_index: int) -> None:
            if not pending_runs:
                return
            run = pending_runs.popleft()
            arguments = (task_name, run, _get_env_spec(run))
            try:
                future = self.executors[worker_index].submit(_execute_task, *arguments)
            except loky.BrokenProcessPool:
                self.executors[worker_index] = self._start_executor()
                future = self.executors[worker_index].submit(_execute_task, *arguments)
            active_futures[future] = (worker_index, run)

        for worker_index in range(len(self.executors)):
            submit_next_run(worker_index)
        while active_futures:
            for future in wait(active_futures, return_when=FIRST_COMPLETED).done:
                worker_index, run = active_futures.pop(future)
                record = _get_record(future)
                submit_next_run(worker_index)
                yield run, record

    def close(self) -> None:
        for executor in self.executors:
            executor.shutdown(kill_workers=True)


class DaskPool:
    """The workers of a running Dask scheduler, which reassigns the runs of a worker that dies.

    :param address: the scheduler's address
    :param max_concurrent_runs: the maximum number of submitted runs, or ``None`` for no limit
    """

    def __init__(self, address: str, max_concurrent_runs: int | None) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise ValueError(f"scheduler={address!r} requires Dask. Install the `dask` extra.") from None
        self.client = Client(address, set_as_default=False)
        self.max_concurrent_runs = max_concurrent_runs
        thread_counts = self.client.nthreads().values()
        if not thread_counts:
            warnings.warn(f"The scheduler at {address} has no workers yet. Waiting for one.", stacklevel=2)
        elif max(thread_counts) > 1:
            warnings.warn(
                f"A Dask worker has {max(thread_counts)} threads, but trains one run at a time. "
                "Start the workers with `--nthreads 1 --nworkers N`.",
                stacklevel=2,
            )

    def map(self, task_name: TaskName, runs: list[Run]) -> Iterator[tuple[Run, Record]]:
        from distributed import as_completed

        max_concurrent_runs = self.max_concurrent_runs or len(runs)
        pending_runs = deque(runs)
        active_runs: dict[Hashable, Run] = {}
        completed_futures = as_completed(loop=self.client.loop)
        while pending_runs or active_runs:
            while pending_runs and len(active_runs) < max_concurrent_runs:
                run = pending_runs.popleft()
                future = self.client.submit(_execute_task, task_name, run, _get_env_spec(run), pure=False)
                active_runs[future.key] = run
                completed_futures.add(future)
            future = next(completed_futures)
            yield active_runs.pop(future.key), _get_record(future)

    def close(self) -> None:
        self.client.close()


def _get_record(future: Future[Record]) -> Record:
    """Return the result of ``future``, or a failure record if it raised an exception."""
    try:
        return future.result()
    except (Exception, SystemExit) as error:
        # The last line of the remote traceback names, for example, the object that could not be unpickled.
        cause = str(error.__cause__ or "").strip("\"'\n").rpartition("\n")[2]
        message = f"The worker returned no result. {type(error).__name__}: {error} {cause}"
        return Record("failed", " ".join(message.split()))
