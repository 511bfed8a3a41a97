"""A replay buffer for stacked frames that stores each frame once."""

import math
import warnings
from typing import Any

import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import checks
from sb3_twotimescale.engines.sampling import Endpoints, n_step_walk
from sb3_twotimescale.envs.normalization import reward_scaling
from sb3_twotimescale.jit import jit

ZERO_SLOT = 0  # the slot of the all-zero frame that pads stacks; it is never written or freed


class FrameStackReplayBuffer(ReplayBuffer):
    """Samples as SB3's ``ReplayBuffer`` or ``NStepReplayBuffer`` does, in about 1 / (2 n_stack) of the memory.

    Frames are stored in slots, and a transition stores the slot indices of its two stacks. Two frames share a slot
    only if their bytes are equal, so nothing is assumed about episodes, padding or wrappers: stacks that do not
    overlap use more slots. A slot is reused once no transition refers to it.

    There are no ``observations`` and ``next_observations`` arrays. The other attributes are SB3's.

    :param buffer_size: the maximum number of transitions, over all envs
    :param observation_space: a Box whose first axis holds the stacked frames
    :param action_space: the action space of one env
    :param device: the device of the samples; ``"auto"``, the default, selects a GPU if there is one
    :param n_envs: the number of transitions in each call of ``add``; 1 by default
    :param optimize_memory_usage: has no effect; False by default
    :param handle_timeout_termination: whether to bootstrap at the end of a truncated episode; True by default
    :param n_stack: the number of frames that an observation stacks along its first axis, the newest last
    :param n_steps: the maximum number of rewards in a sampled return; 1 by default
    :param gamma: the discount within that return; 0.99 by default
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_stack: int,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        self.n_stack = checks.integer("n_stack", n_stack, 1)
        self.n_steps = checks.integer("n_steps", n_steps, 1)
        self.gamma = checks.number("gamma", gamma, 0, 1)
        buffer_size = checks.integer("buffer_size", buffer_size, 1)
        if not isinstance(observation_space, spaces.Box) or not observation_space.shape:
            raise ValueError(f"`observation_space` must be a Box of stacked frames, not {observation_space}")
        if observation_space.shape[0] % self.n_stack:
            raise ValueError(
                f"The first axis of the observation shape {observation_space.shape} is not divisible by "
                f"`n_stack={self.n_stack}`. Images must be channel-first."
            )
        empty_space = spaces.Box(0, 0, shape=(0,))  # keeps SB3 from allocating its two observation arrays
        super().__init__(buffer_size, empty_space, action_space, device, n_envs, False, handle_timeout_termination)
        del self.observations, self.next_observations
        self.observation_space = observation_space
        self.obs_shape = observation_space.shape

        frame_bytes = math.prod(self.obs_shape) * np.dtype(observation_space.dtype).itemsize // self.n_stack
        # The zero frame, one frame per transition, each env's oldest stack, and the free slots that `add` requires.
        n_slots = 1 + (self.buffer_size + 3 * self.n_stack) * n_envs
        required_bytes = n_slots * frame_bytes
        available_bytes = psutil.virtual_memory().available
        if required_bytes > available_bytes:
            warnings.warn(
                f"A replay buffer with `buffer_size={buffer_size}` will need {required_bytes / 1e9:.2f} GB, and "
                f"{available_bytes / 1e9:.2f} GB are available",
                stacklevel=2,
            )

        # Saved files store these attributes by name.
        self.frames = np.zeros((n_slots, frame_bytes), dtype=np.uint8)
        self.extra_frames = np.zeros((0, frame_bytes), dtype=np.uint8)  # further slots; grows on demand
        self.slots = np.zeros((self.buffer_size, n_envs, 2 * self.n_stack), dtype=np.int32)  # obs, then next_obs
        self.references = np.zeros(n_slots, dtype=np.int32)
        self.free_slots = np.arange(n_slots, dtype=np.int32)[::-1].copy()  # a stack with `n_free` entries
        self.n_free = n_slots - 1

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one transition of each env."""
        obs_frames = self._to_frames(obs)
        next_obs_frames = self._to_frames(next_obs)
        if self.n_free < self.slots[0].size:
            self._allocate_extra_slots()
        row = self.pos
        self.actions[row] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        if self.handle_timeout_termination:
            self.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        self.n_free = _store_frames(
            obs_frames,
            next_obs_frames,
            row,
            self.slots,
            self.frames,
            self.extra_frames,
            self.references,
            self.free_slots,
            self.n_free,
        )
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _to_frames(self, obs: np.ndarray) -> np.ndarray:
        """View observations as bytes, with shape (n_envs, n_stack, bytes in a frame)."""
        obs = np.ascontiguousarray(obs, dtype=self.observation_space.dtype)
        shape = (self.n_envs, *self.obs_shape)
        if obs.shape != shape and (1, *obs.shape) != shape:
            raise ValueError(f"The observations have shape {obs.shape}, expected shape {shape}")
        return obs.view(np.uint8).reshape(self.n_envs, self.n_stack, -1)

    def _allocate_extra_slots(self) -> None:
        """Add slots to ``extra_frames``, so that the large ``frames`` array is never reallocated."""
        n_extra, frame_bytes = self.extra_frames.shape
        n_new = max(n_extra // 4, self.slots[0].size)
        extra_frames = np.zeros((n_extra + n_new, frame_bytes), dtype=np.uint8)
        extra_frames[:n_extra] = self.extra_frames
        new_slots = np.arange(len(self.references), len(self.references) + n_new, dtype=np.int32)
        self.extra_frames = extra_frames
        self.references = np.concatenate([self.references, np.zeros_like(new_slots)])
        self.free_slots = np.concatenate([new_slots[::-1], self.free_slots])
        self.n_free += n_new

    def gather(self, rows: np.ndarray, last_rows: np.ndarray, envs: np.ndarray, stacks: np.ndarray) -> None:
        """Fill ``stacks[0]`` with the observations of ``rows``, ``stacks[1]`` with the next ones of ``last_rows``."""
        as_frames = stacks.view(np.uint8).reshape(2, len(rows), self.n_stack, self.frames.shape[1])
        _gather_frames(as_frames, rows, last_rows, envs, self.slots, self.frames, self.extra_frames)

    def get_endpoints(self) -> Endpoints:
        """The slot indices identify the observations, because ``add`` reuses the previous row's slots if it can."""
        slots = self.slots.reshape(-1, 2 * self.n_stack).view(np.uint8)
        return Endpoints(slots, slots, slots.shape[1] // 2)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        rows = batch_inds
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))
        if self.n_steps == 1:
            rewards = self._normalize_reward(self.rewards[rows, envs, None], env)
            last_rows = rows
            discounts = None
        else:
            scale, clip = reward_scaling(env)
            newest_row = (self.pos - 1) % self.buffer_size
            arrays = (self.rewards, self.dones, self.timeouts, self.get_endpoints())
            rewards, last_rows, discounts = _compute_n_step_returns(
                *arrays, newest_row, rows, envs, self.n_steps, self.gamma, scale, clip
            )
        stacks = np.empty((2, len(rows), *self.obs_shape), dtype=self.observation_space.dtype)
        self.gather(rows, last_rows, envs, stacks)
        fields: list[Any] = [
            self._normalize_obs(stacks[0], env),
            self.actions[rows, envs],
            self._normalize_obs(stacks[1], env),
            self.dones[last_rows, envs, None] * (1 - self.timeouts[last_rows, envs, None]),
            rewards,
        ]
        if discounts is not None:
            fields.append(discounts)
        return ReplayBufferSamples(*(th.from_numpy(array).to(self.device) for array in fields))


@jit(boundscheck=True)
def _get_frame(slot: int, frames: np.ndarray, extra_frames: np.ndarray) -> np.ndarray:
    return frames[slot] if slot < len(frames) else extra_frames[slot - len(frames)]


@jit
def _is_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Compare two byte arrays. The loop has no early exit, so that it is vectorised."""
    difference = np.uint8(0)
    for i in range(len(a)):
        difference = np.uint8(difference | (a[i] ^ b[i]))
    return bool(difference == 0)


@jit
def _copy_frame(source: np.ndarray, target: np.ndarray) -> None:
    """Copy with an explicit loop, which is vectorised, unlike numba's slice assignment."""
    for i in range(len(source)):
        target[i] = source[i]


@jit(boundscheck=True)
def _store_frames(
    obs: np.ndarray,
    next_obs: np.ndarray,
    row: int,
    slots: np.ndarray,
    frames: np.ndarray,
    extra_frames: np.ndarray,
    references: np.ndarray,
    free_slots: np.ndarray,
    n_free: int,
) -> int:
    """Assign a slot to each frame of ``row``, and release the slots of the overwritten transitions.

    :return: the new number of free slots
    """
    n_envs, n_stack, _ = obs.shape
    new_slots = np.empty(2 * n_stack, dtype=np.int32)
    for env in range(n_envs):
        slot = slots[row - 1, env, -1]
        for k in range(2 * n_stack):
            if k < n_stack:  # obs is usually the previous row's next_obs
                frame = obs[env, k]
                expected_slot = slots[row - 1, env, n_stack + k]
            else:  # next_obs is usually obs, shifted by one frame
                frame = next_obs[env, k - n_stack]
                expected_slot = new_slots[min(k - n_stack + 1, n_stack - 1)]
            if _is_equal(frame, _get_frame(expected_slot, frames, extra_frames)):
                slot = expected_slot
            elif _is_equal(frame, frames[ZERO_SLOT]):
                slot = ZERO_SLOT
            elif not _is_equal(frame, _get_frame(slot, frames, extra_frames)):  # `slot` is the previous frame's
                n_free -= 1
                slot = free_slots[n_free]
                _copy_frame(frame, _get_frame(slot, frames, extra_frames))
            new_slots[k] = slot
            if slot != ZERO_SLOT:
                references[slot] += 1
        for k in range(2 * n_stack):
            slot = slots[row, env, k]
            slots[row, env, k] = new_slots[k]
            if slot != ZERO_SLOT:
                references[slot] -= 1
                if references[slot] == 0:
                    free_slots[n_free] = slot
                    n_free += 1
    return n_free


@jit(boundscheck=True)
def _gather_frames(
    out: np.ndarray,
    rows: np.ndarray,
    last_rows: np.ndarray,
    envs: np.ndarray,
    slots: np.ndarray,
    frames: np.ndarray,
    extra_frames: np.ndarray,
) -> None:
    """Fill ``out[0]`` with the observations of ``rows`` and ``out[1]`` with the next observations of ``last_rows``."""
    n_stack = out.shape[2]
    for i in range(len(rows)):
        for k in range(n_stack):
            _copy_frame(_get_frame(slots[rows[i], envs[i], k], frames, extra_frames), out[0, i, k])
            _copy_frame(_get_frame(slots[last_rows[i], envs[i], n_stack + k], frames, extra_frames), out[1, i, k])


@jit
def _compute_n_step_returns(
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    endpoints: Endpoints,
    newest_row: int,
    rows: np.ndarray,
    envs: np.ndarray,
    n_steps: int,
    gamma: float,
    reward_scale: float,
    reward_clip: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply ``n_step_walk`` to a batch."""
    returns = np.empty((len(rows), 1), dtype=np.float32)
    last_rows = np.empty_like(rows)
    discounts = np.empty_like(returns)
    for i in range(len(rows)):
        returns[i, 0], last_rows[i], discounts[i, 0] = n_step_walk(
            rewards, dones, timeouts, endpoints, newest_row, rows[i], envs[i], n_steps, gamma, reward_scale, reward_clip
        )
    return returns, last_rows, discounts
