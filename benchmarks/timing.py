"""Timing rivals in turn within one run, so that they share the machine's moods."""

import statistics
import time
from collections.abc import Callable

import numpy as np


def rates(rivals: dict[str, Callable[[int], object]], start: int, seconds: float, rounds: int) -> dict[str, float]:
    """Each rival's median units of work a second.

    :param rivals: functions that do the given number of units
    :param start: the units of the untimed warm-up, and the least that is timed
    :param seconds: about how long each timed call takes
    """

    def rate(work: Callable[[int], object], units: int) -> float:
        begin = time.perf_counter()
        done = work(units)
        return (done if isinstance(done, int) else units) / (time.perf_counter() - begin)

    sizes = {}
    for name, work in rivals.items():
        work(start)
        sizes[name] = max(round(rate(work, start) * seconds), start)
    samples = [{name: rate(work, sizes[name]) for name, work in rivals.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in rivals}


def learning(model, **options) -> Callable[[int], int]:
    """Work that is one whole ``learn`` call, counted in the env steps that it really takes."""

    def work(steps: int) -> int:
        before = model.num_timesteps
        return model.learn(steps, reset_num_timesteps=False, **options).num_timesteps - before

    return work


def stepping(env) -> Callable[[int], int]:
    """Work that only steps a VecEnv, with random actions drawn beforehand."""
    actions = [np.array([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(64)]
    env.reset()

    def work(steps: int) -> int:
        count = max(steps // env.num_envs, 1)
        for i in range(count):
            env.step(actions[i % 64])
        return count * env.num_envs

    return work


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")
