"""Recover each step's weight w from the gradient of -w·log π(a), and check the sampling."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from gym_minegrid.testing.trainer.injected.envs import ACTION_COUNT, ACTION_NVEC, ACTION_SIZE
from gym_minegrid.testing.trainer.trace.data import Array, GradientRows, Trace, UnexplainedError
from gym_minegrid.testing.trainer.trace.findings import TraceFindings

MAX_DIRECTION_ERROR = 2e-3
MAX_Z_SCORE = 5.5
NOT_POLICY_GRADIENT = "the gradient at its policy head is not that of a log-probability"


@dataclass
class PolicyWeights:
    """Arrays are over `rows`."""

    rows: GradientRows
    weight: Array
    is_on_policy: Array  # whether the current policy parameters are those that sampled the action
    ratio: Array  # π(a) / π_old(a); NaN if unknown
    probability: Array | None = None
    has_kl_penalty: bool = False
    entropy_weight: float | None = None  # entropy coefficient, in the units of `weight`


def recover_weights(trace: Trace, action_type: str, findings: TraceFindings) -> PolicyWeights:
    has_log_probs = bool(trace.get_gradients("log_prob"))
    gradient_rows = trace.get_gradient_rows("log_prob" if has_log_probs else "policy")
    head_records = [record for record in trace.get_outputs("policy") if record["gradients"]]
    if gradient_rows is None or not head_records:
        raise UnexplainedError("no gradient reached a Linear layer with one output per action")
    old_outputs, policy_versions = trace.get_rollout_outputs(
        "policy", head_records[0]["values"].shape[1]
    )
    if (policy_versions[gradient_rows.step_index[gradient_rows.step_index >= 0]] < 0).mean() > 0.1:
        raise UnexplainedError("its actions do not come from a forward pass in this process")
    gradient_rows = gradient_rows[
        (gradient_rows.step_index < 0) | (policy_versions[gradient_rows.step_index] >= 0)
    ]
    is_on_policy = (gradient_rows.step_index >= 0) & (
        gradient_rows.version == policy_versions[gradient_rows.step_index]
    )
    if not is_on_policy.any():
        raise UnexplainedError("it trains only on data from earlier policies")
    if action_type != "box":
        component_sizes = ACTION_NVEC if action_type == "multidiscrete" else (ACTION_COUNT,)
        weights = _recover_categorical(
            trace, gradient_rows, old_outputs, is_on_policy, component_sizes, findings
        )
    elif has_log_probs:
        weights = _recover_from_log_probs(trace, gradient_rows, is_on_policy, findings)
    else:
        weights = _recover_gaussian(trace, gradient_rows, is_on_policy, findings)
    differences = trace.compare_policy_outputs()
    if len(differences) and (difference := np.quantile(differences, 0.9)) > 0.01:
        evidence = "the change in the policy head's output for one observation, with equal weights."
        findings.add_fault("policy_mismatch", evidence, difference, 0, "policy")
    is_final = gradient_rows.step_index < 0
    threshold = 1e-3 * np.abs(weights.weight).mean()
    if (final_count := int(np.sum(np.abs(weights.weight[is_final]) > threshold))) > 0:
        evidence = "the number of final observations with a policy gradient."
        findings.add_fault("final_observation_trained", evidence, final_count, 0, "rollout")
    findings.examined.add("sampling")
    return weights


def _compute_log_policy(logits: Array, mask: Array, component_sizes: tuple[int, ...]) -> Array:
    component_logits = np.split(
        np.where(mask, logits, -1e4), np.cumsum(component_sizes)[:-1], axis=1
    )
    return np.hstack([log_softmax(logits_slice, axis=1) for logits_slice in component_logits])


def _solve_least_squares(gradient: Array, *directions: Array) -> tuple[Array, Array]:
    """Each row's least-squares coefficients [row, direction], and its relative error."""
    design_matrix = np.stack(directions, axis=-1)
    gram_matrix = design_matrix.mT @ design_matrix + 1e-13 * np.eye(len(directions))
    coefficients = np.linalg.solve(gram_matrix, design_matrix.mT @ gradient[..., None])
    errors = np.linalg.norm((design_matrix @ coefficients)[..., 0] - gradient, axis=1)
    norms = np.linalg.norm(gradient, axis=1)
    return coefficients[..., 0], errors / (norms + 1e-3 * norms.mean() + 1e-30)


def _recover_categorical(
    trace: Trace,
    rows: GradientRows,
    old_logits: Array,
    is_on_policy: Array,
    component_sizes: tuple[int, ...],
    findings: TraceFindings,
) -> PolicyWeights:
    """A row's gradient is w·(π - onehot(a)), plus the gradients of entropy and of a KL penalty."""
    if rows.output.shape[1] != ACTION_COUNT:
        raise UnexplainedError(NOT_POLICY_GRADIENT)
    if np.abs(rows.gradient[is_on_policy]).max() < 1e-8:
        findings.add_fault("zero_gradient", "the gradient at the logits is 0 for every step.")
        raise UnexplainedError("its policy gradient is zero")
    offsets, identity = np.cumsum((0, *component_sizes[:-1])), np.eye(ACTION_COUNT)
    action_one_hot = identity[
        trace.action[:, : len(component_sizes)].astype(int) % component_sizes + offsets
    ].sum(1)
    same_component = np.equal.outer(
        *[np.repeat(np.arange(len(component_sizes)), component_sizes)] * 2
    )
    steps, on_policy_rows = np.maximum(rows.step_index, 0), np.flatnonzero(is_on_policy)[:1000]
    trained_steps = np.unique(steps[is_on_policy])
    is_rollout_masked = not action_one_hot[trained_steps][~trace.mask[trained_steps]].any()
    masked_gradients = rows.gradient[on_policy_rows][~trace.mask[steps[on_policy_rows]]]
    is_update_masked = np.abs(masked_gradients).mean() < 1e-4 * np.abs(rows.gradient).mean()
    mask = trace.mask[steps] | (not is_update_masked)
    mask[rows.step_index < 0] = (
        rows.gradient[rows.step_index < 0] != 0 if is_update_masked else True
    )

    def project_rows(
        row_indices: Array, onehot: Array, temperature: float = 1
    ) -> tuple[Array, Array]:
        logits, valid_mask = rows.output[row_indices].astype(float) / temperature, mask[row_indices]
        log_policy = _compute_log_policy(logits, valid_mask, component_sizes)
        policy = np.exp(log_policy)
        directions = [policy - onehot]
        directions.append(policy * (log_policy - policy * log_policy @ same_component))
        if not is_on_policy[row_indices].all():
            previous_log_policy = _compute_log_policy(
                old_logits[steps[row_indices]] / temperature, valid_mask, component_sizes
            )
            directions.append(
                (policy - np.exp(previous_log_policy)) * ~is_on_policy[row_indices, None]
            )
        return _solve_least_squares(rows.gradient[row_indices] * temperature, *directions)

    def project_any_action(row_indices: Array) -> tuple[Array, Array]:
        candidate_actions = itertools.product(*map(range, component_sizes))
        fits = [
            project_rows(row_indices, identity[offsets + element].sum(0))
            for element in candidate_actions
        ]
        coefficients, errors = map(np.array, zip(*fits, strict=True))
        return coefficients[errors.argmin(0), np.arange(len(row_indices))], errors.min(0)

    def compute_error(temperature: float) -> float:
        return float(
            project_rows(on_policy_rows, action_one_hot[steps[on_policy_rows]], temperature)[
                1
            ].mean()
        )

    temperature = 1.0
    if compute_error(temperature) > MAX_DIRECTION_ERROR:
        if project_any_action(on_policy_rows)[1].mean() < MAX_DIRECTION_ERROR:
            fault_fraction = np.mean(
                project_rows(on_policy_rows, action_one_hot[steps[on_policy_rows]])[1] > 0.01
            )
            evidence = "the fraction of steps whose gradient is not that of the action taken."
            findings.add_fault("wrong_action", evidence, fault_fraction, 0, "rollout")
            raise UnexplainedError("its actions and observations do not correspond")
        temperature = minimize_scalar(compute_error, bounds=(0.1, 10)).x
        if compute_error(temperature) > MAX_DIRECTION_ERROR:
            _diagnose_distribution(
                rows[on_policy_rows], action_one_hot[steps[on_policy_rows]], findings
            )
            raise UnexplainedError(NOT_POLICY_GRADIENT)
    coefficients, errors = project_rows(np.arange(len(rows)), action_one_hot[steps], temperature)
    if len(final_rows := np.flatnonzero(rows.step_index < 0)):
        coefficients[final_rows, 0] = project_any_action(final_rows)[0][:, 0]
    if errors[rows.step_index >= 0].mean() > 10 * MAX_DIRECTION_ERROR:
        findings.unexplained.append(f"after the policy changes, {NOT_POLICY_GRADIENT}")

    old_mask = trace.mask | (not is_rollout_masked)
    old_log_policy = _compute_log_policy(
        np.nan_to_num(old_logits) / temperature, old_mask, component_sizes
    )
    if is_rollout_masked != is_update_masked and len(trained_steps) > 100:
        evidence = f"masked actions are {'not ' * is_rollout_masked}taken, but get "
        evidence += f"{'no' if is_update_masked else 'a'} gradient."
        findings.add_fault("mask_mismatch", evidence, location="policy")
    else:
        _check_categorical_sampling(
            old_log_policy[trained_steps], action_one_hot[trained_steps], same_component, findings
        )
    log_probs = (
        _compute_log_policy(rows.output / temperature, mask, component_sizes)
        * action_one_hot[steps]
    ).sum(1)
    ratio = np.exp(log_probs - (old_log_policy * action_one_hot).sum(1)[steps])
    is_active = is_on_policy & rows.gradient.any(1)
    entropy_weight = float(np.median(coefficients[is_active, 1]))
    penalties = np.abs(coefficients[~is_on_policy & (rows.step_index >= 0), 2:])
    has_kl = bool(
        penalties.size and np.median(penalties) > 1e-3 * np.abs(coefficients[:, 0]).mean()
    )
    return PolicyWeights(
        rows, coefficients[:, 0], is_on_policy, ratio, np.exp(log_probs), has_kl, entropy_weight
    )


def _diagnose_distribution(
    rows: GradientRows, action_one_hot: Array, findings: TraceFindings
) -> None:
    inner_softmax = softmax(rows.output.astype(float), axis=1)
    outer_softmax = softmax(inner_softmax, axis=1)
    directions = (
        outer_softmax - action_one_hot,
        outer_softmax
        * (np.log(outer_softmax) - (outer_softmax * np.log(outer_softmax)).sum(1)[:, None]),
    )
    chained_gradients = [
        inner_softmax * (element - (inner_softmax * element).sum(1)[:, None])
        for element in directions
    ]
    if _solve_least_squares(rows.gradient, *chained_gradients)[1].mean() < MAX_DIRECTION_ERROR:
        evidence = "the gradient at the logits is that of log softmax(softmax(logits))."
        findings.add_fault("double_softmax", evidence, location="policy")


def _check_categorical_sampling(
    log_policy: Array, action_one_hot: Array, same_component: Array, findings: TraceFindings
) -> None:
    """Score tests against another temperature, and against a mixture with random actions."""
    policy = np.exp(log_policy)
    for statistic in (log_policy, 1 / (policy + 0.02)):
        centred_statistic = statistic - policy * statistic @ same_component
        z_score = (centred_statistic * action_one_hot).sum() / np.sqrt(
            (policy * centred_statistic**2).sum()
        )
        if abs(z_score) > MAX_Z_SCORE:
            measured_value, expected_value = (
                (element * log_policy).sum(1).mean() for element in (action_one_hot, policy)
            )
            evidence = "the mean log-probability of the actions taken."
            findings.add_fault("not_sampled", evidence, measured_value, expected_value, "rollout")


def _recover_from_log_probs(
    trace: Trace, rows: GradientRows, is_on_policy: Array, findings: TraceFindings
) -> PolicyWeights:
    """For `torch.distributions`, the weight is minus the gradient at `log_prob`'s result."""
    sample_rows = rows[is_on_policy][np.unique(rows.step_index[is_on_policy], return_index=True)[1]]
    actions = np.take_along_axis(
        trace.action[sample_rows.step_index], sample_rows.action.argsort(0), axis=0
    )
    if any(r["is_reparameterised"] and r["gradients"] for r in trace.get_outputs("log_prob")):
        evidence = "the action passed to `log_prob` requires a gradient."
        findings.add_fault("reparameterised_action", evidence, location="policy")
    if (fault_fraction := np.mean(np.diff(actions, axis=0) < -1e-3)) > 0.02:
        evidence = "the fraction of actions that are ordered differently in the env and the update."
        findings.add_fault("wrong_action", evidence, fault_fraction, 0, "rollout")
    elif (fault_fraction := np.mean(np.abs(sample_rows.action) == 1)) > 0.005:
        evidence = "the fraction of the update's action components that lie exactly on a bound."
        findings.add_fault("clipped_action", evidence, fault_fraction, 0, "rollout")
    elif abs((std := np.sqrt(np.mean(sample_rows.z_score**2))) - 1) > MAX_Z_SCORE / np.sqrt(
        actions.size
    ):
        evidence = "the RMS z-score of the update's actions under its distribution."
        findings.add_fault("not_sampled", evidence, std, 1, "rollout")
    if np.ptp(rows.gradient, axis=1).mean() > 1e-3 * np.abs(rows.gradient).mean():
        evidence = "the dimensions of one action have different weights."
        findings.add_fault("ratio_per_dimension", evidence)
    old_log_probs, _ = trace.get_rollout_outputs("log_prob", rows.output.shape[1])
    ratio = np.exp((rows.output - old_log_probs[rows.step_index]).sum(1))
    entropy_gradients = [
        -gradient_record["values"].mean() for gradient_record in trace.get_gradients("entropy")
    ]
    entropy_weight = float(np.median(entropy_gradients)) if entropy_gradients else None
    weight = -rows.gradient.mean(1)
    return PolicyWeights(rows, weight, is_on_policy, ratio, entropy_weight=entropy_weight)


def _recover_gaussian(
    trace: Trace, rows: GradientRows, is_on_policy: Array, findings: TraceFindings
) -> PolicyWeights:
    """For a hand-written Gaussian, the gradient at the mean is w·(μ - a)/σ², with one σ.

    Components that the env received on a bound were clipped, and carry no information.
    """
    actions, head_outputs = (
        trace.action[rows.step_index].astype(float),
        rows.output[:, :ACTION_SIZE].astype(float),
    )
    is_known = (np.abs(actions) != 1) & (rows.step_index >= 0)[:, None]
    pre_tanh_actions = np.arctanh(actions.clip(-1 + 1e-7, 1 - 1e-7))
    gradient, is_testable = rows.gradient[:, :ACTION_SIZE], is_on_policy & (is_known.sum(1) > 1)
    parameterisations = [
        (actions, head_outputs, 1),
        (actions, np.tanh(head_outputs), np.cosh(head_outputs) ** -2),
        (pre_tanh_actions, head_outputs, 1),
    ]
    for action, mean, derivative in parameterisations if is_testable.any() else ():
        valid_mask = is_known & (np.abs(actions) < 0.999 if action is pre_tanh_actions else True)
        coefficients, errors = _solve_least_squares(
            gradient * valid_mask, (mean - action) * derivative * valid_mask
        )
        if errors[is_testable].mean() < MAX_DIRECTION_ERROR:
            ratio = trace.get_computed_ratios(rows)
            weight = np.where(valid_mask.any(1), coefficients[:, 0], np.nan)
            weight[rows.step_index < 0] = np.abs(gradient[rows.step_index < 0]).max(1, initial=0)
            return PolicyWeights(rows, weight, is_on_policy, ratio)
    raise UnexplainedError(NOT_POLICY_GRADIENT)
