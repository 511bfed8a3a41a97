"""The constructor arguments of an unregistered env, and the types in the state of an env or a callback."""

import os
import random
import tempfile
import time
import uuid
from collections import Counter, OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_twotimescale import CompilableEnv, ResumableCheckpoint, TwoTimescaleA2C, make_atari_env, make_compiled_env
from sb3_twotimescale.envs.arguments import describe_arguments
from sb3_twotimescale.storage.plain import as_text
from sb3_twotimescale.tabular import FiniteMDP
from tests.callbacks.test_checkpoint import forking
from tests.support import small

pytestmark = pytest.mark.filterwarnings("ignore:Training goes on from new episodes")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class ConstantEnv(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), False, False, {}


class Market(ConstantEnv):
    def __init__(self, fee=0.1, mode="easy", prices=range(50), config=None, is_noisy=False, level=1):
        self._fee, self.mode = 2 * fee, mode
        self.prices = np.asarray(prices, np.float32)
        self.config = config or {}
        if is_noisy:
            self.noise = 0.5
        else:
            self.noise = 0.0
        self.level = level

    def set_fee(self, fee):
        self._fee = fee


class ScaledReward(gym.Wrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor


@dataclass
class DataclassEnv(ConstantEnv):
    size: int = 3
    token: float = field(default_factory=random.random)


class VolatileMarket(Market):
    """All of its attributes except `size` differ between two runs of one script."""

    def __init__(self, size, log_directory, start_time, worker, label, deck, config, goal=None, position=0):
        super().__init__(fee=random.random())
        self.size = size
        self.log_directory = log_directory
        self.start_time = start_time
        self.worker = worker
        self.label = label
        self.options = config
        if goal is None:
            goal = random.random()
        self.goal = goal
        self.deck = list(deck)
        random.shuffle(self.deck)
        self.queue = list(deck)
        self.position = position

    def draw_position(self):
        self.position = random.random()
        random.shuffle(self.queue)

    def reset(self, *, seed=None, options=None):
        self.draw_position()
        return super().reset()

    def step(self, action):
        self.draw_position()
        return super().step(action)


def run_job(env, total_timesteps=10, callbacks=()):
    model = small(TwoTimescaleA2C, env, seed=None)
    try:
        return model.learn(total_timesteps, [ResumableCheckpoint("job"), *callbacks])
    finally:
        model.env.close()


@pytest.mark.parametrize(
    ("make_env", "first", "second", "name"),
    [
        (lambda value: Market(fee=value), 0.1, 0.2, r"Market._fee` = 0.2, but this model has 0.4"),
        (lambda value: Market(mode=value), "easy", "hard", "Market.mode"),
        (lambda value: Market(prices=value), range(50), range(49, -1, -1), "Market.prices"),
        (lambda value: Market(config={"tax": value, "log": uuid.uuid4().hex}), 1, 2, "Market.config.tax"),
        (lambda value: Market(config=value), {}, {"tax": 1}, "Market.config"),
        (lambda value: Market(is_noisy=value), False, True, "Market.noise"),
        (lambda value: ScaledReward(gym.make("CartPole-v1"), value), 1, 2, "ScaledReward.factor"),
        (DataclassEnv, 3, 4, "DataclassEnv.size"),
        pytest.param(lambda value: SubprocVecEnv([lambda: Market(value)], "fork"), 1, 2, "_fee", marks=forking),
    ],
)
def test_other_constructor_argument_is_refused(make_env, first, second, name):
    run_job(make_env(first))
    with pytest.raises(ValueError, match=name):
        run_job(make_env(second))
    assert run_job(make_env(first), 15).num_timesteps == 15


def test_same_script_resumes_with_random_and_per_process_attributes(monkeypatch):
    def make_env(size, pid):
        monkeypatch.setattr(os, "getppid", lambda: pid)
        config = {"port": pid + 1, "output": Path(f"run_{pid}.log")}
        directory = tempfile.mkdtemp(dir=".")
        return VolatileMarket(size, directory, time.time() + pid, pid, str(uuid.uuid4()), range(20), config)

    run_job(make_env(3, pid=1000))
    assert run_job(make_env(3, pid=2000), 20).num_timesteps == 20
    with pytest.raises(ValueError, match=r"VolatileMarket\.size"):
        run_job(make_env(4, pid=3000))


def test_argument_that_a_callback_changed_in_an_earlier_call_is_not_compared():
    def run_script():
        env = Market()
        model = small(TwoTimescaleA2C, env)
        model.learn(10, [ResumableCheckpoint("job"), ConvertCallback(lambda *_: setattr(env, "level", 2) or True)])
        return model.learn(10, ResumableCheckpoint("job"), reset_num_timesteps=False).num_timesteps

    assert run_script() == run_script() == 20


def test_get_checkpoint_parameters_selects_the_compared_values():
    class SelectiveMarket(Market):
        def get_checkpoint_parameters(self):
            return {"first_day": self.mode}

    run_job(SelectiveMarket(random.random(), "2020-01-01"))
    assert run_job(SelectiveMarket(random.random(), "2020-01-01"), 15).num_timesteps == 15
    with pytest.raises(ValueError, match="first_day"):
        run_job(SelectiveMarket(mode="2021-01-01"))


def make_data_file_env(index):
    path = Path(tempfile.mkdtemp(dir=".")) / f"prices_{index}.csv"
    path.touch()
    os.utime(path, (0, 0))
    return DummyVecEnv([lambda: Market(mode=str(path))])


def make_compilable_env(index):
    spaces = (ConstantEnv.observation_space, ConstantEnv.action_space)
    return DummyVecEnv([lambda: CompilableEnv(print, print, *spaces, params={"cost": index})])


def make_mdp_env(index):
    transitions = np.array([[[0.1 * index, 1 - 0.1 * index], [0.5, 0.5]]])
    return DummyVecEnv([FiniteMDP(transitions, costs=np.ones((2, 1)), layout="ass").to_env])


@pytest.mark.parametrize(
    "make_env",
    [
        make_data_file_env,
        make_compilable_env,
        make_mdp_env,
        lambda index: make_compiled_env("CartPole-v1", max_episode_steps=index),
        lambda index: make_atari_env("PongNoFrameskip-v4", frame_skip=index),
    ],
)
def test_descriptions_of_data_files_and_own_envs_depend_on_arguments(make_env):
    assert describe_arguments(make_env(1)) == describe_arguments(make_env(1)) != describe_arguments(make_env(2))


class StatefulEnv(ConstantEnv):
    state = None

    def get_checkpoint_state(self):
        return self.state

    def set_checkpoint_state(self, state):
        self.state = state


def make_stateful_env(state):
    env = StatefulEnv()
    env.state = state
    return env


def test_state_is_restored_with_its_types():
    state = {
        "visits": defaultdict(int, {(0, 1): 2}),
        "paths": defaultdict(list, a=[Path("x")]),
        "counts": Counter("aab"),
        "recent": OrderedDict(b=1, a=Counter([3])),
    }
    run_job(make_stateful_env(state))
    env = StatefulEnv()
    run_job(env)
    assert repr(env.state) == repr(state)


def make_subclass_instance(base, *arguments):
    return type("Custom", (base,), {})(*arguments)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (defaultdict(lambda: 1), "defaultdict with default_factory=<function <lambda>"),
        (namedtuple("Point", "x")(1), "Point"),
        (IntEnum("Phase", "FIRST").FIRST, "Phase"),
        (np.ma.array([1.0]), "MaskedArray"),
        (np.zeros(1, [("price", float)]), "price"),
        *[(make_subclass_instance(base), "Custom") for base in (dict, list, tuple, int, float, str, Counter)],
    ],
)
def test_state_of_unsupported_type_is_refused(value, name):
    with pytest.raises(ValueError, match=rf"`StatefulEnv.get_checkpoint_state` returned .*{name}"):
        run_job(make_stateful_env({"nested": [value]}))


def test_callback_state_of_unsupported_type_is_refused():
    callback = ConvertCallback(None)
    callback.get_checkpoint_state = lambda: make_subclass_instance(dict)
    with pytest.raises(ValueError, match=r"`ConvertCallback.get_checkpoint_state` returned .*Custom"):
        run_job("CartPole-v1", callbacks=[callback])


def test_model_attribute_of_a_dict_subclass_still_saves_and_compares_as_a_dict():
    model = small(TwoTimescaleA2C)
    model.options = make_subclass_instance(dict, {"size": make_subclass_instance(int, 3)})
    model.save("model")
    assert TwoTimescaleA2C.load("model").options == {"size": 3}
    assert as_text([OrderedDict(b=1, a=2), Path("x")]) == as_text([{"a": 2, "b": 1}, "x"])
