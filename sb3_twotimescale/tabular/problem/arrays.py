"""Validation of user arrays, and their conversion to the canonical form: row ``s·A + a`` of a sparse matrix."""

from collections.abc import Sequence, Set
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_twotimescale.checks import choice, integer
from sb3_twotimescale.tabular.problem.model import cast_indices_to_int32

MatrixLike: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix | Sequence[sparse.sparray | sparse.spmatrix]
StateSet: TypeAlias = ArrayLike | Set[int]

# For each layout, the axis permutation that gives (state, action, next state).
LAYOUTS = {"sas": (0, 1, 2), "ass": (1, 0, 2), "ssa": (0, 2, 1)}
SUM_TOLERANCE = 1e-5  # accepts the rounding error of float32 probabilities


def read_array(name: str, value: MatrixLike) -> np.ndarray:
    """Return a dense float64 copy of ``value``, the argument called ``name``."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("the dtype is complex")
        if isinstance(value, sparse.sparray | sparse.spmatrix):
            value = value.toarray()
        return np.array(value, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of real numbers: {error}") from None


def read_transitions(
    transitions: MatrixLike, available: ArrayLike | None, layout: str, terminal: StateSet | None = None
) -> tuple[sparse.csr_array, np.ndarray]:
    """Validate ``transitions`` and ``available``. The rows of ``terminal`` states are replaced by self-loops.

    :return: the (S·A, S) transition matrix, whose rows sum to 1 or are empty, and the (S, A) action mask
    """
    choice("layout", layout, LAYOUTS)
    try:
        return _read_transitions(transitions, available, layout, terminal)
    except ValueError as error:
        valid_layouts = _find_valid_layouts(transitions, available, terminal)
        if not valid_layouts:
            raise
        suggestion = " or ".join(f'layout="{name}"' for name in valid_layouts)
        raise ValueError(f"{error} `transitions` is valid with {suggestion}.") from None


def read_payoffs(
    name: str,
    value: MatrixLike,
    transitions: sparse.csr_array,
    available: np.ndarray,
    layout: str,
    terminal: np.ndarray,
) -> np.ndarray:
    """Return the (S, A) expected costs or rewards, from values per state, per state-action pair or per transition."""
    expected_payoffs = _read_step_values(name, value, transitions, available.shape, layout)
    if expected_payoffs.ndim == 1:
        weighted_payoffs = transitions.copy()
        weighted_payoffs.data *= expected_payoffs
        expected_payoffs = weighted_payoffs.sum(axis=1).reshape(available.shape)
        # Per-transition payoffs often depend only on the next state, so a terminal state's self-loop is ignored.
        expected_payoffs = np.where(terminal[:, None], 0, expected_payoffs)
    payoffs = np.where(available, expected_payoffs, 0.0)

    is_nonfinite = ~np.isfinite(payoffs)
    if is_nonfinite.any():
        state, action = np.argwhere(is_nonfinite)[0]
        raise ValueError(
            f"`{name}` is {payoffs[state, action]} at state {state}, action {action}. "
            "To disable an action, use `available`."
        )
    is_terminal_payoff = (payoffs != 0) & terminal[:, None]
    if is_terminal_payoff.any():
        state, action = np.argwhere(is_terminal_payoff)[0]
        raise ValueError(
            f"`{name}` is {payoffs[state, action]:g} in the terminal state {state}, expected 0. To count this payoff "
            "once before the episode ends, set the state's entries in `ends` instead of listing it in `terminal`."
        )
    return payoffs


def read_terminal(terminal: StateSet | None, n_states: int) -> np.ndarray:
    """Return the (S,) mask of terminal states, from ``None``, a mask, a state or a collection of states."""
    if terminal is None:
        return np.zeros(n_states, dtype=bool)
    if isinstance(terminal, Set):
        terminal = list(terminal)
    states = np.atleast_1d(read_array("terminal", terminal))
    if states.shape == (n_states,) and np.isin(states, (0, 1)).all():
        return states == 1
    is_boolean = np.asarray(terminal).dtype == bool
    if states.ndim > 1 or is_boolean or not np.isin(states, np.arange(n_states)).all():
        raise ValueError(
            f"`terminal` must list states from 0 to {n_states - 1} or be a boolean mask of shape ({n_states},), "
            f"not {np.asarray(terminal).ravel()} with shape {states.shape}. "
            "To end episodes by state and action, use `ends`."
        )
    return np.isin(np.arange(n_states), states)


def read_ends(
    ends: MatrixLike | None, transitions: sparse.csr_array, available: np.ndarray, layout: str, terminal: np.ndarray
) -> np.ndarray | None:
    """Return the termination probability of each entry of ``transitions.data``, or ``None`` if no episode ends."""
    enters_terminal = terminal[transitions.indices]
    if ends is None:
        return enters_terminal.astype(float) if terminal.any() else None
    probabilities = _read_step_values("ends", ends, transitions, available.shape, layout)
    rows = get_row_indices(transitions)
    if probabilities.ndim == 2:
        probabilities = np.broadcast_to(probabilities, available.shape).ravel()[rows]
    is_valid = (probabilities >= 0) & (probabilities <= 1)
    if not is_valid.all():
        entry = is_valid.argmin()
        state, action = divmod(rows[entry], available.shape[1])
        raise ValueError(f"`ends` must be in [0, 1], but is {probabilities[entry]} at state {state}, action {action}.")
    return np.maximum(probabilities, enters_terminal)


def read_start(start: ArrayLike | None, terminal: np.ndarray) -> np.ndarray:
    """Return the initial state distribution. ``start=None`` is uniform over the states that are not ``terminal``."""
    n_states = len(terminal)
    if start is None:
        if terminal.all():
            raise ValueError("Every state is `terminal`, so no episode can start.")
        return ~terminal / np.count_nonzero(~terminal)
    if np.ndim(start) == 0:
        probabilities = np.zeros(n_states)
        probabilities[integer("start", start, 0, n_states - 1)] = 1
        return probabilities
    weights = read_array("start", start)
    if weights.shape != (n_states,) or not (weights.min() >= 0 and abs(weights.sum() - 1) <= SUM_TOLERANCE):
        raise ValueError(f"`start` must be a state, or {n_states} probabilities that sum to 1, not {weights}.")
    return weights / weights.sum()


def read_policy(policy: ArrayLike | None, available: np.ndarray, name: str = "policy") -> np.ndarray:
    """Return the (S, A) action probabilities, from probabilities or one action per state. ``None`` is uniform."""
    n_states, n_actions = available.shape
    if policy is None:
        return available / available.sum(axis=1, keepdims=True)
    policy = read_array(name, policy)
    if policy.shape == (n_states,):
        is_action = np.isin(policy, np.arange(n_actions))
        if not is_action.all():
            state = is_action.argmin()
            raise ValueError(
                f"`{name}` takes action {policy[state]:g} in state {state}; the actions are 0 to {n_actions - 1}."
            )
        policy = (policy[:, None] == np.arange(n_actions)).astype(float)
    if policy.shape != available.shape:
        raise ValueError(f"`{name}` has shape {policy.shape}, expected {available.shape} or one action per state.")

    row_sums = policy.sum(axis=1, keepdims=True)
    is_distribution = (abs(row_sums[:, 0] - 1) <= SUM_TOLERANCE) & (policy >= 0).all(axis=1)
    if not is_distribution.all():
        state = is_distribution.argmin()
        raise ValueError(f"`{name}` is not a probability distribution in state {state}: {policy[state]}.")
    takes_unavailable_action = (policy > 0) & ~available
    if takes_unavailable_action.any():
        state, action = np.argwhere(takes_unavailable_action)[0]
        raise ValueError(f"`{name}` takes action {action} in state {state}, where it is unavailable.")
    return policy / row_sums


def read_features(name: str, features: MatrixLike | None, available: np.ndarray) -> np.ndarray | None:
    """Return finite (S, A, k) features, with zeros for unavailable actions, or ``None`` if ``features`` is ``None``."""
    if features is None:
        return None
    array = read_array(name, features)
    if array.ndim != 3 or array.shape[:2] != available.shape or array.size == 0:
        n_states, n_actions = available.shape
        raise ValueError(
            f"`{name}` has shape {array.shape}, expected (states, actions, k) = ({n_states}, {n_actions}, k)."
        )
    array[~available] = 0
    if not np.isfinite(array).all():
        state, action, _ = np.argwhere(~np.isfinite(array))[0]
        raise ValueError(f"`{name}` is not finite at state {state}, action {action}.")
    return array


def get_row_indices(matrix: sparse.csr_array) -> np.ndarray:
    """Return the row index of each entry of ``matrix.data``."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def is_sparse_list(value: object) -> bool:
    """Return whether ``value`` is a list or tuple that contains a sparse matrix."""
    return isinstance(value, list | tuple) and any(map(sparse.issparse, value))


def _find_valid_layouts(transitions: MatrixLike, available: ArrayLike | None, terminal: StateSet | None) -> list[str]:
    valid_layouts = []
    for layout in LAYOUTS:
        try:
            _read_transitions(transitions, available, layout, terminal)
        except ValueError:
            continue
        valid_layouts.append(layout)
    return valid_layouts


def _read_step_values(
    name: str, value: MatrixLike, transitions: sparse.csr_array, table_shape: tuple[int, int], layout: str
) -> np.ndarray:
    """Return per-state values as (S, 1), per-action values as (S, A), or one value per entry of ``transitions``."""
    n_states, n_actions = table_shape
    is_stacked_sparse = sparse.issparse(value) and np.shape(value) == transitions.shape
    if not is_sparse_list(value) and not is_stacked_sparse:
        value = read_array(name, value)
    shape = getattr(value, "shape", None)
    if isinstance(value, np.ndarray) and shape in ((n_states,), (n_states, 1), table_shape):
        return value.reshape(n_states, -1)
    if shape is None or len(shape) == 3 or shape == transitions.shape:
        matrix = _stack_rows(name, value, layout)
        if matrix.shape != transitions.shape:
            raise ValueError(
                f"Per-transition `{name}` must have the shape and layout of `transitions`: "
                f"(states · actions, states) is {matrix.shape}, expected {transitions.shape}."
            )
        # Transitions with probability 0 are skipped, so their values may be NaN.
        return matrix[transitions.nonzero()]
    hint = " Transpose it." if shape == (n_actions, n_states) else ""
    raise ValueError(
        f"`{name}` has shape {shape}, expected (states, actions) = {table_shape}, one value per state, "
        f"or one value per transition.{hint}"
    )


def _stack_rows(name: str, value: MatrixLike, layout: str) -> sparse.csr_array:
    """Convert per-transition values to a new (S·A, S) matrix."""
    if isinstance(value, Sequence) and is_sparse_list(value):
        return _stack_action_matrices(name, [sparse.csr_array(matrix, dtype=float) for matrix in value])
    array: sparse.sparray = value if sparse.issparse(value) else read_array(name, value)
    shape = array.shape
    if len(shape) == 3 and 0 not in shape:
        array = array.transpose(LAYOUTS[layout])
        if array.shape[0] != array.shape[2]:
            raise ValueError(f'`{name}` has shape {shape}, whose two state axes differ under layout="{layout}".')
        array = array.reshape(-1, array.shape[2])
    elif len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
        raise ValueError(f"`{name}` has shape {shape}, expected three axes or (states · actions, states).")
    return sparse.csr_array(array, dtype=float, copy=True)


def _stack_action_matrices(name: str, matrices: list[sparse.csr_array]) -> sparse.csr_array:
    """Interleave the rows of one (S, S) matrix per action."""
    n_states = matrices[0].shape[0]
    shapes = [matrix.shape for matrix in matrices]
    if any(shape != (n_states, n_states) for shape in shapes):
        raise ValueError(f"`{name}` needs one (S, S) matrix for each action, not the shapes {shapes}.")
    row_order = np.arange(len(matrices) * n_states).reshape(-1, n_states).T.ravel()
    return sparse.vstack(matrices, format="csr")[row_order]


def _read_available(available: ArrayLike | None, shape: tuple[int, int], terminal: np.ndarray) -> np.ndarray:
    if available is None:
        return np.ones(shape, dtype=bool)
    mask = read_array("available", available)
    if mask.shape != shape or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"`available` must be a boolean mask of shape (states, actions) = {shape}, "
            f"but has shape {mask.shape} and the values {np.unique(mask)}."
        )
    mask[terminal & ~mask.any(axis=1), 0] = 1
    has_action = mask.any(axis=1)
    if not has_action.all():
        raise ValueError(
            f"State {has_action.argmin()} has no available action. Add a self-loop action, or list it in `terminal`."
        )
    return mask.astype(bool)


def _read_transitions(
    transitions: MatrixLike, available: ArrayLike | None, layout: str, terminal: StateSet | None
) -> tuple[sparse.csr_array, np.ndarray]:
    matrix = _stack_rows("transitions", transitions, layout)
    n_rows, n_states = matrix.shape
    n_actions = n_rows // n_states
    terminal_mask = read_terminal(terminal, n_states)
    action_mask = _read_available(available, (n_states, n_actions), terminal_mask)

    matrix.sum_duplicates()
    is_ignored_row = (~action_mask | terminal_mask[:, None]).ravel()
    matrix.data[np.repeat(is_ignored_row, np.diff(matrix.indptr))] = 0
    if terminal_mask.any():
        terminal_rows = np.flatnonzero(action_mask & terminal_mask[:, None])
        coordinates = (terminal_rows, terminal_rows // n_actions)
        self_loops = sparse.csr_array((np.ones(len(terminal_rows)), coordinates), shape=matrix.shape)
        matrix = matrix + self_loops
    matrix.eliminate_zeros()
    _normalize_rows(matrix, action_mask)
    return cast_indices_to_int32(matrix), action_mask


def _normalize_rows(matrix: sparse.csr_array, action_mask: np.ndarray) -> None:
    """Check that the row of each available action is a distribution, and remove its rounding error in place."""
    n_actions = action_mask.shape[1]
    rows = get_row_indices(matrix)
    is_nonnegative = matrix.data >= 0
    if not is_nonnegative.all():
        entry = is_nonnegative.argmin()
        state, action = divmod(rows[entry], n_actions)
        raise ValueError(
            f"`transitions` from state {state}, action {action} to state {matrix.indices[entry]} "
            f"is {matrix.data[entry]}, expected a probability."
        )
    row_sums = matrix.sum(axis=1)
    has_invalid_sum = action_mask.ravel() & (abs(row_sums - 1) > SUM_TOLERANCE)
    if has_invalid_sum.any():
        row = has_invalid_sum.argmax()
        state, action = divmod(row, n_actions)
        hint = " To disable the action in this state, use `available`." if row_sums[row] == 0 else ""
        raise ValueError(f"`transitions` from state {state}, action {action} sum to {row_sums[row]:.7g}, not 1.{hint}")
    row_sums[abs(row_sums - 1) < 1e-13] = 1  # makes the normalization idempotent
    matrix.data /= row_sums[rows]
