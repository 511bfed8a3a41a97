"""Files of format 2 load without warnings, compute the outputs that version 0.2.0 computed, and continue training."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleA2C, TwoTimescaleDQN
from sb3_twotimescale.experiments import compare
from sb3_twotimescale.tabular import FiniteMDP
from tests.common import format_2_runs as runs
from tests.common.format_2_runs import CASES, FIXTURE_DIRECTORY, PROBE_OBSERVATIONS

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
CHECKPOINT_CASES = [name for name, case in CASES.items() if case.checkpoint_timestep]

pytestmark = pytest.mark.filterwarnings("error")


def assert_matches_expected(actual, file_name, keys=None):
    """Compare up to float32 rounding, which differs between CPUs and is relative to each probe's largest output."""
    for key in keys or EXPECTED[file_name]:
        expected = np.array(EXPECTED[file_name][key], dtype=float)
        scale = 1 + abs(expected).max(axis=tuple(range(1, expected.ndim)), keepdims=True)
        np.testing.assert_allclose(actual[key] / scale, expected / scale, atol=2e-5, err_msg=f"{file_name}: {key}")


def continue_training(model):
    """Train for 40 timesteps, check that the parameters changed, and return them."""
    initial_parameters = model.policy.parameters_to_vector()
    expected_timesteps = model.num_timesteps + 40
    model.learn(40, reset_num_timesteps=False)
    parameters = model.policy.parameters_to_vector()
    assert model.num_timesteps >= expected_timesteps
    assert np.isfinite(parameters).all()
    assert (parameters != initial_parameters).any()
    return parameters


def read_csv_rows(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


@pytest.mark.parametrize("name", CASES)
def test_model_keeps_outputs_after_resave_and_trains(name, tmp_path):
    file_name = f"{name}_model.zip"
    model = CASES[name].load_model(FIXTURE_DIRECTORY / file_name)
    assert_matches_expected(runs.compute_behavior(model), file_name)
    model.save(tmp_path / file_name)
    reloaded = CASES[name].load_model(tmp_path / file_name)
    assert_matches_expected(runs.compute_behavior(reloaded), file_name)
    continue_training(reloaded)


@pytest.mark.parametrize("name", CHECKPOINT_CASES)
def test_checkpoint_keeps_outputs_after_resave_and_resumes(name, tmp_path):
    file_name = f"{name}_checkpoint.zip"
    model = CASES[name].load_model(FIXTURE_DIRECTORY / file_name, is_checkpoint=True)
    assert_matches_expected(runs.compute_checkpoint_behavior(model), file_name)
    model.save_checkpoint(tmp_path / file_name)
    reloaded = CASES[name].load_model(tmp_path / file_name, is_checkpoint=True)
    assert_matches_expected(runs.compute_checkpoint_behavior(reloaded), file_name)
    np.testing.assert_array_equal(continue_training(model), continue_training(reloaded))


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "ppo_from_stock"])
def test_set_parameters_from_file_restores_outputs(name):
    model = runs.construct_model(CASES[name])
    model.set_parameters(str(FIXTURE_DIRECTORY / f"{name}_model.zip"), exact_match=name != "ppo_from_stock")
    outputs = runs.compute_network_outputs(model.policy, PROBE_OBSERVATIONS)
    assert_matches_expected(outputs, f"{name}_model.zip", keys=outputs)


@pytest.mark.parametrize("name", runs.POLICY_CASES)
def test_policy_file_keeps_outputs_after_resave(name, tmp_path):
    policy_class = type(runs.construct_model(CASES[name]).policy)
    policy = policy_class.load(FIXTURE_DIRECTORY / f"{name}_policy.pth", "cpu")
    policy.save(tmp_path / "policy.pth")
    for loaded in (policy, policy_class.load(tmp_path / "policy.pth", "cpu")):
        outputs = runs.compute_network_outputs(loaded, PROBE_OBSERVATIONS)
        outputs["actions"], _ = loaded.predict(PROBE_OBSERVATIONS, deterministic=True)
        assert_matches_expected(outputs, f"{name}_model.zip", keys=outputs)


def test_q_net_file_keeps_outputs_after_resave(tmp_path):
    network_class = type(runs.construct_model(CASES["dqn"]).q_net)
    network = network_class.load(FIXTURE_DIRECTORY / "dqn_q_net.pth", "cpu")
    network.save(tmp_path / "q_net.pth")
    for loaded in (network, network_class.load(tmp_path / "q_net.pth", "cpu")):
        outputs = {"q_net": loaded(th.as_tensor(PROBE_OBSERVATIONS)).detach().numpy()}
        assert_matches_expected(outputs, "dqn_model.zip", keys=outputs)


@pytest.mark.parametrize("name", runs.REPLAY_BUFFER_CASES)
def test_pickled_replay_buffer_loads_and_trains(name):
    model = CASES[name].load_model(FIXTURE_DIRECTORY / f"{name}_model.zip")
    model.load_replay_buffer(FIXTURE_DIRECTORY / f"{name}_buffer.pkl")
    assert_matches_expected(runs.summarize_buffer(model.replay_buffer), f"{name}_buffer.pkl")
    continue_training(model)


@pytest.mark.parametrize("name", runs.STOCK_CASES)
def test_stock_export_keeps_outputs(name):
    model = runs.STOCK_CASES[name].load(FIXTURE_DIRECTORY / f"{name}_stock.zip", device="cpu")
    assert_matches_expected(runs.compute_behavior(model), f"{name}_stock.zip")


@pytest.mark.parametrize("name", runs.ENV_FACTORIES)
def test_pickled_env_loads_and_trains(name):
    model = TwoTimescaleA2C.load(FIXTURE_DIRECTORY / f"env_{name}.zip", device="cpu", allow_pickle=True)
    assert model.env.observation_space == runs.ENV_FACTORIES[name]().observation_space
    continue_training(model)


def test_interrupted_job_resumes_with_logs_and_evaluations(tmp_path, monkeypatch):
    shutil.copytree(FIXTURE_DIRECTORY / "job", tmp_path / "job")
    monkeypatch.chdir(tmp_path)
    model = TwoTimescaleDQN.load(ResumableCheckpoint("job/checkpoints").checkpoints()[-1], device="cpu")
    assert_matches_expected(runs.compute_network_outputs(model.policy, PROBE_OBSERVATIONS[:, :4]), "job")
    saved_rows = [row for row in read_csv_rows("job/progress.csv") if int(row["time/total_timesteps"]) <= 120]
    saved_episode = read_csv_rows("job/monitor/0.monitor.csv")[0]
    saved_results = np.load(FIXTURE_DIRECTORY / "job/evaluations.npz")["results"]

    assert runs.run_job().num_timesteps == 200

    rows = read_csv_rows("job/progress.csv")
    assert len(rows) > len(saved_rows) > 0
    assert all(saved.items() <= row.items() for saved, row in zip(saved_rows, rows, strict=False))
    assert len(Path("job/progress.json").read_text().splitlines()) == len(rows)
    assert read_csv_rows("job/monitor/0.monitor.csv")[0] == saved_episode
    evaluations = np.load("job/evaluations.npz")
    assert evaluations["timesteps"].tolist() == [50, 100, 150, 200]
    np.testing.assert_array_equal(evaluations["results"][:2], saved_results)


def test_study_directory_opens_with_report_only(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_twotimescale.experiments.outputs.draw_plots", lambda *_: [])
    directory = shutil.copytree(FIXTURE_DIRECTORY / "study", tmp_path / "study")
    result = compare(directory / "study.yml", out=directory, report_only=True, verbose=False)
    assert [row["status"] for row in result.runs] == ["finished"] * 6
    for name in ("summary.csv", "runs.csv"):
        saved_rows = read_csv_rows(FIXTURE_DIRECTORY / "study" / name)
        rows = read_csv_rows(directory / name)
        assert all(saved.items() <= row.items() for saved, row in zip(saved_rows, rows, strict=True))


@pytest.mark.parametrize("file_name", ["mdp_episodic.npz", "mdp_costs.npz"])
def test_finite_mdp_keeps_values_after_resave(file_name, tmp_path):
    mdp = FiniteMDP.load(FIXTURE_DIRECTORY / file_name)
    mdp.save(tmp_path / file_name)
    for loaded in (mdp, FiniteMDP.load(tmp_path / file_name)):
        assert_matches_expected(runs.summarize_mdp(loaded), file_name)


@pytest.mark.filterwarnings("ignore:This run ended worse")
def test_tabular_learners_keep_parameters_after_resave_and_continue(tmp_path):
    for name, untrained in runs.make_tabular_learners().items():
        file_name = f"tabular_{name}.zip"
        learner = runs.load_tabular_learner(type(untrained), FIXTURE_DIRECTORY / file_name)
        assert_matches_expected(runs.summarize_tabular_learner(learner), file_name)
        learner.save(tmp_path / file_name)
        reloaded = runs.load_tabular_learner(type(untrained), tmp_path / file_name)
        assert_matches_expected(runs.summarize_tabular_learner(reloaded.learn(300)), f"{file_name} continued")
