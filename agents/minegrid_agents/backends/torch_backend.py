"""The reference backend: torch's autograd and optimizer, for any policy on any device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import obs_as_tensor

from minegrid_agents.algorithm.episodes import Batch, BoolArray, FloatArray, select_rows
from minegrid_agents.algorithm.estimator import UpdateOptions
from minegrid_agents.algorithm.rng import RngState, sample_actions, sample_normals
from minegrid_agents.algorithm.rollout import ActionSampler
from minegrid_agents.algorithm.update import (
    NOT_FINITE_MESSAGE,
    AdvantageFunction,
    GradientStep,
    apply_advantages,
    create_workspace,
    estimate_advantages,
    replace_advantages,
)
from minegrid_agents.backends.inspection import is_softmax_or_gaussian
from minegrid_agents.interrupts import defer_interrupt
from minegrid_agents.policies import MlpPolicy

CHUNK_SIZE = 2_048  # steps per forward pass; bounds memory and leaves the summed loss unchanged
TABLE_BLOCK_SIZE = 256  # rows of a policy table that are evaluated together, on first use


class TorchBackend:
    """See `update.Backend`."""

    def __init__(self, policy: MlpPolicy) -> None:
        self.policy = policy

    def apply_gradient_step(self, batch: Batch, step: GradientStep) -> float:
        policy, total_entropy = self.policy, 0.0
        with defer_interrupt():  # the first call triggers torch's lazy imports
            optimizer = policy.optimizer
        optimizer.zero_grad()
        policy.set_training_mode(True)
        columns = batch.actions, step.weights, step.targets
        for chunk_slice, obs, actions, weights, targets in self._iterate_chunks(
            batch.observations, *columns
        ):
            values, log_pi, entropy = self._evaluate_actions(batch, chunk_slice, obs, actions)
            exploration_bonus = policy.log_barrier() if step.log_barrier else entropy
            loss = -(weights * log_pi + step.ent_coef * exploration_bonus).sum()
            if step.fits_critic:
                value_errors = (values.flatten() - targets) / (step.value_scale or math.inf)
                loss += 0.5 * value_errors.square().sum()
            if not loss.isfinite():
                return math.nan
            (loss / len(batch.lengths)).backward()
            total_entropy += entropy.sum().item()
        if step.max_grad_norm < math.inf:
            th.nn.utils.clip_grad_norm_(policy.parameters(), step.max_grad_norm)
        policy.set_learning_rate(step.learning_rate)
        with defer_interrupt():
            optimizer.step()
        return total_entropy

    @th.no_grad()
    def write_log_probabilities(self, batch: Batch, out: FloatArray) -> None:
        self.policy.set_training_mode(False)
        for chunk_slice, obs, actions in self._iterate_chunks(batch.observations, batch.actions):
            out[chunk_slice] = (
                self._evaluate_actions(batch, chunk_slice, obs, actions)[1].cpu().numpy()
            )

    @th.no_grad()
    def write_values(self, observations: Any, scale: float, out: FloatArray) -> None:
        self.policy.set_training_mode(False)
        for chunk_slice, obs, _ in self._iterate_chunks(observations, out):
            out[chunk_slice] = self.policy.predict_values(obs).flatten().cpu().numpy()

    def compute_log_probs(self, batch: Batch) -> FloatArray:
        self.write_log_probabilities(batch, out := np.empty(len(batch.rewards)))
        return out

    def update(
        self,
        batch: Batch,
        options: UpdateOptions,
        learning_rate: float,
        ent_coef: float,
        compute_advantages: AdvantageFunction | None,
    ) -> FloatArray:
        """Run one update and return its metrics."""
        workspace = create_workspace(self.policy, options, len(batch.rewards))
        with np.errstate(all="ignore"):
            estimate_advantages(self, workspace, batch, options)
            if compute_advantages:
                replace_advantages(workspace.buffers, compute_advantages)
            if not apply_advantages(self, workspace, batch, options, learning_rate, ent_coef):
                raise ValueError(NOT_FINITE_MESSAGE)
        return workspace.buffers.metrics

    def make_sampler(self, rng_state: RngState, n_envs: int) -> ActionSampler:
        """Return a function that samples actions, matching the compiled backend where possible."""
        policy, is_standard = self.policy, is_softmax_or_gaussian(self.policy)
        policy.set_training_mode(False)
        shape, n_observations = policy.action_space.shape or (), len(policy.value_table)

        device, env_indices = policy.device, np.arange(n_envs)  # `policy.device` is slow

        def compute_outputs(obs: Any) -> th.Tensor:
            with th.no_grad():
                return policy.compute_outputs(obs_as_tensor(obs, device))[0].cpu()

        def compute_probabilities(obs: Any) -> FloatArray:
            rows = np.ascontiguousarray(
                compute_outputs(obs).softmax(dim=1, dtype=th.float64).numpy()
            )
            if math.isnan(rows.sum()):
                raise ValueError(NOT_FINITE_MESSAGE)
            return rows

        def sample_masked(obs: Any, masks: BoolArray | None) -> Any:
            with policy.use_action_masks(masks):
                return sample(obs)

        def sample(obs: Any) -> Any:
            if not is_standard:
                sample_normals((1,), rng_state)  # advances `rng_state`, from which torch is seeded
                with th.no_grad():
                    return policy(obs_as_tensor(obs, device)).cpu().numpy()
            if not isinstance(policy.action_space, spaces.Box):
                return sample_actions(compute_probabilities(obs), env_indices, rng_state)
            mean, std = compute_outputs(obs).numpy(), policy.log_std.detach().exp().cpu().numpy()
            noise = std * sample_normals(mean.shape, rng_state)
            return (mean + noise).astype(np.float32).reshape(-1, *shape)

        if not (
            is_standard and isinstance(policy.action_space, spaces.Discrete) and policy.is_tabular()
        ):
            return sample_masked
        probability_table, cached_rows = np.empty((n_observations, policy.action_space.n)), set()

        def sample_from_table(obs: Any, masks: BoolArray | None) -> Any:
            if masks is not None:  # masks may depend on more than the observation
                return sample_masked(obs, masks)
            rows = obs.astype(np.int64).reshape(-1)
            if missing_rows := [
                row
                for row in rows.tolist()
                if row not in cached_rows and 0 <= row < len(probability_table)
            ]:
                first_row = min(missing_rows) // TABLE_BLOCK_SIZE * TABLE_BLOCK_SIZE
                missing_rows = sorted(
                    {
                        *missing_rows,
                        *range(
                            first_row, min(first_row + TABLE_BLOCK_SIZE, len(probability_table))
                        ),
                    }
                )
                probability_table[missing_rows] = compute_probabilities(np.array(missing_rows))
                cached_rows.update(missing_rows)
            return sample_actions(probability_table, rows, rng_state)

        return sample_from_table

    @contextmanager
    def seed_torch(self, rng_state: RngState, n_updates: int) -> Iterator[None]:
        """Make torch's randomness, such as dropout, depend only on the model's saved state."""
        seed, device = (int(rng_state[0]) + n_updates) % 2**63, self.policy.device
        gpu_indices = [device.index or 0] if device.type == "cuda" else []
        with th.random.fork_rng(gpu_indices):
            for generator in (
                th.default_generator,
                *(th.cuda.default_generators[i] for i in gpu_indices),
            ):
                generator.manual_seed(seed)
            yield

    def _evaluate_actions(self, batch: Batch, rows: slice, obs: Any, actions: th.Tensor) -> Any:
        masks = batch.action_masks
        with self.policy.use_action_masks(None if masks is None else masks[rows]):
            return self.policy.evaluate_actions(obs, actions)

    def _iterate_chunks(self, observations: Any, *columns: Any) -> Iterator[tuple[Any, ...]]:
        device = self.policy.device
        for chunk_start in range(0, len(columns[0]), CHUNK_SIZE):
            chunk_slice = slice(chunk_start, chunk_start + CHUNK_SIZE)
            tensors = (
                th.as_tensor(column[chunk_slice], dtype=th.float32, device=device)
                for column in columns
            )
            yield (
                chunk_slice,
                obs_as_tensor(select_rows(observations, chunk_slice), device),
                *tensors,
            )
