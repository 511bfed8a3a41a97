"""A stock ``VecNormalize``'s arithmetic in kernels. NumPy takes several times as long for it as a simple env's step."""

import math
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.recognition import why_not_stock
from sb3_twotimescale.jit import guarded_kernel

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
STATISTICS = ("obs_rms", "ret_rms")


@guarded_kernel
def _mix_in(rows: np.ndarray, count: float, mean: np.ndarray, variance: np.ndarray) -> None:
    """Let the moments of ``count`` samples take in ``rows``, of shape (samples, size)."""
    share = len(rows) / (count + len(rows))
    for j in range(rows.shape[1]):
        shift = spread = 0.0
        for i in range(len(rows)):
            shift += (rows[i, j] - mean[j]) / len(rows)
        for i in range(len(rows)):
            spread += (rows[i, j] - mean[j] - shift) ** 2 / len(rows)
        mean[j] += share * shift
        variance[j] = (1 - share) * (variance[j] + share * shift * shift) + share * spread


@guarded_kernel
def _standardize(
    rows: np.ndarray, mean: np.ndarray, variance: np.ndarray, epsilon: float, bound: float, result: np.ndarray
) -> None:
    for j in range(rows.shape[1]):
        deviation = math.sqrt(variance[j] + epsilon)
        for i in range(len(rows)):
            result[i, j] = min(max((rows[i, j] - mean[j]) / deviation, -bound), bound)


@guarded_kernel
def _add_rewards(returns: np.ndarray, gamma: float, rewards: np.ndarray) -> None:
    for i in range(len(returns)):
        returns[i] = gamma * returns[i] + rewards[i]


@guarded_kernel
def _scale_rewards(rewards: np.ndarray, factor: float, bound: float, result: np.ndarray) -> None:
    for i in range(len(rewards)):
        result[i] = min(max(factor * rewards[i], -bound), bound)


def get_statistics(normalizer: VecNormalize | None) -> dict[str, Any]:
    """A ``VecNormalize``'s running statistics; empty without one."""
    return {name: vars(normalizer)[name] for name in STATISTICS if normalizer is not None and name in vars(normalizer)}


def is_stock(normalizer: VecNormalize, fingerprint: Fingerprint) -> bool:
    """Whether the functions here do what the methods of ``normalizer`` would, for as long as ``fingerprint`` holds."""
    by_name = get_statistics(normalizer)
    statistics = by_name.values()
    fingerprint.watch_object(normalizer, [*by_name])
    if why_not_stock(normalizer, VecNormalize) or any(why_not_stock(each, RunningMeanStd) for each in statistics):
        return False
    for each in statistics:
        fingerprint.watch_object(each)
    return isinstance(normalizer.observation_space, spaces.Box)


def scales_rewards(normalizer: VecNormalize | None) -> TypeGuard[VecNormalize]:
    return normalizer is not None and normalizer.norm_reward


def reward_scaling(normalizer: VecNormalize | None) -> tuple[float, float]:
    """The factor and the bound that ``normalizer`` now applies to rewards."""
    if not scales_rewards(normalizer):
        return 1.0, math.inf
    return 1 / math.sqrt(normalizer.ret_rms.var + normalizer.epsilon), float(normalizer.clip_reward)


def _suits_kernels(batch: Any, statistics: Any) -> bool:
    if type(batch) is not np.ndarray or batch.dtype not in FLOATS:
        return False
    return batch.shape[1:] == getattr(statistics.mean, "shape", None) == getattr(statistics.var, "shape", None)


def _track(statistics: RunningMeanStd, batch: np.ndarray) -> None:
    """``statistics.update(batch)``, which makes new arrays too."""
    if not _suits_kernels(batch, statistics):
        return statistics.update(batch)
    mean, variance = np.array(statistics.mean, float), np.array(statistics.var, float)
    _mix_in(batch.reshape(len(batch), -1), float(statistics.count), mean.reshape(-1), variance.reshape(-1))
    statistics.mean, statistics.var, statistics.count = mean[()], variance[()], statistics.count + len(batch)


def normalized(normalizer: Any, observations: Any) -> Any:
    """``normalizer.normalize_obs`` for a batch."""
    if not (normalizer.norm_obs and _suits_kernels(observations, statistics := normalizer.obs_rms)):
        return normalizer.normalize_obs(observations)
    result, shape = np.empty(observations.shape, np.float32), (len(observations), -1)
    options = (statistics.mean.ravel(), statistics.var.ravel(), float(normalizer.epsilon), float(normalizer.clip_obs))
    _standardize(observations.reshape(shape), *options, result.reshape(shape))
    return result


def normalized_step(normalizer: Any, observations: np.ndarray, rewards: np.ndarray, dones: Any, infos: Any) -> Any:
    """What ``normalizer.step_wait`` makes of its VecEnv's step."""
    normalizer.old_obs, normalizer.old_reward = observations, rewards
    returns, rewards = np.array(normalizer.returns, float), np.asarray(rewards, float)
    if normalizer.training:
        _add_rewards(returns, float(normalizer.gamma), rewards)
        _track(normalizer.ret_rms, returns)
        if normalizer.norm_obs:
            _track(normalizer.obs_rms, observations)
    _scale_rewards(rewards, *reward_scaling(normalizer), scaled := np.empty(len(rewards), np.float32))
    for i in dones.nonzero()[0].tolist():
        returns[i] = 0
        if "terminal_observation" in infos[i]:
            infos[i]["terminal_observation"] = normalized(normalizer, np.array([infos[i]["terminal_observation"]]))[0]
    normalizer.returns = returns
    return normalized(normalizer, observations), scaled, dones, infos
