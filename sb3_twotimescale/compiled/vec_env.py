"""An SB3 VecEnv around the stepping kernel."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
from numba import types
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_twotimescale.compiled import kernels
from sb3_twotimescale.compiled.compilation import Arguments, compile_functions
from sb3_twotimescale.compiled.env import CompilableEnv, get_params_class, make_params_tuple, merge_params
from sb3_twotimescale.compiled.episodes import EpisodeHistory
from sb3_twotimescale.compiled.errors import make_status_error
from sb3_twotimescale.compiled.kernels import N_LOGGED, PHASE, STATE_VERSION, TIMESTEPS
from sb3_twotimescale.compiled.memory import pack
from sb3_twotimescale.compiled.spaces import NEXT_MASKS, get_value_counts
from sb3_twotimescale.jit import c_address

MONITOR_METHOD_COLUMNS = {
    "get_episode_rewards": "returns",
    "get_episode_lengths": "lengths",
    "get_episode_times": "times",
}
SAVED_ARRAYS = ("observations", "allowed", "masks", "returns", "lengths")
# These contain addresses or views, so `_bind` recreates them after unpickling.
BOUND_ATTRIBUTES = ("_tables", "_table", "_step_all", "steps", "_observations", "_next_observations", "_actions")
NO_TIME_LIMIT = 2**62


class Steps(NamedTuple):
    """The C interface of a ``CompiledVecEnv``. The arrays are C-contiguous float32, and have the env's lifetime.

    Fill ``actions`` and call the C function ``int64 function(int64 context)``. It returns 0 after a step, 1 after a
    step that must be followed by ``pop_episodes``, and otherwise a negative status for ``raise_error``.
    """

    function: int
    context: int
    actions: np.ndarray  # (n_envs, action size); a Discrete action is stored as its index
    observations: np.ndarray  # (n_envs, observation size), after the reset where an episode has ended
    next_observations: np.ndarray  # (n_envs, observation size), before any reset
    rewards: np.ndarray  # (n_envs,)
    dones: np.ndarray  # (n_envs,)
    timeouts: np.ndarray  # (n_envs,): truncated and not terminated
    masks: np.ndarray  # (n_envs, n_actions) for `observations`, or (n_envs, 0) for an env without masks
    final_masks: np.ndarray  # the same for `next_observations`, where there was a timeout


class CompiledVecEnv(VecEnv):
    """Copies of an env whose functions are compiled, with ``Monitor`` and ``TimeLimit`` built in.

    ``make_compiled_env`` builds it. ``states`` holds the envs' states, in shape (n_envs, state_size), and
    ``history`` their finished episodes.

    :param env: the functions, spaces and parameters of one copy
    :param n_envs: the number of copies
    :param max_episode_steps: the time limit, or None for no limit
    :param monitor_dir: the directory for ``monitor.csv``, or None for no file
    """

    returns_new_arrays = True  # a model can store the observations without copying them

    def __init__(
        self, env: CompilableEnv, n_envs: int, max_episode_steps: int | None, monitor_dir: str | os.PathLike | None
    ) -> None:
        self.definition = env
        self.spec = env.spec
        self.render_mode = env.render_mode
        self.max_episode_steps = max_episode_steps
        self.num_envs = n_envs
        self._params = [env.params] * n_envs
        super().__init__(n_envs, env.observation_space, env.action_space)
        self.metadata = env.metadata
        self.states = np.zeros((n_envs, len(env.state)))
        self._rngs = [np.random.default_rng() for _ in range(n_envs)]
        action_counts = get_value_counts("action_space", env.action_space)
        observation_counts = get_value_counts("observation_space", env.observation_space)
        self._batch = kernels.make_batch(n_envs, action_counts, observation_counts, env.mask_size)
        self._batch.counters[kernels.TIME_LIMIT] = min(max_episode_steps or NO_TIME_LIMIT, NO_TIME_LIMIT)
        self._bind()
        self.history = EpisodeHistory(monitor_dir, env.spec.id if env.spec else None)

    def _make_arguments(self, i: int, params: dict[str, np.ndarray]) -> Arguments:
        batch = self._batch
        actions = batch.actions if isinstance(self.action_space, gym.spaces.Box) else batch.choices
        action = actions[i].reshape(self.action_space.shape)
        action.flags.writeable = False
        observation = batch.observations[i].reshape(self.observation_space.shape or 1)
        params_class = get_params_class(tuple(params))
        return Arguments(
            state=self.states[i],
            action=action,
            observation=observation,
            mask=batch.allowed[i],
            params=params_class(*params.values()),
            rng=self._rngs[i],
            outcome=batch.outcomes[i],
        )

    def _bind(self) -> None:
        """Compile the env's functions, and set every attribute that contains an address in this process."""
        batch = self._batch
        for params in self._params:
            for value in params.values():
                value.flags.writeable = False  # copying an array makes it writable
        example_arguments = self._make_arguments(0, self._params[0])
        batch.counters[kernels.CALLEE] = compile_functions(self.definition.functions, example_arguments)
        self._tables = np.stack([pack(self._make_arguments(i, params)) for i, params in enumerate(self._params)])
        batch.tables[:] = [table.ctypes.data for table in self._tables]
        self._table = pack(batch)
        self._step_all = kernels.step_all.compile((types.int64,))
        arrays = [getattr(batch, name) for name in Steps._fields[2:]]
        self.steps = Steps(c_address(kernels.step_all), self._table.ctypes.data, *arrays)

        shape = (self.num_envs, *(self.observation_space.shape or ()))
        self._observations = batch.observations.reshape(shape)
        self._next_observations = batch.next_observations.reshape(shape)
        self._actions = batch.actions.reshape(self.num_envs, *(self.action_space.shape or ()))
        self._dtype = self.observation_space.dtype

    def _set_params(self, i: int, params: dict[str, np.ndarray]) -> None:
        self._params[i] = params
        self._tables[i] = pack(self._make_arguments(i, params))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in BOUND_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.states = self.states.copy()
        self._batch = kernels.Batch(*(array.copy() for array in self._batch))
        self._batch.counters[kernels.ERROR_CODE] = 0
        self._bind()

    def reset(self) -> np.ndarray:
        """Start an episode in every env. Options override the parameters of the same names for this reset only."""
        self.pop_episodes()
        original_params = list(self._params)
        options = self._options
        self._reset_options()
        try:
            for i, seed in enumerate(self._seeds):
                if seed is not None:
                    self._rngs[i].bit_generator.state = np.random.PCG64(seed).state
                if options[i]:
                    self._set_params(i, merge_params(original_params[i], options[i]))
            self._batch.counters[PHASE] = kernels.RESETTING
            status = self._step_all(self.steps.context)
        finally:
            for i, params in enumerate(original_params):
                if params is not self._params[i]:
                    self._set_params(i, params)
        if status < 0:
            self.raise_error(status)
        self._reset_seeds()
        self.history.mark_time()
        if self.render_mode == "human":
            self.get_images()
        return self._observations.astype(self._dtype)

    def step_async(self, actions: np.ndarray) -> None:
        actions = np.asarray(actions)
        if actions.shape != self._actions.shape:
            if actions.size != self._actions.size or actions.shape[:1] != (self.num_envs,):
                raise ValueError(f"`actions` has shape {actions.shape}, expected {self._actions.shape}")
            actions = actions.reshape(self._actions.shape)
        self._actions[...] = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step the envs. The returned arrays are copies, which later steps do not modify."""
        steps = self.steps
        status = self._step_all(steps.context)
        if status < 0:
            self.raise_error(status)
        dones = steps.dones.astype(bool)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        if episodes := self.pop_episodes():
            for i in dones.nonzero()[0][::-1].tolist():
                infos[i]["episode"] = episodes.pop()
                infos[i]["TimeLimit.truncated"] = bool(steps.timeouts[i])
                infos[i]["terminal_observation"] = self._next_observations[i].astype(self._dtype)
                if steps.timeouts[i] and self.definition.mask_size:
                    infos[i][NEXT_MASKS] = steps.final_masks[i].astype(bool)
        if self.render_mode == "human":
            self.get_images()
        return self._observations.astype(self._dtype), steps.rewards.copy(), dones, infos

    def pop_episodes(self) -> list[dict[str, float]]:
        """Return the ``Monitor`` records of the episodes that have ended since the last call, oldest first.

        This also adds them to ``history`` and to the monitor file.
        """
        counters = self._batch.counters
        episode_count = counters[N_LOGGED]
        if not episode_count:
            return []
        counters[N_LOGGED] = 0
        return self.history.add(self._batch.log[:episode_count])

    def get_state_version(self) -> int:
        """Return a counter that increases whenever the env is stepped, reset or restored."""
        return int(self._batch.counters[STATE_VERSION])

    @property
    def timesteps(self) -> int:
        """The total step count of all envs."""
        return int(self._batch.counters[TIMESTEPS])

    def raise_error(self, status: int) -> NoReturn:
        """Raise the exception for a negative ``status`` of ``steps.function``."""
        self.pop_episodes()
        raise make_status_error(status, self._batch, self.states, self.definition)

    def get_checkpoint_state(self) -> dict[str, Any]:
        default_params = self.definition.params
        modified_params = [
            {name: value.tolist() for name, value in params.items() if value is not default_params[name]}
            for params in self._params
        ]
        return {
            **{name: getattr(self._batch, name).copy() for name in SAVED_ARRAYS},
            "states": self.states.copy(),
            "rngs": [rng.bit_generator.state for rng in self._rngs],
            "params": modified_params,
            "phase": int(self._batch.counters[PHASE]),
            "timesteps": self.timesteps,
        }

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        arrays = {name: getattr(self._batch, name) for name in SAVED_ARRAYS} | {"states": self.states}
        for name, array in arrays.items():
            if state[name].shape != array.shape:
                raise ValueError(f"The env's saved `{name}` has shape {state[name].shape}, expected {array.shape}")
        self.pop_episodes()
        for name, array in arrays.items():
            array[...] = state[name]
        for i, rng in enumerate(self._rngs):
            rng.bit_generator.state = state["rngs"][i]
            self._set_params(i, merge_params(self.definition.params, state["params"][i]))
        counters = self._batch.counters
        counters[PHASE] = state["phase"]
        counters[TIMESTEPS] = state["timesteps"]
        counters[STATE_VERSION] += 1

    def close(self) -> None:
        self.pop_episodes()
        self.history.close()
        self.definition.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        render = self.definition.draw
        if not (render and self.render_mode):
            return [None] * self.num_envs
        return [
            render(state, make_params_tuple(params)) for state, params in zip(self.states, self._params, strict=True)
        ]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Return True for ``Monitor``, which this class implements."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _get_env_attribute(self, i: int, name: str) -> Any:
        if name == "action_masks" and self.definition.mask_size:
            return self._batch.allowed[i].copy
        if name in self._params[i]:
            return self._params[i][name][()]
        if name == "state":
            return self.states[i].copy()
        if name == "render":
            return lambda: self.get_images()[i]
        if name in MONITOR_METHOD_COLUMNS:
            columns = self.history.get_columns()
            return columns[MONITOR_METHOD_COLUMNS[name]][columns["envs"] == i].tolist
        if name in ("spec", "render_mode", "metadata", "observation_space", "action_space"):
            return getattr(self.definition, name)
        raise AttributeError(f"A compiled env has no attribute `{name}`. Its parameters are {list(self._params[i])}")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return a parameter of each env, its ``state``, or one of Gymnasium's attributes such as ``spec``."""
        return [self._get_env_attribute(i, attr_name) for i in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Change a parameter of some or all envs from the next step on. This does not recompile the env."""
        for i in self._get_indices(indices):
            self._set_params(i, merge_params(self._params[i], {attr_name: value}))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call ``action_masks``, ``render``, or one of ``Monitor``'s ``get_episode_...`` methods."""
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]
