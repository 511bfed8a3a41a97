"""The empirical Markov chain of a dataset of transitions."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_twotimescale.checks import integer
from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem.arrays import read_array

MAX_STATES = 10**7


def build_empirical_mdp(
    observations: ArrayLike,
    rewards: ArrayLike,
    next_observations: ArrayLike,
    terminated: ArrayLike | None,
    n_states: int | None,
) -> tuple[FiniteMDP, np.ndarray]:
    """Build the one-action MDP whose probabilities and rewards are the dataset's empirical means.

    A state that is not in ``observations`` gets a self-loop. It is terminal if any transition terminates, and
    otherwise has the dataset's mean reward.

    :return: the MDP, and the number of transitions from each state
    """
    if terminated is None:
        terminated = np.zeros(np.shape(rewards))
    states, rewards, next_states, ends = _read_columns(
        observations=observations, rewards=rewards, next_observations=next_observations, terminated=terminated
    )
    _check_column("rewards", rewards, np.isfinite(rewards), "a finite number")
    _check_column("terminated", ends, (ends == 0) | (ends == 1), "True or False")
    max_n_states = MAX_STATES if n_states is None else integer("n_states", n_states, 1, MAX_STATES)
    expected_state = f"a state from 0 to {max_n_states - 1}"
    _check_column("observations", states, _is_state_index(states, max_n_states), expected_state)
    has_next_state = _is_state_index(next_states, max_n_states)
    _check_column("next_observations", next_states, has_next_state | (ends == 1), expected_state)
    states = states.astype(int)
    next_states = np.where(has_next_state, next_states, states).astype(int)
    n_states = max(states.max(), next_states.max()) + 1 if n_states is None else max_n_states

    counts = np.bincount(states, minlength=n_states)
    unobserved_states = np.flatnonzero(counts == 0)
    coordinates = (np.concatenate([states, unobserved_states]), np.concatenate([next_states, unobserved_states]))
    probabilities = np.concatenate([1 / counts[states], np.ones(len(unobserved_states))])
    ends = np.concatenate([ends, np.full(len(unobserved_states), ends.max())])
    transitions = sparse.csr_array((probabilities, coordinates), shape=(n_states, n_states))
    end_probabilities = sparse.csr_array((probabilities * ends, coordinates), shape=(n_states, n_states))
    end_probabilities.data /= transitions.data

    mean_rewards = np.bincount(states, rewards, n_states) / counts.clip(1)
    mean_rewards[unobserved_states] = 0 if ends.any() else rewards.mean()
    mdp = FiniteMDP(transitions, rewards=mean_rewards, ends=end_probabilities, start=counts / counts.sum())
    return mdp, counts


def _read_columns(**arguments: ArrayLike) -> list[np.ndarray]:
    """Convert ``arguments`` to one-dimensional arrays of equal length."""
    columns = {}
    for name, value in arguments.items():
        column = read_array(name, value)
        if column.size == 0 or column.ndim == 0 or column.size != len(column):
            raise ValueError(f"`{name}` has shape {column.shape}, expected one number for each transition.")
        columns[name] = column.ravel()
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays need one entry per transition, but their lengths are {lengths}.")
    return list(columns.values())


def _is_state_index(column: np.ndarray, n_states: int) -> np.ndarray:
    return (column >= 0) & (column < n_states) & (column == np.floor(column))


def _check_column(name: str, column: np.ndarray, is_valid: np.ndarray, expected: str) -> None:
    if not is_valid.all():
        row = is_valid.argmin()
        raise ValueError(f"`{name}` is {column[row]:g} in row {row}, expected {expected}.")
