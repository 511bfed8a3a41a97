"""Batches and observations are arrays, or dicts and named tuples of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

BRANCHES = (dict, tuple)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Apply ``change`` to everything in nested dicts and (named) tuples."""
    if type(tree) is np.ndarray:
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([map_leaves(change, value) for value in tree])
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    """Everything in nested dicts and tuples, in the order in which ``map_leaves`` visits it."""
    found = []
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple) else (tree,):
        if isinstance(part, BRANCHES):
            found += leaves(part)
        else:
            found.append(part)
    return found
