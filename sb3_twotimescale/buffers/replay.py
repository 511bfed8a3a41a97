"""The ways into and out of a replay buffer: through its own methods, or straight through a stock one's arrays."""

from collections import namedtuple
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale.buffers.arrays import blank_observations, by_sample, for_engine, store_row, take_rows
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from sb3_twotimescale.compiled.spaces import NEXT_MASKS
from sb3_twotimescale.engines.priorities import Priorities, add_priorities, set_priorities, tree_size
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.sampling import Draw, Endpoints, draw_prioritized, draw_uniformly
from sb3_twotimescale.engines.trees import map_leaves
from sb3_twotimescale.envs.normalization import normalized, reward_scaling
from sb3_twotimescale.envs.observations import copy_observations


class Transitions(NamedTuple):
    """A sample from a replay buffer, with SB3's fields. A loss gets them as tensors, and an engine as arrays."""

    observations: Any
    actions: Any  # (batch, size of an action)
    next_observations: Any  # after up to n steps
    dones: Any  # (batch, 1), like the next two; 1 in a terminal state, and 0 at a time limit
    rewards: Any  # discounted and summed over those steps
    discounts: Any  # γⁿ


class ExtendedTransitions(NamedTuple):
    """The same from a buffer with masks or priorities. What it doesn't keep is None."""

    observations: Any
    actions: Any
    next_observations: Any
    dones: Any
    rewards: Any
    discounts: Any
    next_action_masks: Any  # (batch, actions), for `next_observations`; all True in a terminal state
    weights: Any  # (batch, 1): the importance weights
    indices: Any  # (batch,): what `update_priorities` takes; only from the buffer's own `sample`


@cache
def _with_discounts(fields: tuple[str, ...]) -> Any:
    return namedtuple("Transitions", [*fields, "discounts"])


class Replay:
    """Any buffer, through its own ``add`` and ``sample``.

    :param normalizer: the ``VecNormalize`` that samples go through, if any
    :param reason: why the arrays can't be used directly
    """

    def __init__(self, buffer: Any, normalizer: VecNormalize | None, stream: Stream, reason: str | None) -> None:
        self.buffer, self.reason, self._normalizer, self._stream = buffer, reason, normalizer, stream

    def count_references(self) -> int:
        """As for a rollout buffer. A replay buffer's arrays are overwritten in SB3 too."""
        return 0

    def add(self, observations: Any, next_observations: Any, *rest: Any) -> None:
        self.buffer.add(copy_observations(observations), copy_observations(next_observations), *rest)

    def sample(self, size: int, gamma: float) -> Any:
        """SB3's samples as arrays, whose ``discounts`` are always there."""
        batch = for_engine(self._stream.sampling(self.buffer.sample, size, env=self._normalizer))
        if getattr(batch, "discounts", None) is not None:
            return batch
        discounts = np.full(batch.rewards.shape, gamma, np.float32)
        if "discounts" in batch._fields:
            return batch._replace(discounts=discounts)
        return _with_discounts(batch._fields)(*batch, discounts)

    def update_priorities(self, batch: Any, errors: np.ndarray) -> None:
        """:param batch: the latest sample"""
        self.buffer.update_priorities(batch.indices, errors.copy())


def blank_transitions(
    observation_space: spaces.Space, action_space: spaces.Space, size: int, mask_size: int = 0, weighted: bool = False
) -> Any:
    """An array for each field of a sample."""
    first, second = (blank_observations(observation_space, size) for _ in range(2))
    actions = np.zeros((size, get_action_dim(action_space)), ReplayBuffer._maybe_cast_dtype(action_space.dtype))
    stock = Transitions._make([first, actions, second, *np.zeros((3, size, 1), np.float32)])
    masks, weights = np.ones((size, mask_size), bool), np.ones((size, 1), np.float32)
    extras = (masks if mask_size else None, weights if weighted else None, None)
    return ExtendedTransitions._make([*stock, *extras]) if mask_size or weighted else stock


def store_extras(buffer: Any, row: int, masks: Any) -> None:
    """Give a new row of an extended buffer its next action masks and its priorities."""
    if buffer.next_action_masks is not None:
        buffer.next_action_masks[row] = masks
    if buffer.priorities is not None:
        add_priorities(buffer.priorities, row * buffer.n_envs, buffer.n_envs)


def read_masks(buffer: Any, infos: list[dict[str, Any]]) -> Any:
    if buffer.next_action_masks is None:
        return None
    if not all(NEXT_MASKS in info for info in infos):
        raise ValueError(f'This buffer keeps action masks, so each `info` needs an entry "{NEXT_MASKS}"')
    return [info[NEXT_MASKS] for info in infos]


def priorities_of(buffer: Any, weights: np.ndarray) -> Priorities:
    """A buffer's priorities as the kernels take them, for batches of the length of ``weights``."""
    exponents = (float(buffer.priority_exponent), float(buffer.importance_sampling_exponent))
    return Priorities(buffer.priorities, *exponents, weights, np.empty(len(weights)), np.empty(len(weights), np.int64))


def is_extended(buffer: Any) -> bool:
    """Whether it has masks or priorities. Those classes are built on this module, which therefore can't name them."""
    return hasattr(buffer, "next_action_masks") and hasattr(buffer, "importance_sampling_exponent")


def _byte_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).view(np.uint8)


class DrawnReplay(Replay):
    """A buffer with SB3's arrays of actions, rewards and flags, from which a kernel draws what ``sample`` would."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._size, self._stores, self.is_extended = 0, tuple[Any, ...](), is_extended(self.buffer)
        self.priorities: Priorities | None = None

    def _gather_observations(self, batch: Any) -> Any:
        """``batch`` with the observations that the kernel couldn't gather."""
        raise NotImplementedError

    def _allocate(self, size: int) -> None:
        buffer, numbers = self.buffer, np.empty((3, size), np.float32)
        masks, tree = (buffer.next_action_masks, buffer.priorities) if self.is_extended else (None, None)
        extras = (0 if masks is None else masks.shape[2], tree is not None)
        blank = blank_transitions(buffer.observation_space, buffer.action_space, size, *extras)
        self._size, self._batch = size, blank._make([*blank[:3], *numbers[:, :, None], *blank[6:]])
        self.priorities = None if tree is None else priorities_of(buffer, blank.weights[:, 0])
        self._kernel_gathers = bool(self._stores) and not isinstance(self._stores[0], dict)
        sources, targets = [np.empty((buffer.rewards.size, 0))] * 4, [np.empty((size, 0))] * 4
        if self._kernel_gathers:
            sources[::2], targets[::2] = self._stores, blank[:3:2]
        sources[1], targets[1] = by_sample(buffer.actions), blank.actions
        if masks is not None:
            sources[3], targets[3] = by_sample(masks), blank.next_action_masks
        flags = (array.view() for array in (buffer.rewards, buffer.dones, buffer.timeouts))
        source_rows, target_rows = (tuple(map(_byte_rows, arrays)) for arrays in (sources, targets))
        if isinstance(buffer, FrameStackReplayBuffer):
            endpoints = buffer.get_endpoints()
        else:
            endpoints = Endpoints(source_rows[0], source_rows[2], source_rows[0].shape[1])
        indices = np.empty((2, size), np.int64)
        self.draw = Draw._make(
            (*flags, source_rows, target_rows, numbers, indices, self._stream.batches_handle, endpoints)
        )

    def batch(self, size: int) -> Any:
        """The arrays that ``draw`` fills."""
        if size != self._size:
            self._allocate(size)
        return self._batch

    def returns(self, gamma: float) -> tuple[int, float]:
        """The most steps in a return, and its discount. An n-step buffer has a discount of its own."""
        buffer = self.buffer
        return (int(buffer.n_steps), float(buffer.gamma)) if hasattr(buffer, "n_steps") else (1, gamma)

    def sample(self, size: int, gamma: float) -> Any:
        """A batch whose arrays the next call overwrites."""
        buffer, normalizer = self.buffer, self._normalizer
        n_rows = buffer.buffer_size if buffer.full else buffer.pos
        if n_rows == 0:
            raise ValueError("The replay buffer is empty. Call `learn`, or add transitions, before `train`.")
        batch, newest = self.batch(size), (buffer.pos or buffer.buffer_size) - 1
        draw = draw_uniformly if self.priorities is None else draw_prioritized
        draw(self.draw, self.priorities, int(newest), int(n_rows), *self.returns(gamma), *reward_scaling(normalizer))
        batch = batch if self._kernel_gathers else self._gather_observations(batch)
        if normalizer is not None:
            first, second = (normalized(normalizer, observations) for observations in batch[:3:2])
            batch = batch._make([first, batch.actions, second, *batch[3:]])
        return batch

    def update_priorities(self, batch: Any, errors: np.ndarray) -> None:
        set_priorities(self.priorities, self.draw.places[0], errors)


class ArrayReplay(DrawnReplay):
    """One of SB3's own buffers, also written through its arrays."""

    def __init__(self, buffer: Any, *args: Any) -> None:
        super().__init__(buffer, *args)
        self._stores = map_leaves(by_sample, (buffer.observations, buffer.next_observations))

    def add(self, observations: Any, next_observations: Any, *rest: Any) -> None:
        buffer, row = self.buffer, self.buffer.pos
        actions, buffer.rewards[row], buffer.dones[row], infos = rest
        buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
        store_row(buffer.observations, row, observations)
        store_row(buffer.next_observations, row, next_observations)
        if buffer.handle_timeout_termination:
            timeouts = buffer.timeouts
            for i, info in enumerate(infos):
                timeouts[row, i] = info.get("TimeLimit.truncated", False)
        if self.is_extended:
            store_extras(buffer, row, read_masks(buffer, infos))
        buffer.pos = row = (row + 1) % buffer.buffer_size
        if row == 0:
            buffer.full = True

    def _gather_observations(self, batch: Any) -> Any:
        first, second = map(take_rows, self._stores, self.draw.places)
        return batch._make([first, batch.actions, second, *batch[3:]])


class FrameReplay(DrawnReplay):
    """Our buffer of single frames."""

    def add(self, *transition: Any) -> None:
        self.buffer.add(*transition)

    def _allocate(self, size: int) -> None:
        super()._allocate(size)
        self._stacks = np.empty((2, size, *self.buffer.obs_shape), self.buffer.observation_space.dtype)
        self._batch = self._batch._replace(observations=self._stacks[0], next_observations=self._stacks[1])

    def _gather_observations(self, batch: Any) -> Any:
        (rows, last_rows), (envs, _) = np.divmod(self.draw.places, self.buffer.n_envs)
        self.buffer.gather(rows, last_rows, envs, self._stacks)
        return batch


def odd_array(buffer: Any) -> str | None:
    """The first of a stock buffer's arrays that doesn't have the shape, type and order that SB3 gives it."""
    blank = blank_transitions(buffer.observation_space, buffer.action_space, 1)
    expected = {"actions": blank.actions, **dict.fromkeys(("rewards", "dones", "timeouts"), blank.rewards[0])}
    if not isinstance(buffer, FrameStackReplayBuffer):
        expected |= dict.fromkeys(("observations", "next_observations"), blank.observations)

    def fits(array: Any, like: Any) -> bool:
        if isinstance(like, dict):
            return type(array) is dict and array.keys() == like.keys() and all(fits(array[k], like[k]) for k in like)
        form = ((buffer.buffer_size, buffer.n_envs, *like.shape[1:]), like.dtype)
        return type(array) is np.ndarray and (array.shape, array.dtype) == form and array.flags.c_contiguous

    if is_extended(buffer):
        masks, tree = buffer.next_action_masks, buffer.priorities
        if masks is not None:
            expected["next_action_masks"] = np.ones((1, buffer.action_space.n), bool)
        form = ((tree_size(buffer.buffer_size * buffer.n_envs),), np.float64)
        if tree is not None and not (
            type(tree) is np.ndarray and tree.flags.carray and (tree.shape, tree.dtype) == form
        ):
            return "its `priorities` isn't a sum tree for its size"
    odd = (name for name, like in expected.items() if not fits(getattr(buffer, name, None), like))
    return next((f"its `{name}` doesn't have SB3's shape and type" for name in odd), None)


def drawn_replay(buffer: Any, normalizer: VecNormalize | None, stream: Any) -> DrawnReplay:
    """The way through the arrays of a buffer that has no odd one."""
    return (FrameReplay if isinstance(buffer, FrameStackReplayBuffer) else ArrayReplay)(
        buffer, normalizer, stream, None
    )
