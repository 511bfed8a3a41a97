"""Reading the network and settings of a stock SB3 zip from the readable copies that SB3 writes beside its pickles."""

import ast
import base64
import json
import pickletools
import re
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import LinearSchedule

from sb3_twotimescale.engines.scaling import ScalingExtractor
from sb3_twotimescale.storage.archive import DATA, Location, open_archive
from sb3_twotimescale.storage.plain import PICKLE, TYPE, find_class

# These belong to the machine or the run that saved the file, or go with a class that is only there as a pickle.
NOT_TAKEN = """
    seed verbose tensorboard_log policy_kwargs replay_buffer_class replay_buffer_kwargs optimize_memory_usage
    rollout_buffer_class rollout_buffer_kwargs
"""
# The attribute in which `to_stock` lists a VecNormalize's key, mean, deviation and clip for each observation array.
STATISTICS_FIELD = "observation_statistics"
# A given argument also takes the place of the setting that would contradict it.
REPLACES = {"exploration_steps": "exploration_fraction", "tau": "target_update_interval"}


def _read_pickled_setting(name: str, record: dict[str, Any]) -> Any:
    """The value of a ``train_freq`` or of one of SB3's schedules; None for anything else."""
    if name == "train_freq":  # listing a pickle's constants runs nothing
        operations = list(pickletools.genops(base64.b64decode(record[PICKLE])))
        count = next(value for operation, value, _ in operations if operation.name.startswith("BININT"))
        return count, "episode" if any(value == "episode" for _, value, _ in operations) else "step"
    if "LinearSchedule" in record[TYPE] and "end_fraction" in record:
        return LinearSchedule(record["start"], record["end"], record["end_fraction"])
    constant = re.fullmatch(r"ConstantSchedule\(val=([\d.e+-]+)\)", str(record.get("value_schedule")))
    return float(constant[1]) if constant else record.get("val")


def _read_settings(data: dict[str, Any], names: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
    skipped = {*NOT_TAKEN.split(), *given, *(REPLACES[name] for name in REPLACES if name in given)}
    settings = {name: data[name] for name in names if name in data and name not in skipped}
    for name in [name for name, value in settings.items() if isinstance(value, dict)]:
        if (value := _read_pickled_setting(name, settings.pop(name))) is not None:
            settings[name] = value
        else:
            warnings.warn(
                f"The file has `{name}` only as a pickle, so the default is used unless you pass it.", stacklevel=5
            )
    return settings


def _read_option(name: str, value: Any) -> Any:
    """SB3 keeps an option as JSON if it can, and otherwise as its ``str``."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"<class '([\w.]+)\.(\w+)'>", value):
        return find_class(f"{match[1]}:{match[2]}", name)
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        raise ValueError(f"The file has `{name}` only as a pickle. Pass it in `policy_kwargs`.") from None


def _infer_layer_settings(state: dict[str, Any]) -> dict[str, Any]:
    """The settings that give the layers in a state dict. Only a file from ``to_stock`` has any of ours."""
    switches = {name.removesuffix("is_active") for name in state if name.endswith(".is_active")}
    scalers = {prefix for prefix in switches if f"{prefix}count" in state}
    return {
        "scale_observations": any(f"{prefix}scale" not in state for prefix in scalers),
        "scale_values": any(f"{prefix}scale" in state for prefix in scalers),
        "layer_norm": switches != scalers,
        "predict_with": "auto" if "is_active" in state else "fast",
    }


def _read_normalization(data: dict[str, Any], file_name: str) -> dict[str, Any]:
    """The ``VecNormalize`` that ``to_stock`` has frozen into the policy; empty for none."""
    if STATISTICS_FIELD not in data and "PolicyBuilder" in data["policy_class"][TYPE]:
        operations = pickletools.genops(base64.b64decode(data["policy_class"][PICKLE]))
        if any(operation.name == "BINFLOAT" for operation, _, _ in operations):
            raise ValueError(
                f"{file_name} is from `to_stock` of version 0.2, and has VecNormalize's statistics only as a pickle. "
                "Use `load` on the original model's file."
            )
    statistics = {}
    for key, mean, deviation, _ in data.get(STATISTICS_FIELD, ()):
        statistics[key] = moments = RunningMeanStd()
        moments.mean = np.array(mean)
        moments.var = np.square(deviation)
    if not statistics:
        return {}
    options = {"training": False, "norm_reward": False, "epsilon": 0.0, "clip_obs": data[STATISTICS_FIELD][0][3]}
    return options | {"obs_rms": statistics.get(None, statistics)}


class StockFile(NamedTuple):
    arguments: dict[str, Any]  # of our constructor, for the file's policy and settings
    weights: dict[str, Any]
    normalization: dict[str, Any]


def read_stock_file(path: Location, settings: Collection[str], given: dict[str, Any]) -> StockFile:
    """Read a stock model's zip without unpickling.

    :param settings: the names of the settings to read
    :param given: arguments that win over the file's
    """
    with open_archive(path) as archive:
        data, weights = json.loads(archive.text(DATA)), archive.weights()
        own = given.get("policy_kwargs") or {}
        skipped = {TYPE, PICKLE, "optimizer_class", "optimizer_kwargs", "scale_values", *own}
        options = {name: _read_option(name, x) for name, x in data["policy_kwargs"].items() if name not in skipped}
        arguments = _read_settings(data, settings, given)
        is_dict = "Dict" in data["observation_space"][TYPE]
        normalization = _read_normalization(data, archive.name)
    arguments |= {name: x for name, x in _infer_layer_settings(weights["policy"]).items() if name in settings}
    if any(name.endswith("features_extractor.center") for name in weights["policy"]):
        options["features_extractor_class"] = ScalingExtractor
    convolves = any(".cnn." in name for name in weights["policy"])
    arguments["policy"] = "MultiInputPolicy" if is_dict else "CnnPolicy" if convolves else "MlpPolicy"
    modules = [(data.get(name) or {}).get("__module__", "") for name in ("policy_class", "rollout_buffer_class")]
    if "use_masking" in settings and any("maskable" in module for module in modules):
        arguments["use_masking"] = True
    if "n_quantiles" in data:
        options["n_quantiles"] = data["n_quantiles"]
    arguments |= given | {"policy_kwargs": {"net_arch": None} | options | own}
    return StockFile(arguments, weights, normalization)
