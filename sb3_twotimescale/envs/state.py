"""The state of a VecEnv as plain data. Envs are never pickled.

An env, a wrapper or a VecEnv opts in with ``get_checkpoint_state()`` and ``set_checkpoint_state(state)``.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

from sb3_twotimescale.envs.stepping import gym_layers, vec_layers
from sb3_twotimescale.envs.workers import call_in_worker
from sb3_twotimescale.storage.plain import as_text, is_plain, plain_entries, require_exact_types

GET, SET = "get_checkpoint_state", "set_checkpoint_state"
HOMES = ("gymnasium.", "stable_baselines3.", "rl_zoo3.")  # a class from elsewhere only shares a name with a known one
# These change nothing that a model sees.
NEUTRAL = "OrderEnforcing PassiveEnvChecker VecCheckNan VecVideoRecorder DummyVecEnv SubprocVecEnv"
RECORDERS = "Monitor VecMonitor RecordEpisodeStatistics RecordVideo"
STATELESS = f"""
    ClipAction ClipReward DtypeObservation FilterObservation FlattenObservation RescaleAction RescaleObservation
    ReshapeObservation TransformAction TransformObservation TransformReward VecExtractDictObs VecTransposeImage
    {NEUTRAL}
"""
# The attributes that hold the state of each class that we know.
KNOWN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(STATELESS.split(), ()),
    **dict.fromkeys(("AcrobotEnv", "MountainCarEnv", "Continuous_MountainCarEnv"), ("state",)),
    **dict.fromkeys(("FrozenLakeEnv", "CliffWalkingEnv"), ("s", "lastaction")),
    "CartPoleEnv": ("state", "steps_beyond_terminated"),
    "PendulumEnv": ("state", "last_u"),
    "TaxiEnv": ("s", "lastaction", "fickle_step"),
    "BlackjackEnv": ("dealer", "player"),
    "TimeLimit": ("_elapsed_steps",),
    "Monitor": ("rewards", "total_steps"),
    "RecordEpisodeStatistics": ("episode_count", "episode_returns", "episode_lengths"),
    "VecMonitor": ("episode_count", "episode_returns", "episode_lengths"),
    "VecNormalize": ("returns", "old_obs", "old_reward"),
    "StackedObservations": ("stacked_obs",),
}
CAR = "min_position max_position max_speed goal_position goal_velocity"
# The attributes that define each of them, which a script or a curriculum may change.
PARAMETERS = {
    "CartPoleEnv": """gravity masscart masspole total_mass length polemass_length force_mag tau kinematics_integrator
        theta_threshold_radians x_threshold _sutton_barto_reward""",
    "AcrobotEnv": """dt LINK_LENGTH_1 LINK_LENGTH_2 LINK_MASS_1 LINK_MASS_2 LINK_COM_POS_1 LINK_COM_POS_2 LINK_MOI
        MAX_VEL_1 MAX_VEL_2 AVAIL_TORQUE torque_noise_max book_or_nips""",
    "MountainCarEnv": f"{CAR} force gravity",
    "Continuous_MountainCarEnv": f"{CAR} min_action max_action power",
    "PendulumEnv": "max_speed max_torque dt g m l",
    "FrozenLakeEnv": "P initial_state_distrib",
    "CliffWalkingEnv": "P initial_state_distrib",
    "TaxiEnv": "initial_state_distrib fickle_passenger fickle_probability",
    "BlackjackEnv": "natural sab",
    "TimeLimit": "_max_episode_steps",
    "VecNormalize": "clip_obs clip_reward gamma epsilon norm_obs norm_reward training",
}
ALIASES = {"PatchedTimeLimit": "TimeLimit"}  # importing the zoo swaps this wrapper for its own


class CannotRestore(Exception):
    """Episodes can't be continued; the message says why."""


class Layer:
    """One env, wrapper or VecEnv."""

    def __init__(self, target: Any, is_env: bool = False) -> None:
        self.target = target
        self.is_env = is_env
        cls = type(target)
        self.opts_in = hasattr(cls, GET)
        self.name = ALIASES.get(cls.__name__, cls.__name__)
        self.known = self.name in KNOWN and cls.__module__.startswith(HOMES)

    def state_names(self) -> tuple[str, ...]:
        return ("np_random",) * self.is_env + (KNOWN[self.name] if self.known else ())

    def parameters(self) -> dict[str, Any]:
        names = PARAMETERS.get(self.name, "").split() if self.known else []
        return plain_entries({name: getattr(self.target, name) for name in names if hasattr(self.target, name)})


def _on_gym_layers(env: Any, function: Callable[..., Any], items: list[Any] | None) -> list[Any]:
    *wrappers, inner = gym_layers(env)
    return _on_layers([*map(Layer, wrappers), Layer(inner, is_env=True)], function, items)


def _on_layers(layers: list[Layer], function: Callable[..., Any], items: list[Any] | None) -> list[Any]:
    return list(map(function, layers) if items is None else map(function, layers, items))


def visit(venv: VecEnv, function: Callable[..., Any], items: list[Any] | None = None) -> list[Any]:
    """Call ``function`` on every ``Layer`` under ``venv`` from the outside in, in whichever process holds it.

    :param items: a second argument for each layer
    """
    layers: list[Layer] = []
    for layer in vec_layers(venv):
        if type(layer) is VecFrameStack:
            stacks = getattr(layer.stacked_obs, "sub_stacked_observations", {None: layer.stacked_obs})
            layers += map(Layer, stacks.values())
        else:
            layers.append(Layer(layer))
    results, base = _on_layers(layers, function, items), layers[-1].target
    for index in range(base.num_envs if isinstance(base, DummyVecEnv | SubprocVecEnv) else 0):
        rest = None if items is None else items[len(results) :]
        if isinstance(base, SubprocVecEnv):
            results += call_in_worker(base, index, _on_gym_layers, function, rest)
        else:
            results += _on_gym_layers(base.envs[index], function, rest)
    return results


def _get(layer: Layer) -> dict[str, Any]:
    attributes = {name: getattr(layer.target, name, None) for name in layer.state_names()}
    state = {"name": layer.name, "attributes": attributes, "parameters": layer.parameters()}
    if layer.opts_in:
        state["own"] = getattr(layer.target, GET)()
        require_exact_types(state["own"], f"{layer.name}.{GET}")
    elif not layer.known:
        state["obstacle"] = f"{layer.name} has no `{GET}` and `{SET}` methods"
    if not is_plain(state):
        return {"name": layer.name, "attributes": {}, "obstacle": f"the state of {layer.name} is not plain data"}
    return state


def _outline(layer: Layer) -> tuple[str, bool, bool]:
    return layer.name, layer.opts_in, layer.known


def _set_parameters(layer: Layer, state: dict[str, Any]) -> list[str]:
    """:return: the parameters of an env that were neither the saved ones nor those that it was made with"""
    saved, own = state.get("parameters", {}), layer.parameters()
    changed = [name for name in own if name in saved and as_text(own[name]) != as_text(saved[name])]
    for name in changed:
        setattr(layer.target, name, saved[name])
    if not (changed and layer.is_env):
        return []
    made = type(layer.target)(**getattr(layer.target.spec, "kwargs", {}))
    return [f"{layer.name}.{name}" for name in changed if as_text(own[name]) != as_text(getattr(made, name))]


def _set(layer: Layer, state: dict[str, Any]) -> None:
    for name in layer.state_names():
        if name in state["attributes"]:
            setattr(layer.target, name, deepcopy(state["attributes"][name]))
    if "own" in state:
        getattr(layer.target, SET)(state["own"])


def get_layers(venv: VecEnv) -> list[dict[str, Any]]:
    """All that can be had of each layer's state. An ``obstacle`` in one says why its episode can't be continued."""
    return visit(venv, _get)


def _require_layers(venv: VecEnv, states: list[dict[str, Any]]) -> None:
    outlines = visit(venv, _outline)
    if [name for name, _, _ in outlines] != [state["name"] for state in states]:
        raise CannotRestore("the env or its wrappers differ from the saved ones")
    for (name, opts_in, known), state in zip(outlines, states, strict=True):
        if not (opts_in if "own" in state else known or "obstacle" in state):
            raise CannotRestore(f"{name} is not the saved class of that name")


def set_parameters(venv: VecEnv, states: list[dict[str, Any]]) -> list[str]:
    """Give known envs and wrappers the saved parameters, such as a pole's length.

    :return: the names of those that a user had set to something else
    :raise CannotRestore: if the envs aren't built like the saved ones
    """
    _require_layers(venv, states)
    return sorted({name for names in visit(venv, _set_parameters, states) for name in names})


def set_layers(venv: VecEnv, states: list[dict[str, Any]]) -> None:
    """Reset the envs, and give them the state from ``get_layers``.

    :raise CannotRestore: if they aren't built like the saved ones
    """
    _require_layers(venv, states)
    venv.reset()
    visit(venv, _set, states)


def _spec_entries(spec: Any) -> dict[str, Any]:
    arguments = plain_entries(getattr(spec, "kwargs", {}))
    return {"id": getattr(spec, "id", None)} | {name: x for name, x in arguments.items() if name != "render_mode"}


def _describe(layer: Layer) -> dict[str, Any]:
    spec = getattr(layer.target, "spec", None) if layer.is_env else vars(layer.target).get("spec")
    made_with = _spec_entries(spec) if spec else {}
    return {"name": layer.name, "made_with": made_with, "parameters": layer.parameters()}


def describe(venv: VecEnv, parameters: bool = False) -> dict[str, str]:
    """What tells this env from another: its layers, and the ids and arguments that it was made with.

    :param parameters: add the present parameters of known envs
    """
    layers = [x for x in visit(venv, _describe) if x["name"] not in f"{NEUTRAL} {RECORDERS}".split()]
    values: dict[str, list[str]] = {"layers": [layer["name"] for layer in layers]}
    for layer in layers:
        for name, value in (layer["made_with"] | (layer["parameters"] if parameters else {})).items():
            values.setdefault(f"{layer['name']}.{name}", []).append(as_text(value))
    return {name: ", ".join(texts[:1] if len(set(texts)) == 1 else texts) for name, texts in values.items()}
