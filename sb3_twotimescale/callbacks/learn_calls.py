"""Numbering the ``learn`` calls that one model makes in one checkpoint directory.

A script that is run again repeats these calls in order. The final checkpoint of each call that has a successor is kept,
so that the code between two calls sees the same model as in the first run.
"""

import shutil
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_twotimescale.files import atomic_write


class CallRecord(NamedTuple):
    """The state in which a ``learn`` call of this process returned or raised."""

    call_index: int
    total_timesteps: int  # the value of `num_timesteps` at which the call was to end
    is_finished: bool  # False if it raised
    checkpoint_path: Path  # the last checkpoint that it saved or restored
    weights_digest: str
    origin: dict[str, Any]
    callback: "weakref.ref[BaseCallback]"  # its ResumableCheckpoint


_records: "weakref.WeakKeyDictionary[BaseAlgorithm, dict[Path, CallRecord]]" = weakref.WeakKeyDictionary()


def record_call(model: BaseAlgorithm, directory: Path, record: CallRecord) -> None:
    _records.setdefault(model, {})[directory] = record


def get_previous_call(model: BaseAlgorithm, directory: Path, latest_path: Path | None) -> CallRecord | None:
    """The last call of ``model`` in ``directory``; None if there is none, or if its checkpoint is out of date.

    :param latest_path: the directory's latest checkpoint
    """
    record = _records.get(model, {}).get(directory)
    if record and (record.checkpoint_path == latest_path or find_final_checkpoint(directory, record.call_index)):
        return record
    return None


def get_final_checkpoint_path(directory: Path, call_index: int, total_timesteps: int | str) -> Path:
    return directory / f"learn_{call_index + 1}_total_{total_timesteps}.zip"


def find_final_checkpoint(directory: Path, call_index: int) -> Path | None:
    """The final checkpoint of call ``call_index``; None unless a later call has started."""
    return next(directory.glob(get_final_checkpoint_path(directory, call_index, "*").name), None)


def keep_final_checkpoint(directory: Path, record: CallRecord) -> None:
    """Copy the last checkpoint of a finished call to a name that the limit ``keep`` does not apply to."""
    target_path = get_final_checkpoint_path(directory, record.call_index, record.total_timesteps)
    with record.checkpoint_path.open("rb") as source, atomic_write(target_path) as target:
        shutil.copyfileobj(source, target)
