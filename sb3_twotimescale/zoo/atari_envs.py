"""Select between ``make_atari_env`` (the native env) and the zoo's stack of Atari wrappers.

The two differ: on ``ALE/Pong-v5``, a step is 16 frames in the zoo's env and 4 in the native env. Playback and
continued training therefore always use the env that the agent was trained in.
"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_saved_hyperparams
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.atari import is_atari, make_atari_env
from sb3_twotimescale.atari.ids import get_supported_spec
from sb3_twotimescale.checks import flag
from sb3_twotimescale.zoo import CLASS_NAMES, uses_default_atari_wrapper
from sb3_twotimescale.zoo.type_aliases import ExtendedManager, Hyperparameters

#: The config key that selects the env. ``train`` saves the selection under this key in the agent's ``config.yml``.
CONFIG_KEY = "native_atari"
#: True if the ``sb3-twotimescale`` command is running the zoo, and false in a user's script.
is_cli_running = False


def _find_incompatibility(env_id: str, settings: dict[str, Any], env_kwargs: dict[str, Any]) -> str | None:
    """Return the reason why the native env cannot replace the wrappers in ``settings``, or ``None`` if it can."""
    if not is_atari(env_id):
        return f"{env_id} is not an Atari game"
    if not uses_default_atari_wrapper(settings):
        return "`env_wrapper` must be only SB3's AtariWrapper, without arguments"
    for key in ("vec_env_wrapper", "normalize", "monitor_kwargs", "env_kwargs"):
        if settings.get(key):
            return f"`{key}` requires the zoo's env"
    if env_kwargs.keys() - {"render_mode"}:
        return "`env_kwargs` requires the zoo's env"
    return None


def _is_supported_id(env_id: str) -> bool:
    try:
        get_supported_spec(env_id)
    except ValueError:
        return False
    return True


def _is_native_agent(config_directory: Path, saved_settings: dict[str, Any]) -> bool:
    """Return whether the agent whose ``config.yml`` is in ``config_directory`` was trained in the native env.

    Version 0.1.0 did not save ``native_atari``. Its native agents are identified by their command line, by their
    algorithm, or by the file ``monitor.csv`` (the zoo's env writes ``0.monitor.csv``).
    """
    if CONFIG_KEY in saved_settings:
        return flag(CONFIG_KEY, saved_settings[CONFIG_KEY])
    command_path = config_directory / "command.txt"
    if command_path.exists() and re.search(rb"sb3[-_]twotimescale(\.exe)? train ", command_path.read_bytes()):
        return True
    agent_directory = config_directory.resolve().parent
    return agent_directory.parent.name in CLASS_NAMES or (agent_directory / "monitor.csv").exists()


def _should_use_native_env(manager: ExperimentManager) -> bool:
    """Return the default of ``native_atari`` for a config that is compatible with the native env."""
    env_id = manager.env_name.gym_id
    if not manager.continue_training:
        return manager.algo in CLASS_NAMES or (is_cli_running and _is_supported_id(env_id))
    config_directory = Path(manager.trained_agent).parent / manager.env_name
    saved_settings, stats_path = get_saved_hyperparams(str(config_directory))
    if not stats_path:
        return manager.algo in CLASS_NAMES
    return _is_native_agent(config_directory, saved_settings) and not _find_incompatibility(env_id, saved_settings, {})


def select_env(original: Callable[..., Hyperparameters], manager: ExtendedManager) -> Hyperparameters:
    """Set ``manager.native_atari``, before the zoo removes ``env_wrapper`` from the settings."""
    settings, saved_settings = original(manager)
    env_id = manager.env_name.gym_id
    requested = settings.pop(CONFIG_KEY, None)
    incompatibility = _find_incompatibility(env_id, settings, manager.env_kwargs | manager.eval_env_kwargs)
    if requested is None:
        is_native = incompatibility is None and _should_use_native_env(manager)
    else:
        is_native = flag(CONFIG_KEY, requested)
        if is_native and incompatibility:
            raise ValueError(f"`{CONFIG_KEY}` is true, but {incompatibility}.")
    manager.native_atari = is_native
    if is_atari(env_id):
        saved_settings[CONFIG_KEY] = is_native
    if is_native:
        print("Running Atari in ale-py's native vector env")
    return settings, saved_settings


def create_envs(
    original: Callable[..., VecEnv],
    manager: ExperimentManager,
    n_envs: int,
    eval_env: bool = False,
    no_log: bool = False,
) -> VecEnv:
    """Create the training env or the evaluation env of ``train``."""
    if not getattr(manager, "native_atari", False):
        return original(manager, n_envs, eval_env, no_log)
    env_kwargs = manager.eval_env_kwargs if eval_env else manager.env_kwargs
    return make_atari_env(
        manager.env_name.gym_id,
        n_envs,
        manager.seed,
        monitor_dir=None if eval_env or no_log else manager.save_path,
        render_mode=env_kwargs.get("render_mode"),
        frame_stack=manager.frame_stack or 1,
    )


def create_test_env(original: Callable[..., VecEnv], *args: object, **kwargs: object) -> VecEnv:
    """Create the env of ``enjoy`` and ``record-video``."""
    bound_arguments = inspect.signature(original).bind(*args, **kwargs)
    bound_arguments.apply_defaults()
    arguments = bound_arguments.arguments
    settings = arguments["hyperparams"] or {}
    env_kwargs = arguments["env_kwargs"] or {}
    incompatibility = _find_incompatibility(arguments["env_id"], settings, env_kwargs)
    if incompatibility:
        if settings.get(CONFIG_KEY):
            raise ValueError(f"This agent was trained in the native Atari env, but {incompatibility}.")
        return original(*args, **kwargs)

    stats_path = arguments["stats_path"]
    is_native = _is_native_agent(Path(stats_path), settings) if stats_path else settings.get(CONFIG_KEY)
    if not is_native:
        return original(*args, **kwargs)
    return make_atari_env(
        arguments["env_id"],
        arguments["n_envs"],
        arguments["seed"],
        monitor_dir=arguments["log_dir"],
        render_mode=env_kwargs.get("render_mode", "human" if arguments["should_render"] else None),
        frame_stack=settings.get("frame_stack") or 1,
    )
