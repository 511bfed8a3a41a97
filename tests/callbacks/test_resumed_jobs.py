"""A job that is run again ends with the files of an unbroken one, and a folder resumes no other job."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import wandb
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleA2C, TwoTimescaleDQN, WandbCallback
from tests.callbacks.offline import read_runs_fixture  # noqa: F401
from tests.callbacks.test_checkpoint import forking
from tests.support import At, assert_same, dqn_and_a2c, more, small

ROOT = Path(__file__).parents[2]
TIMES = ("t", "time/fps", "time/time_elapsed")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interrupt(_):
    raise KeyboardInterrupt


def script(out, stop_at=None, stop=interrupt, kind=TwoTimescaleDQN, track=False, **env_options):
    model = small(kind, make_vec_env("CartPole-v1", 2, seed=0, monitor_dir=f"{out}/train", **env_options))
    model.set_logger(configure(out, ["csv"]))
    eval_env = make_vec_env("CartPole-v1", seed=1, monitor_dir=f"{out}/eval")
    judge = sb3.EvalCallback(eval_env, None, None, 2, 25, out, out, deterministic=False, verbose=0, warn=False)
    callbacks = [ResumableCheckpoint(f"{out}/job", 100), judge, sb3.CheckpointCallback(70, out), At(stop_at, stop)]
    try:
        return model.learn(600, callbacks + ([WandbCallback("project", group=out)] if track else []), log_interval=2)
    finally:
        model.env.close()


def without_times(row):
    return {key: value for key, value in row.items() if key not in TIMES and key[0] != "_" and value != ""}


def outcome(out, kind=TwoTimescaleDQN):
    tables = {
        str(path.relative_to(out)): [*map(without_times, csv.DictReader(x for x in path.open() if x[0] != "#"))]
        for path in Path(out).glob("**/*.csv")
    }
    models = {path.name: kind.load(path).policy.parameters_to_vector() for path in Path(out).glob("*.zip")}
    assert len(tables) == 4 and all(tables.values()) and len(models) == 5
    return tables, models, dict(np.load(f"{out}/evaluations.npz")), load_results(f"{out}/eval")["r"].tolist()


@forking
def test_a_script_that_is_killed_three_times_ends_like_an_unbroken_one(read_runs, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    unbroken = script("unbroken", track=True)
    wandb.teardown()  # or the scripts below would share this process's W&B service
    for step, number, status in [(64, signal.SIGKILL, -9), (250, signal.SIGTERM, 143), (430, signal.SIGKILL, -9)]:
        call = f"script('broken', {step}, lambda _: os.kill(os.getpid(), {number:d}), track=True)"
        command = [sys.executable, "-c", f"import os; from {__name__} import script; {call}"]
        assert subprocess.run(command, capture_output=True).returncode == status
    assert_same(script("broken", track=True), unbroken)
    np.testing.assert_equal(outcome("broken"), outcome("unbroken"))
    first, *attempts = read_runs()
    assert len({path.name for path in Path().glob("wandb/*/run-*.wandb")}) == 2
    assert [without_times(row) for run in attempts for row in run.rows] == [*map(without_times, first.rows)]


@forking
def test_monitor_files_in_workers_and_a_finished_job_that_is_run_again():
    options = {"kind": TwoTimescaleA2C, "vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    script("unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        script("broken", 360, **options)
    for _ in range(2):
        script("broken", **options)
        np.testing.assert_equal(outcome("broken", TwoTimescaleA2C), outcome("unbroken", TwoTimescaleA2C))


class Tally(sb3.BaseCallback):
    def _on_training_start(self):
        self.steps = []

    def _on_step(self):
        self.steps.append(self.num_timesteps)
        return True

    def get_checkpoint_state(self):
        return {"steps": self.steps}

    def set_checkpoint_state(self, state):
        self.steps = state["steps"]


def job(steps=200, extra=(), kind=TwoTimescaleA2C, env="CartPole-v1", **settings):
    return small(kind, env, **settings).learn(steps, [ResumableCheckpoint("job", 50), *extra])


def test_a_users_callback_and_sb3s_counters_resume():
    def callbacks():
        return Tally(), sb3.EveryNTimesteps(30, Tally()), sb3.StopTrainingOnMaxEpisodes(1000)

    small(TwoTimescaleA2C).learn(200, [*(unbroken := callbacks())])
    with pytest.raises(KeyboardInterrupt):
        job(extra=[*callbacks(), At(130, interrupt)])
    job(extra=(resumed := callbacks()))
    assert (resumed[0].steps, resumed[1].callback.steps) == ([*range(1, 201)], [*range(30, 201, 30)])
    assert resumed[2].n_episodes == unbroken[2].n_episodes > 0


def test_tensorboard_goes_on_in_its_run():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
    small(TwoTimescaleDQN, tensorboard_log="unbroken").learn(300)
    with pytest.raises(KeyboardInterrupt):
        job(300, [At(190, interrupt)], TwoTimescaleDQN, tensorboard_log="broken")
    job(300, (), TwoTimescaleDQN, tensorboard_log="broken")
    [first], [second] = Path("unbroken").iterdir(), Path("broken").iterdir()
    points = [[(x.step, x.value) for x in reader(str(run)).Reload().Scalars("train/loss")] for run in (first, second)]
    assert points[0] == points[1] and len(points[0]) > 2


def cart_pole(length):
    env = gym.make("CartPole-v1")
    env.unwrapped.length = length
    return env


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: gym.make("CartPole-v1", sutton_barto_reward=True), "sutton_barto_reward"),
        (lambda: gym.make("CartPole-v1", max_episode_steps=9), "_max_episode_steps"),
        (lambda: cart_pole(2.0), r"length` = 0\.5, but this model has 2\.0"),
        (lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), abs), "TransformReward"),
        (lambda: "Acrobot-v1", "observation_space"),
    ],
)
def test_another_env_is_refused(make_env, message):
    job(50)
    with pytest.raises(ValueError, match=message):
        job(env=make_env())


def test_a_model_that_has_trained_on_or_has_other_weights_is_refused():
    model = more(job(100), 100)
    before = model.policy.parameters_to_vector()
    with pytest.raises(ValueError, match="40 updates outside that job"):
        model.learn(100, ResumableCheckpoint("job"))
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)

    for name in ("CartPole-v1", "CartPole-v0"):
        small(TwoTimescaleA2C, gym.make("CartPole-v1", max_episode_steps=8 + (name[-1] == "0"))).learn(50).save(name)
    tuned = [TwoTimescaleA2C.load("CartPole-v1", "CartPole-v1").learn(50, ResumableCheckpoint("tune")) for _ in "ab"]
    assert_same(*tuned)
    with pytest.raises(ValueError, match="loaded weights"):
        TwoTimescaleA2C.load("CartPole-v0", "CartPole-v1").learn(50, ResumableCheckpoint("tune"))


def test_one_model_can_be_interrupted_and_go_on_in_its_folder():
    model = small(TwoTimescaleA2C)
    with pytest.raises(KeyboardInterrupt):
        model.learn(200, [ResumableCheckpoint("job", 50), At(130, interrupt)])
    model.learn(200, ResumableCheckpoint("job", 50))
    assert_same(more(model, 100, ResumableCheckpoint("job", 50)), small(TwoTimescaleA2C).learn(300))


def test_a_second_live_job_is_refused_and_the_first_keeps_its_rows():
    def second_job(_):
        with pytest.raises(ValueError, match="Another job is running"):
            script("out")

    script("alone")
    with pytest.warns(UserWarning, match="Another process emptied"):
        script("out", 302, second_job)
    assert outcome("out")[0] == outcome("alone")[0]


def test_a_script_that_anneals_a_setting_and_the_env_resumes():
    def anneal(names, _):
        model = names["self"]
        model.ent_coef = 0.1 / model.num_timesteps
        model.env.env_method("set_wrapper_attr", "length", 1 + model.num_timesteps / 100)
        return True

    with pytest.raises(KeyboardInterrupt):
        job(200, [sb3.ConvertCallback(anneal), At(130, interrupt)], ent_coef=0.1)
    for settings in ({"ent_coef": 0.2}, {}):
        with pytest.raises(ValueError, match=r"`ent_coef` = 0\.1"):
            job(**settings)
    unbroken = small(TwoTimescaleA2C, ent_coef=0.1).learn(200, anneal)
    assert_same(job(200, [sb3.ConvertCallback(anneal)], ent_coef=0.1), unbroken)


def change_defaults(monkeypatch, kind):
    layout = {"net_arch": [5], "activation_fn": th.nn.ELU}
    changes = {"learning_rate": 0.1, "n_steps": 1, "buffer_size": 77, "layer_norm": False, "policy_kwargs": layout}
    known = {name: value for name, value in changes.items() if name in kind._setting_names()}
    monkeypatch.setattr(kind, "VECTOR_DEFAULTS", kind.VECTOR_DEFAULTS | known)


@dqn_and_a2c
def test_a_job_keeps_the_defaults_that_it_began_with(kind, monkeypatch):
    unbroken = kind("MlpPolicy", "MountainCar-v0", seed=0).learn(200)
    with pytest.raises(KeyboardInterrupt):
        kind("MlpPolicy", "MountainCar-v0", seed=0).learn(200, [ResumableCheckpoint("job", 63), At(130, interrupt)])
    change_defaults(monkeypatch, kind)
    assert_same(kind("MlpPolicy", "MountainCar-v0", seed=0).learn(200, ResumableCheckpoint("job")), unbroken)


def test_a_folder_of_format_1_resumes_under_other_defaults(monkeypatch):
    shutil.copytree(ROOT / "tests/common/fixtures/format_1_folder", "job")
    expected = more(TwoTimescaleDQN.load_checkpoint("job/checkpoint_000003_100_steps", "CartPole-v1", "cpu"), 100)
    change_defaults(monkeypatch, TwoTimescaleDQN)
    with pytest.raises(ValueError, match="`gamma`"):
        job(kind=TwoTimescaleDQN, gamma=0.5)
    np.savez("evaluations", timesteps=[60], results=[[500.0]], ep_lengths=[[500]])
    for _ in range(2):
        judge = sb3.EvalCallback(make_vec_env("CartPole-v1"), None, None, 1, 60, ".", ".", verbose=0)
        assert_same(job(extra=[judge], kind=TwoTimescaleDQN), expected)
    assert np.load("evaluations.npz")["timesteps"].tolist() == [60, 120, 180]
    assert not Path("best_model.zip").exists()


@pytest.mark.parametrize("damage", [lambda x: x[:2000], lambda x: x[:3000] + b"\1\2" + x[3002:], lambda x: b""])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage):
    unbroken, folder = job(120), ResumableCheckpoint("job")
    newest = folder.checkpoints()[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=r"120_steps\.zip is damaged, so the job goes on from .*100_steps"):
        assert_same(job(120), unbroken)
    for path in folder.checkpoints():
        os.truncate(path, 10)
    with pytest.raises(ValueError, match="Every checkpoint"):
        job()


def test_a_job_that_failed_at_its_start_may_change_and_says_when_it_is_due():
    with pytest.raises(KeyboardInterrupt):
        job(extra=[At(3, interrupt)])
    callback, due = ResumableCheckpoint("job", 50), []
    model = small(TwoTimescaleA2C, make_vec_env("CartPole-v1", 4), gamma=0.5)
    model.learn(40, [callback, At(8, lambda _: due.append(callback.steps_until_due()))])
    assert due == [11]
