"""All that a model remembers besides its settings, its weights and SB3's attributes. Files use these names."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_twotimescale.schedules import PowerLaw


@dataclass
class Choices:
    """What the constructor has settled and no setting shows. It is saved, so a model never follows later defaults.

    :param given: the settings that the user gave; None in files that don't say
    :param tau: the target's step size while ``tau`` is None
    :param actor_ratio: α/β while ``actor_learning_rate`` is None and β is a power law
    :param ratio_for_any_rate: whether that ratio also holds for a number or a schedule as β, as in format 1
    :param steps_per_update: the env steps for each update, whatever the number of envs; None if the user has set that
    :param first_settings: as text, the values that the constructor was given
    :param source: a digest of the weights that the model was loaded with; None for a new one
    :param transposed: the keys of the images that the env gives with their channels last; None stands for no Dict
    :param initial_checksums: of the parameters as the constructor drew them, by name
    :param added_policy_kwargs: the entries of ``policy_kwargs`` that the user didn't give
    :param file_settings: the settings that ``from_stock`` has read from a file
    """

    given: list[str] | None = None
    tau: PowerLaw | None = None
    actor_ratio: PowerLaw | None = None
    ratio_for_any_rate: bool = False
    steps_per_update: int | None = None
    first_settings: dict[str, str] = field(default_factory=dict)
    source: str | None = None
    transposed: list[str | None] = field(default_factory=list)
    initial_checksums: dict[str, int] = field(default_factory=dict)
    added_policy_kwargs: dict[str, Any] = field(default_factory=dict)
    file_settings: list[str] = field(default_factory=list)


@dataclass
class RunState:
    """How far a run has come."""

    n_gradient_steps: int = 0  # the n of every power law
    metrics: dict[str, float] = field(default_factory=dict)  # of the last update, by their names under `train/`
    logged_at: int = 0  # the timestep of the last log
    n_slow_steps: int = 0  # since that log
    n_projections: int = 0  # likewise

    auto_radius: float = math.inf
    radius_warned: bool = False
    largest_reward: float = 0.0
    confirmed_reward: float = 0.0  # see `compute_confirmed_reward`

    iteration: int = 0  # rollouts in this `learn` call
    quiet_since: int = 0  # the timestep at which an episode last ended
    warm_at: int = 0  # the timestep after which a model that has lost its replay buffer updates again
    replay_is_foreign: bool = False  # whether the buffer's newest transitions don't lead to the running episodes
    has_given_weights: bool = False  # whether the policy was given weights that were trained elsewhere
    n_explored: int = 0  # the env steps that ε has had to fall, across `learn` calls
    # For each env, its random action, for how many more steps that is held, and whether its last action wasn't greedy.
    held: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    # The least and the largest reward, for as long as they are equal.
    reward_span: np.ndarray = field(default_factory=lambda: np.array([math.inf, -math.inf], np.float32))
    held_actions: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))  # the continuous ones
    held_rewards: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # what those have earned

    # Only a checkpoint keeps these two.
    collected: Any = None  # how far the open rollout has come; None between rollouts
    pending: Any = None  # a step that the envs have taken and the buffer has not yet seen
