from dataclasses import replace

import gymnasium as gym
import pytest

from sb3_twotimescale.experiments import training
from sb3_twotimescale.experiments.inspection import inspect_env
from sb3_twotimescale.experiments.runs import Record
from sb3_twotimescale.experiments.study import load_study
from sb3_twotimescale.experiments.tasks import check_arm, train
from tests.core.test_masks import Strict
from tests.experiments.utils import make_run


def drop_seconds(row):
    return {key: value for key, value in row.items() if key != "seconds"}


@pytest.mark.parametrize("algo", ["a2c", "tt_a2c"])
def test_compiled_env_gives_same_record_as_python_env(algo):
    python_run = replace(make_run(algo, steps=600, n_envs=2, n_steps=5, compiled=False), eval_every=200)
    compiled_run = replace(python_run, settings=python_run.settings | {"compiled": True})
    expected = train(python_run)
    actual = train(compiled_run)
    assert compiled_run.name != python_run.name
    assert actual.status == "finished"
    assert actual.steps == 600
    assert drop_seconds(actual.episodes) == drop_seconds(expected.episodes)
    assert list(map(drop_seconds, actual.evaluations)) == list(map(drop_seconds, expected.evaluations))
    assert [row["step"] for row in actual.logs] == [row["step"] for row in expected.logs]


def test_recording_does_not_disable_compiled_loop(monkeypatch):
    original_on_step = training._EnvHistoryCallback._on_step
    call_count = 0

    def count_calls(self):
        nonlocal call_count
        call_count += 1
        return original_on_step(self)

    monkeypatch.setattr(training._EnvHistoryCallback, "_on_step", count_calls)
    assert train(make_run("tt_a2c", steps=10_000, compiled=True)).steps == 10_000
    assert 100 <= call_count < 500


def test_study_file_accepts_presets(tmp_path):
    arms = "{stock: {algo: tt_dqn, settings: {preset: sb3}}, paper: {algo: tt_dqn, settings: {preset: paper}}}"
    (tmp_path / "study.yml").write_text(f"envs: [CartPole-v1]\nsteps: 100\nseeds: 1\narms: {arms}")
    sb3_run, paper_run = load_study(tmp_path / "study.yml").runs
    sb3_config = check_arm(sb3_run).config
    assert sb3_config["preset"] == "sb3"
    assert sb3_config["learning_rate"] == 1e-4
    assert sb3_config["train_freq"] == [4, "step"]
    record = train(paper_run)
    assert record.status == "finished"
    assert record.config["preset"] == "paper"


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("algo", ["tt_sac", "tt_td3"])
def test_continuous_control_accepts_zoo_noise_settings(algo, compiled):
    settings = {"learning_starts": 50, "batch_size": 8, "noise_type": "normal", "noise_std": 0.25, "compiled": compiled}
    record = train(make_run(algo, "Pendulum-v1", steps=200, **settings))
    assert record.status == "finished"
    assert record.steps == 200
    assert "0.25" in record.config["action_noise"]
    assert "train/critic_loss" in record.logs[-1]


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo_mask", {"n_steps": 64}),
        ("tt_ppo", {"n_steps": 64, "use_masking": True}),
        ("tt_dqn", {"use_masking": True}),
    ],
)
def test_masked_arm_takes_only_valid_actions(algo, settings, monkeypatch):
    validity_flags = []

    class ActionRecordingEnv(Strict):
        def step(self, action):
            validity_flags.append(self.mask[action])
            return super().step(action)

    spec = gym.envs.registration.EnvSpec("Strict-v0", lambda **_: ActionRecordingEnv(gym.spaces.Discrete(5)))
    monkeypatch.setitem(gym.registry, "Strict-v0", spec)
    run = make_run(algo, "Strict-v0", steps=128, **settings)
    inspect_env(run, Record())
    assert train(run).score > 0
    assert len(validity_flags) > 300
    assert all(validity_flags)
