"""A ``VecNormalize`` as plain data, and the way back."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, VecTransposeImage

from sb3_twotimescale.envs.normalization import STATISTICS, get_statistics
from sb3_twotimescale.envs.stepping import vec_layers

OPTIONS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


def get_normalization(normalizer: VecNormalize | None) -> dict[str, Any]:
    """A ``VecNormalize``'s statistics and options; empty without one."""
    return get_statistics(normalizer) | {name: getattr(normalizer, name) for name in OPTIONS if normalizer is not None}


def by_key(value: Any) -> dict[Any, Any]:
    """The parts of a Dict space or of a dict. Anything else is one part, under the key None."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {None: value}


def fits(saved: dict[str, Any], space: spaces.Space) -> bool:
    """Whether the statistics are those of observations from ``space``. Frames stacked later make them differ."""
    parts, statistics = by_key(space), by_key(saved.get("obs_rms", {}))
    return all(key in parts and parts[key].shape == rms.mean.shape for key, rms in statistics.items())


def make_normalizer(saved: dict[str, Any], venv: VecEnv) -> VecNormalize:
    """A ``VecNormalize`` around ``venv``. Options that ``saved`` lacks are SB3's defaults."""
    statistics = saved.get("obs_rms")
    implied = {"norm_obs": "obs_rms" in saved, "norm_obs_keys": [*statistics] if isinstance(statistics, dict) else None}
    options: Any = implied | {name: saved[name] for name in OPTIONS if name in saved}
    normalizer = VecNormalize(venv, **options)
    vars(normalizer).update({name: saved[name] for name in STATISTICS if name in saved})
    return normalizer


def fill_if_new(normalizer: VecNormalize, saved: dict[str, Any]) -> None:
    """Give the saved statistics to a ``VecNormalize`` that has seen no more than a reset."""
    own = get_statistics(normalizer)
    seen = max((rms.count for rms in by_key(own.get("obs_rms", {})).values()), default=0)
    is_new = normalizer.ret_rms.count < 1 and seen < normalizer.num_envs + 1
    if is_new and fits(saved, normalizer.observation_space):
        vars(normalizer).update({name: saved[name] for name in own if name in saved})


def convert_observations(observations: Any, source: VecNormalize | None, target: VecNormalize | None) -> Any:
    """Observations that ``source`` has normalised, as ``target`` would have. None stands for raw observations."""
    if source is target:
        return observations
    if source is not None:
        observations = source.unnormalize_obs(observations)
    return observations if target is None else target.normalize_obs(observations)


def without_env(observation_space: spaces.Space, action_space: spaces.Space) -> VecEnv:
    """A VecEnv that has only its spaces, to hold the ``VecNormalize`` of a model without an env."""
    env: gym.Env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    return DummyVecEnv([lambda: env])


def transposed_keys(venv: VecEnv) -> list[str | None]:
    """The images that reach the model with their channels moved to the front, by their keys in ``by_key``."""
    layers = [layer for layer in vec_layers(venv) if isinstance(layer, VecTransposeImage) and not layer.skip]
    return [key for layer in layers for key, part in by_key(layer.observation_space).items() if is_image_space(part)]
