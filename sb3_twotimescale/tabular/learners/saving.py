"""The file of a learner: its problem, and all the state that is needed to resume exactly."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem import storage


class Snapshot(NamedTuple):
    """The contents of a learner's file."""

    header: dict[str, Any]  # JSON data: the mutable `settings`, the counters, the generator states and the history
    arguments: dict[str, Any]  # the immutable constructor arguments: JSON data, arrays and sparse matrices
    state: dict[str, np.ndarray]  # the arrays that learning modifies
    mdp: FiniteMDP | None


def write_snapshot(path: str | os.PathLike[str], class_name: str, snapshot: Snapshot) -> None:
    """Write a learner of the class ``class_name``. If ``path`` has no suffix, ``.zip`` is appended."""
    arrays = {f"state.{name}": array for name, array in snapshot.state.items()}
    json_arguments = {}
    sparse_shapes = {}
    for name, value in snapshot.arguments.items():
        if sparse.issparse(value):
            arrays |= {f"{attribute}.{name}": getattr(value, attribute) for attribute in storage.CSR_ATTRIBUTES}
            sparse_shapes[name] = value.shape
        elif isinstance(value, np.ndarray):
            arrays[f"argument.{name}"] = value
        else:
            json_arguments[name] = value
    if snapshot.mdp is not None:
        arrays |= storage.serialize_mdp(snapshot.mdp)
    header = snapshot.header | {"arguments": json_arguments, "sparse_arguments": sparse_shapes}
    if not Path(path).suffix:
        path = f"{os.fspath(path)}.zip"
    storage.write_archive(path, class_name, header, arrays)


def read_snapshot(path: str | os.PathLike[str], class_name: str) -> Snapshot:
    """Read a learner of the class ``class_name``, from any format version."""
    zip_path = f"{os.fspath(path)}.zip"
    if not Path(path).is_file() and Path(zip_path).is_file():
        path = zip_path
    header, arrays = storage.read_archive(path, class_name)
    if header["version"] == 1:
        _migrate_from_format_1(header, arrays)

    arguments = header["arguments"] | _select_by_prefix(arrays, "argument.")
    for name, shape in header["sparse_arguments"].items():
        csr_arrays = tuple(arrays[f"{attribute}.{name}"] for attribute in storage.CSR_ATTRIBUTES)
        arguments[name] = sparse.csr_array(csr_arrays, shape=tuple(shape))
        arguments[name].check_format(full_check=True)  # the kernels do not check bounds
    mdp = FiniteMDP(**storage.parse_saved_arrays(arrays)) if "available" in arrays else None
    return Snapshot(header, arguments, _select_by_prefix(arrays, "state."), mdp)


def _select_by_prefix(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _migrate_from_format_1(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Format 1 has only the single-trajectory average-cost actor-critic, and its array keys have no prefix."""
    for name in ("status", "x", "y", "v", "q", "trace", "paid", "traced"):
        arrays[f"state.{name}"] = arrays.pop(name)
    for name in ("policy_features", "critic_features"):
        if arrays[name].size:
            arrays[f"argument.{name}"] = arrays.pop(name)
    header["settings"]["reward_range"] = header["reward_range"]
    header.update(arguments={"method": header["method"]}, sparse_arguments={}, first_score=None)
