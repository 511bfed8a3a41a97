"""A Gymnasium env defined by functions on NumPy arrays."""

from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_twotimescale import checks
from sb3_twotimescale.compiled.spaces import get_mask_size, get_value_counts

Params = Any  # a named tuple whose fields are the names of an env's parameters


class CompilableEnv(gym.Env):
    """A Gymnasium env that runs the given functions in Python. ``make_compiled_env`` compiles the same functions.

    In each function, ``state`` is the env's float64 array of shape (state_size,), ``params`` is a named tuple of the
    parameters, and ``rng`` is the env's ``np.random.Generator``.

    :param reset: ``reset(state, params, rng)`` writes an initial state into ``state``, which is zero-initialised
    :param step: ``step(state, action, params, rng)`` changes ``state`` in place and returns ``(reward, terminated)``.
        A ``Discrete`` action is an integer, and any other is a read-only array in the shape of its space.
    :param observation_space: a ``Box`` of float32, a ``Discrete``, a ``MultiDiscrete`` or a ``MultiBinary``
    :param action_space: one of the same space types
    :param state_size: the length of ``state``; by default (None) the size of an observation
    :param params: numbers and arrays of numbers by name; by default (None) there are none
    :param observe: ``observe(state, observation, params)`` fills a float32 array of zeros in the shape of the space,
        or of shape (1,) for a ``Discrete``. By default (None) the observation is the first entries of ``state``.
    :param action_masks: ``action_masks(state, mask, params)`` sets the forbidden actions to False in a boolean array
        initialised to True. By default (None) the env has no masks.
    :param max_episode_steps: episodes are truncated after this many steps; by default (None) never
    :param render: ``render(state, params)`` returns an image of shape (height, width, 3). It is never compiled. By
        default (None) the env does not support rendering.
    :param render_mode: ``"rgb_array"``, or None (the default)
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        state_size: int | None = None,
        params: Mapping[str, ArrayLike] | None = None,
        observe: Callable[..., None] | None = None,
        action_masks: Callable[..., None] | None = None,
        max_episode_steps: int | None = None,
        render: Callable[..., Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        get_value_counts("action_space", action_space)  # raises for an unsupported space
        observation_size = len(get_value_counts("observation_space", observation_space))
        self.state = np.zeros(checks.integer("state_size", observation_size if state_size is None else state_size, 1))
        if observe is None and len(self.state) < observation_size:
            raise ValueError(
                f"`observe` is required because `state_size={state_size}` is less than the observation size "
                f"{observation_size}"
            )

        functions = {"reset": reset, "step": step, "observe": observe or observe_state, "action_masks": action_masks}
        self.functions: dict[str, Any] = {
            name: getattr(function, "py_func", function) for name, function in functions.items()
        }
        self.params = {name: make_param_array(name, value) for name, value in (params or {}).items()}
        make_params_tuple(self.params)  # raises for a name that is not a valid field name
        self.mask_size = 0 if action_masks is None else get_mask_size(action_space)
        self.max_episode_steps = check_time_limit(max_episode_steps)

        if render is None:
            self.metadata = {"render_modes": []}
            if render_mode is not None:  # after a TypeError, SB3's `make_vec_env` retries without `render_mode`
                raise TypeError(f"`render_mode={render_mode!r}` requires a `render` function")
        self.draw = render  # the run names of a study depend on the attribute names of a subclass
        self.render_mode = checks.choice("render_mode", render_mode, (None, "rgb_array"))
        self._episode_steps = 0

    def _get_observation(self) -> np.ndarray | np.integer:
        observation = np.zeros(self.observation_space.shape or 1, np.float32)
        self.functions["observe"](self.state, observation, make_params_tuple(self.params))
        return observation.astype(self.observation_space.dtype).reshape(self.observation_space.shape or ())[()]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode. ``options`` override the parameters of the same names for this call only."""
        super().reset(seed=seed)
        self.state[:] = 0
        self._episode_steps = 0
        params = merge_params(self.params, options or {})
        self.functions["reset"](self.state, make_params_tuple(params), self.np_random)
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        dtype = np.float32 if isinstance(self.action_space, gym.spaces.Box) else np.int64
        action = np.array(action, dtype).reshape(self.action_space.shape)
        action.flags.writeable = False
        params = make_params_tuple(self.params)
        reward, terminated = self.functions["step"](self.state, action[()], params, self.np_random)
        self._episode_steps += 1
        truncated = self._episode_steps == self.max_episode_steps
        return self._get_observation(), float(reward), bool(terminated), truncated, {}

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """The method that returns the current action mask. ``hasattr`` is False for an env without masks."""
        if not self.mask_size:
            raise AttributeError("This env was created without an `action_masks` function")
        return self._compute_action_masks

    def _compute_action_masks(self) -> np.ndarray:
        mask = np.ones(self.mask_size, bool)
        self.functions["action_masks"](self.state, mask, make_params_tuple(self.params))
        return mask

    def render(self) -> Any:
        if self.draw and self.render_mode:
            return self.draw(self.state, make_params_tuple(self.params))
        return None

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {"state": self.state.copy(), "episode_steps": self._episode_steps}

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        self.state[:] = state["state"]
        self._episode_steps = state["episode_steps"]


def observe_state(state: np.ndarray, observation: np.ndarray, params: Params) -> None:
    """The default ``observe`` function, which copies the first entries of ``state``."""
    for i in range(observation.size):
        observation.flat[i] = state[i]


def check_time_limit(steps: int | None) -> int | None:
    return None if steps is None else checks.integer("max_episode_steps", steps, 1)


def make_param_array(name: str, value: ArrayLike) -> np.ndarray:
    """Return a read-only copy of ``value``. A number becomes a 0-dimensional array."""
    array = np.array(value, order="C")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"The parameter `{name}` must be a number or an array of numbers, not {value!r}")
    array.flags.writeable = False
    return array


def merge_params(params: dict[str, np.ndarray], values: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Return ``params`` updated with ``values``, cast to the dtypes that the functions are compiled for."""
    checks.refuse_unknown(values, params, "parameter")
    result = dict(params)
    for name, value in values.items():
        current = params[name]
        requested = make_param_array(name, value)
        result[name] = make_param_array(name, requested.astype(current.dtype))
        is_lossy_cast = current.dtype.kind != "f" and not np.array_equal(result[name], requested)
        if requested.ndim != current.ndim or is_lossy_cast:
            raise ValueError(
                f"The parameter `{name}` is {current.dtype} with ndim={current.ndim}, and can't be set to {value!r}"
            )
    return result


@cache
def get_params_class(names: tuple[str, ...]) -> type:
    return namedtuple("Params", names)


def make_params_tuple(params: dict[str, np.ndarray]) -> Params:
    """Return the ``params`` argument of an env's functions, with 0-dimensional arrays converted to scalars."""
    params_class = get_params_class(tuple(params))
    return params_class(*(value[()] for value in params.values()))
