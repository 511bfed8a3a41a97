"""A finite MDP as a Gymnasium env."""

from typing import Any, SupportsInt

import gymnasium as gym
import numpy as np

from sb3_twotimescale.checks import integer
from sb3_twotimescale.tabular.problem.model import Model


class FiniteMDPEnv(gym.Env):
    """Samples the transitions of a ``FiniteMDP`` and returns its expected rewards. See ``FiniteMDP.to_env``.

    An unavailable action is replaced by the state's first available action, which preserves the optimal values.

    :param mdp: the problem to sample
    :param max_episode_steps: the episode length at which to truncate, or ``None`` for no time limit
    """

    def __init__(self, mdp: Model, max_episode_steps: int | None = 1000) -> None:
        self.mdp = mdp
        if max_episode_steps is not None:
            max_episode_steps = integer("max_episode_steps", max_episode_steps, 1)
        self.max_episode_steps = max_episode_steps
        self.observation_space = gym.spaces.Discrete(mdp.n_states)
        self.action_space = gym.spaces.Discrete(mdp.n_actions)
        first_available_actions = mdp.available.argmax(axis=1, keepdims=True)
        self._effective_actions = np.where(mdp.available, np.arange(mdp.n_actions), first_available_actions)
        self._rewards = mdp.rewards
        self._state: int | None = None
        self._elapsed_steps = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed_attributes = {"_acts_as": "_effective_actions", "_elapsed": "_elapsed_steps"}  # of file format 2
        vars(self).update({renamed_attributes.get(name, name): value for name, value in state.items()})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._sample_index(self.mdp.start)
        self._elapsed_steps = 0
        return self._state, {}

    def step(self, action: SupportsInt) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gym.error.ResetNeeded("Call `reset` before `step`.")
        action = integer("action", action, 0, self.mdp.n_actions - 1)
        effective_action = self._effective_actions[self._state, action]
        reward = float(self._rewards[self._state, effective_action])

        transitions = self.mdp.transitions
        row = self._state * self.mdp.n_actions + effective_action
        row_start, row_stop = transitions.indptr[row : row + 2]
        entry = row_start + self._sample_index(transitions.data[row_start:row_stop])
        self._state = int(transitions.indices[entry])

        end_probability = self.mdp.ends[entry]
        terminated = bool(end_probability > 0 and self.np_random.random() < end_probability)
        self._elapsed_steps += 1
        truncated = self.max_episode_steps is not None and self._elapsed_steps >= self.max_episode_steps
        return self._state, reward, terminated, truncated, {}

    def action_masks(self) -> np.ndarray:
        """Return the mask of available actions in the current state, for sb3-contrib's ``MaskablePPO``."""
        return self.mdp.available[self._state].copy()

    def get_checkpoint_state(self) -> dict[str, Any]:
        """Return the state that is needed to resume exactly, except for ``np_random``."""
        return {"state": self._state, "elapsed": self._elapsed_steps}

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        """Restore a ``state`` from ``get_checkpoint_state``."""
        self._state = state["state"]
        self._elapsed_steps = state["elapsed"]

    def _sample_index(self, probabilities: np.ndarray) -> int:
        cumulative = probabilities.cumsum()
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], side="right"))
