import re

import numpy as np
import pytest

from sb3_twotimescale.tabular import command, examples


def parse_number(label, output):
    return float(re.search(rf"{label}:? +([-\d.e]+)", output)[1])


def test_builtin_problem_prints_scores_and_writes_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command.run("Taxicab", method="natural", steps=100_000)
    output = capsys.readouterr().out
    optimal = parse_number("optimal", output)
    learned = parse_number("learned", output)
    uniform = parse_number("uniform policy", output)
    assert optimal == pytest.approx(1588 / 119)
    assert uniform < 13.3 < learned < optimal
    assert parse_number("Gap", output) == pytest.approx(100 * (optimal - learned) / (optimal - uniform), rel=0.01)
    assert (tmp_path / "Taxicab-natural.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("problem", "arguments", "method", "optimal"),
    [
        ("taxicab", {}, "exploring", 1588 / 119),
        ("FrozenLake-v1", {}, "q-learning", 0.542026),
        ("CliffWalking-v1", {"method": "Q_learning", "gamma": "1"}, "q-learning", -13),
        ("CliffWalking-v1", {"method": "bilevel"}, "bilevel", -12.2479),
    ],
)
def test_control_methods_report_optimal_and_learned_scores(
    problem, arguments, method, optimal, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    command.run(problem, steps=3_000_000, **arguments)
    output = capsys.readouterr().out
    assert parse_number("optimal", output) == pytest.approx(optimal, rel=1e-5)
    assert parse_number("learned", output) == pytest.approx(optimal, rel=0.02)
    expected_percent = 100 * abs(parse_number("learned", output) / optimal - 1)
    assert parse_number("under the optimum", output) == pytest.approx(expected_percent, abs=0.01)
    assert (tmp_path / f"{problem}-{method}.png").exists()


def test_policy_evaluation(tmp_path, capsys):
    command.run("taxicab", "td", steps=300_000, plot=str(tmp_path / "error"), gamma=0.9)
    output = capsys.readouterr().out
    assert parse_number("exact", output) == pytest.approx(examples.taxicab().evaluate(gamma=0.9).value)
    assert parse_number("learned", output) == pytest.approx(parse_number("exact", output), rel=0.01)


def test_file_with_optimal_uniform_policy(tmp_path, capsys):
    np.savez(tmp_path / "$cycle^$.npz", transitions=[[[0, 1]], [[1, 0]]], costs=[0, 1], layout="sas")
    command.run(str(tmp_path / "$cycle^$.npz"), "tadic", steps=10, plot=str(tmp_path / "new" / "gap.svg"))
    output = capsys.readouterr().out
    assert parse_number("optimal", output) == parse_number("learned", output) == 0.5
    assert "the uniform policy is optimal" in output
    assert "<svg" in (tmp_path / "new" / "gap.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"problem": "taxi"}, ValueError, "Did you mean `taxicab`"),
        ({"problem": "missing.npz"}, FileNotFoundError, "missing.npz"),
        ({"problem": __file__}, ValueError, "not an .npz archive"),
        ({"problem": "FrozenLake"}, ValueError, "Did you mean `FrozenLake-v1`"),
        ({"problem": "CartPole-v1"}, ValueError, "has no transition table"),
        ({"method": "natural", "gamma": 0.9}, ValueError, "`gamma` is for the methods"),
        ({"gamma": 1}, ValueError, "is not finite"),
        ({"steps": 0}, ValueError, "`steps`"),
        ({"method": "best"}, ValueError, "`method`"),
        ({"plot": "gap.txt"}, ValueError, "`plot`"),
    ],
)
def test_invalid_arguments_raise_before_learning(arguments, error, message):
    with pytest.raises(error, match=message):
        command.run(**{"problem": "river_swim", "steps": 10**14} | arguments)
