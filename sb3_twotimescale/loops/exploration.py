"""The kernels of exploration, which the step-by-step loop calls too.

A random action is held for k steps or more with probability 1/k, up to ``longest``. ``held`` has a row for each env:
its random action if that is discrete, or else the tally of ``let_go``; the steps left for that action; and whether
this step's action isn't the policy's.
"""

import numpy as np

from sb3_twotimescale.engines.randomness import draw_below, draw_uniform
from sb3_twotimescale.loops.pieces import loop_kernel, loop_part


@loop_part
def _chance_to_begin(epsilon: float, longest: int) -> float:
    """Random actions begin less often the longer they last, so that they still make up a share ε of the steps."""
    mean = np.log((longest + 0.5) / 100.5) if longest > 100 else 0.0
    for k in range(1, min(longest, 100) + 1):
        mean += 1 / k
    return epsilon / (mean - epsilon * (mean - 1))


@loop_part
def _draw_length(generator: np.ndarray, longest: int) -> int:
    return int(min(1 / (1 - draw_uniform(generator)), longest))


@loop_part
def _draw_legal(generator: np.ndarray, masks: np.ndarray, i: int) -> int:
    count, action = 0, -1
    for j in range(masks.shape[1]):
        count += masks[i, j] != 0
    for _ in range(draw_below(generator, count) + 1):
        action += 1
        while not masks[i, action]:
            action += 1
    return action


@loop_kernel
def widen_span(span: np.ndarray, rewards: np.ndarray) -> None:
    """Keep the least and the largest reward in ``span``, until they differ."""
    for i in range(0 if span[0] < span[1] else len(rewards)):
        span[0], span[1] = min(span[0], rewards[i]), max(span[1], rewards[i])


@loop_kernel
def explore(
    generator: np.ndarray,
    epsilon: float,
    longest: int,
    n_actions: int,
    held: np.ndarray,
    actions: np.ndarray,
    masks: np.ndarray,
) -> None:
    """Replace some of the greedy ``actions`` with random ones.

    :param masks: of shape (envs, actions), or (envs, 0) for none. An action is let go once it is illegal.
    """
    chance, masked = _chance_to_begin(epsilon, longest), masks.shape[1] > 0
    for i in range(len(held)):
        if masked and not masks[i, held[i, 0]]:
            held[i, 1] = 0
        if held[i, 1] == 0 and draw_uniform(generator) < chance:
            held[i, 0] = _draw_legal(generator, masks, i) if masked else draw_below(generator, n_actions)
            held[i, 1] = _draw_length(generator, longest)
        # In the warm-up, the greedy action is that of an untrained network on raw inputs.
        held[i, 2] = held[i, 1] > 0 and (epsilon >= 1 or held[i, 0] != actions[i])
        if held[i, 1] > 0:
            actions[i], held[i, 1] = held[i, 0], held[i, 1] - 1


@loop_kernel
def explore_box(
    generator: np.ndarray,
    epsilon: float,
    longest: int,
    noise: float,
    held: np.ndarray,
    held_actions: np.ndarray,
    actions: np.ndarray,
) -> None:
    """Replace some of the ``actions`` with uniform ones from [−1, 1], and add Gaussian noise to the others.

    :param held_actions: of shape (envs, size of an action)
    :param actions: the same entries as one vector
    """
    chance, size = _chance_to_begin(epsilon, longest) if epsilon else 0.0, held_actions.shape[1]
    for i in range(len(held)):
        if held[i, 1] == 0 and chance and draw_uniform(generator) < chance:
            for j in range(size):
                held_actions[i, j] = 2 * draw_uniform(generator) - 1
            held[i, 1] = _draw_length(generator, longest)
        held[i, 2], held[i, 1] = held[i, 1] > 0, max(held[i, 1] - 1, 0)
        for j in range(size):
            if held[i, 2]:
                actions[i * size + j] = held_actions[i, j]
            elif noise:
                radius = noise * np.sqrt(-2 * np.log(1 - draw_uniform(generator)))
                noisy = actions[i * size + j] + radius * np.cos(2 * np.pi * draw_uniform(generator))
                actions[i * size + j] = min(max(noisy, -1.0), 1.0)


@loop_kernel
def let_go(held: np.ndarray, held_rewards: np.ndarray, rewards: np.ndarray) -> None:
    """End an env's holds of continuous actions at once, if most repeats of an action have changed its reward.

    A steady push finds the goal when rewards say nothing of the way. Where they do, it only spins or topples the body.

    :param held_rewards: each env's last reward if its action is to be repeated, or else NaN; empty to end no hold
    """
    for i in range(min(len(held_rewards), len(rewards))):
        if not np.isnan(held_rewards[i]):
            held[i, 0] += 1 if rewards[i] == held_rewards[i] else -1
        if held[i, 0] < 0:
            held[i, 1] = 0
        held_rewards[i] = rewards[i] if held[i, 1] else np.nan


@loop_kernel
def cut_returns(held: np.ndarray, dones: np.ndarray, timeouts: np.ndarray, row: int) -> None:
    """Flag the transitions before random actions as SB3 flags time limits: an n-step return ends and bootstraps."""
    for i in range(len(held)):
        if held[i, 2] and not dones[row, i]:
            timeouts[row, i] = 1
