"""Conversion of dense and sparse [state, action, next state] arrays to one CSR matrix."""

from typing import Any

import numpy as np
lazy from scipy import sparse

from gym_minegrid.mdp.model import Indices
from gym_minegrid.validation import validate_array

MAX_PAIRS = 2**26  # states × actions


def is_sparse(value: Any) -> bool:
    """Whether `value` is a SciPy sparse array, or a non-empty list of them."""
    elements = value if isinstance(value, list | tuple) and value else [value]
    return all(map(sparse.issparse, elements))


def get_coords_shape(coords: Indices) -> tuple[int, ...]:
    n_states = int(coords[::2].max()) + 1
    return n_states, int(coords[1].max()) + 1, n_states


def read_matrix(name: str, array: Any, coords: Indices | None = None) -> sparse.csr_array:
    """Return a canonical CSR matrix [pair, next state], which may share memory with `array`."""
    if coords is not None:
        if (values := validate_array(name, array)).shape != coords.shape[1:]:
            raise ValueError(f"{name} must have shape {coords.shape[1:]}, one per entry of coords")
        array = sparse.coo_array((values.astype(float), tuple(coords)), get_coords_shape(coords))
    elif not is_sparse(array):
        array = validate_array(name, array).astype(float, copy=False)
    elif isinstance(array, list | tuple):
        n_states = array[0].shape[0]
        if (matrix_shapes := {matrix.shape for matrix in array}) != {(n_states, n_states)}:
            raise ValueError(
                f"{name} needs one matrix [state, state] per action, not {matrix_shapes}"
            )
        array = sparse.hstack(array).reshape(n_states * len(array), n_states)
    shape = array.shape
    if sparse.issparse(array) and len(shape) == 2 and shape[1] and shape[0] % shape[1] == 0:
        shape = shape[1], shape[0] // shape[1], shape[1]
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        is_transposed = len(shape) == 3 and shape[1] == shape[2]
        transpose_hint = (
            "; if it is [action, state, next state], use .transpose(1, 0, 2)" * is_transposed
        )
        raise ValueError(
            f"{name} must have shape [state, action, next state], not {shape}{transpose_hint}"
        )
    if (n_pairs := shape[0] * shape[1]) > MAX_PAIRS:
        raise ValueError(f"states × actions must be at most {MAX_PAIRS:,}, not {shape[:2]}")

    if sparse.issparse(array) and array.ndim == 3:  # faster than the 3-D `reshape`
        states, actions, next_states = array.coords
        coo_entries = array.data, (states * shape[1] + actions, next_states)
        array = sparse.csr_array(coo_entries, (n_pairs, shape[0]))
    matrix = array.reshape(n_pairs, shape[0])
    if not (isinstance(matrix, sparse.csr_array) and matrix.has_canonical_format):
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
    validate_array(name, matrix.data)
    matrix = matrix.astype(float, copy=False)
    if np.isnan(matrix.data.min(initial=0)):
        state, action = divmod(matrix.tocoo().row[np.isnan(matrix.data).argmax()], shape[1])
        raise ValueError(f"{name} has NaN at state {state}, action {action}")
    return matrix
