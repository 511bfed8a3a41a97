"""The numba decorators of the tabular kernels."""

from typing import Any

from numba.extending import register_jitable

from sb3_twotimescale.jit import jit

FASTMATH_FLAGS = {"contract", "nsz"}
# Reference counting (`_nrt`) is disabled: for a tuple of arrays, it costs more than a learner's update.
KERNEL_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "forceinline": True,
    "no_cfunc_wrapper": True,
    "fastmath": FASTMATH_FLAGS,
}

# Callable from Python. Must not allocate arrays.
kernel = jit(**KERNEL_OPTIONS)
# Callable from Python. May allocate arrays.
allocating_kernel = jit(error_model="numpy", fastmath=FASTMATH_FLAGS)
# Called only by kernels. It has no Python wrapper, which reduces compilation time.
subroutine: Any = register_jitable(**KERNEL_OPTIONS)
