"""The bilevel paper's algorithms: their updates, the limits in its theorems, and their convergence."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse

from sb3_twotimescale.checks import DivergenceError
from sb3_twotimescale.schedules import PowerLaw, check_step_sizes
from sb3_twotimescale.tabular import FiniteMDP, TabularActorCritic, TabularQLearning, TabularTD, garnet, solve, taxicab
from tests.tabular import reference
from tests.tabular.test_agent import ShiftedSpacesEnv

RNG = np.random.default_rng(0)
BASE = reference.make_random_mdp(1, 8, 3, 3)
MDP = FiniteMDP(BASE.transitions, rewards=RNG.normal(size=(8, 3)), available=BASE.available, ends=RNG.random(8) / 3)
FEATURES = RNG.normal(size=(8, 3, 4)) / 2
POLICY = reference.compute_softmax(RNG.normal(size=(8, 3)), MDP.available)
LAKE = FiniteMDP.from_gymnasium("FrozenLake-v1")
ignore_unimproved_warning = pytest.mark.filterwarnings("ignore:This run ended worse")


def make_single_state_mdp(*rewards):
    return FiniteMDP(np.ones((1, len(rewards), 1)), rewards=[rewards])


@ignore_unimproved_warning
@pytest.mark.parametrize("tau", [PowerLaw(0.02, 0.9, 1000), PowerLaw(0.7, 0.9, 1000), PowerLaw(1, 0)], ids=str)
@pytest.mark.parametrize("radius", [None, 0.3])
@pytest.mark.parametrize("is_table", [True, False], ids=["table", "features"])
@pytest.mark.parametrize("is_control", [True, False], ids=["q-learning", "td"])
def test_lazy_target_matches_dense_equations(is_control, is_table, radius, tau):
    learning_rate = PowerLaw(0.2, 0.6, 1000)
    shape = (8, 3) if is_control else (8,)
    features = FEATURES if is_control else FEATURES[:, 0]
    if is_table:
        features = np.eye(np.prod(shape)).reshape(*shape, -1)
    sampling_weights = np.random.default_rng(1).random(shape)
    settings = {"gamma": 0.9, "tau": tau, "learning_rate": learning_rate, "projection_radius": radius, "seed": 1}
    settings |= {"features": None if is_table else features, "sampling": sampling_weights}
    agent = TabularQLearning(MDP, **settings) if is_control else TabularTD(MDP, POLICY, **settings)
    rho = sampling_weights * MDP.available if is_control else sampling_weights[:, None] * POLICY
    omega, theta = reference.run_value_learning(MDP, 600, 1, tau, learning_rate, 0.9, features, rho, radius)
    assert_allclose(agent.learn(600, log_interval=250).weights.ravel(), omega, atol=1e-10)
    assert_allclose(agent.fast_weights.ravel(), theta, atol=1e-10)
    assert (agent.history["projection_rate"][-1] > 0) == (radius is not None)


@pytest.mark.parametrize(("radius", "omega", "factor"), [(10, [3, 4], 1), (2 * 13**0.5 / 3, [4 / 3, 2], 1.5)])
def test_theorem_4_2_interior_and_boundary_limits(radius, omega, factor):
    """Termination with probability 0.5 has the same values as a discount factor of 0.5, and adds noise."""
    mdp = FiniteMDP(np.ones((1, 2, 1)), rewards=[[1, 2]], ends=[0.5])
    agent = TabularQLearning(mdp, gamma=1, projection_radius=radius, seed=0).learn(5e6, log_interval=5e6)
    assert_allclose(agent.weights[0], omega, atol=0.04)
    assert_allclose(agent.fast_weights[0], factor * np.array(omega), atol=0.5)


def test_theorem_4_4_boundary_limit():
    step_sizes = {"actor_learning_rate": PowerLaw(0.01, 0.9, 1e4), "learning_rate": PowerLaw(0.02, 0.6, 1e4)}
    mdp = make_single_state_mdp(1, 0)
    agent = TabularActorCritic(mdp, gamma=0.5, projection_radius=1, seed=0, **step_sizes).learn(2e6)
    assert_allclose(agent.actor[0], [0.5**0.5, -(0.5**0.5)], atol=0.01)
    assert_allclose(agent.critic, 2 / (1 + np.exp(-(2**0.5))), atol=0.03)


def test_theorem_4_4_interior_limit():
    """In Sutton and Barto's short corridor all states are aliased, and the optimal P(right) is 2 − √2."""
    corridor = FiniteMDP(np.eye(4)[[[0, 1], [2, 0], [1, 3], [3, 3]]], costs=[1, 1, 1, 0], terminal=[3], start=0)
    settings = {"actor_learning_rate": PowerLaw(0.001, 0.9, 1e4), "learning_rate": PowerLaw(0.02, 0.6, 1e4)}
    settings |= {"policy_features": np.broadcast_to([[0], [1]], (4, 2, 1)), "projection_radius": 10}
    agent = TabularActorCritic(corridor, gamma=1, seed=0, **settings).learn(5e6, log_interval=5e6)
    assert agent.probabilities[0, 1] == pytest.approx(2 - 2**0.5, abs=0.01)
    assert agent.critic[0] == pytest.approx(6 + 4 * 2**0.5, rel=0.02)


def test_bairds_counterexample_converges_only_with_slow_target():
    features = np.zeros((7, 8))
    features[range(6), range(6)] = 2
    features[:6, 7] = 1
    features[6, 6:] = (1, 2)
    mdp = FiniteMDP(np.eye(7)[[[6]] * 7], rewards=np.zeros(7))
    settings = {"gamma": 0.9, "features": features, "sampling": "uniform", "initial_weights": [1] * 6 + [10, 1]}
    assert abs(TabularTD(mdp, seed=0, **settings).learn(1e5).values).max() < 1e-6
    with pytest.raises(DivergenceError, match=r"α = 1 .*`tau`"):
        TabularTD(mdp, tau=1, learning_rate=0.01, seed=0, **settings).learn(1e6)


@pytest.mark.parametrize("env_id", ["Taxi-v4", "FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1"])
@pytest.mark.parametrize("learner_class", [TabularQLearning, TabularActorCritic])
def test_defaults_converge_on_toy_text(learner_class, env_id):
    mdp = FiniteMDP.from_gymnasium(env_id)
    agent = learner_class(mdp, gamma=0.99, seed=0).learn(1e7, log_interval=1e7)
    assert agent.history["value"][-1] == mdp.evaluate(agent.probabilities, gamma=0.99).value
    assert agent.history["value"][-1] == pytest.approx(solve(mdp, gamma=0.99).value, rel=0.02)


def test_q_learning_converges_and_is_invariant_to_payoff_scale():
    mdp = taxicab()
    agent = TabularQLearning(mdp, gamma=0.9, seed=0).learn(1e6)
    assert_allclose(agent.q_values, solve(mdp, gamma=0.9).q_values, rtol=0.005)
    assert agent.history["estimated_value"][-1] == pytest.approx(agent.history["value"][-1], rel=0.005)
    assert agent.history["value_error"][-1] < 0.5
    assert check_step_sizes(agent.tau, agent.learning_rate).reasons == ()
    rescaled_mdp = FiniteMDP(mdp.transitions, costs=1000 * mdp.costs + 1e6, available=mdp.available)
    assert_allclose(TabularQLearning(rescaled_mdp, gamma=0.9, seed=0).learn(1e6).q_values, 1e7 - 1000 * agent.q_values)


def test_linear_td_converges_to_on_policy_fixed_point():
    mdp = garnet(20, 2)
    features = np.c_[np.ones(20), np.random.default_rng(0).normal(size=(20, 3))]
    evaluation = mdp.evaluate()
    weighted_features = features.T * evaluation.stationary
    fixed_point = np.linalg.solve(
        weighted_features @ (features - 0.9 * evaluation.chain.matrix @ features),
        weighted_features @ mdp.costs.mean(axis=1),
    )
    agent = TabularTD(mdp, gamma=0.9, features=sparse.csr_matrix(100 * features), seed=0).learn(3e6)
    assert_allclose(100 * agent.weights, fixed_point, atol=0.01)


@pytest.mark.parametrize("learner_class", [TabularQLearning, TabularTD])
def test_trajectory_sampling_converges_to_exact_values(learner_class):
    agent = learner_class(MDP, gamma=0.9, sampling="trajectory", seed=0).learn(3e6)
    assert agent.history["value_error"][-1] < 0.05


def test_trajectory_sampling_rejects_non_terminal_absorbing_state():
    arguments = {"transitions": [[[0.5, 0.5]], [[0, 1]]], "costs": [1, 0], "start": 0}
    for learner_class, settings in [(TabularTD, {"features": np.eye(2)}), (TabularActorCritic, {"gamma": 1})]:
        with pytest.raises(ValueError, match=r"State 1 is absorbing.*`terminal`"):
            learner_class(FiniteMDP(**arguments), **settings)
        agent = learner_class(FiniteMDP(**arguments, terminal=[1]), seed=0, **settings).learn(1e6)
        assert agent.history["estimated_value"][-1] == pytest.approx(2, abs=0.3)


def test_q_learning_from_env():
    env = gym.make("CliffWalking-v1")
    agent = TabularQLearning(env, gamma=1, seed=0).learn(100_000)
    assert FiniteMDP.from_gymnasium(env).evaluate(agent.probabilities.argmax(axis=1), gamma=1).value == -13
    assert agent.history["estimated_value"][-1] == pytest.approx(-13, abs=0.1)
    assert np.isnan(agent.history["value"]).all()


def test_envs_with_shifted_spaces():
    actor_critic = TabularActorCritic(ShiftedSpacesEnv(), gamma=0.5, reward_range=(0, 1), seed=0).learn(3000)
    q_learner = TabularQLearning(ShiftedSpacesEnv(), gamma=0.5, seed=0).learn(3000)
    for agent in (actor_critic, q_learner):
        assert_array_equal(agent.predict([5, 6], deterministic=True)[0], [-1, 1])
    td_learner = TabularTD(ShiftedSpacesEnv(), [0, 1], gamma=0.5).learn(5000)
    assert_allclose(td_learner.predict_value([5, 6]), [4 / 3, 2 / 3], atol=1e-3)
    with pytest.raises(ValueError, match=r"At step 40.*the reward nan"):
        TabularQLearning(ShiftedSpacesEnv((5, np.nan))).learn(100)


def test_bootstraps_on_truncation_but_not_termination():
    truncating_env = make_single_state_mdp(1).to_env(2)
    terminating_env = FiniteMDP([[[1.0]]], rewards=[1], ends=[1]).to_env()
    for env, value in [(truncating_env, 2), (terminating_env, 1)]:
        assert TabularTD(env, gamma=0.5, seed=0).learn(4000).values[0] == pytest.approx(value, abs=1e-3)
        agent = TabularActorCritic(env, gamma=0.5, reward_range=(0, 1), seed=0).learn(2000)
        assert agent.critic[0] == pytest.approx(value, abs=1e-3)


def test_from_transitions_converges_to_empirical_values():
    """Sutton and Barto's "You are the predictor": A leads to B once, and B has reward 1 in six of eight episodes."""
    agent = TabularTD.from_transitions(
        observations=[0] + [1] * 8,
        rewards=[0, 0, 0] + [1] * 6,
        next_observations=[1] + [-1] * 8,
        terminated=[False] + [True] * 8,
        gamma=1,
        seed=0,
    )
    assert_allclose(agent.learn(1e5).values, [0.75, 0.75], atol=1e-6)


def test_from_transitions_with_features_converges_to_lstd_solution():
    rng = np.random.default_rng(0)
    trajectory = rng.binomial(9, 0.3, 2001)
    states = trajectory[:-1]
    next_states = trajectory[1:]
    rewards = rng.normal(1, 1, 2000) + np.sqrt(states)
    features = np.c_[np.ones(10), np.arange(10) / 9]
    phi = features[states]
    expected_weights = np.linalg.solve(phi.T @ (phi - 0.5 * features[next_states]), phi.T @ rewards)
    agent = TabularTD.from_transitions(states, rewards[:, None], next_states, gamma=0.5, features=features, seed=0)
    assert_allclose(agent.learn(2e6).weights, expected_weights, rtol=0.01)


def test_unobserved_next_state_requires_termination_or_features():
    dataset = ([0, 1], [1, 3], [1, 2])
    with pytest.raises(ValueError, match="not in `observations`, such as state 2"):
        TabularTD.from_transitions(*dataset, gamma=0.5)
    episodic = TabularTD.from_transitions(*dataset, [False, True], gamma=0.5, seed=0)
    assert_allclose(episodic.learn(1e5).values[:2], [2.5, 3])
    linear = TabularTD.from_transitions(*dataset, gamma=0.5, features=np.ones((3, 1)), seed=0)
    assert_allclose(linear.learn(1e5).values, 4, rtol=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1]}, "their lengths are"),
        ({"rewards": [1, np.nan]}, "`rewards` is nan in row 1"),
        ({"observations": [0, 0.5]}, "`observations` is 0.5 in row 1"),
        ({"observations": np.eye(2)}, "one number for each transition"),
        ({"next_observations": [1, 1e15]}, "`next_observations` is 1e.15 in row 1"),
        ({"n_states": 1}, "a state from 0 to 0"),
        ({"terminated": [0, 2]}, "`terminated` is 2"),
    ],
)
def test_invalid_transitions_raise(changes, message):
    with pytest.raises(ValueError, match=message):
        TabularTD.from_transitions(**{"observations": [0, 1], "rewards": [1, 2], "next_observations": [1, 0]} | changes)


@ignore_unimproved_warning
@pytest.mark.parametrize(
    "make_agent",
    [
        lambda: TabularQLearning(LAKE, seed=0),
        lambda: TabularQLearning(MDP, features=FEATURES, projection_radius=0.3, sampling="trajectory", seed=0),
        lambda: TabularTD(MDP, POLICY, features=FEATURES[:, 0], seed=0),
        lambda: TabularTD.from_transitions([0, 1, 1], [1, 2, 3], [1, 0, 1], seed=0),
    ],
)
def test_result_is_independent_of_learn_calls_and_save(make_agent, tmp_path):
    uninterrupted = make_agent().learn(4000, log_interval=1000)
    interrupted = make_agent().learn(2000, log_interval=1000)
    interrupted.predict(0)
    interrupted.save(tmp_path / "agent")
    loaded = type(interrupted).load(tmp_path / "agent").learn(2000, log_interval=1000, reset_num_timesteps=False)
    assert_array_equal(loaded.weights, uninterrupted.weights)
    assert_equal(loaded.history, uninterrupted.history)


def test_load_accepts_env_and_setting_changes(tmp_path):
    TabularQLearning(LAKE, seed=0).learn(1e5).save(tmp_path / "agent")
    frozen = TabularQLearning.load(tmp_path / "agent", "FrozenLake-v1", tau=0)
    assert_allclose(frozen.weights, frozen.learn(500).weights, atol=1e-12)
    frozen.save(tmp_path / "free")
    assert_array_equal(TabularQLearning.load(tmp_path / "free").probabilities, frozen.probabilities)
    agent = TabularQLearning.load(tmp_path / "agent", gamma=0.5).learn(1e6)
    assert agent.history["value_error"][-1] < 0.01


def test_q_learning_initial_policy_and_initial_weights():
    optimum = solve(MDP, gamma=0.9)
    assert_allclose(TabularQLearning(MDP, gamma=0.9, initial_policy=optimum.policy).q_values, optimum.q_values)
    assert_allclose(TabularQLearning(MDP, gamma=0.9, initial_weights=optimum.q_values).q_values, optimum.q_values)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "`gamma` must be"),
        ({"gamma": 1}, "is not finite"),
        ({"tau": 3}, "`tau` must be"),
        ({"exploration_rate": -1}, "`exploration_rate`"),
        ({"features": np.ones((3, 2))}, r"expected \(3, 3, k\)"),
        ({"features": np.full((9, 2), np.inf)}, "not finite at state 0"),
        ({"sampling": "random"}, "`sampling` must be one of"),
        ({"sampling": np.zeros((3, 3))}, "not all 0"),
        ({"initial_weights": [1]}, r"expected \(3, 3\)"),
        ({"env": "FrozenLake-v1", "sampling": "uniform"}, "sampling='uniform' requires a FiniteMDP"),
        ({"env": "FrozenLake-v1", "initial_policy": np.zeros(16)}, "needs a FiniteMDP"),
        ({"env": "CartPole-v1"}, "TabularQLearning needs Discrete spaces"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        TabularQLearning(**{"env": taxicab()} | settings)
