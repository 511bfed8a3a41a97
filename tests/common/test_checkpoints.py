import multiprocessing
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, make_atari_env
from tests.common.test_environments import Rows
from tests.support import (
    SMALL,
    At,
    Counter,
    assert_same,
    both_engines,
    count_warnings,
    dqn_and_a2c,
    every_class,
    more,
    small,
    task,
    unsaved,
)

STEPS = {"fused": 2000, "torch": 200}
CONTINUE = f"""
import sys
from tests.support import SMALL, more, task, unsaved
for kind in SMALL:
    for engine, steps in {STEPS}.items():
        path = f"{{sys.argv[1]}}/{{kind.__name__}}_{{engine}}"
        more(kind.load_checkpoint(path, task(kind), device="cpu", **unsaved(kind)), steps).save(path)
"""


def test_a_new_process_continues_bit_for_bit(tmp_path):
    cases = [(kind, engine, tmp_path / f"{kind.__name__}_{engine}") for kind in SMALL for engine in STEPS]
    for kind, engine, path in cases:
        small(kind, engine=engine).learn(STEPS[engine]).save_checkpoint(path)
    subprocess.run([sys.executable, "-c", CONTINUE, tmp_path], check=True, cwd=Path(__file__).parents[2])
    for kind, engine, path in cases:
        assert_same(kind.load(path, device="cpu"), small(kind, engine=engine).learn(2 * STEPS[engine]))


def assert_resumes(kind, make_env, path, saver=None, **settings):
    """A model that is saved inside a rollout ends, once loaded, like the one that went on."""
    saver = saver or At(66, lambda model: model.save_checkpoint(path))
    unbroken = small(kind, make_env(), **settings).learn(160, saver)
    resumed = kind.load_checkpoint(path, make_env(), device="cpu", **unsaved(kind))
    assert 0 < resumed.num_timesteps < 160
    assert_same(more(resumed, 160 - resumed.num_timesteps), unbroken)
    assert [episode["r"] for episode in resumed.ep_info_buffer] == [episode["r"] for episode in unbroken.ep_info_buffer]
    for model in (unbroken, resumed):
        model.env.close()


@every_class
@both_engines
@pytest.mark.filterwarnings("error")
def test_a_checkpoint_from_inside_a_rollout_with_wrappers(kind, engine, tmp_path):
    def env():
        return VecNormalize(VecFrameStack(make_vec_env(task(kind), 2, env_kwargs={"max_episode_steps": 11}), 2))

    assert_resumes(kind, env, tmp_path / "run", engine=engine, learning_rate=LinearSchedule(1e-2, 0, 1))


@dqn_and_a2c
@pytest.mark.parametrize("event", ["_on_rollout_start", "_on_rollout_end"])
def test_a_checkpoint_from_a_rollouts_edge(kind, event, tmp_path):
    def save(self):
        if self.model.num_timesteps == 60:
            self.model.save_checkpoint(tmp_path / "run")

    saver = type("Saver", (BaseCallback,), {event: save, "_on_step": lambda _: True})()
    assert_resumes(kind, lambda: make_vec_env("CartPole-v1"), tmp_path / "run", saver)


@pytest.mark.parametrize(
    "env",
    [
        "Acrobot-v1",
        "MountainCar-v0",
        "MountainCarContinuous-v0",
        "Pendulum-v1",
        "FrozenLake-v1",
        "Taxi-v4",
        "CliffWalking-v1",
    ],
)
@pytest.mark.filterwarnings("error")
def test_classic_control_and_toy_text_continue(env, tmp_path):
    assert_resumes(TwoTimescaleA2C, lambda: make_vec_env(env, 2), tmp_path / "run")


@pytest.mark.filterwarnings("error")
def test_blackjack_and_gsde_continue(tmp_path):
    assert_resumes(TwoTimescaleDQN, lambda: gym.wrappers.FlattenObservation(gym.make("Blackjack-v1")), tmp_path / "run")
    assert_resumes(
        TwoTimescalePPO, lambda: make_vec_env("Pendulum-v1", 2), tmp_path / "run", use_sde=True, sde_sample_freq=7
    )


def tensors_of(batch):
    fields = [field.values() if isinstance(field, dict) else [field] for field in batch if field is not None]
    return [tensor.numpy() for field in fields for tensor in field]


class OptsIn(Counter):
    def get_checkpoint_state(self):
        return {"count": self.count}

    def set_checkpoint_state(self, state):
        self.count = state["count"]


@pytest.mark.filterwarnings("error:Training goes on")
@pytest.mark.parametrize("make", [OptsIn, lambda: gym.make("CartPole-v1")])
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="other workers take long to start")
def test_envs_continue_here_and_in_workers(make, tmp_path):
    assert_resumes(TwoTimescaleA2C, lambda: make_vec_env(make, 2), tmp_path / "run")
    assert_resumes(TwoTimescaleA2C, lambda: VecMonitor(SubprocVecEnv([make] * 2, "fork")), tmp_path / "run")


def in_workers(make):
    return SubprocVecEnv([make] * 2, "fork")


everywhere = pytest.mark.parametrize(
    "vectorize",
    [
        lambda make: make_vec_env(make, 2),
        pytest.param(in_workers, marks=pytest.mark.skipif(sys.platform == "win32", reason="needs fork")),
    ],
)


@everywhere
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 30)])
@pytest.mark.filterwarnings("error:Training goes on")
def test_an_env_that_only_shares_a_known_name(vectorize, wrap, tmp_path):
    opted, other = (type("CartPoleEnv", (base,), {"__module__": "mine"}) for base in (OptsIn, Counter))
    assert_resumes(TwoTimescaleA2C, lambda: vectorize(lambda: wrap(opted())), tmp_path / "run")
    with pytest.raises(UserWarning, match="CartPoleEnv has no `get_checkpoint_state`"):
        assert_resumes(TwoTimescaleA2C, lambda: vectorize(lambda: wrap(other())), tmp_path / "run")


@everywhere
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_known_envs_changed_parameters_come_back(vectorize, tmp_path):
    def lengthen_and_save(model, length=2.0):
        model.env.env_method("set_wrapper_attr", "length", length)
        model.save_checkpoint(tmp_path / "run")

    def make_env():
        return vectorize(lambda: gym.make("CartPole-v1"))

    assert_resumes(TwoTimescaleA2C, make_env, tmp_path / "run", At(66, lengthen_and_save))
    (env := make_env()).env_method("set_wrapper_attr", "length", 3.0)
    with pytest.warns(UserWarning, match=r"replaces that of CartPoleEnv\.length"):
        TwoTimescaleA2C.load_checkpoint(tmp_path / "run", env)
    assert env.get_attr("length") == [2.0, 2.0]
    env.close()


@everywhere
def test_an_env_that_reuses_its_array_gives_the_true_terminal_observation(vectorize):
    class Reuses(Counter):
        def reset(self, **_):
            self.array = vars(self).get("array", np.zeros(1, np.float32))
            self.array[:] = 0
            return self.array, {}

        def step(self, action):
            self.array += 1
            return self.array, 1.0, False, self.array[0] == 3, {}

    model = small(TwoTimescaleDQN, vectorize(Reuses), n_steps=1).learn(24)
    np.testing.assert_array_equal(model.replay_buffer.next_observations[:12, 1, 0], [1, 2, 3] * 4)
    np.testing.assert_array_equal(model.replay_buffer.timeouts[:12, 1], [0, 0, 1] * 4)
    model.env.close()


@pytest.mark.parametrize(
    ("make_env", "settings"),
    [
        (Counter, {}),
        (lambda: BitFlippingEnv(4), {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer}),
        (lambda: make_atari_env("PongNoFrameskip-v4"), {"policy": "CnnPolicy", "train_freq": 20}),
    ],
)
def test_other_envs_start_new_episodes_with_one_message(make_env, settings, tmp_path):
    model = small(TwoTimescaleDQN, make_env(), **settings).learn(40)
    model.save_checkpoint(tmp_path / "run")
    with pytest.warns(UserWarning, match="new episodes, because .* has no `get_checkpoint_state`") as caught:
        resumed = TwoTimescaleDQN.load_checkpoint(tmp_path / "run", make_env(), device="cpu")
        samples = []
        for each in (model, resumed):
            np.random.seed(0)
            samples.append(tensors_of(each.replay_buffer.sample(4)))
        more(resumed, 40)
    assert count_warnings(caught) == 1
    assert len(samples[0]) >= 5
    np.testing.assert_equal(*samples)
    assert (resumed.replay_buffer.size(), resumed._n_updates > model._n_updates) == (80, True)


@dqn_and_a2c
def test_a_checkpoint_after_an_evaluation_on_the_training_env(kind, tmp_path):
    model = small(kind).learn(40)
    evaluate_policy(model, model.get_env(), 1)
    model.save_checkpoint(tmp_path / "run")
    loaded, restored = kind.load_checkpoint(tmp_path / "run", "CartPole-v1", device="cpu"), small(kind).learn(20)
    restored.restore_checkpoint(tmp_path / "run")
    more(model, 80)
    for resumed in (loaded, restored):
        assert_same(more(resumed, 80), model)


def test_the_empty_part_of_a_buffer_takes_no_space(tmp_path):
    small(TwoTimescaleDQN, buffer_size=10**6).learn(40).save_checkpoint(tmp_path / "run")
    assert (tmp_path / "run.zip").stat().st_size < 100_000


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (lambda: make_vec_env("CartPole-v1", 2), {}, "number of envs"),
        (lambda: VecNormalize(make_vec_env("CartPole-v1")), {}, "VecNormalize"),
        (lambda: "CartPole-v1", {"buffer_size": 5}, "buffer size"),
    ],
)
def test_a_checkpoint_refuses_what_it_cannot_continue(env, settings, message, tmp_path):
    small(TwoTimescaleDQN).learn(40).save_checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match=message):
        TwoTimescaleDQN.load_checkpoint(tmp_path / "run", env(), **settings)


@every_class
@both_engines
def test_chunks_and_stops_change_nothing(kind, engine):
    chunked, stopped = small(kind, engine=engine), small(kind, engine=engine).learn(200, At(53, lambda _: False))
    for _ in range(10):
        more(chunked, 20)
    assert stopped.num_timesteps == 53
    whole = small(kind, engine=engine).learn(200)
    assert_same(chunked, whole)
    assert_same(more(stopped, 147), whole)


def interrupt(_):
    raise KeyboardInterrupt


@both_engines
@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("stop", [lambda _: False, interrupt])
def test_a_stop_leaves_no_false_transition_and_flushes_the_logs(stop, reset, engine):
    model = small(TwoTimescaleDQN, Counter(), n_steps=3, gamma=1, engine=engine)
    log = Rows(model)
    try:
        model.learn(100, At(30, stop))
    except KeyboardInterrupt:
        assert stop is interrupt
    assert log.rows[-1]["time/total_timesteps"] == 30
    data = model.learn(30, reset_num_timesteps=reset).replay_buffer.sample(2000)
    np.testing.assert_array_equal(data.next_observations - data.observations, data.rewards)
    assert not data.dones.any()
