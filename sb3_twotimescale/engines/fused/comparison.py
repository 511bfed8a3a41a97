"""Running a fused program and its torch code on the same inputs, for ``engines.verification``."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch as th

from sb3_twotimescale.engines.distributions import disable_distribution_validation
from sb3_twotimescale.engines.fused.functions import FusedFunction
from sb3_twotimescale.engines.fused.machine import DONE, NOT_FINITE, STOPPED
from sb3_twotimescale.engines.fused.noise import NoiseRecordingTracer
from sb3_twotimescale.engines.fused.updates import FusedUpdate
from sb3_twotimescale.engines.inputs import clone_tensors
from sb3_twotimescale.engines.phases import Gradient, Phase, Track, compute
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.trees import leaves, map_leaves
from sb3_twotimescale.engines.verification import Outputs, VerificationSchedule, find_mismatch

FINITE_LABEL = "whether the loss is finite"
STOP_LABEL = "the loss's `stop`"
PRIORITIES_LABEL = "the loss's `priorities`"


def _to_tensors(tree: Any) -> Any:
    return map_leaves(lambda leaf: th.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def _label_outputs(
    metrics: dict[str, float], gradients: dict[th.Tensor, np.ndarray], parameter_names: dict[th.Tensor, str]
) -> list[Outputs]:
    labeled_gradients = {
        f"the gradient of `{parameter_names.get(parameter, tuple(parameter.shape))}`": gradient
        for parameter, gradient in gradients.items()
    }
    labeled_metrics = {f"`{name}`": np.array(value) for name, value in metrics.items()}
    return [labeled_metrics, labeled_gradients]


def _evaluate_losses(phases: Sequence[Phase], batch: Any, parameter_names: dict[th.Tensor, str]) -> list[Outputs]:
    """Compute the outputs of ``FusedUpdate.evaluate`` with autograd."""
    metrics: dict[str, float] = {}
    gradients: dict[th.Tensor, np.ndarray] = {}
    control_outputs = {STOP_LABEL: np.array(0.0)}
    backups: dict[th.Tensor, th.Tensor] = {}
    targets = None
    last_index = max(index for index, phase in enumerate(phases) if isinstance(phase, Gradient))
    try:
        for phase in phases[: last_index + 1]:
            if isinstance(phase, Track):
                with th.no_grad():
                    for tensor, value in phase.changes(batch, targets):
                        backups.setdefault(tensor, tensor.clone())
                        tensor.copy_(value)
            elif isinstance(phase, Gradient):
                parameters = [parameter for group in phase.groups for parameter in group if parameter.requires_grad]
                with th.enable_grad():
                    loss = compute(phase, clone_tensors(batch), {})
                    results = th.autograd.grad(loss.value, parameters, allow_unused=True) if parameters else ()
                metrics |= {name: metric.item() for name, metric in loss.metrics.items()}
                for parameter, gradient in zip(parameters, results, strict=True):
                    if gradient is not None:
                        gradients[parameter] = gradient.numpy()
                if loss.targets is not None:
                    targets = loss.targets
                if loss.stop is not None and loss.stop:
                    control_outputs[STOP_LABEL] = np.array(1.0)
                if phase.prioritizes and loss.priorities is not None:
                    control_outputs[PRIORITIES_LABEL] = loss.priorities.numpy()
    finally:
        for tensor, value in backups.items():
            tensor.detach().copy_(value)
    squared_norm = sum(np.vdot(gradient, gradient) for gradient in gradients.values())
    is_finite = np.isfinite([squared_norm, *metrics.values()]).all()
    control_outputs[FINITE_LABEL] = np.array(float(is_finite))
    return [*_label_outputs(metrics, gradients, parameter_names), control_outputs]


def find_update_mismatch(
    update: FusedUpdate,
    phases: Sequence[Phase],
    batch: Any,
    settings: list[float],
    parameter_names: dict[th.Tensor, str],
) -> str | None:
    """Describe how the losses or gradients of ``update`` differ from autograd's on ``batch``; None if they match.

    :param settings: the values of the model's attributes that the program takes as inputs
    :param parameter_names: the name of each parameter, for the description
    """
    status, metrics, gradients = update.evaluate(leaves(batch), settings)
    actual: list[Outputs]
    if status == DONE:
        actual = [*_label_outputs(metrics, gradients, parameter_names), {STOP_LABEL: np.array(0.0)}]
        if update.priorities is not None:
            actual.append({PRIORITIES_LABEL: update.priorities})
    elif status == STOPPED:
        actual = [{STOP_LABEL: np.array(1.0)}]
    elif status == NOT_FINITE:
        actual = [{FINITE_LABEL: np.array(0.0)}]
    else:
        return None  # the batch has an invalid index, for which the update raises an error
    tensors = _to_tensors(batch)
    return find_mismatch(actual, lambda: _evaluate_losses(phases, tensors, parameter_names), update.noise)


class VerifiedFunction(FusedFunction):
    """A ``FusedFunction`` that is compared with torch at increasing intervals.

    :param enter_eval_mode: returns a context in which the policy is in evaluation mode
    :param fall_back: called with a description of a mismatch; returns the function to use instead
    """

    def __init__(
        self,
        enter_eval_mode: Callable[[], AbstractContextManager],
        fall_back: Callable[[str], Callable[..., list[np.ndarray]]],
        function: Callable[..., Sequence[th.Tensor]],
        *arguments: Any,
    ) -> None:
        super().__init__(function, *arguments)
        self._enter_eval_mode = enter_eval_mode
        self._fall_back = fall_back
        self._function = function
        self._schedule = VerificationSchedule()
        self._replacement: Callable[..., list[np.ndarray]] | None = None

    def _make_tracer(self, live_tensors: Iterable[th.Tensor]) -> NoiseRecordingTracer:
        tracer = NoiseRecordingTracer(live_tensors)
        self._noise = tracer.noise
        return tracer

    def _find_mismatch(self, observations: Any, masks: Sequence[np.ndarray]) -> str | None:
        def label_outputs(outputs: Sequence[np.ndarray]) -> list[Outputs]:
            return [
                {f"output {index} of the policy": output.astype(np.float32)} for index, output in enumerate(outputs)
            ]

        def compute_expected() -> list[Outputs]:
            outputs = self._function(*_to_tensors((observations, *masks)))
            return label_outputs([output.numpy(force=True) for output in outputs])

        with self._enter_eval_mode(), th.no_grad(), disable_distribution_validation():
            actual = label_outputs(super().__call__(observations, Stream(0), *masks))
            return find_mismatch(actual, compute_expected, [array.copy() for array in self._noise])

    def verify_if_due(self, observations: Any, *masks: np.ndarray) -> bool:
        if self._replacement is None and self._schedule.count_updates_until_due({}) == 0:
            if self.mask_size and not masks:
                batch_size = len(leaves(observations)[0])
                masks = (np.ones((batch_size, self.mask_size), bool),)
            if mismatch := self._find_mismatch(observations, masks):
                self._replacement = self._fall_back(mismatch)
            self._schedule.record_verification()
        self._schedule.update_count += 1
        return self._replacement is None

    def __call__(self, observations: Any, stream: Stream, *masks: np.ndarray) -> list[np.ndarray]:
        self.verify_if_due(observations, *masks)
        if self._replacement is not None:
            return self._replacement(observations, stream, *masks)
        return super().__call__(observations, stream, *masks)
