"""Saving and loading models: atomic, versioned, and without unpickling."""

import copy
import inspect
import warnings
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize

from sb3_twotimescale.checks import refuse_unknown
from sb3_twotimescale.core.identity import weights_digest
from sb3_twotimescale.core.optimizers import with_own_groups
from sb3_twotimescale.core.state import Choices, RunState
from sb3_twotimescale.engines.randomness import derive_seed
from sb3_twotimescale.engines.trees import map_leaves
from sb3_twotimescale.envs import statistics
from sb3_twotimescale.settings import Setting, Withheld
from sb3_twotimescale.storage.archive import VARIABLES, Location, open_archive, write_archive
from sb3_twotimescale.storage.plain import plain_entries
from sb3_twotimescale.storage.stock_files import read_stock_file

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

# Attributes that are tied to this process: never saved, copied or pickled.
LIVE = (
    *("_engine", "_plan", "_last_callback", "_known_parameters", "_envs_left_at"),
    *("_fallback_reported", "_policy_predicts_itself", "_value_head", "_tracks", "_collecting"),
    *("_traced_zero_steps", "_statistics_are_pending"),
)
# Attributes that `load` makes anew.
REBUILT = (
    "_timescales",
    "_stream",
    "_predict_stream",
    "_any_device",
    "_entropy",
    "_observation_start",
    "_action_start",
    "_masks",
)
NEEDED_TO_PREDICT = ("policy_class", "policy_kwargs", "observation_space", "action_space")
BUILT_INTO_POLICY = ("scale_observations", "scale_values", "layer_norm", "use_sde", "use_rms_prop", "rms_prop_eps")
NORMALIZATION = "_normalization"  # the field that holds a `VecNormalize`


def transposed(model: "Model") -> list[str | None]:
    """The images whose channels are last in the model's env, or in the one that it was saved with."""
    return model._choices.transposed if model.env is None else statistics.transposed_keys(model.env)


def write(model: "Model", path: Location, exclude: Iterable[str], include: Iterable[str], run: Any = None) -> None:
    """Write a model's file. As in SB3, it has the settings, SB3's own attributes and any that the user has added.

    :param run: a checkpoint's sections
    """
    model._settle()
    state_dicts, variables = model._get_torch_save_params()
    left_out = {*exclude, *model._excluded_save_params()} - set(include)
    left_out |= {name.partition(".")[0] for name in state_dicts + variables}
    data = {name: value for name, value in vars(model).items() if name not in left_out}
    data["_run"] = {name: value for name, value in vars(model._run).items() if name not in ("collected", "pending")}
    data["_choices"] = vars(model._choices) | {"transposed": transposed(model)}
    data[NORMALIZATION] = statistics.get_normalization(model._vec_normalize_env)
    if data.get("ep_info_buffer"):  # a Monitor's `info_keywords` can put anything there
        data["ep_info_buffer"] = deque(map(plain_entries, data["ep_info_buffer"]), model._stats_window_size)
    weights = model.get_parameters() | {VARIABLES: {name: recursive_getattr(model, name) for name in variables}}
    write_archive(path, model._library_class().__name__, data, weights, run)


def assign(model: "Model", attributes: dict[str, Any]) -> None:
    """Set a model's attributes to those from a file."""
    for name, value in attributes.items():
        if name.startswith("__") or name in LIVE or name in REBUILT:
            raise ValueError(f"A model file can't set `{name}`")
        if name in ("_run", "_choices"):
            value = (RunState if name == "_run" else Choices)(**value)
        if isinstance(descriptor := inspect.getattr_static(type(model), name, None), Setting):
            descriptor.restore(model, value)
        else:
            setattr(model, "_stats_window_size" if name == "stats_window_size" else name, value)


def _take_variables(model: "Model", weights: dict[str, Any]) -> None:
    for name, value in weights.get(VARIABLES, {}).items():
        if value is not None and name in model._get_torch_save_params()[1]:
            recursive_setattr(model, f"{name}.data", value.data.to(model.device))


def take_weights(model: "Model", weights: dict[str, Any], data: dict[str, Any]) -> None:
    """Give a model the weights from a file, and the radius that goes with them."""
    _take_variables(model, weights)
    try:
        model._set_weights(model._fit_weights({name: x for name, x in weights.items() if name != VARIABLES}))
    except RuntimeError as error:
        raise ValueError(f"The saved weights don't fit the policy: {error}") from error
    model._run.auto_radius = data["_run"].get("auto_radius", model._run.auto_radius)
    model._after_weights()


def apply_normalization(kind: Any, env: Any, saved: dict[str, Any]) -> VecEnv:
    """``env`` as the model takes it, under the saved ``VecNormalize``. One that has its own statistics keeps them."""
    venv = kind._wrap_env(env, 0)
    if not saved:
        return venv
    if (own := unwrap_vec_normalize(venv)) is not None:
        statistics.fill_if_new(own, saved)
        return venv
    inner = venv.venv if isinstance(venv, VecTransposeImage) else venv
    if not statistics.fits(saved, inner.observation_space):
        raise ValueError(
            "The model was trained with a VecNormalize under other wrappers, such as VecFrameStack. "
            "Put a new VecNormalize at that place in `env`, and it gets the saved statistics."
        )
    return kind._wrap_env(statistics.make_normalizer(saved, inner), 0)


def load(
    kind: Any,
    path: Location,
    env: Any,
    device: th.device | str,
    custom_objects: dict[str, Any],
    print_system_info: bool,
    force_reset: bool,
    allow_pickle: bool,
    changes: dict[str, Any],
) -> Any:
    with open_archive(path, allow_pickle) as archive:
        archive.require_algorithm(kind._library_class().__name__)
        if print_system_info:
            print(f"Saved on:\n{archive.text('system_info.txt')}\nLoading on:\n{get_system_info(False)[1]}")
        given_layout, preset = changes.pop("policy_kwargs", None), changes.pop("preset", None)
        replacements = custom_objects | changes
        requested = {name: replacements.pop(name) for name in BUILT_INTO_POLICY if name in replacements}
        data, weights = archive.data(replacements), archive.weights()
        from_checkpoint = archive.statistics()  # format 1 has them only there
        normalization = data.pop(NORMALIZATION, from_checkpoint)
        added = data["_choices"].get("added_policy_kwargs", {})
        if "policy_kwargs" in custom_objects:
            replaced = custom_objects["policy_kwargs"] or {}
            data["policy_kwargs"] = added | archive.read_policy_kwargs(excluded=replaced) | replaced
        elif given_layout and isinstance(data["policy_kwargs"], Withheld):
            data["policy_kwargs"] = added | given_layout
        for name in NEEDED_TO_PREDICT:
            if isinstance(data[name], Withheld):
                raise data[name].refusal()
    refuse_unknown(changes, {*kind._setting_names(), "stats_window_size", *(name for name in data if name[0] != "_")})
    if any(data["policy_kwargs"].get(name) != value for name, value in (given_layout or {}).items()):
        raise ValueError(f"`policy_kwargs` can't change on load: the file has {data['policy_kwargs']}")
    if preset not in (None, data.get("preset")):
        raise ValueError(f"`preset` can't change on load: the file has {data.get('preset')!r}. Give single settings.")

    saved_env = data.pop("env", None)
    env = saved_env if env is None and not isinstance(saved_env, Withheld) else env
    if env is not None:
        env = apply_normalization(kind, maybe_make_env(env, 0), normalization)
        check_for_correct_spaces(env, data["observation_space"], data["action_space"])
        if force_reset or env.num_envs != data.get("n_envs"):
            data["_last_obs"] = None
        data["n_envs"] = changes["n_envs"] = env.num_envs
    model = kind(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)
    assign(model, {name: value for name, value in data.items() if name != "_choices"})
    changes = {name: value for name, value in changes.items() if name not in requested}
    assign(model, {"_choices": data["_choices"]} | changes)
    model._after_load(changes)
    model._setup_model()
    model._choices.initial_checksums = data["_choices"].get("initial_checksums", {})
    take_weights(model, weights, data)
    model._cancel_statistics_start()  # the file may be from the first rollout; `learn` starts them again
    for name, value in requested.items():
        if name in data and value not in (data[name], model.get_settings().get(name)):
            raise ValueError(f"`{name}` is built into the saved policy, so it can't change from {data[name]!r} on load")
    model._choices.source = weights_digest(weights["policy"])
    for name in (name for name in kind._setting_names() if name in changes):  # the weights came with the old ones
        model._on_setting(name)
    if normalization and env is None:
        holder = statistics.without_env(model.observation_space, model.action_space)
        model._vec_normalize_env = statistics.make_normalizer(normalization, holder)
        if "obs_rms" in from_checkpoint:
            warnings.warn(
                "This model was trained under VecNormalize, so `predict` takes normalised observations. Use "
                "`model.get_vec_normalize_env().normalize_obs`, or `model.to_stock()`, which takes raw ones.",
                stacklevel=3,
            )
    if model.seed is not None and model.num_timesteps:  # go on with new randomness, not with that of step 0 again
        model.set_random_seed(derive_seed(model.seed, model.num_timesteps))
    if model.engine == "fused" and env is not None:
        model._update_runner()  # so that it refuses now what it can't run
    return model


def _with_aliases(state: dict[str, Any], policy: th.nn.Module) -> dict[str, Any]:
    """Add the names that SB3 before 1.7, and so many published models, lack for a shared features extractor."""
    if not getattr(policy, "share_features_extractor", False) or not hasattr(policy, "pi_features_extractor"):
        return state
    shared = {name: value for name, value in state.items() if name.startswith("features_extractor.")}
    missing = {side + name: x for name, x in shared.items() for side in ("pi_", "vf_") if side + name not in state}
    if missing:
        warnings.warn("The weights name their shared features extractor once; both sides take it.", stacklevel=4)
    completed = copy.copy(state)  # with torch's record of the modules' versions
    completed.update(missing)
    return completed


def fitted_weights(model: "Model", source: Any) -> dict[str, Any]:
    """The state dicts of a dict or of a model file, in the form that this model's objects load."""
    if not isinstance(source, dict):
        with open_archive(source) as archive:
            source = {name: state for name, state in archive.weights().items() if name != VARIABLES}
    weights = dict(source)
    for name in (name for name in weights if name.endswith("optimizer")):  # torch alone would share their tensors
        weights[name] = map_leaves(lambda x: x.clone() if isinstance(x, th.Tensor) else copy.copy(x), weights[name])
    if "policy.optimizer" in weights:
        weights["policy.optimizer"] = with_own_groups(weights["policy.optimizer"], model.policy)
    if "policy" in weights:
        weights["policy"] = _with_aliases(weights["policy"], model.policy)
    return weights


def from_stock(kind: Any, path: Location, env: Any, given: dict[str, Any]) -> Any:
    by_preset = kind.PRESETS.get(given.get("preset"), {})
    file = read_stock_file(path, [name for name in kind._setting_names() if name not in by_preset], given)
    if file.normalization:
        env = apply_normalization(kind, maybe_make_env(env, 0), file.normalization)
    model = kind(env=env, **file.arguments)
    model._choices.file_settings = [name for name in file.arguments if name not in given]
    state = file.weights["policy"]
    try:
        model.policy.load_state_dict(_with_aliases(state, model.policy))
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} don't fit a {kind.__name__} on this env: {error}") from error
    if "ent_coef" not in given:
        _take_variables(model, file.weights)
        model._after_stock_variables()
    model._timescales.reset_radius()
    model._choices.source = weights_digest(state)
    return model
