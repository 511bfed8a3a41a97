import csv
import shlex
import subprocess
import sys

import pytest

from sb3_twotimescale.cli import main


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("command", ["", "train", "enjoy", "record-video", "compare", "tabular"])
def test_help_does_not_import_heavy_modules(command):
    script = f"""
import sys
from sb3_twotimescale.cli import main
try:
    main("{command} --help".split())
finally:
    assert not {{"numpy", "torch", "yaml", "rl_zoo3"}} & sys.modules.keys()
"""
    assert f"usage: sb3-twotimescale {command}" in run_script(script)


def test_compare_runs_without_torch_in_main_process():
    flags = "--algos dqn --env CartPole-v1 -n 1e2 --seed-list 7 --eval-episodes 1 -j 1 --out out --figures png"
    flags += " --set policy_kwargs.net_arch=[4] buffer_size=1e3 --grid tau=0.5,1 learning_rate=1e-3,lin_1e-2"
    script = f"""
import sys
from sb3_twotimescale.cli import main
assert main("compare {flags}".split()) == 0
assert "torch" not in sys.modules
"""
    assert "dqn, tau=0.5, learning_rate=0.001" in run_script(script)
    with open("out/runs.csv") as file:
        runs = list(csv.DictReader(file))
    assert [(run["seed"], run["steps"], run["status"]) for run in runs] == [("7", "100", "finished")] * 4
    with open("out/figures/CartPole-v1_heatmap.png", "rb") as file:
        assert file.read(4) == b"\x89PNG"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("compare missing.yml --out out", "no study file missing.yml"),
        ("compare --algos dqn --out out", "`envs`"),
        ("compare --algos dqn --env E-v0 -n many --out out", "`steps` must be a finite number"),
        ("compare --algos dqn --env E-v0 -n 1 --set gamma --out out", "KEY=VALUE"),
        ("compare --algos dqn --env E-v0 -n 1 --set gamma=0,99 -j 0 --out out", "`workers` must be at least 1"),
        ("compare --algos dqn --env E-v0 -n 1 --report-only --out out", "contains no run"),
        ("compare --gym-packages no_such_module --out out", "no_such_module"),
        ("tabular taxicap", "taxicab"),
        ("tabular taxicab -n 0.5", "`steps`"),
    ],
)
def test_invalid_arguments_print_one_line_error(capsys, command_line, message):
    assert main(shlex.split(command_line)) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error


def test_tabular_forwards_flags(monkeypatch):
    calls = []
    monkeypatch.setattr("sb3_twotimescale.tabular.command.run", lambda *args, **kwargs: calls.append((*args, kwargs)))
    assert main(shlex.split("tabular taxicab --method tadic -n 1e4 --seed 3 --plot curve.png")) == 0
    assert calls == [("taxicab", {"method": "tadic", "steps": 10_000, "seed": 3, "plot": "curve.png"})]


def test_system_exit_during_import_is_reported(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "exits_on_import.py").write_text("import sys; sys.exit()")
    assert main(shlex.split("compare --gym-packages exits_on_import --out out")) == 2
    assert "SystemExit" in capsys.readouterr().err
