"""The compiled loop of the actor-critics, and its rounds of updates on their own."""

import math
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from sb3_twotimescale.buffers.rollouts import ArrayRollouts, blank_rollout
from sb3_twotimescale.core.loop.base import CompiledLoop, CompiledUpdates
from sb3_twotimescale.core.loop.parts import CannotCompile, make_actor, make_learner, require_fused
from sb3_twotimescale.core.loop.schedule import make_schedule
from sb3_twotimescale.core.on_policy import act, state_values
from sb3_twotimescale.engines.trees import map_leaves
from sb3_twotimescale.loops import pieces
from sb3_twotimescale.loops.on_policy import Critic, Passes, Rollout, advance, learn_alone

ARRAYS = ("observations", "actions", "values", "log_probs", "advantages", "returns", "rewards", "episode_starts")


class CompiledRounds(CompiledUpdates):
    """All the updates from one rollout in one call."""

    def __init__(self, model: Any, rollouts: Any) -> None:
        if not isinstance(rollouts, ArrayRollouts):
            raise CannotCompile("the buffer is used through its own methods")
        super().__init__(model)
        self._rollouts, self._shape = rollouts, self._shape_of_rounds()
        (n_epochs, batch_size), n_samples = model._passes(), rollouts.buffer.buffer_size * model.n_envs
        size = min(batch_size or n_samples, n_samples)
        wanted = [(self.updater, n_samples % size or size), (self.updater, size)]
        wanted += [(model._current_engine().updater(model._tracking), n_samples)] if model._tracks else []
        blank = partial(blank_rollout, model.observation_space, model.action_space, mask_size=model._mask_size)
        self._updaters, self._runners = [x for x, _ in wanted], [x.runner(blank(n)) for x, n in wanted]
        last, usual, *tracker = map(make_learner, self._runners)
        memory = np.zeros(n_samples, np.int64), np.zeros((n_epochs * math.ceil(n_samples / size), len(usual.report)))
        learners = (tracker[0] if tracker else usual._replace(code=usual.code[:0]), usual, last)
        self._passes = Passes(
            *learners, n_epochs, batch_size is not None, *memory, model._stream.batches_handle, np.zeros(0, np.float32)
        )

    def _shape_of_rounds(self) -> tuple[Any, ...]:
        buffer = self.model.rollout_buffer
        return self.model._passes(), self.model.n_steps, buffer, buffer.buffer_size

    def holds(self) -> bool:
        return self._shape_of_rounds() == self._shape and super().holds()

    def _rollout(self) -> Rollout | None:
        """The buffer's arrays; None if someone has changed their form."""
        buffer, inputs = self._rollouts.buffer, self._passes.learner.inputs
        arrays = [getattr(buffer, name) for name in ARRAYS]
        steps = (buffer.buffer_size, buffer.n_envs)
        masks = buffer.action_masks if self.model.use_masking else np.zeros((*steps, 0), np.float32)
        if buffer.generator_ready or not all(type(x) is np.ndarray and x.flags.carray for x in (*arrays, masks)):
            return None
        wide = [x.reshape(math.prod(x.shape[:2]), math.prod(x.shape[2:])) for x in (*arrays[:2], masks)]
        fits = [x.shape for x in wide] == [(len(self._passes.order), inputs[i].shape[1]) for i in (0, 1, 6)]
        if (
            not fits
            or wide[1].dtype == np.float16
            or any((x.shape, x.dtype) != (steps, np.float32) for x in arrays[2:])
        ):
            return None
        return Rollout._make([*wide, *arrays[2:], float(buffer.gamma), float(buffer.gae_lambda)])

    def _take_rounds(self, counters: list[int]) -> None:
        model = self.model
        model._run.n_slow_steps += self._take_updates(counters)
        model._n_updates += counters[pieces.EPOCHS] - self._taken[pieces.EPOCHS]
        if count := counters[pieces.REPORTS]:
            model._summarise(self.runner.metric_names, self._passes.reports[:count, 2:], counters[pieces.LAST_EPOCH])

    def _last_norm(self) -> float:
        return float(self._passes.reports[self.counters[pieces.REPORTS] - 1, 0])

    def _get_passes(self) -> Passes:
        head = self.model._value_head
        return self._passes if head is None else self._passes._replace(value_bound=head.value_bound.numpy().reshape(1))

    def _count_rounds_until_verification(self) -> int:
        return self.updater.count_updates_until_verification() // len(self._passes.reports)

    def _verify(self) -> bool:
        """Verify the program for each size of minibatch, on the first samples of the rollout."""
        samples = self._rollouts.whole()
        sizes = {len(learner.inputs[0]) for learner in (self._passes.learner, self._passes.last_learner)}
        return all(self.updater.verify(map_leaves(itemgetter(slice(size)), samples)) for size in sorted(sizes))

    def learn(self) -> bool:
        """Learn from the full buffer. False if its arrays don't allow that."""
        if (rollout := self._rollout()) is None or not self._rollouts.buffer.full:
            return False
        model, passes = self.model, self._get_passes()
        if self._count_rounds_until_verification() == 0:
            model._track_buffer()  # first, because the losses depend on the statistics
            if not self._verify():
                model._learn_from_rollout(is_tracked=True)
                return True
            passes = passes._replace(tracker=passes.tracker._replace(code=passes.tracker.code[:0]))
        self.schedule = make_schedule(model, self.updater, None)
        self._start_counting()
        try:
            status = learn_alone(rollout, passes, self.schedule, self.counters)
        finally:
            self._take_rounds(self.counters.tolist())
        self._check(status, self._last_norm())
        return True


class OnPolicyLoop(CompiledRounds, CompiledLoop):
    """If a callback hears of each rollout, the step-by-step loop starts and ends it."""

    def __init__(self, model: Any, rollouts: Any) -> None:
        super().__init__(model, rollouts)
        if model.use_sde or model.n_steps != rollouts.buffer.buffer_size:
            raise CannotCompile("gSDE draws its noise with torch, or the buffer doesn't have `n_steps` rows")
        self._choose_envs()
        engine, n_envs, space = model._current_engine(), model.n_envs, model.action_space
        wanted = ((act, n_envs, model._mask_size), (state_values, 1), (state_values, n_envs))
        self._functions = acting, one, every = [require_fused(engine.function(*each)) for each in wanted]
        self._acting_functions = [acting, every]
        self._actor = make_actor(acting, model, n_envs, model._stream)
        self._critic = (one.program.code, every.program.code, np.zeros(n_envs, np.float32))
        self._chosen = self._actor.results[: -2 * n_envs].reshape(n_envs, *space.shape)
        self._estimates, self._action_type = [*self._actor.results[-2 * n_envs :].reshape(2, n_envs)], acting.first_type

    def _actions(self) -> tuple[np.ndarray, np.ndarray]:
        actions = self._chosen.astype(self._action_type)
        return self.model._to_env(actions), actions

    def _step_data(self, actions: np.ndarray, stored: np.ndarray, step: Any) -> dict[str, Any]:
        new_obs, rewards, dones, infos = step
        names = {"actions": stored, "clipped_actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones}
        names["infos"], names["done"] = infos, dones[-1]
        return names

    def _make_pending(self, stored: np.ndarray, step: Any) -> dict[str, Any]:
        model, run, values, log_probs = self.model, self.model._run, *self._estimates
        run.collected, masks = run.collected or 0, [self._actor.masks != 0] if model.use_masking else []
        model.rollout_buffer.pos, model.rollout_buffer.full = run.collected, False
        run.pending = (stored, values := values.copy(), log_probs := log_probs.copy(), *masks, *step)
        self._shown = values, log_probs
        if not model._plan.watched:
            return {"n_steps": run.collected}
        tensors = {"obs_tensor": model._last_obs, "log_probs": log_probs, "values": values[:, None]}
        names: dict[str, Any] = {name: model._as_tensor(array) for name, array in tensors.items()}
        return names | {"n_steps": run.collected, "action_masks": masks[0] if masks else None}

    def _take_back(self, stored: np.ndarray) -> None:
        self._chosen[...] = stored
        if self.model._plan.watched:
            self._estimates[0][...], self._estimates[1][...] = self._shown

    def _marks(self) -> tuple[Any, ...]:
        model = self.model
        return model.num_timesteps, model._run.n_gradient_steps, model._plan.has_referenced_arrays

    def _catch_up(self) -> None:
        model, run, buffer, counters = self.model, self.model._run, self._rollouts.buffer, self.counters.tolist()
        collected, rounds = counters[pieces.COLLECTED], counters[pieces.ROUNDS] - self._taken[pieces.ROUNDS]
        if rounds or counters[pieces.EPOCHS] != self._taken[pieces.EPOCHS]:
            run.iteration += rounds
            at = model.num_timesteps - collected % model.n_steps * model.n_envs
            model._update_current_progress_remaining(at, model._total_timesteps or 1)
            model._read_schedules()
            self._take_rounds(counters)
            buffer.pos, buffer.full = model.n_steps, True
            if model._plan.watched:
                model._record_training()
        if collected:
            buffer.pos, buffer.full = collected, collected == model.n_steps
        if collected or rounds:
            run.collected = collected or None
        self._taken = counters

    def advance(self, log_interval: int | None) -> None:
        """Run until something needs the step-by-step loop."""
        model, run, buffer = self.model, self.model._run, self._rollouts.buffer
        plan, collected, n_steps = model._plan, run.collected or 0, model.n_steps
        if model._statistics_are_pending or (run.collected is None and plan.audience.hears_rollouts):
            return
        if run.collected is None:
            model._reset_rollout_buffer(buffer)
        if (rollout := self._rollout()) is None:
            return
        round_count = 0 if plan.may_reference_arrays else self._count_rounds_until_verification()
        most_steps = min(self._most_steps(collected, n_steps), max(round_count, 1) * n_steps - collected)
        most_rounds = -1
        if round_count == 0:
            most_rounds = 0
        elif log_interval and (self.listener or model._logs_go_somewhere()):
            most_rounds = log_interval - run.iteration % log_interval
        rounds = np.arange(n_steps - collected, most_steps + n_steps + 1, n_steps)
        self.schedule = make_schedule(model, self.updater, model.num_timesteps + model.n_envs * rounds)
        model._last_episode_starts = starts = np.array(model._last_episode_starts, bool)
        if self.listener:
            self._watch((*ARRAYS, "action_masks", "gamma", "gae_lambda"))
            names = {"env": model.env, "callback": self._callback, "rollout_buffer": buffer, "idx": model.n_envs - 1}
            self._callback.update_locals(names | {"n_rollout_steps": n_steps})
        self._start_counting(collected)
        parts = (self._actor, Critic(*self._critic, np.float32(model.gamma), starts), rollout, self._get_passes())
        self._check(self._call(advance, *parts, self.schedule, most_steps, most_rounds), self._last_norm())
        if 0 < most_rounds == self.counters[pieces.ROUNDS]:
            model.dump_logs(run.iteration)
