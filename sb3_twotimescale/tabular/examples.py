"""Built-in example MDPs."""

import numpy as np
from scipy import sparse, special

from sb3_twotimescale.checks import integer, number
from sb3_twotimescale.tabular.mdp import FiniteMDP
from sb3_twotimescale.tabular.problem.model import MAX_TRANSITIONS


def garnet(n_states: int = 50, n_actions: int = 5, branching: int = 3, seed: int | None = 0) -> FiniteMDP:
    """Generate a random MDP with costs uniform on [0, 1].

    :param n_states: the number of states; 50 by default
    :param n_actions: the number of actions per state; 5 by default
    :param branching: how many distinct states each action can lead to, with probabilities uniform on the simplex; 3 by
        default
    :param seed: the random seed; 0 by default
    """
    n_states = integer("n_states", n_states, 1)
    n_actions = integer("n_actions", n_actions, 1)
    branching = integer("branching", branching, 1, n_states)
    n_rows = n_states * n_actions
    integer("n_states · n_actions · branching", n_rows * branching, 1, MAX_TRANSITIONS)
    rng = np.random.default_rng(seed)
    next_states = np.empty((n_rows, branching), dtype=np.int32)
    # Floyd's algorithm for sampling without replacement, vectorized over the rows.
    for column, max_state in enumerate(range(n_states - branching, n_states)):
        candidates = rng.integers(max_state + 1, size=n_rows)
        is_duplicate = (next_states[:, :column] == candidates[:, None]).any(axis=1)
        next_states[:, column] = np.where(is_duplicate, max_state, candidates)
    probabilities = rng.dirichlet(np.ones(branching), size=n_rows)
    indptr = branching * np.arange(n_rows + 1)
    transitions = sparse.csr_array((probabilities.ravel(), next_states.ravel(), indptr), shape=(n_rows, n_states))
    return FiniteMDP(transitions, costs=rng.random((n_states, n_actions)))


def taxicab() -> FiniteMDP:
    """Howard's taxicab: in towns A, B and C, cruise, go to a stand, or wait for a radio call (not in B)."""
    weights = np.array(
        [
            [[2, 1, 1], [1, 12, 3], [2, 1, 5]],
            [[1, 0, 1], [1, 14, 1], [0, 0, 0]],
            [[1, 1, 2], [1, 6, 1], [12, 1, 3]],
        ]
    )
    fares = [
        [[10, 4, 8], [8, 2, 4], [4, 6, 4]],
        [[14, 0, 18], [8, 16, 8], [0, 0, 0]],
        [[10, 2, 8], [6, 4, 2], [4, 0, 8]],
    ]
    transitions = weights / weights.sum(axis=2, keepdims=True).clip(1)
    return FiniteMDP(transitions, rewards=fares, available=weights.any(axis=2), layout="sas")


def river_swim(n_states: int = 6) -> FiniteMDP:
    """RiverSwim: drift left (action 0) to a small reward, or swim right against the current to a large one.

    :param n_states: the length of the river; 6 by default
    """
    n_states = integer("n_states", n_states, 2, MAX_TRANSITIONS // 4)
    states = np.arange(n_states)
    left_states = np.maximum(states - 1, 0)
    drift_left = sparse.csr_array((np.ones(n_states), (states, left_states)), shape=(n_states, n_states))

    backward = np.full(n_states - 1, 0.05)
    backward[-1] = 0.4
    stay = np.full(n_states, 0.6)
    stay[0] = 0.4
    forward = np.full(n_states - 1, 0.35)
    forward[0] = 0.6
    swim_right = sparse.diags_array([backward, stay, forward], offsets=[-1, 0, 1])

    rewards = np.zeros((n_states, 2))
    rewards[0, 0] = 0.005
    rewards[-1, 1] = 1
    return FiniteMDP([drift_left, swim_right], rewards=rewards, start=0)


def access_control(n_servers: int = 10, release: float = 0.06) -> FiniteMDP:
    """Sutton and Barto's queue: reject (action 0) or serve a customer who pays 1, 2, 4 or 8, equally often.

    In state ``4 · free + k``, ``free`` servers are idle and the customer pays ``2**k``.

    :param n_servers: the number of servers; 10 by default
    :param release: the probability per step that a busy server is freed, including the step that assigns it; 0.06 by
        default
    """
    n_servers = integer("n_servers", n_servers, 1, 500)
    release = number("release", release, 0, 1)
    n_free, priority = np.divmod(np.arange(4 * (n_servers + 1)), 4)
    n_idle = n_free[:, None, None] - np.arange(2)[:, None]  # (S, A, 1): the free servers after each action
    n_busy = n_servers - n_idle
    n_released = np.maximum(n_free - n_idle, 0)  # (S, A, S): the releases that lead to each next state
    binomial = special.comb(n_busy, n_released) * release**n_released * (1 - release) ** (n_servers - n_free)
    transitions = np.where(n_free >= n_idle, binomial / 4, 0)
    rewards = np.outer(2.0**priority, [0, 1])
    return FiniteMDP(transitions, rewards=rewards, available=n_idle[..., 0] >= 0)
