"""Train one run, and record its episodes, logs and evaluations."""

import math
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, sync_envs_normalization
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_twotimescale.atari import is_atari
from sb3_twotimescale.callbacks.model_info import (
    constructor_parameters,
    model_config,
    plain_values,
    save_with_statistics,
)
from sb3_twotimescale.callbacks.wandb import scalars
from sb3_twotimescale.checks import DivergenceError
from sb3_twotimescale.compiled import CompiledVecEnv
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.core.evaluation import evaluate_policy
from sb3_twotimescale.experiments.custom_arms import is_fixed_policy
from sb3_twotimescale.experiments.envs import open_env
from sb3_twotimescale.experiments.fixed_policy import FixedPolicy
from sb3_twotimescale.experiments.models import get_algorithm_class, make_model
from sb3_twotimescale.experiments.runs import AUXILIARY_SEED, Record, Run, compute_digest
from sb3_twotimescale.experiments.timer import TrainingTimer

LOG_ROW_COUNT = 100
MAX_EVAL_ENVS = 20

#: The digests of the configurations that this process has warmed up.
_warmup_keys: set[str] = set()


def train_and_evaluate(run: Run, record: Record) -> None:
    """Train and evaluate ``run``. After an exception, ``record`` contains the results up to that point."""
    record.warmed_up = True
    if not is_fixed_policy(run.code):
        _run_warmup(run)
    set_random_seed(run.seed)  # for envs and policies that use the global generators
    with open_env(run, min(run.eval_episodes, MAX_EVAL_ENVS), training=False) as eval_env:
        if is_fixed_policy(run.code):
            policy = FixedPolicy(run, eval_env.action_space)
            record.config = plain_values(policy.settings)
            returns = _evaluate_returns(policy, eval_env, run)
            record.evaluations.append({"step": 0, "seconds": 0.0, "returns": returns})
            return
        with open_env(run) as env:
            model = _train_model(run, record, env, eval_env)
            if run.keep_model:
                record.model_files = _serialize_model(model)


def _serialize_model(model: BaseAlgorithm) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as directory:
        save_with_statistics(model, Path(directory))
        return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def _train_model(run: Run, record: Record, env: VecEnv, eval_env: VecEnv) -> BaseAlgorithm:
    recorder = _Recorder(env, eval_env, run, record)
    recorder.uses_callback = issubclass(get_algorithm_class(run), TwoTimescaleAlgorithm)
    learn_kwargs: dict[str, Any] = {}
    history_callback = None
    if recorder.uses_callback and isinstance(env.unwrapped, CompiledVecEnv):
        history_callback = _EnvHistoryCallback(recorder, env.unwrapped)
        learn_kwargs["callback"] = history_callback
    elif recorder.uses_callback:
        learn_kwargs["callback"] = _PeriodicRecorderCallback(recorder)

    model = make_model(run, recorder if history_callback is None else env)
    recorder.model = model
    record.config = model_config(model)
    model.set_logger(Logger(None, [recorder]))
    # The recorder decides when to log. Only SB3's training loops are known to accept log_interval=None.
    if isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
        learn_kwargs["log_interval"] = None

    try:
        try:
            with recorder.timer.exclude_compilation():
                recorder.timer.reset()
                model.learn(run.steps, **learn_kwargs)
        finally:
            if history_callback is not None:
                history_callback.record_new_episodes()
            record.seconds = recorder.timer.get_wall_seconds()
            record.cpu_seconds = recorder.timer.get_cpu_seconds()
        recorder.evaluate_model()
    except Exception as error:
        if not isinstance(error, DivergenceError):
            _check_weights_finite(model, record.steps)  # NaN weights can cause any error in the model or the env
        if "to satisfy the constraint" in str(error):  # raised by torch.distributions if a policy outputs NaN
            raise DivergenceError(f"The policy's output was not finite at step {record.steps}.") from error
        raise
    return model


def _run_warmup(run: Run) -> None:
    """Train a temporary model for a few updates, so that imports and compilation precede the timed run."""
    # A float setting selects a code path only by being zero or nonzero.
    structure = {key: bool(value) if isinstance(value, float) else value for key, value in run.settings.items()}
    warmup_key = compute_digest([run.algo, run.env, structure])
    if warmup_key in _warmup_keys:
        return
    _warmup_keys.add(warmup_key)

    parameters = constructor_parameters(get_algorithm_class(run))
    if "learning_starts" in parameters:
        overrides = {"learning_starts": 10, "buffer_size": 1000}
    else:
        overrides = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
    settings = dict(run.settings)
    settings.update({key: value for key, value in overrides.items() if key in parameters})
    if not is_atari(run.env):
        settings["env_kwargs"] = (settings.get("env_kwargs") or {}) | {"max_episode_steps": 6}
    warmup_run = replace(run, seed=AUXILIARY_SEED, settings=settings)
    with suppress(Exception, SystemExit), open_env(warmup_run) as env:  # the timed run reports any error
        model = make_model(warmup_run, env)
        model.set_logger(Logger(None, []))
        model.learn(16 * env.num_envs)


class _Recorder(VecEnvWrapper, KVWriter):
    """Writes episodes, evaluations and evenly spaced logger rows to a record.

    It wraps the env because a callback at every step would distort the times. The counters of the ``tt_`` algorithms
    are current only inside a callback, so for them a periodic callback triggers logging and evaluation.
    """

    model: BaseAlgorithm
    uses_callback = False

    def __init__(self, env: VecEnv, eval_env: VecEnv, run: Run, record: Record) -> None:
        super().__init__(env)
        self.eval_env = eval_env
        self.run = run
        self.record = record
        self.log_interval = max(run.steps // LOG_ROW_COUNT, 1)
        self.next_log_step = self.log_interval
        self.next_eval_step = run.eval_every or math.inf
        self.timer = TrainingTimer()

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.record.steps += self.num_envs
        for info in infos:
            if "episode" in info:
                episodes = self.record.episodes
                episodes["step"].append(self.record.steps)
                episodes["seconds"].append(self.timer.get_wall_seconds())
                episodes["return"].append(float(info["episode"]["r"]))
                episodes["length"].append(int(info["episode"]["l"]))
        if not self.uses_callback:
            self.log_and_evaluate_if_due()
        return observations, rewards, dones, infos

    def get_steps_until_due(self, step: int) -> int:
        """Return the number of ``VecEnv`` steps from the timestep ``step`` to the next log row or evaluation."""
        due_step: float = self.next_log_step
        if self.next_eval_step < self.run.steps:
            due_step = min(due_step, self.next_eval_step)
        return max(math.ceil((due_step - step) / self.num_envs), 1)

    def log_and_evaluate_if_due(self) -> None:
        step = self.record.steps
        if step >= self.next_log_step:
            self.next_log_step = step - step % self.log_interval + self.log_interval
            self.record.logs.append({"step": step, "seconds": self.timer.get_wall_seconds()})
            with self.timer.exclude_block(), suppress(NotImplementedError):  # optional in a custom class
                self.model.dump_logs()
        if self.run.eval_every and self.next_eval_step <= step < self.run.steps:
            self.next_eval_step = step - step % self.run.eval_every + self.run.eval_every
            self.evaluate_model()

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        metrics = {key: value for key, value in scalars(key_values).items() if not key.startswith("time/")}
        if self.record.logs:
            self.record.logs[-1].update(metrics)

    def evaluate_model(self) -> None:
        """Record an evaluation, with the timer paused and without side effects on training."""
        seconds = self.timer.get_wall_seconds()
        step = self.record.steps
        with self.timer.exclude_block(), _preserve_rng_state([self.action_space, self.observation_space]):
            _check_weights_finite(self.model, step)
            if self.model.get_vec_normalize_env() is not None:
                sync_envs_normalization(self.venv, self.eval_env)
            returns = _evaluate_returns(self.model, self.eval_env, self.run)
        self.record.evaluations.append({"step": step, "seconds": seconds, "returns": returns})


class _PeriodicRecorderCallback(BaseCallback):
    """Triggers the logging and the evaluations of ``recorder``."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def steps_until_due(self) -> int:
        return self.recorder.get_steps_until_due(self.recorder.record.steps)

    def _on_step(self) -> bool:
        self.recorder.log_and_evaluate_if_due()
        return True


class _EnvHistoryCallback(BaseCallback):
    """Drives ``recorder`` from the episode history of a compiled env. Wrapping that env disables the compiled loop."""

    def __init__(self, recorder: _Recorder, env: CompiledVecEnv) -> None:
        super().__init__()
        self.recorder = recorder
        self.env = env
        self.previous_seconds = 0.0

    def steps_until_due(self) -> int:
        return self.recorder.get_steps_until_due(self.env.timesteps)

    def _on_step(self) -> bool:
        if self.env.timesteps >= min(self.recorder.next_log_step, self.recorder.next_eval_step):
            self.record_new_episodes()
            self.recorder.log_and_evaluate_if_due()
        return True

    def record_new_episodes(self) -> None:
        """Record the episodes since the previous call. Their times are interpolated linearly from their steps."""
        record = self.recorder.record
        seconds = self.recorder.timer.get_wall_seconds()
        with self.recorder.timer.exclude_block():
            history = self.env.history.get_columns(len(record.episodes["step"]))
            episode_seconds = np.interp(
                history["timesteps"], [record.steps, self.env.timesteps], [self.previous_seconds, seconds]
            )
            record.episodes["step"].extend(history["timesteps"].tolist())
            record.episodes["seconds"].extend(episode_seconds.round(4).tolist())
            record.episodes["return"].extend(history["returns"].round(6).tolist())
            record.episodes["length"].extend(history["lengths"].tolist())
            record.steps = self.env.timesteps
            self.previous_seconds = seconds


def _evaluate_returns(policy: BaseAlgorithm | FixedPolicy, eval_env: VecEnv, run: Run) -> list[float]:
    """Return the episode returns of one evaluation. Its seed depends only on ``run.seed``, not on the arm."""
    # The range is far above the seeds of the training envs (run.seed + env index), and below ALE's maximum.
    seed = 2**30 + int(np.random.SeedSequence(run.seed).generate_state(1)[0]) % 2**29
    eval_env.seed(seed)
    set_random_seed(seed)
    returns, _ = evaluate_policy(
        policy, eval_env, run.eval_episodes, deterministic=run.eval_deterministic, return_episode_rewards=True
    )
    return np.asarray(returns).tolist()


@contextmanager
def _preserve_rng_state(spaces: list[Space]) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, and those of ``spaces``, after the block.

    SB3's ``DQN.predict`` explores by sampling the action space of the training env.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    space_states = [space.np_random.bit_generator.state for space in spaces]
    try:
        with th.random.fork_rng(devices=range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for space, state in zip(spaces, space_states, strict=True):
            space.np_random.bit_generator.state = state


def _check_weights_finite(model: BaseAlgorithm, step: int) -> None:
    """Raise ``DivergenceError`` for non-finite weights. SB3's DQN would keep training, and always select action 0."""
    policy = getattr(model, "policy", None)
    if isinstance(policy, th.nn.Module) and not all(weight.isfinite().all() for weight in policy.parameters()):
        raise DivergenceError(f"The weights were not finite at step {step}.")
