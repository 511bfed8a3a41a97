"""Cost estimates for sparse LU, and the selection of transitions for a preconditioner with sparse factors."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree, reverse_cuthill_mckee

MAX_FACTORIZATION_COST = 5e10  # in multiplications; the estimate for a 400 × 400 grid is below it
MAX_GRID_DEGREE = 6
MIN_EXIT_FRACTION = 0.02  # a transition is rare if it has less than this fraction of its state's exit probability


def has_sparse_factors(matrix: sparse.coo_array) -> bool:
    """Return whether the estimated cost of factorizing ``matrix`` is at most ``MAX_FACTORIZATION_COST``."""
    return _estimate_factorization_cost(matrix) <= MAX_FACTORIZATION_COST


def select_local_transitions(transitions: sparse.coo_array) -> sparse.coo_array:
    """Return the off-diagonal ``transitions`` without those that would cause fill-in of the LU factors.

    Local structure, such as a ring, a queue or a grid, slows down iterative solvers. Fill-in comes from long-range
    transitions, which make the chain mix fast. The result is the first of these subsets that has sparse factors:

    1. all transitions that are not rare;
    2. a maximum spanning forest of those, plus those on a 4-cycle, as in a grid;
    3. the spanning forest alone.
    """
    rows = transitions.row
    columns = transitions.col
    exit_probabilities = np.bincount(rows, transitions.data, transitions.shape[0])
    exit_fractions = transitions.data / exit_probabilities.clip(1e-300)[rows]
    is_likely = exit_fractions >= MIN_EXIT_FRACTION

    def select_entries(mask: np.ndarray) -> sparse.coo_array:
        return sparse.coo_array((transitions.data[mask], (rows[mask], columns[mask])), shape=transitions.shape)

    candidate = select_entries(is_likely)
    if has_sparse_factors(candidate):
        return candidate

    coordinates = (rows[is_likely], columns[is_likely])
    graph = sparse.csr_array((exit_fractions[is_likely], coordinates), shape=transitions.shape)
    graph = graph + graph.T
    forest = minimum_spanning_tree(-graph)
    is_in_forest = (forest + forest.T)[rows, columns] != 0
    is_on_four_cycle = _find_four_cycle_edges(graph)[rows, columns] != 0
    candidate = select_entries(is_in_forest | (is_likely & is_on_four_cycle))
    if has_sparse_factors(candidate):
        return candidate
    return select_entries(is_in_forest)


def _find_four_cycle_edges(graph: sparse.csr_array) -> sparse.csr_array:
    """Mark the edges of the undirected ``graph`` on a 4-cycle of vertices with degree at most ``MAX_GRID_DEGREE``."""
    low_degree_selector = sparse.diags_array((np.diff(graph.indptr) <= MAX_GRID_DEGREE).astype(float))
    adjacency = (low_degree_selector @ (graph != 0) @ low_degree_selector).tocoo()
    degrees = adjacency.sum(axis=1)
    # Count the walks of length 3 between the ends of each edge. Those that do not backtrack close a 4-cycle.
    walk_counts = ((adjacency @ adjacency @ adjacency) * adjacency).tocoo()
    backtracking_counts = degrees[walk_counts.row] + degrees[walk_counts.col] - 1
    walk_counts.data = (walk_counts.data > backtracking_counts).astype(float)
    return walk_counts.tocsr()


def _estimate_factorization_cost(matrix: sparse.coo_array) -> float:
    """Return an approximate upper bound on the multiplications in LU, with high-degree vertices (hubs) ordered last."""
    n_vertices = matrix.shape[0]
    pattern = abs(matrix.tocsr())
    pattern = pattern + pattern.T + sparse.eye_array(n_vertices, format="csr")
    non_hubs = np.flatnonzero(np.diff(pattern.indptr) <= np.sqrt(n_vertices))
    n_hubs = n_vertices - len(non_hubs)
    if len(non_hubs) == 0:
        return 0.0  # the matrix is nearly as dense as its factors

    pattern = pattern[non_hubs][:, non_hubs]
    positions = np.argsort(reverse_cuthill_mckee(pattern, symmetric_mode=True))
    envelope_widths = positions - np.minimum.reduceat(positions[pattern.indices], pattern.indptr[:-1])
    envelope_cost = float(np.sum((envelope_widths + float(n_hubs)) ** 2))
    # A tree can have a wide envelope but has no fill-in, so also bound the cost by the number of non-tree edges.
    n_non_tree_edges = max(pattern.nnz - 3 * len(non_hubs), 0) / 2
    tree_cost = len(non_hubs) * n_hubs**2 + (n_non_tree_edges + n_hubs) ** 3
    return min(envelope_cost, tree_cost)
