"""Inferring the axis order of a problem's arrays when ``layout`` is not given."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from sb3_twotimescale.tabular.problem.arrays import LAYOUTS, MatrixLike, is_sparse_list, read_array
from sb3_twotimescale.tabular.problem.model import Model

DEFAULT_LAYOUT = "sas"


def infer_layout(arguments: Mapping[str, MatrixLike | None], read_problem: Callable[[str], Model]) -> str:
    """Return the default layout or, for arrays of shape (S, S, S), a layout under which the problem is valid.

    :param arguments: the arguments that may have three axes, by name
    :param read_problem: builds the problem under a layout, or raises ``ValueError``
    :raises ValueError: if two layouts give different valid problems
    """
    cubic_names = [name for name, value in arguments.items() if _is_cubic(name, value)]
    if not cubic_names:
        return DEFAULT_LAYOUT
    problems: dict[str, Model] = {}
    for layout in LAYOUTS:
        with suppress(ValueError):
            problems[layout] = read_problem(layout)
    first_layout = next(iter(problems), DEFAULT_LAYOUT)  # if none is valid, the caller reports the default's error
    if not all(_is_same_problem(problems[first_layout], problem) for problem in problems.values()):
        options = " or ".join(f"layout={layout!r}" for layout in problems)
        raise ValueError(
            f"The axis order of `{cubic_names[0]}` is ambiguous, because there are as many states as actions. "
            f"Specify {options}; the letters name the axes, so 'sas' is (state, action, next state)."
        )
    return first_layout


def _is_cubic(name: str, value: MatrixLike | None) -> bool:
    if value is None or is_sparse_list(value):
        return False
    shape = getattr(value, "shape", None) or read_array(name, value).shape
    return len(shape) == 3 and len(set(shape)) == 1


def _is_same_problem(first: Model, second: Model) -> bool:
    return (
        (first.transitions != second.transitions).nnz == 0
        and np.array_equal(first.payoffs, second.payoffs)
        and np.array_equal(first.ends, second.ends)
    )
