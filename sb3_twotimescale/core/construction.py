"""From a constructor's arguments, a preset and the class's defaults to a model's settings."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_twotimescale.checks import integer
from sb3_twotimescale.envs.normalization import scales_rewards
from sb3_twotimescale.policies.layers import (
    InputScaler,
    NormalizedReLU,
    NormalizedReLUForTanh,
    StandardizingCombinedExtractor,
    StandardizingExtractor,
    ValueHead,
    is_real_valued,
)
from sb3_twotimescale.policies.statistics import get_active_layers
from sb3_twotimescale.settings import DEFAULT, read_mapping

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm

STANDARDIZING: dict[type, type] = {
    FlattenExtractor: StandardizingExtractor,
    CombinedExtractor: StandardizingCombinedExtractor,
}
NOT_SETTINGS = ("policy", "env", "device", "stats_window_size", "_init_setup_model")
NO_AIDS = {
    **dict.fromkeys(("scale_observations", "scale_values", "layer_norm", "cut_returns"), False),
    "predict_with": "fast",
    "exploration_hold": 1,
}


@cache
def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def has_images(space: spaces.Space) -> bool:
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return any(is_image_space(part, normalized_image=True) and min(sorted(part.shape)[1:]) >= 36 for part in parts)  # type: ignore[arg-type]


def read_arguments(model: "TwoTimescaleAlgorithm", names: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the user has given to the constructor, whose ``locals()`` are ``names``."""
    declared = parameters(model._library_class()).values()
    absent = {x.name for x in declared if names[x.name] is DEFAULT or names[x.name] is x.default is None}
    given = {x.name: names[x.name] for x in declared if x.name not in absent}
    given["stats_window_size"] = integer("stats_window_size", given["stats_window_size"], 1)
    if "policy_kwargs" in given:
        given["policy_kwargs"] = read_mapping("policy_kwargs", given["policy_kwargs"])
    if given["env"] is not None:
        given["env"] = model._wrap_env(maybe_make_env(given["env"], given["verbose"]), given["verbose"])
    return given


def preset_defaults(kind: Any, preset: Any) -> dict[str, Any]:
    """What a preset makes of the arguments that the user leaves out."""
    if preset is None:
        return {}
    if not isinstance(preset, str) or preset not in kind.PRESETS:
        options = " or ".join(map(repr, kind.PRESETS))
        raise ValueError(f"`preset` must be None or {options} for {kind._library_class().__name__}, not {preset!r}")
    stock = parameters(kind.STOCK_CLASS).values() if preset == "sb3" else ()
    return {x.name: x.default for x in stock if x.default is not x.empty} | kind.PRESETS[preset]


def class_defaults(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The defaults for the env's kind of observations, under those of the preset."""
    images = given["env"] is not None and has_images(given["env"].observation_space)
    defaults = kind.VECTOR_DEFAULTS | (kind.IMAGE_DEFAULTS if images else {})
    known = ("MlpPolicy", "MultiInputPolicy")
    if given["policy"] not in (*known, *map(kind.policy_aliases.get, known)):
        defaults["policy_kwargs"] = {}  # any other policy has a layout of its own
    if given.get("scale_observations") is False:  # who asks for raw inputs gets a plain network
        defaults |= {"scale_values": False, "layer_norm": False, "predict_with": "fast"}
    if "activation_fn" in given.get("policy_kwargs", {}):
        defaults["layer_norm"] = False
    preset = preset_defaults(kind, given.get("preset"))
    if preset:
        defaults |= NO_AIDS
    layout = {} if given.get("preset") == "sb3" else defaults.get("policy_kwargs", {})
    return defaults | preset | {"policy_kwargs": layout | (preset.get("policy_kwargs") or {})}


def add_aids(model: "TwoTimescaleAlgorithm") -> None:
    """Build the aids that are switched on into the policy's class and arguments, where those are the stock ones."""
    space, normalizer, layout = model.observation_space, model._vec_normalize_env, model.policy_kwargs
    extractors = {"MlpPolicy": FlattenExtractor, "CnnPolicy": NatureCNN, "MultiInputPolicy": CombinedExtractor}
    extractor = next((x for name, x in extractors.items() if model.policy_class is model.policy_aliases[name]), None)
    if extractor is None:
        return
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    normalized = normalizer is not None and normalizer.norm_obs
    if model.scale_observations and not normalized and extractor in STANDARDIZING and any(map(is_real_valued, parts)):
        layout.setdefault("features_extractor_class", STANDARDIZING[extractor])
    if model.layer_norm:
        if layout.get("activation_fn", nn.ReLU) not in (nn.ReLU, NormalizedReLU, NormalizedReLUForTanh):
            raise ValueError("`layer_norm` goes with ReLU, so it can't be combined with another `activation_fn`")
        layout["activation_fn"] = model.NORMALIZED_ACTIVATION
    scale_values = model.scale_values and not scales_rewards(normalizer)
    has_own_layers = model.layer_norm or layout.get("features_extractor_class") in STANDARDIZING.values()
    if scale_values or has_own_layers or getattr(model, "predict_with", "fast") != "fast":
        model.policy_class, layout["scale_values"] = model.OWN_POLICY, scale_values
        layout.setdefault("features_extractor_class", extractor)


def get_effective_settings(model: "TwoTimescaleAlgorithm") -> dict[str, Any]:
    """The settings that ``add_aids`` builds in, as the policy has them, and ``policy_kwargs`` without its entries."""
    layers = {"scale_observations": InputScaler, "scale_values": ValueHead, "layer_norm": NormalizedReLU}
    settings: dict[str, Any] = {name: bool(get_active_layers(model.policy, cls)) for name, cls in layers.items()}
    settings["scale_values"] |= model.scale_values and scales_rewards(model._vec_normalize_env)  # SAC still reads it
    added = [*STANDARDIZING.values(), model.NORMALIZED_ACTIVATION]
    settings["policy_kwargs"] = {
        key: value
        for key, value in model.policy_kwargs.items()
        if f"policy_kwargs.{key}" in model._choices.first_settings
        or not (key == "scale_values" or any(value is cls for cls in added))
    }
    return settings
