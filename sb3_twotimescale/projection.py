"""Projection onto a Euclidean ball: Π(w) = w · min(1, R / ‖w‖)."""

from typing import Any


def shrink_factor(norm: Any, radius: Any) -> Any:
    """The factor that brings a vector of length ``norm`` into the ball; exactly 1 inside it.

    It has no branch, so one formula serves floats, numba kernels and tensors in a CUDA graph.
    An infinite ``radius`` never binds.

    >>> shrink_factor(10.0, 5.0), shrink_factor(3.0, 5.0)
    (0.5, 1.0)
    """
    return (norm / radius) ** (-1.0 * (norm > radius))
