"""Drawing transitions and their n-step returns from the arrays of an SB3 replay buffer."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from sb3_twotimescale.engines.priorities import Priorities, draw_by_priority
from sb3_twotimescale.engines.randomness import draw_below
from sb3_twotimescale.jit import entry_point, guarded_kernel, subroutine

_memcmp: Any = types.ExternalFunction("memcmp", types.int32(types.intp, types.intp, types.intp))


class Endpoints(NamedTuple):
    """The bytes that identify each transition's two observations, in arrays of shape (transitions, bytes)."""

    observations: np.ndarray  # the first `size` bytes of each row count
    next_observations: np.ndarray  # the last `size` bytes of each row count
    size: int


@subroutine
def _is_successor(endpoints: Endpoints, index: int, next_index: int) -> bool:
    """Whether the transition ``next_index`` starts at the next observation of the transition ``index``."""
    starts, ends, size = endpoints
    if index >= len(ends) or next_index >= len(starts):
        raise IndexError("The replay buffer's arrays differ in length")
    start_address = np.intp(starts.ctypes.data) + next_index * starts.shape[1]
    end_address = np.intp(ends.ctypes.data) + (index + 1) * ends.shape[1] - size
    return _memcmp(start_address, end_address, size) == 0


@guarded_kernel
def n_step_walk(
    rewards: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    endpoints: Endpoints,
    newest_row: int,
    row: int,
    env: int,
    n_steps: int,
    gamma: float,
    reward_scale: float,
    reward_clip: float,
) -> tuple[float, int, float]:
    """Sum up to ``n_steps`` discounted rewards from ``row`` on.

    The sum ends after a done, a timeout, the newest row, or a row whose successor starts at another observation.

    :param rewards: shape (rows, n_envs), like ``dones`` and ``timeouts``
    :param newest_row: the row written last, ``(pos - 1) % rows``; the row after it is older data
    :param reward_scale: multiplies each reward, as ``VecNormalize`` does; 1 for none
    :param reward_clip: bounds the size of each scaled reward; ``inf`` for none
    :return: the sum, the last row in it, and ``gamma ** k`` for its k rows. The caller masks terminal states.
    """
    total, discount = 0.0, 1.0
    for step in range(1, n_steps + 1):
        reward = rewards[row, env] * reward_scale
        if abs(reward) > reward_clip:  # false for NaN, which must reach the caller
            reward = reward_clip if reward > 0 else -reward_clip
        total += discount * reward
        discount *= gamma
        if step == n_steps or row == newest_row or dones[row, env] != 0 or timeouts[row, env] != 0:
            break
        next_row, n_envs = (row + 1) % len(rewards), rewards.shape[1]
        if not _is_successor(endpoints, row * n_envs + env, next_row * n_envs + env):
            break
        row = next_row
    return total, row, discount


class Draw(NamedTuple):
    """A buffer's arrays, and those of one batch. Observations, actions and masks are a row of bytes a transition."""

    rewards: np.ndarray  # (rows, n_envs), like the next two
    dones: np.ndarray
    timeouts: np.ndarray
    sources: tuple[np.ndarray, ...]  # observations, actions, next observations and next action masks
    targets: tuple[np.ndarray, ...]  # the same for the batch
    numbers: np.ndarray  # (3, batch): its dones, rewards and discounts
    places: np.ndarray  # (2, batch): where each transition starts, and where its n steps end
    generator: np.ndarray
    endpoints: Endpoints


@subroutine
def _copy_rows(source: np.ndarray, rows: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(rows)):
        if not 0 <= rows[j] < len(source):
            raise IndexError("The replay buffer's arrays differ in length")
        row, copy = source[rows[j]], target[j]
        for i in range(len(copy)):
            copy[i] = row[i]


@guarded_kernel
def draw_batch(
    draw: Draw,
    priorities: Priorities | None,
    newest_row: int,
    n_rows: int,
    n_steps: int,
    gamma: float,
    reward_scale: float,
    reward_clip: float,
) -> None:
    """Fill the batch from the first ``n_rows`` rows. Without priorities, it draws what SB3's buffers would."""
    n_envs, firsts, lasts = draw.rewards.shape[1], draw.places[0], draw.places[1]
    if priorities is None:
        for j in range(len(firsts)):
            firsts[j] = draw_below(draw.generator, n_rows)
    else:
        draw_by_priority(priorities, draw.generator, firsts)
    for j in range(len(firsts)):
        if priorities is None:
            env = draw_below(draw.generator, n_envs)
        else:
            firsts[j], env = divmod(firsts[j], n_envs)
        draw.numbers[1, j], row, draw.numbers[2, j] = n_step_walk(
            draw.rewards,
            draw.dones,
            draw.timeouts,
            draw.endpoints,
            newest_row,
            firsts[j],
            env,
            n_steps,
            gamma,
            reward_scale,
            reward_clip,
        )
        draw.numbers[0, j] = draw.dones[row, env] * (1 - draw.timeouts[row, env])
        firsts[j], lasts[j] = firsts[j] * n_envs + env, row * n_envs + env
    for i in range(4):
        if draw.targets[i].shape[1]:
            _copy_rows(draw.sources[i], lasts if i >= 2 else firsts, draw.targets[i])


draw_uniformly, draw_prioritized = entry_point(draw_batch), entry_point(draw_batch)
