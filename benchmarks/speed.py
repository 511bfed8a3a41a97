"""Whole ``learn`` calls beside stock SB3, and beside SBX where it is installed, with equal settings.

python benchmarks/speed.py                      # the headline rows, on one thread
python benchmarks/speed.py --threads default    # the same with each library's own threading
python benchmarks/speed.py features             # other classes, sizes, spaces and calls
python benchmarks/speed.py own                  # a user's callback and loss, and the running statistics
python benchmarks/speed.py options              # action masks and priorities
python benchmarks/speed.py wide --threads default    # a wide update on one and two threads
python benchmarks/speed.py start                # the first call, with an empty and a filled kernel cache
"""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

from machine import AVX2_ONLY, use_one_core

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "table", nargs="?", default="headline", choices=["headline", "features", "own", "options", "wide", "start"]
)
parser.add_argument("--threads", default="1", choices=["1", "default"])
parser.add_argument("--seconds", type=float, default=0.7, help="of each timed call")
parser.add_argument("--only", default="", help="time only the rows whose name has this text")
parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2 on a CPU that has more")
arguments = parser.parse_args()
if arguments.avx2:
    os.environ.update(AVX2_ONLY)
if arguments.threads == "1":
    use_one_core()

import options  # noqa: E402
from own_code import own_code  # noqa: E402
from rows import FEATURES, HEADLINE, Row, calls  # noqa: E402
from timing import learning, print_header, print_row, rates, stepping  # noqa: E402

FIRST_CALL = """
import sys, time, torch, stable_baselines3, sb3_twotimescale
kind = getattr(sb3_twotimescale, sys.argv[1])
stable_baselines3.A2C("MlpPolicy", "CartPole-v1")  # torch imports much for its first optimiser, whoever makes it
start = time.perf_counter()
kind("MlpPolicy", "CartPole-v1").learn(200).predict([0, 0, 0, 0])
print(f"{time.perf_counter() - start:.2f}")
"""


def time_row(row: Row, with_peers: bool) -> None:
    models = {"fused": row.ours("fused") if row.fusable else None, "torch": row.ours("torch"), "SB3": row.stock()}
    if with_peers and row.sbx and find_spec("sbx"):
        models["SBX"] = row.sbx_model()
    rivals = {name: learning(model, callback=row.callback()) for name, model in models.items() if model}
    if with_peers:
        rivals["env"] = stepping(row.make_env())
    rate = rates(rivals, row.warm_up, arguments.seconds, rounds=5 if with_peers else 3)

    def cell(name: str, base: str | None = None, form: str = ",.0f") -> str:
        return format(rate[name] / rate.get(base, 1), form) if name in rate and base in (None, *rate) else ""

    cells = [cell("fused"), cell("torch"), cell("SB3"), cell("fused", "SB3", ".1f"), cell("torch", "SB3", ".2f")]
    peers = [cell("SBX"), cell("fused", "SBX", ".1f"), cell("fused", "env", ".0%")]
    print_row(row.name, *cells, *peers * with_peers)


def first_calls() -> None:
    print_header("Seconds to build, learn 200 steps and predict", "empty cache", "filled cache")
    for name in ("TwoTimescaleDQN", "TwoTimescaleA2C"):
        with tempfile.TemporaryDirectory() as cache:
            command, environment = [sys.executable, "-c", FIRST_CALL, name], os.environ | {"NUMBA_CACHE_DIR": cache}
            print_row(name, *(subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)))


if arguments.table == "start":
    first_calls()
    sys.exit()
if arguments.table == "own":
    own_code(arguments.seconds)
    sys.exit()
if arguments.table == "options":
    options.masks(arguments.seconds)
    sys.exit(options.priorities(arguments.seconds))
if arguments.table == "wide":
    sys.exit(options.wide(arguments.seconds))
headline = arguments.table == "headline"
columns = ["Env steps a second", "fused", "torch", "SB3", "fused ÷ SB3", "torch ÷ SB3"]
print_header(*columns, *["SBX", "fused ÷ SBX", "fused ÷ env alone"] * headline)
for each in HEADLINE if headline else FEATURES:
    if arguments.only in each.name:
        time_row(each, with_peers=headline)
if not headline:
    print_header("Microseconds a call", "ours", "SB3", "times as fast")
    with tempfile.TemporaryDirectory() as folder:
        for title, rivals in calls(folder):
            if arguments.only in title:
                ours, stock = rates(rivals, 5, arguments.seconds / 4, rounds=5).values()
                print_row(title, f"{1e6 / ours:,.1f}", f"{1e6 / stock:,.1f}", f"{ours / stock:.1f}")
