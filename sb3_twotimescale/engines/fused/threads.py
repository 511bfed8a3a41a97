"""Splitting the instructions of a wide network among the threads of torch's OpenMP pool.

Each thread computes a range of rows of the result, in the same order of operations as a single thread. The result is
therefore bitwise independent of the thread count.

A ``FORK`` instruction is followed by its tasks, which are ordinary instructions. Its variant is the thread count, its
first size is the task count, and its address fields come from ``get_fork_addresses``.
"""

import ctypes
import math
import os
import time
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_twotimescale.engines.fused import instructions as op
from sb3_twotimescale.engines.fused.blocks import Block, Instruction, Operand, allocate_padded
from sb3_twotimescale.engines.fused.instructions import (
    ADDRESSES,
    INSTRUCTION_LENGTH,
    SIZES,
    VARIANT,
    call_c,
    view_floats,
    view_integers,
)
from sb3_twotimescale.engines.fused.lanes import LANES
from sb3_twotimescale.engines.fused.linking import define_symbol, execute
from sb3_twotimescale.engines.fused.matmul import NO_OVERRUN, TILE_ROWS
from sb3_twotimescale.jit import c_address, kernel, subroutine

# Below these amounts of work, moving the data to another core costs more time than it saves.
MIN_MULTIPLICATIONS_PER_THREAD = 2_000_000  # in the largest matrix product of a program
MIN_MULTIPLICATIONS_PER_TASK = MIN_MULTIPLICATIONS_PER_THREAD // 16
MIN_ENTRIES_PER_TASK = 8192
ELEMENTWISE_OPCODES = (op.MAP, op.OPTIMIZER_STEP, op.POLYAK_UPDATE, op.CLIP_NORM)
PANEL_OPERAND = 4  # of a MATMUL

C_FUNCTION_NAMES = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "clock_gettime")
# The address fields of a FORK
DISPATCHER, WORKER, GOMP_PARALLEL, THREAD_NUM, NUM_THREADS, CLOCK_GETTIME, TIMERS = range(ADDRESSES, ADDRESSES + 7)
CLOCK_MONOTONIC = getattr(time, "CLOCK_MONOTONIC", 0)

# Waiting for a preempted thread takes many times as long as running its task. When the accumulated waiting time
# exceeds the time saved by MAX_WAIT_OVERHEAD_NS, the interpreter falls back to one thread for BACKOFF_NS.
MAX_WAIT_OVERHEAD_NS = 30_000_000
BACKOFF_NS = 1_000_000_000
# The indices of `_timers`. The last two are the `timespec` that `clock_gettime` writes.
TIMER_COUNT = 5
BACKOFF_END, TASK_DURATION, WAIT_OVERHEAD, SECONDS, NANOSECONDS = range(TIMER_COUNT)
_timers = np.zeros(TIMER_COUNT, np.int64)


@subroutine
def _get_time_ns(fork: np.ndarray) -> int:
    call_c(fork[CLOCK_GETTIME], (np.int64(CLOCK_MONOTONIC), fork[TIMERS] + 8 * SECONDS))
    timers = view_integers(fork[TIMERS], TIMER_COUNT)
    return timers[SECONDS] * 10**9 + timers[NANOSECONDS]


@kernel
def _run_thread_tasks(address: int) -> int:
    """Run this thread's tasks of the ``FORK`` at ``address``. OpenMP may have started fewer threads than requested."""
    fork = view_integers(address, INSTRUCTION_LENGTH)
    thread_index = np.int32(call_c(fork[THREAD_NUM], ()))
    thread_count = np.int32(call_c(fork[NUM_THREADS], ()))
    start_time = 0 if thread_index else _get_time_ns(fork)
    for task_index in range(thread_index, fork[SIZES], thread_count):
        task_address = address + 8 * INSTRUCTION_LENGTH * (task_index + 1)
        code = view_integers(task_address, INSTRUCTION_LENGTH).reshape(1, INSTRUCTION_LENGTH)
        execute(code, fork, view_floats(0, 0), view_floats(0, 0))  # a task uses no generator, arguments or results
    if thread_index == 0:
        view_integers(fork[TIMERS], TIMER_COUNT)[TASK_DURATION] = _get_time_ns(fork) - start_time
    return 0


@kernel
def _dispatch_tasks(address: int) -> int:
    """Run the tasks of the ``FORK`` at ``address`` in parallel and return 1. During a backoff, only return 0."""
    fork = view_integers(address, INSTRUCTION_LENGTH)
    timers = view_integers(fork[TIMERS], TIMER_COUNT)
    start_time = _get_time_ns(fork)
    if start_time < timers[BACKOFF_END]:
        return 0
    call_c(fork[GOMP_PARALLEL], (fork[WORKER], address, fork[VARIANT], np.int64(0)))
    end_time = _get_time_ns(fork)
    timers[WAIT_OVERHEAD] = max(timers[WAIT_OVERHEAD] + end_time - start_time - fork[SIZES] * timers[TASK_DURATION], 0)
    if timers[WAIT_OVERHEAD] > MAX_WAIT_OVERHEAD_NS:
        timers[BACKOFF_END] = end_time + BACKOFF_NS
        timers[WAIT_OVERHEAD] = 0
    return 1


@cache
def get_fork_addresses() -> list[int]:
    """The address fields of a ``FORK``. The list is empty if torch's OpenMP library lacks the GNU interface."""
    library = ctypes.CDLL(th._C.__file__)
    if not all(hasattr(library, name) for name in C_FUNCTION_NAMES):
        return []
    define_symbol()
    function_addresses = [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in C_FUNCTION_NAMES]
    # A forked process inherits the pool without its threads, so a parallel region would deadlock, also in torch.
    os.register_at_fork(after_in_child=lambda: th.set_num_threads(1))
    return [c_address(_dispatch_tasks), c_address(_run_thread_tasks), *function_addresses, _timers.ctypes.data]


def get_thread_count(instructions: Sequence[Instruction]) -> int:
    """torch's thread count, limited by the size of the largest matrix product in ``instructions``."""
    matmuls = [instruction for instruction in instructions if instruction.opcode == op.MATMUL]
    max_multiplications = max((math.prod(matmul.sizes) for matmul in matmuls), default=0)
    thread_count = min(th.get_num_threads(), max_multiplications // MIN_MULTIPLICATIONS_PER_THREAD)
    if thread_count > 1 and get_fork_addresses():
        return thread_count
    return 1


class _Partition(NamedTuple):
    """An instruction can be split along ``axis`` into up to ``max_task_count`` tasks of multiples of ``chunk_size``."""

    axis: int
    chunk_size: int
    max_task_count: int


def _get_partition(instruction: Instruction) -> _Partition:
    opcode, _, sizes, _ = instruction
    operation_count = math.prod(sizes)
    if opcode == op.MATMUL:
        return _Partition(0, TILE_ROWS, operation_count // MIN_MULTIPLICATIONS_PER_TASK)
    max_task_count = operation_count // MIN_ENTRIES_PER_TASK
    if opcode == op.DOT_PRODUCTS:
        return _Partition(0, TILE_ROWS, max_task_count)
    axis = next((axis for axis in (0, 1) if sizes[axis] > 1), 2)
    if opcode in ELEMENTWISE_OPCODES and axis == 2:
        return _Partition(axis, LANES, max_task_count)
    if (opcode in ELEMENTWISE_OPCODES and sizes[2] % LANES == 0) or (opcode == op.REDUCE_INNER and axis < 2):
        return _Partition(axis, 1, max_task_count)
    return _Partition(axis=0, chunk_size=1, max_task_count=1)


def _make_task(instruction: Instruction, axis: int, start: int, end: int) -> Instruction:
    """Restrict ``instruction`` to the indices from ``start`` to ``end`` along ``axis``."""
    variant = instruction.variant
    sizes = list(instruction.sizes)
    sizes[axis] = end - start
    operands = [
        operand._replace(offset=operand.offset + start * operand.strides[axis]) for operand in instruction.operands
    ]
    if instruction.opcode == op.MATMUL:  # each task needs a separate panel
        variant = NO_OVERRUN
        panel_size = operands[PANEL_OPERAND].block.size
        operands[PANEL_OPERAND] = Operand(Block(panel_size, allocate_padded(panel_size)))
    elif instruction.opcode == op.OPTIMIZER_STEP:
        sizes[0] = 0  # the increment of the step count
    return Instruction(instruction.opcode, variant, sizes, operands)


def split_instruction(instruction: Instruction, thread_count: int) -> list[Instruction]:
    """Split ``instruction`` into a ``FORK`` and its tasks. If it cannot be split, return it as the only item."""
    axis, chunk_size, max_task_count = _get_partition(instruction)
    axis_size = instruction.sizes[axis]
    chunk_count = math.ceil(axis_size / chunk_size)
    task_count = min(thread_count, max_task_count, chunk_count)
    if task_count < 2:
        return [instruction]
    boundaries = [min(chunk_count * i // task_count * chunk_size, axis_size) for i in range(task_count + 1)]
    tasks = [_make_task(instruction, axis, start, end) for start, end in pairwise(boundaries)]
    fork = Instruction(op.FORK, thread_count, (task_count, 1, 1), [])
    if instruction.opcode == op.OPTIMIZER_STEP:
        increment_step_count = instruction._replace(sizes=(1, 1, 0))
        return [increment_step_count, fork, *tasks]
    return [fork, *tasks]
