import json

import pytest
import wandb

from sb3_twotimescale.experiments import compare
from sb3_twotimescale.experiments.runs import Record
from sb3_twotimescale.experiments.tracking import _make_history_rows
from tests.callbacks.offline import as_a_sweep_agent, read_runs_fixture  # noqa: F401
from tests.experiments.envs import make_scripted_study


@pytest.mark.filterwarnings("ignore:This study is logged offline")
def test_runs_are_uploaded_once_grouped_by_arm_with_summary(tmp_path, pool, read_runs):
    study = make_scripted_study() | {"algos": None, "arms": {"a/b": "a2c", "other": "dqn"}, "seeds": 2}
    compare(study, out=tmp_path / "out", seeds=1)
    assert read_runs() == []
    result = compare(study, out=tmp_path / "out", wandb="project")
    compare(study, out=tmp_path / "out", wandb="project")

    *runs, summary = read_runs()
    runs_by_arm_and_seed = {(run.info["run_group"], run.config["seed"]): run for run in runs}
    assert len(runs) == len(runs_by_arm_and_seed) == 4
    for row in result.runs:
        run = runs_by_arm_and_seed[row["arm"], row["seed"]]
        assert all("global_step" in logged_row for logged_row in run.rows)
        assert run.rows[-1]["global_step"] == 40
        assert run.rows[-1]["eval/mean_reward"] == pytest.approx(row["score"])
        assert run.info["project"] == "project"
        assert run.config["net_arch"] == [4]
    [media_directory] = tmp_path.glob(f"out/wandb/*-{summary.info['run_id']}/files/media")
    table = json.loads(next(media_directory.glob("table/*.json")).read_bytes())
    assert [row[table["columns"].index("iqm")] for row in table["data"]] == [row["iqm"] for row in result.summary]
    assert len(list(media_directory.glob("images/**/*.png"))) == 2


@pytest.mark.filterwarnings("ignore:This study is logged offline")
@pytest.mark.parametrize("sweep", [None, "sweep"])
def test_assigned_run_id_is_used_only_for_summary(tmp_path, pool, no_figures, read_runs, monkeypatch, sweep):
    as_a_sweep_agent(monkeypatch, "assigned", sweep)
    result = compare(make_scripted_study(), out=tmp_path / "out", seeds=2, wandb="project")
    *training_runs, summary = read_runs()
    assert len({"assigned", *(run.info["run_id"] for run in training_runs)}) == 3
    assert not any(run.info.get("sweep_id") for run in training_runs)
    assert summary.info["run_id"] == "assigned"
    assert summary.rows[-1]["iqm/Scripted-v0/a2c"] == result.summary[0]["iqm"]


def test_history_is_subsampled_and_keeps_final_evaluation():
    record = Record(evaluations=[{"step": step, "seconds": 0, "returns": [step]} for step in range(5000)])
    rows = _make_history_rows(record)
    assert 500 < len(rows) <= 900
    assert rows[-1]["eval/mean_reward"] == 4999


def test_connection_failure_switches_to_offline_mode(tmp_path, pool, no_figures, read_runs, monkeypatch):
    original_init = wandb.init
    modes = []

    def init(**kwargs):
        modes.append(kwargs.get("mode"))
        if kwargs.get("mode") != "offline":
            raise wandb.errors.CommError("timed out")
        return original_init(**kwargs)

    monkeypatch.setattr(wandb, "init", init)
    with pytest.warns(UserWarning, match="wandb sync"):
        compare(make_scripted_study(), out=tmp_path / "out", seeds=2, wandb="project")
    assert modes == [None, "offline", "offline", "offline"]


def test_invalid_project_name_raises_before_training(tmp_path, pool, read_runs):
    with pytest.raises(ValueError, match="project name"):
        compare(make_scripted_study(), out=tmp_path / "out", wandb="a/b")
    assert not pool.trained_runs
