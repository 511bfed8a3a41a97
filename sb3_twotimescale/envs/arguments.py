"""Describing the constructor arguments of envs and wrappers that Gymnasium's registry does not record.

A description is text that is equal in every run of the same script. It is None for a value that may differ between
such runs, and None is never compared. A layer that defines ``get_checkpoint_parameters`` selects the values itself.
"""

import dataclasses
import hashlib
import os
import re
import socket
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import scipy.sparse
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.compiled.env import CompilableEnv
from sb3_twotimescale.compiled.vec_env import CompiledVecEnv
from sb3_twotimescale.envs.constructor_attributes import find_constructor_attributes
from sb3_twotimescale.envs.state import GET, NEUTRAL, RECORDERS, Layer, visit
from sb3_twotimescale.storage.plain import as_text, require_exact_types

Descriptions = dict[str, str | None]

GET_PARAMETERS = "get_checkpoint_parameters"
# These name a process or its outputs, and do not define the task.
IGNORED_NAME = re.compile(r"(\b|_)(render|verbose|device|host|port|pid|(run|job|exp|experiment)_(id|name))(\b|_)")
# Other text may contain a date or a random token.
STABLE_TEXT = re.compile(r"[A-Za-z_ -]*\d{0,2}")
TIMESTAMP_TOLERANCE_SECONDS = 30 * 24 * 3600
MAX_DEPTH = 6
MAX_FIELD_COUNT = 100  # a larger mapping is described as one value
MAX_ARRAY_SIZE = 10**7  # of a larger array, evenly spaced rows are described
MAX_TEXT_LENGTH = 80


def _get_arguments(layer: Layer) -> Mapping[str, object]:
    env = layer.target
    if layer.known or layer.name in f"{NEUTRAL} {RECORDERS}".split():
        return {}
    if isinstance(env, CompilableEnv | CompiledVecEnv):
        definition = env.definition if isinstance(env, CompiledVecEnv) else env
        return {"max_episode_steps": env.max_episode_steps} | ({} if env.spec else definition.params)
    if layer.is_env and getattr(env, "spec", None) is not None:
        return {}
    state = getattr(env, GET)() if layer.opts_in else None
    restored_names = state if isinstance(state, dict) else {}
    env_class: type = type(env)
    names = [name for name in find_constructor_attributes(env_class) if name not in restored_names]
    return {name: vars(env)[name] for name in names if name in vars(env)}


def _get_fields(value: object) -> Mapping[Any, object] | None:
    """The entries of a mapping, a configuration object or a ``FiniteMDP``; None for any other value."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Namespace | SimpleNamespace) or type(value).__module__.startswith("sb3_twotimescale.tabular."):
        return vars(value)
    return None


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _shorten_text(text: str) -> str:
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    return f"{text[: MAX_TEXT_LENGTH // 2]}… with checksum {_compute_checksum(text.encode())}"


def _describe_number(value: float) -> str | None:
    now = time.time()
    is_timestamp = any(abs(value - now * scale) < TIMESTAMP_TOLERANCE_SECONDS * scale for scale in (1, 1e3, 1e6, 1e9))
    if is_timestamp or (type(value) is int and value > 1 and value in (os.getpid(), os.getppid())):
        return None
    return str(value) if isinstance(value, int) else f"{value:.9g}"


def _describe_text(text: str) -> str | None:
    if os.path.isfile(text):  # a file that is older than this process is an input, which may be staged anywhere
        return repr(Path(text).name) if os.path.getmtime(text) < psutil.Process().create_time() else None
    is_stable = STABLE_TEXT.fullmatch(text) and text != socket.gethostname() and not os.path.isdir(text)
    return repr(text) if is_stable else None


def _describe_array(array: np.ndarray, depth: int) -> str | None:
    if array.size <= 10:
        return _describe_value(array.tolist(), depth + 1)
    rows = array[:: array.size // MAX_ARRAY_SIZE + 1]
    if array.dtype.kind in "biuSU":
        checksum = _compute_checksum(rows.tobytes())
    elif array.dtype.kind == "f":  # rounded, since the last bits of computed data depend on the CPU
        values = np.nan_to_num(rows.astype(float).ravel(), posinf=0, neginf=0)
        weights = np.random.RandomState(0).uniform(size=(2, values.size))
        checksum = f"{weights[0] @ values.clip(min=0) - weights[1] @ values.clip(max=0):.6g}"
    else:
        return f"array of shape {array.shape}"
    return f"array of shape {array.shape} with checksum {checksum}"


def _describe_value(value: object, depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return None
    if value is None or isinstance(value, bool | Enum):
        return str(value)
    if isinstance(value, int | float):
        return _describe_number(value)
    if isinstance(value, str | os.PathLike):
        return _describe_text(os.fsdecode(value))
    if isinstance(value, np.ndarray | np.generic):
        return _describe_array(np.asarray(value), depth)
    if scipy.sparse.issparse(value):
        matrix = scipy.sparse.coo_array(value)
        return _describe_value([matrix.row, matrix.col, matrix.data], depth + 1)
    if hasattr(type(value), "select_dtypes"):  # a data frame, whose dates and labels may be those of this run
        return _describe_array(value.select_dtypes("number").to_numpy(float), depth)  # type: ignore[attr-defined]
    if (fields := _get_fields(value)) is not None:
        value = [item for _, item in sorted(fields.items(), key=lambda entry: str(entry[0]))]
    if not isinstance(value, list | tuple):
        return None
    items = [_describe_value(item, depth + 1) for item in value]
    if None in items:
        return None
    return _shorten_text(f"[{', '.join(map(str, items))}]")


def _iter_descriptions(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, str | None]]:
    """Each field of a configuration has its own description, so that one without a description hides no other."""
    fields = _get_fields(value)
    if fields is None or len(fields) > MAX_FIELD_COUNT or depth > MAX_DEPTH:
        yield name, _describe_value(value, depth)
        return
    keys = [key for key in fields if not IGNORED_NAME.search(str(key))]
    if depth > 0 and isinstance(value, Mapping):
        yield f"{name}.keys()", _describe_value(sorted(keys, key=str), depth)
    for key in keys:
        yield from _iter_descriptions(f"{name}.{key}", fields[key], depth + 1)


def _describe_layer(layer: Layer) -> Descriptions:
    if not hasattr(type(layer.target), GET_PARAMETERS):
        return dict(_iter_descriptions(layer.name, _get_arguments(layer)))
    parameters = getattr(layer.target, GET_PARAMETERS)()
    require_exact_types(parameters, f"{layer.name}.{GET_PARAMETERS}")
    return {f"{layer.name}.{name}": _shorten_text(as_text(value)) for name, value in parameters.items()}


def describe_arguments(venv: VecEnv) -> Descriptions:
    """The description of each argument of each layer under ``venv``, by ``Class.attribute``."""
    texts_by_name: dict[str, list[str | None]] = {}
    for descriptions in visit(venv, _describe_layer):
        for name, text in descriptions.items():
            texts_by_name.setdefault(name, []).append(text)
    result: Descriptions = {}
    for name, texts in texts_by_name.items():
        distinct_texts = texts[:1] if len(set(texts)) == 1 else texts
        result[name] = None if None in texts else ", ".join(map(str, distinct_texts))
    return result


def discard_changed_arguments(initial: Descriptions, venv: VecEnv) -> Descriptions:
    """``initial`` with None for each value that has changed since, and is therefore state."""
    current = describe_arguments(venv)
    return {name: text if current.get(name) == text else None for name, text in initial.items()}
