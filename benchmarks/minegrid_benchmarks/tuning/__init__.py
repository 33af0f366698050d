"""`tune` gives every algorithm the same trials, seeds and steps. `minegrid tune` calls it."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import tomli_w

from gym_minegrid.files import write_atomically
from gym_minegrid.validation import validate_float, validate_int
from minegrid_benchmarks.config.catalogue import MASKED_ALGORITHM, Catalogue
from minegrid_benchmarks.config.schema import VERSION, SearchRange
from minegrid_benchmarks.execution import experiment
from minegrid_benchmarks.execution.workers import WorkerPool
from minegrid_benchmarks.jobs import Algorithm, Job, JobKey, Settings
from minegrid_benchmarks.storage.files import compute_digest, format_csv
from minegrid_benchmarks.storage.store import Store, open_store
from minegrid_benchmarks.tuning.search import Search, Trial, is_in_dimension

# A fixed number of trials per round makes the result independent of the number of workers.
ROUND_SIZE = 4
# The maximum of noisy scores is biased upward, so each stage reruns the top trials on more seeds.
FINAL_STAGES = ((8, 2), (3, 6))  # (trial count, multiple of the seed count)


def tune(
    envs: Sequence[str],
    algorithms: Sequence[str],
    configs: Sequence[Path],
    out: Path,
    *,
    trials: int,
    seeds: int,
    screen: float,
    suite: bool,
    steps: int | None,
    jobs: int | None,
    scheduler: str | None,
) -> None:
    """Search for settings and write the best to `out`. The parameters are the command's options."""
    if out.suffix != ".toml" or out.is_dir():
        raise ValueError(f"--out must name a .toml file, not {out}")
    validate_int("trials", trials, 1, 10_000)
    validate_int("seeds", seeds, 1, 1000)
    validate_float("screen", screen, 0.025, 1)
    directory = out.with_suffix(".trials")
    catalogue = Catalogue(configs, tuned=False, suite=suite, out=directory)
    searches = _create_searches(catalogue, envs, algorithms, steps, suite)
    initial_jobs = [job for search in searches for job in search.initial_jobs]
    run_count = _count_runs_per_seed(trials, screen) * seeds * len(initial_jobs)
    with open_store(directory) as store:
        with (
            closing(experiment.open_workers(jobs, scheduler)) as workers,
            experiment.show_progress(run_count, "runs") as advance_progress,
        ):
            runnable_searches = _prepare_searches(searches, screen, store, workers)
            _run_searches(
                runnable_searches, trials, seeds, screen, store, workers, advance_progress
            )
        experiment.print_tracebacks([r for s in searches for t in s.trials[:1] for r in t.runs])
        print(*(search.describe_outcome() for search in searches), sep="\n")
        if not any(search.best_trial for search in searches):
            raise ValueError("nothing could be tuned")
        _save_results(searches, out, directory)
    if not all(search.best_trial for search in runnable_searches):
        raise ValueError("every trial of some algorithm failed")


def _create_searches(
    catalogue: Catalogue, envs: Sequence[str], names: Sequence[str], steps: int | None, suite: bool
) -> list[Search]:
    """Return one search per algorithm and env, or with `suite` one per algorithm."""
    tunable_names = [name for name in catalogue.names if catalogue.get_search_space(name)]
    default_names = [name for name in tunable_names if name != MASKED_ALGORITHM]
    job_groups: dict[tuple[str, str], list[Job]] = {}
    for job in catalogue.create_jobs(
        envs, names, seeds=1, steps=steps, default_algorithms=default_names
    ):
        job_groups.setdefault((job.algorithm.name, "" if suite else job.env.label), []).append(job)
    searches = []
    for (name, _), jobs in job_groups.items():
        if name not in tunable_names:
            raise ValueError(f"{name} has no search space; give it an [algo.NAME.search] table")
        if any(job.algorithm != jobs[0].algorithm for job in jobs):
            raise ValueError(f"--suite needs one setting for all envs, but {name}'s vary by env")
        search_spaces = (
            catalogue.get_search_space(name),
            catalogue.get_search_space(name, user_only=True),
        )
        searches.append(Search(jobs, *search_spaces, catalogue.get_user_definition(name), suite))
    return searches


def _count_runs_per_seed(trials: int, screen: float) -> int:
    # With `screen` < 1, screening runs stop early and cannot be reused by FINAL_STAGES.
    run_count, previous_multiplier = trials, int(screen == 1)
    for finalist_count, seed_multiplier in FINAL_STAGES:
        run_count += min(trials, finalist_count) * (seed_multiplier - previous_multiplier)
        previous_multiplier = seed_multiplier
    return run_count


def _prepare_searches(
    searches: list[Search], screen: float, store: Store, workers: WorkerPool
) -> list[Search]:
    """Validate each initial job and each bound of a space, and return the runnable searches."""
    for search in searches:
        search.initial_jobs = store.resume_jobs(search.initial_jobs)
    jobs = [job for search in searches for job in search.initial_jobs]
    experiment.print_env_notices(jobs)
    all_previews = iter(experiment.preview_jobs(jobs, workers))
    for search in searches:
        previews = [next(all_previews) for _ in search.initial_jobs]
        store.check_compatible(previews)
        search.unsupported_reason = max(preview.error for preview in previews)
        search.spans = {preview.env.label: preview.span for preview in previews}
        if search.is_shared and not search.unsupported_reason and None in search.spans.values():
            raise ValueError("--suite takes only envs that can be scored exactly")
        row = _get_initial_row(search, previews[0].settings, screen, store)
        search.initial_jobs = [replace(job, algorithm=row) for job in search.initial_jobs]
    runnable_searches = [search for search in searches if not search.unsupported_reason]
    boundary_jobs = [
        replace(
            s.initial_jobs[0], algorithm=replace(s.row, settings=s.row.settings | {name: value})
        )
        for s in runnable_searches
        for name, values in s.space.items()
        for value in ((values.low, values.high) if isinstance(values, SearchRange) else values)
    ]
    experiment.preview_jobs(boundary_jobs, workers)
    return runnable_searches


def _get_initial_row(search: Search, defaults: Settings, screen: float, store: Store) -> Algorithm:
    """Return trial 0's row, with a value for each dimension. A stored trial keeps its defaults."""
    initial_trial = Trial(0, search.row.settings)
    row = store.resume_jobs(search.create_jobs(initial_trial, 1, screen))[0].algorithm
    explicit_settings = {
        name: value
        for name, value in (row.inherited or defaults).items()
        if name in search.space or defaults.get(name, value) != value
    }
    settings = {
        name: explicit_settings[name]
        for name in (*search.space, *explicit_settings)
        if name in explicit_settings
    }
    return replace(
        row, name=search.row.name, settings=settings | row.settings, chosen=search.row.chosen
    )


def _run_searches(
    searches: list[Search],
    trials: int,
    seeds: int,
    screen: float,
    store: Store,
    workers: WorkerPool,
    advance_progress: experiment.ProgressCallback,
) -> None:
    visited_keys: set[JobKey] = set()

    def run_trials(batch: list[tuple[Search, Trial]], seeds: int, screen: float) -> None:
        job_lists = [search.create_jobs(trial, seeds, screen) for search, trial in batch]
        new_jobs = [job for jobs in job_lists for job in jobs if job.key not in visited_keys]
        visited_keys.update(job.key for job in new_jobs)
        pending_jobs = store.get_pending_jobs(new_jobs)
        advance_progress(len(new_jobs) - len(pending_jobs))
        experiment.train_jobs(pending_jobs, store, workers, advance_progress)
        for (search, trial), jobs in zip(batch, job_lists, strict=True):
            # Set `span` from `search.spans`, since runs of format 1 do not store it.
            trial.runs = [replace(store.runs[j.key], span=search.spans[j.env.label]) for j in jobs]

    for first_trial_number in range(0, trials, ROUND_SIZE):
        batch = [
            (search, _restore_trial(search, trial, screen, store))
            for search in searches
            for trial in search.propose_trials(
                range(first_trial_number, min(first_trial_number + ROUND_SIZE, trials))
            )
        ]
        run_trials(batch, seeds, screen)
        for search, trial in batch:
            search.trials.append(trial)
    for finalist_count, seed_multiplier in FINAL_STAGES:
        batch = [
            (search, trial)
            for search in searches
            for trial in search.select_finalists(finalist_count)
        ]
        run_trials(batch, seeds * seed_multiplier, 1)
        for _, trial in batch:
            trial.stage += 1


def _restore_trial(search: Search, trial: Trial, screen: float, store: Store) -> Trial:
    """Give a stored trial its stored settings, since a built-in space may have changed."""
    run = store.runs.get(search.create_jobs(trial, 1, screen)[0].key)
    if run is None or run.status != "finished" or not trial.number:
        return trial
    stored_settings = run.settings | run.job.algorithm.settings
    if not all(
        is_in_dimension(values, stored_settings.get(name))
        for name, values in search.user_space.items()
    ):
        return trial  # the store rejects this trial and reports the changed setting
    return Trial(
        trial.number, {name: stored_settings.get(name, v) for name, v in trial.settings.items()}
    )


def _save_results(searches: list[Search], out: Path, directory: Path) -> None:
    text = _format_best_settings(searches, out.parent)
    if out.exists() and (previous_content := out.read_bytes()) != text.encode():
        backup_path = directory / f"earlier-{compute_digest(previous_content)}.toml"
        write_atomically(backup_path, previous_content)
        print(f"The earlier {out} is kept as {backup_path}")
    records = [
        {
            "env": " ".join(job.env.label for job in search.initial_jobs),
            "algo": search.row.name,
            "trial": trial.number,
            "seeds": len(trial.runs) // len(search.initial_jobs),
            "score": trial.score,
            "error": trial.error,
        }
        | {name: trial.settings.get(name, "") for name in search.space}
        for search in searches
        for trial in search.ranked_trials
    ]
    write_atomically(directory / "trials.csv", format_csv(records))
    write_atomically(out, text)
    print(f"Wrote {out}, for `minegrid compare --config`. Every trial is in {directory}/trials.csv")


def _format_best_settings(searches: list[Search], directory: Path) -> str:
    """Format the best settings as a TOML file in `directory`."""
    algorithm_tables: dict[str, Settings] = {}
    for search in searches:
        if (best_trial := search.best_trial) is None:
            continue
        row, job = search.row, search.initial_jobs[0]
        class_directory = row.directory or ""
        if class_directory and Path(class_directory).drive == directory.resolve().drive:
            class_directory = os.path.relpath(class_directory, directory.resolve())
        cls = Path(class_directory, row.cls).as_posix()
        algorithm_table = algorithm_tables.setdefault(row.name, {"class": cls} | search.definition)
        origin_description = f"best of {len(search.trials)} trials"
        if search.is_shared:
            algorithm_table |= {
                "tuned": f"{origin_description}, as {search.scope}"
            } | best_trial.settings
            del algorithm_table["env"]
        else:
            origin_description += f" of {job.budget:,} steps on {search.scope}"
            algorithm_table["env"][job.env.label] = {
                "tuned": origin_description
            } | best_trial.settings
    return "# Written by `minegrid tune`.\n" + tomli_w.dumps(
        {"version": VERSION, "algo": algorithm_tables}
    )
