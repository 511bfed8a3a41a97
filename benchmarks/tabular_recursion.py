"""The measurements in docs/approximation.md."""

import math
from functools import partial

import numpy as np
from numba import njit
from tabular_timing import format_median_and_max, measure_seconds, print_table

from sb3_twotimescale.approximation import iterate


def sample_switch(x, y, xi, rng):
    on_probability = 1 / (1 + math.exp(-x))
    flip_probability = (1 - on_probability if xi else on_probability) / 2
    return 1 - xi if rng.random() < flip_probability else xi


RECURSIONS = {  # F, G, the noise and the limit
    "additive": (
        lambda x, y, xi: x - 2 * y + 3 + xi[0],
        lambda x, y, xi: x - 1 - y + xi[1],
        lambda x, y, xi, rng: (rng.normal() * (1 + abs(math.sin(x))), rng.normal()),
        (5, 4),
    ),
    "mixing": (
        lambda x, y, xi: x - 2 * y * xi**2 + 3,
        lambda x, y, xi: x - 1 - y + xi,
        lambda x, y, xi, rng: 0.8 * xi + 0.6 * rng.normal(),
        (5, 4),
    ),
    "controlled": (lambda x, y, xi: 3 - 4 * y, lambda x, y, xi: xi - y, sample_switch, (math.log(3), 0.75)),
}


def iter_speed_rows():
    for name, decorator, n_steps in [("Python", lambda function: function, 200_000), ("numba", njit, 5_000_000)]:
        F, G, noise = map(decorator, RECURSIONS["mixing"][:3])
        run_steps = partial(iterate, F, G, 0, 0, noise=noise, seed=0)
        first_call_seconds = measure_seconds(run_steps, 1, repeats=1)
        steps_per_second = n_steps / measure_seconds(run_steps, n_steps)
        yield name, f"{first_call_seconds:.1f} s", f"{steps_per_second / 1e6:.1f}M"


def iter_error_rows():
    for name, (*functions, limit) in RECURSIONS.items():
        F, G, noise = map(njit, functions)
        run = iterate(F, G, 0, 0, 1e7, noise=noise, replicas=20, record_every=1e5, seed=0)
        errors = np.hypot(run.xs - limit[0], run.ys - limit[1])
        average_errors = np.hypot(run.x_average - limit[0], run.y_average - limit[1])
        cells = [format_median_and_max(errors[:, index], 3) for index in (1, 10, 100)]
        yield name, *cells, format_median_and_max(average_errors, 3)


def run_recursion():
    header = ["Noise", "1e5 steps", "1e6", "1e7", "1e7, averaged"]
    print_table("Distance to the limit, median / worst of 20 replicas", header, iter_error_rows())
    print_table("`iterate`", ["Functions", "First call", "Steps per second"], iter_speed_rows())
