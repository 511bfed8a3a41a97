"""Pass arrays and random generators to compiled code through one address.

``pack`` writes their addresses and shapes to a table of 64-bit words, and the intrinsic from ``make_reader``
rebuilds them inside a kernel. The table holds no references, so the caller must keep the packed values alive.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.typing import Signature
from numba.np.arrayobj import populate_array

from sb3_twotimescale.jit import intrinsic

WORD = ir.IntType(64)
BIT_GENERATOR_FUNCTIONS = ("next_uint64", "next_uint32", "next_double")


def _get_words(value: tuple | np.random.Generator | np.ndarray) -> list[int | None]:
    if isinstance(value, tuple):
        return [word for item in value for word in _get_words(item)]
    if isinstance(value, np.random.Generator):
        interface = value.bit_generator.ctypes
        function_addresses = [
            ctypes.cast(getattr(interface, name), ctypes.c_void_p).value for name in BIT_GENERATOR_FUNCTIONS
        ]
        return [interface.state_address, *function_addresses]
    assert value.flags.c_contiguous
    return [value.ctypes.data, *value.shape]


def pack(value: tuple) -> np.ndarray:
    """Return the table for a named tuple of C-contiguous arrays, NumPy generators and nested named tuples."""
    return np.array(_get_words(value), np.int64)


def get_packed_type(value: Any) -> Any:
    """Return the numba type that a packed ``value`` is read as. A 0-dimensional array is read as a scalar."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([get_packed_type(item) for item in value], type(value))
    return numba.typeof(value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value)


def _rebuild_value(context: CPUContext, builder: ir.IRBuilder, numba_type: Any, words: Iterator[ir.Value]) -> ir.Value:
    """Emit the code that builds a value of ``numba_type`` from the next ``words`` of a table."""
    item_types: Any = numba_type
    if isinstance(numba_type, types.BaseTuple):
        items = [_rebuild_value(context, builder, item_type, words) for item_type in item_types]
        return context.make_tuple(builder, numba_type, items)

    if isinstance(numba_type, types.NumPyRandomGeneratorType):
        bit_generator_type = types.NumPyRandomBitGeneratorType("bit_generator")
        bit_generator = cgutils.create_struct_proxy(bit_generator_type)(context, builder)
        bit_generator.state = bit_generator.state_address = next(words)
        for name in BIT_GENERATOR_FUNCTIONS:
            setattr(bit_generator, f"fnptr_{name}", next(words))
        generator = cgutils.create_struct_proxy(numba_type)(context, builder)
        generator.bit_generator = bit_generator._getvalue()
        return generator._getvalue()

    is_array = isinstance(numba_type, types.Array)
    element_type = context.get_data_type(numba_type.dtype if is_array else numba_type)
    data = builder.inttoptr(next(words), element_type.as_pointer())
    if not is_array:
        return context.unpack_value(builder, numba_type, data)
    shape = [next(words) for _ in range(numba_type.ndim)]
    strides = [WORD(context.get_abi_sizeof(element_type))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(numba_type)(context, builder)
    return populate_array(array, data, shape, strides, itemsize=strides[-1], meminfo=None)._getvalue()


def make_reader(numba_type: types.Type) -> Callable[[int], Any]:
    """Return an intrinsic that takes the address of a table, and returns the value of ``numba_type`` in it."""

    def generate_code(
        context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        table = builder.inttoptr(args[0], WORD.as_pointer())
        words = (builder.load(builder.gep(table, [WORD(index)])) for index in range(2**31))
        return _rebuild_value(context, builder, numba_type, words)

    return intrinsic(lambda typing_context, address: (numba_type(types.int64), generate_code))


@intrinsic
def try_call(typing_context, address, first_argument, second_argument):  # type: ignore[no-untyped-def]
    """Call the numba function of two integers at ``address``. Return (error code or 0, exception pointer)."""
    return_type = types.UniTuple(types.int64, 2)

    def generate_code(
        context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        argument_types = (types.int64, types.int64)
        function_type = context.call_conv.get_function_type(types.int64, argument_types)
        callee = builder.inttoptr(args[0], function_type.as_pointer())
        status, _ = context.call_conv.call_function(builder, callee, types.int64, argument_types, args[1:])
        code = builder.select(status.is_error, builder.sext(status.code, WORD), WORD(0))
        return context.make_tuple(builder, return_type, [code, builder.ptrtoint(status.excinfoptr, WORD)])

    return return_type(types.int64, types.int64, types.int64), generate_code


@intrinsic
def raise_exception(typing_context, code, exception):  # type: ignore[no-untyped-def]
    """Raise the exception that ``try_call`` caught. This may free the exception, so call it at most once."""

    def generate_code(
        context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = builder.inttoptr(args[1], builder.function.args[1].type.pointee)
        status = SimpleNamespace(code=builder.trunc(args[0], ir.IntType(32)), excinfoptr=pointer)
        with builder.if_then(builder.icmp_signed("!=", args[0], WORD(0))):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate_code
