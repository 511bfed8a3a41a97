"""Instructions and their memory blocks, before addresses are assigned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_twotimescale.engines.fused import instructions as op


def allocate_padded(size: int) -> np.ndarray:
    """Allocate ``size + PADDING`` float32 zeros. torch's allocator aligns them to a cache line."""
    return th.zeros(size + op.PADDING, dtype=th.float32, device="cpu").numpy()


@dataclass(eq=False)
class Block:
    """A contiguous range of floats. Without ``array`` or ``tensor`` it is temporary, and its memory may be reused.

    :param size: the number of floats, without padding
    :param array: memory that persists between runs, from ``allocate_padded``
    :param tensor: a contiguous tensor, such as a parameter, that is read and written in place and has no padding
    :param is_constant: whether ``array`` never changes
    :param class_indices: if the block contains one-hot rows, the ``Value`` with the class index of each row
    :param normalized_output: if the block contains the inverse standard deviations of a layer normalisation, the
        ``Value`` of its output before the affine transform, which the backward pass reuses
    """

    size: int
    array: np.ndarray | None = None
    tensor: th.Tensor | None = None
    is_constant: bool = False
    class_indices: Any = None  # importing `Value` would create an import cycle
    normalized_output: Any = None

    @property
    def is_temporary(self) -> bool:
        return self.array is None and self.tensor is None


class Operand(NamedTuple):
    """A position in a block, and a stride for each loop axis, in floats."""

    block: Block
    offset: int = 0
    strides: Sequence[int] = (0, 0, 0)


class Instruction(NamedTuple):
    """An instruction before encoding. ``instructions.py`` describes the fields."""

    opcode: int
    variant: int
    sizes: Sequence[int]
    operands: Sequence[Operand]
