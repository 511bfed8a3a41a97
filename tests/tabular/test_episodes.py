"""Episodic problems, undiscounted returns and finite horizons, against dynamic programming and closed forms."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sb3_twotimescale.tabular import FiniteMDP, garnet, solve, taxicab
from sb3_twotimescale.tabular.problem import model
from tests.tabular import reference

TOY_TEXT_IDS = [env_id for env_id, spec in gym.registry.items() if "toy_text" in str(spec.entry_point)]
TOY_TEXT_CASES = [(env_id, {}) for env_id in TOY_TEXT_IDS if not env_id.startswith("Blackjack")]
TOY_TEXT_CASES += [("FrozenLake-v1", {"is_slippery": False}), ("Taxi-v4", {"is_rainy": True})]
WALK = np.eye(4)[[[1], [2], [3], [3]]]  # 0 → 1 → 2 → 3, which is absorbing


def run_value_iteration(table, gamma, n_sweeps):
    """Return the action values after ``n_sweeps`` sweeps of an env's transition ``table``."""
    n_states = len(table)
    n_actions = len(table[0])
    outcomes = []
    for row, (state, action) in enumerate(np.ndindex(n_states, n_actions)):
        outcomes += [(row, *outcome) for outcome in table[state][action]]
    rows, probabilities, next_states, rewards, terminated = map(np.array, zip(*outcomes, strict=True))
    q_values = np.zeros((n_states, n_actions))
    for _ in range(n_sweeps):
        targets = rewards + gamma * ~terminated * q_values.max(axis=1)[next_states]
        q_values = np.bincount(rows, probabilities * targets).reshape(n_states, n_actions)
    return q_values


def make_episodic_mdp(seed, n_states, n_actions):
    """Many of these MDPs have absorbing states, zero-cost cycles or negative-cost cycles."""
    rng = np.random.default_rng(seed)
    base = reference.make_random_mdp(seed, n_states, n_actions, 1 + seed % 2)
    costs = rng.choice([-1, 0, 0, 0, 1, 2, 2, 3], base.costs.shape)
    ends = rng.choice([0, 0, 0.5, 1], base.costs.shape)
    return FiniteMDP(base.transitions, costs=costs, available=base.available, ends=ends, start=n_states - 1)


@pytest.mark.parametrize(("name", "arguments"), TOY_TEXT_CASES, ids=str)
def test_toy_text_solutions_match_value_iteration(name, arguments):
    env = gym.make(name, **arguments).unwrapped
    mdp = FiniteMDP.from_gymnasium(name, **arguments)
    for gamma in 0.9, 0.99, 1:
        optimum = solve(mdp, gamma=gamma)
        expected = run_value_iteration(env.P, gamma, 4000)
        assert_allclose(optimum.q_values, expected, atol=1e-9)
        assert optimum.value == pytest.approx(env.initial_state_distrib @ expected.max(axis=1), abs=1e-9)
        assert_allclose(mdp.evaluate(optimum.policy, gamma=gamma).values, optimum.values, atol=1e-9)
    assert_allclose(solve(mdp, horizon=20).q_values[0], run_value_iteration(env.P, 1, 20), atol=1e-10)


@given(st.builds(make_episodic_mdp, st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 3)))
@settings(max_examples=300)
def test_undiscounted_solve_matches_policy_enumeration(mdp):
    n_states = mdp.n_states
    transitions = mdp.continuing.toarray().reshape(n_states, -1, n_states)
    min_totals = np.full(n_states, np.inf)
    has_negative_cycle = False
    for policy in itertools.product(*map(np.flatnonzero, mdp.available)):
        chain = np.eye(n_states + 1)
        chain[:n_states] = np.c_[transitions[range(n_states), policy], mdp.end_probabilities[range(n_states), policy]]
        costs = np.r_[mdp.costs[range(n_states), policy], 0]
        limit = reference.compute_limit_matrix(chain)
        totals = np.linalg.solve(np.eye(n_states + 1) - chain + limit, costs)
        is_finite = limit @ abs(costs) < 1e-9
        min_totals = np.minimum(min_totals, np.where(is_finite, totals, np.inf)[:n_states])
        has_negative_cycle |= (limit @ costs).min() < -1e-9
    if has_negative_cycle or np.isinf(min_totals[-1]):
        with pytest.raises(ValueError, match="is not finite"):
            solve(mdp, gamma=1)
    else:
        assert_allclose(np.nan_to_num(solve(mdp, gamma=1).values, nan=np.inf, posinf=np.inf), min_totals, atol=1e-9)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_episodic_evaluation_matches_dense_algebra(gamma):
    base = garnet(6, 3)
    rng = np.random.default_rng(0)
    ends = rng.random((6, 3, 6)) / 2
    mdp = FiniteMDP(base.transitions, rewards=base.costs, ends=ends, start=2)
    logits, direction = rng.normal(size=(2, 6, 3))
    policy = reference.compute_softmax(logits, True)
    chain = np.einsum("sa,sat->st", policy, reference.get_dense_transitions(base) * (1 - ends))
    resolvent = np.linalg.inv(np.eye(6) - gamma * chain)
    result = mdp.evaluate(policy, gamma=gamma)
    assert_allclose(result.values, resolvent @ (policy * base.costs).sum(axis=1))
    assert_allclose(result.visits, resolvent[2])
    assert_allclose(result.occupancy, resolvent[2] / resolvent[2].sum())
    upper_value = mdp.evaluate(reference.compute_softmax(logits + 1e-5 * direction, True), gamma=gamma).value
    lower_value = mdp.evaluate(reference.compute_softmax(logits - 1e-5 * direction, True), gamma=gamma).value
    assert np.vdot(result.gradient, direction) == pytest.approx((upper_value - lower_value) / 2e-5, abs=1e-7)


def test_gamblers_ruin_matches_closed_form():
    goal = 1000
    capital = np.arange(goal + 1)
    transitions = (reference.make_shift_matrix(goal + 1, 1) + reference.make_shift_matrix(goal + 1, -1)) / 2
    mdp = FiniteMDP([transitions], costs=capital % goal > 0, terminal=[0, goal])
    assert_allclose(solve(mdp, gamma=1).values, capital * (goal - capital), rtol=1e-9)


def test_infinite_return_raises_only_for_initial_states():
    cliff = FiniteMDP.from_gymnasium("CliffWalking-v1")
    with pytest.raises(ValueError, match=r"from state 36 is not finite: under this policy.*`gamma` below 1"):
        cliff.evaluate(np.zeros(48), gamma=1)
    policy = solve(cliff, gamma=1).policy
    policy[0] = 0
    assert cliff.evaluate(policy, gamma=1).values[[0, 36]].tolist() == [-np.inf, -13]
    with pytest.raises(ValueError, match="some policy has an unbounded return"):
        solve(taxicab(), gamma=1)
    with pytest.raises(ValueError, match="under every policy"):
        solve(garnet(), gamma=1)


def test_finite_return_is_preferred_to_small_recurring_cost():
    mdp = FiniteMDP(np.ones((1, 2, 1)), costs=[[1e-12, 1]], ends=[[0, 0.5]])
    assert solve(mdp, gamma=1).value == pytest.approx(2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"terminal": 3},
        {"terminal": {3}},
        {"terminal": [False, False, False, True]},
        {"terminal": [0, 0, 0, 1]},
        {"terminal": [3], "transitions": WALK * [[[1]], [[1]], [[1]], [[0]]], "available": [[1], [1], [1], [0]]},
        {"terminal": [3], "costs": np.ones((4, 1, 4))},
        {"ends": [0, 0, 1, 0]},
        {"ends": [[False], [False], [True], [False]]},
        {"ends": np.broadcast_to(np.arange(4) == 3, (4, 1, 4))},
    ],
    ids=str,
)
def test_terminal_and_ends_forms_are_equivalent_after_save_and_load(arguments, tmp_path):
    mdp = FiniteMDP(**{"transitions": WALK, "costs": [1, 1, 1, 0], "start": 0} | arguments)
    mdp.save(tmp_path / "walk.npz")
    for problem in mdp, FiniteMDP.load(tmp_path / "walk.npz"):
        assert_allclose(solve(problem, gamma=1).values, [3, 2, 1, 0])
        assert solve(problem).gain == 1
        env = problem.to_env()
        env.reset(seed=0)
        assert [env.step(0)[:3] for _ in range(3)] == [(1, -1, False), (2, -1, False), (3, -1, True)]


def test_load_reads_terminal_and_excludes_it_from_start(tmp_path):
    np.savez(tmp_path / "walk.npz", P=WALK.transpose(1, 0, 2), R=[1, 1, 1, 0], terminal=[3])
    assert solve(FiniteMDP.load(tmp_path / "walk.npz"), gamma=1).value == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"terminal": [4]}, "must list states from 0 to 3"),
        ({"terminal": [True, False]}, "must list states"),
        ({"terminal": np.ones((4, 1))}, "use `ends`"),
        ({"terminal": [2]}, "is 1 in the terminal state 2.*`ends`"),
        ({"terminal": [0, 1, 2, 3], "costs": np.zeros(4)}, "Every state is `terminal`"),
        ({"ends": [0, 0, 2, 0]}, "is 2.0 at state 2, action 0"),
        ({"ends": [2]}, "`ends` has shape"),
    ],
)
def test_invalid_terminal_or_ends_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP(WALK, **{"costs": [1, 1, 1, 0]} | arguments)


def test_restart_transition_limit_applies_only_to_average(monkeypatch):
    monkeypatch.setattr(model, "MAX_TRANSITIONS", 10)
    mdp = FiniteMDP(WALK, costs=np.ones(4), ends=np.full(4, 0.5))
    with pytest.raises(ValueError, match="Give a `start` with fewer states"):
        solve(mdp)
    assert solve(mdp, gamma=1).value == pytest.approx(2)


def test_env_termination_frequency_matches_ends():
    env = FiniteMDP([[[1.0]]], costs=[1], ends=[0.25]).to_env()
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    assert np.mean([env.step(0)[2] for _ in range(5000)]) == pytest.approx(0.25, abs=0.02)


def test_finite_horizon_matches_closed_form():
    """Roll a die up to three times and keep the last roll. The values are 7/2, 17/4 and 14/3."""
    mdp = FiniteMDP(np.full((6, 2, 6), 1 / 6), rewards=np.outer(np.arange(1, 7), [0, 1]), ends=[[0, 1]] * 6)
    optimum = solve(mdp, horizon=3)
    assert_allclose(optimum.values.mean(axis=1), [14 / 3, 17 / 4, 7 / 2, 0])
    assert_array_equal(optimum.policy, np.arange(1, 7) >= [[5], [4], [1]])
    assert_allclose(mdp.evaluate(optimum.policy, horizon=3).values, optimum.values)
    assert_allclose(mdp.evaluate(np.eye(2)[optimum.policy], horizon=3).values, optimum.values)
    assert solve(mdp, horizon=2, final_values=np.arange(1, 7)).value == pytest.approx(14 / 3)
    assert mdp.evaluate(horizon=10, gamma=0.8).value == pytest.approx(1.75 * (1 - 0.4**10) / (1 - 0.4))


def test_long_horizon_q_values_match_discounted_optimum():
    finite_horizon = solve(taxicab(), horizon=400, gamma=0.9)
    infinite_horizon = solve(taxicab(), gamma=0.9)
    assert_allclose(finite_horizon.q_values[0], infinite_horizon.q_values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": 0}, "`horizon` must be at least 1"),
        ({"horizon": 1e12}, "`horizon` must be"),
        ({"final_values": [0, 0, 0]}, "needs a `horizon`"),
        ({"horizon": 2, "final_values": [0, 0]}, "`final_values` must be"),
        ({"horizon": 3, "policy": np.eye(3)}, "could be"),
        ({"horizon": 2, "policy": [[0, 0, 0], [0, 2, 0]]}, r"`policy\[1\]` takes action 2 in state 1"),
    ],
)
def test_invalid_horizon_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        taxicab().evaluate(**arguments)
