"""Validates all jobs, then trains the missing runs and saves them in a store."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from minegrid_benchmarks.analysis.problem import describe_unreachable_goal
from minegrid_benchmarks.execution.workers import LocalWorkers, WorkerDied, WorkerPool
from minegrid_benchmarks.jobs import Job
from minegrid_benchmarks.runs import Run
from minegrid_benchmarks.storage.store import Store
lazy from minegrid_benchmarks.execution.cluster import ClusterWorkers

PREVIEW_TASK = "minegrid_benchmarks.execution.training:preview_job"
TRAIN_TASK = "minegrid_benchmarks.execution.training:run_job"
WORKER_DIED_MESSAGE = "its worker process died on every attempt"
PROGRESS_INTERVAL = 10  # the minimum seconds between progress lines

ProgressCallback = Callable[[int], None]  # takes the number of newly completed units


def open_workers(jobs: int | None, scheduler: str | None) -> WorkerPool:
    if scheduler is None:
        return LocalWorkers(jobs)
    if jobs is not None:
        raise ValueError("--jobs cannot be used with --scheduler: a Dask worker runs one job")
    return ClusterWorkers(scheduler)


@contextmanager
def show_progress(
    total: int, unit: str, completed: int = 0, *, quiet: bool = False
) -> Iterator[ProgressCallback]:
    """Show a progress bar on a terminal, and otherwise print progress lines to stderr."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    start_time = last_print_time = time.monotonic()

    def advance(increment: int) -> None:
        nonlocal completed, last_print_time
        completed += increment
        progress_bar.update(task, completed=completed)
        if (
            not (quiet or console.is_terminal)
            and time.monotonic() - last_print_time >= PROGRESS_INTERVAL
        ):
            last_print_time = time.monotonic()
            elapsed_seconds = last_print_time - start_time
            console.print(f"Training: {completed:,} of {total:,} {unit}, {elapsed_seconds:,.0f} s")

    is_hidden = quiet or not console.is_terminal
    with Progress(
        *columns, console=console, refresh_per_second=2, disable=is_hidden
    ) as progress_bar:
        task = progress_bar.add_task("Training", total=total, completed=completed)
        yield advance


def print_env_notices(jobs: Sequence[Job], *, quiet: bool = False) -> None:
    """Print each default horizon, and warn if a goal is unreachable within the horizon."""
    for job in {job.env.label: job for job in jobs}.values():
        if job.has_default_horizon and not quiet:
            print(
                f"{job.env.label} sets no max_episode_steps, so episodes are truncated at "
                f"{job.env.options['max_episode_steps']:,} steps in training and scoring",
                file=sys.stderr,
            )
        with job.env.make() as env:
            if message := describe_unreachable_goal(env):
                warnings.warn(f"{job.env.label}: {message}", stacklevel=3)


def print_tracebacks(runs: Sequence[Run]) -> None:
    """Print the traceback of the first failed run of each algorithm."""
    for run in {run.algo: run for run in reversed(runs) if run.traceback}.values():
        heading = f"{run.algo} failed on {run.env.label}, seed {run.seed}:"
        print(heading, run.traceback.rstrip(), sep="\n", file=sys.stderr)


def preview_jobs(jobs: Sequence[Job], workers: WorkerPool) -> list[Run]:
    """Return a "missing" or "unsupported" run for each job. Invalid settings raise ValueError."""
    previews = dict(workers.map(PREVIEW_TASK, jobs))
    for index, preview in previews.items():
        if isinstance(preview, WorkerDied):
            raise ValueError(f"cannot build {jobs[index].algorithm.name}: {WORKER_DIED_MESSAGE}")
    return [previews[index] for index in range(len(jobs))]


def train_jobs(
    jobs: Sequence[Job], store: Store, workers: WorkerPool, advance: ProgressCallback
) -> None:
    """Train and store `jobs`, which come from `store.get_pending_jobs`."""
    for index, result in workers.map(TRAIN_TASK, jobs):
        run = (
            Run(jobs[index], "failed", WORKER_DIED_MESSAGE)
            if isinstance(result, WorkerDied)
            else result
        )
        # The runs of `jobs` share one MDP instance in memory.
        store.save(replace(run, job=jobs[index]))
        advance(1)


def run_comparison(
    jobs: Sequence[Job], store: Store, workers: WorkerPool, advance: ProgressCallback
) -> None:
    """Complete `jobs`, which come from `store.resume_jobs`. Each row is validated first."""
    pending_jobs = store.get_pending_jobs(jobs)
    # Reuse stored runs on a user-defined env only if its gamma and optimal value are unchanged.
    jobs_by_row = {
        job.key[:2]: job for job in [*(job for job in jobs if job.env.digest), *pending_jobs]
    }
    previews = preview_jobs(list(jobs_by_row.values()), workers)
    store.check_compatible(previews)
    store.write_plan(jobs)
    errors = {preview.job.key[:2]: preview.error for preview in previews}
    for job in pending_jobs:
        if error := errors[job.key[:2]]:
            store.save(Run(job, "unsupported", error))
            advance(1)
    train_jobs([job for job in pending_jobs if not errors[job.key[:2]]], store, workers, advance)
