"""The metrics of a run, and runs grouped by env and algorithm."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from gym_minegrid.mdp.model import Floats
from minegrid_benchmarks.analysis import problem
from minegrid_benchmarks.config.catalogue import LIBRARY_DEFAULTS_SUFFIX, Catalogue
from minegrid_benchmarks.runs import CURVES, TIE_TOLERANCE, Run

NEAR_RANDOM_PROGRESS = 0.1
# Metric values for a failed run. It has no policy value, so unlisted metrics exclude it.
_FAILED_RUN_METRICS: dict[str, float] = {
    **dict.fromkeys(("goal", "best_route", "progress", "mean_progress"), 0),
    **dict.fromkeys(("steps_to_target", "seconds_to_target"), math.inf),
}


def compute_metrics(run: Run) -> dict[str, float]:
    """Return the metrics of a finished run by their runs.csv names, with NaN where undefined."""
    optimum = math.nan if run.optimum is None else run.optimum
    steps, seconds = (math.nan, math.nan) if run.target is None else run.compute_cost_to_target()
    progress = run.compute_progress()
    greedy_success_rate = run.get_final("greedy_success_rate")
    return {
        "steps": int(run.get_final("steps")),
        "seconds": run.get_final("seconds"),
        "value": run.get_final("value"),
        "greedy_value": run.get_final("greedy_value"),
        "regret": float(np.maximum(optimum - run.get_final("value"), 0)),
        "mean_value": run.compute_mean_value(),
        "mean_regret": float(np.maximum(optimum - run.compute_mean_value(), 0)),
        "success_rate": run.get_final("success_rate"),
        "greedy_success_rate": greedy_success_rate,
        "goal": math.nan if math.isnan(greedy_success_rate) else int(greedy_success_rate > 0.5),
        "best_route": math.nan if run.optimum is None else int(run.is_greedy_optimal()),
        "steps_to_target": float(steps),
        "seconds_to_target": float(seconds),
        "progress": float(progress[-1]),
        "mean_progress": run.compute_mean(progress),
    }


@dataclass(frozen=True)
class AlgorithmResults:
    """The runs of one algorithm on one env, in seed order."""

    name: str
    runs: list[Run]

    @cached_property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @cached_property
    def status_counts(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    @cached_property
    def _metrics(self) -> list[dict[str, float]]:
        return [
            compute_metrics(run) if run.status == "finished" else _FAILED_RUN_METRICS
            for run in self.runs
            if run.status in ("finished", "failed")
        ]

    def get_sample(self, metric: str) -> Floats:
        return np.array([values[metric] for values in self._metrics if metric in values], float)

    @property
    def wall_to_cpu_ratio(self) -> float:
        """Wall time divided by CPU time, over wall-clock runs that record both; 0 if none."""
        runs = [run for run in self.finished_runs if run.clock == "wall" and run.cpu_seconds]
        cpu_seconds = sum(run.cpu_seconds or 0 for run in runs)
        return sum(run.wall_seconds or 0 for run in runs) / cpu_seconds if runs else 0

    @property
    def is_near_random(self) -> bool:
        """Whether scores are near the uniform policy's or, if sampled, the best untrained one's."""
        runs = self.finished_runs
        if runs[0].span is None:
            untrained_value = max(run.curves["value"][0] for run in runs)
            values = self.get_sample("value"), self.get_sample("mean_value")
            return bool(np.mean(values, axis=1).max() <= untrained_value)
        progress = [
            (run.compute_progress()[-1], run.compute_mean(run.compute_progress())) for run in runs
        ]
        return bool(np.mean(progress, axis=0).max() < NEAR_RANDOM_PROGRESS)


@dataclass(frozen=True, eq=False)
class EnvResults:
    """The results of every algorithm on one env."""

    label: str
    algorithms: list[AlgorithmResults]

    @property
    def scored_algorithms(self) -> list[AlgorithmResults]:
        return [algorithm for algorithm in self.algorithms if algorithm.finished_runs]

    @property
    def reference_run(self) -> Run:
        """A run with the optimum, target, discount and budget that all finished runs share."""
        scored_algorithms = self.scored_algorithms
        return (
            scored_algorithms[0].finished_runs[0]
            if scored_algorithms
            else self.algorithms[0].runs[0]
        )

    @property
    def primary_metric(self) -> str:
        return "mean_value" if self.reference_run.optimum is None else "mean_regret"

    @cached_property
    def value_scale(self) -> float:
        """The magnitude of the env's values, or of their range if that is smaller."""
        run = self.reference_run
        max_magnitudes = (
            abs(algorithm.get_sample("value")).max() for algorithm in self.scored_algorithms
        )
        magnitude = abs(run.optimum or float(max(max_magnitudes, default=1)))
        return (
            min(magnitude, run.span.best_value - run.span.uniform_value if run.span else 0)
            or magnitude
        )

    @cached_property
    def tie_tolerance(self) -> float:
        return TIE_TOLERANCE * abs(self.reference_run.optimum or 0)

    @cached_property
    def instance(self) -> gym.Env[Any, Any] | None:
        """The env, if it was scored exactly and can be built without running a user's code."""
        run = self.reference_run
        return None if run.policies is None else problem.rebuild_env(run.env)

    def has_metric(self, metric: str) -> bool:
        samples = [algorithm.get_sample(metric) for algorithm in self.scored_algorithms]
        return bool(samples) and not any(np.isnan(sample).any() for sample in samples)

    def get_ranking_scores(self, metric: str = "mean_value") -> dict[str, Floats]:
        """Return "mean_value" or "value" in units of `tie_tolerance`, and -inf for failed runs."""
        optimum, scores = self.reference_run.optimum, {}
        for algorithm in self.scored_algorithms:
            values = algorithm.get_sample(metric)
            values = np.round((values - optimum) / self.tie_tolerance) if optimum else values
            failure_scores = [-math.inf] * algorithm.status_counts["failed"]
            scores[algorithm.name] = np.append(values, failure_scores)
        return scores


@cache
def _get_builtin_order() -> dict[str, int]:
    return {name: index for index, name in enumerate(Catalogue(tuned=False).names)}


def summarise_runs(runs: Iterable[Run]) -> list[EnvResults]:
    """Group by env and algorithm. Built-in algorithms come first, each before its `-default`."""
    runs_by_env: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        runs_by_env[run.env.label].append(run)

    def get_sort_key(run: Run) -> tuple[float, str, int]:
        index = _get_builtin_order().get(run.algo.removesuffix(LIBRARY_DEFAULTS_SUFFIX), math.inf)
        return index, run.algo, run.seed

    envs = []
    for label, env_runs in runs_by_env.items():
        runs_by_name: dict[str, list[Run]] = defaultdict(list)
        for run in sorted(_fill_missing_spans(env_runs), key=get_sort_key):
            runs_by_name[run.algo].append(run)
        envs.append(
            EnvResults(
                label, [AlgorithmResults(*name_and_runs) for name_and_runs in runs_by_name.items()]
            )
        )
    return envs


def _fill_missing_spans(runs: list[Run]) -> list[Run]:
    """Compute the span that format 1 omits. Return `runs` as is if the env cannot be rebuilt."""
    span = next((run.span for run in runs if run.span), None)
    exact_run = next((run for run in runs if run.policies is not None), None)
    if not span and exact_run and exact_run.optimum is not None:
        env = problem.rebuild_env(exact_run.env)
        span = problem.compute_span(env, exact_run.gamma, exact_run.optimum) if env else None
    return [replace(run, span=span, target=span.target) for run in runs] if span else runs


def get_run_records(envs: list[EnvResults]) -> list[dict[str, Any]]:
    """Return the rows of runs.csv: one per run, finished or not."""
    empty_metrics = dict.fromkeys(("steps", "seconds", "value", "greedy_value", "regret"), math.nan)
    records = []
    for run in [*algorithm.runs for env in envs for algorithm in env.algorithms]:
        record = _get_key_columns(run) | empty_metrics
        record |= {"status": run.status, "budget": run.job.budget, "error": run.error}
        if run.status == "finished":
            record["scoring"] = "sampled" if run.optimum is None else "exact"
            record |= compute_metrics(run)
        record |= {"env_options": run.env.changes, "settings": run.job.algorithm.origin}
        records.append(record)
    return records


def get_curve_records(envs: list[EnvResults]) -> list[dict[str, Any]]:
    """Return the rows of curves.csv: one per checkpoint of each finished run."""
    records = []
    for run in [*algorithm.finished_runs for env in envs for algorithm in env.algorithms]:
        optimum = math.nan if run.optimum is None else run.optimum
        columns = {name: run.curves[name] for name in CURVES} | {
            "steps": run.checkpoint_steps,
            "regret": np.maximum(optimum - run.curves["value"], 0),
        }
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            records.append(_get_key_columns(run) | dict(zip(columns, values, strict=True)))
    return records


def _get_key_columns(run: Run) -> dict[str, Any]:
    return {"env": run.env.label, "algo": run.algo, "seed": run.seed}
