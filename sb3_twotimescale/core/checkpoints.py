"""Checkpoints: all that a run needs to go on exactly as it would have."""

import warnings
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.her import HerReplayBuffer

from sb3_twotimescale.core import identity, saving, steps
from sb3_twotimescale.core.audience import family
from sb3_twotimescale.engines.randomness import derive_seed
from sb3_twotimescale.envs import state as env_state
from sb3_twotimescale.envs.normalization import get_statistics
from sb3_twotimescale.settings import Withheld
from sb3_twotimescale.storage.archive import Location, open_archive
from sb3_twotimescale.storage.migrations import default_layout_1
from sb3_twotimescale.storage.plain import is_plain, plain_entries

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm as Model

BUFFER_CONTEXT = ("env", "device", "observation_space", "action_space")
# The settings that take effect only when the policy, or the replay buffer, is built.
SHAPES_POLICY = {"policy_class", "policy_kwargs", "use_sde"}
SHAPES_REPLAY = {"buffer_size", "n_steps", "optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs"}


class Checkpoint(NamedTuple):
    """The contents of a file. ``job`` is empty unless a ``ResumableCheckpoint`` wrote it."""

    name: str
    data: dict[str, Any]
    weights: dict[str, Any]
    run: dict[str, Any]
    buffer: dict[str, Any]
    statistics: dict[str, Any]
    job: dict[str, Any]


def supervised(callback: BaseCallback, cleanup: ExitStack) -> BaseCallback:
    """The callback for ``learn`` to call. A ``ResumableCheckpoint`` acts before and after all others, so it wraps them.

    :param cleanup: closes when ``learn`` ends, however it does
    """
    keepers: list[Any] = [member for member in family(callback) if hasattr(type(member), "_supervise")]
    if len(keepers) > 1:
        raise ValueError("`learn` takes one ResumableCheckpoint, since a job can resume from only one folder")
    return cleanup.enter_context(keepers[0]._supervise(callback)) if keepers else callback


def save(model: "Model", path: Location, job: dict[str, Any] | None = None) -> None:
    model._settle()
    buffer = vars(model).get(model.BUFFER)
    contents = {} if buffer is None else {name: x for name, x in vars(buffer).items() if name not in BUFFER_CONTEXT}
    sections = {"run": _open_run(model), "buffer": contents, "statistics": get_statistics(model._vec_normalize_env)}
    stale = ["_last_obs"] if steps.envs_were_disturbed(model) else []
    saving.write(model, path, stale, (), sections | {"job": job or {}})


def _open_run(model: "Model") -> dict[str, Any]:
    """What a checkpoint holds besides the model's attributes and buffer."""
    run = model._run
    streams = [model._stream.get_state(), model._predict_stream.get_state(), model.action_space.np_random]
    pending = run.pending and (*run.pending[:-1], list(map(plain_entries, run.pending[-1])))
    state = {"streams": streams, "collected": run.collected, "pending": pending, "n_envs": model.n_envs}
    state["episodes"] = None
    if model.env is not None:
        state["env"] = env_state.describe(model.env)
        if model._last_obs is not None:
            state["episodes"] = env_state.get_layers(model.env)
    return state | model._checkpoint_extras()


def load(kind: Any, path: Location, env: Any, device: th.device | str, allow_pickle: bool, changes: Any) -> Any:
    if env is None:
        raise ValueError("`load_checkpoint` needs an `env`. To predict without one, use `load`.")
    with open_archive(path, allow_pickle) as archive:
        archive.require_algorithm(kind._library_class().__name__)
        checkpoint = Checkpoint(archive.name, {}, {}, **{"job": {}} | archive.run())
    model = kind.load(path, env, device, force_reset=False, allow_pickle=allow_pickle, **changes)
    _check_run(model, checkpoint)
    if difference := identity.env_difference(model, checkpoint.run.get("env"), parameters=False):
        checkpoint.run["episodes"] = "the env's `{}` was {} and is now {}".format(*difference)
    if ("n_steps" if model.BUFFER == "rollout_buffer" else "buffer_size") in changes:
        buffer_size = getattr(model, model.BUFFER).buffer_size
        _require_equal("buffer size", checkpoint.buffer.get("buffer_size", buffer_size), buffer_size)
    _resume(model, checkpoint)
    for name in changes:  # the buffer has come back with the old ones
        model._on_setting(name)
    return model


def read(model: "Model", path: Location, allow_pickle: bool) -> Checkpoint:
    with open_archive(path, allow_pickle) as archive:
        archive.require_algorithm(model._library_class().__name__)
        return Checkpoint(archive.name, archive.data({}), archive.weights(), **{"job": {}} | archive.run())


def require_same_run(model: "Model", checkpoint: Checkpoint) -> None:
    """:raise OtherRun: unless the model's script gave the same settings and env as the checkpoint's"""
    origin = checkpoint.job.get("origin")
    identity.require_same_settings(model, checkpoint.name, checkpoint.data, origin)
    _check_run(model, checkpoint)
    identity.require_same_env(model, checkpoint.name, checkpoint.data, checkpoint.run, origin)


def restore(model: "Model", path: Location, allow_pickle: bool) -> None:
    checkpoint = read(model, path, allow_pickle)
    require_same_run(model, checkpoint)
    apply(model, checkpoint)


def apply(model: "Model", checkpoint: Checkpoint) -> None:
    """Bring a model to the state of a checkpoint of its own run."""
    data = {"_last_obs": None} | checkpoint.data
    names = {*model._setting_names(), *saving.NEEDED_TO_PREDICT} & data.keys()
    _take_settings(model, {name: data.pop(name) for name in names}, checkpoint)
    left_out = {saving.NORMALIZATION, *("start_time", "_total_timesteps") * (model._plan is not None)}
    saving.assign(model, {name: x for name, x in data.items() if name not in left_out and not isinstance(x, Withheld)})
    model._num_timesteps_at_start, model._envs_left_at = model.num_timesteps, None
    saving.take_weights(model, checkpoint.weights, data)
    _resume(model, checkpoint)


def _take_settings(model: "Model", saved: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Take the values that the run has changed, or that were the defaults when it began."""
    changed = {
        name: value
        for name, value in saved.items()
        if name not in identity.FREE_TO_CHANGE
        and is_plain({name: value})
        and identity.setting_text(name, value) != identity.setting_text(name, vars(model).get(name))
    }
    if not is_plain(layout := saved["policy_kwargs"]):  # the script's own objects stand in for the pickled ones
        if isinstance(layout, Withheld):
            layout = _plain_layout(model, saved, checkpoint)
        own = {key: value for key, value in model.policy_kwargs.items() if not is_plain({key: value})}
        if identity.setting_text("", plain_entries(layout)) != identity.setting_text(
            "", plain_entries(model.policy_kwargs)
        ):
            changed["policy_kwargs"] = plain_entries(layout) | own
    saving.assign(model, changed)
    if changed.keys() & SHAPES_REPLAY:
        vars(model).pop("replay_buffer", None)
    if changed.keys() & SHAPES_POLICY:
        streams, model._known_parameters = (model._stream, model._predict_stream), None
        model._setup_model()
        model._stream, model._predict_stream = streams  # a running `learn` has entered them


def _plain_layout(model: "Model", saved: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """The plain entries of the checkpoint's ``policy_kwargs``, which it has only as a pickle."""
    own = plain_entries(model.policy_kwargs)
    if checkpoint.data["_choices"]["given"] is not None:
        return checkpoint.job.get("layout", own)
    given = {key: value for key, value in own.items() if identity.LAYOUT + key in model._choices.first_settings}
    names = (model._library_class().__name__, getattr(saved["policy_class"], "__name__", ""))
    return checkpoint.job.get("layout", default_layout_1(*names, checkpoint.weights["policy"]) | given)


def _require_equal(name: str, saved: Any, present: Any) -> None:
    if saved != present:
        raise identity.OtherRun(
            f"The checkpoint's {name}: {saved}; this model's: {present}. To change that, use `load`."
        )


def _check_run(model: "Model", checkpoint: Checkpoint) -> None:
    for value in (*checkpoint.run.values(), *checkpoint.buffer.values(), *checkpoint.statistics.values()):
        if isinstance(value, Withheld):
            raise value.refusal()
    _require_equal("number of envs", checkpoint.run["n_envs"], model.n_envs)
    _require_equal("VecNormalize statistics", [*checkpoint.statistics], [*get_statistics(model._vec_normalize_env)])


def _resume(model: "Model", checkpoint: Checkpoint) -> None:
    assert model.env is not None
    run, buffer = checkpoint.run, getattr(model, model.BUFFER)
    if (cls := run.get("replay_buffer_class")) is not None:
        context = {name: getattr(buffer, name) for name in BUFFER_CONTEXT if name != "env"}
        buffer = vars(model)[model.BUFFER] = cls.__new__(cls)
        vars(buffer).update(context)
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = model.env
    vars(buffer).update(checkpoint.buffer)
    model._run.collected, model._run.pending = run["collected"], run["pending"]
    if not _continue_episodes(model, checkpoint):
        model._last_obs = model._run.collected = model._run.pending = None
        if model.seed is not None:
            model.env.seed(derive_seed(model.seed, model.num_timesteps) if model.num_timesteps else model.seed)
    for name, statistics in checkpoint.statistics.items():
        setattr(model._vec_normalize_env, name, statistics)
    resume_streams(model, run)


def _continue_episodes(model: "Model", checkpoint: Checkpoint) -> bool:
    """Put the envs into the saved episodes, or say why they can't be."""
    assert model.env is not None
    episodes = checkpoint.run["episodes"]
    if episodes is None:
        return False
    try:
        if isinstance(episodes, str):
            raise env_state.CannotRestore(episodes)
        obstacles = [layer["obstacle"] for layer in episodes if "obstacle" in layer]
        with suppress(*[env_state.CannotRestore] * bool(obstacles)):
            overruled = env_state.set_parameters(model.env, episodes)
            if overruled and not (checkpoint.job and checkpoint.data):  # a job's script has been compared already
                warnings.warn(f"The checkpoint's value replaces that of {', '.join(overruled)}.", stacklevel=5)
        if obstacles:
            raise env_state.CannotRestore(obstacles[0])
        with model._stream.active(model.device):
            env_state.set_layers(model.env, episodes)
    except env_state.CannotRestore as reason:
        warnings.warn(f"Training goes on from new episodes, because {reason}.", stacklevel=5)
        return False
    return True


def resume_streams(model: "Model", run: dict[str, Any]) -> None:
    """Give a model the checkpoint's random streams, and the noise that it had drawn from them."""
    model._stream.set_state(run["streams"][0])
    model._predict_stream.set_state(run["streams"][1])
    model.action_space.np_random.bit_generator.state = run["streams"][2].bit_generator.state
    model._resume_extras(run)
