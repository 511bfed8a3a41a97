"""The matrix products of linear layers: ``c = bias + a @ b``.

At these sizes BLAS spends as long on packing and dispatch as on arithmetic, and its threads make results depend on
the machine. These kernels accumulate a tile of the result in vector registers.

``a``, ``b``, ``c``, ``bias`` and ``panel`` are byte addresses, and strides are counted in floats. The axes are the row
``r``, the summation index ``k`` (whose length is ``depth``), and the column ``j``.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_twotimescale.engines.fused.instructions import ADDRESSES, SIZES, VARIANT, get_stride, view_floats
from sb3_twotimescale.engines.fused.lanes import (
    FLOAT,
    FLOAT_VECTOR,
    INT32,
    INT64,
    LANES,
    Lanes,
    make_lane_mask,
    shuffle_vectors,
)
from sb3_twotimescale.jit import intrinsic, subroutine

PANEL_WIDTH = 2 * LANES  # the column count of a full tile
TILE_ROWS = 8 if LANES == 16 else 6  # limited by the number of vector registers
DOT_TILE_ROWS = 4
MAX_UNPACKED_STRIDE = 64  # rows of b with a larger stride cause cache conflicts
NO_OVERRUN = 1  # the variant of MATMUL that does not write past the last row of c


def _get_pointer(builder: ir.IRBuilder, address: ir.Value, *offsets: tuple[ir.Value, ir.Value]) -> ir.Value:
    """Get a float pointer to ``address``, advanced by ``index * stride`` for each pair in ``offsets``."""
    pointer = builder.inttoptr(address, FLOAT.as_pointer())
    for index, stride in offsets:
        pointer = builder.gep(pointer, [builder.mul(index, stride)])
    return pointer


def _make_clamped_indices(builder: ir.IRBuilder, count: int, limit: ir.Value) -> list[ir.Value]:
    """``min(i, limit - 1)`` for each ``i`` in ``range(count)``."""
    last_index = builder.sub(limit, INT64(1))
    return [builder.select(builder.icmp_signed("<", INT64(i), last_index), INT64(i), last_index) for i in range(count)]


@contextmanager
def _emit_rolled_loop(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """Emit a loop that LLVM does not unroll. An unrolled tile needs more address registers than x86 has."""
    module = builder.module
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        body_block = builder.block
    # LLVM requires the first operand of loop metadata to be a self-reference.
    metadata = ir.MDValue(module, [], str(len(module.metadata)))
    metadata.operands = (metadata, module.add_metadata(["llvm.loop.unroll.disable"]))
    body_block.terminator.set_metadata("llvm.loop", metadata)


def _make_tile_intrinsic(max_height: int, vector_count: int, lane_count: int = LANES) -> Any:
    """Create an intrinsic for ``c[r, j] = bias[r] + Σ_k a[r, k] b[k, j]`` on ``tile_count`` tiles of ``height`` rows.

    The tiles are vertically adjacent, so the row offsets within a tile are computed once.

    :param max_height: the maximum row count of a tile
    :param vector_count: the number of vectors in a row of a tile
    :param lane_count: the number of floats in each of these vectors
    """

    @intrinsic
    def multiply_tiles(typing_context, operands):  # type: ignore[no-untyped-def]
        def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> None:
            fields = cgutils.unpack_tuple(builder, args[0])
            c, c_row_stride, a, a_row_stride, a_depth_stride, b, b_depth_stride, bias, bias_stride = fields[:-3]
            depth, height, tile_count = fields[-3:]
            row_indices = _make_clamped_indices(builder, max_height, height)
            vector_offsets = [(INT64(index), INT64(lane_count)) for index in range(vector_count)]
            vector_type = ir.VectorType(FLOAT, lane_count)
            accumulators = [[cgutils.alloca_once(builder, vector_type) for _ in vector_offsets] for _ in row_indices]

            def load_vector(pointer: ir.Value) -> Lanes:
                return Lanes.load(builder, pointer, lane_count)

            def broadcast_entry(address: ir.Value, *offsets: tuple[ir.Value, ir.Value]) -> Lanes:
                return Lanes.repeat(builder, builder.load(_get_pointer(builder, address, *offsets)), lane_count)

            with _emit_rolled_loop(builder, tile_count) as tile_index:
                first_row = builder.mul(tile_index, INT64(max_height))
                for r, row_accumulators in zip(row_indices, accumulators, strict=True):
                    for accumulator in row_accumulators:
                        broadcast_entry(bias, (first_row, bias_stride), (r, bias_stride)).store(accumulator)
                with _emit_rolled_loop(builder, depth) as k:
                    b_vectors = [
                        load_vector(_get_pointer(builder, b, (k, b_depth_stride), offset)) for offset in vector_offsets
                    ]
                    for r, row_accumulators in zip(row_indices, accumulators, strict=True):
                        a_entry = broadcast_entry(a, (first_row, a_row_stride), (k, a_depth_stride), (r, a_row_stride))
                        for accumulator, b_vector in zip(row_accumulators, b_vectors, strict=True):
                            a_entry.math("fmuladd", b_vector, load_vector(accumulator)).store(accumulator)
                for r, row_accumulators in zip(row_indices, accumulators, strict=True):
                    for offset, accumulator in zip(vector_offsets, row_accumulators, strict=True):
                        result = load_vector(accumulator)
                        result.store(_get_pointer(builder, c, (first_row, c_row_stride), (r, c_row_stride), offset))

        return types.void(operands), generate

    return multiply_tiles


_multiply_full_tiles = _make_tile_intrinsic(TILE_ROWS, vector_count=2)
_multiply_narrow_tiles = _make_tile_intrinsic(TILE_ROWS, vector_count=1)
_multiply_short_tiles = _make_tile_intrinsic(TILE_ROWS // 2, vector_count=2)
_multiply_short_narrow_tiles = _make_tile_intrinsic(TILE_ROWS // 2, vector_count=1)
# On many CPUs, an operation on a full vector takes twice as long as on a half vector.
_multiply_half_vector_tiles = _make_tile_intrinsic(TILE_ROWS, vector_count=1, lane_count=LANES // 2)


@intrinsic
def _transpose_eight_rows(typing_context, source, source_stride, row_count, target):  # type: ignore[no-untyped-def]
    """Transpose one vector from each of eight rows of ``source`` into eight columns of the panel at ``target``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> None:
        source, source_stride, row_count, target = args
        row_indices = _make_clamped_indices(builder, 8, row_count)
        rows = [Lanes.load(builder, _get_pointer(builder, source, (i, source_stride))).vector for i in row_indices]
        # Interleave rows i and i + n/2 until one vector remains. The eight entries of each column are then adjacent.
        while len(rows) > 1:
            half = len(rows) // 2
            length = rows[0].type.count
            interleaving = [k // 2 + k % 2 * length for k in range(2 * length)]
            rows = [shuffle_vectors(builder, rows[i], rows[i + half], interleaving) for i in range(half)]
        for k in range(LANES):
            column = shuffle_vectors(builder, rows[0], rows[0], range(8 * k, 8 * k + 8))
            pointer = _get_pointer(builder, target, (INT64(k), INT64(PANEL_WIDTH)))
            builder.store(column, builder.bitcast(pointer, column.type.as_pointer()), align=4)

    return types.void(types.int64, types.int64, types.int64, types.int64), generate


@intrinsic
def _copy_vector(typing_context, source, target):  # type: ignore[no-untyped-def]
    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> None:
        source, target = args
        Lanes.load(builder, _get_pointer(builder, source)).store(_get_pointer(builder, target))

    return types.void(types.int64, types.int64), generate


def get_panel_size(depth: int) -> int:
    """The scratch memory of a matrix product, in floats: the packed columns of b, followed by one tile of c."""
    return (depth + LANES + TILE_ROWS) * PANEL_WIDTH


@subroutine
def _pack_panel(b: int, b_depth_stride: int, b_column_stride: int, depth: int, width: int, panel: int) -> None:
    """Copy ``width`` columns of b, whose rows or columns are contiguous, into rows of ``PANEL_WIDTH`` floats."""
    if b_column_stride == 1:
        for k in range(depth):
            _copy_vector(b + 4 * k * b_depth_stride, panel + 4 * k * PANEL_WIDTH)
            _copy_vector(b + 4 * (k * b_depth_stride + LANES), panel + 4 * (k * PANEL_WIDTH + LANES))
    else:
        for j in range(0, width, 8):
            for k in range(0, depth, LANES):
                source = b + 4 * (j * b_column_stride + k)
                _transpose_eight_rows(source, b_column_stride, width - j, panel + 4 * (k * PANEL_WIDTH + j))


@subroutine
def _multiply_matrix_vector(
    c: int, a: int, a_row_stride: int, b: int, bias: int, bias_stride: int, row_count: int, depth: int
) -> None:
    result = view_floats(c, row_count)
    vector = view_floats(b, depth)
    biases = view_floats(bias, (row_count - 1) * bias_stride + 1)
    for r in range(row_count):
        row = view_floats(a + 4 * r * a_row_stride, depth)
        total = biases[r * bias_stride]
        for k in range(depth):
            total += row[k] * vector[k]
        result[r] = total


@subroutine
def multiply_matrices(instruction: np.ndarray) -> None:
    """``c[r, j] = bias[r] + Σ_k a[r, k] b[k, j]`` over the axes (r, k, j), for the operands c, a, b, bias and panel.

    c is contiguous. The last columns are computed first, because their tiles may overrun into the first columns of the
    next row. With the variant ``NO_OVERRUN``, the row after the last belongs to another thread, so the last tile is
    computed in the panel and then copied to c.
    """
    row_count = instruction[SIZES]
    depth = instruction[SIZES + 1]
    column_count = instruction[SIZES + 2]
    c = instruction[ADDRESSES]
    a = instruction[ADDRESSES + 1]
    b = instruction[ADDRESSES + 2]
    bias = instruction[ADDRESSES + 3]
    bias_stride = get_stride(instruction, 3, 0)
    panel = instruction[ADDRESSES + 4]
    a_row_stride = get_stride(instruction, 1, 0)
    a_depth_stride = get_stride(instruction, 1, 1)
    b_depth_stride = get_stride(instruction, 2, 1)
    b_column_stride = get_stride(instruction, 2, 2)
    if column_count == 1 and a_depth_stride == 1 and b_depth_stride == 1:
        _multiply_matrix_vector(c, a, a_row_stride, b, bias, bias_stride, row_count, depth)
        return
    for j in range((column_count - 1) // PANEL_WIDTH * PANEL_WIDTH, -1, -PANEL_WIDTH):
        b_tile = b + 4 * j * b_column_stride
        b_tile_stride = b_depth_stride
        width = min(column_count - j, PANEL_WIDTH)
        if b_column_stride != 1 or (b_depth_stride > MAX_UNPACKED_STRIDE and row_count > TILE_ROWS):
            _pack_panel(b_tile, b_depth_stride, b_column_stride, depth, width, panel)
            b_tile = panel
            b_tile_stride = PANEL_WIDTH
        needs_buffer = instruction[VARIANT] == NO_OVERRUN and width % LANES != 0
        full_tile_count = (row_count - needs_buffer) // TILE_ROWS
        full_tiles = (0, TILE_ROWS, full_tile_count)
        last_tile = (full_tile_count * TILE_ROWS, row_count - full_tile_count * TILE_ROWS, 1)
        for r, height, tile_count in (full_tiles, last_tile):
            if height * tile_count == 0:
                continue
            c_tile = c + 4 * (r * column_count + j)
            a_tile = a + 4 * r * a_row_stride
            bias_tile = bias + 4 * r * bias_stride
            is_buffered = needs_buffer and r + height * tile_count == row_count
            # The address and the row stride of the output
            output = (panel + 4 * (depth + LANES) * PANEL_WIDTH, PANEL_WIDTH) if is_buffered else (c_tile, column_count)
            inputs = (a_tile, a_row_stride, a_depth_stride, b_tile, b_tile_stride, bias_tile, bias_stride)
            operands = (*output, *inputs, depth, height, tile_count)
            if 2 * width <= LANES:
                _multiply_half_vector_tiles(operands)
            elif height > TILE_ROWS // 2:
                if width > LANES:
                    _multiply_full_tiles(operands)
                else:
                    _multiply_narrow_tiles(operands)
            elif width > LANES:
                _multiply_short_tiles(operands)
            else:
                _multiply_short_narrow_tiles(operands)
            for i in range(height * is_buffered):
                buffered_row = view_floats(output[0] + 4 * i * PANEL_WIDTH, width)
                result_row = view_floats(c_tile + 4 * i * column_count, width)
                for k in range(width):
                    result_row[k] = buffered_row[k]


def _make_dot_tile_intrinsic(height: int) -> Any:
    """Create an intrinsic for ``c[r, j] = Σ_k a[r, k] b[j, k]`` on up to ``height`` × ``LANES // height`` entries."""

    @intrinsic
    def compute_dot_tile(typing_context, operands):  # type: ignore[no-untyped-def]
        def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> None:
            fields = cgutils.unpack_tuple(builder, args[0])
            c, c_row_stride, a, a_row_stride, b, b_column_stride, depth, row_count, column_count = fields
            row_indices = _make_clamped_indices(builder, height, row_count)
            column_indices = _make_clamped_indices(builder, LANES // height, column_count)
            accumulators = [cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in range(LANES)]

            def accumulate_products(k: ir.Value, mask: Lanes | None) -> None:
                def load_vector(address: ir.Value, index: ir.Value, stride: ir.Value) -> Lanes:
                    vector = Lanes.load(builder, _get_pointer(builder, address, (index, stride), (k, INT64(1))))
                    return vector if mask is None else mask.select(vector, 0)

                a_vectors = [load_vector(a, r, a_row_stride) for r in row_indices]
                b_vectors = [load_vector(b, j, b_column_stride) for j in column_indices]
                for accumulator, (a_vector, b_vector) in zip(accumulators, product(a_vectors, b_vectors), strict=True):
                    a_vector.math("fmuladd", b_vector, Lanes.load(builder, accumulator)).store(accumulator)

            def add_adjacent_lanes(first: ir.Value, second: ir.Value) -> ir.Value:
                even_lanes = shuffle_vectors(builder, first, second, range(0, 2 * LANES, 2))
                odd_lanes = shuffle_vectors(builder, first, second, range(1, 2 * LANES, 2))
                return builder.fadd(even_lanes, odd_lanes)

            tail_start = builder.and_(depth, INT64(-LANES))
            with cgutils.for_range_slice(builder, INT64(0), tail_start, INT64(LANES)) as (k, _):
                accumulate_products(k, None)
            with builder.if_then(builder.icmp_signed("<", tail_start, depth)):
                accumulate_products(tail_start, make_lane_mask(builder, builder.sub(depth, tail_start)))
            # Horizontal additions reduce the accumulators to one vector, which has one dot product in each lane.
            sums = [builder.load(accumulator) for accumulator in accumulators]
            while len(sums) > 1:
                sums = [add_adjacent_lanes(*pair) for pair in zip(sums[::2], sums[1::2], strict=True)]
            for lane, (r, j) in enumerate(product(row_indices, column_indices)):
                result = builder.extract_element(sums[0], INT32(lane))
                builder.store(result, _get_pointer(builder, c, (r, c_row_stride), (j, INT64(1))))

        return types.void(operands), generate

    return compute_dot_tile


_compute_dot_row = _make_dot_tile_intrinsic(1)
_compute_dot_tile = _make_dot_tile_intrinsic(DOT_TILE_ROWS)


@subroutine
def compute_dot_products(instruction: np.ndarray) -> None:
    """``c = a @ b`` for a and b that are contiguous along k. For a thin c, this is faster than packing b."""
    row_count = instruction[SIZES]
    depth = instruction[SIZES + 1]
    column_count = instruction[SIZES + 2]
    c = instruction[ADDRESSES]
    a = instruction[ADDRESSES + 1]
    b = instruction[ADDRESSES + 2]
    a_row_stride = get_stride(instruction, 1, 0)
    b_column_stride = get_stride(instruction, 2, 2)
    height = DOT_TILE_ROWS if row_count > DOT_TILE_ROWS // 2 else 1
    for r in range(0, row_count, height):
        for j in range(0, column_count, LANES // height):
            c_tile = c + 4 * (r * column_count + j)
            a_tile = a + 4 * r * a_row_stride
            b_tile = b + 4 * j * b_column_stride
            sizes = (depth, row_count - r, column_count - j)
            operands = (c_tile, column_count, a_tile, a_row_stride, b_tile, b_column_stride, *sizes)
            if height == 1:
                _compute_dot_row(operands)
            else:
                _compute_dot_tile(operands)


@subroutine
def multiply_one_hot(instruction: np.ndarray, is_scatter: bool) -> None:
    """``c = bias + a @ b`` for a one-hot b, which is given by its class indices.

    :param is_scatter: if true, there is one class index for each k; otherwise one for each column j
    """
    row_count = instruction[SIZES]
    depth = instruction[SIZES + 1]
    column_count = instruction[SIZES + 2]
    addresses = instruction[ADDRESSES:]
    a_depth_stride = get_stride(instruction, 1, 1)
    class_indices = view_floats(addresses[2], depth if is_scatter else column_count)
    for r in range(row_count):
        result = view_floats(addresses[0] + 4 * r * column_count, column_count)
        row = view_floats(addresses[1] + 4 * r * get_stride(instruction, 1, 0), (depth - 1) * a_depth_stride + 1)
        bias = view_floats(addresses[3] + 4 * r * get_stride(instruction, 3, 0), 1)[0]
        if is_scatter:
            for j in range(column_count):
                result[j] = bias
            for k in range(depth):
                result[np.uint32(class_indices[k])] += row[np.uint64(k * a_depth_stride)]
        else:
            for j in range(column_count):
                result[j] = bias + row[np.uint64(np.int32(class_indices[j]) * a_depth_stride)]
