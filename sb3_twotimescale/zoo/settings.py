"""Read and validate the zoo config of a ``tt_`` algorithm."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rl_zoo3
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.callbacks.model_info import constructor_parameters
from sb3_twotimescale.checks import number, refuse_unknown
from sb3_twotimescale.schedules import STEP_SIZES, read_step_size
from sb3_twotimescale.zoo import CLASS_NAMES, CONFIGS
from sb3_twotimescale.zoo.policy_selection import select_policy_name
from sb3_twotimescale.zoo.type_aliases import Hyperparameters

#: The keys that the zoo or a hook consumes, and that do not reach the model.
ZOO_KEYS = (
    "n_timesteps",
    "n_envs",
    "normalize",
    "frame_stack",
    "callback",
    "native_atari",
    "compiled",
    "env_kwargs",
    "env_wrapper",
    "vec_env_wrapper",
    "monitor_kwargs",
)
NOISE_KEYS = ("noise_type", "noise_std")
#: The constructor arguments that the zoo sets from command-line flags.
RESERVED_KEYS = ("env", "seed", "verbose", "device", "tensorboard_log")


def read_settings(original: Callable[..., Hyperparameters], manager: ExperimentManager) -> Hyperparameters:
    """Use the bundled config unless ``-conf`` specifies another, and reject unknown keys."""
    if manager.algo not in CLASS_NAMES:
        return original(manager)
    zoo_default_path = Path(rl_zoo3.__file__).parent / "hyperparams" / f"{manager.algo}.yml"
    if Path(manager.config) == zoo_default_path:
        manager.config = str(CONFIGS / f"{manager.algo}.yml")
    try:
        settings, saved_settings = original(manager)
        _check_setting_names(settings, manager.algo)
    except (ValueError, yaml.YAMLError) as error:
        source = f"{manager.config} or -params" if manager.custom_hyperparams else manager.config
        raise ValueError(f"{source}: {error}") from None
    for mapping in (settings, saved_settings):
        mapping.update({key: _parse_scientific_notation(value) for key, value in mapping.items()})
    if manager.n_timesteps > 0:
        settings.setdefault("n_timesteps", manager.n_timesteps)
    if "n_timesteps" not in settings:
        raise ValueError(f"{manager.config}: `n_timesteps` is required unless -n is passed.")
    return settings, saved_settings


def preprocess_settings(original: Callable[..., tuple], manager: ExperimentManager, settings: dict[str, Any]) -> tuple:
    """Parse the step sizes here. The zoo rejects power laws, and treats any ``word_0.1`` as a linear schedule."""
    if manager.algo not in CLASS_NAMES:
        return original(manager, settings)
    step_sizes = {name: _parse_step_size(name, settings.pop(name)) for name in STEP_SIZES if name in settings}
    settings, *other_results = original(manager, settings)
    return settings | step_sizes, *other_results


def set_default_policy(
    original: Callable[..., dict[str, Any]],
    manager: ExperimentManager,
    settings: dict[str, Any],
    saved_settings: dict[str, Any],
    env: VecEnv,
) -> dict[str, Any]:
    """Select the policy if the config has none. ``original`` is the zoo's only step with the settings and the env."""
    if manager.algo in CLASS_NAMES and "policy" not in settings:
        settings["policy"] = select_policy_name(env.observation_space)
        saved_settings["policy"] = settings["policy"]
    return original(manager, settings, saved_settings, env)


def _check_setting_names(settings: dict[str, Any], algo: str) -> None:
    reserved_keys = sorted(settings.keys() & RESERVED_KEYS)
    if reserved_keys:
        raise ValueError(f"`{reserved_keys[0]}` is not allowed in a config; the zoo sets it from a command-line flag.")
    parameters = constructor_parameters(rl_zoo3.ALGOS[algo])
    valid_keys = [*parameters, *ZOO_KEYS]
    if "action_noise" in parameters:
        valid_keys.extend(NOISE_KEYS)
    refuse_unknown(settings, valid_keys)


def _parse_step_size(name: str, value: object) -> object:
    if value is None:
        return None
    if isinstance(value, str) and value.startswith("lin_"):
        initial_value = number(name, value.removeprefix("lin_"), 0)
        return rl_zoo3.linear_schedule(initial_value)
    return read_step_size(name, value)


def _parse_scientific_notation(value: object) -> object:
    """Recursively convert strings such as ``1e5`` and ``1e-3``, which PyYAML does not parse, to numbers."""
    if isinstance(value, dict):
        return {key: _parse_scientific_notation(item) for key, item in value.items()}
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
        parsed = float(value)
        return int(parsed) if parsed.is_integer() else parsed
    return value
