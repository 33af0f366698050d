"""The catalogue of known mistakes, by name, that all checks share."""

from typing import Any, NamedTuple

from gym_minegrid.testing.result import Fault


class Mistake(NamedTuple):
    """The fields of a `Fault` that do not depend on a measurement."""

    kind: str
    summary: str
    fix: str

    def to_fault(self, evidence: str, **details: Any) -> Fault:
        """`details` are the keyword fields of `Fault`."""
        return Fault(self.kind, self.summary, evidence, self.fix, **details)


def _define_mistakes(kind: str, fix: str, **summaries: str) -> dict[str, Mistake]:
    return {name: Mistake(kind, summary, fix) for name, summary in summaries.items()}


_BOOTSTRAP_FIX = "after a truncation, use the value of the final observation as the next value."
_MASK_VALUE_FIX = "multiply the next value by (1 - terminated)."
_MASK_SUM_FIX = "multiply the running sum by 1 - (terminated or truncated)."
_GAE_FIX = "use δ = r + γ·V(next) - V and A = δ + γ·λ·A(next)."
_PPO_FIX = (
    "loss = -mean(min(ratio·A, clip(ratio)·A)) with ratio = exp(log_probs - old_log_probs), or "
    "-mean(log_probs·A) for REINFORCE."
)
_GROUP_FIX = "A = reward - the mean of its own group's rewards, optionally divided by (std + ε)."

# Each key is an option of `estimator.compute_advantages` that reproduces the mistake.
ADVANTAGE_MISTAKES = {
    **_define_mistakes(
        "time limit",
        f"{_BOOTSTRAP_FIX} If this is intended, or is done elsewhere, pass time_limit_is_end=True.",
        truncation_as_termination="truncation is treated as termination",
    ),
    **_define_mistakes(
        "time limit",
        _BOOTSTRAP_FIX,
        truncation_uses_current_value="a truncation bootstraps from the state before the step",
    ),
    **_define_mistakes(
        "reset observation",
        _BOOTSTRAP_FIX,
        truncation_uses_reset_value="a truncation bootstraps from the next episode",
    ),
    **_define_mistakes(
        "past the end",
        _MASK_VALUE_FIX,
        termination_uses_final_value="it bootstraps after a termination",
        truncation_overrides_termination="it bootstraps when terminated and truncated are both set",
    ),
    **_define_mistakes(
        "episode leak",
        f"{_MASK_VALUE_FIX} Also {_MASK_SUM_FIX}",
        termination_uses_reset_value="a termination bootstraps from the next episode",
        dones_ignored="it ignores episode boundaries",
    ),
    **_define_mistakes(
        "trace leak",
        _MASK_SUM_FIX,
        sum_crosses_truncation="the sum of advantages continues across a truncation",
        sum_crosses_episodes="the sum of advantages continues across every episode boundary",
    ),
    **_define_mistakes(
        "shifted flags",
        "mask step t with the flags that step t itself returned.",
        dones_late="it reads the done flags one step late",
        dones_early="it reads the done flags one step early",
    ),
    **_define_mistakes(
        "inverted flags", _MASK_VALUE_FIX, dones_inverted="it multiplies by done, not 1 - done"
    ),
    **_define_mistakes(
        "decay",
        _GAE_FIX,
        decay_without_gamma="the sum decays by λ in place of γλ",
        decay_without_lambda="the sum decays by γ in place of γλ",
        no_sum="it returns the TD errors δ without summing them",
        gamma_lambda_swapped="γ and λ are swapped",
    ),
    **_define_mistakes(
        "no discount", _GAE_FIX, delta_without_gamma="the next value is not discounted"
    ),
    **_define_mistakes(
        "forward", "iterate from the last step back.", forward_sum="it sums forward in time"
    ),
    **_define_mistakes(
        "reversed",
        "reverse the list after the loop.",
        reversed_output="its output is ordered from the last step to the first",
    ),
    **_define_mistakes(
        "rollout end",
        "bootstrap the last step from the value of the observation that follows it.",
        no_last_value="the end of the rollout is treated as a termination",
    ),
    **_define_mistakes(
        "shifted values", _GAE_FIX, current_value_as_next="it uses V in place of V(next)"
    ),
    **_define_mistakes("no baseline", _GAE_FIX, no_baseline="δ does not subtract V"),
    **_define_mistakes(
        "returns", "subtract the values.", returns_as_advantages="it gives returns, not advantages"
    ),
    **_define_mistakes(
        "wrong sign", _GAE_FIX, negated_advantages="the advantages have the wrong sign"
    ),
}

# Each key is an option of `functions.objective.compute_objective` that reproduces the mistake.
LOSS_MISTAKES = {
    **_define_mistakes(
        "wrong sign", _PPO_FIX, negated_loss="the loss is the objective, not its negative"
    ),
    **_define_mistakes(
        "clipping",
        _PPO_FIX,
        no_clipping="the ratio is never clipped",
        max_for_min="it takes the max of the clipped and unclipped objectives, not the min",
        clipped_term_only="it uses only the clipped term, so it clips on both sides for any A",
        min_before_advantage="it takes the min before multiplying by the advantage",
        mean_before_min="it averages each term before taking the min",
    ),
    **_define_mistakes(
        "ratio",
        _PPO_FIX,
        ratio_inverted="the ratio is old over new",
        ratio_without_exp="the ratio lacks its exp",
        log_probs_divided="it divides the log-probabilities instead of subtracting them",
        constant_ratio="the ratio is always 1",
        no_ratio="it is REINFORCE's loss, with no ratio",
    ),
    **_define_mistakes(
        "broadcast",
        "give all inputs the same shape: [N] and [N, 1] broadcast to [N, N].",
        advantages_broadcast="every ratio is multiplied by every advantage",
        log_probs_broadcast="log_probs of shape [N, 1] is broadcast against old_log_probs",
        old_log_probs_broadcast="old_log_probs of shape [N, 1] is broadcast against log_probs",
    ),
}

GROUP_MISTAKES = {
    name: Mistake(kind, summary, _GROUP_FIX)
    for name, kind, summary in [
        ("negated_group_advantages", "wrong sign", "the advantages have the wrong sign"),
        ("no_group_baseline", "no baseline", "it subtracts no baseline"),
        ("groups_ignored", "groups", "it uses the mean of the whole batch, not of each group"),
        ("wrong_group_axis", "groups", "it averages across groups, not within each"),
        ("wrong_baseline_divisor", "baseline", "the baseline's sum is divided by the wrong count"),
        ("variance_for_std", "scale", "it divides by the variance, not the standard deviation"),
        ("zero_std", "not finite", "it divides by 0 when a group's rewards are all equal"),
    ]
}

GRADIENT_MISTAKES = {
    name: Mistake(kind, summary, "weight ∇log π at step t by γ^t·(G_t - baseline), and sum over t.")
    for name, kind, summary in [
        ("negated_gradient", "wrong sign", "it returns the negative of the gradient"),
        ("undiscounted_returns", "no discount", "its returns are not discounted"),
        ("reward_as_return", "no credit", "it uses each step's reward in place of its return"),
        ("reversed_returns", "reversed", "its returns run from the last step to the first"),
        ("length_normalisation", "episode length", "it divides each episode by its own length"),
        ("log_probs_averaged", "averaged first", "it averages log-probabilities before weighting"),
        ("episode_standardisation", "standardised", "it standardises returns within each episode"),
        (
            "batch_mean_baseline",
            "batch mean",
            "it subtracts the mean over the batch's steps, a usual bias that large batches shrink",
        ),
        ("group_standardisation", "group std", "it divides by the std of the group's returns"),
        ("unknown_gradient", "biased", "its mean is not the exact gradient"),
    ]
}

MISTAKES = {
    **ADVANTAGE_MISTAKES,
    **LOSS_MISTAKES,
    **GROUP_MISTAKES,
    **GRADIENT_MISTAKES,
    "unknown_advantages": Mistake(
        "unknown",
        "its output does not match the reference",
        "δ = r + γ·V(next)·(1 - terminated) - V, where after a truncation V(next) is the final "
        "observation's value. Then, from the last step back, A = δ + γλ·A(next)·(1 - done).",
    ),
    "unknown_group_advantages": Mistake(
        "unknown",
        "its output is not that of GRPO or RLOO",
        f"{_GROUP_FIX} If it computes discounted returns, pass its discount as gamma=.",
    ),
    "unknown_loss": Mistake(
        "unknown", "it is not the loss of PPO or REINFORCE", f"{_PPO_FIX} Omit any value loss."
    ),
    "wrong_clip_range": Mistake(
        "clipping", "it uses another clip range", "clip the ratio at 1 - ε_low and 1 + ε_high."
    ),
    **_define_mistakes(
        "dimensions",
        "sum the log-probabilities over the action's dimensions, before the ratio. If the last "
        'axis indexes tokens, pass last_axis="token".',
        ratio_per_dimension="each action dimension has its own ratio, and is clipped separately",
        dimensions_averaged="it averages the log-probabilities over the action's dimensions",
    ),
    **_define_mistakes(
        "mask",
        "multiply each per-token term by the mask (1 for a real token, 0 for padding) before any "
        "sum, mean or recursion.",
        mask_leak="masked entries affect the result",
        mask_inverted="the mask is inverted: only masked entries affect the result",
        padding_in_statistics="the mean and std of the standardisation include masked tokens",
    ),
    **_define_mistakes(
        "wrong sign", "subtract ent_coef·entropy.", entropy_sign="the loss penalises entropy"
    ),
    **_define_mistakes(
        "returns",
        "returns = advantages + values, before the advantages are standardised.",
        wrong_value_target="the critic's target is not a return",
        standardised_value_target="its returns are computed from standardised advantages",
    ),
    **_define_mistakes(
        "gradient",
        "detach the old log-probabilities and the advantages, and nothing else.",
        no_gradient="the loss has the correct value, but no gradient",
        wrong_gradient="the loss has the correct value, but a wrong gradient",
    ),
}
