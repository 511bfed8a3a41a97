from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular import FiniteMDP, TabularActorCritic, TabularQLearning, TabularTD, garnet, solve, taxicab
from sb3_twotimescale.tabular.problem import storage

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
FEATURES = np.random.default_rng(0).normal(size=(50, 5, 3))


@pytest.fixture
def saved_path(tmp_path):
    TabularActorCritic(taxicab(), seed=0).learn(1000).save(tmp_path / "agent")
    return tmp_path / "agent.zip"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "gradient", "projection_radius": np.float32(0.5), "learning_rate": 0.01},
        {"method": "tadic"},
        {"gamma": 0.9, "initial_policy": np.zeros(50)},
        {"gamma": 0.9, "policy_features": FEATURES, "critic_features": FEATURES[:, 0]},
        {"trace_decay": 0.9, "policy_features": FEATURES, "actor_learning_rate": PowerLaw(0.01, 1, 100)},
    ],
)
@pytest.mark.filterwarnings("ignore:This run ended worse")
def test_loaded_agent_resumes_exactly(settings, tmp_path):
    agent = TabularActorCritic(garnet(), **settings).learn(2017)
    agent.save(tmp_path / "agent.npz")
    loaded = TabularActorCritic.load(tmp_path / "agent.npz")
    for learner in agent, loaded:
        learner.learn(2000, reset_num_timesteps=False)
    assert loaded.num_timesteps == 4017
    assert_array_equal(loaded.actor, agent.actor)
    assert_equal(loaded.history, agent.history)
    assert_array_equal(loaded.predict(np.arange(50))[0], agent.predict(np.arange(50))[0])


def test_loaded_env_agent_needs_env_for_learn_not_predict(tmp_path):
    agent = TabularActorCritic(taxicab().to_env(), "tadic", reward_range=(0, 16), seed=0).learn(500)
    agent.save(tmp_path / "agent")
    loaded_without_env = TabularActorCritic.load(tmp_path / "agent")
    assert_array_equal(loaded_without_env.probabilities, agent.probabilities)
    with pytest.raises(ValueError, match=r"load\(path, env\)"):
        loaded_without_env.learn(1)
    assert TabularActorCritic.load(tmp_path / "agent", taxicab().to_env()).learn(100).n_updates == 600
    assert TabularActorCritic.load(tmp_path / "agent", taxicab(), trace_decay=0.5).learn(100).probabilities[1, 2] == 0


def test_load_applies_and_validates_changes(saved_path):
    frozen = TabularActorCritic.load(saved_path, actor_learning_rate=0)
    assert_array_equal(frozen.actor, frozen.learn(1000).actor)
    with pytest.raises(ValueError, match="Did you mean `learning_rate`"):
        TabularActorCritic.load(saved_path, learning_rat=1)
    with pytest.raises(ValueError, match="has the spaces"):
        TabularActorCritic.load(saved_path, garnet())


def test_failed_save_preserves_existing_file(saved_path, monkeypatch):
    def write_partially_and_raise(file, **arrays):
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", write_partially_and_raise)
    with pytest.raises(OSError, match="disk full"):
        TabularActorCritic(garnet()).save(saved_path)
    assert TabularActorCritic.load(saved_path).n_updates == 1000


def test_load_error_names_invalid_file(saved_path, tmp_path, monkeypatch):
    (tmp_path / "partial.zip").write_bytes(saved_path.read_bytes()[:500])
    taxicab().save(tmp_path / "problem.npz")
    TabularQLearning(taxicab()).save(tmp_path / "q")
    np.savez(tmp_path / "other.npz", x=1)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        TabularActorCritic(taxicab()).save(tmp_path / "future.zip")
    messages = {
        "partial.zip": "truncated",
        "problem.npz": "a FiniteMDP",
        "other.npz": "is not a saved",
        "future.zip": "newer",
        "q.zip": "contains a TabularQLearning",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            TabularActorCritic.load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="missing'"):
        TabularActorCritic.load(tmp_path / "missing")


def test_load_format_1():
    """The fixtures contain `taxicab()`, and the agent below after 1,000 steps."""
    assert solve(FiniteMDP.load(FIXTURE_DIRECTORY / "taxicab_v1.npz")).gain == pytest.approx(1588 / 119)
    agent = TabularActorCritic.load(FIXTURE_DIRECTORY / "agent_v1.zip")
    uninterrupted = TabularActorCritic(taxicab(), trace_decay=0.7, seed=0).learn(2000)
    assert_allclose(agent.learn(1000).actor, uninterrupted.actor, atol=1e-10)


@pytest.mark.parametrize("name", ["natural", "gradient", "features", "env"])
def test_format_1_agents_resume_as_in_original_release(name, tmp_path):
    """The release with format 1 saved each agent after 1,000 steps, and its expected actor after 2,000 steps."""
    env = "FrozenLake-v1" if name == "env" else None
    TabularActorCritic.load(FIXTURE_DIRECTORY / f"{name}_v1.zip", env).save(tmp_path / "resaved")
    for path in (FIXTURE_DIRECTORY / f"{name}_v1.zip", tmp_path / "resaved"):
        agent = TabularActorCritic.load(path, env).learn(1000)
        assert_allclose(agent.actor, np.load(FIXTURE_DIRECTORY / "actors_1000_steps_later_v1.npz")[name], atol=1e-12)
        assert_array_equal(agent.history["steps"], [500, 1000, 2000])


def test_format_1_toy_text_mdp_stays_non_episodic():
    lake = FiniteMDP.load(FIXTURE_DIRECTORY / "lake_v1.npz")
    assert not lake.episodic
    assert solve(lake, gamma=0.99).value == pytest.approx(1.645578956)
    assert solve(lake).gain == pytest.approx(solve(FiniteMDP.from_gymnasium("FrozenLake-v1")).gain)


LAKE = FiniteMDP.from_gymnasium("FrozenLake-v1")
LAKE_FEATURES = np.random.default_rng(0).random((16, 4, 5)).round()
FORMAT_2_AGENT_FACTORIES = {
    "exploring": lambda: TabularActorCritic(LAKE, seed=0),
    "bilevel": lambda: TabularActorCritic(LAKE, gamma=0.9, critic_features=LAKE_FEATURES[:, 0], seed=0),
    "q_learning": lambda: TabularQLearning(LAKE, features=LAKE_FEATURES, projection_radius=0.05, seed=0),
    "td": lambda: TabularTD(LAKE, np.arange(16) % 4, sampling=np.arange(16), seed=0),
}


@pytest.mark.filterwarnings("ignore:This run ended worse")
@pytest.mark.parametrize("name", FORMAT_2_AGENT_FACTORIES)
def test_load_format_2(name):
    """Each fixture contains its `FORMAT_2_AGENT_FACTORIES` agent after 1,000 steps."""
    uninterrupted = FORMAT_2_AGENT_FACTORIES[name]()
    agent = type(uninterrupted).load(FIXTURE_DIRECTORY / f"{name}_v2.zip")
    assert agent.learn(1000).history["fast_norm"][-1] == pytest.approx(
        uninterrupted.learn(2000).history["fast_norm"][-1]
    )
