"""An SB3 ``VecEnv`` that adds SB3's Atari episode boundaries, rewards and logging to the native vector env."""

import os
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_twotimescale import checks
from sb3_twotimescale.atari.emulators import FRAMES_PER_SECOND, Renderer, make_native_env
from sb3_twotimescale.atari.ids import ID_DEFAULTS, get_supported_spec

_NO_FRAME_LIMIT = 2**31 - 2
# The error for a method that is called out of order, by the env's current phase.
_PHASE_ERRORS = {
    "new": "Call `reset` first",
    "ready": "Call `step_async` before `step_wait`",
    "sent": "A step is pending. Call `step_wait` or `reset`",
    "busy": "The last call to this env was interrupted. Call `reset`",
    "closed": "This env is closed",
}


def make_atari_env(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    *,
    monitor_dir: str | os.PathLike | None = None,
    render_mode: str | None = None,
    terminal_on_life_loss: bool = True,
    clip_reward: bool = True,
    frame_stack: int = 4,
    frame_skip: int = 4,
    screen_size: int = 84,
    noop_max: int = 30,
    action_repeat_probability: float | None = None,
    full_action_space: bool | None = None,
    max_episode_frames: int | None = None,
    n_threads: int | None = None,
) -> "AtariVecEnv":
    """Make ``n_envs`` copies of a game, with stacked greyscale frames of shape (frame_stack, screen_size, screen_size).

    It replaces SB3's ``make_atari_env``, ``VecFrameStack`` and ``VecTransposeImage`` together.

    :param env_id: such as ``PongNoFrameskip-v4`` or ``ALE/Pong-v5``
    :param n_envs: the number of parallel games
    :param seed: env i gets ``seed + i``
    :param monitor_dir: the directory for ``monitor.csv``, which has a row for each complete game
    :param render_mode: ``"rgb_array"`` or ``"human"``; either doubles the cost of a step
    :param terminal_on_life_loss: end the episode, but not the game, when a life is lost
    :param clip_reward: return the sign of each reward; logged scores are not clipped
    :param frame_stack: frames in an observation, the newest last
    :param frame_skip: emulator frames in a step, overriding the id's frame skip
    :param screen_size: the height and width of a frame
    :param noop_max: a game starts with a random number of no-op frames in ``range(noop_max)``
    :param action_repeat_probability: the probability that a frame repeats the previous action; by default the id's
    :param full_action_space: use all 18 actions; by default the id's
    :param max_episode_frames: the time limit of a game; by default the id's
    :param n_threads: emulator threads; by default one per env, up to the number of usable cores
    """
    spec = get_supported_spec(env_id)
    id_kwargs = ID_DEFAULTS | spec.kwargs
    if action_repeat_probability is None:
        action_repeat_probability = id_kwargs["repeat_action_probability"]
    if full_action_space is None:
        full_action_space = id_kwargs["full_action_space"]
    if max_episode_frames is None:
        max_episode_frames = id_kwargs["max_num_frames_per_episode"] or _NO_FRAME_LIMIT
    if n_threads is None:
        n_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    n_envs = checks.integer("n_envs", n_envs, 1)
    screen_size = checks.integer("screen_size", screen_size, 1)
    settings = {
        "game": id_kwargs["game"],
        "num_envs": n_envs,
        "num_threads": min(n_envs, checks.integer("n_threads", n_threads, 1)),
        "stack_num": checks.integer("frame_stack", frame_stack, 1),
        "frameskip": checks.integer("frame_skip", frame_skip, 1),
        "img_height": screen_size,
        "img_width": screen_size,
        "noop_max": checks.integer("noop_max", noop_max, 0),
        "repeat_action_probability": checks.number("action_repeat_probability", action_repeat_probability, 0, 1),
        "full_action_space": checks.flag("full_action_space", full_action_space),
        "max_num_frames_per_episode": checks.integer("max_episode_frames", max_episode_frames, 1, _NO_FRAME_LIMIT),
    }
    return AtariVecEnv(
        spec,
        settings,
        seed=None if seed is None else checks.integer("seed", seed, 0),
        monitor_dir=monitor_dir,
        render_mode=checks.choice("render_mode", render_mode, (None, "rgb_array", "human")),
        terminal_on_life_loss=checks.flag("terminal_on_life_loss", terminal_on_life_loss),
        clip_reward=checks.flag("clip_reward", clip_reward),
    )


class AtariVecEnv(VecEnv):
    """ale-py's native vector env with the episodes, rewards and logging of SB3. ``make_atari_env`` builds it.

    The native env steps all games together, so FIRE can't be sent to one game during its reset as in SB3.
    Instead, the first action of each episode is replaced by FIRE.

    :param spec: the id's entry in Gymnasium's registry
    :param settings: arguments of ale-py's ``AtariVectorEnv``
    :param seed: env i gets ``seed + i``; None samples a seed
    :param monitor_dir: the directory for ``monitor.csv``, or None for no file
    :param render_mode: ``"rgb_array"``, ``"human"`` or None
    :param terminal_on_life_loss: whether a lost life ends the episode
    :param clip_reward: whether each reward is replaced by its sign
    """

    returns_new_arrays = True  # a model can store the observations without copying them

    def __init__(
        self,
        spec: EnvSpec,
        settings: dict[str, Any],
        *,
        seed: int | None,
        monitor_dir: str | os.PathLike | None,
        render_mode: str | None,
        terminal_on_life_loss: bool,
        clip_reward: bool,
    ) -> None:
        self.spec = spec
        self.render_mode = render_mode
        self.terminal_on_life_loss = terminal_on_life_loss
        self.clip_reward = clip_reward
        self.n_stacked_frames: int = settings["stack_num"]
        self._settings = settings
        self._start_emulators()
        super().__init__(
            settings["num_envs"], self._native_env.single_observation_space, self._native_env.single_action_space
        )
        self.metadata["render_fps"] = FRAMES_PER_SECOND / settings["frameskip"]
        action_names = [action.name for action in self._native_env.ale.get_action_set()]
        self._n_actions = len(action_names)
        self._fire_action = action_names.index("FIRE") if "FIRE" in action_names else None
        self._start_time = time.time()  # checkpoints store this attribute by name
        self._writer = None
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._start_time, "env_id": spec.id}
            self._writer = ResultsWriter(os.path.join(monitor_dir, Monitor.EXT), header)
        self.seed(seed)

    def _start_emulators(self) -> None:
        self._native_env: Any = make_native_env(self._settings)  # None after `close`
        self._renderer = Renderer(self._settings, self.render_mode == "human") if self.render_mode else None
        self._phase = "new"

    def _check_phase(self, phase: str) -> None:
        """Raise unless the env is in ``phase``. Out of order, the native env would hang or return stale results."""
        if self._phase != phase:
            raise RuntimeError(_PHASE_ERRORS[self._phase])

    def reset(self) -> np.ndarray:
        """Start a new game in every env, even if lives remain."""
        if self._phase in ("sent", "busy"):
            self._start_emulators()
            self.seed(self._seeds[0])
        if self._phase != "new":
            self._check_phase("ready")
        self._phase = "busy"
        seeds = np.array([_make_emulator_seed(seed) for seed in self._seeds])
        observations, info = self._native_env.reset(seed=seeds)
        if self._renderer:
            self._renderer.reset(seeds)
        self._reset_seeds()
        self._reset_options()
        self._lives = info["lives"].tolist()
        self._scores = [0.0] * self.num_envs
        self._first_frames = _get_first_frames(info).tolist()
        self._episode_steps = [0] * self.num_envs
        self.reset_infos = [{"lives": lives} for lives in self._lives]
        self._phase = "ready"
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """Send ``actions`` to the emulators, which step in background threads."""
        self._check_phase("ready")
        action_list = np.ravel(actions).tolist()
        if len(action_list) != self.num_envs or not all(action in range(self._n_actions) for action in action_list):
            raise ValueError(
                f"`actions` must be {self.num_envs} integer(s) from 0 to {self._n_actions - 1}, not {actions!r}"
            )
        if self._fire_action is not None and 0 in self._episode_steps:
            action_list = [
                action if step_count else self._fire_action
                for action, step_count in zip(action_list, self._episode_steps, strict=True)
            ]
        native_actions = np.array(action_list, dtype=np.int32)
        self._phase = "busy"
        self._native_env.send(native_actions)
        if self._renderer:
            self._renderer.step(native_actions)
        self._phase = "sent"

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the step. The returned arrays are newly allocated, and later steps do not modify them."""
        self._check_phase("sent")
        self._phase = "busy"
        observations, raw_rewards, terminated, truncated, native_info = self._native_env.recv()
        dones = terminated | truncated
        infos = []
        rows = zip(raw_rewards.tolist(), dones.tolist(), native_info["lives"].tolist(), strict=True)
        for i, (reward, game_over, lives) in enumerate(rows):
            info = {"lives": lives, "TimeLimit.truncated": False}
            self._scores[i] += reward
            self._episode_steps[i] += 1
            stack = native_info["final_obs"] if game_over else observations
            stale_frame_count = self.n_stacked_frames - 1 - self._episode_steps[i]
            if stale_frame_count > 0:
                stack[i, :stale_frame_count] = 0  # the native env does not clear its stack when a life is lost
            if game_over or (self.terminal_on_life_loss and 0 < lives < self._lives[i]):
                dones[i] = True
                info["terminal_observation"] = stack[i].copy()
                observations[i, :-1] = 0
                self._episode_steps[i] = 0
                self.reset_infos[i] = {"lives": lives}
            if game_over:
                info["lives"] = self._lives[i] if truncated[i] else 0  # `lives` is already the next game's
                info["TimeLimit.truncated"] = bool(truncated[i])
                info["episode"] = self._log_game(i, int(_get_first_frames(native_info)[i]))
            self._lives[i] = lives
            infos.append(info)
        self._phase = "ready"
        rewards = np.sign(raw_rewards) if self.clip_reward else raw_rewards
        return observations, rewards.astype(np.float32), dones, infos

    def _log_game(self, i: int, next_first_frame: int) -> dict[str, float]:
        """Log and return the record of the finished game of env ``i``. As in SB3, its length is in emulator frames."""
        length = (next_first_frame - self._first_frames[i]) % 2**32  # the emulator counts in 32 bits
        record = {"r": self._scores[i], "l": length, "t": round(time.time() - self._start_time, 6)}
        self._scores[i] = 0.0
        self._first_frames[i] = next_first_frame
        if self._writer:
            self._writer.write_row(record)
        return record

    def get_checkpoint_parameters(self) -> dict[str, object]:
        """Return the settings that a resumed job must not change."""
        settings = {name: value for name, value in self._settings.items() if name != "num_threads"}
        return settings | {"terminal_on_life_loss": self.terminal_on_life_loss, "clip_reward": self.clip_reward}

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        if self._renderer:
            self._renderer.close()
        # The threads of a native env only stop when it is garbage collected.
        self._native_env = None
        self._renderer = None
        self._phase = "closed"

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return each game's screen in colour and at full size."""
        return list(self._renderer.images) if self._renderer else [None] * self.num_envs

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if self.render_mode == "human":
            return None  # as in Gymnasium, each step draws the window
        return super().render(mode)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Return True for ``Monitor``, which this class implements, so that evaluation counts complete games."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute that the games share, such as ``spec`` or ``render_mode``."""
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"Can't set `{attr_name}`: the games run in C++, with no Python env for each")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"Can't call `{method_name}`: the games run in C++, with no Python env for each")


def _make_emulator_seed(seed: int | None) -> int:
    """Hash a seed of any size into the emulator's 31 bits; -1 means no reseeding."""
    return -1 if seed is None else int(np.random.SeedSequence(seed).generate_state(1)[0]) >> 1


def _get_first_frames(info: dict[str, np.ndarray]) -> np.ndarray:
    """Return each emulator's frame count at the start of its current game."""
    return info["frame_number"] - info["episode_frame_number"]
