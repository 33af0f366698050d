"""Reference policy losses, with each of `mistakes.LOSS_MISTAKES` as a switch."""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.optimize import approx_fprime

from gym_minegrid.mdp.model import Floats, Mask
from gym_minegrid.testing.estimator import select_variant
from gym_minegrid.testing.functions.adapter import standardise

LastAxis = Literal["sample", "dimension", "token"]

# (ratio - 1) / clip range: two values below the clip interval, two inside it and two above it.
RATIO_OFFSETS = [-2.2, -1.4, -0.6, 0.4, 1.3, 2.7]
COLUMN_COUNT = 5

type Aggregation = Callable[[Floats, Mask], Floats | float]  # (masked losses, mask) -> loss

SCALAR_AGGREGATIONS: dict[str, Aggregation] = {
    "token mean": lambda losses, mask: losses.sum() / mask.sum(),
    "sum": lambda losses, mask: losses.sum(),
    "sequence mean": lambda losses, mask: (losses.sum(1) / mask.sum(1).clip(min=1)).mean(),
    "sum divided by the batch size": lambda losses, mask: losses.sum() / len(losses),
}
ARRAY_AGGREGATIONS: dict[str, Aggregation] = {
    "none": lambda losses, mask: losses.squeeze(),
    "sum for each sequence": lambda losses, mask: losses.sum(1),
    "mean for each sequence": lambda losses, mask: losses.sum(1) / mask.sum(1).clip(min=1),
}


class LossBatch(NamedTuple):
    """Arrays are [row, column], or [row, 1] for a quantity that a whole row shares."""

    log_probs: Floats
    old_log_probs: Floats
    advantages: Floats
    mask: Mask
    clip_range: tuple[float, float]


class ReferenceLoss(NamedTuple):
    switches: Collection[str]
    pooling: str  # reduction of a row's log-probabilities before the ratio: "none", "sum" or "mean"
    ddof: int | None  # delta degrees of freedom of advantage standardisation; None disables it
    aggregation: str

    def __call__(self, batch: LossBatch) -> Floats:
        if self.ddof is not None:
            mask = batch.mask[:, : batch.advantages.shape[1]]
            batch = batch._replace(advantages=standardise(batch.advantages, self.ddof, mask))
        if self.pooling != "none":
            weights = np.ones_like(batch.log_probs) * batch.mask
            if self.pooling == "mean":
                weights /= weights.sum(1, keepdims=True).clip(min=1)
            batch = batch._replace(
                log_probs=(batch.log_probs * weights).sum(1, keepdims=True),
                old_log_probs=(batch.old_log_probs * weights).sum(1, keepdims=True),
            )
        losses = np.where(batch.mask, -compute_objective(batch, self.switches), 0)
        aggregate_losses = (SCALAR_AGGREGATIONS | ARRAY_AGGREGATIONS)[self.aggregation]
        return np.asarray(aggregate_losses(losses, batch.mask))

    def compute_gradient(self, batch: LossBatch) -> Floats:
        """Differentiate the summed loss by `log_probs`, with finite differences."""
        shape = batch.log_probs.shape

        def compute_total_loss(log_probs: Floats) -> float:
            return float(self(batch._replace(log_probs=log_probs.reshape(shape))).sum())

        return np.reshape(approx_fprime(batch.log_probs.ravel(), compute_total_loss, 1e-7), shape)


def compute_objective(batch: LossBatch, switches: Collection[str] = ()) -> Floats:
    """Return PPO's objective for each element, as code with these `switches` would compute it."""
    log_probs, old_log_probs, advantages, _, (clip_low, clip_high) = batch
    log_probs = select_variant(switches, log_probs, log_probs_broadcast=log_probs.T)
    old_log_probs = select_variant(switches, old_log_probs, old_log_probs_broadcast=old_log_probs.T)
    advantages = select_variant(switches, advantages, advantages_broadcast=advantages.T)
    log_ratio = log_probs - old_log_probs
    ratio = select_variant(
        switches,
        np.exp(log_ratio),
        ratio_inverted=np.exp(-log_ratio),
        ratio_without_exp=log_ratio,
        log_probs_divided=log_probs / np.minimum(old_log_probs, -1e-12),
        constant_ratio=np.ones_like(log_ratio),
    )
    clipped_ratio = ratio.clip(1 - clip_low, 1 + clip_high)
    unclipped_objective, clipped_objective = ratio * advantages, clipped_ratio * advantages
    objective = select_variant(
        switches,
        np.minimum(unclipped_objective, clipped_objective),
        no_ratio=log_probs * advantages,
        no_clipping=unclipped_objective,
        max_for_min=np.maximum(unclipped_objective, clipped_objective),
        clipped_term_only=clipped_objective,
        min_before_advantage=np.minimum(ratio, clipped_ratio) * advantages,
        mean_before_min=min(
            unclipped_objective, clipped_objective, key=lambda terms: (terms * batch.mask).sum()
        ),
    )
    return np.asarray(select_variant(switches, objective, negated_loss=-objective))


def make_batches(
    clip_range: tuple[float, float], last_axis: LastAxis, has_mask: bool, advantage_count: int
) -> list[LossBatch]:
    """Return batches whose rows' joint ratios cover `RATIO_OFFSETS` with both signs of advantage.

    :param advantage_count: the number of advantages per row
    """
    rng, batches, (clip_low, clip_high) = np.random.default_rng(0), [], clip_range
    row_count = 2 * len(RATIO_OFFSETS)
    shape = row_count, 1 if last_axis == "sample" else COLUMN_COUNT
    # Vary `advantage_skew`, so that an incorrect loss cannot match a single
    # surrogate value by coincidence.
    for advantage_skew in (0, 1, -1):
        ratio_offsets = np.repeat(RATIO_OFFSETS, 2)[:, None] * rng.uniform(0.9, 1.1, (row_count, 1))
        ratios = np.maximum(
            1 + ratio_offsets * np.where(ratio_offsets < 0, clip_low, clip_high), (1 - clip_low) / 2
        )
        advantages = np.resize([1.5, -1], (row_count, 1))
        advantages = advantages * rng.uniform(0.5, 2, (row_count, advantage_count))
        advantages *= 2.0 ** (advantage_skew * np.sign(ratio_offsets * advantages))
        mask = np.ones((row_count, COLUMN_COUNT if last_axis == "token" else 1), bool)
        if has_mask and last_axis == "token":
            mask = np.arange(COLUMN_COUNT) < rng.integers(1, COLUMN_COUNT + 1, (row_count, 1))
        elif has_mask:
            mask[rng.choice(row_count, 2 + advantage_skew, replace=False)] = False
        log_ratios = rng.uniform(-1.5, 1.5, shape) * max(clip_low, clip_high)
        is_pooled = mask if last_axis == "token" else np.ones(shape, bool)
        log_ratio_excess = (log_ratios * is_pooled).sum(1, keepdims=True) - np.log(ratios)
        log_ratios -= log_ratio_excess / is_pooled.sum(1, keepdims=True)
        old_log_probs = np.log(rng.uniform(0.05, 0.25, shape))
        log_probs = old_log_probs + log_ratios
        batches.append(LossBatch(log_probs, old_log_probs, advantages, mask, clip_range))
    return batches
