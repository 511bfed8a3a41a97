"""Turning off torch's process-wide validation of distribution arguments, from any number of threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributions import Distribution

_lock = threading.Lock()
_saved_values: list[bool] = []  # one for each open block; the first is the user's


@contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """The user's setting is restored when the last open block ends, in whichever order they end."""
    with _lock:
        _saved_values.append(Distribution._validate_args)
        Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        with _lock:
            Distribution.set_default_validate_args(_saved_values.pop())
