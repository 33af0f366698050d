"""The update: episodes → a weight for each step → a gradient step by the backend.

Every REINFORCE update is this code. It runs as Python with the torch backend, and numba compiles
it unchanged for the compiled backend, so it uses loops and allocates no array. An update is
`estimate_advantages` followed by `apply_advantages`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from minegrid_agents.algorithm import estimator, exploration
from minegrid_agents.algorithm.episodes import Batch, FloatArray
from minegrid_agents.algorithm.estimator import UpdateOptions
from minegrid_agents.jit import jitable

NOT_FINITE_MESSAGE = (
    "the policy's output is not finite: an observation is NaN or infinite, "
    "or learning_rate is so high that training diverged"
)
METRICS = (
    *("policy_loss", "entropy_loss", "value_loss"),
    *("approx_kl", "clip_fraction", "explained_variance"),
    *("learning_rate", "ent_coef"),
)
POLICY_LOSS, ENTROPY_LOSS, VALUE_LOSS, APPROX_KL, CLIP_FRACTION, EXPLAINED_VARIANCE = range(6)
LEARNING_RATE, ENT_COEF = range(6, 8)
N_UPDATES, MAX_ABS_REWARD = range(2)  # the entries of `aggregates`
TIME_BASELINE_SIZE = 1_000

# Maps copies of a batch's returns and baselines to its advantages. Each array has shape [step].
AdvantageFunction = Callable[[FloatArray, FloatArray], FloatArray]


class Backend(Protocol):
    """The networks and their optimizer, with no knowledge of returns, baselines or ratios."""

    def write_log_probabilities(self, batch: Batch, out: FloatArray) -> None:
        """Write log π(a_t|s_t) to `out`."""

    def write_values(self, observations: Any, scale: float, out: FloatArray) -> None:
        """Write the critic network's V(s) to `out`. `scale` is the unit of its output."""

    def apply_gradient_step(self, batch: Batch, step: GradientStep) -> float:
        """Ascend (1/N) Σ_t [w_t log π(a_t|s_t) + β bonus(s_t)], and fit the critic network.

        Returns the entropy summed over the steps; or NaN, with the weights unchanged, if the
        policy's output is not finite.
        """


class GradientStep(NamedTuple):
    """The arguments of one optimizer step."""

    weights: FloatArray  # [step]: w_t
    learning_rate: float
    ent_coef: float  # β
    log_barrier: bool  # whether the bonus is the mean of log π over actions instead of the entropy
    max_grad_norm: float
    fits_critic: bool
    targets: FloatArray  # [step]: for V(s_t)
    value_scale: float


class UpdateBuffers(NamedTuple):
    """Preallocated arrays. Those with no stated shape are [step], and may exceed the batch."""

    rewards: FloatArray
    values: FloatArray
    final_values: FloatArray
    returns: FloatArray
    critic_targets: FloatArray
    critic_rates: FloatArray
    baselines: FloatArray
    advantages: FloatArray
    discounts: FloatArray
    log_probs: FloatArray
    old_log_probs: FloatArray
    weights: FloatArray
    batch_counts: FloatArray  # [observation, action]; one column unless `natural_gradient` is set
    weight_sums: FloatArray  # likewise
    metrics: FloatArray  # the latest update's METRICS


class UpdateWorkspace(NamedTuple):
    """The policy's statistics, which an update modifies in place, and the update's buffers."""

    advantage_rms: FloatArray
    return_rms: FloatArray
    value_table: FloatArray  # [observation]; empty if the critic is a network
    visit_counts: FloatArray  # likewise
    time_values: FloatArray  # [timestep]
    aggregates: FloatArray
    buffers: UpdateBuffers


STATISTICS = UpdateWorkspace._fields[:-1]  # policy attribute names, in serialization order


def get_statistic_sizes(observation_space: spaces.Space[Any]) -> dict[str, int]:
    """Return the length of each array in STATISTICS."""
    n_rows = int(observation_space.n) if isinstance(observation_space, spaces.Discrete) else 0
    return dict(zip(STATISTICS, (2, 2, n_rows, n_rows, TIME_BASELINE_SIZE, 2), strict=True))


def create_workspace(policy: Any, options: UpdateOptions, n_steps: int) -> UpdateWorkspace:
    """Allocate a workspace for batches of up to `n_steps` steps."""
    n_columns = spaces.flatdim(policy.action_space) if options.natural_gradient else 1
    table_shape = len(policy.value_table), n_columns
    tables = {name: np.zeros(table_shape) for name in ("batch_counts", "weight_sums")}
    arrays = {name: np.empty(n_steps) for name in UpdateBuffers._fields}
    buffers = UpdateBuffers(**arrays | tables | {"metrics": np.zeros(len(METRICS))})
    return UpdateWorkspace(**{name: getattr(policy, name) for name in STATISTICS}, buffers=buffers)


def replace_advantages(buffers: UpdateBuffers, compute_advantages: AdvantageFunction) -> None:
    """Overwrite the advantages between the update's two stages. Runs in Python only."""
    advantages = np.asarray(compute_advantages(buffers.returns.copy(), buffers.baselines.copy()))
    if advantages.shape != buffers.returns.shape or advantages.dtype.kind not in "biuf":
        raise ValueError(
            f"compute_advantages must return numbers of shape {buffers.returns.shape}, not "
            f"{advantages.dtype} of shape {advantages.shape}"
        )
    if not np.isfinite(advantages).all():
        raise ValueError("compute_advantages returned NaN or infinity")
    buffers.advantages[:] = advantages


@jitable
def estimate_advantages(
    backend: Backend, workspace: UpdateWorkspace, batch: Batch, options: UpdateOptions
) -> None:
    """Fill the buffers `values`, `returns`, `baselines` and `advantages`, and count visits."""
    n_steps, buffers, aggregates = len(batch.rewards), workspace.buffers, workspace.aggregates
    values, final_values = buffers.values[:n_steps], buffers.final_values[: len(batch.lengths)]
    rewards, returns, baselines = buffers.rewards[:n_steps], buffers.returns, buffers.baselines

    for t in range(n_steps):
        rewards[t] = batch.rewards[t]
        aggregates[MAX_ABS_REWARD] = max(aggregates[MAX_ABS_REWARD], abs(rewards[t]))
    if len(workspace.visit_counts):
        bonus_scale = options.novelty_coef * (aggregates[MAX_ABS_REWARD] or 1.0)
        exploration.add_novelty_bonus(batch, workspace.visit_counts, bonus_scale, rewards)

    # Compute `values` before the critic is trained on `batch`, so that the baseline
    # does not bias the gradient.
    evaluate_critic(backend, workspace, batch.observations, options, values)
    if options.gae_lambda < 1:
        evaluate_critic(backend, workspace, batch.final_observations, options, final_values)
    estimator.compute_lambda_returns(batch, rewards, values, final_values, options, returns)

    for t in range(n_steps):
        baselines[t] = values[t]
    if options.leave_one_out:
        estimator.compute_leave_one_out_baseline(returns, batch.lengths, baselines)
    # With `gae_lambda` < 1, the λ-return is independent of the time limit.
    elif options.time_critic and options.gae_lambda == 1:
        estimator.add_time_baseline(workspace.time_values, batch.lengths, baselines)
    for t in range(n_steps):
        buffers.advantages[t] = returns[t] - baselines[t]


@jitable
def apply_advantages(
    backend: Backend,
    workspace: UpdateWorkspace,
    batch: Batch,
    options: UpdateOptions,
    learning_rate: float,
    ent_coef: float,
) -> bool:
    """Train the critic and the policy. Returns False if the policy's output is not finite."""
    n_steps, buffers = len(batch.rewards), workspace.buffers
    baselines, returns = buffers.baselines[:n_steps], buffers.returns[:n_steps]
    advantages, discounts = buffers.advantages[:n_steps], buffers.discounts[:n_steps]
    log_probs, weights = buffers.log_probs[:n_steps], buffers.weights[:n_steps]

    # A_t ← γ^t A_t / advantage_scale
    advantage_scale = 1.0
    if options.scale_advantages:
        estimator.update_rms(workspace.advantage_rms, advantages)
        advantage_scale = estimator.get_rms(workspace.advantage_rms) or 1.0
    estimator.compute_step_discounts(batch.lengths, options, discounts)
    if options.equal_states and len(workspace.value_table):
        estimator.divide_by_visit_counts(batch.observations, buffers.batch_counts[:, 0], discounts)
    for t in range(n_steps):
        advantages[t] *= discounts[t] / advantage_scale

    if options.critic:
        update_critic(workspace, batch, options)

    n_updates = workspace.aggregates[N_UPDATES]
    workspace.aggregates[N_UPDATES] += 1
    learning_rate /= math.sqrt(1 + options.learning_rate_decay * n_updates)
    if options.visit_decay:
        ent_coef *= exploration.compute_visit_decay(batch, workspace.visit_counts, n_updates)
    buffers.metrics[LEARNING_RATE], buffers.metrics[ENT_COEF] = learning_rate, ent_coef

    gradient_step = GradientStep(
        weights=weights,
        learning_rate=learning_rate,
        ent_coef=ent_coef,
        log_barrier=options.log_barrier,
        max_grad_norm=options.max_grad_norm,
        fits_critic=options.critic and not len(workspace.value_table),
        targets=buffers.critic_targets[:n_steps],
        value_scale=estimator.get_rms(workspace.return_rms),
    )
    entropy, on_policy = 0.0, not len(batch.log_probabilities)
    old_log_probs = buffers.old_log_probs[:n_steps] if on_policy else batch.log_probabilities
    kl_sum, n_clipped = 0.0, 0
    for epoch in range(options.epochs):
        backend.write_log_probabilities(batch, log_probs)
        kl_sum = 0.0
        for t in range(n_steps):
            if on_policy and epoch == 0:
                old_log_probs[t] = log_probs[t]
            log_ratio = log_probs[t] - old_log_probs[t]
            importance_ratio = np.exp(log_ratio) if log_ratio else 1.0
            weights[t] = estimator.compute_importance_weight(
                advantages[t], importance_ratio, options.clip_range
            )
            kl_sum += importance_ratio - 1 - log_ratio
            n_clipped += abs(importance_ratio - 1) > options.clip_range
        if options.natural_gradient:
            estimator.apply_natural_gradient(
                batch, discounts, buffers.batch_counts, buffers.weight_sums, weights
            )
        entropy = backend.apply_gradient_step(batch, gradient_step)

    values = baselines if options.critic else buffers.values[:n_steps]  # V = 0 with no critic
    policy_loss = value_loss = 0.0
    for t in range(n_steps):
        policy_loss -= weights[t] * log_probs[t]
        value_loss += (returns[t] - values[t]) * (returns[t] - values[t])
    buffers.metrics[POLICY_LOSS] = policy_loss / len(batch.lengths)
    buffers.metrics[ENTROPY_LOSS] = -entropy / n_steps
    buffers.metrics[VALUE_LOSS] = value_loss / n_steps
    buffers.metrics[APPROX_KL] = kl_sum / n_steps
    buffers.metrics[CLIP_FRACTION] = n_clipped / (n_steps * options.epochs)
    buffers.metrics[EXPLAINED_VARIANCE] = estimator.compute_explained_variance(values, returns)
    return entropy == entropy  # False for NaN


@jitable
def update_critic(workspace: UpdateWorkspace, batch: Batch, options: UpdateOptions) -> None:
    """Train the critic's tables, and fill `critic_targets` for a critic network."""
    n_steps, buffers = len(batch.rewards), workspace.buffers
    targets, critic_rates = buffers.critic_targets[:n_steps], buffers.critic_rates[:n_steps]
    for t in range(n_steps):
        targets[t], critic_rates[t] = buffers.returns[t], options.critic_rate
    if options.time_critic and options.gae_lambda == 1:
        estimator.update_time_baseline(
            workspace.time_values, batch.lengths, targets, buffers.values
        )
    if not len(workspace.value_table):
        estimator.update_rms(workspace.return_rms, targets)
        return
    if options.time_critic:  # prevents a bias of V(s) toward the last timesteps
        estimator.divide_by_visit_counts(
            batch.observations, buffers.batch_counts[:, 0], critic_rates
        )
    estimator.update_value_table(workspace.value_table, batch.observations, targets, critic_rates)


@jitable
def evaluate_critic(
    backend: Backend,
    workspace: UpdateWorkspace,
    observations: Any,
    options: UpdateOptions,
    out: FloatArray,
) -> None:
    """Write V(s) to `out`: from the table or the network, or 0 if there is no critic."""
    if options.critic and not len(workspace.value_table):
        backend.write_values(observations, estimator.get_rms(workspace.return_rms), out)
    else:
        for t in range(len(out)):
            out[t] = workspace.value_table[observations[t]] if options.critic else 0.0
