"""The generator of ``fixtures/format_2``. Version 0.2.0 wrote those files by running this module as a script.

It uses only the public API. The tests import its envs and probes, so changing either invalidates ``expected.json``.
"""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import (
    EvalCallback,
    ResumableCheckpoint,
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleSAC,
    TwoTimescaleTD,
    TwoTimescaleTD3,
    make_compiled_env,
    tabular,
)
from sb3_twotimescale.experiments import compare

FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "fixtures" / "format_2"

# Columns: large scale, small scale, constant 0.5, constant 0, rarely nonzero.
PROBE_OBSERVATIONS = np.array(
    [
        # Inside the training range.
        [1000, 0.0, 0.5, 0, 0],
        [900, 0.01, 0.5, 0, 0],
        [1150, -0.02, 0.5, 0, 1],
        # About 8 standard deviations from the mean, then beyond the clip at 10.
        [1800, -0.08, 0.5, 0, 0],
        [2500, 0.0, 0.5, 0, 0],
        [1e6, 0.0, 0.5, 0, 0],
        [-1e6, 50.0, 0.5, 0, 0],
        [1000, -50.0, 0.5, 0, 300],
        # A constant entry has changed.
        [1000, 0.0, 0.500001, 0, 0],
        [1000, 0.0, 0.50001, 0, 0],
        [1000, 0.0, -3.0, 0, 0],
        [1000, 0.0, 0.5, 7, 0],
    ],
    dtype=np.float32,
)
PROBE_COUNT = len(PROBE_OBSERVATIONS)
PROBE_INDICES = np.arange(PROBE_COUNT) % 3
PROBE_MASKS = np.arange(3) != PROBE_INDICES[:, None]
PROBE_ACTIONS = np.linspace(-1, 1, 2 * PROBE_COUNT, dtype=np.float32).reshape(PROBE_COUNT, 2)


class SensorEnv(gym.Env):
    """Random observations with the columns of ``PROBE_OBSERVATIONS``, rewards near 50, and action masks."""

    def __init__(self, continuous=False, dict_observations=False):
        self.action_space = spaces.Box(-1, 2, (2,)) if continuous else spaces.Discrete(3)
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,))
        if dict_observations:
            self.observation_space = spaces.Dict(sensors=self.observation_space, phase=spaces.Discrete(3))
        self.step_count = 0

    def sample_observation(self):
        noise = self.np_random.normal(size=3)
        sensors = np.array([1000 + 100 * noise[0], 0.01 * noise[1], 0.5, 0, noise[2] > 1.5], dtype=np.float32)
        if isinstance(self.observation_space, spaces.Dict):
            return {"sensors": sensors, "phase": self.step_count % 3}
        return sensors

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = 50 + 10 * float(np.sum(action)) + self.np_random.normal()
        terminated = bool(self.np_random.random() < 0.1)
        return self.sample_observation(), reward, terminated, self.step_count == 9, {}

    def action_masks(self):
        return np.arange(3) != self.step_count % 3

    def get_checkpoint_state(self):
        return {"step_count": self.step_count}

    def set_checkpoint_state(self, state):
        self.step_count = state["step_count"]


class TimestepCallback(BaseCallback):
    """Calls ``function(model)`` when ``num_timesteps`` equals ``timestep``."""

    def __init__(self, timestep, function):
        super().__init__()
        self.timestep = timestep
        self.function = function

    def _on_step(self):
        if self.num_timesteps == self.timestep:
            self.function(self.model)
        return True


def select_td_actions(observations):
    return (observations[:, 0] > 1000).astype(int)


REPLAY_SETTINGS = {"learning_starts": 20, "batch_size": 8, "buffer_size": 200, "train_freq": 2}
BASE_SETTINGS = {
    TwoTimescaleDQN: REPLAY_SETTINGS,
    TwoTimescaleQRDQN: REPLAY_SETTINGS | {"policy_kwargs": {"net_arch": [6], "n_quantiles": 2}},
    TwoTimescaleTD: REPLAY_SETTINGS | {"actor": select_td_actions},
    TwoTimescaleA2C: {"n_steps": 5},
    TwoTimescalePPO: {"n_steps": 10, "batch_size": 10, "n_epochs": 2},
    TwoTimescaleSAC: REPLAY_SETTINGS | {"exploration_steps": 40},
    TwoTimescaleTD3: REPLAY_SETTINGS | {"exploration_steps": 40},
}
COMMON_SETTINGS = {"policy_kwargs": {"net_arch": [6]}, "seed": 0, "device": "cpu"}


def construct_model(case):
    policy = "MultiInputPolicy" if case.dict_observations else "MlpPolicy"
    settings = COMMON_SETTINGS | BASE_SETTINGS[case.algorithm_class] | case.settings
    return case.algorithm_class(policy, case.make_env(), **settings)


def import_stock_model(stock_class, case):
    path = Path("stock.zip")
    settings = copy.deepcopy(COMMON_SETTINGS)  # stock SAC modifies `policy_kwargs` in place
    stock_class("MlpPolicy", case.make_env(), **settings).save(path)
    model = case.algorithm_class.from_stock(path, case.make_env(), seed=0, **BASE_SETTINGS[case.algorithm_class])
    path.unlink()
    return model


def pretrain_model(case):
    """Take gradient steps outside ``learn``, after which version 0.2.0 disables the running statistics."""
    model = construct_model(case)
    optimizer = th.optim.Adam(model.policy.parameters(), lr=1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        actions = th.as_tensor(PROBE_INDICES[:3])
        _, log_probabilities, _ = model.policy.evaluate_actions(th.as_tensor(PROBE_OBSERVATIONS[:3]), actions)
        (-log_probabilities.mean()).backward()
        optimizer.step()
    return model


@dataclass
class Case:
    """A model that trains for ``total_timesteps`` and is then saved as ``NAME_model.zip``.

    With a ``checkpoint_timestep``, a callback also writes ``NAME_checkpoint.zip`` inside a rollout.
    """

    algorithm_class: type
    settings: dict = field(default_factory=dict)
    make_model: Callable = construct_model
    total_timesteps: int = 100
    checkpoint_timestep: int | None = 66
    dict_observations: bool = False
    vec_normalize: bool = False

    def make_env(self):
        continuous = self.algorithm_class in (TwoTimescaleSAC, TwoTimescaleTD3)
        env = make_vec_env(partial(SensorEnv, continuous, self.dict_observations), n_envs=2, seed=0)
        return VecNormalize(env) if self.vec_normalize else env

    def load_model(self, path, is_checkpoint=False):
        load = self.algorithm_class.load_checkpoint if is_checkpoint else self.algorithm_class.load
        unsaved_arguments = {"actor": select_td_actions} if self.algorithm_class is TwoTimescaleTD else {}
        return load(path, self.make_env(), device="cpu", **unsaved_arguments)


ModelOnlyCase = partial(Case, checkpoint_timestep=None)
CASES = {
    "dqn": Case(TwoTimescaleDQN),
    "qrdqn": Case(TwoTimescaleQRDQN),
    "td": Case(TwoTimescaleTD),
    "a2c": Case(TwoTimescaleA2C),
    "ppo": Case(TwoTimescalePPO),
    "sac": Case(TwoTimescaleSAC),
    "td3": Case(TwoTimescaleTD3),
    "dqn_untrained": ModelOnlyCase(TwoTimescaleDQN, total_timesteps=0),
    "ppo_untrained": ModelOnlyCase(TwoTimescalePPO, total_timesteps=0),
    "dqn_warmup": Case(TwoTimescaleDQN, total_timesteps=12, checkpoint_timestep=6),
    "sac_warmup": ModelOnlyCase(TwoTimescaleSAC, total_timesteps=12),
    "ppo_first_rollout": Case(TwoTimescalePPO, total_timesteps=20, checkpoint_timestep=6),
    "dqn_dict": Case(TwoTimescaleDQN, dict_observations=True),
    "ppo_dict": ModelOnlyCase(TwoTimescalePPO, dict_observations=True),
    "dqn_from_stock": ModelOnlyCase(TwoTimescaleDQN, make_model=partial(import_stock_model, DQN)),
    "ppo_from_stock": ModelOnlyCase(TwoTimescalePPO, make_model=partial(import_stock_model, PPO)),
    "sac_from_stock": ModelOnlyCase(TwoTimescaleSAC, make_model=partial(import_stock_model, SAC)),
    "a2c_pretrained": ModelOnlyCase(TwoTimescaleA2C, make_model=pretrain_model),
    "a2c_pretrained_only": ModelOnlyCase(TwoTimescaleA2C, make_model=pretrain_model, total_timesteps=0),
    "dqn_masks": Case(TwoTimescaleDQN, {"use_masking": True}),
    "ppo_masks": Case(TwoTimescalePPO, {"use_masking": True}),
    "dqn_priorities": Case(TwoTimescaleDQN, {"prioritized_replay": True}),
    "ppo_vec_normalize": Case(TwoTimescalePPO, vec_normalize=True),
    "sac_vec_normalize": ModelOnlyCase(TwoTimescaleSAC, vec_normalize=True),
}
POLICY_CASES = ("dqn", "qrdqn", "ppo", "sac")
REPLAY_BUFFER_CASES = ("dqn", "dqn_masks", "dqn_priorities")
STOCK_CASES = {"dqn": DQN, "ppo_vec_normalize": PPO, "sac": SAC}


def get_probe_observations(observation_space):
    if isinstance(observation_space, spaces.Dict):
        return {"sensors": PROBE_OBSERVATIONS, "phase": PROBE_INDICES}
    return PROBE_OBSERVATIONS


@th.no_grad()
def compute_network_outputs(policy, observations):
    """The outputs of each network of ``policy``, target networks included."""
    inputs, _ = policy.obs_to_tensor(observations)
    outputs = {}
    for name in ("q_net", "q_net_target", "quantile_net", "quantile_net_target"):
        if hasattr(policy, name):
            outputs[name] = getattr(policy, name)(inputs)
    if hasattr(policy, "predict_values"):
        outputs["values"] = policy.predict_values(inputs)
        outputs["logits"] = policy.get_distribution(inputs).distribution.logits
    if hasattr(policy, "critic"):
        outputs["actor"] = policy(inputs, deterministic=True)
        for name in ("critic", "critic_target"):
            outputs[name] = th.cat(getattr(policy, name)(inputs, th.as_tensor(PROBE_ACTIONS)), dim=1)
    return {name: output.numpy() for name, output in outputs.items()}


def compute_behavior(model):
    """The network outputs and deterministic actions for the probes, and the timestep count."""
    observations = get_probe_observations(model.observation_space)
    if model.get_vec_normalize_env() is not None:
        observations = model.get_vec_normalize_env().normalize_obs(observations)
    behavior = compute_network_outputs(model.policy, observations)
    masks = {"action_masks": PROBE_MASKS} if getattr(model, "use_masking", False) else {}
    behavior["actions"], _ = model.predict(observations, deterministic=True, **masks)
    if isinstance(model, TwoTimescaleTD):
        behavior["predict_value"] = model.predict_value(observations)
    return behavior | {"num_timesteps": model.num_timesteps}


def summarize_buffer(buffer):
    """The write index of ``buffer``, and the sums of the rows before it."""
    observations = buffer.observations["sensors"] if isinstance(buffer.observations, dict) else buffer.observations
    return {
        "buffer_index": buffer.pos,
        "observation_sums": observations[: buffer.pos].sum((0, 1)),
        "action_sum": buffer.actions[: buffer.pos].sum(),
        "reward_sum": buffer.rewards[: buffer.pos].sum(),
    }


def compute_checkpoint_behavior(model):
    buffer = model.replay_buffer if hasattr(model, "replay_buffer") else model.rollout_buffer
    return compute_behavior(model) | summarize_buffer(buffer)


def write_case(name, case):
    """Write the files of ``case``, and return the expected results by file name."""
    expected = {}
    model = case.make_model(case)
    checkpoint_path = f"{name}_checkpoint.zip"
    if case.total_timesteps:
        callback = TimestepCallback(case.checkpoint_timestep, lambda model: model.save_checkpoint(checkpoint_path))
        model.learn(case.total_timesteps, callback)
    if case.checkpoint_timestep:
        expected[checkpoint_path] = compute_checkpoint_behavior(case.load_model(checkpoint_path, is_checkpoint=True))
    model.save(f"{name}_model.zip")
    expected[f"{name}_model.zip"] = compute_behavior(model)
    if name in POLICY_CASES:
        model.policy.save(f"{name}_policy.pth")
    if name == "dqn":
        model.q_net.save("dqn_q_net.pth")
    if name in REPLAY_BUFFER_CASES:
        model.save_replay_buffer(f"{name}_buffer.pkl")
        expected[f"{name}_buffer.pkl"] = summarize_buffer(model.replay_buffer)
    if name in STOCK_CASES:
        stock_model = model.to_stock()
        stock_model.save(f"{name}_stock.zip")
        expected[f"{name}_stock.zip"] = compute_behavior(stock_model)
    return expected


def raise_keyboard_interrupt(model):
    raise KeyboardInterrupt


def run_job(interrupt_timestep=None):
    """Run or resume a job of 200 timesteps with logs and an evaluation callback, in ``./job``."""
    env = make_vec_env("CartPole-v1", n_envs=2, seed=0, monitor_dir="job/monitor")
    model = TwoTimescaleDQN("MlpPolicy", env, **COMMON_SETTINGS, **REPLAY_SETTINGS)
    model.set_logger(configure("job", ["csv", "json"]))
    eval_env = make_vec_env("CartPole-v1", seed=1)
    callbacks = [
        ResumableCheckpoint("job/checkpoints", save_freq=60, keep=2),
        EvalCallback(eval_env, n_eval_episodes=2, eval_freq=25, log_path="job", verbose=0),
        TimestepCallback(interrupt_timestep, raise_keyboard_interrupt),
    ]
    try:
        return model.learn(200, callbacks, log_interval=1)
    finally:
        env.close()
        model.logger.close()


def write_job():
    """Write a job that was interrupted 10 timesteps after its checkpoint at 120."""
    try:
        run_job(interrupt_timestep=130)
    except KeyboardInterrupt:
        path = ResumableCheckpoint("job/checkpoints").checkpoints()[-1]
    model = TwoTimescaleDQN.load(path, device="cpu")
    return {"job": compute_network_outputs(model.policy, PROBE_OBSERVATIONS[:, :4])}


STUDY_TEXT = """\
envs: CartPole-v1
steps: 100
seeds: 2
eval_every: 50
eval_episodes: 2
settings: {policy_kwargs: {net_arch: [6]}}
arms:
  ours: {algo: tt_a2c, grid: {gamma: [0.9, 0.99]}}
  stock: {algo: a2c}
"""


def write_study():
    Path("study").mkdir()
    Path("study/study.yml").write_text(STUDY_TEXT)
    compare("study/study.yml", out="study", workers=1, verbose=False)
    for path in [Path("study/report.html"), *Path("study/figures").iterdir()]:  # large, and never read back
        path.unlink()


def make_episodic_mdp():
    """A problem that uses ``available``, ``start``, ``terminal`` and ``ends``."""
    rng = np.random.default_rng(0)
    return tabular.FiniteMDP(
        rng.dirichlet(np.ones(4), size=(4, 2)),
        rewards=[[1, 2], [0, 3], [4, -1], [0, 0]],
        available=[[True, True], [True, False], [True, True], [True, True]],
        start=[0.5, 0.5, 0, 0],
        terminal=[3],
        ends=[0, 0.25, 0, 0],
    )


def make_tabular_learners():
    """The learners that ``tests/tabular/fixtures`` has no file of format 2 for."""
    mdp = tabular.taxicab()
    features = np.random.default_rng(0).normal(size=(3, 3, 2))
    transitions = ([0, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 1], [False, True, False, True])
    return {
        "natural": tabular.TabularActorCritic(mdp, "natural", seed=0),
        "gradient": tabular.TabularActorCritic(mdp, "gradient", seed=0),
        "tadic": tabular.TabularActorCritic(mdp, policy_features=features, trace_decay=0.7, seed=0),
        "q_table": tabular.TabularQLearning(make_episodic_mdp(), gamma=0.9, seed=0),
        "q_env": tabular.TabularQLearning("CliffWalking-v1", seed=0),
        "td_transitions": tabular.TabularTD.from_transitions(*transitions, gamma=0.9, seed=0),
    }


def load_tabular_learner(learner_class, path):
    return learner_class.load(path, "CliffWalking-v1" if Path(path).stem == "tabular_q_env" else None)


def summarize_tabular_learner(learner):
    parameters = learner.actor if isinstance(learner, tabular.TabularActorCritic) else learner.weights
    return {"parameters": np.array(parameters), "steps": np.array(learner.history["steps"])}


def summarize_mdp(mdp):
    return {"gain": mdp.evaluate().gain, "value": mdp.evaluate(gamma=0.9).value, "available": mdp.available}


def write_tabular_files():
    expected = {}
    for name, mdp in {"episodic": make_episodic_mdp(), "costs": tabular.garnet(5, 2)}.items():
        mdp.save(f"mdp_{name}.npz")
        expected[f"mdp_{name}.npz"] = summarize_mdp(mdp)
    for name, learner in make_tabular_learners().items():
        path = f"tabular_{name}.zip"
        learner.learn(300).save(path)
        expected[path] = summarize_tabular_learner(learner)
        expected[f"{path} continued"] = summarize_tabular_learner(load_tabular_learner(type(learner), path).learn(300))
    return expected


ENV_FACTORIES = {
    "compiled_cart_pole": lambda: make_compiled_env("CartPole-v1", seed=0),
    "compiled_frozen_lake": lambda: make_compiled_env("FrozenLake-v1", seed=0),
    "finite_mdp": lambda: make_episodic_mdp().to_env(),
}


def write_models_with_envs():
    for name, make_env in ENV_FACTORIES.items():
        model = TwoTimescaleA2C("MlpPolicy", make_env(), policy_kwargs={"net_arch": [4]}, seed=0)
        model.learn(20).save(f"env_{name}.zip", include=["env"])


def write_fixtures():
    FIXTURE_DIRECTORY.mkdir()  # raises FileExistsError, so a later version cannot overwrite the released files
    os.chdir(FIXTURE_DIRECTORY)
    expected = {}
    for name, case in CASES.items():
        expected |= write_case(name, case)
    expected |= write_job() | write_tabular_files()
    write_study()
    write_models_with_envs()
    Path("expected.json").write_text(json.dumps(expected, default=lambda array: array.tolist()) + "\n")


if __name__ == "__main__":
    write_fixtures()
