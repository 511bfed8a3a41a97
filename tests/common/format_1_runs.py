"""The runs whose files are in ``fixtures/``. Run as a script with the code of format 1, this wrote them."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_twotimescale import ResumableCheckpoint, TwoTimescaleA2C, TwoTimescaleDQN, TwoTimescalePPO
from tests.support import At, small

FIXTURES = Path(__file__).parent / "fixtures"


class Frames(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (1, 4, 4), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(256, size=(1, 4, 4), dtype=np.uint8)
        return frame, float(action), bool(frame[0, 0, 0] < 30), False, {}

    def get_checkpoint_state(self):
        return {}

    def set_checkpoint_state(self, state):
        pass


# Each is saved by a callback at step 66, which is inside a rollout.
RUNS = {
    "scaled": (TwoTimescaleDQN, lambda: make_vec_env("MountainCar-v0", 2), {}),
    "mid_rollout": (TwoTimescalePPO, lambda: make_vec_env("CartPole-v1", 2), {"learning_rate": 1e-3}),
    "normalized": (
        TwoTimescaleA2C,
        lambda: VecNormalize(make_vec_env("Pendulum-v1", 2)),
        {"learning_rate": LinearSchedule(1e-3, 1e-4, 1)},
    ),
    "gsde": (TwoTimescalePPO, lambda: make_vec_env("Pendulum-v1", 2), {"use_sde": True, "sde_sample_freq": 7}),
    "frames": (TwoTimescaleDQN, lambda: VecFrameStack(make_vec_env(Frames, 2), 2, "first"), {"buffer_size": 50}),
}


def folder_job(folder, steps):
    return small(TwoTimescaleDQN).learn(steps, ResumableCheckpoint(folder, save_freq=40, keep=2))


def pickled_layout_job(kind, folder, steps):
    """A partial has no plain form, so all of ``policy_kwargs`` is pickled, with the defaults of the time in it."""
    layout = {"optimizer_class": functools.partial(th.optim.SGD, momentum=0.5)}
    settings = {"buffer_size": 100, "learning_starts": 20} if kind is TwoTimescaleDQN else {}
    model = kind("MlpPolicy", "MountainCar-v0", policy_kwargs=layout, seed=0, device="cpu", **settings)
    return model.learn(steps, ResumableCheckpoint(folder, save_freq=40, keep=1))


def probe(space):
    low, high = (np.float64(bound).clip(-255, 255) for bound in (space.low, space.high))
    return np.random.default_rng(0).uniform(low, high, (20, *space.shape)).astype(space.dtype)


def outputs(policy):
    """What a policy makes of fixed observations."""
    observations = th.as_tensor(probe(policy.observation_space))
    with th.no_grad():
        return (policy.q_net if hasattr(policy, "q_net") else policy.predict_values)(observations).tolist()


def behaviour(model):
    model._update_learning_rate(model.policy.optimizer)
    buffer = model.replay_buffer if hasattr(model, "replay_buffer") else model.rollout_buffer
    return {
        "outputs": outputs(model.policy),
        "actions": model.predict(probe(model.observation_space), deterministic=True)[0].tolist(),
        "rates": [group["lr"] for group in model.policy.optimizer.param_groups],
        "radius": model.radius,
        "position": buffer.pos,
        "rewards": float(buffer.rewards.sum()),
    }


def write_fixtures():
    expected = {}
    for name, (kind, make_env, settings) in RUNS.items():
        path = FIXTURES / f"format_1_{name}.zip"
        small(kind, make_env(), **settings).learn(160, At(66, lambda model, path=path: model.save_checkpoint(path)))
        model = kind.load_checkpoint(path, make_env())
        expected[name] = behaviour(model)
        if name == "scaled":
            model.policy.save(FIXTURES / "format_1_policy.pth")
        if name == "frames":
            model.save_replay_buffer(FIXTURES / "format_1_frames.pkl")
            expected["stacks"] = int(model.replay_buffer.frames.sum())
    with tempfile.TemporaryDirectory() as folder:
        expected["folder"] = behaviour(folder_job(folder, 100))
        shutil.copytree(folder, FIXTURES / "format_1_folder")
    for kind in (TwoTimescaleDQN, TwoTimescaleA2C):
        name = f"pickled_layout_{kind.__name__}"
        expected[name] = behaviour(pickled_layout_job(kind, FIXTURES / f"format_1_{name}", 40))
    (FIXTURES / "format_1_runs.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures()
