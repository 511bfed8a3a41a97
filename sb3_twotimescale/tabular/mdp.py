"""``FiniteMDP``: the public class for a finite Markov decision problem."""

import os
from typing import Any, overload

import gymnasium as gym
from numpy.typing import ArrayLike

from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation, DiscountedEvaluation
from sb3_twotimescale.tabular.exact.finite_horizon import FiniteHorizonEvaluation, evaluate_finite_horizon
from sb3_twotimescale.tabular.problem import arrays, storage, toy_text
from sb3_twotimescale.tabular.problem.arrays import MatrixLike, StateSet
from sb3_twotimescale.tabular.problem.env import FiniteMDPEnv
from sb3_twotimescale.tabular.problem.layout import infer_layout
from sb3_twotimescale.tabular.problem.model import Model


class FiniteMDP(Model):
    """A problem with S states and A actions. All results have the sign and units of ``costs`` or ``rewards``.

    >>> cycle = FiniteMDP([[[0, 1]], [[1, 0]]], costs=[0, 1])
    >>> cycle.evaluate().gain
    0.5

    :param transitions: a dense array with three axes, one (S·A, S) matrix whose row ``s·A + a`` belongs to state s
        and action a, or a list of one sparse (S, S) matrix for each action
    :param costs: the payoffs to minimise: (S, A), (S,), or one per transition, which is reduced to its expectation
    :param rewards: the payoffs to maximise, instead of ``costs``
    :param available: (S, A), the action mask. The transitions and payoffs of unavailable actions are ignored.
        By default every action is available
    :param layout: the axes of dense arrays: ``"sas"`` is (state, action, next state), ``"ass"`` is (action, state, next
        state) and ``"ssa"`` is (state, next state, action). By default ``"sas"``; if S = A, it is required unless all
        valid layouts give the same problem
    :param start: the initial state or its distribution; by default uniform over the non-terminal states
    :param terminal: the states that end an episode on entry, as a list or an (S,) mask; their own transitions are
        ignored. By default there are none
    :param ends: the probability that a step ends the episode after its payoff, in any shape accepted for ``costs``;
        by default 0
    """

    def __init__(
        self,
        transitions: MatrixLike,
        *,
        costs: MatrixLike | None = None,
        rewards: MatrixLike | None = None,
        available: ArrayLike | None = None,
        layout: str | None = None,
        start: ArrayLike | None = None,
        terminal: StateSet | None = None,
        ends: MatrixLike | None = None,
    ) -> None:
        payoffs = costs if rewards is None else rewards
        if payoffs is None or (costs is not None and rewards is not None):
            raise ValueError("Give either `costs`, to minimise, or `rewards`, to maximise.")
        objective = "costs" if rewards is None else "rewards"

        def read_problem(layout: str) -> Model:
            matrix, action_mask = arrays.read_transitions(transitions, available, layout, terminal)
            terminal_mask = arrays.read_terminal(terminal, len(action_mask))
            expected_payoffs = arrays.read_payoffs(objective, payoffs, matrix, action_mask, layout, terminal_mask)
            end_probabilities = arrays.read_ends(ends, matrix, action_mask, layout, terminal_mask)
            start_distribution = arrays.read_start(start, terminal_mask)
            return Model(matrix, action_mask, objective, expected_payoffs, start_distribution, end_probabilities)

        if layout is None:
            layout = infer_layout({"transitions": transitions, objective: payoffs, "ends": ends}, read_problem)
        model = read_problem(layout)
        super().__init__(model.transitions, model.available, objective, model.payoffs, model.start, model.ends)

    def __repr__(self) -> str:
        episodic = ", episodic" if self.episodic else ""
        return f"FiniteMDP({self.n_states} states, {self.n_actions} actions, {self.objective}{episodic})"

    @overload
    def evaluate(self, policy: ArrayLike | None = None, *, gamma: None = None) -> AverageEvaluation: ...
    @overload
    def evaluate(self, policy: ArrayLike | None = None, *, gamma: float) -> DiscountedEvaluation: ...
    @overload
    def evaluate(
        self,
        policy: ArrayLike | None = None,
        *,
        horizon: int,
        gamma: float | None = None,
        final_values: ArrayLike | None = None,
    ) -> FiniteHorizonEvaluation: ...
    def evaluate(
        self,
        policy: ArrayLike | None = None,
        *,
        gamma: float | None = None,
        horizon: int | None = None,
        final_values: ArrayLike | None = None,
    ) -> AverageEvaluation | DiscountedEvaluation | FiniteHorizonEvaluation:
        """Evaluate a policy exactly. The default criterion is the long-run average over consecutive episodes.

        :param policy: (S, A) probabilities, or one action for each state; by default the uniform policy. With a
            ``horizon``, also one of those for each step
        :param gamma: the discount factor, to evaluate the return of one episode; 1 gives the undiscounted return
        :param horizon: the number of steps of a finite-horizon return; undiscounted unless ``gamma`` is given
        :param final_values: (S,), the payoff of the state reached at the ``horizon``; by default 0
        """
        if horizon is not None or final_values is not None:
            return evaluate_finite_horizon(self, policy, horizon, gamma, final_values)
        probabilities = arrays.read_policy(policy, self.available)
        if gamma is None:
            return AverageEvaluation(self, probabilities).validate()
        return DiscountedEvaluation(self, probabilities, gamma).validate()

    def to_env(self, max_episode_steps: int | None = 1000) -> FiniteMDPEnv:
        """Return a Gymnasium env that samples this problem. Its rewards are the expected ``rewards``.

        :param max_episode_steps: truncate episodes at this length, 1000 by default; ``None`` disables the limit
        """
        return FiniteMDPEnv(self, max_episode_steps)

    @classmethod
    def from_gymnasium(cls, env: gym.Env | str, **kwargs: Any) -> "FiniteMDP":
        """Build the MDP of a toy-text env. Terminating transitions end episodes, and the time limit is ignored.

        :param env: an env whose ``unwrapped.P`` lists its transitions, or its id
        :param kwargs: passed to ``gymnasium.make``
        """
        if isinstance(env, str):
            env = gym.make(env, **kwargs)
        elif kwargs:
            raise ValueError(f"The arguments {list(kwargs)} require an env id, but `env` is the instance {env}.")
        arguments: dict[str, Any] = toy_text.read_transition_table(env)
        return cls(**arguments)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically write the problem to an ``.npz`` file, in sparse form.

        :param path: the file to write
        """
        storage.write_archive(path, "FiniteMDP", {}, storage.serialize_mdp(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "FiniteMDP":
        """Read a problem.

        :param path: a file from ``save``, or one from ``numpy.savez`` whose arrays are named like the class's arguments
        """
        header, saved_arrays = storage.read_archive(path, "FiniteMDP", header_required=False)
        parse_arrays = storage.parse_saved_arrays if header else storage.parse_user_arrays
        try:
            return cls(**parse_arrays(saved_arrays))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
