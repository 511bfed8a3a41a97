"""An update, described as a short list of phases that either engine can run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_twotimescale.engines.losses import Loss, read_loss, with_priorities


class Gradient(NamedTuple):
    """Compute the gradient of the loss that the method ``loss`` of ``model`` makes of the batch.

    :param groups: lists of parameters, each of which is clipped to ``max_grad_norm`` on its own
    :param name: the name under which the loss's value is logged
    :param prioritizes: whether the update reports the loss's ``priorities``
    """

    model: Any
    loss: str
    groups: Sequence[Sequence[th.Tensor]]
    name: str = "loss"
    prioritizes: bool = False


class Step(NamedTuple):
    """Take one step along the last gradient, with the step sizes of the optimiser's parameter groups."""

    optimizer: th.optim.Optimizer


class Follow(NamedTuple):
    """ω ← (1 − tau) ω + tau θ, where ω is ``target`` and θ is ``source``. Running statistics are copied."""

    target: nn.Module
    source: nn.Module


class Project(NamedTuple):
    """Shrink ``parameters``, as one vector, into the ball of radius ``radius``."""

    parameters: Sequence[th.Tensor]


class Track(NamedTuple):
    """Move running statistics.

    :param changes: a function of the batch and of the last loss's ``targets`` that returns pairs of a tensor and its
        next value. It may read only the policy.
    """

    changes: Callable[[Any, th.Tensor | None], Sequence[tuple[th.Tensor, th.Tensor]]]


class Delay(NamedTuple):
    """End the update here unless it is ``due``, as TD3 does before the actor's step."""


Phase = Gradient | Step | Follow | Project | Track | Delay


class Limits(NamedTuple):
    """The numbers that the phases read at each update. Infinity turns a bound off."""

    max_grad_norm: float
    tau: float
    radius: float
    due: bool = True


class Report(NamedTuple):
    """What an update has done.

    :param norm: of the weights that the optimisers train; NaN if a gradient wasn't finite, and so no step was taken
    :param projected: whether the ball was binding
    :param stopped: whether a loss has cancelled the update
    :param metrics: the losses' metrics by name
    :param priorities: of the batch's samples, in shape (batch,), if a phase asks for them
    """

    norm: float
    projected: bool
    stopped: bool
    metrics: dict[str, float]
    priorities: np.ndarray | None = None


def optimized(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_parameters(phases: Sequence[Phase]) -> list[th.Tensor]:
    """Each once, though two optimisers may share a features extractor."""
    return [*dict.fromkeys(x for phase in phases if isinstance(phase, Step) for x in optimized(phase.optimizer))]


def running_statistics(network: nn.Module) -> list[th.Tensor]:
    return [buffer for name, buffer in network.named_buffers() if "running_" in name]


def compute(phase: Gradient, batch: Any, numbers: dict[str, th.Tensor]) -> Loss:
    """A phase's loss.

    :param numbers: tensors to read in the place of some of the model's numbers, which a recording then takes as inputs
    """
    model = phase.model
    if numbers:
        model = object.__new__(type(model))
        vars(model).update(vars(phase.model) | numbers)
    loss = read_loss(getattr(model, phase.loss)(batch), phase.loss, phase.name)
    return with_priorities(loss, phase.loss, len(batch.rewards)) if phase.prioritizes else loss
