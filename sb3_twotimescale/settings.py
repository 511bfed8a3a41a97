"""Settings that are checked whenever they are set: at construction, on load, or by assignment."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_twotimescale.checks import choice, integer, number
from sb3_twotimescale.schedules import read_step_size


class Default(Enum):
    """The default of an argument for which None has a meaning of its own."""

    DEFAULT = "DEFAULT"

    def __repr__(self) -> str:
        return self.name


DEFAULT = Default.DEFAULT


@dataclass(frozen=True)
class Withheld:
    """Stands in for a pickled field of a file that was loaded without ``allow_pickle=True``.

    :param record: the field as it was saved, which ``save`` writes back untouched
    """

    name: str
    record: Any

    def refusal(self) -> ValueError:
        return ValueError(
            f"`{self.name}` was saved as a pickle, which can run any code. Give it again, as in "
            f"`load(path, {self.name}=...)`, or load with `allow_pickle=True` if you trust the file."
        )


@dataclass(frozen=True)
class LinearDecay:
    """The zoo's ``lin_`` schedule, in a form that loads without the zoo."""

    initial_value: float

    def __call__(self, progress_remaining: float) -> float:
        return self.initial_value * progress_remaining


def setting(read: Callable[..., Any], *limits: Any, optional: bool = False, fixed: bool = False, **options: Any) -> Any:
    """Declare an attribute whose values pass through ``read(name, value, *limits, **options)``.

    :param optional: let None through
    :param fixed: refuse a change once the model has been built
    """

    def checked(name: str, value: Any) -> Any:
        return None if optional and value is None else read(name, value, *limits, **options)

    return Setting(checked, fixed)


class Setting:
    """A descriptor without ``__get__``, so reading costs no more than for a plain attribute.

    The model's ``_check_assignment`` can refuse a new value. After each assignment, its ``_on_setting`` is called.
    """

    def __init__(self, read: Callable[[str, Any], Any], fixed: bool = False) -> None:
        self._read, self._fixed = read, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: Any, value: Any) -> None:
        attributes = vars(model)
        value = self._parse(value)
        if "policy" in attributes and not _is_same(value, previous := attributes.get(self.name)):
            if self._fixed:
                raise ValueError(f"`{self.name}` can't change once the model is built. Give it to the constructor.")
            attributes[self.name] = value
            try:
                model._check_assignment(self.name)
            finally:
                attributes[self.name] = previous
        attributes[self.name] = value
        model._on_setting(self.name)

    def restore(self, model: Any, value: Any) -> None:
        """Assign a value from a file. The caller rebuilds whatever depends on it."""
        vars(model)[self.name] = self._parse(value)
        model._on_setting(self.name)

    def _parse(self, value: Any) -> Any:
        return value if isinstance(value, Withheld) else self._read(self.name, value)


def _is_same(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except ValueError:  # dicts that contain arrays
        return False


class SlowStep(Setting):
    """The slow step size. Left at None, it follows the other settings through the model's ``_derived_slow_step``."""

    def __init__(self, high: float = math.inf) -> None:
        super().__init__(lambda name, value: None if value is None else read_step_size(name, value, high))

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        given = vars(model)[self.name]
        return model._derived_slow_step() if given is None else given


def read_radius(name: str, value: Any) -> float | str:
    if isinstance(value, str) and value == "auto":
        return value
    return number(name, value, 0, above=True)


def read_limit(name: str, value: Any) -> float | None:
    """A positive bound; infinity, like None, turns it off."""
    return None if value == math.inf else number(name, value, 0, above=True)


def read_any(name: str, value: Any) -> Any:
    return value


def read_seed(name: str, value: Any) -> int:
    return integer(name, value, 0, sys.maxsize)


def read_train_freq(name: str, value: Any) -> TrainFreq:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = choice(name, getattr(unit, "value", unit), ("step", "episode"))
    return TrainFreq(integer(name, count, 1), TrainFrequencyUnit(unit))


def read_mapping(name: str, value: Any) -> dict[str, Any]:
    """A dict of one's own, so that filling in defaults never changes the caller's."""
    if not isinstance(value, dict | None):
        raise ValueError(f"`{name}` must be a dict, not {value!r}")
    return dict(value or {})
