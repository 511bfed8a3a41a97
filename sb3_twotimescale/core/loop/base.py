"""What the two compiled loops share."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_twotimescale.compiled.vec_env import CompiledVecEnv
from sb3_twotimescale.core.action_noise import restart_noise
from sb3_twotimescale.core.loop import periodic
from sb3_twotimescale.core.loop.parts import CannotCompile, compiled_envs, raise_for, require_fused
from sb3_twotimescale.core.loop.python_envs import PythonEnvs
from sb3_twotimescale.core.loop.schedule import FIRST_RATE, has_own_schedule, make_schedule
from sb3_twotimescale.core.steps import take_step
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.fused.machine import NOT_FINITE
from sb3_twotimescale.engines.phases import Report
from sb3_twotimescale.engines.recognition import why_not_stock
from sb3_twotimescale.loops import pieces
from sb3_twotimescale.loops.pieces import Schedule

SECONDS_A_CALL = 0.08  # a call grows until it takes longer than this
# Handing the state over takes as long as some steps. After a call shorter than this, the loop rests for a while.
FEWEST_STEPS, LONGEST_REST = 8, 1024
# What a loss may read from the model and a compiled loop doesn't keep up to date.
MOVING = {"num_timesteps", "_n_updates", "_episode_num", "_n_calls", "_current_progress_remaining", "exploration_rate"}


class CompiledUpdates:
    """Updates that a kernel makes one after the other.

    :raise CannotCompile: if the model's update can't run without Python
    """

    schedule: Schedule
    envs: Any = None

    def __init__(self, model: Any) -> None:
        self.model, self.counters = model, np.zeros(pieces.N_COUNTERS, np.int64)
        self._taken = self.counters.tolist()  # the counters when the model last caught up with them
        self.updater = model._current_engine().updater(model.make_update, *model._update_options())
        self.runner = require_fused(self.updater.runner(model._blank_batch()))
        if isinstance(model.observation_space, spaces.Dict) or model.observation_space.dtype == np.float16:
            raise CannotCompile("the observations are dicts or float16")
        if moving := MOVING & self.updater.reads:
            raise CannotCompile(f"the loss reads `{min(moving)}`")
        if model._choices.ratio_for_any_rate and callable(model.learning_rate) and model.SLOW_SETTING != "tau":
            raise CannotCompile("the actor's step size is a schedule times a power law")

    def holds(self) -> bool:
        """Whether the update is still the one that this object has."""
        model = self.model
        return model._plan.engine.updater(model.make_update, *model._update_options()) is self.updater

    def _start_counting(self, collected: int = 0, position: int = 0) -> None:
        self._taken = [collected, position] + [0] * (pieces.N_COUNTERS - 2)
        self.counters[:] = self._taken

    def _take_updates(self, counters: list[int]) -> int:
        """Count the updates that are new, and return their number."""
        model, run = self.model, self.model._run
        if updates := counters[pieces.UPDATES] - self._taken[pieces.UPDATES]:
            run.n_gradient_steps += updates
            self.updater.schedule.update_count += updates
            rates = self.schedule.latest.tolist()[FIRST_RATE:]
            for (_, group), rate in zip(self.updater.groups, rates, strict=False):
                group["lr"] = rate
        if projections := counters[pieces.PROJECTIONS] - self._taken[pieces.PROJECTIONS]:
            run.n_projections += projections - 1
            model._timescales.account(Report(0.0, True, False, {}))
        return updates

    def _check(self, status: int, norm: float) -> None:
        """Raise what the step-by-step loop would have."""
        if status in (NOT_FINITE, pieces.DIVERGED):
            self.model._timescales.refuse_divergence(math.nan if status == NOT_FINITE else norm)
        if status != pieces.HANDED_BACK:
            raise_for(status, self.model.env, self.envs, self.model)


class CompiledLoop(CompiledUpdates):
    """Acts, steps, stores and updates in one kernel.

    A bare compiled env is stepped inside it. For any other, the kernel calls ``_step``, or one of the two
    methods after it if a callback needs every step.
    """

    _acting_functions: list[Any]  # the programs that take the observations of all envs

    def _choose_envs(self) -> None:
        model, plan = self.model, self.model._plan
        self._callback, self._stepper = plan.callback, plan.stepper(model.env)
        self.listener = periodic.who_needs_every_step(plan.callback, model)
        self._length, self._rest, self._rests_until = 16, 0, 0
        env, self._python, self._noise = model.env, None, model.action_noise
        if self.listener or self._noise is not None or why_not_stock(env, CompiledVecEnv) or env.render_mode == "human":
            with_callbacks = self._step_and_tell if plan.audience.is_apart else self._step_and_announce
            self._python = PythonEnvs(model, with_callbacks if self.listener else self._step)
        self.envs = compiled_envs(env) if self._python is None else self._python.arrays

    def describe(self) -> str:
        if self._python is None:
            return "compiled"
        reason = "the envs" if self._noise is None else "`action_noise`"
        return "compiled, with a call to Python at each step, for " + (self.listener or reason)

    def _catch_up(self) -> None:
        """Bring the model's attributes to where the step-by-step loop would have them."""
        raise NotImplementedError

    def _actions(self) -> tuple[np.ndarray, np.ndarray]:
        """The actions that the kernel has chosen: as the envs take them, and as the buffer does."""
        raise NotImplementedError

    def _step_data(self, actions: np.ndarray, stored: np.ndarray, step: Any) -> dict[str, Any]:
        """The step's arrays, by the names that they have in SB3's ``locals``."""
        raise NotImplementedError

    def _make_pending(self, stored: np.ndarray, step: Any) -> dict[str, Any]:
        """Make the step ``pending``, and return the other ``locals`` that go with it."""
        raise NotImplementedError

    def _take_back(self, stored: np.ndarray) -> None:
        """Give the kernel what a callback may have changed in place."""
        raise NotImplementedError

    def _marks(self) -> tuple[Any, ...]:
        """What the loop itself changes, and a callback might too."""
        model = self.model
        return model.num_timesteps, model._run.n_gradient_steps, getattr(model, model.BUFFER).pos

    def _finish(self, step: Any, ended: list[int]) -> None:
        model = self.model
        self._python.put(step, ended)  # type: ignore[union-attr]
        model._last_obs = step[0]
        model._update_info_buffer(step[3], step[2])
        if self._noise is not None:
            restart_noise(self._noise, ended)
        if model.use_masking:
            self._read_masks(ended, step[3])

    def _read_masks(self, ended: list[int], infos: list[dict[str, Any]]) -> None:
        self.envs.masks[...] = self.model._plan.masks(self.model.env)[0]

    def _step(self) -> None:
        *step, ended = take_step(self.model, self._stepper, self._stepper.step(self._actions()[0]))
        self._finish(step, ended)

    def _step_and_tell(self) -> bool:
        """For callbacks that are apart from the model."""
        model, callback, (actions, stored) = self.model, self._callback, self._actions()
        *step, _ = take_step(model, self._stepper, self._stepper.step(actions))
        callback.update_locals(self._step_data(actions, stored, step))
        if not callback.on_step():
            model.num_timesteps -= model.n_envs  # catch up with the steps before this one
            self._catch_up()
            model.num_timesteps += model.n_envs
            self._make_pending(stored, step)
            model._plan.stop_requested = True
            return True
        self._take_back(stored)
        self._finish_announced(step)
        return False

    def _step_and_announce(self) -> bool:
        self._catch_up()
        model, plan, (actions, stored) = self.model, self.model._plan, self._actions()
        *step, _ = take_step(model, self._stepper, self._stepper.step(actions))
        marks = self._marks()
        names = self._step_data(actions, stored, step) | self._make_pending(stored, step)
        plan.stop_requested = not plan.announce_step(self._callback, names)
        self._take_back(stored)
        if plan.stop_requested:
            return True
        if plan.watched and (marks != self._marks() or not self._unchanged()):
            return True
        model._run.pending = None
        self._finish_announced(step)
        return False

    def _finish_announced(self, step: Any) -> None:
        model, counters = self.model, self.counters
        self._python.before[...] = model._last_obs  # type: ignore[union-attr]
        if self._has_own_schedule and counters[pieces.COLLECTED] + 1 >= self._rollout_length:
            now = make_schedule(model, self.updater, np.array([model.num_timesteps]))
            self.schedule.scales[counters[pieces.ROUNDS]] = now.scales[0]
        self._finish(step, step[2].nonzero()[0].tolist())

    def _unchanged(self) -> bool:
        """Whether a callback has left everything that the kernel works with as it was."""
        updates_next = self._taken[pieces.COLLECTED] + 1 >= self._rollout_length
        return (
            self._fingerprint.holds()
            and self.model._plan.engine.tensors_are_in_place()
            and (not updates_next or self.updater.holds())
        )

    def _watch(self, buffer_names: tuple[str, ...]) -> None:
        model, plan = self.model, self.model._plan
        self._fingerprint = Fingerprint(plan.fingerprint, plan.engine.inspection.fingerprint)
        own = ("policy", "_run", "_stream", "_total_timesteps", model.BUFFER)
        self._fingerprint.watch_keys(vars(model), {*own, *model._setting_names(), *self.updater.reads})
        self._fingerprint.watch_class(type(model), self.updater.reads - vars(model).keys())
        self._fingerprint.watch_keys(vars(getattr(model, model.BUFFER)), buffer_names)

    def is_ready(self) -> bool:
        """False while the step-by-step loop has a step to store, or is the quicker one."""
        model = self.model
        if model._run.pending is not None or model.num_timesteps < self._rests_until:
            return False
        if not all(function.verify_if_due(model._last_obs) for function in self._acting_functions):
            return False
        if self._python is not None:
            self._python.observations[...] = model._last_obs
            if model.use_masking:
                self._read_masks([], [])
        return self._python is not None or np.array_equal(model._last_obs.ravel(), self.envs.observations.ravel())

    def _most_steps(self, collected: int, rollout: int) -> int:
        """The steps of all envs until a callback is due, the call has been long enough, or the last rollout ends."""
        model, self._rollout_length = self.model, rollout
        self._has_own_schedule = bool(self.listener) and has_own_schedule(model)
        wanted = collected + max(math.ceil((model._total_timesteps - model.num_timesteps) / model.n_envs), 0)
        quiet = math.inf if self.listener else periodic.steps_to_skip(self._callback, model)
        return int(min(math.ceil(wanted / rollout) * rollout - collected, quiet, self._length))

    def _call(self, kernel: Callable[..., int], *arguments: Any) -> int:
        """Run the kernel, take the state back however that ends, and choose the length of the next call."""
        model, start = self.model, time.perf_counter()
        try:
            status = kernel(self.envs, *arguments, self.counters)
        finally:
            steps, run = int(self.counters[pieces.STEPS]), model._run
            if self._python is None and steps:
                run.largest_reward = float(self.schedule.bounds[0])
                run.confirmed_reward = float(self.schedule.confirmed_reward[0])
                space = model.observation_space
                model._last_obs = self.envs.observations.astype(space.dtype).reshape(model.n_envs, *space.shape)
                model.num_timesteps += steps * model.n_envs
                model.ep_info_buffer.extend(model.env.pop_episodes())
            if not self.listener:
                periodic.skip(self._callback, model, steps)
            if run.pending is None:  # else it has caught up already, and a callback may have changed things since
                self._catch_up()
        if steps:
            self._length = int(min(4 * steps + 16, steps * SECONDS_A_CALL / (time.perf_counter() - start) + 16))
        self._rest = 0 if steps >= FEWEST_STEPS else min(2 * self._rest + 1, LONGEST_REST)
        self._rests_until = model.num_timesteps + self._rest * model.n_envs
        return status
