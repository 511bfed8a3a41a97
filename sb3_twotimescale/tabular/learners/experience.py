"""The sources of a learner's transitions: a model that the kernel simulates, or an env that Python steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_twotimescale.checks import number
from sb3_twotimescale.tabular.mdp import FiniteMDP

MAX_STATE_ACTION_PAIRS = 1e8  # of an env


class BoundKernels(NamedTuple):
    """A learner's kernels, bound to its arrays and settings. ``uniform``, in [0, 1), selects the next action."""

    status: np.ndarray  # one record with the update count `n`, and the pending `state` and `action`
    start_trajectory: Callable[[int, float], None]  # (state, uniform)
    update: Callable[[float, int, bool, float], bool]  # (cost, next_state, terminated, uniform); False on divergence
    simulate: Callable[[np.ndarray], bool]  # takes one step in the model per row of uniform samples
    n_uniforms: int  # the length of such a row
    operations_per_step: float  # an estimate of the array accesses
    concatenates_episodes: bool = False  # whether a terminating step leads to the next episode's initial state
    reset_probability: float = 0.0  # of starting a new episode after any step


class ModelExperience:
    """Samples transitions from a ``FiniteMDP``."""

    env = None

    def __init__(self, mdp: FiniteMDP) -> None:
        self.mdp = mdp
        self.available = mdp.available.copy()
        self.sign = mdp.sign
        self.start = mdp.start
        self.observation_space = gym.spaces.Discrete(mdp.n_states)
        self.action_space = gym.spaces.Discrete(mdp.n_actions)
        # The interval grows with the problem, so that exact evaluation takes a small fraction of the time.
        self.default_log_interval = 10 ** max(5, math.ceil(math.log10(20 * mdp.transitions.nnz)))

    def get_env(self) -> gym.Env:
        """Return a new env for the problem."""
        return self.mdp.to_env()

    def run_steps(self, kernels: BoundKernels, rng: np.random.Generator, n_steps: int) -> bool:
        """Learn for ``n_steps`` steps. Return False on divergence."""
        if kernels.status["state"][0] < 0:
            initial_state = int(rng.choice(self.mdp.n_states, p=self.mdp.start))
            kernels.start_trajectory(initial_state, rng.random())
        previous_n_updates = kernels.status["n"][0]
        rng_state = rng.bit_generator.state
        try:
            # Sample outside the kernel, because numba crashes if SIGINT arrives while it unboxes a Generator.
            return kernels.simulate(rng.random((n_steps, kernels.n_uniforms)))
        except KeyboardInterrupt:
            if kernels.status["n"][0] == previous_n_updates:  # the samples were not used
                rng.bit_generator.state = rng_state
            raise


class EnvExperience:
    """Collects transitions from a Gymnasium env with Discrete spaces.

    On truncation, the learner bootstraps from the final observation and then starts a new trajectory.
    """

    mdp = None
    sign = -1.0
    default_log_interval = 10**4

    def __init__(self, env: gym.Env, learner_name: str) -> None:
        if not isinstance(env, gym.Env):
            raise ValueError(
                f"`env` must be a FiniteMDP, one Gymnasium env or an env's id, not a {type(env).__name__}."
            )
        self.env = env
        self.observation_space = _check_discrete(env.observation_space, "observation", learner_name)
        self.action_space = _check_discrete(env.action_space, "action", learner_name)
        n_states = int(self.observation_space.n)
        n_actions = int(self.action_space.n)
        number("states · actions", n_states * n_actions, high=MAX_STATE_ACTION_PAIRS)
        self.available = np.ones((n_states, n_actions), dtype=bool)
        self.reward_range: tuple[float, float] | None = None  # set by learners that scale the rewards
        self._initial_state_counts = np.zeros(n_states)
        self._needs_reset = True  # False while the env is in the learner's pending state

    @property
    def start(self) -> np.ndarray:
        """The empirical distribution of the initial states; NaN before the first episode."""
        return self._initial_state_counts / (self._initial_state_counts.sum() or np.nan)

    def get_env(self) -> gym.Env:
        """Return the env itself."""
        return self.env

    def reset_with_seed(self, rng: np.random.Generator) -> int:
        """Reset the env with a seed drawn from ``rng``, and return the observation."""
        observation, _ = self.env.reset(seed=int(rng.integers(2**31)))
        return int(observation)

    def run_steps(self, kernels: BoundKernels, rng: np.random.Generator, n_steps: int) -> bool:
        """Learn for ``n_steps`` steps. Return False on divergence."""
        if self._needs_reset:
            kernels.start_trajectory(self._record_initial_state(self.reset_with_seed(rng)), rng.random())
        env = self.env
        pending_action = kernels.status["action"]
        action_offset = int(self.action_space.start)
        min_reward, max_reward = self.reward_range or (-1e300, 1e300)
        tolerance = 1e-6 * (max_reward - min_reward or 1.0)

        self._needs_reset = True  # after an exception in the loop, the env and the learner may be in different states
        for _ in range(n_steps):
            observation, reward, terminated, truncated, _ = env.step(action_offset + pending_action.item())
            if not min_reward - tolerance <= float(reward) <= max_reward + tolerance:
                detail = f", outside `reward_range` = {self.reward_range}" if self.reward_range else ""
                raise ValueError(f"At step {kernels.status['n'][0] + 1}, {env} returned the reward {reward}{detail}.")
            if not terminated:
                next_state = self._convert_observation(observation)
            elif kernels.concatenates_episodes:
                next_state = self._record_initial_state(env.reset()[0])
                terminated = False
                truncated = False
            else:
                next_state = 0  # a placeholder: the update does not bootstrap from a terminal state
            if not kernels.update(-float(reward), next_state, bool(terminated), rng.random()):
                return False
            if terminated or truncated or (kernels.reset_probability and rng.random() < kernels.reset_probability):
                kernels.start_trajectory(self._record_initial_state(env.reset()[0]), rng.random())
        self._needs_reset = False
        return True

    def _record_initial_state(self, observation: SupportsFloat) -> int:
        state = self._convert_observation(observation)
        self._initial_state_counts[state] += 1
        return state

    def _convert_observation(self, observation: SupportsFloat) -> int:
        """Validate ``observation`` and return its zero-based state index."""
        state = float(observation) - int(self.observation_space.start)
        if not (0 <= state < len(self.available) and state.is_integer()):
            raise ValueError(f"{self.env} returned the observation {observation}, outside {self.observation_space}.")
        return int(state)


class PlaceholderEnv(gym.Env):
    """Holds the spaces of the env that a loaded agent was trained on. It supports ``predict`` but not ``learn``."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> NoReturn:
        raise ValueError("This agent was loaded without its `env`. To continue learning, use `load(path, env)`.")


def _check_discrete(space: gym.Space, space_name: str, learner_name: str) -> gym.spaces.Discrete:
    if not isinstance(space, gym.spaces.Discrete):
        raise ValueError(f"{learner_name} needs Discrete spaces, but the {space_name} space is {space}.")
    return space
