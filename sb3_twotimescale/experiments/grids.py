"""Merge the settings of a study's layers, and expand their grid."""

import itertools
import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from sb3_twotimescale.experiments.parsing import check_unique, to_dict, to_list
from sb3_twotimescale.schedules import STEP_SIZES

MAX_RUNS = 100_000


def expand_grid(
    base_settings: dict[str, Any], layers: list[dict[str, Any]], max_points: int
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each point of the grid together with the merged settings at that point.

    :param base_settings: the settings that the layers override
    :param layers: mappings with optional ``settings`` and ``grid`` keys, in order of increasing precedence
    :param max_points: the largest grid size that keeps the study within ``MAX_RUNS``
    """
    settings = deepcopy(base_settings)
    grid: dict[str, list[object]] = {}
    for layer in layers:
        for key, value in to_dict("settings", layer.get("settings")).items():
            _assign_setting(settings, key, value)
            # A setting removes the axes of earlier layers for the same key and for its fields.
            grid = {axis: values for axis, values in grid.items() if not f"{axis}.".startswith(f"{key}.")}
        for key, values in to_dict("grid", layer.get("grid")).items():
            grid[key] = to_list(values)
            check_unique(f"grid: {key}", grid[key])

    if math.prod(map(len, grid.values())) > max_points:
        raise ValueError(f"the study has more than {MAX_RUNS:,} runs")
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        point_settings = deepcopy(settings)
        for key in sorted(point, key=lambda key: key.count(".")):
            _assign_setting(point_settings, key, point[key])
        yield point, point_settings


def _assign_setting(settings: dict[str, Any], key: str, value: object) -> None:
    """Set a key such as ``gamma`` or ``tau.scale``. A ``*_kwargs`` mapping is merged; any other value is replaced."""
    name, _, field_path = key.partition(".")
    if not field_path and name.endswith("_kwargs") and isinstance(value, dict):
        settings[name] = to_dict(name, settings.get(name))
        for inner_key, inner_value in value.items():
            _assign_setting(settings[name], inner_key, inner_value)
    elif not field_path:
        for existing_key in list(settings):
            if existing_key.startswith(f"{key}."):
                del settings[existing_key]
        settings[key] = deepcopy(value)
    elif name in STEP_SIZES and name not in settings:
        settings[key] = value  # a field of the class's default power law, which the worker resolves
    elif isinstance(settings.setdefault(name, {}), dict):
        _assign_setting(settings[name], field_path, value)
    else:
        raise ValueError(f"cannot set `{key}`: {name}={settings[name]!r} has no fields")
