"""An assigned setting takes effect or is refused, and `get_settings` shows what is in force."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleSAC, TwoTimescaleTD3
from sb3_twotimescale.storage.plain import as_text
from tests.support import SMALL, At, Sampled, assert_same, more, small, task, unsaved

all_classes = pytest.mark.parametrize("cls", SMALL)


def get_comparable_settings(model):
    return {name: as_text(value, name) for name, value in model.get_settings().items() if name != "actor"}


@all_classes
def test_constructor_accepts_get_settings(cls):
    model = small(cls)
    copy = cls("MlpPolicy", task(cls), device="cpu", **model.get_settings())
    assert get_comparable_settings(copy) == get_comparable_settings(model)
    assert_same(copy.learn(40), model.learn(40))


def test_get_settings_shows_the_layers_that_the_policy_has():
    names = ("scale_observations", "scale_values", "layer_norm")
    normalized = small(TwoTimescaleDQN, VecNormalize(make_vec_env("CartPole-v1"), norm_reward=False))
    assert [normalized.get_settings()[name] for name in names] == [False, True, True]
    model = small(TwoTimescaleDQN)
    model.set_parameters(
        DQN("MlpPolicy", "CartPole-v1", buffer_size=9, policy_kwargs={"net_arch": [8]}).get_parameters()
    )
    assert [model.get_settings()[name] for name in names] == [False, False, False]
    assert not list(TwoTimescaleDQN("MlpPolicy", "CartPole-v1", **model.get_settings()).q_net.buffers())


@all_classes
def test_checkpoint_loads_after_any_accepted_assignment(cls, tmp_path):
    model = small(cls).learn(40)
    refused = set()
    for name, value in model.get_settings().items():
        if isinstance(value, int) and name != "verbose":
            new_value = not value if isinstance(value, bool) else value + 2
            try:
                setattr(model, name, new_value)
            except ValueError as error:
                assert name in str(error)
                refused.add(name)
            assert model.get_settings()[name] == (value if name in refused else new_value)
    assert {"layer_norm", "scale_values", "scale_observations"} <= refused
    model.save_checkpoint(tmp_path / "checkpoint")
    loaded = cls.load_checkpoint(tmp_path / "checkpoint", task(cls), **unsaved(cls))
    assert get_comparable_settings(loaded) == get_comparable_settings(model)
    assert_same(more(loaded, 30), more(model, 30))


@pytest.mark.parametrize("name", ["layer_norm", "scale_values", "scale_observations", "use_rms_prop"])
def test_load_refuses_to_change_a_setting_that_is_built_in(name, tmp_path):
    small(TwoTimescaleA2C).save(tmp_path / "model")
    assert TwoTimescaleA2C.load(tmp_path / "model", **{name: True}).get_settings()[name]
    with pytest.raises(ValueError, match=f"`{name}` is built into"):
        TwoTimescaleA2C.load(tmp_path / "model", **{name: False})


@pytest.mark.parametrize("settings", [{}, {"prioritized_replay": True}])
def test_assigned_n_steps_changes_the_returns(settings):
    model = small(TwoTimescaleDQN, n_steps=1, cut_returns=False, gamma=0.5, **settings).learn(40)
    model.n_steps = 3
    assert model.replay_buffer.size() == 40
    assert model.replay_buffer.sample(100).discounts.min() == 0.125
    assert_same(
        small(TwoTimescaleDQN, n_steps=1, **settings).learn(60, At(1, lambda model: setattr(model, "n_steps", 3))),
        small(TwoTimescaleDQN, n_steps=3, **settings).learn(60),
    )


@pytest.mark.parametrize("cls", [TwoTimescaleA2C, TwoTimescalePPO])
def test_assigned_n_steps_changes_the_next_rollout(cls):
    model = small(cls, n_steps=20).learn(110, At(25, lambda model: setattr(model, "n_steps", 30)))
    assert model.num_timesteps == 20 + 20 + 3 * 30


def test_buffer_size_can_change_only_while_the_buffer_is_empty():
    model = small(TwoTimescaleDQN)
    model.buffer_size = 50
    assert model.learn(30).replay_buffer.buffer_size == 50
    with pytest.raises(ValueError, match="`buffer_size` can't change"):
        model.buffer_size = 60
    assert (model.buffer_size, model.replay_buffer.size()) == (50, 32)


@pytest.mark.parametrize("source", ["file", "assignment"])
def test_checkpoint_resumes_with_a_replaced_buffer(source, tmp_path):
    model = small(TwoTimescaleDQN)
    if source == "file":
        DQN("MlpPolicy", "CartPole-v1", buffer_size=70).learn(40).save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
    else:
        model.replay_buffer = ReplayBuffer(70, model.observation_space, model.action_space)
    model.learn(40).save_checkpoint(tmp_path / "checkpoint")
    loaded = TwoTimescaleDQN.load_checkpoint(tmp_path / "checkpoint", "CartPole-v1")
    assert [loaded.get_settings()[name] for name in ("buffer_size", "n_steps")] == [70, 4 if source == "file" else 1]
    assert_same(more(loaded, 60), more(model, 60))


@pytest.mark.parametrize("cls", [TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleSAC])
def test_load_accepts_the_original_policy_kwargs_as_a_custom_object(cls, tmp_path):
    model = small(cls).learn(40)
    model.save(tmp_path / "model")
    assert_same(cls.load(tmp_path / "model", custom_objects={"policy_kwargs": {"net_arch": [8]}}), model)


def test_model_loaded_without_env_has_an_empty_replay_buffer(tmp_path):
    small(TwoTimescaleSAC).learn(30).save(tmp_path / "model")
    assert TwoTimescaleSAC.load(tmp_path / "model").replay_buffer.size() == 0


@pytest.mark.parametrize("n_envs", [1, 2, 3, 6, 7, 8])
def test_image_defaults_make_one_update_in_four_steps(n_envs):
    env = make_vec_env(lambda: Sampled(spaces.Box(0, 255, (1, 36, 36), np.uint8)), n_envs)
    model = TwoTimescaleDQN("CnnPolicy", env, buffer_size=10, _init_setup_model=False)
    assert model.train_freq.frequency * n_envs == 4 * model.gradient_steps


def test_sac_defaults_to_one_step_returns():
    assert small(TwoTimescaleSAC).n_steps == 1


@pytest.mark.parametrize("cls", [TwoTimescaleSAC, TwoTimescaleTD3])
def test_action_bounds_whose_width_overflows_are_refused(cls):
    limit = np.finfo(np.float32).max
    with pytest.raises(ValueError, match="overflows float32"):
        small(cls, Sampled(action_space=spaces.Box(-limit, limit, (2,))))
