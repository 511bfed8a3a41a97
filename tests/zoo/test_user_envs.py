"""The zoo commands on envs that a user's module registers, and that no config has an entry for."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_twotimescale import zoo
from sb3_twotimescale.zoo.policy_selection import select_policy_name
from tests.zoo.utils import CONTINUOUS_ALGOS, make_zoo_model

MODULE_SOURCE = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

def make_env(render_mode=None):
    env = CartPoleEnv(render_mode=render_mode)
    space = gym.spaces.Dict(state=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda state: {"state": state}, space)

make_env.metadata = CartPoleEnv.metadata
gym.register("UserDict-v0", make_env)

class UserWrapper(gym.Wrapper):
    pass
"""


def unload_user_module():
    sys.modules.pop("user_envs", None)
    gym.registry.pop("UserDict-v0", None)


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # "" is the current directory
    (tmp_path / "user_envs.py").write_text(MODULE_SOURCE)
    yield
    unload_user_module()


@pytest.mark.usefixtures("user_module")
def test_commands_import_gym_packages_from_current_directory(run_cli, capsys):
    flags = "--algo tt_dqn --gym-packages user_envs --env UserDict-v0"
    for line in ("train -n 10 --eval-freq -1", "enjoy -n 200 --no-render", "record-video -n 2 -o videos"):
        unload_user_module()
        run_cli(f"{line} {flags}")
    assert "Mean reward" in capsys.readouterr().out
    assert "MultiInputPolicy" in Path("logs/tt_dqn/UserDict-v0_1/UserDict-v0/config.yml").read_text()
    assert len(list(Path("videos").glob("*.mp4"))) == 1


@pytest.mark.usefixtures("user_module")
def test_config_imports_wrapper_from_current_directory(run_cli):
    run_cli("""train --algo tt_dqn -n 10 --eval-freq -1 -params 'env_wrapper:"user_envs.UserWrapper"'""")
    assert Path("logs/tt_dqn/CartPole-v1_1/CartPole-v1.zip").exists()


@pytest.mark.parametrize("name", ["train", "enjoy", "record-video"])
def test_missing_gym_package_is_named(run_cli, capsys, name):
    run_cli(f"{name} --algo tt_dqn --gym-packages no_such_module", expected_status=2)
    assert "--gym-packages no_such_module" in capsys.readouterr().err


@pytest.mark.parametrize("algo", zoo.CLASS_NAMES)
def test_default_entry_accepts_dict_observations(algo, tmp_path, monkeypatch):
    def make_env():
        env = gym.make("Pendulum-v1" if algo in CONTINUOUS_ALGOS else "CartPole-v1")
        return gym.wrappers.TransformObservation(env, lambda x: {"state": x}, spaces.Dict(state=env.observation_space))

    monkeypatch.setitem(gym.registry, "Dict-v0", gym.envs.registration.EnvSpec("Dict-v0", make_env))
    model = make_zoo_model(algo, "Dict-v0", tmp_path, hyperparams={"n_envs": 1})
    action, _ = model.predict(model.observation_space.sample())
    assert model.action_space.contains(action)


@pytest.mark.parametrize(
    ("observation_space", "expected"),
    [
        (spaces.Discrete(3), "MlpPolicy"),
        (spaces.Box(0, 255, (3, 64, 64), np.uint8), "CnnPolicy"),
        (spaces.Box(0, 255, (3, 7, 7), np.uint8), "MlpPolicy"),
        (spaces.Box(-1, 1, (3, 64, 64)), "MlpPolicy"),
    ],
)
def test_select_policy_name(observation_space, expected):
    assert select_policy_name(observation_space) == expected
