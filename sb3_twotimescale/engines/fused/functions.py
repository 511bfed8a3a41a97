"""A function of observations, such as a policy's action selection, traced into a program."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_twotimescale.engines.fused import instructions as op
from sb3_twotimescale.engines.fused.machine import NOT_FINITE, run_program
from sb3_twotimescale.engines.fused.program import ERRORS
from sb3_twotimescale.engines.fused.tracing import Tracer
from sb3_twotimescale.engines.fused.values import Value, compute_dense_strides, make_vector_operand
from sb3_twotimescale.engines.randomness import Stream

FLOAT32 = np.dtype(np.float32)


class _OutputSpec(NamedTuple):
    """How to extract one output from the flat results. ``shape`` and ``dtype`` are None if they need no conversion."""

    indices: slice
    shape: tuple[int, ...] | None
    dtype: np.dtype | None


def _split_flat_value(flat_value: Value, shapes: Sequence[Sequence[int]]) -> list[Value]:
    """Split ``flat_value`` into consecutive contiguous views of ``shapes``."""
    segments = []
    offset = 0
    for shape in shapes:
        segments.append(replace(flat_value, shape=tuple(shape), strides=compute_dense_strides(shape), offset=offset))
        offset += math.prod(shape)
    return segments


class FusedFunction:
    """Maps a batch of exactly ``batch_size`` observations to a list of arrays.

    :param live_tensors: the tensors that ``function`` may read
    :param mask_size: the length of the action masks that ``function`` takes after the observations; 0 for none
    :raise CannotFuse: with the reason, if ``function`` cannot be traced
    """

    name = "fused"

    def __init__(
        self,
        function: Callable[..., Sequence[th.Tensor]],
        observation_space: spaces.Space,
        batch_size: int,
        live_tensors: Iterable[th.Tensor],
        mask_size: int,
    ) -> None:
        tracer = self._make_tracer(live_tensors)
        self.program = tracer.program
        self.mask_size = mask_size

        self._observation_keys = None
        subspaces: list[Any] = [observation_space]
        if isinstance(observation_space, spaces.Dict):
            self._observation_keys = list(observation_space.spaces)
            subspaces = list(observation_space.spaces.values())
        placeholders = [th.from_numpy(np.zeros((batch_size, *space.shape), space.dtype)) for space in subspaces]
        observations: th.Tensor | dict[str, th.Tensor]
        if self._observation_keys is None:
            observations = placeholders[0]
        else:
            observations = dict(zip(self._observation_keys, placeholders, strict=True))
        masks = [th.ones(batch_size, mask_size, dtype=th.bool)] if mask_size else []

        self._emit_read(tracer, [*placeholders, *masks])
        with tracer.record(), th.no_grad():
            outputs = function(observations, *masks)
        self._emit_write(tracer, outputs)
        self.program.finalize()
        self.first_type = outputs[0].numpy().dtype
        self.relink = self.program.link

    def _make_tracer(self, live_tensors: Iterable[th.Tensor]) -> Tracer:
        return Tracer(live_tensors)

    def _emit_read(self, tracer: Tracer, placeholders: Sequence[th.Tensor]) -> None:
        """Bind ``placeholders`` to consecutive segments of the argument vector."""
        self.n_arguments = sum(placeholder.numel() for placeholder in placeholders)
        arguments = Value.allocate(self.program, [self.n_arguments])
        self.program.emit(op.READ, NOT_FINITE, (1, 1, self.n_arguments), [make_vector_operand(arguments)])
        segments = _split_flat_value(arguments, [placeholder.shape for placeholder in placeholders])
        for placeholder, segment in zip(placeholders, segments, strict=True):
            tracer.bind(placeholder, segment)

    def _emit_write(self, tracer: Tracer, outputs: Sequence[th.Tensor]) -> None:
        """Copy ``outputs`` to consecutive segments of the result vector."""
        self.n_results = sum(output.numel() for output in outputs)
        results = Value.allocate(self.program, [self.n_results])
        segments = _split_flat_value(results, [output.shape for output in outputs])
        self._output_specs: list[_OutputSpec] = []
        for output, segment in zip(outputs, segments, strict=True):
            segment.assign(tracer.get_value(output))
            indices = slice(segment.offset, segment.offset + segment.size)
            shape = None if output.ndim == 1 else segment.shape
            dtype = output.numpy().dtype
            self._output_specs.append(_OutputSpec(indices, shape, None if dtype == FLOAT32 else dtype))
        self.program.emit(op.WRITE, 0, (1, 1, self.n_results), [make_vector_operand(results)])

    def verify_if_due(self, observations: Any, *masks: np.ndarray) -> bool:
        """Return False if a verification has found that the program differs from its torch code."""
        return True

    def __call__(self, observations: Any, stream: Stream, *masks: np.ndarray) -> list[np.ndarray]:
        keys = self._observation_keys
        if keys is not None or masks:
            arrays = [observations] if keys is None else [observations[key] for key in keys]
            observations = np.concatenate([*arrays, *masks], axis=None, dtype=FLOAT32, casting="unsafe")
        arguments = np.asarray(observations, FLOAT32).ravel()
        if len(arguments) != self.n_arguments:
            raise ValueError(
                f"Observations of shape {np.shape(observations)} do not match the observation space: "
                f"got {len(arguments)} entries, expected {self.n_arguments}"
            )
        results = np.empty(self.n_results, FLOAT32)
        if status := run_program(self.program.code, stream.handle, arguments, results):
            raise ValueError(ERRORS[status])
        outputs = []
        for indices, shape, dtype in self._output_specs:
            output = results[indices] if dtype is None else results[indices].astype(dtype)
            outputs.append(output if shape is None else output.reshape(shape))
        return outputs
