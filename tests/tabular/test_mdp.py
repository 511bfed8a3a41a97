"""Construction of a `FiniteMDP` from arrays, files and envs."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sb3_twotimescale.tabular import FiniteMDP, garnet, solve, taxicab
from tests.tabular.reference import get_dense_transitions

TRANSITIONS = get_dense_transitions(garnet(4, 3, branching=2))
TRANSITION_COSTS = np.random.default_rng(0).normal(size=TRANSITIONS.shape)
COSTS = (TRANSITIONS * TRANSITION_COSTS).sum(axis=2)
CUBIC = get_dense_transitions(garnet(3, 3, branching=2))
FORMS = {
    "sas": (lambda array: array, "sas"),
    "ass": (lambda array: array.transpose(1, 0, 2), "ass"),
    "ssa": (lambda array: array.transpose(0, 2, 1), "ssa"),
    "lists": (np.ndarray.tolist, "sas"),
    "stacked": (lambda array: array.reshape(12, 4), "sas"),
    "sparse": (lambda array: sparse.coo_matrix(array.reshape(12, 4)), "sas"),
    "sparse with three axes": (lambda array: sparse.coo_array(array.transpose(1, 0, 2)), "ass"),
    "sparse by action": (lambda array: [sparse.csc_array(array[:, action]) for action in range(3)], "sas"),
}


def copy_with_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def assert_matches_test_mdp(mdp):
    assert_allclose(get_dense_transitions(mdp), TRANSITIONS, atol=1e-7)
    assert_allclose(mdp.costs, COSTS, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_all_array_forms_give_same_mdp(form):
    convert, layout = FORMS[form]
    assert_matches_test_mdp(FiniteMDP(convert(TRANSITIONS), costs=COSTS, layout=layout))
    assert_matches_test_mdp(FiniteMDP(convert(TRANSITIONS), rewards=convert(-TRANSITION_COSTS), layout=layout))


def test_rows_are_normalized_without_modifying_input():
    transitions = sparse.csr_array(TRANSITIONS.reshape(12, 4) * (1 - 1e-7))
    original = transitions.copy()
    assert_allclose(FiniteMDP(transitions, costs=COSTS).transitions.sum(axis=1), 1, atol=1e-15)
    assert (transitions != original).nnz == 0
    assert_matches_test_mdp(FiniteMDP(TRANSITIONS.astype(np.float32), costs=COSTS))


def test_unavailable_and_zero_probability_entries_are_ignored():
    available = copy_with_entry(np.ones((4, 3), bool), (1, 2), False)
    mdp = FiniteMDP(
        copy_with_entry(TRANSITIONS, (1, 2), np.nan), costs=copy_with_entry(COSTS, (1, 2), np.inf), available=available
    )
    assert np.isfinite(solve(mdp).gain)
    assert solve(mdp).q_values[1, 2] == np.inf
    assert_matches_test_mdp(FiniteMDP(TRANSITIONS, costs=np.where(TRANSITIONS > 0, TRANSITION_COSTS, np.nan)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"transitions": copy_with_entry(TRANSITIONS, (2, 1), 0.9 * TRANSITIONS[2, 1])},
            "state 2, action 1 sum to 0.9,",
        ),
        (
            {"transitions": copy_with_entry(TRANSITIONS, (2, 1), [1.5, -0.5, 0, 0])},
            "state 2, action 1 to state 1 is -0.5",
        ),
        ({"transitions": copy_with_entry(TRANSITIONS, (3, 0, 2), np.nan)}, "state 3, action 0 to state 2 is nan"),
        ({"transitions": copy_with_entry(TRANSITIONS, (3, 0), 0)}, "sum to 0, not 1.*`available`"),
        ({"transitions": TRANSITIONS.transpose(1, 0, 2)}, 'valid with layout="ass"'),
        ({"transitions": TRANSITIONS.transpose(0, 2, 1)}, 'valid with layout="ssa"'),
        ({"transitions": CUBIC.transpose(0, 2, 1), "layout": "sas"}, 'valid with layout="ssa"'),
        ({"transitions": CUBIC, "costs": COSTS[:3]}, "`transitions` is ambiguous.*layout='sas' or layout='ass'"),
        ({"transitions": CUBIC.tolist(), "costs": COSTS[:3]}, "`transitions` is ambiguous"),
        ({"transitions": CUBIC.reshape(9, 3), "costs": TRANSITION_COSTS[:3, :, :3]}, "`costs` is ambiguous"),
        ({"transitions": CUBIC.reshape(9, 3), "costs": COSTS[:3], "ends": CUBIC}, "`ends` is ambiguous"),
        ({"transitions": 0.9 * CUBIC, "costs": COSTS[:3]}, "state 0, action 0 sum to 0.9"),
        ({"layout": "ass"}, 'valid with layout="sas"'),
        ({"layout": "sa"}, "`layout` must be one of"),
        ({"transitions": [[[1, 0]], [[1]]]}, "rectangular"),
        ({"transitions": np.zeros((0, 2, 0))}, "shape"),
        ({"transitions": [sparse.eye_array(3), sparse.eye_array(4)]}, "matrix for each action"),
        ({"costs": COSTS.T}, "Transpose it"),
        ({"costs": copy_with_entry(COSTS, (1, 2), np.inf)}, "inf at state 1, action 2.*`available`"),
        ({"costs": None}, "either `costs`"),
        ({"rewards": COSTS}, "either `costs`"),
        ({"available": copy_with_entry(np.ones((4, 3)), 2, 0)}, "State 2 has no available action"),
        ({"available": np.ones((3, 4))}, "`available` must be"),
        ({"start": 4}, "`start` must be"),
        ({"start": [1, 1, 0, 0]}, "`start` must be"),
    ],
)
def test_invalid_arrays_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP(**{"transitions": TRANSITIONS, "costs": COSTS} | arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"transitions": CUBIC, "layout": "sas"}, CUBIC),
        ({"transitions": CUBIC.transpose(1, 0, 2), "layout": "ass"}, CUBIC),
        ({"transitions": CUBIC.transpose(0, 2, 1)}, CUBIC),  # only "ssa" is valid
        ({"transitions": (CUBIC + CUBIC.transpose(1, 0, 2)) / 2}, (CUBIC + CUBIC.transpose(1, 0, 2)) / 2),
    ],
)
def test_cubic_transitions_are_accepted_when_unambiguous(arguments, expected):
    assert_allclose(get_dense_transitions(FiniteMDP(**arguments, costs=COSTS[:3])), expected)


def test_garnet_branching_and_size_limit():
    assert_array_equal((get_dense_transitions(garnet(6, 50, branching=5)) > 0).sum(axis=2), 5)
    with pytest.raises(ValueError, match="at most"):
        garnet(10**9)


@pytest.mark.parametrize(
    "arrays",
    [
        {"transitions": TRANSITIONS, "costs": COSTS},
        {"P": TRANSITIONS.transpose(1, 0, 2).astype(np.float32), "R": -COSTS},
        {"Transitions": np.asfortranarray(TRANSITIONS.transpose(0, 2, 1)), "cost": TRANSITION_COSTS.transpose(0, 2, 1)},
        {
            "transitions": TRANSITIONS.astype(">f8"),
            "costs": COSTS,
            "layout": b"sas",
            "available": np.ones((4, 3), int),
            "start": 0,
        },
    ],
)
def test_load_reads_numpy_savez_files(arrays, tmp_path):
    np.savez_compressed(tmp_path / "problem.npz", **arrays)
    assert_matches_test_mdp(FiniteMDP.load(tmp_path / "problem.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": TRANSITIONS, "arr_1": COSTS}, "contains arr_0, arr_1, expected"),
        ({"P": TRANSITIONS, "R": COSTS, "costs": COSTS}, "either `costs`"),
        ({"P": TRANSITIONS, "transitions": TRANSITIONS, "R": COSTS}, "map to the argument `transitions`"),
        ({"P": TRANSITIONS, "R": COSTS, "availabel": COSTS > -9}, "Did you mean `available`"),
        ({"P": sparse.csr_array(TRANSITIONS.reshape(12, 4)), "R": COSTS}, "pickles sparse matrices"),
        ({"P": get_dense_transitions(garnet(3, 3, 2)), "R": COSTS[:3]}, "ambiguous.*layout='sas' or layout='ass'"),
        (
            {"P": copy_with_entry(TRANSITIONS, (2, 1), 0.9 * TRANSITIONS[2, 1]).transpose(1, 0, 2), "R": COSTS},
            "state 2, action 1 sum to 0.9",
        ),
    ],
)
def test_load_rejects_ambiguous_or_invalid_files(arrays, message, tmp_path):
    np.savez(tmp_path / "problem.npz", **arrays)
    with pytest.raises(ValueError, match=f"problem.npz.*{message}"):
        FiniteMDP.load(tmp_path / "problem.npz")


def test_save_and_load_is_exact(tmp_path):
    mdp = taxicab()
    mdp.save(tmp_path / "taxicab.npz")
    loaded = FiniteMDP.load(tmp_path / "taxicab.npz")
    assert_array_equal(get_dense_transitions(loaded), get_dense_transitions(mdp))
    assert_array_equal(solve(loaded).q_values, solve(mdp).q_values)


def test_env_transition_frequencies_match_mdp():
    mdp = FiniteMDP(TRANSITIONS, costs=COSTS, start=2)
    env = mdp.to_env(None)
    rng = np.random.default_rng(0)
    counts = np.zeros(TRANSITIONS.shape)
    check_env(mdp.to_env(), skip_render_check=True)
    state, _ = env.reset(seed=0)
    assert state == 2
    for action in rng.integers(3, size=20_000):
        next_state, reward, terminated, truncated, _ = env.step(action)
        assert (reward, terminated, truncated) == (-COSTS[state, action], False, False)
        counts[state, action, next_state] += 1
        state = next_state
    assert_allclose(counts / counts.sum(axis=2, keepdims=True), TRANSITIONS, atol=0.05)


def test_env_resumes_from_checkpoint_state():
    env = taxicab().to_env(20)
    restored_env = taxicab().to_env(20)
    env.reset(seed=0)
    for _ in range(7):
        env.step(2)
    restored_env.set_checkpoint_state(env.get_checkpoint_state())
    restored_env.np_random.bit_generator.state = env.np_random.bit_generator.state
    steps = [env.step(0) for _ in range(13)]
    assert steps == [restored_env.step(0) for _ in range(13)]
    assert [truncated for *_, truncated, _ in steps] == [False] * 12 + [True]


def test_env_replaces_unavailable_action_with_first_available():
    env = taxicab().to_env()
    env.set_checkpoint_state({"state": 1, "elapsed": 0})
    assert_array_equal(env.action_masks(), [True, True, False])
    assert env.step(2)[1] == 16
    with pytest.raises(ValueError, match="`action`"):
        env.step(-1)


@pytest.mark.filterwarnings("error")
def test_toy_text_gain_averages_over_consecutive_episodes():
    lake = FiniteMDP.from_gymnasium("FrozenLake-v1", is_slippery=False)
    taxi = FiniteMDP.from_gymnasium(gym.make("Taxi-v4"))
    assert solve(lake).gain == pytest.approx(1 / 6)  # the shortest path has 6 steps
    policy = solve(taxi).policy
    env = gym.make("Taxi-v4").unwrapped
    total_reward = 0
    total_length = 0
    for state in np.flatnonzero(taxi.start):  # the distribution is uniform
        terminated = False
        while not terminated:
            ((_, state, reward, terminated),) = env.P[state][policy[state]]
            total_reward = total_reward + reward
            total_length = total_length + 1
    assert solve(taxi).gain == pytest.approx(total_reward / total_length)


def test_solve_warns_when_optimal_policy_never_terminates():
    with pytest.warns(UserWarning, match="Finishing episodes doesn't improve the gain"):
        assert solve(FiniteMDP.from_gymnasium("CliffWalking-v1")).gain == pytest.approx(-1)


def test_from_gymnasium_rejects_env_without_transition_table():
    with pytest.raises(ValueError, match="CartPole-v1 has no transition table"):
        FiniteMDP.from_gymnasium("CartPole-v1")
