"""The interpreter: one kernel that runs every program.

Programs are data, so a new loss or network costs a trace of a few milliseconds and no compilation.
"""

import platform

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_twotimescale.engines.fused import instructions as op
from sb3_twotimescale.engines.fused import matmul, optimizer, vector_loops
from sb3_twotimescale.engines.fused.instructions import (
    ADDRESSES,
    OPCODE,
    SIZES,
    VARIANT,
    call_c,
    get_stride,
    view_floats,
)
from sb3_twotimescale.engines.fused.lanes import INT32, call_llvm_intrinsic
from sb3_twotimescale.engines.randomness import draw_bits
from sb3_twotimescale.jit import entry_point, intrinsic, kernel, subroutine

# The status codes of a run. All except DONE indicate an early exit.
DONE, STOPPED, NOT_FINITE, INVALID_CLASS, INVALID_INDEX = range(5)
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
FLUSH_DENORMALS = 0x9FC0  # the default MXCSR value, plus the flush-to-zero and denormals-are-zero bits
EMPTY_ARRAY = np.empty(0, np.float32)


@intrinsic
def _swap_float_mode(typing_context, mode):  # type: ignore[no-untyped-def]
    """Set x86's MXCSR register to ``mode``, and return its previous value. ARM needs no such mode.

    The optimiser moments of an inactive unit decay to denormal numbers, on which x86 is many times slower.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> ir.Value:
        (mode,) = args
        previous_mode = cgutils.alloca_once_value(builder, builder.trunc(mode, INT32))
        new_mode = cgutils.alloca_once_value(builder, builder.trunc(mode, INT32))
        if IS_X86:
            for name, pointer in (("stmxcsr", previous_mode), ("ldmxcsr", new_mode)):
                void_pointer = builder.bitcast(pointer, cgutils.voidptr_t)
                call_llvm_intrinsic(builder, f"llvm.x86.sse.{name}", ir.VoidType(), void_pointer)
        return builder.zext(builder.load(previous_mode), mode.type)

    return types.int64(types.int64), generate


@subroutine
def _get_row_address(instruction: np.ndarray, operand_index: int, i: int, j: int) -> int:
    offset = i * get_stride(instruction, operand_index, 0) + j * get_stride(instruction, operand_index, 1)
    return instruction[ADDRESSES + operand_index] + 4 * offset


@subroutine
def _copy_strided(instruction: np.ndarray) -> None:
    """Copy operand 1 to operand 0 entry by entry, with any strides."""
    length = instruction[SIZES + 2]
    target_stride = get_stride(instruction, 0, 2)
    source_stride = get_stride(instruction, 1, 2)
    for i in range(instruction[SIZES]):
        for j in range(instruction[SIZES + 1]):
            target = view_floats(_get_row_address(instruction, 0, i, j), (length - 1) * target_stride + 1)
            source = view_floats(_get_row_address(instruction, 1, i, j), (length - 1) * source_stride + 1)
            if target_stride == source_stride == 1:
                for k in range(length):
                    target[k] = source[k]
            else:
                for k in range(length):
                    target[np.uint64(k * target_stride)] = source[np.uint64(k * source_stride)]


@subroutine
def _is_in_range(instruction: np.ndarray) -> bool:
    """Whether all entries of the contiguous operand 0 are in [0, operand 1)."""
    limit = view_floats(instruction[ADDRESSES + 1], 1)[0]
    is_in_range = True
    for value in view_floats(instruction[ADDRESSES], instruction[SIZES + 2]):
        is_in_range &= (value >= 0) & (value < limit)
    return is_in_range


@subroutine
def _fill_uniform(instruction: np.ndarray, generator: np.ndarray) -> None:
    """Fill operand 0 with samples from the open interval (0, 1), so that their logarithms are finite."""
    values = view_floats(instruction[ADDRESSES], instruction[SIZES + 2])
    for i in range(len(values)):
        values[i] = ((draw_bits(generator) >> 9) + 0.5) / 2**23


@subroutine
def _copy_and_check_finite(source: np.ndarray, target: np.ndarray) -> bool:
    """Copy ``source`` to ``target``, and return whether all copied entries are finite."""
    is_finite = True
    for i in range(min(len(source), len(target))):
        target[i] = source[i]
        is_finite &= abs(source[i]) < np.inf
    return is_finite


@kernel
def execute(code: np.ndarray, generator: np.ndarray, arguments: np.ndarray, results: np.ndarray) -> int:
    """Run a linked program. The kernel does not release the GIL, so Python threads can share a program.

    :param code: the encoded instructions, of shape (instruction count, INSTRUCTION_LENGTH)
    :param generator: the ``handle`` of the random generator
    :param arguments: the float32 vector that a ``READ`` copies from
    :param results: the float32 vector that a ``WRITE`` copies to
    :return: a status code
    """
    previous_mode = _swap_float_mode(FLUSH_DENORMALS)
    status = DONE
    program_counter = 0
    while program_counter < len(code):
        instruction = code[program_counter]
        program_counter = program_counter + 1
        opcode = instruction[OPCODE]
        if opcode == op.MAP:
            vector_loops.apply_formula(instruction)
        elif opcode == op.REDUCE_MIDDLE:
            vector_loops.reduce_middle_axis(instruction)
        elif opcode == op.REDUCE_INNER:
            vector_loops.reduce_inner_axis(instruction)
        elif opcode == op.QUANTILE_LOSS:
            vector_loops.sum_quantile_losses(instruction)
        elif opcode == op.MATMUL:
            matmul.multiply_matrices(instruction)
        elif opcode == op.COPY:
            _copy_strided(instruction)
        elif opcode == op.UNIFORM:
            _fill_uniform(instruction, generator)
        elif opcode == op.SUM_SQUARES:
            optimizer.sum_squares(instruction)
        elif opcode == op.CLIP_NORM:
            optimizer.clip_by_norm(instruction)
        elif opcode == op.OPTIMIZER_STEP:
            optimizer.apply_optimizer_step(instruction)
        elif opcode == op.POLYAK_UPDATE:
            optimizer.apply_polyak_update(instruction)
        elif opcode == op.DOT_PRODUCTS:
            matmul.compute_dot_products(instruction)
        elif opcode == op.GATHER or opcode == op.SCATTER:
            matmul.multiply_one_hot(instruction, opcode == op.SCATTER)
        elif opcode == op.FORK:
            # The call returns 1 if the threads ran the tasks that follow. After 0, this loop runs them.
            task_count = instruction[SIZES]
            program_counter += task_count * call_c(instruction[ADDRESSES], (np.int64(instruction.ctypes.data),))
        elif opcode == op.WRITE:
            _copy_and_check_finite(view_floats(instruction[ADDRESSES], instruction[SIZES + 2]), results)
        elif not (
            # READ and CHECK_RANGE can fail. Their variant is the status code of the failure.
            _copy_and_check_finite(arguments, view_floats(instruction[ADDRESSES], instruction[SIZES + 2]))
            if opcode == op.READ
            else _is_in_range(instruction)
        ):
            status = instruction[VARIANT]
            break
    _swap_float_mode(previous_mode)
    return status


run_program = entry_point(execute)
