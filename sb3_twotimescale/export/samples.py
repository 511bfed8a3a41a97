"""Sample observations and masks for verifying an exported policy, without advancing any other random generator."""

from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from sb3_twotimescale.compiled.spaces import get_choice_counts
from sb3_twotimescale.envs.statistics import by_key
from sb3_twotimescale.export.preprocessing import get_observation_starts

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

Batch = dict[str | None, np.ndarray]  # raw observations in the model's axis order, by the keys of `by_key`

MAX_FINITE_BOUND = 1e9  # a larger bound of a Box is treated as infinite
NOISE_SCALES = (0.1, 1.0, 3.0, 10.0)  # in units of the stored observations' standard deviation


def _read_buffer(model: "Model", row_count: int, rng: np.random.Generator) -> Batch | None:
    """Return up to ``row_count`` stored observations, or None. This avoids ``sample``, which may modify a buffer."""
    buffer = vars(model).get(model.BUFFER)  # `getattr` would allocate a loaded model's replay buffer
    if buffer is None or buffer.size() == 0:
        return None
    size = buffer.size() * buffer.n_envs
    indices = rng.choice(size, min(row_count, size), replace=False)
    if isinstance(buffer, FrameStackReplayBuffer):
        rows, env_indices = np.divmod(indices, buffer.n_envs)
        stacks = np.empty((2, len(indices), *buffer.obs_shape), buffer.observation_space.dtype)
        buffer.gather(rows, rows, env_indices, stacks)
        return {None: stacks[0]}
    arrays = by_key(getattr(buffer, "observations", None))
    subspaces = by_key(model.observation_space)
    if not all(isinstance(arrays.get(key), np.ndarray) for key in subspaces):  # a custom buffer
        return None
    batch = {key: arrays[key].reshape(-1, *space.shape)[indices] for key, space in subspaces.items()}
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and isinstance(buffer, RolloutBuffer):  # a replay buffer stores raw observations
        batch = by_key(normalizer.unnormalize_obs(batch.get(None, batch)))
    starts = get_observation_starts(model)
    return {key: (batch[key] + starts.get(key, 0)).astype(space.dtype) for key, space in subspaces.items()}


def _sample_space(
    space: spaces.Space, stored: np.ndarray | None, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample from ``space``. For a float Box, half of the rows are normal around the mean of ``stored``, or 0."""
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        space = deepcopy(space)
        space.seed(int(rng.integers(2**31)))
        return np.array([space.sample() for _ in range(row_count)], space.dtype)
    row_shape = (row_count, *[1] * len(space.shape))
    mean = 0.0 if stored is None else stored.mean(0, float)
    deviation = 1.0 if stored is None else stored.std(0, float)
    values = mean + deviation * rng.choice(NOISE_SCALES, row_shape) * rng.normal(size=(row_count, *space.shape))
    low = space.low.clip(-MAX_FINITE_BOUND, MAX_FINITE_BOUND)
    high = space.high.clip(-MAX_FINITE_BOUND, MAX_FINITE_BOUND)
    is_uniform = (low > -MAX_FINITE_BOUND) & (high < MAX_FINITE_BOUND) & (rng.random(row_shape) < 0.5)
    values = np.where(is_uniform, rng.uniform(low, high, values.shape), values)
    return values.clip(space.low, space.high).astype(space.dtype)


def sample_observations(model: "Model", row_count: int, rng: np.random.Generator) -> Batch:
    """Return ``row_count`` observations in random order. Up to half of them are from the model's buffer."""
    stored = _read_buffer(model, row_count // 2, rng) or {}
    order = rng.permutation(row_count)
    batch = {}
    for key, space in by_key(model.observation_space).items():
        values = _sample_space(space, stored.get(key), row_count, rng)
        if key in stored:
            values[: len(stored[key])] = stored[key]
        batch[key] = values[order]
    return batch


def sample_masks(action_space: spaces.Space, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return masks of shape (row_count, size) that allow at least one value for each entry of an action."""
    scores = [rng.random((row_count, count)) for count in get_choice_counts(action_space)]
    return np.concatenate([(entry > 0.3) | (entry == entry.max(1, keepdims=True)) for entry in scores], axis=1)
