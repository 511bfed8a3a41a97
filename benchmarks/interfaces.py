"""Each class through each interface, at sizes that nothing was tuned for; and `compare` on one and two cores.

Run it on a quiet machine: python benchmarks/interfaces.py [python] [compiled] [compare]
W&B runs offline, and everything is written to a temporary folder.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from statistics import median

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from timing import print_header, print_row

import sb3_twotimescale
from sb3_twotimescale import EvalCallback, WandbCallback, make_compiled_env, zoo
from sb3_twotimescale.experiments.runs import Run
from sb3_twotimescale.experiments.tasks import train

N_ENVS, LAYERS, SECONDS, ROUNDS = 3, [48, 80], 0.4, 3
CASES = {"tt_dqn": "MountainCar-v0", "tt_qrdqn": "MountainCar-v0"}
CASES |= dict.fromkeys(("tt_a2c", "tt_ppo", "tt_sac", "tt_td3"), "Pendulum-v1")


class Case:
    """Each method trains a new model for some steps, and returns the seconds that `learn` took."""

    def __init__(self, algo: str, compiled: bool) -> None:
        self.algo, self.env, self.compiled = algo, CASES[algo], compiled
        self.make = make_compiled_env if compiled else make_vec_env

    def python(self, steps: int, callback=None, wrap=lambda env: env) -> float:
        kind, env = getattr(sb3_twotimescale, zoo.CLASS_NAMES[self.algo]), wrap(self.make(self.env, N_ENVS, seed=0))
        model = kind("MlpPolicy", env, policy_kwargs={"net_arch": LAYERS}, seed=0)
        start = time.perf_counter()
        model.learn(steps, callback)
        return time.perf_counter() - start

    def evaluated(self, steps: int) -> float:
        """Five episodes in 10,000 steps, which are a tenth as many steps again."""
        return self.python(steps, EvalCallback(self.make(self.env, 5), eval_freq=10_000 // N_ENVS, verbose=0))

    def normalized(self, steps: int) -> float:
        return self.python(steps, wrap=VecNormalize)

    def logged(self, steps: int) -> float:
        with WandbCallback(dir=".") as callback:
            self.python(1, callback)  # starts the run, which costs the same however long it is
            return self.python(steps, callback)

    def in_the_zoo(self, steps: int) -> float:
        """With its default flags, which print tables and evaluate five episodes in 25,000 steps."""
        zoo.register()
        from rl_zoo3.exp_manager import ExperimentManager

        settings = {"n_envs": N_ENVS, "policy_kwargs": {"net_arch": LAYERS}, "compiled": self.compiled}
        options = {"n_timesteps": steps, "log_interval": -1, "eval_freq": 25_000, "config": "bare.yml"}
        with open("zoo.txt", "w") as output, redirect_stdout(output):
            manager = ExperimentManager(
                argparse.Namespace(), self.algo, self.env, "logs", hyperparams=settings, **options
            )
            model, start = manager.setup_experiment()[0], time.perf_counter()
            manager.learn(model)
        return time.perf_counter() - start

    def in_a_study(self, steps: int) -> float:
        """The whole run, with its logs and one final episode."""
        settings = {"n_envs": N_ENVS, "policy_kwargs": {"net_arch": LAYERS}, "compiled": self.compiled}
        start = time.perf_counter()
        train(Run(self.algo, self.env, 0, steps, settings, 1, None, True))
        return time.perf_counter() - start


def interfaces(compiled: bool) -> None:
    others = {"`EvalCallback`": Case.evaluated, "`VecNormalize`": Case.normalized, "W&B": Case.logged}
    others |= {"the zoo": Case.in_the_zoo, "`compare`": Case.in_a_study}
    print_header("Compiled envs" if compiled else "Gymnasium's envs", "`learn`, env steps a second", *others)
    for case in (Case(algo, compiled) for algo in CASES):
        for way in (Case.evaluated, Case.normalized, Case.in_a_study):
            way(case, 600)  # loads the kernels
        gc.freeze()  # or a collection among all that torch has imported doubles the time of a run here and there
        steps = max(round(SECONDS * 4096 / case.python(4096) / 4096), 1) * 4096
        shares = [median(case.python(steps) / way(case, steps) for _ in range(ROUNDS)) for way in others.values()]
        print_row(case.algo, f"{steps / case.python(steps):,.0f}", *(f"{share:.0%}" for share in shares))


def on_two_cores() -> None:
    """The whole command, with its imports and its report."""
    command = [sys.executable, "-m", "sb3_twotimescale", "compare", "--algos", "tt_dqn", "--env", "CartPole-v1"]
    print_header("`compare`, 16 seeds of 50,000 steps", "seconds")
    for workers in "12":
        start = time.perf_counter()
        options = ["--seeds", "16", "-n", "50000", "--workers", workers, "--out", workers]
        subprocess.run([*command, *options], capture_output=True, check=True)
        print_row(f"`--workers {workers}`", f"{time.perf_counter() - start:.0f}")


if __name__ == "__main__":
    parts = {"python": lambda: interfaces(False), "compiled": lambda: interfaces(True), "compare": on_two_cores}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        with open("bare.yml", "w") as config:
            config.write("default: {policy: MlpPolicy}")
        for name in sys.argv[1:] or parts:
            parts[name]()
