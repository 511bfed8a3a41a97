"""Timing and output helpers of the tabular benchmarks."""

import time

import numpy as np


def print_table(title, header, rows):
    """Print a Markdown table, one row at a time."""
    print(f"\n### {title}\n")
    print(f"| {' | '.join(header)} |")
    print(f"|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def format_median_and_max(values, digits):
    return f"{np.median(values):.{digits}f} / {np.max(values):.{digits}f}"


def measure_seconds(function, *arguments, repeats=3):
    """Return the median wall-clock time of ``repeats`` calls."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function(*arguments)
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))
