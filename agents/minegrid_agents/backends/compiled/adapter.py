"""The Python interface of the compiled backend: a copy of a torch policy, kept in sync."""

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch as th

from minegrid_agents.algorithm.episodes import (
    Batch,
    BoolArray,
    FloatArray,
    IntArray,
    find_one_hot_indices,
)
from minegrid_agents.algorithm.estimator import UpdateOptions
from minegrid_agents.algorithm.rng import (
    INVALID_OBSERVATION_MESSAGE,
    RngState,
    sample_categorical,
    sample_normal,
)
from minegrid_agents.algorithm.rollout import ActionSampler
from minegrid_agents.algorithm.update import (
    LEARNING_RATE,
    NOT_FINITE_MESSAGE,
    AdvantageFunction,
    UpdateWorkspace,
    apply_advantages,
    create_workspace,
    estimate_advantages,
    get_statistic_sizes,
    replace_advantages,
)
from minegrid_agents.backends.compiled.backend import (
    ACTOR,
    CRITIC,
    VERSION,
    CompiledBackend,
    evaluate_row,
)
from minegrid_agents.backends.compiled.eligibility import MOMENTS, get_parameters
from minegrid_agents.backends.compiled.layout import ParameterLayout, allocate_aligned_zeros
from minegrid_agents.backends.compiled.network import FIRST_MOMENT, GRADIENT, OUTPUT_OFFSET, WEIGHT
from minegrid_agents.backends.torch_backend import TorchBackend
from minegrid_agents.interrupts import defer_interrupt
from minegrid_agents.jit import bind_arguments, entry_point
from minegrid_agents.policies import MlpPolicy

MAX_ACTIVATIONS = 1 << 28  # 1 GiB of float32; larger batches use the chunked torch backend


class CompiledPolicyAdapter:
    """Runs a policy that `eligibility` accepts on the compiled backend."""

    def __init__(self, policy: MlpPolicy) -> None:
        self.policy, self.layout = policy, ParameterLayout(policy)
        self._signature = _get_signature(policy)
        # The moment tensors in `optimizer_state` will alias this backend's arrays.
        self._optimizer_state = policy.optimizer_state
        optimizer_class = type(policy.optimizer) if policy.has_optimizer else policy.optimizer_class
        self.parameters = allocate_aligned_zeros(
            4 if optimizer_class is th.optim.Adam else 2, self.layout.n_weights
        )
        self.counts, self.active_inputs = np.array([0, 0, 1]), np.zeros(self.layout.n_inputs, bool)
        self._tensors = get_parameters(policy)
        self._networks = [ACTOR] * len(self._tensors[ACTOR]) + [CRITIC] * len(self._tensors[CRITIC])
        self._views = list(zip(*map(self.layout.get_views, self.parameters), strict=True))
        self._is_discrete = policy.value_net is None
        self._vector_backend: CompiledBackend | None = None
        self._statistic_sizes = get_statistic_sizes(policy.observation_space)
        # The learning rate and critic flag of an update that is not yet synced to the policy.
        self.pending_sync: tuple[float, bool] | None = None

    def matches_policy(self, policy: MlpPolicy) -> bool:
        """Whether `policy` is the one that this adapter was built for, with the same tensors."""
        is_same_policy = policy is self.policy and policy.optimizer_state is self._optimizer_state
        return is_same_policy and _get_signature(policy) == self._signature

    def _zip_parameters(self) -> Any:
        tensors = self._tensors[ACTOR] + self._tensors[CRITIC]
        return zip(tensors, self._views, self._networks, strict=True)

    def load_from_policy(self, moments: bool = True) -> None:
        """Copy the policy's weights, and Adam's moments if `moments` is set."""
        self.counts[VERSION] += 1
        for tensor, views, network in self._zip_parameters():
            views[WEIGHT][...] = tensor.detach().numpy()
            if moments and len(views) > FIRST_MOMENT:
                state = self.policy.optimizer_state.get(tensor, {})
                self.counts[network] = int(state.get("step", 0))
                for name, view in zip(MOMENTS, views[FIRST_MOMENT:], strict=True):
                    if state and state[name].shape != view.shape:
                        raise ValueError("the optimizer's state does not fit the policy's weights")
                    view[...] = state[name].numpy() if state else 0
        for network, tensors in enumerate(self._tensors):
            if moments and tensors and self.counts[network]:
                first_layer = self._views[self._networks.index(network)]
                for moment in first_layer[FIRST_MOMENT:]:
                    by_input = moment if len(tensors) == 1 else moment.T
                    self.active_inputs |= by_input.reshape(len(self.active_inputs), -1).any(axis=1)

    def sync_to_policy(self) -> None:
        """Write the weights, gradients and optimizer state to the policy, as torch would."""
        if self.pending_sync is None:
            return
        with defer_interrupt():
            (learning_rate, has_critic), self.pending_sync = self.pending_sync, None
            self.policy.set_learning_rate(learning_rate)
            self._sync_weights()
            for tensor, views, network in self._zip_parameters():
                was_updated = has_critic or network == ACTOR
                tensor.grad = th.from_numpy(views[GRADIENT].copy()) if was_updated else None
                if was_updated and len(views) > FIRST_MOMENT:
                    moments = zip(MOMENTS, map(th.from_numpy, views[FIRST_MOMENT:]), strict=True)
                    step_count = th.scalar_tensor(self.counts.item(network), dtype=th.float32)
                    self.policy.optimizer_state[tensor] = {"step": step_count, **dict(moments)}

    def _sync_weights(self) -> None:
        for tensor, views, _ in self._zip_parameters():
            tensor.detach().numpy()[...] = views[WEIGHT]

    @cached_property
    def table(self) -> CompiledBackend:
        """The backend with a row for each observation."""
        return self.layout.create_backend(self.parameters, self.counts, self.active_inputs)

    def compute_probabilities(self) -> FloatArray:
        """Return π as [observation, action]. The next update overwrites the array."""
        row_indices = np.arange(self.layout.n_inputs)
        self.set_action_masks(self.table, row_indices, self.policy.observation_masks)
        self._evaluate_log_probs(self.table, row_indices, np.zeros_like(row_indices))
        return self.table.probabilities

    def set_action_masks(
        self, backend: CompiledBackend, rows: Any, masks: BoolArray | None
    ) -> bool:
        """Set the masks of `rows`. Returns False if a repeated row has different masks."""
        expected = True if masks is None else masks
        if not (backend.action_masks[rows] == expected).all():
            backend.action_masks[rows] = expected
            self.counts[VERSION] += 1
            return bool((backend.action_masks[rows] == expected).all())
        return True

    def make_sampler(self, rng_state: RngState, n_envs: int) -> ActionSampler:
        """Return a function that samples actions from the current policy."""
        layout, row_indices, sampled_actions = (
            self.layout,
            np.arange(n_envs),
            np.empty(n_envs, np.int64),
        )
        backend = self.table if self._is_discrete else self._get_vector_backend(n_envs)
        env_masks = np.ones((n_envs, layout.n_actions), bool)
        sample = bind_arguments(
            _sample_actions, backend, row_indices, env_masks, rng_state, sampled_actions
        )
        inputs: Any = row_indices
        actions: Any = sampled_actions
        if not self._is_discrete:
            inputs = self._get_inputs(backend)[:n_envs]
        if layout.log_std:
            shape = self.policy.action_space.shape or ()
            actions = backend.probabilities[:n_envs].reshape(n_envs, *shape)
        dtype, shape = np.float32 if layout.log_std else np.int64, inputs.shape

        def sample_actions(obs: Any, masks: BoolArray | None) -> Any:
            if masks is not None:
                env_masks[...] = masks
            inputs[...] = obs.reshape(shape)
            if status_code := sample():
                raise ValueError(
                    NOT_FINITE_MESSAGE if status_code > 0 else INVALID_OBSERVATION_MESSAGE
                )
            return actions.astype(dtype)

        return sample_actions

    def compute_log_probs(self, batch: Batch) -> FloatArray:
        if (loaded_batch := self._load_batch(batch)) is None:
            return TorchBackend(self.policy).compute_log_probs(batch)
        return self._evaluate_log_probs(
            loaded_batch[0], loaded_batch[1].observations, loaded_batch[1].actions
        )

    def update(
        self,
        batch: Batch,
        options: UpdateOptions,
        learning_rate: float,
        ent_coef: float,
        compute_advantages: AdvantageFunction | None,
    ) -> FloatArray:
        """Run one update and return its metrics. Only the weights are synced to the policy."""
        if (loaded_batch := self._load_batch(batch)) is None:
            self.sync_to_policy()
            metrics = TorchBackend(self.policy).update(
                batch, options, learning_rate, ent_coef, compute_advantages
            )
            self.load_from_policy()
            return metrics
        workspace = self.create_workspace(options, len(batch.rewards))
        backend, indexed_batch = loaded_batch
        _estimate_advantages(backend, workspace, indexed_batch, options)
        if compute_advantages:
            replace_advantages(workspace.buffers, compute_advantages)
        self.active_inputs |= not backend.networks.one_hot
        # Set before the update, so that the policy is still synced after a KeyboardInterrupt.
        self.pending_sync = learning_rate, options.critic
        is_finite = _apply_advantages(
            backend, workspace, indexed_batch, options, learning_rate, ent_coef
        )
        self.pending_sync = workspace.buffers.metrics.item(LEARNING_RATE), options.critic
        self._sync_weights()  # an env may read the torch weights, as in self-play
        if not is_finite:
            raise ValueError(NOT_FINITE_MESSAGE)
        return workspace.buffers.metrics

    def seed_torch(self, rng_state: RngState, n_updates: int) -> nullcontext[None]:
        return nullcontext()  # this backend samples from `rng_state` only

    def create_workspace(self, options: UpdateOptions, n_steps: int) -> UpdateWorkspace:
        """Create a workspace, and validate the sizes that compiled code relies on."""
        workspace, layout = create_workspace(self.policy, options, n_steps), self.layout
        n_rows, n_columns = workspace.buffers.weight_sums.shape
        statistic_shapes = [getattr(workspace, name).shape for name in self._statistic_sizes]
        if (
            statistic_shapes
            != [(statistic_size,) for statistic_size in self._statistic_sizes.values()]
            or n_rows != layout.n_inputs * self._is_discrete
            or (options.natural_gradient and n_columns != layout.n_actions)
        ):
            raise ValueError("the policy's critic or spaces were replaced while it was learning")
        return workspace

    def _load_batch(self, batch: Batch) -> tuple[CompiledBackend, Batch] | None:
        """Map a batch to rows of a backend, or return None if torch must process it."""
        layout, n_steps, actions = self.layout, len(batch.rewards), batch.actions
        row_indices: Any = np.concatenate([batch.observations, batch.final_observations])
        if not self._is_discrete:
            vectors = row_indices.reshape(len(row_indices), layout.n_inputs)
            row_indices = None if layout.log_std else find_one_hot_indices(vectors)
        if row_indices is None:
            if len(vectors) * (layout.n_activations + layout.n_inputs) > MAX_ACTIVATIONS:
                return None
            backend, row_indices = self._get_vector_backend(len(vectors)), np.arange(len(vectors))
            self._get_inputs(backend)[: len(row_indices)] = vectors
            self.counts[VERSION] += 1
        elif row_indices.max() < layout.n_inputs:
            backend = self.table
        else:
            raise ValueError("some observations lie outside the policy's table")
        if layout.log_std:
            backend.probabilities[:n_steps] = actions.reshape(n_steps, -1)
            actions = np.zeros(n_steps, np.int64)
        elif actions.max() >= layout.n_actions:
            raise ValueError("some actions lie outside the policy's outputs")
        if not self.set_action_masks(backend, row_indices[:n_steps], batch.action_masks):
            return None
        return backend, batch._replace(
            observations=row_indices[:n_steps],
            actions=actions,
            final_observations=row_indices[n_steps:],
            action_masks=None,
        )

    def _get_inputs(self, backend: CompiledBackend) -> Any:
        input_offset = self.layout.n_activations
        return backend.networks.activations[:, input_offset : input_offset + self.layout.n_inputs]

    def _get_vector_backend(self, n_vectors: int) -> CompiledBackend:
        if self._vector_backend is None or len(self._vector_backend.rows) < n_vectors:
            self._vector_backend = self.layout.create_backend(
                self.parameters, self.counts, self.active_inputs, 2 * n_vectors
            )
        return self._vector_backend

    @staticmethod
    def _evaluate_log_probs(
        backend: CompiledBackend, rows: IntArray, actions: IntArray
    ) -> FloatArray:
        log_probs = np.empty(len(rows))
        _write_log_probabilities(backend, rows, actions, log_probs)
        if math.isnan(log_probs.sum()):
            raise ValueError(NOT_FINITE_MESSAGE)
        return log_probs


def _get_signature(policy: MlpPolicy) -> list[Any]:
    return [
        (id(parameter), parameter.shape)
        for network in get_parameters(policy)
        for parameter in network
    ]


@entry_point
def _sample_actions(
    backend: CompiledBackend, rows: IntArray, masks: BoolArray, rng_state: RngState, out: IntArray
) -> int:
    """Return 0 on success, -1 for a row out of range, and 1 for a NaN output."""
    networks, pi = backend.networks, backend.probabilities
    for env in range(len(rows)):
        row = rows[env]
        if not 0 <= row < len(pi):
            return -1
        is_stale = not networks.one_hot or backend.versions[ACTOR, row] != backend.counts[VERSION]
        for a in range(pi.shape[1]):
            is_stale |= backend.action_masks[row, a] != masks[env, a]
            backend.action_masks[row, a] = masks[env, a]
        if is_stale:
            evaluate_row(backend, ACTOR, row)
        for a in range(pi.shape[1] if backend.log_std else 0):
            mean = networks.activations[row, networks.layers[backend.head, OUTPUT_OFFSET] + a]
            std = math.exp(networks.parameters[WEIGHT, backend.log_std + a])
            pi[row, a] = mean + std * sample_normal(rng_state)
        if math.isnan(pi[row, 0]):
            return 1
        out[env] = 0 if backend.log_std else sample_categorical(pi, row, rng_state)
    return 0


@entry_point
def _write_log_probabilities(
    backend: CompiledBackend, rows: IntArray, actions: IntArray, out: FloatArray
) -> None:
    backend.write_row_log_probs(rows, actions, out)


_estimate_advantages = entry_point(estimate_advantages)
_apply_advantages = entry_point(apply_advantages)
