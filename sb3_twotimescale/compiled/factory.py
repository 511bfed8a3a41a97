"""Create a ``CompiledVecEnv`` from an env id, an env, an env factory or a ``FiniteMDP``."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from sb3_twotimescale import checks
from sb3_twotimescale.compiled.env import CompilableEnv, check_time_limit
from sb3_twotimescale.compiled.finite import TOY_TEXT_CLASSES, ToyTextPort, make_mdp_port
from sb3_twotimescale.compiled.gymnasium_ports import PORT_SPECS, make_classic_control_port
from sb3_twotimescale.compiled.vec_env import CompiledVecEnv

if TYPE_CHECKING:
    from sb3_twotimescale.tabular import FiniteMDP

# The compiled env does the work of these wrappers itself.
REDUNDANT_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, Monitor)


def make_compiled_env(
    env: "str | gym.Env | Callable[..., gym.Env] | FiniteMDP",
    n_envs: int = 1,
    seed: int | None = None,
    *,
    monitor_dir: str | os.PathLike | None = None,
    max_episode_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> CompiledVecEnv:
    """Make ``n_envs`` copies of an env as one compiled ``VecEnv``, as a replacement for SB3's ``make_vec_env``.

    :param env: a ``CompilableEnv``, or one of Gymnasium's classic-control or toy-text envs, given as an id, an instance
        or a function that makes one; or a ``FiniteMDP``
    :param n_envs: the number of copies; 1 by default
    :param seed: env i gets ``seed + i``; by default (None) a seed is drawn from ``np.random``
    :param monitor_dir: the directory for ``monitor.csv``, which has a row for each episode; by default (None) no file
    :param max_episode_steps: the time limit; by default (None) the env's own
    :param env_kwargs: arguments for the id or the function, such as ``render_mode``; by default (None) none
    """
    n_envs = checks.integer("n_envs", n_envs, 1)
    time_limit = check_time_limit(max_episode_steps)
    seed = None if seed is None else checks.integer("seed", seed, 0)
    if isinstance(env, str):
        env = gym.make(env, **(env_kwargs or {}))
    elif callable(env):
        env = env(**(env_kwargs or {}))
    elif env_kwargs:
        raise ValueError(f"`env_kwargs={env_kwargs!r}` requires `env` to be an id or a function, not an instance")

    unwrapped_env, wrapper_limits = _unwrap_env(env)
    definition = _get_compilable_env(unwrapped_env)
    default_time_limit = min(filter(None, [*wrapper_limits, definition.max_episode_steps]), default=None)
    vec_env = CompiledVecEnv(definition, n_envs, time_limit or default_time_limit, monitor_dir)
    vec_env.seed(seed)
    return vec_env


def _unwrap_env(env: object) -> tuple[object, list[int]]:
    """Return the innermost env, and the ``max_episode_steps`` of each ``TimeLimit`` wrapper."""
    wrapper_limits = []
    while isinstance(env, gym.Wrapper):
        if type(env).__name__ in ("TimeLimit", "PatchedTimeLimit"):  # rl_zoo3 patches `TimeLimit` on import
            wrapper_limits.append(vars(env)["_max_episode_steps"])
        elif type(env) not in REDUNDANT_WRAPPERS:
            raise ValueError(
                f"The wrapper {type(env).__name__} can't be compiled. Implement it in the functions of a "
                "`CompilableEnv`, or wrap the compiled env in a VecEnv wrapper."
            )
        env = env.env
    return env, wrapper_limits


def _get_compilable_env(env: Any) -> CompilableEnv:
    """Return ``env`` itself or its built-in port."""
    if isinstance(env, CompilableEnv):
        for name in ("reset", "step", "action_masks"):
            if getattr(type(env), name) is not getattr(CompilableEnv, name):
                raise ValueError(f"{type(env).__name__} overrides `{name}`, which a compiled env would never call")
        return env
    if type(env) in PORT_SPECS:
        return make_classic_control_port(env)
    if type(env) in TOY_TEXT_CLASSES:
        return ToyTextPort(env)
    from sb3_twotimescale.tabular import FiniteMDP  # imported lazily because the import is slow

    if isinstance(env, FiniteMDP):
        return make_mdp_port(env.to_env())
    mdp = getattr(env, "mdp", None)
    if isinstance(mdp, FiniteMDP) and type(env) is type(mdp.to_env()):
        return make_mdp_port(env)
    raise ValueError(
        f"{env} has no compiled implementation. Gymnasium's classic-control envs, FrozenLake, CliffWalking, Taxi "
        "and any `FiniteMDP` have one. Write any other env as a `CompilableEnv`."
    )
