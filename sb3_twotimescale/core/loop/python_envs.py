"""Any VecEnv as the envs of a compiled loop, which calls back into Python for each step."""

import math
from typing import Any

import numpy as np

from sb3_twotimescale.envs.observations import after_normalizing
from sb3_twotimescale.envs.stepping import Step
from sb3_twotimescale.loops.pieces import Envs


class PythonEnvs:
    """:param step: called without arguments for each step. It returns True to hand the step back to Python."""

    def __init__(self, model: Any, step: Any) -> None:
        space = after_normalizing(model.observation_space, model._vec_normalize_env)
        n_envs, self._step = model.n_envs, step
        self._observations = np.zeros((3, n_envs, *space.shape), space.dtype)
        self.before, self.observations, self._final = self._observations
        actions = np.zeros((n_envs, math.prod(model.action_space.shape)), np.float32)
        self._rewards, self._dones, self._timeouts = flags = np.zeros((3, n_envs), np.float32)
        masks = np.ones((2, n_envs, model._mask_size), np.float32)
        self.arrays = Envs._make([0, id(step), actions, *self._observations.reshape(3, n_envs, -1), *flags, *masks])
        self._had_ends = False
        self._is_off_policy = model.BUFFER == "replay_buffer"

    def put(self, step: Step, ended: list[int]) -> None:
        """Give the kernel a step, in which the envs ``ended`` have finished an episode."""
        self.observations[...], self._rewards[...], dones, infos = step
        if ended or self._had_ends:
            self._dones[...], self._timeouts[...], self._had_ends = dones, 0, bool(ended)
        for i in ended:
            final = infos[i].get("terminal_observation")
            self._final[i] = self.observations[i] if final is None else final
            # As in SB3, only a replay buffer bootstraps at a time limit that has no terminal observation.
            can_bootstrap = final is not None or self._is_off_policy
            self._timeouts[i] = can_bootstrap and bool(infos[i].get("TimeLimit.truncated"))

    @staticmethod
    def is_cut_off(info: dict[str, Any]) -> bool:
        return bool(info.get("TimeLimit.truncated")) and info.get("terminal_observation") is not None
