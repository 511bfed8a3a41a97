"""Convert a model to a stock SB3 model with the same network and preprocessing, and the closest settings."""

import inspect
import pickle
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_twotimescale.engines.recognition import library_base, replaces
from sb3_twotimescale.export import sources, standalone
from sb3_twotimescale.export.preprocessing import get_normalization_statistics, get_observation_starts, is_value_model
from sb3_twotimescale.policies.policies import TargetAnswers
from sb3_twotimescale.settings import Withheld
from sb3_twotimescale.storage.stock_files import STATISTICS_FIELD

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

SCHEDULE_SETTINGS = ("clip_range", "clip_range_vf")
# With `seed`, SB3 would seed the global generators. `optimize_memory_usage` depends on the buffer class.
EXCLUDED_SETTINGS = ("seed", "optimize_memory_usage")


def _make_policy_arguments(model: "Model") -> tuple[Any, dict[str, Any]]:
    """Return the stock model's ``policy`` and ``policy_kwargs``."""
    policy_kwargs = dict(model.policy_kwargs)
    statistics = get_normalization_statistics(model)
    starts_by_key = get_observation_starts(model)
    action_start = None if is_value_model(model) else model._action_start
    starts = (starts_by_key, action_start) if starts_by_key or action_start is not None else ()

    classes: dict[str, Any] = {"policy": model.policy_class}
    for key in list(policy_kwargs):
        if sources.is_defined_in_package(policy_kwargs[key]):
            classes[key] = policy_kwargs.pop(key)
    if statistics:
        classes["features_extractor_class"] = model.policy.features_extractor_class
        if model.policy.features_extractor_class is NatureCNN:  # SB3's default `net_arch` checks for this exact class
            policy_kwargs["net_arch"] = model.policy.net_arch
    embedded_classes = {key: cls for key, cls in classes.items() if sources.is_defined_in_package(cls)}
    classes |= {key: cls.__name__ for key, cls in embedded_classes.items()}
    sources.check_no_package_references((classes, policy_kwargs))
    if not (embedded_classes or statistics or starts):
        return model.policy_class, policy_kwargs

    source = sources.collect_source([*(cls.__module__ for cls in embedded_classes.values()), standalone.__name__])
    builder = standalone.PolicyBuilder(source, classes, statistics, starts)
    # The unpickled copy runs the embedded source, as it will in a loaded model.
    return pickle.loads(cloudpickle.dumps(builder)), policy_kwargs


def _make_action_noise(model: Any) -> ActionNoise | None:
    """Return the action noise of one env, as SB3's constructors expect it."""
    if model.action_noise is None and model.exploration_noise:
        zeros = np.zeros(model.action_space.shape)
        return NormalActionNoise(zeros, zeros + model.exploration_noise)
    noise = getattr(model.action_noise, "base_noise", model.action_noise)
    return None if isinstance(noise, Withheld) else deepcopy(noise)


def _get_stock_settings(model: Any, stock_class: type) -> dict[str, Any]:
    """Return the settings that ``stock_class`` also accepts. A step size or a schedule becomes its current value."""
    model_settings = model.get_settings()
    parameters = inspect.signature(stock_class).parameters
    names = [name for name in parameters if name in model_settings and name not in EXCLUDED_SETTINGS]
    settings = {name: model_settings[name] for name in names if isinstance(model_settings[name], int | float)}
    for name in SCHEDULE_SETTINGS:
        if schedule := model_settings.get(name):
            settings[name] = schedule(model._current_progress_remaining)
    settings["learning_rate"] = float(model._timescales.fast_step())
    if stock_class is MaskablePPO and "batch_size" not in model_settings:
        # A2C's rollouts are shorter than PPO's minibatches.
        settings |= {"batch_size": max(model_settings["n_steps"] * model.n_envs, 2), "n_epochs": 1}
    if model_settings["max_grad_norm"] is None and "max_grad_norm" in names:
        settings["max_grad_norm"] = float("inf")
    if "train_freq" in names:
        settings["train_freq"] = (model_settings["train_freq"].frequency, model_settings["train_freq"].unit.value)
    if "action_noise" in names:
        settings["action_noise"] = _make_action_noise(model)
    if "tau" in names:
        settings["tau"] = float(model._timescales.step("tau"))
    if hasattr(model, "_interval"):  # SB3 counts env steps, and `model` may update its target in every update
        steps_per_rollout = model_settings["train_freq"].frequency * model.n_envs
        steps_per_update = steps_per_rollout // max(model_settings["gradient_steps"], 1)
        settings["target_update_interval"] = model._interval() or max(steps_per_update, model.n_envs)
    return settings


def _get_layer_names(policy: th.nn.Module) -> list[str]:
    leaf_names = [type(layer).__name__ for layer in policy.modules() if not list(layer.children())]
    return [name for name in leaf_names if name != standalone.Standardize.__name__]


def _set_entropy_coefficient(stock: Any, value: th.Tensor) -> None:
    if stock.log_ent_coef is None:
        stock.ent_coef_tensor = value.clone()
    elif value > 0:  # the coefficient is 0 until the first nonzero reward
        stock.log_ent_coef.data.fill_(value.log())


def to_stock(model: "Model") -> BaseAlgorithm:
    model._settle()
    stock_class: Any = DQN if is_value_model(model) else model.STOCK_CLASS
    if model.use_masking and not isinstance(model.policy, MaskableActorCriticPolicy):
        raise ValueError("Neither SB3 nor sb3-contrib supports Q-learning with `use_masking=True`. Use `export`.")
    base_class = library_base(type(model))
    if not is_value_model(model) and replaces(model, base_class, "predict"):
        raise ValueError(
            f"{type(model).__name__} overrides `predict`, which a stock model would ignore. Move the override into a "
            f"policy class, or save the model and call `to_stock` on the result of `{base_class.__name__}.load`."
        )
    if model.use_masking:
        stock_class = MaskablePPO

    policy, policy_kwargs = _make_policy_arguments(model)
    settings = _get_stock_settings(model, stock_class)
    stock = stock_class(
        policy, None, policy_kwargs=policy_kwargs, device=model.device, _init_setup_model=False, **settings
    )
    stock.observation_space = deepcopy(model.observation_space)
    stock.action_space = deepcopy(model.policy.action_space)
    setattr(stock, STATISTICS_FIELD, [[key, *moments] for key, moments in get_normalization_statistics(model).items()])
    stock.n_envs = model.n_envs
    stock.num_timesteps = model.num_timesteps
    with th.random.fork_rng([]):
        stock._setup_model()
    if hasattr(stock, "replay_buffer_class"):  # SB3's `load` would warn about the class that `_setup_model` selected
        stock.replay_buffer_class = None
        stock.replay_buffer_kwargs = {}

    if _get_layer_names(stock.policy) != _get_layer_names(model.policy):
        raise ValueError(
            "The policy's layers were changed after it was built, and SB3's `load` builds it from `policy_kwargs`. "
            "Make the change there or in a policy class, or use `export`."
        )
    stock.policy.load_state_dict(model.policy.state_dict())
    if isinstance(model.policy, TargetAnswers):  # SB3 predicts with the online network, so copy the weights there
        getattr(stock.policy, model.policy.NETWORK).load_state_dict(model.policy.answering_network().state_dict())
    stock.policy.set_training_mode(False)
    if hasattr(model, "exploration_rate"):
        stock.exploration_rate = model._get_prediction_epsilon()  # type: ignore[attr-defined]
    if hasattr(model, "entropy_coefficient"):
        _set_entropy_coefficient(stock, model.entropy_coefficient())
    if stock.use_sde:
        with th.random.fork_rng([]):
            stock.policy.reset_noise()
    return stock
