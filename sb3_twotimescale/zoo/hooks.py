"""Install the hooks. The zoo has no plug-in interface, so its functions are monkey-patched."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from types import ModuleType

from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

from sb3_twotimescale.zoo import CLASS_NAMES, atari_envs, compiled_envs, masks, settings, tracking, trials
from sb3_twotimescale.zoo.search import SEARCH_SPACES


@cache
def install_hooks() -> None:
    """Add the algorithms to the zoo's registries, and wrap its functions. Only the first call has an effect."""
    for name, class_name in CLASS_NAMES.items():
        ALGOS[name] = getattr(import_module("sb3_twotimescale"), class_name)
        HYPERPARAMS_SAMPLER[name] = SEARCH_SPACES[name].sample_settings
        HYPERPARAMS_CONVERTER[name] = SEARCH_SPACES[name].convert_params

    manager_module = import_module("rl_zoo3.exp_manager")
    _wrap_function(ExperimentManager, "read_hyperparameters", trials.load_trial_zero)
    _wrap_function(ExperimentManager, "read_hyperparameters", settings.read_settings)
    _wrap_function(ExperimentManager, "_preprocess_hyperparams", settings.preprocess_settings)
    _wrap_function(ExperimentManager, "_preprocess_action_noise", settings.set_default_policy)
    _wrap_function(ExperimentManager, "read_hyperparameters", atari_envs.select_env)
    _wrap_function(ExperimentManager, "create_envs", atari_envs.create_envs)
    _wrap_function(ExperimentManager, "read_hyperparameters", compiled_envs.read_compiled_key)
    _wrap_function(ExperimentManager, "create_envs", compiled_envs.create_envs)
    _wrap_function(ExperimentManager, "create_callbacks", compiled_envs.create_callbacks)
    _wrap_function(manager_module, "make_vec_env", compiled_envs.make_vec_env)
    for module_name in ("rl_zoo3", "rl_zoo3.utils", "rl_zoo3.enjoy"):  # each module has its own reference
        module = import_module(module_name)
        _wrap_function(module, "create_test_env", atari_envs.create_test_env)
        _wrap_function(module, "create_test_env", masks.capture_test_env)
    _wrap_function(import_module("rl_zoo3.train"), "train", tracking.train_with_tracking)
    _wrap_function(ExperimentManager, "create_callbacks", tracking.add_wandb_callback)
    _wrap_function(ExperimentManager, "hyperparameters_optimization", trials.check_trial_length)
    vars(manager_module)["TrialEvalCallback"] = trials.TrainedTrialEvalCallback


def _wrap_function(owner: type | ModuleType, name: str, hook: Callable[..., object]) -> None:
    """Replace the function ``name`` of ``owner`` with ``hook``, which receives the original as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def call_hook(*args: object, **kwargs: object) -> object:
        return hook(original, *args, **kwargs)

    setattr(owner, name, call_hook)
