"""The compiled backend: a softmax or Gaussian head over the networks, and the optimizer.

Observations are row indices, and each row is evaluated once per weight version. Every vector that
is not one-hot gets its own row.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import uint64 as to_index

from minegrid_agents.algorithm.episodes import MASKED_LOGIT, Batch, BoolArray, FloatArray, IntArray
from minegrid_agents.algorithm.update import GradientStep
from minegrid_agents.backends.compiled.network import (
    FIRST_MOMENT,
    GRADIENT,
    INPUT_COUNT,
    OUTPUT_COUNT,
    OUTPUT_OFFSET,
    SECOND_MOMENT,
    WEIGHT,
    WEIGHT_OFFSET,
    Networks,
    backward,
    forward,
)
from minegrid_agents.jit import jitable, jitable_methods

BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's default hyperparameters
ACTOR, CRITIC, VERSION = range(3)  # the entries of `counts`
_MIN_MOMENT = np.float32(1e-30)  # smaller moments are flushed to 0, since subnormals are slow
_ZERO = np.float32(0)
_UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


@jitable_methods
class CompiledBackend(NamedTuple):
    """See `update.Backend`. With Gaussian actions, each step has its own row and action 0."""

    networks: Networks
    head: int  # index of the actor's output layer; the critic's layers follow it
    log_std: int  # the offset of the Gaussian's log σ in the parameters; 0 for a softmax
    counts: IntArray  # Adam step count per network, then the version counter of the weights
    versions: IntArray  # [network, row]: the version at which the row was last evaluated
    # [row, action]: π for a softmax, or the sampled action for a Gaussian.
    probabilities: FloatArray
    log_probs: FloatArray  # [row, action]: log π
    sums: FloatArray  # [row, action + 2]: weight sum per action, visit count, critic target sum
    rows: IntArray  # scratch buffer for the row indices that occur in a batch
    action_masks: BoolArray  # [row, action]
    # [input]: whether the input's weights have nonzero gradient or momentum.
    active_inputs: BoolArray

    def write_log_probabilities(self, batch: Batch, out: FloatArray) -> None:
        self.write_row_log_probs(batch.observations, batch.actions, out)

    def write_row_log_probs(self, rows: IntArray, actions: IntArray, out: FloatArray) -> None:
        for t in range(len(out)):
            row = rows[t]
            if self.versions[ACTOR, row] != self.counts[VERSION]:
                evaluate_row(self, ACTOR, row)
            out[t] = self.log_probs[row, actions[t]]

    def write_values(self, observations: IntArray, scale: float, out: FloatArray) -> None:
        output_offset = self.networks.layers[-1, OUTPUT_OFFSET]
        for t in range(len(out)):
            row = observations[t]
            if self.versions[CRITIC, row] != self.counts[VERSION]:
                evaluate_row(self, CRITIC, row)
            out[t] = scale * self.networks.activations[row, output_offset]

    def apply_gradient_step(self, batch: Batch, step: GradientStep) -> float:
        layers, parameters = self.networks.layers, self.networks.parameters
        activations = self.networks.activations
        pi, log_pi, sums, rows = self.probabilities, self.log_probs, self.sums, self.rows
        n_actions, n_rows, per_episode = pi.shape[1], 0, 1 / len(batch.lengths)
        for t in range(len(step.weights)):
            row = batch.observations[t]
            if not sums[row, -2]:
                rows[n_rows] = row
                n_rows += 1
            sums[row, batch.actions[t]] += step.weights[t]
            sums[row, -2] += 1
            sums[row, -1] += step.targets[t]

        n_networks = 2 if step.fits_critic else 1
        _process_gradient(self, n_networks, _CLEAR, 0.0, 0.0)
        # Overwrite each row's outputs with ∂ loss / ∂ output, in place.
        logit_offset = layers[self.head, OUTPUT_OFFSET] - _count_fixed_logits(self)
        value_offset, entropy = layers[-1, OUTPUT_OFFSET], 0.0
        for k in range(n_rows):
            row = rows[k]
            for network in range(n_networks):
                if self.versions[network, row] != self.counts[VERSION]:
                    evaluate_row(self, network, row)
            visit_count, weight_sum, row_entropy, n_feasible = sums[row, -2], 0.0, 0.0, 0
            for a in range(n_actions):
                weight_sum += sums[row, a]
                n_feasible += self.action_masks[row, a]
                if self.log_std:
                    row_entropy += parameters[WEIGHT, self.log_std + a] + _UNIT_NORMAL_ENTROPY
                else:
                    row_entropy -= pi[row, a] * log_pi[row, a]
            # The `0 * (...)` term propagates a non-finite `weight_sum` or `log_pi`
            # to `entropy` as NaN.
            entropy += visit_count * row_entropy + 0 * (weight_sum + log_pi[row, 0])
            for a in range(_count_fixed_logits(self), n_actions):
                if self.log_std:
                    inverse_std = math.exp(-parameters[WEIGHT, self.log_std + a])
                    z = (pi[row, a] - activations[row, logit_offset + a]) * inverse_std
                    # Gradient with respect to the Gaussian's mean.
                    grad = weight_sum * z * inverse_std
                    parameters[GRADIENT, self.log_std + a] -= (
                        weight_sum * (z * z - 1) + step.ent_coef
                    ) * per_episode
                else:
                    bonus_grad = -pi[row, a] * (log_pi[row, a] + row_entropy)  # ∂ entropy / ∂ logit
                    if step.log_barrier:  # ∂ mean(log π) / ∂ logit, over the feasible actions
                        bonus_grad = self.action_masks[row, a] / n_feasible - pi[row, a]
                    grad = (
                        sums[row, a]
                        - weight_sum * pi[row, a]
                        + step.ent_coef * visit_count * bonus_grad
                    )
                activations[row, logit_offset + a] = -grad * per_episode
            if step.fits_critic and step.value_scale:
                error = (
                    visit_count * activations[row, value_offset] - sums[row, -1] / step.value_scale
                )
                activations[row, value_offset] = error * per_episode
            elif step.fits_critic:
                activations[row, value_offset] = 0
            if self.networks.one_hot:
                self.active_inputs[row] = True
            for a in range(n_actions + 2):
                sums[row, a] = 0
        self.counts[VERSION] += 1
        if entropy != entropy:
            return entropy

        for network in range(n_networks):
            first_layer, last_layer = _get_layer_range(self, network)
            backward(self.networks, first_layer, last_layer, rows, n_rows)
            self.counts[network] += 1
        clip_factor = 1.0
        if step.max_grad_norm < math.inf:
            grad_norm = (
                math.sqrt(_process_gradient(self, n_networks, _SUM_SQUARES, 0.0, 0.0)) + 1e-6
            )
            clip_factor = step.max_grad_norm / grad_norm if grad_norm > step.max_grad_norm else 1.0
        _process_gradient(self, n_networks, _OPTIMIZER_STEP, step.learning_rate, clip_factor)
        return entropy


@jitable
def evaluate_row(backend: CompiledBackend, network: int, row: int) -> None:
    """Evaluate one row of the critic, or of the actor and its distribution."""
    first_layer, last_layer = _get_layer_range(backend, network)
    forward(backend.networks, first_layer, last_layer, row)
    backend.versions[network, row] = backend.counts[VERSION]
    if network == CRITIC:
        return
    activations, pi, log_pi = backend.networks.activations, backend.probabilities, backend.log_probs
    n_actions = pi.shape[1]
    output_offset = backend.networks.layers[last_layer, OUTPUT_OFFSET] - _count_fixed_logits(
        backend
    )
    if backend.log_std:
        log_pi[row, 0] = 0
        for a in range(n_actions):
            log_std = backend.networks.parameters[WEIGHT, backend.log_std + a]
            z = (pi[row, a] - activations[row, output_offset + a]) * math.exp(-log_std)
            log_pi[row, 0] -= 0.5 * (z * z + math.log(2 * math.pi)) + log_std
        return
    max_logit, normalizer = -math.inf, 0.0
    for a in range(n_actions):
        is_feasible = backend.action_masks[row, a]
        log_pi[row, a] = activations[row, output_offset + a] if is_feasible else MASKED_LOGIT
        max_logit = log_pi[row, a] if log_pi[row, a] > max_logit else max_logit
    for a in range(n_actions):
        pi[row, a] = 1.0 if log_pi[row, a] == max_logit else math.exp(log_pi[row, a] - max_logit)
        normalizer += pi[row, a]
    log_normalizer = max_logit + math.log(normalizer)
    for a in range(n_actions):
        pi[row, a] /= normalizer
        log_pi[row, a] -= log_normalizer


@jitable
def _count_fixed_logits(backend: CompiledBackend) -> int:
    """Return how many leading logits are fixed at 0: 1 for a two-action table, else 0."""
    return backend.log_probs.shape[1] - backend.networks.layers[backend.head, OUTPUT_COUNT]  # type: ignore[no-any-return]


@jitable
def _get_layer_range(backend: CompiledBackend, network: int) -> tuple[int, int]:
    if network == ACTOR:
        return 0, backend.head
    return backend.head + 1, len(backend.networks.layers) - 1


_CLEAR, _SUM_SQUARES, _OPTIMIZER_STEP = range(3)


@jitable
def _process_gradient(
    backend: CompiledBackend,
    n_networks: int,
    operation: int,
    learning_rate: float,
    clip_factor: float,
) -> float:
    """Zero the gradient, sum its squares, or take a step of torch's Adam or SGD.

    First-layer rows that have never had a gradient are skipped: Adam would not change them.
    """
    layers, parameters, sum_of_squares = backend.networks.layers, backend.networks.parameters, 0.0
    for network in range(n_networks):
        first_layer, last_layer = _get_layer_range(backend, network)
        n_inputs, n_outputs = layers[first_layer, INPUT_COUNT], layers[first_layer, OUTPUT_COUNT]
        end_offset = (
            layers[last_layer + 1, WEIGHT_OFFSET]
            if last_layer + 1 < len(layers)
            else parameters.shape[1]
        )
        step_size, bias_correction, grad_scale = (
            np.float32(learning_rate),
            _ZERO,
            np.float32(clip_factor),
        )
        if operation == _OPTIMIZER_STEP and len(parameters) > FIRST_MOMENT:
            step_count = float(backend.counts[network])
            step_size = np.float32(learning_rate / (1 - BETAS[0] ** step_count))
            bias_correction = np.float32(1 / math.sqrt(1 - BETAS[1] ** step_count))
        start_offset = layers[first_layer, WEIGHT_OFFSET]
        for row in range(n_inputs + 1):
            if row < n_inputs and backend.active_inputs[row]:
                continue
            stop_offset = (
                layers[first_layer, WEIGHT_OFFSET] + row * n_outputs
                if row < n_inputs
                else end_offset
            )
            indices = range(to_index(start_offset), to_index(stop_offset))
            if operation == _CLEAR:
                for i in indices:
                    parameters[GRADIENT, i] = 0
            elif operation == _SUM_SQUARES:
                for i in indices:
                    sum_of_squares += parameters[GRADIENT, i] * parameters[GRADIENT, i]
            elif len(parameters) > FIRST_MOMENT:
                for i in indices:
                    parameters[GRADIENT, i] = grad = parameters[GRADIENT, i] * grad_scale
                    first_moment, second_moment = (
                        parameters[FIRST_MOMENT, i],
                        parameters[SECOND_MOMENT, i],
                    )
                    first_moment += np.float32(1 - BETAS[0]) * (grad - first_moment)
                    second_moment += np.float32(1 - BETAS[1]) * (grad * grad - second_moment)
                    parameters[FIRST_MOMENT, i] = (
                        first_moment if abs(first_moment) > _MIN_MOMENT else _ZERO
                    )
                    parameters[SECOND_MOMENT, i] = (
                        second_moment if second_moment > _MIN_MOMENT else _ZERO
                    )
                    denominator = np.sqrt(second_moment) * bias_correction + np.float32(EPSILON)
                    parameters[WEIGHT, i] -= step_size * first_moment / denominator
            else:
                for i in indices:
                    parameters[GRADIENT, i] *= grad_scale
                    parameters[WEIGHT, i] -= step_size * parameters[GRADIENT, i]
            start_offset = stop_offset + n_outputs
    return sum_of_squares
