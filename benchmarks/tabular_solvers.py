"""The measurements in docs/tabular_exact.md."""

import copy
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np
import tabular_problems as problems
from scipy import sparse
from tabular_timing import measure_seconds, print_table

from sb3_twotimescale.tabular import garnet, river_swim, solve

LARGE_PROBLEMS = {
    "Garnet, 100,000×10": lambda: garnet(100_000, 10),
    "Ring of 100,000, random costs, 10% slip": lambda: problems.make_ring(
        np.random.default_rng(0).random((100_000, 2)), 0.1
    ),
    "Ring of 100,000, one zero-cost state, 30% slip": lambda: problems.make_ring(
        1.0 * (np.arange(100_000) != 33_333), 0.3
    ),
    "Ring of 50,000 with rare jumps": problems.make_ring_with_rare_jumps,
    "Ring with rare jumps and Garnet, 50,000 each": problems.make_garnet_joined_to_ring,
}
DISCOUNTED_PROBLEMS = {
    **{f"Queue, {n:,}": partial(problems.make_queue, n) for n in (1000, 3000, 10_000, 100_000)},
    **{f"Garnet, {n:,}×5": partial(garnet, n, 5) for n in (1000, 10_000, 100_000)},
    "Garnet, 10,000×10, branching 10": lambda: garnet(10_000, 10, 10),
    "Routing, 100×100 states": lambda: problems.make_routing(100),
}


def compute_residual(mdp, values):
    """Return the span of Th − h, which bounds the error of the gain. ``values`` are costs."""
    return np.ptp((mdp.costs + mdp.compute_expectation(values)).min(axis=1) - values)


def measure_large_problem(name):
    solve(river_swim(400))  # load the kernels
    mdp = LARGE_PROBLEMS[name]()
    start_time = time.perf_counter()
    bias = solve(mdp).bias
    solve_seconds = time.perf_counter() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # ru_maxrss is in KB on Linux
    return name, f"{solve_seconds:.2f} s", f"{compute_residual(mdp, bias):.0e}", f"{peak_megabytes:.0f} MB"


def iter_large_rows():
    for name in LARGE_PROBLEMS:
        # One process per problem, to measure its peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(measure_large_problem, name).result()


def measure_toolbox_seconds(mdp, epsilon):
    """Only ``run`` is timed. The toolbox's input check is skipped: it makes sparse matrices dense."""
    from mdptoolbox.mdp import RelativeValueIteration

    action_matrices = [sparse.csr_matrix(mdp.transitions[action :: mdp.n_actions]) for action in range(mdp.n_actions)]
    with mock.patch("mdptoolbox.util.check"):
        instances = [RelativeValueIteration(action_matrices, mdp.rewards, epsilon, max_iter=10**5) for _ in range(7)]
    duration = np.median([measure_seconds(solver.run, repeats=1) for solver in instances])
    assert abs(instances[0].average_reward + solve(mdp).gain) <= epsilon
    return duration


def iter_average_rows():
    for shape in (1000, 5), (1000, 10), (3000, 10), (10_000, 5), (10_000, 10):
        mdp = garnet(*shape)
        span = compute_residual(mdp, solve(mdp).relative_values)
        solve_seconds = measure_seconds(solve, mdp, repeats=7)
        cells = ["not installed"] * 2
        if find_spec("mdptoolbox"):
            durations = [measure_toolbox_seconds(mdp, epsilon) for epsilon in (1e-12, 1e-6)]
            cells = [f"{1e3 * duration:.1f} ms ({duration / solve_seconds:.1f}×)" for duration in durations]
        yield f"{shape[0]:,}×{shape[1]}", f"{1e3 * solve_seconds:.1f} ms", f"{span:.0e}", *cells


def measure_quantecon_seconds(mdp, gamma, methods):
    """Return the time of each of ``methods`` with its default tolerance, after comparing its values with ``solve``."""
    from quantecon.markov import DiscreteDP

    pairs = np.divmod(np.arange(mdp.payoffs.size), mdp.n_actions)
    quantecon_solver = DiscreteDP(mdp.rewards.ravel(), sparse.csr_matrix(mdp.transitions), gamma, *pairs)
    durations = {}
    for method in methods:
        max_iterations = 250 if method == "pi" else 10**4  # its default, which ends a cycle among tied actions
        start_time = time.perf_counter()
        result = quantecon_solver.solve(method, max_iter=max_iterations)
        is_slow = time.perf_counter() - start_time > 1
        np.testing.assert_allclose(-result.v, solve(mdp, gamma=gamma).values, rtol=1e-9, atol=1e-3)
        durations[method] = measure_seconds(
            partial(quantecon_solver.solve, method, max_iter=max_iterations), repeats=1 if is_slow else 5
        )
    return durations


def iter_discounted_rows():
    """Both solvers reuse their arrays. Each ``solve`` call gets an unsolved copy, which has no cached results."""
    for name, make_mdp in DISCOUNTED_PROBLEMS.items():
        unsolved = make_mdp()
        cells = []
        mdp = copy.copy(unsolved)
        methods = ("mpi", "vi") if name.startswith("Garnet") else ("pi", "mpi")  # a Garnet's LU factors are dense
        for gamma in 0.95, 0.99, 0.999:
            copies = [copy.copy(unsolved) for _ in range(5)]
            solve_seconds = measure_seconds(
                lambda copies=copies, gamma=gamma: solve(copies.pop(), gamma=gamma), repeats=5
            )
            cells.append(f"{1e3 * solve_seconds:.2f} ms")
            if find_spec("quantecon"):  # the second method is already slower at γ = 0.95
                durations = measure_quantecon_seconds(mdp, gamma, methods if gamma == 0.95 else methods[:1])
                fastest_method = min(durations, key=durations.get)
                cells[-1] += f", {durations[fastest_method] / solve_seconds:.1f}× {fastest_method.upper()}"
        yield name, *cells


def run_solvers():
    header = ["Garnet", "`solve`", "Residual", "pymdptoolbox, ε = 1e-12", "pymdptoolbox, ε = 1e-6"]
    print_table("The long-run average", header, iter_average_rows())
    print_table("Discounted, against QuantEcon", ["Problem", "γ = 0.95", "0.99", "0.999"], iter_discounted_rows())


def run_large():
    print_table("Large problems", ["Problem", "`solve`", "Residual", "Peak memory"], iter_large_rows())
