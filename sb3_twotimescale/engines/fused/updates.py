"""A complete update, from the batch to the new weights, traced into a program."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_twotimescale.engines.fused import instructions as op
from sb3_twotimescale.engines.fused.blocks import allocate_padded
from sb3_twotimescale.engines.fused.dtypes import RESULT_DTYPES
from sb3_twotimescale.engines.fused.machine import DONE, EMPTY_ARRAY, NOT_FINITE, STOPPED, run_program
from sb3_twotimescale.engines.fused.noise import NoiseRecordingTracer
from sb3_twotimescale.engines.fused.optimizer import ADAM, RMSPROP, SGD
from sb3_twotimescale.engines.fused.program import ERRORS, CannotFuse
from sb3_twotimescale.engines.fused.values import (
    Value,
    apply,
    emit_range_check,
    make_scalar_operand,
    make_vector_operand,
)
from sb3_twotimescale.engines.phases import (
    Delay,
    Follow,
    Gradient,
    Limits,
    Phase,
    Project,
    Report,
    Step,
    Track,
    compute,
    running_statistics,
    trained_parameters,
)
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.recognition import library_base
from sb3_twotimescale.engines.trees import map_leaves

# For each optimiser: its variant of OPTIMIZER_STEP, and torch's state keys for the two moments and the step count.
OPTIMIZERS: dict[type, tuple[int, tuple[str | None, ...]]] = {
    th.optim.Adam: (ADAM, ("exp_avg", "exp_avg_sq", "step")),
    th.optim.AdamW: (ADAM, ("exp_avg", "exp_avg_sq", "step")),
    th.optim.RMSprop: (RMSPROP, (None, "square_avg", "step")),
    th.optim.SGD: (SGD, ("momentum_buffer", None, None)),
}
UNSUPPORTED_OPTIONS = ("amsgrad", "centered", "dampening", "differentiable", "maximize", "nesterov")
MAX_METRIC_COUNT = 256
# The layout of `report`: the norm of the weights, whether the projection was active, and then the metrics
NORM_INDEX, PROJECTED_INDEX, METRICS_START = range(3)


def _check_optimizer_options(group: dict[str, Any], variant: int) -> None:
    options = list(UNSUPPORTED_OPTIONS)
    if variant == RMSPROP:
        options.append("momentum")
    for option in options:
        if group.get(option):
            raise CannotFuse(f"the optimiser option `{option}={group[option]}` is not supported")


def _get_betas(group: dict[str, Any]) -> tuple[float, float]:
    """The decay rates of the first and the second moment in the parameter group ``group``."""
    beta1, beta2 = group.get("betas") or (group["momentum"], group.get("alpha", 0))
    return float(beta1), float(beta2)


def _get_optimizer_constants(group: dict[str, Any]) -> list[float]:
    """The constants that ``apply_optimizer_step`` reads for the parameter group ``group``."""
    beta1, beta2 = _get_betas(group)
    is_decoupled = group.get("decoupled_weight_decay")
    coupled_decay = 0 if is_decoupled else group["weight_decay"]
    decoupled_decay = group["weight_decay"] if is_decoupled else 0
    return [1 - beta1, 1 - beta2, group.get("eps", 0), coupled_decay, decoupled_decay]


def _clone_if_supported(tensor: th.Tensor | None) -> th.Tensor | None:
    if tensor is not None and tensor.dtype in RESULT_DTYPES:
        return tensor.clone()
    return tensor


class FusedUpdate:
    """Runs ``phases`` on batches with the same shapes as ``batch``.

    :param live_tensors: the tensors that the losses may read
    :param settings: the model's attributes that are inputs of the program, and so may change without a new trace
    :param gradient_buffers: memory for the gradient of each parameter, which all programs of one update share
    :raise CannotFuse: with the reason, if a phase cannot be traced
    """

    name = "fused"

    def __init__(
        self,
        phases: Sequence[Phase],
        batch: Any,
        live_tensors: Iterable[th.Tensor],
        settings: dict[str, float],
        gradient_buffers: dict[th.Tensor, np.ndarray],
    ) -> None:
        self._tracer = NoiseRecordingTracer(live_tensors)
        self.program = self._tracer.program
        self.noise = self._tracer.noise
        self.is_verified = False
        self.inputs: list[np.ndarray | None] = []  # the input buffer for each array of a batch
        self.metric_names: list[str] = []
        self.priorities: np.ndarray | None = None
        self._gradient_buffers = gradient_buffers
        self._gradient_values: dict[th.Tensor, Value] = {}  # of the latest `Gradient` phase
        self._gradient_tensors: dict[th.Tensor, th.Tensor] = {}
        self._state_tensors: list[th.Tensor] = []  # a run modifies these even if the learning rates are 0
        self._targets: th.Tensor | None = None
        self._trained_parameters = trained_parameters(phases)
        self._undelayed_metric_count = MAX_METRIC_COUNT  # the metrics that precede the first `Delay` phase

        self._placeholder_batch = map_leaves(self._add_input, batch)
        self._add_scalar_inputs(phases, settings)
        self._report_value = Value.make_persistent(self.program, [METRICS_START + MAX_METRIC_COUNT])
        for phase in phases:
            self._emit_phase(phase)
        self._report_weight_norm()
        self.program.finalize()

        self.report = self._report_value.to_numpy()[: METRICS_START + len(self.metric_names)]
        self.report[METRICS_START + self._undelayed_metric_count :] = math.nan
        self.relink = self.program.link
        del self._tracer, self._placeholder_batch, self._targets

    def _add_input(self, array: object) -> th.Tensor | None:
        """Allocate the input buffer for one array of the batch, and return its placeholder tensor."""
        if array is None:
            self.inputs.append(None)
            return None
        if not isinstance(array, np.ndarray):
            raise CannotFuse(f"the batch contains a {type(array).__name__}, expected a NumPy array")
        placeholder = th.from_numpy(np.zeros(array.shape, array.dtype))
        value = Value.make_persistent(self.program, array.shape)
        self._tracer.bind(placeholder, value)
        self.inputs.append(value.to_numpy())
        return placeholder

    def _add_scalar_inputs(self, phases: Sequence[Phase], settings: dict[str, float]) -> None:
        """Allocate ``numbers``: the ``Limits``, then the learning rate of each parameter group, then ``settings``."""
        group_count = sum(len(phase.optimizer.param_groups) for phase in phases if isinstance(phase, Step))
        vector = Value.make_persistent(self.program, [len(Limits._fields) + group_count + len(settings)])
        self.numbers = vector.to_numpy()
        scalars = (vector.narrow(0, index, 1).permute([]) for index in range(vector.size))
        self._max_grad_norm, self._tau, self._radius, self._is_due = (next(scalars) for _ in Limits._fields)
        self._learning_rates = [next(scalars) for _ in range(group_count)]
        self._settings = {name: th.tensor(value, dtype=th.float32) for name, value in settings.items()}
        for placeholder in self._settings.values():
            self._tracer.bind(placeholder, next(scalars), read_only=True)

    def _report_scalar(self, index: int, value: Value) -> None:
        self._report_value.narrow(0, index, 1).assign(value.permute([]))

    def _report_weight_norm(self) -> None:
        if self._trained_parameters:
            weights = [self._tracer.wrap_tensor(parameter) for parameter in self._trained_parameters]
            self._report_scalar(NORM_INDEX, apply("sqrt", self._emit_squared_norm(weights)))

    def _emit_squared_norm(self, values: Sequence[Value]) -> Value:
        """Compute the squared norm of the concatenation of ``values``."""
        if not values:
            return Value.make_constant(self.program, 0)
        total = Value.allocate(self.program, [])
        for index, value in enumerate(values):
            should_accumulate = index > 0
            operands = [make_scalar_operand(total), make_vector_operand(value)]
            self.program.emit(op.SUM_SQUARES, should_accumulate, (1, 1, value.size), operands)
        return total

    def _emit_norm_clipping(self, values: Sequence[Value], squared_norm: Value, max_norm: Value) -> None:
        for value in values:
            operands = [make_vector_operand(value), make_scalar_operand(squared_norm), make_scalar_operand(max_norm)]
            self.program.emit(op.CLIP_NORM, 0, (1, 1, value.size), operands)

    def _store_gradient(self, parameter: th.Tensor, gradient: Value) -> Value:
        """Store ``gradient`` in the buffer of ``parameter.grad``, without a copy if its layout allows."""
        if parameter not in self._gradient_buffers:
            self._gradient_buffers[parameter] = allocate_padded(parameter.numel())
        buffer = self._gradient_buffers[parameter]
        self._gradient_tensors[parameter] = th.from_numpy(buffer[: parameter.numel()]).view(parameter.shape)
        if gradient.block.is_temporary and gradient.is_dense() and gradient.size == gradient.block.size:
            gradient.block.array = buffer
            return gradient
        stored_gradient = Value.allocate(self.program, gradient.shape, array=buffer)
        stored_gradient.assign(gradient)
        return stored_gradient

    def _get_optimizer_state(self, state: dict[str, Any], key: str | None, parameter: th.Tensor) -> Value:
        """Get ``state[key]``, which is initialised to zeros if missing. For ``key=None``, allocate scratch memory."""
        shape = () if key == "step" else parameter.shape
        if key is None:
            return Value.make_persistent(self.program, shape)
        entry = state.get(key)
        state[key] = th.zeros(shape) if entry is None else th.as_tensor(entry, dtype=th.float32)
        if state[key].numel() != math.prod(shape):
            raise CannotFuse(
                f"the optimiser's state[{key!r}] has shape {tuple(state[key].shape)}, expected {tuple(shape)}"
            )
        self._state_tensors.append(state[key])
        return self._tracer.wrap_tensor(state[key])

    def _emit_phase(self, phase: Phase) -> None:
        emitters: dict[type, Callable[..., None]] = {
            Gradient: self._emit_gradient,
            Step: self._emit_optimizer_step,
            Follow: self._emit_target_update,
            Project: self._emit_projection,
            Track: self._emit_statistics_update,
            Delay: self._emit_delay,
        }
        emitters[type(phase)](phase)

    def _emit_gradient(self, phase: Gradient) -> None:
        tracer = self._tracer
        parameters = [parameter for group in phase.groups for parameter in group if parameter.requires_grad]
        with tracer.record(), th.enable_grad():
            # In-place operations on the batch must not affect later phases. The tracer rejects them for other dtypes.
            batch = map_leaves(_clone_if_supported, self._placeholder_batch)
            loss = compute(phase, batch, self._settings)
            gradients = th.autograd.grad(loss.value, parameters, allow_unused=True) if parameters else ()

        if phase.prioritizes:
            priorities = tracer.get_value(loss.priorities)
            stored_priorities = Value.make_persistent(self.program, priorities.shape)
            stored_priorities.assign(priorities)
            self.priorities = stored_priorities.to_numpy()
        if loss.targets is not None:
            self._targets = loss.targets
        for name, metric in loss.metrics.items():
            self._report_scalar(METRICS_START + len(self.metric_names), tracer.get_value(metric))
            self.metric_names.append(name)
        emit_range_check(apply("abs", tracer.get_value(loss.value)), math.inf, NOT_FINITE)
        if loss.stop is not None:
            emit_range_check(tracer.get_value(loss.stop), 1, STOPPED)

        self._gradient_values = {
            parameter: self._store_gradient(parameter, tracer.get_value(gradient))
            for parameter, gradient in zip(parameters, gradients, strict=True)
            if gradient is not None
        }
        for group in phase.groups:
            values = [self._gradient_values[parameter] for parameter in group if parameter in self._gradient_values]
            squared_norm = self._emit_squared_norm(values)
            emit_range_check(squared_norm, math.inf, NOT_FINITE)
            self._emit_norm_clipping(values, squared_norm, self._max_grad_norm)

    def _emit_optimizer_step(self, phase: Step) -> None:
        optimizer = phase.optimizer
        optimizer_class = library_base(type(optimizer))
        if optimizer_class not in OPTIMIZERS:
            raise CannotFuse(f"{type(optimizer).__name__} is not Adam, AdamW, RMSprop or SGD")
        variant, state_keys = OPTIMIZERS[optimizer_class]
        for group in optimizer.param_groups:
            _check_optimizer_options(group, variant)
            constants = Value.make_constant(self.program, _get_optimizer_constants(group))
            learning_rate = self._learning_rates.pop(0)
            momentum, _ = _get_betas(group)
            is_stateless = variant == SGD and momentum == 0
            for parameter in group["params"]:
                if parameter not in self._gradient_values:
                    continue
                state = {} if is_stateless else optimizer.state[parameter]
                *moments, step_count = (self._get_optimizer_state(state, key, parameter) for key in state_keys)
                vectors = [self._tracer.wrap_tensor(parameter), self._gradient_values[parameter], *moments]
                scalars = [step_count, learning_rate, constants]
                operands = [*map(make_vector_operand, vectors), *map(make_scalar_operand, scalars)]
                self.program.emit(op.OPTIMIZER_STEP, variant, (1, 1, parameter.numel()), operands)

    def _emit_polyak_update(self, targets: Sequence[th.Tensor], sources: Sequence[th.Tensor], tau: Value) -> None:
        target_shapes = [tuple(tensor.shape) for tensor in targets]
        source_shapes = [tuple(tensor.shape) for tensor in sources]
        if target_shapes != source_shapes:
            raise CannotFuse(f"the target network has tensors of shapes {target_shapes}, expected {source_shapes}")
        for target, source in zip(targets, sources, strict=True):
            operands = [
                make_vector_operand(self._tracer.wrap_tensor(target)),
                make_vector_operand(self._tracer.wrap_tensor(source)),
                make_scalar_operand(tau),
            ]
            self.program.emit(op.POLYAK_UPDATE, 0, (1, 1, target.numel()), operands)

    def _emit_target_update(self, phase: Follow) -> None:
        self._emit_polyak_update(list(phase.target.parameters()), list(phase.source.parameters()), self._tau)
        one = Value.make_constant(self.program, 1)
        self._emit_polyak_update(running_statistics(phase.target), running_statistics(phase.source), tau=one)

    def _emit_projection(self, phase: Project) -> None:
        weights = [self._tracer.wrap_tensor(parameter) for parameter in phase.parameters]
        squared_norm = self._emit_squared_norm(weights)
        self._emit_norm_clipping(weights, squared_norm, self._radius)
        self._report_scalar(PROJECTED_INDEX, apply("lt", self._radius, apply("sqrt", squared_norm)))

    def _emit_statistics_update(self, phase: Track) -> None:
        with self._tracer.record(), th.no_grad():
            changes = phase.changes(self._placeholder_batch, self._targets)
        for tensor, new_value in changes:
            self._state_tensors.append(tensor)
            self._tracer.wrap_tensor(tensor).assign(self._tracer.get_value(new_value))

    def _emit_delay(self, phase: Delay) -> None:
        """Complete the report, and exit with ``DONE`` unless the delayed phases are due."""
        self._undelayed_metric_count = min(self._undelayed_metric_count, len(self.metric_names))
        self._report_weight_norm()
        self._report_scalar(PROJECTED_INDEX, Value.make_constant(self.program, 0))
        emit_range_check(1 - self._is_due, 1, DONE)

    def show_gradients(self) -> None:
        """Set the ``grad`` of each parameter to the buffer that the program writes."""
        for parameter, gradient in self._gradient_tensors.items():
            parameter.grad = gradient

    def _run(self, arrays: list[np.ndarray | None], numbers: list[float], stream: Stream) -> int:
        for buffer, array in zip(self.inputs, arrays, strict=True):
            if buffer is not None:
                buffer[...] = array
        self.numbers[:] = numbers
        return run_program(self.program.code, stream.handle, EMPTY_ARRAY, EMPTY_ARRAY)

    def evaluate(
        self, arrays: list[np.ndarray | None], settings: list[float]
    ) -> tuple[int, dict[str, float], dict[th.Tensor, np.ndarray]]:
        """Run the program without changing the model.

        :return: the status code, the metrics, and the gradient of each parameter
        """
        limits = Limits(max_grad_norm=math.inf, tau=0.0, radius=math.inf)
        learning_rates = [0.0] * (len(self.numbers) - len(limits) - len(settings))
        modified_arrays = [self.report, *(tensor.detach().numpy() for tensor in self._state_tensors)]
        backups = [array.copy() for array in modified_arrays]
        try:
            status = self._run(arrays, [*limits, *learning_rates, *settings], Stream(0))
            metrics = dict(zip(self.metric_names, self.report[METRICS_START:].tolist(), strict=True))
        finally:
            for array, backup in zip(modified_arrays, backups, strict=True):
                array[...] = backup
        gradients = {parameter: gradient.numpy() for parameter, gradient in self._gradient_tensors.items()}
        return status, metrics, gradients

    def __call__(self, arrays: list[np.ndarray | None], batch: Any, numbers: list[float], stream: Stream) -> Report:
        """Run one update.

        :param arrays: the ``leaves`` of ``batch``
        :param numbers: the ``Limits``, the learning rates and the settings
        """
        status = self._run(arrays, numbers, stream)
        norm, is_projected = self.report[:METRICS_START].tolist()
        if status > NOT_FINITE:
            raise ValueError(ERRORS[status])
        if status != DONE:
            norm = 0.0 if status == STOPPED else math.nan
            is_projected = False
        return Report(norm, is_projected, status == STOPPED, self.read_metrics(), self.priorities)

    def read_metrics(self) -> dict[str, float]:
        """The latest value of each metric. Metrics of delayed phases are omitted until those phases have run."""
        values = self.report.tolist()[METRICS_START:]
        if len(values) > self._undelayed_metric_count and math.isnan(values[-1]):
            del values[self._undelayed_metric_count :]
        return dict(zip(self.metric_names, values, strict=False))

    def flush(self) -> None:
        """Do nothing: each call returns its own report, so none is pending."""
