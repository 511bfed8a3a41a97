"""Keeping a job's logs in its checkpoints.

A script empties its Monitor and logger files as it opens them, before any callback runs. So a checkpoint holds their
contents, and a resumed job writes them back. A running job keeps a copy in memory, because a second script empties the
same files before it is refused.
"""

import csv
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import (
    CSVOutputFormat,
    HumanOutputFormat,
    JSONOutputFormat,
    Logger,
    TensorBoardOutputFormat,
)
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.callbacks.mirrored_file import MirroredFile
from sb3_twotimescale.callbacks.states import named_callbacks, own_eval_env
from sb3_twotimescale.compiled.episodes import EpisodeHistory
from sb3_twotimescale.compiled.vec_env import CompiledVecEnv
from sb3_twotimescale.envs.state import Layer, visit
from sb3_twotimescale.storage.plain import plain_entries

Record = dict[str, Any]  # a file's `path`, its `content` as an array of bytes, and its writer's state
FileWriter = CSVOutputFormat | JSONOutputFormat | HumanOutputFormat
CLOCKS = ("t_start", "_start_time")  # the attributes from which SB3's Monitors and our Atari env count time
HISTORY_CLOCKS = ("_start", "_latest")  # the same for a compiled env's `EpisodeHistory`
UNWRITTEN = ("name_to_value", "name_to_count", "name_to_excluded")  # what a logger holds for its next row


def _is_open_regular_file(file: IO[str]) -> bool:
    return not file.closed and (isinstance(file, MirroredFile) or Path(file.name).is_file())


def _get_file_record(file: MirroredFile) -> Record:
    return {"path": str(file.path), "content": np.frombuffer(file.synchronize(), np.uint8)}


def _get_monitor_owner(layer: Layer) -> object:
    """The object that holds the layer's ``ResultsWriter``, if it has one."""
    return layer.target.history if isinstance(layer.target, CompiledVecEnv) else layer.target


def _mirror_monitor_file(layer: Layer) -> MirroredFile | None:
    """The file of a Monitor, or of any layer that writes one itself. The first call replaces it with a mirrored one."""
    writer = next((x for x in vars(_get_monitor_owner(layer)).values() if isinstance(x, ResultsWriter)), None)
    if writer is None or not _is_open_regular_file(writer.file_handler):
        return None
    if not isinstance(writer.file_handler, MirroredFile):
        writer.file_handler = MirroredFile(writer.file_handler, newline="\n")
        writer.logger = csv.DictWriter(writer.file_handler, writer.logger.fieldnames)
    return writer.file_handler


def _has_file(layer: Layer) -> bool:
    return _mirror_monitor_file(layer) is not None


def _get_monitor(layer: Layer) -> Record | None:
    file = _mirror_monitor_file(layer)
    if file is None:
        return None
    owner = _get_monitor_owner(layer)
    clock_names = HISTORY_CLOCKS if isinstance(owner, EpisodeHistory) else CLOCKS
    return _get_file_record(file) | {"clock": {name: vars(owner)[name] for name in clock_names if name in vars(owner)}}


def _set_monitor(layer: Layer, record: Record | None) -> None:
    if record and (file := _mirror_monitor_file(layer)):
        file.replace_content(record["content"].tobytes())
        vars(_get_monitor_owner(layer)).update(record["clock"])  # `load_results` sorts the episodes by time


def _for_each_layer(env: VecEnv, records: list[Record | None]) -> list[Record | None]:
    """Deal the records out, in order, to the layers that write a file."""
    remaining = iter(records)
    return [next(remaining, None) if has_file else None for has_file in visit(env, _has_file)]


def _envs(root: BaseCallback) -> dict[str, VecEnv]:
    others = {name: env for name, callback in named_callbacks(root).items() if (env := own_eval_env(callback))}
    return {"training": root.training_env} | others


def _get_file_writers(logger: Logger) -> dict[str, FileWriter]:
    """The logger's writers that own a file, by class name and index."""
    writers = [
        writer
        for writer in logger.output_formats
        if isinstance(writer, FileWriter) and getattr(writer, "own_file", True) and _is_open_regular_file(writer.file)
    ]
    class_names = [type(writer).__name__ for writer in writers]
    return {f"{name} {class_names[:i].count(name)}": writers[i] for i, name in enumerate(class_names)}


def _mirror_logger_file(writer: FileWriter) -> MirroredFile:
    if not isinstance(writer.file, MirroredFile):
        writer.file = MirroredFile(writer.file, newline=None)
    return writer.file


def _set_logger_file(writer: FileWriter, record: Record | None) -> None:
    if record:
        _mirror_logger_file(writer).replace_content(record["content"].tobytes())
        if isinstance(writer, CSVOutputFormat):
            writer.keys = list(record["keys"])


def synchronize_logs(root: BaseCallback) -> None:
    """Start mirroring the open log files, and undo other processes' changes to those that are mirrored already.

    This may follow an exception, so envs whose workers are within a step or have exited are skipped.
    """
    for writer in _get_file_writers(root.logger).values():
        _mirror_logger_file(writer).synchronize()
    for env in _envs(root).values():
        if not getattr(env.unwrapped, "waiting", False):
            with suppress(EOFError, OSError):
                visit(env, _get_monitor)


def get_logs(root: BaseCallback) -> dict[str, Any]:
    """The files of the model's logger, and the Monitor files of the training and evaluation envs."""
    logger = root.logger
    monitors = {name: list(filter(None, visit(env, _get_monitor))) for name, env in _envs(root).items()}
    files = {
        name: _get_file_record(_mirror_logger_file(writer)) | {"keys": list(getattr(writer, "keys", ()))}
        for name, writer in _get_file_writers(logger).items()
    }
    keys = plain_entries(logger.name_to_value)
    unwritten = {name: {key: x for key, x in getattr(logger, name).items() if key in keys} for name in UNWRITTEN}
    return {"monitors": monitors, "files": files, "unwritten": unwritten, "folder": logger.dir}


def set_logs(root: BaseCallback, logs: dict[str, Any]) -> None:
    """Bring the open log files back to what ``get_logs`` found."""
    for name, env in _envs(root).items():
        visit(env, _set_monitor, _for_each_layer(env, logs["monitors"].get(name, [])))
    for name, writer in _get_file_writers(root.logger).items():
        _set_logger_file(writer, logs["files"].get(name))
    for name in UNWRITTEN:
        getattr(root.logger, name).update(logs["unwritten"][name])


def _find_longer_record(file: MirroredFile | None, records: list[Record]) -> Record | None:
    """The record that has the path of ``file`` and more content."""
    if file is None:
        return None
    size = len(file.synchronize())
    return next((x for x in records if x.get("path") == str(file.path) and len(x["content"]) > size), None)


def _restore_truncated_monitor(records: list[Record], layer: Layer) -> None:
    _set_monitor(layer, _find_longer_record(_mirror_monitor_file(layer), records))


def restore_truncated_logs(root: BaseCallback, logs: dict[str, Any]) -> None:
    """Write back those of another job's ``logs`` that this script truncated when it opened the same paths."""
    monitor_records = [record for records in logs["monitors"].values() for record in records]
    for env in _envs(root).values():
        visit(env, partial(_restore_truncated_monitor, monitor_records))
    for writer in _get_file_writers(root.logger).values():
        _set_logger_file(writer, _find_longer_record(_mirror_logger_file(writer), list(logs["files"].values())))


def continue_tensorboard(model: BaseAlgorithm, logs: dict[str, Any], has_new_folder: bool, purge: bool) -> None:
    """Go on in the job's TensorBoard run.

    :param has_new_folder: whether ``learn`` has just made a numbered folder for a new run
    :param purge: whether to hide the points that were logged after the checkpoint
    """
    logger = model.logger
    for output in (x for x in logger.output_formats if isinstance(x, TensorBoardOutputFormat)):
        folder, saved = Path(output.writer.log_dir), Path(logs["folder"] or output.writer.log_dir)
        output.writer.close()
        if not model._custom_logger and saved != folder and saved.parent == folder.parent:
            if has_new_folder:
                shutil.rmtree(folder)
            folder, logger.dir = saved, str(saved)
        output.writer = type(output.writer)(str(folder), purge_step=model.num_timesteps + 1 if purge else None)
