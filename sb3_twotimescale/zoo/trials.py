"""Corrections to the zoo's handling of Optuna trials: trial 0 can be loaded, and no untrained policy is ranked."""

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy

import torch as th
from rl_zoo3.callbacks import TrialEvalCallback
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_twotimescale.core.evaluation import EvalCallback
from sb3_twotimescale.zoo import CLASS_NAMES
from sb3_twotimescale.zoo.search import SEARCH_SPACES
from sb3_twotimescale.zoo.type_aliases import Hyperparameters


def load_trial_zero(original: Callable[..., Hyperparameters], manager: ExperimentManager) -> Hyperparameters:
    """Apply ``--trial-id 0``. The zoo treats 0 as false, and would train with the config's settings."""
    if manager.storage and manager.study_name and manager.trial_id == 0:
        trial_settings = manager.load_trial(manager.storage, manager.study_name, 0)
        manager.custom_hyperparams = trial_settings | (manager.custom_hyperparams or {})
    return original(manager)


def check_trial_length(original: Callable[..., None], manager: ExperimentManager) -> None:
    """Start the search only if a trial of a ``tt_`` algorithm can make an update before its last evaluation."""
    if manager.algo in CLASS_NAMES:
        settings = deepcopy(manager._hyperparams)
        rollout_lengths = SEARCH_SPACES[manager.algo].choices.get("n_steps")
        if rollout_lengths:
            settings["n_steps"] = min(rollout_lengths)
        with closing(manager.create_envs(manager.n_envs, no_log=True)) as env:
            model = ALGOS[manager.algo](env=env, device="cpu", **settings)
            first_update_step = _compute_first_update_step(model)
        eval_interval = max(manager.n_timesteps // manager.n_evaluations // manager.n_envs, 1) * manager.n_envs
        last_eval_step = manager.n_timesteps // eval_interval * eval_interval
        if last_eval_step <= first_update_step:
            raise ValueError(
                f"The search would rank untrained policies: a trial's last evaluation is at step {last_eval_step:,}, "
                f"and {manager.algo} makes its first update after step {first_update_step:,}. Increase -n, or reduce "
                "`n_steps`, `n_envs` or `learning_starts` with -params."
            )
    original(manager)


def _compute_first_update_step(model: BaseAlgorithm) -> int:
    if isinstance(model, OnPolicyAlgorithm):
        return model.n_steps * model.n_envs
    assert isinstance(model, OffPolicyAlgorithm) and isinstance(model.train_freq, TrainFreq)
    rollout_size = model.n_envs
    if model.train_freq.unit == TrainFrequencyUnit.STEP:
        rollout_size *= model.train_freq.frequency
    return (model.learning_starts // rollout_size + 1) * rollout_size


class TrainedTrialEvalCallback(TrialEvalCallback, EvalCallback):
    """Skips the evaluations of a trial until its weights have changed, and prunes the trial if they never do.

    This covers the cases that ``check_trial_length`` cannot detect, such as a rollout length that each trial samples.
    """

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._initial_weights = [weight.detach().clone() for weight in self.model.policy.parameters()]
        self._was_evaluated = False

    def steps_until_due(self) -> int:
        """Return the number of calls until the next evaluation. A compiled loop may skip the calls before it."""
        return self.eval_freq - self.n_calls % self.eval_freq if self.eval_freq > 0 else 2**31

    def _on_step(self) -> bool:  # type: ignore[override]
        if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0 and not self._was_evaluated:
            if all(map(th.equal, self._initial_weights, self.model.policy.parameters())):
                self.eval_idx += 1
                return True
            self._was_evaluated = True
        return super()._on_step()

    def _on_training_end(self) -> None:
        super()._on_training_end()
        if not self._was_evaluated:
            print(f"Trial {self.trial.number} made no update before its last evaluation, and is pruned. Increase -n.")
            self.is_pruned = True
