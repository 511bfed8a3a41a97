"""Types that the hooks share."""

from typing import Any

from rl_zoo3.exp_manager import ExperimentManager

#: The result of ``ExperimentManager.read_hyperparameters``: the settings to use, and the copy for ``config.yml``.
Hyperparameters = tuple[dict[str, Any], dict[str, Any]]


class ExtendedManager(ExperimentManager):
    """Declares the attributes that the hooks add to an ``ExperimentManager``. It is used only in annotations."""

    compiled: bool
    native_atari: bool
    use_masking: bool
