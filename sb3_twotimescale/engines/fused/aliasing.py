"""Which tensors an operator writes, and whether its result then depends on the order of the writes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch._ops import OpOverload

from sb3_twotimescale.engines.fused.program import CannotFuse

UNTAGGED_POINTWISE_OPERATORS = {"copy_", "lt_", "le_", "gt_", "ge_", "eq_", "ne_"}

ViewKey = tuple[int, th.Size, tuple[int, ...], th.dtype]


def get_view_key(tensor: th.Tensor) -> ViewKey:
    """A key that is equal for tensors with the same entries in the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def get_storage_address(tensor: th.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def get_written_arguments(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the schema of ``operator`` declares as mutable, such as ``self`` or ``out``."""
    parameters = operator._schema.arguments
    arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    if "batch_norm" in operator.__name__ and arguments.get("training") is False:
        return []  # the running statistics are declared as mutable, but only read
    return [
        arguments.get(parameter.name)
        for parameter in parameters
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def _compute_entry_addresses(tensor: th.Tensor) -> np.ndarray:
    addresses = np.array(tensor.data_ptr())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = np.add.outer(addresses, np.arange(size) * stride * tensor.element_size())
    return addresses.ravel()


def check_no_overlap(operator: OpOverload, destination: th.Tensor, inputs: Iterable[th.Tensor]) -> None:
    """Reject a write whose result in torch depends on the iteration order.

    A rule reads all of its inputs before it writes.

    :param inputs: all tensor arguments of ``operator``, including ``destination``
    """
    storage = get_storage_address(destination)
    aliases = [tensor for tensor in inputs if get_storage_address(tensor) == storage]
    if th.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in UNTAGGED_POINTWISE_OPERATORS:
        aliases = [destination, *(tensor for tensor in aliases if get_view_key(tensor) != get_view_key(destination))]
    if len(aliases) == 1 and destination.is_contiguous():
        return
    written = _compute_entry_addresses(destination)
    accessed = np.concatenate([_compute_entry_addresses(tensor) for tensor in aliases])
    if np.isin(accessed, written).sum() > len(np.unique(written)):
        raise CannotFuse(f"the destination of `{operator}` overlaps itself or another operand in memory")
