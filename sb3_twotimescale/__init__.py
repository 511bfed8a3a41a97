"""Two-timescale reinforcement learning for Stable-Baselines3.

Names are imported on first use, so the command line and the tabular module never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from sb3_twotimescale.a2c import TwoTimescaleA2C as TwoTimescaleA2C
    from sb3_twotimescale.atari import make_atari_env as make_atari_env
    from sb3_twotimescale.callbacks.checkpoint import ResumableCheckpoint as ResumableCheckpoint
    from sb3_twotimescale.callbacks.wandb import WandbCallback as WandbCallback
    from sb3_twotimescale.checks import DivergenceError as DivergenceError
    from sb3_twotimescale.compiled import CompilableEnv as CompilableEnv
    from sb3_twotimescale.compiled import make_compiled_env as make_compiled_env
    from sb3_twotimescale.core.evaluation import EvalCallback as EvalCallback
    from sb3_twotimescale.core.evaluation import evaluate_policy as evaluate_policy
    from sb3_twotimescale.dqn import TwoTimescaleDQN as TwoTimescaleDQN
    from sb3_twotimescale.engines.losses import Loss as Loss
    from sb3_twotimescale.ppo import TwoTimescalePPO as TwoTimescalePPO
    from sb3_twotimescale.qrdqn import TwoTimescaleQRDQN as TwoTimescaleQRDQN
    from sb3_twotimescale.sac import TwoTimescaleSAC as TwoTimescaleSAC
    from sb3_twotimescale.schedules import PowerLaw as PowerLaw
    from sb3_twotimescale.schedules import check_step_sizes as check_step_sizes
    from sb3_twotimescale.td import TwoTimescaleTD as TwoTimescaleTD
    from sb3_twotimescale.td3 import TwoTimescaleTD3 as TwoTimescaleTD3

_HOMES = {
    "CompilableEnv": "compiled",
    "DivergenceError": "checks",
    "EvalCallback": "core.evaluation",
    "Loss": "engines.losses",
    "PowerLaw": "schedules",
    "ResumableCheckpoint": "callbacks.checkpoint",
    "TwoTimescaleA2C": "a2c",
    "TwoTimescaleDQN": "dqn",
    "TwoTimescalePPO": "ppo",
    "TwoTimescaleQRDQN": "qrdqn",
    "TwoTimescaleSAC": "sac",
    "TwoTimescaleTD": "td",
    "TwoTimescaleTD3": "td3",
    "WandbCallback": "callbacks.wandb",
    "check_step_sizes": "schedules",
    "evaluate_policy": "core.evaluation",
    "make_atari_env": "atari",
    "make_compiled_env": "compiled",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
