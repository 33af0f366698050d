"""The result of a run on the probes."""

from gym_minegrid.testing.result import CheckResult, Fault
from gym_minegrid.testing.trainer.probes.diagnoses import DIAGNOSES, REWARD_PROBES
from gym_minegrid.testing.trainer.probes.statistics import ProbeHistory

MIN_VISIT_COUNT = 10
UNEXPLAINED_ADVICE = (
    "it learns every probe, but its policy gradient differs from the estimators that the trace "
    "knows. If that is intended, use --method probes. Otherwise check its functions separately, "
    "with check_advantages and check_policy_loss."
)


def classify_probes(history: ProbeHistory, time_limit_is_end: bool) -> dict[str, str]:
    """For each probe: "correct", "WRONG", "undecided" or "skipped"."""
    statuses = {}
    for probe in history.variants:
        if probe == "truncation" and time_limit_is_end:
            statuses[probe] = "skipped"
        elif history.is_faulty(probe):
            statuses[probe] = "WRONG"
        else:
            statuses[probe] = "correct" if history.is_stably_correct(probe) else "undecided"
    return statuses


def build_probe_result(
    history: ProbeHistory, time_limit_is_end: bool, implementation: dict[str, str], can_pass: bool
) -> CheckResult:
    statuses = classify_probes(history, time_limit_is_end)
    wrong_probes, undecided_probes, correct_probes = (
        [probe for probe in statuses if statuses[probe] == status]
        for status in ("WRONG", "undecided", "correct")
    )
    explained_probes = {*DIAGNOSES[probe].also_affects for probe in wrong_probes}
    faults: dict[str, Fault] = {}
    for probe in wrong_probes:
        if probe not in explained_probes:
            faults.setdefault(DIAGNOSES[probe].mistake.kind, _build_fault(history, probe))

    table_lines = [f"{'Probe':15}{'A correct trainer learns':48}Better action taken"]
    for probe, status in statuses.items():
        frequencies = "".join(f"{text:>5}" for text in _format_frequencies(history, probe))
        table_lines.append(
            f"{probe:15}{DIAGNOSES[probe].expected_behaviour:47}{frequencies}  {status}"
        )
    table_lines.append(
        f"Frequencies are for two variants, in the last quarter of {history.step_count:,} steps "
        "(autoreset steps excluded)."
    )
    not_examined = ["the update's gradients, and so any fault that only slows learning"]
    not_examined += [
        f"the probe '{probe}'" for probe in statuses if probe not in wrong_probes + correct_probes
    ]
    if "discount" not in statuses:
        not_examined.append("the discount: to test it, train and check with a γ of at most 0.99")
    advice = "" if can_pass else UNEXPLAINED_ADVICE
    if undecided_probes:
        advice = _build_advice(history, undecided_probes)
    return CheckResult(
        list(faults.values()),
        "" if faults else advice,
        f"it learned the better action in all {len(correct_probes)} probes that were examined.",
        "\n".join(table_lines),
        implementation=implementation,
        examined=[f"the learned action in {len(wrong_probes + correct_probes)} probes"],
        not_examined=not_examined,
    )


def _format_frequencies(history: ProbeHistory, probe: str) -> list[str]:
    last_quarters = [variant.last_quarter for variant in history.variants[probe]]
    return [f"{is_optimal.mean():.0%}" if len(is_optimal) else "-" for is_optimal in last_quarters]


def _build_fault(history: ProbeHistory, probe: str) -> Fault:
    evidence = (
        f"in the probe '{probe}' it takes the better action only "
        f"{' and '.join(_format_frequencies(history, probe))} of the time, and is not improving"
    )
    if probe in REWARD_PROBES:
        evidence += ". The same holds in every probe that the first reward decides."
    else:
        evidence += (
            f", although it had learned the probes up to '{DIAGNOSES[probe].controls[-1]}' by "
            f"step {max(history.get_control_steps(probe)):,} of {history.step_count:,}."
        )
    return DIAGNOSES[probe].mistake.to_fault(evidence)


def _build_advice(history: ProbeHistory, undecided_probes: list[str]) -> str:
    visit_counts = [
        len(variant.last_quarter) for variants in history.variants.values() for variant in variants
    ]
    step_count = max(2 * history.step_count, 20_000)
    step_advice = f"Train for {_round_up_steps(step_count):,} steps or more"
    if history.step_count > 2000 and visit_counts.count(0) > len(visit_counts) / 2:
        return (
            f"in {history.step_count:,} steps it visited few of the probes. Reset the env after "
            "every episode, and give `reset` a seed only the first time."
        )
    if min(visit_counts) < MIN_VISIT_COUNT:
        return f"{history.step_count:,} steps are too few for a result. {step_advice}."
    if not any(map(history.is_correct, REWARD_PROBES)):
        return (
            f"it has not learned even to take the larger of two rewards. {step_advice}, raise "
            "the learning rate, or end with less exploration. If that does not help, check that "
            "the optimizer steps, and that observations, actions and advantages are aligned and "
            "have the same shape."
        )
    if probe := next(filter(history.is_suspect, undecided_probes), None):
        finding = (
            f"it takes the worse action in the probe '{probe}'. Either it has not converged, or "
            f"{DIAGNOSES[probe].mistake.summary}."
        )
        if not history.has_explored(probe):
            return f"{finding} It stopped trying the other action: let it explore more."
        step_count = max(step_count, int(1.2 * history.compute_required_steps(probe)))
        return (
            f"{finding} Train for {_round_up_steps(step_count):,} steps or more "
            "to distinguish these."
        )
    return (
        f"it has not converged to the better action in {', '.join(map(repr, undecided_probes))}. "
        f"{step_advice}. If only one or two variants are wrong, it converged prematurely: lower "
        "the learning rate or explore more."
    )


def _round_up_steps(step_count: int) -> int:
    return -(-step_count // 10_000) * 10_000
