"""Layers that standardise a network's inputs, hidden units and values.

Their statistics are buffers that only an update changes. Each ``compute_update`` method returns pairs of a buffer and
its next value, which an engine assigns. No formula contains an absolute constant, so scaling an env's observations or
rewards by a power of two changes no bit of the hidden layers' outputs.
"""

import math
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn
from torch.nn import functional as F

Changes = list[tuple[th.Tensor, th.Tensor]]

# Inputs are linear up to the threshold, in standard deviations. An excess x then counts as scale · log(1 + x / scale).
COMPRESSION_THRESHOLD = 10.0
COMPRESSION_SCALE = 4.0
TAIL_RATIO = COMPRESSION_SCALE / COMPRESSION_THRESHOLD
MAX_EXCESS = 1e30  # keeps an input finite if its standardisation overflows
MIN_SHARE_RATE = 0.01  # the lowest weight of a batch in `compressed_share`
FORGETTING = 2.0  # batch n has the weight FORGETTING / n, so the weight of the first batches decays as 1 / n²
# Lower bounds of a standard deviation, relative to the mean. Smaller deviations are float32 rounding error.
INPUT_RESOLUTION = 1e-6
VALUE_RESOLUTION = 1e-4
MIN_SCALE_RATIO = 1e-2  # the lower bound of the value scale, relative to its maximum so far


def _update_moments(
    mean: th.Tensor, variance: th.Tensor, deviations: th.Tensor, rate: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """The mean and variance after mixing in a batch with the weight ``rate``. ``deviations`` are from ``mean``."""
    shift = deviations.mean(0)
    spread = (deviations - shift).square().mean(0)
    return mean + rate * shift, (1 - rate) * (variance + rate * shift.square()) + rate * spread


def _compute_deviation(mean: th.Tensor, variance: th.Tensor, resolution: float) -> th.Tensor:
    return (variance + (resolution * mean).square()).sqrt()


class Switchable(nn.Module):
    """A layer that acts as the stock layer in its position unless it is ``active``.

    It is deactivated by the ``state_dict`` of a network that has the stock layer. torch records each module's
    ``_version`` in a ``state_dict``, which distinguishes that case from a subset of this network's own entries.
    """

    _version = 2
    is_active: th.Tensor

    def _register_switch(self, active: bool = True) -> None:
        self.register_buffer("is_active", th.ones(()))
        self.set_active(active)

    def set_active(self, active: bool) -> None:
        self.active = active
        self.is_active.fill_(active)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        key = f"{prefix}is_active"
        if local_metadata.get("version") == nn.Module._version:
            state_dict.setdefault(key, th.zeros(()))
        if f"{prefix}fresh_norm" in state_dict:
            self._migrate_format_2(state_dict, prefix)
            del state_dict[f"{prefix}fresh_norm"]
        if key in state_dict:
            self.active = bool(state_dict[key])
            if not self.active:
                for name, buffer in self._buffers.items():
                    state_dict.setdefault(prefix + name, buffer)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The file from a network's ``save`` has its features extractor as a pickled object."""
        super().__setstate__(state)
        if "fresh_norm" in self._buffers:
            entries: dict[str, Any] = self._parameters | self._buffers
            self._migrate_format_2(entries, "")
            del entries["fresh_norm"]
            for name, parameter in self.named_parameters():
                parameter.data = entries.pop(name).detach()
            self._buffers = entries

    def _migrate_format_2(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Add the buffers that file format 2 lacks. This is done here because ``policy.load`` reads no header."""


class Scaler(Switchable):
    """A layer with running statistics. It is the identity until ``start`` is called."""

    count: th.Tensor  # of batches

    def _register_statistics(self, shape: tuple[int, ...] = (), **initial_values: float) -> None:
        for name, value in initial_values.items():
            self.register_buffer(name, th.full(shape, value))

    def has_started(self) -> bool:
        raise NotImplementedError


class InputScaler(Scaler):
    """Flattens its input, subtracts the running mean, divides by the running deviation and compresses outliers.

    An entry that has been constant has a ``gain`` of 0.
    """

    mean: th.Tensor
    variance: th.Tensor
    gain: th.Tensor
    threshold: th.Tensor
    tail_ratio: th.Tensor  # 0 clips at the threshold, as file format 2 did
    compressed_share: th.Tensor  # of the entries of recent batches

    def __init__(self, size: int) -> None:
        super().__init__()
        self._register_switch()
        self._register_statistics((size,), gain=1.0, mean=0.0, variance=0.0)
        self._register_statistics(count=0.0, threshold=math.inf, tail_ratio=TAIL_RATIO, compressed_share=0.0)

    def _compress(self, standardized: th.Tensor) -> th.Tensor:
        clipped = standardized.clamp(-self.threshold, self.threshold)
        excess = (standardized.abs() - self.threshold).clamp(0, MAX_EXCESS)
        return th.addcmul(clipped, clipped, self.tail_ratio * th.log1p(excess * (1 / COMPRESSION_SCALE)))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        inputs = observations.flatten(1)
        return self._compress((inputs - self.mean) * self.gain) if self.active else inputs

    def has_started(self) -> bool:
        return bool(self.count > 0 or not self.gain.any())

    def start(self) -> None:
        """Treat every entry as constant, so that nothing depends on the env's units before the first batch."""
        self.gain.zero_()
        self.tail_ratio.fill_(TAIL_RATIO)

    def cancel_start(self) -> None:
        """Return to the identity if no batch has followed ``start``. A layer from file format 2 keeps its outputs."""
        if self.count == 0 and self.tail_ratio > 0:
            self.gain.fill_(1.0)

    def compute_update(self, observations: th.Tensor) -> Changes:
        """An outlier enters the moments with its compressed size, unless its entry has been constant so far."""
        inputs = observations.float().flatten(1)
        origin = th.where(self.count > 0, self.mean, inputs[0])  # a constant entry gets a variance of exactly 0
        deviations = inputs - origin
        standardized = deviations * self.gain
        deviations = th.where(self.gain > 0, self._compress(standardized) / self.gain, deviations)
        rate = FORGETTING / (self.count + FORGETTING)
        mean, variance = _update_moments(origin, self.variance, deviations, rate)
        gain = th.where(variance > 0, 1 / _compute_deviation(mean, variance, INPUT_RESOLUTION), 0.0)
        share = (standardized.abs() > self.threshold).float().mean()
        share_step = rate.clamp(min=MIN_SHARE_RATE) * (share - self.compressed_share)
        return [
            (self.mean, mean),
            (self.variance, variance),
            (self.gain, gain),
            (self.count, self.count + 1),
            (self.threshold, th.full_like(self.threshold, COMPRESSION_THRESHOLD)),
            (self.compressed_share, self.compressed_share + share_step),
        ]

    def _migrate_format_2(self, state_dict: dict[str, Any], prefix: str) -> None:
        state_dict[f"{prefix}threshold"] = th.tensor(COMPRESSION_THRESHOLD)
        state_dict[f"{prefix}tail_ratio"] = th.zeros(())
        state_dict[f"{prefix}compressed_share"] = th.zeros(())


class StandardizingExtractor(FlattenExtractor):
    """The features extractor for Box observations."""

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space)
        self.flatten = InputScaler(self.features_dim)  # type: ignore[assignment]


def is_real_valued(space: spaces.Space, normalized_image: bool = False) -> bool:
    return isinstance(space, spaces.Box) and not is_image_space(space, normalized_image=normalized_image)


class StandardizingCombinedExtractor(CombinedExtractor):
    """The features extractor for Dict observations. Images and discrete values are processed as in SB3."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False):
        super().__init__(observation_space, cnn_output_dim, normalized_image)
        for key, space in observation_space.spaces.items():
            if is_real_valued(space, normalized_image):
                self.extractors[key] = InputScaler(get_flattened_obs_dim(space))


class ValueHead(Scaler, nn.Linear):
    """An output layer that predicts standardised values, and returns them in the env's units.

    When the statistics change, the weights are rescaled so that the values don't (PopArt, van Hasselt et al., 2016).
    """

    mean: th.Tensor
    variance: th.Tensor
    scale: th.Tensor
    gain: th.Tensor  # 1 / scale, by which losses are multiplied; 0 from `start` until a target has been nonzero
    max_scale: th.Tensor  # the largest `scale` so far
    value_bound: th.Tensor  # the largest return that the rewards so far can add up to; 0 if unknown
    target_limit: th.Tensor  # the largest magnitude with which a target enters the statistics; 0 if there is none
    preserves_offset: th.Tensor  # 0 lets the values jump to the first targets' mean

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> "ValueHead":
        """A head that has the parameters of ``layer``."""
        head = cls(layer.in_features, layer.out_features, device="meta")
        head.weight = layer.weight
        head.bias = layer.bias
        head._register_switch()
        head._register_statistics(scale=1.0, mean=0.0, variance=0.0, count=0.0)
        head._register_statistics(gain=1.0, max_scale=0.0, value_bound=0.0, target_limit=0.0, preserves_offset=1.0)
        return head.to(layer.weight.device)

    def forward(self, features: th.Tensor) -> th.Tensor:
        outputs = F.linear(features, self.weight, self.bias)
        return th.addcmul(self.mean, outputs, self.scale) if self.active else outputs

    def has_started(self) -> bool:
        return bool(self.count > 0 or self.gain == 0)

    def start(self) -> None:
        """Suspend the gradient of standardised losses until there is a scale to measure their errors in."""
        self.gain.zero_()

    @th.no_grad()
    def zero_values(self) -> None:
        """Replace the random initial values, which have no relation to the rewards' units, with zeros."""
        self.weight.zero_()
        self.bias.zero_()
        self.preserves_offset.zero_()

    def clip_outliers(self, values: th.Tensor) -> th.Tensor:
        limit = th.where(self.target_limit > 0, self.target_limit, math.inf)
        return values.clamp(-limit, limit)

    def compute_update(self, targets: th.Tensor, value_bound: th.Tensor, min_rate: float, starts_wide: bool) -> Changes:
        """The statistics after a batch of ``targets``. The first two entries are the mean and the scale.

        :param value_bound: the next ``value_bound``. Targets contain the network's own values, so without this limit
            on the scale, a large step size would make it grow exponentially.
        :param min_rate: the lowest weight of a batch
        :param starts_wide: add the first targets' distance from zero to their deviation
        """
        rate = (1 / (self.count + 1)).clamp(min=min_rate)
        deviations = self.clip_outliers(targets.flatten()) - self.mean
        mean, variance = _update_moments(self.mean, self.variance, deviations, rate)
        if starts_wide:
            variance = th.where(self.count > 0, variance, variance + mean.square())
        limit = th.where(value_bound > 0, value_bound, math.inf)
        variance = th.minimum(variance, limit.square())
        deviation = _compute_deviation(mean, variance, VALUE_RESOLUTION)
        max_scale = th.maximum(self.max_scale, deviation)
        has_scale = max_scale > 0
        scale = th.where(has_scale, th.maximum(deviation, MIN_SCALE_RATIO * max_scale), self.scale)
        return [
            (self.mean, mean),
            (self.scale, scale),
            (self.variance, variance),
            (self.gain, has_scale / scale),
            (self.max_scale, max_scale),
            (self.value_bound, value_bound),
            (self.count, self.count + has_scale),
            (self.preserves_offset, th.maximum(self.preserves_offset, has_scale.float())),
        ]

    def compute_update_without_targets(self) -> Changes:
        """Keep the scale, which is the env's own unit if there is none yet."""
        return [(self.gain, 1 / self.scale), (self.count, self.count.clamp(min=1))]

    def compute_rescaling(self, mean: th.Tensor, scale: th.Tensor) -> Changes:
        """The parameters that give the current values under a new ``mean`` and ``scale``."""
        ratio = self.scale / scale
        shift = self.preserves_offset * (self.mean - mean) / scale
        return [(self.weight, self.weight * ratio), (self.bias, self.bias * ratio + shift)]

    def _migrate_format_2(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Format 2 had a ``scale`` of 0, and hence zero values, until a target was nonzero."""
        scale, count = state_dict[f"{prefix}scale"], state_dict[f"{prefix}count"]
        has_scale = (scale > 0).float()
        for name in ("weight", "bias"):
            state_dict[prefix + name] = state_dict[prefix + name] * has_scale
        state_dict[f"{prefix}scale"] = th.where(scale > 0, scale, 1.0)
        state_dict[f"{prefix}gain"] = has_scale / state_dict[f"{prefix}scale"]
        state_dict[f"{prefix}max_scale"] = scale * (count > 0)
        state_dict[f"{prefix}count"] = th.maximum(count, has_scale * (state_dict[f"{prefix}fresh_norm"] == 0))
        state_dict[f"{prefix}value_bound"] = th.zeros(())
        state_dict[f"{prefix}target_limit"] = th.zeros(())
        state_dict[f"{prefix}preserves_offset"] = has_scale


class RewardScale(Scaler):
    """The rewards' running mean magnitude, which is the unit of SAC's automatic entropy coefficient."""

    scale: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self._register_switch()
        self._register_statistics(scale=1.0, count=0.0)

    def has_started(self) -> bool:
        return bool(self.count > 0 or self.scale == 0)

    def start(self) -> None:
        self.scale.zero_()

    def compute_update(self, rewards: th.Tensor, min_rate: float) -> Changes:
        scale = self.scale + (1 / (self.count + 1)).clamp(min=min_rate) * (rewards.abs().mean() - self.scale)
        return [(self.scale, scale), (self.count, self.count + (scale > 0))]

    def _migrate_format_2(self, state_dict: dict[str, Any], prefix: str) -> None:
        del state_dict[f"{prefix}mean"], state_dict[f"{prefix}variance"]


class NormalizedReLU(Switchable):
    """Layer normalisation without gain or bias, then ReLU. It fits any width, so it can be an ``activation_fn``."""

    def __init__(self) -> None:
        super().__init__()
        self._register_switch()

    def forward(self, units: th.Tensor) -> th.Tensor:
        width = int(units.shape[-1])  # ONNX needs a constant
        return F.relu(F.layer_norm(units, (width,))) if self.active else self.apply_stock_activation(units)

    def apply_stock_activation(self, units: th.Tensor) -> th.Tensor:
        return F.relu(units)


class NormalizedReLUForTanh(NormalizedReLU):
    """The same for actor-critics, whose stock networks have tanh."""

    def apply_stock_activation(self, units: th.Tensor) -> th.Tensor:
        return units.tanh()
