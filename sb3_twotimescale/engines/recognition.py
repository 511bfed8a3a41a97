"""Telling a stock object, which a quick path may stand in for, from one that a user has changed."""

import inspect
from abc import ABC
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Generic, get_origin

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy

LIBRARIES = frozenset(
    {"torch", "numpy", "gymnasium", "stable_baselines3", "sb3_contrib", "rl_zoo3", "sb3_twotimescale"}
)
DECORATORS = ("contextlib", "typing_extensions", "warnings", "_py_warnings")  # libraries wrap functions in these
# Methods that have done their work once an object exists.
CONSTRUCTION = frozenset(
    {"__init__", "__new__", "_build", "_build_mlp_extractor", "make_q_net", "make_features_extractor", "_setup_model"}
    | {"reset_parameters", "init_weights", "_get_constructor_parameters", "__repr__", "extra_repr"}
)
# Python 3.14 stores the annotations of a class as a function under one of these names.
ANNOTATION_FUNCTIONS = frozenset({"__annotate__", "__annotate_func__"})


def is_library_module(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in LIBRARIES


def is_library_class(kind: type) -> bool:
    return is_library_module(kind.__module__) or kind.__module__ == "builtins" or kind in (ABC, Generic)


def unwrap(method: Any) -> Any:
    """The function behind an entry of a class."""
    return method.fget if isinstance(method, property) else getattr(method, "__func__", method)


def is_library_function(function: Any) -> bool:
    """Its globals tell where a function was written, even if ``functools.wraps`` has given it another's name."""
    if type(function) is FunctionType:
        home = function.__globals__.get("__name__")
        return is_library_module(home) or (
            home in DECORATORS and is_library_function(vars(function).get("__wrapped__"))
        )
    return isinstance(function, type) or inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)


def methods(kind: type) -> Iterator[tuple[str, Any]]:
    """The name and function of each method and property that a class itself defines."""
    entries = ((name, unwrap(entry)) for name, entry in vars(kind).items() if name not in ANNOTATION_FUNCTIONS)
    return ((name, entry) for name, entry in entries if callable(entry) and get_origin(entry) is None)  # no type alias


def library_base(kind: type) -> type:
    """``kind``, or the first library class that it extends."""
    return next(base for base in kind.__mro__ if is_library_class(base))


def class_changes(kind: type) -> dict[str, Any]:
    """The library methods that a user's subclass overrides, or that were patched on a library's class."""
    bases = [base for base in kind.__mro__ if is_library_class(base)]
    changes: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        for name, function in methods(base):
            if base in bases:
                changed = is_library_module(base.__module__) and not is_library_function(function)
            else:
                special = name.startswith("__") or isinstance(vars(base)[name], property)
                changed = special or any(name in vars(other) for other in bases)
            if changed and name not in CONSTRUCTION:
                changes[name] = function
    return changes


def instance_changes(value: Any) -> dict[str, Any]:
    """The methods that were replaced by assigning to an object."""
    kind = type(value)
    return {name: entry for name, entry in vars(value).items() if callable(entry) and callable(getattr(kind, name, 0))}


def changes(value: Any) -> dict[str, Any]:
    return class_changes(type(value)) | instance_changes(value)


def why_not_stock(value: Any, *kinds: type) -> str | None:
    """What keeps ``value`` from behaving exactly as one of ``kinds``; None if nothing does."""
    name = type(value).__name__
    if library_base(type(value)) not in kinds:
        return f"{name} is not {' or '.join(kind.__name__ for kind in kinds)}"
    return next((f"`{name}.{method}` is not the stock method" for method in changes(value)), None)


def replaces(value: Any, base: type, *names: str) -> bool:
    """Whether one of these methods of ``value`` is anything but the unpatched one of ``base``."""
    functions = ((getattr(getattr(value, name), "__func__", None), getattr(base, name)) for name in names)
    return any(own is not stock or not is_library_function(own) for own, stock in functions)


def predicts_itself(policy: Any, *names: str) -> bool:
    """Whether a policy has its own way between arrays and tensors: in the methods ``names``, or else in any."""
    stock = MaskableActorCriticPolicy if isinstance(policy, MaskableActorCriticPolicy) else BasePolicy
    return replaces(policy, stock, *(names or ("predict", "obs_to_tensor", "scale_action", "unscale_action")))
