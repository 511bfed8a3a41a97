"""Checks of Tadić's assumptions E2 (the chain regenerates) and E3 (the critic's features span the scores)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from sb3_twotimescale.checks import integer
from sb3_twotimescale.tabular.exact.chain import MarkovChain
from sb3_twotimescale.tabular.exact.evaluation import AverageEvaluation
from sb3_twotimescale.tabular.exact.reachability import find_safe_actions
from sb3_twotimescale.tabular.problem.arrays import read_features, read_policy
from sb3_twotimescale.tabular.problem.model import Model

SPAN_TOLERANCE = 1e-8  # of the least-squares residual, relative to the test direction


@dataclass(frozen=True)
class AssumptionReport:
    """Which assumptions of Tadić's Theorems 7 and 8 hold.

    :param e2: under every softmax policy the chain is irreducible and aperiodic, and no policy avoids i*
    :param e3: the critic's features span the policy's scores
    :param regeneration_state: the i* that was checked
    :param reasons: one message per violation
    """

    e2: bool
    e3: bool
    regeneration_state: int
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.reasons) or "E2 and E3 hold."


def check_assumptions(
    mdp: Model,
    regeneration_state: int | None = None,
    policy_features: ArrayLike | None = None,
    critic_features: ArrayLike | None = None,
) -> AssumptionReport:
    """Check E2 and E3. All softmax policies have the transition graph of the uniform policy, so E2 is checked on it.

    :param mdp: the problem
    :param regeneration_state: i*; by default the uniform policy's most visited state
    :param policy_features: (S, A, p), for a log-linear policy; by default one logit for each state and action
    :param critic_features: (S, A, q); by default the scores, for which E3 always holds
    """
    uniform_evaluation = AverageEvaluation(mdp, read_policy(None, mdp.available))
    if regeneration_state is None:
        regeneration_state = int(uniform_evaluation.stationary.argmax())
    regeneration_state = integer("regeneration_state", regeneration_state, 0, mdp.n_states - 1)

    e2_violations = _find_e2_violations(mdp, uniform_evaluation.chain, regeneration_state)
    e3_violations = find_e3_violations(
        mdp.available,
        read_features("policy_features", policy_features, mdp.available),
        read_features("critic_features", critic_features, mdp.available),
    )
    return AssumptionReport(
        e2=not e2_violations,
        e3=not e3_violations,
        regeneration_state=regeneration_state,
        reasons=(*e2_violations, *e3_violations),
    )


def find_fatal_e2_violations(mdp: Model, regeneration_state: int) -> list[str]:
    """Return the violations of E2 that prevent learning. Periodicity and transient states other than i* do not.

    :param regeneration_state: i*, or −1 if the method has none
    """
    # Only the transition graph is used, so the rows need no normalization.
    chain = MarkovChain(mdp.compute_policy_transitions(mdp.available.astype(float)))
    if len(chain.anchors) > 1:
        return [_describe_multichain_violation(chain.anchors)]
    if regeneration_state >= 0 and chain.is_transient[regeneration_state]:
        return [f"Assumption E2 fails: i* = {regeneration_state} is transient, so the trace stops being reset."]
    return []


def find_e3_violations(
    available: np.ndarray, policy_features: np.ndarray | None, critic_features: np.ndarray | None
) -> list[str]:
    """Return a message if E3 fails. Almost surely, one random score at one random x is in the span only if all are."""
    if critic_features is None:
        return []
    rng = np.random.default_rng(0)
    if policy_features is None:
        logits = rng.normal(size=available.shape)
        direction = rng.normal(size=available.shape)
    else:
        scaled_features = _rescale_features(policy_features)
        logits = scaled_features @ rng.normal(size=scaled_features.shape[2])
        direction = scaled_features @ rng.normal(size=scaled_features.shape[2])
    policy = softmax(np.where(available, logits, -np.inf), axis=1)
    score = (direction - (policy * direction).sum(axis=1, keepdims=True))[available]
    basis = _rescale_features(critic_features)[available]
    residual = score - basis @ np.linalg.lstsq(basis, score)[0]
    if np.linalg.norm(residual) <= SPAN_TOLERANCE * np.linalg.norm(direction):
        return []
    return ["Assumption E3 fails: `critic_features` do not span the policy's scores, so the actor's update is biased."]


def _find_e2_violations(mdp: Model, chain: MarkovChain, regeneration_state: int) -> list[str]:
    violations = []
    if len(chain.anchors) > 1:
        violations.append(_describe_multichain_violation(chain.anchors))
    if chain.is_transient.any():
        state = chain.is_transient.argmax()
        violations.append(f"Assumption E2 fails: the chain is reducible, since state {state} is transient.")
    if chain.period > 1:
        violations.append(f"Assumption E2 fails: the chain has period {chain.period}.")
    is_regeneration_state = np.arange(mdp.n_states) == regeneration_state
    can_avoid = find_safe_actions(mdp.restarting, mdp.available, is_regeneration_state).any(axis=1)
    if can_avoid.any():
        violations.append(
            f"Assumption E2 fails: from state {can_avoid.argmax()}, "
            f"some policy never reaches i* = {regeneration_state}."
        )
    return violations


def _describe_multichain_violation(anchors: np.ndarray) -> str:
    """Return the message for a chain with several recurrent classes, whose first states are ``anchors``."""
    return (
        f"Assumption E2 fails: the chain has {len(anchors)} recurrent classes (states {anchors[0]} and {anchors[1]} "
        "do not communicate), so it has no single gain, and a trajectory stays in the class that it enters."
    )


def _rescale_features(features: np.ndarray) -> np.ndarray:
    """Divide each of the k features in an (S, A, k) array by its largest absolute value."""
    return features / abs(features).max(axis=(0, 1)).clip(1e-300)
