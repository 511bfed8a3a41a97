"""The kernels against dense transcriptions of the equations, and against exact gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular import FiniteMDP, TabularActorCritic, garnet, taxicab
from tests.tabular import reference

pytestmark = pytest.mark.filterwarnings("ignore:Assumption E3", "ignore:This run ended worse")

SLOW_STEP = PowerLaw(0.3, 0.9, 1000)
FAST_STEP = PowerLaw(0.02, 0.6, 1000)
RNG = np.random.default_rng(0)
AVAILABLE = (RNG.random((20, 3)) < 0.7) | np.eye(3, dtype=bool)[RNG.integers(3, size=20)]
MDP = FiniteMDP(garnet(20, 3, branching=19).transitions, rewards=RNG.normal(size=(20, 3)), available=AVAILABLE)
EPISODIC_MDP = FiniteMDP(
    MDP.transitions, rewards=MDP.rewards, available=AVAILABLE, ends=np.linspace(0, 0.5, 20), start=3
)
POLICY_FEATURES = RNG.normal(size=(20, 3, 4)) / 2
CRITIC_FEATURES = RNG.normal(size=(20, 3, 5)) / 2


def assert_matches_reference(agent, x, y, z):
    costs = MDP.costs[AVAILABLE]
    assert_allclose(agent.actor.ravel(), x.ravel(), atol=1e-9)
    assert_allclose(agent.critic.ravel(), -np.ptp(costs) * y.ravel(), atol=1e-9)
    assert agent.estimated_gain == pytest.approx(-costs.min() - np.ptp(costs) * z)
    assert abs(x).max() > 0.05


@pytest.mark.parametrize("radius", [None, 0.5])
@pytest.mark.parametrize("trace_decay", [None, 0, 0.3, 0.9])
@pytest.mark.parametrize("critic_features", [None, CRITIC_FEATURES], ids=["compatible", "given"])
@pytest.mark.parametrize("policy_features", [None, POLICY_FEATURES], ids=["tabular", "log-linear"])
def test_lazy_traces_match_dense_equations(policy_features, critic_features, trace_decay, radius):
    features = {"policy_features": policy_features, "critic_features": critic_features}
    step_sizes = {"actor_learning_rate": SLOW_STEP, "learning_rate": FAST_STEP}
    agent = TabularActorCritic(
        MDP, "tadic", trace_decay=trace_decay, projection_radius=radius, seed=1, **features, **step_sizes
    )
    if trace_decay is None:
        trace_settings = {"regeneration_state": agent.regeneration_state}
    else:
        trace_settings = {"trace_decay": trace_decay}
    expected = reference.run_tadic(MDP, 700, 1, SLOW_STEP, FAST_STEP, radius=radius, **features, **trace_settings)
    assert_matches_reference(agent.learn(700, log_interval=300), *expected)


@pytest.mark.parametrize("radius", [None, 3.0])
@pytest.mark.parametrize("method", ["natural", "gradient"])
def test_advantage_methods_match_dense_equations(method, radius):
    slow_step = PowerLaw(5, 0.9, 1000)
    fast_step = PowerLaw(0.2, 0.6, 1000)
    agent = TabularActorCritic(
        MDP, method, actor_learning_rate=slow_step, learning_rate=fast_step, projection_radius=radius, seed=2
    )
    expected = reference.run_advantage_method(MDP, 1500, 2, slow_step, fast_step, method == "natural", radius)
    assert_matches_reference(agent.learn(1500), *expected)
    assert (agent.history["projection_rate"][-1] > 0) == (radius is not None)


def test_exploring_method_matches_dense_equations():
    slow_step = PowerLaw(0.3, 0.9, 50)
    fast_step = PowerLaw(0.5, 0.6, 50)
    agent = TabularActorCritic(EPISODIC_MDP, actor_learning_rate=slow_step, learning_rate=fast_step, seed=2)
    expected = reference.run_exploring_method(EPISODIC_MDP, 700, 2, slow_step, fast_step)
    assert_matches_reference(agent.learn(700), *expected)


@pytest.mark.parametrize("radius", [None, 0.5])
@pytest.mark.parametrize("has_features", [False, True])
def test_bilevel_method_matches_algorithm_3(has_features, radius):
    features = {"policy_features": POLICY_FEATURES, "critic_features": CRITIC_FEATURES[:, 0]} if has_features else {}
    step_sizes = {"actor_learning_rate": SLOW_STEP, "learning_rate": FAST_STEP}
    agent = TabularActorCritic(EPISODIC_MDP, gamma=0.8, projection_radius=radius, seed=1, **features, **step_sizes)
    agent.learn(700)
    omega, theta = reference.run_bilevel_actor_critic(
        EPISODIC_MDP, 700, 1, SLOW_STEP, FAST_STEP, 0.8, radius, **features
    )
    assert_allclose(agent.actor.ravel(), omega, atol=1e-9)
    assert_allclose(agent.critic, theta, atol=1e-9)
    assert abs(omega).max() > 0.05


def test_bilevel_method_samples_discounted_occupancy():
    """The mean update of a frozen actor equals the gradient of the initial state's value only under this sampling."""
    mdp = FiniteMDP(garnet(5, 3).transitions, costs=garnet(5, 3).costs, start=0)
    n_steps = 4_000_000
    alpha = 1e-13
    agent = TabularActorCritic(mdp, gamma=0.5, actor_learning_rate=0, learning_rate=1e-3, seed=0).learn(500_000)
    agent.actor_learning_rate = alpha
    mean_step = agent.learn(n_steps, log_interval=n_steps).actor / (n_steps * alpha)
    gradient = (1 - 0.5) * mdp.evaluate(gamma=0.5).gradient
    assert np.linalg.norm(-mean_step * np.ptp(mdp.costs) - gradient) < 0.02 * np.linalg.norm(gradient)


@pytest.mark.parametrize(
    "settings",
    [{"method": "tadic"}, {"policy_features": RNG.normal(size=(5, 3, 2))}, {"method": "gradient"}],
    ids=["tabular", "log-linear", "gradient"],
)
def test_mean_actor_update_equals_exact_gradient(settings):
    """Each of the paper's three misprints (the sign, the trace index and the trace reset) fails this test."""
    mdp = garnet(5, 3)
    n_steps = 4_000_000
    alpha = 1e-13
    agent = TabularActorCritic(mdp, seed=0, **settings).learn(500)  # gives a non-uniform policy
    agent.actor_learning_rate = 0
    agent.learning_rate = 3e-4
    initial_actor = agent.learn(500_000).actor
    agent.actor_learning_rate = alpha
    mean_step = (agent.learn(n_steps, log_interval=n_steps).actor - initial_actor) / (n_steps * alpha)
    gradient = mdp.evaluate(agent.probabilities).gradient
    if "policy_features" in settings:
        gradient = np.tensordot(gradient, settings["policy_features"])
    assert agent.history["gradient_norm"][-1] == pytest.approx(np.linalg.norm(gradient))
    error = -mean_step * np.ptp(mdp.costs) - gradient
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(gradient)


def test_traced_row_count_is_bounded_on_large_mdp():
    agent = TabularActorCritic(garnet(20_000, 2), trace_decay=0.9, seed=0).learn(200_000)
    assert 0 < np.isfinite(agent._arrays.applied_credit).sum() < 700


def test_cached_step_sizes_match_power_law_within_tolerance():
    agent = TabularActorCritic(taxicab(), "natural", seed=0).learn(300_000, log_interval=7001)
    history = agent.history
    assert_allclose(history["slow_step"], agent.actor_learning_rate.at(history["steps"] - 1), rtol=1e-4)
    assert_allclose(history["fast_step"], agent.learning_rate.at(history["steps"] - 1), rtol=1e-4)
