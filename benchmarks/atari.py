"""Atari throughput beside stock SB3, and a training run of the shipped A2C config that prints as it goes.

python benchmarks/atari.py speed [--device cpu] [--envs 32]
python benchmarks/atari.py train PongNoFrameskip-v4 [--steps 5e6] [--seconds 500]
"""

import argparse
import time

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C, DQN
from stable_baselines3.common import env_util
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from timing import learning, print_header, print_row, rates, stepping

from sb3_twotimescale import TwoTimescaleA2C, TwoTimescaleDQN, make_atari_env

PONG = "PongNoFrameskip-v4"
A2C_SETTINGS = {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 0.95, "ent_coef": 0.01, "use_rms_prop": False}
DQN_SETTINGS = {
    "learning_rate": 1e-4,
    "buffer_size": 20_000,
    "learning_starts": 50,
    "batch_size": 32,
    "train_freq": 4,
    "n_steps": 1,
    "target_update_interval": 1000,
    "exploration_initial_eps": 0.01,
    "exploration_final_eps": 0.01,
}


def make_pong() -> gym.Env:
    gym.register_envs(ale_py)
    return gym.make(PONG)


def stock_env(n_envs: int, kind: type) -> VecFrameStack:
    return VecFrameStack(env_util.make_atari_env(make_pong, n_envs, seed=0, vec_env_cls=kind), 4)


def speed(arguments: argparse.Namespace) -> None:
    print_header("Pong", "ours, steps/s", "SB3, DummyVecEnv", "SB3, SubprocVecEnv", "emulator alone", "× SB3's best")
    rows = [(TwoTimescaleA2C, A2C, arguments.envs, A2C_SETTINGS), (TwoTimescaleDQN, DQN, 1, DQN_SETTINGS)]
    for ours, stock, n_envs, settings in rows:
        settings = settings | {"device": arguments.device}
        kinds = [DummyVecEnv, SubprocVecEnv][:n_envs]
        models = {kind.__name__: stock("CnnPolicy", stock_env(n_envs, kind), **settings) for kind in kinds}
        models["ours"] = ours("CnnPolicy", make_atari_env(PONG, n_envs, seed=0), preset="sb3", **settings)
        rivals = {name: learning(model) for name, model in models.items()}
        rivals["emulator"] = stepping(make_atari_env(PONG, n_envs, seed=0))
        rate = rates(rivals, max(25 * n_envs, 200), arguments.seconds, rounds=3)
        cells = [
            f"{rate[name]:,.0f}" if name in rate else ""
            for name in ("ours", "DummyVecEnv", "SubprocVecEnv", "emulator")
        ]
        best = max(rate[kind.__name__] for kind in kinds)
        print_row(f"{stock.__name__}, {n_envs} env{'s' * (n_envs > 1)}", *cells, f"{rate['ours'] / best:.2f}")
        for model in models.values():
            model.env.close()


class Progress(BaseCallback):
    """Prints the mean score of the last 100 games every 250,000 steps, and stops when the time is up."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.start, self.seconds, self.next = time.perf_counter(), seconds, 250_000

    def report(self) -> None:
        scores = [game["r"] for game in self.model.ep_info_buffer]
        print_row(
            f"{self.num_timesteps:,}", f"{time.perf_counter() - self.start:.0f}", f"{np.mean(scores or [np.nan]):.1f}"
        )

    def _on_step(self) -> bool:
        if self.num_timesteps >= self.next:
            self.next += 250_000
            self.report()
        return time.perf_counter() - self.start < self.seconds


def train(arguments: argparse.Namespace) -> None:
    env = make_atari_env(arguments.game, arguments.envs, seed=arguments.seed)
    model = TwoTimescaleA2C("CnnPolicy", env, seed=arguments.seed, device=arguments.device)
    print_header("steps", "seconds", "mean of the last 100 games")
    progress = Progress(arguments.seconds)
    model.learn(arguments.steps, callback=progress)
    progress.report()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["speed", "train"])
    parser.add_argument("game", nargs="?", default=PONG)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--envs", type=int, default=32)
    parser.add_argument("--steps", type=float, default=5e6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="of each timed call (2), or the most for a training run")
    given = parser.parse_args()
    given.seconds = given.seconds or {"speed": 2, "train": np.inf}[given.command]
    {"speed": speed, "train": train}[given.command](given)
