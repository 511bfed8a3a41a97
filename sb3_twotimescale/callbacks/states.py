"""The state of callbacks as plain data. SB3's are known, and any other opts in as an env does."""

from collections import Counter
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.callbacks.wandb import WandbCallback
from sb3_twotimescale.core.audience import family
from sb3_twotimescale.envs import state as env_state
from sb3_twotimescale.envs.state import GET, SET
from sb3_twotimescale.storage.plain import as_text, is_plain, require_exact_types

# The attribute of an `EvalCallback` behind each array of its `evaluations.npz`.
EVALUATIONS = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}
KNOWN: dict[type, tuple[str, ...]] = {
    BaseCallback: ("n_calls",),
    EvalCallback: ("best_mean_reward", "last_mean_reward", *EVALUATIONS.values()),
    sb3.EveryNTimesteps: ("last_time_trigger",),
    sb3.StopTrainingOnMaxEpisodes: ("n_episodes",),
    sb3.StopTrainingOnNoModelImprovement: ("last_best_mean_reward", "no_improvement_evals"),
}


def named_callbacks(root: BaseCallback) -> dict[str, Any]:
    """Each callback by its class and its place among those of that class, so that a script may add other kinds."""
    counts: Counter[str] = Counter()
    named = {}
    for callback in {id(member): member for member in family(root)}.values():
        counts[kind := type(callback).__name__] += 1
        named[f"{kind} {counts[kind]}"] = callback
    return named


def own_eval_env(callback: BaseCallback) -> VecEnv | None:
    """The env that an ``EvalCallback`` evaluates on, unless that is the training env."""
    if isinstance(callback, EvalCallback) and callback.eval_env.unwrapped is not callback.training_env.unwrapped:
        return callback.eval_env
    return None


def _state_names(callback: BaseCallback) -> list[str]:
    return [name for kind, names in KNOWN.items() if isinstance(callback, kind) for name in names]


def get_states(root: BaseCallback) -> dict[str, Any]:
    states = {}
    for name, callback in named_callbacks(root).items():
        states[name] = state = {"attributes": {key: getattr(callback, key) for key in _state_names(callback)}}
        if (env := own_eval_env(callback)) and callback.last_mean_reward != -np.inf:  # else it is as the script made it
            state["eval_env"] = env_state.get_layers(env)  # type: ignore[assignment]
        if hasattr(callback, GET):
            state["own"] = getattr(callback, GET)()
            require_exact_types(state["own"], f"{type(callback).__name__}.{GET}")
    return states


def set_states(root: BaseCallback, states: dict[str, Any], started: bool) -> None:
    """Give each callback its state.

    :param started: whether their ``on_training_start`` has run. It may have set a state back to its first value,
        so such a state is given again.
    """
    for name, callback in named_callbacks(root).items():
        state = states.get(name, {"attributes": {}})
        for key in state["attributes"].keys() & _state_names(callback):
            setattr(callback, key, deepcopy(state["attributes"][key]))
        if started and "eval_env" in state and (env := own_eval_env(callback)):
            with suppress(env_state.CannotRestore):  # a script may change how it evaluates
                env_state.set_parameters(env, state["eval_env"])
                env_state.set_layers(env, state["eval_env"])
        if "own" in state and hasattr(callback, SET) and (not started or _has_lost(callback, state["own"])):
            getattr(callback, SET)(deepcopy(state["own"]))


def _has_lost(callback: Any, state: Any) -> bool:
    if isinstance(callback, WandbCallback):  # its start is what uses the state
        return False
    present = getattr(callback, GET)()
    return not is_plain(present) or as_text(present) != as_text(state)


def infer_states(root: BaseCallback, timestep: int, n_envs: int) -> dict[str, Any]:
    """What can be worked out for a checkpoint that has no callbacks' state, as in format 1."""
    children = {
        id(x) for parent in family(root) if isinstance(parent, sb3.EventCallback) for x in [*family(parent)][1:]
    }
    states = {}
    for name, callback in named_callbacks(root).items():
        attributes: dict[str, Any] = {} if id(callback) in children else {"n_calls": timestep // n_envs}
        if isinstance(callback, sb3.EveryNTimesteps):
            attributes["last_time_trigger"] = timestep - timestep % callback.n_steps
        if isinstance(callback, EvalCallback) and (file := Path(f"{callback.log_path}.npz")).is_file():
            with np.load(file) as arrays:
                count = np.count_nonzero(arrays["timesteps"] <= timestep)
                attributes |= {EVALUATIONS[key]: arrays[key][:count].tolist() for key in arrays.keys() & EVALUATIONS}
                attributes["best_mean_reward"] = float(arrays["results"].mean(1).max())  # that of `best_model.zip`
        states[name] = {"attributes": attributes}
    return states
