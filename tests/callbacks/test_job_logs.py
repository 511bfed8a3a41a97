"""A script that is refused has already truncated the job's log files. No row is lost."""

import errno
import json
import re
import socket

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleDQN, make_compiled_env
from tests.callbacks.test_checkpoint import forking
from tests.support import At, small

pytestmark = pytest.mark.filterwarnings("ignore:Another process emptied")


def make_dummy_env(directory):
    return make_vec_env("CartPole-v1", 2, seed=0, monitor_dir=str(directory))


def make_subprocess_env(directory):
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    return make_vec_env("CartPole-v1", 2, seed=0, monitor_dir=str(directory), **options)


def make_compiled_cart_pole(directory):
    return make_compiled_env("CartPole-v1", 2, seed=0, monitor_dir=directory)


def run_job(directory, callbacks=(), make_env=make_dummy_env, **settings):
    model = small(TwoTimescaleDQN, make_env(directory), learning_starts=150, **settings)
    model.set_logger(configure(str(directory), ["csv", "json", "log"]))
    try:
        model.learn(304, [ResumableCheckpoint(directory / "job", 200), *callbacks], log_interval=1)
    finally:
        model.env.close()
        model.logger.close()


def read_logs(directory):
    """The contents of the log files, without times."""
    header, *csv_rows = (line.split(",") for line in (directory / "progress.csv").read_text().splitlines())
    assert all(len(row) == len(header) for row in csv_rows)
    json_rows = map(json.loads, (directory / "progress.json").read_text().splitlines())
    return {
        "monitor": sorted(load_results(str(directory))["l"]),
        "csv": [row[header.index("time/total_timesteps")] for row in csv_rows],
        "json": [row["time/total_timesteps"] for row in json_rows],
        "text": [line.split()[-2] for line in (directory / "log.txt").open() if "total_timesteps" in line],
    }


@pytest.fixture(scope="module")
def expected_logs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    run_job(directory)
    logs = read_logs(directory)
    assert all(len(rows) > 8 for rows in logs.values())
    return logs


def make_second_job_starter(directory, timestep):
    def start_second_job(_):
        with pytest.raises(ValueError, match="Another job is running"):
            run_job(directory)

    return At(timestep, start_second_job)


def raise_interrupt(_):
    raise KeyboardInterrupt


# At step 120, the CSV writer has yet to add the `train/` columns, for which it reads its own file.
@pytest.mark.parametrize(
    ("timestep", "make_env"),
    [(120, make_dummy_env), (304, make_dummy_env), pytest.param(280, make_subprocess_env, marks=forking)],
)
def test_refused_concurrent_job_loses_no_rows(tmp_path, expected_logs, timestep, make_env):
    run_job(tmp_path, [make_second_job_starter(tmp_path, timestep)], make_env)
    assert read_logs(tmp_path) == expected_logs


def test_rows_are_complete_at_next_checkpoint_and_after_exception(tmp_path, expected_logs):
    def check_rows(_):
        assert read_logs(tmp_path)["json"] == [step for step in expected_logs["json"] if step <= 200]

    starters = [make_second_job_starter(tmp_path, timestep) for timestep in (180, 302)]
    with pytest.raises(KeyboardInterrupt):
        run_job(tmp_path, [*starters, At(202, check_rows), At(304, raise_interrupt)])
    assert read_logs(tmp_path) == expected_logs


def test_job_refused_for_its_settings_restores_the_rows(tmp_path, expected_logs):
    run_job(tmp_path)
    with pytest.raises(ValueError, match="`gamma`"):
        run_job(tmp_path, gamma=0.5)
    assert read_logs(tmp_path) == expected_logs


def test_monitor_file_of_compiled_env_resumes(tmp_path):
    run_job(tmp_path / "expected", make_env=make_compiled_cart_pole)
    with pytest.raises(KeyboardInterrupt):
        run_job(tmp_path / "resumed", [At(260, raise_interrupt)], make_compiled_cart_pole)
    run_job(tmp_path / "resumed", make_env=make_compiled_cart_pole)
    actual, expected = (load_results(str(tmp_path / name))["l"].tolist() for name in ("resumed", "expected"))
    assert actual == expected


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_stale_marker_of_another_node_is_named_in_the_error(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "flock")

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    lock_path = tmp_path / "job" / ".lock"
    markers = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(socket, "gethostname", lambda: "other-node")
        run_job(tmp_path, [At(250, lambda _: markers.append(lock_path.read_bytes())), At(252, raise_interrupt)])
    lock_path.write_bytes(markers[0])
    with pytest.raises(ValueError, match=f"delete {re.escape(str(lock_path))}"):
        run_job(tmp_path)
    lock_path.unlink()
    run_job(tmp_path)
    assert read_logs(tmp_path)["json"][-1] == 304
