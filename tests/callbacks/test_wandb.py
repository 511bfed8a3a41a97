import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
import wandb
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import sb3_twotimescale
from sb3_twotimescale import PowerLaw, WandbCallback
from sb3_twotimescale.callbacks.model_info import model_config
from sb3_twotimescale.callbacks.wandb import scalars
from tests.callbacks.offline import read_runs_fixture  # noqa: F401


def small_a2c(seed=0, env="CartPole-v1"):
    return A2C("MlpPolicy", env, seed=seed, policy_kwargs={"net_arch": [4]})


class Crash(BaseCallback):
    def _on_step(self):
        raise RuntimeError("crash")


def test_three_seeds_make_three_runs_with_the_timestep_in_every_row(read_runs):
    callback = WandbCallback("project", group="seeds")
    models = [small_a2c(seed).learn(100, callback, log_interval=8) for seed in range(3)]
    runs = read_runs()
    assert [(run.config["seed"], run.info["run_group"], run.exit_code) for run in runs] == [
        (s, "seeds", 0) for s in range(3)
    ]
    for run, model in zip(runs, models, strict=True):
        assert [row["global_step"] for row in run.rows] == [40, 80, 100]
        assert run.rows[-1]["rollout/ep_rew_mean"] == np.mean([episode["r"] for episode in model.ep_info_buffer])
        assert run.of_type("metric")[0]["step_metric"] == "global_step"
    assert wandb.run is None
    assert not wandb.patched["tensorboard"]


def test_tt_models_log_their_timescales_and_schedules_as_numbers(read_runs):
    tau = PowerLaw(0.02, 0.9, 100)
    model = sb3_twotimescale.TwoTimescaleDQN(
        "MlpPolicy", "CartPole-v1", tau=tau, learning_rate=lambda left: 0.004 * left, learning_starts=50, seed=0
    )
    model.learn(300, WandbCallback(save_model=True))
    [run] = read_runs()
    assert run.config["tau"] == {"scale": 0.02, "power": 0.9, "offset": 100}
    assert run.config["learning_rate"] == {"start": 0.004, "middle": 0.002, "end": 0}
    assert (run.config["algo"], run.config["env"], run.config["total_timesteps"]) == (
        "TwoTimescaleDQN",
        "CartPole-v1",
        300,
    )
    assert run.rows[-1]["timescale/slow_step"] == pytest.approx(tau.at(model._n_updates), rel=0.01)
    [saved] = run.of_type("artifact")[0]["manifest"]["contents"]
    with Path(saved["local_path"]).open("rb") as file:
        assert sb3_twotimescale.TwoTimescaleDQN.load(file).tau == tau


@pytest.mark.parametrize("name", ["TwoTimescaleDQN", "TwoTimescaleA2C"])
def test_alone_it_costs_no_call_a_step_and_logs_the_same(read_runs, name):
    alone, beside, other = WandbCallback(), WandbCallback(), ConvertCallback(lambda *_: True)
    for callbacks, caller in ((alone, "the envs"), ([beside, other], "ConvertCallback")):
        model = getattr(sb3_twotimescale, name)("MlpPolicy", "CartPole-v1", seed=0).learn(1200, callbacks)
        assert f"a call to Python at each step, for {caller}" in model.explain()
    assert other.n_calls == 1200
    first, second = (
        [{key: value for key, value in row.items() if not key.startswith(("_", "time/"))} for row in run.rows]
        for run in read_runs()
    )
    assert first == second


def test_the_tabular_learner_logs_too(read_runs):
    from sb3_twotimescale.tabular import FiniteMDP, TabularActorCritic

    mdp = FiniteMDP(np.full((2, 2, 2), 0.5), costs=np.array([[0.0, 1.0], [1.0, 0.0]]))
    TabularActorCritic(mdp, seed=0).learn(5000, callback=WandbCallback(save_model=True))
    [run] = read_runs()
    steps = [row["global_step"] for row in run.rows]
    assert steps == sorted(set(steps))
    assert steps[-1] == 5000
    assert "timescale/slow_step" in run.rows[-1]
    assert (run.config["method"], run.config["actor_learning_rate"]["power"]) == ("exploring", 0.9)
    assert len(run.of_type("artifact")) == 1


def test_it_joins_the_users_run_and_leaves_it_open(read_runs):
    with wandb.init(config={"gamma": "mine"}) as mine:
        small_a2c().learn(20, WandbCallback())
        small_a2c().learn(10, WandbCallback())  # a lower timestep than the row before
        small_a2c().learn(15, WandbCallback("another"))
        mine.log({"after": 1})
    joined, separate = read_runs()
    assert [row["global_step"] for row in joined.rows[:2]] == [20, 10]
    assert joined.rows[2]["after"] == 1
    assert (joined.config["gamma"], joined.config["n_steps"]) == ("mine", 5)
    assert (separate.info["project"], len(separate.rows)) == ("another", 1)


def test_a_with_block_keeps_one_run_across_learn_calls_and_logs_evaluations(read_runs):
    model, evaluation = (
        small_a2c(),
        EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=30, verbose=0),
    )
    with WandbCallback() as callback:
        for _ in range(2):
            model.learn(20, [callback, evaluation], reset_num_timesteps=False)
    [run] = read_runs()
    assert [(row["global_step"], "eval/mean_reward" in row) for row in run.rows] == [
        (20, False),
        (30, True),
        (40, False),
    ]


def test_a_crashed_learn_leaks_into_no_later_one(read_runs):
    model, callback = small_a2c(), WandbCallback()
    model.set_logger(Logger(None, []))
    with pytest.raises(RuntimeError, match="crash"):
        model.learn(10, [callback, Crash()])
    model.learn(10, log_interval=1)
    model.learn(15, callback)
    assert [(run.exit_code, len(run.rows)) for run in read_runs()] == [(1, 0), (0, 1)]
    assert model.logger.output_formats == []


def test_the_artifact_holds_the_model_and_its_normalisation(read_runs):
    model = small_a2c(env=VecNormalize(make_vec_env("CartPole-v1"))).learn(20, WandbCallback(save_model=True))
    [artifact] = read_runs()[0].of_type("artifact")
    files = {entry["path"]: Path(entry["local_path"]) for entry in artifact["manifest"]["contents"]}
    assert files.keys() == {"model.zip", "vecnormalize.pkl"}
    with files["model.zip"].open("rb") as file:
        assert th.equal(A2C.load(file).policy.action_net.weight, model.policy.action_net.weight)


def test_wrong_arguments_are_refused_before_training():
    with pytest.raises(ValueError, match="Did you mean `group`"):
        WandbCallback(grup="a")
    with pytest.raises(ValueError, match="`project` is for a new run"):
        WandbCallback("project", run=object())


def test_only_single_numbers_are_sent():
    values = {"a": np.float32(0.5), "b": th.tensor(2), "c": True, "d": np.zeros(2), "e": "text", "f": None}
    assert json.dumps(scalars(values)) == '{"a": 0.5, "b": 2, "c": true}'


def test_the_config_is_plain_data_with_the_defaults():
    config = model_config(DQN("MlpPolicy", "CartPole-v1", buffer_size=10, policy_kwargs={"activation_fn": th.nn.Tanh}))
    assert json.loads(json.dumps(config)) == config
    assert (config["train_freq"], config["gamma"], config["net_arch"]) == ([4, "step"], 0.99, [64, 64])
    assert config["policy_kwargs"] == {"activation_fn": "Tanh"}


def test_wandb_is_not_even_imported_unless_asked_for(tmp_path):
    script = """
import sys
from sb3_twotimescale import cli
from sb3_twotimescale.experiments import outputs, tasks
assert cli.main("train --algo a2c -n 5 --eval-freq -1".split()) == 0
assert "wandb" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
