"""The mistakes that only a trace can show, and the findings of one analysis."""

from dataclasses import dataclass, field

from gym_minegrid.testing.mistakes import MISTAKES, Mistake
from gym_minegrid.testing.result import Fault
from gym_minegrid.testing.trainer.probes import diagnoses

_STORE_SAMPLE = (
    "store the sampled action and its log-probability with the observation from before the step, "
    "index all three identically, and clip or squash only the copy that the env receives."
)
_SAME_POLICY = (
    "compute the log-probability identically in the rollout and the update: the same weights, "
    "observation statistics, action mask, action and tanh correction, with dropout off."
)
_OPTIMIZER_FIX = (
    "give the optimizer every parameter and a positive learning rate, and call zero_grad, backward "
    "and step in that order."
)
_OWN_REWARD = "store the reward that this step returned, divided at most by a positive scale."

TRACE_MISTAKES = MISTAKES | {
    "truncation_as_termination": diagnoses.TIME_LIMIT,
    "truncation_uses_reset_value": diagnoses.RESET_OBSERVATION,
    "clipped_rewards": diagnoses.CLIPPED_REWARDS,
    "no_credit": diagnoses.NO_CREDIT,
    "gamma_too_small": diagnoses.SHORT_CREDIT,
    "gamma_too_large": diagnoses.NO_DISCOUNT,
    "one_sided_clipping": MISTAKES["no_clipping"]._replace(summary="it clips on one side only"),
    "excess_clipping": MISTAKES["no_clipping"]._replace(
        summary="it clips steps that PPO's objective does not clip"
    ),
    "wrong_lambda": MISTAKES["no_sum"]._replace(summary="λ is not the declared value"),
    "final_observation_trained": Mistake(
        "reset observation",
        "it trains on an episode's final observation, whose action the env ignores",
        "use same-step autoreset, or exclude the step after each episode's end from every loss.",
    ),
    "wrong_last_value": MISTAKES["no_last_value"]._replace(
        summary="the last step of a rollout bootstraps from the wrong value"
    ),
    "wrong_bootstrap": MISTAKES["truncation_uses_current_value"]._replace(
        summary="a truncation's bootstrap value is not weighted by γ"
    ),
    "wrong_action": Mistake(
        "action", "the update's observation-action pairs are not the rollout's", _STORE_SAMPLE
    ),
    "clipped_action": Mistake("action", "the update uses the clipped action", _STORE_SAMPLE),
    "not_sampled": Mistake(
        "sampling",
        "actions are not sampled from the distribution that the update differentiates",
        "sample from the policy itself, with no argmax, temperature or extra noise.",
    ),
    "policy_mismatch": Mistake("ratio", "the update's policy is not the rollout's", _SAME_POLICY),
    "mask_mismatch": Mistake("ratio", "only the rollout applies the action mask", _SAME_POLICY),
    "initial_ratio": Mistake("ratio", "the ratio is not 1 before any update", _SAME_POLICY),
    "ratio_per_dimension": Mistake(
        "ratio",
        "the ratio is not that of the whole action",
        "sum the log-probabilities over the action's dimensions before forming the ratio.",
    ),
    "double_softmax": Mistake(
        "distribution",
        "probabilities are used as logits, so softmax is applied twice",
        "pass the head's raw output as `logits`, or its softmax as `probs`.",
    ),
    "probability_loss": Mistake(
        "distribution", "the loss uses π(a) in place of log π(a)", "use the log-probability."
    ),
    "reparameterised_action": Mistake(
        "gradient", "the gradient flows through the action", "use `sample`, not `rsample`."
    ),
    "undetached_advantage": Mistake(
        "gradient", "the policy loss's gradient reaches the critic", "detach the advantages."
    ),
    "undetached_target": Mistake(
        "gradient", "the gradient flows through the critic's target", "detach the target."
    ),
    "zero_gradient": Mistake(
        "gradient",
        "the policy gradient is zero",
        "detach the old log-probabilities but not the new, "
        "and check that no [N] array is broadcast against an [N, 1] array.",
    ),
    "accumulated_gradient": Mistake(
        "optimizer", "gradients carry over between steps", _OPTIMIZER_FIX
    ),
    "not_optimized": Mistake("optimizer", "part of the model is never updated", _OPTIMIZER_FIX),
    "stale_data": Mistake(
        "stale data", "it trains again on an earlier rollout", "clear the buffer after each update."
    ),
    "misaligned": Mistake(
        "misaligned",
        "advantages or returns are paired with the wrong steps",
        "flatten, shuffle and index every array in the same way.",
    ),
    "value_broadcast": MISTAKES["advantages_broadcast"]._replace(
        summary="every value is regressed on every return"
    ),
    "value_clipping": Mistake(
        "clipping",
        "value clipping removes gradients that it should keep",
        "clip V - V_old to ±ε, and take the max of the clipped and unclipped squared errors.",
    ),
    "shifted_rewards": Mistake("rewards", "rewards belong to an adjacent step", _OWN_REWARD),
    "reward_offset": Mistake("rewards", "an offset is added to the rewards", _OWN_REWARD),
    "reward_scale": Mistake("rewards", "rewards are ignored or negated", _OWN_REWARD),
    "episode_standardised": Mistake(
        "standardised",
        "returns are standardised within each episode, which removes differences between episodes",
        "standardise over a batch of several episodes, or subtract a learned baseline.",
    ),
    "episode_length": Mistake(
        "episode length",
        "each episode's loss is divided by its length, which biases the gradient",
        "sum over an episode's steps, and divide by a constant.",
    ),
}

# Maps each property that a complete analysis examines to its description.
PROPERTIES = {
    "sampling": "actions and their distribution",
    "advantages": "advantages and rewards",
    "boundaries": "termination and truncation",
    "rollout_end": "the bootstrap at a rollout's end",
    "gamma": "γ against a declared value",
    "value_target": "the critic's target",
    "clipping": "the ratio and its clipping",
    "value_clipping": "value clipping",
    "entropy": "the entropy term's sign",
    "optimizer": "gradient flow and zero_grad",
}
# Maps each property to the names of its mistakes. Reporting a mistake marks its
# property as examined.
_MISTAKES_BY_PROPERTY = {
    "sampling": """wrong_action clipped_action not_sampled policy_mismatch mask_mismatch
        double_softmax probability_loss""",
    "advantages": """negated_loss shifted_rewards reward_offset reward_scale clipped_rewards
        no_credit gamma_too_small gamma_too_large wrong_lambda decay_without_gamma forward_sum
        reversed_output current_value_as_next no_baseline returns_as_advantages misaligned
        advantages_broadcast episode_standardised episode_length stale_data""",
    "boundaries": """truncation_as_termination truncation_uses_reset_value wrong_bootstrap
        truncation_uses_current_value truncation_overrides_termination final_observation_trained
        termination_uses_reset_value termination_uses_final_value sum_crosses_episodes
        sum_crosses_truncation dones_late dones_early dones_inverted""",
    "rollout_end": "no_last_value wrong_last_value",
    "value_target": "wrong_value_target standardised_value_target value_broadcast",
    "clipping": """initial_ratio ratio_per_dimension ratio_inverted constant_ratio no_ratio
        no_clipping one_sided_clipping excess_clipping""",
    "value_clipping": "value_clipping",
    "entropy": "entropy_sign",
    "optimizer": """reparameterised_action undetached_advantage undetached_target zero_gradient
        accumulated_gradient not_optimized""",
}
PROPERTY_BY_MISTAKE = {
    name: key for key, names in _MISTAKES_BY_PROPERTY.items() for name in names.split()
}


@dataclass
class TraceFindings:
    """`locations` maps "rollout", "value", "policy" and "backward" to a `file:line`."""

    locations: dict[str, str] = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)
    implementation: dict[str, str] = field(default_factory=dict)
    examined: set[str] = field(default_factory=set)
    unexplained: list[str] = field(default_factory=list)

    def add_fault(
        self,
        name: str,
        evidence: str,
        measured: float | None = None,
        expected: float | None = None,
        location: str = "backward",
    ) -> None:
        file, _, line = self.locations.get(location, self.locations["backward"]).rpartition(":")
        if measured is not None and expected is not None:
            measured, expected = round(float(measured), 4) + 0.0, round(float(expected), 4) + 0.0
        fault = TRACE_MISTAKES[name].to_fault(
            evidence, measured=measured, expected=expected, file=file, line=int(line)
        )
        self.faults.setdefault(name, fault)
