"""The selection of the actor-critic's method, and the default settings of each method."""

from sb3_twotimescale.checks import choice
from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.tabular.learners.actor_critic.kernels import METHODS

INITIAL_STEP_SIZES = {  # α₀ and β₀
    "exploring": (0.01, 0.5),
    "natural": (0.01, 0.1),
    "gradient": (0.05, 0.1),
    "tadic": (0.02, 0.005),
    "bilevel": (0.15, 0.015),
}
# The settings that only some methods support. Without `method`, such a setting selects the first of its methods.
METHODS_BY_SETTING = {
    "gamma": ("bilevel",),
    "trace_decay": ("tadic",),
    "regeneration_state": ("tadic",),
    "policy_features": ("tadic", "bilevel"),
    "critic_features": ("tadic", "bilevel"),
    "exploration_rate": ("exploring",),
    "restart_probability": ("exploring",),
}


def select_method(method: str | None, has_model: bool, **settings: object) -> str:
    """Return ``method`` or its default, after checking that it supports all ``settings`` that are not ``None``."""
    given_names = [name for name in METHODS_BY_SETTING if settings.get(name) is not None]
    if method is None and given_names:
        method = METHODS_BY_SETTING[given_names[0]][0]
    elif method is None:
        method = "exploring" if has_model else "natural"
    choice("method", method, METHODS)
    for name in given_names:
        if method not in METHODS_BY_SETTING[name]:
            supported_methods = " or ".join(f'method="{option}"' for option in METHODS_BY_SETTING[name])
            raise ValueError(f'`{name}` requires {supported_methods}, not method="{method}".')
    if method == "bilevel" and "gamma" not in given_names:
        raise ValueError('method="bilevel" requires a discount factor, such as `gamma=0.99`.')
    return method


def get_default_settings(
    method: str, n_parameters: int, policy_feature_scale: float, critic_feature_scale: float
) -> dict[str, float | PowerLaw]:
    """Return the values of the settings that are ``None``. The step sizes satisfy A1, B1, D3 and Assumption 3.1.

    :param n_parameters: the size of the actor. The decay starts later for a larger actor, so that each parameter
        receives enough large steps
    :param policy_feature_scale: the largest squared norm of the policy's features
    :param critic_feature_scale: the largest squared norm of the critic's features
    """
    initial_alpha, initial_beta = INITIAL_STEP_SIZES[method]
    defaults: dict[str, float | PowerLaw] = {}
    if method == "exploring":
        offset = 1e4  # this method counts the visits to each state separately
        defaults.update(gain_step_ratio=1.0, exploration_rate=0.5, restart_probability=0.2)
    elif method == "bilevel":
        offset = max(1e7, 3000 * n_parameters)
        initial_alpha /= policy_feature_scale
        initial_beta /= critic_feature_scale
    else:
        offset = max(1e6, 500 * n_parameters)
        defaults["gain_step_ratio"] = 1.0 if method == "tadic" else 0.1
    defaults["actor_learning_rate"] = PowerLaw(initial_alpha, 0.9, offset)
    defaults["learning_rate"] = PowerLaw(initial_beta, 0.6, offset)
    return defaults
