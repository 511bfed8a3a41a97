"""Small pieces for the arrays of SB3's buffers, which have the shape (steps, envs, ...)."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_twotimescale.engines.trees import map_leaves


def by_sample(array: np.ndarray) -> np.ndarray:
    """A buffer's array with its axes for steps and envs joined."""
    return array.reshape(-1, *array.shape[2:])


def store_row(store: Any, row: int, observations: Any) -> None:
    """Write each env's observation into a buffer's array, or its dict of arrays."""
    if type(store) is dict:
        for key, part in store.items():
            store_row(part, row, observations[key])
    else:
        store[row] = observations if observations.ndim > 1 else observations.reshape(store.shape[1:])


def take_rows(store: Any, rows: np.ndarray) -> Any:
    return {key: part.take(rows, 0) for key, part in store.items()} if type(store) is dict else store.take(rows, 0)


def for_engine(batch: Any) -> Any:
    """A batch from a buffer's own method, with arrays in the place of tensors on the CPU."""
    if not hasattr(batch, "_fields"):
        raise TypeError(f"A buffer's batches must be named tuples, as SB3's are, not {type(batch).__name__}")
    return map_leaves(lambda x: x.numpy(force=True) if isinstance(x, th.Tensor) and x.is_cpu else x, batch)


def blank_observations(space: Any, size: int) -> Any:
    """Zeros with the shape and type that ``size`` observations have in a sample."""
    if isinstance(space, spaces.Dict):
        return {key: blank_observations(part, size) for key, part in space.spaces.items()}
    return np.zeros((size, *get_obs_shape(space)), space.dtype)
