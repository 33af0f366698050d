"""Exploration that decays with the agent's visit counts, and not with the training budget."""

import math

from minegrid_agents.algorithm.episodes import Batch, FloatArray
from minegrid_agents.jit import jitable


@jitable
def add_novelty_bonus(
    batch: Batch, visit_counts: FloatArray, bonus_scale: float, rewards: FloatArray
) -> None:
    """Count the batch's visits, and add bonus_scale / (1 + n(s_{t+1})) to `rewards` in place.

    n counts earlier visits. An episode's last step has no bonus, so a rare termination is not
    rewarded.

    Paper: Strehl and Littman (2008), "An analysis of model-based interval estimation for Markov
    decision processes"
    """
    stop_index = 0
    for episode in range(len(batch.lengths)):
        start_index, stop_index = stop_index, stop_index + batch.lengths[episode]
        for t in range(start_index, stop_index):
            visit_counts[batch.observations[t]] += 1
            if t + 1 < stop_index:
                rewards[t] += bonus_scale / (1 + visit_counts[batch.observations[t + 1]])


@jitable
def compute_visit_decay(batch: Batch, visit_counts: FloatArray, n_updates: float) -> float:
    """Return the geometric mean of 1 / √(1 + n(s_t)) over the batch.

    Where observations cannot be counted, `visit_counts` is empty and n is `n_updates`.
    """
    log_count_sum, n_steps = 0.0, len(batch.rewards)
    for t in range(n_steps):
        visit_count = visit_counts[batch.observations[t]] if len(visit_counts) else n_updates
        log_count_sum += math.log1p(visit_count)
    return math.exp(-0.5 * log_count_sum / n_steps)


@jitable
def compute_annealed_value(initial_value: float, progress_remaining: float) -> float:
    """Decay linearly from `initial_value` to 0 over the first 80% of training."""
    remaining_fraction = (progress_remaining - 0.2) / 0.8
    return initial_value * remaining_fraction if remaining_fraction > 0 else 0.0
