"""Progress aggregated over tasks, as in Agarwal et al. (2021, arXiv 2108.13264)."""

from dataclasses import dataclass

import numpy as np

from gym_minegrid.mdp.model import Floats
from minegrid_benchmarks.analysis.summary import AlgorithmResults, EnvResults

MIN_TASKS = 3


@dataclass(frozen=True, eq=False)
class OverallResults:
    """The results of the algorithms that have runs on every task."""

    tasks: list[EnvResults]
    algorithms: dict[str, list[AlgorithmResults]]  # name -> [task]

    def get_scores(self, name: str, metric: str = "mean_progress") -> Floats:
        """Return [task, seed], truncated to the fewest seeds so that tasks have equal weight."""
        samples = [results.get_sample(metric) for results in self.algorithms[name]]
        return np.array([sample[: min(map(len, samples))] for sample in samples])


def aggregate_tasks(envs: list[EnvResults]) -> OverallResults | None:
    """Aggregate the exactly scored envs, or return None for fewer than MIN_TASKS."""
    tasks = [env for env in envs if env.reference_run.span is not None]
    results_by_name: dict[str, list[AlgorithmResults]] = {}
    for algorithm in [*task.algorithms for task in tasks]:
        if algorithm.finished_runs or algorithm.status_counts["failed"]:
            results_by_name.setdefault(algorithm.name, []).append(algorithm)
    complete_results = {
        name: results for name, results in results_by_name.items() if len(results) == len(tasks)
    }
    return (
        OverallResults(tasks, complete_results)
        if len(tasks) >= MIN_TASKS and complete_results
        else None
    )
