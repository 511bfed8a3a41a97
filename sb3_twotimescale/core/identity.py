"""Telling whether a checkpoint belongs to the model that is to go on from it."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch as th

from sb3_twotimescale.envs import state as env_state
from sb3_twotimescale.envs.arguments import GET_PARAMETERS, describe_arguments
from sb3_twotimescale.storage.plain import as_text, is_plain

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

FREE_TO_CHANGE = ("verbose", "tensorboard_log", "engine", "actor")  # between a checkpoint and its continuation
LAYOUT = "policy_kwargs."  # each of its entries counts as a setting, since some are given and others are defaults
NOT_PLAIN = "a value without a plain form"


class OtherRun(ValueError):
    """A checkpoint belongs to another run than the model's."""


def weights_digest(state: dict[str, th.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        if isinstance(state[name], th.Tensor):
            digest.update(state[name].cpu().contiguous().reshape(-1).view(th.uint8).numpy(force=True).data)
    return digest.hexdigest()


def setting_text(name: str, value: Any) -> str:
    return as_text(value, name) if is_plain({name: value}) else NOT_PLAIN


def describe_settings(attributes: dict[str, Any], names: Iterable[str]) -> dict[str, str]:
    """The named settings as text."""
    layout = attributes["policy_kwargs"]
    texts = {}
    for name in names:
        key = name.removeprefix(LAYOUT)
        source = attributes if key == name else layout
        if isinstance(source, dict) and name not in (*FREE_TO_CHANGE, "policy_kwargs"):
            texts[name] = setting_text(key, source.get(key))
    return texts


def first_settings(model: "Model", layout: Iterable[str]) -> dict[str, str]:
    """What a new model's script has given.

    :param layout: the keys of the given ``policy_kwargs``
    """
    return describe_settings(vars(model), [*(model._choices.given or ()), *(LAYOUT + key for key in layout)])


def given_settings(model: "Model") -> dict[str, str]:
    """The present values of all that the script has given or assigned. A format-1 file gives every setting."""
    choices = model._choices
    everything = [*model._setting_names(), *(LAYOUT + key for key in model.policy_kwargs)]
    names = everything if choices.given is None else [*choices.given, *choices.first_settings]
    return describe_settings(vars(model), names)


def describe_origin(model: "Model") -> dict[str, Any]:
    """What a job starts from. The same script gives the same again, whatever its job went on to change."""
    assert model.env is not None
    return {
        "settings": given_settings(model),
        "env": env_state.describe(model.env, parameters=True),
        "env_arguments": describe_arguments(model.env),
        "n_gradient_steps": model._run.n_gradient_steps,
        "source": model._choices.source,
    }


def inherit_discarded_arguments(origin: dict[str, Any], previous_origin: dict[str, Any]) -> dict[str, Any]:
    """``origin`` with None for the env arguments that the previous ``learn`` call found to be state."""
    discarded = {name: None for name, text in previous_origin["env_arguments"].items() if text is None}
    return origin | {"env_arguments": origin["env_arguments"] | discarded}


def _stock_policy(kind: type) -> type:
    """``kind``, unless it is ours: then SB3's class that it extends. A name such as "MlpPolicy" can stand for both."""
    return next(base for base in kind.__mro__ if not base.__module__.startswith("sb3_twotimescale."))


def _shortened(text: Any) -> str:
    return str(text) if len(str(text)) < 200 else f"{str(text)[:200]}…"


def _refuse(file: str, name: str, saved: Any, own: Any) -> None:
    raise OtherRun(f"{file} was saved with {name} = {_shortened(saved)}, but this model has {_shortened(own)}")


def require_same_settings(model: "Model", file: str, data: dict[str, Any], origin: dict[str, Any] | None) -> None:
    """Compare what either script gave. A run may have changed a setting since, so its first value counts.

    :param data: the checkpoint's attributes
    :param origin: from ``describe_origin``, if a job wrote the checkpoint
    """
    first = origin["settings"] if origin else data["_choices"].get("first_settings", {})
    own = describe_settings(vars(model), first) | given_settings(model)
    last = describe_settings(data, [name for name in own if name in data or name.startswith(LAYOUT)])
    for name, text in own.items():
        accepted = [texts[name] for texts in (first, last) if name in texts]
        if accepted and text not in accepted[: 1 if origin else 2]:
            _refuse(file, f"`{name}`", accepted[0], text)
    saved, present = data["policy_class"], model.policy_class
    saved_text, own_text = (
        setting_text("policy_class", _stock_policy(x) if isinstance(x, type) else x) for x in (saved, present)
    )
    if saved_text != own_text:
        _refuse(file, "`policy`", saved_text, own_text)


def env_difference(model: "Model", saved: dict[str, str] | None, parameters: bool) -> tuple[str, Any, Any] | None:
    """The first thing in which the model's env differs from a description, and the saved and present values."""
    assert model.env is not None
    if saved is None:
        return None
    own = env_state.describe(model.env, parameters)
    return next(
        ((name, saved.get(name), own.get(name)) for name in saved | own if saved.get(name) != own.get(name)), None
    )


def require_same_env(model: "Model", file: str, data: dict[str, Any], run: dict[str, Any], origin: Any) -> None:
    for name in ("observation_space", "action_space"):
        if setting_text(name, data[name]) != setting_text(name, getattr(model, name)):
            _refuse(file, f"`{name}`", data[name], getattr(model, name))
    if difference := env_difference(model, origin["env"] if origin else run.get("env"), parameters=bool(origin)):
        _refuse(file, f"another env: its `{difference[0]}`", *difference[1:])
    if origin:
        _require_same_env_arguments(model, file, origin.get("env_arguments", {}))


def _require_same_env_arguments(model: "Model", file: str, saved: dict[str, str | None]) -> None:
    assert model.env is not None
    for name, text in describe_arguments(model.env).items():
        if text is not None and saved.get(name) not in (None, text):
            raise OtherRun(
                f"{file} was saved with another env: its `{name}` = {_shortened(saved[name])}, but this model has "
                f"{_shortened(text)} (an env's `{GET_PARAMETERS}` method can select the values to compare)"
            )


def require_nothing_lost(model: "Model", file: str, data: dict[str, Any], origin: Any) -> None:
    """Refuse to replace weights that were trained or loaded, unless the checkpoint's job began with them."""
    updates, source = model._run.n_gradient_steps, model._choices.source
    if origin is None or origin["n_gradient_steps"] is None:  # the start is unknown
        has_trained_on, other_source = updates >= max(data["_run"].get("n_gradient_steps", 0), 1), False
    else:
        has_trained_on, other_source = updates not in (0, origin["n_gradient_steps"]), source != origin["source"]
    if has_trained_on:
        raise OtherRun(f"{file} would replace this model, which has made {updates:,} updates outside that job")
    if other_source and source is not None:
        raise OtherRun(f"{file} would replace this model, whose loaded weights are not those that its job began with")
