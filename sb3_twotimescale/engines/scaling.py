"""The fixed scaling by declared bounds that files of format 1 have. New models use running statistics instead."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

WELL_SCALED = (0.25, 32.0)  # bounds whose half-width lies here need no help
WIDEST = 300.0  # a wider half-width is taken for a placeholder that says nothing about the values


def box_scaling(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and gain of each entry: its bounds go to ±1 if they are trustworthy and badly scaled."""
    low, high = (
        np.nan_to_num(bound.astype(np.float32)).astype(np.float64).ravel() for bound in (space.low, space.high)
    )
    half = (high - low) / 2
    scaled = (half > 0) & (half <= WIDEST) & ((half < WELL_SCALED[0]) | (half > WELL_SCALED[1]))
    return np.where(scaled, (high + low) / 2, 0.0), 1 / np.where(scaled, half, 1.0)


class ScalingExtractor(FlattenExtractor):
    """Flatten, then ``(x − center) · gain``. Weights loaded from a network without scaling switch it off."""

    center: th.Tensor
    gain: th.Tensor

    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space)
        for name, value in zip(("center", "gain"), box_scaling(observation_space), strict=True):
            self.register_buffer(name, th.tensor(value, dtype=th.float32))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return (self.flatten(observations) - self.center) * self.gain

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}center", th.zeros_like(self.center))
        state_dict.setdefault(f"{prefix}gain", th.ones_like(self.gain))
        super()._load_from_state_dict(state_dict, prefix, *args)
