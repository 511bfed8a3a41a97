"""Tests with real worker processes. Dask listens on loopback only."""

import json
import os
import re
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import psutil
import pytest

from sb3_twotimescale.experiments import compare, pools, training
from sb3_twotimescale.experiments.models import make_model
from sb3_twotimescale.experiments.study import load_study
from sb3_twotimescale.experiments.tasks import train
from tests.experiments.envs import make_scripted_study

pytestmark = pytest.mark.usefixtures("no_figures")

TIMEOUT_SECONDS = 100


@pytest.fixture
def start_process(tmp_path):
    """Return a function that runs a Python module in a new directory. The processes are kill_future after the test."""
    processes = []

    def start_process(*arguments):
        working_directory = tmp_path / f"process{len(processes)}"
        working_directory.mkdir()
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], cwd=working_directory, env=env)
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def trigger_path(tmp_path):
    path = tmp_path / "trigger"
    path.touch()
    return path


def wait_until(condition):
    """Poll ``condition`` until its result is true, and return that result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def wait_for_hanging_process(trigger_path):
    paths = wait_until(lambda: list(trigger_path.parent.glob(f"{trigger_path.name}.*")))
    pid = int(paths[0].suffix.removeprefix("."))
    return psutil.Process(pid)


def get_returns(records):
    """Return the training returns and the final evaluation returns, by run name without the fingerprint."""
    returns = {}
    for name, record in records.items():
        base_name = re.sub(r"(_[0-9a-f]{12})_[0-9a-f]{12}$", r"\1", name)
        returns[base_name] = (record.episodes["return"], record.evaluations[-1]["returns"])
    return returns


def compute_returns_in_process(study):
    return get_returns({run.name: train(run) for run in load_study(study).runs})


@pytest.mark.parametrize("algo", ["dqn", "tt_dqn"])
def test_worker_releases_replay_buffers_after_run(monkeypatch, algo):
    buffer_references = []

    def make_tracked_model(*arguments):
        model = make_model(*arguments)
        buffer_references.append(weakref.ref(model.replay_buffer))
        return model

    monkeypatch.setattr(training, "make_model", make_tracked_model)
    run = load_study(make_scripted_study() | {"algos": algo}).runs[0]
    assert pools._execute_task("train", run, None).status == "finished"
    assert {reference() for reference in buffer_references} == {None}


@pytest.mark.parametrize(("fault", "message"), [("crash", "The worker returned no result"), ("exit", "SystemExit")])
def test_env_that_terminates_worker_fails_only_its_run(tmp_path, trigger_path, fault, message):
    study = make_scripted_study(fault=fault, trigger_path=trigger_path)
    result = compare(study, out=tmp_path / "out", workers=1)
    assert [row["status"] for row in result.runs] == ["finished", "failed", "finished"]
    assert message in result.runs[1]["message"]
    trigger_path.unlink()
    assert get_returns(result.records).items() < compute_returns_in_process(study).items()


def test_killed_study_keeps_records_and_workers_exit(tmp_path, trigger_path, start_process, pool):
    study_path = tmp_path / "study.yml"
    output_directory = tmp_path / "out"
    study_path.write_text(json.dumps(make_scripted_study(fault="hang", trigger_path=str(trigger_path))))
    flags = ["--out", output_directory, "-j", 1, "--gym-packages", "tests.experiments.envs"]
    main_process = start_process("sb3_twotimescale", "compare", study_path, *flags)
    worker = wait_for_hanging_process(trigger_path)
    wait_until(lambda: list(output_directory.glob("runs/*.json")))
    main_process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)

    assert compare(study_path, out=output_directory).summary[0]["finished"] == 3
    assert [run.seed for run in pool.trained_runs] == [1, 2]


def test_cluster_matches_local_returns_after_worker_loss(tmp_path, trigger_path, start_process):
    loopback_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler_file = tmp_path / "scheduler.json"
    start_process("dask", "scheduler", *loopback_flags, "--port", 0, "--scheduler-file", scheduler_file)
    scheduler_info = wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text())
    address = json.loads(scheduler_info)["address"]
    worker_flags = [*loopback_flags, "--nthreads", 1, "--no-nanny"]
    workers = [start_process("dask", "worker", address, *worker_flags) for _ in range(2)]
    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)

    study = make_scripted_study(fault="hang", trigger_path=trigger_path) | {"algos": ["tt_a2c", "dqn"], "steps": 200}
    with ThreadPoolExecutor(1) as executor:
        kill_future = executor.submit(lambda: wait_for_hanging_process(trigger_path).kill())
        result = compare(study, out=tmp_path / "out", scheduler=address, keep_models=True)
        kill_future.result()
    assert sum(worker.poll() is not None for worker in workers) == 1
    assert get_returns(result.records) == compute_returns_in_process(study)
    assert len(result.records) == len(list(tmp_path.glob("out/models/*/model.zip"))) == 6
    assert not list(tmp_path.glob("process*/*"))  # the workers wrote nothing
