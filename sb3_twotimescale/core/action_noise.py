"""Keeping an ``action_noise`` in step with the envs and their episodes."""

from typing import Any

import numpy as np
from stable_baselines3.common.noise import VectorizedActionNoise

from sb3_twotimescale.storage.plain import plain_entries


def read_noise(name: str, noise: Any) -> Any:
    if not (callable(noise) and hasattr(noise, "reset")) or isinstance(noise, type):
        raise ValueError(f"`{name}` must be an ActionNoise, such as NormalActionNoise(mean, sigma), not {noise!r}")
    return noise


def for_envs(noise: Any, n_envs: int) -> Any:
    """``noise`` with one process for each env."""
    if isinstance(noise, VectorizedActionNoise):
        return noise if noise.n_envs == n_envs else for_envs(noise.base_noise, n_envs)
    return noise if noise is None or n_envs == 1 else VectorizedActionNoise(noise, n_envs)


def add_noise(actions: np.ndarray, noise: Any) -> np.ndarray:
    """The noisy ``actions``, within [−1, 1]."""
    values = noise()
    try:
        actions = actions + np.broadcast_to(values, actions.shape)
    except ValueError:
        raise ValueError(
            f"`action_noise` gives the shape {np.shape(values)}, but the envs' actions have {actions.shape}"
        ) from None
    return np.minimum(np.maximum(actions, -1), 1).astype(np.float32)


def restart_noise(noise: Any, ended: list[int]) -> None:
    if isinstance(noise, VectorizedActionNoise):
        noise.reset(ended)
    elif noise is not None and ended:
        noise.reset()


def _processes(noise: Any) -> list[Any]:
    return noise.noises if isinstance(noise, VectorizedActionNoise) else [noise] * hasattr(noise, "__dict__")


def get_noise_state(noise: Any) -> list[dict[str, Any]]:
    """The plain attributes of each process, by which one of a user's class goes on without being unpickled."""
    return [plain_entries(vars(process)) for process in _processes(noise)]


def set_noise_state(noise: Any, states: list[dict[str, Any]]) -> None:
    for process, state in zip(_processes(noise), states, strict=False):
        if vars(process).keys() >= state.keys():
            vars(process).update(state)
