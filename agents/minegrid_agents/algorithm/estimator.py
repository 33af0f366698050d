"""The estimator's formulas: from complete episodes to a weight w_t for each step.

The policy gradient estimate is (1/N) Σ_episodes Σ_t w_t ∇log π(a_t|s_t). Arrays are [step] unless
stated, and results are written to `out`. Each function runs both as Python and compiled.
"""

import math
from typing import NamedTuple

from minegrid_agents.algorithm.episodes import Batch, FloatArray, IntArray
from minegrid_agents.jit import jitable

RMS_DECAY = 0.99  # decay factor per update of the running root mean squares
TIME_BASELINE_RATE = 0.07
TIME_BASELINE_DECAY = 0.05  # weight decay, so that V(s) absorbs the state-dependent part


class UpdateOptions(NamedTuple):
    """REINFORCE's parameters, in types that numba accepts.

    `reward_to_go` encodes `returns`, `leave_one_out`, `critic` and `time_critic` encode `baseline`,
    `log_barrier` encodes `bonus`, and `visit_decay` and `anneals` encode `ent_schedule`.
    """

    gamma: float
    gae_lambda: float
    reward_to_go: bool
    discount_gradient: bool
    leave_one_out: bool
    critic: bool
    time_critic: bool
    critic_rate: float
    scale_advantages: bool
    equal_states: bool
    epochs: int
    clip_range: float  # math.inf disables ratio clipping
    natural_gradient: bool
    log_barrier: bool
    visit_decay: bool
    anneals: bool
    novelty_coef: float
    learning_rate_decay: float
    max_grad_norm: float  # math.inf disables gradient clipping


@jitable
def compute_lambda_returns(
    batch: Batch,
    rewards: FloatArray,
    values: FloatArray,
    final_values: FloatArray,
    options: UpdateOptions,
    out: FloatArray,
) -> None:
    """Compute G_t = r_t + γ [λ G_{t+1} + (1 - λ) V(s_{t+1})], where `values` is V(s_t).

    λ = 1 gives the Monte Carlo return. For λ < 1, a truncated episode bootstraps from
    `final_values` [episode].

    Paper: Schulman et al. (2016), "High-dimensional continuous control using generalized advantage
    estimation", https://arxiv.org/abs/1506.02438
    """
    gae_lambda, stop_index = options.gae_lambda, 0
    for episode in range(len(batch.lengths)):
        start_index, stop_index = stop_index, stop_index + batch.lengths[episode]
        next_return = final_values[episode] if gae_lambda < 1 and batch.truncated[episode] else 0.0
        for t in range(stop_index - 1, start_index - 1, -1):
            out[t] = rewards[t] + options.gamma * next_return
            next_return = gae_lambda * out[t] + (1 - gae_lambda) * values[t]
        if not options.reward_to_go:
            for t in range(start_index, stop_index):
                out[t] = out[start_index]


@jitable
def compute_leave_one_out_baseline(returns: FloatArray, lengths: IntArray, out: FloatArray) -> None:
    """Compute, for each step, the mean G_0 of the batch's other episodes.

    Paper: Kool, van Hoof and Welling (2019), "Buy 4 REINFORCE samples, get a baseline for free!"
    """
    return_sum, start_index = 0.0, 0
    for episode in range(len(lengths)):
        return_sum += returns[start_index]
        start_index += lengths[episode]
    start_index = 0
    for episode in range(len(lengths)):
        for t in range(start_index, start_index + lengths[episode]):
            out[t] = (return_sum - returns[start_index]) / (len(lengths) - 1)
        start_index += lengths[episode]


@jitable
def compute_step_discounts(lengths: IntArray, options: UpdateOptions, out: FloatArray) -> None:
    """Compute γ^t if `discount_gradient` is set, else 1. The full return G_0 already includes γ^t.

    Paper: Nota and Thomas (2020), "Is the policy gradient a gradient?",
    https://arxiv.org/abs/1906.07073
    """
    gamma = options.gamma if options.discount_gradient and options.reward_to_go else 1.0
    start_index = 0
    for episode in range(len(lengths)):
        discount = 1.0
        for t in range(start_index, start_index + lengths[episode]):
            out[t] = discount
            discount *= gamma
        start_index += lengths[episode]


@jitable
def divide_by_visit_counts(
    observations: IntArray, visit_counts: FloatArray, factors: FloatArray
) -> None:
    """Divide `factors` in place by the batch's visit count of each step's observation.

    `visit_counts` [observation] is scratch space, zero on entry and exit.
    """
    for t in range(len(factors)):
        visit_counts[observations[t]] += 1
    for t in range(len(factors)):
        factors[t] /= visit_counts[observations[t]]
    for t in range(len(factors)):
        visit_counts[observations[t]] = 0


@jitable
def compute_importance_weight(advantage: float, ratio: float, clip_range: float) -> float:
    """Return ρ A, where ρ = π(a|s) / μ(a|s), or 0 once ρ passes 1 ± ε in the direction of A.

    This gives the gradient of PPO's objective, min(ρ A, clip(ρ, 1 - ε, 1 + ε) A).

    Paper: Schulman et al. (2017), "Proximal policy optimization algorithms",
    https://arxiv.org/abs/1707.06347
    """
    is_clipped = ratio - 1 > clip_range if advantage > 0 else 1 - ratio > clip_range
    return 0.0 if is_clipped else ratio * advantage


@jitable
def apply_natural_gradient(
    batch: Batch,
    discounts: FloatArray,
    visit_counts: FloatArray,
    weight_sums: FloatArray,
    weights: FloatArray,
) -> None:
    """Rescale `weights` in place so that a table of logits follows the natural gradient.

    Each logit then moves by its action's mean advantage, centred over the actions sampled in that
    state. `discounts` are the factors that `weights` include beside the advantage. `visit_counts`
    and `weight_sums` [observation, action] are scratch space, zero on entry and exit.

    Paper: Kakade (2001), "A natural policy gradient"
    """
    observations, actions, n_actions = batch.observations, batch.actions, visit_counts.shape[1]
    for t in range(len(weights)):
        visit_counts[observations[t], actions[t]] += discounts[t]
        weight_sums[observations[t], actions[t]] += weights[t]
    # Divide by the episode count, and by 2 if `n_actions` is 2: one parameter then
    # encodes the logit difference.
    scale = len(batch.lengths) * (2 if n_actions == 2 else 1)
    for t in range(len(weights)):
        s, a = observations[t], actions[t]
        mean_weight_sum = n_sampled = 0.0
        for action in range(n_actions):
            if visit_counts[s, action]:
                mean_weight_sum += weight_sums[s, action] / visit_counts[s, action]
                n_sampled += 1
        visit_count = visit_counts[s, a]
        if visit_count:  # γ^t can be 0
            weights[t] = (
                scale
                * (weight_sums[s, a] / visit_count - mean_weight_sum / n_sampled)
                * discounts[t]
                / visit_count
            )
    for t in range(len(weights)):
        visit_counts[observations[t], actions[t]] = weight_sums[observations[t], actions[t]] = 0


@jitable
def update_value_table(
    table: FloatArray, observations: IntArray, targets: FloatArray, step_sizes: FloatArray
) -> None:
    """Apply V(s_t) += rates[t] · (targets[t] - V(s_t)) to `table`, for each step in order."""
    for t in range(len(targets)):
        table[observations[t]] += step_sizes[t] * (targets[t] - table[observations[t]])


@jitable
def add_time_baseline(time_values: FloatArray, lengths: IntArray, baselines: FloatArray) -> None:
    """Add U(t) to `baselines` in place. Timesteps beyond `time_values` share its last entry.

    Near a time limit the return is smaller than the state alone predicts. U learns that offset.
    """
    start_index = 0
    for episode in range(len(lengths)):
        for t in range(lengths[episode]):
            baselines[start_index + t] += time_values[min(t, len(time_values) - 1)]
        start_index += lengths[episode]


@jitable
def update_time_baseline(
    time_values: FloatArray, lengths: IntArray, targets: FloatArray, values: FloatArray
) -> None:
    """Move U(t) toward G_t - V(s_t). `targets` holds G_t on entry, and G_t - U(t) on exit."""
    start_index = 0
    for episode in range(len(lengths)):
        for t in range(lengths[episode]):
            index = min(t, len(time_values) - 1)
            targets[start_index + t] -= time_values[index]
            error = targets[start_index + t] - values[start_index + t]
            weight_decay = TIME_BASELINE_DECAY * time_values[index]
            time_values[index] += TIME_BASELINE_RATE * (error - weight_decay)
        start_index += lengths[episode]


@jitable
def compute_explained_variance(values: FloatArray, returns: FloatArray) -> float:
    """Return 1 - Var[G - V] / Var[G], or NaN if the returns are constant, as SB3 does."""
    return_sum = return_squares = error_sum = error_squares = 0.0
    for t in range(len(returns)):
        # Subtract the first sample before accumulating, to avoid catastrophic cancellation.
        deviation = returns[t] - returns[0]
        error = deviation - (values[t] - values[0])
        return_sum, return_squares = return_sum + deviation, return_squares + deviation**2
        error_sum, error_squares = error_sum + error, error_squares + error**2
    variance = return_squares - return_sum**2 / len(returns)
    return 1 - (error_squares - error_sum**2 / len(returns)) / variance if variance else math.nan


@jitable
def update_rms(rms: FloatArray, samples: FloatArray) -> None:
    """Add `samples` to a running root mean square, stored as [sum of squares, count]."""
    sum_of_squares = RMS_DECAY * rms[0]
    for t in range(len(samples)):
        sum_of_squares += samples[t] * samples[t]
    rms[0], rms[1] = sum_of_squares, RMS_DECAY * rms[1] + len(samples)


@jitable
def get_rms(rms: FloatArray) -> float:
    """Return the running root mean square, or 0 before the first `update_rms`."""
    return math.sqrt(rms[0] / rms[1]) if rms[1] else 0.0
