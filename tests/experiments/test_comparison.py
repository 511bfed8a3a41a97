import json
import re
from dataclasses import replace

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import TwoTimescaleA2C
from sb3_twotimescale.experiments import compare
from sb3_twotimescale.experiments.runs import Record, Run
from sb3_twotimescale.experiments.training import _evaluate_returns
from tests.experiments.envs import make_scripted_study

pytestmark = pytest.mark.usefixtures("no_figures")


def read_files(directory, pattern="**/*"):
    return {path.name: path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


def test_second_call_trains_only_missing_runs(tmp_path, pool):
    first = compare(make_scripted_study(), out=tmp_path, seeds=2)
    files_before = read_files(tmp_path)
    assert compare(make_scripted_study(), out=tmp_path, seeds=2).summary == first.summary
    assert read_files(tmp_path) == files_before
    extended = compare(make_scripted_study(), out=tmp_path, arms={"renamed": "a2c"})
    assert [run.seed for run in pool.trained_runs] == [0, 1, 2]
    assert extended.summary[0]["arm"] == "renamed"
    assert extended.summary[0]["finished"] == 3
    assert not (tmp_path / "earlier").exists()


def test_curve_file_matches_record(tmp_path, pool):
    result = compare(make_scripted_study(), out=tmp_path, seeds=1)
    [(name, record)] = result.records.items()
    lines = (tmp_path / "curves" / f"{name}.csv").read_text().splitlines()
    header, *rows = (line.split(",") for line in lines)
    assert header == ["step", "seconds", "return", "length"]
    assert [int(row[0]) for row in rows] == list(range(5, 41, 5))
    assert [float(row[2]) for row in rows] == record.episodes["return"]


@pytest.mark.parametrize("change", [{"settings": {"gamma": 0.5}}, {"steps": 45}, {"eval_episodes": 3}])
def test_changed_settings_retrain_and_archive_previous_outputs(tmp_path, pool, change):
    old = compare(make_scripted_study(), out=tmp_path, seeds=1)
    old_records = read_files(tmp_path, "runs/*")
    old_outputs = read_files(tmp_path, "*.[cht]*")  # the .csv, .html and .tex files
    new = compare(make_scripted_study(), out=tmp_path, seeds=1, **change)
    assert len(pool.trained_runs) == 2
    assert old.records.keys().isdisjoint(new.records)
    assert old_records.items() < read_files(tmp_path, "runs/*").items()
    assert read_files(tmp_path, "earlier/*/*") == old_outputs


def test_only_conflicting_user_file_is_archived(tmp_path, pool):
    (tmp_path / "summary.csv").write_text("user data")
    (tmp_path / "notes.txt").write_text("user notes")
    compare(make_scripted_study(), out=tmp_path, seeds=1)
    assert read_files(tmp_path, "earlier/*/*") == {"summary.csv": b"user data"}
    assert (tmp_path / "notes.txt").exists()


def test_failed_run_is_isolated_and_retried(tmp_path, pool):
    trigger_path = tmp_path / "trigger"
    output_directory = tmp_path / "out"
    trigger_path.touch()
    study = make_scripted_study(fault="raise", trigger_path=trigger_path)
    result = compare(study, out=output_directory)
    assert [row["status"] for row in result.runs] == ["finished", "failed", "finished"]
    assert "Incomplete: 1 of 3" in result.report.read_text("utf-8")
    [error] = read_files(output_directory, "errors/*").values()
    assert b"RuntimeError: simulator failure" in error

    assert compare(study, out=output_directory, report_only=True).summary[0]["missing"] == 1
    trigger_path.unlink()
    assert not compare(study, out=output_directory).failed
    assert [run.seed for run in pool.trained_runs] == [0, 1, 2, 1]
    assert not read_files(output_directory, "errors/*")


def test_invalid_last_arm_raises_before_training(tmp_path, pool):
    path = tmp_path / "study.yml"
    invalid_arm = {"algo": "dqn", "settings": {"gama": 0.9}}
    path.write_text(json.dumps(make_scripted_study() | {"arms": {"last": invalid_arm}}))
    with pytest.raises(ValueError, match=r"study\.yml: arm `last` on Scripted-v0: .*`gama`\. Did you mean `gamma`"):
        compare(path, out=tmp_path / "out")
    assert not pool.trained_runs
    assert not (tmp_path / "out").exists()


def test_report_lists_resolved_settings_and_time_columns(tmp_path, pool):
    result = compare(make_scripted_study(), out=tmp_path, seeds=1, grid={"gamma": [0.5, 0.6]})
    report = result.report.read_text("utf-8")
    specified, others = re.search(r"<b>(algo=a2c.*?)</b><br>(.*?)</td>", report).groups()
    assert "gamma ∈ {0.5, 0.6}" in specified
    assert {"learning_rate=0.0007", "vf_coef=0.5", "policy_kwargs.optimizer_class=RMSprop"} <= set(others.split("; "))
    assert "<th>Wall (s)</th><th>CPU (s)</th>" in report


def test_saved_models_reproduce_scores(tmp_path, pool):
    study = {"algos": ["a2c", "tt_a2c"], "envs": "CartPole-v1", "steps": 80, "seeds": 1, "eval_episodes": 1}
    study["settings"] = {"normalize": True}
    assert [row["model"] for row in compare(study, out=tmp_path).runs] == [None, None]
    compare(study, out=tmp_path, keep_models=True)
    result = compare(study, out=tmp_path, keep_models=True)
    assert len(pool.trained_runs) == 4
    assert len(read_files(tmp_path, "earlier/runs/*")) == 2
    for algorithm_class, row in zip((A2C, TwoTimescaleA2C), result.runs, strict=True):
        path = tmp_path / row["model"]
        model = algorithm_class.load(path)
        env = VecNormalize.load(path.with_name("vecnormalize.pkl"), make_vec_env("CartPole-v1"))
        env.training = False
        assert model.num_timesteps == 80
        assert round(env.obs_rms.count) == 81
        assert _evaluate_returns(model, env, pool.trained_runs[0]) == [row["score"]]


def test_runs_of_other_versions_are_reused_with_message(tmp_path, pool, capsys):
    [(name, record)] = compare(make_scripted_study(), out=tmp_path, seeds=1).records.items()
    replace(record, software={"torch": "0.1"}).save(tmp_path / "runs" / f"{name}.json", pool.trained_runs[0])
    result = compare(make_scripted_study(), out=tmp_path, seeds=1)
    assert "1 stored runs were trained by another version of torch" in capsys.readouterr().err
    assert "torch 0.1" in result.report.read_text("utf-8")


def test_format_1_run_name_and_record_are_supported(tmp_path):
    assert Run("dqn", "ALE/Pong-v5", 0, 10, {"tau": 0.5}, 20, None, True).name == "dqn_ALE-Pong-v5_seed0_aabe0560faf3"
    record = {
        "status": "finished",
        "message": "",
        "steps": 10,
        "seconds": 1.0,
        "cpu_seconds": 0.9,
        "episodes": {"step": [9], "seconds": [0.9], "return": [9.0], "length": [9]},
        "evaluations": [{"step": 10, "seconds": 1.0, "returns": [8.0, 9.0]}],
        "logs": [],
        "config": {},
        "software": {},
    }
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "run": {}, "record": record}))
    assert Record.load(tmp_path / "run.json").score == 8.5


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 99}', "newer"), ('{"form', "corrupt"), ("[]", "corrupt")]
)
def test_unreadable_record_error_names_file(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match=rf"run\.json .*{message}"):
        Record.load(tmp_path / "run.json")
