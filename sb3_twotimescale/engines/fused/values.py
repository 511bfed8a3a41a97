"""Symbolic arrays whose operations append instructions to a program. This module chooses the memory layouts.

The output of a layer has the batch axis innermost, and values computed from it inherit that layout. Loops therefore
use full vectors even with few units or actions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from itertools import product
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_twotimescale.engines.fused import instructions as op
from sb3_twotimescale.engines.fused.blocks import Block, Operand, allocate_padded
from sb3_twotimescale.engines.fused.formulas import FORMULAS, REDUCERS
from sb3_twotimescale.engines.fused.lanes import LANES
from sb3_twotimescale.engines.fused.matmul import get_panel_size
from sb3_twotimescale.engines.fused.program import Program

FORMULA_VARIANTS = {name: index for index, name in enumerate(FORMULAS)}
REDUCER_VARIANTS = {name: index for index, name in enumerate(REDUCERS)}
MAX_THIN_SIZE = 8  # a matrix product with at most this many rows or columns may use DOT_PRODUCTS
MIN_LOOKUP_CLASSES = 32  # with this many classes, indexing the weights is faster than a product with one-hot rows


def compute_dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a contiguous array whose axes are stored in ``order``, the outermost first."""
    if order is None:
        order = range(len(shape))
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


@dataclass(frozen=True, eq=False)
class Value:
    """A strided view of a block. Once written, its entries never change."""

    program: Program
    block: Block
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def allocate(
        cls,
        program: Program,
        shape: Sequence[int],
        order: Sequence[int] | None = None,
        array: np.ndarray | None = None,
        tensor: th.Tensor | None = None,
    ) -> "Value":
        """Create a contiguous value in a new block, which is temporary unless ``array`` or ``tensor`` is given."""
        block = Block(math.prod(shape), array, tensor)
        return cls(program, block, tuple(shape), compute_dense_strides(shape, order))

    @classmethod
    def make_persistent(cls, program: Program, shape: Sequence[int], order: Sequence[int] | None = None) -> "Value":
        """Create a value that Python can read and write between runs, through ``to_numpy``."""
        return cls.allocate(program, shape, order, array=allocate_padded(math.prod(shape)))

    @classmethod
    def make_constant(
        cls, program: Program, entries: np.ndarray | Sequence[float] | float, order: Sequence[int] | None = None
    ) -> "Value":
        value = cls.make_persistent(program, np.shape(entries), order)
        value.to_numpy()[...] = entries
        value.block.is_constant = True
        return value

    def to_numpy(self) -> np.ndarray:
        """A view of the memory of a persistent or constant value."""
        byte_strides = [4 * stride for stride in self.strides]
        return np.ndarray(self.shape, np.float32, self.block.array, 4 * self.offset, byte_strides)

    def like(self, other: "ValueLike") -> "Value":
        """Convert ``other`` to a value of the same program. A number or an array becomes a constant."""
        return other if isinstance(other, Value) else Value.make_constant(self.program, other)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_size(self) -> int:
        """The number of distinct entries in memory, which is less than ``size`` after broadcasting."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    def get_axis_order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Axes of size 1 come first, then broadcast axes."""

        def get_sort_key(axis: int) -> tuple[bool, float]:
            if self.shape[axis] <= 1:
                return False, -math.inf
            return True, -(self.strides[axis] or math.inf)

        return sorted(range(self.ndim), key=get_sort_key)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        axes = zip(self.shape, self.strides, compute_dense_strides(self.shape, order), strict=True)
        return all(size == 1 or stride == dense_stride for size, stride, dense_stride in axes)

    def is_constant_zero(self) -> bool:
        return self.block.is_constant and not self.to_numpy().any()

    def expand(self, shape: Sequence[int]) -> "Value":
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        new_axis_count = len(shape) - self.ndim
        return replace(self, shape=tuple(shape), strides=(0,) * new_axis_count + strides)

    def remove_broadcast(self) -> "Value":
        """The inverse of ``expand``: axes with stride 0 get size 1."""
        shape = tuple(size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape)

    def permute(self, axes: Sequence[int]) -> "Value":
        """Reorder the axes. An axis that ``axes`` omits is indexed at 0."""
        shape = tuple(self.shape[axis] for axis in axes)
        strides = tuple(self.strides[axis] for axis in axes)
        return replace(self, shape=shape, strides=strides)

    def transpose(self) -> "Value":
        return self.permute([1, 0])

    def unsqueeze(self, axis: int) -> "Value":
        axis %= self.ndim + 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        strides = (*self.strides[:axis], 0, *self.strides[axis:])
        return replace(self, shape=shape, strides=strides)

    def narrow(self, axis: int, start: int, length: int) -> "Value":
        shape = replace_size(self.shape, axis, length)
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def reshape(self, shape: Sequence[int]) -> "Value":
        source = self if self.is_dense() else self.copy()
        return replace(source, shape=tuple(shape), strides=compute_dense_strides(shape))

    def copy(self, order: Sequence[int] | None = None) -> "Value":
        """Copy to contiguous memory, with the axes stored in ``order``."""
        if self.block.is_constant:
            return Value.make_constant(self.program, self.to_numpy(), order)
        result = Value.allocate(self.program, self.shape, order)
        result.assign(self)
        return result

    def assign(self, source: "Value") -> None:
        _emit_loops(op.COPY, 0, [self, source.expand(self.shape)], self.get_axis_order())

    def _apply_binary(self, formula: str, other: "ValueLike", is_reflected: bool = False) -> "Value":
        return apply(formula, other, self) if is_reflected else apply(formula, self, other)

    __add__ = __radd__ = partialmethod(_apply_binary, "add")
    __mul__ = __rmul__ = partialmethod(_apply_binary, "mul")
    __sub__ = partialmethod(_apply_binary, "sub")
    __rsub__ = partialmethod(_apply_binary, "sub", is_reflected=True)
    __truediv__ = partialmethod(_apply_binary, "div")
    __rtruediv__ = partialmethod(_apply_binary, "div", is_reflected=True)

    def __neg__(self) -> "Value":
        return self * -1


ValueLike = Value | np.ndarray | float


def replace_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    """``shape`` with ``size`` along the non-negative ``axis``."""
    return tuple(size if index == axis else old_size for index, old_size in enumerate(shape))


class _Loop(NamedTuple):
    size: int
    strides: list[int]  # one for each operand


def _coalesce_axes(values: Sequence[Value], axes: Sequence[int]) -> list[_Loop]:
    """Create the loops over ``axes``. Adjacent axes that are contiguous in all ``values`` become one loop."""
    loops: list[_Loop] = []
    for axis in axes:
        size = values[-1].shape[axis]
        if size <= 1:
            continue
        strides = [value.strides[axis] for value in values]
        if loops and loops[-1].strides == [size * stride for stride in strides]:
            loops[-1] = _Loop(loops[-1].size * size, strides)
        else:
            loops.append(_Loop(size, strides))
    return loops


def _emit_loops(opcode: int, variant: int, values: Sequence[Value], *axis_groups: Sequence[int]) -> None:
    """Emit instructions that loop over ``axis_groups``. Axes of different groups are never coalesced.

    An instruction has three loops. Any loops outside those are unrolled.
    """
    loops = [loop for axes in axis_groups for loop in _coalesce_axes(values, axes)]
    while len(loops) < 3:
        loops.insert(0, _Loop(1, [0] * len(values)))
    outer_loops = loops[:-3]
    inner_loops = loops[-3:]
    sizes = [loop.size for loop in inner_loops]
    for outer_indices in product(*(range(loop.size) for loop in outer_loops)):
        operands = []
        for operand_index, value in enumerate(values):
            offset = value.offset
            for index, loop in zip(outer_indices, outer_loops, strict=True):
                offset += index * loop.strides[operand_index]
            strides = [loop.strides[operand_index] for loop in inner_loops]
            operands.append(Operand(value.block, offset, strides))
        values[0].program.emit(opcode, variant, sizes, operands)


def _broadcast_operands(operands: Sequence[ValueLike]) -> tuple[list[Value], list[int]]:
    """Convert ``operands`` to values of one shape, and choose the axis order of the result.

    The order is that of the largest operand. Temporary operands take precedence, and constants come last.
    """
    first_value = next(operand for operand in operands if isinstance(operand, Value))
    values = [first_value.like(operand) for operand in operands]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    values = [value.expand(shape) for value in values]
    reference = max(
        values, key=lambda value: (value.block.is_temporary, not value.block.is_constant, value.stored_size)
    )
    return values, reference.get_axis_order()


def apply(formula: str, *operands: ValueLike) -> Value:
    """Apply ``FORMULAS[formula]`` elementwise, with broadcasting. At least one operand must be a ``Value``."""
    values, order = _broadcast_operands(operands)
    result = Value.allocate(values[0].program, values[0].shape, order)
    for index, value in enumerate(values):
        inner_stride = value.strides[order[-1]] if order else 0
        if inner_stride > 1 or (inner_stride == 1 and value.block.tensor is not None):  # strided, or without padding
            values[index] = value.remove_broadcast().copy(order).expand(value.shape)
    _emit_loops(op.MAP, FORMULA_VARIANTS[formula], [result, *values], order)
    return result


def reduce(reducer: str, axis: int, *operands: ValueLike) -> Value:
    """Apply ``REDUCERS[reducer]`` along ``axis``, which has size 1 in the result."""
    values, order = _broadcast_operands(operands)
    shape = values[0].shape
    if shape[axis] == 1:
        if reducer in ("sum", "max"):
            return values[0]
        # `_coalesce_axes` would drop an axis of size 1, so reduce over two copies of the entry.
        duplicated_values = [value.expand(replace_size(shape, axis, 2)) for value in values]
        result = reduce(reducer, axis, *duplicated_values)
        return result if reducer.startswith("max") else result * 0.5
    inner_axis = order[-1]
    for index, value in enumerate(values):
        if value.strides[inner_axis] != 1 or value.block.tensor is not None:
            stored_value = value.remove_broadcast()
            copy_shape = replace_size(stored_value.shape, inner_axis, shape[inner_axis])
            values[index] = stored_value.expand(copy_shape).copy(order).expand(shape)
    result = Value.allocate(values[0].program, replace_size(shape, axis, 1), order)
    values.insert(0, result.expand(shape))
    outer_axes = [other_axis for other_axis in order if other_axis not in (axis, inner_axis)]
    if axis == inner_axis:
        _emit_loops(op.REDUCE_INNER, REDUCER_VARIANTS[reducer], values, outer_axes, [axis])
    else:
        _emit_loops(op.REDUCE_MIDDLE, REDUCER_VARIANTS[reducer], values, outer_axes, [axis], [inner_axis])
    return result


def matmul(left: Value, right: Value, bias: Value | None = None) -> Value:
    """``bias + left @ right`` for matrices. If ``right`` is a weight tensor, the result is stored column-major."""
    if right.block.tensor is None:
        result = _emit_matmul(left, right, left.like(0))
    elif bias is not None and bias.ndim == 1:
        return _emit_matmul(right.transpose(), left.transpose(), bias).transpose()
    else:
        result = _emit_matmul(right.transpose(), left.transpose(), left.like(0)).transpose()
    return result if bias is None else result + bias


def _find_one_hot_axis(matrix: Value) -> int | None:
    """The class axis of ``matrix``, if it is known to be one-hot with at least ``MIN_LOOKUP_CLASSES`` classes."""
    block = matrix.block
    if block.class_indices is None or matrix.stored_size != block.size:
        return None
    sample_count = block.class_indices.size
    if block.size < MIN_LOOKUP_CLASSES * sample_count:
        return None
    # Each layout is the size and the stride of an axis.
    sample_layout = (sample_count, 1)
    class_layout = (block.size // sample_count, sample_count)
    layouts = list(zip(matrix.shape, matrix.strides, strict=True))
    if sorted(layouts) != sorted([sample_layout, class_layout]):
        return None
    return layouts.index(class_layout)


def _normalize_strides(matrix: Value) -> Value:
    """Set the stride of each axis of size 1 to 1, so that the axis counts as contiguous."""
    strides = tuple(stride if size > 1 else 1 for size, stride in zip(matrix.shape, matrix.strides, strict=True))
    return replace(matrix, strides=strides)


def _emit_matmul(a: Value, b: Value, bias: Value) -> Value:
    """Emit the fastest instruction for ``c[r, j] = bias[r] + Σ_k a[r, k] b[k, j]``, and return c."""
    row_count, depth = a.shape
    column_count = b.shape[1]
    a = _normalize_strides(a)
    b = _normalize_strides(b)
    bias = bias.expand([row_count])
    if 1 not in b.strides or b.block.tensor is not None:
        b = b.copy()
    one_hot_axis = _find_one_hot_axis(b)
    can_use_dots = one_hot_axis is None and a.strides[1] == 1 and a.block.tensor is None and bias.is_constant_zero()
    if can_use_dots and column_count <= MAX_THIN_SIZE < row_count // 4 and b.strides[0] != 1:
        b = b.copy([1, 0])

    result = Value.allocate(a.program, (row_count, column_count))
    sizes = (row_count, depth, column_count)
    c_operand = Operand(result.block, 0, (column_count, 0, 1))
    a_operand = Operand(a.block, a.offset, (*a.strides, 0))
    b_operand = Operand(b.block, b.offset, (0, *b.strides))
    bias_operand = Operand(bias.block, bias.offset, (*bias.strides, 0, 0))
    if one_hot_axis is not None:
        opcode = op.SCATTER if one_hot_axis == 1 else op.GATHER
        class_indices = b.block.class_indices
        index_operand = Operand(class_indices.block, class_indices.offset, (0, one_hot_axis, 1 - one_hot_axis))
        a.program.emit(opcode, 0, sizes, [c_operand, a_operand, index_operand, bias_operand])
    elif can_use_dots and b.strides[0] == 1 and min(row_count, column_count) <= MAX_THIN_SIZE:
        a.program.emit(op.DOT_PRODUCTS, 0, sizes, [c_operand, a_operand, b_operand])
    else:
        panel_operand = Operand(Block(get_panel_size(depth)))
        a.program.emit(op.MATMUL, 0, sizes, [c_operand, a_operand, b_operand, bias_operand, panel_operand])
    return result


def compute_quantile_losses(quantiles: Value, targets: Value) -> tuple[Value, Value]:
    """For each quantile, its Huber loss summed over the targets, and the derivative of that sum.

    The pairwise errors are never stored.
    """
    batch_size, quantile_count = quantiles.shape
    program = quantiles.program
    padded_batch_size = math.ceil(batch_size / LANES) * LANES
    sums = Value.allocate(program, [quantile_count, 2, padded_batch_size])
    quantiles = quantiles.copy([1, 0])
    targets = targets.copy([1, 0])
    levels = Value.make_constant(program, (np.arange(quantile_count) + 0.5) / quantile_count)
    operands = [
        Operand(sums.block, 0, (sums.strides[0], 0, 1)),
        Operand(quantiles.block, 0, (batch_size, 0, 1)),
        Operand(targets.block, 0, (0, batch_size, 1)),
        Operand(levels.block, 0, (1, 0, 0)),
    ]
    program.emit(op.QUANTILE_LOSS, 0, (quantile_count, targets.shape[1], batch_size), operands)
    sums = sums.narrow(2, 0, batch_size)
    losses = sums.narrow(1, 0, 1).permute([2, 0])
    derivatives = sums.narrow(1, 1, 1).permute([2, 0])
    return losses, derivatives


def concatenate(values: Sequence[Value], axis: int) -> Value:
    if len(values) == 1:
        return values[0]
    shape = replace_size(values[0].shape, axis, sum(value.shape[axis] for value in values))
    reference = max(values, key=lambda value: (not value.block.is_constant, value.stored_size))
    result = Value.allocate(values[0].program, shape, reference.get_axis_order())
    start = 0
    for value in values:
        if value.shape[axis]:
            result.narrow(axis, start, value.shape[axis]).assign(value)
        start += value.shape[axis]
    return result


def make_vector_operand(value: Value) -> Operand:
    """Use a contiguous ``value`` as the operand of an instruction with one loop."""
    return Operand(value.block, value.offset, (0, 0, 1))


def make_scalar_operand(value: Value) -> Operand:
    return Operand(value.block, value.offset)


def sample_uniform(program: Program, shape: Sequence[int]) -> Value:
    """Sample from the open interval (0, 1) at each run, in row-major order."""
    result = Value.allocate(program, shape)
    program.emit(op.UNIFORM, 0, (1, 1, result.size), [make_vector_operand(result)])
    return result


def emit_range_check(value: Value, limit: float, status: int) -> None:
    """Exit the run with ``status`` unless every entry of ``value`` is in [0, limit)."""
    value = value.remove_broadcast()
    if not value.is_dense(value.get_axis_order()):
        value = value.copy()
    operands = [make_vector_operand(value), make_scalar_operand(value.like(limit))]
    value.program.emit(op.CHECK_RANGE, status, (1, 1, value.size), operands)
