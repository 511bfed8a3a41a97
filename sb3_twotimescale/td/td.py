"""Two-timescale policy evaluation: Algorithm 2 of the bilevel paper."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_twotimescale.buffers.replay import Transitions
from sb3_twotimescale.checks import choice, flag
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.core.loop.parts import CannotCompile
from sb3_twotimescale.core.off_policy import PRIORITY_DEFAULTS
from sb3_twotimescale.core.parameters import documented
from sb3_twotimescale.core.target import TargetLearning
from sb3_twotimescale.engines.losses import Loss, penalties
from sb3_twotimescale.engines.recognition import replaces
from sb3_twotimescale.envs.masks import takes_masks
from sb3_twotimescale.envs.normalization import get_statistics
from sb3_twotimescale.envs.observations import as_batch, shifted
from sb3_twotimescale.envs.statistics import convert_observations, fits
from sb3_twotimescale.policies.policies import TwoTimescaleDQNPolicy, action_values
from sb3_twotimescale.schedules import PowerLaw, StepSize
from sb3_twotimescale.settings import DEFAULT, Default, setting


def _state_values(policy: Any, observations: Any) -> list[th.Tensor]:
    return [action_values(policy, observations)[:, 0]]


def _read_actor(name: str, actor: Any) -> Any:
    if not (hasattr(actor, "predict") or callable(actor)):
        raise ValueError(f"`{name}` must be an SB3 model, or a function from observations to actions, not {actor!r}")
    return actor


@documented
class TwoTimescaleTD(TargetLearning):
    """Learns the value of a fixed policy, with a slow target ω that is projected onto a ball::

        δ = V_θ(s) − r − γ V_ω(s′)
        θ ← θ − β δ ∇V_θ(s)        ω ← Π[(1 − α) ω + α θ]

    This is Q-learning with one action, so the network is SB3's Q-network with one output.

    :param actor: the policy to evaluate: an SB3 model, or a function from a batch of observations to a batch of
        actions. It isn't saved; to go on learning, pass it to ``load`` again.
    :param deterministic: evaluate a model's most likely actions instead of its sampled ones.
    :param learning_rate: β, the step size of the value network.
    :param loss: ``"mse"`` for δ²/2, or ``"huber"``, which biases the mean.
    """

    policy_aliases = DQN.policy_aliases
    OWN_POLICY = TwoTimescaleDQNPolicy
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {
        "learning_rate": PowerLaw(3e-3, power=0.6, offset=2e3),
        "tau": PowerLaw(2e-1, power=0.9, offset=2e3),
        "buffer_size": 1_000_000,
        "learning_starts": 100,
        "batch_size": 64,
        "train_freq": 1,
        "gradient_steps": 1,
        "n_steps": 1,
        "max_grad_norm": None,
        "projection_radius": "auto",
        **PRIORITY_DEFAULTS,
        "scale_observations": True,
        "scale_values": True,
        "layer_norm": True,
        "predict_with": "auto",
    }
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "scale_values": False,
        "layer_norm": False,
        "learning_rate": PowerLaw(1e-4, power=0.6, offset=2e5),
        "tau": PowerLaw(1e-2, power=0.9, offset=2e5),
        "buffer_size": 100_000,
        "batch_size": 32,
        "train_freq": 4,
    }
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {
            "learning_rate": PowerLaw(1e-2, power=0.6, offset=1e4),
            "policy_kwargs": {"optimizer_class": th.optim.SGD},
        },
    }

    actor: Any = setting(_read_actor, optional=True)
    deterministic: bool = setting(flag)
    loss: str = setting(choice, ("huber", "mse"))

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        actor: BaseAlgorithm | Callable[[Any], Any] | None = None,
        learning_rate: StepSize | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: StepSize | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        max_grad_norm: float | Default | None = DEFAULT,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        preset: str | None = None,
        prioritized_replay: bool | None = None,
        priority_exponent: float | None = None,
        importance_sampling_exponent: float | None = None,
        deterministic: bool = False,
        loss: str = "mse",
        projection_radius: float | str | Default | None = DEFAULT,
        scale_observations: bool | None = None,
        scale_values: bool | None = None,
        layer_norm: bool | None = None,
        predict_with: str | None = None,
        engine: str = "auto",
    ) -> None:
        if _init_setup_model and (env is None or hasattr(env, "to_env")):
            raise ValueError(
                "TwoTimescaleTD learns from the steps of an env, so `env` must be a Gymnasium env, its id or a VecEnv. "
                "For a FiniteMDP, pass `mdp.to_env()`, or use `sb3_twotimescale.tabular.TabularTD`, "
                "which also learns from logged transitions."
            )
        self._construct(locals())
        if _init_setup_model:
            self._require_actor()

    def compute_loss(self, batch: Transitions) -> Loss | th.Tensor:
        """The mean of δ²/2, or of Huber's loss.

        :param batch: transitions whose dones, rewards and discounts (γⁿ) have the shape (batch, 1)
        """
        with th.no_grad():
            targets = batch.rewards + (1 - batch.dones) * batch.discounts * self.value_net_target(
                batch.next_observations
            )
        errors = self.standardized(self.value_net(batch.observations) - targets)
        return Loss(self.average(penalties(errors, self.loss), batch), targets=targets, priorities=errors)

    def _stock_options(self) -> dict[str, Any]:
        return {"support_multi_env": True, "sde_support": False}

    def _stored_action_space(self) -> spaces.Space:
        return spaces.Discrete(1)

    def _build_policy(self) -> Any:
        return self.policy_class(self.observation_space, spaces.Discrete(1), self.lr_schedule, **self.policy_kwargs)

    def _create_aliases(self) -> None:
        self.value_net, self.value_net_target = self._networks()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "actor", "value_net", "value_net_target"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _acting_runner(self) -> Any:
        return self._current_engine().function(_state_values, 1)

    def _collecting_function(self) -> Any:
        assert self.env is not None
        return self._predicting_function(self.env, self.deterministic)

    def _predicting_function(self, env: VecEnv, deterministic: bool) -> Any:
        if not isinstance(self.actor, TwoTimescaleAlgorithm) or replaces(self, TwoTimescaleTD, "predict"):
            raise CannotCompile("`actor` is not one of our models")
        if self._get_actor_normalizer() is not self._vec_normalize_env:
            raise CannotCompile("`actor` takes observations that are normalised in another way")
        if takes_masks(self):
            raise CannotCompile("`actor` takes action masks")
        return self.actor._predicting_function(env, deterministic)

    def _acting_model(self) -> TwoTimescaleAlgorithm:
        return self.actor._acting_model()

    def _finish_actions(self, actions: np.ndarray, action_noise: Any) -> tuple[np.ndarray, np.ndarray]:
        return self._acting_model()._to_env(actions), np.zeros(len(actions), np.int64)

    def _require_actor(self) -> Any:
        if self.actor is None:
            raise ValueError("`actor` is missing: pass the policy to evaluate, to the constructor or to `load`")
        for name in ("observation_space", "action_space"):
            own, other = getattr(self, name), getattr(self.actor, name, None)
            if other is not None and (other.shape, getattr(other, "n", 0)) != (own.shape, getattr(own, "n", 0)):
                raise ValueError(f"`actor` has the {name} {other}, but the env has {own}")
        return self.actor

    def _get_actor_normalizer(self) -> VecNormalize | None:
        """The ``VecNormalize`` whose output the actor was trained on. Where that is unknown, it is this model's."""
        if isinstance(self.actor, BaseAlgorithm):
            normalizer = self.actor.get_vec_normalize_env()
            records_normalizer = isinstance(self.actor, TwoTimescaleAlgorithm) and self.actor._choices.given is not None
            if normalizer is not None or records_normalizer:
                return normalizer
        return self._vec_normalize_env

    def _convert_for_actor(self, observations: Any) -> Any:
        source, target = self._vec_normalize_env, self._get_actor_normalizer()
        if source is not target:
            if not all(fits(get_statistics(normalizer), self.observation_space) for normalizer in (source, target)):
                raise ValueError(
                    "A VecNormalize lies under a wrapper that reshapes observations, such as VecFrameStack, so they "
                    "can't be converted for `actor`. Pass `actor.get_env()` as the env."
                )
            observations = observations if isinstance(observations, dict) else np.asarray(observations)
        return convert_observations(observations, source, target)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._require_actor()
        return super()._setup_learn(*args, **kwargs)

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        """The actor's actions, from the first step on. The buffer keeps none."""
        actor = self.actor
        observations = self._convert_for_actor(shifted(self._last_obs, self._observation_start, 1))
        options: dict[str, Any] = {"deterministic": self.deterministic}
        if takes_masks(actor):
            options["action_masks"] = get_action_masks(self.env)  # type: ignore[arg-type]
        if isinstance(
            actor, TwoTimescaleAlgorithm
        ):  # its draws become ours, so that our seed and checkpoints cover them
            own, actor._predict_stream = actor._predict_stream, self._stream
            try:
                actions = actor.predict(observations, **options)[0]
            finally:
                actor._predict_stream = own
        elif hasattr(actor, "predict"):
            actions = actor.predict(observations, **options)[0]
        else:
            actions = np.asarray(actor(observations), self.action_space.dtype)
        shape = (n_envs, *(self.action_space.shape or ()))
        if actions.size != math.prod(shape):
            raise ValueError(f"`actor` must return one action for each env, of shape {shape}, not {actions.shape}")
        return actions.reshape(shape), np.zeros(n_envs, np.int64)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """The actor's action, so that evaluation callbacks work.

        :param observation: one observation or a batch
        :param state: for a recurrent actor; None by default
        :param episode_start: likewise
        :param deterministic: take a model's most likely action; False by default
        :param action_masks: for an actor that takes them; None by default
        """
        actor = self._require_actor()
        if hasattr(actor, "predict"):
            masks = {} if action_masks is None else {"action_masks": action_masks}
            return actor.predict(self._convert_for_actor(observation), state, episode_start, deterministic, **masks)
        observations, is_batch = self._batch(observation)
        actions = np.asarray(actor(observations), self.action_space.dtype).reshape(-1, *(self.action_space.shape or ()))
        return actions if is_batch else actions[0, ...], state

    def _batch(self, observation: Any) -> tuple[Any, bool]:
        return as_batch(observation, self.observation_space) or self._batch_by_policy(observation)

    def predict_value(self, observation: Any) -> np.ndarray:
        """The value of one observation (shape ``()``) or of each of a batch (shape ``(n,)``).

        Under ``VecNormalize``, observations and values are in its normalised units.

        :param observation: one observation or a batch, which must be finite
        """
        observations, is_batch = self._batch(observation)
        observations = shifted(observations, self._observation_start, -1)
        (values,) = self._current_engine().evaluate(_state_values, observations, self._predict_stream)
        return values if is_batch else values[0, ...]
