"""Copy a user's functions, and the helper functions that they call, with bounds checking enabled."""

import dis
import hashlib
import random
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

JIT_OPTIONS: dict[str, Any] = {
    "boundscheck": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def _iter_dotted_names(code: CodeType) -> Iterator[list[str]]:
    """Yield each global or free variable that ``code`` reads, with its attribute chain, as in ``np.linalg.norm``."""
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if names and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if names:
                yield names
            names = [instruction.argval] if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_dotted_names(constant)


def _is_helper(value: Any) -> bool:
    """Return whether ``value`` is a function that must be compiled, unlike ``np.ones``, which numba implements."""
    if not isinstance(value, FunctionType):
        return numba.extending.is_jitted(value)
    if str(value.__module__).startswith("sb3_twotimescale."):
        return True
    cpu_target.target_context.refresh()
    try:
        cpu_target.typing_context.resolve_value_type(value)
    except ValueError:
        return True
    return False


def _is_global_generator(value: object) -> bool:
    """Return whether ``value`` is a random generator, or a method of one, that is not the env's ``rng`` argument."""
    owner = getattr(value, "__self__", None)
    if isinstance(owner, np.random.RandomState | random.Random):
        return True
    return value is random.random or isinstance(value, np.random.Generator)


class BoundsCheckedCopier:
    """Creates the copies. ``dependencies`` lists their code objects and the values that numba treats as constants."""

    def __init__(self) -> None:
        self.dependencies: list[object] = []
        self._copies: dict[FunctionType, Dispatcher] = {}

    def copy_function(self, original: Callable[..., object]) -> Dispatcher:
        """Return an uncompiled numba copy of ``original``, bound to a snapshot of its globals and closure."""
        original = getattr(original, "py_func", original)
        if not isinstance(original, FunctionType):
            raise TypeError(f"A compiled env requires Python functions, not {original!r}. Pass values in `params`.")
        self.dependencies += [original.__code__, dumps(original.__defaults__)]
        if original in self._copies:
            return self._copies[original]

        code = original.__code__
        scope = dict(original.__globals__)
        free_variables = zip(code.co_freevars, original.__closure__ or (), strict=True)
        cells = {name: CellType(cell.cell_contents) for name, cell in free_variables}
        copy = FunctionType(code, scope, original.__name__, original.__defaults__, tuple(cells.values()))
        self._copies[original] = numba.njit(**JIT_OPTIONS)(copy)

        paths = list(_iter_dotted_names(code))
        for name in dict.fromkeys(path[0] for path in paths):
            attributes = [path[1:] for path in paths if path[0] == name]
            if name in cells:
                cell = cells[name]
                cell.cell_contents = self._copy_value(cell.cell_contents, attributes, original)
            elif name in scope:
                scope[name] = self._copy_value(scope[name], attributes, original)
        return self._copies[original]

    def _copy_value(self, value: Any, attributes: list[list[str]], caller: FunctionType) -> Any:
        """Return the replacement for ``value`` in the copy of ``caller``, which reads the chains in ``attributes``."""
        if _is_global_generator(value):
            raise TypeError(
                f"`{caller.__name__}` uses a global random generator, which compiled code can neither seed nor "
                "save. Use the `rng` argument instead."
            )
        if _is_helper(value):
            return self.copy_function(value)
        if not isinstance(value, ModuleType):
            self.dependencies.append(value if callable(value) else hashlib.sha256(dumps(value)).digest())
            return value

        members = {}
        for name in dict.fromkeys(path[0] for path in attributes if path and hasattr(value, path[0])):
            member_attributes = [path[1:] for path in attributes if path[:1] == [name]]
            members[name] = self._copy_value(getattr(value, name), member_attributes, caller)
        if all(member is getattr(value, name) for name, member in members.items()):
            return value
        module = ModuleType(value.__name__)
        vars(module).update(vars(value) | members)
        return module
