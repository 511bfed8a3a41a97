"""One ``learn`` under a ``ResumableCheckpoint``: what happens before and after the script's callbacks."""

import math
import signal
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_twotimescale.callbacks import folder, learn_calls, logs, states
from sb3_twotimescale.callbacks.learn_calls import CallRecord
from sb3_twotimescale.core import checkpoints, identity, saving
from sb3_twotimescale.core.algorithm import TwoTimescaleAlgorithm
from sb3_twotimescale.core.checkpoints import Checkpoint
from sb3_twotimescale.envs.arguments import discard_changed_arguments
from sb3_twotimescale.storage.archive import open_archive
from sb3_twotimescale.storage.plain import plain_entries

if TYPE_CHECKING:
    from sb3_twotimescale.callbacks.checkpoint import ResumableCheckpoint


class Job(CallbackList):
    """Restores before any callback starts, and saves when all have seen a step, so that none misses or repeats one.

    :param callback: what the script gave to ``learn``
    :param options: the ``ResumableCheckpoint`` in it
    :param follows_finished_call: whether the last ``learn`` that received ``options`` finished
    """

    model: TwoTimescaleAlgorithm

    def __init__(self, callback: BaseCallback, options: "ResumableCheckpoint", follows_finished_call: bool) -> None:
        super().__init__([callback])
        self.model = options.model
        self.terminating = False
        self.is_finished = False
        self._script = callback
        self._options = options
        self._follows_finished_call = follows_finished_call
        self._folder = options.save_path.resolve()
        self._origin: dict[str, Any] = {}
        self._logs: dict[str, Any] = {}
        self._newest: Path | None = None
        self._ended_at: tuple[int, int] | None = None  # the position of a job that had finished before this `learn`
        self._saved_at = 0
        self._call_index = 0
        self._is_replay = False  # whether a later `learn` call has started, so that this one only restores its result

    def _on_training_start(self) -> None:
        logs.synchronize_logs(self._script)
        self._origin = identity.describe_origin(self.model)
        latest_path = folder.newest_whole(self._folder)
        try:
            checkpoint = self._find_checkpoint(latest_path)
        except ValueError:
            if latest_path is not None:
                self._restore_logs_after_refusal(latest_path)
            raise
        if checkpoint is None:
            super()._on_training_start()
            self._save()  # or a job that is killed early would begin a second W&B run
        else:
            self._resume(checkpoint)

    def _restore_logs_after_refusal(self, path: Path) -> None:
        with open_archive(path) as archive:
            job = archive.run().get("job")
        if job:
            logs.restore_truncated_logs(self._script, job["logs"])

    def _read_checkpoint(self, path: Path) -> Checkpoint:
        return checkpoints.read(self.model, path, self._options.allow_pickle)

    def _get_first_call_index(self, latest_path: Path | None) -> int:
        """The call index for a model that is new to the directory: 0, unless it was loaded from ``latest_path``."""
        if latest_path is None:
            return 0
        loaded_index = None
        if self.model._run.n_gradient_steps > 0:
            checkpoint = self._read_checkpoint(latest_path)
            if self._digest() == identity.weights_digest(checkpoint.weights["policy"]):
                loaded_index = checkpoint.job.get("call_index", 0)
        if self._follows_finished_call and (loaded_index is None or self.locals["reset_num_timesteps"]):
            raise identity.OtherRun(
                f"This ResumableCheckpoint has finished the job of another model in {self._folder}, whose checkpoint "
                "would replace this model. Give each model its own `save_path`."
            )
        return loaded_index or 0

    def _is_next_call(self, previous: CallRecord) -> bool:
        """Whether this ``learn`` follows ``previous``, as opposed to repeating it."""
        continues_counting = not self.locals["reset_num_timesteps"]
        if not previous.is_finished:
            return continues_counting and self.locals["total_timesteps"] != previous.total_timesteps
        return continues_counting or previous.callback() is self._options or previous.weights_digest == self._digest()

    def _find_checkpoint(self, latest_path: Path | None) -> Checkpoint | None:
        """The checkpoint to restore; None if training goes on from the model as it is."""
        previous = learn_calls.get_previous_call(self.model, self._folder, latest_path)
        if previous is None:
            self._call_index = self._get_first_call_index(latest_path)
        elif self._is_next_call(previous):
            self._call_index = previous.call_index + 1
            self._origin = identity.inherit_discarded_arguments(self._origin, previous.origin)
            if previous.checkpoint_path == latest_path and not self._find_final_checkpoint():
                if previous.is_finished:
                    learn_calls.keep_final_checkpoint(self._folder, previous)
                return None
        elif previous.checkpoint_path == latest_path and not self.locals["reset_num_timesteps"]:
            self._call_index = previous.call_index
            self._origin = previous.origin
            return None
        else:
            self._call_index = previous.call_index

        final_path = self._find_final_checkpoint()
        path = final_path or latest_path
        if path is None:
            return None
        checkpoint = self._read_checkpoint(path)
        if checkpoint.job.get("call_index", 0) < self._call_index:
            return None
        try:
            self._require_same_call(checkpoint, final_path)
            if not self._was_interrupted_at(path, previous):
                self._require_same_run(checkpoint)
        except identity.OtherRun as error:
            is_only_checkpoint = final_path is None and len(folder.numbered(self._folder)) == 1
            if checkpoint.job.get("is_start") and is_only_checkpoint:  # it has nothing to lose
                path.unlink()
                return None
            raise identity.OtherRun(f"{error}. Give each job a folder of its own.") from None
        # A checkpoint of an earlier format lacks the origin, or some of its entries.
        self._origin |= checkpoint.job.get("origin") or {"n_gradient_steps": None}
        self._newest = path
        self._is_replay = final_path is not None
        return checkpoint

    def _find_final_checkpoint(self) -> Path | None:
        return learn_calls.find_final_checkpoint(self._folder, self._call_index)

    def _was_interrupted_at(self, path: Path, previous: CallRecord | None) -> bool:
        """Whether the model is as an exception left it, in the call that wrote ``path``."""
        if previous is None or previous.is_finished:
            return False
        return previous.checkpoint_path == path and previous.weights_digest == self._digest()

    def _require_same_call(self, checkpoint: Checkpoint, final_path: Path | None) -> None:
        call_number = self._call_index + 1
        saved_call_number = checkpoint.job.get("call_index", 0) + 1
        if saved_call_number != call_number:
            raise identity.OtherRun(
                f"{checkpoint.name} is from `learn` call {saved_call_number} of its script, and call {call_number} "
                "left no final checkpoint. To continue from it, open it with `load_checkpoint`"
            )
        total_timesteps = self.locals["total_timesteps"]
        expected_path = learn_calls.get_final_checkpoint_path(self._folder, self._call_index, total_timesteps)
        if final_path not in (None, expected_path):
            raise identity.OtherRun(
                f"{final_path} is the result of `learn` call {call_number}, from which a later call has continued, "
                f"but this call has total_timesteps={total_timesteps}"
            )

    def _require_same_run(self, checkpoint: Checkpoint) -> None:
        model = self.model
        has_its_weights = self._digest() == identity.weights_digest(checkpoint.weights["policy"])
        if not has_its_weights:
            identity.require_nothing_lost(model, checkpoint.name, checkpoint.data, checkpoint.job.get("origin"))
        # The checkpoint's own model has settings and an env that have moved on with it.
        is_its_own = has_its_weights and model._run.n_gradient_steps > 0
        checkpoints.require_same_run(model, checkpoint._replace(job={}) if is_its_own else checkpoint)

    def _digest(self) -> str:
        return identity.weights_digest(self.model.policy.state_dict())

    def _resume(self, checkpoint: Checkpoint) -> None:
        model, job = self.model, checkpoint.job
        checkpoints.apply(model, checkpoint)
        if self._options.verbose:
            print(f"Continuing from {checkpoint.name}")
        saved = job["callbacks"] if job else states.infer_states(self._script, model.num_timesteps, model.n_envs)
        states.set_states(self._script, saved, started=False)
        if job:
            logs.continue_tensorboard(model, job["logs"], self.locals["reset_num_timesteps"], purge=not self._is_replay)
        super()._on_training_start()
        # The checkpoint has all that the callbacks did at the first start, so what they have just done again is undone.
        states.set_states(self._script, saved, started=True)
        saving.take_weights(model, checkpoint.weights, {"_run": vars(model._run).copy()})
        checkpoints.resume_streams(model, checkpoint.run)
        self._saved_at, self._ended_at = model.num_timesteps, self._position() if job.get("is_end") else None
        if job:
            self._logs = job["logs"]
            logs.set_logs(self._script, self._logs)

    def _position(self) -> tuple[int, int]:
        return self.model.num_timesteps, self.model._run.n_gradient_steps

    def _save(self, is_end: bool = False) -> None:
        model = self.model
        self._logs = logs.get_logs(self._script)
        self._origin["env_arguments"] = discard_changed_arguments(self._origin["env_arguments"], self.training_env)
        job = {"origin": self._origin, "callbacks": states.get_states(self._script), "logs": self._logs}
        flags = {"is_start": not folder.numbered(self._folder), "is_end": is_end, "call_index": self._call_index}
        path = folder.next_path(self._folder, model.num_timesteps)
        checkpoints.save(model, path, job | flags | {"layout": plain_entries(model.policy_kwargs)})
        self._newest, self._saved_at = path, model.num_timesteps
        for _, old in folder.numbered(self._folder)[: -self._options.keep]:
            old.unlink()

    def steps_until_due(self) -> int:
        remaining = self._saved_at + self._options.save_freq - self.model.num_timesteps
        return 1 if self.terminating or self._is_replay else max(math.ceil(remaining / self.model.n_envs), 1)

    def _on_step(self) -> bool:
        if self._is_replay:  # a callback stopped this call early in the first run
            self.model._run.logged_at = self.model.num_timesteps
            return False
        going_on = super()._on_step()
        if going_on and (self.terminating or self.num_timesteps - self._saved_at >= self._options.save_freq):
            self._save()
            if self.terminating:
                self.model._run.logged_at = self.model.num_timesteps  # an unbroken job logs no row here
                raise SystemExit(128 + signal.SIGTERM)
        return going_on

    def _undo_replayed_step(self, path: Path) -> None:
        """``learn`` takes one step before a callback can stop it."""
        checkpoint = self._read_checkpoint(path)
        checkpoints.apply(self.model, checkpoint)
        states.set_states(self._script, checkpoint.job["callbacks"], started=True)

    def _on_training_end(self) -> None:
        if self._is_replay and self._newest and self._position() != self._ended_at:
            self._undo_replayed_step(self._newest)
        try:
            super()._on_training_end()
        finally:  # a callback that fails now, in an upload say, must not cost the last steps
            if self._is_replay or self._position() == self._ended_at:  # its end is in the logs already
                logs.set_logs(self._script, self._logs)
            else:
                self._save(is_end=True)
        self.is_finished = True

    @property
    def has_started(self) -> bool:
        """Whether this call has saved or restored a checkpoint."""
        return self._newest is not None

    def record_exit(self) -> None:
        """Record this call for a later ``learn`` of the same model, and leave the log files complete."""
        assert self._newest is not None
        record = CallRecord(
            call_index=self._call_index,
            total_timesteps=self.locals["total_timesteps"],
            is_finished=self.is_finished,
            checkpoint_path=self._newest,
            weights_digest=self._digest(),
            origin=self._origin,
            callback=weakref.ref(self._options),
        )
        learn_calls.record_call(self.model, self._folder, record)
        logs.synchronize_logs(self._script)
