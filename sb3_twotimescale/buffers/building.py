"""Choosing a model's replay buffer and the way into it, and keeping it true to the envs."""

import math
import warnings
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_twotimescale.buffers.extended import (
    EXPONENTS,
    EXTENDED,
    Extended,
    ExtendedNStepReplayBuffer,
    ExtendedReplayBuffer,
)
from sb3_twotimescale.buffers.n_step import ContiguousNStepReplayBuffer
from sb3_twotimescale.buffers.replay import Replay, drawn_replay, odd_array
from sb3_twotimescale.common.frame_buffer import FrameStackReplayBuffer
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.recognition import why_not_stock

KNOWN_BUFFERS = (*EXTENDED, *EXTENDED.values())
N_STEP_SUBCLASSES: dict[type, type] = {
    ReplayBuffer: ContiguousNStepReplayBuffer,
    NStepReplayBuffer: ContiguousNStepReplayBuffer,
    ExtendedReplayBuffer: ExtendedNStepReplayBuffer,
}
# The attributes of a buffer that the way through its arrays relies on.
LAYOUT = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "buffer_size", "n_envs"),
    *("optimize_memory_usage", "next_action_masks", "priorities", "slots", *EXPONENTS),
)


def stacked_frames(env: VecEnv) -> int:
    """How many frames an image observation of ``env`` stacks; 1 if it is none or not known to."""
    space, layer = env.observation_space, env
    while isinstance(layer, VecEnvWrapper) and not isinstance(layer, VecFrameStack):
        layer = layer.venv
    count = layer.stacked_obs.n_stack if isinstance(layer, VecFrameStack) else getattr(layer, "n_stacked_frames", 1)
    is_image = isinstance(space, spaces.Box) and len(space.shape) == 3
    return count if is_image and space.shape[0] % count == 0 else 1  # type: ignore[index]


def transition_bytes(space: spaces.Space, copies: float) -> int:
    """The memory for one transition that stores ``copies`` observations."""
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return round(copies * sum(math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)) + 20


def choose_buffer(model: Any) -> tuple[type[ReplayBuffer], dict[str, Any]]:
    """The class and options of a model's buffer. It refuses one that can't fit in memory."""
    kind, options, space = model.replay_buffer_class, {}, model.observation_space
    if kind is None:
        returns = {"n_steps": model.n_steps, "gamma": model.gamma}
        if model.env is not None and (n_stack := stacked_frames(model.env)) > 1:
            kind, options = FrameStackReplayBuffer, returns | {"n_stack": n_stack}
        elif isinstance(space, spaces.Dict):
            kind = DictReplayBuffer
        else:
            kind, options = (ContiguousNStepReplayBuffer, returns) if model.n_steps > 1 else (ReplayBuffer, {})
    options = model.replay_buffer_kwargs | options | ({"env": model.env} if issubclass(kind, HerReplayBuffer) else {})

    copies = 1 if model.optimize_memory_usage else 2
    if kind is FrameStackReplayBuffer:
        copies = 1 / options["n_stack"]
    needed, memory = model.buffer_size * transition_bytes(space, copies), psutil.virtual_memory().total
    if needed > memory and kind in (*KNOWN_BUFFERS, HerReplayBuffer):  # others may compress
        raise ValueError(
            f"`buffer_size` = {model.buffer_size:,} needs {needed / 1e9:,.1f} GB, "
            f"and this machine has {memory / 1e9:,.1f} GB of memory"
        )
    return _extended(model, kind, options) if model.use_masking or model.prioritized_replay else (kind, options)


def _extended(model: Any, kind: type, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    setting = "`use_masking`" if model.use_masking else "`prioritized_replay`"
    if model.optimize_memory_usage:
        raise ValueError(f"{setting} can't be combined with `optimize_memory_usage`")
    if not issubclass(extended := EXTENDED.get(kind, kind), Extended):
        raise ValueError(
            f"{setting} can't be combined with {kind.__name__}. A `replay_buffer_class` must then extend one of those "
            f"in {Extended.__module__}."
        )
    own = {"masked": model.use_masking, "prioritized": model.prioritized_replay}
    return extended, options | own | {name: getattr(model, name) for name in EXPONENTS}


def set_return_length(buffer: Any, n_steps: int, gamma: float) -> None:
    """Make a buffer sample returns of up to ``n_steps``, if its class or our subclass of that can."""
    if n_steps > 1 and type(buffer) in N_STEP_SUBCLASSES and not buffer.optimize_memory_usage:
        buffer.__class__ = N_STEP_SUBCLASSES[type(buffer)]
        buffer.n_steps = n_steps
    if hasattr(buffer, "n_steps"):
        buffer.n_steps = n_steps
        buffer.gamma = gamma


def open_replay(buffer: Any, normalizer: VecNormalize | None, stream: Stream, fingerprint: Fingerprint) -> Replay:
    """The quickest way to ``buffer`` that does what its methods would, for as long as ``fingerprint`` holds."""
    fingerprint.watch_object(buffer, LAYOUT)
    for store in (vars(buffer).get(name) for name in LAYOUT[:2]):
        if isinstance(store, dict):
            fingerprint.watch(store)
    reason = (
        why_not_stock(buffer, *(EXTENDED.values() if isinstance(buffer, Extended) else EXTENDED))
        or (normalizer is not None and why_not_stock(normalizer, VecNormalize))
        or (buffer.optimize_memory_usage and "`optimize_memory_usage` is on")
        or odd_array(buffer)
    )
    return Replay(buffer, normalizer, stream, reason) if reason else drawn_replay(buffer, normalizer, stream)


def end_trajectories(buffer: Any) -> None:
    """Mark the newest transitions as cut off, because the envs have been reset."""
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it explains an option of `load_replay_buffer`
            buffer.truncate_last_trajectory()
    elif getattr(buffer, "n_steps", 1) > 1 and buffer.size():
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1
    elif getattr(buffer, "optimize_memory_usage", False) and buffer.size():
        buffer.dones[buffer.pos - 1] = 1  # its next observation is about to be overwritten


def require_fitting(buffer: Any, model: Any) -> None:
    """Refuse a buffer that was made for other envs or settings than the model's."""
    space, is_extended = model.observation_space, isinstance(buffer, Extended)
    for what, own, theirs in [
        ("number of envs", model.n_envs, getattr(buffer, "n_envs", model.n_envs)),
        ("`use_masking`", model.use_masking, is_extended and buffer.next_action_masks is not None),
        ("`prioritized_replay`", model.prioritized_replay, is_extended and buffer.priorities is not None),
        ("shape of observations", get_obs_shape(space), get_obs_shape(getattr(buffer, "observation_space", space))),
    ]:
        if own != theirs:
            raise ValueError(f"The replay buffer's {what} is {theirs}, but the model's is {own}")
