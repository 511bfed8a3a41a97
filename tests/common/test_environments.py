"""Spaces, wrappers, logging, randomness, and what users override."""

import copy
import random
from contextlib import ExitStack
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescaleTD
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.envs.stepping import make_stepper
from tests.support import (
    CONTINUOUS,
    SMALL,
    At,
    Counter,
    OneState,
    Sampled,
    actions_for,
    assert_same,
    both_engines,
    dqn_and_a2c,
    every_class,
    more,
    small,
    task,
    unsaved,
    weights,
)


@dqn_and_a2c
@both_engines
@pytest.mark.parametrize("keyed", [False, True])
def test_discrete_spaces_may_start_anywhere(kind, engine, keyed):
    def trained(start):
        observed = spaces.Discrete(3, start=start)
        observed = spaces.Dict(a=observed, b=spaces.MultiDiscrete([2, 2], start=[0, start])) if keyed else observed
        env = Sampled(observed, spaces.Discrete(3, start=start))
        model = small(kind, env, "MultiInputPolicy" if keyed else "MlpPolicy", engine=engine).learn(300)
        return model, env.actions, [model.predict(observed.sample())[0] for _ in range(30)]

    (shifted, sent, predicted), (plain, sent_plain, predicted_plain) = trained(-1), trained(0)
    assert set(sent) == {-1, 0, 1}
    assert_same(shifted, plain)
    np.testing.assert_array_equal(np.array(sent + predicted) + 1, sent_plain + predicted_plain)


SPACES = [
    spaces.Dict(z=spaces.Box(-1, 1, (2,)), a=spaces.Discrete(3), m=spaces.MultiBinary(2)),
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(-1, 1, (2, 3)),
    *(spaces.Box(0, 1, (3,), dtype) for dtype in (np.float64, np.float16, np.int32, np.bool_)),
]


@both_engines
@pytest.mark.parametrize(  # each dtype compiles a loop, and the other classes share DQN's or A2C's
    ("kind", "space"),
    [(kind, x) for kind in SMALL for x in SPACES[: None if kind in (TwoTimescaleDQN, TwoTimescaleA2C) else 5]],
    ids=str,
)
def test_every_observation_space_trains_saves_and_loads(kind, engine, space, tmp_path):
    model = small(
        kind,
        Sampled(space, actions_for(kind)),
        "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy",
        engine=engine,
    )
    before = weights(model)
    model.learn(40).save(tmp_path / "model")
    loaded = kind.load(tmp_path / "model", Sampled(space, actions_for(kind)), **unsaved(kind))
    assert (weights(loaded) != before).any()
    assert_same(model, loaded)
    if kind is not TwoTimescaleTD:
        for observation in (space.sample(), loaded.env.reset()):
            ours, stock = (each.predict(observation, deterministic=True)[0] for each in (loaded, loaded.policy))
            np.testing.assert_allclose(ours, stock, atol=1e-5, strict=True)


class Reusing(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.array = np.zeros(4, np.float32)

    def observation(self, observation):
        self.array[:] = observation
        return self.array


@every_class
@both_engines
def test_an_env_may_reuse_one_array(kind, engine):
    def env(wrapper):
        return wrapper(gym.make(task(kind), max_episode_steps=9))

    assert_same(*(small(kind, env(wrapper), engine=engine).learn(80) for wrapper in (Reusing, gym.Wrapper)))


def test_lean_steps_return_what_sb3s_do():
    lean, stock = (make_vec_env("Taxi-v4", 2, seed=0, env_kwargs={"max_episode_steps": 4}) for _ in range(2))
    np.testing.assert_equal(lean.reset(), stock.reset())
    stepper = make_stepper(lean, Fingerprint(), check=None, lean=True, exhaust=True, final_masks=False)
    for action in range(12):
        ours, theirs = (env.step(np.array([action % 6, 1])) for env in (stepper, stock))
        for info in ours[3] + theirs[3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(ours, theirs)


def test_a_landers_exhaust_does_not_pile_up_or_change_training():
    pytest.importorskip("Box2D")
    drawn, plain = (
        small(TwoTimescaleA2C, gym.make("LunarLander-v3", render_mode=mode)) for mode in ("rgb_array", None)
    )
    assert_same(drawn.learn(50), plain.learn(50))
    assert drawn.env.envs[0].unwrapped.particles == []


@both_engines
@pytest.mark.parametrize("kind", [TwoTimescaleDQN, TwoTimescaleA2C, TwoTimescaleTD])
def test_a_time_limit_bootstraps(kind, engine):
    env = gym.wrappers.TimeLimit(OneState([1, 1]), 2)
    rates = {"learning_rate": 0.2, "max_grad_norm": None} | ({} if kind is TwoTimescaleA2C else {"tau": 0.5})
    model = small(
        kind, env, gamma=0.5, engine=engine, policy_kwargs={"optimizer_class": th.optim.SGD, "net_arch": []}, **rates
    )
    network = model.learn(600).policy.predict_values if kind is TwoTimescaleA2C else model.learn(600).policy.q_net
    assert network(th.zeros(1, 1)).max().item() == pytest.approx(2, abs=0.02)  # a true end would give 1 to 1.5


def test_the_terminal_observation_is_stored_unnormalised():
    env = VecNormalize(DummyVecEnv([lambda: gym.wrappers.TimeLimit(Counter(), 3)]))
    buffer = small(TwoTimescaleDQN, env).learn(40).replay_buffer
    np.testing.assert_allclose(buffer.next_observations[9:40], buffer.observations[9:40] + 1, atol=1e-5)
    assert set(buffer.rewards[:40, 0]) == {1}


class Rows(KVWriter):
    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))


@every_class
def test_an_episode_that_never_ends_still_logs_every_metric(kind):
    model = small(kind, OneState([0, 1], action_space=actions_for(kind)))
    log = Rows(model)
    model.learn(10_100)
    assert len(log.rows) >= 2
    assert log.rows[-1]["time/total_timesteps"] == 10_100
    loss = "train/critic_loss" if kind in CONTINUOUS else "train/loss"
    names = ("slow_step", "fast_step", "step_ratio", "slow_norm", "fast_norm", "projection_rate", "tracking_error")
    assert np.isfinite([log.rows[0][key] for key in [*(f"timescale/{name}" for name in names), loss]]).all()


@both_engines
def test_the_logged_norms_are_the_weights(engine):
    model = small(TwoTimescaleDQN, engine=engine).learn(100)
    theta, omega = np.split(weights(model), 2)
    logged = [model.logger.name_to_value[f"timescale/{name}"] for name in ("fast_norm", "slow_norm", "tracking_error")]
    fast, slow, gap = map(np.linalg.norm, (theta, omega, theta - omega))
    assert logged == pytest.approx([fast, slow, gap / slow], rel=1e-4)


@every_class
@both_engines
def test_nothing_else_disturbs_a_models_training(kind, engine, tmp_path):
    alone = small(kind, engine=engine).learn(160)
    model, other = small(kind, engine=engine), small(kind, engine=engine, seed=1)
    other.save(tmp_path / "other")
    callbacks = [At(50, lambda _: kind.load(tmp_path / "other")), At(90, lambda _: other.learn(40))]
    if kind is not TwoTimescaleTD:  # its `predict` is the user's own function
        callbacks.append(EvalCallback(make_vec_env(task(kind)), None, None, 1, 30, deterministic=False, verbose=0))
    for _ in range(2):
        more(model, 80, callbacks)
        more(other, 40)
        np.random.seed(5)
        th.manual_seed(5)
    assert_same(model, alone)


@dqn_and_a2c
@both_engines
def test_the_global_generators_are_left_alone(kind, engine, tmp_path):
    def draws(between):
        for seed in (random.seed, np.random.seed, th.manual_seed):
            seed(3)
        between()
        return random.random(), np.random.rand(), th.rand(1).item()

    def use():
        small(kind, engine=engine).learn(40).save(tmp_path / "model")
        kind.load(tmp_path / "model").predict(np.zeros(4))

    assert draws(use) == draws(lambda: None)


def test_without_a_seed_models_differ():
    assert (weights(small(TwoTimescaleDQN, seed=None)) != weights(small(TwoTimescaleDQN, seed=None))).all()


DETACHMENTS = {
    "deepcopy": lambda model: setattr(model, "policy", copy.deepcopy(model.policy)),
    "vector": lambda model: model.policy.load_from_vector(weights(model)),
    "to": lambda model: model.policy.to(th.float64).to(th.float32),
    "assign": lambda model: model.policy.load_state_dict(copy.deepcopy(model.policy.state_dict()), assign=True),
    "set_parameters": lambda model: model.set_parameters(copy.deepcopy(model.get_parameters())),
}


@dqn_and_a2c
@both_engines
@pytest.mark.parametrize("detach", DETACHMENTS.values(), ids=DETACHMENTS)
def test_training_follows_the_policys_tensors(kind, engine, detach):
    model = small(kind, engine=engine).learn(40)
    detach(model)
    assert_same(more(model, 80, At(79, detach)), small(kind, engine=engine).learn(120))
    observations = np.random.default_rng(0).normal(size=(50, 4))
    np.testing.assert_array_equal(
        *(each.predict(observations, deterministic=True)[0] for each in (model, model.policy))
    )


@both_engines
@pytest.mark.parametrize(
    "method",
    [
        "predict",
        "train",
        "_on_step",
        "_sample_action",
        "_store_transition",
        "collect_rollouts",
        "_update_learning_rate",
        "compute_loss",
    ],
)
def test_an_override_is_called(method, engine):
    calls = []

    def override(self, *args, **kwargs):
        calls.append(method)
        return getattr(TwoTimescaleDQN, method)(self, *args, **kwargs)

    model = small(type("Own", (TwoTimescaleDQN,), {method: override}), engine="auto" if engine == "fused" else engine)
    assert model.learn(40)._n_updates == 5
    assert len(calls) >= 5


@pytest.mark.filterwarnings("ignore:`projection_radius`")
@pytest.mark.parametrize(("kind", "stock"), [(TwoTimescaleDQN, DQN), (TwoTimescaleA2C, A2C)])
def test_a_train_method_written_for_sb3_still_gets_the_slow_step(kind, stock):
    model = small(type("Own", (kind,), {"train": stock.train}), projection_radius=1.0).learn(100)
    assert model._run.n_gradient_steps == model._n_updates == 20
    assert model.logger.name_to_value["timescale/slow_norm"] <= 1.0001


@dqn_and_a2c
def test_callbacks_see_sb3s_names_and_may_shape_rewards(kind):
    def shape(names, _):
        assert {"dones", "infos", "new_obs", "actions", "rewards", "total_timesteps", "tb_log_name"} <= names.keys()
        names["rewards"][:] = 7
        return True

    model = small(kind, Counter()).learn(20, shape)
    assert set(getattr(model, model.BUFFER).rewards[:5, 0]) == {7}
    assert len(small(kind).learn(10_000, StopTrainingOnMaxEpisodes(3)).ep_info_buffer) == 3


def test_an_evaluation_on_the_training_env_leaves_no_false_transition():
    model = small(TwoTimescaleDQN, gym.wrappers.TimeLimit(Counter(), 50)).learn(20)
    evaluate_policy(model, model.get_env(), 1)
    buffer = more(model, 20).replay_buffer
    np.testing.assert_array_equal(buffer.next_observations[:40], buffer.observations[:40] + 1)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    "options",
    [{}, {"norm_obs": False}, {"norm_reward": False}, {"training": False}, {"clip_obs": 1, "clip_reward": 0.5}],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_the_kernels_normalise_as_sb3_does(env_id, options, dtype):
    def retyped(env):
        space = gym.spaces.Box(-1000, 1000, env.observation_space.shape, dtype)
        return gym.wrappers.TransformObservation(env, lambda x: (20 * x).astype(dtype), space)

    ours, stock = (
        VecNormalize(make_vec_env(env_id, 3, 0, wrapper_class=retyped, env_kwargs={"max_episode_steps": 9}), **options)
        for _ in range(2)
    )
    ours.reset(), stock.reset(), stock.action_space.seed(0)
    stepper, close = make_stepper(ours, Fingerprint(), len, True, True, False), partial(assert_allclose, atol=1e-4)
    assert not isinstance(stepper, VecNormalize)
    for _ in range(30):
        actions = np.array([stock.action_space.sample() for _ in range(3)])
        (*got, infos), (*expected, stock_infos) = stepper.step(actions), stock.step(actions)
        for one, other in zip(got, expected, strict=True):
            close(one, other, strict=True)
        for one, other in zip(infos, stock_infos, strict=True):
            close(one.get("terminal_observation", 0), other.get("terminal_observation", 0), strict=True)
        for name in ("old_obs", "old_reward", "returns"):
            close(getattr(ours, name), getattr(stock, name), strict=True)
    for name in {"obs_rms", "ret_rms"} & vars(stock).keys():
        for key, value in vars(getattr(stock, name)).items():
            close(getattr(getattr(ours, name), key), value, rtol=1e-5, strict=True)


@pytest.mark.parametrize("patched", [lambda env: env.obs_rms, lambda env: type(env.ret_rms)])
def test_statistics_that_a_callback_patches_are_called(patched):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    with ExitStack() as stack:
        freeze = At(20, lambda _: stack.enter_context(mock.patch.object(patched(env), "update", lambda *_: None)))
        small(TwoTimescaleA2C, env).learn(60, freeze)
    assert round(env.obs_rms.count) == 21
