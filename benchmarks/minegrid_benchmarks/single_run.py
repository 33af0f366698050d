"""`train_and_save` trains one model in this process. The `minegrid train` command calls it."""

import io
import math
import traceback
from collections.abc import Callable
from itertools import count
from pathlib import Path

from gym_minegrid.files import write_atomically
from minegrid_benchmarks.execution import experiment, training
from minegrid_benchmarks.execution.scoring import Policy
from minegrid_benchmarks.jobs import Job
from minegrid_benchmarks.runs import SAMPLED_EPISODES, TRAIN_MODEL, TRAIN_RUN, Run, save_run
from minegrid_benchmarks.storage.files import sanitize_file_name
from minegrid_benchmarks.storage.store import open_store


def prepare_run(job: Job, directory: Path | None, *, needs_policies: bool) -> Path:
    """Validate `job`, and return `directory` or else the first unused `runs/ALGO-N`."""
    preview = training.preview_job(job)
    if preview.error:
        raise ValueError(f"{preview.algo} cannot run on {job.env.label}: {preview.error}")
    if needs_policies and preview.optimum is None:
        raise ValueError(f"--watch needs an env that can be scored exactly, not {job.env.label}")
    experiment.print_env_notices([job])
    paths = (Path("runs", f"{sanitize_file_name(preview.algo)}-{index}") for index in count(1))
    return directory or next(path for path in paths if not path.exists())


def train_and_save(
    job: Job, directory: Path, on_policy: Callable[[int, Policy], None] | None = None
) -> None:
    """Train `job` unless `directory` already contains its run, and print the outcome."""
    with open_store(directory) as store:
        status_message = f"This run was already in {directory}, and is kept"
        if (run := store.get_trained_run(job)) is None:
            run, model_archive = _train_with_progress(job, on_policy)
            write_atomically(directory / TRAIN_MODEL, model_archive)
            save_run(run, directory / TRAIN_RUN)
            status_message = f"Saved in {directory}"
    print(_describe_run(run))
    print(
        f"{status_message}. See it: minegrid watch {directory}"
        if run.is_drawable
        else status_message
    )


def _train_with_progress(
    job: Job, on_policy: Callable[[int, Policy], None] | None
) -> tuple[Run, bytes]:
    reported_steps = 0

    def on_checkpoint(steps: int, policy: Policy | None) -> None:
        nonlocal reported_steps
        advance_progress(min(steps, job.budget) - reported_steps)
        reported_steps = min(steps, job.budget)
        if on_policy is not None and policy is not None:
            on_policy(steps, policy)

    try:
        with experiment.show_progress(job.budget, "steps") as advance_progress:
            run, model = training.train_model(job, on_checkpoint)
    except Exception as error:
        traceback.print_exc()
        raise ValueError(f"training failed: {training.describe_error(error)}") from None
    model.save(archive := io.BytesIO())
    return run, archive.getvalue()


def _describe_run(run: Run) -> str:
    scoring_method = f"mean of {SAMPLED_EPISODES} episodes"
    if run.optimum is not None:
        scoring_method = f"exact; the optimum is {run.optimum:.4g}"
    lines = [
        f"{run.algo} on {run.env.title}, seed {run.seed}: "
        f"{run.get_final('steps'):,.0f} steps in {run.get_final('seconds'):.3g} s",
        f"Value {run.get_final('value'):.4g}, or {run.get_final('greedy_value'):.4g} when greedy "
        f"({scoring_method})",
    ]
    if run.job.algorithm.chosen:
        lines.insert(1, f"Settings: {run.job.algorithm.origin}")
    if not math.isnan(success_rate := run.get_final("success_rate")):
        greedy_rate = run.get_final("greedy_success_rate")
        lines.append(
            f"Reaches the goal in {success_rate:.0%} of episodes, or {greedy_rate:.0%} when greedy"
        )
    return "\n".join(lines)
