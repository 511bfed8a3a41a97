"""Build the envs of a run from its settings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_twotimescale.atari import is_atari, make_atari_env
from sb3_twotimescale.callbacks.model_info import constructor_parameters
from sb3_twotimescale.checks import DivergenceError, flag, integer, refuse_unknown
from sb3_twotimescale.compiled import make_compiled_env
from sb3_twotimescale.experiments.parsing import to_dict
from sb3_twotimescale.experiments.runs import Run

#: The time limit of evaluation episodes on an env that is registered without one.
MAX_EVAL_EPISODE_STEPS = 10_000
ENV_SETTINGS = ("n_envs", "normalize", "frame_stack", "env_kwargs", "compiled")
FLOAT32_MAX = float(np.finfo(np.float32).max)


def make_env(run: Run, n_envs: int | None = None, *, training: bool = True) -> VecEnv:
    """Build the env of ``run``, with the wrappers in the same order as in the zoo.

    :param n_envs: the number of envs; by default the run's ``n_envs`` setting
    :param training: false for an evaluation env, which has a time limit, unnormalized rewards and frozen statistics
    """
    settings = run.settings
    n_envs = n_envs or integer("n_envs", settings.get("n_envs", 1), 1, 4096)
    env_kwargs = dict(to_dict("env_kwargs", settings.get("env_kwargs")))
    frame_stack = integer("frame_stack", settings["frame_stack"], 1) if settings.get("frame_stack") else None
    is_compiled = flag("compiled", settings.get("compiled") or False)

    env: VecEnv
    if is_atari(run.env) and not is_compiled:
        env_kwargs = {"frame_stack": frame_stack or 4, "n_threads": 1, **env_kwargs}
        env = make_atari_env(run.env, n_envs, run.seed, **env_kwargs)
        frame_stack = None  # the Atari env stacks its frames itself
    else:
        if not training and gym.spec(run.env).max_episode_steps is None:
            env_kwargs.setdefault("max_episode_steps", MAX_EVAL_EPISODE_STEPS)
        if is_compiled:  # a compiled env checks for non-finite values itself
            env = make_compiled_env(run.env, n_envs, run.seed, env_kwargs=env_kwargs)
        else:
            env = make_vec_env(lambda: gym.make(run.env, **env_kwargs), n_envs, run.seed)
            env = _VecCheckFinite(env)

    normalize = settings.get("normalize") or False
    if isinstance(normalize, dict) or flag("normalize", normalize):
        normalize_kwargs: dict[str, Any] = {"gamma": settings.get("gamma", 0.99)}
        if isinstance(normalize, dict):
            normalize_kwargs.update(normalize)
        refuse_unknown(normalize_kwargs, constructor_parameters(VecNormalize), "`normalize` key")
        if not training:
            normalize_kwargs.update(training=False, norm_reward=False)
        env = VecNormalize(env, **normalize_kwargs)
    if frame_stack:
        env = VecFrameStack(env, frame_stack)
    return env


@contextmanager
def open_env(run: Run, n_envs: int | None = None, *, training: bool = True) -> Iterator[VecEnv]:
    """Build an env with ``make_env``, and close it at the end of the block."""
    env = make_env(run, n_envs, training=training)
    try:
        yield env
    finally:
        with suppress(SystemExit):  # envs that render with pygame often call `sys.exit()` in `close`
            env.close()


class _VecCheckFinite(VecEnvWrapper):
    """Raises ``DivergenceError`` if the env returns a NaN or an infinity, before the algorithm receives it.

    This gives all arms the same outcome. Otherwise the algorithms raise different errors, or continue training.
    """

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._is_float32 = venv.observation_space.dtype == np.float32

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        _check_finite("observation", observations)
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        # This method counts as training time, so the full check runs only if a cheap reduction is not finite.
        if not math.isfinite(sum(rewards.tolist())):
            _check_finite("reward", rewards)
        array = cast(np.ndarray, observations)  # used only for a float32 space
        if not (self._is_float32 and math.isfinite(np.vdot(array, array))):
            _check_finite("observation", observations)
        for info in infos:
            if "terminal_observation" in info:
                _check_finite("observation", info["terminal_observation"])
        return observations, rewards, dones, infos


def _check_finite(name: str, values: VecEnvObs) -> None:
    """Raise ``DivergenceError`` unless ``values`` are finite in float32, the dtype of the networks."""
    components = values.values() if isinstance(values, dict) else [values]
    for component in components:
        array = np.asarray(component)
        if array.dtype.kind == "f" and not float(np.abs(array).max(initial=0)) <= FLOAT32_MAX:
            raise DivergenceError(f"The env returned a non-finite {name}.")
