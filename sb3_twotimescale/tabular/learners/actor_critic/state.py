"""Creation and inspection of the actor-critic's ``LearnerArrays``."""

import numpy as np
from scipy.special import softmax

from sb3_twotimescale.tabular.learners.actor_critic.kernels import (
    STATE_STATISTICS_DTYPE,
    STATUS_DTYPE,
    LearnerArrays,
    Settings,
)


def make_arrays(
    available: np.ndarray, policy_features: np.ndarray | None, critic_features: np.ndarray | None, method: str
) -> LearnerArrays:
    """Return the arrays for the uniform policy and a zero critic."""
    n_states = len(available)
    actor_shape = available.shape if policy_features is None else (1, policy_features.shape[2])
    critic_shape = actor_shape if critic_features is None else (1, critic_features.shape[2])
    status = np.zeros(1, STATUS_DTYPE)
    status["state"] = -1
    status["z_step"] = 1  # the first update sets z to the first cost
    status["trace_scale"] = 1
    return LearnerArrays(
        status=status,
        available=available,
        policy_features=np.empty((0, 0, 0)) if policy_features is None else policy_features,
        critic_features=np.empty((0, 0, 0)) if critic_features is None else critic_features,
        actor=np.zeros(actor_shape),
        critic=np.zeros(critic_shape),
        values=np.zeros(n_states),
        state_statistics=np.zeros(n_states if method == "exploring" else 0, STATE_STATISTICS_DTYPE),
        policy=available / available.sum(axis=1, keepdims=True),
        trace=np.zeros(critic_shape),
        applied_credit=np.full(critic_shape[0], np.nan),
        traced_rows=np.zeros(critic_shape[0], dtype=np.int64),
        psi=np.zeros(actor_shape[1]),
        phi=np.zeros(critic_shape[1]),
    )


def get_saved_arrays(arrays: LearnerArrays) -> dict[str, np.ndarray]:
    """Return the non-empty arrays that learning modifies. The keys are part of the file format."""
    saved_arrays = {
        "status": arrays.status,
        "x": arrays.actor,
        "y": arrays.critic,
        "v": arrays.values,
        "by_state": arrays.state_statistics,
        "q": arrays.policy,
        "trace": arrays.trace,
        "paid": arrays.applied_credit,
        "traced": arrays.traced_rows,
    }
    return {key: array for key, array in saved_arrays.items() if array.size}


def compute_probabilities(arrays: LearnerArrays, states: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return q(x, s, ·) for ``states``, from the current x."""
    logits = arrays.policy_features[states] @ arrays.actor[0] if arrays.policy_features.size else arrays.actor[states]
    return softmax(np.where(arrays.available[states], logits, -np.inf), axis=-1)


def compute_flushed_critic(arrays: LearnerArrays) -> np.ndarray:
    """Return a copy of y with its pending lazy updates applied."""
    pending_credit = np.nan_to_num(arrays.status["credit"] - arrays.applied_credit)
    return arrays.critic + pending_credit[:, None] * arrays.trace


def estimate_operations_per_step(arrays: LearnerArrays, settings: Settings) -> int:
    """Return an approximate upper bound on the array accesses in one step."""
    n_actions = arrays.policy.shape[1]
    n_operations = 20 + n_actions * (1 + arrays.policy_features.shape[2]) + len(arrays.phi)
    if settings.radius < np.inf:
        n_operations += arrays.actor.size
    return n_operations


def refresh_cached_values(arrays: LearnerArrays) -> None:
    """Recompute ‖x‖² and the cached policy, and make the next update recompute the step sizes."""
    arrays.status["refresh_at"] = 0
    arrays.state_statistics["refresh_at"] = 0
    arrays.status["square_norm"] = np.vdot(arrays.actor, arrays.actor)
    arrays.policy[:] = compute_probabilities(arrays)


def set_policy(arrays: LearnerArrays, policy: np.ndarray, min_probability_ratio: float) -> None:
    """Set x to the logits of the (S, A) ``policy`` or, with policy features, to their least-squares fit.

    :param min_probability_ratio: replaces a zero probability, relative to the largest probability in its state
    """
    ratios = np.where(policy > 0, policy / policy.max(axis=1, keepdims=True), min_probability_ratio)
    logits = np.log(ratios) * arrays.available
    if arrays.policy_features.size:
        uniform_policy = arrays.available / arrays.available.sum(axis=1, keepdims=True)
        mean_features = np.einsum("sa,sak->sk", uniform_policy, arrays.policy_features)
        centered_features = arrays.policy_features - mean_features[:, None]
        arrays.actor[0] = np.linalg.lstsq(centered_features[arrays.available], logits[arrays.available])[0]
    else:
        arrays.actor[:] = logits
    refresh_cached_values(arrays)
