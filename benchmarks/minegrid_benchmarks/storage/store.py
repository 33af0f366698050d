"""A results directory: its runs, its pending jobs and its lock."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gym_minegrid.files import PARTIAL_SUFFIX, write_atomically
from minegrid_benchmarks.jobs import Job, Schedule
from minegrid_benchmarks.runs import (
    TRAIN_MODEL,
    TRAIN_RUN,
    Run,
    attach_mdp,
    describe_differences,
    describe_env_differences,
    read_directory,
    read_run,
    save_run,
)
from minegrid_benchmarks.storage.files import sanitize_file_name
from minegrid_benchmarks.storage.migrations import FORMAT, adapt_job, migrate_job

PLAN_FILE = "plan.json"
REPORT_FILES = ("report.html", "runs.csv", "curves.csv", "table.md", "table.tex")


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Lock `directory` against other commands, and read it. A process's exit releases its lock."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise OSError(f"another command is using {directory}; wait, or change --out") from None
    except OSError as error:
        raise OSError(f"cannot use {directory} as a results directory: {error.strerror}") from None
    with lock:
        yield Store(directory)


class Store:
    """The runs in a directory, with final policies only. Use `open_store` to write to it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.runs = read_directory(directory, early_policies=False)

    @property
    def finished_runs(self) -> list[Run]:
        return [run for run in self.runs.values() if run.status == "finished"]

    @property
    def schedule(self) -> Schedule:
        """The checkpoint schedule of the stored runs, which new runs must share."""
        return next((run.job.schedule for run in self.finished_runs), "dense")

    def save(self, run: Run) -> None:
        """Write `run` to the first path with no finished run, since files can be renamed."""
        directory = self._get_env_directory(run.job) / sanitize_file_name(run.algo)
        paths = (directory / f"seed-{run.seed}{'+' * index}.npz" for index in count())
        save_run(run, next(p for p in paths if not p.exists() or read_run(p).status != "finished"))
        self.runs[run.job.key] = run.drop_early_policies()

    def get_pending_jobs(self, jobs: Sequence[Job]) -> list[Job]:
        finished_keys = {run.job.key for run in self.finished_runs}
        return [job for job in self.resume_jobs(jobs) if job.key not in finished_keys]

    def resume_jobs(self, jobs: Sequence[Job]) -> list[Job]:
        """Give `jobs` the schedule and settings of the stored runs, ignoring the current defaults.

        A job is rejected if the user has changed its definition.
        """
        reference_runs, schedule = _index_runs(self.finished_runs), self.schedule
        resumed_jobs = []
        for requested_job in jobs:
            job = replace(requested_job, schedule=schedule)
            if stored_run := reference_runs.get(job.key[:1]):
                job = adapt_job(job, stored_run.job)
                self._check_run(Run(job, "missing"), reference_runs)
            if stored_run := reference_runs.get(job.key[:2]):
                row = replace(
                    stored_run.job.algorithm,
                    directory=job.algorithm.directory,
                    pickles=job.algorithm.pickles,
                    inherited=stored_run.settings,
                )
                job = replace(job, algorithm=row)
            resumed_jobs.append(job)
        return resumed_jobs

    def check_compatible(self, runs: Iterable[Run]) -> None:
        reference_runs = _index_runs(self.finished_runs)
        for run in runs:
            self._check_run(run, reference_runs)

    def _check_run(self, run: Run, reference_runs: dict[tuple[str, ...], Run]) -> None:
        stored_run = reference_runs.get(run.job.key[:2]) or reference_runs.get(run.job.key[:1])
        if not stored_run or not (differences := describe_differences(stored_run, run)):
            return
        outdated_path = self.directory / "runs" / "*" / sanitize_file_name(run.algo)
        if describe_env_differences(stored_run, run):
            outdated_path = self._get_env_directory(run.job)
        raise ValueError(
            f"{self.directory} already contains other results for {stored_run.algo} on "
            f"{stored_run.env.label} ({differences}). To train again, move or delete "
            f"{outdated_path if (self.directory / 'runs').exists() else self.directory}; "
            "to keep both, choose another --out or another name"
        )

    def get_trained_run(self, job: Job) -> Run | None:
        """Return the run that `train` saved here for `job`. Any other content is rejected."""
        if not self.runs:
            self._check_absent([TRAIN_MODEL])
            return None
        run = self.runs.get(job.key)
        with suppress(ValueError):
            is_saved = all((self.directory / name).exists() for name in (TRAIN_RUN, TRAIN_MODEL))
            if is_saved and run and self.resume_jobs([job]):
                return run
        raise ValueError(f"{self.directory} already contains a different run; choose another --out")

    def check_report_is_replaceable(self) -> None:
        """Refuse to overwrite the files of an unrelated directory, which has no runs or plan."""
        with suppress(ValueError):
            if self.runs or self._read_plan():
                return
        self._check_absent([*REPORT_FILES, PLAN_FILE])

    def _check_absent(self, names: list[str]) -> None:
        for path in (self.directory / name for name in names):
            if path.exists():
                raise ValueError(
                    f"{path} would be replaced, and belongs to no run there; "
                    "move it, or choose another --out"
                )

    def write_plan(self, jobs: Sequence[Job]) -> None:
        """Record the requested jobs, so that a report can list the missing ones."""
        for temporary_file in self.directory.glob(f"runs/*/*/.seed-*{PARTIAL_SUFFIX}"):
            temporary_file.unlink()
        plan_rows: dict[tuple[str, str], dict[str, Any]] = {}
        for job in jobs:
            if job.key[:2] not in plan_rows:
                plan_rows[job.key[:2]] = {"job": job.to_json(), "seeds": []}
            plan_rows[job.key[:2]]["seeds"].append(job.seed)
        plan = {"format": FORMAT, "rows": [*plan_rows.values()]}
        write_atomically(self.directory / PLAN_FILE, json.dumps(plan))

    def get_report_runs(self) -> list[Run]:
        """Return the stored runs, and a "missing" run for each planned job that has none."""
        planned_runs = {job.key: Run(job, "missing") for job in self._read_plan()}
        reference_runs = _index_runs(planned_runs.values()) | _index_runs(self.finished_runs)

        def is_current(run: Run) -> bool:
            """An unfinished run with other settings is not part of the current row."""
            groups = reference_runs.keys() & {run.job.key[:1], run.job.key[:2]}
            return run.status == "finished" or not any(
                describe_differences(reference_runs[group], run) for group in groups
            )

        runs = planned_runs | {key: run for key, run in self.runs.items() if is_current(run)}
        return list(filter(is_current, runs.values()))

    def _read_plan(self) -> list[Job]:
        path, jobs = self.directory / PLAN_FILE, []
        if not path.exists():
            return []
        try:
            plan = json.loads(path.read_bytes())
            for row in plan["rows"]:
                job = Job.from_json(migrate_job(row["job"], plan["format"]))
                job = attach_mdp(job, self._get_env_directory(job))
                jobs += [replace(job, seed=int(seed)) for seed in row["seeds"]]
        except LookupError, TypeError, ValueError:
            raise ValueError(f"{path} is corrupt; delete it to continue") from None
        return jobs

    def _get_env_directory(self, job: Job) -> Path:
        return self.directory / "runs" / sanitize_file_name(job.env.label)


def _index_runs(runs: Iterable[Run]) -> dict[tuple[str, ...], Run]:
    """Return the first run of each env and of each row, which represents the others."""
    return {group: r for r in reversed(list(runs)) for group in (r.job.key[:1], r.job.key[:2])}
