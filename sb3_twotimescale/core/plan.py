"""The one place that decides which quick paths a model takes.

A quick path runs only on objects that are recognised as stock. Anything else takes the plain path, which calls the
object's own methods as SB3 would. Where a user's code runs during training, a fingerprint is checked after it, and the
plan is made again if that has changed.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_twotimescale.compiled.vec_env import CompiledVecEnv
from sb3_twotimescale.core.audience import read_audience
from sb3_twotimescale.core.loop.parts import CannotCompile
from sb3_twotimescale.core.steps import check_step
from sb3_twotimescale.engines.engine import PolicyFunction
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.recognition import changes, replaces
from sb3_twotimescale.envs import stepping
from sb3_twotimescale.envs.masks import mask_source

if TYPE_CHECKING:
    from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm

# The methods of a model that the engine records, or that run before any quick path does.
NOT_IN_THE_LOOP = {
    *("compute_loss", "compute_actor_loss", "compute_targets", "evaluate_batch", "make_update"),
    *("standardized", "average", "among_legal", "entropy_coefficient", "sample_actions"),
    *("learn", "save", "load", "_excluded_save_params"),
}


def _holds_a_model(layer: Any) -> bool:
    """Whether a user's code in an env or a buffer could reach a model."""
    holds = any(isinstance(value, BaseAlgorithm | nn.Module) for value in vars(layer).values())
    return holds and bool(changes(layer))


class Plan:
    """The quick paths for one call of ``learn``, ``collect_rollouts`` or ``train``.

    :param callback: None if the user's own loop makes the calls
    """

    def __init__(self, model: "TwoTimescaleAlgorithm", callback: BaseCallback | None) -> None:
        self._model, self.callback = model, callback
        self.single_steps = False  # whether a compiled loop takes over again after each step
        self.mover: Any = None  # the program that moves a target inside a compiled loop, whose memory must last
        self.stop_requested = False  # by a callback inside a compiled loop, whose step is still to be stored
        self.unchecked_update = True  # whether a user's code may have run since the last update
        self.has_allocated_arrays = False  # whether the rollout buffer's arrays were allocated under this plan
        self.has_referenced_arrays = False  # whether a callback has kept one of them
        self._decide()

    def _decide(self) -> None:
        model, self.fingerprint = self._model, Fingerprint()
        self.fingerprint.watch(vars(model), ("env", "_vec_normalize_env", "predict"))
        self.fingerprint.watch_class(type(model), ["predict"])
        self.engine, self.audience = model._current_engine(), read_audience(self.callback)
        self._inspection = self.engine.inspection
        self._buffer: Any = None
        self._loops: dict[type, Any] = {}  # for each kind, the loop or why there is none
        self.predicts_itself = replaces(model, model._library_class(), "predict") or model._policy_predicts_itself

        layers = [] if model.env is None else stepping.vec_layers(model.env)
        envs = (
            [layer for env in vars(layers[-1]).get("envs", ()) for layer in stepping.gym_layers(env)] if layers else []
        )
        overrides = sorted(changes(model).keys() - NOT_IN_THE_LOOP)
        # A user's code that could run at any point of the loop, and not only in a callback.
        self.everywhere = (
            (overrides and f"`{type(model).__name__}.{overrides[0]}`")
            or (self._inspection.obstacle and "the policy")
            or next((type(layer).__name__ for layer in (*layers, *envs) if _holds_a_model(layer)), None)
        )
        self.watched = self.everywhere or self.audience.user_code
        self.stale = bool(self.everywhere)  # whether a user's code may have run since the last check
        self._plan_steps(model.env, layers)

    def _plan_steps(self, env: VecEnv | None, layers: list[Any]) -> None:
        self._env, self.why_not_lean, self.why_exhaust = env, None, None
        if env is None:
            return
        for layer in layers:
            self.fingerprint.watch_object(layer, ["venv"])
        self.why_not_lean = stepping.why_not_lean(env)
        self.has_landers = not self.why_not_lean and any(map(stepping.is_lander, layers[-1].envs))
        self.why_exhaust = self.has_landers and (self.watched or stepping.what_could_render(env))
        exhaust = not self.has_landers or bool(self.why_exhaust)
        model = self._model
        final_masks = model.use_masking and model.BUFFER == "replay_buffer"
        self._stepper = stepping.make_stepper(
            env, self.fingerprint, partial(check_step, model), not self.why_not_lean, exhaust, final_masks
        )
        self._mask_source = mask_source(env, bool(self.watched)) if model.use_masking else None

    def user_code_has_run(self) -> None:
        self.stale = self.unchecked_update = True

    def notify(self, event: Callable[[], None]) -> None:
        """Tell the callbacks that a rollout starts or ends."""
        event()
        if self.audience.hears_rollouts and self.watched:
            self.user_code_has_run()

    def announce_step(self, callback: BaseCallback, names: dict[str, Any]) -> bool:
        """Tell the callbacks of a step, and return whether training goes on."""
        callback.update_locals(names)
        if not self.watched:
            return callback.on_step()
        buffer = self._buffer
        reference_count = buffer and buffer.count_references()
        going_on = callback.on_step()
        if reference_count and reference_count != buffer.count_references():
            self.has_referenced_arrays = True
        self.user_code_has_run()
        return going_on

    @property
    def may_reference_arrays(self) -> bool:
        """Whether a user's code may keep a rollout's arrays, which must then not be overwritten."""
        return self.has_referenced_arrays or self.audience.hears_rollouts or bool(self.everywhere)

    def refresh(self) -> None:
        """Catch up with whatever a user's code has done."""
        engine = self._model._current_engine()
        if engine is not self.engine or engine.inspection is not self._inspection or not self.fingerprint.holds():
            self._decide()
        self.stale = bool(self.everywhere)

    def evaluate(self, function: PolicyFunction, observations: Any, size: int, *masks: np.ndarray) -> list[np.ndarray]:
        """The outputs of a function of the policy for ``size`` observations, with noise from the training stream."""
        if self.stale:
            self.refresh()
        mask_size = masks[0].shape[1] if masks else 0
        return self.engine.function(function, size, mask_size)(observations, self._model._stream, *masks)

    def masks(self, env: Any) -> list[np.ndarray]:
        """The envs' present action masks as the one item of a list, which is empty without ``use_masking``."""
        if not self._model.use_masking:
            return []
        source = env is self._env and self._mask_source
        return [self._model._masks.of_envs((source or mask_source(env, True))(), self._model.num_timesteps)]

    def stepper(self, env: VecEnv) -> Any:
        """What to step in the place of ``env``."""
        if self.stale:
            self.refresh()
        return self._stepper if env is self._env else env

    def buffer(self, buffer: Any) -> Any:
        """The way into and out of a buffer: a ``Replay`` or ``Rollouts``."""
        if self.stale:
            self.refresh()
        if self._buffer is None or self._buffer.buffer is not buffer:
            self._buffer = self._model._open_buffer(buffer, self.fingerprint)
            if _holds_a_model(buffer):
                self.watched = self.everywhere = type(buffer).__name__
                self.user_code_has_run()
        return self._buffer

    def compiled(self, kind: type, whole_loop: bool = True) -> Any:
        """A compiled loop, or compiled updates, of this kind for the model; None if it must do without."""
        if self.stale or self.engine.inspection is not self._inspection:  # a verification may have failed
            self.refresh()
        loop = self._loops.get(kind)
        if loop is None or (type(loop) is not str and self.watched and not loop.holds()):
            model, outer = self._model, self._model._plan
            try:
                model._plan, access = self, self.buffer(getattr(model, model.BUFFER))
                if self.everywhere:
                    raise CannotCompile(f"{self.everywhere} has a user's code in it")
                if whole_loop and self.predicts_itself and model.BUFFER == "replay_buffer":
                    raise CannotCompile("actions come from `predict`")
                loop = kind(model, access)
            except CannotCompile as reason:
                loop = str(reason)
            finally:
                model._plan = outer
            self._loops[kind] = loop
        return None if type(loop) is str else loop

    def explain(self) -> str:
        model = self._model

        def engine(runner: Any) -> str:
            if runner.name == "fused":
                return "fused"
            return f"torch{' with CUDA graphs' * runner.captures}, because {runner.reason}"

        def plain(reason: Any, quick: str, slow: str) -> str:
            return f"{slow}, because {reason}" if reason else quick

        lines = {"Updates": engine(model._update_runner()), "Actions": engine(model._acting_runner())}
        if self.predicts_itself and model.BUFFER == "replay_buffer":
            lines["Actions"] = "through `predict`, because it is not the stock method"
        if self._env is not None:
            access = self.buffer(getattr(model, model.BUFFER))
            lines["Buffer"] = plain(access.reason, "through its arrays", "through its own methods")
            loop = self.compiled(kind := model._loop_class())
            lines["Loop"] = loop.describe() if loop else f"step by step, because {self._loops[kind]}"
            if not isinstance(stepping.vec_layers(self._env)[-1], CompiledVecEnv):
                lines["Envs"] = plain(self.why_not_lean, "stepped without deep copies", "through their own `step`")
            if self.has_landers:
                lines["Exhaust"] = plain(self.why_exhaust and f"{self.why_exhaust} could render it", "left out", "kept")
        user_code = self.watched and f"{self.watched} has a user's code in it"
        lines["Checks for changes"] = plain(user_code, "none are needed during a run", "during the run")
        return "\n".join(f"{title}: {text}" for title, text in lines.items())
