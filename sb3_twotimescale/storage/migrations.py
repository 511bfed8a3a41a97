"""Bringing the contents of an older model file to the present format."""

import pickle
from typing import Any

import numpy as np

from sb3_twotimescale.engines.scaling import ScalingExtractor
from sb3_twotimescale.schedules import PowerLaw

# Format 1 kept these as private attributes of the model, each with a leading underscore.
RUN_STATE_1 = """
    n_gradient_steps n_slow_steps n_projections auto_radius radius_warned largest_reward logged_at iteration
    quiet_since warm_at replay_is_foreign n_explored held
"""
METRICS_1 = {
    "TwoTimescaleA2C": ("policy_loss", "value_loss", "entropy_loss"),
    "TwoTimescalePPO": ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction"),
}
# The names in the pickled envs of format 2, as (module, qualified name), and their current equivalents.
COMPILED = "sb3_twotimescale.compiled"
RENAMED_GLOBALS = {
    (f"{COMPILED}.twins", "Twin"): (f"{COMPILED}.gymnasium_ports", "PortedEnv"),
    (f"{COMPILED}.twins", "Twin._draw"): (f"{COMPILED}.gymnasium_ports", "PortedEnv._render_original"),
    (f"{COMPILED}.finite", "ToyTextTwin"): (f"{COMPILED}.finite", "ToyTextPort"),
    (f"{COMPILED}.finite", "ToyTextTwin._draw"): (f"{COMPILED}.finite", "ToyTextPort._render_original"),
}


class MigratingUnpickler(pickle.Unpickler):
    """Resolves the names of classes and functions that have moved since a file was written."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*RENAMED_GLOBALS.get((module, name), (module, name)))


def _steps_per_update_1(data: dict[str, Any]) -> int | None:
    """Format 1 didn't record whether ``train_freq`` was given. A default one goes with its default ``tau``."""
    if "train_freq" not in data or "gradient_steps" not in data:
        return None
    every = 4 if data.get("_default_tau") in (PowerLaw(4e-3, 0.9, 2e6), PowerLaw(1e-2, 0.9, 2e5)) else 1
    n_envs, (count, unit) = data.get("n_envs", 1), data["train_freq"]
    default = ("step", max(every // n_envs, 1), max(n_envs // every, 1))
    return every if (unit.value, count, data["gradient_steps"]) == default else None


def migrate_data(data: dict[str, Any], version: int, algorithm: str) -> dict[str, Any]:
    """A model's attributes, as the present format has them."""
    if version < 2:
        run = {name: data.pop(f"_{name}") for name in RUN_STATE_1.split() if f"_{name}" in data}
        run["metrics"] = dict(zip(METRICS_1.get(algorithm, ("loss",)), data.pop("_figures", ()), strict=False))
        choices = {"given": None, "steps_per_update": _steps_per_update_1(data), "tau": data.pop("_default_tau", None)}
        choices |= {"actor_ratio": data.pop("_actor_ratio", None), "ratio_for_any_rate": True}
        data |= {"_run": run, "_choices": choices, "preset": None, "scale_values": False, "layer_norm": False}
        if "exploration_hold" in data:
            run["held"] = np.pad(run.get("held", np.zeros((0, 2), np.int64)), ((0, 0), (0, 1)))
            data |= {"hold_throughout": True, "cut_returns": False}
        if algorithm in METRICS_1:
            data["joint_clipping"] = False
        else:
            data["predict_with"] = "fast"
    if version < 3 and isinstance(data.get("_run"), dict):
        data["_run"]["confirmed_reward"] = data["_run"].get("largest_reward", 0.0)
    return data


def migrate_checkpoint(sections: dict[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint's sections, as the present format has them."""
    if version < 2:
        for stream in sections["run"]["streams"][:2]:  # one generator chose both actions and samples
            entropy = [stream["seed"], 2, stream["rng"]["state"]["state"]]
            stream["batches"] = np.random.default_rng(entropy).bit_generator.state
    return sections


def default_layout_1(algorithm: str, policy: str, state: dict[str, Any]) -> dict[str, Any]:
    """What format 1 added to the given ``policy_kwargs``, for a file that has them only as a pickle.

    :param policy: the name of the policy's class
    :param state: its state dict
    """
    layout: dict[str, Any] = {}
    has_mlp_defaults = policy in ("DQNPolicy", "QRDQNPolicy", "MultiInputPolicy") and not any(
        ".cnn." in x for x in state
    )
    if algorithm in ("TwoTimescaleDQN", "TwoTimescaleQRDQN") and has_mlp_defaults:
        layout = {"net_arch": [128, 128]} | ({"n_quantiles": 16} if algorithm == "TwoTimescaleQRDQN" else {})
    if any(name.endswith("features_extractor.center") for name in state):
        layout["features_extractor_class"] = ScalingExtractor
    return layout
