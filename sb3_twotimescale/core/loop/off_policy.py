"""The compiled loop of the algorithms with a replay buffer."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_twotimescale.buffers.replay import ArrayReplay
from sb3_twotimescale.core.loop.base import CompiledLoop
from sb3_twotimescale.core.loop.parts import CannotCompile, as_rows, make_actor, make_learner
from sb3_twotimescale.core.loop.schedule import make_schedule
from sb3_twotimescale.loops import pieces
from sb3_twotimescale.loops.off_policy import Memory, Rhythm, advance

NO_LIMIT = 2**62


class OffPolicyLoop(CompiledLoop):
    def __init__(self, model: Any, replay: Any) -> None:
        if not isinstance(replay, ArrayReplay) or model._get_replay_normalizer() is not None:
            raise CannotCompile("samples go through the buffer's own methods, or through `VecNormalize`")
        if model.train_freq.unit is not TrainFrequencyUnit.STEP or model._plan.audience.hears_rollouts:
            raise CannotCompile("`train_freq` counts episodes, or a callback hears of each rollout")
        super().__init__(model)
        self._choose_envs()
        self._replay, self._batch_size, self._learner = replay, model.batch_size, make_learner(self.runner)
        self._take_function(model._collecting_function())
        buffer, batch = replay.buffer, replay.batch(model.batch_size)
        stores, fields = [buffer.observations, buffer.actions, buffer.next_observations], [*batch[:3]]
        stores.append(buffer.next_action_masks if model.use_masking else np.zeros((*buffer.dones.shape, 0), bool))
        fields.append(batch.next_action_masks if model.use_masking else np.zeros((model.batch_size, 0), bool))
        rows = tuple(x.reshape(buffer.dones.size, math.prod(x.shape[2:])) for x in stores)
        self._arrays: Any = (rows, tuple(map(as_rows, fields)), replay.draw)
        self._keeps_actions = model._stored_action_space() is model.action_space

    def _take_function(self, function: Any) -> None:
        model = self.model
        self._function, self._actor = function, make_actor(function, model._acting_model(), model.n_envs, model._stream)
        self._acting_functions = [function]
        self._chosen = self._actor.results.reshape(model.n_envs, *model.action_space.shape)

    def holds(self) -> bool:
        model = self.model
        same = (model.batch_size, model.train_freq.unit) == (self._batch_size, TrainFrequencyUnit.STEP)
        return (
            same
            and model.replay_buffer is self._replay.buffer
            and model.action_noise is self._noise
            and super().holds()
        )

    def _actions(self) -> tuple[np.ndarray, np.ndarray]:
        actions, stored = self.model._finish_actions(self._chosen.astype(self._function.first_type), self._noise)
        if self._noise is not None:
            self._chosen[...] = stored
        return actions, stored

    def _read_masks(self, ended: list[int], infos: list[dict[str, Any]]) -> None:
        super()._read_masks(ended, infos)
        if ended:
            model = self.model
            self.envs.final_masks[...] = model._masks.after_step(self.envs.masks, ended, infos, model.num_timesteps)

    def _marks(self) -> tuple[Any, ...]:
        return *super()._marks(), vars(self.model).get("exploration_rate")

    def _step_data(self, actions: np.ndarray, stored: np.ndarray, step: Any) -> dict[str, Any]:
        new_obs, rewards, dones, infos = step
        names = {"actions": actions, "buffer_actions": stored, "new_obs": new_obs, "rewards": rewards, "dones": dones}
        names["infos"], names["done"] = infos, dones[-1]
        return names

    def _make_pending(self, stored: np.ndarray, step: Any) -> dict[str, Any]:
        run = self.model._run
        run.pending, run.collected = (stored, *step), run.collected or (0, 0)
        return {"num_collected_steps": run.collected[0] + 1}

    def _take_back(self, stored: np.ndarray) -> None:
        if self._keeps_actions:
            self._chosen[...] = stored

    def _catch_up(self) -> None:
        model, run, buffer, counters = self.model, self.model._run, self._replay.buffer, self.counters.tolist()
        position, collected, taken = counters[pieces.POSITION], counters[pieces.COLLECTED], self._taken
        buffer.pos, buffer.full = position % buffer.buffer_size, position >= buffer.buffer_size
        run.collected = (collected, 0) if collected else None
        if steps := counters[pieces.STEPS] - taken[pieces.STEPS]:
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps or 1)
            model._count_steps(steps)
        if updates := counters[pieces.EPOCHS] - taken[pieces.EPOCHS]:
            self._take_updates(counters)
            model._count_updates(updates)
            model._take_metrics(self.runner.read_metrics())
            if model._plan.watched:
                model._record_training()
        self._taken = counters
        if episodes := counters[pieces.EPISODES] - taken[pieces.EPISODES]:
            model._count_episodes(episodes, self._log_interval)
            run.quiet_since = self._start + counters[pieces.LAST_END] * model.n_envs

    def _get_step_limit(self, collected: int, gradient_steps: int, first_update: int) -> float:
        """The steps of all envs before the step-by-step loop must start the statistics or verify the trace."""
        model = self.model
        if model._statistics_are_pending:
            return (model._get_warmup_end(model.learning_starts) - model.num_timesteps) // model.n_envs
        if gradient_steps == 0:
            return math.inf
        train_freq = model.train_freq.frequency
        first_round = max(math.ceil((first_update + collected) / train_freq), 1)
        round_count = self.updater.count_updates_until_verification() // gradient_steps
        return (first_round + round_count) * train_freq - collected - 1

    def advance(self, log_interval: int | None) -> None:
        """Run until something needs the step-by-step loop."""
        model, run, buffer = self.model, self.model._run, self._replay.buffer
        n_envs, train_freq, collected = model.n_envs, model.train_freq.frequency, (run.collected or (0,))[0]
        self._start, self._log_interval = model.num_timesteps, log_interval
        stops = log_interval if model._logs_go_somewhere() else None
        target, uneventful = model._target_interval()
        if stops:
            uneventful = min(uneventful, model._steps_before_a_quiet_log())
        gradient_steps = train_freq * n_envs if model.gradient_steps < 0 else model.gradient_steps
        first_update = (max(model.learning_starts, run.warm_at) - self._start) // n_envs + 1
        step_limit = self._get_step_limit(collected, gradient_steps, first_update)
        if step_limit <= 0:
            return
        most_steps = int(min(self._most_steps(collected, train_freq), uneventful, step_limit))
        rhythm = Rhythm(
            train_freq,
            gradient_steps,
            first_update,
            most_steps,
            stops - model._episode_num % stops if stops else NO_LIMIT,
            *model._delay(),
        )
        rounds = np.arange(max(train_freq - collected, 0), most_steps + train_freq + 1, train_freq)
        self.schedule = make_schedule(model, self.updater, self._start + n_envs * rounds)
        keeps = (self._keeps_actions, bool(buffer.handle_timeout_termination))
        memory = Memory._make([*self._arrays, *self._replay.returns(model.gamma), *keeps])
        if (function := model._collecting_function()) is not self._function:  # another model's, which may have changed
            self._take_function(function)
        if self.listener:
            self._watch(("n_steps", "gamma", "handle_timeout_termination"))
            names = {"env": model.env, "callback": self._callback, "train_freq": model.train_freq, "idx": n_envs - 1}
            names |= {"replay_buffer": buffer, "action_noise": self._noise, "learning_starts": model.learning_starts}
            self._callback.update_locals(names | {"num_collected_episodes": 0, "continue_training": True})
        self._start_counting(collected, buffer.pos + buffer.full * buffer.buffer_size)
        parts = (self._actor, model._compiled_exploration(most_steps), memory, self._replay.priorities, self._learner)
        status = self._call(advance, *parts, self.schedule, target, rhythm)
        self._check(status, float(self.runner.report[0]) if self.counters[pieces.UPDATES] else math.nan)
