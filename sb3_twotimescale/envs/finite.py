"""Keeping NaN and infinity out of the buffers and the weights."""

import math
from typing import Any

import numpy as np

from sb3_twotimescale.jit import kernel

FLOAT32 = np.dtype(np.float32)
FLOAT32_MAX = float(np.finfo(np.float32).max)


@kernel
def _largest(values: np.ndarray) -> float:
    largest = 0.0
    for value in values.flat:
        if not abs(value) <= FLOAT32_MAX:
            return np.inf
        largest = max(largest, abs(value))
    return largest


@kernel
def _largest_if_finite(observations: np.ndarray, rewards: np.ndarray) -> float:
    return _largest(rewards) if _largest(observations) < np.inf else np.inf


def largest_reward(observations: Any, rewards: np.ndarray) -> float:
    """The size of a step's largest reward; infinite if that or an observation isn't finite."""
    if type(observations) is np.ndarray and observations.dtype is rewards.dtype is FLOAT32:
        return _largest_if_finite(observations, rewards)
    return magnitude(rewards) if magnitude(observations) < math.inf else math.inf


def magnitude(values: Any) -> float:
    """The largest size among the floats in an array or a dict of arrays; infinite if one doesn't fit a float32."""
    if type(values) is np.ndarray and values.dtype is FLOAT32:
        return _largest(values)
    if isinstance(values, dict):
        return max(map(magnitude, values.values()))
    values = np.asarray(values)
    return _largest(values.astype(float, copy=False).ravel()) if values.dtype.kind == "f" else 0.0


def refuse_non_finite(what: str, values: Any, timestep: int, first_env: int = 0) -> None:
    """Raise if ``values``, with one entry for each env, hold a NaN or an infinity."""
    if magnitude(values) < math.inf:
        return
    for part in values.values() if isinstance(values, dict) else [values]:
        for i, value in enumerate(part, first_env):
            if magnitude(value) == math.inf:
                raise ValueError(
                    f"Env {i} returned a non-finite {what} at step {timestep}: "
                    f"{np.array2string(np.asarray(value), threshold=20)}. The model has not learned from it."
                )
