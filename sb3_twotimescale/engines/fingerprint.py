"""Noticing, in a microsecond or two, that an attribute, a method or a hook has been added, removed or replaced."""

import gc
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from numba import types

from sb3_twotimescale.engines.recognition import instance_changes, methods
from sb3_twotimescale.jit import entry_point, kernel

# Three functions of Python's stable C API. The same checks written in Python would take ten times as long.
_dict_size = types.ExternalFunction("PyDict_Size", types.intp(types.intp))
_dict_item = types.ExternalFunction("PyDict_GetItem", types.intp(types.intp, types.intp))
_dict_next: Any = types.ExternalFunction("PyDict_Next", types.int32(*[types.intp] * 4))


@kernel
def _unchanged(rows: np.ndarray) -> bool:
    """Each row has the id of a dict, then either the ids of a key and of its value, or 0 and the dict's size.

    Its last entry notes where the key was found, since looking there again is quicker than hashing. The first row is
    working memory for the position, the key and the value that ``PyDict_Next`` gives.
    """
    at, step = np.intp(rows.ctypes.data), rows.itemsize
    for i in range(1, len(rows)):
        namespace, key, expected, rows[0, 0] = rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3]
        if not (key and expected):
            if (_dict_item(namespace, key) if key else _dict_size(namespace)) != expected:
                return False
        elif not (_dict_next(namespace, at, at + step, at + 2 * step) and rows[0, 2] == expected and rows[0, 1] == key):
            if _dict_item(namespace, key) != expected:
                return False
            rows[0, 0] = rows[i, 3] = 0
            while _dict_next(namespace, at, at + step, at + 2 * step) and rows[0, 1] != key:
                rows[i, 3] = rows[0, 0]
    return True


unchanged = entry_point(_unchanged)


class Fingerprint:
    """Remembers, by identity, what some dicts hold. It keeps those objects alive, so that no id is reused."""

    def __init__(self, *parts: "Fingerprint") -> None:
        """:param parts: fingerprints whose present contents this one includes"""
        self._parts = parts
        self._entries: dict[tuple[int, int], tuple[Any, ...]] = {}
        self._conditions: list[Callable[[], bool]] = [condition for part in parts for condition in part._conditions]
        self._rows: np.ndarray | None = None

    def watch_keys(self, namespace: dict[Any, Any], keys: Iterable[Any]) -> None:
        """Watch the values under ``keys``, or that there are none."""
        self._rows, own = None, {key: key for key in namespace}
        for key in (own.get(key, key) for key in keys):  # the dict's own object, which an equal string needn't be
            expected = id(namespace[key]) if key in namespace else 0
            self._entries[id(namespace), id(key)] = (expected, namespace, key, namespace.get(key))

    def watch(self, namespace: dict[Any, Any], keys: Iterable[Any] | None = None) -> None:
        """Watch a dict's size, and the values under ``keys``, or else all of them."""
        self._entries[id(namespace), 0] = (len(namespace), namespace)
        self.watch_keys(namespace, list(namespace) if keys is None else keys)

    def watch_class(self, kind: type, names: Collection[str] | None = None, skip: type = object) -> None:
        """Watch ``names``, or else all methods, in a class and in those of its bases that ``skip`` doesn't have."""
        for base in (base for base in kind.__mro__ if base not in skip.__mro__):
            (namespace,) = gc.get_referents(vars(base))  # the dict behind the read-only view
            if names is not None:
                self.watch_keys(namespace, names)
            elif (id(namespace), 0) not in self._entries:
                self.watch(namespace, (name for name, _ in methods(base)))

    def watch_object(self, value: Any, keys: Iterable[str] = ()) -> None:
        """Watch all the methods of an object, and the attributes ``keys``."""
        self.watch(vars(value), [*keys, *instance_changes(value)])
        self.watch_class(type(value))

    def require(self, condition: Callable[[], bool]) -> None:
        """Watch something that no dict holds."""
        self._conditions.append(condition)

    def _table(self) -> np.ndarray:
        if self._rows is None:
            rows = np.array([(0, 0, 0, 0), *((*place, entry[0], 0) for place, entry in self._entries.items())], np.intp)
            self._rows = np.concatenate([rows, *(part._table()[1:] for part in self._parts)])
        return self._rows

    def holds(self) -> bool:
        rows = self._table() if self._rows is None else self._rows
        return unchanged(rows) and (not self._conditions or all(condition() for condition in self._conditions))
