"""The ways into and out of a rollout buffer: through its own methods, or straight through a stock one's arrays."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable import buffers as maskable
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from sb3_twotimescale.buffers.arrays import blank_observations, by_sample, for_engine, store_row, take_rows
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.graphs import Pinned
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.recognition import why_not_stock
from sb3_twotimescale.engines.trees import map_leaves
from sb3_twotimescale.jit import guarded_kernel

# The stock buffer and its samples, by whether observations are dicts and whether actions are masked.
STOCK: dict[tuple[bool, bool], tuple[Any, Any]] = {
    (False, False): (RolloutBuffer, RolloutBufferSamples),
    (True, False): (DictRolloutBuffer, DictRolloutBufferSamples),
    (False, True): (maskable.MaskableRolloutBuffer, maskable.MaskableRolloutBufferSamples),
    (True, True): (maskable.MaskableDictRolloutBuffer, maskable.MaskableDictRolloutBufferSamples),
}
MASKABLE = (maskable.MaskableRolloutBuffer, maskable.MaskableDictRolloutBuffer)


def _samples(observations: Any, *rest: np.ndarray) -> Any:
    return STOCK[isinstance(observations, dict), len(rest) > 5][1](observations, *rest)


class Rollouts:
    """Any buffer, through its own methods.

    :param reason: why the arrays can't be used directly
    """

    def __init__(self, buffer: Any, stream: Stream, reason: str | None) -> None:
        self.buffer, self.reason, self._stream = buffer, reason, stream

    def reset(self, reuse: bool) -> None:
        """:param reuse: whether it is certain that nobody has kept the last rollout's arrays"""
        self.buffer.reset()

    def count_references(self) -> int:
        """A number that changes when code keeps one of the arrays that ``reset`` could reuse, or a view of one."""
        return 0

    def prepare(self, observations: Any) -> None:
        """Do ahead of time what can be done for the ``add`` of these observations."""

    def add(self, observations: Any, actions: Any, rewards: Any, starts: Any, *estimates_and_masks: Any) -> None:
        """:param estimates_and_masks: the values, the log-probabilities and, if there are any, the action masks"""
        values, log_probs, *masks = estimates_and_masks
        tensors = (self.buffer.to_torch(values.reshape(-1, 1)), self.buffer.to_torch(log_probs))
        options = {"action_masks": masks[0]} if masks else {}
        self.buffer.add(observations, actions.reshape(len(actions), -1), rewards, starts, *tensors, **options)

    def finish(self, last_values: np.ndarray, dones: np.ndarray) -> None:
        last = self.buffer.to_torch(last_values.reshape(-1, 1))
        self.buffer.compute_returns_and_advantage(last_values=last, dones=dones)

    def batches(self, size: int | None) -> Iterator[Any]:
        """The rollout as SB3's samples with arrays in them: as one batch, or shuffled into batches of ``size``."""
        batches = iter(self._stream.sampling(self.buffer.get, size))
        while (batch := self._stream.sampling(next, batches, None)) is not None:
            yield for_engine(batch)

    def whole(self) -> Any:
        """The rollout as one batch, in any order. The next minibatches are those that would have come anyway."""
        bits = self._stream.batches.bit_generator
        state = bits.state
        (batch,) = self.batches(None)
        bits.state = state
        return batch


def blank_rollout(observation_space: spaces.Space, action_space: spaces.Space, size: int, mask_size: int) -> Any:
    """An array for each field of a stock sample."""
    actions = np.zeros((size, get_action_dim(action_space)), np.float32)
    masks = [np.ones((size, mask_size), np.float32)] if mask_size else []
    return _samples(blank_observations(observation_space, size), actions, *np.zeros((4, size), np.float32), *masks)


@guarded_kernel
def estimate_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    last_values: np.ndarray,
    dones: np.ndarray,
    gamma: float,
    gae_lambda: float,
    advantages: np.ndarray,
    returns: np.ndarray,
) -> None:
    """A_t = δ_t + γλ A_{t+1} within an episode, where δ_t = r_t + γ V(s_{t+1}) − V(s_t)."""
    for env in range(rewards.shape[1]):
        ended, next_value, advantage = 1.0 * dones[env], last_values[env], 0.0
        for t in range(len(rewards) - 1, -1, -1):
            advantage = rewards[t, env] - values[t, env] + gamma * (1 - ended) * (next_value + gae_lambda * advantage)
            advantages[t, env], returns[t, env] = advantage, advantage + values[t, env]
            ended, next_value = starts[t, env], values[t, env]


class ArrayRollouts(Rollouts):
    """One of SB3's own buffers, through whichever arrays it has at the moment."""

    def __init__(self, buffer: Any, *args: Any) -> None:
        super().__init__(buffer, *args)
        self._prepared = None
        self._reusable_arrays = self._list_arrays()
        self._arrays: tuple[Any, ...] = (None,)  # the buffer's, and in `_views` the same by sample
        self._shuffler = np.random.RandomState(self._stream.batches.bit_generator)

    def reset(self, reuse: bool) -> None:
        buffer = self.buffer
        if buffer.generator_ready or not reuse:  # its `get` reshapes the arrays
            buffer.reset()
        elif buffer.device.type == "cuda":
            buffer.observations = map_leaves(Pinned.like, buffer.observations)
        buffer.pos, buffer.full = 0, False
        self._reusable_arrays = self._list_arrays()

    def _list_arrays(self) -> list[Any]:
        attributes = [value for value in vars(self.buffer).values() if isinstance(value, np.ndarray | dict)]
        observations = self.buffer.observations
        return [*attributes, *observations.values()] if isinstance(observations, dict) else attributes

    def count_references(self) -> int:
        return sum(map(sys.getrefcount, self._reusable_arrays))

    def prepare(self, observations: Any) -> None:
        store_row(self.buffer.observations, self.buffer.pos, observations)
        self._prepared = observations

    def add(self, observations: Any, actions: Any, rewards: Any, starts: Any, *estimates_and_masks: Any) -> None:
        buffer, row = self.buffer, self.buffer.pos
        if observations is not self._prepared:
            store_row(buffer.observations, row, observations)
        buffer.actions[row] = actions.reshape(len(actions), -1)
        buffer.rewards[row], buffer.episode_starts[row] = rewards, starts
        buffer.values[row], buffer.log_probs[row], *masks = estimates_and_masks
        if masks:
            buffer.action_masks[row] = masks[0]
        buffer.pos = row + 1
        buffer.full = buffer.pos == buffer.buffer_size

    def finish(self, last_values: np.ndarray, dones: np.ndarray) -> None:
        b = self.buffer
        known = (b.rewards, b.values, b.episode_starts)
        if any(
            type(x) is not np.ndarray or x.shape != (b.buffer_size, b.n_envs) for x in (*known, b.advantages, b.returns)
        ):
            return super().finish(last_values, dones)
        estimate_advantages(*known, last_values, dones, float(b.gamma), float(b.gae_lambda), b.advantages, b.returns)

    def _whole(self) -> Any:
        """The rollout by sample, step after step."""
        b = self.buffer
        arrays: tuple[Any, ...] = (b.observations, b.actions, b.values, b.log_probs, b.advantages, b.returns)
        arrays += (b.action_masks,) if isinstance(b, MASKABLE) else ()
        if any(map(operator.is_not, arrays, self._arrays)):
            views = map_leaves(by_sample, arrays)
            if any(np.shape(view)[0] != b.buffer_size * b.n_envs for view in views[1:]):
                raise ValueError(f"The rollout buffer's arrays must have {b.buffer_size} rows of {b.n_envs} envs")
            lasting = not isinstance(arrays[0], dict) and all(array.flags.c_contiguous for array in arrays)
            self._arrays = arrays if lasting else (None,)  # else the views may be copies
            vectors = [view.reshape(len(view)) for view in views[2:6]]  # SB3 accepts a trailing axis of size 1
            self._views = _samples(views[0], np.empty(views[1].shape, np.float32), *vectors, *views[6:])
        self._views.actions[:] = by_sample(b.actions)
        return self._views

    def batches(self, size: int | None) -> Iterator[Any]:
        b = self.buffer
        if b.generator_ready:
            yield from super().batches(size)
            return
        if not b.full:
            raise ValueError("The rollout buffer isn't full. Call `learn` or `collect_rollouts` before `train`.")
        whole = self._whole()
        if size is None:
            yield whole
            return
        envs, steps = np.divmod(self._shuffler.permutation(len(whole.actions)), b.buffer_size)  # as SB3 numbers them
        order = steps * b.n_envs + envs
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield whole._make([take_rows(field, rows) for field in whole])


def open_rollouts(buffer: Any, stream: Stream, fingerprint: Fingerprint) -> Rollouts:
    """The quickest way to ``buffer`` that does what its methods would, for as long as ``fingerprint`` holds."""
    fingerprint.watch_object(buffer)
    reason = why_not_stock(buffer, *(MASKABLE if isinstance(buffer, MASKABLE) else (RolloutBuffer, DictRolloutBuffer)))
    return (Rollouts if reason else ArrayRollouts)(buffer, stream, reason)
