"""SAC's entropy coefficient, in the attributes that SB3 keeps it in."""

import math
from typing import Any

import torch as th

from sb3_twotimescale.checks import number
from sb3_twotimescale.envs.normalization import scales_rewards

FIRST_RELATIVE = 0.3  # the first automatic coefficient, in units of the rewards' mean magnitude
NORMALIZED_REWARD = 0.1  # about that magnitude once a VecNormalize has given the returns a deviation of 1


def read_ent_coef(name: str, value: Any) -> float | str:
    """A number, ``"auto"``, or ``"auto_"`` and a first value."""
    if not (isinstance(value, str) and value.startswith("auto")):
        return number(name, value, 0)
    if value != "auto":
        number(name, value.removeprefix("auto_"), 0, above=True)
    return value


def read_target_entropy(name: str, value: Any) -> float | str:
    return value if isinstance(value, str) and value == "auto" else number(name, value)


def is_learned(model: Any) -> bool:
    return model.ent_coef_optimizer is not None and model.log_ent_coef is not None


def unit(policy: Any) -> th.Tensor | None:
    """That of a learned coefficient; None if it is in the env's own units."""
    layer = getattr(policy, "reward_scale", None)
    return layer.scale if layer is not None and layer.active else None


def _first_value(model: Any) -> float:
    if unit(model.policy) is not None:
        return FIRST_RELATIVE
    if model.ent_coef != "auto":
        return float(model.ent_coef.removeprefix("auto_"))
    stepped_aside = model.scale_values and scales_rewards(model._vec_normalize_env)
    return FIRST_RELATIVE * NORMALIZED_REWARD if stepped_aside else 1.0


def follow_setting(model: Any) -> None:
    """Make the tensors and the optimiser that ``ent_coef`` asks for. A learned coefficient stays as it is."""
    is_fixed = not isinstance(model.ent_coef, str)
    takes_number = is_fixed or (model.ent_coef != "auto" and model.log_ent_coef is None)
    if takes_number and unit(model.policy) is not None:
        model.policy.reward_scale.set_active(False)  # the user's number is in the env's units
    if is_fixed:
        model.log_ent_coef = model.ent_coef_optimizer = None
        model.ent_coef_tensor = th.tensor(model.ent_coef, device=model.device)
    elif model.log_ent_coef is None:
        model.log_ent_coef = th.full((1,), math.log(_first_value(model)), device=model.device, requires_grad=True)
        model.ent_coef_optimizer = th.optim.Adam([model.log_ent_coef], lr=model.lr_schedule(1))
        vars(model).pop("ent_coef_tensor", None)
