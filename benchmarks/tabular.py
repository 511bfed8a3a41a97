"""The measurements in docs/tabular*.md and docs/approximation.md, printed as Markdown tables.

    OMP_NUM_THREADS=1 python benchmarks/tabular.py PART

gaps, slow-mixing, long-runs, episodes, unseen and model-free measure learning, and do not depend on the hardware.
speed, solvers, large and recursion measure time; solvers compares with pymdptoolbox and QuantEcon if installed.
"""

import argparse

import tabular_learners as learners
import tabular_solvers as solvers
from tabular_recursion import run_recursion

BENCHMARKS = {
    "gaps": learners.run_gaps,
    "slow-mixing": learners.run_slow_mixing,
    "long-runs": learners.run_long_runs,
    "episodes": learners.run_episodes,
    "unseen": learners.run_unseen,
    "model-free": learners.run_model_free,
    "speed": learners.run_speed,
    "solvers": solvers.run_solvers,
    "large": solvers.run_large,
    "recursion": run_recursion,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=BENCHMARKS)
    parser.add_argument("--plot", help="the output path of the plot of `gaps`")
    options = parser.parse_args()
    if options.part == "gaps":
        learners.run_gaps(options.plot)
    else:
        BENCHMARKS[options.part]()
