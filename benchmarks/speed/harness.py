"""Measure the overhead of `minegrid compare`, and the speedup from a second worker.

    python benchmarks/speed/harness.py [--seeds N]

It runs the default comparison with one job and with two, then its jobs with and
without the harness. Give it two idle cores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from timing import format_number, print_environment, print_table

from gym_minegrid.env_model import get_declared_gamma
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution.workers import ONE_THREAD
from minegrid_benchmarks.jobs import Job

MINEGRID_COMMAND = [sys.executable, "-c", "from minegrid_cli.main import main; main()"]


def time_command(*arguments: str) -> float:
    start_time = perf_counter()
    subprocess.run([*MINEGRID_COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)
    return perf_counter() - start_time


def time_compare(seeds: int, jobs: int) -> tuple[float, float]:
    """Return the seconds of the whole command, and of report generation alone."""
    with tempfile.TemporaryDirectory() as output_directory:
        total_seconds = time_command(
            "compare", f"--seeds={seeds}", f"--jobs={jobs}", f"--out={output_directory}"
        )
        return total_seconds, time_command("report", output_directory)


def train_without_harness(job: Job) -> None:
    """Build and train the model as a plain script would: no callback, scores or files."""
    from minegrid_benchmarks.execution.models import build_model, make_envs

    with closing(make_envs(job)) as envs:
        build_model(job, envs, get_declared_gamma(job.env.make())).learn(job.budget)


def time_paired_jobs(jobs: list[Job]) -> tuple[float, float]:
    """Time the jobs without and with the harness, interleaved to cancel CPU speed drift."""
    from minegrid_benchmarks.execution.training import run_job
    from minegrid_benchmarks.storage.store import Store

    training_seconds = harness_seconds = 0.0
    with tempfile.TemporaryDirectory() as output_directory:
        store = Store(Path(output_directory))
        for job in jobs:
            if job.seed == 0:
                run_job(replace(job, budget=1))  # imports and compiles
            start_time = perf_counter()
            train_without_harness(job)
            training_end_time = perf_counter()
            store.save(run_job(job))
            training_seconds, harness_seconds = (
                training_seconds + training_end_time - start_time,
                harness_seconds + perf_counter() - training_end_time,
            )
    return training_seconds, harness_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds = parser.parse_args().seeds
    os.environ.update(ONE_THREAD)
    print_environment("stable-baselines3", "torch")

    with tempfile.TemporaryDirectory() as output_directory:
        time_command(
            "train", "--steps=1", f"--out={output_directory}"
        )  # fills the compiler's cache
    (one_job_seconds, report_seconds), (two_job_seconds, _) = (
        time_compare(seeds, 1),
        time_compare(seeds, 2),
    )
    training_seconds, harness_seconds = time_paired_jobs(Catalogue().create_jobs(seeds=seeds))
    overhead, speedup = harness_seconds / training_seconds - 1, one_job_seconds / two_job_seconds
    print_table(
        ["Measure", "Seconds", "Result"],
        [
            [f"Training alone, {seeds} seeds", training_seconds, ""],
            ["The same, scored and stored", harness_seconds, f"{overhead:+.1%}"],
            [f"`minegrid compare`, {seeds} seeds, one job", one_job_seconds, ""],
            ["The same, two jobs", two_job_seconds, f"{format_number(speedup)}×"],
            ["Of each, the report", report_seconds, ""],
        ],
    )


if __name__ == "__main__":
    main()
