"""One update of a model, and the choice of how it runs."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from torch.optim import optimizer as torch_optimizers

from sb3_twotimescale.engines.autograd import TorchUpdate
from sb3_twotimescale.engines.fused.comparison import find_update_mismatch
from sb3_twotimescale.engines.fused.program import CannotFuse
from sb3_twotimescale.engines.fused.updates import FusedUpdate
from sb3_twotimescale.engines.inspection import Inspection
from sb3_twotimescale.engines.phases import Gradient, Limits, Phase, Report, Step, trained_parameters
from sb3_twotimescale.engines.randomness import Stream
from sb3_twotimescale.engines.recognition import changes
from sb3_twotimescale.engines.trees import leaves
from sb3_twotimescale.engines.verification import VerificationSchedule, forbid_space_sampling

if TYPE_CHECKING:
    from sb3_twotimescale.engines.engine import Engine

COUNTERS = ("num_timesteps", "_n_updates")  # the only integers that are inputs; others may be shapes
MOST_PROGRAMS = 8  # one for each shape of a batch
gradient_settings = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Updater:
    """Runs ``phases`` as a fused program where the losses and optimisers are recognised, and else with torch."""

    def __init__(self, engine: "Engine", phases: Sequence[Phase]) -> None:
        self._engine, self._phases, self._parameters = (
            engine,
            phases,
            [*dict.fromkeys([*trained_parameters(phases), *engine.policy.parameters()])],
        )
        self._optimizers = [phase.optimizer for phase in phases if isinstance(phase, Step)]
        self.groups = [(optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups]
        self._inspection = inspection = Inspection(engine.inspection)
        self._model = None
        for phase in (phase for phase in phases if isinstance(phase, Gradient)):
            self._model = phase.model
            inspection.add_method(phase.model, phase.loss)
        self._inspect_gradients()
        for optimizer in self._optimizers:
            self._inspect_optimizer(optimizer)
        self._addresses = list(map(th.Tensor.data_ptr, inspection.tensors.values()))

        numbers = {name: x for name, x in inspection.reads.items() if isinstance(x, float) or name in COUNTERS}
        self._recorded = inspection.obstacle is None and (engine.captures or not engine.why_not_fused)
        self._take_as_inputs(list(numbers) if self._recorded and not inspection.sees_real_numbers else [])
        self.reads = set(inspection.reads)
        self._gradients: dict[th.Tensor, np.ndarray] = {}
        self._runners: dict[Any, FusedUpdate | TorchUpdate] = {}
        self._torch: TorchUpdate | None = None
        self.schedule = VerificationSchedule()
        self.latest: FusedUpdate | TorchUpdate | None = None
        self._batch, self._arrays, self._state_is_new = self, list[Any](), False

    def _take_as_inputs(self, names: list[str]) -> None:
        """All else that the losses read from the model is built into the program."""
        self.settings = names
        self._fixed = {name: value for name, value in self._inspection.reads.items() if name not in names}
        self.steady = not any(type(value) in (int, float) for value in self._fixed.values())  # no counter is built in

    def _inspect_gradients(self) -> None:
        self._gradient_settings = list(map(gradient_settings, self._parameters))
        for hooks in (hooks for _, *both in self._gradient_settings for hooks in both if hooks is not None):
            self._inspection.fingerprint.watch(hooks)
            if hooks:
                self._inspection.refuse("a parameter has a gradient hook")

    def _inspect_optimizer(self, optimizer: th.optim.Optimizer) -> None:
        inspection, name = self._inspection, type(optimizer).__name__
        own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
        for hooks in (
            *own,
            torch_optimizers._global_optimizer_pre_hooks,
            torch_optimizers._global_optimizer_post_hooks,
        ):
            inspection.fingerprint.watch(hooks)
            if hooks:
                inspection.refuse("the optimiser has a hook")
        for method in changes(optimizer):
            inspection.refuse(f"`{name}.{method}` is not the stock method")
        inspection.fingerprint.watch_keys(vars(optimizer), ("state", "param_groups", "step"))
        inspection.fingerprint.watch_class(type(optimizer), ["step"])
        for group in optimizer.param_groups:
            inspection.fingerprint.watch(group, group.keys() - {"lr"})

        lists = [optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)]
        members = list(chain(*lists))
        inspection.fingerprint.require(lambda: list(map(id, chain(*lists))) == list(map(id, members)))

    def _watch_optimizer_state(self, runner: FusedUpdate | TorchUpdate) -> None:
        """Programs, graphs and torch's own fused steps rely on the tensors that the optimisers have now."""
        for optimizer in self._optimizers if isinstance(runner, FusedUpdate) or runner.trusts_state else ():
            for state in (optimizer.state, *optimizer.state.values()):
                self._inspection.fingerprint.watch(state)

    def holds(self) -> bool:
        """Whether the user has left the losses, the optimisers and the gradients' settings as they were."""
        return (
            self._inspection.fingerprint.holds()
            and list(map(gradient_settings, self._parameters)) == self._gradient_settings
            and list(map(th.Tensor.data_ptr, self._inspection.tensors.values())) == self._addresses
        )

    def settings_hold(self) -> bool:
        """Whether the model still has what a recording has built in, and numbers for what it takes as inputs."""
        if not self._recorded:
            return True
        model = self._model
        for name, value in self._fixed.items():
            if getattr(model, name) is not value:
                return False
        return all(isinstance(getattr(model, name), int | float) for name in self.settings)

    def _trace(self, batch: Any, names: list[str]) -> FusedUpdate:
        live = [*self._engine.inspection.tensors.values(), *self._inspection.tensors.values()]
        settings = {name: getattr(self._model, name) for name in names}
        reachable_spaces = [*self._engine.inspection.spaces, *self._inspection.spaces]
        with self._engine.mode(training=True), forbid_space_sampling(reachable_spaces):
            return FusedUpdate(self._phases, batch, live, settings, self._gradients)

    def _fuse(self, batch: Any) -> FusedUpdate:
        if obstacle := self._engine.why_not_fused or self._inspection.obstacle:
            raise CannotFuse(obstacle)
        try:
            return self._trace(batch, self.settings)
        except CannotFuse:
            if self._runners or not self.settings:
                raise
        # The loss needs some setting as a real number, for an `if` or for `math.log`, say.
        self._trace(batch, [])
        possible = []
        for name in self.settings:
            with suppress(CannotFuse):
                self._trace(batch, [name])
                possible.append(name)
        self._take_as_inputs(possible)
        return self._trace(batch, possible)

    def _choose(self, batch: Any) -> FusedUpdate | TorchUpdate:
        engine = self._engine
        try:
            return self._fuse(batch)
        except CannotFuse as error:
            reason = str(error)
        engine.report_fallback(reason)
        if self._torch is None:
            mode = partial(engine.mode, training=True)
            has_user_code = not (engine.inspection.is_stock and self._inspection.is_stock)
            context = (engine.policy, mode, reason, engine.captures and self._recorded)
            self._torch = TorchUpdate(self._phases, self.settings, has_user_code, *context)
        return self._torch

    def runner(self, batch: Any) -> FusedUpdate | TorchUpdate:
        """What runs the update on batches like this one."""
        if batch is self._batch and self.latest is not None:
            return self.latest
        self._batch, self._arrays = batch, leaves(batch)
        key = (type(batch), *[(x.shape, x.dtype) if type(x) is np.ndarray else type(x) for x in self._arrays])
        if (runner := self._runners.get(key)) is None:
            if len(self._runners) == MOST_PROGRAMS:
                del self._runners[next(iter(self._runners))]
            runner = self._runners[key] = self._choose(batch)
            self._watch_optimizer_state(runner)
            self._state_is_new = runner is self._torch  # torch makes its state in the first step
        if runner is not self.latest:
            self.latest = runner
            runner.show_gradients()
        return runner

    def _get_setting_values(self) -> dict[str, float]:
        return {name: getattr(self._model, name) for name in self.settings}

    def count_updates_until_verification(self) -> int:
        return self.schedule.count_updates_until_due(self._get_setting_values())

    def is_verification_due(self, batch: Any) -> bool:
        runner = self.runner(batch)
        if not isinstance(runner, FusedUpdate):
            return False
        return not runner.is_verified or self.count_updates_until_verification() == 0

    def verify(self, batch: Any) -> bool:
        """Compare the program for ``batch`` with torch. If they differ, the engine falls back and this is obsolete."""
        runner = self.runner(batch)
        assert isinstance(runner, FusedUpdate)
        names = {parameter: name for name, parameter in self._engine.policy.named_parameters()}
        with self._engine.mode(training=True):
            mismatch = find_update_mismatch(runner, self._phases, batch, [*self._get_setting_values().values()], names)
        if mismatch is not None:
            self._engine.reject_traces(mismatch)
            return False
        runner.is_verified = True
        self.count_updates_until_verification()  # so that the current settings don't count as a change later
        self.schedule.record_verification()
        return True

    def __call__(self, batch: Any, limits: Limits, stream: Stream) -> Report | None:
        """Run the update. On a GPU, the report is that of the previous one."""
        runner, numbers = self.runner(batch), [*limits]
        for _, group in self.groups:
            numbers.append(group["lr"])
        for name in self.settings:
            numbers.append(getattr(self._model, name))
        report = runner(self._arrays, batch, numbers, stream)
        self.schedule.update_count += 1
        if self._state_is_new:
            self._state_is_new = False
            self._watch_optimizer_state(runner)
        return report

    def relink(self) -> bool:
        return all(runner.relink() for runner in self._runners.values())

    def flush(self) -> Report | None:
        return None if self._torch is None else self._torch.flush()
