"""State-dependent exploration (gSDE), whose noise lives in a policy's distribution and not in its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th

MATRICES = ("exploration_mat", "exploration_matrices")


def _distribution(policy: Any) -> Any:
    return getattr(policy, "actor", policy).action_dist


def draw(model: Any, n_envs: int) -> None:
    with th.no_grad():
        model.policy.reset_noise(n_envs)


def draw_if_due(model: Any, n_envs: int, steps: int) -> None:
    """:param steps: those that the rollout has taken"""
    if model.sde_sample_freq > 0 and steps and steps % model.sde_sample_freq == 0:
        draw(model, n_envs)


def get_noise(model: Any) -> list[th.Tensor]:
    return [getattr(_distribution(model.policy), name) for name in MATRICES] if model.use_sde else []


def set_noise(model: Any, matrices: list[th.Tensor]) -> None:
    for name, matrix in zip(MATRICES, matrices, strict=False):
        setattr(_distribution(model.policy), name, matrix.to(model.device))


@contextmanager
def own_noise(actor: Any) -> Iterator[None]:
    """Give a loss new noise, through which gradients flow, and then put back the noise that the envs explore with."""
    kept = {name: getattr(actor.action_dist, name) for name in MATRICES}
    try:
        actor.reset_noise()
        yield
    finally:
        vars(actor.action_dist).update(kept)
