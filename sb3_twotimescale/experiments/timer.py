"""A pausable timer for the training time of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event


class TrainingTimer(event.Listener):
    """Measures the wall time and the CPU time since ``reset``, excluding pauses."""

    def __init__(self) -> None:
        self._pause_depth = 0
        self.reset()

    def reset(self) -> None:
        """Set the elapsed times to zero."""
        self._wall_start = time.perf_counter()
        self._cpu_start = time.process_time()

    def get_wall_seconds(self) -> float:
        return round(time.perf_counter() - self._wall_start, 4)

    def get_cpu_seconds(self) -> float:
        return round(time.process_time() - self._cpu_start, 4)

    @contextmanager
    def exclude_block(self) -> Iterator[None]:
        """Pause the timer for the duration of the block."""
        self.on_start(None)
        try:
            yield
        finally:
            self.on_end(None)

    @contextmanager
    def exclude_compilation(self) -> Iterator[None]:
        """Within the block, pause the timer whenever numba compiles a kernel or loads one from its cache."""
        with event.install_listener("numba:compiler_lock", self):
            yield

    def on_start(self, _: event.Event | None) -> None:
        """Begin a pause. Pauses can be nested."""
        if self._pause_depth == 0:
            self._wall_pause_start = time.perf_counter()
            self._cpu_pause_start = time.process_time()
        self._pause_depth += 1

    def on_end(self, _: event.Event | None) -> None:
        """End a pause."""
        self._pause_depth -= 1
        if self._pause_depth == 0:
            self._wall_start += time.perf_counter() - self._wall_pause_start
            self._cpu_start += time.process_time() - self._cpu_pause_start
