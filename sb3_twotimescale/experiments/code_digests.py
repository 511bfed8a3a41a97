"""Digests of user code and of the data that is reachable from it.

They are computed from live objects instead of source files. They therefore cover classes defined in a notebook, and
ignore comments and unused definitions.
"""

import dis
import hashlib
import math
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_twotimescale.engines.recognition import ANNOTATION_FUNCTIONS
from sb3_twotimescale.envs.masks import takes_masks
from sb3_twotimescale.envs.statistics import by_key
from sb3_twotimescale.experiments.runs import compute_digest

#: The packages whose code is not hashed. The zoo is included because importing it replaces Gymnasium's ``TimeLimit``.
LIBRARIES = {"gymnasium", "ale_py", "stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_twotimescale", "torch", "numpy"}
MAX_DEPTH = 30
#: A larger array may be memory-mapped, so only its shape is hashed.
MAX_ARRAY_SIZE = 10**8


def compute_code_digests(values: Mapping[str, object], owners: list[object]) -> dict[str, str]:
    """Return a digest for each of ``values``, and for each reachable method, class attribute and global variable.

    The traversal enters the modules outside ``site-packages`` and the packages of ``owners``.

    :param values: the root objects, by name
    :param owners: classes, functions or instances whose packages count as user code
    """
    serializer = _ObjectSerializer({_get_module_name(owner).partition(".")[0] for owner in owners})
    serializer.queue.extend(values.items())
    digests: dict[str, str] = {}
    while serializer.queue:
        name, value = serializer.queue.popleft()
        while name in digests:  # for example, two classes that one function created
            name += "'"
        digests[name] = compute_digest(serializer.serialize(value, {}))
    return digests


def is_library_object(value: object) -> bool:
    """Return whether ``value``, or its class if it is an instance, is defined in one of ``LIBRARIES``."""
    return _get_module_name(value).partition(".")[0] in LIBRARIES


def _get_module_name(value: object) -> str:
    definition = value if isinstance(value, type | FunctionType) else type(value)
    return definition.__module__ or "__main__"


class _ObjectSerializer:
    """Converts objects to JSON values, and enqueues the classes and global variables that they reference."""

    def __init__(self, user_packages: set[str]) -> None:
        self.user_packages = user_packages | {"__main__"}
        self.queue: deque[tuple[str, object]] = deque()
        self.enqueued_keys: set[Hashable] = set()

    def is_user_module(self, module_name: str) -> bool:
        package = module_name.partition(".")[0]
        if package in LIBRARIES or package in sys.stdlib_module_names:
            return False
        path_parts = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
        return package in self.user_packages or {"site-packages", "dist-packages"}.isdisjoint(path_parts)

    def serialize(self, value: object, visited: dict[int, object], depth: int = 0) -> object:
        """Convert ``value`` to a JSON value. A library object without an array or weights becomes its class name.

        :param visited: the objects that are already serialized, by id; breaks reference cycles
        """
        if value is None or isinstance(value, str | bytes | int | float | complex | range | Enum | Space | os.PathLike):
            return _format_constant(value)
        if isinstance(value, type):
            self._enqueue_class(value)
            return value.__qualname__
        if id(value) in visited or depth > MAX_DEPTH:
            return type(value).__qualname__
        if not isinstance(value, tuple | frozenset):  # whether equal tuples are one object depends on the compiler
            visited[id(value)] = value
        if isinstance(value, set | frozenset):
            return sorted(compute_digest(self.serialize(item, visited, depth + 1)) for item in value)
        return [self.serialize(child, visited, depth + 1) for child in self._get_children(value)]

    def _get_children(self, value: object) -> list[object]:
        if isinstance(value, list | tuple | deque):
            return list(value)
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, FunctionType):
            return self._get_function_children(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, BaseAlgorithm):  # excludes the model's timestamps and buffers
            return _get_model_children(value)
        if isinstance(value, th.nn.Module):
            return [type(value), dict(value.state_dict())]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if hasattr(type(value), "__array__") or hasattr(type(value), "tocoo"):
            with suppress(TypeError, ValueError):  # the conversion to an array can fail
                return _get_array_children(value)
        attributes = getattr(value, "__dict__", {})
        if self.is_user_module(_get_module_name(value)) or isinstance(value, SimpleNamespace | Namespace):
            return [type(value), attributes]
        # A wrapper around a function, for example from numba or functools
        return [type(value), attributes.get("__wrapped__", attributes.get("func"))]

    def _get_function_children(self, function: FunctionType) -> list[object]:
        wrapped = vars(function).get("__wrapped__")
        module_name = _get_module_name(function)
        if not self.is_user_module(module_name):
            return [function.__qualname__, wrapped]
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                closure.append(cell.cell_contents)

        code = function.__code__
        instructions = list(_iter_name_instructions(code))
        used_names = list(dict.fromkeys(instruction.argval for instruction in instructions))
        global_names = [
            instruction.argval for instruction in instructions if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        ]
        self._enqueue_globals(module_name, function.__globals__, global_names, used_names)
        for value in [*closure, *map(sys.modules.get, used_names)]:  # covers imports inside the function
            self._enqueue_module(value, used_names)

        constants = tuple(None if constant is function.__doc__ else constant for constant in code.co_consts)
        return [code.replace(co_consts=constants), function.__defaults__, function.__kwdefaults__, closure, wrapped]

    def _enqueue_globals(
        self, module_name: str, namespace: dict[str, object], global_names: list[str], used_names: list[str]
    ) -> None:
        """Enqueue the variables ``global_names``, and the attributes ``used_names`` of any module among them."""
        for name in global_names:
            if name not in namespace or name.startswith("__"):
                continue
            self._enqueue_module(namespace[name], used_names)
            if (module_name, name) not in self.enqueued_keys:
                self.enqueued_keys.add((module_name, name))
                self.queue.append((f"{module_name}.{name}", namespace[name]))

    def _enqueue_module(self, value: object, used_names: list[str]) -> None:
        if not isinstance(value, ModuleType) or not self.is_user_module(value.__name__):
            return
        key = (value, *used_names)
        if key not in self.enqueued_keys:
            self.enqueued_keys.add(key)
            self._enqueue_globals(value.__name__, vars(value), used_names, used_names)

    def _enqueue_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if base not in self.enqueued_keys and self.is_user_module(_get_module_name(base)):
                self.enqueued_keys.add(base)
                self.queue.append((f"{base.__name__}.__bases__", base.__bases__))
                for name, value in sorted(vars(base).items()):
                    is_method = isinstance(value, FunctionType) and name not in ANNOTATION_FUNCTIONS
                    if is_method or not name.startswith(("__", "_abc_")):
                        self.queue.append((f"{base.__name__}.{name}", value))


def _get_model_children(model: BaseAlgorithm) -> list[object]:
    """Return the objects that determine the actions of a trained model."""
    children = [type(model), getattr(model, "policy", None)]
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs:
        moments = {key: [rms.mean, rms.var] for key, rms in by_key(normalizer.obs_rms).items()}
        children += [moments, normalizer.clip_obs, normalizer.epsilon]
    if takes_masks(model):
        children.append("action_masks")
    return children


def _format_constant(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else repr(value)


def _iter_name_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions that access a name, including those of nested code objects."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            yield instruction
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_name_instructions(constant)


def _get_array_children(value: Any) -> list[object]:
    """Return the shape and the content of a NumPy array, a tensor, a data frame or a sparse matrix."""
    if hasattr(type(value), "tocoo"):
        sparse = value.tocoo()
        return [sparse.shape, sparse.row, sparse.col, sparse.data]
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(shape) > MAX_ARRAY_SIZE:
        return [shape]
    array = np.asarray(value.detach().cpu() if isinstance(value, th.Tensor) else value)
    content = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    return [array.shape, content]
