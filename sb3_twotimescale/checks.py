"""Reading users' settings, and the errors that name what is wrong with them."""

import math
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any, TypeVar

T = TypeVar("T")

NON_FINITE_OBSERVATION = "An observation is not finite: it has a NaN or an infinity in it"


class DivergenceError(ValueError):
    """The iterates left every bound. A ``ValueError``, so that the zoo's optimiser prunes the trial."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> float:
    """Read a finite number in ``[low, high]``, also from a NumPy scalar or a string such as YAML's ``1e-3``.

    :param above: refuse ``low`` itself
    """
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"`{name}` must be a finite number, not {value!r}")
    if result < low or result > high or (above and result == low):
        limits = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        limits += [f"at most {high:g}"] if high < math.inf else []
        raise ValueError(f"`{name}` must be {' and '.join(limits)}, not {value!r}")
    return result


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Read a whole number in ``[low, high]``; ``1e5`` counts as one."""
    result = number(name, value, low, high)
    if not result.is_integer():
        raise ValueError(f"`{name}` must be a whole number, not {value!r}")
    return int(value) if hasattr(value, "__index__") else int(result)


def flag(name: str, value: Any) -> bool:
    """Read true or false. The string ``"false"`` is refused, since Python would take it for true."""
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: T, options: Collection[T]) -> T:
    """Read one of ``options``."""
    if value not in list(options):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def refuse_unknown(given: Iterable[Any], known: Collection[str], what: str = "setting") -> None:
    """Raise for the first of ``given`` that isn't ``known``, naming the nearest one that is."""
    for key in given:
        if key not in known:
            nearest = get_close_matches(str(key), known, n=1, cutoff=0.5)
            hint = f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from {', '.join(sorted(known))}."
            raise ValueError(f"Unknown {what} `{key}`. {hint}")
