"""The torch engine: any policy, any optimiser, any device. It is the reference for the fused engine."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_twotimescale.checks import NON_FINITE_OBSERVATION
from sb3_twotimescale.engines.graphs import DirectCall, Function, GraphCall
from sb3_twotimescale.engines.inputs import clone_tensors
from sb3_twotimescale.engines.phases import (
    Delay,
    Follow,
    Gradient,
    Limits,
    Phase,
    Report,
    Step,
    Track,
    compute,
    running_statistics,
    trained_parameters,
)
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.recognition import why_not_stock
from sb3_twotimescale.engines.trees import leaves
from sb3_twotimescale.projection import shrink_factor

Tensors = Sequence[th.Tensor]
ALREADY = nullcontext()

# The options that give each optimiser's quickest step. On a GPU they also let it read its step size from a tensor.
CPU_OPTIONS = {th.optim.Adam: {"fused": True}, th.optim.AdamW: {"fused": True}}
GPU_OPTIONS = {
    th.optim.Adam: {"fused": True, "capturable": True},
    th.optim.AdamW: {"fused": True, "capturable": True},
    th.optim.RMSprop: {"foreach": True, "capturable": True},
    th.optim.SGD: {"fused": True},
}


def total_norm(tensors: Tensors) -> th.Tensor:
    """The Euclidean norm of all ``tensors`` as one vector."""
    return th.linalg.vector_norm(th.stack(th._foreach_norm(list(tensors)))) if tensors else th.zeros(())


def project(tensors: Tensors, radius: Any, on_gpu: bool) -> th.Tensor:
    """Shrink ``tensors``, as one vector, into the ball, and return the norm that they had."""
    length = total_norm(tensors)
    if tensors and (on_gpu or length.item() > radius):  # asking a GPU would stall it
        th._foreach_mul_(list(tensors), shrink_factor(length, radius))
    return length


def as_they_are(observations: Any) -> Any:
    return observations


def _arranger(policy: Any) -> Callable[[Any], Any]:
    """Convolutions are much quicker with the channels innermost, but a user's own layers may assume otherwise."""
    extractors = [part for name, part in policy.named_modules() if name.endswith("features_extractor")]
    if not extractors or any(why_not_stock(part, NatureCNN) for part in extractors):
        return as_they_are
    return lambda images: images.contiguous(memory_format=th.channels_last)


class TorchRunner:
    """Calls torch code on the policy's device.

    :param mode: a context that puts the policy into training or evaluation mode
    :param reason: why the fused engine doesn't run this code
    :param capture: whether a GPU may replay it as a CUDA graph
    """

    name = "torch"

    def __init__(
        self, function: Function, policy: Any, mode: Callable[[], AbstractContextManager], reason: str, capture: bool
    ) -> None:
        self.reason, self._mode, self._device, self._arrange = reason, mode, policy.device, _arranger(policy)
        self._on_gpu = self._device.type == "cuda"
        self.captures = capture and self._on_gpu
        self.call = GraphCall(function, self._device, capture) if self._on_gpu else DirectCall(function, self._device)

    def relink(self) -> bool:
        """Tensors that have moved may be on another device now, so the runner must be chosen anew."""
        return False


class TorchFunction(TorchRunner):
    """Maps a batch of observations, and of action masks if it takes them, to a list of arrays.

    :param keeps_nothing: whether no tensor outlives a call, which allows torch's quicker inference mode.
        Otherwise the code may be a user's, and gets copies of its inputs.
    """

    def __init__(self, function: Callable[..., Tensors], keeps_nothing: bool, *context: Any) -> None:
        def call_function(observations: Any, *masks: th.Tensor) -> Tensors:
            inputs = (self._arrange(observations), *masks)
            return function(*(inputs if keeps_nothing else clone_tensors(inputs)))

        super().__init__(call_function, *context)
        self._without_gradients: Any = th.inference_mode if keeps_nothing and not self._on_gpu else th.no_grad

    def __call__(self, observations: Any, stream: Stream, *masks: np.ndarray) -> Any:
        for array in () if stream.is_active else leaves(observations):  # training has checked them already
            if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) != array.size:
                raise ValueError(NON_FINITE_OBSERVATION)
        lending = ALREADY if stream.is_active else stream.active(self._device, torch_only=True)
        with self._mode(), self._without_gradients(), lending:
            self.call.start(observations, *masks)
            return self.call.result()


class TorchUpdate(TorchRunner):
    """Runs ``phases`` with autograd. A GPU isn't waited for: its report comes with the next call, or from ``flush``.

    :param settings: the names of the model's attributes that a CUDA graph takes as inputs
    :param clones_batch: whether each loss gets its own copy of the batch, which may be a view of a buffer
    """

    def __init__(
        self, phases: Sequence[Phase], settings: Sequence[str], clones_batch: bool, policy: Any, *context: Any
    ) -> None:
        mode, reason, capture = context
        self._clones_batch = clones_batch
        self._phases, self._trained, self._names = phases, trained_parameters(phases), list[str]()
        self._options = {
            phase: self._quick_options(phase.optimizer, policy.device) for phase in phases if type(phase) is Step
        }
        self._followers = {phase: self._pairs(phase) for phase in phases if type(phase) is Follow}
        self.trusts_state = all(self._options.values())
        capture = capture and self.trusts_state and policy.device.type == "cuda"
        self._settings = settings if capture else ()
        # Whether the caller needs each report before its next update.
        self._is_awaited = any(type(phase) is Gradient and phase.prioritizes for phase in phases)
        super().__init__(self._update, policy, mode, reason, capture)

    @staticmethod
    def _quick_options(optimizer: th.optim.Optimizer, device: th.device) -> dict[str, bool]:
        table: dict[type, Any] = {"cuda": GPU_OPTIONS, "cpu": CPU_OPTIONS}.get(device.type, {})
        chosen = any(group.get("foreach") is not None for group in optimizer.param_groups)
        # torch's fused steps check no shapes, and would write outside a state that doesn't fit its parameter.
        moments = [(p, x) for p, state in optimizer.state.items() for name, x in state.items() if name != "step"]
        misfit = any(isinstance(x, th.Tensor) and (x.shape, x.dtype) != (p.shape, p.dtype) for p, x in moments)
        options = {} if chosen or misfit else table.get(type(optimizer), {})
        optimizer._warned_capturable_if_run_uncaptured = True  # the first few steps are eager on purpose
        for state in optimizer.state.values():
            if options and "step" in state:
                state["step"] = th.as_tensor(state["step"], dtype=th.float32).to(device)
        return options

    @staticmethod
    def _pairs(phase: Follow) -> list[list[tuple[th.Tensor, ...]]]:
        weights, statistics = [network.parameters() for network in phase], map(running_statistics, phase)
        return [list(zip(*tensors, strict=True)) for tensors in (weights, statistics)]

    def show_gradients(self) -> None:
        """Autograd sets each parameter's ``grad`` by itself."""

    def __call__(self, arrays: list[Any], batch: Any, numbers: list[float], stream: Stream) -> Report | None:
        previous = self.flush()
        with self._mode():
            limits = Limits(float(numbers[0]), float(numbers[1]), float(numbers[2]), bool(numbers[3]))
            self.call.start(batch, limits, tuple(map(float, numbers[4:])))
        return previous if self._on_gpu and not self._is_awaited else self.flush()

    def flush(self) -> Report | None:
        if (result := self.call.result()) is None:
            return None
        norm, projected, stopped, *metrics = result[0].tolist()
        return Report(norm, projected, bool(stopped), dict(zip(self._names, metrics, strict=False)), *result[1:])

    def _update(self, batch: Any, limits: Limits, numbers: tuple[Any, ...]) -> Tensors:
        rates = iter(numbers)
        settings = dict(zip(self._settings, numbers[len(numbers) - len(self._settings) :], strict=True))
        if batch is not None and self._arrange is not as_they_are:
            images = [name for name in batch._fields if name.endswith("observations")]
            batch = batch._replace(**{name: self._arrange(getattr(batch, name)) for name in images})
        metrics: dict[str, th.Tensor] = {}
        projected: Any = 0.0
        targets, priorities = None, []
        for parameter in self._trained:
            parameter.grad = None
        with th.no_grad():
            for phase in self._phases:
                if isinstance(phase, Gradient):
                    with th.enable_grad():
                        loss = compute(phase, clone_tensors(batch) if self._clones_batch else batch, settings)
                    metrics |= loss.metrics
                    targets = targets if loss.targets is None else loss.targets
                    priorities += [loss.priorities] * phase.prioritizes
                    self._is_awaited |= loss.stop is not None
                    if loss.stop is not None and loss.stop:
                        return [*self._report(metrics, 0.0, 0.0, 1.0), *priorities]  # type: ignore[list-item]
                    if not self._backpropagate(loss.value, phase.groups, limits.max_grad_norm):
                        return self._report(metrics, math.nan, 0.0, 0.0)
                elif isinstance(phase, Step):
                    self._descend(phase, [next(rates) for _ in phase.optimizer.param_groups])
                elif isinstance(phase, Follow):
                    self._follow(phase, limits.tau)
                elif isinstance(phase, Track):
                    for tensor, value in phase.changes(batch, targets):
                        tensor.copy_(value)
                elif isinstance(phase, Delay):
                    if not limits.due:
                        break
                elif isinstance(limits.radius, th.Tensor) or limits.radius < math.inf:
                    projected = project(phase.parameters, limits.radius, self._on_gpu) > limits.radius
            norm = total_norm(self._trained) if self._trained else 0.0
            return [*self._report(metrics, norm, projected, 0.0), *priorities]  # type: ignore[list-item]

    def _backpropagate(self, loss: th.Tensor, groups: Sequence[Tensors], max_grad_norm: Any) -> bool:
        """Compute gradients and clip each group's on its own. False if the CPU finds one that isn't finite."""
        parameters = [parameter for group in groups for parameter in group if parameter.requires_grad]
        for parameter in parameters:
            parameter.grad = None
        if parameters:
            loss.backward(inputs=parameters)
        gradients = ([parameter.grad for parameter in group if parameter.grad is not None] for group in groups)
        lengths = [project(group, max_grad_norm, self._on_gpu) for group in gradients]
        return self._on_gpu or math.isfinite(sum(length.item() for length in lengths))

    def _descend(self, phase: Step, rates: Sequence[Any]) -> None:
        groups, options = phase.optimizer.param_groups, self._options[phase]
        own = [{name: group[name] for name in ("lr", *options)} for group in groups]
        try:
            for group, rate in zip(groups, rates if options else (), strict=False):
                group.update(options, lr=rate)
            phase.optimizer.step()
        finally:  # saved files hold plain rates and suit any device
            for group, before in zip(groups, own if options else (), strict=False):
                group.update(before)

    def _follow(self, phase: Follow, tau: Any) -> None:
        weights, statistics = self._followers[phase]
        for omega, theta in weights:
            omega.lerp_(theta, tau)
        for target, source in statistics:
            target.copy_(source)

    def _report(self, metrics: dict[str, th.Tensor], *values: Any) -> Tensors:
        if [*metrics] != self._names[: len(metrics)]:  # the graph of a delayed update has the first ones only
            self._names = [*metrics]
        if not self._on_gpu:
            numbers = [x.item() if isinstance(x, th.Tensor) else x for x in (*values, *metrics.values())]
            return [th.tensor(numbers, dtype=th.float32)]
        tensors = [x if isinstance(x, th.Tensor) else th.full((), x, device=self._device) for x in values]
        return [th.stack([tensor.detach().float().reshape(()) for tensor in (*tensors, *metrics.values())])]
