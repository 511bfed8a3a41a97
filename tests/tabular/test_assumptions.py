import itertools

import numpy as np
import pytest

from sb3_twotimescale.tabular import FiniteMDP, TabularActorCritic, check_assumptions, river_swim, taxicab
from tests.tabular import reference

MULTICHAIN_MDP = FiniteMDP(np.eye(2)[:, None], costs=[0, 1])
TRANSIENT_STATE_MDP = FiniteMDP([[[0.5, 0.5]], [[0, 1]]], costs=[0, 1])


def test_taxicab_and_river_swim_satisfy_e2_and_e3():
    for mdp in (taxicab(), river_swim()):
        assert str(check_assumptions(mdp)) == "E2 and E3 hold."


@pytest.mark.parametrize(
    ("mdp", "regeneration_state", "reason"),
    [
        (MULTICHAIN_MDP, None, "2 recurrent classes"),
        (TRANSIENT_STATE_MDP, None, "state 0 is transient"),
        (FiniteMDP(reference.make_shift_matrix(3, 1), costs=[0, 1, 2]), None, "period 3"),
        (river_swim(), 5, "some policy never reaches i* = 5"),
    ],
)
def test_report_describes_each_e2_violation(mdp, regeneration_state, reason):
    report = check_assumptions(mdp, regeneration_state)
    assert not report.e2
    assert reason in str(report)


@pytest.mark.parametrize("seed", range(30))
def test_regeneration_state_avoidance_matches_policy_enumeration(seed):
    mdp = reference.make_random_mdp(seed, 4, 2, 3)
    is_avoidable = False
    for policy in itertools.product(*map(np.flatnonzero, mdp.available)):
        chain = reference.get_dense_transitions(mdp)[np.arange(4), policy]
        is_avoidable |= (np.linalg.matrix_power(chain + np.eye(4), 4)[:, 3] == 0).any()
    assert ("some policy never reaches" in str(check_assumptions(mdp, 3))) == is_avoidable


def test_e3_requires_scores_of_every_policy():
    mdp = taxicab()
    features = np.random.default_rng(0).normal(size=(3, 3, 2))
    state_features = np.repeat(np.eye(3)[:, None], 3, axis=1)
    assert check_assumptions(mdp, critic_features=np.eye(9).reshape(3, 3, 9)).e3
    assert check_assumptions(mdp, None, features, np.dstack([features, state_features])).e3
    uniform_policy = mdp.evaluate().probabilities
    centered_features = (
        features - np.einsum("sa,sak->sk", uniform_policy, features)[:, None]
    )  # the scores at x = 0 only
    assert not check_assumptions(mdp, None, features, centered_features).e3
    assert not check_assumptions(mdp, critic_features=state_features).e3


def test_actor_critic_warns_of_fatal_violations():
    with pytest.warns(UserWarning, match="E2 fails.*2 recurrent classes"):
        TabularActorCritic(MULTICHAIN_MDP)
    with pytest.warns(UserWarning, match="E2 fails.*transient"):
        TabularActorCritic(TRANSIENT_STATE_MDP, regeneration_state=0)
    with pytest.warns(UserWarning, match="E3 fails"):
        TabularActorCritic(taxicab(), critic_features=np.ones((3, 3, 1)))
