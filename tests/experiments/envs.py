"""A small env with fault injection. Importing this module registers it."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np


class ScriptedEnv(gym.Env):
    """Episodes of ``length`` steps, in which the reward is the action plus seeded noise.

    :param fault: ``"raise"``, ``"crash"``, ``"exit"`` or ``"hang"``. It occurs after a reset with seed 1.
    :param trigger_path: the fault is enabled only while this file exists
    """

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5, fault=None, trigger_path=None):
        self.length = length
        self.fault = fault
        self.trigger_path = trigger_path

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.is_fault_enabled = seed == 1 and self.fault is not None and Path(self.trigger_path).exists()
        return self.sample_observation(), {}

    def step(self, action):
        if self.is_fault_enabled:
            self.raise_fault()
        self.step_count += 1
        observation = self.sample_observation()
        reward = float(action) + self.np_random.random()
        return observation, reward, self.step_count == self.length, False, {}

    def raise_fault(self):
        if self.fault == "raise":
            raise RuntimeError("simulator failure")
        if self.fault == "crash":
            os._exit(1)
        if self.fault == "exit":
            sys.exit()
        with suppress(FileNotFoundError):  # another worker has already renamed the file
            Path(self.trigger_path).rename(f"{self.trigger_path}.{os.getpid()}")  # publishes the hanging process's id
            time.sleep(120)

    def sample_observation(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


gym.register("Scripted-v0", entry_point=f"{__name__}:ScriptedEnv")


def make_scripted_study(**env_kwargs):
    settings = {"policy_kwargs": {"net_arch": [4]}, "env_kwargs": env_kwargs}
    return {"algos": "a2c", "envs": "Scripted-v0", "steps": 40, "seeds": 3, "eval_episodes": 2, "settings": settings}
