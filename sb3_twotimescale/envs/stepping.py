"""Stand-ins that step a VecEnv for training. They wrap the user's objects, and never patch them."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from sb3_twotimescale.compiled.spaces import NEXT_MASKS
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.recognition import is_library_class, why_not_stock
from sb3_twotimescale.envs import normalization
from sb3_twotimescale.envs.observations import copy_observations
from sb3_twotimescale.envs.workers import WorkerStepper

Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]

IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})
# The layers around an env that are known never to render it.
NEVER_RENDER = (
    *(Monitor, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.TimeLimit, wrappers.ClipAction, wrappers.RescaleAction, wrappers.FlattenObservation),
    *(DummyVecEnv, VecNormalize, vec_env.VecMonitor, vec_env.VecFrameStack, vec_env.VecCheckNan),
)


def vec_layers(env: VecEnv) -> list[Any]:
    """The wrappers of a VecEnv from the outside in, and then the VecEnv that they wrap."""
    return [env, *vec_layers(env.venv)] if isinstance(env, VecEnvWrapper) else [env]


def gym_layers(env: gym.Env) -> list[Any]:
    return [env, *gym_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


class _StandIn:
    """Steps ``venv`` in a way of its own, and passes all else on to it."""

    def __init__(self, venv: Any) -> None:
        self._venv = venv

    def __getattr__(self, name: str) -> Any:
        return getattr(self._venv, name)

    def step(self, actions: np.ndarray) -> Step:
        self.step_async(actions)
        return self.step_wait()


class LeanStepper(_StandIn):
    """A stock ``DummyVecEnv`` without its deep copies, which cost more than a simple env's step.

    The terminal observation is copied before the reset, since an env may reuse one array for all observations.

    :param envs: what to step in the place of ``venv.envs``
    :param final_masks: whether to ask for the action mask of a state at which a time limit ends an episode
    """

    returns_new_arrays = True

    def __init__(self, venv: DummyVecEnv, envs: list[Any] | None = None, final_masks: bool = False) -> None:
        super().__init__(venv)
        self._envs, self._final_masks = envs, final_masks

    def step_wait(self) -> Step:
        return self.step(self._venv.actions)

    def step(self, actions: np.ndarray) -> Step:
        venv, infos = self._venv, []
        venv.actions, rewards, dones, plain = actions, venv.buf_rews, venv.buf_dones, venv.buf_obs.get(None)
        for i, env in enumerate(self._envs or venv.envs):
            observation, rewards[i], terminated, truncated, info = env.step(actions[i])
            info = {key: x if type(x) in IMMUTABLE else deepcopy(x) for key, x in info.items()} if info else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            dones[i] = done = terminated or truncated
            if done:
                info["terminal_observation"] = deepcopy(observation)
                if self._final_masks and not terminated:
                    info[NEXT_MASKS] = deepcopy(venv.env_method("action_masks", indices=i)[0])
                observation, venv.reset_infos[i] = env.reset()
            if plain is None:
                venv._save_obs(i, observation)
            else:
                plain[i] = observation
            infos.append(info)
        venv.buf_infos = infos.copy()
        return copy_observations(venv.buf_obs) if plain is None else plain.copy(), rewards.copy(), dones.copy(), infos


class _Checked(_StandIn):
    """Checks each step on its way into a ``VecNormalize``, where one NaN would ruin the statistics of every env."""

    def __init__(self, venv: Any, check: Callable[[Step], Any]) -> None:
        super().__init__(venv)
        self.step_async, self._check = venv.step_async, check

    def step_wait(self) -> Step:
        self._check(step := self._venv.step_wait())
        return step


class _Normalizing(_StandIn):
    """A stock ``VecNormalize`` around ``inner``, with its arithmetic in kernels."""

    returns_new_arrays = True

    def __init__(self, venv: VecNormalize, inner: Any) -> None:
        super().__init__(venv)
        self.step_async, self._inner = inner.step_async, inner

    def step_wait(self) -> Step:
        return normalization.normalized_step(self._venv, *self._inner.step_wait())


class _WithoutExhaust:
    """Steps a LunarLander as if nothing could render it.

    SB3 makes envs with ``render_mode="rgb_array"``. A lander then emits particles that only ``render`` removes.
    They don't touch its flight, but they pile up until a step takes over ten times as long.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._lander, self.reset = env, env.unwrapped, env.reset

    def step(self, action: Any) -> Any:
        self._lander.render_mode = None
        try:
            return self._env.step(action)
        finally:
            self._lander.render_mode = "rgb_array"


def is_lander(env: gym.Env) -> bool:
    inner = env.unwrapped
    return type(inner).__name__ == "LunarLander" and is_library_class(type(inner)) and inner.render_mode == "rgb_array"


def what_could_render(env: VecEnv) -> str | None:
    """The first layer around the landers of a ``DummyVecEnv`` that isn't known never to render them."""
    layers = vec_layers(env)
    for layer in [*layers, *(layer for inner in layers[-1].envs for layer in gym_layers(inner))]:
        kind = type(layer)
        known = kind in NEVER_RENDER or (
            kind.__name__ in ("LunarLander", "PatchedTimeLimit") and is_library_class(kind)
        )
        if not known or why_not_stock(layer, kind):
            return kind.__name__
    return None


def why_not_lean(env: VecEnv) -> str | None:
    base = vec_layers(env)[-1]
    return (
        "its observations are tuples"
        if isinstance(base.observation_space, spaces.Tuple)
        else why_not_stock(base, DummyVecEnv)
    )


@cache
def _twin_class(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__slots__": ("venv",), "__module__": kind.__module__})


def _twin(wrapper: VecEnvWrapper, venv: Any) -> Any:
    """A wrapper of the same kind around ``venv``. It shares all other attributes with the original, as they change."""
    twin: Any = object.__new__(_twin_class(type(wrapper)))
    twin.__dict__, twin.venv = vars(wrapper), venv
    return twin


def make_stepper(
    env: VecEnv, fingerprint: Fingerprint, check: Callable[[Step], Any], lean: bool, exhaust: bool, final_masks: bool
) -> Any:
    """Something whose ``step`` does what that of ``env`` does, for as long as ``fingerprint`` holds.

    :param check: called with each step before a ``VecNormalize`` sees it
    :param lean: whether the innermost VecEnv is a stock ``DummyVecEnv``
    :param exhaust: False leaves out the particles of its LunarLanders
    :param final_masks: as for ``LeanStepper``
    """
    *outer, stepper = vec_layers(env)
    if lean:
        envs = None if exhaust else [_WithoutExhaust(each) if is_lander(each) else each for each in stepper.envs]
        stepper = LeanStepper(stepper, envs, final_masks)
    elif not why_not_stock(stepper, vec_env.SubprocVecEnv):
        stepper = WorkerStepper(stepper, final_masks)
    for wrapper in reversed(outer):
        if isinstance(wrapper, VecNormalize):
            stand_in = _Normalizing if normalization.is_stock(wrapper, fingerprint) else _twin
            stepper = stand_in(wrapper, _Checked(stepper, check))
        else:
            stepper = wrapper if stepper is wrapper.venv else _twin(wrapper, stepper)
    return stepper
