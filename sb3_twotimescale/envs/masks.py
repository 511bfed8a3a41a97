"""Action masks on their way from an env or a user to the networks, laid out as in sb3-contrib."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_twotimescale.compiled.spaces import NEXT_MASKS, get_choice_counts
from sb3_twotimescale.engines.recognition import replaces
from sb3_twotimescale.envs.stepping import vec_layers
from sb3_twotimescale.jit import guarded_kernel

METHOD = "action_masks"


@guarded_kernel
def first_stuck(masks: np.ndarray, counts: np.ndarray) -> int:
    """The first row of ``masks`` that allows no value for some entry of an action, or −1.

    :param counts: how many values each entry has
    """
    for i in range(len(masks)):
        start = 0
        for count in counts:
            allowed = False
            for j in range(start, start + count):
                allowed |= masks[i, j] != 0
            if not allowed:
                return i
            start += count
    return -1


def takes_masks(model: Any) -> bool:
    """Whether a model's ``predict`` needs masks. One that evaluates an ``actor`` passes them on to that."""
    if hasattr(model, "predict_value"):
        return takes_masks(getattr(model, "actor", None))
    return isinstance(model, MaskablePPO) or getattr(model, "use_masking", False) is True


def require_masks(env: VecEnv) -> None:
    if not env.has_attr(METHOD):
        raise ValueError(f"Masking needs an env with a method `{METHOD}()`. sb3-contrib's `ActionMasker` adds one.")


def mask_source(env: VecEnv, may_change: bool) -> Callable[[], list[Any]]:
    """A function that gives each env's mask.

    :param may_change: False if no user's code can replace the envs' methods, which are then looked up only once
    """
    require_masks(env)
    *wrappers, inner = vec_layers(env)
    is_stock = isinstance(inner, DummyVecEnv) and not replaces(inner, DummyVecEnv, "env_method")
    if may_change or not is_stock or any(replaces(wrapper, VecEnvWrapper, "env_method") for wrapper in wrappers):
        return partial(env.env_method, METHOD)
    methods = env.get_attr(METHOD)
    return lambda: [method() for method in methods]


class Masks:
    """Checks the masks for one action space, and gives them as booleans in shape (batch, size)."""

    def __init__(self, space: spaces.Space) -> None:
        self.counts, self._space = get_choice_counts(space), space
        self.size = int(self.counts.sum())

    def checked(self, masks: Any, describe: Callable[[int], str]) -> np.ndarray:
        """:param describe: names the mask with an index, for an error's message"""
        try:
            given = np.array(masks).reshape(len(masks), self.size)
        except ValueError:
            i = next((i for i, mask in enumerate(masks) if np.size(mask) != self.size), 0)
            raise ValueError(
                f"{describe(i)} has the shape {np.shape(masks[i])}, but {self._space} needs {self.size} entries"
            ) from None
        allowed = given if given.dtype == bool else given == 1
        if allowed is not given and np.count_nonzero(allowed) != np.count_nonzero(given != 0):
            i = int((allowed != given).any(1).argmax())
            raise ValueError(f"{describe(i)} must hold only True and False, or 1 and 0, not {masks[i]!r}")
        if (i := first_stuck(allowed, self.counts)) >= 0:
            raise ValueError(f"{describe(i)} allows no action. A state without a legal action must be terminal.")
        return allowed

    def of_envs(self, masks: Sequence[Any], timestep: int) -> np.ndarray:
        return self.checked(masks, lambda i: f"The action mask of env {i} at step {timestep}")

    def after_step(self, masks: np.ndarray, ended: list[int], infos: list[dict[str, Any]], timestep: int) -> np.ndarray:
        """The masks of a step's next states: ``masks``, unless the env has been reset since."""
        successors: list[Any] = [*masks]
        for i in ended:
            successors[i] = infos[i].get(NEXT_MASKS) if infos[i].get("TimeLimit.truncated") else [True] * self.size
            if successors[i] is None:
                raise ValueError(
                    f"A time limit has cut off the episode of env {i}, and this VecEnv resets it before its last "
                    f'action mask can be read. Have the step put that mask into `info["{NEXT_MASKS}"]`.'
                )
        return self.of_envs(successors, timestep) if ended else masks

    def for_predict(self, masks: Any, count: int) -> np.ndarray:
        """The argument of ``predict`` for ``count`` observations."""
        if masks is None:
            raise ValueError(
                "This model has `use_masking=True`, so `predict` needs `action_masks`. To evaluate it, use this "
                "package's `evaluate_policy` or `EvalCallback`, or sb3-contrib's maskable ones."
            )
        masks = np.asarray(masks)
        if masks.size != count * self.size or (count > 1 and len(masks) != count):
            wanted = (self.size,) if count == 1 else (count, self.size)
            raise ValueError(f"`action_masks` has the shape {masks.shape}, but these observations need {wanted}")
        return self.checked(masks.reshape(count, self.size), lambda i: f"Mask {i} of `action_masks`")
