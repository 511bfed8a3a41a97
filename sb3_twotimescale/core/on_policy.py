"""Collecting rollouts with the current policy."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_twotimescale.buffers.rollouts import MASKABLE, STOCK, Rollouts, blank_rollout, open_rollouts
from sb3_twotimescale.checks import flag, integer, number
from sb3_twotimescale.core import gsde
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.core.loop.python_envs import PythonEnvs
from sb3_twotimescale.core.steps import take_step
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.recognition import replaces
from sb3_twotimescale.engines.trees import map_leaves
from sb3_twotimescale.envs.observations import after_normalizing
from sb3_twotimescale.settings import read_any, read_mapping, setting


def act(policy: Any, observations: Any, *masks: th.Tensor) -> list[th.Tensor]:
    actions, values, log_probs = policy(observations, action_masks=masks[0]) if masks else policy(observations)
    size = actions.shape[0]
    return [actions, values.reshape(size), log_probs.reshape(size)]


def state_values(policy: Any, observations: Any) -> list[th.Tensor]:
    values = policy.predict_values(observations)
    return [values.reshape(len(values))]


class OnPolicy(TwoTimescaleAlgorithm, OnPolicyAlgorithm):
    """SB3's on-policy loop with the same hooks and callback events, at a fraction of the cost a step."""

    BUFFER = "rollout_buffer"

    n_steps: int = setting(integer, 1)
    gae_lambda: float = setting(number, 0, 1)
    use_sde: bool = setting(flag, fixed=True)
    sde_sample_freq: int = setting(integer, -1)
    rollout_buffer_class: Any = setting(read_any, fixed=True)
    rollout_buffer_kwargs: dict[str, Any] = setting(read_mapping, fixed=True)

    def _build_policy(self) -> Any:
        options = self.policy_kwargs if self.use_masking else {"use_sde": self.use_sde} | self.policy_kwargs
        return self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **options)

    def _setup_model(self) -> None:
        super()._setup_model()
        stock = STOCK[isinstance(self.observation_space, spaces.Dict), self.use_masking][0]
        kind = self.rollout_buffer_class if isinstance(self.rollout_buffer_class, type) else stock
        options: Any = {
            "device": self.device,
            "gamma": self.gamma,
            "gae_lambda": self.gae_lambda,
            "n_envs": self.n_envs,
        }
        space = after_normalizing(self.observation_space, self._vec_normalize_env)
        self.rollout_buffer = kind(self.n_steps, space, self.action_space, **options, **self.rollout_buffer_kwargs)

    def _on_setting(self, name: str) -> None:
        super()._on_setting(name)
        if name in ("gamma", "gae_lambda") and "rollout_buffer" in vars(self):
            setattr(self.rollout_buffer, name, getattr(self, name))

    def _open_buffer(self, buffer: Any, fingerprint: Fingerprint) -> Rollouts:
        if self.use_masking and not isinstance(buffer, MASKABLE):
            raise ValueError(f"With `use_masking`, the rollout buffer must extend {MASKABLE[0].__name__}")
        buffer.device, space = self.device, after_normalizing(self.observation_space, self._vec_normalize_env)
        if space != self.observation_space and buffer.observation_space != space:  # after `set_env`
            buffer.observation_space = space
            buffer.reset()
        return open_rollouts(buffer, self._stream, fingerprint)

    def _blank_batch(self) -> Any:
        size = self.n_steps * self.n_envs
        size = min(getattr(self, "batch_size", size), size)
        return blank_rollout(self.observation_space, self.action_space, size, self._mask_size)

    def _acting_runner(self) -> Any:
        return self._current_engine().function(act, self.n_envs, self._mask_size)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._run.iteration = 0
        return super()._setup_learn(*args, **kwargs)

    def _iterate(self, callback: BaseCallback, log_interval: int | None) -> bool:
        assert self.env is not None
        buffer = self.rollout_buffer
        if self._run.collected is None and buffer.buffer_size != self.n_steps:  # `n_steps` has been assigned
            buffer.buffer_size = self.n_steps
            buffer.reset()
        if not self.collect_rollouts(self.env, callback, buffer, n_rollout_steps=buffer.buffer_size):
            return False
        if self._run.collected is not None:  # a compiled loop goes on from here
            return True
        self._run.iteration += 1
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps or 1)
        self._call_train()
        if log_interval is not None and self._run.iteration % log_interval == 0:
            self.dump_logs(self._run.iteration)
        return True

    def _reset_rollout_buffer(self, buffer: RolloutBuffer) -> None:
        """Start a rollout. The arrays are reused unless the user may have kept one, also from an earlier call."""
        plan = self._plan
        plan.buffer(buffer).reset(reuse=plan.has_allocated_arrays and not plan.may_reference_arrays)
        plan.has_allocated_arrays = True

    def _as_tensor(self, array: np.ndarray) -> th.Tensor:
        return th.from_numpy(array) if self.device.type == "cpu" else th.as_tensor(array, device=self.device)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill ``rollout_buffer`` and estimate the advantages.

        Unlike SB3, it stores the step at which a callback stops it, and the next call finishes that rollout.

        :param env: the envs to step
        :param callback: hears of each step, and of the rollout's start and end
        :param rollout_buffer: where the steps go
        :param n_rollout_steps: the steps of each env
        :return: False if a callback has stopped it
        """
        if (plan := self._plan) is None:
            with self._training():
                return OnPolicy.collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps)
        listens, continue_training, n_envs = plan.audience.listens, True, env.num_envs
        overlaps = self.device.type == "cuda" and not replaces(env, VecEnv, "step")
        if self._run.collected is None:
            self._reset_rollout_buffer(rollout_buffer)
            if self.use_sde:
                gsde.draw(self, n_envs)
            self._run.collected = 0
            if listens:
                plan.notify(callback.on_rollout_start)
        idx = n_envs - 1  # callbacks read SB3's local names
        for n_steps in range(self._run.collected, n_rollout_steps):
            if self._run.pending is None:
                self._start_statistics()
                if self.use_sde:
                    gsde.draw_if_due(self, n_envs, n_steps)
                masks = plan.masks(env)
                actions, *estimates = plan.evaluate(act, self._last_obs, n_envs, *masks)
                clipped_actions, stepper = self._to_env(actions), plan.stepper(env)
                if overlaps:  # copying frames is worth hiding behind the emulators' work
                    stepper.step_async(clipped_actions)
                    plan.buffer(rollout_buffer).prepare(self._last_obs)
                step = stepper.step_wait() if overlaps else stepper.step(clipped_actions)
                new_obs, rewards, dones, infos, _ = take_step(self, stepper, step)
                if listens:
                    self._run.pending = (actions, *estimates, *masks, new_obs, rewards, dones, infos)
                    if plan.watched:
                        obs_tensor, done = map_leaves(self._as_tensor, self._last_obs), dones[idx]
                        values, log_probs = self._as_tensor(estimates[0][:, None]), self._as_tensor(estimates[1])
                        action_masks = masks[0] if masks else None
                    continue_training = plan.announce_step(callback, locals())
            else:
                actions, *estimates, new_obs, rewards, dones, infos = self._run.pending
                estimates, masks, continue_training = estimates[:2], estimates[2:], not plan.stop_requested
            self._run.pending = None
            self._update_info_buffer(infos, dones)
            for i in dones.nonzero()[0].tolist():
                if PythonEnvs.is_cut_off(infos[i]):
                    last = map_leaves(lambda part: np.array(part)[None], infos[i]["terminal_observation"])
                    rewards[i] += self.gamma * plan.evaluate(state_values, last, 1)[0][0]  # it was cut off, not over
            starts = self._last_episode_starts
            plan.buffer(rollout_buffer).add(self._last_obs, actions, rewards, starts, *estimates, *masks)
            self._last_obs, self._last_episode_starts, self._run.collected = new_obs, dones.copy(), n_steps + 1
            if not continue_training or plan.single_steps:
                return bool(continue_training)

        (last_values,) = plan.evaluate(state_values, self._last_obs, n_envs)
        plan.buffer(rollout_buffer).finish(last_values, self._last_episode_starts)
        if listens:
            if plan.audience.hears_rollouts:
                values, n_steps = self._as_tensor(last_values[:, None]), n_rollout_steps
                callback.update_locals(locals())
            plan.notify(callback.on_rollout_end)
        self._run.collected = None
        return True
