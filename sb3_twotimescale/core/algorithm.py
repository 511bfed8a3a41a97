"""The base of the neural algorithms: SB3's interface, on an engine, a plan and two timescales."""

import inspect
import math
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam, Logger
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_twotimescale.checks import choice, flag, integer, number
from sb3_twotimescale.core import checkpoints, construction, identity, steps
from sb3_twotimescale.core.files import ModelFiles
from sb3_twotimescale.core.optimizers import follow_parameters
from sb3_twotimescale.core.plan import Plan
from sb3_twotimescale.core.predicting import Predictor
from sb3_twotimescale.core.state import Choices, RunState
from sb3_twotimescale.core.timescales import Timescales, norm
from sb3_twotimescale.engines.distributions import disable_distribution_validation
from sb3_twotimescale.engines.engine import Engine, convolves, is_large
from sb3_twotimescale.engines.fingerprint import Fingerprint
from sb3_twotimescale.engines.inputs import protect_extractor_inputs
from sb3_twotimescale.engines.losses import Loss
from sb3_twotimescale.engines.phases import Limits, Phase, Report, Track
from sb3_twotimescale.engines.randomness import Stream, derive_seed
from sb3_twotimescale.engines.recognition import predicts_itself, replaces
from sb3_twotimescale.envs.finite import refuse_non_finite
from sb3_twotimescale.envs.masks import Masks, require_masks
from sb3_twotimescale.envs.observations import copy_observations, shifted, start_of
from sb3_twotimescale.policies.initialization import WeightHistory, compute_checksums, get_linear_layers
from sb3_twotimescale.policies.interchange import pop_load_flags
from sb3_twotimescale.policies.layers import InputScaler, NormalizedReLU, Scaler, ValueHead
from sb3_twotimescale.policies.statistics import (
    RunningStatistics,
    compute_target_limit,
    get_active_layers,
    get_network_pairs,
)
from sb3_twotimescale.schedules import STEP_SIZES, PowerLaw, StepSize, is_zero_step_size, read_step_size, step_at
from sb3_twotimescale.settings import (
    Setting,
    Withheld,
    read_any,
    read_limit,
    read_mapping,
    read_radius,
    read_seed,
    setting,
)
from sb3_twotimescale.storage.plain import plain_entries

Self = TypeVar("Self", bound="TwoTimescaleAlgorithm")


class TwoTimescaleAlgorithm(Predictor, ModelFiles):
    """An algorithm is its defaults, its ``compute_loss`` and its ``make_update``. This class runs it.

    The loop can stop, or be saved, inside any callback and go on later as if it hadn't.
    """

    STOCK_CLASS: ClassVar[Any] = None  # whose defaults the preset "sb3" takes
    OWN_POLICY: ClassVar[Any]  # what takes the stock policy's place where an aid needs that
    VECTOR_DEFAULTS: ClassVar[dict[str, Any]] = {}
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {}
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}
    SLOW_SETTING: ClassVar[str]  # the name of the slow step size
    NORMALIZED_ACTIVATION: ClassVar[type] = NormalizedReLU  # what `layer_norm` stands for
    BUFFER: ClassVar[str]  # the attribute that holds the buffer
    LOG_INTERVAL: ClassVar[int] = 1
    LEAST_VALUE_RATE: ClassVar[float]  # the weight of a batch in the values' statistics, once 1/n has fallen below it

    learning_rate: Any = setting(read_step_size)
    gamma: float = setting(number, 0, 1)
    max_grad_norm: Any = setting(read_limit, optional=True)
    projection_radius: float | str | None = setting(read_radius, optional=True)
    engine: str = setting(choice, ("auto", "fused", "torch"))
    scale_observations: bool = setting(flag, fixed=True)
    scale_values: bool = setting(flag, fixed=True)
    layer_norm: bool = setting(flag, fixed=True)
    seed: int | None = setting(read_seed, optional=True)
    policy_kwargs: dict[str, Any] = setting(read_mapping, fixed=True)
    preset: str | None = setting(read_any, fixed=True)

    policy: Any
    _last_obs: Any
    _last_original_obs: Any
    # These are tied to this process, and never saved or copied.
    _engine: Any = None
    _plan: Any = None  # only while the model trains
    _last_callback: BaseCallback | None = None
    _known_parameters: Any = None
    _envs_left_at: Any = None
    _value_head: Any = None
    _fallback_reported = _tracks = False
    _statistics_are_pending = False  # whether `_start_statistics` must run before the policy acts or is updated

    # What each algorithm defines

    def compute_loss(self, batch: Any) -> Loss | th.Tensor:
        """The loss of one batch. Both engines run this very code, so a subclass's own is as fast as the built-in one.

        :param batch: SB3's samples from the model's buffer, as tensors
        """
        raise NotImplementedError

    def make_update(self, *options: Any) -> Sequence[Phase]:
        """The phases of one update, in order."""
        raise NotImplementedError

    def standardized(self, values: th.Tensor) -> th.Tensor:
        """Values, or differences of values, in units of their running deviation. Without ``scale_values``, as they are.

        :param values: any tensor in the env's units of reward
        """
        return values if self._value_head is None else values * self._value_head.gain

    def _get_zero_step_sizes(self) -> set[str]:
        """The names of the step sizes that are 0, and so freeze their parameters."""
        return {name for name in STEP_SIZES if is_zero_step_size(getattr(self, name, None))}

    def _update_target_limit(self) -> None:
        if self._value_head is not None:
            self._value_head.target_limit.clamp_(min=compute_target_limit(self._run.confirmed_reward, self.gamma))

    def _make_statistics(self) -> RunningStatistics:
        zero_step_sizes = self._get_zero_step_sizes()
        trainable = {
            parameter
            for optimizer in self._optimizers()
            for group in optimizer.param_groups
            if self._step_name(optimizer, group) not in zero_step_sizes
            for parameter in group["params"]
            if parameter.requires_grad
        }
        return RunningStatistics(self.policy, trainable, "tau" not in zero_step_sizes, self.LEAST_VALUE_RATE)

    def _tracking(self) -> list[Phase]:
        if not self._tracks:
            return []
        statistics = self._make_statistics()
        self._statistics_are_pending |= statistics.is_pending()  # a layer may have been unfrozen
        return [Track(statistics.compute_update)]

    def _start_statistics(self) -> None:
        """Start the statistics if they are pending. Until then the networks can be trained on raw observations."""
        if self._statistics_are_pending:
            self._statistics_are_pending = False
            self._make_statistics().start(WeightHistory(self.policy, self._choices.initial_checksums))
            if self._plan is not None:
                self._plan.user_code_has_run()  # a layer may have been deactivated

    def _has_trained_weights(self) -> bool:
        """Whether the weights that choose the actions were trained, here or elsewhere."""
        history = WeightHistory(self.policy, self._choices.initial_checksums)
        output_layers = get_linear_layers(get_network_pairs(self.policy)[0].online)[-1:]
        return history.is_trained(self.policy) and any(history.is_changed(layer.weight) for layer in output_layers)

    def _on_weights_given(self) -> None:
        """Called when the weights may have been set outside this model's updates."""

    def _update_options(self) -> tuple[Any, ...]:
        """The arguments of ``make_update``: the settings on which the list of phases depends."""
        raise NotImplementedError

    def _optimizers(self) -> list[th.optim.Optimizer]:
        """All of them, that of the fast side first."""
        return [self.policy.optimizer]

    def _step_name(self, optimizer: th.optim.Optimizer, group: dict[str, Any]) -> str:
        """The setting that holds a parameter group's step size."""
        return self.SLOW_SETTING if group.get("timescale") == "slow" else "learning_rate"

    def _slow_parameters(self) -> list[th.Tensor]:
        raise NotImplementedError

    def _fast_parameters(self) -> list[th.Tensor]:
        raise NotImplementedError

    def _tracking_error(self) -> float:
        """How far the two sides are apart, relative to their size."""
        raise NotImplementedError

    def _open_buffer(self, buffer: Any, fingerprint: Fingerprint) -> Any:
        raise NotImplementedError

    def _blank_batch(self) -> Any:
        raise NotImplementedError

    def _acting_runner(self) -> Any:
        raise NotImplementedError

    def _iterate(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """Collect one rollout and learn from it. False if a callback has stopped training."""
        raise NotImplementedError

    def _loop_class(self) -> type:
        """The compiled counterpart of ``_iterate``."""
        raise NotImplementedError

    def _schedules(self) -> list[Any]:
        """The functions of the progress remaining that ``_read_schedules`` evaluates."""
        return []

    def _read_schedules(self) -> None:
        """Turn schedules other than step sizes into attributes that the loss can read."""

    def _track_buffer(self) -> None:
        """Move the running statistics by what is in the buffer."""
        raise NotImplementedError

    def _finish_foreign_update(self) -> None:
        """Take the slow side's part of an update that a subclass's own ``train`` has made."""
        raise NotImplementedError

    # Construction

    @classmethod
    def _library_class(cls) -> Any:
        """``cls``, or the one of our classes that it extends."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("sb3_twotimescale."))

    @classmethod
    @cache
    def _setting_names(cls) -> list[str]:
        """The constructor's arguments that are kept as attributes of the same name."""
        return [x for x in construction.parameters(cls._library_class()) if x not in construction.NOT_SETTINGS]

    def get_settings(self) -> dict[str, Any]:
        """The value in force for each of the constructor's settings, with presets and defaults filled in.

        The constructor accepts the result as its keyword arguments.
        """
        settings = {name: getattr(self, name) for name in self._setting_names()}
        return settings | construction.get_effective_settings(self) if "policy" in vars(self) else settings

    def _construct(self, names: dict[str, Any]) -> None:
        """Set the model up from the ``locals()`` of its constructor."""
        given = construction.read_arguments(self, names)
        self._run, self._choices = RunState(), Choices(given=[name for name in self._setting_names() if name in given])
        defaults = self._defaults(given)
        arguments = dict.fromkeys(self._setting_names()) | defaults | given
        arguments["policy_kwargs"] = defaults["policy_kwargs"] | given.get("policy_kwargs", {})
        stock_init: Any = super().__init__
        stock_names = construction.parameters(stock_init.__func__)
        for name in self._setting_names():
            if name not in stock_names or isinstance(inspect.getattr_static(type(self), name, None), Setting):
                setattr(self, name, arguments[name])
                arguments[name] = vars(self)[name]
        stock_init(**{name: value for name, value in arguments.items() if name in stock_names} | self._stock_options())

        self._any_device = given["device"] == "auto"
        self._entropy: int | None = None
        if self.env is not None:
            construction.add_aids(self)
        given_keys = given.get("policy_kwargs", {}).keys()
        added = {key: value for key, value in self.policy_kwargs.items() if key not in given_keys}
        self._choices.added_policy_kwargs = plain_entries(added)
        self._choices.first_settings = identity.first_settings(self, given.get("policy_kwargs", {}))
        if given["_init_setup_model"]:
            # Without a seed, one draw from torch's generator lets `torch.manual_seed` decide, as it does in SB3.
            self._entropy = int(th.randint(2**62, ())) if self.seed is None else None
            self._setup_model()
            getattr(self, self.BUFFER)  # a new model learns at once whether its buffer can be built
            self._timescales.warn_if_outside()
            if self.engine == "fused":
                self._update_runner()  # so that it refuses now what it can't run

    def _stock_options(self) -> dict[str, Any]:
        """What the stock constructor gets besides the user's arguments."""
        return {"_init_setup_model": False}

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """The values of the arguments that aren't ``given``. A default that can't serve the others gives way here."""
        defaults = construction.class_defaults(type(self), given)
        self._choices.actor_ratio = defaults.pop("actor_ratio", None)
        return defaults

    def _check_settings(self) -> None:
        """Refuse settings that are wrong only together."""
        self._masks = Masks(self.action_space) if self.use_masking else None
        if self.use_masking and self.env is not None:
            require_masks(self.env)

    def _check_assignment(self, name: str) -> None:
        """Refuse a setting's new value if it conflicts with the others, or can't take effect."""
        if name in ("n_steps", "train_freq", "optimize_memory_usage", "normalize_advantage"):
            self._check_settings()

    def _on_setting(self, name: str) -> None:
        """Pass a newly assigned setting on to whatever keeps a copy of it."""
        if name == "seed" and "policy" in vars(self):
            self.set_random_seed(self.seed)
        if "policy" in vars(self) and self._choices.given is not None and name not in self._choices.given:
            self._choices.given.append(name)
        if self._engine is not None and (name == "engine" or self._get_zero_step_sizes() != self._traced_zero_steps):
            self._settle()
            self._engine = None

    def _setup_model(self) -> None:
        self._check_settings()
        self._timescales = Timescales(self)
        self._observation_start, self._action_start = start_of(self.observation_space), start_of(self.action_space)
        seed = self.seed if self.seed is not None else self._entropy or secrets.randbits(62)
        self._stream, self._predict_stream = Stream(seed), Stream(derive_seed(seed))
        self.set_random_seed(self.seed)
        wanted, cpu = self.device, th.device("cpu")
        with self._stream.active(cpu):
            self.policy = self._build_policy()
        if self._any_device and (self.engine == "fused" or not (is_large(self.policy) or convolves(self.policy))):
            self.device = cpu
        if self.verbose and self.device != wanted:
            print("Using the CPU after all: it is quicker for this network")
        self._choices.initial_checksums = compute_checksums(self.policy)
        self.policy.to(self.device)
        self._adopt_policy()
        self._timescales.reset_radius()

    def _build_policy(self) -> Any:
        return self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed this model's own streams, its action space and its env. The global generators are left alone.

        :param seed: None, the default, changes nothing
        """
        if seed is not None:
            seed = read_seed("seed", seed)
            self._stream.reseed(seed)
            self._predict_stream.reseed(derive_seed(seed))
            self.action_space.seed(seed)
            if self.device.type == "cuda":
                th.backends.cudnn.deterministic, th.backends.cudnn.benchmark = True, False
            if self.env is not None:
                self.env.seed(seed)

    # Step sizes

    @property
    def lr_schedule(self) -> Callable[[float], float]:
        """The fast step size as a function of the progress remaining. Assigning one sets ``learning_rate``."""
        step: StepSize = 0.0 if isinstance(self.learning_rate, Withheld) else self.learning_rate
        return partial(step_at, step, self._run.n_gradient_steps)

    @lr_schedule.setter
    def lr_schedule(self, schedule: StepSize) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """Nothing to do: ``lr_schedule`` always follows ``learning_rate``."""

    def _update_learning_rate(self, optimizers: Any) -> None:
        """Give each parameter group the step size of its own timescale."""
        for optimizer in optimizers if isinstance(optimizers, list) else (optimizers,):
            for group in optimizer.param_groups:
                group["lr"] = self._timescales.step(self._step_name(optimizer, group))

    @property
    def radius(self) -> float:
        """The radius of the ball in force; infinite without projection."""
        radius: Any = self.projection_radius
        return self._run.auto_radius if radius == "auto" else radius or math.inf

    # The engine

    def _current_engine(self) -> Engine:
        """The engine, after it has caught up with any change to the policy."""
        engine = self._engine
        if engine is not None and engine.policy is self.policy:
            engine.refresh()
        else:
            self._settle()
            engine = self._engine = Engine(self.policy, self.engine, self._adopt_policy, self._report_fallback)
        return engine

    def _adopt_policy(self) -> None:
        """Follow the policy to its present device, layers and parameters."""
        self.device, present = self.policy.device, dict(self.policy.named_parameters())
        self.policy.set_training_mode(False)
        for optimizer in self._optimizers():
            follow_parameters(optimizer, self._known_parameters or {}, present)
        self._known_parameters = present
        self._value_head = next(iter(get_active_layers(self.policy, ValueHead)), None)
        self._traced_zero_steps = self._get_zero_step_sizes()
        self._tracks = bool(get_active_layers(self.policy, Scaler))
        protect_extractor_inputs(self.policy)
        self._policy_predicts_itself = predicts_itself(self.policy)

    def _report_fallback(self, reason: str) -> None:
        if self._plan is not None and not self._fallback_reported:
            self._fallback_reported = True
            warnings.warn(f"Updates run on the slower torch engine, because {reason}.", stacklevel=2)

    def _update_runner(self) -> Any:
        updater = self._current_engine().updater(self.make_update, *self._update_options())
        return updater.latest or updater.runner(self._blank_batch())

    @property
    def engine_name(self) -> str:
        """The engine that makes the updates: ``"fused"`` or ``"torch"``."""
        return self._update_runner().name

    def explain(self) -> str:
        """Which engine, loop and buffer path are in use with the latest callbacks, and why any is the slow one."""
        return Plan(self, self._last_callback or self._init_callback(None)).explain()

    def _update(self, batch: Any, tau: float = 0.0, due: bool = True) -> Report | None:
        """One update from one batch."""
        plan, run = self._plan, self._run
        if plan.stale:
            plan.refresh()
        self._update_learning_rate(self._optimizers())
        updater = plan.engine.updater(self.make_update, *self._update_options(), check=plan.unchecked_update)
        plan.unchecked_update = bool(plan.everywhere)
        if self._statistics_are_pending:
            self._start_statistics()
            return self._update(batch, tau, due)
        if updater.is_verification_due(batch) and not updater.verify(batch):
            return self._update(batch, tau, due)  # on torch
        report = updater(batch, Limits(self.max_grad_norm or math.inf, tau, self.radius, due), self._stream)
        run.n_gradient_steps += not (report and report.stopped)
        self._timescales.account(report)
        return report

    def _take_metrics(self, metrics: dict[str, float]) -> None:
        self._run.metrics = metrics

    def _run_phases(self, make_phases: Callable[[], Sequence[Phase]], batch: Any = None, tau: float = 0.0) -> None:
        """Run phases that have no gradient in them."""
        engine = self._plan.engine if self._plan and not self._plan.stale else self._current_engine()
        updater = engine.updater(make_phases)
        self._timescales.account(updater(batch, Limits(math.inf, tau, self.radius), self._stream))

    def _settle(self) -> list[Report]:
        """Wait for the updates that a GPU is still working on."""
        reports = [] if self._engine is None else self._engine.flush()
        for report in reports:
            self._timescales.account(report)
        return reports

    def _call_train(self, **arguments: Any) -> None:
        """Call ``train``. If a subclass has made updates without ours, add the slow side's part of them."""
        self._start_statistics()
        if not (self._plan.watched and replaces(self, self._library_class(), "train")):
            return self.train(**arguments)  # type: ignore[attr-defined]

        def marks() -> list[int]:
            return [self._n_updates, *(parameter._version for parameter in self.policy.parameters())]

        own_steps, before = self._run.n_gradient_steps, marks()
        self.train(**arguments)  # type: ignore[attr-defined]
        if self._run.n_gradient_steps == own_steps and marks() != before:
            self._track_buffer()
            for _ in range(arguments.get("gradient_steps", 1)):
                self._finish_foreign_update()
                self._run.n_gradient_steps += 1
            self._timescales.account(Report(norm(list(self.policy.parameters())), False, False, {}))

    # The learning loop

    @contextmanager
    def _training(self) -> Iterator[None]:
        """The state in which a model collects and updates: on its own streams, and with a plan."""
        for value in vars(self).values():
            if isinstance(value, Withheld):
                raise value.refusal()
        outer = self._plan
        self._plan = Plan(self, None)
        try:
            self._inspect_weights()
            if not math.isfinite(size := norm(list(self.policy.parameters()))):
                self._timescales.refuse_divergence(size)
            self._timescales.warn_if_outside()
            # Checking a distribution's arguments stalls a GPU, and the data and weights are checked already.
            with disable_distribution_validation(), self._stream.active(self.device):
                yield
            self._settle()
        finally:
            self._plan = outer
            if outer is None:
                self._cancel_statistics_start()

    def _cancel_statistics_start(self) -> None:
        """Outside training, an input scaler without statistics is the identity."""
        for scaler in get_active_layers(self.policy, InputScaler):
            scaler.cancel_start()

    def _inspect_weights(self) -> None:
        """Take account of what the user has done to the policy outside training."""
        self._statistics_are_pending = self._make_statistics().is_pending()
        self._update_target_limit()
        if pop_load_flags(self.policy) or self._run.n_gradient_steps == 0:
            self._on_weights_given()

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the model.

        :param total_timesteps: the env steps to take, counted over all envs
        :param callback: a callback, a list of them, or a function of ``locals`` and ``globals``; none by default
        :param log_interval: the episodes (off-policy) or rollouts (on-policy) between two logs, or None for no logs.
            The default, ``"auto"``, is the stock class's.
        :param tb_log_name: the run's name in TensorBoard; the class's name by default
        :param reset_num_timesteps: True, the default, counts steps from zero and starts new episodes
        :param progress_bar: whether to show one; False by default
        """
        if self.env is None:
            raise ValueError("The model has no env. Pass one to `load`, or call `set_env`.")
        total_timesteps = math.ceil(number("total_timesteps", total_timesteps, 0))
        if log_interval is not None:
            log_interval = self.LOG_INTERVAL if log_interval == "auto" else integer("log_interval", log_interval, 1)
        tb_log_name, iteration = tb_log_name or type(self).__name__, 0  # callbacks read both from `locals`
        with self._training(), ExitStack() as cleanup:
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            callback, self._run.logged_at = checkpoints.supervised(callback, cleanup), self.num_timesteps
            try:
                callback.on_training_start(locals(), globals())
                self._start_loop(callback)
                loop_class = self._loop_class()
                while self.num_timesteps < total_timesteps or self._run.collected is not None:
                    if self._advance_compiled(loop_class, log_interval):
                        break
                    if not self._iterate(callback, log_interval):
                        break
                    iteration += 1
                self._settle()
            except BaseException:  # it may have come in the middle of a step, so these episodes can't go on
                self._last_obs = self._run.collected = self._run.pending = None
                raise
            finally:
                self._envs_left_at = steps.envs_position(self)
                if log_interval is not None and self._run.logged_at != self.num_timesteps:
                    self.dump_logs()
            callback.on_training_end()
            self._record_metrics()  # for whoever reads the logger after `learn`
        return self

    def _start_loop(self, callback: BaseCallback) -> None:
        """Make the plan, now that the callbacks have had their chance to add hooks or to restore a checkpoint."""
        assert self.env is not None
        if self._last_obs is None:  # the checkpoint had no episodes
            self._begin_episodes(self.env.reset())
        self._plan, self._last_callback = Plan(self, callback), callback
        self._inspect_weights()
        self._spell_out_hparams()
        if self.verbose >= 1:
            *first, last = (f"{name}={getattr(self, name)}" for name in STEP_SIZES if hasattr(self, name))
            print(f"Using the {self.engine_name} engine, with {', '.join(first)} and {last}")

    def _advance_compiled(self, loop_class: type, log_interval: int | None) -> bool:
        """Let a compiled loop take all the steps that it can, and tell whether those were the last."""
        plan = self._plan
        loop = plan.compiled(loop_class)
        plan.single_steps = loop is not None and loop.is_ready()
        if not plan.single_steps:
            return False
        loop.advance(log_interval)
        return self.num_timesteps >= self._total_timesteps and self._run.collected is None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if steps.envs_were_disturbed(self):
            self._last_obs = None
        restarts, self._envs_left_at = reset_num_timesteps or self._last_obs is None, None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if restarts:
            self._current_progress_remaining = 1 - self.num_timesteps / max(self._total_timesteps, 1)
            observations, self._last_obs = self._last_obs, None
            self._begin_episodes(observations)
        return result

    def _begin_episodes(self, observations: Any) -> None:
        """Start from what the envs' reset has just returned."""
        if self._vec_normalize_env is not None:
            self._last_original_obs = shifted(self._vec_normalize_env.get_original_obs(), self._observation_start, -1)
            refuse_non_finite("observation", self._last_original_obs, self.num_timesteps)
        refuse_non_finite("observation", observations, self.num_timesteps)
        self._last_obs = shifted(copy_observations(observations), self._observation_start, -1)
        self._last_episode_starts = np.ones(self.n_envs, dtype=bool)
        self._run.collected = self._run.pending = None

    # Logging

    def _record_training(self) -> None:
        """Record the ``train/`` metrics."""
        record = self.logger.record
        record("train/learning_rate", self._optimizers()[0].param_groups[0]["lr"])
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in self._run.metrics.items():
            record(f"train/{name}", value)

    def _record_metrics(self) -> None:
        if self._run.metrics:
            self._record_training()
        for name, value in self._timescales.metrics().items():
            self.logger.record(f"timescale/{name}", value)
        if scalers := get_active_layers(self.policy, InputScaler):
            entry_counts = [scaler.mean.numel() for scaler in scalers]
            shares = [scaler.compressed_share.item() for scaler in scalers]
            self.logger.record("train/compressed_inputs", float(np.average(shares, weights=entry_counts)))

    def _spell_out_hparams(self) -> None:
        """TensorBoard takes only numbers and text as hyperparameters, and our default step sizes are power laws."""
        for entry in self.logger.name_to_value.values():
            if isinstance(entry, HParam):
                entry.hparam_dict = {k: str(x) if isinstance(x, PowerLaw) else x for k, x in entry.hparam_dict.items()}

    def _logs_go_somewhere(self) -> bool:
        return bool(self._plan is None or self.logger.output_formats or replaces(self.logger, Logger, "record", "dump"))

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write the metrics, ours and SB3's, to the logger's outputs.

        :param args: the stock class's, which is the number of the rollout for on-policy algorithms
        :param kwargs: the same by name
        """
        run, watched = self._run, self._plan is None or self._plan.watched
        run.logged_at = self.num_timesteps
        if self._logs_go_somewhere():
            self._record_metrics()
            self._spell_out_hparams()
            super().dump_logs(*args, **kwargs)
            run.n_slow_steps = run.n_projections = 0
        elif watched:
            self.logger.dump(self.num_timesteps)  # it writes nothing, but starts a callback's means afresh
        if watched and run.metrics:  # callbacks read these all through the next rollout
            self._record_training()
