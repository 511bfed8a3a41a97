"""The report's table of the specified and the resolved settings of each arm."""

from collections.abc import Iterator
from typing import Any

from sb3_twotimescale.experiments.parsing import format_value
from sb3_twotimescale.experiments.results import ArmResult, EnvResult

SETTINGS_HEADER = ("Arm", "Environments", "Settings")
#: The keys of a model's config that appear elsewhere in the table, or that do not affect training.
_OMITTED_KEYS = ("algo", "env", "seed", "verbose", "tensorboard_log")


def make_settings_rows(results: list[EnvResult]) -> list[tuple[str, str, tuple[str, str]]]:
    """Return the rows ``(arm, envs, (specified settings, other settings))``. Envs with equal settings share a row."""
    envs_by_row: dict[tuple[str, tuple[str, str]], list[str]] = {}
    for result in results:
        grid_results: dict[str, list[ArmResult]] = {}
        for arm in result.arms:
            grid_results.setdefault(arm.cell.arm, []).append(arm)
        for arm_name, arms in grid_results.items():
            settings = _describe_settings(arms)
            envs_by_row.setdefault((arm_name, settings), []).append(result.env)
    return [(arm_name, ", ".join(env_ids), settings) for (arm_name, settings), env_ids in envs_by_row.items()]


def _describe_settings(arms: list[ArmResult]) -> tuple[str, str]:
    """Format the specified and the other settings of one arm on one env. ``arms`` has one result per grid point."""
    run = arms[0].cell.runs[0]
    specified = _collect_values([{"algo": run.algo, **arm.cell.runs[0].settings} for arm in arms])
    resolved = _collect_values([record.config for arm in arms for record in arm.records])
    others = {}
    for key, values in resolved.items():
        is_specified = any(f"{key}.".startswith(f"{name}.") for name in specified)
        if not is_specified and key not in _OMITTED_KEYS:
            others[key] = values
    others["eval_episodes"] = [str(run.eval_episodes)]
    others["eval_deterministic"] = [str(run.eval_deterministic)]
    return _format_settings(specified), _format_settings(others)


def _collect_values(configs: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Return the distinct formatted values of each setting in ``configs``."""
    values_by_key: dict[str, list[str]] = {}
    for config in configs:
        for key, value in _flatten_settings(config):
            values_by_key.setdefault(key, []).append(format_value(value))
    return {key: list(dict.fromkeys(values)) for key, values in values_by_key.items()}


def _format_settings(values_by_key: dict[str, list[str]]) -> str:
    entries = []
    for key, values in values_by_key.items():
        if len(values) == 1:
            entries.append(f"{key}={values[0]}")
        else:
            entries.append(f"{key} ∈ {{{', '.join(values)}}}")
    return "; ".join(entries)


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
