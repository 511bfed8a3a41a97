"""The CPU time until our defaults reach the zoo's scores, from the results of two studies.

sb3-twotimescale compare defaults --out results/defaults
sb3-twotimescale compare stock --out results/stock
python benchmarks/time_to_score.py results/defaults results/stock docs/img/time_to_score.png
"""

import csv
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import trim_mean
from timing import print_header, print_row

# Our arm, the zoo's arm, and the score that the zoo publishes or that we aim at.
CASES = [
    ("CartPole-v1", "DQN", "zoo DQN", 490),
    ("Acrobot-v1", "DQN", "zoo DQN", -80),
    ("MountainCar-v0", "DQN", "zoo DQN", -110),
    ("LunarLander-v3", "DQN", "zoo DQN", 155),
]


def read_curves(*folders: Path) -> dict:
    """For each env and arm, an array (runs, evaluations, 2) of CPU seconds and mean returns."""
    curves = defaultdict(list)
    for folder in folders:
        with (folder / "runs.csv").open(encoding="utf-8-sig") as file:
            for run in (run for run in csv.DictReader(file) if run["status"] == "finished"):
                record = json.loads((folder / "runs" / f"{run['run']}.json").read_bytes())["record"]
                per_step = record["cpu_seconds"] / record["steps"]
                curves[run["env"], run["arm"]].append(
                    [(e["step"] * per_step, np.mean(e["returns"])) for e in record["evaluations"]]
                )
    return {key: np.array(runs) for key, runs in curves.items()}


def time_to(score: float, runs: np.ndarray) -> float:
    """The median over all runs; infinite if half of them never get there."""
    return float(np.median(np.where(runs[..., 1] >= score, runs[..., 0], np.inf).min(axis=1)))


def main(ours: str, stock: str, picture: str) -> None:
    curves = read_curves(Path(ours), Path(stock))
    print_header("Env", "Score", "Ours, to the score", "The zoo's, to the score", "The zoo's whole run")
    for env, arm, rival, score in CASES:
        own, other = (time_to(score, curves[env, name]) for name in (arm, rival))
        whole = np.median(curves[env, rival][:, -1, 0])
        seconds = [f"{x:.1f} s" if np.isfinite(x) else "not reached" for x in (own, other, whole)]
        print_row(env, score, *seconds)

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (env, arm, rival, _) in zip(figure.subplots(1, 4), CASES, strict=True):
        for name, label in [(arm, "TwoTimescaleDQN, defaults"), (rival, "SB3's DQN, the zoo's settings")]:
            runs = curves[env, name]
            axes.plot(np.median(runs[..., 0], axis=0), trim_mean(runs[..., 1], 0.25, axis=0), ".-", label=label)
        axes.set(title=env, xscale="log", xlabel="CPU seconds")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("evaluation return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(picture, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
