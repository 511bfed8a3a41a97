"""Look up and validate the Gymnasium ids of Atari games."""

from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_twotimescale import checks

# The supported `kwargs` of an id, with the names and defaults of ale-py's `AtariEnv`.
ID_DEFAULTS: dict[str, Any] = {
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "max_num_frames_per_episode": None,
}


def is_atari(env_id: str) -> bool:
    """Return whether ``env_id`` is an Atari game. If ale-py is not installed, only the id's pattern is checked."""
    if find_spec("ale_py") is None:
        return "ALE/" in env_id or "NoFrameskip-" in env_id
    spec = _get_registry().get(env_id.removeprefix("ale_py:"))
    return spec is not None and spec.entry_point == "ale_py.env:AtariEnv"


def get_supported_spec(env_id: str) -> EnvSpec:
    """Return the spec of ``env_id``. Raise ``ValueError`` if the native vector env does not support its settings."""
    name = env_id.removeprefix("ale_py:")
    registry = _get_registry()
    if not is_atari(name):
        if name in registry:
            raise ValueError(f"`{env_id}` is not an Atari game")
        checks.refuse_unknown([name], [other for other in registry if is_atari(other)], "Atari game")
    spec = registry[name]
    if not isinstance(spec.kwargs.get("frameskip", 1), int):
        suggested_id = f"{spec.name}NoFrameskip-v{spec.version}"
        raise ValueError(f"`{env_id}` skips a random number of frames, which isn't supported. Use `{suggested_id}`.")
    unsupported = sorted(spec.kwargs.keys() - {"game", "frameskip", *ID_DEFAULTS})
    if spec.max_episode_steps is not None:
        unsupported.append("max_episode_steps")
    if unsupported:
        raise ValueError(f"`{env_id}` sets `{unsupported[0]}`, which isn't supported. Use SB3's `make_atari_env`.")
    return spec


def _get_registry() -> dict[str, EnvSpec]:
    """Return Gymnasium's registry, after importing ale-py has registered the Atari games."""
    try:
        import ale_py  # noqa: F401
    except ImportError as error:
        raise ImportError('Atari requires ale-py. In the project directory, run: pip install ".[atari]"') from error
    return gym.registry
