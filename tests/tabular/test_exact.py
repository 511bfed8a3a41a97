"""Evaluation and `solve` against closed forms, dense algebra, finite differences and linear programs."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sb3_twotimescale.tabular import FiniteMDP, access_control, garnet, river_swim, solve, taxicab
from sb3_twotimescale.tabular.exact import linear, preconditioner
from tests.tabular import reference

random_mdps = st.builds(
    reference.make_random_mdp, st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 4), st.integers(1, 3)
)


def make_random_logits(mdp):
    return np.random.default_rng(0).normal(size=mdp.available.shape)


def compute_gain_bounds(mdp, bias):
    """For any h, the optimal gain lies between the minimum and the maximum of Th − h."""
    values = mdp.sign * bias
    q_values = np.where(mdp.available, mdp.costs + mdp.compute_expectation(values), np.inf)
    residual = q_values.min(axis=1) - values
    return mdp.sign * np.array([residual.min(), residual.max()])


def test_known_optima():
    assert solve(taxicab()).gain == pytest.approx(1588 / 119, rel=1e-13)
    assert_array_equal(solve(taxicab()).policy, [1, 1, 1])
    assert solve(river_swim()).gain == pytest.approx(7203 / 16805, rel=1e-13)
    assert solve(access_control()).gain == pytest.approx(2.747642, abs=5e-7)


@given(random_mdps)
@settings(max_examples=150)
def test_solve_matches_linear_program(mdp):
    assert_allclose(solve(mdp).gains, reference.solve_linear_program(mdp), atol=1e-7)


@given(random_mdps, st.sampled_from([0, 0.5, 0.99]))
def test_discounted_solve_matches_linear_program(mdp, gamma):
    optimum = solve(mdp, gamma=gamma)
    assert_allclose(optimum.values, reference.solve_linear_program(mdp, gamma), atol=1e-6)
    assert_allclose(mdp.sign * (mdp.sign * optimum.q_values).min(axis=1), optimum.values, atol=1e-8)


@given(random_mdps)
@settings(max_examples=60)
def test_evaluation_matches_dense_algebra(mdp):
    policy = reference.compute_softmax(make_random_logits(mdp), mdp.available)
    chain = np.einsum("sa,sat->st", policy, reference.get_dense_transitions(mdp))
    gains, bias = reference.compute_gains_and_bias(mdp, policy)
    result = mdp.evaluate(policy)
    assert_allclose(result.gains, gains, atol=1e-9)
    assert result.gain == pytest.approx(mdp.start @ gains, abs=1e-9)
    assert_allclose(result.bias, bias, atol=1e-7)
    assert_allclose(result.stationary, mdp.start @ reference.compute_limit_matrix(chain), atol=1e-10)
    assert_allclose((policy * np.where(mdp.available, result.q_values, 0)).sum(axis=1), bias, atol=1e-7)

    resolvent = np.linalg.inv(np.eye(mdp.n_states) - 0.9 * chain)
    discounted = mdp.evaluate(policy, gamma=0.9)
    assert_allclose(discounted.values, resolvent @ (policy * mdp.payoffs).sum(axis=1), atol=1e-10)
    assert_allclose(discounted.occupancy, 0.1 * mdp.start @ resolvent, atol=1e-12)


@pytest.mark.parametrize("gamma", [None, 0.9])
@given(mdp=random_mdps)
def test_gradient_matches_finite_differences(mdp, gamma):
    def compute_objective(logits):
        result = mdp.evaluate(reference.compute_softmax(logits, mdp.available), gamma=gamma)
        return result.gain if gamma is None else result.value

    logits = make_random_logits(mdp)
    direction = np.random.default_rng(1).normal(size=mdp.available.shape)
    gradient = mdp.evaluate(reference.compute_softmax(logits, mdp.available), gamma=gamma).gradient
    slope = (compute_objective(logits + 1e-5 * direction) - compute_objective(logits - 1e-5 * direction)) / 2e-5
    assert np.vdot(gradient, direction) == pytest.approx(slope, abs=1e-7)


def test_periodic_chain():
    optimum = solve(FiniteMDP([[[0, 1]], [[1, 0]]], costs=[0, 1]))
    assert optimum.gain == 0.5
    assert_allclose(optimum.bias, [-0.25, 0.25])


def test_solve_selects_absorbing_state_with_best_gain():
    assert_array_equal(solve(FiniteMDP(np.eye(2)[:, None], costs=[0, 1])).gains, [0, 1])
    branching_mdp = FiniteMDP(np.eye(3)[[[0, 0], [1, 1], [0, 1]]], costs=[[0, 0], [1, 1], [1e12, 0]], start=2)
    assert solve(branching_mdp).gain == pytest.approx(0, abs=1e-12)  # the gain takes precedence over any one-time cost
    assert_allclose(copy.deepcopy(solve(branching_mdp)).stationary, [1, 0, 0])


def test_rare_exit_is_exact_or_rejected():
    assert_allclose(FiniteMDP([[[1, 1e-11]], [[0, 1]]], costs=[0, 1]).evaluate().gains, [1, 1])
    mdp = FiniteMDP([[[1, 1e-18]], [[0, 1]]], costs=[1, 0])
    for gamma in (None, 1):
        with pytest.raises(np.linalg.LinAlgError, match="ill-conditioned"):
            mdp.evaluate(gamma=gamma)
    assert mdp.evaluate(gamma=0.5).values[0] == pytest.approx(2)


def test_ill_conditioned_chain_raises():
    """The gain is 99.5 by symmetry, and double precision gives a different value."""
    mdp = reference.make_ring(np.arange(200.0), slip=0.1)
    with pytest.raises(np.linalg.LinAlgError, match="Under this policy"):
        mdp.evaluate(np.arange(200) // 50 % 2)


def test_policy_is_invariant_to_payoff_scale_and_large_penalties():
    mdp = garnet(30, 4)
    optimum = solve(mdp)
    rescaled = solve(FiniteMDP(mdp.transitions, costs=1000 * mdp.costs + 1e6))
    assert_array_equal(rescaled.policy, optimum.policy)
    assert rescaled.gain == pytest.approx(1000 * optimum.gain + 1e6, abs=1e-8)
    tiny_rewards = solve(FiniteMDP(mdp.transitions, rewards=-1e-20 * mdp.costs))
    assert_array_equal(tiny_rewards.policy, optimum.policy)
    penalised = np.where(np.arange(4) == (optimum.policy[:, None] + 1) % 4, 1e15, mdp.costs)
    assert solve(FiniteMDP(mdp.transitions, costs=penalised)).gain == pytest.approx(optimum.gain, rel=1e-12)


@pytest.mark.parametrize(
    "make_mdp",
    [
        lambda: garnet(100_000, 3),
        lambda: reference.make_ring(np.random.default_rng(0).random((100_000, 2)), slip=0.1),
        lambda: reference.make_ring(1.0 * (np.arange(5000) != 1234), slip=0.3),
        lambda: river_swim(3000),
        lambda: garnet(3000, 3, branching=1),
    ],
)
def test_large_problems_satisfy_optimality_equation(make_mdp):
    mdp = make_mdp()
    optimum = solve(mdp)
    assert_allclose(compute_gain_bounds(mdp, optimum.bias), optimum.gain, atol=1e-8)
    assert_allclose(optimum.stationary @ optimum.chain.matrix, optimum.stationary, atol=1e-12)


def test_long_queue_has_no_precision_loss():
    settings = {"service_rates": (0.2, 0.35, 0.6), "service_costs": (0, 3, 20)}
    long_queue = reference.make_queue(10_000, **settings)
    short_queue = reference.make_queue(60, **settings)
    assert solve(long_queue).gain == pytest.approx(reference.solve_linear_program(short_queue)[0], abs=1e-7)


def make_garnet_joined_to_ring(n_ring_states, jump_probability):
    """A Garnet of 3,000 states and a ring, with rare random jumps. A few states jump with probability 0.5."""
    rng = np.random.default_rng(0)
    ring = reference.make_ring(np.sin(np.linspace(0, 6.28, n_ring_states)), slip=0.3)
    components = (garnet(3000, 2), ring)
    n_states = 3000 + n_ring_states
    rows = np.arange(2 * n_states)
    probabilities = np.where(rows % 1000 < 2, 0.5, jump_probability)
    jumps = sparse.csr_array(
        (probabilities, (rows, rng.integers(n_states, size=len(rows)))), shape=(len(rows), n_states)
    )
    blocks = sparse.block_diag([component.transitions for component in components])
    transitions = sparse.diags_array(1 - probabilities) @ blocks + jumps
    return FiniteMDP(transitions, costs=np.vstack([component.costs for component in components]))


@pytest.mark.parametrize("jump_probability", [0, 1e-4])
def test_garnet_joined_to_ring_uses_preconditioned_solver(jump_probability, monkeypatch, capsys):
    monkeypatch.setattr(preconditioner, "MAX_FACTORIZATION_COST", 1e5)  # simulates a much larger problem
    mdp = make_garnet_joined_to_ring(3000, jump_probability)
    optimum = solve(mdp, progress_bar=True)
    assert "actions changed" in capsys.readouterr().err
    assert_allclose(compute_gain_bounds(mdp, optimum.bias), optimum.gain, atol=1e-7)
    assert_allclose(optimum.stationary @ optimum.chain.matrix, optimum.stationary, atol=1e-11)
    assert optimum.chain.system.method == linear.Method.PRECONDITIONED


@pytest.mark.parametrize("gamma", [0, 0.9, 0.999, 1 - 1e-8])
@pytest.mark.parametrize(
    "make_mdp",
    [
        lambda: reference.make_queue(500),
        lambda: river_swim(400),
        lambda: garnet(400, 4),
        lambda: garnet(400, 3, branching=1),
        lambda: reference.make_ring(np.random.default_rng(0).random((400, 2)), slip=0.1),
        lambda: reference.make_random_mdp(3, 80, 3, 2),
    ],
    ids=["queue", "river", "garnet", "deterministic", "ring", "multichain"],
)
def test_all_discounted_solvers_satisfy_optimality_equation(make_mdp, gamma, capsys):
    mdp = make_mdp()
    optimum = solve(mdp, gamma=gamma)
    size = abs(optimum.values).max()
    assert_allclose(mdp.sign * (mdp.sign * optimum.q_values).min(axis=1), optimum.values, rtol=0, atol=1e-11 * size)
    assert_allclose(mdp.evaluate(optimum.policy, gamma=gamma).values, optimum.values, rtol=0, atol=1e-9 * size)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("coupling", [0, 1e-5])
def test_iterative_solver_matches_lu_on_weakly_coupled_clusters(coupling, monkeypatch):
    clusters = sparse.block_diag([garnet(100, 1, seed=seed).transitions for seed in range(12)])
    mdp = FiniteMDP(
        (1 - coupling) * clusters + coupling * reference.make_shift_matrix(1200, 100), costs=np.arange(1200) % 7
    )
    monkeypatch.setattr(preconditioner, "MAX_FACTORIZATION_COST", 0)
    iterative = mdp.evaluate()
    results = iterative.gains, iterative.stationary, iterative.bias
    assert iterative.chain.system.method != linear.Method.LU
    monkeypatch.setattr(linear, "MAX_DIRECT_SOLVE_SIZE", 10**6)
    direct = mdp.evaluate()
    for actual, expected in zip(results, (direct.gains, direct.stationary, direct.bias), strict=True):
        assert_allclose(actual, expected, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 2, 0], "action 2 in state 1, where it is unavailable"),
        ([0, 0.5, 0], "action 0.5 in state 1"),
        ([0, 0], r"shape \(2,\)"),
        ([[1, 0, 0], [0.5, 0.4, 0], [1, 0, 0]], "not a probability distribution in state 1"),
        ([[1, 0, 0], [1, 0, 0], [np.nan, 0, 0]], "not a probability distribution in state 2"),
    ],
)
def test_invalid_policy_raises(policy, message):
    with pytest.raises(ValueError, match=message):
        taxicab().evaluate(policy)


@pytest.mark.parametrize("gamma", [1, 1.5, -0.1])
def test_invalid_gamma_raises(gamma):
    with pytest.raises(ValueError, match="gamma"):
        solve(taxicab(), gamma=gamma)
