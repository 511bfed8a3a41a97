"""The config key ``compiled``, which makes ``train`` use ``make_compiled_env`` for training and evaluation."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import gymnasium as gym
from rl_zoo3 import exp_manager
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.checks import flag
from sb3_twotimescale.compiled import make_compiled_env
from sb3_twotimescale.core.evaluation import EvalCallback
from sb3_twotimescale.zoo.type_aliases import ExtendedManager, Hyperparameters

CONFIG_KEY = "compiled"
# A context variable, because a search can build envs in several threads.
_is_compiled_requested = ContextVar("is_compiled_requested", default=False)


def read_compiled_key(original: Callable[..., Hyperparameters], manager: ExtendedManager) -> Hyperparameters:
    """Move ``compiled`` from the settings, which the zoo passes to the model, to ``manager``."""
    settings, saved_settings = original(manager)
    manager.compiled = flag(CONFIG_KEY, settings.pop(CONFIG_KEY, False))
    manager.use_masking = settings.get("use_masking", False)
    for key in ("env_wrapper", "monitor_kwargs"):
        if manager.compiled and settings.get(key):
            raise ValueError(f"`{CONFIG_KEY}` is true, but `{key}` requires Python envs.")
    return settings, saved_settings


def create_envs(original: Callable[..., VecEnv], manager: ExtendedManager, *args: object, **kwargs: object) -> VecEnv:
    """Have ``make_vec_env`` replace the innermost ``VecEnv``, so that the zoo still applies its wrappers."""
    token = _is_compiled_requested.set(getattr(manager, "compiled", False))
    try:
        return original(manager, *args, **kwargs)
    finally:
        _is_compiled_requested.reset(token)


def make_vec_env(
    original: Callable[..., VecEnv], env_factory: Callable[..., gym.Env], *args: object, **kwargs: Any
) -> VecEnv:
    """Return a compiled env if ``create_envs`` requested one."""
    if not _is_compiled_requested.get():
        return original(env_factory, *args, **kwargs)
    supported_kwargs = {key: kwargs[key] for key in ("n_envs", "seed", "monitor_dir", "env_kwargs")}
    return make_compiled_env(env_factory, **supported_kwargs)


def create_callbacks(original: Callable[..., None], manager: ExtendedManager) -> None:
    """Substitute this package's ``EvalCallback``, which evaluates inside a kernel and supports action masks."""
    if not (getattr(manager, "compiled", False) or manager.use_masking):
        return original(manager)
    with patch.object(exp_manager, "EvalCallback", EvalCallback):
        return original(manager)
