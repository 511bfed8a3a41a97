"""ε-greedy exploration for the Q-learning algorithms."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.checks import flag, integer, number
from sb3_twotimescale.core.construction import preset_defaults
from sb3_twotimescale.core.loop.parts import CannotCompile
from sb3_twotimescale.core.plan import Plan
from sb3_twotimescale.core.predicting import sampled_actions
from sb3_twotimescale.core.target import TargetLearning
from sb3_twotimescale.engines.engine import PolicyFunction
from sb3_twotimescale.envs.observations import shifted
from sb3_twotimescale.loops.exploration import explore
from sb3_twotimescale.loops.off_policy import Exploration
from sb3_twotimescale.policies.policies import TargetAnswers, action_values, only_legal
from sb3_twotimescale.settings import setting

# What the preset "sb3" makes of the settings that SB3's Q-learning lacks.
STOCK_Q_LEARNING = {"double_q": False, "exploration_steps": None, "projection_radius": None}
STOCK_EXPLORATION = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps")
NO_MASKS = np.zeros((0, 0), bool)


def fast_actions(policy: Any, observations: Any, *masks: th.Tensor) -> list[th.Tensor]:
    """θ's greedy actions, whichever network the policy answers with."""
    if masks:
        return [only_legal(action_values(policy, observations, fast=True), *masks).argmax(1)]
    if isinstance(policy, TargetAnswers):
        return [getattr(policy, policy.NETWORK)._predict(observations)]
    return sampled_actions(policy, observations)


class QLearning(TargetLearning):
    """Acts greedily on θ, except for a share ε of the steps."""

    double_q: bool = setting(flag)
    exploration_fraction: float = setting(number, 0)
    exploration_initial_eps: float = setting(number, 0, 1)
    exploration_final_eps: float = setting(number, 0, 1)
    exploration_steps: int | None = setting(integer, 0, optional=True)
    exploration_hold: int = setting(integer, 1, 10**6)
    hold_throughout: bool = setting(flag)
    cut_returns: bool = setting(flag)
    use_masking: bool = setting(flag, fixed=True)
    exploration_rate: float

    _collecting = False

    def among_legal(self, next_values: th.Tensor, batch: Any) -> th.Tensor:
        """With ``use_masking``, the values with −∞ for each illegal action. Without it, the values as they are.

        :param next_values: of the actions in the batch's next states, in shape (batch, actions)
        :param batch: the argument of ``compute_loss``
        """
        return only_legal(next_values, batch.next_action_masks) if self.use_masking else next_values

    def _wants_stock_exploration(self, given: dict[str, Any]) -> bool:
        asked = any(given.get(name) is not None for name in STOCK_EXPLORATION)
        if given.get("exploration_fraction") is not None and given.get("exploration_steps") is not None:
            raise ValueError("Give `exploration_fraction` or `exploration_steps`, not both")
        return asked and given.get("exploration_steps") is None

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        stock = {name: value for name, value in preset_defaults(type(self), "sb3").items() if "exploration" in name}
        defaults = stock | super()._defaults(given)
        if self._wants_stock_exploration(given):
            defaults |= stock | {"exploration_hold": 1}
        return defaults

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        return settings if self.exploration_steps is None else settings | {"exploration_fraction": None}

    def _check_assignment(self, name: str) -> None:
        super()._check_assignment(name)
        if name == "exploration_fraction" and self.exploration_steps is not None:
            raise ValueError(
                f"`exploration_fraction` has no effect while `exploration_steps` is {self.exploration_steps}. "
                "Assign `exploration_steps = None` first."
            )

    def _after_load(self, changed: dict[str, Any]) -> None:
        super()._after_load(changed)
        if self._wants_stock_exploration(changed):
            self.exploration_steps, self.exploration_hold = None, changed.get("exploration_hold", 1)
        if any(name.startswith("exploration_") for name in changed) and "exploration_rate" not in changed:
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)

    def exploration_schedule(self, progress_remaining: float) -> float:
        """ε falls in a straight line: over ``exploration_steps``, or else over ``exploration_fraction`` of the run.

        :param progress_remaining: from 1 at the start of ``learn`` to 0 at its end
        """
        return self._epsilon(progress_remaining, self._run.n_explored)

    def _epsilon(self, progress_remaining: Any, n_explored: Any) -> Any:
        """ε for numbers or for arrays."""
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        if self._skips_exploration_decay():
            first = last
        if self.exploration_steps is None:
            done, length = 1 - progress_remaining, self.exploration_fraction
        else:
            done, length = n_explored, self.exploration_steps
        if isinstance(done, np.ndarray):
            return np.where(done >= length, last, first + done * (last - first) / (length or 1))
        return last if done >= length else first + done * (last - first) / length

    def _skips_exploration_decay(self) -> bool:
        """Whether ε starts at its final value, because the weights are trained and the user has chosen no decay."""
        decay_settings = ("exploration_steps", "exploration_fraction", "exploration_initial_eps")
        return self._run.has_given_weights and not self._is_given(*decay_settings)

    def _get_prediction_epsilon(self) -> float:
        """SB3's ε has reached its final value when ``learn`` returns. Ours may still be decaying, for a later call."""
        rate = self.exploration_rate
        is_decaying = rate > self.exploration_final_eps and self.exploration_steps and self._run.n_explored
        if is_decaying and self._plan is None and rate == self.exploration_schedule(self._current_progress_remaining):
            return self.exploration_final_eps
        return rate

    def _on_weights_given(self) -> None:
        had_given_weights = self._run.has_given_weights
        super()._on_weights_given()
        if self._skips_exploration_decay() and not had_given_weights:
            self.exploration_rate = min(self.exploration_rate, self.exploration_final_eps)

    def _longest_hold(self, epsilon: Any) -> Any:
        return 1 + (self.hold_throughout | (epsilon > self.exploration_final_eps)) * (self.exploration_hold - 1)

    def _predicting_function(self, env: VecEnv, deterministic: bool) -> Any:
        if not deterministic:
            raise CannotCompile("`predict` explores")
        return super()._predicting_function(env, deterministic)

    def _compiled_exploration(self, steps: int) -> Exploration:
        taken = self.n_envs * np.arange(steps)
        progress = 1 - (self.num_timesteps + taken) / (self._total_timesteps or 1)
        epsilons = self._epsilon(progress, self._run.n_explored + taken)
        epsilons[:1] = self.exploration_rate
        epsilons[self.num_timesteps + taken < self._get_warmup_end(self.learning_starts)] = 1.0
        n_actions = int(self.action_space.n)  # type: ignore[attr-defined]
        shared = super()._compiled_exploration(steps)._replace(holds_for_any_rewards=self.hold_throughout)
        return shared._replace(epsilons=epsilons, longest=self._longest_hold(epsilons), n_actions=n_actions)

    def _count_steps(self, steps: int) -> None:
        super()._count_steps(steps)
        self._explore_further(steps)

    def _on_step(self) -> None:
        super()._on_step()
        self._explore_further(1)

    def _explore_further(self, steps: int) -> None:
        self._run.n_explored += steps * self.n_envs
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        if (self._plan is None or self._plan.watched) and hasattr(self, "_logger"):
            self._logger.record("rollout/exploration_rate", self.exploration_rate)

    def _record_metrics(self) -> None:
        super()._record_metrics()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
        """Each env's action, as the env counts it and as the buffer does."""
        plan = self._plan or Plan(self, None)
        warming_up = self.num_timesteps < self._get_warmup_end(learning_starts)
        if plan.stale:
            plan.refresh()
        masks = plan.masks(self.env)
        if plan.predicts_itself and not warming_up:
            return self._sample_through_predict(**dict.fromkeys(["action_masks"] * len(masks), *masks))
        (actions,) = plan.evaluate(fast_actions, self._last_obs, n_envs, *masks)
        epsilon, n_actions = 1.0 if warming_up else self.exploration_rate, int(self.action_space.n)  # type: ignore[attr-defined]
        least, largest = self._run.reward_span.tolist()  # once they differ, they tell single actions apart
        longest = self._longest_hold(epsilon) if self.hold_throughout or not least < largest else 1
        options = (float(epsilon), longest, n_actions, self._run.held)
        explore(self._stream.handle, *options, actions, masks[0] if masks else NO_MASKS)
        self._cut_returns()
        return self._finish_actions(actions, None)

    def _sample_through_predict(self, **masks: Any) -> tuple[Any, Any]:
        """As SB3 does it. θ acts in training, so ``predict`` must ask that for once."""
        self._collecting = True
        try:
            actions = self.predict(shifted(self._last_obs, self._observation_start, 1), deterministic=False, **masks)[0]
        finally:
            self._collecting = False
        return actions, shifted(actions, self._action_start, -1)

    def _chooser(self, deterministic: bool) -> PolicyFunction:
        return fast_actions if self._collecting else super()._chooser(deterministic)

    def _ask_policy(self, *arguments: Any, **masks: Any) -> Any:
        if not (self._collecting and getattr(self.policy, "uses_target", False)):
            return super()._ask_policy(*arguments, **masks)
        try:
            self.policy.uses_target = False
            return super()._ask_policy(*arguments, **masks)
        finally:
            self.policy.uses_target = True

    def _acting_runner(self) -> Any:
        return self._current_engine().function(fast_actions, self.n_envs, self._mask_size)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """The greedy action or, unless ``deterministic``, a random one with probability ``exploration_rate``.

        Outside ``learn``, a decay over ``exploration_steps`` counts as finished.

        :param observation: one observation or a batch, which must be finite
        :param state: for recurrent policies; None by default
        :param episode_start: likewise
        :param deterministic: never explore; False by default
        :param action_masks: with ``use_masking``, the legal actions for each observation; otherwise None, the default
        """
        actions, state = super().predict(observation, state, episode_start, deterministic, action_masks)
        if not deterministic:
            space: Any = self.action_space
            rng = self._predict_stream.rng
            chosen = rng.random(actions.shape or None) < self._get_prediction_epsilon()
            if count := np.count_nonzero(chosen) if actions.shape else int(chosen):
                actions = np.array(actions)
                if action_masks is None:
                    choices = rng.integers(space.n, size=count)
                else:
                    legal = np.reshape(action_masks, (-1, space.n))[np.ravel(chosen)]
                    choices = (legal * (1 + rng.random(legal.shape))).argmax(1)
                actions[chosen] = space.start + choices
        return actions, state
