"""The encoding of an instruction, which is one row of int64.

An instruction loops over three axes, the innermost last. Each operand is the address of float32 memory, and the first
four have a stride for each axis, counted in floats. The first operand is the output.

Vector loops have no scalar tail: they read and write full vectors in ascending order, so entries written past the end
of a row are overwritten by the next row. Every block that they access therefore ends in ``PADDING`` unused floats.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_twotimescale.engines.fused.lanes import LANES
from sb3_twotimescale.jit import intrinsic, subroutine

# Opcodes
MAP, REDUCE_MIDDLE, REDUCE_INNER, QUANTILE_LOSS, MATMUL, COPY, UNIFORM, CHECK_RANGE = range(8)  # tensor operations
SUM_SQUARES, CLIP_NORM, OPTIMIZER_STEP, POLYAK_UPDATE = range(8, 12)  # weight updates
READ, WRITE = range(12, 14)  # copy the arguments and the results of a call
DOT_PRODUCTS, GATHER, SCATTER = range(14, 17)  # matrix products with a thin result, or with a one-hot operand
FORK = 17  # runs the following instructions on several threads
VECTOR_OPCODES = (MAP, REDUCE_MIDDLE, REDUCE_INNER, QUANTILE_LOSS)

# The index at which each field starts
OPCODE = 0
VARIANT = 1
SIZES = 2
ADDRESSES = 5
STRIDES = 13
INSTRUCTION_LENGTH = 25

STRIDED_OPERAND_COUNT = 4
PADDING = 2 * LANES


def _make_view_intrinsic(dtype: Any) -> Any:
    """Create an intrinsic that views ``length`` entries of the numba type ``dtype`` at ``address`` as an array."""

    @intrinsic
    def view_array(typing_context, address, length):  # type: ignore[no-untyped-def]
        def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> ir.Value:
            address, length = args
            array = context.make_array(dtype[::1])(context, builder)
            itemsize = length.type(dtype.bitwidth // 8)
            data = builder.inttoptr(address, array.data.type)
            context.populate_array(
                array, data=data, shape=[length], strides=[itemsize], itemsize=itemsize, meminfo=None
            )
            return array._getvalue()

        return dtype[::1](types.int64, types.int64), generate

    return view_array


view_floats = _make_view_intrinsic(types.float32)
view_integers = _make_view_intrinsic(types.int64)


@intrinsic
def call_c(typing_context, address, arguments):  # type: ignore[no-untyped-def]
    """Call the C function at ``address`` with a tuple of integer ``arguments``, and return its integer result."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> ir.Value:
        address, arguments = args
        values = cgutils.unpack_tuple(builder, arguments)
        function_type = ir.FunctionType(address.type, [value.type for value in values])
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)

    return types.int64(types.int64, arguments), generate


@subroutine
def get_stride(instruction: np.ndarray, operand_index: int, axis: int) -> int:
    return instruction[STRIDES + 3 * operand_index + axis]
