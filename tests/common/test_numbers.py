"""Settings, non-finite data, divergence and the ball."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import DivergenceError, PowerLaw, TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO
from tests.support import (
    OneState,
    both_engines,
    count_warnings,
    dqn_and_a2c,
    every_class,
    more,
    small,
    task,
    weights,
)

BAD = [
    *[("gamma", 1.5), ("gamma", float("nan")), ("max_grad_norm", 0), ("projection_radius", -1), ("n_steps", 0)],
    *[
        ("projection_radius", "big"),
        ("learning_rate", -1e-3),
        ("learning_rate", "fast"),
        ("engine", "jax"),
        ("seed", -1),
    ],
    *[
        ("tau", 3),
        ("tau", PowerLaw(3, 0.9)),
        ("batch_size", 0),
        ("buffer_size", 10.5),
        ("loss", "l1"),
        ("train_freq", 0),
    ],
    *[("train_freq", (1, "day")), ("double_q", "no"), ("exploration_final_eps", 2), ("target_update_interval", 0)],
    *[("actor_learning_rate", -1), ("gae_lambda", 2), ("n_epochs", 0), ("clip_range", -1), ("policy_kwargs", "dict()")],
]


@every_class
def test_bad_settings_are_refused_by_name(kind):
    for name, value in BAD:
        if name in kind._setting_names():
            with pytest.raises(ValueError, match=f"`{name}`"):
                kind("MlpPolicy", task(kind), **{name: value})
    with pytest.raises(ValueError, match="`gamma`"):
        small(kind).gamma = 2


@pytest.mark.parametrize("kind", [TwoTimescaleA2C, TwoTimescalePPO])
def test_one_sample_cannot_be_normalised(kind):
    with pytest.raises(ValueError, match=r"`normalize_advantage`.*`n_steps`"):
        small(kind, n_steps=1, normalize_advantage=True)


@both_engines
def test_numbers_are_read_as_meant(engine, tmp_path):
    settings = {
        "buffer_size": 1e5,
        "learning_rate": np.float32(1e-3),
        "tau": "1e-3",
        "train_freq": [np.int64(2), "step"],
    }
    small(TwoTimescaleDQN, engine=engine, **settings).learn(4e1).save(tmp_path / "model")
    model = TwoTimescaleDQN.load(tmp_path / "model")
    assert (model.buffer_size, model.tau, model.train_freq.frequency, model.num_timesteps) == (100_000, 1e-3, 2, 40)
    assert model.learning_rate == pytest.approx(1e-3)


def test_the_callers_policy_kwargs_are_left_alone():
    layout = {"net_arch": [8]}
    TwoTimescaleA2C("MlpPolicy", "MountainCar-v0", policy_kwargs=layout)
    assert layout == {"net_arch": [8]}


class Faulty(gym.Wrapper):
    steps, fault = 0, None

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.fault and self.steps == 30:
            what, value = self.fault
            observation, reward = (observation, value) if what == "reward" else (observation + value, reward)
            rest[1] |= what == "last observation"
        return observation, reward, *rest


@every_class
@both_engines
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    "fault", [("reward", np.nan), ("reward", np.inf), ("observation", np.nan), ("last observation", -np.inf)]
)
def test_non_finite_data_is_named_and_not_learned(kind, engine, normalized, fault):
    env = make_vec_env(task(kind), 2, wrapper_class=Faulty)
    env.set_attr("fault", fault, indices=1)
    model = small(kind, VecNormalize(env) if normalized else env, engine=engine)
    with pytest.raises(ValueError, match=f"Env 1 returned a non-finite {fault[0].split()[-1]} at step 60"):
        model.learn(200)
    assert np.isfinite(weights(more(model, 40))).all()


@every_class
@both_engines
@pytest.mark.parametrize(("optimizer", "rate"), [(th.optim.Adam, 1e4), (th.optim.SGD, 1e30)])
@pytest.mark.filterwarnings("ignore:The slow weights")
def test_a_step_that_blows_the_weights_up_raises(kind, engine, optimizer, rate):
    model = small(kind, learning_rate=rate, policy_kwargs={"optimizer_class": optimizer}, engine=engine)
    with pytest.raises(DivergenceError, match=rf"update \d+.*`learning_rate` = 1e\+.*`{model.SLOW_SETTING}` = "):
        model.learn(400)


@dqn_and_a2c
@both_engines
def test_non_finite_weights_stop_training(kind, engine):
    model = small(kind, engine=engine)
    model.policy.load_from_vector(weights(model) * np.nan)
    with pytest.raises(DivergenceError, match="aren't finite"):
        model.learn(100)


def test_large_values_are_no_divergence():
    layout = {"net_arch": [], "optimizer_class": th.optim.SGD}
    settings = {"learning_rate": 0.5, "tau": 0.5, "max_grad_norm": None, "projection_radius": None, "train_freq": 1}
    model = small(TwoTimescaleDQN, OneState([1e6]), gamma=0.5, policy_kwargs=layout, **settings).learn(200)
    assert model.q_net(th.zeros(1, 1)).item() == pytest.approx(2e6, rel=1e-3)


@dqn_and_a2c
def test_a_linear_rate_stays_at_zero_when_the_rollout_overshoots(kind):
    model = small(kind, learning_rate=lambda left: 1e-3 * left).learn(21)
    assert {group["lr"] for group in model.policy.optimizer.param_groups} == {0}


def test_a_buffer_larger_than_memory_is_refused_at_once():
    with pytest.raises(ValueError, match=r"`buffer_size`.*GB"):
        small(TwoTimescaleDQN, buffer_size=1e13)


@every_class
@both_engines
def test_an_assigned_rate_takes_effect(kind, engine):
    model = small(kind, engine=engine, learning_rate=LinearSchedule(1e-3, 1e-4, 1)).learn(40)
    model.learning_rate = 0
    before = weights(model)[:20]
    np.testing.assert_array_equal(weights(more(model, 40))[:20], before)


@dqn_and_a2c
def test_a_small_radius_is_mentioned_once(kind):
    with pytest.warns(UserWarning, match="below the slow weights' norm") as caught:
        model = more(small(kind, projection_radius=0.5).learn(40), 40)
    assert count_warnings(caught) == 1
    assert model.logger.name_to_value["timescale/slow_norm"] <= 0.50001


@both_engines
def test_an_automatic_radius_that_binds_is_mentioned_once(engine):
    model = small(TwoTimescaleDQN, engine=engine)
    assert model.radius == pytest.approx(1000 * np.linalg.norm(np.split(weights(model), 2)[1]))
    model.policy.load_from_vector(weights(model) * 2000)
    with pytest.warns(UserWarning, match="reached the automatic") as caught:
        model.learn(60)
    assert count_warnings(caught) == 1


def test_the_automatic_radius_is_saved_and_follows_imported_weights(tmp_path):
    model = small(TwoTimescaleDQN).learn(100)
    model.save(tmp_path / "model")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ResourceWarning)
        loaded = TwoTimescaleDQN.load(tmp_path / "model", "CartPole-v1")
    assert loaded.radius == model.radius
    loaded.set_parameters({"policy": {k: 0 * x + 1 for k, x in model.policy.state_dict().items()}}, exact_match=False)
    assert loaded.radius == pytest.approx(1000 * np.sqrt(len(weights(model)) / 2))
