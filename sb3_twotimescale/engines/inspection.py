"""Deciding whether torch code may be recorded once and then replayed, and finding all that the record depends on.

A replay repeats a function's operators and skips its Python. That is the same as calling it only if the Python does
nothing else, and reads only what a fingerprint can watch. Library code is known to be like that. A user's code is read
name by name, and whatever isn't recognised is an obstacle.
"""

import builtins
import dis
import operator
import re
from collections.abc import Iterator
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.utils import FloatSchedule
from torch import nn
from torch.nn.modules import module as torch_modules

from sb3_twotimescale.engines import recognition
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.inputs import clone_arguments
from sb3_twotimescale.schedules import PowerLaw

IMMUTABLE = (int, float, str, bytes, type(None), range, Enum, np.generic, np.ufunc, th.dtype, th.device, PowerLaw)
SETTLED = (*IMMUTABLE, FloatSchedule, Distribution)
PURE_BUILTINS = """
    abs all any bool dict enumerate float int isinstance len list map max min pow range reversed round slice sorted str
    sum super tuple zip AssertionError NotImplementedError RuntimeError TypeError ValueError
"""
PURE_MODULES = ("math", "operator", "_operator", "functools", "_functools", "itertools")
SIDE_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")
LAYER_HOMES = ("torch.nn.modules.", "stable_baselines3.", "sb3_contrib.", "sb3_twotimescale.")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CALL_PATH = ("__call__", "_call_impl", "_wrapped_call_impl", "__getattr__", "forward")
# The methods of SB3's modules that a forward pass never calls. They are inspected only if other code names them.
NEVER_RECORDED = re.compile(
    r"""_?(make|build|load|save|init)(_\w+)? | __[gs]etstate__ | (_\w+_)?state_dict | proba_distribution_net
    | predict | obs_to_tensor | is_vectorized_observation | (un)?scale_action | parameters_to_vector | to | _apply
    | _update_features_extractor""",
    re.VERBOSE,
)
BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that torch gives every module


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def _is_list_of_modules(value: Any) -> bool:
    return type(value) is list and bool(value) and all(isinstance(item, nn.Module) for item in value)


class Inspection:
    """What some modules and functions depend on.

    :param known: an inspection of modules that the code may use, which are watched there
    """

    def __init__(self, known: "Inspection | None" = None) -> None:
        self.obstacle: str | None = None  # the first reason why the code can't be replayed
        self.fingerprint = Fingerprint()
        self.tensors: dict[int, th.Tensor] = {}
        self.modules: dict[int, nn.Module] = dict(known.modules) if known else {}
        self.distributions: list[Distribution] = []
        self.spaces: list[spaces.Space] = []
        self.has_user_code = False
        self.reads: dict[str, Any] = {}  # the attributes of the model that the code may read
        self.sees_real_numbers = False  # whether the code could tell that a number has been replaced by a tensor
        self._model: Any = None
        self._names: dict[str, None] = {}  # every name that the code mentions, in order
        self._seen: set[Any] = set()
        self._classes: dict[type, dict[str, Any]] = {}

    @property
    def is_stock(self) -> bool:
        """Whether all the code is a library's own."""
        return not (self.has_user_code or self.obstacle)

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def add_network(self, network: nn.Module) -> None:
        """Inspect a module and all inside it."""
        for name in HOOKS:
            self.fingerprint.watch(hooks := getattr(torch_modules, f"_global{name}"), ())
            if hooks:
                self.refuse("a hook is registered for all modules")
        self._add_modules(network)
        self._follow_names()
        if self.obstacle is None:  # otherwise the code runs every time, and may change these as it likes
            self._watch_attributes(network)

    def add_method(self, model: Any, name: str) -> None:
        """Inspect a method of the model, and note which of its attributes that reads."""
        self._model, self._names[name] = model, None
        self._follow_names()

    def _watch_attributes(self, network: nn.Module) -> None:
        for module in network.modules():
            self.fingerprint.watch_keys(vars(module), vars(module).keys() - BOOKKEEPING)
            self.fingerprint.watch(module._buffers)
            for layers in filter(_is_list_of_modules, vars(module).values()):
                self.fingerprint.require(partial(operator.eq, layers, [*layers]))

    def _add_modules(self, network: nn.Module) -> None:
        for module in (module for module in network.modules() if id(module) not in self.modules):
            self.modules[id(module)], kind = module, type(module)
            for name in ("_modules", "_parameters", *HOOKS):
                self.fingerprint.watch(getattr(module, name))
            if any(hook is not clone_arguments for name in HOOKS for hook in getattr(module, name).values()):
                self.refuse(f"a {kind.__name__} has a hook")
            if not recognition.library_base(kind).__module__.startswith(LAYER_HOMES) or module._compiled_call_impl:
                self.refuse(f"torch has wrapped or compiled a {kind.__name__}")
            self.fingerprint.watch(vars(module), ["_compiled_call_impl"] * ("_compiled_call_impl" in vars(module)))
            self._add_methods(module)
            for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
                if isinstance(value, th.Tensor):
                    self.tensors[id(value)] = value
                elif isinstance(value, Distribution):
                    self.distributions.append(value)
                    self.fingerprint.watch_keys(vars(value), [name for name in dir(type(value)) if name[0] != "_"])
                    self._add_methods(value)

    def _add_methods(self, owner: Any) -> None:
        kind = type(owner)
        if kind not in self._classes:
            self._classes[kind] = recognition.class_changes(kind)
            self.fingerprint.watch_class(kind, skip=nn.Module)
            self.fingerprint.watch_class(nn.Module, CALL_PATH)
        assigned = recognition.instance_changes(owner)
        self.fingerprint.watch_keys(vars(owner), assigned)
        for name, function in (self._classes[kind] | assigned).items():
            if not NEVER_RECORDED.fullmatch(name):
                self._names[name] = None  # so that a `super()` call is followed too
                self._add_value(f"`{kind.__name__}.{name}`", function)

    def _follow_names(self) -> None:
        """Look up each name that the code mentions on each object that it could mean, until nothing new turns up."""
        while True:
            owners = [*self.modules.values(), *([] if self._model is None else [self._model])]
            pairs = [(owner, name) for name in self._names for owner in owners if (id(owner), name) not in self._seen]
            if not pairs:
                return
            for owner, name in pairs:
                self._seen.add((id(owner), name))
                self._add_attribute(owner, name)

    def _add_attribute(self, owner: Any, name: str) -> None:
        is_model, kind = owner is self._model, type(owner)
        label = f"`{kind.__name__}.{name}`"
        homes = [base for base in kind.__mro__[:-1] if name in vars(base)]
        if not (homes or name in vars(owner)) or name in ("__class__", "training"):
            return
        if is_model or (homes and not recognition.is_library_class(homes[0])):
            self.fingerprint.watch_class(kind, [name])
        functions = [entry for base in homes if callable(entry := recognition.unwrap(vars(base)[name]))]
        for function in functions:
            if is_model and type(function) is FunctionType and recognition.is_library_function(function):
                self._names |= dict.fromkeys(x for code in code_objects(function.__code__) for x in code.co_names)
            self._add_value(label, function)
        if is_model and functions:
            self.fingerprint.watch_keys(vars(owner), [name])
        if name in vars(owner) or not functions:
            self._add_value(label, value := getattr(owner, name))
            if is_model and not functions:
                self.reads[name] = value

    def _add_value(self, label: str, value: Any) -> None:
        """Accept something that the code can reach only if it can't change unnoticed."""
        if isinstance(value, spaces.Space):
            self.spaces.append(value)
        elif isinstance(value, SETTLED):
            pass
        elif isinstance(value, tuple | frozenset) or self._is_a_networks_list(value):
            for item in value:
                self._add_value(label, item)
        elif isinstance(value, th.Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, nn.Module):
            if id(value) not in self.modules:
                self._add_modules(value)
                self._watch_attributes(value)
        elif value is self._model:
            self.sees_real_numbers = True
        elif hasattr(value, "__func__"):
            self._add_value(label, (value.__func__, value.__self__))
        elif type(value) is FunctionType:
            self._add_function(value)
        elif isinstance(value, ModuleType):
            self._add_python_module(value)
        elif not self._is_pure_callable(value):
            self.refuse(f"{label} is a {type(value).__name__}, which could change or have effects unnoticed")

    def _is_a_networks_list(self, value: Any) -> bool:
        """Such as the ``q_networks`` of SB3's critics. ``_watch_attributes`` watches these."""
        held = (x for module in self.modules.values() for x in vars(module).values())
        return _is_list_of_modules(value) and any(value is x for x in held)

    @staticmethod
    def _is_pure_callable(value: Any) -> bool:
        if isinstance(value, type):
            return recognition.is_library_class(value)
        home = getattr(value, "__module__", None)
        return isinstance(value, BuiltinFunctionType) and (home in PURE_MODULES or str(home).startswith("torch"))

    def _add_python_module(self, module: ModuleType) -> None:
        if module.__name__.startswith("numpy") and "random" in (*self._names, *module.__name__.split(".")):
            self.refuse("it draws from NumPy's generators; use torch's")
        elif not (recognition.is_library_module(module.__name__) or module.__name__ in PURE_MODULES):
            names = [name for name in self._names if name in vars(module) and (id(module), name) not in self._seen]
            self._seen.update((id(module), name) for name in names)
            self.fingerprint.watch_keys(vars(module), names)
            for name in names:
                self._add_value(f"`{module.__name__}.{name}`", vars(module)[name])

    def _add_function(self, function: Any) -> None:
        if recognition.is_library_function(function) or function in self._seen:
            return
        self._seen.add(function)
        self.has_user_code, where, code = True, f"`{function.__qualname__}`", function.__code__
        steps = [step for part in code_objects(code) for step in dis.get_instructions(part)]
        self._names |= dict.fromkeys(name for part in code_objects(code) for name in part.co_names)
        for step in steps:
            if step.opname in SIDE_EFFECTS or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
                self.refuse(f"{where} sets `{step.argval}` each time that it runs")
        for name in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            self.fingerprint.watch_keys(function.__globals__, [name])
            if name in function.__globals__:
                self._add_value(f"`{name}` in {where}", function.__globals__[name])
            elif name not in PURE_BUILTINS.split() or not hasattr(builtins, name):
                self.refuse(f"{where} uses `{name}`")
            self.sees_real_numbers |= name == "isinstance"
        self.fingerprint.require(lambda: function.__code__ is code)  # a notebook's autoreload swaps it
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self.fingerprint.require(lambda cell=cell, value=cell.cell_contents: cell.cell_contents is value)  # type: ignore[misc]
                self._add_value(f"`{name}` in {where}", cell.cell_contents)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._add_value(f"a default of {where}", defaults)
