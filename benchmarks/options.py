"""What action masks and priorities cost, and how near wide updates come to the CPU's peak."""

import numba
import numpy as np
import torch as th
from numba.core import cgutils
from numba.extending import intrinsic
from problems import masked_taxi
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from timing import learning, print_header, print_row, rates

from sb3_twotimescale import TwoTimescaleDQN, TwoTimescalePPO, TwoTimescaleSAC
from sb3_twotimescale.engines.fused.lanes import INT32, LANES, Lanes


def masks(seconds: float) -> None:
    print_header("Env steps a second", "ours", "MaskablePPO", "times as fast")
    for n_envs in (1, 8):
        settings = {"n_steps": 2048 // n_envs, "seed": 0, "device": "cpu"}
        ours = TwoTimescalePPO(
            "MlpPolicy", make_vec_env(masked_taxi, n_envs), preset="sb3", use_masking=True, **settings
        )
        stock = MaskablePPO("MlpPolicy", make_vec_env(masked_taxi, n_envs), **settings)
        own, other = rates({"ours": learning(ours), "stock": learning(stock)}, 2048, seconds, rounds=3).values()
        print_row(
            f"Masked PPO, Taxi, {n_envs} × {2048 // n_envs} steps", f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.1f}"
        )


def priorities(seconds: float) -> None:
    print_header("Env steps a second, our defaults", "uniform", "prioritised", "share of a step")
    cases = [
        (TwoTimescaleDQN, "CartPole-v1", 0),
        (TwoTimescaleDQN, "CartPole-v1", 10**6),
        (TwoTimescaleSAC, "Pendulum-v1", 0),
    ]
    for kind, env, stored in cases:
        models = {x: kind("MlpPolicy", env, prioritized_replay=x, gradient_steps=0, seed=0) for x in (False, True)}
        for model in models.values():
            model.learn(stored).gradient_steps = 1
        plain, own = rates({x: learning(model) for x, model in models.items()}, 1000, seconds / 2, rounds=7).values()
        title = f"{kind.__name__}, {env}" + f", {stored:,} transitions" * bool(stored)
        print_row(title, f"{plain:,.0f}", f"{own:,.0f}", f"{1 - own / plain:.0%}")


@intrinsic
def multiply_and_add(typing, count, start):
    """`count` rounds of 12 independent vector operations, which touch no memory."""

    def generate(context, builder, signature, args):
        factor = Lanes.repeat(builder, args[1])
        totals = [cgutils.alloca_once_value(builder, (factor + i).vector) for i in range(12)]
        with cgutils.for_range(builder, args[0]):
            for total in totals:
                Lanes.load(builder, total).math("fmuladd", factor, factor).store(total)
        return builder.extract_element(sum(Lanes.load(builder, total) for total in totals).vector, INT32(0))

    return numba.float32(numba.int64, numba.float32), generate


def wide(seconds: float) -> None:
    spin = numba.njit(lambda count: multiply_and_add(count, np.float32(count > 0) * np.float32(0.5)))
    peak = rates({"peak": spin}, 10**6, seconds / 3, rounds=5)["peak"] * 12 * 2 * LANES / 1e9
    print_header("DQN's update, 256×256, batch 256", "µs", "GFLOP/s", "× one thread", f"of one core's {peak:.0f}")
    layout = {"batch_size": 256, "train_freq": 1, "policy_kwargs": {"net_arch": [256, 256]}}
    first, hidden = 4 * 256, 256 * 256 + 256 * 2
    operations = 2 * 256 * (3 * first + 4 * hidden)  # two forward passes and a backward one

    def on_threads(count: int):
        work = learning(TwoTimescaleDQN("MlpPolicy", "CartPole-v1", preset="sb3", seed=0, **layout))
        return lambda steps: th.set_num_threads(count) or work(steps)

    found = rates({count: on_threads(count) for count in (1, 2)}, 200, seconds, rounds=7)
    for count, rate in found.items():
        speed = operations * rate / 1e9
        cells = (
            f"{1e6 / rate:.0f}",
            f"{speed:.0f}",
            f"{rate / found[1]:.2f}",
            f"{speed / peak:.0%}",
        )
        print_row(f"{count} thread{'s' * (count > 1)}, with the env's step", *cells)
