"""Reading back what the real wandb client wrote offline."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import wandb


@dataclass
class OfflineRun:
    records: list

    def of_type(self, kind):
        return [record[kind] for record in self.records if record["type"] == kind]

    @property
    def info(self):
        return self.of_type("run")[-1]

    @property
    def config(self):
        updates = [self.of_type("run")[0]["config"], *self.of_type("config")]
        return {key: value for update in updates for key, value in update.get("update", {}).items()}

    @property
    def rows(self):
        return [row["item"] for row in self.of_type("history")]

    @property
    def exit_code(self):
        [end] = self.of_type("exit")
        return end["exit_code"]


@pytest.fixture(name="read_runs")
def read_runs_fixture(tmp_path, monkeypatch):
    """Keeps all of wandb's files in the test's folder, and gives a function that reads the runs in starting order."""
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    wandb.teardown()

    def read_runs():
        runs = []
        for path in tmp_path.glob("**/offline-run-*/*.wandb"):
            command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
            lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
            runs.append(OfflineRun([json.loads(line) for line in lines]))
        runs = [run for run in runs if run.records]  # a run that was killed at once has written nothing
        return sorted(runs, key=lambda run: run.info["start_time"])

    yield read_runs
    wandb.teardown()


def as_a_sweep_agent(monkeypatch, run_id, sweep_id=None, settings=None):
    """Set the variables that `wandb agent` gives a trial. Without a sweep, only the one that a cluster script sets."""
    monkeypatch.setenv("WANDB_RUN_ID", run_id)
    if sweep_id:
        path = Path("trial.yaml").resolve()
        path.write_text(json.dumps({name: {"value": value} for name, value in (settings or {}).items()}))
        monkeypatch.setenv("WANDB_SWEEP_ID", sweep_id)
        monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(path))
