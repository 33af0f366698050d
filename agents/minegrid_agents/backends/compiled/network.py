"""Forward and backward passes of a ReLU network or a table, with one row per observation.

Only non-zero activations are visited, which halves a ReLU layer and reduces a one-hot layer to a
lookup. The inner loops are unrolled, so that their sums stay in registers. In the kernels, `w`,
`x` and `y` are the offsets of a layer's weights, inputs and outputs.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import uint64 as to_index  # skips numba's negative-index check
from numpy.typing import NDArray

from minegrid_agents.algorithm.episodes import IntArray
from minegrid_agents.jit import jitable

Float32Array = NDArray[np.float32]

WEIGHT, GRADIENT, FIRST_MOMENT, SECOND_MOMENT = range(4)  # the rows of `parameters`
# The columns of `layers`.
INPUT_COUNT, OUTPUT_COUNT, WEIGHT_OFFSET, INPUT_OFFSET, OUTPUT_OFFSET = range(5)
BLOCK_SIZE = 32  # rows per block of the backward pass, sized to stay in the CPU cache

# Allows fused multiply-add. These functions are too long to benefit from inlining.
_jitable_fused = partial(jitable, fastmath={"contract"}, forceinline=False)
_ZERO = np.float32(0)


class Networks(NamedTuple):
    """The actor's layers followed by the critic's, and their activations.

    A hidden layer's weights are [input, output], and a last layer's are [output, input]. The
    biases follow them. A network of one layer is a table [observation, output].
    """

    layers: IntArray
    parameters: Float32Array
    activations: Float32Array  # [row, unit]; the last row is zero padding for incomplete row groups
    one_hot: bool  # whether row s has the one-hot input s; if False, `activations` holds the inputs
    nonzero_indices: IntArray  # scratch space
    nonzero_values: Float32Array  # scratch space


@partial(jitable, fastmath={"reassoc", "contract"})
def _add_unordered(total: np.float32, term: np.float32) -> np.float32:
    """An addition that may be reassociated, so that a long sum is vectorised."""
    return total + term


@_jitable_fused
def forward(networks: Networks, first_layer: int, last_layer: int, row: int) -> None:
    """Compute one row's activations, for layers `first_layer` to `last_layer`."""
    layers, parameters, activations, one_hot, nonzero_indices, nonzero_values = networks
    for layer in range(first_layer, last_layer + 1):
        n_inputs, n_outputs = layers[layer, INPUT_COUNT], layers[layer, OUTPUT_COUNT]
        w = layers[layer, WEIGHT_OFFSET]
        x = layers[layer, INPUT_OFFSET]
        y = layers[layer, OUTPUT_OFFSET]
        # Initialise the output with table row `row` for a tabular network, and with
        # the biases otherwise.
        initial_offset = w + (row if first_layer == last_layer else n_inputs) * n_outputs
        for j in range(n_outputs):
            activations[row, to_index(y + j)] = parameters[WEIGHT, to_index(initial_offset + j)]
        if layer == last_layer:
            for j in range(n_outputs if first_layer < last_layer else 0):
                partial_sum = _ZERO
                for i in range(n_inputs):
                    weight = parameters[WEIGHT, to_index(w + j * n_inputs + i)]
                    partial_sum = _add_unordered(
                        partial_sum, weight * activations[row, to_index(x + i)]
                    )
                activations[row, to_index(y + j)] += partial_sum
            return

        n_nonzero = 0
        if layer == first_layer and one_hot:
            for j in range(n_outputs):
                weight = parameters[WEIGHT, to_index(w + row * n_outputs + j)]
                activations[row, to_index(y + j)] += weight
        else:
            for i in range(n_inputs):  # branchless compaction
                activation = activations[row, to_index(x + i)]
                nonzero_indices[to_index(n_nonzero)] = w + i * n_outputs
                nonzero_values[to_index(n_nonzero)] = activation
                n_nonzero += activation != 0
            for k in range(n_nonzero, n_nonzero + 8):
                nonzero_indices[to_index(k)], nonzero_values[to_index(k)] = w, 0
        for k in range(0, n_nonzero, 8):
            w0 = nonzero_indices[k]
            w1 = nonzero_indices[k + 1]
            w2 = nonzero_indices[k + 2]
            w3 = nonzero_indices[k + 3]
            w4 = nonzero_indices[k + 4]
            w5 = nonzero_indices[k + 5]
            w6 = nonzero_indices[k + 6]
            w7 = nonzero_indices[k + 7]
            a0 = nonzero_values[k]
            a1 = nonzero_values[k + 1]
            a2 = nonzero_values[k + 2]
            a3 = nonzero_values[k + 3]
            a4 = nonzero_values[k + 4]
            a5 = nonzero_values[k + 5]
            a6 = nonzero_values[k + 6]
            a7 = nonzero_values[k + 7]
            for j in range(n_outputs):
                activations[row, to_index(y + j)] = (
                    activations[row, to_index(y + j)]
                    + a0 * parameters[WEIGHT, to_index(w0 + j)]
                    + a1 * parameters[WEIGHT, to_index(w1 + j)]
                    + a2 * parameters[WEIGHT, to_index(w2 + j)]
                    + a3 * parameters[WEIGHT, to_index(w3 + j)]
                    + a4 * parameters[WEIGHT, to_index(w4 + j)]
                    + a5 * parameters[WEIGHT, to_index(w5 + j)]
                    + a6 * parameters[WEIGHT, to_index(w6 + j)]
                    + a7 * parameters[WEIGHT, to_index(w7 + j)]
                )
        for j in range(n_outputs):
            unit = activations[row, to_index(y + j)]
            activations[row, to_index(y + j)] = _ZERO if unit <= 0 else unit


@_jitable_fused
def backward(
    networks: Networks, first_layer: int, last_layer: int, rows: IntArray, n_rows: int
) -> None:
    """Accumulate the gradient. The outputs of `rows` must hold the loss's gradient on entry.

    From the last layer down, each activation is overwritten with the gradient with respect to it.
    """
    layers, parameters, activations, one_hot, nonzero_indices, nonzero_values = networks
    for block_start in range(0, n_rows, BLOCK_SIZE):
        block_end = block_start + BLOCK_SIZE if block_start + BLOCK_SIZE < n_rows else n_rows
        for layer in range(last_layer, first_layer - 1, -1):
            n_inputs, n_outputs = layers[layer, INPUT_COUNT], layers[layer, OUTPUT_COUNT]
            w, x = layers[layer, WEIGHT_OFFSET], layers[layer, INPUT_OFFSET]
            y, is_lookup = layers[layer, OUTPUT_OFFSET], layer == first_layer and one_hot
            for k in range(block_start, block_end):
                row = rows[k]
                for j in range(n_outputs if is_lookup else 0):
                    grad = activations[row, to_index(y + j)]
                    parameters[GRADIENT, to_index(w + row * n_outputs + j)] += grad
                for j in range(n_outputs if first_layer < last_layer else 0):
                    grad = activations[row, to_index(y + j)]
                    parameters[GRADIENT, to_index(w + n_inputs * n_outputs + j)] += grad
                if layer == last_layer and not is_lookup:
                    for i in range(n_inputs):
                        nonzero_values[i] = 0
                    for j in range(n_outputs):
                        grad, row_offset = activations[row, to_index(y + j)], w + j * n_inputs
                        for i in range(n_inputs):
                            parameters[GRADIENT, to_index(row_offset + i)] += (
                                grad * activations[row, to_index(x + i)]
                            )
                            nonzero_values[i] += grad * parameters[WEIGHT, to_index(row_offset + i)]
                    for i in range(n_inputs):
                        grad = nonzero_values[i]
                        activations[row, to_index(x + i)] = (
                            grad if activations[row, to_index(x + i)] else _ZERO
                        )

            for i in range(0 if is_lookup or layer == last_layer else n_inputs):
                n_nonzero, row_offset, unit = 0, w + i * n_outputs, to_index(x + i)
                for k in range(block_start, block_end):
                    activation = activations[to_index(rows[k]), unit]
                    nonzero_indices[to_index(n_nonzero)] = rows[k]
                    nonzero_values[to_index(n_nonzero)] = activation
                    n_nonzero += activation != 0
                for k in range(4):
                    nonzero_indices[to_index(n_nonzero + k)] = len(activations) - 1
                    nonzero_values[to_index(n_nonzero + k)] = 0
                for k in range(0, n_nonzero, 4):
                    r0, r1 = to_index(nonzero_indices[k]), to_index(nonzero_indices[k + 1])
                    r2, r3 = to_index(nonzero_indices[k + 2]), to_index(nonzero_indices[k + 3])
                    a0 = nonzero_values[k]
                    a1 = nonzero_values[k + 1]
                    a2 = nonzero_values[k + 2]
                    a3 = nonzero_values[k + 3]
                    s0 = s1 = s2 = s3 = _ZERO
                    for j in range(n_outputs):
                        out, weight = to_index(y + j), parameters[WEIGHT, to_index(row_offset + j)]
                        d0 = activations[r0, out]
                        d1 = activations[r1, out]
                        d2 = activations[r2, out]
                        d3 = activations[r3, out]
                        partial_sum = (
                            parameters[GRADIENT, to_index(row_offset + j)]
                            + a0 * d0
                            + a1 * d1
                            + a2 * d2
                            + a3 * d3
                        )
                        parameters[GRADIENT, to_index(row_offset + j)] = partial_sum
                        s0, s1 = _add_unordered(s0, weight * d0), _add_unordered(s1, weight * d1)
                        s2, s3 = _add_unordered(s2, weight * d2), _add_unordered(s3, weight * d3)
                    if layer > first_layer:
                        activations[r0, unit], activations[r1, unit] = s0, s1
                        activations[r2, unit], activations[r3, unit] = s2, s3
