"""Reaching the envs that a ``SubprocVecEnv`` keeps in its worker processes."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

from sb3_twotimescale.compiled.spaces import NEXT_MASKS

CALL_ATTRIBUTE = "_sb3_twotimescale_call"


class WorkerStepper:
    """Steps a stock ``SubprocVecEnv``, and asks for each reset only once the terminal observation has arrived.

    SB3's worker resets before it sends, which overwrites the terminal observation of an env that reuses one array.

    :param final_masks: whether to ask for the action mask of a state at which a time limit ends an episode
    """

    def __init__(self, venv: SubprocVecEnv, final_masks: bool) -> None:
        self._venv, self._final_masks = venv, final_masks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._venv, name)

    def step(self, actions: np.ndarray) -> Any:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: np.ndarray) -> None:
        for remote, action in zip(self._venv.remotes, actions, strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        self._venv.waiting = True

    def step_wait(self) -> Any:
        venv, steps = self._venv, []
        for remote in venv.remotes:
            observation, reward, terminated, truncated, info = remote.recv()
            info["TimeLimit.truncated"] = truncated and not terminated
            if done := terminated or truncated:
                info["terminal_observation"] = observation
                if self._final_masks and not terminated:
                    remote.send(("env_method", ("action_masks", (), {})))
                    info[NEXT_MASKS] = remote.recv()
                remote.send(("env_method", ("reset", (), {})))
            steps.append((observation, reward, done, info))
        observations, rewards, dones, infos = map(list, zip(*steps, strict=True))
        venv.waiting, venv.reset_infos = False, list(venv.reset_infos)
        for i in np.flatnonzero(dones):
            observations[i], venv.reset_infos[i] = venv.remotes[i].recv()
        return _stack_obs(observations, venv.observation_space), np.stack(rewards), np.stack(dones), infos


class _RemoteCall:
    """Calls ``function(env, *arguments)`` in a worker, once it has been assigned to the env's ``CALL_ATTRIBUTE``.

    SB3's worker passes its env to no external code, so the env is read from the worker's stack frame.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments

    def __call__(self) -> tuple[Any, Exception | None]:
        env = sys._getframe(1).f_locals["env"]
        delattr(env, CALL_ATTRIBUTE)
        try:
            return self.function(env, *self.arguments), None
        except Exception as error:  # an uncaught exception would terminate the worker
            return None, error


def call_in_worker(venv: SubprocVecEnv, index: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return ``function(env, *arguments)`` for the env of worker ``index``.

    :param function: a function that the worker can import
    """
    venv.set_attr(CALL_ATTRIBUTE, _RemoteCall(function, arguments), index)
    [(result, error)] = venv.env_method(CALL_ATTRIBUTE, indices=index)
    if error is not None:
        raise error
    return result
