"""What the compiled loops are made of: acting, stepping the envs, and one update."""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from sb3_twotimescale.engines.fused.instructions import call_c
from sb3_twotimescale.engines.fused.linking import execute, link_interpreter
from sb3_twotimescale.engines.fused.machine import DONE, STOPPED
from sb3_twotimescale.engines.phases import Limits
from sb3_twotimescale.envs.masks import first_stuck
from sb3_twotimescale.jit import OPTIONS, SUBROUTINE, intrinsic, jit
from sb3_twotimescale.policies.statistics import compute_confirmed_reward, compute_target_limit, compute_value_bound
from sb3_twotimescale.schedules import power_law

for _function in (power_law, compute_confirmed_reward, compute_target_limit, compute_value_bound):
    register_jitable(_nrt=False, error_model="numpy")(_function)
# These loops round as NumPy does in the step-by-step ones, so they go without fast maths.
EXACT: dict[str, Any] = {"boundscheck": True, "fastmath": False}
loop_kernel: Any = jit(**OPTIONS | EXACT)
loop_part: Any = numba.njit(**SUBROUTINE | EXACT)

# A loop's counters. Each counts from the start of the call, except the first two.
COLLECTED, POSITION, STEPS, ROUNDS, UPDATES, EPOCHS, PROJECTIONS, EPISODES, LAST_END, REPORTS, LAST_EPOCH = range(11)
N_COUNTERS = 11
# Why a loop has returned, besides the machine's own statuses and the envs' negative ones.
DIVERGED = 100
HANDED_BACK = -100  # a callback has changed something, so Python must store the step
STUCK = -101  # a mask allows no action
DUE = Limits._fields.index("due")


class Envs(NamedTuple):
    """How a loop steps all envs. Observations have the shape (n_envs, size), and the rest (n_envs,).

    A step returns 0, or 1 if the loop must return after storing it, or a negative status if it must return at once.
    """

    function: int  # the address of a C function of `context`; or 0 if `context` is the id of a Python function
    context: int
    actions: np.ndarray  # (n_envs, size), within their bounds
    before: np.ndarray  # the observations that the actions were chosen for
    observations: np.ndarray
    final_observations: np.ndarray  # where an episode has ended, its last observation
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    masks: np.ndarray  # (n_envs, size), for `observations`
    final_masks: np.ndarray  # the same for `final_observations`, where there was a timeout


class Actor(NamedTuple):
    """A program from the envs' observations to their actions, and to whatever follows those in ``results``."""

    code: np.ndarray
    arguments: np.ndarray  # the next two as one vector
    observations: np.ndarray  # (n_envs, size)
    masks: np.ndarray  # (n_envs, size), where the size is 0 if the program takes none
    counts: np.ndarray  # how many values each entry of a masked action has
    results: np.ndarray
    low: np.ndarray  # the bounds of an action, which are infinite for discrete ones
    high: np.ndarray
    squashed: bool  # whether the program's actions lie in [−1, 1], and must be stretched to the bounds
    generator: np.ndarray


class Learner(NamedTuple):
    """The program of an update, with its inputs and outputs."""

    code: np.ndarray
    inputs: tuple[np.ndarray, ...]  # eight fields of a batch, each of shape (batch, size); missing ones have size 0
    numbers: np.ndarray
    report: np.ndarray
    priorities: np.ndarray  # (batch,), or empty


class Schedule(NamedTuple):
    """The numbers that updates read. Each is a power law, whose scale may differ from round to round."""

    scales: np.ndarray  # (rounds, numbers), or one row for all rounds
    laws: np.ndarray  # (2, numbers): the powers and the offsets
    first_update: int  # the n of the power laws at the start
    latest: np.ndarray  # (numbers,): what the last update has read
    bounds: np.ndarray  # the largest reward so far; a norm that is safe; and one that is safe for each unit of reward
    generator: np.ndarray
    confirmed_reward: np.ndarray  # (1,)
    target_limit: np.ndarray  # the `ValueHead` buffer, or empty
    gamma: float


def _python(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of Python's stable C API."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _raise_if(context: Any, builder: Any, failed: Any) -> None:
    """Leave the kernel with the exception that Python has set."""
    with builder.if_then(failed, likely=False):
        context.call_conv.return_exc(builder)


@intrinsic
def _call_python(typing, function):  # type: ignore[no-untyped-def]
    """Call the Python function with this id, and tell whether it has returned something true."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = cgutils.voidptr_t
        result = _python(builder, "PyObject_CallNoArgs", pointer, builder.inttoptr(args[0], pointer))
        _raise_if(context, builder, cgutils.is_null(builder, result))
        truth = _python(builder, "PyObject_IsTrue", ir.IntType(32), result)
        _python(builder, "Py_DecRef", ir.VoidType(), result)
        return cgutils.is_not_null(builder, truth)

    return types.boolean(types.int64), generate


@intrinsic
def _handle_signals(typing):  # type: ignore[no-untyped-def]
    """Run Python's signal handlers, so that Ctrl-C needn't wait for a long round."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _raise_if(
            context, builder, cgutils.is_not_null(builder, _python(builder, "PyErr_CheckSignals", ir.IntType(32)))
        )

    return types.void(), generate


@loop_part
def copy_row(source: np.ndarray, row: int, target: np.ndarray, place: int) -> None:
    for i in range(target.shape[1]):
        target[place, i] = source[row, i]


@loop_part
def evaluate(code: np.ndarray, actor: Actor, observations: np.ndarray, results: np.ndarray) -> int:
    """Run the program of a function on observations of any type."""
    for i in range(len(observations)):
        copy_row(observations, i, actor.observations, i)
    return execute(code, actor.generator, actor.arguments, results)


@loop_part
def choose(actor: Actor, envs: Envs) -> int:
    """Put the policy's actions into the actor's results."""
    if len(actor.counts):
        if first_stuck(envs.masks, actor.counts) >= 0:
            return STUCK
        for i in range(len(actor.masks)):
            copy_row(envs.masks, i, actor.masks, i)
    return evaluate(actor.code, actor, envs.observations, actor.results)


@loop_part
def step(actor: Actor, envs: Envs, counters: np.ndarray) -> int:
    """Step the envs with the actor's actions, and return their status."""
    n_envs, size = envs.actions.shape
    for i in range(n_envs):
        copy_row(envs.observations, i, envs.before, i)
        for j in range(size):
            action, low, high = actor.results[i * size + j], actor.low[j], actor.high[j]
            stretched = low + np.float32(0.5) * (action + np.float32(1)) * (high - low)
            envs.actions[i, j] = stretched if actor.squashed else min(max(action, low), high)
    status = call_c(envs.function, (envs.context,)) if envs.function else HANDED_BACK * _call_python(envs.context)
    if status >= 0:
        counters[STEPS] += 1
        for done in envs.dones:
            if done:
                counters[EPISODES], counters[LAST_END] = counters[EPISODES] + 1, counters[STEPS]
    return status


@loop_part
def note_rewards(envs: Envs, schedule: Schedule) -> None:
    largest = 0.0
    for reward in envs.rewards:
        largest = max(largest, abs(reward))
    if largest > schedule.confirmed_reward[0]:
        schedule.bounds[0] = max(schedule.bounds[0], largest)
        schedule.confirmed_reward[0] = compute_confirmed_reward(schedule.confirmed_reward[0], largest)
        limit = compute_target_limit(schedule.confirmed_reward[0], schedule.gamma)
        for i in range(len(schedule.target_limit)):
            schedule.target_limit[i] = max(schedule.target_limit[i], limit)


@loop_part
def update(learner: Learner, schedule: Schedule, due: bool, counters: np.ndarray) -> int:
    """Run an update on the batch in the learner's inputs."""
    _handle_signals()
    scales, n = (
        schedule.scales[min(counters[ROUNDS], len(schedule.scales) - 1)],
        schedule.first_update + counters[UPDATES],
    )
    for i in range(len(scales)):
        power, offset = schedule.laws[0, i], schedule.laws[1, i]
        learner.numbers[i] = schedule.latest[i] = power_law(scales[i], power, offset, n) if power else scales[i]
    learner.numbers[DUE] = due
    status = execute(learner.code, schedule.generator, learner.report[:0], learner.report[:0])
    counters[UPDATES] += status != STOPPED
    if status != DONE:
        return status
    counters[PROJECTIONS] += learner.report[1] != 0
    return DONE if learner.report[0] <= max(schedule.bounds[1], schedule.bounds[2] * schedule.bounds[0]) else DIVERGED


@link_interpreter
@loop_kernel
def play(actor: Actor, envs: Envs, counters: np.ndarray, wanted: np.ndarray, kept: np.ndarray) -> int:
    """Step until each env has played its ``wanted`` episodes, or their log is full.

    :param kept: gets, for each episode that ends, whether it was still wanted
    """
    while counters[EPISODES] + len(wanted) <= len(kept) and max(wanted) > 0:
        _handle_signals()
        episode = counters[EPISODES]
        status = choose(actor, envs)
        if status:
            return status
        status = step(actor, envs, counters)
        if status < 0:
            return status
        for i in range(len(wanted)):
            if envs.dones[i]:
                kept[episode], wanted[i], episode = wanted[i] > 0, wanted[i] - 1, episode + 1
        if status:
            break
    return DONE
