"""The episode records and the CSV file of SB3's ``Monitor``, for episodes that are reported in batches."""

import os
import time
from array import array
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter


class EpisodeHistory:
    """All finished episodes of a ``CompiledVecEnv``, oldest first.

    :param monitor_dir: the directory for ``monitor.csv``, or None for no file
    :param env_id: the env id in the file's header
    """

    def __init__(self, monitor_dir: str | os.PathLike | None, env_id: str | None) -> None:
        self._rows = array("d")  # the flattened rows of `Batch.log`
        self._times = array("d")
        # Checkpoints store the next two attributes by name.
        self._start = time.time()
        self._latest = 0.0  # a lower bound for the next episode's time, in seconds since `_start`
        self._writer = None
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._start, "env_id": str(env_id)}
            self._writer = ResultsWriter(os.path.join(monitor_dir, Monitor.EXT), header)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}  # a copy does not write to the monitor file

    def __len__(self) -> int:
        return len(self._times)

    def mark_time(self) -> None:
        """Use the current time as the lower bound for the times of later episodes."""
        self._latest = max(self._latest, time.time() - self._start)

    def add(self, rows: np.ndarray) -> list[dict[str, float]]:
        """Append ``rows`` of the kernel's log, and return them as ``Monitor`` records.

        The kernel does not read the clock, so the times are evenly spaced since the last call. They must be distinct,
        because SB3's ``load_results`` sorts by time.
        """
        previous_us = int(self._latest * 1e6)
        current_us = int((time.time() - self._start) * 1e6)
        interval_us = max(1, (current_us - previous_us) // len(rows))
        times = [(previous_us + interval_us * count) / 1e6 for count in range(1, len(rows) + 1)]
        self._latest = times[-1] + 5e-7
        self._rows.frombytes(rows.tobytes())
        self._times.extend(times)
        episodes = [
            {"r": reward if reward.is_integer() else round(reward, 6), "l": int(length), "t": seconds}
            for reward, length, seconds in zip(rows[:, 0].tolist(), rows[:, 1].tolist(), times, strict=True)
        ]
        if self._writer:
            lines = [f"{episode['r']},{episode['l']},{episode['t']}\r\n" for episode in episodes]
            self._writer.file_handler.write("".join(lines))
            self._writer.file_handler.flush()
        return episodes

    def get_columns(self, start: int = 0) -> dict[str, np.ndarray]:
        """Return the episodes from index ``start`` on, as one array for each field.

        The keys are ``returns``, ``lengths``, ``times`` (in seconds), ``envs`` (the env index) and ``timesteps`` (the
        total step count of all envs at the end of the episode).
        """
        rows = np.array(self._rows[4 * start :]).reshape(-1, 4)
        integer_columns = dict(zip(("lengths", "timesteps", "envs"), rows[:, 1:].T.astype(np.int64), strict=True))
        return {"returns": rows[:, 0], "times": np.array(self._times[start:]), **integer_columns}

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
