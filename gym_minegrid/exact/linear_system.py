"""The linear system of a Markov chain, solved to rounding level in every component."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from threading import Event, Thread
from typing import Any
from weakref import finalize

import numpy as np
lazy from scipy.linalg.lapack import dgbtrf, dgbtrs, dgttrf, dgttrs
lazy from scipy.sparse import csr_array, eye_array
lazy from scipy.sparse.linalg import LinearOperator, bicgstab, splu

from gym_minegrid.exact.graph import estimate_fill
from gym_minegrid.exact.problem import EPSILON, UNDERFLOW_THRESHOLD
from gym_minegrid.mdp.model import Floats, Mask

# The rounding error grows with the condition number; at 1e10, five significant digits remain.
MAX_CONDITION = 1e10
MAX_GAMMA = 1 - 1e-9  # the largest gamma for which 1 / (1 - gamma) is the condition bound
MAX_REFINEMENTS = 60
# LU factorisation counts as inexpensive with at most CHEAP_FILL_RATIO entries per transition, or if
# states² <= CHEAP_FILL.
CHEAP_FILL_RATIO, CHEAP_FILL = 8, 50_000
# Limit on multiplications, since LAPACK holds the GIL and delays KeyboardInterrupt.
MAX_BAND_WORK = 2e9
# Limit on LU entries; raised to 2·states^1.5 if that is larger, which covers any 2-D grid.
MAX_FILL = 50_000_000


class SparseLU:
    """SuperLU, run in a daemon thread so that the caller can receive KeyboardInterrupt.

    SciPy frees the factors only in the thread that allocated them, so that thread outlives them.
    """

    def __init__(self, matrix: Any) -> None:
        self._factors: list[Any] = []
        factors, release_event, future = self._factors, Event(), Future[None]()

        def hold_factors() -> None:
            try:
                factors.append(splu(matrix, diag_pivot_thresh=0))
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(None)
                release_event.wait()
                factors.clear()

        def release_factors() -> None:
            release_event.set()
            if future.done():
                thread.join()

        thread = Thread(target=hold_factors, daemon=True)
        finalize(self, release_factors)
        thread.start()
        while not future.done():
            wait([future], timeout=0.1)
        future.result()

    def solve(self, rhs: Floats, is_transposed: bool) -> Floats:
        return np.asarray(self._factors[0].solve(rhs, "T" if is_transposed else "N"))


class LinearSystem:
    """x = b + γ·P·x in the `active_mask` states, and x = b in the others.

    It uses a banded LU if the band is narrow, otherwise BiCGSTAB, and a sparse LU if that stalls.

    :param transitions: P, a CSR matrix [state, successor] whose last column is termination
    :param prefer_lu: skip BiCGSTAB, because a similar system had a cheap factorization
    """

    def __init__(
        self, transitions: Any, gamma: float, active_mask: Mask, prefer_lu: bool = False
    ) -> None:
        self._transitions, self._gamma, self.active_mask = transitions, gamma, active_mask
        self._size, self._prefer_lu = len(active_mask), prefer_lu
        self._rows = np.arange(self._size, dtype=np.int32).repeat(np.diff(transitions.indptr))
        self._offsets = transitions.indices - self._rows
        self._offsets[transitions.indices == self._size] = 0
        self._upper_bandwidth = int(self._offsets.max(initial=0))
        self._lower_bandwidth = -int(self._offsets.min(initial=0))
        # LU factorisation is preferred if one solve per policy iteration is faster
        # than evaluation sweeps.
        is_small = self._size**2 <= CHEAP_FILL
        self._cheap_fill = 3 * CHEAP_FILL if is_small else CHEAP_FILL_RATIO * transitions.nnz
        band_size = 3 * max(self._upper_bandwidth, self._lower_bandwidth, 1) * self._size
        is_narrow = band_size <= max(self._cheap_fill, 3 * CHEAP_FILL)
        self._is_banded = is_narrow and band_size * self._upper_bandwidth <= MAX_BAND_WORK
        self.has_cheap_lu = self._is_banded and band_size <= self._cheap_fill
        self._solve_factored: Callable[[Floats, bool], Floats] | None = None

    @cached_property
    def _diagonal(self) -> Floats:
        """1 - γ·P(s, s), summed from the other entries to avoid cancellation."""
        off_diagonal = self._transitions.data * (self._transitions.indices != self._rows)
        csr_arrays = off_diagonal, self._transitions.indices, self._transitions.indptr
        outflow = csr_array(csr_arrays, self._transitions.shape) @ np.full(
            self._size + 1, self._gamma
        )
        return np.where(self.active_mask, 1 - self._gamma + outflow, 1)

    @cached_property
    def _matrix(self) -> Any:
        """N, such that x = b / diagonal + N·x: the chain with its self-loops eliminated."""
        matrix_entries = self._transitions.data * (self._offsets != 0)
        matrix_entries *= (self._gamma * self.active_mask / self._diagonal)[self._rows]
        csr_arrays = matrix_entries, self._rows + self._offsets, self._transitions.indptr
        return csr_array(csr_arrays, (self._size, self._size))

    def _factor_banded(self) -> None:
        # The transpose is column diagonally dominant, so LAPACK does not pivot. Pivoting would
        # propagate the rounding error of a large value to an independent small value.
        diagonal_column = self._upper_bandwidth + self._lower_bandwidth
        band_column_count = diagonal_column + self._upper_bandwidth + 1
        csr_arrays = -self._matrix.data, self._offsets + diagonal_column, self._matrix.indptr
        band = csr_array(csr_arrays, (self._size, band_column_count)).toarray()
        band[:, diagonal_column] = 1
        if (
            self._upper_bandwidth == self._lower_bandwidth == 1 and self._size > 2
        ):  # tridiagonal: 3× faster
            subdiagonal, main_diagonal, superdiagonal, second_superdiagonal, pivot_order, _ = (
                dgttrf(band[:-1, 3], band[:, 2], band[1:, 1])
            )
            self._solve_factored = lambda rhs, is_transposed: dgttrs(
                subdiagonal,
                main_diagonal,
                superdiagonal,
                second_superdiagonal,
                pivot_order,
                rhs,
                trans="N" if is_transposed else "T",
            )[0]
            return
        bandwidths = self._upper_bandwidth, self._lower_bandwidth
        factors, pivots, _ = dgbtrf(band.T, *bandwidths, overwrite_ab=True)
        self._solve_factored = lambda rhs, is_transposed: dgbtrs(
            factors, *bandwidths, rhs, pivots, trans=int(not is_transposed)
        )[0]

    def _factor_sparse(self) -> None:
        matrix = eye_array(self._size, format="csr") - self._matrix
        # With one successor per state, LU factorisation produces almost no fill-in.
        is_deterministic = np.diff(matrix.indptr).max() <= 2
        source, target = matrix.tocoo().coords
        estimated_fill = 0 if is_deterministic else estimate_fill(source, target, self._size)
        if estimated_fill <= max(MAX_FILL, 2 * self._size**1.5):
            with suppress(RuntimeError):  # the matrix is singular to working precision
                self._solve_factored = SparseLU(matrix.tocsc()).solve
                self.has_cheap_lu = estimated_fill <= self._cheap_fill

    def _refine(self, rhs: Floats, is_transposed: bool) -> Floats | None:
        """Solve x = rhs + N·x by iterative refinement; None if it does not converge."""
        matrix = self._matrix.T if is_transposed else self._matrix
        term_counts = (
            np.bincount(matrix.indices, None, self._size)
            if is_transposed
            else np.diff(matrix.indptr)
        )
        if self._is_banded and self._solve_factored is None:
            self._factor_banded()
        solution, residual = np.zeros(self._size), rhs
        for iteration in range(MAX_REFINEMENTS):
            if self._solve_factored is None and iteration == (0 if self._prefer_lu else 3):
                self._factor_sparse()
            if self._solve_factored is None:
                solution += _solve_iteratively(matrix, residual, min(30 * (iteration + 1), 300))
            else:
                solution += self._solve_factored(residual, is_transposed)
            if not np.isfinite(magnitude := abs(solution)).all():
                break
            solution[magnitude < UNDERFLOW_THRESHOLD * EPSILON] = 0  # subnormal arithmetic is slow
            residual = rhs + matrix @ solution - solution
            tolerance = (term_counts + 4) * EPSILON * (
                abs(rhs) + matrix @ magnitude
            ) + UNDERFLOW_THRESHOLD
            # Zero the converged entries of `residual`, so that the next iteration
            # resolves smaller entries.
            residual[abs(residual) <= tolerance / 2] = 0
            if (abs(residual) <= tolerance).all():
                return solution
        return None

    @cached_property
    def condition_bound(self) -> float:
        """A verified bound on the maximum norm of (I - N)⁻¹, or inf."""
        if self._gamma <= MAX_GAMMA:
            return 1 / (1 - self._gamma)
        with np.errstate(all="ignore"):
            expected_steps = self._refine(np.ones(self._size), False)
        if (
            expected_steps is None
            or not 0 < expected_steps.min() <= expected_steps.max() <= MAX_CONDITION
        ):
            return np.inf
        slack = (
            expected_steps - self._matrix @ expected_steps
        ).min() - self._rounding_error * expected_steps.max()
        return float(expected_steps.max() / slack) if slack > 0 else np.inf

    @cached_property
    def _rounding_error(self) -> float:
        return float(np.diff(self._transitions.indptr).max() + 4) * EPSILON

    def solve(self, rhs: Floats, is_transposed: bool = False) -> Floats | None:
        """x for b = `rhs`, or None if it cannot be computed accurately."""
        if self.condition_bound == np.inf:
            return None
        with np.errstate(all="ignore"):
            solution = self._refine(rhs if is_transposed else rhs / self._diagonal, is_transposed)
        return solution / self._diagonal if is_transposed and solution is not None else solution

    def compute_error_bound(self, solution: Floats, rhs: Floats, rhs_error: Floats) -> float:
        """A bound on the error of every component, where `rhs_error` bounds that of `rhs`."""
        residual = abs(rhs / self._diagonal + self._matrix @ solution - solution)
        magnitude = abs(rhs) / self._diagonal + self._matrix @ abs(solution)
        residual += 2 * self._rounding_error * magnitude + rhs_error / self._diagonal
        return self.condition_bound * float(residual.max())


def _solve_iteratively(matrix: Any, rhs: Floats, iteration_count: int) -> Floats:
    """Approximate x = rhs + matrix·x by Jacobi sweeps, then BiCGSTAB unless it diverges."""
    solution = rhs
    for _ in range(iteration_count // 2):
        solution = rhs + matrix @ solution
    residual = rhs + matrix @ solution - solution
    if not (scale := abs(residual).max()) > 0:
        return solution
    operator: Any = LinearOperator(matrix.shape, lambda x: x - matrix @ x, dtype=np.float64)
    residual /= scale
    correction, _ = bicgstab(operator, residual, rtol=1e-9, maxiter=iteration_count)
    is_better = np.linalg.norm(residual - operator @ correction) < np.linalg.norm(residual)
    return solution + scale * correction if is_better else solution
