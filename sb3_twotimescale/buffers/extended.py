"""Replay buffers that also keep action masks, priorities, or both."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from numpy.random import mtrand
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale.buffers.n_step import ContiguousNStepReplayBuffer
from sb3_twotimescale.buffers.replay import (
    ExtendedTransitions,
    drawn_replay,
    odd_array,
    priorities_of,
    read_masks,
    store_extras,
)
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from sb3_twotimescale.engines.priorities import new_tree, set_priorities
from sb3_twotimescale.engines.randomness import handle_of
from sb3_twotimescale.engines.trees import map_leaves

EXPONENTS = {"priority_exponent": 0.6, "importance_sampling_exponent": 0.4}  # with their defaults


class Extended(ReplayBuffer):
    """What these buffers add to the ones that they extend, whose other arguments they take.

    :param masked: keep each ``info["next_action_masks"]``; False by default
    :param prioritized: sample in proportion to priorities; False by default
    :param priority_exponent: as for the models; 0.6 by default
    :param importance_sampling_exponent: likewise; 0.4 by default
    """

    def __init__(
        self,
        *args: Any,
        masked: bool = False,
        prioritized: bool = False,
        priority_exponent: float = EXPONENTS["priority_exponent"],
        importance_sampling_exponent: float = EXPONENTS["importance_sampling_exponent"],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.priority_exponent, self.importance_sampling_exponent = priority_exponent, importance_sampling_exponent
        n_actions = getattr(self.action_space, "n", 0)
        self.next_action_masks = np.zeros((self.buffer_size, self.n_envs, n_actions), bool) if masked else None
        self.priorities = new_tree(self.buffer_size * self.n_envs) if prioritized else None

    def reset(self) -> None:
        """Forget all transitions."""
        super().reset()
        if self.priorities is not None:
            self.priorities[0], self.priorities[1:] = 1.0, 0.0

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """Store one transition of each env, with the largest priority so far."""
        row, masks = self.pos, read_masks(self, infos)
        super().add(obs, next_obs, action, reward, done, infos)
        store_extras(self, row, masks)

    def _require_usual_arrays(self) -> None:
        if odd := odd_array(self):
            raise ValueError(f"A replay buffer with masks or priorities can't be used if {odd}")

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ExtendedTransitions:  # type: ignore[override]
        """Draw transitions with ``np.random``, as SB3's buffers do."""
        self._require_usual_arrays()
        bits = mtrand.get_bit_generator()
        replay = drawn_replay(self, env, SimpleNamespace(batches_handle=handle_of(bits)))
        batch = replay.sample(batch_size, 1.0)
        discounts = batch.discounts if hasattr(self, "n_steps") else None
        fields = [*batch[:5], discounts, *(batch[6:8] or (None, None)), replay.draw.places[0]]
        return map_leaves(lambda x: x if x is None else self.to_torch(x), ExtendedTransitions._make(fields))

    def update_priorities(self, indices: Any, errors: Any) -> None:
        """Set the priorities of transitions from their errors.

        :param indices: of shape (batch,), as in a sample. The transition in row r of env e has r · n_envs + e.
        :param errors: as many TD errors
        """
        self._require_usual_arrays()
        indices, errors = (th.as_tensor(x).numpy(force=True).ravel() for x in (indices, errors))
        indices, sizes = indices.astype(np.int64), np.abs(errors, dtype=np.float32, casting="unsafe")
        if self.priorities is None or len(indices) != len(sizes) or not len(sizes):
            raise ValueError("`update_priorities` needs a prioritised buffer, and one error for each index")
        set_priorities(priorities_of(self, np.empty_like(sizes)), indices, sizes)


class ExtendedReplayBuffer(Extended):
    """For one-step returns."""


class ExtendedNStepReplayBuffer(Extended, NStepReplayBuffer):
    """For n-step returns."""


class ExtendedDictReplayBuffer(Extended, DictReplayBuffer):  # type: ignore[misc]
    """For Dict observations."""


class ExtendedFrameStackReplayBuffer(Extended, FrameStackReplayBuffer):
    """For stacked frames."""


EXTENDED: dict[type, type] = {
    ReplayBuffer: ExtendedReplayBuffer,
    NStepReplayBuffer: ExtendedNStepReplayBuffer,
    ContiguousNStepReplayBuffer: ExtendedNStepReplayBuffer,
    DictReplayBuffer: ExtendedDictReplayBuffer,
    FrameStackReplayBuffer: ExtendedFrameStackReplayBuffer,
}
