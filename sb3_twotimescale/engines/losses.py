"""What a loss returns, and the parts that several losses share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch as th
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function


@dataclass(frozen=True)
class Loss:
    """The result of ``compute_loss``. Adding or multiplying by a number or a tensor changes its value alone.

    :param value: the scalar to minimise, which is logged as ``train/loss``
    :param metrics: other scalars to log, each as ``train/`` plus its name; none by default
    :param stop: a scalar truth value that cancels this update, as PPO's ``target_kl`` does; never by default
    :param targets: the value targets in the env's units, which ``scale_values`` follows in off-policy algorithms;
        without them, the default, the values keep their scale
    :param priorities: for ``prioritized_replay``, each sample's errors, in shape (batch, ...). Their mean magnitude
        becomes the sample's priority. None by default.
    """

    value: th.Tensor
    metrics: Mapping[str, th.Tensor] = field(default_factory=dict)
    stop: th.Tensor | None = None
    targets: th.Tensor | None = None
    priorities: th.Tensor | None = None

    def __add__(self, other: Any) -> "Loss":
        """The sum with another ``Loss`` also has that one's metrics."""
        term = other if isinstance(other, Loss) else Loss(other)
        return replace(self, value=self.value + term.value, metrics={**self.metrics, **term.metrics})

    def __mul__(self, factor: Any) -> "Loss":
        return replace(self, value=self.value * factor)

    __radd__, __rmul__ = __add__, __mul__


def read_loss(result: Any, method: str, name: str) -> Loss:
    """What ``method`` has returned, with its own value among the metrics as ``name``. A bare tensor counts too."""
    loss = result if isinstance(result, Loss) else Loss(result)
    metrics = {name: loss.value, **loss.metrics}
    for key, metric in ((name, loss.value), *loss.metrics.items()):
        if not (isinstance(metric, th.Tensor) and metric.numel() == 1):
            found = f"has the shape {tuple(metric.shape)}" if isinstance(metric, th.Tensor) else f"is {metric!r}"
            raise ValueError(f"`{method}` must give scalar tensors, but its `{key}` {found}")
    return Loss(loss.value, metrics, loss.stop, loss.targets, loss.priorities)


def with_priorities(loss: Loss, method: str, size: int) -> Loss:
    """``loss`` with one priority for each of ``size`` samples."""
    errors = loss.priorities
    if not isinstance(errors, th.Tensor) or errors.shape[:1] != (size,):
        raise ValueError(f"With `prioritized_replay`, `{method}` must give a Loss with `priorities` for each sample")
    return replace(loss, priorities=errors.detach().abs().reshape(size, -1).mean(1))


def penalties(errors: th.Tensor, kind: str) -> th.Tensor:
    """δ²/2 for each of ``errors``, or for the kind ``"huber"`` Huber's loss."""
    return F.huber_loss(errors, th.zeros_like(errors), reduction="none") if kind == "huber" else errors.square() / 2


def quantile_huber_loss(quantiles: th.Tensor, targets: th.Tensor) -> th.Tensor:
    """Σ_i mean_j |τ_i − 1[z′_j < z_i]| huber(z_i − z′_j), where τ_i = (i + ½) / n. The targets get no gradient.

    Traced like other code, this would store several arrays of all pairs, so the fused engine replaces it as a whole.

    :param quantiles: z, of shape (batch, n)
    :param targets: z′, of shape (batch, m)
    :return: the loss of each sample, of shape (batch,)
    """
    if has_torch_function((quantiles, targets)):
        return handle_torch_function(quantile_huber_loss, (quantiles, targets), quantiles, targets)
    levels = (th.arange(quantiles.shape[1], device=quantiles.device)[:, None] + 0.5) / quantiles.shape[1]
    quantiles, targets = th.broadcast_tensors(quantiles.unsqueeze(2), targets.detach().unsqueeze(1))
    weights = th.where(targets < quantiles, 1 - levels, levels)
    return (weights * F.huber_loss(quantiles, targets, reduction="none")).mean(2).sum(1)
