"""Compile an env's functions into one entry point, which the stepping kernel calls by address."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.codegen import CPUCodegen
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from sb3_twotimescale.compiled.bounds_checking import BoundsCheckedCopier
from sb3_twotimescale.compiled.env import Params
from sb3_twotimescale.compiled.kernels import MASK, OBSERVE, RESET, STEP
from sb3_twotimescale.compiled.memory import get_packed_type, make_reader
from sb3_twotimescale.jit import KernelCache

SIGNATURE = (types.int64, types.int64)
ARGUMENT_NAMES = {
    "reset": ("state", "params", "rng"),
    "step": ("state", "action", "params", "rng"),
    "observe": ("state", "observation", "params"),
    "action_masks": ("state", "mask", "params"),
}
# The key contains everything that the machine code depends on.
_entry_point_cache: dict[tuple[object, ...], Any] = {}


class Arguments(NamedTuple):
    """The arguments of one env's functions. ``outcome`` receives the ``(reward, terminated)`` of ``step``."""

    state: np.ndarray
    action: np.ndarray
    observation: np.ndarray
    mask: np.ndarray
    params: tuple[np.ndarray, ...]
    rng: np.random.Generator
    outcome: np.ndarray


class _BuiltInCache(KernelCache):
    """A disk cache with a fixed ``key``. numba's own key for a closure differs in each process."""

    def __init__(self, function: Callable[[int, int], int], key: str) -> None:
        super().__init__(function)
        self._key = key

    def _index_key(self, signature: object, codegen: CPUCodegen) -> tuple[str, object]:
        return self._key, codegen.magic_tuple()


def skip_masking(state: np.ndarray, mask: np.ndarray, params: Params) -> None:
    """The ``action_masks`` function of an env without masks."""


def _make_entry_point(
    arguments_type: types.NamedTuple, reset: Dispatcher, step: Dispatcher, observe: Dispatcher, action_masks: Dispatcher
) -> Callable[[int, int], int]:
    read_arguments = make_reader(arguments_type)

    def call(table_address: int, function_id: int) -> int:
        state, action, observation, mask, params, rng, outcome = read_arguments(table_address)
        if function_id == STEP:
            outcome[0], outcome[1] = step(state, action, params, rng)
        elif function_id == OBSERVE:
            observation.fill(0)
            observe(state, observation, params)
        elif function_id == RESET:
            state.fill(0)
            reset(state, params, rng)
        elif function_id == MASK:
            mask.fill(True)
            action_masks(state, mask, params)
        return 0

    return call


def _get_field_type(arguments_type: types.NamedTuple, field: str) -> Any:
    return arguments_type[arguments_type.fields.index(field)]


def _check_function(name: str, function: Any, arguments_type: types.NamedTuple) -> None:
    """Compile ``function`` separately and check its signature, so that an error can name it."""
    signature = tuple(_get_field_type(arguments_type, argument) for argument in ARGUMENT_NAMES[name])
    usage = f"`{name}({', '.join(ARGUMENT_NAMES[name])})`"
    try:
        inspect.signature(function.py_func).bind(*signature)
    except TypeError as error:
        raise TypeError(f"The signature of the env's function must be {usage}: {error}") from None
    try:
        function.compile(signature)
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise TypeError(f"numba can't compile the env's {usage}:\n{error}") from None

    return_type = function.overloads[signature].signature.return_type
    if name != "step" and return_type != types.none:
        raise TypeError(f"The env's {usage} must modify its array in place and return None, not {return_type}")
    scalar_types = (types.Float, types.Integer, types.Boolean)
    is_pair = isinstance(return_type, types.BaseTuple) and len(return_type) == 2
    if name == "step" and not (is_pair and all(isinstance(item, scalar_types) for item in return_type)):
        raise TypeError(f"The env's {usage} must return `(reward, terminated)`, not {return_type}")


def _compute_cache_key(functions: dict[str, Any], arguments_type: types.NamedTuple) -> str | None:
    """Hash ``functions`` if all are built in. Return None for user code, whose dependencies are unknown."""
    package_directory = Path(__file__).parent
    paths = [Path(function.__code__.co_filename) for function in functions.values()]
    if any(path.parent != package_directory for path in paths):
        return None
    function_names = [f"{function.__module__}.{function.__name__}" for function in functions.values()]
    param_names = _get_field_type(arguments_type, "params").fields
    sources = [path.read_bytes() for path in paths]
    text = repr((function_names, str(arguments_type), param_names, sources))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compile_functions(functions: dict[str, Any], arguments: Arguments) -> int:
    """Return the address of a numba function ``call(table_address, function_id)`` that dispatches to ``functions``.

    :param functions: the env's Python functions by name; ``action_masks`` may be None
    :param arguments: an example of the packed value at ``table_address``
    """
    functions = functions | {"action_masks": functions["action_masks"] or skip_masking}
    arguments_type = get_packed_type(arguments)
    copier = BoundsCheckedCopier()
    checked_functions = {name: copier.copy_function(function) for name, function in functions.items()}
    key = (arguments_type, *copier.dependencies)
    if key not in _entry_point_cache:
        entry_point = _make_entry_point(arguments_type, **checked_functions)
        disk_cache_key = _compute_cache_key(functions, arguments_type)
        if disk_cache_key is None:
            for name, function in checked_functions.items():
                _check_function(name, function, arguments_type)
        # Cached code from different processes must not share a symbol.
        entry_point.__qualname__ = f"call_{disk_cache_key}"
        dispatcher: Any = numba.njit(entry_point)
        if disk_cache_key is not None:
            with suppress(RuntimeError):  # no cache directory is writable
                dispatcher._cache = _BuiltInCache(entry_point, disk_cache_key)
        dispatcher.compile(SIGNATURE)
        _entry_point_cache[key] = dispatcher
    result = _entry_point_cache[key].overloads[SIGNATURE]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
