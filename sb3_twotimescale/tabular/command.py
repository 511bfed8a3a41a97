"""``sb3-twotimescale tabular``: train a learner and compare it with the exact solution."""

import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from sb3_twotimescale.checks import choice, integer, number, refuse_unknown
from sb3_twotimescale.files import atomic_write
from sb3_twotimescale.tabular import examples
from sb3_twotimescale.tabular.exact.solver import solve
from sb3_twotimescale.tabular.exact.total_cost import InfiniteTotalError
from sb3_twotimescale.tabular.learners.actor_critic import kernels
from sb3_twotimescale.tabular.learners.actor_critic.agent import TabularActorCritic
from sb3_twotimescale.tabular.learners.base import TabularLearner, UnimprovedWarning
from sb3_twotimescale.tabular.learners.values.q_learning import TabularQLearning
from sb3_twotimescale.tabular.learners.values.td import TabularTD
from sb3_twotimescale.tabular.mdp import FiniteMDP

PROBLEMS = {
    "taxicab": examples.taxicab,
    "riverswim": examples.river_swim,
    "access-control": examples.access_control,
    "garnet": examples.garnet,
}
DISCOUNTED_METHODS = ("q-learning", "td", "bilevel")
METHODS = tuple(dict.fromkeys(kernels.METHODS + DISCOUNTED_METHODS))
DEFAULT_GAMMA = 0.99
PLOT_POINT_COUNT = 40


def run(
    problem: str,
    method: str | None = None,
    steps: int = 10_000_000,
    seed: int = 0,
    plot: str | None = None,
    gamma: float | None = None,
) -> None:
    """Train a learner, print its result and the exact solution, and plot their difference against the steps.

    :param problem: a key of ``PROBLEMS``, a toy-text env's id, or an ``.npz`` file for ``FiniteMDP.load``
    :param method: one of ``METHODS``; by default ``"q-learning"`` if there is a ``gamma`` or the problem has episodes,
        and otherwise ``"exploring"``. ``"td"`` evaluates the uniform policy
    :param steps: the number of training steps; 1e7 by default
    :param seed: the learner's seed; 0 by default
    :param plot: the path of the plot; by default ``PROBLEM-METHOD.png`` in the working directory
    :param gamma: the discount factor; by default 0.99 for the methods that need one
    """
    steps = integer("steps", steps, 1, 1e15)
    problem_name = Path(problem).stem
    mdp = load_problem(problem)
    if method is None:
        method = "q-learning" if gamma is not None or mdp.episodic else "exploring"
    method = choice("method", method.lower().replace("_", "-"), METHODS)
    if method in DISCOUNTED_METHODS:
        gamma = DEFAULT_GAMMA if gamma is None else number("gamma", gamma, 0, 1)
    elif gamma is not None:
        raise ValueError(f"`gamma` is for the methods {', '.join(DISCOUNTED_METHODS)}; {method} learns the average.")
    plot_path = Path(plot or f"{problem_name}-{method}.png")
    if not plot_path.suffix:
        plot_path = plot_path.with_suffix(".png")
    image_format = choice("plot", plot_path.suffix[1:].lower(), FigureCanvasBase.get_supported_filetypes())

    agent = _make_agent(mdp, method, gamma, seed)
    _train_agent(agent, steps)
    print(f"{problem_name}: {mdp.n_states:,} states, {mdp.n_actions:,} actions; {method}, {steps:,} steps, seed {seed}")
    if method == "td":
        errors, y_label = _report_value_error(agent, mdp)
    else:
        errors, y_label = _report_optimality_gap(agent, mdp)

    figure = _plot_errors(agent.history["steps"], errors, y_label, title=f"{problem_name}, {method}")
    with atomic_write(plot_path) as file:
        figure.savefig(file, format=image_format, dpi=120)
    print(f"Plot: {plot_path}")


def load_problem(problem: str) -> FiniteMDP:
    """Return a built-in problem, whose name ignores case and separators, a file's problem or a toy-text env's."""
    normalized_name = problem.lower().replace("-", "").replace("_", "")
    for name, make_problem in PROBLEMS.items():
        if name.replace("-", "") == normalized_name:
            return make_problem()
    if Path(problem).suffix or Path(problem).is_file():
        return FiniteMDP.load(problem)
    if problem not in gym.registry:
        toy_text_ids = [env_id for env_id, spec in gym.registry.items() if "toy_text" in str(spec.entry_point)]
        refuse_unknown([problem], [*PROBLEMS, *toy_text_ids], "problem")
    return FiniteMDP.from_gymnasium(problem)


def _make_agent(mdp: FiniteMDP, method: str, gamma: float | None, seed: int) -> TabularLearner:
    if method in kernels.METHODS:
        return TabularActorCritic(mdp, method, gamma=gamma, seed=seed)
    assert gamma is not None
    if method == "q-learning":
        return TabularQLearning(mdp, gamma=gamma, seed=seed)
    return TabularTD(mdp, gamma=gamma, seed=seed)


def _train_agent(agent: TabularLearner, n_steps: int) -> None:
    """Learn for ``n_steps`` steps, with logarithmically spaced reports."""
    report_steps = np.unique(np.geomspace(min(1000, n_steps), n_steps, PLOT_POINT_COUNT).round().astype(int))
    with tqdm(total=n_steps, disable=not sys.stderr.isatty(), unit="step", unit_scale=True, leave=False) as bar:
        for report_step in report_steps:
            with warnings.catch_warnings():
                if report_step < n_steps:  # warn only at the end of the run
                    warnings.simplefilter("ignore", UnimprovedWarning)
                agent.learn(report_step - agent.n_updates, reset_num_timesteps=False)
            bar.update(agent.n_updates - bar.n)


def _report_value_error(agent: TabularLearner, mdp: FiniteMDP) -> tuple[np.ndarray, str]:
    """Print the learned and the exact value. Return the error curve and its axis label."""
    history = agent.history
    print(f"Total {mdp.objective.removesuffix('s')} of the uniform policy, with gamma = {agent.gamma:g}")
    print(f"  exact                 {history['value'][-1]:.8g}")
    print(f"  learned               {history['estimated_value'][-1]:.8g}")
    print(f"Error: {history['value_error'][-1]:.3g}, as the root mean square over the states")
    return history["value_error"], "root mean square error of the values"


def _report_optimality_gap(agent: TabularLearner, mdp: FiniteMDP) -> tuple[np.ndarray, str]:
    """Print the scores of the learned, the optimal and the uniform policy. Return the gap curve and its axis label."""
    score_name = "gain" if agent.gamma is None else "value"
    payoff_name = mdp.objective.removesuffix("s")

    def compute_score(policy: np.ndarray | None) -> float:
        try:
            return getattr(mdp.evaluate(policy, gamma=agent.gamma), score_name)
        except (InfiniteTotalError, np.linalg.LinAlgError):
            return np.nan

    optimal_score = getattr(solve(mdp, gamma=agent.gamma), score_name)
    uniform_score = compute_score(None)
    learned_scores = agent.history[score_name]
    if agent.gamma is None:
        print(f"Average {payoff_name} a step")
    else:
        print(f"Total {payoff_name}, with gamma = {agent.gamma:g}")
    scores = {
        "optimal": optimal_score,
        "learned": learned_scores[-1],
        "learned, made greedy": compute_score(agent.probabilities.argmax(axis=1)),
        "uniform policy": uniform_score,
    }
    for label, score in scores.items():
        score_text = "not finite" if np.isnan(score) else f"{score:.8g}"
        print(f"  {label:<22}{score_text}")

    tolerance = 1e-11 * max(abs(optimal_score), np.ptp(mdp.payoffs))
    gaps = abs(learned_scores - optimal_score)
    gaps[gaps <= tolerance] = 0
    uniform_gap = abs(uniform_score - optimal_score)
    if abs(optimal_score) > tolerance:
        direction = "Cost over" if mdp.sign > 0 else "Reward under"
        print(f"{direction} the optimum: {100 * gaps[-1] / abs(optimal_score):.3g}%")
    if uniform_gap > tolerance:
        print(f"Gap: {100 * gaps[-1] / uniform_gap:.3g}% of the uniform policy's")
        return 100 * gaps / uniform_gap, f"gap to the optimal {score_name}, % of the uniform policy's"
    if not np.isnan(uniform_gap):
        print("Gap: none; the uniform policy is optimal")
    return gaps, f"distance from the optimal {score_name}"


def _plot_errors(steps: np.ndarray, errors: np.ndarray, y_label: str, title: str) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, errors, marker=".")
    axes.set(xscale="log", xlabel="steps", ylabel=y_label)
    if (errors > 0).all():
        axes.set_yscale("log")
    else:  # a greedy policy can be exactly optimal
        axes.set_yscale("symlog", linthresh=0.01)
        axes.set_ylim(bottom=-0.001)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    return figure
