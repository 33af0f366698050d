"""The text below a table: how the env was scored, and caveats about the comparison."""

import math
from collections import Counter

from gym_minegrid.env import get_max_episode_steps
from minegrid_benchmarks.analysis import problem, statistics
from minegrid_benchmarks.analysis.summary import EnvResults
from minegrid_benchmarks.report.formatting import format_value, join_words
from minegrid_benchmarks.runs import SAMPLED_EPISODES

MAX_BUDGET_RATIO = 1.05  # a run completes its last update, so it may exceed the step budget
MAX_WALL_TO_CPU_RATIO = 1.2


def describe_scoring(env: EnvResults) -> str:
    run, scale = env.reference_run, env.value_scale
    text = f"{run.job.budget:,} steps per run"
    horizon = run.env.options.get("max_episode_steps")
    if horizon := get_max_episode_steps(env.instance) if env.instance else horizon:
        text += f"; episodes truncated at {horizon:,} steps"
    if not env.scored_algorithms:
        return f"{text}."
    clocks = {algorithm.finished_runs[0].clock for algorithm in env.scored_algorithms}
    clock = "CPU time" if clocks == {"cpu"} else "wall time, which depends on machine load"
    text += f"; discount {run.gamma:g}. Seconds are {clock}."
    if run.optimum is None:
        threshold = "" if run.target is None else f" The reward threshold is {run.target:g}."
        return f"{text} Not scored exactly: scores average {SAMPLED_EPISODES} episodes.{threshold}"
    text += f" Exact values: optimal {format_value(run.optimum, scale)}"
    if env.instance is not None and problem.has_aliased_states(env.instance):
        text += " (with the state fully observed)"
    if run.span and not math.isclose(run.span.best_value, run.optimum):
        text += f", best found from observations {format_value(run.span.best_value, scale)}"
    if run.span:
        text += f", random {format_value(run.span.uniform_value, scale)}"
    return f"{text}. Tie tolerance {env.tie_tolerance:.2g}."


def count_machines(envs: list[EnvResults]) -> Counter[str]:
    """Count the finished runs for each combination of hardware and library versions."""
    runs = [*algorithm.finished_runs for env in envs for algorithm in env.algorithms]
    return Counter("; ".join(map(" ".join, run.machine.items())) for run in runs)


def get_caveats(env: EnvResults) -> list[str]:
    caveats, untuned_names = [], []
    if env.instance and (message := problem.describe_unreachable_goal(env.instance)):
        caveats.append(message)
    # An alias from a TOML file identifies the env's options too.
    definition = env.reference_run.env
    is_alias = env.label != definition.plain_id and "." not in env.label
    tuned_suffixes = f" on {definition.title}", f" on {env.label if is_alias else definition.title}"
    for algorithm in env.algorithms:
        name, n_runs = algorithm.name, len(algorithm.runs)
        errors = {run.status: run.error for run in reversed(algorithm.runs)}
        if "unsupported" in errors:
            caveats.append(f"{name} cannot run on this env: {errors['unsupported']}.")
        if run_count := algorithm.status_counts["failed"]:
            caveats.append(
                f"{name}: {run_count} of {n_runs} runs failed ({errors['failed']}). They rank "
                "last, and are excluded from values and curves."
            )
        if run_count := algorithm.status_counts["missing"]:
            caveats.append(f"{name}: {run_count} of {n_runs} runs are pending.")
        if not algorithm.finished_runs:
            continue
        max_steps = algorithm.get_sample("steps").max()
        if max_steps > MAX_BUDGET_RATIO * env.reference_run.job.budget:
            caveats.append(f"{name} took up to {max_steps:,.0f} steps, to finish its last update.")
        if (wall_to_cpu_ratio := algorithm.wall_to_cpu_ratio) > MAX_WALL_TO_CPU_RATIO:
            caveats.append(
                f"Load or waiting inflated {name}'s seconds to {wall_to_cpu_ratio:.1f}× CPU time."
            )
        origin, *overrides = algorithm.finished_runs[0].job.algorithm.origin.split("; then ")
        if origin != "library defaults" and not origin.endswith(tuned_suffixes):
            untuned_names.append(name)
        if overrides:
            caveats.append(f"{name} has overridden settings: {join_words(overrides)}.")
    if untuned_names:
        caveats.append(f"Settings not tuned on this env: {join_words(untuned_names)}.")
    if len(count_machines([env])) > 1:
        caveats.append("The runs used different hardware or versions, which affects seconds.")
    return caveats


def describe_sample_size(envs: list[EnvResults]) -> str:
    """Recommend a number of seeds if there are too few to rank, or to resolve a tie."""
    seed_counts = [*map(len, env.get_ranking_scores().values()) for env in envs]
    if not seed_counts:
        return ""
    n_algorithms = max(2, *(len(env.scored_algorithms) for env in envs))
    n_required = statistics.compute_required_seeds(n_algorithms)
    recommendation = (
        f"{n_required} seeds usually detect an algorithm that wins 75% of pairs of runs."
    )
    if min(seed_counts) < statistics.MIN_SEEDS:
        return f"Ranks and intervals need {statistics.MIN_SEEDS} seeds; {recommendation}"
    tests = [*statistics.compare_pairs(env.get_ranking_scores()).values() for env in envs]
    if min(seed_counts) < n_required and not all(test.is_significant for test in tests):
        return (
            f"A tie is a difference that {min(seed_counts)} seeds cannot detect; {recommendation}"
        )
    return ""
