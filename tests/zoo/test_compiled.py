import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

from tests.zoo.utils import load_agent


@pytest.mark.parametrize(("algo", "extra_params"), [("tt_a2c", ""), ("a2c", "normalize:True")])
def test_compiled_key_uses_compiled_envs(run_cli, algo, extra_params):
    params = f"compiled:True n_envs:2 {extra_params}"
    run_cli(f"train --algo {algo} --env CartPole-v1 -n 800 --eval-freq 400 -params {params}")
    agent_directory = Path(f"logs/{algo}/CartPole-v1_1")
    assert (agent_directory / "monitor.csv").exists()
    assert len(load_results(agent_directory)) > 3
    assert np.load(agent_directory / "evaluations.npz")["timesteps"].tolist() == [400, 800]
    run_cli(f"enjoy --algo {algo} --env CartPole-v1 -n 20 --no-render")


def test_search_uses_compiled_loop(run_cli, request):
    python_step_count = 0

    def count_steps(frame, event, argument):
        nonlocal python_step_count
        if frame.f_code.co_name == "step_wait":
            python_step_count += 1

    sys.setprofile(count_steps)
    request.addfinalizer(lambda: sys.setprofile(None))
    run_cli(
        "train --algo tt_a2c --env CartPole-v1 -n 4000 -optimize --n-trials 1 --n-evaluations 2 "
        "-params compiled:True n_envs:2 normalize:False"
    )
    assert python_step_count < 200  # of 2,000; only a rollout with a due callback is stepped in Python
    assert "COMPLETE" in next(Path("logs/tt_a2c").glob("report_*.csv")).read_text()


@pytest.mark.parametrize("preset", ["sb3", "paper"])
def test_config_accepts_presets(run_cli, preset):
    Path("config.yml").write_text(f"CartPole-v1: {{preset: {preset}, n_timesteps: 150}}")
    run_cli("train --algo tt_dqn --env CartPole-v1 -conf config.yml --eval-freq -1")
    model = load_agent("tt_dqn")
    assert model.preset == preset
    assert (model.learning_rate == 1e-4) == (preset == "sb3")
    run_cli("enjoy --algo tt_dqn --env CartPole-v1 -n 20 --no-render")
