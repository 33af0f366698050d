"""Correct policy losses pass in their usual forms, and mistakes are identified."""

from functools import partial
from itertools import combinations
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from gym_minegrid.testing import check_policy_loss
from gym_minegrid.testing.functions.adapter import fit_scale
from gym_minegrid.testing.functions.loss_runner import CLIP_RANGE_LIMITS
from gym_minegrid.testing.functions.objective import compute_objective, make_batches
from gym_minegrid.testing.mistakes import LOSS_MISTAKES


def get_fault_kinds(function, **options):
    return [fault.kind for fault in check_policy_loss(function, **options).faults]


def compute_losses(ratio, advantages, low=0.2, high=None):
    clipped_ratio = ratio.clamp(1 - low, 1 + (high or low))
    return torch.maximum(-advantages * ratio, -advantages * clipped_ratio)


def compute_ppo_loss(
    logp, logp_old, adv, eps, reduce_losses=torch.mean, transform=lambda ratio: ratio
):
    return reduce_losses(compute_losses(transform((logp - logp_old).exp()), adv, eps))


@pytest.mark.parametrize(
    "function",
    [
        compute_ppo_loss,
        partial(compute_ppo_loss, reduce_losses=torch.sum),
        partial(compute_ppo_loss, reduce_losses=lambda losses: (losses[:, None], {"metric": 1})),
        lambda ratio, adv, eps, entropy: compute_losses(ratio, adv, eps).mean() - entropy / 99,
        lambda ratio, adv, eps, ent: compute_losses(ratio, adv, eps).mean() - ent.mean(),
        lambda ratio, adv, eps: compute_losses(ratio, (adv - adv.mean()) / adv.std(), eps).mean(),
        lambda ratio, adv, eps: -np.mean(np.minimum(ratio * adv, adv + eps * abs(adv))),
    ],
)
@pytest.mark.parametrize("clip_range", [None, *CLIP_RANGE_LIMITS])
def test_correct_losses_pass(function, clip_range):
    result = check_policy_loss(function, clip_range=clip_range)
    assert result
    assert result.implementation["Input"].endswith(" [sample]")


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda ratio, adv, eps: -compute_losses(ratio, adv, eps).mean(), "wrong sign"),
        (lambda ratio, adv, eps, ent: compute_losses(ratio, adv, eps).mean() + ent, "wrong sign"),
        (lambda ratio, adv, eps: -compute_losses(ratio, -adv, eps).mean(), "clipping"),
        (lambda ratio, adv, eps: -(ratio * adv).mean(), "clipping"),
        (lambda ratio, adv, eps: compute_losses(1 / ratio, adv, eps).mean(), "ratio"),
        (lambda logp, logp_old, adv, eps: -(logp * adv).mean(), "ratio"),
        (lambda ratio, adv, eps: compute_losses(ratio, adv[:, None], eps).mean(), "broadcast"),
        (partial(compute_ppo_loss, reduce_losses=torch.median), "unknown"),
    ],
)
@pytest.mark.parametrize("clip_range", [None, *CLIP_RANGE_LIMITS])
def test_mistakes_are_identified(function, kind, clip_range):
    last_axis = "sample" if kind == "broadcast" or clip_range else None
    assert get_fault_kinds(function, clip_range=clip_range, last_axis=last_axis) == [kind]


@pytest.mark.parametrize("bounds", [(0.8, None), (-0.2, 0.2), (1.2, 0.8)])
def test_invalid_clip_bounds_are_a_fault(bounds):
    def compute_loss(ratio, adv):
        return -torch.minimum(ratio * adv, ratio.clamp(*bounds) * adv).mean()

    assert check_policy_loss(compute_loss, last_axis="sample").faults


def test_an_entropy_term_with_no_effect_is_not_examined():
    def compute_loss(ratio, adv, entropy, weight=0.0):
        return compute_losses(ratio, adv).mean() + weight * entropy.mean()

    result = check_policy_loss(compute_loss)
    assert "the entropy term's sign" in result.not_examined
    assert get_fault_kinds(partial(compute_loss, weight=1e-5)) == ["wrong sign"]


def test_every_known_mistake_gives_a_distinct_loss():
    batches = make_batches((0.25, 0.25), "sample", False, 1)
    mistake_names = "", *LOSS_MISTAKES
    losses = np.array(
        [[compute_objective(batch, [name]).mean() for batch in batches] for name in mistake_names]
    )
    assert not any(
        fit_scale(first_losses, second_losses, 1e-3)
        for first_losses, second_losses in combinations(losses, 2)
    )


@pytest.mark.parametrize(
    ("transform", "expected_text"),
    [(torch.detach, "no gradient"), (lambda x: (x + x.detach()) / 2, "a wrong gradient")],
)
def test_a_correct_value_with_a_wrong_gradient_is_a_fault(transform, expected_text):
    (fault,) = check_policy_loss(partial(compute_ppo_loss, transform=transform)).faults
    assert expected_text in fault.summary
    assert fault.measured == pytest.approx(
        fault.expected / 2 * (expected_text != "no gradient"), rel=1e-4
    )


def test_jax_functions():
    def compute_loss(log_probs, old_log_probs, advantages, eps, transform=lambda ratio: ratio):
        ratio = transform(jnp.exp(log_probs - old_log_probs))
        return -jnp.minimum(ratio * advantages, ratio.clip(1 - eps, 1 + eps) * advantages).mean()

    result = check_policy_loss(jax.jit(compute_loss))
    assert result
    assert "its gradient" in result.examined
    compute_detached_loss = partial(compute_loss, transform=jax.lax.stop_gradient)
    assert get_fault_kinds(compute_detached_loss, last_axis="sample") == ["gradient"]


def test_action_dimensions_share_one_ratio():
    def compute_loss(log_probs, old_log_probs, advantages, clip_range, pool_log_ratios=torch.sum):
        ratio = pool_log_ratios(log_probs - old_log_probs, -1).exp()
        return compute_losses(ratio, advantages, clip_range).mean()

    result = check_policy_loss(compute_loss)
    assert result
    assert result.implementation["Input"] == "torch [sample, dimension]"
    compute_mean_pooled_loss = partial(compute_loss, pool_log_ratios=torch.mean)
    assert get_fault_kinds(compute_mean_pooled_loss, last_axis="dimension") == ["dimensions"]
    assert get_fault_kinds(compute_mean_pooled_loss) == ["dimensions"]
    compute_per_dimension_loss = partial(
        compute_ppo_loss, reduce_losses=lambda losses: losses.sum(-1).mean()
    )
    assert get_fault_kinds(compute_per_dimension_loss) == ["dimensions"]
    assert check_policy_loss(compute_per_dimension_loss, last_axis="token")
    assert get_fault_kinds(compute_ppo_loss, last_axis="dimension") == ["dimensions"]


def test_one_advantage_per_sequence():
    def compute_loss(ratio, advantages, clip_range):
        return compute_losses(ratio, advantages.unsqueeze(1), clip_range).mean()

    result = check_policy_loss(compute_loss)
    assert result
    assert result.implementation["Input"] == "torch [batch, token], an advantage per sequence"


@pytest.mark.parametrize(
    "function",
    [
        lambda ratio, adv: compute_losses(ratio, adv, 0.2, 0.28).mean(),
        lambda ratio, adv, clip_range: compute_losses(ratio, adv, *clip_range).mean(),
        lambda ratio, adv, eps_low, eps_high: compute_losses(ratio, adv, eps_low, eps_high).mean(),
        lambda ratio, adv, eps, epsilon_high: compute_losses(ratio, adv, eps, epsilon_high).mean(),
    ],
)
def test_asymmetric_clipping(function):
    result = check_policy_loss(function, clip_range=(0.2, 0.28))
    assert result
    assert result.implementation["Policy loss"] == "ratio clipped at 0.8 and 1.28"


def test_a_clip_range_that_differs_from_the_declared_one_is_a_fault():
    def compute_loss(ratio, adv):
        return compute_losses(ratio, adv, 0.2, 0.28).mean()

    assert "0.8 and 1.28" in check_policy_loss(compute_loss).implementation["Policy loss"]
    (fault,) = check_policy_loss(compute_loss, clip_range=0.2).faults
    assert "clipped at 0.8 and 1.28" in fault.evidence
    assert get_fault_kinds(lambda ratio, adv, eps, eps_high: compute_losses(ratio, adv, eps)) == [
        "clipping"
    ]


@pytest.mark.parametrize(
    ("function", "description"),
    [
        (lambda log_probs, returns: -(log_probs * returns).sum(), "REINFORCE"),
        (
            lambda logp, adv, eps=1e-8: -(logp * (adv - adv.mean()) / (adv.std() + eps)).mean(),
            "REINFORCE; advantages standardised",
        ),
        (lambda logp, adv, mask: -((logp * mask).sum(1) * adv).mean(), "REINFORCE"),
        (lambda ratio, adv: -(ratio * adv).mean(), "ratio with no clipping"),
    ],
)
def test_losses_with_no_clipping(function, description):
    result = check_policy_loss(function)
    assert result
    assert result.implementation["Policy loss"] == description


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda log_probs, returns: (log_probs * returns).sum(), "wrong sign"),
        (lambda log_probs, returns: -log_probs.mean() * returns.sum(), "broadcast"),
        (lambda log_probs, returns: -(log_probs.exp() * returns).sum(), "unknown"),
        (lambda ratio, adv: -(ratio.clamp(0.8, 1.2) * adv).mean(), "clipping"),
        (lambda ratio, adv: -compute_losses(ratio, -adv).mean(), "clipping"),
    ],
)
def test_mistakes_with_no_declared_clip_range(function, kind):
    assert get_fault_kinds(function) == [kind]


AGGREGATIONS = {
    "token mean": lambda losses, mask: (losses * mask).sum() / (mask.sum() + 1e-8),
    "sequence mean": lambda losses, mask: ((losses * mask).sum(-1) / mask.sum(-1)).mean(),
    "sum divided by the batch size": lambda losses, mask: (losses * mask).sum(-1).mean(),
    "sum divided by the constant 1024": lambda losses, mask: losses[mask].sum() / 1024,
    "none": lambda losses, mask: losses * mask,
}


def compute_verl_loss(
    old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token mean", config=None
):
    ratio = (log_prob - old_log_prob).clamp(-20, 20).exp()
    losses = compute_losses(ratio, advantages, config.clip_ratio_low, config.clip_ratio_high)
    losses = torch.where(advantages < 0, torch.minimum(losses, -3 * advantages), losses)
    return AGGREGATIONS[loss_agg_mode](losses, response_mask), {"clip_fraction": 0}


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_the_aggregation_is_identified(aggregation):
    config = SimpleNamespace(clip_ratio_low=0.2, clip_ratio_high=0.28)
    result = check_policy_loss(partial(compute_verl_loss, loss_agg_mode=aggregation, config=config))
    assert result
    assert result.implementation == {
        "Input": "torch [batch, token], an advantage per token",
        "Policy loss": "ratio clipped at 0.8 and 1.28",
        "Aggregation": aggregation,
    }
    assert "other values of loss_agg_mode, config" in result.not_examined


class OpenRLHFStyleLoss(torch.nn.Module):
    def __init__(self, aggregate_losses):
        super().__init__()
        self.aggregate_losses = aggregate_losses

    def forward(self, log_probs, old_log_probs, advantages, action_mask=None):
        losses = compute_losses((log_probs - old_log_probs).exp(), advantages)
        return losses.mean() if action_mask is None else self.aggregate_losses(losses, action_mask)


@pytest.mark.parametrize(
    ("aggregate_losses", "summary"),
    [
        (AGGREGATIONS["sequence mean"], None),
        (lambda losses, mask: losses.mean(), "masked entries affect"),
        (lambda losses, mask: losses.sum() / mask.sum(), "masked entries affect"),
        (lambda losses, mask: losses[~mask].mean(), "inverted"),
        (lambda losses, mask: (losses * (1 - mask)).mean(), "inverted"),
        (lambda losses, mask: (losses * mask.roll(1, -1)).mean(), "masked entries affect"),
    ],
)
def test_an_optional_mask_of_a_module_is_checked(aggregate_losses, summary):
    result = check_policy_loss(OpenRLHFStyleLoss(aggregate_losses))
    assert result.passed == (summary is None)
    assert all(fault.kind == "mask" and summary in fault.summary for fault in result.faults)


def test_standardisation_must_exclude_padding():
    def compute_loss(ratio, adv, mask, excludes_padding):
        selected_advantages = adv[mask] if excludes_padding else adv
        return compute_losses(
            ratio, (adv - selected_advantages.mean()) / selected_advantages.std()
        )[mask].mean()

    assert check_policy_loss(partial(compute_loss, excludes_padding=True))
    assert get_fault_kinds(partial(compute_loss, excludes_padding=False)) == ["mask"]


def test_a_format_that_broadcasts_is_not_reported_as_a_mask_fault():
    def compute_loss(ratio, adv, mask):
        return -AGGREGATIONS["token mean"](compute_losses(ratio, -adv[:, None]), mask)

    assert get_fault_kinds(compute_loss) == ["clipping"]


def test_a_ratio_to_the_detached_log_probs_is_reinforce():
    def compute_loss(logp, adv, mask, get_old_log_probs=torch.detach):
        return -AGGREGATIONS["sequence mean"](
            (logp - get_old_log_probs(logp)).exp() * adv[:, None], mask
        )

    assert check_policy_loss(compute_loss)
    assert get_fault_kinds(partial(compute_loss, get_old_log_probs=torch.clone)) == ["gradient"]


def test_trls_names_with_a_kl_term():
    def compute_loss(
        per_token_logps, old_per_token_logps, ref_per_token_logps, advantages, completion_mask, beta
    ):
        ratio = (per_token_logps - old_per_token_logps).exp()
        kl = per_token_logps - ref_per_token_logps
        losses = compute_losses(ratio, advantages.unsqueeze(1)) + beta * kl
        return AGGREGATIONS["sequence mean"](losses, completion_mask)

    result = check_policy_loss(compute_loss, clip_range=0.2)
    assert result
    assert result.not_examined == ("the KL term",)


@pytest.mark.parametrize(
    ("length_exponent", "expected_text"), [(0, "per sequence"), (1, "length-normalised")]
)
def test_sequence_level_ratios(length_exponent, expected_text):
    def compute_loss(logp, logp_old, adv, mask, eps):
        log_ratio = ((logp - logp_old) * mask).sum(1) / mask.sum(1) ** length_exponent
        return compute_losses(log_ratio.exp(), adv, eps).mean()

    result = check_policy_loss(compute_loss)
    assert result
    assert expected_text in result.implementation["Policy loss"]


def test_per_sample_mask_is_accepted():
    def compute_loss(logp, logp_old, adv, mask, eps):
        return compute_losses((logp - logp_old).sum(-1).exp(), adv, eps)[mask].mean()

    assert check_policy_loss(compute_loss)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda ratio, adv, eps: 1 / 0, {}, ValueError, "ZeroDivisionError"),
        (lambda ratio, adv, config: 0, {}, TypeError, "'config'.*functools.partial"),
        (lambda ratio, adv, eps_high: 0, {}, TypeError, r"clip_range=\(low, high\)"),
        (compute_ppo_loss, {"clip_range": 0}, ValueError, r"between 0\.01 and 0\.9"),
        (compute_ppo_loss, {"clip_range": (0.8, 1.28)}, ValueError, r"between 0\.01 and 0\.9"),
        (compute_ppo_loss, {"clip_range": (0.2,)}, ValueError, r"\(low, high\)"),
        (compute_ppo_loss, {"last_axis": "tokens"}, ValueError, "did you mean 'token'"),
    ],
)
def test_invalid_arguments(function, options, error, message):
    with pytest.raises(error, match=message):
        check_policy_loss(function, **options)
