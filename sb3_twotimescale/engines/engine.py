"""The engine runs a policy's functions and updates, each in the quickest way that does what its code says."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch.distributions import Distribution

from sb3_twotimescale.engines.autograd import TorchFunction
from sb3_twotimescale.engines.fused.comparison import VerifiedFunction
from sb3_twotimescale.engines.fused.functions import FusedFunction
from sb3_twotimescale.engines.fused.program import CannotFuse
from sb3_twotimescale.engines.inspection import Inspection
from sb3_twotimescale.engines.phases import Phase, Report
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.trees import leaves, map_leaves
from sb3_twotimescale.engines.updater import Updater
from sb3_twotimescale.engines.verification import forbid_space_sampling

PolicyFunction = Callable[..., Sequence[th.Tensor]]  # of a policy, a batch of observations, and perhaps their masks

LARGE = 1_000_000  # weights in a policy, from which a GPU or many threads beat the fused engine
MOST_FUNCTIONS, LARGEST_BATCH = 128, 1024
# A trace takes as long as some tens of torch's updates. So that a model which keeps changing isn't slower than on
# torch, it may have this many traces in a row, and then earns one more every so many calls.
MOST_TRACES, CALLS_FOR_A_TRACE = 20, 100


def is_large(policy: Any) -> bool:
    return sum(parameter.numel() for parameter in policy.parameters()) >= LARGE


def convolves(policy: Any) -> bool:
    return any(isinstance(part, th.nn.modules.conv._ConvNd) for part in policy.modules())


def release_distribution(distribution: Any) -> None:
    """Drop the autograd graph that one of SB3's distributions holds after a call, which stops copies and captures."""
    held = vars(distribution)
    for name, value in held.items():
        if isinstance(value, th.Tensor):
            held[name] = value.detach()
        elif isinstance(value[0] if isinstance(value, list) and value else value, Distribution):
            held[name] = None


class _Mode(NamedTuple):
    engine: "Engine"
    training: bool

    def __enter__(self) -> None:
        engine = self.engine
        engine._lock.acquire()
        try:
            if engine.policy.training != self.training:
                engine._switch(self.training)
        except BaseException:
            engine._lock.release()
            raise

    def __exit__(self, *_: Any) -> None:
        try:
            for distribution in self.engine.inspection.distributions if self.training else ():
                release_distribution(distribution)
        finally:
            self.engine._lock.release()


class Engine:
    """Works on the policy's own tensors, and holds nothing that a checkpoint would need.

    :param choice: the model's ``engine`` setting
    :param on_change: called when the policy has new layers or tensors, before it is inspected
    :param on_fallback: called with the reason when an MLP's update can't be fused
    """

    def __init__(self, policy: Any, choice: str, on_change: Callable[[], None], on_fallback: Callable[[str], None]):
        self.policy, self._choice, self._on_change, self._on_fallback = policy, choice, on_change, on_fallback
        self._lock = threading.RLock()
        self._calls, self._traces, self._retry_at = 0, 0, -1
        self._updaters: dict[Any, Updater] = {}
        self._owed: list[Report] = []
        self._mismatch: str | None = None  # how a trace has differed from torch
        self._reset()

    def _is_restless(self) -> bool:
        """Count one more change, and tell whether there have been too many."""
        self._traces = max(self._traces, self._calls // CALLS_FOR_A_TRACE)
        if self._choice == "fused" or self._traces < MOST_TRACES + self._calls // CALLS_FOR_A_TRACE:
            self._traces += 1
            return False
        self._retry_at = self._calls + MOST_TRACES * CALLS_FOR_A_TRACE
        return True

    def _reset(self) -> None:
        with self._lock:
            self._owed = self.flush()
            self._on_change()
            inspection = Inspection()
            if self._is_restless():
                inspection.refuse("the policy, the loss or the optimiser keeps changing")
            if self._mismatch is not None:
                inspection.refuse(self._mismatch)
            inspection.add_network(self.policy)
            for network in (self.policy, *self.policy.children()):  # an update holds these on either engine
                inspection.fingerprint.watch_keys(vars(network), ["optimizer"] * ("optimizer" in vars(network)))
            self.inspection, self._tensors = inspection, list(inspection.tensors.values())
            self._addresses = list(map(th.Tensor.data_ptr, self._tensors))
            self._n_threads = th.get_num_threads()
            self._by_design = self._why_torch_by_design()
            self.why_not_fused = self._by_design or inspection.obstacle
            # gSDE replaces its noise tensors at every draw, which a graph would miss.
            self._has_gsde = any(isinstance(each, StateDependentNoiseDistribution) for each in inspection.distributions)
            self.captures = self.policy.device.type == "cuda" and inspection.obstacle is None and not self._has_gsde
            self._functions: dict[Any, FusedFunction | TorchFunction] = {}
            self._updaters = {}
            self._switched: list[dict[str, Any]] | None = None  # the attributes of the modules that follow the mode

    def _why_torch_by_design(self) -> str | None:
        if self._choice == "torch":
            return '`engine="torch"` was given'
        if self.policy.device.type != "cpu":
            return f"the policy is on {self.policy.device}"
        if convolves(self.policy):
            return "the policy has convolutions"
        if self._choice == "auto" and th.get_num_threads() > 2 and is_large(self.policy):
            return "torch's threads are quicker for a million weights"
        return None

    def reject_traces(self, mismatch: str) -> None:
        """Run everything on torch from now on, because a trace has failed its verification."""
        self._mismatch = mismatch
        self._reset()

    def report_fallback(self, reason: str) -> None:
        if self._choice == "fused":
            raise ValueError(f'`engine="fused"` can\'t run this model: {reason}')
        if self._by_design is None:
            self._on_fallback(reason)

    def refresh(self) -> None:
        """Catch up with whatever a user's code has done to the policy."""
        self._calls += 1
        is_outdated = 0 <= self._retry_at <= self._calls or th.get_num_threads() != self._n_threads
        if is_outdated or not self.inspection.fingerprint.holds():
            self._retry_at = -1
            self._reset()
        elif not self.tensors_are_in_place():
            self._addresses = list(map(th.Tensor.data_ptr, self._tensors))
            runners = [*self._functions.values(), *self._updaters.values()]
            if not (runners and all(runner.relink() for runner in runners)):
                self._reset()

    def tensors_are_in_place(self) -> bool:
        return list(map(th.Tensor.data_ptr, self._tensors)) == self._addresses

    def _switch(self, training: bool) -> None:
        """``set_training_mode`` takes a tenth of a small update's time, and stock layers only set a flag in it."""
        if not self.inspection.is_stock:
            return self.policy.set_training_mode(training)
        if self._switched is None:
            self.policy.set_training_mode(True)
            on = [module for module in self.policy.modules() if module.training]
            self.policy.set_training_mode(False)
            self._switched = [vars(module) for module in on if not module.training]
        for attributes in self._switched:
            attributes["training"] = training

    def mode(self, training: bool) -> "_Mode":
        """A context that holds the policy in training or evaluation mode, also against other threads."""
        return _Mode(self, training)

    def _trace_function(self, function: PolicyFunction, size: int, mask_size: int) -> FusedFunction:
        arguments = (partial(function, self.policy), self.policy.observation_space, size, self._tensors, mask_size)
        if self.inspection.is_stock:  # the updates' verification covers the stock layers
            return FusedFunction(*arguments)

        def fall_back(mismatch: str) -> Callable[..., list[np.ndarray]]:
            self.reject_traces(mismatch)
            return self.function(function, size, mask_size)

        with forbid_space_sampling(self.inspection.spaces):
            return VerifiedFunction(partial(self.mode, False), fall_back, *arguments)

    def function(self, function: PolicyFunction, size: int, mask_size: int = 0) -> FusedFunction | TorchFunction:
        """What runs ``function`` on batches of ``size`` observations, and of masks if those have a size."""
        if (runner := self._functions.get((function, size, mask_size))) is not None:
            return runner
        bound, reason = partial(function, self.policy), self.why_not_fused
        with self.mode(training=False):
            try:
                if reason is None:
                    runner = self._trace_function(function, size, mask_size)
            except CannotFuse as error:
                reason = str(error)
            is_stock = self.inspection.is_stock and not self._has_gsde
            context = (self.policy, partial(self.mode, False), reason, self.captures)
            runner = runner or TorchFunction(bound, is_stock, *context)
            if len(self._functions) >= MOST_FUNCTIONS:
                self._functions = {}
            self._functions[function, size, mask_size] = runner
        return runner

    def evaluate(self, function: PolicyFunction, observations: Any, stream: Stream, *masks: Any) -> list[np.ndarray]:
        """The outputs of ``function`` for a batch of any size. Its random draws come from ``stream``."""
        size = len(leaves(observations)[0] if isinstance(observations, dict) else observations)
        piece = size if size <= 64 else min(1 << size.bit_length() - 1, LARGEST_BATCH)
        mask_size = masks[0].shape[1] if masks else 0
        if piece == size or self.why_not_fused or not self.inspection.is_stock or self._has_gsde:
            return self.function(function, size, mask_size)(observations, stream, *masks)
        # Stock layers treat each observation on its own, so a few programs can serve batches of every size.
        starts, runner = [*range(0, size - piece, piece), size - piece], self.function(function, piece, mask_size)
        pieces = (map_leaves(itemgetter(slice(start, start + piece)), (observations, *masks)) for start in starts)
        parts = [runner(some, stream, *their_masks) for some, *their_masks in pieces]
        parts[-1] = [output[len(starts) * piece - size :] for output in parts[-1]]  # it overlaps the one before
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def updater(self, make_phases: Callable[..., Sequence[Phase]], *options: Any, check: bool = True) -> Updater:
        """What runs the phases that ``make_phases(*options)`` lists.

        :param check: whether a user's code may have run since the last call
        """
        self._calls += 1
        updater = self._updaters.get(key := (make_phases.__name__, *options))
        if updater is not None:
            if (updater.holds() and updater.settings_hold()) if check else (updater.steady or updater.settings_hold()):
                return updater
            self._owed = self.flush()
            if self._is_restless():
                self._reset()
        updater = self._updaters[key] = Updater(self, make_phases(*options))
        return updater

    def flush(self) -> list[Report]:
        """Wait for the reports that updates on a GPU still owe."""
        owed, self._owed = self._owed, []
        return owed + [report for updater in self._updaters.values() if (report := updater.flush()) is not None]
