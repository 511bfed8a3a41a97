"""Integration with RL Baselines3 Zoo. Only ``register`` imports the zoo itself."""

from collections.abc import Mapping
from pathlib import Path

#: Maps the zoo name of each algorithm of this package to its class name.
CLASS_NAMES = {
    "tt_dqn": "TwoTimescaleDQN",
    "tt_a2c": "TwoTimescaleA2C",
    "tt_qrdqn": "TwoTimescaleQRDQN",
    "tt_ppo": "TwoTimescalePPO",
    "tt_sac": "TwoTimescaleSAC",
    "tt_td3": "TwoTimescaleTD3",
}

#: The directory of the bundled configs. It is inside the package in a wheel, and next to it in a source checkout.
CONFIGS = Path(__file__).parents[1] / "zoo_configs"
if not CONFIGS.is_dir():
    CONFIGS = Path(__file__).parents[2] / "zoo_configs"


def uses_default_atari_wrapper(settings: Mapping[str, object]) -> bool:
    """Return whether ``env_wrapper`` is only an ``AtariWrapper`` without arguments, which ``make_atari_env`` covers."""
    wrapper = "stable_baselines3.common.atari_wrappers.AtariWrapper"
    return settings.get("env_wrapper") in (wrapper, [wrapper])


def register() -> None:
    """Add this package's algorithms, configs, power laws, search spaces and Atari env to the zoo.

    Call it before the zoo's ``train()`` or ``enjoy()``, or before creating an ``ExperimentManager``.
    Repeated calls have no effect.
    """
    try:
        from sb3_twotimescale.zoo.hooks import install_hooks
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "rl_zoo3":
            raise
        raise ImportError('rl_zoo3 is not installed. In the project directory, run: pip install ".[zoo]"') from error
    install_hooks()
