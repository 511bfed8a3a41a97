"""The numbers that a compiled loop's updates read: bounds, step sizes and the loss's settings."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule

from sb3_twotimescale.engines.phases import Limits
from sb3_twotimescale.engines.updater import Updater
from sb3_twotimescale.loops.pieces import Schedule
from sb3_twotimescale.schedules import STEP_SIZES, PowerLaw
from sb3_twotimescale.storage.plain import is_plain

FIRST_RATE, TAU = len(Limits._fields), Limits._fields.index("tau")


def _is_constant(schedule: Any) -> bool:
    return not callable(schedule) or type(getattr(schedule, "value_schedule", schedule)) is ConstantSchedule


def has_own_schedule(model: Any) -> bool:
    """Whether a schedule is a user's function, which may read what a callback changes."""
    schedules = [*(getattr(model, name, None) for name in STEP_SIZES), *model._schedules()]
    return any(callable(schedule) and not is_plain(schedule) for schedule in schedules)


def make_schedule(model: Any, updater: Updater, timesteps: np.ndarray | None) -> Schedule:
    """The schedule for rounds of updates at ``timesteps``, or else for one round now."""
    run, now, settings = model._run, model._current_progress_remaining, updater.settings
    rates = [model._step_name(optimizer, group) for optimizer, group in updater.groups]
    steps = [("tau", getattr(model, "tau", 0.0)), *((name, getattr(model, name)) for name in rates)]
    varies = timesteps is not None and not all(map(_is_constant, [*dict(steps).values(), *model._schedules()]))
    rows = []
    for progress in (1 - timesteps / (model._total_timesteps or 1)).tolist() if varies else ():  # type: ignore[operator, union-attr]
        model._current_progress_remaining = progress
        model._read_schedules()
        rows.append(_row(model, steps, settings))
    if varies:
        model._current_progress_remaining = now
        model._read_schedules()
    scales = np.array(rows or [_row(model, steps, settings)])
    laws = np.zeros((2, scales.shape[1]))
    for column, (_, step) in zip([TAU, *range(FIRST_RATE, FIRST_RATE + len(rates))], steps, strict=True):
        if type(step) is PowerLaw:
            laws[:, column] = step.power, step.offset
    bounds = np.array([run.largest_reward, *model._timescales.safe_norms()])
    head = model._value_head
    return Schedule(
        scales=scales,
        laws=laws,
        first_update=run.n_gradient_steps,
        latest=np.zeros(scales.shape[1]),
        bounds=bounds,
        generator=model._stream.handle,
        confirmed_reward=np.array([run.confirmed_reward], np.float64),
        target_limit=np.zeros(0, np.float32) if head is None else head.target_limit.numpy().reshape(1),
        gamma=float(model.gamma),
    )


def _row(model: Any, steps: list[tuple[str, Any]], settings: list[str]) -> list[float]:
    tau, *rates = (x.scale if type(x) is PowerLaw else model._timescales.value(name, x) for name, x in steps)
    limits = Limits(model.max_grad_norm or math.inf, tau, model.radius)
    return [*limits, *rates, *(getattr(model, name) for name in settings)]
