"""The compiled loops against the step-by-step ones, on the same compiled envs."""

import os
import signal
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch as th
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import (
    DivergenceError,
    EvalCallback,
    Loss,
    ResumableCheckpoint,
    TwoTimescaleA2C,
    TwoTimescaleDQN,
    TwoTimescalePPO,
    TwoTimescaleQRDQN,
    TwoTimescaleSAC,
    TwoTimescaleTD,
    TwoTimescaleTD3,
    evaluate_policy,
    make_compiled_env,
)
from sb3_twotimescale.core.loop.base import CompiledLoop
from sb3_twotimescale.core.plan import Plan
from tests.common.test_environments import Rows
from tests.support import At, assert_same, dqn_and_a2c, more, small

pytestmark = pytest.mark.filterwarnings("ignore:`projection_radius`")
DECAY = LinearSchedule(1e-2, 1e-3, 1)


def envs(name="CartPole-v1", n_envs=3):
    return make_compiled_env(name, n_envs=n_envs, seed=0, max_episode_steps=15)


def step_by_step():
    return mock.patch.object(Plan, "compiled", lambda *_, **__: None)


@contextmanager
def count_compiled_steps():
    """Yields a list with the number of env steps that each call of a loop kernel has taken."""
    step_counts = []
    call_kernel = CompiledLoop._call

    def call_and_count(loop, *arguments):
        first_timestep = loop.model.num_timesteps
        status = call_kernel(loop, *arguments)
        step_counts.append(loop.model.num_timesteps - first_timestep)
        return status

    with mock.patch.object(CompiledLoop, "_call", call_and_count):
        yield step_counts


class Recorder(callbacks.BaseCallback):
    """Notes all that it can see, and changes the rewards in place."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def _on_step(self):
        model, buffer = self.model, getattr(self.model, self.model.BUFFER)
        names = ("actions", "new_obs", "dones", "values", "log_probs", "obs_tensor", "n_steps", "num_collected_steps")
        state = [model._n_updates, model._episode_num, model._current_progress_remaining, buffer.pos, self.n_calls]
        self.seen.append([*state, dict(self.logger.name_to_value), *(np.asarray(self.locals.get(x, 0)) for x in names)])
        self.locals["rewards"] += 0.5
        return True


class RolloutRecorder(Recorder):
    def _on_rollout_end(self):
        self.seen.append(self.num_timesteps)


def without_times(rows):
    return [{key: value for key, value in row.items() if key not in ("time/fps", "time/time_elapsed")} for row in rows]


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [
        (TwoTimescaleDQN, "CartPole-v1", {"buffer_size": 200, "exploration_steps": 300, "projection_radius": 2.0}),
        (TwoTimescaleDQN, "Acrobot-v1", {"preset": "sb3", "target_update_interval": 50, "learning_rate": DECAY}),
        (TwoTimescaleDQN, "FrozenLake-v1", {"train_freq": 1, "gradient_steps": -1, "learning_starts": 0}),
        (TwoTimescaleQRDQN, "MountainCar-v0", {}),
        (TwoTimescaleTD, "Pendulum-v1", {}),
        (TwoTimescaleDQN, "CartPole-v1", {"prioritized_replay": True, "buffer_size": 200}),
        (TwoTimescaleSAC, "Pendulum-v1", {"prioritized_replay": True, "target_update_interval": 3, "tau": DECAY}),
        (TwoTimescaleSAC, "Pendulum-v1", {"preset": "sb3", "target_update_interval": 2, "gradient_steps": 3}),
        (TwoTimescaleTD3, "MountainCarContinuous-v0", {"policy_delay": 3, "projection_radius": 2.0}),
        (TwoTimescaleTD3, "Pendulum-v1", {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}),
        (TwoTimescaleA2C, "CartPole-v1", {"learning_rate": DECAY, "projection_radius": 2.0}),
        (TwoTimescaleA2C, "Pendulum-v1", {"preset": "sb3"}),
        (TwoTimescalePPO, "Pendulum-v1", {"batch_size": 25, "clip_range": LinearSchedule(0.1, 0.01, 1)}),
        (TwoTimescalePPO, "FrozenLake-v1", {"target_kl": 1e-4, "n_epochs": 9}),
    ],
)
@pytest.mark.parametrize("mode", ["compiled", "python", "steps", "rollouts"])
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
def test_all_loops_give_the_same_weights_counters_and_logs(kind, env, settings, mode):
    runs = []
    for reference in (False, True):
        actor = {"actor": small(TwoTimescaleA2C, envs(env))} if kind is TwoTimescaleTD else {}
        venv = envs(env) if mode == "compiled" else make_vec_env(env, 3, env_kwargs={"max_episode_steps": 15})
        log = Rows(model := small(kind, venv, **settings, **actor))
        seen = []
        callback = {"steps": Recorder(seen), "rollouts": RolloutRecorder(seen)}.get(mode)
        with step_by_step() if reference else nullcontext(), count_compiled_steps() as step_counts:
            more(model.learn(500, callback, log_interval=3), 701, callback)
        expected = "step by step" if mode == "rollouts" and hasattr(model, "replay_buffer") else "compiled"
        assert f"Loop: {expected}" in model.explain()
        if expected == "compiled" and not reference:
            # A kernel that must return after each short rollout is slower than Python, and is called less often.
            assert sum(step_counts) > (0 if mode == "rollouts" else 0.5 * model.num_timesteps)
        else:
            assert step_counts == []
        counters = [getattr(model, name) for name in ("num_timesteps", "_n_updates", "_episode_num", "_last_obs")]
        runs.append((model, [*counters, vars(model._run), [x["r"] for x in model.ep_info_buffer], seen], log.rows))
    assert_same(runs[0][0], runs[1][0])
    assert runs[0][0]._run.n_gradient_steps > 10
    np.testing.assert_equal(runs[0][1], runs[1][1])
    np.testing.assert_equal(without_times(runs[0][2]), without_times(runs[1][2]))


@dqn_and_a2c
def test_periodic_callbacks_are_called_when_they_are_due_and_keep_the_loop(kind, tmp_path):
    def run(extra, folder):
        seen, judge = [], callbacks.EvalCallback(envs(), eval_freq=70, verbose=0, log_path=folder)
        rarely = callbacks.EveryNTimesteps(
            200, callbacks.ConvertCallback(lambda *_: seen.append(model.num_timesteps) or True)
        )
        model = small(kind, envs())
        model.learn(900, [judge, rarely, callbacks.CheckpointCallback(111, folder), *extra], progress_bar=not extra)
        assert extra or "Loop: compiled\n" in model.explain()
        return seen, judge.evaluations_timesteps, judge.evaluations_results, sorted(os.listdir(folder))

    with step_by_step():
        expected = run([callbacks.ConvertCallback(lambda *_: True)], tmp_path / "stepwise")
    with count_compiled_steps() as step_counts:
        assert run([], tmp_path / "compiled") == expected
    assert sum(step_counts) > 450


class Rarely(At):
    def steps_until_due(self):
        return max(self.timestep - self.model.num_timesteps, 0) // 3 or 10**9


@dqn_and_a2c
def test_what_a_due_callback_changes_takes_effect(kind):
    def change(model):
        model.gamma, model.batch_size, model.ent_coef = 0.5, 16, 0.3
        next(model.policy.parameters()).requires_grad_(False)

    with step_by_step():
        stepwise = small(kind, envs()).learn(600, At(201, change))
    with count_compiled_steps() as step_counts:
        compiled = small(kind, envs()).learn(600, Rarely(201, change))
    assert sum(step_counts) > 300
    assert_same(compiled, stepwise)


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C, TwoTimescalePPO])
def test_a_checkpoint_from_inside_the_loop_resumes_bit_for_bit(kind, tmp_path):
    unbroken = small(kind, envs()).learn(600, Rarely(201, lambda model: model.save_checkpoint(tmp_path / "run")))
    assert_same(more(kind.load_checkpoint(tmp_path / "run", envs(), device="cpu"), 399), unbroken)


@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleSAC, TwoTimescalePPO])
def test_a_job_on_a_compiled_env_resumes_bit_for_bit(kind, tmp_path):
    def job(folder, *others):
        return small(kind, envs("Acrobot-v1" if kind is TwoTimescaleDQN else "Pendulum-v1")).learn(
            600, [ResumableCheckpoint(tmp_path / folder, 100), *others]
        )

    with pytest.raises(ZeroDivisionError):
        job("broken", Rarely(351, lambda _: 1 / 0))
    assert_same(job("broken", Rarely(0, id)), job("whole"))


@dqn_and_a2c
def test_a_loss_may_cancel_updates_in_either_loop(kind):
    def compute_loss(self, batch):
        loss = kind.compute_loss(self, batch)
        return Loss(loss.value, stop=batch.observations[0, 0] > 0, targets=loss.targets)

    own = type("Own", (kind,), {"compute_loss": compute_loss})
    with step_by_step():
        reference = small(own, envs()).learn(600)
    model = small(own, envs()).learn(600)
    assert_same(model, reference)
    assert 0 < model._run.n_gradient_steps < model._n_updates == reference._n_updates


@pytest.mark.parametrize(
    ("kind", "settings"), [(TwoTimescaleDQN, {}), (TwoTimescalePPO, {"n_steps": 1000, "batch_size": 2, "n_epochs": 1})]
)
def test_ctrl_c_ends_the_loop_and_training_can_go_on(kind, settings):
    model = small(kind, envs(), **settings).learn(100)
    model.n_epochs = 10**4  # so that one round takes many seconds
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        more(model, 10**9)
    signal.signal(signal.SIGALRM, previous)
    assert model._run.n_gradient_steps < 10**7
    model.n_epochs, before = 1, model._n_updates
    assert more(model, 100)._n_updates > before


@dqn_and_a2c
@pytest.mark.filterwarnings("ignore:The slow weights")
@pytest.mark.parametrize(("optimizer", "rate"), [(th.optim.Adam, 1e4), (th.optim.SGD, 1e30)])
def test_divergence_is_reported_at_the_same_update(kind, optimizer, rate):
    messages = []
    for loop in (nullcontext(), step_by_step()):
        with pytest.raises(DivergenceError) as caught, loop:
            small(kind, envs(), learning_rate=rate, policy_kwargs={"optimizer_class": optimizer}).learn(900)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_explain_says_what_keeps_a_model_on_the_step_by_step_loop():
    assert "or through `VecNormalize`" in small(TwoTimescaleDQN, VecNormalize(envs())).learn(20).explain()
    assert "at each step, for At" in small(TwoTimescaleA2C, envs()).learn(20, At(1, id)).explain()


@pytest.mark.parametrize(
    ("kind", "env", "deterministic"),
    [
        (TwoTimescaleDQN, "CartPole-v1", True),
        (TwoTimescaleDQN, "CartPole-v1", False),
        (TwoTimescalePPO, "Pendulum-v1", False),
        (TwoTimescaleSAC, "Pendulum-v1", False),
    ],
)
@pytest.mark.parametrize("n_episodes", [2, 7, 2500])
def test_evaluation_gives_sb3s_results(kind, env, deterministic, n_episodes):
    results = [
        evaluate(
            small(kind, envs(env)).learn(60),
            envs(env, 40 if n_episodes > 9 else 3),
            n_episodes,
            deterministic,
            return_episode_rewards=True,
        )
        for evaluate in (evaluate_policy, evaluation.evaluate_policy)
    ]
    assert results[0] == results[1]


def test_our_eval_callback_writes_what_sb3s_does_without_stepping_in_python(tmp_path, monkeypatch):
    judges = [
        kind(envs(), eval_freq=50, verbose=0, log_path=tmp_path) for kind in (callbacks.EvalCallback, EvalCallback)
    ]
    small(TwoTimescaleDQN, envs()).learn(450, judges[0])
    monkeypatch.setattr(evaluation, "evaluate_policy", None)
    small(TwoTimescaleDQN, envs()).learn(450, judges[1])
    assert judges[0].evaluations_results == judges[1].evaluations_results != []


@pytest.mark.filterwarnings("error:Training and eval env")
def test_a_compiled_eval_env_draws_a_warning_only_beside_a_wrapped_training_env():
    def learn(env):
        small(TwoTimescaleA2C, env).learn(5, EvalCallback(make_compiled_env("CartPole-v1")))

    learn(make_vec_env("CartPole-v1"))
    with pytest.warns(UserWarning, match="not of the same type"):
        learn(VecNormalize(make_vec_env("CartPole-v1")))
