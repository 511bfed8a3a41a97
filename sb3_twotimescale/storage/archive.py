"""The zip file of a saved model: SB3's layout, a format version, and a checkpoint's arrays."""

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_twotimescale import __version__
from sb3_twotimescale.files import atomic_write
from sb3_twotimescale.storage.migrations import migrate_checkpoint, migrate_data
from sb3_twotimescale.storage.plain import PICKLE, Codec

FORMAT = 3
HEADER, DATA, RUN, VARIABLES = "_sb3_twotimescale", "data", "checkpoint", "pytorch_variables"
# A file may unpack to this allowance plus this multiple of its own size. Ours aren't compressed at all.
UNPACKED_ALLOWANCE, UNPACKED_RATIO = 2**28, 100
CHUNK = 2**22

Location = str | os.PathLike[str] | io.IOBase


def _used_length(flat: np.ndarray) -> int:
    """The length without trailing zero bytes, so that an empty part of a buffer costs neither disk nor memory."""
    end = len(flat)
    while end > 0 and not flat[max(end - CHUNK, 0) : end].max():
        end = max(end - CHUNK, 0)
    start = max(end - CHUNK, 0)
    return start + len(flat[start:end].tobytes().rstrip(b"\0"))


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_archive(
    path: Any, algorithm: str, data: dict[str, Any], weights: dict[str, Any], run: dict[str, dict[str, Any]] | None
) -> None:
    """Write a model file. A path is replaced atomically, and gets ``.zip`` if it has no suffix.

    :param weights: state dicts, by the name of their member
    :param run: a checkpoint's sections of fields
    """
    if isinstance(path, str | os.PathLike):
        path = Path(path) if Path(path).suffix else Path(f"{Path(path)}.zip")
    fields = json.dumps(Codec().encode_fields(data), indent=2)
    with (
        atomic_write(path) if isinstance(path, Path) else nullcontext(path) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.writestr(HEADER, json.dumps({"format": FORMAT, "algorithm": algorithm, "version": __version__}))
        archive.writestr(DATA, fields)
        for name, state in weights.items():
            with archive.open(f"{name}.pth", "w", force_zip64=True) as member:
                th.save(state, member)
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        archive.writestr("system_info.txt", get_system_info(print_info=False)[1])

        def store_array(array: np.ndarray) -> dict[str, Any]:
            name, flat = f"arrays/{len(archive.filelist)}", _bytes_of(array)
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(flat[: _used_length(flat)].data)
            return {"member": name, "dtype": array.dtype.str, "shape": array.shape}

        if run is not None:
            codec = Codec(store_array)
            archive.writestr(RUN, json.dumps({name: codec.encode_fields(section) for name, section in run.items()}))


def _refuse_bomb(archive: zipfile.ZipFile, packed: int, name: str) -> None:
    unpacked, limit = sum(member.file_size for member in archive.filelist), UNPACKED_ALLOWANCE + UNPACKED_RATIO * packed
    if unpacked > limit:
        raise ValueError(f"{name} would unpack to {unpacked:,} bytes; the limit for a file of its size is {limit:,}")


class Archive:
    """A model file that is open for reading, ours or stock SB3's. It unpickles only if ``allow_pickle``."""

    def __init__(self, file: Any, name: str, allow_pickle: bool) -> None:
        self.name, self._allow_pickle = name, allow_pickle
        self._size = file.seek(0, os.SEEK_END)
        self._zip = zipfile.ZipFile(file)
        _refuse_bomb(self._zip, self._size, name)

    def __contains__(self, member: str) -> bool:
        return member in self._zip.NameToInfo

    def text(self, member: str) -> str:
        return self._zip.read(member).decode()

    def _header(self) -> dict[str, Any]:
        return json.loads(self.text(HEADER))

    def require_algorithm(self, algorithm: str) -> None:
        """Raise unless ``algorithm`` wrote this file, in a format that we know."""
        if HEADER not in self:
            hint = f"To start from a stock SB3 model's weights, use `{algorithm}.from_stock(path, env)`."
            raise ValueError(f"{self.name} was not saved by sb3-twotimescale. {hint}")
        header = self._header()
        if header["format"] > FORMAT:
            raise ValueError(
                f"{self.name} has the newer format {header['format']} (sb3-twotimescale {header['version']}); "
                f"version {__version__} reads formats up to {FORMAT}. Upgrade to load it."
            )
        if header["algorithm"] != algorithm:
            raise ValueError(f"{self.name} holds a {header['algorithm']}, not a {algorithm}")

    def data(self, replacements: dict[str, Any]) -> dict[str, Any]:
        """The model's attributes. A field in ``replacements`` is taken from there, and never decoded."""
        fields = json.loads(self.text(DATA))
        kept = {name: value for name, value in fields.items() if name not in replacements}
        replaced = {name: value for name, value in replacements.items() if name in fields}
        data, header = Codec(allow_pickle=self._allow_pickle).decode_fields(kept), self._header()
        return migrate_data(data, header["format"], header["algorithm"]) | replaced

    def read_policy_kwargs(self, excluded: Collection[str]) -> dict[str, Any]:
        """The entries of ``policy_kwargs`` other than ``excluded``; none if the field is a pickle."""
        entries = json.loads(self.text(DATA))["policy_kwargs"]
        if PICKLE in entries:
            return {}
        kept = {name: value for name, value in entries.items() if name not in excluded}
        return Codec(allow_pickle=self._allow_pickle).decode_fields(kept)

    def weights(self) -> dict[str, Any]:
        """The state dicts by name, on the CPU."""
        result = {}
        for member in self._zip.namelist():
            if member.endswith(".pth"):
                content = io.BytesIO(self._zip.read(member))
                _refuse_bomb(zipfile.ZipFile(content), self._size, self.name)  # torch's files are zips too
                content.seek(0)
                try:
                    result[member.removesuffix(".pth")] = th.load(content, map_location="cpu", weights_only=True)
                except (pickle.UnpicklingError, RuntimeError) as error:
                    raise ValueError(f"{self.name}: {member} holds something other than tensors") from error
        return result

    def _fetch_array(self, record: dict[str, Any]) -> np.ndarray:
        array = np.zeros(record["shape"], record["dtype"])
        flat, done = _bytes_of(array), 0  # NumPy refuses this view of an array of objects
        with self._zip.open(record["member"]) as member:
            while chunk := member.read(CHUNK):
                flat[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
                done += len(chunk)
        return array

    def statistics(self) -> dict[str, Any]:
        """A checkpoint's ``VecNormalize`` statistics, read without its buffer; empty for any other file."""
        section = json.loads(self.text(RUN))["statistics"] if RUN in self else {}
        return Codec(fetch_array=self._fetch_array).decode_fields(section)

    def run(self) -> dict[str, dict[str, Any]]:
        """A checkpoint's sections."""
        if RUN not in self:
            raise ValueError(f"{self.name} was written by `save`, not `save_checkpoint`. Open it with `load`.")
        codec = Codec(fetch_array=self._fetch_array, allow_pickle=self._allow_pickle)
        sections = {name: codec.decode_fields(section) for name, section in json.loads(self.text(RUN)).items()}
        return migrate_checkpoint(sections, self._header()["format"])


@contextmanager
def open_archive(path: Any, allow_pickle: bool = False) -> Iterator[Archive]:
    """Open a model file, whose ``.zip`` may be left out. Damage found inside the block is reported with its name."""
    name = "The file"
    if isinstance(path, str | os.PathLike):
        found = [candidate for candidate in (Path(path), Path(f"{Path(path)}.zip")) if candidate.is_file()]
        if not found:
            raise FileNotFoundError(
                f"No such model file: {path}" + ("" if str(path).endswith(".zip") else " (nor with .zip)")
            )
        path, name = found[0], str(found[0])
    with path.open("rb") if isinstance(path, Path) else nullcontext(path) as file:
        try:
            yield Archive(file, name, allow_pickle)
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            json.JSONDecodeError,
            UnicodeError,
            KeyError,
            TypeError,
        ) as error:
            raise ValueError(f"{name} is truncated, damaged or not a model's zip file ({error})") from error
