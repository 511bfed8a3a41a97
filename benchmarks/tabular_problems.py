"""The MDPs of the tabular benchmarks."""

import numpy as np
from scipy import sparse, stats

from sb3_twotimescale.tabular import FiniteMDP, garnet


def make_transition_matrix(*outcomes):
    """Return an (S, S) matrix. Each outcome is a pair of an (S,) array of next states and its probability."""
    n_states = len(outcomes[0][0])
    states = np.arange(n_states)
    return sum(
        sparse.csr_array((np.full(n_states, probability), (states, next_states)), shape=(n_states, n_states))
        for next_states, probability in outcomes
    )


def make_queue(n_states=100, arrival_rate=0.3, service_rates=(0.25, 0.32, 0.45), service_costs=(0, 10, 60)):
    """The action selects the service rate of a queue. Each waiting customer costs 1 per step."""
    lengths = np.arange(n_states)
    arrival = (np.minimum(lengths + 1, n_states - 1), arrival_rate)
    transitions = [
        make_transition_matrix(arrival, (np.maximum(lengths - 1, 0), rate), (lengths, 1 - arrival_rate - rate))
        for rate in service_rates
    ]
    return FiniteMDP(transitions, costs=lengths[:, None] + np.float64(service_costs))


def make_machine(n_grades=300, wear_rate=0.3, price=500.0):
    """Keep or replace a machine with ``n_grades`` grades of wear."""
    grades = np.arange(n_grades)
    keep = make_transition_matrix((np.minimum(grades + 1, n_grades - 1), wear_rate), (grades, 1 - wear_rate))
    replace = make_transition_matrix((np.zeros_like(grades), 1.0))
    costs = np.stack([10 * (grades / n_grades) ** 2, np.full(n_grades, price)], axis=1)
    return FiniteMDP([keep, replace], costs=costs)


def make_inventory(capacity=60, mean_demand=6.0, order_cost=60.0, holding_cost=1.0, shortage_cost=10.0):
    """Order any amount up to ``capacity``, with Poisson demand and lost sales. An (s, S) policy is optimal."""
    stock = np.arange(capacity + 1)
    stock_after_order = np.minimum(stock[:, None] + stock, capacity)
    demand_transitions = stats.poisson.pmf(stock[:, None] - stock, mean_demand)
    demand_transitions[:, 0] = stats.poisson.sf(stock - 1, mean_demand)
    mean_next_stock = demand_transitions @ stock
    mean_shortage = mean_demand - stock + mean_next_stock
    stock_costs = holding_cost * mean_next_stock + shortage_cost * mean_shortage
    costs = order_cost * (stock > 0) + stock_costs[stock_after_order]
    return FiniteMDP(demand_transitions[stock_after_order], costs=costs, available=stock[:, None] + stock <= capacity)


def make_routing(n_lengths=20, arrival_rate=0.45, service_rates=(0.35, 0.2), loss_cost=50.0):
    """Route each arrival to the queue of a fast or a slow server. A customer routed to a full queue is lost."""
    states = np.arange(n_lengths**2)
    fast_length, slow_length = np.divmod(states, n_lengths)
    fast_departure = (states - n_lengths * (fast_length > 0), service_rates[0])
    slow_departure = (states - (slow_length > 0), service_rates[1])
    is_full = np.stack([fast_length, slow_length], axis=1) == n_lengths - 1
    transitions = []
    for action, stride in enumerate((n_lengths, 1)):
        arrival = (states + stride * ~is_full[:, action], arrival_rate)
        transitions.append(make_transition_matrix(arrival, fast_departure, slow_departure))
    return FiniteMDP(transitions, costs=(fast_length + slow_length)[:, None] + loss_cost * arrival_rate * is_full)


def make_forest(n_ages=100, fire_probability=0.02):
    """Wait or cut a forest. A fire resets its age to 0, and older wood has a higher reward."""
    ages = np.arange(n_ages)
    zeros = np.zeros_like(ages)
    wait = make_transition_matrix((np.minimum(ages + 1, n_ages - 1), 1 - fire_probability), (zeros, fire_probability))
    cut = make_transition_matrix((zeros, 1.0))
    cut_rewards = 100 / (1 + np.exp((30 - ages) / 8)) - 10
    return FiniteMDP([wait, cut], rewards=np.stack([zeros, cut_rewards], axis=1))


def make_gambler(goal=100, win_probability=0.4):
    """Sutton and Barto's gambler's problem: bet on coin tosses until the capital is 0, or ``goal`` with reward 1."""
    capital = np.arange(goal + 1)
    stakes = np.arange(1, goal // 2 + 1)
    available = stakes <= np.minimum(capital, goal - capital)[:, None]
    win = np.eye(goal + 1)[np.minimum(capital[:, None] + stakes, goal)]
    loss = np.eye(goal + 1)[np.maximum(capital[:, None] - stakes, 0)]
    transitions = win_probability * win + (1 - win_probability) * loss
    rewards = np.broadcast_to(capital == goal, transitions.shape)
    return FiniteMDP(transitions, rewards=rewards, available=available, terminal=[0, goal], start=goal // 2)


def make_ring(costs, slip):
    """Step left or right on a ring. The step is reversed with probability ``slip``."""
    states = np.arange(len(costs))
    left = np.roll(states, 1)
    right = np.roll(states, -1)
    step_left = make_transition_matrix((left, 1 - slip), (right, slip))
    step_right = make_transition_matrix((right, 1 - slip), (left, slip))
    return FiniteMDP([step_left, step_right], costs=costs)


def make_ring_with_rare_jumps(n_states=50_000):
    """Step right or left on a ring, and jump to a fixed random state with probability 1e-4."""
    rng = np.random.default_rng(0)
    states = np.arange(n_states)
    transitions = []
    for direction in (1, -1):
        step = ((states + direction) % n_states, 0.7)
        slip = ((states - direction) % n_states, 0.3 - 1e-4)
        jump = (rng.integers(n_states, size=n_states), 1e-4)
        transitions.append(make_transition_matrix(step, slip, jump))
    costs = np.sin(2 * np.pi * states / n_states)[:, None] + 0.01 * rng.random((n_states, 2))
    return FiniteMDP(transitions, costs=costs)


def make_garnet_joined_to_ring(component_size=50_000, n_bridge_states=10):
    """A Garnet and a ring with rare jumps. In each, ``n_bridge_states`` states cross over with probability 0.5."""
    garnet_mdp = garnet(component_size, 2)
    ring_mdp = make_ring_with_rare_jumps(component_size)
    n_states = 2 * component_size
    rows = np.arange(2 * n_states)
    states = rows // 2
    crossing_probabilities = 0.5 * (states % (component_size // n_bridge_states) == 0)
    coordinates = (rows, (states + component_size) % n_states)
    crossings = sparse.csr_array((crossing_probabilities, coordinates), shape=(len(rows), n_states))
    blocks = sparse.block_diag([garnet_mdp.transitions, ring_mdp.transitions])
    transitions = sparse.diags_array(1 - crossing_probabilities) @ blocks + crossings
    return FiniteMDP(transitions, costs=np.vstack([garnet_mdp.costs - 1, ring_mdp.costs]))
