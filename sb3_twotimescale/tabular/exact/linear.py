"""Sparse linear systems, solved by Krylov iteration with a fallback to LU factorization."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, SuperLU, bicgstab, gcrotmk, gmres, splu

from sb3_twotimescale.tabular.exact.preconditioner import has_sparse_factors

MAX_DIRECT_SOLVE_SIZE = 300  # a system with at most this many unknowns always uses LU
RESIDUAL_TOLERANCE = 1e-13  # relative to the magnitudes of the solution and the right-hand side


class Method(IntEnum):
    """The linear solvers, in the order in which they are tried on a large system."""

    BICGSTAB = 0  # for a well-connected chain, which mixes fast and has dense LU factors
    PRECONDITIONED = 1  # for a chain that mixes slowly and has too many long-range transitions for LU
    GCROT = 2  # for well-connected clusters that are weakly coupled
    LU = 3  # for a ring, a queue or a grid, which mixes slowly and has sparse factors


class LinearSystem:
    """Solves ``M u = rhs`` or ``Mᵀ u = rhs``.

    :param matrix: M
    :param make_preconditioner: returns an approximation of M that has sparse LU factors
    :param method: the first method to try, such as the final ``method`` of a similar system
    """

    def __init__(
        self, matrix: sparse.coo_array, make_preconditioner: Callable[[], sparse.coo_array], method: Method
    ) -> None:
        self.matrix = matrix
        self.method = Method.LU if matrix.shape[0] <= MAX_DIRECT_SOLVE_SIZE else method
        self._make_preconditioner = make_preconditioner

    def solve(self, rhs: np.ndarray, initial_guess: np.ndarray | None = None, transposed: bool = False) -> np.ndarray:
        """Return the solution. An iterative method starts from ``initial_guess``, by default ``rhs``."""
        matrix = self.matrix.T if transposed else self.matrix
        if initial_guess is None:
            initial_guess = rhs
        compute_correction = partial(self._compute_correction, transposed=transposed)
        while self.method != Method.LU:
            solution = _refine_solution(compute_correction, matrix, rhs, initial_guess)
            if solution is not None:
                return solution
            self.method = Method.LU if has_sparse_factors(self.matrix) else Method(self.method + 1)

        transpose_flag = "T" if transposed else "N"
        solution = self._factors.solve(rhs, transpose_flag)
        # One step of iterative refinement keeps small entries accurate when others are much larger.
        return solution + self._factors.solve(rhs - matrix @ solution, transpose_flag)

    def _compute_correction(
        self, matrix: sparse.csr_array, residual: np.ndarray, rtol: float, transposed: bool
    ) -> np.ndarray:
        """Solve ``matrix @ u = residual`` approximately, with the current ``method``."""
        if self.method == Method.BICGSTAB:
            return bicgstab(matrix, residual, rtol=rtol, maxiter=100)[0]
        if self.method == Method.GCROT:
            return gcrotmk(matrix, residual, rtol=rtol, maxiter=50)[0]

        # With M = K − N for the preconditioner K, K⁻¹N is the chain embedded at the transitions outside K. So
        # I − K⁻¹N is well scaled for any time between those transitions, unlike I − NK⁻¹.
        factors, remainder = self._splitting
        # GMRES is not restarted, since restarts stall on low-probability exits.
        run_gmres = partial(gmres, rtol=1e-9, atol=rtol, restart=120, maxiter=1)
        if transposed:
            operator = LinearOperator(matrix.shape, lambda u: u - factors.solve(u, "T") @ remainder, dtype=float)
            return factors.solve(run_gmres(operator, residual)[0], "T")
        operator = LinearOperator(matrix.shape, lambda u: u - factors.solve(remainder @ u), dtype=float)
        return run_gmres(operator, factors.solve(residual))[0]

    @cached_property
    def _factors(self) -> SuperLU:
        return factorize_matrix(self.matrix)

    @cached_property
    def _splitting(self) -> tuple[SuperLU, sparse.csr_array]:
        """The factors of the preconditioner K, and the remainder N = K − M."""
        preconditioner = self._make_preconditioner()
        return factorize_matrix(preconditioner), preconditioner.tocsr() - self.matrix.tocsr()

    def __getstate__(self) -> dict[str, object]:
        # Omit the cached factors, since SuperLU objects cannot be pickled.
        return {name: vars(self)[name] for name in ("matrix", "_make_preconditioner", "method")}


def factorize_matrix(matrix: sparse.coo_array) -> SuperLU:
    """Return the LU factors of ``matrix``, or raise ``LinAlgError`` if it is numerically singular."""
    matrix = matrix.tocsc()
    matrix.eliminate_zeros()
    try:
        return splu(matrix, relax=1, panel_size=1)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(
            "Under this policy the chain's equations are singular in float64: some exit probabilities are too small."
        ) from error


def _refine_solution(
    compute_correction: Callable[[sparse.csr_array, np.ndarray, float], np.ndarray],
    matrix: sparse.coo_array,
    rhs: np.ndarray,
    solution: np.ndarray,
) -> np.ndarray | None:
    """Apply iterative refinement to ``solution`` until its residual meets ``RESIDUAL_TOLERANCE``.

    If an iteration reduces the residual less than tenfold, accept up to 100 times the tolerance, or return ``None``.
    """
    previous_ratio = np.inf
    while True:
        residual = rhs - matrix @ solution
        residual_norm = abs(residual).max()
        tolerance = RESIDUAL_TOLERANCE * max(abs(rhs).max(), abs(solution).max())
        if residual_norm <= tolerance < np.inf:
            return solution.copy()
        ratio = residual_norm / tolerance
        if not ratio < 0.1 * previous_ratio:
            return solution if residual_norm <= 100 * tolerance < np.inf else None
        previous_ratio = ratio
        matrix = matrix.tocsr()  # converted only if the initial guess needs a correction
        with np.errstate(all="ignore"):
            rtol = np.clip(0.1 * tolerance / residual_norm, 1e-9, 1e-3)
            solution = solution + residual_norm * compute_correction(matrix, residual / residual_norm, rtol)
