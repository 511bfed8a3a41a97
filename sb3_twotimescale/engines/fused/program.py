"""A list of instructions, with dead code elimination, memory allocation and linking."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_twotimescale.checks import NON_FINITE_OBSERVATION
from sb3_twotimescale.engines.fused import instructions as op
from sb3_twotimescale.engines.fused import threads
from sb3_twotimescale.engines.fused.blocks import Block, Instruction, Operand, allocate_padded
from sb3_twotimescale.engines.fused.lanes import LANES
from sb3_twotimescale.engines.fused.machine import INVALID_CLASS, INVALID_INDEX, NOT_FINITE

ERRORS = {
    NOT_FINITE: NON_FINITE_OBSERVATION,
    INVALID_CLASS: "A discrete observation is outside the observation space",
    INVALID_INDEX: "An index is out of bounds for its axis: check that the stored actions are in the action space",
}
SIDE_EFFECT_OPCODES = (op.CHECK_RANGE, op.UNIFORM, op.WRITE)
PAGE_SIZE = 1024  # in floats
LARGE_BLOCK_PADDING = 400  # in floats
SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


class CannotFuse(Exception):
    """The fused engine does not support the traced code. The message is a clause that can follow "because"."""


class _Relocation(NamedTuple):
    """``code[row, column]`` is the address of the float at ``offset`` in ``tensor``."""

    row: int
    column: int
    tensor: th.Tensor
    offset: int


def _find_overwritable_inputs(instruction: Instruction) -> list[Block]:
    """Find the input blocks of ``instruction`` whose memory could also store its result."""
    opcode, _, sizes, operands = instruction
    result, *inputs = operands
    overruns_rows = sizes[2] % LANES != 0 and sizes[0] * sizes[1] > 1
    if opcode != op.MAP or overruns_rows or math.prod(sizes) != result.block.size:
        return []
    result_layout = (result.block.size, 0, result.strides)
    mismatched_blocks = {block for block, offset, strides in inputs if (block.size, offset, strides) != result_layout}
    return [block for block, _, _ in inputs if block.is_temporary and block not in mismatched_blocks]


def _get_allocation_size(size: int) -> int:
    """The number of floats to allocate for a temporary block of ``size`` floats.

    A load stalls on an earlier store with the same offset within a page (4K aliasing). The sizes of large blocks tend
    to be multiples of the page size, so they are padded by about a third of a page.
    """
    padding = LARGE_BLOCK_PADDING if size >= PAGE_SIZE else op.PADDING
    return math.ceil(size / LANES) * LANES + padding


def _check_no_denormal_constants(instructions: Sequence[Instruction]) -> None:
    """The kernel reads denormal numbers as zero, which would turn ``log(p + 1e-38)`` into ``log(p)``."""
    for block in dict.fromkeys(operand.block for instruction in instructions for operand in instruction.operands):
        if block.is_constant and block.array is not None:
            denormals = block.array[(block.array != 0) & (np.abs(block.array) < SMALLEST_NORMAL)]
            if denormals.size:
                raise CannotFuse(f"the constant {denormals[0]:.3g} is denormal in float32, and would be read as 0")


def _eliminate_dead_code(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Remove the instructions that have no side effect, and whose result is temporary and never read."""
    used_blocks: set[Block] = set()
    live_instructions = []
    for instruction in reversed(instructions):
        output = instruction.operands[0].block
        if instruction.opcode in SIDE_EFFECT_OPCODES or not output.is_temporary or output in used_blocks:
            live_instructions.append(instruction)
            used_blocks.update(operand.block for operand in instruction.operands)
    return live_instructions[::-1]


def _list_temporary_blocks(instruction: Instruction) -> list[Block]:
    return list(dict.fromkeys(operand.block for operand in instruction.operands if operand.block.is_temporary))


class Program:
    """Collects instructions. After ``finalize``, ``code`` is the array that the interpreter runs."""

    code: np.ndarray

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._relocations: list[_Relocation] = []

    def emit(self, opcode: int, variant: int, sizes: Sequence[int], operands: Sequence[Operand]) -> None:
        """Append an instruction, after checking that each operand is within the bounds of its block."""
        for block, offset, strides in operands:
            last_index = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            is_in_bounds = min(offset, *strides) >= 0 and min(sizes) >= 1 and last_index < block.size
            needs_padding = opcode in op.VECTOR_OPCODES and strides[2] != 0
            if not is_in_bounds or (needs_padding and block.tensor is not None):
                raise CannotFuse(
                    "an operand is empty or has an unsupported layout: "
                    f"sizes={tuple(sizes)}, strides={tuple(strides)}, offset={offset}"
                )
        self._instructions.append(Instruction(opcode, variant, sizes, operands))

    def _allocate_memory(self) -> dict[Block, int]:
        """Assign an address to each temporary block. For cache locality, freed memory is reused in LIFO order."""
        last_uses = {
            block: index
            for index, instruction in enumerate(self._instructions)
            for block in _list_temporary_blocks(instruction)
        }
        allocation_sizes = {block: _get_allocation_size(block.size) for block in last_uses}
        offsets: dict[Block, int] = {}
        free_offsets: dict[int, list[int]] = defaultdict(list)  # by allocation size
        workspace_size = 0
        for index, instruction in enumerate(self._instructions):
            blocks = _list_temporary_blocks(instruction)
            output = instruction.operands[0].block
            if output.is_temporary and output not in offsets:
                for block in _find_overwritable_inputs(instruction):
                    if last_uses[block] == index:  # computing in place reduces the cache footprint
                        offsets[output] = offsets[block]
                        blocks.remove(block)
                        break
            for block in blocks:
                if block in offsets:
                    continue
                allocation_size = allocation_sizes[block]
                if free_offsets[allocation_size]:
                    offsets[block] = free_offsets[allocation_size].pop()
                else:
                    offsets[block] = workspace_size
                    workspace_size += allocation_size
            for block in blocks:
                if last_uses[block] == index:
                    free_offsets[allocation_sizes[block]].append(offsets[block])
        self._workspace = allocate_padded(workspace_size)
        base_address = self._workspace.ctypes.data
        return {block: base_address + 4 * offset for block, offset in offsets.items()}

    def _encode_instruction(self, row: int, instruction: Instruction, addresses: dict[Block, int]) -> list[int]:
        """Encode ``instruction`` as ``code[row]``. For an operand that is a tensor, record a relocation."""
        opcode, variant, sizes, operands = instruction
        fields = [opcode, variant, *sizes] + [0] * (op.INSTRUCTION_LENGTH - op.ADDRESSES)
        if opcode == op.FORK:
            fork_addresses = threads.get_fork_addresses()
            fields[op.ADDRESSES : op.ADDRESSES + len(fork_addresses)] = fork_addresses
        for index, (block, offset, strides) in enumerate(operands):
            if block.tensor is not None:
                self._relocations.append(_Relocation(row, op.ADDRESSES + index, block.tensor, offset))
            else:
                block_address = addresses[block] if block.array is None else block.array.ctypes.data
                fields[op.ADDRESSES + index] = block_address + 4 * offset
            if index < op.STRIDED_OPERAND_COUNT:
                first_stride = op.STRIDES + 3 * index
                fields[first_stride : first_stride + 3] = strides
        return fields

    def finalize(self) -> None:
        """Optimise the instructions, allocate their memory, and encode and link them."""
        self._instructions = _eliminate_dead_code(self._instructions)
        _check_no_denormal_constants(self._instructions)
        addresses = self._allocate_memory()
        thread_count = threads.get_thread_count(self._instructions)
        if thread_count > 1:
            split_instructions = []
            for instruction in self._instructions:
                split_instructions += threads.split_instruction(instruction, thread_count)
            self._instructions = split_instructions  # this also keeps the tasks' panels alive
        rows = [
            self._encode_instruction(row, instruction, addresses) for row, instruction in enumerate(self._instructions)
        ]
        self.code = np.array(rows, np.int64).reshape(-1, op.INSTRUCTION_LENGTH)
        tensors_by_id = {id(relocation.tensor): relocation.tensor for relocation in self._relocations}
        self._traced_shapes = [(tensor, tensor.shape) for tensor in tensors_by_id.values()]
        self.link()

    def link(self) -> bool:
        """Write the current addresses of the tensors into ``code``.

        :return: False if a tensor has changed its shape, or no longer supports direct access
        """
        if not all(supports_direct_access(tensor) and tensor.shape == shape for tensor, shape in self._traced_shapes):
            return False
        # These references prevent dangling addresses.
        self._storages = [tensor.untyped_storage() for tensor, _ in self._traced_shapes]
        for row, column, tensor, offset in self._relocations:
            self.code[row, column] = tensor.data_ptr() + 4 * offset
        return True


def supports_direct_access(tensor: th.Tensor) -> bool:
    """Whether the interpreter can read and write the memory of ``tensor`` in place."""
    is_dense = type(tensor) in (th.Tensor, th.nn.Parameter) and tensor.layout == th.strided
    return is_dense and tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous()
