"""The folder of a resumable job: its numbered checkpoints, and the lock that keeps a second job out."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

NAME = re.compile(r"checkpoint_(\d+)_\d+_steps\.zip")


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The checkpoints with their serial numbers, the newest last."""
    return sorted((int(match[1]), file) for file in folder.glob("*.zip") if (match := NAME.fullmatch(file.name)))


def next_path(folder: Path, timestep: int) -> Path:
    serial = max((serial for serial, _ in numbered(folder)), default=0) + 1
    return folder / f"checkpoint_{serial:06}_{timestep}_steps.zip"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the directory. The OS releases the lock of a killed process, unless the file system lacks ``flock``."""
    folder.mkdir(parents=True, exist_ok=True)
    lock_path = folder / ".lock"
    try:
        held = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"Another job is running in {folder}, or its lock file is stale. Wait for that job, or use another "
            f"directory. If it was killed on another node and the file system lacks flock, delete {lock_path}."
        ) from None
    with held:
        for leftover in [*folder.glob(".checkpoint_*.partial"), *folder.glob(".learn_*.partial")]:  # from a killed save
            leftover.unlink()
        yield


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            return bool(archive.filelist) and archive.testzip() is None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
            return False


def newest_whole(folder: Path) -> Path | None:
    """The newest checkpoint whose checksums hold. Newer ones are renamed, so that they don't count as kept."""
    files = [file for _, file in numbered(folder)]
    whole = next(filter(_is_whole, reversed(files)), None)
    if files and whole is None:
        raise ValueError(f"Every checkpoint in {folder} is damaged. To start the job anew, remove them.")
    for file in files[files.index(whole) + 1 :] if whole else ():
        kept = file.replace(file.with_suffix(".damaged"))
        warnings.warn(f"{file} is damaged, so the job goes on from {whole}. It is kept as {kept.name}.", stacklevel=2)
    return whole
