"""Compilable ports of envs that sample from a transition table: a ``FiniteMDP``'s env, and Gymnasium's toy-text envs.

The table is in compressed sparse row format. The outcomes of state s and action a are the entries from
``firsts[s * A + a]`` up to ``firsts[s * A + a + 1]``. Each has a next state (``targets``), a reward (``rewards``), a
termination probability (``ends``) and a cumulative probability within its row (``totals``). Checkpoints store these
parameter names.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.envs import toy_text
from numpy.random import Generator
from numpy.typing import ArrayLike

from sb3_twotimescale.compiled.env import CompilableEnv, Params
from sb3_twotimescale.compiled.gymnasium_ports import PortedEnv

TOY_TEXT_CLASSES = (toy_text.FrozenLakeEnv, toy_text.CliffWalkingEnv, toy_text.TaxiEnv)


def sample_entry(cumulative_probabilities: np.ndarray, start: int, stop: int, rng: Generator) -> int:
    """Sample an index in ``range(start, stop)`` by binary search in ``cumulative_probabilities``."""
    low = start
    high = stop - 1
    threshold = rng.random() * cumulative_probabilities[high]
    while low < high:
        middle = (low + high) // 2
        if cumulative_probabilities[middle] > threshold:
            high = middle
        else:
            low = middle + 1
    return low


def reset_table(state: np.ndarray, params: Params, rng: Generator) -> None:
    """``state`` is (state index, last action or -1). The action is only used for rendering."""
    state[0] = sample_entry(params.start_totals, 0, len(params.start_totals), rng)
    state[1] = -1


def step_table(state: np.ndarray, action: int, params: Params, rng: Generator) -> tuple[float, bool]:
    row = params.rows[int(state[0]), action]
    entry = sample_entry(params.totals, params.firsts[row], params.firsts[row + 1], rng)
    state[0] = params.targets[entry]
    state[1] = action
    terminated = params.ends[entry] > 0 and (params.certain_ends or rng.random() < params.ends[entry])
    return params.rewards[entry], terminated


def mask_table(state: np.ndarray, mask: np.ndarray, params: Params) -> None:
    state_index = int(state[0])
    for action in range(len(mask)):
        mask[action] = params.rows[state_index, action] == state_index * len(mask) + action


def _make_table_params(
    rows: np.ndarray,
    outcome_counts: np.ndarray,
    start_distribution: np.ndarray,
    columns: Iterable[ArrayLike],
    certain_ends: bool,
) -> dict[str, ArrayLike]:
    """Build the ``params`` of a transition table.

    :param rows: the table row of each state and action, of shape (S, A)
    :param outcome_counts: the number of outcomes in each row
    :param start_distribution: the probability of each initial state
    :param columns: the probabilities, next states, rewards and termination probabilities of all outcomes
    :param certain_ends: whether each termination probability is 0 or 1, so that it consumes no random number
    """
    probabilities, targets, rewards, ends = (np.asarray(column, np.float64) for column in columns)
    row_offsets = np.append(0, np.cumsum(outcome_counts, dtype=np.int64))
    cumulative_sums = np.append(0.0, np.cumsum(probabilities))
    return {
        "rows": rows.astype(np.int64),
        "firsts": row_offsets,
        "totals": cumulative_sums[1:] - np.repeat(cumulative_sums[row_offsets[:-1]], outcome_counts),
        "targets": targets,
        "rewards": rewards,
        "ends": ends,
        "certain_ends": certain_ends,
        "start_totals": np.cumsum(start_distribution, dtype=np.float64),
    }


def make_mdp_port(original: Any) -> CompilableEnv:
    """Port the result of ``FiniteMDP.to_env``. An unavailable action is replaced by the first available one."""
    mdp = original.mdp
    transitions = mdp.transitions
    effective_actions = np.where(mdp.available, np.arange(mdp.n_actions), mdp.available.argmax(axis=1, keepdims=True))
    rows = np.arange(mdp.n_states)[:, None] * mdp.n_actions + effective_actions
    outcome_counts = np.diff(transitions.indptr)
    columns = (transitions.data, transitions.indices, np.repeat(mdp.rewards.ravel(), outcome_counts), mdp.ends)
    env = CompilableEnv(
        reset_table,
        step_table,
        original.observation_space,
        original.action_space,
        state_size=2,
        params=_make_table_params(rows, outcome_counts, mdp.start, columns, certain_ends=False),
        action_masks=mask_table,
        max_episode_steps=original.max_episode_steps,
    )
    env.spec = original.spec
    return env


class ToyTextPort(PortedEnv):
    """A port that reads ``original.P`` directly, because a ``FiniteMDP`` stores only expected rewards."""

    def __init__(self, original: Any) -> None:
        if getattr(original, "fickle_passenger", False):
            raise ValueError("Taxi with `fickle_passenger=True` can't be compiled: its transition table is incomplete")
        shape = (original.observation_space.n, original.action_space.n)
        table = [original.P[state][action] for state, action in np.ndindex(shape)]
        rows = np.arange(len(table)).reshape(shape)
        outcome_counts = np.array([len(row) for row in table])
        columns = zip(*(outcome for row in table for outcome in row), strict=True)
        params = _make_table_params(rows, outcome_counts, original.initial_state_distrib, columns, certain_ends=True)
        super().__init__(original, reset_table, step_table, state_size=2, params=params)

    def _render_original(self, state: np.ndarray, params: Params) -> Any:
        self.original.s = int(state[0])
        self.original.lastaction = None if state[1] < 0 else int(state[1])
        return self.original.render()
