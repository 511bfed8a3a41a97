"""What W&B and studies keep of any SB3 model: its settings as plain data, and its files."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.storage.plain import as_text, is_plain


def constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named arguments of a class, with its parents' where it passes ``**kwargs`` on."""
    found: dict[str, inspect.Parameter] = {}
    for init in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        _, *parameters = inspect.signature(init).parameters.values()
        found = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


def resolved_settings(model: Any) -> dict[str, Any]:
    """The value that each of the constructor's arguments has taken in a built model."""
    names = constructor_parameters(type(model))
    found = {name: getattr(model, name) for name in names if hasattr(model, name) and not name.startswith("_")}
    return found | model.get_settings() if isinstance(model, TwoTimescaleAlgorithm) else found


def model_config(model: Any) -> dict[str, Any]:
    """A model's settings as plain data, defaults included and schedules as numbers."""
    config = resolved_settings(model)
    config |= {name: getattr(model, name) for name in ("n_envs", "engine_name") if hasattr(model, name)}
    config.pop("env", None)
    if getattr(model, "env", None) is not None:
        config["env"] = _env_id(model.env)
        config["normalize"] = model.get_vec_normalize_env() is not None
    if net_arch := getattr(config.get("policy"), "net_arch", None):
        config["net_arch"] = net_arch
    return plain_values({"algo": type(model).__name__, **config})


def save_with_statistics(model: Any, folder: Path) -> None:
    """Write ``model.zip``, and ``vecnormalize.pkl`` if the model's env normalises."""
    model.save(folder / "model.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(str(folder / "vecnormalize.pkl"))


def _env_id(env: Any) -> str | None:
    if isinstance(env, VecEnv):
        spec = env.get_attr("spec", 0)[0] if env.has_attr("spec") else None
    else:
        spec = getattr(env, "spec", None)
    return getattr(spec, "id", None)


def plain_values(value: Any) -> Any:
    """``value`` as data for JSON, with schedules as numbers and other objects as the names of their classes."""
    if isinstance(value, Enum):
        return plain_values(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PowerLaw):
        return asdict(value)
    if isinstance(value, ActionNoise) and is_plain(value):
        return as_text(value)
    if isinstance(value, Mapping):
        return {str(key): plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if isinstance(value, th.device | Path):
        return str(value)
    if isinstance(value, type):
        return value.__name__
    if callable(value) and not isinstance(value, th.nn.Module):
        try:  # a function of the progress remaining
            start, middle, end = (float(value(progress)) for progress in (1.0, 0.5, 0.0))
            return start if start == middle == end else {"start": start, "middle": middle, "end": end}
        except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError):
            pass
    return type(value).__name__
