"""How the numba kernels are compiled, cached and called."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from sb3_twotimescale.files import atomic_write

CONFIG: Any = numba.config  # it makes its attributes from the environment


def _hash_sources(package_directory: Path) -> str:
    """A hash of the relative paths and the contents of all Python files under ``package_directory``."""
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("[!.]*.py")):  # an editor's lock file may be a dangling link
        digest.update(path.relative_to(package_directory).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


# Computed at import, so that a process that outlives an upgrade does not cache its old kernels under the new hash.
SOURCE_HASH = _hash_sources(Path(__file__).parent)


class KernelCache(FunctionCache):
    """numba's cache folder, with one file for each compiled kernel, named after everything that the code depends on.

    numba's own index misses changes to a callee in another file, so an upgrade would keep old kernels. It also
    numbers its files without a lock, so machines that share a folder could load each other's instructions.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._function = function

    def _path(self, signature: Any, codegen: Any) -> Path:
        versions = (sys.version, numba.__version__, CONFIG.BOUNDSCHECK)
        key = repr((self._index_key(signature, codegen), versions))  # the index key names the CPU and its features
        name = f"{self._function.__module__}.{self._function.__name__}"
        return Path(self.cache_path, f"{name}-{SOURCE_HASH}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc")

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import all that it needs to compile, which takes longer than loading every kernel."""
        rtsys.initialize(context)
        try:
            data = pickle.loads(self._path(signature, context.codegen()).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return self._impl.rebuild(context, data)

    def _save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        with suppress(OSError):  # a full disk only costs the next process a compilation
            path = self._path(signature, result.codegen)
            name, _, _ = path.name.split("-")
            for other in path.parent.glob(f"{name}-*.nbc"):
                if SOURCE_HASH not in other.name:
                    other.unlink()
            with atomic_write(path) as file:
                file.write(dumps(self._impl.reduce(result)))


def jit(function: Any = None, **options: Any) -> Any:
    """``numba.njit`` with a ``KernelCache``, or with no cache where no folder is writable."""
    if function is None:
        return partial(jit, **options)
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):
        dispatcher._cache = KernelCache(function)
    return dispatcher


# Kernels allocate nothing, so they go without reference counts (`_nrt`). They may reorder sums, but keep NaN and inf.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
kernel: Any = jit(**OPTIONS)
guarded_kernel: Any = jit(boundscheck=True, **OPTIONS)  # for arrays that users can reach
# For what only other kernels call. It is compiled into them, so it needs neither a cache nor a Python wrapper.
SUBROUTINE: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
subroutine: Any = numba.njit(**SUBROUTINE)
intrinsic: Any = numba.extending.intrinsic


def c_address(function: Any) -> int:
    """The address of a kernel as a C function of one 64-bit integer."""
    function.compile((numba.int64,))
    compiled = function.overloads[numba.int64,]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


def entry_point(function: Any) -> Callable[..., Any]:
    """Call a kernel without numba's type dispatch, which costs more than a small network's forward pass.

    The first call fixes the argument types. Later calls must match them, array layouts included.
    """
    compiled = None

    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            compiled = function.compile(tuple(map(numba.typeof, args)))
        return compiled(*args)

    return call
