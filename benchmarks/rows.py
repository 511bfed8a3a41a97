"""What benchmarks/speed.py times. Our models have `preset="sb3"`, so the settings are equal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.vec_env import VecNormalize

import sb3_twotimescale


@dataclass
class Row:
    name: str
    kind: type
    env: str | Callable
    n_envs: int = 1
    settings: dict = field(default_factory=dict)
    net_arch: list | None = None
    policy: str = "MlpPolicy"
    normalize: bool = False
    sbx: bool = False
    fusable: bool = True
    warm_up: int = 400
    callback: Callable = lambda: None

    def make_env(self):
        env = make_vec_env(self.env, self.n_envs, seed=0)
        return VecNormalize(env) if self.normalize else env

    def stock(self):
        layout = {"net_arch": self.net_arch} if self.net_arch else {}
        return self.kind(self.policy, self.make_env(), policy_kwargs=layout, seed=0, device="cpu", **self.settings)

    def ours(self, engine: str = "auto", base: type | None = None):
        kind = base or getattr(sb3_twotimescale, f"TwoTimescale{self.kind.__name__}")
        layout = {"net_arch": self.net_arch} if self.net_arch else {}
        settings = {"preset": "sb3", "policy_kwargs": layout, "seed": 0, "device": "cpu", "engine": engine}
        return kind(self.policy, self.make_env(), **settings | self.settings)

    def sbx_model(self):
        import sbx

        kind = getattr(sbx, self.kind.__name__)
        if self.kind is PPO:
            return kind(self.policy, self.make_env(), seed=0, **self.settings)
        settings = {"target_update_interval": 10_000} | self.settings
        return kind(self.policy, self.make_env(), policy_kwargs={"net_arch": self.net_arch or [64, 64]}, **settings)


ZOO_MOUNTAIN_CAR = {
    "learning_rate": 4e-3,
    "batch_size": 128,
    "buffer_size": 10_000,
    "learning_starts": 1000,
    "gamma": 0.98,
    "target_update_interval": 600,
    "train_freq": 16,
    "gradient_steps": 8,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.07,
}
HEADLINE = [
    Row("DQN, MountainCar, 64×64, batch 32, an update a step", DQN, "MountainCar-v0", 1, {"train_freq": 1}, sbx=True),
    Row("DQN, CartPole, SB3's defaults", DQN, "CartPole-v1", sbx=True),
    Row(
        "DQN, MountainCar, the zoo's settings",
        DQN,
        "MountainCar-v0",
        1,
        ZOO_MOUNTAIN_CAR,
        [256, 256],
        sbx=True,
        warm_up=1100,
    ),
    Row("A2C, CartPole, 1 env", A2C, "CartPole-v1"),
    Row("A2C, CartPole, 8 envs", A2C, "CartPole-v1", 8, warm_up=2000),
    Row("A2C, Pendulum, 8 envs, VecNormalize", A2C, "Pendulum-v1", 8, normalize=True, warm_up=2000),
    Row("PPO, CartPole, 1 env", PPO, "CartPole-v1", sbx=True, warm_up=2048),
    Row("QR-DQN, CartPole, 200 quantiles", QRDQN, "CartPole-v1"),
]


def evaluation() -> EvalCallback:
    return EvalCallback(
        make_vec_env("Acrobot-v1", env_kwargs={"max_episode_steps": 100}), None, None, 1, 1000, verbose=0
    )


def images() -> FakeImageEnv:
    return FakeImageEnv(screen_height=42, screen_width=42)


HER = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 20_000}
FEATURES = [
    Row("DQN, Acrobot, 16 envs, 3-step returns", DQN, "Acrobot-v1", 16, {"n_steps": 3, "train_freq": 1}, warm_up=1000),
    Row("DQN, Acrobot, 4 envs, VecNormalize", DQN, "Acrobot-v1", 4, {"train_freq": 1}, normalize=True),
    Row("DQN, Acrobot, EvalCallback", DQN, "Acrobot-v1", callback=evaluation, warm_up=1000),
    Row("DQN, Acrobot, a user's callback", DQN, "Acrobot-v1", callback=lambda: lambda *_: True),
    Row(
        "DQN, Acrobot, 1024×1024, batch 256",
        DQN,
        "Acrobot-v1",
        1,
        {"batch_size": 256, "learning_starts": 0},
        [1024] * 2,
        warm_up=40,
    ),
    Row("DQN, Taxi (500 Discrete states)", DQN, "Taxi-v4"),
    Row("DQN, Dict observations, HER", DQN, lambda: BitFlippingEnv(8), 1, HER, policy="MultiInputPolicy"),
    Row("DQN, 42×42 images", DQN, images, 1, {"buffer_size": 5000}, policy="CnnPolicy", fusable=False, warm_up=150),
    Row("QR-DQN, Acrobot, 4 envs, 256×256", QRDQN, "Acrobot-v1", 4, {}, [256, 256]),
    Row("A2C, Acrobot, 64 envs", A2C, "Acrobot-v1", 64, warm_up=3200),
    Row("A2C, Acrobot, EvalCallback", A2C, "Acrobot-v1", callback=evaluation, warm_up=1000),
    Row("A2C, Acrobot, 16 envs, 512×512", A2C, "Acrobot-v1", 16, {}, [512, 512], warm_up=800),
    Row("A2C, FrozenLake, 4 envs", A2C, "FrozenLake-v1", 4),
    Row(
        "A2C, Dict with images, 4 envs",
        A2C,
        SimpleMultiObsEnv,
        4,
        policy="MultiInputPolicy",
        fusable=False,
        warm_up=200,
    ),
    Row("A2C, Pendulum, 4 envs, gSDE", A2C, "Pendulum-v1", 4, {"use_sde": True}),
    Row(
        "PPO, Pendulum, 16 envs, 256×256",
        PPO,
        "Pendulum-v1",
        16,
        {"n_steps": 64, "batch_size": 256},
        [256, 256],
        warm_up=1024,
    ),
]


def calls(folder: str) -> Iterator[tuple[str, dict]]:
    """Single calls, as a title and the work of ours and of SB3's."""

    def repeated(call):
        return lambda count: [call() for _ in range(count)] and None

    for kind, env in [(DQN, "CartPole-v1"), (A2C, "CartPole-v1"), (A2C, "Pendulum-v1")]:
        row = Row("", kind, env)
        models = {"ours": row.ours("fused").learn(200), "SB3": row.stock().learn(200)}
        one = models["SB3"].observation_space.sample()
        many, path = np.tile(one, (1000, 1)), f"{folder}/%s.zip"
        cases = {
            "predict, one observation": lambda model, one=one: model.predict(one),
            "predict, one, deterministic": lambda model, one=one: model.predict(one, deterministic=True),
            "predict, 1,000 observations": lambda model, many=many: model.predict(many),
            "save": lambda model, path=path: model.save(path % type(model).__name__),
            "load": lambda model, path=path: type(model).load(path % type(model).__name__, device=th.device("cpu")),
        }
        for title, call in cases.items():
            work = {name: repeated(lambda call=call, model=model: call(model)) for name, model in models.items()}
            yield f"{kind.__name__}, {env.split('-')[0]}, {title}", work
