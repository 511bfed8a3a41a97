"""The default buffer for n-step returns."""

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize


class ContiguousNStepReplayBuffer(NStepReplayBuffer):
    """SB3's n-step buffer, whose returns continue only where the next row starts at a row's next observation.

    Transitions can therefore be added in any order.
    """

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        rows = np.unique((batch_inds[:, None] + np.arange(self.n_steps - 1)) % self.buffer_size)
        rows = rows[rows != (self.pos - 1) % self.buffer_size]  # the newest row has no successor yet
        differences = self.next_observations[rows] != self.observations[(rows + 1) % self.buffer_size]
        has_gap = differences.any(axis=tuple(range(2, differences.ndim))) & (self.dones[rows] == 0)
        timeouts = self.timeouts[rows]
        self.timeouts[rows] = np.maximum(timeouts, has_gap)  # SB3 ends a return at a timeout, and bootstraps
        try:
            return super()._get_samples(batch_inds, env)
        finally:
            self.timeouts[rows] = timeouts
