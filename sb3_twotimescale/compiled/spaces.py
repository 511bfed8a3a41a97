"""The spaces that compiled envs support. Their values are stored as rows of float32."""

import numpy as np
from gymnasium import spaces

MAX_VALUE_COUNT = 2**24  # float32 represents every integer up to this value exactly
DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# The `info` key of the action mask for a step's next observation, or for its terminal observation.
NEXT_MASKS = "next_action_masks"


def get_choice_counts(space: spaces.Space) -> np.ndarray:
    """Return the number of values of each entry of a discrete ``space``."""
    if not isinstance(space, DISCRETE_SPACES):
        raise ValueError(f"Action masks require a discrete `action_space`, not {space}")
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2).ravel()
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def get_value_counts(name: str, space: spaces.Space) -> np.ndarray:
    """Return the number of values of each entry of ``space``, or 0 for a continuous entry. ``name`` is for errors."""
    if isinstance(space, spaces.Box) and space.dtype == np.float32 and space.shape:
        return np.zeros(space.low.size, np.int64)
    if isinstance(space, DISCRETE_SPACES) and not np.any(getattr(space, "start", 0)):
        counts = get_choice_counts(space)
        if counts.max() > MAX_VALUE_COUNT:
            raise ValueError(f"`{name}` can have at most {MAX_VALUE_COUNT:,} values in an entry, not {space}")
        return counts
    raise ValueError(
        f"`{name}` must be a Box of float32 with at least one dimension, a MultiBinary, or a Discrete or "
        f"MultiDiscrete that starts at 0, not {space}"
    )


def get_mask_size(space: spaces.Space) -> int:
    """Return the length of an action mask in sb3-contrib's layout: one element for each value of each entry."""
    return int(get_choice_counts(space).sum())
