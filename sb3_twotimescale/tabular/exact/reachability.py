"""Reachability and safety analysis of an MDP's transition graph."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from sb3_twotimescale.jit import jit
from sb3_twotimescale.tabular.problem.model import Model


def compute_distances(matrix: sparse.csr_array, is_target: np.ndarray) -> np.ndarray:
    """Return the shortest path length in the (S, S) ``matrix`` from each state to a target; inf if there is no path."""
    if not is_target.any():
        return np.full(len(is_target), np.inf)
    return dijkstra(matrix.T, indices=np.flatnonzero(is_target), unweighted=True, min_only=True)


def find_absorbing_states(model: Model) -> np.ndarray:
    """Return the non-terminating absorbing states that are reachable from a non-absorbing initial state."""
    extended_model = model.absorbing
    graph = extended_model.compute_policy_transitions(extended_model.available.astype(float))
    is_absorbing = (np.diff(graph.indptr) == 1) & (graph.diagonal() > 0)
    is_source = (extended_model.start > 0) & ~is_absorbing
    is_reachable = np.isfinite(compute_distances(graph.T, is_source))
    return np.flatnonzero((is_absorbing & is_reachable)[: model.n_states])


def find_safe_actions(model: Model, allowed_actions: np.ndarray, is_unsafe: np.ndarray) -> np.ndarray:
    """Return the (S, A) mask of ``allowed_actions`` after which allowed actions can avoid ``is_unsafe`` forever."""
    predecessors = model.transitions.tocsc()
    safe_actions = allowed_actions & ~is_unsafe[:, None]
    _prune_unsafe_actions(predecessors.indptr, predecessors.indices, safe_actions, safe_actions.sum(axis=1))
    return safe_actions


def find_almost_sure_reach_set(model: Model, is_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of states from which some policy reaches a target with probability 1, and such a policy."""
    safe_actions = model.available
    while True:
        distances = compute_distances(model.compute_policy_transitions(safe_actions.astype(float)), is_target)
        pruned_actions = find_safe_actions(model, safe_actions, np.isinf(distances))
        if np.array_equal(pruned_actions, safe_actions):
            break
        safe_actions = pruned_actions

    # Select the safe action that is most likely to reduce the distance.
    transitions = model.transitions.tocoo(copy=True)
    transitions.data *= distances[transitions.col] < distances[transitions.row // model.n_actions]
    progress_probabilities = transitions.sum(axis=1).reshape(safe_actions.shape)
    policy = np.where(safe_actions, progress_probabilities, -1).argmax(axis=1)
    return np.isfinite(distances), policy


@jit
def _prune_unsafe_actions(
    indptr: np.ndarray, rows: np.ndarray, safe_actions: np.ndarray, safe_action_counts: np.ndarray
) -> None:
    """Remove from ``safe_actions``, up to a fixed point, each action that can lead to a state with no safe action.

    :param rows: with ``indptr``, the state-action rows that can lead to each state, in CSC form
    """
    n_states, n_actions = safe_actions.shape
    unsafe_stack = [state for state in range(n_states) if safe_action_counts[state] == 0]
    while unsafe_stack:
        state = unsafe_stack.pop()
        for entry in range(indptr[state], indptr[state + 1]):
            predecessor = rows[entry] // n_actions
            action = rows[entry] % n_actions
            if safe_actions[predecessor, action]:
                safe_actions[predecessor, action] = False
                safe_action_counts[predecessor] -= 1
                if safe_action_counts[predecessor] == 0:
                    unsafe_stack.append(predecessor)
