"""A model's actions outside training."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.checks import NON_FINITE_OBSERVATION
from sb3_twotimescale.core.loop.parts import CannotCompile, require_fused
from sb3_twotimescale.engines.engine import Engine, PolicyFunction
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.recognition import library_base, predicts_itself, replaces
from sb3_twotimescale.engines.trees import leaves, map_leaves
from sb3_twotimescale.envs.finite import magnitude
from sb3_twotimescale.envs.observations import as_batch, shifted
from sb3_twotimescale.policies.policies import policy_actions


def sampled_actions(policy: Any, observations: Any, *masks: th.Tensor) -> list[th.Tensor]:
    return [policy_actions(policy, observations, False, *masks)]


def likeliest_actions(policy: Any, observations: Any, *masks: th.Tensor) -> list[th.Tensor]:
    return [policy_actions(policy, observations, True, *masks)]


class Predictor(BaseAlgorithm):
    policy: Any
    use_masking: bool = False
    _masks: Any = None  # with `use_masking`, what checks them
    _policy_predicts_itself = False
    _predict_stream: Stream
    _observation_start: Any
    _action_start: Any

    def _current_engine(self) -> Engine:
        raise NotImplementedError

    def _ask_policy(self, *arguments: Any, **masks: Any) -> Any:
        return self.policy.predict(*arguments, **masks)

    def _chooser(self, deterministic: bool) -> PolicyFunction:
        return likeliest_actions if deterministic else sampled_actions

    @property
    def _mask_size(self) -> int:
        return self._masks.size if self.use_masking else 0

    def _acting_model(self) -> "Predictor":
        """The model whose policy chooses the actions."""
        return self

    def _predicting_function(self, env: VecEnv, deterministic: bool) -> Any:
        """The program that does what ``predict`` would for the observations of ``env``, but for clipping."""
        engine = self._current_engine()
        own = replaces(self, library_base(type(self)), "predict") or self._policy_predicts_itself
        shapes = [(x.observation_space.shape, x.action_space.shape) for x in (self, env)]
        starts = self._observation_start is not None or self._action_start is not None
        if own or starts or shapes[0] != shapes[1]:
            raise CannotCompile("`predict` does more than ask the policy")
        return require_fused(engine.function(self._chooser(deterministic), env.num_envs, self._mask_size))

    def _to_env(self, actions: np.ndarray) -> np.ndarray:
        """The policy's actions as the env takes them."""
        space: Any = self.action_space
        if not hasattr(space, "low"):  # quicker than `isinstance` on an abstract class
            return shifted(actions, self._action_start, 1)
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, space.low), space.high)

    def _batch_by_policy(self, observation: Any) -> tuple[Any, bool]:
        """Like ``as_batch``, but this transposes images, and says what is wrong with any other shape."""
        tensors, is_batch = self.policy.obs_to_tensor(observation)
        return map_leaves(lambda tensor: tensor.numpy(force=True), tensors), is_batch

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The action for an observation, or one for each of a batch, and the unchanged ``state``.

        Random choices come from a stream of their own, so predicting never changes what a model learns.

        :param observation: one observation or a batch, which must be finite
        :param state: for recurrent policies; None by default
        :param episode_start: likewise
        :param deterministic: take the most likely action instead of sampling; False by default
        :param action_masks: with ``use_masking``, the legal actions for each observation; otherwise None, the default
        """
        engine, stream = self._current_engine(), self._predict_stream
        if self._observation_start is not None:
            observation = shifted(observation, self._observation_start, -1)
        batch = None if self._policy_predicts_itself else as_batch(observation, self.observation_space)
        masks = {}
        if self.use_masking:
            known = batch or self._batch_by_policy(observation)
            masks["action_masks"] = self._masks.for_predict(action_masks, len(leaves(known[0])[0]))
            batch = None if predicts_itself(self.policy, "predict") else known
        elif action_masks is not None:
            raise ValueError("`action_masks` is only for a model that was built with `use_masking=True`")
        if batch is None:
            with engine.mode(training=False), stream.active(self.device, torch_only=True):
                if not isinstance(observation, tuple) and magnitude(observation) == math.inf:
                    raise ValueError(NON_FINITE_OBSERVATION)
                actions, state = self._ask_policy(observation, state, episode_start, deterministic, **masks)
            return shifted(actions, self._action_start, 1), state
        actions = self._to_env(engine.evaluate(self._chooser(deterministic), batch[0], stream, *masks.values())[0])
        return actions if batch[1] else actions[0, ...], state
