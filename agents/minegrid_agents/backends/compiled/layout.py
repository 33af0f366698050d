"""The memory layout of a policy's networks in the compiled backend's flat arrays."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from minegrid_agents.backends.compiled.backend import CompiledBackend
from minegrid_agents.backends.compiled.eligibility import get_parameters
from minegrid_agents.backends.compiled.network import BLOCK_SIZE, Float32Array, Networks
from minegrid_agents.policies import MlpPolicy


def allocate_aligned_zeros(*shape: int) -> Float32Array:
    """Allocate float32 zeros aligned to a cache line, for SIMD instructions."""
    buffer = np.zeros(math.prod(shape) + 16, np.float32)
    start_index = -buffer.__array_interface__["data"][0] % 64 // 4
    return buffer[start_index : start_index + math.prod(shape)].reshape(shape)


class ParameterLayout:
    """The offset of each weight and activation, and every size that compiled code relies on."""

    def __init__(self, policy: MlpPolicy) -> None:
        self.n_inputs = int(spaces.flatdim(policy.observation_space))
        self.n_actions = int(spaces.flatdim(policy.action_space))
        self.log_std = 0
        self._segments: list[tuple[int, tuple[int, ...], bool]] = []  # start, shape, transposed
        layers, weight_offset, activation_offset = [], 0, 0
        actor_parameters, critic_parameters = get_parameters(policy)
        for tensors, n_outputs in ((actor_parameters, self.n_actions), (critic_parameters, 1)):
            # Tabular parameters; the first logit is fixed if `n_outputs` is 2.
            if len(tensors) == 1:
                n_fixed = int(n_outputs == 2)
                layers.append([self.n_inputs, n_outputs - n_fixed, 0, 0, n_fixed])
                self._segments.append((0, (self.n_inputs, n_outputs)[: 2 - n_fixed], False))
                weight_offset, activation_offset = self.n_inputs * (n_outputs - n_fixed), n_outputs
            elif tensors:
                hidden_widths = [len(bias) for bias in tensors[1::2][:-1]]
                input_offset = -1
                layer_widths = [self.n_inputs, *hidden_widths, n_outputs]
                for depth, (fan_in, fan_out) in enumerate(pairwise(layer_widths)):
                    weight_offset = _pad_length(weight_offset)
                    activation_offset = _pad_length(activation_offset)
                    layers.append([fan_in, fan_out, weight_offset, input_offset, activation_offset])
                    is_transposed = depth < len(hidden_widths)
                    shape = (fan_in, fan_out) if is_transposed else (fan_out, fan_in)
                    self._segments.append((weight_offset, shape, is_transposed))
                    self._segments.append((weight_offset + fan_in * fan_out, (fan_out,), False))
                    weight_offset += (fan_in + 1) * fan_out
                    input_offset = activation_offset
                    activation_offset += fan_out
                if len(tensors) % 2:
                    self._segments.append((weight_offset, (n_outputs,), False))
                    self.log_std, weight_offset = weight_offset, weight_offset + n_outputs
        self.head = max(0, len(actor_parameters) // 2 - 1)
        self.n_weights = weight_offset if len(layers) == 1 else _pad_length(weight_offset)
        self.n_activations = (
            activation_offset if len(layers) == 1 else _pad_length(activation_offset)
        )
        # Input vectors are stored after the activations.
        self.layers = np.where(np.array(layers) < 0, self.n_activations, layers).astype(np.int64)
        self._scratch_size = max(BLOCK_SIZE, int(self.layers[:, 1].max())) + 8

    def get_views(self, flat_parameters: Float32Array) -> list[Float32Array]:
        """Split a flat parameter array into views shaped like `get_parameters`."""
        segments = (
            (flat_parameters[offset : offset + math.prod(shape)].reshape(shape), is_transposed)
            for offset, shape, is_transposed in self._segments
        )
        return [segment.T if is_transposed else segment for segment, is_transposed in segments]

    def create_backend(
        self, parameters: Float32Array, counts: Any, active_inputs: Any, n_vectors: int = 0
    ) -> CompiledBackend:
        """Allocate a backend with `n_vectors` rows, or if 0, one row per one-hot observation."""
        n_rows, n_vector_inputs = (n_vectors, self.n_inputs) if n_vectors else (self.n_inputs, 0)
        activations = allocate_aligned_zeros(
            n_rows + 1, self.n_activations + _pad_length(n_vector_inputs)
        )
        scratch_arrays = (
            np.empty(self._scratch_size + n_vector_inputs, np.int64),
            allocate_aligned_zeros(self._scratch_size + n_vector_inputs),
        )
        return CompiledBackend(
            Networks(self.layers, parameters, activations, not n_vectors, *scratch_arrays),
            self.head,
            self.log_std,
            counts,
            versions=np.zeros((2, n_rows), np.int64),
            probabilities=np.zeros((n_rows, self.n_actions)),
            log_probs=np.zeros((n_rows, self.n_actions)),
            sums=np.zeros((n_rows, self.n_actions + 2)),
            rows=np.empty(n_rows, np.int64),
            action_masks=np.ones((n_rows, self.n_actions), bool),
            active_inputs=active_inputs,
        )


def _pad_length(length: int) -> int:
    return -(-length // 16) * 16
