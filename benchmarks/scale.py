"""Memory over a long run, growth with size, and what the checks cost.

python benchmarks/scale.py
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
from rows import HEADLINE
from stable_baselines3.common.env_util import make_vec_env
from timing import learning, print_header, print_row, rates

import sb3_twotimescale
from sb3_twotimescale import TwoTimescaleDQN, make_compiled_env
from sb3_twotimescale.engines.updater import Updater


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def long_run() -> None:
    print_header("DQN steps on CartPole, 8 envs, a buffer of 100,000", "resident MB")
    env = make_vec_env("CartPole-v1", 8)
    model = TwoTimescaleDQN("MlpPolicy", env, buffer_size=100_000, train_freq=4, gradient_steps=1, seed=0)
    for steps in (200_000, 800_000, 2_000_000, 2_000_000):
        print_row(f"{model.learn(steps, reset_num_timesteps=False).num_timesteps:,}", f"{megabytes():.1f}")


def growth() -> None:
    print_header("DQN on CartPole with a full buffer", "µs a step of all envs", "checkpoint MB", "save and load, ms")
    for title, rows, n_envs, width in [
        ("100,000 transitions, 4 envs, 64×64", 10**5, 4, 64),
        ("10 times the buffer", 10**6, 4, 64),
        ("10 times the envs", 10**5, 40, 64),
        ("10 times the width (93 times the weights)", 10**5, 4, 640),
    ]:
        settings = {
            "buffer_size": rows,
            "train_freq": 1,
            "gradient_steps": 1,
            "policy_kwargs": {"net_arch": [width] * 2},
        }
        model = TwoTimescaleDQN("MlpPolicy", make_vec_env("CartPole-v1", n_envs), seed=0, **settings).learn(2000)
        buffer = model.replay_buffer
        for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards, buffer.dones):
            array[buffer.pos :] = array[[row % buffer.pos for row in range(buffer.pos, buffer.buffer_size)]]
        buffer.full = True
        (rate,) = rates({"": learning(model)}, 1000, 0.3, rounds=3).values()
        with tempfile.TemporaryDirectory() as folder:
            path, start = Path(folder, "run.zip"), time.perf_counter()
            model.save_checkpoint(path)
            TwoTimescaleDQN.load_checkpoint(path, make_vec_env("CartPole-v1", n_envs))
            took = time.perf_counter() - start
            print_row(title, f"{1e6 * n_envs / rate:.0f}", f"{path.stat().st_size / 1e6:.1f}", f"{1e3 * took:.0f}")


def checks() -> None:
    """Each headline row with and without the check of every step. That for divergence is one comparison."""
    print_header("Row", "share of the time in checks")
    for row in HEADLINE:
        model = row.ours("fused")

        def unchecked(steps: int, model=model) -> int:
            with mock.patch("sb3_twotimescale.core.steps.largest_reward", lambda *_: 0.0):
                return learning(model)(steps)

        rate = rates({"with": learning(model), "without": unchecked}, row.warm_up, 0.15, rounds=15)
        print_row(row.name, f"{1 - rate['with'] / rate['without']:.1%}")


def measure_verification_share(model, step_count: int) -> float:
    """The share of the CPU time of ``learn`` that is spent verifying traces."""
    durations = []
    verify = Updater.verify

    def verify_and_time(updater, batch):
        start = time.process_time()
        result = verify(updater, batch)
        durations.append(time.process_time() - start)
        return result

    with mock.patch.object(Updater, "verify", verify_and_time):
        start = time.process_time()
        model.learn(step_count)
        return sum(durations) / (time.process_time() - start)


def print_verification_table() -> None:
    print_header("Verification's share of a new model's 50,000 steps", "Gymnasium's env", "compiled env")
    for name, env_id, n_envs in [
        ("DQN", "CartPole-v1", 1),
        ("A2C", "CartPole-v1", 1),
        ("A2C", "CartPole-v1", 8),
        ("PPO", "CartPole-v1", 8),
        ("SAC", "Pendulum-v1", 1),
    ]:
        cls = getattr(sb3_twotimescale, f"TwoTimescale{name}")
        shares = []
        for make_env in (make_vec_env, make_compiled_env):
            cls("MlpPolicy", make_env(env_id, n_envs)).learn(300)  # loads the kernels
            shares.append(measure_verification_share(cls("MlpPolicy", make_env(env_id, n_envs), seed=0), 50_000))
        print_row(f"{name}, {env_id}, n_envs={n_envs}", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    long_run()
    growth()
    checks()
    print_verification_table()
