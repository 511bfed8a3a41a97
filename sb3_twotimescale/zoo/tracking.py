"""Implement the zoo's ``--track`` with ``WandbCallback``, so that it does not require TensorBoard."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rl_zoo3.exp_manager import ExperimentManager

from sb3_twotimescale.callbacks.wandb import WandbCallback
from sb3_twotimescale.callbacks.wandb_runs import import_wandb, start_run

if TYPE_CHECKING:
    from wandb import Run

#: Contains the W&B run of the current ``train`` call, if it is tracked.
_active_runs: list["Run"] = []


def train_with_tracking(original: Callable[[], None]) -> None:
    """Run the zoo's ``train``, intercept its call of ``wandb.init``, and finish the run that this call starts."""
    if not {"--track", "--trac"}.intersection(sys.argv):  # argparse accepts the abbreviation
        return original()
    wandb = import_wandb()
    original_init = wandb.init

    def init_run(**kwargs: Any) -> "Run":
        wandb.init = original_init
        kwargs.update(sync_tensorboard=False, monitor_gym=False)
        run = start_run(**kwargs)
        _active_runs.append(run)
        return run

    wandb.init = init_run
    exit_code = 1
    try:
        original()
        exit_code = 0
    finally:
        wandb.init = original_init
        while _active_runs:
            _active_runs.pop().finish(exit_code=exit_code)


def add_wandb_callback(original: Callable[..., None], manager: ExperimentManager) -> None:
    """Log a tracked run with ``WandbCallback`` instead of the TensorBoard directory that the zoo configured."""
    original(manager)
    if _active_runs:
        manager.tensorboard_log = None
        manager.callbacks.append(WandbCallback(run=_active_runs[-1]))
