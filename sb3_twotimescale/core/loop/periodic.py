"""Callbacks that act only now and then, so that a compiled loop needn't return to them after every step.

Any callback becomes one with a method ``steps_until_due()``: the steps of all envs until its ``on_step`` must next be
called, at least 1. In between, it is called about 25 times a second.
"""

import math
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback

from sb3_twotimescale.engines.recognition import changes

# The attribute that holds the period, in calls, for the classes of SB3 and of the zoo that have one.
PERIODS = {
    "CheckpointCallback": "save_freq",
    "SaveVecNormalizeCallback": "save_freq",
    "EvalCallback": "eval_freq",
    "TrialEvalCallback": "eval_freq",
}


def _called_at_every_step(callback: BaseCallback) -> Iterator[BaseCallback]:
    yield callback
    for child in callback.callbacks if isinstance(callback, CallbackList) else ():
        yield from _called_at_every_step(child)


def _wait(callback: Any, model: Any) -> float | None:
    """The steps until a callback is due; None if it isn't known to be periodic."""
    if hasattr(callback, "steps_until_due"):
        return callback.steps_until_due()
    if changes(callback):
        return None
    if name := PERIODS.get(type(callback).__name__):
        period = getattr(callback, name)
        return period - callback.n_calls % period if period > 0 else math.inf
    if isinstance(callback, callbacks.EveryNTimesteps):
        return math.ceil((callback.last_time_trigger + callback.n_steps - model.num_timesteps) / model.n_envs)
    is_empty = isinstance(callback, ConvertCallback) and callback.callback is None
    idle = is_empty or isinstance(callback, CallbackList | ProgressBarCallback)
    return math.inf if idle or not getattr(callback, "needs_steps", True) else None


def who_needs_every_step(callback: BaseCallback, model: Any) -> str | None:
    return next((type(x).__name__ for x in _called_at_every_step(callback) if _wait(x, model) is None), None)


def steps_to_skip(callback: BaseCallback, model: Any) -> float:
    """The steps of all envs that may pass without a call."""
    return max(min(_wait(member, model) or 1 for member in _called_at_every_step(callback)) - 1, 0)


def skip(callback: BaseCallback, model: Any, steps: int) -> None:
    """Leave the callbacks as ``steps`` calls would have."""
    for member in _called_at_every_step(callback):
        member.n_calls, member.num_timesteps = member.n_calls + steps, model.num_timesteps
        if isinstance(member, ProgressBarCallback):
            member.pbar.update(steps * model.n_envs)
