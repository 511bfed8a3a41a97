"""The selection between the native Atari env and the zoo's env."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3
import yaml

from sb3_twotimescale.atari import AtariVecEnv
from tests.zoo.utils import make_zoo_model

PONG_ID = "ALE/Pong-v5"
PONG_DIRECTORY_NAME = "ALE-Pong-v5"
SINGLE_ENV = {"n_envs": 1}


def is_native(env):
    return isinstance(env.unwrapped, AtariVecEnv)


def make_playback_env(agent_directory):
    """Build the env that `enjoy` and `record-video` use for the agent."""
    settings, stats_path = rl_zoo3.get_saved_hyperparams(str(agent_directory / PONG_DIRECTORY_NAME))
    return rl_zoo3.create_test_env(PONG_ID, stats_path=stats_path, should_render=False, hyperparams=settings)


def remove_native_atari_key(agent_directory):
    """Make `config.yml` look as if the unpatched zoo or version 0.1.0 had written it."""
    path = agent_directory / PONG_DIRECTORY_NAME / "config.yml"
    config = yaml.unsafe_load(path.read_bytes())
    del config["native_atari"]
    path.write_text(yaml.dump(config))


def test_sb3_agent_from_script_keeps_zoo_env(run_cli):
    model = make_zoo_model("a2c", PONG_ID, "logs", hyperparams=SINGLE_ENV)
    agent_directory = Path(f"logs/a2c/{PONG_DIRECTORY_NAME}_1")
    model.save(agent_directory / "model")
    remove_native_atari_key(agent_directory)
    for env in (model.env, make_playback_env(agent_directory)):
        env.reset()
        frame_numbers = []
        for _ in range(2):
            *_, infos = env.step(np.array([0]))
            frame_numbers.append(infos[0]["frame_number"])
        assert frame_numbers[1] - frame_numbers[0] == 16

    model_path = f"{agent_directory}/model.zip"
    run_cli(f"train --algo a2c --env {PONG_ID} -n 1 --eval-freq -1 --trained-agent {model_path} -params n_envs:1")
    assert [path.name for path in Path(f"logs/a2c/{PONG_DIRECTORY_NAME}_2").glob("*.csv")] == ["0.monitor.csv"]


def test_sb3_agent_from_cli_keeps_native_env(run_cli):
    run_cli(f"train --algo a2c --env {PONG_ID} -n 1 --eval-freq -1 -params n_envs:1")
    agent_directory = Path(f"logs/a2c/{PONG_DIRECTORY_NAME}_1")
    assert is_native(make_playback_env(agent_directory))

    remove_native_atari_key(agent_directory)
    model_path = f"{agent_directory}/{PONG_DIRECTORY_NAME}.zip"
    continued_model = make_zoo_model("a2c", PONG_ID, "logs", hyperparams=SINGLE_ENV, trained_agent=model_path)
    assert is_native(continued_model.env)
    copied_directory = shutil.copytree(agent_directory, Path("copy"), ignore=shutil.ignore_patterns("*.csv"))
    (copied_directory / PONG_DIRECTORY_NAME / "command.txt").write_text("python -m sb3_twotimescale train --algo a2c")
    assert is_native(make_playback_env(copied_directory))


def test_cli_falls_back_to_zoo_env_for_unsupported_id(run_cli):
    run_cli("train --algo a2c --env Pong-v4 -n 1 --eval-freq -1 -params n_envs:1")
    assert Path("logs/a2c/Pong-v4_1/0.monitor.csv").exists()


@pytest.mark.parametrize(("algo", "expected_native"), [("a2c", True), ("tt_a2c", False)])
def test_native_atari_key_selects_env(tmp_path, algo, expected_native):
    model = make_zoo_model(algo, PONG_ID, tmp_path, hyperparams=SINGLE_ENV | {"native_atari": expected_native})
    playback_env = make_playback_env(tmp_path / algo / f"{PONG_DIRECTORY_NAME}_1")
    assert is_native(model.env) == is_native(playback_env) == expected_native
    assert model.observation_space.shape == (4, 84, 84)


def test_atari_wrapper_arguments_require_zoo_env(tmp_path):
    settings = SINGLE_ENV | {"env_wrapper": {"stable_baselines3.common.atari_wrappers.AtariWrapper": {"noop_max": 0}}}
    assert not is_native(make_zoo_model("tt_a2c", PONG_ID, tmp_path, hyperparams=settings).env)
    with pytest.raises(ValueError, match="`native_atari` is true, but `env_wrapper` must be"):
        make_zoo_model("a2c", PONG_ID, tmp_path, hyperparams=settings | {"native_atari": True})
