"""Assign each run a name that depends on its resolved settings, its arm's code and its env."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TypedDict

from sb3_twotimescale.experiments.output_directory import OutputDirectory
from sb3_twotimescale.experiments.pools import Pool
from sb3_twotimescale.experiments.runs import Record, compute_digest, get_software_versions, get_stable_settings
from sb3_twotimescale.experiments.study import Cell, Study

INDEX_FILE_NAME = "names.json"
MAX_LISTED_CHANGES = 5


class _IndexEntry(TypedDict):
    """The entry of one cell in the index file."""

    digests: dict[str, str]
    keeps_format_1: bool


def assign_run_names(
    study: Study, pool: Pool, output_directory: OutputDirectory, log_message: Callable[[str], None]
) -> tuple[Study, dict[str, Record]]:
    """Inspect each arm and env in ``pool``, and save the digests in the index file.

    An invalid arm raises a ``ValueError``.

    :return: the study with the fingerprints of its runs set, and the failure record of each run whose env could not
        be probed, by run name
    """
    arm_records = _check_arms(study, pool)
    env_records = _probe_envs(study, pool)
    index = output_directory.read_json(INDEX_FILE_NAME)
    cells = []
    probe_failures = {}
    for cell, arm_record, env_record in zip(study.cells, arm_records, env_records, strict=True):
        if env_record.status == "failed":
            failed_cell = _set_fingerprints(cell, _IndexEntry(digests={}, keeps_format_1=False), output_directory)
            cells.append(failed_cell)
            for run in failed_cell.runs:
                probe_failures[run.name] = env_record
            continue

        key = _get_cell_key(cell)
        digests = arm_record.digests | env_record.digests
        # Without a fingerprint, a run has its format 1 name.
        legacy_records = list(output_directory.load_records(cell.runs).values())
        can_reuse_legacy = bool(legacy_records) and _are_legacy_records_valid(legacy_records, arm_record, cell.env)
        if key in index:
            changes = _format_changes(index[key]["digests"], digests)
            if changes:
                log_message(f"{cell.label} on {cell.env} has changed since the previous study ({changes}).")
        elif legacy_records and not can_reuse_legacy:
            log_message(
                f"{cell.label} on {cell.env} has runs from version 0.1.0, whose env or defaults may have differed."
            )
        index[key] = _IndexEntry(digests=digests, keeps_format_1=can_reuse_legacy)
        cells.append(_set_fingerprints(cell, index[key], output_directory))
    output_directory.write_json(INDEX_FILE_NAME, index)
    return replace(study, cells=cells), probe_failures


def load_run_names(study: Study, output_directory: OutputDirectory) -> Study:
    """Return ``study`` with the fingerprints from the index file, without building an env or a model."""
    index = output_directory.read_json(INDEX_FILE_NAME)
    cells = []
    for cell in study.cells:
        key = _get_cell_key(cell)
        cells.append(_set_fingerprints(cell, index[key], output_directory) if key in index else cell)
    return replace(study, cells=cells)


def _check_arms(study: Study, pool: Pool) -> list[Record]:
    """Return the record of the ``check_arm`` task for each cell."""
    runs = [cell.runs[0] for cell in study.cells]
    labels = {id(cell.runs[0]): cell.label for cell in study.cells}
    records = {}
    for run, record in pool.map("check_arm", runs):
        if record.status == "failed":
            raise ValueError(f"{study.source}: arm `{labels[id(run)]}` on {run.env}: {record.message}")
        records[id(run)] = record
    return [records[id(run)] for run in runs]


def _probe_envs(study: Study, pool: Pool) -> list[Record]:
    """Return the record of the ``probe_env`` task for each cell. Cells with the same env key share one probe."""
    runs_by_key = {_get_env_key(cell): cell.runs[0] for cell in study.cells}
    records = {id(run): record for run, record in pool.map("probe_env", list(runs_by_key.values()))}
    probed_runs = [runs_by_key[_get_env_key(cell)] for cell in study.cells]
    return [records[id(run)] for run in probed_runs]


def _get_env_key(cell: Cell) -> str:
    run = cell.runs[0]
    return compute_digest([cell.env, run.settings.get("env_kwargs") or {}, run.probe_steps])


def _get_cell_key(cell: Cell) -> str:
    """Return the index key of ``cell``. A custom arm's key includes its label, since functions can share a name."""
    run = cell.runs[0]
    label = None if run.code is None else cell.label
    return compute_digest([run.request | {"seed": None}, label])


def _format_changes(previous_digests: dict[str, str], digests: dict[str, str]) -> str:
    """List the names of the digests that differ. The result is empty if all are equal."""
    changed_names = sorted({name for name, _ in digests.items() ^ previous_digests.items()})
    if len(changed_names) > MAX_LISTED_CHANGES:
        changed_names = [*changed_names[:MAX_LISTED_CHANGES], "…"]
    return ", ".join(changed_names)


def _set_fingerprints(cell: Cell, entry: _IndexEntry, output_directory: OutputDirectory) -> Cell:
    """Return ``cell`` with a fingerprint on each run, except the runs that reuse a record of format 1."""
    fingerprint = compute_digest(entry["digests"])
    runs = []
    for run in cell.runs:
        if entry["keeps_format_1"] and output_directory.get_record_path(run).exists():
            runs.append(run)
        else:
            runs.append(replace(run, fingerprint=fingerprint))
    return replace(cell, runs=runs)


def _are_legacy_records_valid(records: list[Record], arm_record: Record, env_id: str) -> bool:
    """Return whether records of format 1, which have no digests, match the current settings and env."""
    for record in records:
        if get_stable_settings(record.config) != get_stable_settings(arm_record.config):
            return False
        if record.software.get("gymnasium") != get_software_versions()["gymnasium"]:
            return False
    return _has_builtin_registration(env_id)


def _has_builtin_registration(env_id: str) -> bool:
    """Return whether ``env_id`` is registered in this process exactly as Gymnasium registers it."""
    import gymnasium as gym

    spec = gym.registry.get(env_id)
    return spec is not None and repr(spec) in _list_builtin_registrations()


@cache
def _list_builtin_registrations() -> list[str]:
    """Return the ``repr`` of each ``EnvSpec`` in a new process, where no user code has modified the registry."""
    script = "import gymnasium; print(*gymnasium.registry.values(), sep='\\n')"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return process.stdout.splitlines()
