"""The output directory of a study."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sb3_twotimescale.experiments.runs import Record, Run, compute_digest
from sb3_twotimescale.files import atomic_write

MANIFEST_FILE_NAME = "outputs.json"


class OutputDirectory:
    """Stores the records of all completed runs, and the tables, figures and report of the latest study.

    :param path: the directory, which the first write creates
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"`out` must be a directory, but {path} is a file.")
        self.path = path

    def get_record_path(self, run: Run) -> Path:
        """Return the path of the record of ``run``, whether or not it exists."""
        return self.path / "runs" / f"{run.name}.json"

    def find_model_path(self, run: Run) -> Path | None:
        """Return the path of the trained model of ``run``, or ``None`` if it was not saved."""
        path = self.path / "models" / run.name / "model.zip"
        return path if path.exists() else None

    def load_records(self, runs: Iterable[Run]) -> dict[str, Record]:
        """Return the stored records of ``runs``, by run name."""
        paths = {run.name: self.get_record_path(run) for run in runs}
        return {name: Record.load(path) for name, path in paths.items() if path.exists()}

    def save_record(self, run: Run, record: Record) -> None:
        """Save the record, curve and model of ``run``. A failed run saves only its error, so that it is retried."""
        error_file_name = f"errors/{run.name}.txt"
        if record.status == "failed":
            self.write_file(error_file_name, record.message.encode())
            return
        record_path = self.get_record_path(run)
        if record_path.exists():  # the run was retrained for `keep_models`
            self.write_file(f"earlier/runs/{run.name}.json", record_path.read_bytes())
        episode_rows = zip(*record.episodes.values(), strict=True)
        self.write_file(f"curves/{run.name}.csv", to_csv(list(record.episodes), episode_rows))
        record.save(record_path, run)
        # model.zip is written last, so its existence implies that the other files are complete.
        for file_name in sorted(record.model_files, key=lambda name: name == "model.zip"):
            self.write_file(f"models/{run.name}/{file_name}", record.model_files.pop(file_name))
        (self.path / error_file_name).unlink(missing_ok=True)

    def write_file(self, file_name: str, content: bytes) -> None:
        """Write ``content`` atomically to ``file_name``, which is relative to this directory."""
        with atomic_write(self.path / file_name) as file:
            file.write(content)

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the content of an index file, or an empty dict if it does not exist."""
        path = self.path / file_name
        if not path.exists():
            return {}
        try:
            return json.loads(path.read_bytes())
        except ValueError:
            raise ValueError(f"{path} is corrupt. Delete it; the stored runs are not affected.") from None

    def write_json(self, file_name: str, content: dict[str, Any]) -> None:
        """Write an index file."""
        self.write_file(file_name, json.dumps(content, indent=1).encode())

    def write_outputs(self, run_names: Iterable[str], files: dict[str, bytes]) -> Path | None:
        """Write the outputs of a study. Previous outputs are archived unless ``run_names`` includes all their runs.

        :param run_names: the runs that ``files`` were computed from
        :param files: the content of each output, by relative path
        :return: the archive directory, or ``None`` if no file was archived
        """
        run_names = sorted(run_names)
        previous_manifest = self.read_json(MANIFEST_FILE_NAME) or {"runs": [], "files": []}
        existing_files = self._list_output_files()
        previous_outputs = existing_files.intersection(previous_manifest["files"])
        conflicting_user_files = existing_files.intersection(files) - previous_outputs
        if set(previous_manifest["runs"]) <= set(run_names):
            files_to_archive = conflicting_user_files | (previous_outputs - set(files))
        else:
            files_to_archive = conflicting_user_files | previous_outputs

        archive_directory = None
        if files_to_archive:
            archive_directory = self._archive_files(files_to_archive, compute_digest(previous_manifest))
        self.write_json(MANIFEST_FILE_NAME, {"runs": run_names, "files": sorted(files)})
        for file_name, content in files.items():
            self.write_file(file_name, content)
        return archive_directory

    def _list_output_files(self) -> set[str]:
        paths = [*self.path.glob("*"), *self.path.glob("figures/*")]
        return {path.relative_to(self.path).as_posix() for path in paths if path.is_file()}

    def _archive_files(self, file_names: Iterable[str], suffix: str) -> Path:
        """Move ``file_names`` to a new numbered directory under ``earlier/``, and return that directory."""
        archive_root = self.path / "earlier"
        archive_count = len(list(archive_root.glob("[0-9]*")))
        archive_directory = archive_root / f"{archive_count + 1}_{suffix}"
        for file_name in file_names:
            destination = archive_directory / file_name
            destination.parent.mkdir(parents=True, exist_ok=True)
            (self.path / file_name).replace(destination)
        return archive_directory


def to_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Encode a table as CSV."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(header)
    for row in rows:
        writer.writerow(map(_escape_formula, row))
    return buffer.getvalue().encode()


def _escape_formula(value: object) -> object:
    """Prepend an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
