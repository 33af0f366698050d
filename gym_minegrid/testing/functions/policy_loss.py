"""`check_policy_loss`: compare a policy loss and its gradient with reference implementations."""

from collections.abc import Callable
from itertools import product
from typing import Any, get_args

from gym_minegrid.testing.functions.adapter import (
    MASK_ALIASES,
    FunctionAdapter,
    get_imported_libraries,
    iter_outputs,
)
from gym_minegrid.testing.functions.loss_diagnosis import (
    CLIP_INPUTS,
    PASSED,
    VALUE_MATCHES,
    ClipRange,
    LossDiagnosis,
    diagnose_loss,
)
from gym_minegrid.testing.functions.loss_runner import CLIP_RANGE_LIMITS, LossRunner, iter_runners
from gym_minegrid.testing.functions.objective import LastAxis
from gym_minegrid.testing.mistakes import MISTAKES
from gym_minegrid.testing.result import CheckResult
from gym_minegrid.validation import validate_choice, validate_float

_CLIP_NAMES = "clip clip_range clip_coef clip_eps clip_epsilon clip_ratio clip_param epsilon eps"
LOSS_ALIASES = {
    "log_probs": "log_prob logp logps new_log_probs new_log_prob new_logp log_probs_new logp_new "
    "per_token_logps",
    "old_log_probs": "old_log_prob old_logp old_logps log_probs_old log_prob_old logp_old "
    "old_per_token_logps",
    "ratio": "ratios",
    "advantages": "advantage adv advs returns weights",
    "mask": f"masks {MASK_ALIASES}",
    "entropy": "entropies ent",
    "ent_coef": "entropy_coef entropy_coeff entropy_weight",
    "clip_range": f"{_CLIP_NAMES} eps_clip",
    "clip_low": " ".join(f"{name}_low" for name in _CLIP_NAMES.split()),
    "clip_high": " ".join(f"{name}_high" for name in _CLIP_NAMES.split()),
    "ref_log_probs": "ref_log_prob ref_logp ref_logps ref_per_token_logps",
    "kl_coef": "beta",
}


def check_policy_loss(
    function: Callable[..., Any],
    *,
    clip_range: float | tuple[float, float] | None = None,
    last_axis: LastAxis | None = None,
) -> CheckResult:
    """Compare a policy loss with exact values, and identify the cause of a mismatch.

    The loss is PPO's (Schulman et al., 2017, https://arxiv.org/abs/1707.06347), with or without
    clipping, or REINFORCE's if the function takes no old log-probabilities.

    :param function: returns the loss to minimise, aggregated or not. It receives what its
        parameters name: `log_probs` and `old_log_probs` (or `ratio`), `advantages`, `mask`,
        `clip_range` and others that the manual lists. In torch or JAX, its gradient is checked too
    :param clip_range: the ε that it should use, or (ε_low, ε_high), each from 0.01 to 0.9. By
        default, a range that is built into the function is measured and reported
    :param last_axis: what the last axis of `log_probs` indexes: "sample", "dimension" (of an
        action) or "token". By default it is inferred and reported
    :return: a `CheckResult`, which is true only if the check passed
    """
    adapter = FunctionAdapter(function, LOSS_ALIASES)
    adapter.require_input("log_probs", "ratio")
    adapter.require_input("advantages")
    # `eps` is a clip range only with a ratio, and `beta` a KL coefficient only with ref_log_probs.
    excluded_inputs = [] if adapter.has_input("old_log_probs", "ratio") else [*CLIP_INPUTS]
    excluded_inputs += [] if adapter.has_input("ref_log_probs") else ["kl_coef"]
    adapter.bind_inputs(name for name in LOSS_ALIASES if name not in excluded_inputs)
    declared_range = _resolve_clip_range(adapter, clip_range)

    axes: list[LastAxis] = list(get_args(LastAxis))
    if last_axis is not None:
        validate_choice("last_axis", last_axis, axes)
        axes = [last_axis]
    elif any("token" in name for name in adapter.bindings):
        axes = ["token"]
    # Call a masked loss with [sample] inputs only if it rejects [batch, token] inputs.
    axis_groups = [axes[-1:], axes[:-1]] if adapter.has_input("mask") else [axes]
    diagnoses: dict[LossRunner, LossDiagnosis] = {}
    runners = (
        runner
        for library, axis_group in product([*get_imported_libraries(), "numpy"], axis_groups)
        if not diagnoses
        for runner in iter_runners(adapter, library, axis_group)
        if runner.last_axis == "dimension"
        or all(previous_diagnosis.faults for previous_diagnosis in diagnoses.values())
    )
    for runner, diagnosis in iter_outputs(
        runners, lambda runner: diagnose_loss(runner, declared_range)
    ):
        diagnoses[runner] = diagnosis
    runner = min(diagnoses, key=lambda runner: diagnoses[runner].rank)
    rank, faults, implementation = diagnoses[runner]

    has_entropy, has_mask = adapter.has_input("entropy"), adapter.has_input("mask")
    entropy_effect = runner.measure_entropy_effect() if has_entropy else 0
    if entropy_effect > 0:
        evidence = f"an entropy of 1 in place of 0 increases the loss by {entropy_effect:.3g}."
        faults.append(MISTAKES["entropy_sign"].to_fault(evidence))
    is_examined = {
        "the loss": True,
        "its gradient": runner.library != "numpy" and rank in (PASSED, VALUE_MATCHES),
        **({"that masked entries have no effect": True} if has_mask else {}),
        **({"the entropy term's sign": abs(entropy_effect) > 0} if has_entropy else {}),
        **({"the entropy term's mask": False} if has_entropy and has_mask else {}),
        **({"the KL term": False} if adapter.has_input("ref_log_probs") else {}),
    }
    if adapter.has_input("old_log_probs", "ratio") and not declared_range:
        is_examined["whether that clipping is intended (pass clip_range=)"] = False
    if last_axis is None and len(axes) > 1:
        is_examined["other input shapes (pass last_axis=)"] = False
    return adapter.make_result(
        faults,
        {"Input": str(runner)} | implementation,
        [name for name, value in is_examined.items() if value],
        [name for name, value in is_examined.items() if not value],
    )


def _resolve_clip_range(adapter: FunctionAdapter, declared_range: Any) -> ClipRange | None:
    """Return the range to check with, or None if it must be measured."""
    if declared_range is None:
        if adapter.has_input("clip_range", "clip_low"):
            return 0.25, 0.35 if adapter.has_input("clip_high") else 0.25
        if not adapter.has_input("clip_high"):
            return None
        raise TypeError("the function takes only an upper clip range: pass clip_range=(low, high)")
    bounds = (
        declared_range
        if isinstance(declared_range, tuple | list)
        else (declared_range, declared_range)
    )
    if len(bounds) != 2:
        raise ValueError(f"clip_range must be a number or (low, high), not {declared_range!r}")
    clip_low, clip_high = (
        validate_float("clip_range", bound, *CLIP_RANGE_LIMITS) for bound in bounds
    )
    return clip_low, clip_high
