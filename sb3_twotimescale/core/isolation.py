"""Recognising a user's callback that can't reach the model, so that nothing has to be checked or updated around it.

Its code is read name by name. It may keep and compute plain data, read the step's arrays by constant keys, and record
to the logger. Anything else, such as ``self.model.policy`` or an attribute that holds an object, could lead anywhere.
"""

import dis
import inspect
import io
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_twotimescale.engines.inspection import PURE_BUILTINS, code_objects
from sb3_twotimescale.engines.recognition import changes, is_library_function, library_base, unwrap

STEP_DATA = ("actions", "clipped_actions", "buffer_actions", "new_obs", "rewards", "dones", "done", "infos")
# The attributes of a callback that lead to the model, each with what may be read from it.
GATES = {"model": ("num_timesteps", "n_envs"), "logger": ("record", "record_mean"), "locals": ()}
GATES |= dict.fromkeys(("training_env", "globals", "parent", "callback", "update_locals", "init_callback"), ())
DURING = ("_on_step", "_on_rollout_start", "_on_rollout_end")
BEFORE_OR_AFTER = ("_init_callback", "_on_training_start", "_on_training_end")
BUILTINS = {*PURE_BUILTINS.split(), "print", "set", "divmod", "next", "iter", "filter"} - {"super"}
MODULES = ("numpy", "math", "time", "statistics")
ATOMS = (int, float, str, bytes, type(None), np.generic, np.ufunc, PurePath)
CONTAINERS = (list, tuple, set, frozenset, deque)
MAPPINGS = (dict, defaultdict, OrderedDict, Counter)
READS = ("LOAD_ATTR", "LOAD_METHOD")


def _reads_step_data(steps: list[dis.Instruction]) -> bool:
    """Whether these instructions, which follow the load of a dict, take an entry of ``STEP_DATA`` from it."""
    if steps[0].opname in READS and steps[0].argval == "get":
        return steps[1].opname == "LOAD_CONST" and steps[1].argval in STEP_DATA
    subscripts = len(steps) > 1 and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]")
    return subscripts and steps[0].opname == "LOAD_CONST" and steps[0].argval in STEP_DATA


class _Reading:
    """Goes through all that one callback's code can reach."""

    def __init__(self, callback: BaseCallback) -> None:
        self._callback, self._seen = callback, {id(callback)}

    def is_harmless(self, value: Any, dicts: int = 0) -> bool:
        """:param dicts: how many of a function's first arguments are SB3's ``locals`` and ``globals``"""
        kind = type(value)
        if isinstance(value, ATOMS) or id(value) in self._seen or any(value is x for x in (int, float, list, dict)):
            return True
        self._seen.add(id(value))
        if kind in CONTAINERS:
            return all(map(self.is_harmless, value))
        if kind in MAPPINGS:
            return all(map(self.is_harmless, (*value, *value.values(), getattr(value, "default_factory", None))))
        if kind is FunctionType:
            return not is_library_function(value) and self._function_is_harmless(value, dicts)
        if kind is ModuleType:
            return value.__name__ in MODULES
        return kind is io.TextIOWrapper or (kind is np.ndarray and not value.dtype.hasobject)

    def _function_is_harmless(self, function: Any, dicts: int) -> bool:
        code = function.__code__
        arguments = code.co_varnames[: min(dicts, code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS))]
        try:
            held = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            return False
        held += [function.__defaults__, function.__kwdefaults__]
        for steps in (list(dis.get_instructions(part)) for part in code_objects(code)):
            for i, step in enumerate(steps):
                after, loaded = steps[i + 1 : i + 3], step.argval if type(step.argval) is tuple else (step.argval,)
                if "ATTR" in step.opname or step.opname in READS:
                    fine = self._attribute_is_harmless(step, after)
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    known = step.argval in function.__globals__
                    fine = self.is_harmless(function.__globals__[step.argval]) if known else step.argval in BUILTINS
                elif step.opcode in (*dis.haslocal, *dis.hasfree) and set(loaded) & set(arguments):
                    fine = "LOAD" in step.opname and not set(loaded[:-1]) & set(arguments) and _reads_step_data(after)
                else:
                    is_shared = step.opname.endswith("GLOBAL") or step.argval in code.co_freevars  # a loss may read it
                    writes = step.opname.startswith(("STORE", "DELETE"))
                    fine = not (writes and is_shared) and not step.opname.startswith(("IMPORT", "MATCH_CLASS"))
                if not fine:
                    return False
        return all(map(self.is_harmless, held))

    def _attribute_is_harmless(self, step: dis.Instruction, after: list[dis.Instruction]) -> bool:
        name, callback = step.argval, self._callback
        if name in GATES and step.opname in READS:
            is_allowed = after[0].opname in READS and after[0].argval in GATES[name]
            return _reads_step_data(after) if name == "locals" else is_allowed
        entries = [vars(owner)[name] for owner in (callback, *type(callback).__mro__) if name in vars(owner)]
        values = (unwrap(entry) if type(entry) is staticmethod else entry for entry in entries)
        return name not in GATES and not name.startswith("__") and all(map(self.is_harmless, values))


def is_isolated(callback: BaseCallback) -> bool:
    """Whether all that a callback does between the start and the end of training stays out of the model's reach."""
    reading, own = _Reading(callback), changes(callback)
    if type(callback) is ConvertCallback and not own:
        return type(callback.callback) is FunctionType and reading.is_harmless(callback.callback, dicts=2)
    if library_base(type(callback)) is not BaseCallback or own.keys() - {*DURING, *BEFORE_OR_AFTER}:
        return False
    methods = [own.get(name) for name in DURING] + [getattr(type(callback), "steps_until_due", None)]
    return all(map(reading.is_harmless, methods))
