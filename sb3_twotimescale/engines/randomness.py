"""A model's own random streams, and how kernels draw from them."""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch as th
from numpy.random import mtrand

from sb3_twotimescale.engines.fused.instructions import call_c
from sb3_twotimescale.jit import subroutine

T = TypeVar("T")
# A `predict` in another thread holds this while it has the global generator, so that `learn` can't start or end then.
_SWAPPING = threading.RLock()
_open_swaps: list[dict[str, Any]] = []  # the states that each open `Stream.active` has replaced, the oldest first


def handle_of(bits: np.random.BitGenerator) -> np.ndarray:
    """The addresses of a generator's C function for 32 bits and of its state, from which kernels draw."""
    interface = bits.ctypes
    return np.array([ctypes.cast(interface.next_uint32, ctypes.c_void_p).value, interface.state_address], np.int64)


@subroutine
def draw_bits(handle: np.ndarray) -> int:
    """32 random bits."""
    return call_c(handle[0], (handle[1],)) & 0xFFFFFFFF


@subroutine
def draw_uniform(handle: np.ndarray) -> float:
    return draw_bits(handle) / 2**32


@subroutine
def draw_below(handle: np.ndarray, count: int) -> int:
    """What ``np.random.randint(count)`` would draw from the same generator, for a count of up to 2³²."""
    mask, value = count - 1, count
    for shift in (1, 2, 4, 8, 16):
        mask |= mask >> shift
    while mask > 0 and value >= count:
        value = draw_bits(handle) & mask
    return value if mask > 0 else 0


class Stream:
    """Two NumPy generators for our own draws, and private states of the global generators for everyone else's.

    ``rng`` chooses actions and ``batches`` chooses samples. SB3's distributions, and many envs, draw from the global
    generators; ``active`` lends them this stream's states, and gives the caller's back afterwards.
    """

    def __init__(self, seed: int) -> None:
        self.rng, self.batches = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 2])
        self.handle, self.batches_handle = handle_of(self.rng.bit_generator), handle_of(self.batches.bit_generator)
        self._seed = seed
        self._swapped: list[str] = []  # the generators whose states are lent out
        self._states: dict[str, Any] = {}  # each is seeded when it is first lent

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._seed,), self.get_state()

    def reseed(self, seed: int) -> None:
        """Start afresh, in the generators whose addresses kernels may hold."""
        for number, generator in enumerate((self.rng, self.batches), 1):
            generator.bit_generator.state = np.random.PCG64([seed, number]).state
        self._seed, self._states = seed, {}
        self._lend()

    def _first_state(self, name: str) -> Any:
        if name == "python":
            return random.Random(self._seed).getstate()
        if name == "numpy":
            return np.random.RandomState(self._seed % 2**32).get_state(legacy=False)
        return th.Generator(name).manual_seed(self._seed).get_state()

    @staticmethod
    def _read(name: str) -> Any:
        if name == "python":
            return random.getstate()
        if name == "numpy":
            return np.random.get_state(legacy=False)
        return th.get_rng_state() if name == "cpu" else th.get_device_module(name).get_rng_state(name)

    @staticmethod
    def _write(name: str, state: Any) -> None:
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            np.random.set_state(state)
        elif name == "cpu":
            th.set_rng_state(state)
        else:
            th.get_device_module(name).set_rng_state(state, name)

    @property
    def is_active(self) -> bool:
        return bool(self._swapped)

    @contextmanager
    def active(self, device: th.device, torch_only: bool = False) -> Iterator[None]:
        """Make the global generators draw from this stream.

        :param torch_only: leave Python's and NumPy's alone, which is quicker
        """
        if self._swapped:
            yield
            return
        names = ["cpu"] if torch_only else ["python", "numpy", "cpu"]
        if device.type != "cpu":
            names.append(f"{device.type}:{device.index or 0}")
        with _SWAPPING if torch_only else nullcontext():
            with _SWAPPING:
                outside = {name: self._read(name) for name in names}
                self._swapped = names
                self._lend()
                _open_swaps.append(outside)
            try:
                yield
            finally:
                with _SWAPPING:
                    self._swapped = []
                    self._states |= {name: self._read(name) for name in outside}
                    self._end_swap(outside)

    def _end_swap(self, outside: dict[str, Any]) -> None:
        """Restore the global states. If another thread has swapped one since, that thread restores it in the end."""
        index = next(index for index, swap in enumerate(_open_swaps) if swap is outside)
        del _open_swaps[index]
        for name, state in outside.items():
            later_swap = next((swap for swap in _open_swaps[index:] if name in swap), None)
            if later_swap is None:
                self._write(name, state)
            else:
                later_swap[name] = state

    def sampling(self, draw: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call ``draw`` while ``np.random`` draws from ``batches``, so that SB3's buffers choose what ours would."""
        with _SWAPPING:
            outside = mtrand.get_bit_generator()
            mtrand.set_bit_generator(self.batches.bit_generator)
            try:
                return draw(*args, **kwargs)
            finally:
                mtrand.set_bit_generator(outside)

    def _lend(self) -> None:
        for name in self._swapped:
            if name not in self._states:
                self._states[name] = self._first_state(name)
            self._write(name, self._states[name])

    def get_state(self) -> dict[str, Any]:
        lent = {name: self._read(name) for name in self._swapped}
        own = {"rng": self.rng.bit_generator.state, "batches": self.batches.bit_generator.state}
        return {"seed": self._seed, **own, "global": self._states | lent}

    def set_state(self, state: dict[str, Any]) -> None:
        self._seed, self._states = state["seed"], dict(state["global"])
        self.rng.bit_generator.state, self.batches.bit_generator.state = state["rng"], state["batches"]
        self._lend()

    __setstate__ = set_state


def derive_seed(*entropy: int) -> int:
    """A seed that depends on all of ``entropy``."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
