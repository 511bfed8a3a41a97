import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from numba.core.compiler_lock import global_compiler_lock
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import PowerLaw
from sb3_twotimescale.atari import AtariVecEnv
from sb3_twotimescale.experiments import timer, training
from sb3_twotimescale.experiments.envs import make_env
from sb3_twotimescale.experiments.models import make_model
from sb3_twotimescale.experiments.runs import ALGORITHMS
from sb3_twotimescale.experiments.tasks import check_arm, train
from tests.experiments.envs import ScriptedEnv
from tests.experiments.utils import make_run


def make_model_from_settings(*args, **kwargs):
    run = make_run(*args, **kwargs)
    return make_model(run, make_env(run))


def patch_timer(monkeypatch):
    """Replace the timer's wall and CPU clocks with one fake clock, and return it."""
    clock = SimpleNamespace(seconds=0.0)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.seconds, process_time=lambda: clock.seconds)
    monkeypatch.setattr(timer, "time", fake_time)
    return clock


def test_run_matches_direct_training():
    record = train(make_run(steps=400, n_envs=2, normalize=True, gamma=0.9))
    env = VecNormalize(make_vec_env("CartPole-v1", 2), gamma=0.9)
    model = A2C("MlpPolicy", env, seed=3, gamma=0.9).learn(400)
    assert record.episodes["return"] == [episode["r"] for episode in model.ep_info_buffer]
    assert record.episodes["step"][0] == 2 * record.episodes["length"][0]
    assert record.steps == record.logs[-1]["step"] == 400
    assert record.config["gamma"] == 0.9
    assert record.score >= 8  # rewards are not normalized, and no CartPole episode is shorter


@pytest.mark.parametrize("algo", ["a2c", "dqn", "tt_dqn", "tt_a2c"])
def test_evaluations_do_not_change_training_returns(algo):
    run = replace(make_run(algo, "Scripted-v0", normalize=True), eval_deterministic=False)
    final_only = train(run)
    periodic = train(replace(run, eval_every=80))
    assert [row["step"] for row in periodic.evaluations][:-1] == [80, 160]
    assert periodic.episodes["return"] == final_only.episodes["return"]


@pytest.mark.parametrize("algo", ["tt_dqn", "tt_a2c"])
def test_recorded_tt_run_matches_direct_training(algo):
    run = replace(make_run(algo, steps=1600, n_envs=2), eval_every=101)
    record = train(run)
    model = make_model(run, make_env(run)).learn(1600)
    assert record.episodes["return"][-100:] == [episode["r"] for episode in model.ep_info_buffer]
    assert record.logs[-1]["timescale/slow_step"] < record.logs[0]["timescale/slow_step"]


def test_evaluation_time_is_excluded(monkeypatch):
    clock = patch_timer(monkeypatch)

    def evaluate_slowly(*args, **kwargs):
        clock.seconds += 100
        return [1.0], [1]

    monkeypatch.setattr(training, "evaluate_policy", evaluate_slowly)
    record = train(replace(make_run(steps=30), eval_every=10))
    assert clock.seconds == 300
    assert record.seconds == record.cpu_seconds == 0
    assert record.evaluations[-1]["seconds"] == 0


def test_evaluation_has_distinct_seeds_and_default_time_limit(monkeypatch):
    monkeypatch.setattr("sb3_twotimescale.experiments.envs.MAX_EVAL_EPISODE_STEPS", 7)
    run = make_run(env="Scripted-v0", steps=5, env_kwargs={"length": 0})  # episodes never terminate
    returns = []
    for seed in (0, 1):
        record = train(replace(run, seed=seed))
        returns += record.evaluations[0]["returns"]
    assert len({round(value % 1, 5) for value in returns}) == 4  # the fractional parts are the seeded noise
    assert max(returns) < 14


@pytest.mark.parametrize("algo", ["dqn", "a2c", "tt_dqn"])
def test_diverged_run_has_diverged_status(algo):
    settings = {"learning_rate": 1e30, "max_grad_norm": 1e30, "policy_kwargs": {"optimizer_class": "SGD"}}
    if algo != "a2c":
        settings["learning_starts"] = 10
    record = train(make_run(algo, **settings))
    assert record.status == "diverged"
    assert record.score is None
    assert record.steps > 0


@pytest.mark.parametrize("source", ["observation", "terminal observation", "reward", "evaluation"])
def test_non_finite_env_output_gives_same_record_for_all_algorithms(monkeypatch, source):
    original_step = ScriptedEnv.step
    fault_step = 5 if source == "terminal observation" else 3

    def step(self, action):
        observation, reward, terminated, truncated, info = original_step(self, action)
        is_eval_env = self.np_random_seed >= 2**30
        if is_eval_env == (source == "evaluation") and self.step_count == fault_step:
            if source == "reward":
                reward = np.inf
            else:
                observation = observation * np.nan
        return observation, reward, terminated, truncated, info

    monkeypatch.setattr(ScriptedEnv, "step", step)
    records = [train(make_run(algo, "Scripted-v0", 10, normalize=True)) for algo in ("a2c", "dqn", "tt_a2c", "tt_dqn")]
    [(status, message)] = {(record.status, record.message) for record in records}
    assert status == "diverged"
    assert message.startswith("The env returned a non-finite")


def test_system_exit_in_env_close_is_ignored(monkeypatch):
    monkeypatch.setattr(ScriptedEnv, "close", lambda self: sys.exit())
    assert train(make_run(env="Scripted-v0", steps=5)).status == "finished"


def test_startup_and_compilation_time_is_excluded(monkeypatch):
    clock = patch_timer(monkeypatch)

    class SlowStartA2C(A2C):
        is_first_update = True

        def train(self):
            clock.seconds += 100 if SlowStartA2C.is_first_update else 0.25
            SlowStartA2C.is_first_update = False
            if self.num_timesteps == 20:  # the warm-up ends before this step
                with global_compiler_lock:
                    clock.seconds += 100
            super().train()

    record = train(replace(make_run("SlowStartA2C", steps=20, n_steps=1), code=SlowStartA2C))
    assert clock.seconds > 200
    assert record.seconds == record.cpu_seconds == 5


@pytest.mark.parametrize("algo", sorted(set(ALGORITHMS) - {"a2c", "dqn", "tt_a2c", "tt_dqn", "ppo_mask"}))
def test_every_algorithm_trains(algo):
    is_continuous = algo in ("ddpg", "sac", "td3", "tqc", "crossq", "tt_sac", "tt_td3")
    settings = {"n_steps": 32, "batch_size": 32} if "ppo" in algo or algo == "trpo" else {}
    env_id = "Pendulum-v1" if is_continuous else "CartPole-v1"
    run = make_run(algo, env_id, steps=64, policy_kwargs={"net_arch": [4]}, **settings)
    record = train(run)
    assert record.status == "finished", record.message
    assert record.steps >= 64
    assert record.episodes["return"] or is_continuous


def test_json_settings_are_converted_to_objects():
    policy_kwargs = {"net_arch": 8, "activation_fn": "nn.ELU", "optimizer_class": "sgd"}
    model = make_model_from_settings(
        "dqn", learning_rate="lin_1e-2", train_freq=[2, "episode"], policy_kwargs=policy_kwargs
    )
    assert isinstance(model.policy.optimizer, th.optim.SGD)
    assert isinstance(model.q_net.q_net[1], th.nn.ELU)
    assert model.lr_schedule(0.25) == pytest.approx(0.0025)
    assert model.train_freq.unit.value == "episode"
    td3_model = make_model_from_settings("td3", "Pendulum-v1", noise_type="normal", noise_std=0.1)
    assert td3_model.action_noise._sigma == [0.1]


@pytest.mark.parametrize(
    ("algo", "name"), [("tt_dqn", "tau"), ("tt_dqn", "learning_rate"), ("tt_a2c", "actor_learning_rate")]
)
def test_dotted_key_overrides_field_of_default_power_law(algo, name):
    default = getattr(make_model_from_settings(algo), name)
    model = make_model_from_settings(algo, **{f"{name}.scale": 0.0123})
    assert getattr(model, name) == PowerLaw(0.0123, default.power, default.offset)


def test_atari_uses_native_env():
    run = make_run(env="BreakoutNoFrameskip-v4", steps=10, env_kwargs={"max_episode_frames": 60}, frame_stack=4)
    env = make_env(run)
    assert isinstance(env, AtariVecEnv)
    assert env.observation_space.shape == (4, 84, 84)
    record = train(run)
    assert record.score == 0
    assert record.config["policy"] == "ActorCriticCnnPolicy"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (make_run("dqn", learning_rat=1), "Unknown setting `learning_rat`. Did you mean `learning_rate`?"),
        (make_run("tt_dqn", projection_radus=1), "Did you mean `projection_radius`?"),
        (make_run("tt_dqn", gamma=1.5), "`gamma` must be"),
        (make_run("tt_dqn", **{"tau.scal": 0.1}), "Did you mean `scale`?"),
        (make_run("dqn", **{"tau.scale": 0.1}), "the default `tau` of dqn is not a power law"),
        (make_run("dqn", tau={"scale": 0.1, "power": 1}), "`tau` can be a power law only"),
        (make_run("dqn", buffer_size="50,000"), "`buffer_size` must be a finite number"),
        (make_run(normalize_advantage="false"), "must be True or False"),
        (make_run(seed=1), "The study sets `seed`"),
        (make_run(policy_kwargs={"netarch": [4]}), "Did you mean `net_arch`?"),
        (make_run(policy_kwargs="dict(net_arch=[4])"), "`policy_kwargs` must be a mapping of `key: value` pairs"),
        (make_run(policy_kwargs={"activation_fn": "os.system"}), "`activation_fn` must be one of"),
        (make_run(normalize={"norm_ob": False}), "Did you mean `norm_obs`?"),
        (make_run(env="CartPol-v1"), "CartPole"),
        (make_run("dqn", "Pendulum-v1"), "only supports"),
    ],
)
def test_check_arm_reports_invalid_setting(run, message):
    record = check_arm(run)
    assert record.status == "failed"
    assert message in record.message
