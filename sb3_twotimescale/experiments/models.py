"""Build the model of a run from its settings."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.callbacks.model_info import constructor_parameters
from sb3_twotimescale.checks import choice, flag, number, refuse_unknown
from sb3_twotimescale.experiments.envs import ENV_SETTINGS
from sb3_twotimescale.experiments.parsing import to_dict, to_json_value
from sb3_twotimescale.experiments.runs import ALGORITHMS, Run
from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.zoo.policy_selection import select_policy_name

NOISE_CLASSES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
#: Constructor arguments that the study controls, and that are therefore invalid under ``settings``.
RESERVED_SETTINGS = ("env", "seed", "verbose", "tensorboard_log", "_init_setup_model")
#: The classes that each key of ``policy_kwargs`` can select by name.
POLICY_KWARG_CLASSES = {
    "activation_fn": {
        name: getattr(th.nn, name)
        for name in ("ReLU", "Tanh", "ELU", "GELU", "LeakyReLU", "Mish", "SELU", "SiLU", "Sigmoid", "Softplus")
    },
    "optimizer_class": {
        **{name: getattr(th.optim, name) for name in ("Adam", "AdamW", "Adagrad", "NAdam", "RAdam", "RMSprop", "SGD")},
        "RMSpropTFLike": RMSpropTFLike,
    },
}


def get_algorithm_class(run: Run) -> type[BaseAlgorithm]:
    """Return the class that trains ``run``."""
    if run.code is None:
        package, class_name = ALGORITHMS[run.algo]
        return getattr(import_module(package), class_name)
    assert isinstance(run.code, type)
    if not issubclass(run.code, BaseAlgorithm):
        raise ValueError(
            f"{run.code.__name__} is not a subclass of an SB3 algorithm. If it is a policy, pass an instance."
        )
    return run.code


def make_model(run: Run, env: VecEnv) -> BaseAlgorithm:
    """Build the model of ``run`` on ``env``. An unknown or invalid setting raises a ``ValueError``."""
    algorithm_class = get_algorithm_class(run)
    parameters = constructor_parameters(algorithm_class)
    _check_setting_names(run.settings, parameters)

    kwargs: dict[str, Any] = {
        key: _parse_linear_schedule(value)
        for key, value in run.settings.items()
        if key not in ENV_SETTINGS and "." not in key
    }
    if not any(base.__module__.startswith("sb3_twotimescale.") for base in algorithm_class.__mro__):
        kwargs = {key: _validate_sb3_setting(key, value, parameters.get(key)) for key, value in kwargs.items()}
    if isinstance(kwargs.get("train_freq"), list):
        kwargs["train_freq"] = tuple(kwargs["train_freq"])
    if "noise_type" in kwargs:
        kwargs["action_noise"] = _make_action_noise(kwargs.pop("noise_type"), kwargs.pop("noise_std", None), env)

    policy_class = None
    if "policy" in parameters and ("policy" in kwargs or parameters["policy"].default is inspect.Parameter.empty):
        aliases = algorithm_class.policy_aliases
        policy_name = kwargs.get("policy") or _get_default_policy_name(aliases, env)
        kwargs["policy"] = choice("policy", policy_name, aliases)
        policy_class = aliases[policy_name]
    if "policy_kwargs" in kwargs:
        kwargs["policy_kwargs"] = _parse_policy_kwargs(kwargs["policy_kwargs"], policy_class)

    # A dotted key such as `tau.scale` overrides one field of the class's default power law.
    field_overrides = {key: value for key, value in run.settings.items() if "." in key}
    if field_overrides:
        default_model = algorithm_class(env=env, **kwargs)
        for key, value in field_overrides.items():
            name, _, field = key.partition(".")
            default = getattr(default_model, name)
            if not isinstance(default, PowerLaw):
                raise ValueError(f"cannot set `{key}`: the default `{name}` of {run.algo} is not a power law")
            kwargs.setdefault(name, asdict(default))[field] = value

    if "seed" not in parameters:
        raise ValueError(f"The constructor of {algorithm_class.__name__} must accept `env` and `seed`.")
    return algorithm_class(env=env, seed=run.seed, **kwargs)


def _check_setting_names(settings: Mapping[str, object], parameter_names: Collection[str]) -> None:
    reserved_names = sorted(settings.keys() & RESERVED_SETTINGS)
    if reserved_names:
        raise ValueError(f"The study sets `{reserved_names[0]}`, so it is not allowed under `settings`.")
    valid_names = [*parameter_names, *ENV_SETTINGS]
    if "action_noise" in parameter_names:
        valid_names += ["noise_type", "noise_std"]
    refuse_unknown([key.partition(".")[0] for key in settings], valid_names)


def _parse_linear_schedule(value: object) -> object:
    """Convert the zoo's ``lin_3e-4`` to a schedule that decays to zero. Other values are unchanged."""
    if isinstance(value, str) and (match := re.fullmatch(r"lin_(.+)", value)):
        return LinearSchedule(start=number(value, match[1], 0), end=0.0, end_fraction=1.0)
    return value


def _validate_sb3_setting(name: str, value: object, parameter: inspect.Parameter | None) -> object:
    """Convert ``value`` to the type of the parameter's default.

    SB3's classes do not validate types: they would fail during training, or treat ``"false"`` as true.
    """
    default = None if parameter is None else parameter.default
    if isinstance(default, bool):
        return flag(name, value)
    if isinstance(default, int | float) and isinstance(value, dict):
        raise ValueError(f"`{name}` can be a power law only for the tt_ algorithms, but is {value!r}")
    if isinstance(default, int | float) and isinstance(value, str):
        with suppress(ValueError):
            return int(value)
        return to_json_value(number(name, value))
    return value


def _make_action_noise(noise_type: str, noise_std: object, env: VecEnv) -> ActionNoise:
    noise_class: Callable[..., ActionNoise] = NOISE_CLASSES[choice("noise_type", noise_type, NOISE_CLASSES)]
    shape = env.action_space.shape or ()
    sigma = number("noise_std", noise_std, 0)
    return noise_class(mean=np.zeros(shape), sigma=sigma * np.ones(shape))


def _get_default_policy_name(aliases: Collection[str], env: VecEnv) -> str:
    name = select_policy_name(env.observation_space)
    recurrent_name = name.replace("Policy", "LstmPolicy")
    return recurrent_name if recurrent_name in aliases else name


def _parse_policy_kwargs(value: object, policy_class: type | None) -> dict[str, Any]:
    policy_kwargs = to_json_value(to_dict("policy_kwargs", value))  # a copy, because SB3 modifies it
    if policy_class is not None:
        refuse_unknown(policy_kwargs, constructor_parameters(policy_class), "`policy_kwargs` key")
    for key, classes in POLICY_KWARG_CLASSES.items():
        if key in policy_kwargs:
            class_name = str(policy_kwargs[key]).rpartition(".")[2]
            canonical_names = {name.lower(): name for name in classes}
            class_name = canonical_names.get(class_name.lower(), class_name)
            policy_kwargs[key] = classes[choice(key, class_name, classes)]
    if isinstance(policy_kwargs.get("net_arch"), int):
        policy_kwargs["net_arch"] = [policy_kwargs["net_arch"]]
    return policy_kwargs
