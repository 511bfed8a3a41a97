"""Our loop beside stock SB3 and the quickest peers, on one core and in turns, with SB3's settings.

Each peer needs an environment of its own, whose interpreter a flag names:

    --rejax    pip install rejax==0.1.3 gymnax, and then pip install --no-deps gymnax==0.0.9
    --rltools  pip install rltools mkl mkl-include gymnasium; it also needs a C++ compiler
    --sbx      pip install sbx-rl

python benchmarks/peers.py compiled --rejax PYTHON                  # on compiled envs
python benchmarks/peers.py continuous --sbx PYTHON --rltools PYTHON  # SAC and TD3 on Gymnasium's Pendulum
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from machine import AVX2_ONLY, use_one_core


class Row(NamedTuple):
    name: str
    algorithm: str
    env: str
    n_envs: int
    steps: int  # of one timed run
    settings: dict
    peers: tuple[str, ...] = ("rejax",)
    compiled: bool = True


# rejax can only move its target with every update, so all three do that.
Q_LEARNING = {"train_freq": 1, "buffer_size": 20_000, "tau": 0.001, "target_update_interval": 1}
COMPILED = [
    Row("DQN, MountainCar, an update a step", "DQN", "MountainCar-v0", 1, 20_000, Q_LEARNING),
    Row("A2C, CartPole, 1 env", "A2C", "CartPole-v1", 1, 100_000, {}),
    Row("A2C, CartPole, 8 envs", "A2C", "CartPole-v1", 8, 400_000, {}),
    Row("PPO, CartPole, 1 env", "PPO", "CartPole-v1", 1, 81_920, {}),
    Row("PPO, Acrobot, 64 envs", "PPO", "Acrobot-v1", 64, 204_800, {"n_steps": 32, "n_epochs": 4, "batch_size": 256}),
]
SMALL = {"batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}}  # RLtools' own size
TD3_SIZE = {"policy_kwargs": {"net_arch": [400, 300]}}  # SB3's default; SBX would take 256×256
CONTINUOUS = [
    Row("SAC, 64×64, batch 100", "SAC", "Pendulum-v1", 1, 8000, SMALL, ("SBX", "RLtools"), False),
    Row("SAC, SB3's defaults", "SAC", "Pendulum-v1", 1, 400, {}, ("SBX",), False),
    Row("TD3, 64×64, batch 100", "TD3", "Pendulum-v1", 1, 8000, SMALL, ("SBX",), False),
    Row("TD3, SB3's defaults", "TD3", "Pendulum-v1", 1, 400, TD3_SIZE, ("SBX",), False),
]
ROWS = COMPILED + CONTINUOUS


def rejax_run(row: Row):
    """rejax has no A2C, so its PPO with one pass over one batch stands in."""
    import jax
    import rejax

    shared = {"env": row.env, "num_envs": row.n_envs, "total_timesteps": row.steps, "eval_freq": row.steps}
    shared["skip_initial_evaluation"] = True
    if row.algorithm == "DQN":
        replay = {"batch_size": 32, "buffer_size": 20_000, "fill_buffer": 100}
        target = {"ddqn": False, "polyak": 0.999, "target_update_freq": 1}
        algorithm = rejax.DQN.create(agent_kwargs={"activation": "relu"}, **shared, **replay, **target)
    else:
        usual = {"n_steps": 2048, "n_epochs": 10, "batch_size": 64} | row.settings
        length, epochs = (5, 1) if row.algorithm == "A2C" else (usual["n_steps"], usual["n_epochs"])
        batches = 1 if row.algorithm == "A2C" else length * row.n_envs // usual["batch_size"]
        passes = {"num_steps": length, "num_epochs": epochs, "num_minibatches": batches}
        algorithm = rejax.PPO.create(agent_kwargs={"activation": "tanh"}, **shared, **passes)
    key = jax.random.PRNGKey(0)
    train = jax.jit(algorithm.replace(eval_callback=lambda *_: 0.0).train).lower(key).compile()
    return lambda: jax.block_until_ready(train(key)) and row.steps


def rltools_run(row: Row):
    import gymnasium
    import rltools

    def make_env():
        (env := gymnasium.wrappers.RescaleAction(gymnasium.make(row.env), -1, 1)).reset(seed=0)
        return env

    state = rltools.SAC(make_env, enable_evaluation=False, STEP_LIMIT=50_000).State(0)

    def run(steps: int = row.steps // 2) -> int:
        for _ in range(steps):
            state.step()
        return steps

    run(500)
    return run


def learning(model, row: Row, share: int):
    """Work that goes on from a model whose updates have begun. A slower library gets a smaller share of the steps."""
    model.learn(2048 if row.compiled and share == 1 else 120)
    steps = max(row.steps // share, 150)
    return lambda: -model.num_timesteps + model.learn(steps, reset_num_timesteps=False).num_timesteps


def our_run(row: Row):
    from stable_baselines3.common.env_util import make_vec_env

    import sb3_twotimescale

    env = (sb3_twotimescale.make_compiled_env if row.compiled else make_vec_env)(row.env, n_envs=row.n_envs, seed=0)
    kind = getattr(sb3_twotimescale, f"TwoTimescale{row.algorithm}")
    return learning(kind("MlpPolicy", env, preset="sb3", seed=0, **row.settings), row, 1)


def stock_run(row: Row, library: str = "stable_baselines3"):
    from stable_baselines3.common.env_util import make_vec_env

    kind, env = getattr(__import__(library), row.algorithm), make_vec_env(row.env, row.n_envs, seed=0)
    return learning(kind("MlpPolicy", env, seed=0, device="cpu", **row.settings), row, 40 if row.compiled else 10)


RUNS = {"ours": our_run, "SB3": stock_run, "rejax": rejax_run, "RLtools": rltools_run}
RUNS["SBX"] = lambda row: stock_run(row, "sbx")


def serve(rival: str, row: Row) -> None:
    """Print the seconds to get ready after the imports, and then a rate for each line that comes in."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # RLtools prints from C++
    __import__("stable_baselines3" if rival in ("ours", "SB3") else rival.lower())
    if "torch" in sys.modules:
        import torch

        torch.optim.Adam([torch.zeros(1)])  # torch imports much for its first optimiser, whoever makes it
    start = time.process_time()
    run = RUNS[rival](row)
    print(time.process_time() - start, file=answers, flush=True)
    for _ in sys.stdin:
        start = time.process_time()
        print(run() / (time.process_time() - start), file=answers, flush=True)


def time_row(number: int, pythons: dict[str, str], rounds: int) -> None:
    row = ROWS[number]

    def start(rival: str, cache: str) -> tuple[subprocess.Popen, float]:
        command, environment = [pythons[rival], __file__, "--serve", rival, str(number)], {"NUMBA_CACHE_DIR": cache}
        process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=os.environ | environment)
        return process, float(process.stdout.readline())

    def rate(process: subprocess.Popen) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with tempfile.TemporaryDirectory() as empty:
        cache = empty if row.compiled else os.environ.get("NUMBA_CACHE_DIR", "")
        if row.compiled:
            first, cold = start("ours", cache)
            first.communicate()
        rivals = {rival: start(rival, cache) for rival in pythons if rival in ("ours", "SB3", *row.peers)}
        samples = [{rival: rate(process) for rival, (process, _) in rivals.items()} for _ in range(rounds)]
        for process, _ in rivals.values():
            process.communicate()
    median = {rival: statistics.median(sample[rival] for sample in samples) for rival in rivals}
    cells = [row.name, *(f"{median[rival]:,.0f}" if rival in median else "" for rival in pythons)]
    cells += [f"{median['ours'] / median[rival]:.1f}" if rival in median else "" for rival in list(pythons)[1:]]
    if row.compiled:
        cells += [f"{cold:.1f}; {rivals['ours'][1]:.1f}", *([f"{rivals['rejax'][1]:.1f}"] if "rejax" in rivals else [])]
    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", default="compiled", choices=["compiled", "continuous"])
    for peer in ("rejax", "SBX", "RLtools"):
        parser.add_argument(f"--{peer.lower()}", dest=peer, metavar="PYTHON", help=f"an interpreter that has {peer}")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2 on a CPU that has more")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(AVX2_ONLY if arguments.avx2 else {})
    use_one_core()
    if arguments.serve:
        serve(arguments.serve[0], ROWS[int(arguments.serve[1])])
        sys.exit()
    pythons = {"ours": sys.executable, "SB3": sys.executable}
    pythons |= {peer: path for peer in RUNS if (path := getattr(arguments, peer, None))}
    columns = ["Env steps a CPU second", *pythons, *(f"× {rival}" for rival in list(pythons)[1:])]
    if arguments.table == "compiled":
        columns += ["our seconds to start: first time; later", *["rejax's, every time"] * bool(arguments.rejax)]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in COMPILED if arguments.table == "compiled" else CONTINUOUS:
        time_row(ROWS.index(row), pythons, arguments.rounds)
