"""`compare` trains, scores and reports. The `minegrid compare` command calls it."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from gym_minegrid.validation import validate_bool
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.config.objects import encode_value
from minegrid_benchmarks.config.schema import Config, parse_config
from minegrid_benchmarks.execution import experiment
from minegrid_benchmarks.jobs import Job, Settings
from minegrid_benchmarks.storage.store import Store, open_store
lazy from minegrid_benchmarks import report
lazy from minegrid_benchmarks.analysis import summary

StrPath = str | PathLike[str]
ARGUMENTS_PATH = Path("compare()")  # replaces a TOML file's name in messages and origins


@dataclass(frozen=True)
class Comparison:
    """The requested runs. `pandas.DataFrame` accepts `rows` and `curves`.

    :param rows: one per run, with the columns of runs.csv
    :param curves: one per checkpoint of each finished run
    :param report: the path of the HTML report, which covers every run in the directory
    """

    rows: list[dict[str, Any]] = field(repr=False)
    curves: list[dict[str, Any]] = field(repr=False)
    report: Path
    _results: list[Any] = field(repr=False, compare=False)  # typed as Any to avoid importing SciPy

    @property
    def answer(self) -> str:
        """The report's summary of these runs, as text."""
        return report.format_answer(self._results)


def compare(
    envs: StrPath | Iterable[StrPath] | Mapping[str, StrPath | Settings] = (),
    algorithms: str | type | Iterable[str | type] | Mapping[str, str | type | Settings] = (),
    *,
    suite: bool = False,
    seeds: int = 10,
    first_seed: int = 0,
    steps: int | None = None,
    settings: str = "tuned",
    config: StrPath | Iterable[StrPath] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    out: StrPath | None = None,
    quiet: bool = False,
) -> Comparison:
    """Train algorithms over several seeds and write a report. Call it again to resume.

    :param envs: ids, map files or .npz files; if empty, MineGrid6x6-v0 and Corridor7-v0. Or a dict
        from a name to one of those, or to the keys of an ``[env]`` table:
        ``{"icy": {"id": "map.txt", "slip": 0.1}}``
    :param algorithms: names, or subclasses of SB3's ``BaseAlgorithm``; if empty, the default rows.
        Or a dict from a name to one of those, or to the keys of an ``[algo]`` table:
        ``{"mine": {"class": MyA2C, "base": "a2c", "learning_rate": 1e-3}}``
    :param suite: give each built-in algorithm one setting for all envs, which was tuned on other
        tasks. The default envs are then the suite's eight, and there are two more default rows
    :param seeds: runs per algorithm and env
    :param first_seed: the lowest seed
    :param steps: each run's budget; if None, the env's own, or 100,000
    :param settings: "tuned", "default" (each library's own) or "both"
    :param config: TOML files, which the settings given here override
    :param jobs: concurrent runs; if None, one per core
    :param scheduler: the address of a Dask scheduler, whose workers then train the runs
    :param out: the directory for the runs and the report; if None, "results" or "suite"
    :param quiet: print no progress, tracebacks or results
    :return: the rows and curves. A failed run raises nothing: its row has the error
    """
    default_directory = "suite" if validate_bool("suite", suite) else "results"
    output_directory = Path(default_directory if out is None else out)
    pickles: dict[str, bytes] = {}
    env_names, env_tables = _parse_envs(envs)
    algorithm_names, algorithm_tables = _parse_algorithms(algorithms, pickles)
    configs: list[Path | Config] = [Path(file) for file in _to_list(config)]
    configs.append(parse_config(ARGUMENTS_PATH, {"env": env_tables, "algo": algorithm_tables}))
    catalogue = Catalogue(configs, suite=suite, out=output_directory)
    requested_jobs = catalogue.create_jobs(
        env_names,
        algorithm_names,
        seeds=seeds,
        first_seed=first_seed,
        steps=steps,
        settings=settings,
    )
    requested_jobs = [
        replace(j, algorithm=replace(j.algorithm, pickles=pickles)) for j in requested_jobs
    ]
    with open_store(output_directory) as store:
        store.check_report_is_replaceable()
        planned_jobs = store.resume_jobs(requested_jobs)
        reused_count = len(planned_jobs) - len(store.get_pending_jobs(planned_jobs))
        experiment.print_env_notices(planned_jobs, quiet=quiet)
        if not quiet:
            _print_reuse_notices(requested_jobs, planned_jobs, reused_count, store)
        with (
            closing(experiment.open_workers(jobs, scheduler)) as workers,
            experiment.show_progress(
                len(planned_jobs), "runs", reused_count, quiet=quiet
            ) as advance_progress,
        ):
            experiment.run_comparison(planned_jobs, store, workers, advance_progress)
        report.write_report(store.get_report_runs(), output_directory, quiet=quiet)
    runs = [store.runs[job.key] for job in planned_jobs]
    if not quiet:
        experiment.print_tracebacks(runs)
    results = summary.summarise_runs(runs)
    run_records, curves = summary.get_run_records(results), summary.get_curve_records(results)
    return Comparison(run_records, curves, output_directory / "report.html", results)


def rebuild_report(directory: Path) -> None:
    """Write and print the report of the runs in `directory`, without training."""
    if not (directory.is_dir() and Store(directory).runs):
        raise ValueError(
            f"{directory} contains no runs; `minegrid compare --out {directory}` writes some"
        )
    with open_store(directory) as store:
        report.write_report(store.get_report_runs(), directory, quiet=False)


def _print_reuse_notices(
    requested_jobs: list[Job], planned_jobs: list[Job], reused_count: int, store: Store
) -> None:
    if reused_count:
        print(
            f"Reusing {reused_count} of {len(planned_jobs)} runs from {store.directory}",
            file=sys.stderr,
        )
    job_pairs = zip(requested_jobs, planned_jobs, strict=True)
    changed_names = (
        requested_job.algorithm.name
        for requested_job, planned_job in job_pairs
        if requested_job.algorithm.settings != planned_job.algorithm.settings
    )
    if names := ", ".join(dict.fromkeys(changed_names)):
        print(f"Keeping the settings that {store.directory} has for {names}", file=sys.stderr)


def _to_list(value: Any) -> list[Any]:
    with suppress(TypeError):
        return [value] if isinstance(value, str | type) else list(value)
    return [value]


def _parse_envs(envs: Any) -> tuple[list[str], dict[str, Settings]]:
    """Return the envs' names and the equivalent [env] tables."""
    items: Any = envs.items() if isinstance(envs, Mapping) else [(e, {}) for e in _to_list(envs)]
    names, config_tables = [], {}
    for name, env in items:
        if not isinstance(name, str | PathLike) or not isinstance(env, str | PathLike | Mapping):
            raise TypeError(
                "an env is an id or a file, since each worker makes its own. Register yours with "
                "gym.register, or give options as in {'icy': {'id': 'FrozenLake-v1', ...}}"
            )
        names.append(fspath(name))
        if table := dict(env) if isinstance(env, Mapping) else {"id": env}:
            config_tables[fspath(name)] = encode_value(table)
    return names, config_tables


def _parse_algorithms(
    algorithms: Any, pickles: dict[str, bytes]
) -> tuple[list[str], dict[str, Settings]]:
    """Return the algorithms' names and the equivalent [algo] tables."""
    if not isinstance(algorithms, Mapping):
        items, algorithms = _to_list(algorithms), {}
        for item in items:
            if algorithms.setdefault(name := getattr(item, "__name__", str(item)), item) != item:
                raise ValueError(f"two algorithms are named {name}: name them in a dict")
    config_tables = {}
    for name, algorithm in algorithms.items():
        if not isinstance(name, str) or not isinstance(algorithm, str | type | Mapping):
            raise TypeError(
                "an algorithm is a name or a class, since each run builds its own model; with "
                f"settings, {{'mine': {{'class': A2C, ...}}}}. It cannot be {algorithm!r:.60}"
            )
        key = "base" if isinstance(algorithm, str) else "class"
        table = dict(algorithm) if isinstance(algorithm, Mapping) else {key: algorithm}
        if table and algorithm != name:
            config_tables[name] = encode_value(table, pickles)
    return list(algorithms), config_tables
