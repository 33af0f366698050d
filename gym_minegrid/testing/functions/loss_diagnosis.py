"""Identifies the reference loss, or the known mistake, that reproduces a policy loss."""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.functions.adapter import fit_scale, is_close
from gym_minegrid.testing.functions.loss_runner import DEFAULT_CLIP_RANGE, LossRunner
from gym_minegrid.testing.functions.objective import (
    ARRAY_AGGREGATIONS,
    SCALAR_AGGREGATIONS,
    LastAxis,
    LossBatch,
    ReferenceLoss,
)
from gym_minegrid.testing.mistakes import LOSS_MISTAKES, MISTAKES
from gym_minegrid.testing.result import Fault

CLIP_INPUTS = "clip_range", "clip_low", "clip_high"
POOLING_DESCRIPTIONS = {"sum": "one ratio per sequence", "mean": "length-normalised sequence ratio"}

type ClipRange = tuple[float, float]


class LossDiagnosis(NamedTuple):
    """The findings for one input format. The format with the lowest `rank` is reported."""

    rank: int
    faults: list[Fault]
    implementation: dict[str, str]


# DEFINITE_MISTAKE ranks above PASSED, since it confirms the function's input format.
DEFINITE_MISTAKE, PASSED, VALUE_MATCHES, KNOWN_MISTAKE, POSSIBLE_MISTAKE, UNKNOWN_MISTAKE = range(6)


def diagnose_loss(runner: LossRunner, clip_range: ClipRange | None) -> LossDiagnosis:
    switches, batches = [], runner.make_batches(clip_range or DEFAULT_CLIP_RANGE)
    if clip_range is None:
        if not runner.adapter.has_input("old_log_probs", "ratio"):
            switches = ["no_ratio"]
        elif measured_range := runner.measure_clip_range(batches[0]):
            batches = runner.make_batches(measured_range)
        else:
            switches = ["no_clipping"]
    losses = np.array([runner.compute_loss(batch) for batch in batches])
    gradient, poolings = runner.compute_gradient(batches[0]), _get_poolings(runner, switches)
    if mask_faults := _check_mask(runner, batches[0], losses[0]):
        # Retry with an all-ones mask: a wrong input format still mismatches,
        # whereas a mask fault does not.
        unmasked_batches = [batch._replace(mask=np.ones_like(batch.mask)) for batch in batches]
        losses = np.array([runner.compute_loss(batch) for batch in unmasked_batches])
        is_format_correct = (
            _match_reference(unmasked_batches, losses, switches, poolings)[0] is not None
        )
        rank = DEFINITE_MISTAKE if is_format_correct else POSSIBLE_MISTAKE
        return LossDiagnosis(rank, mask_faults, {})

    reference_loss, scale = _match_reference(batches, losses, switches, poolings)
    if reference_loss is None and "no_ratio" in switches and gradient is not None:
        # exp(log_probs - log_probs.detach()) has the value 1 and REINFORCE's gradient.
        reference_loss, scale = _match_reference(batches, losses, ["constant_ratio"], poolings)
        reference_loss = reference_loss and reference_loss._replace(switches=switches)
    if reference_loss is None:
        rank, fault = _find_mistake(runner, switches, batches, losses)
        return LossDiagnosis(rank, [fault], {})
    faults = []
    if gradient is not None:
        faults = _check_gradient(gradient, scale * reference_loss.compute_gradient(batches[0]))
    description = _describe_loss(reference_loss, scale, runner.last_axis, batches[0].clip_range)
    return LossDiagnosis(VALUE_MATCHES if faults else PASSED, faults, description)


def _get_poolings(runner: LossRunner, switches: list[str]) -> list[str]:
    """Return the valid pooling modes for a row's log-probabilities."""
    if (
        runner.last_axis == "token"
        and runner.adapter.has_input("mask")
        and "no_ratio" not in switches
    ):
        return ["none", "sum", "mean"]
    return ["sum" if runner.last_axis == "dimension" else "none"]


def _match_reference(
    batches: list[LossBatch], losses: Floats, switches: list[str], poolings: list[str]
) -> tuple[ReferenceLoss | None, float]:
    """Return a reference that equals `losses` up to a positive scale, preferring a scale of 1."""
    best_match: tuple[ReferenceLoss | None, float] = None, 0
    aggregations = SCALAR_AGGREGATIONS if losses.ndim == 1 else ARRAY_AGGREGATIONS
    for reference_fields in product(poolings, [None, 0, 1], aggregations):
        reference_loss = ReferenceLoss(switches, *reference_fields)
        scale = fit_scale(losses, np.array([reference_loss(batch) for batch in batches]))
        if math.isclose(scale, 1, rel_tol=1e-3):
            return reference_loss, scale
        if scale and (best_match[0] is None or reference_loss.aggregation == "sum"):
            best_match = reference_loss, scale
    return best_match


def _find_mistake(
    runner: LossRunner, switches: list[str], batches: list[LossBatch], losses: Floats
) -> tuple[int, Fault]:
    poolings, clip_range = _get_poolings(runner, switches), batches[0].clip_range
    candidates = [
        (name, [*switches, name], poolings, clip_range)
        for name, mistake in LOSS_MISTAKES.items()
        if mistake.kind != "broadcast" or runner.last_axis == "sample"
    ]
    if runner.last_axis == "dimension":
        candidates.append(("ratio_per_dimension", switches, ["none"], clip_range))
        candidates.append(("dimensions_averaged", switches, ["mean"], clip_range))
    if "no_ratio" not in switches:
        if measured_range := runner.measure_clip_range(batches[0]):
            candidates.append(("wrong_clip_range", [], poolings, measured_range))
        if not runner.adapter.has_input(*CLIP_INPUTS):  # a mistake may distort `measured_range`
            clipping_mistakes = [
                name for name in LOSS_MISTAKES if LOSS_MISTAKES[name].kind != "broadcast"
            ]
            candidates += [
                (name, [name], poolings, DEFAULT_CLIP_RANGE) for name in clipping_mistakes
            ]

    expected_loss = ReferenceLoss(switches, poolings[0], None, "token mean")(batches[0])
    fault_fields = {"expected": float(expected_loss), "measured": float(losses[0].mean())}
    mean_losses = losses.reshape(len(batches), -1).mean(axis=1)  # broadcasting may alter the shape
    for name, mistake_switches, mistake_poolings, (clip_low, clip_high) in candidates:
        candidate_batches = [batch._replace(clip_range=(clip_low, clip_high)) for batch in batches]
        reference_loss, scale = _match_reference(
            candidate_batches, mean_losses, mistake_switches, mistake_poolings
        )
        if reference_loss is None or (
            name == "wrong_clip_range" and (clip_low, clip_high) == clip_range
        ):
            continue
        mistake_description = "that mistake"
        if name == "wrong_clip_range":
            mistake_description = f"a ratio clipped at {1 - clip_low:g} and {1 + clip_high:g}"
        evidence = (
            f"{mistake_description} reproduces its loss on {len(batches)} batches. For the first:"
        )
        # An explicit sum over the last axis would be redundant for [sample] inputs.
        sums_last_axis = losses.ndim == 1 and math.isclose(scale, 1, rel_tol=1e-3)
        sums_last_axis &= (
            name == "ratio_per_dimension" and reference_loss.aggregation == "token mean"
        )
        rank = DEFINITE_MISTAKE if sums_last_axis else KNOWN_MISTAKE
        return rank, MISTAKES[name].to_fault(evidence, **fault_fields)
    evidence = "no known mistake reproduces its loss. For one batch:"
    return UNKNOWN_MISTAKE, MISTAKES["unknown_loss"].to_fault(evidence, **fault_fields)


def _check_mask(runner: LossRunner, batch: LossBatch, loss: Floats) -> list[Fault]:
    """Perturb every input at the masked entries, which must leave the loss unchanged."""

    def perturb_entries(entry_mask: Any) -> Floats:
        selected_advantages = entry_mask[:, : batch.advantages.shape[1]]
        if batch.advantages.shape[1] < entry_mask.shape[1]:
            selected_advantages = entry_mask.all(axis=1, keepdims=True)
        perturbed_batch = batch._replace(
            log_probs=batch.log_probs - 0.7 * entry_mask,
            old_log_probs=batch.old_log_probs - 0.2 * entry_mask,
            advantages=batch.advantages + 3 * selected_advantages,
        )
        return runner.compute_loss(perturbed_batch)

    if batch.mask.all() or is_close(perturbed_loss := perturb_entries(~batch.mask), loss):
        return []
    name = "mask_inverted" if is_close(perturb_entries(batch.mask), loss) else "mask_leak"
    fault_fields = {"expected": float(loss.mean()), "measured": float(perturbed_loss.mean())}
    return [MISTAKES[name].to_fault("the loss after only masked entries changed.", **fault_fields)]


def _check_gradient(actual: Floats, expected: Floats) -> list[Fault]:
    if is_close(actual, expected):
        return []
    max_error_index = int(np.nan_to_num(abs(actual - expected), nan=np.inf).argmax())
    mistake = MISTAKES["wrong_gradient" if actual.any() else "no_gradient"]
    evidence = f"the derivative by entry {max_error_index} of the flattened log_probs."
    return [
        mistake.to_fault(
            evidence, expected=expected.item(max_error_index), measured=actual.item(max_error_index)
        )
    ]


def _describe_loss(
    reference_loss: ReferenceLoss, scale: float, last_axis: LastAxis, clip_range: ClipRange
) -> dict[str, str]:
    description_parts = [f"ratio clipped at {1 - clip_range[0]:g} and {1 + clip_range[1]:g}"]
    if reference_loss.switches:
        description_parts = [
            "REINFORCE" if "no_ratio" in reference_loss.switches else "ratio with no clipping"
        ]
    if last_axis == "token" and reference_loss.pooling != "none":
        description_parts.append(POOLING_DESCRIPTIONS[reference_loss.pooling])
    if reference_loss.ddof is not None:
        description_parts.append("advantages standardised")
    aggregation = reference_loss.aggregation
    if last_axis != "token":
        aggregation = aggregation.replace("token mean", "mean")
    if not math.isclose(scale, 1, rel_tol=1e-3):
        is_sum = aggregation == "sum"
        aggregation += f" divided by the constant {1 / scale:.4g}" if is_sum else f" × {scale:.4g}"
    return {"Policy loss": "; ".join(description_parts), "Aggregation": aggregation}
