"""The vector loops that apply a formula or a reducer to an instruction's operands."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature

from sb3_twotimescale.engines.fused.formulas import FORMULAS, REDUCERS, Formula, Reducer
from sb3_twotimescale.engines.fused.instructions import ADDRESSES, SIZES, STRIDED_OPERAND_COUNT, STRIDES, VARIANT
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
from sb3_twotimescale.jit import intrinsic

Variant = TypeVar("Variant")

OUTPUT_OPERAND = 0
INPUT_OPERANDS = (1, 2, 3)


def _get_input_operands(formula: Formula) -> tuple[int, ...]:
    return INPUT_OPERANDS[: formula.__code__.co_argcount]


class LoopBuilder:
    """Emits the IR that iterates over the operands of one instruction.

    :param fields: a pointer to the encoded instruction
    """

    def __init__(self, builder: ir.IRBuilder, fields: ir.Value) -> None:
        self.builder = builder
        self._fields = fields
        operands = range(STRIDED_OPERAND_COUNT)
        self.sizes = [self._load_field(SIZES + axis) for axis in range(3)]
        self.strides = [[self._load_field(STRIDES + 3 * operand + axis) for axis in range(3)] for operand in operands]
        self._base_pointers = [
            builder.inttoptr(self._load_field(ADDRESSES + operand), FLOAT.as_pointer()) for operand in operands
        ]

    def _load_field(self, index: int) -> ir.Value:
        return self.builder.load(self.builder.gep(self._fields, [INT64(index)]))

    def get_pointer(self, operand: int, *indices: ir.Value) -> ir.Value:
        """Get a pointer to the entry of ``operand`` at ``indices``. Omitted trailing indices are 0."""
        pointer = self._base_pointers[operand]
        for index, stride in zip(indices, self.strides[operand], strict=False):
            pointer = self.builder.gep(pointer, [self.builder.mul(index, stride)])
        return pointer

    def evaluate_formula(self, formula: Formula, *indices: ir.Value) -> Lanes:
        """Apply ``formula`` to the input vectors that start at ``indices``."""
        operands = _get_input_operands(formula)
        inputs = [Lanes.load(self.builder, self.get_pointer(operand, *indices)) for operand in operands]
        return formula(*inputs)

    @contextmanager
    def emit_loop(self, axis: int) -> Iterator[ir.Value]:
        """Emit a loop over ``axis``, and yield its index. The innermost axis advances by ``LANES``."""
        step = INT64(LANES if axis == 2 else 1)
        with cgutils.for_range_slice(self.builder, INT64(0), self.sizes[axis], step) as (index, _):
            yield index

    def emit_switch(self, variants: Iterable[Variant]) -> Iterator[Variant]:
        """Emit a switch on the ``VARIANT`` field. Yield each variant while the builder is positioned in its case."""
        end_block = self.builder.append_basic_block()
        switch = self.builder.switch(self._load_field(VARIANT), end_block)
        for index, variant in enumerate(variants):
            case_block = self.builder.append_basic_block()
            switch.add_case(INT64(index), case_block)
            self.builder.position_at_end(case_block)
            yield variant
            self.builder.branch(end_block)
        self.builder.position_at_end(end_block)

    def accumulate(self, reducer: Reducer, axis: int, compute_term: Callable[[ir.Value], Lanes]) -> Lanes:
        """Combine ``compute_term(index)`` over ``axis``, lane by lane."""
        total = cgutils.alloca_once_value(self.builder, FLOAT_VECTOR([reducer.identity] * LANES))
        with self.emit_loop(axis) as index:
            reducer.combine(Lanes.load(self.builder, total), compute_term(index)).store(total)
        return Lanes.load(self.builder, total)


def _make_instruction_intrinsic(emit_ir: Callable[[LoopBuilder], None]) -> Any:
    """Turn ``emit_ir`` into an intrinsic that a kernel calls with an instruction as its argument."""

    def declare(typing_context, instruction):  # type: ignore[no-untyped-def]
        def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> None:
            array = context.make_array(instruction)(context, builder, args[0])
            emit_ir(LoopBuilder(builder, array.data))

        return types.void(instruction), generate

    declare.__name__ = emit_ir.__name__
    return intrinsic(declare)


@_make_instruction_intrinsic
def apply_formula(loops: LoopBuilder) -> None:
    """``out[i, j, k] = formula(a[i, j, k], b[i, j, k], c[i, j, k])``. The inputs' innermost strides are 1 or 0."""
    builder = loops.builder
    broadcast_buffers = {
        operand: builder.bitcast(cgutils.alloca_once(builder, FLOAT_VECTOR), FLOAT.as_pointer())
        for operand in INPUT_OPERANDS
    }
    for formula in loops.emit_switch(FORMULAS.values()):
        with loops.emit_loop(0) as i, loops.emit_loop(1) as j:
            rows = []
            for operand in _get_input_operands(formula):
                # An input with stride 0 is read from a buffer that has its value in every lane.
                row = loops.get_pointer(operand, i, j)
                stride = loops.strides[operand][2]
                buffer = broadcast_buffers[operand]
                Lanes.repeat(builder, builder.load(row)).store(buffer)
                is_broadcast = cgutils.is_null(builder, stride)
                rows.append((builder.select(is_broadcast, buffer, row), stride))
            with loops.emit_loop(2) as k:
                inputs = [Lanes.load(builder, builder.gep(row, [builder.mul(k, stride)])) for row, stride in rows]
                formula(*inputs).store(loops.get_pointer(OUTPUT_OPERAND, i, j, k))


@_make_instruction_intrinsic
def reduce_middle_axis(loops: LoopBuilder) -> None:
    """Reduce over j into ``out[i, k]``. All innermost strides are 1."""

    def compute_term(reducer: Reducer, i: ir.Value, k: ir.Value, j: ir.Value) -> Lanes:
        return loops.evaluate_formula(reducer.formula, i, j, k)

    for reducer in loops.emit_switch(REDUCERS.values()):
        with loops.emit_loop(0) as i, loops.emit_loop(2) as k:
            total = loops.accumulate(reducer, 1, partial(compute_term, reducer, i, k))
            total.store(loops.get_pointer(OUTPUT_OPERAND, i, INT64(0), k))


@_make_instruction_intrinsic
def reduce_inner_axis(loops: LoopBuilder) -> None:
    """Reduce over k into ``out[i, j]``. The inputs' innermost strides are 1."""
    builder = loops.builder

    def compute_term(reducer: Reducer, i: ir.Value, j: ir.Value, k: ir.Value) -> Lanes:
        is_in_bounds = make_lane_mask(builder, builder.sub(loops.sizes[2], k))
        return is_in_bounds.select(loops.evaluate_formula(reducer.formula, i, j, k), reducer.identity)

    for reducer in loops.emit_switch(REDUCERS.values()):
        with loops.emit_loop(0) as i, loops.emit_loop(1) as j:
            total = loops.accumulate(reducer, 2, partial(compute_term, reducer, i, j))
            # Butterfly reduction across the lanes
            distance = LANES // 2
            while distance:
                partner_lanes = [lane ^ distance for lane in range(LANES)]
                swapped = shuffle_vectors(builder, total.vector, total.vector, partner_lanes)
                total = reducer.combine(total, Lanes(builder, swapped))
                distance //= 2
            result = builder.extract_element(total.vector, INT32(0))
            builder.store(result, loops.get_pointer(OUTPUT_OPERAND, i, j))


@_make_instruction_intrinsic
def sum_quantile_losses(loops: LoopBuilder) -> None:
    """Sum the quantile Huber loss of ``quantiles[i, k]`` over ``targets[j, k]``, at the level ``levels[i]``.

    The sums are written to ``out[i, 0, k]``, and their derivatives to ``out[i, 1, k]``. The row length of ``out`` is a
    multiple of ``LANES``.
    """
    builder = loops.builder
    quantiles_operand, targets_operand, levels_operand = INPUT_OPERANDS
    row_length = builder.sdiv(loops.strides[OUTPUT_OPERAND][0], INT64(2))
    with loops.emit_loop(0) as i, loops.emit_loop(2) as k:
        quantile = Lanes.load(builder, loops.get_pointer(quantiles_operand, i, INT64(0), k))
        level = Lanes.repeat(builder, builder.load(loops.get_pointer(levels_operand, i)))
        totals = [cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in range(2)]
        with loops.emit_loop(1) as j:
            error = quantile - Lanes.load(builder, loops.get_pointer(targets_operand, i, j, k))
            weight = (error > 0).select(1 - level, level)
            clipped_error = error.clip(-1, 1)
            derivative = weight * clipped_error
            loss = derivative * (error - 0.5 * clipped_error)
            for total, term in zip(totals, (loss, derivative), strict=True):
                (Lanes.load(builder, total) + term).store(total)
        for row_index, total in enumerate(totals):
            result = Lanes.load(builder, total)
            first_row = loops.get_pointer(OUTPUT_OPERAND, i, INT64(0), k)
            result.store(builder.gep(first_row, [builder.mul(INT64(row_index), row_length)]))
