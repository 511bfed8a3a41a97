"""Find the lines where a policy converts input-dependent tensors to Python values, which tracing cannot record.

torch's tracer warns at the same lines, but also at every check of a shape or of a constant.
"""

import inspect
import linecache
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch as th

CONVERSION_METHODS_TEXT = """
    __bool__ __int__ __float__ __index__ __array__ __contains__ item tolist numpy equal allclose is_nonzero
"""
CONVERSION_METHODS = frozenset(CONVERSION_METHODS_TEXT.split())
LIBRARY_PACKAGES = ("torch", "stable_baselines3", "sb3_contrib", "sb3_twotimescale")  # these only validate arguments
DISPATCH_MODULES = (__name__, "torch.overrides", "torch._tensor")


def _find_calling_frame() -> FrameType:
    """Return the frame that called the tensor method which is being dispatched."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in DISPATCH_MODULES:
        frame = frame.f_back
    assert frame is not None
    return frame


def find_value_reads(module: th.nn.Module, inputs: tuple[th.Tensor, ...]) -> list[str]:
    """Return the lines of user code that convert a tensor derived from ``inputs``, except in ``assert`` statements."""
    locations = []

    class InputTensor(th.Tensor):
        """torch propagates this subclass to every result that is computed from an instance."""

        @classmethod
        def __torch_function__(
            cls,
            function: Callable[..., Any],
            types: tuple[type, ...],
            args: tuple[Any, ...] = (),
            kwargs: dict[str, Any] | None = None,
        ) -> Any:
            if getattr(function, "__name__", None) in CONVERSION_METHODS:
                frame = _find_calling_frame()
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
                is_library = frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARY_PACKAGES
                if not (is_library or line.startswith("assert ")):
                    locations.append(f"{frame.f_code.co_filename}:{frame.f_lineno} (`{line}`)")
            return super().__torch_function__(function, types, args, kwargs)

    module(*(tensor.clone().as_subclass(InputTensor) for tensor in inputs))
    return locations
