import csv
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import rl_zoo3
import torch as th
import wandb
import yaml
from moviepy import VideoFileClip
from stable_baselines3.common.callbacks import BaseCallback

from sb3_twotimescale import PowerLaw, check_step_sizes, zoo
from sb3_twotimescale.atari import AtariVecEnv
from sb3_twotimescale.zoo.search import SEARCH_SPACES
from tests.callbacks.offline import read_runs_fixture  # noqa: F401
from tests.core.test_masks import Strict
from tests.zoo.utils import CONTINUOUS_ALGOS, get_agent_path, get_env_id, load_agent, make_zoo_model

#: Settings under which each algorithm makes updates within a few hundred steps.
FAST_UPDATE_PARAMS = {
    "tt_dqn": "learning_starts:50",
    "tt_qrdqn": "learning_starts:50",
    "tt_sac": "learning_starts:50 noise_type:\"'normal'\" noise_std:0.1",
    "tt_td3": "learning_starts:50",
    "tt_a2c": "n_envs:2",
    "tt_ppo": "n_envs:2 n_steps:32 batch_size:32",
}


def list_bundled_entries():
    """Return `(algo, env_id)` for each entry of each bundled config."""
    entries = []
    for algo in zoo.CLASS_NAMES:
        default_env_id = "SmoothCartPole-v0" if algo in CONTINUOUS_ALGOS else "FrozenLake-v1"
        env_ids = {"default": default_env_id, "atari": "PongNoFrameskip-v4"}
        config = yaml.safe_load((zoo.CONFIGS / f"{algo}.yml").read_bytes())
        entries += [(algo, env_ids.get(name, name)) for name in config]
    return entries


class WandbLoggingCallback(BaseCallback):
    def _on_step(self):
        wandb.log({"n_calls": self.n_calls})
        return True


@pytest.mark.parametrize("algo", zoo.CLASS_NAMES)
def test_train_enjoy_and_continue(run_cli, capsys, algo):
    slow_step_name = SEARCH_SPACES[algo].slow_step_name
    flags = f"--algo {algo} --env {get_env_id(algo)}"
    settings = f"-params {FAST_UPDATE_PARAMS[algo]} {slow_step_name}:'dict(scale=1e-3, power=0.8, offset=100)'"
    run_cli(f"train {flags} -n 256 --eval-freq 128 --eval-episodes 1 --save-replay-buffer --seed 1 {settings}")
    first = load_agent(algo)
    assert getattr(first, slow_step_name) == PowerLaw(1e-3, 0.8, 100)
    assert first._n_updates > 0
    assert capsys.readouterr().out.count("Eval num_timesteps") == 2

    run_cli(f"enjoy {flags} --no-render -n 510 --load-best")
    assert "Mean reward" in capsys.readouterr().out

    run_cli(f"train {flags} -n 256 --trained-agent {get_agent_path(algo)} {settings} gamma:0.9")
    second = load_agent(algo, experiment_id=2)
    assert second.gamma == 0.9
    assert second._n_updates >= 2 * first._n_updates
    assert not th.equal(next(first.policy.parameters()), next(second.policy.parameters()))


@pytest.mark.parametrize("algo", ["tt_dqn", "tt_ppo"])
def test_masked_agent_uses_masks_in_train_and_enjoy(run_cli, capsys, algo, monkeypatch):
    monkeypatch.setitem(gym.registry, "Strict-v0", gym.envs.registration.EnvSpec("Strict-v0", lambda **_: Strict()))
    flags = f"--algo {algo} --env Strict-v0"
    run_cli(f"train {flags} -n 128 --eval-freq 64 -params {FAST_UPDATE_PARAMS[algo]} use_masking:True")
    run_cli(f"enjoy {flags} --no-render -n 50")
    output = capsys.readouterr().out
    assert output.count("Eval num_timesteps") == 2
    assert "Mean reward" in output


@pytest.mark.parametrize("algo", zoo.CLASS_NAMES)
def test_optimize_and_train_from_trial(run_cli, algo):
    flags = f"--algo {algo} --env {get_env_id(algo)} -n 256 --storage trials.log --study-name tuning"
    flags += f" -params {FAST_UPDATE_PARAMS[algo]}"
    run_cli(f"train {flags} -optimize --n-trials 3 --n-evaluations 2 --eval-episodes 1 --no-optim-plots --seed 0")
    with next(Path("logs", algo).glob("report_*.csv")).open() as file:
        trials = list(csv.DictReader(file))
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * 3

    trial_id = 1 if algo in CONTINUOUS_ALGOS else 0  # the unpatched zoo ignores id 0
    run_cli(f"train {flags} --trial-id {trial_id}")
    model = load_agent(algo, experiment_id=2)
    assert model.learning_rate.scale == float(trials[trial_id]["params_fast_scale"])
    assert getattr(model, SEARCH_SPACES[algo].slow_step_name).scale == float(trials[trial_id]["params_slow_scale"])


@pytest.mark.parametrize(
    "flags",
    [
        "--algo tt_ppo -n 16000 -params n_steps:2048",
        "--algo tt_ppo -n 64 -params n_envs:2 n_steps:32 batch_size:32",  # the one update follows the evaluation
        "--algo tt_dqn -n 500 -params learning_starts:500",
    ],
)
def test_search_without_updates_is_rejected(run_cli, capsys, flags):
    run_cli(f"train {flags} -optimize --n-trials 2 --no-optim-plots", expected_status=2)
    assert "would rank untrained policies" in capsys.readouterr().err
    assert not list(Path("logs").glob("*/report_*"))


def test_trial_is_evaluated_only_after_first_update(run_cli, monkeypatch):
    def sample_settings(trial, *_):
        return {"n_steps": [30, 200][trial.number]}

    monkeypatch.setitem(rl_zoo3.hyperparams_opt.HYPERPARAMS_SAMPLER, "a2c", sample_settings)
    flags = "--n-trials 2 --n-evaluations 4 --eval-episodes 1 --no-optim-plots --storage trials.log --study-name s"
    run_cli(f"train --algo a2c -n 100 -optimize {flags} -params n_envs:1")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("trials.log"))
    trials = optuna.load_study(storage=storage, study_name="s").trials
    assert [(trial.state.name, list(trial.intermediate_values)) for trial in trials] == [
        ("COMPLETE", [2, 3, 4]),
        ("PRUNED", []),
    ]


@pytest.mark.parametrize("algo", zoo.CLASS_NAMES)
def test_sampled_step_sizes_satisfy_assumption_3_1(algo):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(50):
        settings = SEARCH_SPACES[algo].sample_settings(study.ask(), 0, 1, {})
        slow_step_size = settings[SEARCH_SPACES[algo].slow_step_name]
        assert check_step_sizes(slow_step_size, settings["learning_rate"]).assumption_3_1


@pytest.mark.parametrize(("algo", "env"), list_bundled_entries())
def test_bundled_entry_builds_model_and_steps(tmp_path, algo, env):
    if env.startswith("LunarLander"):
        pytest.importorskip("Box2D")
    if env.startswith("HalfCheetah"):
        pytest.importorskip("mujoco")
    model = make_zoo_model(algo, env, tmp_path)
    assert type(model).__name__ == zoo.CLASS_NAMES[algo]
    assert isinstance(model.env, AtariVecEnv) == env.startswith("Pong")
    model.learn(10**6, lambda *_: model.num_timesteps < 3 * model.n_envs)
    assert model.num_timesteps == 3 * model.n_envs


def test_config_accepts_power_laws_and_scientific_notation(tmp_path):
    config = tmp_path / "custom.yml"
    config.write_text(
        "default:\n  n_timesteps: 1e3\n  gamma: 9e-1\n  normalize: true\n  clip_range: 2e-1\n"
        "  learning_rate: {scale: 3e-3, power: 0.6, offset: 2e4}\n  actor_learning_rate: lin_1e-3\n"
    )
    model = make_zoo_model("tt_ppo", "CartPole-v1", tmp_path, config=str(config))
    assert model.learning_rate == PowerLaw(3e-3, 0.6, 2e4)
    assert model.actor_learning_rate(0.5) == 5e-4
    assert model.env.gamma == 0.9
    assert model.clip_range(1) == 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-params learning_rat:1", "Did you mean `learning_rate`?"),
        ("-params n_timestep:1", "Did you mean `n_timesteps`?"),
        ("-params seed:1", "command-line flag"),
        ("-params tau:'dict(scale=0.1, powr=1)'", "Did you mean `power`?"),
        ("""-params learning_rate:'"cos_0.1"'""", "`learning_rate` must be a finite number"),
        ("-params loss:mse", "name 'mse' is not defined. Quote strings"),
        ("-params gamma=0.9", "evaluates values as Python"),
        ("-conf missing.yml", "missing.yml"),
        ("--trained-agent missing.zip", "valid path"),
        ("--env CartPol-v1", "CartPole-v1"),
    ],
)
def test_invalid_flags_print_one_line_and_create_no_directory(run_cli, capsys, flags, message):
    run_cli(f"train --algo tt_dqn {flags}", expected_status=2)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("logs").exists()


def test_enjoy_without_agent_fails_without_download(run_cli, capsys, monkeypatch):
    monkeypatch.setattr("rl_zoo3.enjoy.download_from_hub", None)
    run_cli("enjoy --algo tt_dqn --no-render", expected_status=2)
    assert "logs/tt_dqn folder was not found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algo", "env", "frame_size"), [("tt_dqn", "CartPole-v1", [600, 400]), ("tt_a2c", "PongNoFrameskip-v4", [160, 210])]
)
def test_record_video(run_cli, algo, env, frame_size):
    flags = f"--algo {algo} --env {env}"
    run_cli(f"train {flags} -n 10 --eval-freq -1 -params n_envs:1")
    run_cli(f"enjoy {flags} -n 3")
    run_cli(f"record-video {flags} -n 20 -o videos")
    with VideoFileClip(next(Path("videos").glob("*.mp4"))) as clip:
        frames = list(clip.iter_frames())
    assert clip.size == frame_size
    assert (frames[0] != frames[-1]).any()


def test_config_callback_can_log_to_tracked_run(run_cli, read_runs):
    run_cli(f"train --algo a2c -n 40 --eval-freq -1 --track -params callback:\"'{__name__}.WandbLoggingCallback'\"")
    [run] = read_runs()
    assert [row["n_calls"] for row in run.rows if "n_calls" in row] == [1, 2, 3, 4, 5]


def test_track_creates_one_run_per_seed_without_tensorboard(run_cli, read_runs):
    original_init = wandb.init
    for seed, algo in enumerate(["tt_a2c", "a2c"]):
        run_cli(f"train --algo {algo} -n 400 --eval-freq 200 --seed {seed} --track --wandb-project-name zoo")
    tt_run, sb3_run = read_runs()
    for seed, run in enumerate([tt_run, sb3_run]):
        assert run.info["project"] == "zoo"
        assert run.config["seed"] == seed
        assert run.exit_code == 0
        assert [row["global_step"] for row in run.rows if "eval/mean_reward" in row] == [200, 400]
    assert "timescale/step_ratio" in tt_run.rows[-1]
    assert "power" in tt_run.config["learning_rate"]
    assert wandb.init is original_init
    assert not Path("runs").exists()


def test_parallel_trials_with_her_complete(run_cli, monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 4}
    )
    monkeypatch.setitem(gym.registry, "Bits-v0", spec)
    flags = "-optimize --n-jobs 2 --n-trials 6 --n-evaluations 1 --eval-episodes 1 --no-optim-plots --pruner none"
    settings = """-params learning_starts:50 buffer_size:1000 'replay_buffer_class:"HerReplayBuffer"'"""
    run_cli(f"train --algo tt_dqn --env Bits-v0 -n 200 {flags} {settings}")
    with next(Path("logs/tt_dqn").glob("report_*.csv")).open() as file:
        assert [trial["state"] for trial in csv.DictReader(file)] == ["COMPLETE"] * 6
