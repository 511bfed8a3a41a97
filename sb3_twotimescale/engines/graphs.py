"""Running a torch function on NumPy inputs: directly on the CPU, and as a replayed CUDA graph on a GPU."""

import math
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_twotimescale.engines.trees import leaves, map_leaves

WARM_UP_CALLS = 3
MOST_GRAPHS = 8
ARRAYS = (np.ndarray, th.Tensor)

Function = Callable[..., Sequence[th.Tensor]]


class DirectCall:
    """Calls ``function`` with its arrays as tensors."""

    def __init__(self, function: Function, device: th.device) -> None:
        self._function, self._device, self._is_cpu = function, device, device.type == "cpu"
        self._result: Sequence[th.Tensor] | None = None

    def _tensor(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray and self._is_cpu:
            return th.from_numpy(leaf)
        if not isinstance(leaf, ARRAYS):
            return leaf
        tensor = th.as_tensor(leaf)
        lacks_dtype = self._device.type == "mps" and tensor.dtype == th.float64
        return (tensor.float() if lacks_dtype else tensor).to(self._device)

    def start(self, data: Any, *others: Any) -> None:
        """:param others: arrays, or numbers in any tuples"""
        data = self._tensor(data) if type(data) is np.ndarray else map_leaves(self._tensor, data)
        self._result = self._function(data, *(x if isinstance(x, tuple) else self._tensor(x) for x in others))

    def result(self) -> list[np.ndarray] | None:
        """The outputs of the last ``start``, once."""
        result, self._result = self._result, None
        return None if result is None else [tensor.numpy(force=True) for tensor in result]


def _moves(leaf: Any) -> bool:
    """Whether a graph reads this argument from memory. Any other is frozen into it."""
    return isinstance(leaf, ARRAYS) or (isinstance(leaf, float) and math.isfinite(leaf))


class Pinned(np.ndarray):
    """An array in page-locked memory, which a graph reads in place. Its owner leaves it alone until the next wait."""

    @classmethod
    def like(cls, array: np.ndarray) -> "Pinned":
        return array if type(array) is cls else th.from_numpy(array).pin_memory().numpy().view(cls)


def _pinned_at(leaf: Any) -> int:
    """The address of a view of a ``Pinned`` array; 0 for a copy, and for anything else."""
    return leaf.ctypes.data if type(leaf) is Pinned and type(leaf.base) is Pinned else 0


class _Graph:
    """One function at fixed shapes. Its transfers, through pinned memory, are part of the graph."""

    def __init__(self, function: Function, device: th.device, args: tuple[Any, ...], may_capture: bool) -> None:
        self._function, self._device, self._may_capture = function, device, may_capture
        self._inputs: list[th.Tensor] = []
        self._args = map_leaves(self._stage, args)
        self._targets = [tensor if tensor.is_cuda else tensor.numpy() for tensor in self._inputs]
        self.outputs: list[th.Tensor] = []
        self.captured: th.cuda.CUDAGraph | None = None
        self._calls = 0

    def _stage(self, leaf: Any) -> Any:
        if not _moves(leaf):
            return leaf
        like = th.as_tensor(leaf)
        if not _pinned_at(leaf):
            like = th.empty(like.shape, dtype=like.dtype, device=like.device, pin_memory=not like.is_cuda)
        self._inputs.append(like)
        return self._inputs[-1]

    def _run(self) -> None:
        def upload(leaf: Any) -> Any:
            return leaf.to(self._device, non_blocking=True) if isinstance(leaf, th.Tensor) else leaf

        results = self._function(*map_leaves(upload, self._args))
        self.outputs = self.outputs or [th.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in results]
        for output, result in zip(self.outputs, results, strict=True):
            output.copy_(result, non_blocking=True)

    def _rehearse(self) -> None:
        """A real, eager call that also looks for what a graph can't repeat: a wait for the GPU, or a host-side draw."""

        def host_draws() -> Any:
            return pickle.dumps((random.getstate(), np.random.get_state(), th.get_rng_state().numpy()))

        draws, mode = host_draws(), th.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            th.cuda.set_sync_debug_mode("warn")
            try:
                self._run()
            finally:
                th.cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        self._may_capture = not waited and draws == host_draws()

    def _capture(self) -> None:
        graph, stream = th.cuda.CUDAGraph(), th.cuda.current_stream()
        try:
            # torch's default capture stream belongs to the first GPU that the process has captured on.
            with th.cuda.graph(graph, stream=th.cuda.Stream(self._device), capture_error_mode="thread_local"):
                self._run()
            self.captured = graph
        except RuntimeError:
            th.cuda.set_stream(stream)
            self._may_capture = False

    def launch(self, parts: list[Any]) -> None:
        for target, leaf in zip(self._targets, filter(_moves, parts), strict=True):
            target[...] = leaf  # NumPy skips this for an array that is its own stage
        self._calls += 1
        if self._may_capture and self._calls == WARM_UP_CALLS + 1:
            self._capture()
        if self.captured is not None:
            self.captured.replay()
        elif self._may_capture and self._calls == WARM_UP_CALLS:
            self._rehearse()
        else:
            self._run()


class GraphCall:
    """Calls ``function`` on a GPU without waiting for it, as a CUDA graph after a few eager calls.

    Finite floats arrive as device tensors, so step sizes keep moving. There is one graph for each set of shapes
    and other arguments.

    :param capture: False keeps every call eager
    """

    def __init__(self, function: Function, device: th.device, capture: bool) -> None:
        self._function, self._device, self._capture = function, device, capture
        self.graphs: dict[Any, _Graph] = {}
        self._running: _Graph | None = None
        self._index = device.index
        self._done = th.cuda.Event()

    def start(self, *args: Any) -> None:
        """Launch the function. The last call's ``result`` must have been taken."""
        parts = leaves(args)
        key = tuple(
            (getattr(x, "shape", ()), getattr(x, "dtype", None), _pinned_at(x)) if _moves(x) else x for x in parts
        )
        if key not in self.graphs:
            if len(self.graphs) == MOST_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
            self.graphs[key] = _Graph(self._function, self._device, args, self._capture)
        self._running = self.graphs[key]
        with th.cuda.device(self._index):
            self._running.launch(parts)
            self._done.record()

    def result(self) -> list[np.ndarray] | None:
        """Wait for the last ``start`` and return its outputs, once."""
        running, self._running = self._running, None
        if running is None:
            return None
        self._done.synchronize()
        return [output.numpy().copy() for output in running.outputs]
