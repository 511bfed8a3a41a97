"""Conversion of a Gymnasium toy-text env's transition table."""

import gymnasium as gym
import numpy as np
from scipy import sparse

from sb3_twotimescale.tabular.problem.arrays import MatrixLike


def read_transition_table(env: gym.Env) -> dict[str, MatrixLike]:
    """Return the ``FiniteMDP`` arguments for the table ``env.unwrapped.P``. Terminating transitions become ``ends``."""
    env_name = env.spec.id if env.spec else type(env.unwrapped).__name__
    table = getattr(env.unwrapped, "P", None)
    start = getattr(env.unwrapped, "initial_state_distrib", None)
    if table is None or start is None:
        raise ValueError(
            f"{env_name} has no transition table: the toy-text attributes `P` and `initial_state_distrib` are "
            "required. If its spaces are Discrete, TabularQLearning(env) learns it without a model."
        )
    if getattr(env.unwrapped, "fickle_passenger", False):
        raise ValueError(f"{env_name} has fickle_passenger=True, which its transition table `P` does not model.")

    n_states = len(table)
    n_actions = len(table[0])
    outcomes = []
    for state, action in np.ndindex(n_states, n_actions):
        for probability, next_state, reward, is_terminal in table[state][action]:
            if probability:
                outcomes.append((state * n_actions + action, probability, next_state, reward, is_terminal))
    rows, probabilities, next_states, rewards, terminated = map(np.array, zip(*outcomes, strict=True))

    shape = (n_states * n_actions, n_states)
    transitions = sparse.csr_array((probabilities, (rows, next_states)), shape=shape, dtype=float)
    ends = sparse.csr_array((probabilities * terminated, (rows, next_states)), shape=shape, dtype=float)
    ends.data /= transitions.data  # a weighted mean, since a table may list one next state several times
    expected_rewards = np.bincount(rows, probabilities * rewards).reshape(n_states, n_actions)
    return {"transitions": transitions, "rewards": expected_rewards, "start": start, "ends": ends}
