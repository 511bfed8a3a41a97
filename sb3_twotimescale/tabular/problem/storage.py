"""The tabular file format: a zip archive of NumPy arrays with a versioned JSON header. It contains no pickles."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from scipy import sparse

from sb3_twotimescale.checks import refuse_unknown
from sb3_twotimescale.files import atomic_write
from sb3_twotimescale.tabular.problem.arrays import LAYOUTS
from sb3_twotimescale.tabular.problem.model import Model

FORMAT_VERSION = 2  # version 1 has no `ends`, and only one learner class
HEADER_KEY = "sb3_twotimescale"
CSR_ATTRIBUTES = ("data", "indices", "indptr")
ARGUMENT_NAMES = ("transitions", "costs", "rewards", "available", "layout", "start", "terminal", "ends")
ARGUMENT_ALIASES = {
    "p": "transitions",
    "transition": "transitions",
    "c": "costs",
    "cost": "costs",
    "r": "rewards",
    "reward": "rewards",
    "mask": "available",
}


def write_archive(
    path: str | os.PathLike[str], class_name: str, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Atomically write ``arrays`` and the JSON-serializable ``header`` of an instance of ``class_name``."""
    header_text = json.dumps({"kind": class_name, "version": FORMAT_VERSION, **header})
    members: dict[str, Any] = {HEADER_KEY: np.array(header_text.encode()), **arrays}
    with atomic_write(path) as file:
        np.savez(file, **members)


def read_archive(
    path: str | os.PathLike[str], class_name: str, header_required: bool = True
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read a saved instance of ``class_name``.

    :return: the header, which is empty if the file has none, and the arrays
    """
    with open(path, "rb") as file:
        try:
            with NpzFile(file, allow_pickle=False) as archive:
                if header_required and HEADER_KEY not in archive:
                    raise ValueError(f"it is not a saved {class_name}")
                arrays = {name: _read_member(archive, name) for name in archive}
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(
                f"Cannot read {path}: it is corrupted, truncated or not an .npz archive ({error})."
            ) from None
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}.") from None

    header = json.loads(arrays.pop(HEADER_KEY).item()) if HEADER_KEY in arrays else {}
    if header and header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {header['version']}, newer than {FORMAT_VERSION}. Upgrade sb3-twotimescale."
        )
    if header and header["kind"] != class_name:
        raise ValueError(f"{path} contains a {header['kind']}, expected a {class_name}.")
    return header, arrays


def _read_member(archive: NpzFile, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        raise ValueError(
            f"`{name}` is not a numeric array ({error}). numpy.savez pickles sparse matrices and None; "
            "use FiniteMDP(...).save(path) instead"
        ) from None


def serialize_mdp(mdp: Model) -> dict[str, np.ndarray]:
    """Return the arrays that define ``mdp``."""
    arrays = {name: getattr(mdp.transitions, name) for name in CSR_ATTRIBUTES}
    if mdp.episodic:
        arrays["ends"] = mdp.ends
    arrays[mdp.objective] = mdp.payoffs
    arrays["available"] = mdp.available
    arrays["start"] = mdp.start
    return arrays


def parse_saved_arrays(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the ``FiniteMDP`` arguments for the output of ``serialize_mdp``."""
    shape = (arrays["available"].size, len(arrays["available"]))
    transitions = sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape=shape)
    transitions.check_format(full_check=True)  # the kernels do not check bounds
    arguments = {"transitions": transitions}
    arguments |= {name: arrays[name] for name in ARGUMENT_NAMES if name in arrays}
    if "ends" in arguments:
        arguments["ends"] = sparse.csr_array((arrays["ends"], arrays["indices"], arrays["indptr"]), shape=shape)
    return arguments


def parse_user_arrays(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return the ``FiniteMDP`` arguments for a ``numpy.savez`` file. Infers the layout if the shape determines it."""
    named_arrays = {}
    for key, array in arrays.items():
        name = ARGUMENT_ALIASES.get(key.lower(), key.lower())
        if name in named_arrays:
            raise ValueError(f"Two of the arrays {list(arrays)} map to the argument `{name}`.")
        named_arrays[name] = array
    if "transitions" not in named_arrays or ("costs" in named_arrays) == ("rewards" in named_arrays):
        raise ValueError(
            f"The file contains {', '.join(arrays) or 'no arrays'}, expected `transitions` and either `costs` "
            "(to minimise) or `rewards` (to maximise): numpy.savez(path, transitions=P, rewards=R)."
        )
    refuse_unknown(named_arrays, ARGUMENT_NAMES, "array")

    arguments: dict[str, Any] = dict(named_arrays)
    shape = named_arrays["transitions"].shape
    if "layout" in named_arrays:
        arguments["layout"] = "".join(named_arrays["layout"].astype(str).ravel())
    elif len(shape) == 3:
        matching_layouts = [name for name, axes in LAYOUTS.items() if shape[axes[0]] == shape[axes[2]]]
        if len(matching_layouts) == 1:
            arguments["layout"] = matching_layouts[0]
    return arguments
