"""Acting, stepping, storing and updating from rollouts."""

from typing import Any, NamedTuple

import numpy as np

from sb3_twotimescale.buffers.rollouts import estimate_advantages
from sb3_twotimescale.engines.fused.linking import execute, link_interpreter
from sb3_twotimescale.engines.fused.machine import DONE, STOPPED
from sb3_twotimescale.engines.randomness import draw_below
from sb3_twotimescale.loops.pieces import (
    COLLECTED,
    EPOCHS,
    LAST_EPOCH,
    REPORTS,
    ROUNDS,
    STEPS,
    Actor,
    Envs,
    Learner,
    Schedule,
    choose,
    copy_row,
    evaluate,
    loop_kernel,
    loop_part,
    note_rewards,
    step,
    update,
)
from sb3_twotimescale.policies.statistics import compute_value_bound


class Rollout(NamedTuple):
    """A rollout buffer's arrays. The first three have the shape (samples, size), and the others (steps, envs)."""

    observations: np.ndarray
    actions: np.ndarray
    masks: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    rewards: np.ndarray
    starts: np.ndarray
    gamma: float
    gae_lambda: float


class Passes(NamedTuple):
    """How a rollout is learned from."""

    tracker: Learner  # moves the running statistics; its code may be empty
    learner: Learner
    last_learner: Learner  # for a smaller minibatch at the end of an epoch
    n_epochs: int
    shuffles: bool
    order: np.ndarray  # working memory, (samples,)
    reports: np.ndarray  # gets the report of each update of a round
    generator: np.ndarray
    value_bound: np.ndarray  # the `ValueHead` buffer that the tracker reads, or empty


class Critic(NamedTuple):
    """Programs for the values of one observation and of all envs', and what the envs have just done."""

    one: np.ndarray
    all: np.ndarray
    values: np.ndarray
    gamma: np.float32
    starts: np.ndarray


@loop_part
def _gather(rollout: Rollout, samples: np.ndarray, inputs: Any) -> None:
    size = rollout.values.size
    values, log_probs = rollout.values.reshape(size), rollout.log_probs.reshape(size)
    advantages, returns = rollout.advantages.reshape(size), rollout.returns.reshape(size)
    for j, sample in enumerate(samples):
        copy_row(rollout.observations, sample, inputs[0], j)
        copy_row(rollout.actions, sample, inputs[1], j)
        copy_row(rollout.masks, sample, inputs[6], j)
        inputs[2][j, 0], inputs[3][j, 0] = values[sample], log_probs[sample]
        inputs[4][j, 0], inputs[5][j, 0] = advantages[sample], returns[sample]


@loop_part
def _shuffle(order: np.ndarray, n_steps: int, n_envs: int, generator: np.ndarray) -> None:
    """Draw what ``np.random.permutation`` would for SB3, which numbers the samples env after env."""
    for i in range(len(order)):
        order[i] = i % n_steps * n_envs + i // n_steps
    for i in range(len(order) - 1, 0, -1):
        j = draw_below(generator, i + 1)
        order[i], order[j] = order[j], order[i]


@loop_kernel
def learn(rollout: Rollout, passes: Passes, schedule: Schedule, counters: np.ndarray) -> int:
    """One round of updates from a full rollout."""
    order, size, tracker = passes.order, len(passes.learner.inputs[0]), passes.tracker
    for i in range(len(order)):
        order[i] = i
    if len(tracker.code):
        for i in range(len(passes.value_bound)):
            passes.value_bound[i] = compute_value_bound(schedule.bounds[0], rollout.gamma)
        _gather(rollout, order, tracker.inputs)
        status = execute(tracker.code, schedule.generator, tracker.report[:0], tracker.report[:0])
        if status:
            return status
    counters[REPORTS] = 0
    for _ in range(passes.n_epochs):
        counters[EPOCHS], counters[LAST_EPOCH] = counters[EPOCHS] + 1, counters[REPORTS]
        if passes.shuffles:
            _shuffle(order, rollout.values.shape[0], rollout.values.shape[1], passes.generator)
        for start in range(0, len(order), size):
            learner = passes.learner if start + size <= len(order) else passes.last_learner
            _gather(rollout, order[start : start + size], learner.inputs)
            status = update(learner, schedule, True, counters)
            for i in range(len(learner.report)):
                passes.reports[counters[REPORTS], i] = learner.report[i]
            counters[REPORTS] += 1
            if status:
                return DONE if status == STOPPED else status
    return DONE


learn_alone = link_interpreter(learn)


@link_interpreter
@loop_kernel
def advance(
    envs: Envs,
    actor: Actor,
    critic: Critic,
    rollout: Rollout,
    passes: Passes,
    schedule: Schedule,
    most_steps: int,
    most_rounds: int,
    counters: np.ndarray,
) -> int:
    """Go on from any point between two steps, for ``most_steps`` steps of all envs.

    :param most_rounds: return after this many rounds of updates; 0 makes none, and −1 any number
    """
    (n_steps, n_envs), size, log_is_full = rollout.values.shape, envs.actions.shape[1], False
    r, results = rollout, actor.results
    actions = results[: n_envs * size].reshape(n_envs, size)
    while True:
        if counters[COLLECTED] == n_steps and most_rounds != 0:
            status = evaluate(critic.all, actor, envs.observations, critic.values)
            if status:
                return status
            estimate_advantages(
                r.rewards,
                r.values,
                r.starts,
                critic.values,
                critic.starts,
                r.gamma,
                r.gae_lambda,
                r.advantages,
                r.returns,
            )
            status = learn(rollout, passes, schedule, counters)
            if status:
                return status
            counters[COLLECTED], counters[ROUNDS] = 0, counters[ROUNDS] + 1
        if counters[STEPS] == most_steps or counters[ROUNDS] == most_rounds > 0 or log_is_full:
            return DONE
        status = choose(actor, envs)
        if status:
            return status
        t, status = counters[COLLECTED], step(actor, envs, counters)
        if status < 0:
            return status
        note_rewards(envs, schedule)
        counters[COLLECTED], log_is_full = t + 1, status > 0
        for i in range(n_envs):
            copy_row(envs.before, i, r.observations, t * n_envs + i)
            copy_row(actions, i, r.actions, t * n_envs + i)
            copy_row(actor.masks, i, r.masks, t * n_envs + i)
            r.values[t, i], r.log_probs[t, i] = results[n_envs * size + i], results[n_envs * (size + 1) + i]
            r.rewards[t, i], r.starts[t, i], critic.starts[i] = envs.rewards[i], critic.starts[i], envs.dones[i] != 0
            if envs.timeouts[i]:  # the episode was cut off, not over
                status = evaluate(critic.one, actor, envs.final_observations[i : i + 1], critic.values)
                if status:
                    return status
                r.rewards[t, i] += critic.gamma * critic.values[0]
