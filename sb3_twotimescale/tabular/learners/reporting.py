"""History rows, log entries and callbacks. SB3 imports torch, so it is imported only if a callback is given."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.type_aliases import MaybeCallback

TIMESCALE_KEYS = ("slow_step", "fast_step", "step_ratio", "slow_norm", "fast_norm", "projection_rate")


class NullCallback:
    """Replaces an empty ``CallbackList``: every method does nothing and returns True."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *arguments: True


def init_callback(callback: "MaybeCallback", agent: Any) -> "BaseCallback | NullCallback":
    """Convert ``None``, a callback, a function or a list of them to one callback whose model is ``agent``."""
    if callback is None:
        return NullCallback()
    from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

    items = list(callback) if isinstance(callback, list | tuple) else [callback]
    callback_list = CallbackList([item if isinstance(item, BaseCallback) else ConvertCallback(item) for item in items])
    callback_list.init_callback(agent)
    return callback_list


def compute_timescale_metrics(status: np.ndarray, slow_norm: float, fast_norm: float) -> dict[str, float]:
    """Return the entries of a history row that all learners have, under ``TIMESCALE_KEYS``."""
    alpha = float(status["alpha"][0])
    beta = float(status["beta"][0])
    return {
        "slow_step": alpha,
        "fast_step": beta,
        "step_ratio": alpha / beta if beta else np.nan,
        "slow_norm": slow_norm,
        "fast_norm": fast_norm,
        "projection_rate": float(status["n_projected"][0]) / float(status["n"][0]),
    }


def get_log_entries(row: dict[str, float]) -> dict[str, float]:
    """Return the entries of a history ``row`` that are not NaN, under the logger's keys."""
    log_keys = {key: f"timescale/{key}" for key in TIMESCALE_KEYS}
    log_keys["steps"] = "train/n_updates"
    return {log_keys.get(key, f"train/{key}"): value for key, value in row.items() if not np.isnan(value)}


def format_row(row: dict[str, float]) -> str:
    """Format a history ``row`` as one line of verbose output."""
    entries = []
    for key, value in row.items():
        if key == "steps" or key in TIMESCALE_KEYS or np.isnan(value):
            continue
        label = f"exact {key}" if key in ("gain", "value") else key.replace("_", " ")
        entries.append(f"{label} {value:.6g}")
    return f"{row['steps']:>13,} steps: {', '.join(entries)}"
