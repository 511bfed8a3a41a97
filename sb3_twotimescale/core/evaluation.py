"""SB3's evaluation, which runs inside a kernel where the model is ours and the env is compiled."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from types import FunctionType
from typing import Any

import numpy as np
from sb3_contrib.common.maskable import evaluation as maskable_evaluation
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_twotimescale.compiled.vec_env import CompiledVecEnv
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.core.loop.parts import CannotCompile, compiled_envs, make_actor, raise_for
from sb3_twotimescale.core.saving import apply_normalization
from sb3_twotimescale.engines.recognition import why_not_stock
from sb3_twotimescale.envs.masks import require_masks, takes_masks
from sb3_twotimescale.envs.statistics import get_normalization
from sb3_twotimescale.loops import pieces


def _play(
    model: TwoTimescaleAlgorithm, env: CompiledVecEnv, n_episodes: int, deterministic: bool
) -> list[dict[str, Any]]:
    """Each env plays its share of the episodes, as in SB3, so that short ones aren't favoured."""
    if takes_masks(model):
        require_masks(env)
    function, envs = model._predicting_function(env, deterministic), compiled_envs(env)
    actor = make_actor(function, model._acting_model(), env.num_envs, model._predict_stream)
    wanted = (n_episodes + np.arange(env.num_envs)) // env.num_envs
    kept, episodes = np.zeros(env.num_envs + 1000, bool), []
    if not function.verify_if_due(env.reset()):
        raise CannotCompile
    while wanted.max() > 0:
        raise_for(pieces.play(actor, envs, np.zeros(pieces.N_COUNTERS, np.int64), wanted, kept), env, envs, model)
        episodes += [episode for episode, keep in zip(env.pop_episodes(), kept, strict=False) if keep]
    return episodes


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> Any:
    """SB3's function of this name, with the same results. It is many times quicker on a compiled env.

    A model that takes action masks gets the env's. One that was trained under ``VecNormalize`` gets observations that
    are normalised by its statistics, unless ``env`` has a ``VecNormalize`` with its own.

    :param model: anything with a ``predict`` method
    :param env: a Gymnasium env or a VecEnv
    :param n_eval_episodes: the episodes to play; 10 by default
    :param deterministic: whether to take the most likely actions; True by default
    :param render: whether to render each step; False by default
    :param callback: called with ``locals()`` and ``globals()`` after each step of each env; none by default
    :param reward_threshold: a mean return that must be passed; none by default
    :param return_episode_rewards: return the lists of returns and of lengths, and not the returns' mean and standard
        deviation; False by default
    :param warn: whether to warn about an env without a ``Monitor``; True by default
    """
    if isinstance(model, TwoTimescaleAlgorithm):
        normalization = get_normalization(model.get_vec_normalize_env())
        if normalization.get("norm_obs"):
            frozen = deepcopy(normalization) | {"training": False, "norm_reward": False}
            env = apply_normalization(type(model), env, frozen)
    # A compiled env never reports a success, which is all that this callback looks for.
    idle = callback is None or getattr(callback, "__func__", None) is callbacks.EvalCallback._log_success_callback
    try:
        if not (idle and isinstance(model, TwoTimescaleAlgorithm)) or why_not_stock(env, CompiledVecEnv):
            raise CannotCompile
        if render or env.render_mode == "human" or reward_threshold is not None:
            raise CannotCompile
        episodes = _play(model, env, n_eval_episodes, deterministic)
    except CannotCompile:
        options = (render, callback, reward_threshold, return_episode_rewards, warn)
        stock: Any = maskable_evaluation if takes_masks(model) else evaluation
        return stock.evaluate_policy(model, env, n_eval_episodes, deterministic, *options)
    returns, lengths = ([episode[key] for episode in episodes] for key in "rl")
    return (returns, lengths) if return_episode_rewards else (np.mean(returns), np.std(returns))


class EvalCallback(callbacks.EvalCallback):
    """SB3's callback of this name, with its arguments. It evaluates with our ``evaluate_policy``.

    :param eval_env: the env to evaluate in, which should not be the training env
    :param callback_on_new_best: called when the mean return is the best so far; none by default
    :param callback_after_eval: called after each evaluation; none by default
    :param n_eval_episodes: the episodes in an evaluation; 5 by default
    :param eval_freq: the steps of all envs between two evaluations; 10,000 by default
    :param log_path: the folder for ``evaluations.npz``; no file by default
    :param best_model_save_path: the folder for ``best_model.zip``; no file by default
    :param deterministic: take the most likely actions instead of sampling; True by default
    :param render: render the episodes; False by default
    :param verbose: 1, the default, prints each result, and 0 nothing
    :param warn: warn if ``eval_env`` has no ``Monitor``; True by default
    """

    # SB3's own method, with one global name bound to our function, so that its logs and files stay SB3's.
    _on_step = FunctionType(
        callbacks.EvalCallback._on_step.__code__, vars(callbacks) | {"evaluate_policy": evaluate_policy}
    )

    def _init_callback(self) -> None:
        """SB3 warns of envs whose types differ, since one may lack a wrapper. Two bare ones lack none."""
        with warnings.catch_warnings():
            if isinstance(self.eval_env, CompiledVecEnv) and not isinstance(self.training_env, VecEnvWrapper):
                warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()
