import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from rl_zoo3.utils import SimpleLinearSchedule
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_twotimescale import PowerLaw, TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleQRDQN
from sb3_twotimescale.storage.plain import Codec
from tests.support import (
    CONTINUOUS,
    SMALL,
    assert_same,
    both_engines,
    every_class,
    more,
    small,
    task,
    unsaved,
    weights,
)

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(tmp_path):
    small(TwoTimescaleDQN).learn(40).save(tmp_path / "model")
    return tmp_path / "model.zip"


def rewrite(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = change if isinstance(change, bytes) else json.dumps(json.loads(members[member]) | change)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@every_class
def test_a_file_has_sb3s_layout_and_no_pickle(kind, tmp_path):
    small(kind, policy_kwargs={"activation_fn": th.nn.ELU}).learn(40).save_checkpoint(tmp_path / "run")
    with zipfile.ZipFile(tmp_path / "run.zip") as archive:
        optimizer = "actor.optimizer.pth" if kind in CONTINUOUS else "policy.optimizer.pth"
        layout = {"data", "policy.pth", optimizer, "pytorch_variables.pth", "_stable_baselines3_version"}
        assert layout <= set(archive.namelist())
        assert b":serialized:" not in archive.read("data") + archive.read("checkpoint")  # so any Python loads it


@every_class
@both_engines
def test_a_failed_save_leaves_the_old_file(kind, engine, tmp_path, monkeypatch):
    model = small(kind, engine=engine)
    model.save(tmp_path / "model")
    before = weights(model)
    monkeypatch.setattr(th, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(40).save(tmp_path / "model")
    np.testing.assert_array_equal(weights(kind.load(tmp_path / "model")), before)


@every_class
@both_engines
def test_no_setting_drifts(kind, engine):
    extra = {"target_update_interval": 100} if "target_update_interval" in kind._setting_names() else {}
    first = model = small(kind, make_vec_env(task(kind), 4), engine=engine, **extra)
    for _ in range(5):
        model.learn(80).save(file := io.BytesIO())
        model = kind.load(file, make_vec_env(task(kind), 4), **unsaved(kind))
    settings = (
        {name: getattr(each, name) for name in kind._setting_names() if name != "actor"} for each in (first, model)
    )
    assert Codec().encode(next(settings)) == Codec().encode(next(settings))


@both_engines
def test_settings_given_to_load_take_effect(saved, engine):
    changes = {"gamma": 0.5, "exploration_final_eps": 0.3, "n_steps": 2, "engine": engine}
    model = TwoTimescaleDQN.load(saved, make_vec_env("CartPole-v1", 3), **changes)
    assert model.exploration_rate == 0.3
    buffer = model.learn(120).replay_buffer
    assert (buffer.n_envs, buffer.gamma, buffer.n_steps, model.exploration_rate) == (3, 0.5, 2, 0.3)
    assert model.engine_name == engine
    small(TwoTimescaleA2C).save(saved)
    buffer = TwoTimescaleA2C.load(saved, make_vec_env("CartPole-v1", 3), gamma=0.5).learn(30).rollout_buffer
    assert (buffer.n_envs, buffer.gamma) == (3, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, "Did you mean `learning_rate`"),
        ({"gamma": 2}, "`gamma`"),
        ({"policy_kwargs": {"net_arch": [9]}}, "can't change"),
    ],
)
def test_load_refuses_bad_settings(saved, settings, message):
    with pytest.raises(ValueError, match=message):
        TwoTimescaleDQN.load(saved, **settings)


@pytest.mark.parametrize("env", [None, "CartPole-v1"])
def test_loading_to_predict_allocates_no_buffer(saved, env):
    rewrite(saved, "data", {"buffer_size": 10**13})
    model = TwoTimescaleDQN.load(saved, env)
    assert model.predict(np.zeros(4))[0] in (0, 1)
    assert "replay_buffer" not in vars(model)


@both_engines
def test_without_its_replay_a_loaded_model_warms_up_again(saved, engine, tmp_path):
    model = TwoTimescaleDQN.load(saved, "CartPole-v1", engine=engine)
    assert (more(model, 20)._n_updates, more(model, 4)._n_updates) == (5, 6)
    model.save_replay_buffer(tmp_path / "replay")
    model = TwoTimescaleDQN.load(saved, "CartPole-v1", engine=engine)
    model.load_replay_buffer(tmp_path / "replay")
    assert more(model, 4)._n_updates == 6


def test_errors_say_what_is_wrong_with_which_file(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.zip$"):
        TwoTimescaleDQN.load(tmp_path / "absent.zip")
    with pytest.raises(ValueError, match=r"model\.zip holds a TwoTimescaleDQN, not a TwoTimescaleA2C"):
        TwoTimescaleA2C.load(saved)
    with pytest.raises(ValueError, match=r"model\.zip was written by `save`"):
        TwoTimescaleDQN.load_checkpoint(saved, "CartPole-v1")
    rewrite(saved, "_sb3_twotimescale", {"format": 99})
    with pytest.raises(ValueError, match=r"model\.zip has the newer format 99"):
        TwoTimescaleDQN.load(saved)
    saved.write_bytes(saved.read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"model\.zip is truncated"):
        TwoTimescaleDQN.load(tmp_path / "model")
    DQN("MlpPolicy", "CartPole-v1").save(saved)
    with pytest.raises(ValueError, match="from_stock"):
        TwoTimescaleDQN.load(saved)


def test_a_zip_that_unpacks_beyond_the_limit_is_refused(saved):
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("padding", b"")
        archive.getinfo("padding").file_size = 2**31
    with pytest.raises(ValueError, match="would unpack to"):
        TwoTimescaleDQN.load(saved)


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_only_when_allowed(saved, tmp_path):
    mark = tmp_path / "ran"
    record = {":serialized:": base64.b64encode(pickle.dumps(Touch(mark))).decode()}
    rewrite(saved, "data", {"note": record})
    TwoTimescaleDQN.load(saved).predict(np.zeros(4))
    assert not mark.exists()
    TwoTimescaleDQN.load(saved, allow_pickle=True)
    assert mark.exists()
    mark.unlink()

    rewrite(saved, "data", {"policy_kwargs": {"activation_fn": record}})
    with pytest.raises(ValueError, match="`policy_kwargs` was saved as a pickle"):
        TwoTimescaleDQN.load(saved)
    th.save(Touch(mark), file := io.BytesIO())
    rewrite(saved, "policy.pth", file.getvalue())
    with pytest.raises(ValueError, match="something other than tensors"):
        small(TwoTimescaleDQN).set_parameters(saved)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pathlib:Path", "subclass of BasePolicy"),
        ("torch.nn:ReLU", "subclass of BasePolicy"),
        ("this:Policy", "Import or define"),
    ],
)
def test_only_classes_of_the_expected_kind_from_modules_at_hand(saved, name, message, capsys):
    rewrite(saved, "data", {"policy_class": {":type:": "class", "value": name}})
    with pytest.raises(ValueError, match=message):
        TwoTimescaleDQN.load(saved)
    assert not capsys.readouterr().out  # importing `this` prints


@every_class
def test_a_lambda_schedule_holds_back_only_training(kind, tmp_path):
    path = tmp_path / "model.zip"
    model = small(kind, learning_rate=lambda left: 0.125).learn(40)
    model.save(path)
    loaded = kind.load(path, task(kind), **unsaved(kind))
    assert loaded.predict(np.zeros(4))[0] in loaded.action_space
    with pytest.raises(ValueError, match=r"`learning_rate` was saved as a pickle.*allow_pickle"):
        loaded.learn(10)
    loaded.save(path)  # and it isn't lost on the way
    assert kind.load(path, allow_pickle=True).lr_schedule(1) == 0.125
    assert kind.load(path, task(kind), learning_rate=1e-3, **unsaved(kind)).learn(40).num_timesteps == 40


@pytest.mark.parametrize(
    "step",
    [ConstantSchedule(0.1), FloatSchedule(LinearSchedule(0.1, 0.01, 0.9)), SimpleLinearSchedule(0.1), PowerLaw(0.1, 1)],
)
def test_schedule_objects_are_plain_data(step, tmp_path):
    model = small(TwoTimescaleDQN, learning_rate=step)
    model.save(tmp_path / "model")
    assert TwoTimescaleDQN.load(tmp_path / "model").lr_schedule(0.3) == model.lr_schedule(0.3) > 0


@pytest.mark.parametrize(
    ("stock_kind", "kind", "policy", "env", "settings"),
    [
        (DQN, TwoTimescaleDQN, "MlpPolicy", "MountainCar-v0", {}),
        (
            DQN,
            TwoTimescaleDQN,
            "MlpPolicy",
            "CartPole-v1",
            {"policy_kwargs": {"net_arch": [5], "activation_fn": th.nn.Tanh}},
        ),
        (QRDQN, TwoTimescaleQRDQN, "MlpPolicy", "CartPole-v1", {}),
        (A2C, TwoTimescaleA2C, "MlpPolicy", "Pendulum-v1", {"use_sde": True}),
        (A2C, TwoTimescaleA2C, "CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36), {}),
        (PPO, TwoTimescalePPO, "MlpPolicy", "MountainCar-v0", {}),
    ],
)
def test_starting_from_a_stock_file_without_unpickling(stock_kind, kind, policy, env, settings, tmp_path, monkeypatch):
    stock = stock_kind(policy, env, device="cpu", **settings)
    stock.save(tmp_path / "stock")
    monkeypatch.setattr("cloudpickle.loads", lambda *_: 1 / 0)
    model = kind.from_stock(tmp_path / "stock", env, device="cpu", **SMALL[kind])
    assert_same(model, stock)
    assert str(model.policy) == str(stock.policy)
    assert model.learn(40)._n_updates > 0


@pytest.mark.filterwarnings("error")
def test_from_stock_takes_the_files_settings(tmp_path):
    path, plain = tmp_path / "stock", {"gamma": 0.9, "batch_size": 16, "learning_rate": 0.01, "max_grad_norm": 3}
    DQN("MlpPolicy", "CartPole-v1", train_freq=(300, "episode"), tau=0.5, **plain).save(path)
    model = TwoTimescaleDQN.from_stock(path, "CartPole-v1")
    assert {name: model.get_settings()[name] for name in plain} == plain
    assert (model.train_freq.frequency, model.train_freq.unit.value) == (300, "episode")
    assert (model.tau, model.target_update_interval, model.exploration_steps) == (0.5, 10_000, None)
    model = TwoTimescaleDQN.from_stock(path, "CartPole-v1", gamma=0.5, exploration_steps=0, tau=0.01)
    assert (model.gamma, model.exploration_steps, model.target_update_interval) == (0.5, 0, None)

    PPO("MlpPolicy", "CartPole-v1", LinearSchedule(0.1, 0, 1), clip_range=0.3, gae_lambda=0.8, device="cpu").save(path)
    model = TwoTimescalePPO.from_stock(path, "CartPole-v1")
    assert (model.clip_range(1), model.gae_lambda, model.lr_schedule(0.5)) == (0.3, 0.8, 0.05)
    A2C("MlpPolicy", "CartPole-v1", learning_rate=lambda _: 0.1, device="cpu").save(path)
    with pytest.warns(UserWarning, match="`learning_rate` only as a pickle"):
        TwoTimescaleA2C.from_stock(path, "CartPole-v1")


def test_the_default_update_ratio_holds_for_any_number_of_envs(tmp_path):
    TwoTimescaleDQN("MlpPolicy", "CartPole-v1").save(tmp_path / "default")
    loaded = TwoTimescaleDQN.load(tmp_path / "default", make_vec_env("CartPole-v1", 8))
    new = TwoTimescaleDQN("MlpPolicy", make_vec_env("CartPole-v1", 8))
    for model in (loaded, new):
        assert model.gradient_steps == 8 * model.train_freq.frequency  # one update for each env step
    TwoTimescaleDQN("MlpPolicy", "CartPole-v1", gradient_steps=1).save(tmp_path / "given")
    assert TwoTimescaleDQN.load(tmp_path / "given", make_vec_env("CartPole-v1", 8)).gradient_steps == 1


@pytest.mark.parametrize("method", ["save", "save_checkpoint"])
def test_load_brings_the_vec_normalize_along(method, tmp_path):
    path, env = tmp_path / "model", VecNormalize(make_vec_env("Pendulum-v1"), clip_obs=0.5)
    getattr(small(TwoTimescalePPO, env).learn(40), method)(path)
    raw = np.array([[0.9, 0.1, 3.0]])
    for given in ("Pendulum-v1", VecNormalize(make_vec_env("Pendulum-v1", 2), clip_obs=0.5)):
        normalizer = TwoTimescalePPO.load(path, given).get_env()
        np.testing.assert_array_equal(normalizer.normalize_obs(raw), env.normalize_obs(raw))
    used = VecNormalize(make_vec_env("Pendulum-v1"))
    small(TwoTimescalePPO, used).learn(20)
    assert TwoTimescalePPO.load(path, used).get_env().obs_rms.count == pytest.approx(21, abs=0.01)


def test_stock_weights_switch_scaling_off(tmp_path):
    stock = DQN("MlpPolicy", "MountainCar-v0", policy_kwargs={"net_arch": [8]}, device="cpu")
    stock.save(tmp_path / "stock")
    model = small(TwoTimescaleDQN, "MountainCar-v0")
    model.set_parameters(tmp_path / "stock")
    observations = th.tensor([[-0.5, 0.05]])
    assert th.equal(model.q_net(observations), stock.q_net(observations))
    with pytest.raises(ValueError, match="don't fit a TwoTimescaleA2C"):
        TwoTimescaleA2C.from_stock(tmp_path / "stock", "MountainCar-v0")


@pytest.mark.parametrize("kind", [kind for kind in SMALL if kind not in CONTINUOUS])
@pytest.mark.filterwarnings("error")
def test_files_of_format_1_always_load(kind):
    """Each is a checkpoint of a `small` model after 80 steps on two normalised CartPoles."""
    path = FIXTURES / f"format_1_{kind.__name__}.zip"
    expected = json.loads((FIXTURES / "format_1.json").read_text())[kind.__name__]
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        assert weights(kind.load(path, device="cpu")).sum() == pytest.approx(expected["weights"])
    model = kind.load_checkpoint(path, VecNormalize(make_vec_env("CartPole-v1", 2)), device="cpu", **unsaved(kind))
    assert model.env.obs_rms.mean.sum() == pytest.approx(expected["mean"])
    assert getattr(model, model.BUFFER).observations.sum() == pytest.approx(expected["observations"])
    assert more(model, 40).num_timesteps == 120
