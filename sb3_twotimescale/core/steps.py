"""Taking in what the envs return, and noticing if someone else has stepped them."""

from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_twotimescale.compiled.vec_env import CompiledVecEnv
from sb3_twotimescale.engines.trees import leaves
from sb3_twotimescale.envs.finite import largest_reward, refuse_non_finite
from sb3_twotimescale.envs.observations import copy_observations, shifted
from sb3_twotimescale.envs.stepping import Step, vec_layers
from sb3_twotimescale.policies.statistics import compute_confirmed_reward

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model


def envs_position(model: "Model") -> Any:
    """A token that changes when anyone steps or resets a ``DummyVecEnv`` or a compiled env."""
    assert model.env is not None
    if isinstance(base := vec_layers(model.env)[-1], CompiledVecEnv):
        return id(model.env), base.get_state_version()
    observations = base.buf_obs if isinstance(base, DummyVecEnv) else {}
    return id(model.env), [np.asarray(part).tobytes() for part in leaves(observations)]


def envs_were_disturbed(model: "Model") -> bool:
    """Whether something has ended our episodes since the last ``learn``: an evaluation on the training env, say."""
    left_at = model._envs_left_at
    return left_at is not None and left_at[0] == id(model.env) and left_at != envs_position(model)


def check_step(model: "Model", step: Step) -> list[int]:
    """Refuse non-finite data, and return the envs whose episode has ended."""
    observations, rewards, dones, infos = step
    largest = largest_reward(observations, rewards)
    run = model._run
    if largest > run.confirmed_reward:
        refuse_non_finite("reward", rewards, model.num_timesteps + model.n_envs)
        refuse_non_finite("observation", observations, model.num_timesteps + model.n_envs)
        run.largest_reward = max(run.largest_reward, largest)
        run.confirmed_reward = compute_confirmed_reward(run.confirmed_reward, largest)
        model._update_target_limit()
    ended = dones.nonzero()[0].tolist()
    for i in ended:
        last = infos[i].get("terminal_observation", 0)
        for part in last.values() if isinstance(last, dict) else [last]:
            refuse_non_finite("observation", [part], model.num_timesteps + model.n_envs, first_env=i)
    return ended


def take_step(model: "Model", env: VecEnv, step: Step) -> tuple[Any, ...]:
    """Count what ``env`` has just returned. Return it as checked data of our own, and the envs that have ended."""
    observations, rewards, dones, infos = step
    ended = check_step(model, step)
    model.num_timesteps += len(dones)
    if model._observation_start is not None:
        observations = shifted(observations, model._observation_start, -1)
        for info in (infos[i] for i in ended if "terminal_observation" in infos[i]):
            info["terminal_observation"] = shifted(info["terminal_observation"], model._observation_start, -1)
    if not getattr(type(env), "returns_new_arrays", False):
        observations = copy_observations(observations)
    return observations, rewards, dones, infos, ended
