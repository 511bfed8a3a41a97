"""Which W&B run the rows go to, and how fast: sweeps, refused logins and resumed jobs."""

import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
import yaml
from stable_baselines3.common.callbacks import ConvertCallback
from wandb.sdk import wandb_init

from sb3_twotimescale import TwoTimescaleA2C, WandbCallback
from sb3_twotimescale.callbacks import wandb_rows
from sb3_twotimescale.callbacks.wandb_rows import RowSender
from tests.callbacks.offline import as_a_sweep_agent, read_runs_fixture  # noqa: F401
from tests.callbacks.test_wandb import Crash, small_a2c

ROOT = Path(__file__).parents[2]


def steps(*runs):
    return [row["global_step"] for run in runs for row in run.rows]


def test_other_code_can_log_to_the_callbacks_run(read_runs):
    small_a2c().learn(5, [WandbCallback("project"), ConvertCallback(lambda *_: wandb.log({"mine": 1}) or True)])
    [run] = read_runs()
    assert sum("mine" in row for row in run.rows) == 5
    assert wandb.run is None


def test_a_run_that_a_crash_left_open_is_not_joined(read_runs):
    with pytest.raises(RuntimeError, match="crash"):
        small_a2c().learn(5, [WandbCallback(), Crash()])
    small_a2c().learn(10, WandbCallback())
    wandb.finish()
    assert [steps(run) for run in read_runs()] == [[], [10]]


def test_the_last_step_is_logged_once(read_runs):
    TwoTimescaleA2C("MlpPolicy", "CartPole-v1", n_steps=16, seed=0).learn(32, WandbCallback())
    assert steps(*read_runs()) == [32]


@pytest.mark.parametrize("sweep", [None, "sweep"])
def test_only_the_first_run_takes_an_assigned_id(read_runs, monkeypatch, sweep):
    as_a_sweep_agent(monkeypatch, "assigned", sweep)
    with WandbCallback() as first:
        small_a2c(0).learn(5, first)
        small_a2c(1).learn(5, WandbCallback("beside"))
    small_a2c(2).learn(5, WandbCallback())
    runs = read_runs()
    assert (runs[0].info["run_id"], len({run.info["run_id"] for run in runs})) == ("assigned", 3)
    assert [run.info.get("sweep_id") or None for run in runs] == [sweep, None, None]


def test_the_sweep_example_trains_the_agents_settings_and_logs_its_metric(read_runs, monkeypatch):
    sweep = yaml.safe_load((ROOT / "examples" / "sweep.yml").read_bytes())
    chosen = {name: parameter.get("min", 200) for name, parameter in sweep["parameters"].items()}
    as_a_sweep_agent(monkeypatch, "trial", "sweep", chosen)
    runpy.run_path(str(ROOT / "examples" / sweep["program"]))
    [run] = read_runs()
    assert (run.info["run_id"], run.info["sweep_id"]) == ("trial", "sweep")
    assert (run.config["tau"]["scale"], run.config["learning_rate"]["scale"]) == (0.001, 0.0001)
    assert run.rows[-1]["global_step"] == 200
    assert run.rows[-1][sweep["metric"]["name"]] >= 8  # no CartPole episode is shorter


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (wandb.errors.UsageError("No API key configured"), "has no login"),
        (wandb.errors.AuthenticationError("API key invalid"), "refused the login"),
        (wandb.errors.CommError("Error uploading run: returned error 401"), "refused the login"),
        (wandb.errors.CommError("permission denied"), "refused the login"),
        (wandb.errors.CommError("timed out after 401 s"), "can't be reached"),
    ],
)
def test_without_a_login_or_network_it_logs_offline_and_says_why(read_runs, monkeypatch, error, cause):
    def init(real_init=wandb.init, **kwargs):
        if kwargs.get("mode") != "offline":
            raise error
        return real_init(**kwargs)

    callback = WandbCallback("project")
    monkeypatch.setattr(wandb, "init", init)
    with pytest.warns(UserWarning, match=rf"^W&B {cause}.*wandb sync .*offline-run-"):
        small_a2c().learn(20, callback)
    assert steps(*read_runs()) == [20]


def test_fast_rows_stay_under_1000_a_minute_and_rare_ones_all_arrive(monkeypatch):
    now, sent = 0.0, []
    monkeypatch.setattr(wandb_rows, "time", SimpleNamespace(monotonic=lambda: now))
    rows = RowSender(SimpleNamespace(log=lambda row: sent.append((now, row))))
    for step in range(9000):  # 3,000 a minute
        now = step / 50
        rows.send({"global_step": step, "return": step})
        if step % 100 == 7:
            rows.send({"global_step": step, "eval": step})
    rows.flush()
    assert 600 < max(sum(start <= time <= start + 60 for time, _ in sent) for start in range(120)) <= 1000
    assert [row["global_step"] for _, row in sent if "eval" in row] == list(range(7, 9000, 100))
    order = [row["global_step"] for _, row in sent]
    assert (order, order[-1]) == (sorted(order), 8999)


def job(stop_at=None, stop=None):
    """A job of 100 steps that keeps the callback's state after step 30, and goes on from there if it finds that."""
    model, callback, checkpoint = small_a2c(), WandbCallback("project"), Path("state.json")
    if checkpoint.exists():
        callback.set_checkpoint_state(json.loads(checkpoint.read_text()))
        model.num_timesteps = 30

    def on_step(*_):
        if model.num_timesteps == 31:
            checkpoint.write_text(json.dumps(callback.get_checkpoint_state()))
        if model.num_timesteps == stop_at:
            stop()
        return True

    model.learn(100 - model.num_timesteps, [callback, ConvertCallback(on_step)], 1, reset_num_timesteps=False)


def test_a_resumed_job_goes_on_in_its_run_and_logs_no_row_twice(read_runs):
    for stop_at in (62, 44):  # the second attempt ends before it has caught up with the first
        with pytest.raises(SystemExit):
            job(stop_at, sys.exit)
    job()
    job()  # the same command, once the job is done
    runs = read_runs()
    assert len({run.info["run_id"] for run in runs}) == 1
    assert [steps(run)[-1:] for run in runs] == [[60], [], [100], []]
    assert steps(*runs) == [*range(5, 101, 5), 100]  # the last update's losses follow the last rollout's row


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_job_that_was_killed_outright_ends_with_every_row_once(read_runs, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = "import os; from tests.callbacks.test_wandb_runs import job; job(62, lambda: os.kill(os.getpid(), 9))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
    job()
    assert len({path.name for path in Path().glob("wandb/*/run-*.wandb")}) == 1
    assert steps(*read_runs()) == [*range(5, 101, 5), 100]


def fail_next_init(monkeypatch, error):
    """Make the next `wandb.init` raise after it has registered its run id with the service, as a timeout does."""
    real_wait = wandb_init.wait_with_progress

    def raise_once(*args, **kwargs):
        monkeypatch.setattr(wandb_init, "wait_with_progress", real_wait)
        real_wait(*args, **kwargs)
        raise error

    monkeypatch.setattr(wandb_init, "wait_with_progress", raise_once)


@pytest.mark.filterwarnings("error:This job began")
def test_resumed_job_logs_offline_after_timeout_and_while_id_is_in_use(read_runs, monkeypatch):
    run_id = "killed"
    Path("state.json").write_text(json.dumps({"run_id": run_id, "recent_rows": []}))
    fail_next_init(monkeypatch, wandb.errors.CommError("timed out"))
    with pytest.warns(UserWarning, match=f"can't be reached.*sync --id {run_id} "), pytest.raises(SystemExit):
        job(62, sys.exit)
    assert json.loads(Path("state.json").read_text())["run_id"] == run_id
    with pytest.warns(UserWarning, match=f"id registered.*sync --id {run_id} "):
        job()
    assert steps(*read_runs()) == [*range(35, 101, 5), 100]


def test_run_with_sweep_assigned_id_logs_offline_after_timeout(read_runs, monkeypatch):
    as_a_sweep_agent(monkeypatch, "assigned", "sweep")
    fail_next_init(monkeypatch, TimeoutError())
    callback = WandbCallback()
    with pytest.warns(UserWarning, match="sync --id assigned "):
        small_a2c().learn(10, callback)
    assert callback.get_checkpoint_state()["recent_rows"][-1]["global_step"] == 10


@pytest.mark.parametrize(("on_the_server", "expected"), [(10, [20, 30, 40, 50]), (40, [50]), (None, [40, 50])])
def test_on_another_machine_the_servers_last_row_counts(tmp_path, on_the_server, expected):
    sent, summary = [], {"global_step": on_the_server, "return": 1}
    run = SimpleNamespace(id="a", dir=tmp_path / "run" / "files", disabled=False, offline=False, summary=summary)
    run.log, run.resumed = sent.append, on_the_server is not None
    rows = RowSender(run)
    rows.resume([{"global_step": step, "return": 0} for step in (10, 20, 30)])
    for step in (40, 50):
        rows.send({"global_step": step, "return": 0})
    assert [row["global_step"] for row in sent] == expected


def test_a_resumed_job_in_a_new_run_of_the_users_says_so_and_drops_nothing(read_runs):
    callback = WandbCallback()
    callback.set_checkpoint_state({"run_id": "before", "recent_rows": [{"global_step": 50}]})
    with wandb.init(), pytest.warns(UserWarning, match="began in the W&B run before"):
        small_a2c().learn(10, callback)
    assert steps(*read_runs()) == [10]
