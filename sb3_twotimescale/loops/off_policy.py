"""Acting, stepping, storing and updating from a replay buffer."""

from typing import Any, NamedTuple

import numpy as np

from sb3_twotimescale.engines.fused.linking import execute, link_interpreter
from sb3_twotimescale.engines.fused.machine import DONE, STOPPED
from sb3_twotimescale.engines.priorities import Priorities, add_priorities, set_priorities
from sb3_twotimescale.engines.sampling import Draw, draw_batch
from sb3_twotimescale.envs.masks import first_stuck
from sb3_twotimescale.loops.exploration import cut_returns, explore, explore_box, let_go, widen_span
from sb3_twotimescale.loops.pieces import (
    COLLECTED,
    EPISODES,
    EPOCHS,
    POSITION,
    PROJECTIONS,
    ROUNDS,
    STEPS,
    STUCK,
    Actor,
    Envs,
    Learner,
    Schedule,
    choose,
    copy_row,
    loop_kernel,
    loop_part,
    note_rewards,
    step,
    update,
)


class Memory(NamedTuple):
    """A replay buffer and one batch from it. ``POSITION`` is its next row, plus its length once it is full."""

    stores: tuple[Any, ...]  # observations, actions, next observations and next masks, in shape (transitions, size)
    batch: tuple[Any, ...]  # the same for the batch
    draw: Draw
    n_steps: int
    gamma: float
    keeps_actions: bool
    keeps_timeouts: bool


class Exploration(NamedTuple):
    epsilons: np.ndarray  # for each step; empty if the actor's actions are taken as they are
    longest: np.ndarray  # likewise, the longest hold
    n_actions: int  # 0 for continuous ones
    noise: float
    held: np.ndarray
    held_actions: np.ndarray
    held_rewards: np.ndarray
    cuts_returns: bool
    reward_span: np.ndarray
    holds_for_any_rewards: bool  # or only until two have differed


class Target(NamedTuple):
    """A program that moves the target at an interval of steps, with its numbers in place."""

    code: np.ndarray
    report: np.ndarray
    period: int  # 0 for never
    steps_so_far: int


NO_TARGET = Target(np.zeros((0, 0), np.int64), np.zeros(0, np.float32), 0, 0)


class Rhythm(NamedTuple):
    """When to update and when to return, in steps of all envs from the start of the call."""

    train_freq: int
    gradient_steps: int
    first_update: int
    most_steps: int
    most_episodes: int
    delay: int  # an update is due if its number is a multiple of this
    first_number: int  # that of the call's first update, or −1 if each round numbers its updates from 0


@loop_part
def _fill_batch(memory: Memory, priorities: Priorities | None, learner: Learner, position: int) -> None:
    draw, (observations, actions, next_observations, masks), inputs = memory.draw, memory.batch, learner.inputs
    newest, n_rows = (position - 1) % len(draw.rewards), min(position, len(draw.rewards))
    draw_batch(draw, priorities, newest, n_rows, memory.n_steps, memory.gamma, 1.0, np.inf)
    for j in range(len(actions)):
        copy_row(observations, j, inputs[0], j)
        copy_row(actions, j, inputs[1], j)
        copy_row(next_observations, j, inputs[2], j)
        inputs[3][j, 0], inputs[4][j, 0], inputs[5][j, 0] = draw.numbers[0, j], draw.numbers[1, j], draw.numbers[2, j]
        copy_row(masks, j, inputs[6], j)
        if priorities is not None:
            inputs[7][j, 0] = priorities.weights[j]


@loop_part
def _explore(exploration: Exploration, t: int, actor: Actor) -> None:
    epsilon, longest, held = exploration.epsilons[t], exploration.longest[t], exploration.held
    if not exploration.holds_for_any_rewards and exploration.reward_span[0] < exploration.reward_span[1]:
        longest = 1
    if exploration.n_actions:
        explore(actor.generator, epsilon, longest, exploration.n_actions, held, actor.results, actor.masks)
    else:
        explore_box(actor.generator, epsilon, longest, exploration.noise, held, exploration.held_actions, actor.results)


@loop_part
def _store(memory: Memory, envs: Envs, actor: Actor, row: int) -> bool:
    """Store the envs' step. False if a next state has no legal action."""
    (observations, actions, next_observations, masks), draw, n_envs = memory.stores, memory.draw, len(envs.rewards)
    for i in range(n_envs if masks.shape[1] else 0):
        for j in range(masks.shape[1] * (not envs.timeouts[i])):
            envs.final_masks[i, j] = 1 if envs.dones[i] else envs.masks[i, j]
    if len(actor.counts) and first_stuck(envs.final_masks, actor.counts) >= 0:
        return False
    for i in range(n_envs):
        place = row * n_envs + i
        copy_row(envs.before, i, observations, place)
        copy_row(envs.final_observations if envs.dones[i] else envs.observations, i, next_observations, place)
        copy_row(envs.final_masks, i, masks, place)
        for j in range(actions.shape[1] * memory.keeps_actions):
            actions[place, j] = actor.results[i * actions.shape[1] + j]
        draw.rewards[row, i], draw.dones[row, i] = envs.rewards[i], envs.dones[i]
        if memory.keeps_timeouts:
            draw.timeouts[row, i] = envs.timeouts[i]
    return True


@link_interpreter
@loop_kernel
def advance(
    envs: Envs,
    actor: Actor,
    exploration: Exploration,
    memory: Memory,
    priorities: Priorities | None,
    learner: Learner,
    schedule: Schedule,
    target: Target,
    rhythm: Rhythm,
    counters: np.ndarray,
) -> int:
    """Go on from any point between two steps. After the episode that makes a log due, it returns before updating."""
    n_envs, draw, log_is_full = len(envs.rewards), memory.draw, False
    while counters[EPISODES] < rhythm.most_episodes:
        if counters[COLLECTED] >= rhythm.train_freq:
            for k in range(rhythm.gradient_steps if counters[STEPS] >= rhythm.first_update else 0):
                _fill_batch(memory, priorities, learner, counters[POSITION])
                number = k if rhythm.first_number < 0 else rhythm.first_number + counters[EPOCHS]
                status = update(learner, schedule, number % rhythm.delay == 0, counters)
                counters[EPOCHS] += 1  # this also counts the updates that a loss has cancelled
                if status > STOPPED:
                    return status
                if priorities is not None:
                    set_priorities(priorities, draw.places[0], learner.priorities)
            counters[COLLECTED], counters[ROUNDS] = 0, counters[ROUNDS] + 1
        t, row = counters[STEPS], counters[POSITION] % len(draw.rewards)
        if t == rhythm.most_steps or log_is_full:
            break
        status = choose(actor, envs)
        if status:
            return status
        if len(exploration.epsilons):
            _explore(exploration, t, actor)
            if exploration.cuts_returns and counters[POSITION] > 0:
                cut_returns(exploration.held, draw.dones, draw.timeouts, row - 1)
        status = step(actor, envs, counters)
        if status < 0:
            return status
        note_rewards(envs, schedule)
        widen_span(exploration.reward_span, envs.rewards)
        let_go(exploration.held, exploration.held_rewards, envs.rewards)
        if not _store(memory, envs, actor, row):
            return STUCK
        if priorities is not None:
            add_priorities(priorities.tree, row * n_envs, n_envs)
        counters[COLLECTED] += 1
        counters[POSITION] += 1
        log_is_full = status > 0
        if target.period and (target.steps_so_far + counters[STEPS]) % target.period == 0:
            execute(target.code, schedule.generator, target.report[:0], target.report[:0])
            counters[PROJECTIONS] += target.report[1] != 0
    return DONE
