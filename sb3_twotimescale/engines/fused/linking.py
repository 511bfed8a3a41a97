"""Calling the interpreter from another kernel through an external symbol.

With a direct call, numba would copy the interpreter into each caller and optimise it again, which takes as long as
compiling it.
"""

from collections.abc import Callable
from functools import cache, wraps

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.typing import Signature

from sb3_twotimescale.engines.fused import machine
from sb3_twotimescale.jit import intrinsic

SYMBOL_NAME = "sb3_twotimescale_execute"
ARGUMENT_TYPES = (types.int64[:, ::1], types.int64[::1], types.float32[::1], types.float32[::1])


@intrinsic
def execute(typing_context, code, generator, arguments, results):  # type: ignore[no-untyped-def]
    """Call ``machine.execute`` from a kernel that is decorated with ``link_interpreter``."""

    def generate(context: CPUContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]) -> ir.Value:
        function_type = context.call_conv.get_function_type(types.int64, ARGUMENT_TYPES)
        function = cgutils.get_or_insert_function(builder.module, function_type, SYMBOL_NAME)
        status, result = context.call_conv.call_function(builder, function, types.int64, ARGUMENT_TYPES, args)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return types.int64(*ARGUMENT_TYPES), generate


@cache
def define_symbol() -> None:
    """Compile the interpreter, and register its address under ``SYMBOL_NAME``."""
    machine.execute.compile(ARGUMENT_TYPES)
    compiled = machine.execute.overloads[ARGUMENT_TYPES]
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    binding.add_symbol(SYMBOL_NAME, address)


def link_interpreter(kernel: Callable[..., int]) -> Callable[..., int]:
    """Wrap ``kernel`` so that the symbol is defined before the kernel is compiled or loaded from the cache."""

    @wraps(kernel, updated=())
    def call_kernel(*arguments: object) -> int:
        define_symbol()
        return kernel(*arguments)

    return call_kernel
