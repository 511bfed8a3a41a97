"""Optuna search spaces for ``train -optimize``. The two power laws of every trial satisfy Assumption 3.1."""

from dataclasses import dataclass
from typing import Any

from optuna import Trial

from sb3_twotimescale.schedules import STEP_SIZES


@dataclass(frozen=True)
class SearchSpace:
    """The search space of one algorithm: both step sizes, the discount factor and a few other settings.

    :param slow_step_name: the name of the slow step size
    :param slow_scale_range: the range of the ``scale`` of the slow step size
    :param fast_scale_range: the range of the ``scale`` of ``learning_rate``
    :param offset_range: the range of the shared ``offset``, the number of updates after which the step sizes decay
    :param choices: the candidate values of the other settings
    :param target_scale_range: the range of the ``scale`` of ``tau``, if that is a third step size
    """

    slow_step_name: str
    slow_scale_range: tuple[float, float]
    fast_scale_range: tuple[float, float]
    offset_range: tuple[float, float]
    choices: dict[str, tuple[float, ...]]
    target_scale_range: tuple[float, float] | None = None

    def sample_settings(self, trial: Trial, n_actions: int, n_envs: int, additional_args: dict) -> dict[str, Any]:
        """Sample the settings of ``trial``. The signature is that of the zoo's samplers."""
        trial.suggest_float("fast_scale", *self.fast_scale_range, log=True)
        trial.suggest_float("fast_power", 0.51, 0.8)
        trial.suggest_float("slow_scale", *self.slow_scale_range, log=True)
        trial.suggest_float("power_gap", 0.1, 1.0)
        trial.suggest_float("offset", *self.offset_range, log=True)
        trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
        if self.target_scale_range:
            trial.suggest_float("target_scale", *self.target_scale_range, log=True)
        for name, values in self.choices.items():
            trial.suggest_categorical(name, values)
        settings = self.convert_params(trial.params)
        for name in (*STEP_SIZES, "gamma"):
            if name in settings:
                trial.set_user_attr(name, settings[name])  # the zoo prints these for the best trial
        return settings

    def convert_params(self, sampled_params: dict[str, Any]) -> dict[str, Any]:
        """Convert the parameters of a trial to the arguments of the model."""
        offset = sampled_params["offset"]
        fast_power = sampled_params["fast_power"]
        slow_power = min(fast_power + sampled_params["power_gap"] * (1 - fast_power), 1.0)
        settings: dict[str, Any] = {}
        if self.target_scale_range:
            settings["tau"] = {"scale": sampled_params.get("target_scale"), "power": 1.0, "offset": offset}
        settings["learning_rate"] = {"scale": sampled_params["fast_scale"], "power": fast_power, "offset": offset}
        settings[self.slow_step_name] = {"scale": sampled_params["slow_scale"], "power": slow_power, "offset": offset}
        settings["gamma"] = 1 - sampled_params["one_minus_gamma"]
        for name in self.choices:
            settings[name] = sampled_params[name]
        return settings


_ENTROPY_COEFFICIENTS = (0.0, 0.001, 0.01)
_Q_LEARNING_SPACE = SearchSpace(
    slow_step_name="tau",
    slow_scale_range=(1e-3, 0.2),
    fast_scale_range=(1e-4, 1e-2),
    offset_range=(1e3, 1e6),
    choices={"batch_size": (32, 64, 128)},
)
_CONTINUOUS_CONTROL_SPACE = SearchSpace(
    slow_step_name="actor_learning_rate",
    slow_scale_range=(5e-5, 5e-3),
    fast_scale_range=(2e-4, 1e-2),
    offset_range=(1e3, 1e6),
    choices={"batch_size": (64, 128, 256)},
    target_scale_range=(2e-3, 0.1),
)
SEARCH_SPACES = {
    "tt_sac": _CONTINUOUS_CONTROL_SPACE,
    "tt_td3": _CONTINUOUS_CONTROL_SPACE,
    "tt_dqn": _Q_LEARNING_SPACE,
    "tt_qrdqn": _Q_LEARNING_SPACE,
    "tt_a2c": SearchSpace(
        slow_step_name="actor_learning_rate",
        slow_scale_range=(5e-5, 5e-3),
        fast_scale_range=(2e-4, 2e-2),
        offset_range=(1e3, 1e5),
        choices={"n_steps": (5, 8, 16, 32), "ent_coef": _ENTROPY_COEFFICIENTS},
    ),
    "tt_ppo": SearchSpace(
        slow_step_name="actor_learning_rate",
        slow_scale_range=(3e-5, 3e-3),
        fast_scale_range=(1e-4, 1e-2),
        offset_range=(1e3, 1e6),
        choices={"n_epochs": (4, 10, 20), "ent_coef": _ENTROPY_COEFFICIENTS},
    ),
}
