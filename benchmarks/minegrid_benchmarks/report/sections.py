"""The content of a report: a summary sentence and a table for each env, and for all together."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from gym_minegrid.mdp.model import Floats
from minegrid_benchmarks.analysis import statistics
from minegrid_benchmarks.analysis.overall import OverallResults
from minegrid_benchmarks.analysis.summary import AlgorithmResults, EnvResults, compute_metrics
from minegrid_benchmarks.jobs import Algorithm
from minegrid_benchmarks.report import notes
from minegrid_benchmarks.report.formatting import format_cost, format_value, join_words
from minegrid_benchmarks.runs import TARGET_PROGRESS

_OVERALL_DEFINITIONS = (
    "Progress is 0 for random actions or a failed run, and 1 for the best policy. Mean progress "
    "averages it over training, as each task's column does. Both are interquartile means over "
    "runs. Seconds are the sum of the tasks' medians."
)
_STATISTICS_NOTE = (
    "Scores are interquartile means over seeds; steps and seconds are medians. Rank is 1 plus the "
    "number of significantly better algorithms."
)
_PRESETS_CAVEAT = (
    "REINFORCE's defaults and presets had a far larger search than the other algorithms, on "
    "generated tasks and, with other seeds, on MineGrid and the corridor."
)


class TableCell(NamedTuple):
    text: str
    interval: str = ""


class MetricColumn(NamedTuple):
    heading: str
    metric: str
    summarise: Callable[[Floats], TableCell]
    is_detail: bool = False


type TableRows = dict[str, dict[str, TableCell]]  # algorithm name -> column heading -> cell


class ReportSection(NamedTuple):
    label: str
    title: str
    summary: str
    rows: TableRows
    detail_headings: list[str]  # omitted in the terminal, to fit 80 columns
    notes: list[str]
    definitions: str

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys([*row for row in self.rows.values()]))

    @property
    def main_headings(self) -> list[str]:
        return [heading for heading in self.headings if heading not in self.detail_headings]


def build_env_section(env: EnvResults) -> ReportSection:
    scored_algorithms, columns = env.scored_algorithms, _get_columns(env)
    table_rows = {
        algorithm_results.name: {"Seeds": TableCell(_format_seed_count(algorithm_results))}
        for algorithm_results in env.algorithms
    }
    for algorithm, column in product(scored_algorithms, columns):
        table_rows[algorithm.name][column.heading] = column.summarise(
            algorithm.get_sample(column.metric)
        )
    heading = env.primary_metric.replace("_", " ").capitalize()
    table_rows, summary = _rank_rows(
        table_rows, heading, env.get_ranking_scores(), scored_algorithms
    )
    if "Rank" in next(iter(table_rows.values())) and env.has_metric("seconds_to_target"):
        summary = f"{summary.removesuffix('.')}{_describe_fastest(env)}."
    detail_headings = [column.heading for column in columns if column.is_detail]
    if env.has_metric("best_route") and len({row["Seeds"] for row in table_rows.values()}) == 1:
        detail_headings.append("Seeds")  # the optimal policy column already shows the seed count
    env_notes = [notes.describe_scoring(env), *notes.get_caveats(env)]
    title = env.reference_run.env.title
    return ReportSection(
        env.label,
        title,
        summary,
        table_rows,
        detail_headings,
        env_notes,
        _get_column_definitions(env),
    )


def build_overall_section(overall: OverallResults) -> ReportSection:
    scores = {name: overall.get_scores(name) for name in overall.algorithms}
    summarise_progress, table_rows = partial(_summarise_iqm, "{:.2f}".format), {}
    task_headings = [f"On {task.label}" for task in overall.tasks]
    for name, results in overall.algorithms.items():
        seconds = [algorithm_results.get_sample("seconds") for algorithm_results in results]
        total_seconds = format_cost(sum(map(np.median, seconds))) if all(map(len, seconds)) else ""
        task_cells = (TableCell(f"{iqm:.2f}") for iqm in statistics.compute_iqm(scores[name], 1))
        table_rows[name] = {
            "Seeds": TableCell(str(scores[name].shape[1])),
            "Mean progress": summarise_progress(scores[name]),
            "Final progress": summarise_progress(overall.get_scores(name, "progress")),
            "Seconds": TableCell(total_seconds),
            **dict(zip(task_headings, task_cells, strict=True)),
        }
    scored_algorithms = [*task.scored_algorithms for task in overall.tasks]
    table_rows, summary = _rank_rows(table_rows, "Mean progress", scores, scored_algorithms)
    caveats = []
    names = dict.fromkeys(
        algorithm_results.name for task in overall.tasks for algorithm_results in task.algorithms
    )
    if excluded_names := [name for name in names if name not in table_rows]:
        caveats.append(f"Excluded, with no runs on some tasks: {join_words(excluded_names)}.")
    algorithms = (results[0].runs[0].job.algorithm for results in overall.algorithms.values())
    if any(map(_needs_presets_caveat, algorithms)):
        caveats.append(_PRESETS_CAVEAT)
    title = f"All {len(overall.tasks)} tasks"
    return ReportSection(
        "overall", title, summary, table_rows, task_headings, caveats, _OVERALL_DEFINITIONS
    )


def add_presets_caveat(sections: list[ReportSection], envs: list[EnvResults]) -> None:
    """Append the caveat to the first env's section that compares REINFORCE with another row."""
    for section, env in zip(sections, envs, strict=True):
        algorithms = (results.finished_runs[0].job.algorithm for results in env.scored_algorithms)
        if set(map(_needs_presets_caveat, algorithms)) == {True, False}:
            section.notes.append(_PRESETS_CAVEAT)
            return


def build_seed_rows(env: EnvResults, algorithm: AlgorithmResults) -> TableRows:
    """Return the columns of the env's table for each finished run of `algorithm`."""
    table_rows: TableRows = {}
    for run in algorithm.finished_runs:
        metrics, row = compute_metrics(run), table_rows.setdefault(str(run.seed), {})
        for column in _get_columns(env):
            text = column.summarise(np.array([metrics[column.metric]], float)).text
            row[column.heading] = TableCell({"1/1": "yes", "0/1": "no"}.get(text, text))
    return table_rows


def _needs_presets_caveat(algorithm: Algorithm) -> bool:
    """Whether it uses REINFORCE's defaults or a preset other than the untuned "textbook"."""
    if "preset" in algorithm.settings:
        return bool(algorithm.settings["preset"] != "textbook")
    return algorithm.cls == "minegrid_agents:REINFORCE" or algorithm.base == "reinforce"


def _rank_rows(
    rows: TableRows, heading: str, scores: dict[str, Floats], results: list[AlgorithmResults]
) -> tuple[TableRows, str]:
    """Return the rows sorted by rank, and a sentence that quotes their `heading` cells."""
    if not results:
        return rows, "No run finished."
    is_near_random = all(algorithm.is_near_random for algorithm in results)
    ranks = {} if is_near_random else statistics.compute_ranks(scores)
    iqms = {name: statistics.compute_iqm(scores[name].ravel()) for name in scores}
    sorted_names = sorted(
        rows, key=lambda name: (ranks.get(name, math.inf), -iqms.get(name, -math.inf))
    )
    rank_cells = {name: {"Rank": TableCell(str(rank))} for name, rank in ranks.items()}
    rows = {name: rank_cells.get(name, {}) | rows[name] for name in sorted_names}
    if is_near_random:
        return rows, "No algorithm does much better than a random policy, so there is no winner."
    metric, best_rank = heading.lower(), min(ranks.values(), default=None)
    top_ranked_names = [
        name for name in sorted_names if name in scores and ranks.get(name) == best_rank
    ]
    if len(scores) == 1:
        return (
            rows,
            f"{top_ranked_names[0]} has a {metric} of {rows[top_ranked_names[0]][heading].text}.",
        )
    top_ranked_text = join_words(
        [f"{name} ({rows[name][heading].text})" for name in top_ranked_names]
    )
    if not ranks:
        return rows, f"There are too few seeds to rank {top_ranked_text} on {metric}."
    scope_clause = ", of those with enough seeds" if len(ranks) < len(scores) else ""
    verb = "tie for" if top_ranked_names[1:] else "ranks"
    return rows, f"{top_ranked_text} {verb} first on {metric}{scope_clause}."


def _describe_fastest(env: EnvResults) -> str:
    """Return a clause if one algorithm reaches the target significantly sooner than the rest."""
    seconds = {
        algorithm_results.name: algorithm_results.get_sample("seconds_to_target")
        for algorithm_results in env.scored_algorithms
    }
    ranks = statistics.compute_ranks({name: -seconds[name] for name in seconds})
    medians = {name: float(np.median(seconds[name])) for name in ranks}
    fastest_name, second_name, *_ = sorted(ranks, key=medians.__getitem__)
    min_seconds = medians[fastest_name]
    if [name for name in ranks if ranks[name] == 1] != [fastest_name] or math.isinf(min_seconds):
        return ""
    clause = f"; {fastest_name} reaches {_get_target_name(env)} in {format_cost(min_seconds)} s"
    if math.isinf(medians[second_name]):
        return clause
    speedup = medians[second_name] / min_seconds
    return f"{clause}, {format_cost(speedup, 2)}× as fast as {second_name}"


def _get_target_name(env: EnvResults) -> str:
    return "threshold" if env.reference_run.optimum is None else f"{TARGET_PROGRESS:.0%}"


def _get_columns(env: EnvResults) -> list[MetricColumn]:
    target, metric = _get_target_name(env), env.primary_metric
    summarise_value = partial(_summarise_iqm, partial(format_value, scale=env.value_scale))
    columns = [
        MetricColumn(metric.replace("_", " ").capitalize(), metric, summarise_value),
        MetricColumn("Final value", "value", summarise_value),
        MetricColumn("Greedy value", "greedy_value", summarise_value, is_detail=True),
        MetricColumn("Reaches goal", "goal", _summarise_count, is_detail=True),
        MetricColumn("Optimal greedy policy", "best_route", _summarise_count),
        MetricColumn(f"Reaches {target}", "steps_to_target", _summarise_finite, is_detail=True),
        MetricColumn(f"Steps to {target}", "steps_to_target", _summarise_median),
        MetricColumn(f"Seconds to {target}", "seconds_to_target", _summarise_median),
        MetricColumn("Seconds per run", "seconds", _summarise_duration),
    ]
    return [column for column in columns if env.has_metric(column.metric)]


def _get_column_definitions(env: EnvResults) -> str:
    if env.primary_metric == "mean_value":
        return f"Mean value is the sampled return, averaged over training. {_STATISTICS_NOTE}"
    return (
        "Mean regret is the gap to the optimal value, averaged over training. The target is "
        f"{TARGET_PROGRESS:.0%} of the way from random to optimal. {_STATISTICS_NOTE}"
    )


def _format_seed_count(algorithm: AlgorithmResults) -> str:
    status_counts = algorithm.status_counts
    unfinished_labels = [
        f"{status_counts[status]} {status}"
        for status in ("failed", "missing")
        if status_counts[status]
    ]
    return (
        "cannot run"
        if status_counts["unsupported"]
        else ", ".join([str(status_counts["finished"]), *unfinished_labels])
    )


def _format_interval(estimate: statistics.Estimate, format_bound: Callable[[float], str]) -> str:
    return f"[{' to '.join(map(format_bound, estimate.interval))}]" if estimate.interval else ""


def _summarise_iqm(format_number: Callable[[float], str], sample: Floats) -> TableCell:
    estimate = statistics.estimate_iqm(sample)
    return TableCell(format_number(estimate.value), _format_interval(estimate, format_number))


def _summarise_median(sample: Floats) -> TableCell:
    estimate = statistics.estimate_median(sample)
    if estimate.interval and math.isinf(estimate.interval[0]):
        return TableCell("never")
    return TableCell(format_cost(estimate.value), _format_interval(estimate, format_cost))


def _summarise_duration(seconds: Floats) -> TableCell:
    return TableCell(format_cost(float(np.median(seconds))))


def _summarise_count(indicators: Floats) -> TableCell:
    success_count = int(indicators.sum())
    estimate = statistics.estimate_proportion(success_count, len(indicators))
    return TableCell(
        f"{success_count}/{len(indicators)}", _format_interval(estimate, "{:.0%}".format)
    )


def _summarise_finite(costs: Floats) -> TableCell:
    return _summarise_count(np.isfinite(costs).astype(float))
