"""Collecting transitions into a replay buffer, and learning from its samples."""

import math
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_twotimescale.buffers.building import (
    choose_buffer,
    end_trajectories,
    open_replay,
    require_fitting,
    set_return_length,
    stacked_frames,
    transition_bytes,
)
from sb3_twotimescale.buffers.extended import EXPONENTS
from sb3_twotimescale.buffers.replay import Replay, blank_transitions
from sb3_twotimescale.checks import flag, integer, number
from sb3_twotimescale.compiled.spaces import NEXT_MASKS
from sb3_twotimescale.core import gsde
from sb3_twotimescale.core.action_noise import restart_noise
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.core.construction import has_images
from sb3_twotimescale.core.loop.off_policy import OffPolicyLoop
from sb3_twotimescale.core.loop.parts import require_fused
from sb3_twotimescale.core.plan import Plan
from sb3_twotimescale.core.predicting import sampled_actions
from sb3_twotimescale.core.steps import take_step
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.phases import Report
from sb3_twotimescale.envs.observations import copy_observations, shifted
from sb3_twotimescale.loops.exploration import cut_returns, let_go, widen_span
from sb3_twotimescale.loops.off_policy import NO_TARGET, Exploration, Target
from sb3_twotimescale.settings import read_any, read_mapping, read_train_freq, setting

DEFAULT_BUFFER_BYTES = 8e9  # a default `buffer_size` shrinks to fit this
QUIET_STEPS = 10_000  # log after this many steps of each env without the end of an episode
BUFFER_SETTINGS = ("buffer_size", "optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs")
PRIORITY_DEFAULTS = {"prioritized_replay": False, **EXPONENTS}


def update_rhythm(steps_per_update: int, n_envs: int) -> dict[str, int]:
    """The settings that make as many updates for each env step, however many envs there are."""
    divisor = math.gcd(steps_per_update, n_envs)
    return {"train_freq": steps_per_update // divisor, "gradient_steps": n_envs // divisor}


class LazyBuffer:
    """Builds ``replay_buffer`` at its first use, so that a model loaded to predict never allocates one."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None or not hasattr(model, "observation_space"):
            return None
        kind, options = choose_buffer(model)
        if options.get("env", model) is None:  # HER needs one
            return None
        spaces = (model.observation_space, model._stored_action_space())
        options |= {
            "device": model.device,
            "n_envs": model.n_envs,
            "optimize_memory_usage": model.optimize_memory_usage,
        }
        model.replay_buffer = kind(model.buffer_size, *spaces, **options)
        return model.replay_buffer


class OffPolicy(TwoTimescaleAlgorithm, OffPolicyAlgorithm):
    """SB3's off-policy loop with the same hooks and callback events, at a fraction of the cost a step."""

    BUFFER = "replay_buffer"
    LOG_INTERVAL = 4

    buffer_size: int = setting(integer, 1)
    learning_starts: int = setting(integer, 0)
    batch_size: int = setting(integer, 1, 2**24)
    train_freq: Any = setting(read_train_freq)
    gradient_steps: int = setting(integer, -1)
    n_steps: int = setting(integer, 1)
    optimize_memory_usage: bool = setting(flag)
    replay_buffer_class: Any = setting(read_any)
    replay_buffer_kwargs: dict[str, Any] = setting(read_mapping)
    prioritized_replay: bool = setting(flag, fixed=True)
    priority_exponent: float = setting(number, 0, 1)
    importance_sampling_exponent: float = setting(number, 0, 1)
    cut_returns: bool = False
    replay_buffer: Any = LazyBuffer()

    def average(self, losses: th.Tensor, batch: Any) -> th.Tensor:
        """The mean of the samples' losses. With ``prioritized_replay``, each counts with its importance weight.

        :param losses: of shape (batch, any size)
        :param batch: the argument of ``compute_loss``
        """
        return (losses * batch.weights).mean() if self.prioritized_replay else losses.mean()

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults, env = super()._defaults(given), given["env"]
        is_dict = env is not None and isinstance(env.observation_space, spaces.Dict)
        if is_dict or "replay_buffer_class" in given or given["optimize_memory_usage"]:
            defaults["n_steps"] = 1
        if env is not None and given.get("preset") != "sb3":
            frames = 1 if "replay_buffer_class" in given else stacked_frames(env)
            fitting = DEFAULT_BUFFER_BYTES / transition_bytes(env.observation_space, 1 / frames if frames > 1 else 2)
            defaults["buffer_size"] = max(min(defaults["buffer_size"], int(fitting)), 1)
            if defaults.get("exploration_steps") and not has_images(env.observation_space):
                # Envs share the steps, and each needs time to explore a whole episode.
                defaults["exploration_steps"] = round(defaults["exploration_steps"] * env.num_envs ** (1 / 3))
            if "train_freq" not in given:
                self._choices.steps_per_update = None if "gradient_steps" in given else defaults["train_freq"]
                defaults |= update_rhythm(defaults["train_freq"], env.num_envs)
        return defaults

    def _after_load(self, changed: dict[str, Any]) -> None:
        if "train_freq" in changed or "gradient_steps" in changed:
            self._choices.steps_per_update = None
        if (every := self._choices.steps_per_update) is not None:
            vars(self).update(update_rhythm(every, self.n_envs))
            vars(self)["train_freq"] = read_train_freq("train_freq", self.train_freq)

    def _on_setting(self, name: str) -> None:
        super()._on_setting(name)
        if name in self._choices.file_settings:
            self._choices.file_settings.remove(name)
        if name in ("train_freq", "gradient_steps") and "policy" in vars(self):
            self._choices.steps_per_update = None
        self._tell_buffer(name)

    def _check_assignment(self, name: str) -> None:
        if name == "n_steps" and self.replay_buffer_class is not None:
            raise ValueError("`n_steps` has no effect with a `replay_buffer_class`. Set it on `replay_buffer`.")
        super()._check_assignment(name)
        if name in BUFFER_SETTINGS:
            if (buffer := vars(self).get("replay_buffer")) is not None and buffer.size():
                raise ValueError(
                    f"`{name}` can't change while the replay buffer has transitions. To discard them, assign "
                    "`replay_buffer = None` first."
                )
            choose_buffer(self)
            vars(self).pop("replay_buffer", None)

    def _tell_buffer(self, name: str) -> None:
        buffer = vars(self).get("replay_buffer")
        if name in ("gamma", "n_steps") and buffer is not None and self.replay_buffer_class is None:
            set_return_length(buffer, self.n_steps, self.gamma)
        elif name in EXPONENTS and hasattr(buffer, name):
            setattr(buffer, name, getattr(self, name))

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        if isinstance(buffer := vars(self).get("replay_buffer"), ReplayBuffer):  # the user may have replaced it
            settings["n_steps"] = getattr(buffer, "n_steps", 1)
            if buffer.buffer_size != max(self.buffer_size // self.n_envs, 1):
                settings["buffer_size"] = buffer.buffer_size * self.n_envs
        return settings

    def _get_replay_normalizer(self) -> VecNormalize | None:
        """The ``VecNormalize`` that is applied to samples.

        If an outer wrapper reshapes its output, as ``VecFrameStack`` does, the buffer stores normalised data instead.
        """
        normalizer = self._vec_normalize_env
        if normalizer is None or self.env is None or normalizer.observation_space is self.env.observation_space:
            return normalizer
        return (
            normalizer if get_obs_shape(normalizer.observation_space) == get_obs_shape(self.observation_space) else None
        )

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_steps > 1 and self.replay_buffer_class is not None:
            if self.replay_buffer_kwargs.get("n_steps") != self.n_steps:
                warnings.warn(
                    f"`n_steps={self.n_steps}` has no effect with a `replay_buffer_class`. "
                    "Pass it in `replay_buffer_kwargs` if that class takes it.",
                    stacklevel=2,
                )
        elif self.n_steps > 1 and isinstance(self.observation_space, spaces.Dict):
            raise ValueError("`n_steps` must be 1 with Dict observations, since SB3 has no n-step buffer for them")
        elif self.n_steps > 1 and self.optimize_memory_usage:
            raise ValueError("`n_steps` must be 1 with `optimize_memory_usage`")
        if self.train_freq.unit is TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("`train_freq` can count episodes only with a single env")

    def _setup_model(self) -> None:
        super()._setup_model()
        if vars(self).get("replay_buffer") is None:
            vars(self).pop("replay_buffer", None)

    def _checkpoint_extras(self) -> dict[str, Any]:
        extras = super()._checkpoint_extras()
        buffer = vars(self).get("replay_buffer")
        if buffer is not None and type(buffer) is not choose_buffer(self)[0]:  # it was loaded or assigned
            extras["replay_buffer_class"] = type(buffer)
        return extras

    def _stored_action_space(self) -> spaces.Space:
        return self.action_space

    def _open_buffer(self, buffer: Any, fingerprint: Fingerprint) -> Replay:
        require_fitting(buffer, self)
        buffer.device = self.device
        return open_replay(buffer, self._get_replay_normalizer(), self._stream, fingerprint)

    def _blank_batch(self) -> Any:
        extras = (self._mask_size, self.prioritized_replay)
        return blank_transitions(self.observation_space, self._stored_action_space(), self.batch_size, *extras)

    def _acting_runner(self) -> Any:
        return self._current_engine().function(sampled_actions, self.n_envs)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a buffer from ``save_replay_buffer``. This unpickles the file, which can run any code.

        :param path: a file that a model with as many envs has written
        :param truncate_last_traj: treat the buffer's running episodes as cut off; True by default
        """
        before = vars(self).get("replay_buffer")
        super().load_replay_buffer(path, truncate_last_traj)
        try:
            require_fitting(self.replay_buffer, self)
        except ValueError:
            self.replay_buffer = before
            raise
        self._run.replay_is_foreign, self._run.warm_at = truncate_last_traj, 0
        for name in ("gamma", "n_steps", *EXPONENTS):
            self._tell_buffer(name)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if vars(self).get("replay_buffer", self) is None:
            del self.replay_buffer
        result, run = super()._setup_learn(*args, **kwargs), self._run
        if run.replay_is_foreign:
            end_trajectories(self.replay_buffer)
        run.replay_is_foreign, run.quiet_since = False, self.num_timesteps
        # A loaded model has taken its `learning_starts` steps, but may have none of them in its buffer.
        if self.num_timesteps == 0:
            run.warm_at = 0
        elif self.replay_buffer.size() == 0:
            run.warm_at = self.num_timesteps + self.learning_starts
        return result

    def _begin_episodes(self, observations: Any) -> None:
        super()._begin_episodes(observations)
        end_trajectories(self.replay_buffer)
        self._run.held = np.zeros((self.n_envs, 3), np.int64)

    def _on_weights_given(self) -> None:
        if not self._run.has_given_weights and self.preset != "sb3" and self._has_trained_weights():
            self._run.has_given_weights = True

    def _is_given(self, *names: str) -> bool:
        """Whether the user has chosen one of these settings, as opposed to a default or a stock model's file."""
        given = set(self._choices.given or ()) - set(self._choices.file_settings)
        return not given.isdisjoint(names)

    def _get_warmup_end(self, learning_starts: int) -> int:
        """The timestep until which actions are uniformly random. A trained policy acts from the first step."""
        is_trained = self._run.has_given_weights or self._run.n_gradient_steps > 0
        return 0 if is_trained and self.preset != "sb3" else learning_starts

    def _cuts_returns(self) -> bool:
        buffer = self.replay_buffer
        return bool(self.cut_returns and getattr(buffer, "n_steps", 1) > 1 and buffer.handle_timeout_termination)

    def _cut_returns(self) -> None:
        """End the n-step returns of the envs that are about to take a random action."""
        if self._cuts_returns() and self.replay_buffer.size():
            buffer, held = self.replay_buffer, self._run.held
            shape = (buffer.buffer_size, len(held))
            if not (buffer.dones.shape == buffer.timeouts.shape == shape and 0 <= buffer.pos < shape[0]):
                raise ValueError(f"The replay buffer's `dones`, `timeouts` or `pos` don't fit its shape, {shape}")
            cut_returns(held, buffer.dones, buffer.timeouts, buffer.pos - 1)

    def _finish_actions(self, actions: np.ndarray, action_noise: Any) -> tuple[np.ndarray, np.ndarray]:
        """The chosen actions as the envs take them, and as the buffer does."""
        return self._to_env(actions), actions

    def _track_buffer(self) -> None:
        if self._tracks:
            self._run_phases(self._tracking, self._plan.buffer(self.replay_buffer).sample(self.batch_size, self.gamma))

    def _delay(self) -> tuple[int, int]:
        """One update in how many is due, and the next one's number: −1 if each round numbers its own from 0."""
        return 1, 0

    def _learn_from(self, batch: Any, due: bool) -> Report | None:
        """Make one update from a sample."""
        raise NotImplementedError

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Learn from the replay buffer.

        :param gradient_steps: the number of updates
        :param batch_size: the model's by default
        """
        if (plan := self._plan) is None:
            with self._training():
                return OffPolicy.train(self, gradient_steps, batch_size)
        for k in range(gradient_steps):
            replay, (delay, number) = plan.buffer(self.replay_buffer), self._delay()
            batch = replay.sample(batch_size or self.batch_size, self.gamma)
            report = self._learn_from(batch, (k if number < 0 else number) % delay == 0)
            if report is not None and report.priorities is not None:
                replay.update_priorities(batch, report.priorities)
            self._count_updates(1)
        if plan.watched and hasattr(self, "_logger"):
            self._record_training()

    def _iterate(self, callback: BaseCallback, log_interval: int | None) -> bool:
        assert self.env is not None
        n_collected, _, going_on = self.collect_rollouts(
            self.env,
            callback=callback,
            train_freq=self.train_freq,
            replay_buffer=self.replay_buffer,
            action_noise=self.action_noise,
            learning_starts=self.learning_starts,
            log_interval=log_interval,
        )
        if (
            going_on
            and self._run.collected is None
            and self.num_timesteps > self.learning_starts
            and self.num_timesteps > self._run.warm_at
        ):
            gradient_steps = n_collected if self.gradient_steps < 0 else self.gradient_steps
            if gradient_steps:
                self._call_train(gradient_steps=gradient_steps, batch_size=self.batch_size)
        return going_on

    def _count_episodes(self, count: int, log_interval: int | None) -> None:
        self._run.quiet_since, total = self.num_timesteps, self._episode_num + count
        while log_interval and (due := self._episode_num // log_interval * log_interval + log_interval) <= total:
            self._episode_num = due if self._logs_go_somewhere() else total
            self.dump_logs()
        self._episode_num = total

    # What the compiled loop asks of an algorithm

    def _loop_class(self) -> type:
        return OffPolicyLoop

    def _collecting_function(self) -> Any:
        """The program that chooses the actions, before any exploration."""
        return require_fused(self._acting_runner())

    def _target_interval(self) -> tuple[Target, float]:
        """How the kernel moves a target at an interval, and the steps of all envs before a move that it can't make."""
        return NO_TARGET, math.inf

    def _compiled_exploration(self, steps: int) -> Exploration:
        """How the next ``steps`` steps of all envs explore."""
        run, no_steps = self._run, (np.zeros(0), np.zeros(0, np.int64))
        holds = (run.held, run.held_actions, run.held_rewards)
        return Exploration(*no_steps, 0, 0.0, *holds, self._cuts_returns(), run.reward_span, True)

    def _steps_before_a_quiet_log(self) -> int:
        return max(QUIET_STEPS - (self.num_timesteps - self._run.quiet_since) // self.n_envs - 1, 0)

    def _count_steps(self, steps: int) -> None:
        """Do what ``_on_step`` would have done in that many uneventful steps."""

    def _count_updates(self, updates: int) -> None:
        self._n_updates += updates

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step the envs for ``train_freq`` steps or episodes, and store what happens.

        Unlike SB3, it stores the step at which a callback stops it, and the next call finishes that rollout.

        :param env: the envs to step
        :param callback: hears of each step, and of the rollout's start and end
        :param train_freq: the length of the rollout
        :param replay_buffer: where the transitions go
        :param action_noise: added to continuous actions; none by default
        :param learning_starts: the timestep until which actions are random; 0 by default
        :param log_interval: the episodes between two logs; no logs by default
        """
        if (plan := self._plan) is None:
            with self._training():
                arguments = (env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval)
                return OffPolicy.collect_rollouts(self, *arguments)
        listens, continue_training, by_step = plan.audience.listens, True, train_freq.unit is TrainFrequencyUnit.STEP
        if self._run.collected is None:
            self._run.collected = (0, 0)
            if self.use_sde:
                gsde.draw(self, env.num_envs)
            if listens:
                plan.notify(callback.on_rollout_start)
        num_collected_steps, num_collected_episodes = self._run.collected
        idx, done = env.num_envs - 1, False  # callbacks read SB3's local names
        while (num_collected_steps if by_step else num_collected_episodes) < train_freq.frequency:
            num_collected_steps += 1
            if self._run.pending is None:
                if self._statistics_are_pending and self.num_timesteps >= self._get_warmup_end(learning_starts):
                    self._start_statistics()
                if self.use_sde:
                    gsde.draw_if_due(self, env.num_envs, num_collected_steps - 1)
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
                stepper = plan.stepper(env)
                new_obs, rewards, dones, infos, _ = take_step(self, stepper, stepper.step(actions))
                if listens:
                    self._run.pending, done = (buffer_actions, new_obs, rewards, dones, infos), dones[idx]
                    continue_training = plan.announce_step(callback, locals())
            else:
                buffer_actions, new_obs, rewards, dones, infos = self._run.pending
                continue_training = not plan.stop_requested
            run = self._run
            run.pending = None
            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps or 1)
            self._on_step()

            if n_ended := np.count_nonzero(dones):
                num_collected_episodes += n_ended
                restart_noise(action_noise, dones.nonzero()[0].tolist())
                self._count_episodes(int(n_ended), log_interval)
            if self.num_timesteps - run.quiet_since >= QUIET_STEPS * env.num_envs and log_interval is not None:
                run.quiet_since = self.num_timesteps
                self.dump_logs()
            run.collected = (num_collected_steps, num_collected_episodes)
            if not continue_training or plan.single_steps:
                break
        else:
            if listens:
                plan.notify(callback.on_rollout_end)
            self._run.collected = None
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, bool(continue_training))

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of each env, unnormalised, with the terminal observation where an episode has ended."""
        normalizer, raw = self._get_replay_normalizer(), new_obs
        if normalizer is None:
            self._last_original_obs = self._last_obs
        else:
            raw = shifted(copy_observations(normalizer.old_obs), self._observation_start, -1)
            reward = normalizer.get_original_reward()
        successors = raw
        for i in dones.nonzero()[0].tolist():
            if (last := infos[i].get("terminal_observation")) is not None:
                last = last if normalizer is None else normalizer.unnormalize_obs(last)
                successors = copy_observations(raw) if successors is raw else successors
                for store, value in (
                    [(successors[key], last[key]) for key in raw] if isinstance(raw, dict) else [(successors, last)]
                ):
                    store[i] = value
        plan, run = self._plan or Plan(self, None), self._run
        if not run.reward_span[0] < run.reward_span[1]:
            widen_span(run.reward_span, np.asarray(reward, np.float32))
        if len(run.held_rewards):
            let_go(run.held, run.held_rewards, np.asarray(reward, np.float32))
        for masks in plan.masks(self.env):
            masks = self._masks.after_step(masks, dones.nonzero()[0].tolist(), infos, self.num_timesteps)
            infos = [info | {NEXT_MASKS: mask} for info, mask in zip(infos, masks, strict=True)]
        plan.buffer(replay_buffer).add(self._last_original_obs, successors, buffer_action, reward, dones, infos)
        self._last_obs = new_obs
        if normalizer is not None:
            self._last_original_obs = raw
