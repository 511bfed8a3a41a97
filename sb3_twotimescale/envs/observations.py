"""Observations on their way from an env or a user to the networks."""

from typing import Any

import numpy as np
from gymnasium import spaces


def copy_observations(observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: value.copy() for key, value in observations.items()}
    return observations.copy()


def start_of(space: spaces.Space) -> Any:
    """Where a space's discrete values start, by key for a Dict; None if all start at zero."""
    if isinstance(space, spaces.Dict):
        return {key: start for key, part in space.spaces.items() if (start := start_of(part)) is not None} or None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        return space.start
    return None


def shifted(values: Any, start: Any, sign: int) -> Any:
    """``values + sign * start``. SB3's networks and buffers count from zero, so ``sign`` is −1 on the way to them."""
    if isinstance(start, dict):
        return {key: shifted(value, start.get(key), sign) for key, value in values.items()}
    return values if start is None else values + sign * start


def as_batch(observation: Any, space: spaces.Space) -> tuple[Any, bool] | None:
    """An observation with a batch axis, and whether it had one. None if it isn't plainly of the space's shape."""
    if isinstance(observation, dict) and isinstance(space, spaces.Dict) and observation.keys() == space.spaces.keys():
        parts: Any = {key: as_batch(observation[key], part) for key, part in space.spaces.items()}
        kinds = {part and (len(part[0]), part[1]) for part in parts.values()}
        if len(kinds) > 1 or None in kinds:
            return None
        return {key: part[0] for key, part in parts.items()}, kinds.pop()[1]
    if isinstance(observation, tuple | dict):
        return None
    array = np.asarray(observation, order="C")
    if array.shape == space.shape:
        return array[None], False
    return (array, True) if array.shape[1:] == space.shape else None


def after_normalizing(space: Any, normalizer: Any) -> Any:
    """The space of what a ``VecNormalize`` returns. It goes on declaring integers and booleans, and returns floats."""

    def widened(part: Any) -> Any:
        return part if part.dtype.kind == "f" else spaces.Box(-np.inf, np.inf, part.shape, np.float32)

    if normalizer is None or not normalizer.norm_obs:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, widened(x) if key in normalizer.norm_obs_keys else x) for key, x in space.items()])
    return widened(space)
