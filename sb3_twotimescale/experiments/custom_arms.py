"""Custom algorithm classes and fixed policies as the arms of a study."""

import inspect
from collections.abc import Mapping
from typing import TypeGuard

from sb3_twotimescale.checks import refuse_unknown
from sb3_twotimescale.experiments.runs import ALGORITHMS, ArmCode

_registry: dict[str, ArmCode] = {}


class _NamedCode(str):
    """A name with its class or policy attached. As a string, it passes through ``to_json_value`` unchanged."""

    code: ArmCode


def register_algorithm(name: str, algorithm: ArmCode) -> None:
    """Make a custom algorithm or policy available by name in study files and on the command line.

    :param name: the name for ``algos`` and ``algo``; case-insensitive
    :param algorithm: a subclass of an SB3 algorithm, a function from one observation to an action, or an object with
        SB3's ``predict`` method
    """
    if name.lower() in ALGORITHMS:
        raise ValueError(f"name={name!r} is reserved for a built-in algorithm. Choose another name.")
    if not _is_arm_code(algorithm):
        raise ValueError(
            f"`algorithm` for name={name!r} must be an algorithm class, a function or an object with `predict`, "
            f"not {algorithm!r}"
        )
    _registry[name.lower()] = algorithm


def replace_code_with_names(study: object) -> object:
    """Return a copy of the mapping ``study`` with a name for each class and policy under ``algos`` and ``arms``."""
    if not isinstance(study, Mapping):
        return study
    result = dict(study)
    if "algos" in study:
        if isinstance(study["algos"], list | tuple):
            result["algos"] = [_to_name(algo) for algo in study["algos"]]
        else:
            result["algos"] = _to_name(study["algos"])
    if isinstance(study.get("arms"), Mapping):
        result["arms"] = {}
        for label, arm in study["arms"].items():
            if isinstance(arm, Mapping) and "algo" in arm:
                result["arms"][label] = {**arm, "algo": _to_name(arm["algo"])}
            else:
                result["arms"][label] = _to_name(arm)
    return result


def resolve_algorithm(algo: object) -> tuple[str, ArmCode | None]:
    """Return the name for ``Run.algo`` and the code for ``Run.code``, which is ``None`` for a built-in algorithm."""
    if isinstance(algo, _NamedCode):
        name = f"own_{algo}" if algo.lower() in ALGORITHMS else str(algo)
        return name, algo.code
    name = str(algo).lower()
    refuse_unknown([name], [*ALGORITHMS, *_registry], "`algo`")
    return name, _registry.get(name)


def is_fixed_policy(code: ArmCode | None) -> TypeGuard[ArmCode]:
    """Return whether ``code`` is a policy, which is evaluated without training."""
    return code is not None and not isinstance(code, type)


def get_policy_parameters(policy: ArmCode) -> dict[str, inspect.Parameter]:
    """Return the settings of a fixed policy: the named parameters of a function after the observation."""
    if hasattr(policy, "predict"):
        return {}
    parameters = list(inspect.signature(policy).parameters.values())[1:]
    return {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _is_arm_code(value: object) -> TypeGuard[ArmCode]:
    return callable(value) or hasattr(value, "predict")


def _to_name(value: object) -> object:
    """Convert a built-in class to its zoo name, and other code to a ``_NamedCode``. Other values are unchanged."""
    if not _is_arm_code(value):
        return value
    name = getattr(value, "__name__", type(value).__name__)
    if isinstance(value, type):
        package = value.__module__.partition(".")[0]
        for algo, package_and_class_name in ALGORITHMS.items():
            if package_and_class_name == (package, name):
                return algo
    named_code = _NamedCode(name)
    named_code.code = value
    return named_code
