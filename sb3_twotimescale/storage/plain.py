"""Values as plain JSON data, so that loading them runs no code.

Whatever JSON lacks becomes ``{":type:": name, "value": ...}``. A value of any other type makes its whole field a
pickle, which is opened only on request. A subclass of a supported type that has no builder is stored as its base type;
``require_exact_types`` refuses those.
"""

import base64
import importlib
import io
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from sb3_twotimescale.schedules import PowerLaw
from sb3_twotimescale.settings import LinearDecay, Withheld
from sb3_twotimescale.storage.migrations import MigratingUnpickler

TYPE, PICKLE = ":type:", ":serialized:"  # SB3's own keys

# Objects that are rebuilt by calling their class on these attributes.
RECORDS: dict[type, tuple[str, ...]] = {
    PowerLaw: ("scale", "power", "offset"),
    ConstantSchedule: ("val",),
    LinearSchedule: ("start", "end", "end_fraction"),
    FloatSchedule: ("value_schedule",),
    LinearDecay: ("initial_value",),
    TrainFreq: ("frequency", "unit"),
    TrainFrequencyUnit: ("value",),
    GoalSelectionStrategy: ("value",),
}
# The kind of class that each key may name. Under any other key a class must be a torch module.
CLASS_KINDS: dict[str, type] = {
    "policy_class": BasePolicy,
    "features_extractor_class": BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
    "replay_buffer_class": BaseBuffer,
    "rollout_buffer_class": BaseBuffer,
}
# The values of `default_factory` that a stored defaultdict may have, by name.
DEFAULT_FACTORIES: dict[str, type | None] = {"None": None} | {
    cls.__name__: cls for cls in (bool, int, float, str, list, tuple, set, dict, deque, Counter, OrderedDict)
}
SPACE_CLASSES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict)
IMPORTABLE = ("torch.nn.", "torch.optim.", "stable_baselines3.", "sb3_contrib.", "sb3_twotimescale.")


class NotPlain(Exception):
    """A value has no plain form.

    :param value: that value, whose type the message names
    """

    def __init__(self, value: object) -> None:
        description = f"a value of type {type(value).__module__}.{type(value).__qualname__}"
        if isinstance(value, defaultdict):
            description += f" with default_factory={value.default_factory!r}"
        if isinstance(value, np.ndarray):
            description += f" with dtype={value.dtype}"
        super().__init__(description)


class UnknownClass(ValueError):
    """A file names a class that is not at hand."""


def find_class(name: str, key: str) -> type:
    """The class ``module:qualified.name``, if it is of the kind that ``key`` holds and needs no foreign import."""
    module, _, path = name.partition(":")
    try:
        if module.startswith(IMPORTABLE) and "__main__" not in module:
            importlib.import_module(module)
        found: Any = reduce(lambda owner, part: vars(owner)[part], path.split("."), sys.modules[module])
    except (ImportError, KeyError, TypeError):
        raise UnknownClass(f"`{key}` is the class {path} of `{module}`. Import or define it before loading.") from None
    kind = CLASS_KINDS.get(key, th.nn.Module)
    if not (isinstance(found, type) and issubclass(found, kind)):
        raise ValueError(f"`{key}` must be a subclass of {kind.__name__}, but the file names {module}.{path}")
    return found


def _inline_array(array: np.ndarray) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return base64.b64encode(buffer.getvalue()).decode()


def _read_inline_array(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def _space_arguments(space: spaces.Space) -> tuple[str, Any]:
    if isinstance(space, spaces.Box):
        return "Box", (space.low, space.high, space.shape, space.dtype.name)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        discrete = isinstance(space, spaces.Discrete)
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return "Discrete" if discrete else "MultiDiscrete", (sizes, space.start, space.dtype.name)
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", (space.n,)
    if isinstance(space, spaces.Dict):
        return "Dict", (list(space.spaces.items()),)
    raise NotPlain(space)


def _statistics(mean: np.ndarray, var: np.ndarray, count: float) -> RunningMeanStd:
    result = RunningMeanStd()
    result.mean, result.var, result.count = mean, var, count
    return result


def _generator(state: dict[str, Any]) -> np.random.Generator:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]](0)
    bits.state = state
    return np.random.Generator(bits)


def _drifting_noise(last: np.ndarray, *arguments: Any) -> OrnsteinUhlenbeckActionNoise:
    noise = OrnsteinUhlenbeckActionNoise(*arguments)
    noise.noise_prev = last
    return noise


def _noises(base: Any, noises: list[Any]) -> VectorizedActionNoise:
    noise = VectorizedActionNoise(base, len(noises))
    noise.noises[:] = noises
    return noise


BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in RECORDS},
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "dict": lambda *pairs: dict(pairs),
    "deque": deque,
    "defaultdict": lambda factory_name, entries: defaultdict(DEFAULT_FACTORIES[factory_name], entries),
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "Path": Path,
    "device": th.device,
    "scalar": lambda kind, value: np.dtype(kind).type(value),
    "objects": lambda items: np.array(items, dtype=object),
    "tensor": th.from_numpy,
    "Box": spaces.Box,
    "Discrete": lambda n, start, dtype: spaces.Discrete(n, start=start, dtype=dtype),
    "MultiDiscrete": lambda nvec, start, dtype: spaces.MultiDiscrete(nvec, start=start, dtype=dtype),
    "MultiBinary": spaces.MultiBinary,
    "Dict": spaces.Dict,
    "RunningMeanStd": _statistics,
    "Generator": _generator,
    "NormalActionNoise": NormalActionNoise,
    "OrnsteinUhlenbeckActionNoise": _drifting_noise,
    "VectorizedActionNoise": _noises,
}


def _arguments(value: Any) -> tuple[str, Any]:
    """The builder of ``value`` and what to call it with."""
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule"):
        kind = LinearDecay
    if kind in RECORDS:
        return kind.__name__, [getattr(value, name) for name in RECORDS[kind]]
    if kind in (tuple, set):
        return kind.__name__, value
    if isinstance(value, dict):
        return "dict", value.items()
    if kind is deque:
        return "deque", (list(value), value.maxlen)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return "scalar", (value.dtype.str, value.item())
    if kind is np.ndarray:
        return "objects", (value.tolist(),)
    if kind is th.Tensor:
        return "tensor", (value.numpy(force=True),)
    if kind is RunningMeanStd:
        return "RunningMeanStd", (value.mean, value.var, value.count)
    if kind is np.random.Generator:
        return "Generator", (value.bit_generator.state,)
    if kind is NormalActionNoise:
        return kind.__name__, (value._mu, value._sigma, np.dtype(value._dtype).name)
    if kind is OrnsteinUhlenbeckActionNoise:
        drift = (value._mu, value._sigma, value._theta, value._dt, value.initial_noise)
        return kind.__name__, (value.noise_prev, *drift, np.dtype(value._dtype).name)
    if kind is VectorizedActionNoise:
        return kind.__name__, (value.base_noise, value.noises)
    return _space_arguments(value)


def _get_subtype_arguments(value: object) -> tuple[str, tuple[object, ...]] | None:
    """The builder and arguments that preserve the type of a value that is otherwise stored as a dict or a str."""
    if type(value) is Counter or type(value) is OrderedDict:
        return type(value).__name__, (dict(value),)
    if type(value) is defaultdict:
        for name, factory in DEFAULT_FACTORIES.items():
            if value.default_factory is factory:
                return "defaultdict", (name, dict(value))
    if type(value) is type(Path()):
        return "Path", (str(value),)
    if type(value) is th.device:
        return "device", (str(value),)
    return None


def _is_stored_as_base_type(value: object) -> bool:
    """Whether a value that ``_get_subtype_arguments`` does not cover would be decoded as another type."""
    if isinstance(value, np.generic) or type(value) is bool:
        return False
    if isinstance(value, np.ndarray) and value.dtype.names:
        return True
    base_types = (int, float, str, dict, np.ndarray, PurePath, *SPACE_CLASSES)
    return isinstance(value, base_types) and type(value) not in base_types


class Codec:
    """Writes and reads plain data.

    :param store_array: keeps an array and returns JSON that stands for it
    :param fetch_array: its inverse
    """

    def __init__(
        self,
        store_array: Callable[[np.ndarray], Any] = _inline_array,
        fetch_array: Callable[[Any], np.ndarray] = _read_inline_array,
        allow_pickle: bool = False,
    ) -> None:
        self._store_array, self._fetch_array, self._allow_pickle = store_array, fetch_array, allow_pickle

    def encode(self, value: Any, key: str = "") -> Any:
        """:raise NotPlain: if ``value`` has no plain form"""
        if subtype := _get_subtype_arguments(value):
            return self._encode_builder_call(*subtype, key)
        return self._encode_base_type(value, key)

    def _encode_builder_call(self, builder: str, arguments: Iterable[object], key: str) -> dict[str, Any]:
        return {TYPE: builder, "value": [self.encode(item, key) for item in arguments]}

    def _encode_base_type(self, value: Any, key: str) -> Any:
        if value is None or (isinstance(value, int | float | str) and not isinstance(value, np.generic | Enum)):
            return value
        if type(value) is list:
            return [self.encode(item, key) for item in value]
        if isinstance(value, dict) and all(type(name) is str and name not in (TYPE, PICKLE) for name in value):
            return {name: self.encode(item, name) for name, item in value.items()}
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {TYPE: "array", "value": self._store_array(value)}
        if isinstance(value, PurePath | th.device):
            return str(value)
        if isinstance(value, type):
            return self._encode_class(value, key)
        return self._encode_builder_call(*_arguments(value), key)

    def _encode_class(self, value: type, key: str) -> dict[str, str]:
        name = f"{value.__module__}:{value.__qualname__}"
        try:
            if find_class(name, key) is not value:
                raise NotPlain(value)
        except ValueError:
            raise NotPlain(value) from None
        # A script's class can't be imported elsewhere, so its pickle goes along for those who allow one.
        return {TYPE: "class", "value": name} | (_pickled(value) if value.__module__ == "__main__" else {})

    def decode(self, data: Any, key: str = "") -> Any:
        if isinstance(data, list):
            return [self.decode(item, key) for item in data]
        if not isinstance(data, dict):
            return data
        if data.get(TYPE) == "class":
            try:
                return find_class(data["value"], key)
            except UnknownClass:
                if not (self._allow_pickle and PICKLE in data):
                    raise
        if PICKLE in data:
            if not self._allow_pickle:
                raise NotPlain(data)
            return MigratingUnpickler(io.BytesIO(base64.b64decode(data[PICKLE]))).load()
        if TYPE not in data:
            return {name: self.decode(item, name) for name, item in data.items()}
        if data[TYPE] == "array":
            return self._fetch_array(data["value"])
        return BUILDERS[data[TYPE]](*self.decode(data["value"], key))

    def encode_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Encode each field, as a pickle if it has no plain form."""
        result = {}
        for name, value in fields.items():
            try:
                result[name] = value.record if isinstance(value, Withheld) else self.encode(value, name)
            except NotPlain:
                result[name] = {TYPE: str(type(value))} | _pickled(value)
        return result

    def decode_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Decode each field. A pickle that isn't allowed comes back ``Withheld``."""
        result = {}
        for name, data in fields.items():
            try:
                result[name] = self.decode(data, name)
            except NotPlain:
                result[name] = Withheld(name, data)
        return result


class _ExactCodec(Codec):
    """Raises ``NotPlain`` for a value that would be decoded as another type."""

    def _encode_base_type(self, value: Any, key: str) -> Any:
        if _is_stored_as_base_type(value):
            raise NotPlain(value)
        return super()._encode_base_type(value, key)


class _BaseTypeCodec(Codec):
    """Encodes every mapping as a dict and every path as a str, so that equal values have equal encodings."""

    def encode(self, value: Any, key: str = "") -> Any:
        return self._encode_base_type(value, key)


def _pickled(value: Any) -> dict[str, str]:
    return {PICKLE: base64.b64encode(cloudpickle.dumps(value)).decode()}


def is_plain(value: Any) -> bool:
    try:
        Codec(store_array=lambda array: None).encode(value)
    except NotPlain:
        return False
    return True


def require_exact_types(value: object, source: str) -> None:
    """Raise ``ValueError`` unless ``value`` and everything in it would be decoded with the same types.

    :param source: the method that returned ``value``, for the error message
    """
    try:
        _ExactCodec(store_array=lambda array: None).encode(value)
    except NotPlain as error:
        raise ValueError(
            f"`{source}` returned {error}, which a checkpoint cannot restore with its type. "
            "Convert it to numbers, strings, arrays, lists, tuples or dicts."
        ) from None


def plain_entries(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if is_plain({key: value})}


def as_text(value: Any, key: str = "") -> str:
    """A plain value as readable text that is equal for equal values, in any process and version."""

    def show(data: Any) -> str:
        if isinstance(data, list):
            return f"[{', '.join(map(show, data))}]"
        if not isinstance(data, dict):
            return json.dumps(data)
        if TYPE not in data:
            return f"{{{', '.join(f'{name}: {show(data[name])}' for name in sorted(data))}}}"
        kind, content = data[TYPE], data["value"]
        if kind in ("class", "array"):
            return content
        return show(content[1]) if kind == "scalar" else f"{kind}({show(content)[1:-1]})"

    return show(_BaseTypeCodec(store_array=lambda array: str(array.tolist())).encode(value, key))
