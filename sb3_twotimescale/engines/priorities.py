"""Proportional prioritised replay (Schaul et al., 2016) on a sum tree.

A transition with the error δ has the priority p = (|δ| + ε)^a. It is drawn with probability P = p / Σp, and its loss
has the weight P^−b, divided by the largest such weight in its batch.

The tree is one array. Node k has the children 2k and 2k + 1 and holds their sum, so node 1 is the root, and the second
half holds the priorities. Entry 0 holds the largest priority so far, which each new transition gets.
"""

from typing import NamedTuple

import numpy as np

from sb3_twotimescale.engines.randomness import draw_uniform
from sb3_twotimescale.jit import guarded_kernel, subroutine

LEAST_ERROR = 1e-3  # ε


class Priorities(NamedTuple):
    tree: np.ndarray
    exponent: float  # a
    correction: float  # b
    weights: np.ndarray  # (batch,): gets the weights of a draw
    masses: np.ndarray  # (batch,): working memory
    nodes: np.ndarray  # (batch,): likewise


def tree_size(n_transitions: int) -> int:
    return 2 << (n_transitions - 1).bit_length()


def new_tree(size: int) -> np.ndarray:
    """A tree for ``size`` transitions, none of which can be drawn yet."""
    tree = np.zeros(tree_size(size))
    tree[0] = 1.0
    return tree


@subroutine
def _sum_upwards(tree: np.ndarray, nodes: np.ndarray) -> None:
    """Sums are made anew, so no rounding adds up. Taking all nodes level by level lets their loads overlap."""
    while nodes[0] > 1:
        for j in range(len(nodes)):
            left = np.uint64(nodes[j] & -2)
            nodes[j] >>= 1
            tree[left >> np.uint64(1)] = tree[left] + tree[left + np.uint64(1)]


@guarded_kernel
def add_priorities(tree: np.ndarray, first: int, count: int) -> None:
    """Give the largest priority so far to ``count`` new transitions from ``first`` on."""
    low, high = len(tree) // 2 + first, len(tree) // 2 + first + count - 1
    for node in range(low, high + 1):
        tree[node] = tree[0]
    while low > 1:
        low, high = low // 2, high // 2
        for node in range(low, high + 1):
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@guarded_kernel
def set_priorities(priorities: Priorities, places: np.ndarray, errors: np.ndarray) -> None:
    """An error of exactly zero changes nothing, since all errors are that until the values have a scale."""
    tree, nodes = priorities.tree, priorities.nodes
    for j in range(len(nodes)):
        nodes[j] = len(tree) // 2 + places[j]
        if places[j] < 0 or not tree[nodes[j]] > 0:
            raise IndexError("A priority was given for a transition that the replay buffer doesn't hold")
    for j in range(len(nodes)):
        if 0 < errors[j] < np.inf:
            tree[nodes[j]] = np.float32(errors[j] + LEAST_ERROR) ** np.float32(priorities.exponent)
            tree[0] = max(tree[0], tree[nodes[j]])
    _sum_upwards(tree, nodes)


@subroutine
def draw_by_priority(priorities: Priorities, generator: np.ndarray, places: np.ndarray) -> None:
    """Draw one transition from each of as many equal parts of the total priority as there are ``places``."""
    tree, masses, size, first_leaf = priorities.tree, priorities.masses, len(places), len(priorities.tree) // 2
    for j in range(size):
        masses[j], places[j] = (j + draw_uniform(generator)) * tree[1] / size, 1
    while places[0] < first_leaf:
        for j in range(size):
            child = np.uint64(2 * places[j])
            left, right = tree[child], tree[child + np.uint64(1)]
            goes_right = (masses[j] >= left) & (right > 0)  # rounding must not lead to an empty place
            masses[j], places[j] = masses[j] - left * goes_right, 2 * places[j] + goes_right
    least = np.inf
    for j in range(size):
        masses[j], places[j] = tree[places[j]], places[j] - first_leaf
        least = min(least, masses[j])
    for j in range(size):
        priorities.weights[j] = np.float32(least / masses[j]) ** np.float32(priorities.correction)
