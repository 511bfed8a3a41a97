"""Load a study, and expand its arms, envs, grids and seeds into runs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from sb3_twotimescale.checks import choice, flag, integer, number, refuse_unknown
from sb3_twotimescale.experiments.custom_arms import (
    get_policy_parameters,
    is_fixed_policy,
    replace_code_with_names,
    resolve_algorithm,
)
from sb3_twotimescale.experiments.grids import MAX_RUNS, expand_grid
from sb3_twotimescale.experiments.parsing import (
    add_error_prefix,
    check_unique,
    format_value,
    read_yaml,
    to_dict,
    to_json_value,
    to_list,
)
from sb3_twotimescale.experiments.runs import ArmCode, Run
from sb3_twotimescale.experiments.zoo_entries import get_default_config_path, read_zoo_entry
from sb3_twotimescale.zoo import CLASS_NAMES, CONFIGS

#: The keys that are valid in each layer. In order of increasing precedence, the layers are the study, an env, an arm,
#: an env of an arm, and the overrides.
LAYER_KEYS = ("steps", "settings", "grid", "zoo", "eval_episodes", "eval_every", "eval_deterministic")
STUDY_KEYS = (*LAYER_KEYS, "title", "algos", "arms", "envs", "seeds", "baseline", "window", "band")
ENV_KEYS = (*LAYER_KEYS, "target", "window", "score_range")
ARM_KEYS = (*LAYER_KEYS, "algo", "envs")
BANDS = ("interval", "std", "half_std")
STEP_SIZE_SYMBOLS = {
    name + field: symbol + suffix
    for name, symbol in {"learning_rate": "β", "tau": "α", "actor_learning_rate": "α"}.items()
    for field, suffix in {"": "", ".scale": "₀", ".power": " power", ".offset": " offset"}.items()
}


@dataclass(frozen=True)
class Cell:
    """The runs of one arm on one env at one grid point. They differ only in their seed.

    :param point: the value of each grid key
    """

    arm: str
    env: str
    point: dict[str, Any]
    runs: list[Run]

    @property
    def label(self) -> str:
        """The arm's name followed by the grid point."""
        assignments = [f"{key}={format_value(value)}" for key, value in self.point.items()]
        return ", ".join([self.arm, *assignments])

    @property
    def title(self) -> str:
        """The label for the report, with the papers' symbols for the step sizes of the ``tt_`` algorithms."""
        symbols = STEP_SIZE_SYMBOLS if self.runs[0].algo in CLASS_NAMES else {}
        assignments = [f"{symbols.get(key, key)} = {format_value(value)}" for key, value in self.point.items()]
        return ", ".join([self.arm, *assignments])


@dataclass(frozen=True)
class Study:
    """The runs of a study and the options of its report.

    :param source: the path of the study file, or ``"study"``; the prefix of error messages
    :param baseline: the arm that the other arms are compared with
    :param band: the statistic that the shaded area around a curve shows; one of ``BANDS``
    :param windows: the number of steps in the curves' moving average, for each env that specifies it
    :param targets: the target score, for each env that specifies it
    :param score_ranges: the scores that are normalized to 0 and 1, for each env that specifies them
    """

    source: str
    title: str
    cells: list[Cell]
    baseline: str | None
    band: str
    windows: dict[str, int]
    targets: dict[str, float]
    score_ranges: dict[str, tuple[float, float]]

    @property
    def runs(self) -> list[Run]:
        """The distinct runs, ordered by seed, so that an interrupted study has results for every arm."""
        runs_by_seed = zip(*(cell.runs for cell in self.cells), strict=True)
        runs_by_name = {run.name: run for runs in runs_by_seed for run in runs}
        return list(runs_by_name.values())


def load_study(source: str | os.PathLike[str] | Mapping[str, Any] | None, **overrides: object) -> Study:
    """Load a study, and validate everything that does not require a model.

    :param source: the path of a study file, the name of a bundled study, or a mapping with the same keys
    :param overrides: study keys that take precedence over ``source``
    """
    path = None if source is None or isinstance(source, Mapping) else _find_study_file(Path(source))
    source_name = str(path or "study")
    with add_error_prefix(source_name):
        content = read_yaml(path) if path else to_json_value(replace_code_with_names(source))
        source_layer = _parse_layer("study", content, STUDY_KEYS)
        parsed_overrides = _parse_layer("study", to_json_value(replace_code_with_names(overrides)), STUDY_KEYS)
        if "algos" in parsed_overrides or "arms" in parsed_overrides:
            for key in ("algos", "arms", "baseline"):
                source_layer.pop(key, None)
        study_layer = source_layer | {key: value for key, value in parsed_overrides.items() if key not in LAYER_KEYS}
        override_layer = {key: value for key, value in parsed_overrides.items() if key in LAYER_KEYS}

        env_layers = _parse_envs(source_layer.get("envs"), ENV_KEYS)
        if "envs" in parsed_overrides:
            env_overrides = _parse_envs(parsed_overrides["envs"], ENV_KEYS)
            env_layers = {env_id: env_layers.get(env_id, {}) | layer for env_id, layer in env_overrides.items()}
        if not env_layers:
            raise ValueError("`envs` must name at least one environment")

        base_directory = path.parent if path else Path()
        cells = _make_cells(study_layer, env_layers, override_layer, base_directory, "envs" in parsed_overrides)
        default_title = path.stem if path else "Comparison"
        return Study(
            source=source_name,
            title=str(study_layer.get("title") or default_title),
            cells=cells,
            baseline=_parse_baseline(study_layer.get("baseline"), cells),
            band=choice("band", study_layer.get("band", "interval"), BANDS),
            windows=_parse_windows(study_layer, env_layers),
            targets={
                env_id: number("target", layer["target"]) for env_id, layer in env_layers.items() if "target" in layer
            },
            score_ranges={
                env_id: _parse_score_range(layer["score_range"])
                for env_id, layer in env_layers.items()
                if "score_range" in layer
            },
        )


def _find_study_file(path: Path) -> Path:
    bundled_paths = {study_path.stem: study_path for study_path in (CONFIGS / "studies").glob("*.yml")}
    if not path.is_file() and str(path) in bundled_paths:
        return bundled_paths[str(path)]
    if not path.exists():
        hint = f" The bundled studies are {', '.join(sorted(bundled_paths))}." if bundled_paths else ""
        raise FileNotFoundError(f"There is no study file {path}.{hint}")
    return path


def _parse_layer(name: str, value: object, valid_keys: tuple[str, ...]) -> dict[str, Any]:
    layer = to_dict(name, value)
    refuse_unknown(layer, valid_keys, "key")
    return layer


def _parse_envs(value: object, valid_keys: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Return the layer of each env id. ``value`` is one id, a list or a mapping."""
    if value is None:
        return {}
    entries: list[tuple[object, object]] = []
    for item in to_list(value):
        if isinstance(item, dict):
            entries.extend(item.items())
        else:
            entries.append((item, None))

    env_layers = {}
    for env_id, layer in entries:
        with add_error_prefix(f"envs: {env_id}"):
            if not isinstance(env_id, str) or ":" in env_id:
                raise ValueError("expected an id such as CartPole-v1. To import custom envs, pass --gym-packages.")
            if env_id in env_layers:
                raise ValueError("duplicate env id")
            env_layers[env_id] = _parse_layer(env_id, layer, valid_keys)
    return env_layers


def _parse_arms(study_layer: dict[str, Any]) -> dict[str, object]:
    """Return the unvalidated layer of each arm under ``algos`` and ``arms``, by arm name."""
    arms: dict[str, object] = {}
    if study_layer.get("algos"):
        algos = to_list(study_layer["algos"])
        check_unique("algos", algos)
        arms = {str(algo): {"algo": algo} for algo in algos}
    named_arms = to_dict("arms", study_layer.get("arms"))
    if not arms and not named_arms:
        raise ValueError("`algos` or `arms` is required")
    check_unique("algos` or `arms", [*arms, *named_arms])
    for name, arm in named_arms.items():
        arms[name] = {"algo": arm} if isinstance(arm, str) else arm
    return arms


def _parse_baseline(value: object, cells: list[Cell]) -> str | None:
    if value is None:
        return None
    valid_names = {name for cell in cells for name in (cell.arm, cell.label)}
    refuse_unknown([str(value)], valid_names, "`baseline` arm")
    return str(value)


def _parse_windows(study_layer: dict[str, Any], env_layers: dict[str, dict[str, Any]]) -> dict[str, int]:
    windows = {}
    for env_id, env_layer in env_layers.items():
        window = env_layer.get("window", study_layer.get("window"))
        if window is not None:
            windows[env_id] = integer("window", window, 1)
    return windows


def _parse_score_range(value: object) -> tuple[float, float]:
    scores = [number("score_range", score) for score in to_list(value)]
    if len(scores) != 2 or scores[0] >= scores[1]:
        raise ValueError(f"`score_range` must be a low and a high score, such as [0, 500], not {value!r}")
    return scores[0], scores[1]


def _parse_seeds(value: object) -> list[int]:
    if not isinstance(value, list):
        seed_count = integer("seeds", value, 1, MAX_RUNS)
        return list(range(seed_count))
    seeds = [integer("seeds", seed, 0, 2**32 - 1) for seed in value]
    check_unique("seeds", seeds)
    return seeds


def _make_cells(
    study_layer: dict[str, Any],
    env_layers: dict[str, dict[str, Any]],
    override_layer: dict[str, Any],
    base_directory: Path,
    are_envs_overridden: bool,
) -> list[Cell]:
    """Return a cell for each arm, each of its envs and each grid point, ordered by env.

    :param base_directory: the directory that the paths of zoo configs are relative to
    :param are_envs_overridden: whether the caller selected the envs. If so, an arm may also list other envs.
    """
    seeds = _parse_seeds(study_layer.get("seeds", 5))
    read_cached_entry = cache(read_zoo_entry)
    cells: list[Cell] = []
    for arm_name, arm in _parse_arms(study_layer).items():
        with add_error_prefix(f"arm `{arm_name}`"):
            arm_layer = _parse_layer(arm_name, arm, ARM_KEYS)
            algo, code = resolve_algorithm(arm_layer.get("algo", arm_name))
            arm_env_layers = _parse_envs(arm_layer.get("envs"), LAYER_KEYS) or {env_id: {} for env_id in env_layers}
            if not are_envs_overridden:
                refuse_unknown(arm_env_layers, env_layers, "env")

        for env_id, env_layer in env_layers.items():
            if env_id not in arm_env_layers:
                continue
            with add_error_prefix(f"arm `{arm_name}` on {env_id}"):
                layers = [
                    _filter_shared_layer(study_layer, code),
                    _filter_shared_layer(env_layer, code),
                    arm_layer,
                    arm_env_layers[env_id],
                    _filter_shared_layer(override_layer, code),
                ]
                merged_layer = {key: value for layer in layers for key, value in layer.items()}
                config_path = _resolve_zoo_config(merged_layer.get("zoo"), algo, code, base_directory)
                zoo_settings, zoo_steps = read_cached_entry(config_path, env_id) if config_path else ({}, None)
                run_options = _parse_run_options(merged_layer, code, zoo_steps)
                max_points = MAX_RUNS // len(seeds) - len(cells)
                for point, settings in expand_grid(zoo_settings, layers, max_points):
                    runs = [Run(algo, env_id, seed, settings=settings, code=code, **run_options) for seed in seeds]
                    cells.append(Cell(arm_name, env_id, point, runs))

    env_ids = list(env_layers)
    if not cells:
        raise ValueError(f"no arm runs on envs={env_ids}")
    for env_id in env_ids:
        labels = [cell.label for cell in cells if cell.env == env_id]
        if labels:
            check_unique("arms", labels)
    return sorted(cells, key=lambda cell: env_ids.index(cell.env))


def _filter_shared_layer(layer: dict[str, Any], code: ArmCode | None) -> dict[str, Any]:
    """Return a layer that all arms share. If ``code`` is a fixed policy, omit the settings that it does not accept."""
    if not is_fixed_policy(code):
        return layer
    accepted_names = {*get_policy_parameters(code), "env_kwargs"}
    filtered_layer = dict(layer)
    for section in ("settings", "grid"):
        entries = to_dict(section, layer.get(section))
        filtered_layer[section] = {
            key: value for key, value in entries.items() if key.partition(".")[0] in accepted_names
        }
    return filtered_layer


def _resolve_zoo_config(value: object, algo: str, code: ArmCode | None, base_directory: Path) -> Path | None:
    """Return the path of the config that the ``zoo`` key selects, or ``None`` if there is none."""
    if is_fixed_policy(code):
        return None
    if isinstance(value, str):
        config_path = base_directory / value
        if not config_path.is_file():
            raise ValueError(f"`zoo` must be true, false or a config file, but there is no file {config_path}")
        return config_path
    if value and code is not None:
        raise ValueError(f"the zoo has no config for `{algo}`. Set `zoo` to false or to a config file for this arm.")
    return get_default_config_path(algo) if flag("zoo", value or False) else None


def _parse_run_options(layer: dict[str, Any], code: ArmCode | None, zoo_steps: object) -> dict[str, Any]:
    """Return the ``steps`` and ``eval_*`` arguments of ``Run``."""
    options = {
        "eval_episodes": integer("eval_episodes", layer.get("eval_episodes", 20), 1),
        "eval_deterministic": flag("eval_deterministic", layer.get("eval_deterministic", True)),
        "steps": 0,
        "eval_every": None,
    }
    if is_fixed_policy(code):
        return options
    steps = zoo_steps if layer.get("steps") in (None, "zoo") else layer["steps"]
    if steps is None:
        raise ValueError("`steps` (-n on the command line) is required unless `zoo` selects a config that has it")
    options["steps"] = integer("steps", steps, 1)
    if layer.get("eval_every") is not None:
        options["eval_every"] = integer("eval_every", layer["eval_every"], 1)
    return options
