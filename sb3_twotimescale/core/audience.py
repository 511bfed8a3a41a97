"""What the learning loop must do for its callbacks."""

from collections.abc import Iterator
from typing import NamedTuple

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

from sb3_twotimescale.core.isolation import is_isolated
from sb3_twotimescale.engines.recognition import changes, library_base, replaces

CHILDREN = ("callback", "callback_on_new_best")
ROLLOUT_METHODS = {"on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end"}


class Audience(NamedTuple):
    """Library callbacks neither change a model behind its back nor read metrics between two logs. A user's may.

    :param listens: whether any callback must hear of every step and rollout
    :param user_code: the name of a callback that has a user's code which could reach the model, if there is one
    :param hears_rollouts: whether any callback does something at the start or the end of a rollout
    :param is_apart: whether none of them reads the model, whose counters then needn't be up to date at each step
    """

    listens: bool
    user_code: str | None
    hears_rollouts: bool
    is_apart: bool


def family(callback: BaseCallback) -> Iterator[BaseCallback]:
    """A callback and all that it calls."""
    yield callback
    for child in [*getattr(callback, "callbacks", []), *(getattr(callback, name, None) for name in CHILDREN)]:
        if isinstance(child, BaseCallback):
            yield from family(child)


def _user_methods(callback: BaseCallback) -> set[str]:
    wraps_function = isinstance(callback, ConvertCallback) and callback.callback is not None
    return {*changes(callback), *["_on_step"] * wraps_function}


def read_audience(callback: BaseCallback | None) -> Audience:
    if callback is None:
        return Audience(True, "a loop of the user's", True, False)
    members = [(member, _user_methods(member)) for member in family(callback)]
    isolated = [member for member, methods in members if methods and is_isolated(member)]
    users = [type(member).__name__ for member, methods in members if methods and member not in isolated]
    idle = (CallbackList, ConvertCallback)
    needs_steps = any(library_base(type(x)) not in idle and getattr(x, "needs_steps", True) for x, _ in members)
    hears_rollouts = any(
        methods & ROLLOUT_METHODS
        or (
            not isinstance(x, CallbackList)
            and getattr(x, "needs_steps", True)
            and replaces(x, BaseCallback, *ROLLOUT_METHODS)
        )
        for x, methods in members
    )
    is_apart = all(x in isolated or (type(x) in idle and not methods) for x, methods in members)
    return Audience(bool(users or isolated) or needs_steps, next(iter(users), None), hears_rollouts, is_apart)
