"""The public interface of `TabularActorCritic`."""

import _thread
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sb3_twotimescale.checks import DivergenceError
from sb3_twotimescale.schedules import check_step_sizes
from sb3_twotimescale.tabular import (
    FiniteMDP,
    TabularActorCritic,
    UnimprovedWarning,
    access_control,
    garnet,
    river_swim,
    solve,
    taxicab,
)
from tests.tabular import reference

METHODS = ["exploring", "natural", "gradient", "tadic"]


def compute_relative_gap(mdp, agent):
    optimal_gain = solve(mdp).gain
    return (mdp.evaluate(agent.probabilities).gain - optimal_gain) / (mdp.evaluate().gain - optimal_gain)


class ShiftedSpacesEnv(gym.Env):
    """Observations 5 and 6 alternate. Action −1 is rewarded in observation 5, and action +1 in observation 6.

    :param invalid_result: an (observation, reward) pair to return at step 40
    """

    observation_space = gym.spaces.Discrete(2, start=5)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, invalid_result=None):
        self.invalid_result = invalid_result
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        self.state = 5
        return self.state, {}

    def step(self, action):
        assert action in (-1, 0, 1)
        rewarded_action = -1 if self.state == 5 else 1
        self.state = 6 if self.state == 5 else 5
        self.step_count += 1
        if self.invalid_result and self.step_count == 40:
            return *self.invalid_result, False, False, {}
        return self.state, float(action == rewarded_action), False, False, {}


@pytest.mark.parametrize("mdp", [taxicab(), river_swim(), access_control(), garnet(50, 5)], ids=repr)
def test_defaults_converge(mdp):
    agent = TabularActorCritic(mdp, seed=0).learn(2e6)
    assert compute_relative_gap(mdp, agent) < 0.02
    assert agent.history["gain"][-1] == mdp.evaluate(agent.probabilities).gain
    assert_array_equal(agent.history["steps"], np.arange(1, 21) * 100_000)
    assert agent.estimated_gain == pytest.approx(solve(mdp).gain, abs=0.15 * np.ptp(mdp.payoffs))


def test_slow_mixing_converges_with_exploring_and_warns_with_natural():
    mdp = reference.make_queue(100)
    assert mdp.evaluate(TabularActorCritic(mdp, seed=0).learn(1e7).probabilities).gain < 1.05 * solve(mdp).gain
    with pytest.warns(UnimprovedWarning, match=r"exact gain went from 30\.8"):
        TabularActorCritic(mdp, "natural", seed=0).learn(3e6)


def test_defaults_converge_on_episodic_average():
    mdp = FiniteMDP.from_gymnasium("Taxi-v4")
    assert compute_relative_gap(mdp, TabularActorCritic(mdp, seed=0).learn(1e7, log_interval=1e7)) < 0.01


@pytest.mark.parametrize("settings", [{"method": method} for method in METHODS] + [{"gamma": 0.9}], ids=str)
def test_initial_policy_is_applied_and_optimal_policy_is_preserved(settings):
    mdp = garnet(20, 3)
    initial_policy = np.random.default_rng(0).dirichlet(np.ones(3), 20)
    assert_allclose(TabularActorCritic(mdp, initial_policy=initial_policy, **settings).probabilities, initial_policy)
    optimal_policy = solve(mdp, gamma=settings.get("gamma")).policy
    agent = TabularActorCritic(mdp, initial_policy=optimal_policy, seed=0, **settings).learn(20_000)
    assert_array_equal(agent.probabilities.argmax(axis=1), optimal_policy)


def test_initial_policy_is_fitted_to_policy_features():
    mdp = taxicab()
    features = np.random.default_rng(0).normal(size=(3, 3, 2))
    initial_policy = reference.compute_softmax(features @ [1.0, -2.0], mdp.available)
    assert_allclose(TabularActorCritic(mdp, policy_features=features, initial_policy=initial_policy).actor, [1, -2])


def test_default_step_size_offset_grows_with_problem_size():
    assert TabularActorCritic(garnet(200, 10), "natural").learning_rate.offset == 1e6
    assert TabularActorCritic(garnet(2000, 10), "natural").actor_learning_rate.offset == 1e7


@pytest.mark.parametrize("method", METHODS)
def test_methods_converge_and_are_invariant_to_payoff_scale(method):
    mdp = taxicab()
    agent = TabularActorCritic(mdp, method, seed=0).learn(5e5)
    assert compute_relative_gap(mdp, agent) < 0.01
    assert check_step_sizes(agent.actor_learning_rate, agent.learning_rate).reasons == ()
    rescaled_mdp = FiniteMDP(mdp.transitions, costs=1000 * mdp.costs + 1e6, available=mdp.available)
    assert_allclose(
        TabularActorCritic(rescaled_mdp, method, seed=0).learn(5e5).probabilities, agent.probabilities, atol=1e-8
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (4, 1), (4, 3)])
def test_constant_costs_one_state_and_one_action(method, shape):
    mdp = FiniteMDP(np.full((*shape, shape[0]), 1 / shape[0]), costs=np.full(shape, 7))
    agent = TabularActorCritic(mdp, method, seed=0).learn(1000)
    assert_allclose(agent.probabilities, 1 / shape[1])
    assert agent.estimated_gain == agent.history["gain"][-1] == solve(mdp).gain == 7


@pytest.mark.parametrize(
    "settings", [{}, {"method": "tadic"}, {"trace_decay": 0.8, "projection_radius": 0.1}, {"gamma": 0.9}]
)
def test_result_is_independent_of_learn_calls_and_predict(settings):
    uninterrupted = TabularActorCritic(garnet(), seed=3, **settings)
    chunked = TabularActorCritic(garnet(), seed=3, **settings)
    for _ in range(10):
        chunked.learn(503, reset_num_timesteps=False, log_interval=200).predict(0)
    assert_array_equal(chunked.actor, uninterrupted.learn(5030).actor)
    assert chunked.num_timesteps == 5030
    assert (chunked.learn(10).num_timesteps, chunked.n_updates) == (10, 5040)


def test_assigned_settings_take_effect():
    agent = TabularActorCritic(taxicab(), "gradient", seed=0).learn(10_000)
    actor = agent.actor
    critic = agent.critic
    agent.actor_learning_rate = "0"
    assert_array_equal(agent.learn(1000).actor, actor)
    assert not np.allclose(agent.critic, critic)
    agent.projection_radius = 0.5
    with pytest.warns(UnimprovedWarning):
        assert np.linalg.norm(agent.learn(1).actor) == pytest.approx(0.5)


def test_predict():
    agent = TabularActorCritic(taxicab(), seed=0).learn(300)
    actions, state = agent.predict(np.ones(20_000, dtype=int))
    assert state is None
    assert_allclose(np.bincount(actions, minlength=3) / 20_000, agent.probabilities[1], atol=0.015)
    assert 2 not in actions
    assert agent.predict(2, deterministic=True)[0] == agent.probabilities[2].argmax()
    for observation in -1, 3, 0.5, np.nan, (0, {}):
        with pytest.raises(ValueError, match="observation"):
            agent.predict(observation)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "sarsa"}, "`method` must be one of"),
        ({"method": "natural", "trace_decay": 0.5}, '`trace_decay` requires method="tadic"'),
        ({"method": "gradient", "policy_features": np.ones((3, 3, 1))}, "`policy_features` requires"),
        ({"trace_decay": 0.5, "regeneration_state": 0}, "not both"),
        ({"trace_decay": 1}, "below 1"),
        ({"regeneration_state": 3}, "`regeneration_state` must be"),
        ({"critic_features": np.ones((3, 2))}, "`critic_features` has shape"),
        ({"policy_features": np.full((3, 3, 1), np.nan)}, "not finite at state 0"),
        ({"learning_rate": -1}, "`learning_rate`"),
        ({"learning_rate": lambda progress: 0.1}, "number or a PowerLaw"),
        ({"projection_radius": 0}, "`projection_radius`"),
        ({"method": "natural", "gamma": 0.9}, '`gamma` requires method="bilevel"'),
        ({"method": "bilevel"}, "requires a discount"),
        ({"gamma": 1.5}, "`gamma` must be"),
        ({"gamma": 1}, "is not finite"),
        ({"gamma": 0.9, "trace_decay": 0.5}, "`trace_decay` requires"),
        ({"gamma": 0.9, "gain_step_ratio": 1}, "for the long-run average"),
        ({"gamma": 0.9, "critic_features": np.ones((3, 3, 2))}, r"needs \(states, k\)"),
        ({"method": "natural", "restart_probability": 0.1}, 'requires method="exploring"'),
        ({"exploration_rate": 2}, "`exploration_rate` must be"),
        ({"initial_policy": [0, 2, 0]}, "`initial_policy` takes action 2 in state 1"),
        ({"reward_range": (0, 1)}, "is for an env"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        TabularActorCritic(taxicab(), **settings)


@pytest.mark.parametrize("method", METHODS)
def test_divergence_raises_and_keeps_weights_finite(method):
    agent = TabularActorCritic(taxicab(), method, learning_rate=50, seed=0)
    with pytest.raises(DivergenceError, match=r"after \d+ steps.*β = 50"):
        agent.learn(100_000)
    assert np.isfinite(agent.probabilities).all()


def test_learn_resumes_exactly_after_keyboard_interrupt():
    agent = TabularActorCritic(taxicab(), seed=0).learn(10)
    for interval in [1e12, 1000] * 10:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.01, _thread.interrupt_main).start()
            agent.learn(1e12, log_interval=interval, reset_num_timesteps=False)
    assert agent.learn(1000, reset_num_timesteps=False).num_timesteps == agent.n_updates
    assert_array_equal(agent.actor, TabularActorCritic(taxicab(), seed=0).learn(agent.n_updates).actor)


def test_progress_and_verbose_output(capsys):
    TabularActorCritic(taxicab(), verbose=1).learn(2000, log_interval=1000, progress_bar=True)
    output = capsys.readouterr()
    assert output.out.count("exact gain") == 2
    assert "100%" in output.err


@pytest.mark.parametrize("method", METHODS)
def test_learn_from_env_with_shifted_spaces(method):
    agent = TabularActorCritic(ShiftedSpacesEnv(), method, reward_range=(0, 1), seed=0).learn(5000)
    assert_array_equal(agent.predict([5, 6], deterministic=True)[0], [-1, 1])
    assert np.isnan(agent.history["gain"]).all()


def test_truncation_bootstraps_from_final_observation():
    """From state 0, action 1 leads to the rewarding absorbing state 1. Bootstrapping from a reset would hide this."""
    mdp = FiniteMDP(np.eye(2)[[[0, 1], [1, 1]]], rewards=[[0, 0], [1, 1]], start=0)
    agent = TabularActorCritic(mdp.to_env(2), reward_range=(0, 1), actor_learning_rate=0, seed=0).learn(2000)
    assert agent.critic[0, 1] - agent.critic[0, 0] > 1


def test_env_episodes_are_concatenated_as_in_mdp():
    env = gym.make("FrozenLake-v1", desc=["SF", "HG"], is_slippery=False)
    agents = [TabularActorCritic(env, reward_range=(0, 1), seed=0).learn(10_000) for _ in range(2)]
    assert compute_relative_gap(FiniteMDP.from_gymnasium(env), agents[0]) < 0.01
    assert agents[0].estimated_gain == pytest.approx(1 / 2, abs=0.02)
    assert_array_equal(agents[0].actor, agents[1].actor)


@pytest.mark.parametrize(
    ("invalid_result", "message"),
    [((5, np.nan), "At step 40.*nan"), ((5, 2.0), "outside `reward_range`"), ((7, 0.0), "observation 7")],
)
def test_invalid_env_output_raises_and_keeps_agent_usable(invalid_result, message):
    agent = TabularActorCritic(ShiftedSpacesEnv(invalid_result), reward_range=(0, 1), seed=0)
    with pytest.raises(ValueError, match=message):
        agent.learn(100)
    assert agent.num_timesteps == 39
    assert np.isfinite(agent.learn(100).critic).all()


def test_unsupported_env_raises():
    with pytest.raises(ValueError, match="needs Discrete spaces"):
        TabularActorCritic("CartPole-v1", reward_range=(0, 1))
    with pytest.raises(ValueError, match="give `reward_range"):
        TabularActorCritic("FrozenLake-v1")


def test_sb3_callbacks_and_loggers(tmp_path):
    from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
    from stable_baselines3.common.logger import KVWriter
    from stable_baselines3.common.monitor import Monitor

    rows = {}

    class RecordingCallback(BaseCallback, KVWriter):
        def _on_training_start(self):
            assert self.locals["total_timesteps"] == 10_000
            self.model.logger.output_formats.append(self)

        def write(self, key_values, key_excluded, step=0):
            rows.setdefault(step, {}).update(key_values)

        def _on_step(self):
            return self.num_timesteps < 4000

    eval_callback = EvalCallback(Monitor(taxicab().to_env(50)), eval_freq=4, best_model_save_path=tmp_path, verbose=0)
    agent = TabularActorCritic(taxicab(), seed=0)
    agent.learn(10_000, [RecordingCallback(), CheckpointCallback(2, tmp_path), eval_callback], log_interval=1000)
    assert list(rows) == [1000, 2000, 3000, 4000]
    assert [row["train/gain"] for row in rows.values()] == list(agent.history["gain"])
    assert rows[4000]["eval/mean_reward"] > 500
    assert TabularActorCritic.load(tmp_path / "rl_model_2000_steps").num_timesteps == 2000
    assert_array_equal(TabularActorCritic.load(tmp_path / "best_model").actor, agent.actor)
    assert agent.learn(5000, lambda locals_, globals_: False, log_interval=100).num_timesteps == 100


def test_tabular_and_approximation_do_not_import_torch(tmp_path):
    script = """
import sys
import sb3_twotimescale.approximation, sb3_twotimescale.tabular.command
from sb3_twotimescale.tabular import TabularActorCritic, taxicab
TabularActorCritic(taxicab(), verbose=1).learn(100, progress_bar=True).save("agent")
TabularActorCritic.load("agent").predict(0)
print("torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split()[-1] == "False"
