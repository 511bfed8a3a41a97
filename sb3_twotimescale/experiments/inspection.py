"""Validate a run before training, and compute the digests that its name depends on."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_twotimescale.callbacks.model_info import model_config, plain_values
from sb3_twotimescale.compiled.spaces import DISCRETE_SPACES, get_choice_counts
from sb3_twotimescale.envs.masks import require_masks
from sb3_twotimescale.experiments.code_digests import compute_code_digests, is_library_object
from sb3_twotimescale.experiments.custom_arms import is_fixed_policy
from sb3_twotimescale.experiments.envs import open_env
from sb3_twotimescale.experiments.fixed_policy import FixedPolicy
from sb3_twotimescale.experiments.models import make_model
from sb3_twotimescale.experiments.runs import AUXILIARY_SEED, Record, Run, compute_digest, get_stable_settings


def inspect_arm(run: Run, record: Record) -> None:
    """Build the env and the model, and store the resolved settings and the arm's digests in ``record``."""
    with open_env(run) as env:
        if is_fixed_policy(run.code):
            policy = FixedPolicy(run, env.action_space)
            if policy.use_masking:
                require_masks(env)
            record.config = plain_values(policy.settings)
        else:
            record.config = model_config(make_model(run, env))
    record.digests = {name: compute_digest(value) for name, value in get_stable_settings(record.config).items()}
    if run.code is not None:
        code_digests = compute_code_digests({"code": run.code}, owners=[run.code])
        record.digests |= {f"arm: {name}": digest for name, digest in code_digests.items()}


def inspect_env(run: Run, record: Record) -> None:
    """Store the digests of the env's registration, code, data and seeded random rollout in ``record``.

    Each digest is computed twice, and omitted if the results differ. Otherwise a timestamp, a counter or unseeded
    noise would invalidate the stored runs in every study.
    """
    run = replace(run, seed=AUXILIARY_SEED, settings={"env_kwargs": run.settings.get("env_kwargs")})
    first_digests = _compute_env_digests(run)
    second_digests = _compute_env_digests(run)
    record.digests = {
        f"env: {name}": digest for name, digest in first_digests.items() if second_digests.get(name) == digest
    }


def _compute_env_digests(run: Run) -> dict[str, str]:
    # The rollout comes first, so that the env's caches are filled when its code and data are read.
    rollout_digest = _compute_rollout_digest(run)
    return {"behaviour": rollout_digest, **_compute_definition_digests(run)}


def _compute_definition_digests(run: Run) -> dict[str, str]:
    """Return the digests of the env's registration and spaces, and of the code and data of its custom layers."""
    spec = gym.spec(run.env)
    env_creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    wrappers = [(wrapper.entry_point, wrapper.kwargs) for wrapper in spec.additional_wrappers]
    set_random_seed(run.seed)
    with open_env(run) as env:
        custom_layers = [layer for layer in _iter_env_layers(env) if not is_library_object(layer)]
        values: dict[str, list[object]] = {
            "registration": [env_creator, spec.max_episode_steps, spec.kwargs, wrappers],
            "spaces": [env.observation_space, env.action_space],
            "classes": [type(layer) for layer in custom_layers],
        }
        for layer in custom_layers:
            for name, value in vars(layer).items():
                # String attributes are usually dates or log names. The code and the arguments cover relevant strings.
                if name != "env" and not isinstance(value, str | os.PathLike):
                    values.setdefault(f"self.{name}", []).append(value)
        return compute_code_digests(values, owners=[env_creator, *custom_layers])


def _iter_env_layers(env: VecEnv) -> Iterator[gym.Env]:
    """Yield the wrappers of the first Python env in ``env``, and then that env."""
    layer = getattr(env.unwrapped, "envs", [None])[0]
    while isinstance(layer, gym.Env):
        yield layer
        layer = vars(layer).get("env")


def _sample_valid_action(space: gym.Space, mask: np.ndarray | None) -> np.ndarray:
    """Sample an action that ``mask`` allows, because an env with masks may reject the other actions."""
    if mask is None:
        return space.sample()
    split_indices = np.cumsum(get_choice_counts(space))[:-1]
    dimension_masks = np.split(np.ravel(mask), split_indices)
    choices = [space.np_random.choice(np.flatnonzero(dimension_mask)) for dimension_mask in dimension_masks]
    return np.reshape(choices, space.shape or ()).astype(space.dtype) + getattr(space, "start", 0)


def _compute_rollout_digest(run: Run) -> str:
    """Hash the observations, rewards, done flags and masks of a random rollout, up to the first exception."""
    hasher = hashlib.sha256()

    def update_hash(value: VecEnvObs) -> None:
        arrays = value.values() if isinstance(value, dict) else [value]
        for array in arrays:
            hasher.update(np.asarray(array, dtype=np.float32).tobytes())

    set_random_seed(run.seed)
    with open_env(run) as env:
        env.action_space.seed(run.seed)
        has_masks = isinstance(env.action_space, DISCRETE_SPACES) and is_masking_supported(env)
        try:
            update_hash(env.reset())
            for _ in range(run.probe_steps):
                mask = get_action_masks(env)[0] if has_masks else None
                action = _sample_valid_action(env.action_space, mask)
                observations, rewards, dones, _infos = env.step(np.array([action]))
                update_hash(observations)
                update_hash(rewards)
                update_hash(dones)
                if mask is not None:
                    update_hash(mask)
        except (Exception, SystemExit) as error:  # training may not trigger this error, and reports it if it does
            hasher.update(type(error).__name__.encode())
    return hasher.hexdigest()[:12]
