"""The ``sb3-twotimescale`` command. Subcommands import their dependencies lazily, so that ``--help`` is fast."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from sb3_twotimescale import __version__
from sb3_twotimescale.zoo import CLASS_NAMES

# The zoo parses these flags. It takes seconds to import, so the help for the common ones is duplicated here.
ZOO_FLAGS = f"""\
  --algo ALGO          {", ".join(CLASS_NAMES)}, or one of the zoo's
  --env ENV            a Gymnasium id
  -n N                 the number of env steps
  -f DIR               the log directory (default: logs)
  --seed SEED          the random seed
  --gym-packages MOD   modules that register your envs; they may be in the current directory
"""
TRAIN_FLAGS = """\
  -conf FILE           a config to use instead of the bundled one
  -params KEY:VALUE    settings, as Python: gamma:0.98 "tau:dict(scale=0.02, power=0.9, offset=2e4)"
  --trained-agent ZIP  continue from a saved agent
  --eval-freq N        evaluate every N steps; -1 for never
  --track              log to Weights & Biases
  -optimize            search for settings with Optuna, for --n-trials trials
"""
PLAYBACK_FLAGS = """\
  --load-best          load the best evaluated agent instead of the last
  --no-render          disable rendering
"""
ZOO_COMMANDS = {
    "train": ("train or tune an agent with RL Baselines3 Zoo", TRAIN_FLAGS),
    "enjoy": ("watch an agent that `train` saved", PLAYBACK_FLAGS),
    "record-video": ("record a video of an agent that `train` saved", PLAYBACK_FLAGS),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not support a label
    try:
        if argv and argv[0] in ZOO_COMMANDS and not {"-h", "--help"}.intersection(argv):
            zoo_argv = ["--help" if argument == "--help-all" else argument for argument in argv[1:]]
            return _run_zoo(argv[0], zoo_argv)
        arguments = vars(_build_parser().parse_args(argv))
        handler = arguments.pop("handler")
        return handler(**arguments)
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("SB3_TWOTIMESCALE_TRACEBACK"):
            raise
        print(f"sb3-twotimescale: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("sb3-twotimescale: interrupted", file=sys.stderr)
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-twotimescale", description="Two-timescale RL for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (summary, flags) in ZOO_COMMANDS.items():
        subparsers.add_parser(
            name,
            help=summary,
            usage="%(prog)s --algo ALGO --env ENV [the zoo's flags]",
            description=f"{summary}\n\n{ZOO_FLAGS}{flags}  --help-all           load the zoo and list all of its flags",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    summary = "compare algorithms over envs, settings and seeds"
    _add_compare_arguments(
        subparsers.add_parser("compare", help=summary, description=summary, argument_default=argparse.SUPPRESS)
    )
    summary = "learn a finite MDP with a tabular learner, and compare with the exact solution"
    _add_tabular_arguments(subparsers.add_parser("tabular", help=summary, description=summary))
    return parser


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler=_run_compare)
    parser.add_argument("study", nargs="?", default=None, help="a study file, or the name of a bundled study")
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory; its stored runs are reused")
    list_kwargs: dict[str, Any] = {"nargs": "+", "action": "extend"}

    group = parser.add_argument_group("study options (these override the study file)")
    group.add_argument("--algos", "--algo", **list_kwargs, metavar="ALGO", help="zoo names, such as tt_dqn dqn qrdqn")
    group.add_argument("--envs", "--env", **list_kwargs, metavar="ENV", help="Gymnasium ids")
    group.add_argument("-n", "--steps", metavar="N", help="env steps for each run")
    group.add_argument("--seeds", metavar="N", help="the number of seeds, starting at 0 (default: 5)")
    group.add_argument("--seed-list", dest="seeds", nargs="+", metavar="SEED", help="an explicit list of seeds")
    group.add_argument(
        "--set", dest="settings", **list_kwargs, metavar="KEY=VALUE", help="settings, such as gamma=0.98 n_envs=8"
    )
    group.add_argument("--grid", **list_kwargs, metavar="KEY=A,B", help="settings to vary, such as tau.scale=1e-3,1e-2")
    group.add_argument("--zoo", action="store_true", help="start from each algorithm's zoo config")
    group.add_argument("--eval-episodes", metavar="N", help="episodes in an evaluation (default: 20)")
    group.add_argument("--eval-every", metavar="N", help="also evaluate every N steps")
    group.add_argument("--window", metavar="N", help="steps in the moving average (default: a tenth of the run)")
    group.add_argument("--baseline", metavar="ARM", help="the reference arm (default: the first stock algorithm)")

    group = parser.add_argument_group("execution options")
    group.add_argument("-j", "--workers", metavar="N", help="the maximum concurrent runs (default: one per core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask scheduler")
    group.add_argument("--wandb", metavar="PROJECT", help="upload each run and a summary to Weights & Biases")
    group.add_argument("--figures", **list_kwargs, choices=("png", "pdf"), help="figure formats in addition to SVG")
    group.add_argument("--keep-models", action="store_true", help="save each trained model in the output directory")
    group.add_argument("--report-only", action="store_true", help="skip training, and report on the stored runs")
    group.add_argument(
        "--gym-packages", "--import", **list_kwargs, metavar="MODULE", help="modules that register envs or algorithms"
    )


def _add_tabular_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(handler=_run_tabular)
    parser.add_argument("problem", help="the problem to learn, such as taxicab, Taxi-v4 or problem.npz")
    parser.add_argument(
        "--method",
        help="for the long-run average: exploring (default), natural, gradient or tadic; "
        "for a discounted total: q-learning (default with episodes or --gamma), td or bilevel",
    )
    parser.add_argument("--gamma", default=argparse.SUPPRESS, help="the discount factor, if used (default: 0.99)")
    parser.add_argument("-n", "--steps", default=10_000_000, metavar="N", help="the number of steps (default: 1e7)")
    parser.add_argument("--seed", default=0, help="the random seed (default: 0)")
    parser.add_argument("--plot", metavar="PATH", help="the path of the learning curve (default: PROBLEM-METHOD.png)")


def _run_zoo(command: str, argv: list[str]) -> int:
    from sb3_twotimescale.zoo.commands import run_command

    parser = argparse.ArgumentParser(f"sb3-twotimescale {command}", add_help=False)
    parser.add_argument("--gym-packages", nargs="+", action="extend", default=[], metavar="MODULE")
    arguments, other_argv = parser.parse_known_args(argv)
    _import_user_modules(arguments.gym_packages)
    run_command(command, other_argv if command == "record-video" else argv)  # the zoo's record_video lacks the flag
    return 0


def _import_user_modules(module_names: Sequence[str]) -> None:
    """Import ``module_names``, and make the current directory importable, as ``python -m`` does."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # worker processes inherit `sys.path`
    for module_name in module_names:
        try:
            import_module(module_name)
        except ImportError as error:
            raise ValueError(f"--gym-packages {module_name}: {error}") from None
        except SystemExit as error:
            raise ValueError(f"--gym-packages {module_name}: the import raised {error!r}") from None


def _run_compare(gym_packages: Sequence[str] = (), **arguments: Any) -> int:
    from sb3_twotimescale.experiments import compare
    from sb3_twotimescale.experiments.tables import print_summary

    if gym_packages:
        _import_user_modules(gym_packages)
    if "settings" in arguments:
        arguments["settings"] = _parse_assignments("--set", arguments["settings"], as_list=False)
    if "grid" in arguments:
        arguments["grid"] = _parse_assignments("--grid", arguments["grid"], as_list=True)
    result = compare(**arguments)
    print_summary(result.summary, result.aggregate)
    print(f"Report: {result.report}")
    if result.failed:
        error_directory = result.report.parent / "errors"
        print(f"{len(result.failed)} runs failed; see {error_directory}. Rerun to retry them.", file=sys.stderr)
        return 1
    return 0


def _parse_assignments(option: str, assignments: list[str], *, as_list: bool) -> dict[str, object]:
    """Parse ``KEY=VALUE`` arguments, whose values are YAML.

    :param option: the flag, for error messages
    :param as_list: whether each value is a comma-separated list
    """
    from sb3_twotimescale.experiments.parsing import add_error_prefix, parse_yaml

    values = {}
    for assignment in assignments:
        with add_error_prefix(f"{option} {assignment}"):
            key, separator, value = assignment.partition("=")
            if not separator:
                raise ValueError("expected KEY=VALUE")
            if key in values:
                raise ValueError(f"duplicate key `{key}`")
            values[key] = parse_yaml(f"[{value}]" if as_list else value)
    return values


def _run_tabular(problem: str, steps: str | int, seed: str | int, **options: Any) -> int:
    from sb3_twotimescale.checks import integer
    from sb3_twotimescale.tabular.command import run

    run(problem, steps=integer("steps", steps, 1), seed=integer("seed", seed, 0), **options)
    return 0
