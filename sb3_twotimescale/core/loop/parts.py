"""A model's programs in the form that the kernels take."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_twotimescale.engines.fused.machine import DONE
from sb3_twotimescale.engines.fused.program import ERRORS
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.loops.pieces import STUCK, Actor, Envs, Learner


class CannotCompile(Exception):
    """A model must take the step-by-step loop; the message says why."""


def require_fused(runner: Any) -> Any:
    if runner.name != "fused":
        raise CannotCompile("the torch engine is in use")
    return runner


def as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def make_actor(function: Any, model: Any, n_envs: int, stream: Stream) -> Actor:
    """The caller must keep ``function``, whose memory the actor works on.

    :param model: the one whose policy the function runs
    """
    space, mask_size = model.action_space, require_fused(function).mask_size
    unbounded = np.full(math.prod(space.shape or ()), np.inf)
    bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (-unbounded, unbounded)
    low, high = (np.array(bound, np.float32).ravel() for bound in bounds)
    arguments, results = (np.zeros(size, np.float32) for size in (function.n_arguments, function.n_results))
    observations, masks = (x.reshape(n_envs, -1) for x in np.split(arguments, [len(arguments) - n_envs * mask_size]))
    inputs = (arguments, observations, masks, model._masks.counts if mask_size else np.zeros(0, np.int64))
    return Actor(function.program.code, *inputs, results, low, high, bool(model.policy.squash_output), stream.handle)


def make_learner(update: Any) -> Learner:
    fields: list[Any] = [*require_fused(update).inputs, None, None][:8]
    inputs = tuple(np.zeros((len(fields[0]), 0), np.float32) if x is None else as_rows(x) for x in fields)
    priorities = np.zeros(0, np.float32) if update.priorities is None else update.priorities
    return Learner(update.program.code, inputs, update.numbers, update.report, priorities)


def compiled_envs(env: Any) -> Envs:
    steps = env.steps
    observations = (steps.observations.copy(), steps.observations, steps.next_observations)
    outcomes = (steps.rewards, steps.dones, steps.timeouts, steps.masks, steps.final_masks)
    return Envs(steps.function, steps.context, steps.actions, *observations, *outcomes)


def raise_for(status: int, env: Any, envs: Envs, model: Any) -> None:
    """Raise the error that a kernel's status stands for."""
    if status == STUCK:
        for masks in (envs.masks, envs.final_masks):
            model._masks.of_envs(masks, model.num_timesteps)
    if status < 0:
        env.raise_error(status)
    if status != DONE:
        raise ValueError(ERRORS[status])
