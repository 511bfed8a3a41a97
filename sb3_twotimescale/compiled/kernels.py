"""The kernel that steps all compiled envs. It handles time limits, resets, episode records and validation.

It calls an env's functions by address, so it is compiled once for all envs.
"""

from typing import NamedTuple

import numpy as np

from sb3_twotimescale.compiled.memory import get_packed_type, make_reader, raise_exception, try_call
from sb3_twotimescale.jit import kernel, subroutine

LOG_SIZE = 4096  # the number of logged episodes at which `pop_episodes` must be called

# The env's functions, indexed by function id.
FUNCTION_NAMES = ("reset", "step", "observe", "action_masks")
RESET, STEP, OBSERVE, MASK = range(4)

# The return values of `step_all`.
STATUS_OK = 0
STATUS_LOG_FULL = 1
STATUS_EXCEPTION = -1
STATUS_INVALID_ACTION = -2
STATUS_INVALID_REWARD = -3
STATUS_INVALID_OBSERVATION = -4
STATUS_NOT_RESET = -5
STATUS_LOG_OVERFLOW = -6

# Indices into `Batch.counters`. The last four describe the latest error.
PHASE, STATE_VERSION, TIMESTEPS, N_LOGGED, TIME_LIMIT, CALLEE = range(6)
ENV_INDEX, FUNCTION_ID, ERROR_CODE, EXCEPTION = range(6, 10)
# The values of `counters[PHASE]`, which checkpoints store.
STOPPED, RESETTING, RUNNING = range(3)


class Batch(NamedTuple):
    """The arrays that the kernel reads and writes for ``n_envs`` envs."""

    counters: np.ndarray  # (10,)
    tables: np.ndarray  # (n_envs,): the address of each env's packed arguments
    action_counts: np.ndarray  # (action size,): the number of values of each entry, or 0 for a continuous entry
    observation_counts: np.ndarray  # (observation size,): the same for observations
    actions: np.ndarray  # (n_envs, action size)
    choices: np.ndarray  # `actions` as integers, for discrete spaces
    outcomes: np.ndarray  # (n_envs, 2): the reward and `terminated` as `step` returned them
    observations: np.ndarray  # (n_envs, observation size)
    next_observations: np.ndarray
    rewards: np.ndarray  # (n_envs,)
    dones: np.ndarray
    timeouts: np.ndarray
    allowed: np.ndarray  # (n_envs, mask size), as booleans
    masks: np.ndarray  # `allowed` as floats
    final_masks: np.ndarray  # the mask of the last state of a truncated episode
    returns: np.ndarray  # (n_envs,): the returns of the current episodes
    lengths: np.ndarray
    log: np.ndarray  # (LOG_SIZE + n_envs, 4): return, length, last timestep and env index of each finished episode


def make_batch(n_envs: int, action_counts: np.ndarray, observation_counts: np.ndarray, mask_size: int) -> Batch:
    def allocate_rows(dtype: type, *shape: int) -> np.ndarray:
        return np.zeros((n_envs, *shape), dtype)

    return Batch(
        counters=np.zeros(10, np.int64),
        tables=allocate_rows(np.int64),
        action_counts=action_counts.astype(np.int64),
        observation_counts=observation_counts.astype(np.int64),
        actions=allocate_rows(np.float32, len(action_counts)),
        choices=allocate_rows(np.int64, len(action_counts)),
        outcomes=allocate_rows(np.float64, 2),
        observations=allocate_rows(np.float32, len(observation_counts)),
        next_observations=allocate_rows(np.float32, len(observation_counts)),
        rewards=allocate_rows(np.float32),
        dones=allocate_rows(np.float32),
        timeouts=allocate_rows(np.float32),
        allowed=allocate_rows(np.bool_, mask_size),
        masks=allocate_rows(np.float32, mask_size),
        final_masks=allocate_rows(np.float32, mask_size),
        returns=allocate_rows(np.float64),
        lengths=allocate_rows(np.int64),
        log=np.zeros((LOG_SIZE + n_envs, 4)),
    )


_read_batch = make_reader(get_packed_type(make_batch(1, np.zeros(1), np.zeros(1), 1)))


@subroutine
def _is_row_valid(values: np.ndarray, i: int, counts: np.ndarray) -> bool:
    """Return whether ``values[i]`` is finite, and each discrete entry ``j`` is an integer in ``range(counts[j])``."""
    valid = True
    for j in range(len(counts)):
        value = values[i, j]
        valid &= np.isfinite(value) & ((counts[j] == 0) | ((value >= 0) & (value < counts[j]) & (int(value) == value)))
    return valid


@subroutine
def _call_env_function(counters: np.ndarray, table: int, function_id: int) -> bool:
    """Call one of an env's functions, and return whether it raised an exception."""
    counters[FUNCTION_ID] = function_id
    counters[ERROR_CODE], counters[EXCEPTION] = try_call(counters[CALLEE], table, function_id)
    return counters[ERROR_CODE] != 0


@subroutine
def _read_mask(batch: Batch, i: int, masks: np.ndarray) -> bool:
    """Write the mask of env ``i``, if it has one, to ``masks[i]``. Return whether the env raised an exception."""
    if masks.shape[1] and _call_env_function(batch.counters, batch.tables[i], MASK):
        return True
    for j in range(masks.shape[1]):
        masks[i, j] = batch.allowed[i, j]
    return False


@kernel
def step_all(context: int) -> int:
    """Step each env of the packed ``Batch`` at ``context`` once, or reset each if the phase is ``RESETTING``."""
    batch = _read_batch(context)
    counters = batch.counters
    n_envs = len(batch.tables)
    is_stepping = counters[PHASE] == RUNNING
    if counters[PHASE] == STOPPED:
        return STATUS_NOT_RESET
    if is_stepping:
        if counters[N_LOGGED] >= LOG_SIZE:
            return STATUS_LOG_OVERFLOW
        for i in range(n_envs):
            counters[ENV_INDEX] = i
            if not _is_row_valid(batch.actions, i, batch.action_counts):
                return STATUS_INVALID_ACTION
            for j in range(len(batch.action_counts)):
                batch.choices[i, j] = batch.actions[i, j]
        counters[TIMESTEPS] += n_envs
    counters[STATE_VERSION] += 1
    counters[PHASE] = STOPPED  # after an error, only some envs have been stepped

    for i in range(n_envs):
        counters[ENV_INDEX] = i
        table = batch.tables[i]
        function_id = STEP if is_stepping else RESET
        while True:  # a step, and then a reset if it ended the episode
            if _call_env_function(counters, table, function_id) or _call_env_function(counters, table, OBSERVE):
                return STATUS_EXCEPTION
            if not _is_row_valid(batch.observations, i, batch.observation_counts):
                counters[FUNCTION_ID] = function_id
                return STATUS_INVALID_OBSERVATION
            if function_id == RESET:
                batch.returns[i] = 0.0
                batch.lengths[i] = 0
                break
            batch.rewards[i] = batch.outcomes[i, 0]
            if not np.isfinite(batch.rewards[i]):
                return STATUS_INVALID_REWARD
            for j in range(len(batch.observation_counts)):
                batch.next_observations[i, j] = batch.observations[i, j]
            batch.returns[i] += batch.outcomes[i, 0]
            batch.lengths[i] += 1
            terminated = batch.outcomes[i, 1] != 0
            truncated = batch.lengths[i] >= counters[TIME_LIMIT]
            batch.dones[i] = terminated | truncated
            batch.timeouts[i] = truncated > terminated  # truncated and not terminated
            if batch.dones[i] == 0:
                break
            if batch.timeouts[i] and _read_mask(batch, i, batch.final_masks):
                return STATUS_EXCEPTION
            row = counters[N_LOGGED]
            batch.log[row, 0] = batch.returns[i]
            batch.log[row, 1] = batch.lengths[i]
            batch.log[row, 2] = counters[TIMESTEPS]
            batch.log[row, 3] = i
            counters[N_LOGGED] = row + 1
            function_id = RESET
        if _read_mask(batch, i, batch.masks):
            return STATUS_EXCEPTION

    counters[PHASE] = RUNNING
    return STATUS_LOG_FULL if counters[N_LOGGED] >= LOG_SIZE else STATUS_OK


@kernel
def raise_caught_exception(counters: np.ndarray) -> None:
    """Re-raise the last exception that was caught in an env's function."""
    code = counters[ERROR_CODE]
    counters[ERROR_CODE] = 0
    raise_exception(code, counters[EXCEPTION])
