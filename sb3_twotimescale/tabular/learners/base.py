"""The base class of the tabular learners: ``learn`` with its reports and callbacks, ``predict``, ``save``, ``load``."""

import os
import time
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from sb3_twotimescale.checks import DivergenceError, integer, number, refuse_unknown
from sb3_twotimescale.tabular.exact import reachability
from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation, DiscountedEvaluation
from sb3_twotimescale.tabular.exact.total_cost import InfiniteTotalError
from sb3_twotimescale.tabular.learners import reporting, saving
from sb3_twotimescale.tabular.learners.experience import BoundKernels, EnvExperience, ModelExperience, PlaceholderEnv
from sb3_twotimescale.tabular.learners.step_sizes import DIVERGENCE_THRESHOLD
from sb3_twotimescale.tabular.mdp import FiniteMDP

if TYPE_CHECKING:
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import MaybeCallback
    from stable_baselines3.common.vec_env import VecEnv

OPERATIONS_PER_CHUNK = 2**20  # a few milliseconds
REGRESSION_TOLERANCE = 0.01  # no warning is issued if the gain or value worsens by less than this fraction

SelfTabularLearner = TypeVar("SelfTabularLearner", bound="TabularLearner")


class UnimprovedWarning(UserWarning):
    """The policy at the end of a run is worse than the policy at its start."""


class TabularLearner(ABC):
    """A learner on a ``FiniteMDP`` or an env. Subclasses provide the arrays, the kernels and the metrics."""

    SAVED_CLASS_NAME: ClassVar[str]
    gamma: float | None

    def __init__(self, env: FiniteMDP | gym.Env | str, seed: int | None, verbose: int) -> None:
        if isinstance(env, str):
            env = gym.make(env)
        self._experience: ModelExperience | EnvExperience
        if isinstance(env, FiniteMDP):
            self._experience = ModelExperience(env)
        else:
            self._experience = EnvExperience(env, self.SAVED_CLASS_NAME)
        self.mdp = self._experience.mdp
        self.env = self._experience.env
        self.observation_space = self._experience.observation_space
        self.action_space = self._experience.action_space
        self.seed = None if seed is None else integer("seed", seed, 0)
        self.verbose = integer("verbose", verbose, 0)
        self._rng, self._predict_rng = np.random.default_rng(self.seed).spawn(2)
        self._n_updates_at_reset = 0
        self._initial_score: float | None = None  # the exact gain or value at the start of the run
        self._history_rows: list[dict[str, float]] = []
        self._logger: Logger | None = None

    @abstractmethod
    def _bind_kernels(self) -> BoundKernels:
        """Return the kernels, bound to the current settings."""

    @abstractmethod
    def _compute_probabilities(self, states: np.ndarray | slice) -> np.ndarray:
        """Return the action probabilities in ``states``."""

    @abstractmethod
    def _compute_metrics(self) -> dict[str, float]:
        """Return a history row without ``steps``. The exact metrics are NaN without a model."""

    @abstractmethod
    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that learning modifies, including ``status``, under their keys in saved files."""

    @abstractmethod
    def _get_saved_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the constructor arguments: the settings that ``load`` can override, as JSON data, and the others."""

    @abstractmethod
    def _invalidate_cached_settings(self) -> None:
        """Recompute the values that the kernels maintain incrementally, which assume constant settings."""

    @classmethod
    def _drop_overridden_arguments(
        cls, arguments: dict[str, Any], env: FiniteMDP | gym.Env | str, changes: dict[str, Any]
    ) -> None:
        """Reset the saved ``arguments`` that conflict with the ``env`` or the ``changes`` given to ``load``."""
        return None

    @property
    def num_timesteps(self) -> int:
        """The steps since ``learn`` last reset the count. Derived from ``n_updates``, so it is exact after Ctrl-C."""
        return self.n_updates - self._n_updates_at_reset

    @num_timesteps.setter
    def num_timesteps(self, value: int) -> None:
        self._n_updates_at_reset = self.n_updates - value

    @property
    def n_updates(self) -> int:
        """The total number of updates, across ``learn`` calls and saves: the n of the step sizes."""
        return int(self._get_state_arrays()["status"]["n"][0])

    @property
    def probabilities(self) -> np.ndarray:
        """The (S, A) policy."""
        return self._compute_probabilities(slice(None))

    @property
    def history(self) -> dict[str, np.ndarray]:
        """One array per metric, with one entry per report. ``steps`` holds ``n_updates`` at each report."""
        if not self._history_rows:
            return {}
        return {key: np.array([row[key] for row in self._history_rows]) for key in self._history_rows[0]}

    @property
    def logger(self) -> "Logger":
        """The SB3 logger. By default, one without outputs is created on first access."""
        if self._logger is None:
            from stable_baselines3.common.logger import Logger

            self._logger = Logger(folder=None, output_formats=[])
        return self._logger

    def set_logger(self, logger: "Logger") -> None:
        """Send the reports to an SB3 logger.

        :param logger: from ``stable_baselines3.common.logger.configure``
        """
        self._logger = logger

    def get_env(self) -> "VecEnv":
        """Return the problem as a ``VecEnv``, for SB3's callbacks."""
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv([self._experience.get_env])

    def get_vec_normalize_env(self) -> None:
        """Return ``None``, since there is no ``VecNormalize`` wrapper. SB3's callbacks call this method."""
        return None

    def learn(
        self: SelfTabularLearner,
        total_timesteps: int,
        callback: "MaybeCallback" = None,
        log_interval: int | None = None,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfTabularLearner:
        """Continue learning. With a ``FiniteMDP``, the result does not depend on how the steps are split into calls.

        :param total_timesteps: the number of transitions to learn from
        :param callback: SB3 callbacks, none by default; their ``on_step`` runs once per report, not once per step
        :param log_interval: steps between reports: by default 100,000, more for a large problem, and 10,000 for an
            env. The last step is reported too
        :param tb_log_name: the name of the run, for callbacks; by default the class name
        :param reset_num_timesteps: start a new run and count ``num_timesteps`` from 0; True by default. The step size
            schedules are never reset
        :param progress_bar: show a progress bar; False by default
        """
        n_steps = integer("total_timesteps", total_timesteps, 0, 1e15)
        if log_interval is None:
            log_interval = self._experience.default_log_interval
        log_interval = integer("log_interval", log_interval, 1)
        if reset_num_timesteps or self._initial_score is None:
            self._initial_score = self._compute_score()
        if reset_num_timesteps:
            self.num_timesteps = 0
        # Callbacks read these two from `locals()`.
        total_timesteps = self.num_timesteps + n_steps
        tb_log_name = tb_log_name or self.SAVED_CLASS_NAME

        callback_list = reporting.init_callback(callback, self)
        callback_list.on_training_start(locals(), globals())
        start_time = time.perf_counter()
        initial_n_updates = self.n_updates
        try:
            with tqdm(total=n_steps, disable=not progress_bar, unit="step", unit_scale=True) as bar:
                continue_training = True
                while continue_training and self.num_timesteps < total_timesteps:
                    callback_list.on_rollout_start()
                    steps_until_report = log_interval - self.num_timesteps % log_interval
                    self._run_steps(min(steps_until_report, total_timesteps - self.num_timesteps), bar)
                    self._report_metrics(fps=(self.n_updates - initial_n_updates) / (time.perf_counter() - start_time))
                    continue_training = callback_list.on_step()
                    callback_list.on_rollout_end()
        finally:
            callback_list.on_training_end()
        if n_steps:
            self._warn_if_worse(self._history_rows[-1][self._score_name])
        return self

    def _run_steps(self, n_steps: int, bar: tqdm) -> None:
        """Learn in chunks, so that Python can handle Ctrl-C between kernel calls."""
        kernels = self._bind_kernels()
        max_chunk_size = max(int(OPERATIONS_PER_CHUNK / kernels.operations_per_step), 1)
        for chunk_start in range(0, n_steps, max_chunk_size):
            chunk_size = min(n_steps - chunk_start, max_chunk_size)
            if not self._experience.run_steps(kernels, self._rng, chunk_size):
                raise DivergenceError(
                    f"An update exceeded {DIVERGENCE_THRESHOLD:g} times the payoff scale after {self.n_updates} steps, "
                    f"with α = {kernels.status['alpha'][0]:.3g} and β = {kernels.status['beta'][0]:.3g}. "
                    f"Lower `learning_rate`{self._get_divergence_hint()}."
                )
            bar.update(chunk_size)

    def _check_no_absorbing_states(self) -> None:
        """Raise if a trajectory that restarts only on termination could stay in one state forever."""
        if self.mdp is None:
            return
        absorbing_states = reachability.find_absorbing_states(self.mdp)
        if len(absorbing_states):
            raise ValueError(
                f"State {absorbing_states[0]} is absorbing and does not end the episode, so a trajectory would stay "
                "there forever. If episodes end there, list it in the FiniteMDP's `terminal`."
            )

    def _read_gamma(self) -> float:
        return number("gamma", self.gamma, 0, 1)

    def _get_divergence_hint(self) -> str:
        """Return the text that follows "Lower `learning_rate`" in a ``DivergenceError``."""
        return ""

    @property
    def _score_name(self) -> str:
        return "gain" if self.gamma is None else "value"

    def _evaluate_policy(self) -> AverageEvaluation | DiscountedEvaluation | None:
        """Evaluate the policy exactly. Return ``None`` without a model or on failure, so that learning continues."""
        if self.mdp is not None:
            with suppress(np.linalg.LinAlgError, InfiniteTotalError):
                return self.mdp.evaluate(self.probabilities, gamma=self.gamma)
        return None

    def _compute_score(self) -> float:
        """Return the exact gain or value of the policy, or NaN if it is not available."""
        return getattr(self._evaluate_policy(), self._score_name, np.nan)

    def _warn_if_worse(self, final_score: float) -> None:
        initial_score = self._initial_score
        if self.mdp is None or initial_score is None:
            return
        payoff_range = np.ptp(self.mdp.payoffs[self.mdp.available]) or np.inf
        rounding_error = 1e-9 * (abs(initial_score) + abs(final_score))
        tolerance = REGRESSION_TOLERANCE * min(abs(initial_score), payoff_range) + rounding_error
        if self.mdp.sign * (final_score - initial_score) > tolerance:
            warnings.warn(
                f"This run ended worse than it began: the policy's exact {self._score_name} went from "
                f"{initial_score:.6g} to {final_score:.6g}. Increase `total_timesteps`, or try the default settings; "
                "`history` has the learning curve.",
                UnimprovedWarning,
                stacklevel=3,
            )

    def _report_metrics(self, fps: float) -> None:
        row = {"steps": self.n_updates, **self._compute_metrics()}
        self._history_rows.append(row)
        if self.verbose:
            tqdm.write(reporting.format_row(row))
        if self._logger is not None:
            for key, value in reporting.get_log_entries(row).items():
                self._logger.record(key, value)
            self._logger.record("time/fps", int(fps))
            self._logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
            self._logger.dump(step=self.num_timesteps)

    def predict(
        self,
        observation: ArrayLike,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, None]:
        """Return the action for an observation or an array of them. It does not use the training generator.

        :param observation: an element of ``observation_space``, or an array of them
        :param state: unused, as in SB3's non-recurrent policies
        :param episode_start: unused, as in SB3's non-recurrent policies
        :param deterministic: take the most likely action; by default an action is sampled
        """
        scores = self._compute_probabilities(self._read_states(observation))
        if not deterministic:
            # Gumbel-max sampling: argmax(probabilities / Exp(1)).
            scores = scores / self._predict_rng.exponential(size=scores.shape)
        return scores.argmax(axis=-1) + self.action_space.start, None

    def _read_states(self, observation: ArrayLike) -> np.ndarray:
        """Validate ``observation`` and return zero-based state indices."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("`predict` takes the observation, not the (observation, info) pair from `env.reset()`.")
        states = np.asarray(observation) - self.observation_space.start
        if not np.all((states >= 0) & (states < self.observation_space.n) & (states == np.floor(states))):
            raise ValueError(f"The observation {observation!s} is outside {self.observation_space}.")
        return np.asarray(states, dtype=int)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically write the agent and its ``FiniteMDP``. The file contains no pickles.

        :param path: the file to write; ``.zip`` is appended if it has no suffix
        """
        settings, arguments = self._get_saved_arguments()
        header = {
            "settings": settings | {"verbose": int(self.verbose)},
            "seed": self.seed,
            "spaces": [[int(space.n), int(space.start)] for space in (self.observation_space, self.action_space)],
            "num_timesteps": self.num_timesteps,
            "first_score": self._initial_score,
            "generators": [rng.bit_generator.state for rng in (self._rng, self._predict_rng)],
            "history": self._history_rows,
        }
        snapshot = saving.Snapshot(header, arguments, self._get_state_arrays(), self.mdp)
        saving.write_snapshot(path, self.SAVED_CLASS_NAME, snapshot)

    @classmethod
    def load(
        cls: type[SelfTabularLearner],
        path: str | os.PathLike[str],
        env: FiniteMDP | gym.Env | str | None = None,
        **changes: Any,
    ) -> SelfTabularLearner:
        """Read a saved agent. With its saved ``FiniteMDP``, it resumes bit for bit.

        :param path: the file, with or without its ``.zip``
        :param env: a problem in which to start a new trajectory, by default the saved one; required to continue
            learning from an env
        :param changes: new values for any of the assignable settings
        """
        header, arguments, saved_arrays, mdp = saving.read_snapshot(path, cls.SAVED_CLASS_NAME)
        refuse_unknown(changes, header["settings"], "changeable setting")
        saved_spaces = [gym.spaces.Discrete(size, start=start) for size, start in header["spaces"]]
        resumes_trajectory = env is None and mdp is not None
        if env is None:
            env = PlaceholderEnv(*saved_spaces) if mdp is None else mdp
        arguments |= header["settings"] | {"seed": header["seed"]}
        cls._drop_overridden_arguments(arguments, env, changes)
        agent = cls(env, **arguments | changes)
        env_spaces = [agent.observation_space, agent.action_space]
        if env_spaces != saved_spaces:
            raise ValueError(f"{path} has the spaces {saved_spaces}, but `env` has {env_spaces}.")

        state_arrays = agent._get_state_arrays()
        for name, array in state_arrays.items():
            saved_array = saved_arrays.get(name)
            if saved_array is None or saved_array.shape != array.shape or saved_array.dtype != array.dtype:
                raise ValueError(
                    f"{path} is corrupted: expected an array `{name}` with shape {array.shape} and dtype {array.dtype}."
                )
            np.copyto(array, saved_array)
        if not resumes_trajectory:
            state_arrays["status"]["state"] = -1
        if resumes_trajectory and set(changes) <= {"verbose"}:
            agent._initial_score = header["first_score"]
        else:
            agent._invalidate_cached_settings()
        agent._rng.bit_generator.state, agent._predict_rng.bit_generator.state = header["generators"]
        agent.num_timesteps = header["num_timesteps"]
        agent._history_rows = header["history"]
        return agent
