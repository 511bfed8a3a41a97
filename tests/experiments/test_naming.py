"""A run's name depends on the inputs that determine its result, and on nothing else."""

import csv
import importlib
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from stable_baselines3 import A2C

from sb3_twotimescale.experiments import compare, tasks
from sb3_twotimescale.experiments.runs import Record, get_software_versions
from tests.experiments.envs import make_scripted_study
from tests.experiments.utils import make_run

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore:.*Overriding environment")]

#: Random actions never reach the goal, so only the code and data digests can detect a change to its reward.
MAZE_SOURCES = {
    "maze.py": '''
import json, os, time, uuid
from pathlib import Path
import gymnasium as gym
import numpy as np
import maze_rules

ACTION_LOG = []
CACHE = None
position = 1

class Maze(gym.Env):
    size: int
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Discrete(2)
    goal = 1000

    def __init__(self, slip=0.0):
        self.rewards = np.array(json.loads(Path(__file__).with_name("rewards.json").read_text()))
        self.log_name = time.strftime("%c")
        self.instance_id = uuid.uuid4().int
        self.start_time = time.perf_counter()

    def reset(self, seed=None, options=None):
        global CACHE
        super().reset(seed=seed)
        CACHE = CACHE or {"noise": 0.5}
        self.position = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        """One move."""
        ACTION_LOG.append(action)
        self.position += action
        reward = float(os.environ["COST"])
        if self.position == self.goal:
            reward = maze_rules.get_bonus() * self.rewards[1]
        return np.float32([self.np_random.random()]), reward, False, False, {}

gym.register("Maze-v0", "maze:Maze", max_episode_steps=500, kwargs={"slip": 0.1})
''',
    "maze_rules.py": "SCALE = 7\ndef get_bonus(extra=0):\n    return SCALE * 2 + extra\n",
    "rewards.json": "[3, 4]",
}


@pytest.fixture
def compute_maze_digests(tmp_path, monkeypatch):
    """Return a function that replaces `old` with `new` in the maze's sources, reimports it, and returns its digests."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("COST", "-1")

    def unload_maze():
        sys.modules.pop("maze", None)
        sys.modules.pop("maze_rules", None)
        gym.registry.pop("Maze-v0", None)

    def compute_maze_digests(old="", new=""):
        assert any(old in text for text in MAZE_SOURCES.values())
        for name, text in MAZE_SOURCES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        unload_maze()
        importlib.invalidate_caches()
        importlib.import_module("maze")
        record = tasks.probe_env(make_run(env="Maze-v0", steps=10))
        assert record.status == "finished", record.message
        return record.digests

    yield compute_maze_digests
    unload_maze()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("max_episode_steps=500", "max_episode_steps=600", "registration"),
        ('"slip": 0.1', '"slip": 0.2', "registration"),
        ("goal = 1000", "goal = 2000", "Maze.goal"),
        ("self.rewards[1]", "self.rewards[0]", "Maze.step"),
        ("SCALE * 2", "SCALE * 3", "maze_rules.get_bonus"),
        ("extra=0", "extra=1", "maze_rules.get_bonus"),
        ("SCALE = 7", "SCALE = 8", "maze_rules.SCALE"),
        ("[3, 4]", "[3, 5]", "self.rewards"),
        # The class has an attribute `position`, and does not use the global variable of that name.
        ("position = 1", "position = 2\n\n# a comment\n", None),
        ("One move.", "A step.", None),
    ],
)
def test_digests_track_env_code_data_and_registration(compute_maze_digests, old, new, changed):
    differences = {name for name, _ in compute_maze_digests().items() ^ compute_maze_digests(old, new).items()}
    assert differences == ({f"env: {changed}"} if changed else set())


def test_rollout_digest_tracks_environment_variable(compute_maze_digests, monkeypatch):
    before = compute_maze_digests()
    monkeypatch.setenv("COST", "-2")
    assert {name for name, _ in before.items() ^ compute_maze_digests().items()} == {"env: behaviour"}


def test_unseeded_env_has_stable_digests(compute_maze_digests):
    replacement = ("self.np_random.random()", "np.random.default_rng().random()")
    assert compute_maze_digests(*replacement) == compute_maze_digests(*replacement)


def test_changed_env_retrains_and_keeps_previous_runs(tmp_path, pool, monkeypatch, capsys):
    def compute_score(reward, **options):
        def make_env():
            return gym.wrappers.TransformReward(gym.make("Scripted-v0"), lambda _: reward)

        monkeypatch.setitem(gym.registry, "Custom-v0", gym.envs.registration.EnvSpec("Custom-v0", make_env))
        return compare(make_scripted_study(), envs="Custom-v0", seeds=1, out=tmp_path, **options).summary[0]["iqm"]

    assert compute_score(1.0) == 5
    assert compute_score(2.0) == 10
    assert compute_score(1.0) == 5
    assert compute_score(1.0, report_only=True) == 5
    assert len(pool.trained_runs) == 2
    assert "a2c on Custom-v0 has changed since the previous study (env: behaviour" in capsys.readouterr().err


def test_changed_default_retrains(tmp_path, pool, monkeypatch):
    compare(make_scripted_study(), seeds=1, out=tmp_path)
    defaults = tuple(0.5 if value == 0.99 else value for value in A2C.__init__.__defaults__)
    monkeypatch.setattr(A2C.__init__, "__defaults__", defaults)
    [record] = compare(make_scripted_study(), seeds=1, out=tmp_path).records.values()
    assert len(pool.trained_runs) == 2
    assert record.config["gamma"] == 0.5


def test_failed_probe_fails_only_runs_on_that_env(tmp_path, pool, monkeypatch):
    original_probe_env = tasks.probe_env

    def probe_env(run):
        return Record("failed", "crash") if run.env == "Scripted-v0" else original_probe_env(run)

    monkeypatch.setattr(tasks, "probe_env", probe_env)
    result = compare(algos="a2c", envs=["Scripted-v0", "CartPole-v1"], steps=5, seeds=1, eval_episodes=1, out=tmp_path)
    assert [(row["status"], row["message"]) for row in result.runs] == [("failed", "crash"), ("finished", "")]


@pytest.fixture
def legacy_directory(tmp_path):
    """An output directory that version 0.1.0 wrote."""
    return shutil.copytree(Path(__file__).parent / "fixtures" / "format_1", tmp_path / "old")


def test_format_1_directory_opens_with_report_only(legacy_directory):
    def read_rows(name):
        with (legacy_directory / name).open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    before = {name: read_rows(name) for name in ("summary.csv", "runs.csv")}
    result = compare(legacy_directory / "study.yml", out=legacy_directory, report_only=True)
    for name, old_rows in before.items():
        assert all(old.items() <= new.items() for old, new in zip(old_rows, read_rows(name), strict=True))
    assert "can include start-up" in result.report.read_text("utf-8")


@pytest.mark.parametrize("change", [None, "registration", "default"])
def test_format_1_runs_are_reused_only_if_settings_and_env_match(legacy_directory, pool, monkeypatch, change):
    study = {"study": legacy_directory / "study.yml", "out": legacy_directory, "algos": "a2c", "seeds": 1}
    current_config = tasks.check_arm(make_run(steps=20, policy_kwargs={"net_arch": [4]})).config
    for path in legacy_directory.glob("runs/a2c*"):  # simulate records from the installed versions
        stored = json.loads(path.read_bytes())
        stored["record"]["software"] = get_software_versions()
        stored["record"]["config"] = current_config | {
            "env": stored["run"]["env"],
            "gamma": 0.9 if change == "default" else 0.99,
        }
        path.write_text(json.dumps(stored))
    if change == "registration":
        monkeypatch.setattr(gym.spec("CartPole-v1"), "max_episode_steps", 9)
    before = {path: path.read_bytes() for path in legacy_directory.glob("runs/*")}
    result = compare(**study)
    expected_envs = ["CartPole-v1", "Scripted-v0"] if change else ["Scripted-v0"]
    assert [run.env for run in pool.trained_runs] == expected_envs
    assert all(path.read_bytes() == content for path, content in before.items())
    assert compare(**study, report_only=True).summary == result.summary
