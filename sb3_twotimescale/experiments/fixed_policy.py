"""Adapt a policy function or a trained model to the interface of SB3's ``evaluate_policy``."""

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale.checks import refuse_unknown
from sb3_twotimescale.envs.masks import takes_masks
from sb3_twotimescale.experiments.custom_arms import get_policy_parameters
from sb3_twotimescale.experiments.runs import ArmCode, Run


def _get_normalizer(policy: ArmCode) -> VecNormalize | None:
    """Return the ``VecNormalize`` that a model was trained with, and ``None`` for any other policy."""
    if not isinstance(policy, BaseAlgorithm):
        return None
    normalizer = policy.get_vec_normalize_env()
    # SB3's on-policy algorithms set `_last_original_obs` only under a VecNormalize, and save it.
    if normalizer is None and isinstance(policy, OnPolicyAlgorithm) and policy._last_original_obs is not None:
        raise ValueError(
            f"This {type(policy).__name__} was trained under a VecNormalize, and was loaded without its statistics. "
            "Load it with `env=VecNormalize.load(statistics_path, venv)`."
        )
    return normalizer


class FixedPolicy:
    """Calls ``run.code.predict`` on a batch of observations, or the function ``run.code`` on each observation.

    A model receives observations normalized by its ``VecNormalize``, and the env's action masks if it uses masking.

    :param run: a run whose ``code`` is a policy
    :param action_space: the env's action space
    """

    def __init__(self, run: Run, action_space: spaces.Space) -> None:
        assert run.code is not None
        self.policy = run.code
        self.action_space = action_space
        self.normalizer = _get_normalizer(self.policy)
        #: ``evaluate_policy`` passes ``action_masks`` to ``predict`` if this is true.
        self.use_masking = takes_masks(self.policy) or isinstance(self.policy, MaskableActorCriticPolicy)
        parameters = get_policy_parameters(self.policy)
        refuse_unknown(run.settings, [*parameters, "env_kwargs"])
        #: The keyword arguments of the function, including defaults.
        self.settings = {name: run.settings.get(name, parameter.default) for name, parameter in parameters.items()}
        for name, parameter in parameters.items():
            if self.settings[name] is parameter.empty:
                raise ValueError(f"The policy's parameter `{name}` has no default. Specify it under `settings`.")

    def predict(
        self,
        observations: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        **kwargs: object,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the actions for a batch of observations, and the next state of a recurrent policy."""
        if self.normalizer is not None:
            observations = self.normalizer.normalize_obs(observations)
        if hasattr(self.policy, "predict"):
            return self.policy.predict(observations, state=state, **kwargs)
        actions = []
        for observation in _split_batch(observations):
            action = self.policy(observation, **self.settings)
            actions.append(self._validate_action(action))
        return np.array(actions), None

    def _validate_action(self, action: object) -> np.ndarray:
        """Clip a continuous action as SB3's ``predict`` does. Any other action must be in the action space."""
        space = self.action_space
        shape = space.shape or ()
        values = np.asarray(action)
        is_numeric = values.dtype.kind in "biuf"
        if is_numeric and values.size == np.prod(shape) and not np.isnan(values).any():
            values = values.reshape(shape)
            if isinstance(space, spaces.Box):
                return values.clip(space.low, space.high).astype(space.dtype)
            converted = values.astype(space.dtype)
            if (converted == values).all() and space.contains(converted):
                return converted
        raise ValueError(f"The policy returned {action!r}, which is not an action in {space}.")


def _split_batch(observations: np.ndarray | dict[str, np.ndarray]) -> list[np.ndarray | dict[str, np.ndarray]]:
    """Return the observation of each env."""
    if not isinstance(observations, dict):
        return list(observations)
    values_by_env = zip(*observations.values(), strict=True)
    return [dict(zip(observations, values, strict=True)) for values in values_by_env]
