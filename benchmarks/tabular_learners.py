"""The measurements in docs/tabular_actor_critic.md and docs/tabular_bilevel.md, and the learners' speed."""

import time
import warnings
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import tabular_problems as problems
from matplotlib.figure import Figure
from tabular_timing import format_median_and_max, measure_seconds, print_table

from sb3_twotimescale import PowerLaw
from sb3_twotimescale.tabular import (
    FiniteMDP,
    TabularActorCritic,
    TabularQLearning,
    TabularTD,
    UnimprovedWarning,
    access_control,
    garnet,
    river_swim,
    solve,
    taxicab,
)

SEEDS = range(10)
METHODS = ("exploring", "natural", "gradient", "tadic")
PROBLEMS = {
    "Taxicab": taxicab,
    "RiverSwim": river_swim,
    "Access control": access_control,
    "Garnet 5×10": lambda: garnet(5, 10),
    "Garnet 50×5": lambda: garnet(50, 5),
    "Garnet 200×10": lambda: garnet(200, 10),
}
SLOW_MIXING_PROBLEMS = {
    "Queue": problems.make_queue,
    "Machine": problems.make_machine,
    "Inventory": problems.make_inventory,
    "Routing": problems.make_routing,
    "Forest": problems.make_forest,
    "Queue of 1,000": partial(problems.make_queue, 1000),
}
TOY_TEXT_IDS = "Taxi-v4", "FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1"
UNSEEN_PROBLEMS = {
    "Taxi-v4, rainy": partial(FiniteMDP.from_gymnasium, "Taxi-v4", is_rainy=True),
    "CliffWalkingSlippery-v1": partial(FiniteMDP.from_gymnasium, "CliffWalkingSlippery-v1"),
    "Inventory": problems.make_inventory,
    "Forest": problems.make_forest,
    "Gambler": problems.make_gambler,
}
DISCOUNTED_HEADER = ["Problem", "Optimal value", "Q-learning", "Seeds within 2%", "Actor-critic", "Seeds within 2%"]
LEARNERS = {method: partial(TabularActorCritic, method=method) for method in METHODS}
LEARNERS |= {"bilevel": partial(TabularActorCritic, gamma=0.99), "Q-learning": TabularQLearning, "TD": TabularTD}

warnings.simplefilter("ignore", UnimprovedWarning)  # such runs are visible in the tables


def run_numpy_loop(mdp, steps):
    """The "natural" method as a NumPy loop, without reports."""
    rng = np.random.default_rng(0)
    costs = mdp.costs / np.ptp(mdp.costs)
    cumulative = mdp.transitions.toarray().cumsum(axis=1).reshape(*costs.shape, -1)
    x = np.zeros(costs.shape)
    w = np.zeros(costs.shape)
    values = np.zeros(len(costs))
    state = 0
    z = 0.0
    for n in range(steps):
        alpha = 0.01 / (1 + n / 1e6) ** 0.9
        beta = 0.1 / (1 + n / 1e6) ** 0.6
        policy = np.exp(x[state]) * mdp.available[state]
        policy /= policy.sum()
        action = policy.cumsum().searchsorted(rng.random())
        next_state = cumulative[state, action].searchsorted(rng.random())
        advantage = w[state] - policy @ w[state]
        z += 0.1 * beta * (costs[state, action] - z)
        step = beta * (costs[state, action] - z + values[next_state] - values[state] - advantage[action])
        values[state] += step
        w[state] -= step * policy
        w[state, action] += step
        logits = x[state] - alpha * advantage
        x[state] = np.maximum(logits - logits.max(), -10)
        state = next_state


def measure_step_rate(env, learner, steps=2e6, log_interval=None, **settings):
    agent = LEARNERS[learner](env, seed=0, **settings).learn(1)
    return steps / measure_seconds(partial(agent.learn, steps, log_interval=log_interval))


def iter_step_rate_rows():
    factories = PROBLEMS | {"FrozenLake": partial(FiniteMDP.from_gymnasium, "FrozenLake-v1")}
    for name, make_mdp in factories.items():
        mdp = make_mdp()
        numpy_rate = 10_000 / measure_seconds(run_numpy_loop, mdp, 10_000)
        cells = [f"{measure_step_rate(mdp, learner) / 1e6:.1f}M" for learner in LEARNERS]
        yield name, *cells, f"{numpy_rate / 1e3:.0f}k"


def make_confined_mdp(n_states):
    """All states lead to a closed Garnet of 100 states, so the working set of a trajectory fits in the CPU cache."""
    core = garnet(100, 5)
    rows = np.arange(5 * n_states) % 500
    transitions = core.transitions[rows]
    transitions.resize((5 * n_states, n_states))
    return FiniteMDP(transitions, costs=core.costs.ravel()[rows].reshape(-1, 5), start=0)


def iter_scaling_rows():
    for n in 100, 10_000, 100_000:
        confined_mdp = make_confined_mdp(n)
        garnet_mdp = garnet(n, 5)
        runs = [
            (confined_mdp, "natural", {}),
            (confined_mdp, "tadic", {}),
            (confined_mdp, "tadic", {"trace_decay": 0.9}),
            (garnet_mdp, "exploring", {}),
            (garnet_mdp, "Q-learning", {}),
        ]
        cells = []
        for mdp, learner, settings in runs:
            agent = LEARNERS[learner](mdp, seed=0, **settings).learn(1)
            # Exclude the exact evaluation, whose time grows with the number of states.
            agent._compute_metrics = mock.Mock(return_value={"gain": np.nan, "value": np.nan})
            duration = measure_seconds(partial(agent.learn, 1e6, log_interval=1e9, reset_num_timesteps=False))
            cells.append(f"{duration * 1e3:.0f} ns")
        yield f"{n:,}", *cells


def iter_env_rows():
    env = gym.make("FrozenLake-v1")

    def step_env(steps):
        env.reset(seed=0)
        for n in range(steps):
            _, _, terminated, truncated, _ = env.step(n % 4)
            if terminated or truncated:
                env.reset()

    rates = (
        measure_step_rate(env, "natural", 5e4, reward_range=(0, 1)),
        measure_step_rate(env, "Q-learning", 5e4),
        5e4 / measure_seconds(step_env, 50_000),
    )
    yield "FrozenLake-v1", *(f"{rate / 1e3:.0f}k" for rate in rates)


def iter_gap_rows(figure):
    grid = figure.subplots(2, 3, sharex=True, sharey=True)
    for axes, (name, make_mdp) in zip(grid.flat, PROBLEMS.items(), strict=True):
        mdp = make_mdp()
        cells = []
        optimum = solve(mdp).gain
        uniform_gain = mdp.evaluate().gain
        for method in METHODS:
            agents = [TabularActorCritic(mdp, method, seed=seed) for seed in SEEDS]
            histories = [agent.learn(1e7, log_interval=1e5).history for agent in agents]
            gaps = np.array([100 * (history["gain"] - optimum) / (uniform_gain - optimum) for history in histories])
            cells.append(format_median_and_max(gaps[:, -1], 3))
            if method == "exploring":
                relative_error_cell = format_median_and_max(gaps[:, -1] * abs(uniform_gain / optimum - 1), 3)
            axes.loglog(histories[0]["steps"], np.median(gaps, axis=0), label=method)
            axes.fill_between(histories[0]["steps"], gaps.min(axis=0), gaps.max(axis=0), alpha=0.2)
        axes.set_title(name)
        axes.grid(alpha=0.3)
        yield name, relative_error_cell, *cells
    figure.axes[0].legend()
    figure.supxlabel("steps")
    figure.supylabel("gap, %")


def train_and_get_metric(agent, key, steps=1e7):
    return agent.learn(steps, log_interval=steps).history[key][-1]


def iter_slow_mixing_rows():
    for name, make_mdp in (SLOW_MIXING_PROBLEMS | {"Taxi-v4": partial(FiniteMDP.from_gymnasium, "Taxi-v4")}).items():
        mdp = make_mdp()
        optimum = solve(mdp).gain
        uniform_gain = mdp.evaluate().gain
        errors = {}
        for method in ("exploring", "natural"):
            gains = np.array(
                [train_and_get_metric(TabularActorCritic(mdp, method, seed=seed), "gain") for seed in SEEDS]
            )
            errors[method] = abs(gains - optimum)
        relative_errors = (
            errors["exploring"] / abs(optimum),
            errors["exploring"] / abs(uniform_gain - optimum),
            errors["natural"] / abs(optimum),
        )
        cells = [format_median_and_max(100 * relative_error, 2) for relative_error in relative_errors]
        yield name, f"{mdp.n_states}×{mdp.n_actions}", f"{optimum:.4g}", *cells


def iter_long_run_rows():
    runs = [("Garnet 2,000×5", garnet(2000, 5), 5e7), ("Garnet 100,000×4", garnet(100_000, 4), 1e8)]
    for name, mdp, steps in [*runs, ("Queue of 1,000", problems.make_queue(1000), 3e8)]:
        optimum = solve(mdp).gain
        uniform_gain = mdp.evaluate().gain
        agents = (TabularActorCritic(mdp, seed=seed) for seed in SEEDS)
        errors = np.array([train_and_get_metric(agent, "gain", steps) for agent in agents]) - optimum
        yield (
            name,
            f"{steps / 1e6:.0f}M",
            format_median_and_max(100 * errors / optimum, 2),
            format_median_and_max(100 * errors / (uniform_gain - optimum), 2),
        )


def iter_discounted_rows(factories, seeds):
    for name, make_mdp in factories.items():
        mdp = make_mdp()
        cells = []
        optimum = solve(mdp, gamma=0.99).value
        for learner in "Q-learning", "bilevel":
            values = np.array([train_and_get_metric(LEARNERS[learner](mdp, seed=seed), "value") for seed in seeds])
            errors = 100 * abs(values / optimum - 1)
            cells += [format_median_and_max(errors, 2), f"{np.count_nonzero(errors <= 2)}"]
        yield name, f"{optimum:.4f}", *cells


def iter_model_free_rows():
    for name in TOY_TEXT_IDS:
        mdp = FiniteMDP.from_gymnasium(name)
        agents = [TabularQLearning(name, seed=seed).learn(1e6) for seed in SEEDS]
        values = np.array([mdp.evaluate(agent.probabilities, gamma=0.99).value for agent in agents])
        yield name, format_median_and_max(100 * abs(values / solve(mdp, gamma=0.99).value - 1), 2)


def iter_q_learning_time_rows():
    TabularQLearning(taxicab()).learn(1)  # load the kernels
    for name in TOY_TEXT_IDS:
        mdp = FiniteMDP.from_gymnasium(name)
        start_time = time.perf_counter()
        TabularQLearning(mdp, seed=0).learn(1e7)
        yield name, f"{time.perf_counter() - start_time:.2f} s"


def iter_theorem_rows():
    step_sizes = {"actor_learning_rate": PowerLaw(0.001, 0.9, 1e4), "learning_rate": PowerLaw(0.02, 0.6, 1e4)}
    episodic_bandit = FiniteMDP(np.ones((1, 2, 1)), rewards=[[1, 2]], ends=[0.5])
    for name, radius, omega, factor in (
        ("4.2, inside", 10, [3, 4], 1),
        ("4.2, on the ball", 52**0.5 / 3, [4 / 3, 2], 1.5),
    ):
        agents = [
            TabularQLearning(episodic_bandit, gamma=1, projection_radius=radius, seed=seed).learn(1e7) for seed in SEEDS
        ]
        slow_errors = [abs(agent.weights - omega).max() for agent in agents]
        fast_errors = [abs(agent.fast_weights - factor * np.array(omega)).max() for agent in agents]
        yield name, format_median_and_max(slow_errors, 3), format_median_and_max(fast_errors, 3)

    corridor = FiniteMDP(np.eye(4)[[[0, 1], [2, 0], [1, 3], [3, 3]]], costs=[1, 1, 1, 0], terminal=[3], start=0)
    interior_settings = {"gamma": 1, "policy_features": np.broadcast_to([[0], [1]], (4, 2, 1)), "projection_radius": 10}
    bandit = FiniteMDP(np.ones((1, 2, 1)), rewards=[[1, 0]])
    boundary_settings = {"gamma": 0.5, "projection_radius": 1}
    for name, mdp, settings, omega, value in (
        ("4.4, inside", corridor, interior_settings, np.log(2) / 2, 6 + 32**0.5),
        ("4.4, on the ball", bandit, boundary_settings, np.array([1, -1]) / 2**0.5, 2 / (1 + np.exp(-(2**0.5)))),
    ):
        agents = [TabularActorCritic(mdp, seed=seed, **settings, **step_sizes).learn(1e7) for seed in SEEDS]
        slow_errors = [abs(agent.actor - omega).max() for agent in agents]
        fast_errors = [abs(agent.critic[0] - value) for agent in agents]
        yield name, format_median_and_max(slow_errors, 3), format_median_and_max(fast_errors, 3)


def run_gaps(plot=None):
    figure = Figure(figsize=(9, 5), layout="constrained")
    header = ["Problem", "exploring, over the optimum", *(f"{method}, gap" for method in METHODS)]
    print_table("Percent at 1e7 steps, median / worst of 10 seeds", header, iter_gap_rows(figure))
    if plot:
        figure.savefig(plot, dpi=90)


def run_slow_mixing():
    header = [
        "Problem",
        "Size",
        "Optimal gain",
        "exploring, over the optimum",
        "exploring, gap",
        "natural, over the optimum",
    ]
    print_table("Percent at 1e7 steps, median / worst of 10 seeds", header, iter_slow_mixing_rows())


def run_long_runs():
    print_table(
        "Percent, median / worst of 10 seeds", ["Problem", "Steps", "Over the optimum", "Gap"], iter_long_run_rows()
    )


def run_unseen():
    print_table(
        "Percent from the optimum at 1e7 steps, median / worst of 10 seeds",
        DISCOUNTED_HEADER,
        iter_discounted_rows(UNSEEN_PROBLEMS, SEEDS),
    )


def run_episodes():
    toy_text = {name: partial(FiniteMDP.from_gymnasium, name) for name in TOY_TEXT_IDS}
    print_table(
        "Percent under the optimum at 1e7 steps, median / worst of 20 seeds",
        DISCOUNTED_HEADER,
        iter_discounted_rows(toy_text, range(20)),
    )
    print_table("Error at 1e7 steps, median / worst of 10 seeds", ["Theorem", "ω", "θ"], iter_theorem_rows())


def run_model_free():
    print_table(
        "Percent under the optimum at 1e6 steps, median / worst of 10 seeds",
        ["Env", "Q-learning"],
        iter_model_free_rows(),
    )


def run_speed():
    print_table("Steps per second", ["Problem", *LEARNERS, "NumPy loop"], iter_step_rate_rows())
    print_table("Q-learning for 1e7 steps", ["Problem", "Time"], iter_q_learning_time_rows())
    print_table(
        "Time per step",
        ["States", "natural", "tadic", "tadic, λ = 0.9", "exploring", "Q-learning"],
        iter_scaling_rows(),
    )
    print_table("Steps per second without a model", ["Env", "natural", "Q-learning", "The env alone"], iter_env_rows())
