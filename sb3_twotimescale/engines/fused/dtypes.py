"""torch's dtype semantics on top of the rules, which compute in float32 only.

A rule does not see dtypes. The functions here apply the casts that torch applies around an operator, and raise
``CannotFuse`` where float32 cannot reproduce its result. ``name`` is an operator's name without the in-place suffix.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch._ops import OpOverload

from sb3_twotimescale.engines.fused.program import CannotFuse
from sb3_twotimescale.engines.fused.values import Value, apply

RESULT_DTYPES = (th.float32, th.int64, th.bool)
INTEGER_LIMIT = 2**24  # float32 represents all integers up to this magnitude
# These promote their two operands to a common dtype, which need not be the result's.
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or"}
# For each of these operators, the index or keyword of the arguments that torch casts to the result's dtype.
CAST_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    "_to_copy": (0,),
    "convert_element_type": (0,),
    "sum": (0,),
    "copy": (1,),
    "fill": (1,),
    "masked_fill": (2,),
    "scatter": (3,),
    "add": ("alpha",),
    "addcmul": ("value",),
    "addmm": ("alpha", "beta"),
}
ACCUMULATIONS = {"add", "sum", "scatter_add", "index_put"}  # on bool operands, float32 sums can exceed 1
OVERWRITES = {"copy", "fill", "bernoulli"}  # these ignore the destination's entries, which may be uninitialised

RuleOperand = Value | float


def get_dtype(argument: th.Tensor | float) -> th.dtype:
    return th.result_type(argument, argument)


def cast_operand(operand: RuleOperand, source_dtype: th.dtype, target_dtype: th.dtype) -> RuleOperand:
    """``operand`` after a cast from ``source_dtype`` to ``target_dtype``, which is one of ``RESULT_DTYPES``."""
    if target_dtype == th.bool and source_dtype != th.bool:
        return apply("ne", operand, 0) if isinstance(operand, Value) else bool(operand)
    if target_dtype == th.int64 and source_dtype.is_floating_point:
        if not isinstance(operand, Value):
            return math.trunc(operand)
        if operand.block.class_indices is None:  # one-hot entries are already integers
            return apply("trunc", operand)
    return operand


def check_result_dtype(result: th.Tensor) -> None:
    if result.dtype not in RESULT_DTYPES or not result.is_cpu:
        raise CannotFuse(f"it computes in {result.dtype} on {result.device}")


def check_decomposition_scalars(operator: OpOverload, arguments: Sequence[Any], dtype: th.dtype) -> None:
    """An integer kernel, such as ``threshold``, truncates its scalar arguments, but its decomposition does not."""
    for argument in arguments:
        if dtype == th.int64 and isinstance(argument, float) and not argument.is_integer():
            raise CannotFuse(f"it passes the fractional value {argument} to `{operator}` on integers")


def check_integer_constants(name: str, operands: Sequence[Any]) -> None:
    """Reject constants with which the integer operator ``name`` would leave the exact range of float32."""
    for operand in operands:
        if isinstance(operand, list):
            check_integer_constants(name, operand)
        elif isinstance(operand, int | float) or (isinstance(operand, Value) and operand.block.is_constant):
            magnitude = np.abs(operand.to_numpy()).max(initial=0) if isinstance(operand, Value) else abs(operand)
            if magnitude >= INTEGER_LIMIT:
                raise CannotFuse(f"integer `{name}` has a constant of magnitude {magnitude:.0f}, expected below 2**24")


def _check_comparison(name: str, args: Sequence[Any], is_constant: Callable[[th.Tensor], bool]) -> None:
    """Both operands must be unchanged by the cast to their common dtype, unless that is float32."""
    common_dtype = th.result_type(*args)
    if common_dtype == th.float32:
        return
    for argument in args:
        if isinstance(argument, th.Tensor) and not is_constant(argument):
            is_exact = argument.dtype in (common_dtype, th.bool) or common_dtype in (th.int32, th.int64, th.float64)
        else:
            entries = th.as_tensor(argument, dtype=th.float64).detach()
            is_exact = bool(((entries.to(common_dtype).float() == entries) | entries.isnan()).all())
            if not common_dtype.is_floating_point:
                check_integer_constants(name, entries.flatten().tolist())
        if not is_exact:
            raise CannotFuse(f"`{name}` compares in {common_dtype} with an operand that it or float32 would round")


def check_argument_dtypes(name: str, args: Sequence[Any], is_constant: Callable[[th.Tensor], bool]) -> None:
    """Reject the dtypes of ``args`` for which the operator ``name`` differs from its rule."""
    if name in COMPARISONS:
        _check_comparison(name, args, is_constant)
    if name in ("index", "index_put"):
        for index in args[1]:
            if index is not None and index.dtype in (th.bool, th.uint8):
                raise CannotFuse(f"it indexes with a mask of dtype {index.dtype}")


def apply_typed_rule(
    name: str,
    rule: Callable[..., Any],
    arguments: dict[int | str, Any],
    operands: dict[int | str, Any],
    dtype: th.dtype,
) -> Any:
    """The result of ``rule`` as an operator with the result type ``dtype`` computes it.

    :param arguments: the operator's arguments, by index or keyword
    :param operands: the same with values for tensors
    """
    if dtype == th.int64 and name not in COMPARISONS:
        check_integer_constants(name, list(operands.values())[1 if name in OVERWRITES else 0 :])
    if name == "pow" and isinstance(operands[1], int):  # rounding the exponent could change its parity
        check_integer_constants(name, [operands[1]])
    operands = dict(operands)
    for key in CAST_ARGUMENTS.get(name, ()):
        if key in operands:
            operands[key] = cast_operand(operands[key], get_dtype(arguments[key]), dtype)
    positional = [operand for key, operand in operands.items() if isinstance(key, int)]
    keywords = {key: operand for key, operand in operands.items() if isinstance(key, str)}
    value = rule(*positional, **keywords)
    if dtype == th.bool and name in ACCUMULATIONS:
        return apply("ne", value, 0)
    if dtype == th.int64 and name == "div" and not keywords:  # prims.div truncates integers
        return apply("trunc", value)
    if dtype == th.int64 and name == "pow" and isinstance(operands[1], Value):
        # With a negative exponent, torch's integer power is 0 for every base except 1 and -1.
        return apply("where", apply("eq", value, math.inf), 0, apply("trunc", value))
    return value
