"""`minegrid compare | tune | train | report`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from minegrid_cli.errors import exit_interrupted, exit_with_error, require_extra
lazy from minegrid_benchmarks import comparison, single_run, tuning
lazy from minegrid_benchmarks.config.catalogue import Catalogue
lazy from minegrid_benchmarks.runs import TRAIN_RUN
lazy from minegrid_cli.windows.live import watch_training

RESUME_MESSAGE = "Finished runs are kept: the same command does the rest."

EnvOption = Annotated[
    list[str] | None,
    typer.Option(
        help="An env id, a map file or an MDP's .npz file; repeatable.",
        show_default="MineGrid6x6-v0, Corridor7-v0",
    ),
]
StepsOption = Annotated[
    int | None, typer.Option(help="Steps per run.", show_default="100,000; corridor 10,000")
]
ConfigOption = Annotated[
    list[Path] | None, typer.Option(help="A TOML file of algorithms and settings; repeatable.")
]
JobsOption = Annotated[
    int | None, typer.Option(help="Concurrent runs.", show_default="one per core")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


def compare(
    env: EnvOption = None,
    algo: Annotated[
        list[str] | None,
        typer.Option(
            help="An algorithm; repeatable. Also clipped, trpo, maskable-ppo, q-learning, "
            "NAME-default, or your own.",
            show_default="reinforce, reinforce-textbook, actor-critic, a2c, ppo, dqn",
        ),
    ] = None,
    suite: Annotated[
        bool,
        typer.Option("--suite", help="Eight tasks, with one setting per algorithm for them all."),
    ] = False,
    seeds: Annotated[int, typer.Option(help="Runs per algorithm and env.")] = 10,
    first_seed: Annotated[int, typer.Option(help="The lowest seed.")] = 0,
    steps: StepsOption = None,
    settings: Annotated[
        str, typer.Option(help="tuned, default (each library's own) or both, side by side.")
    ] = "tuned",
    config: ConfigOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The output directory.", show_default="results, or suite")
    ] = None,
) -> None:
    """Train algorithms over several seeds and write a report. Run it again to resume."""
    with _report_training_errors(RESUME_MESSAGE, scheduler):
        run_records = comparison.compare(
            env or (),
            algo or (),
            suite=suite,
            seeds=seeds,
            first_seed=first_seed,
            steps=steps,
            settings=settings,
            config=config or (),
            jobs=jobs,
            scheduler=scheduler,
            out=out,
        ).rows
    if failed_rows := [row for row in run_records if row["status"] == "failed"]:
        exit_with_error(
            f"{len(failed_rows)} of {len(run_records)} runs failed, "
            "and the same command retries them. "
            + "The first was {algo} on {env}, seed {seed}: {error}".format_map(failed_rows[0])
        )
    if all(row["status"] == "unsupported" for row in run_records):
        exit_with_error("{algo} cannot run on {env}: {error}".format_map(run_records[0]))


def report(
    directory: Annotated[Path, typer.Argument(help="What `compare` wrote.")] = Path("results"),
) -> None:
    """Rebuild a comparison's report, tables and figures without training."""
    comparison.rebuild_report(directory)


def tune(
    env: EnvOption = None,
    algo: Annotated[
        list[str] | None,
        typer.Option(help="An algorithm; repeatable.", show_default="all with a search space"),
    ] = None,
    trials: Annotated[int, typer.Option(help="Settings to try per algorithm and env.")] = 48,
    seeds: Annotated[int, typer.Option(help="Runs per trial; finalists get up to six times.")] = 4,
    screen: Annotated[
        float, typer.Option(help="Before the finals, stop each run at this fraction of its steps.")
    ] = 1.0,
    suite: Annotated[
        bool,
        typer.Option("--suite", help="Find one setting for all the envs, or the practice tasks."),
    ] = False,
    steps: StepsOption = None,
    config: ConfigOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    out: Annotated[Path, typer.Option(help="The TOML file to write.")] = Path("tuned.toml"),
) -> None:
    """Give each algorithm the same search for settings. Run it again to resume."""
    with _report_training_errors(RESUME_MESSAGE, scheduler):
        tuning.tune(
            env or (),
            algo or (),
            config or (),
            out,
            trials=trials,
            seeds=seeds,
            screen=screen,
            suite=suite,
            steps=steps,
            jobs=jobs,
            scheduler=scheduler,
        )


def train(
    env: Annotated[
        str, typer.Option(help="An env id, a map file or an MDP's .npz file.")
    ] = "MineGrid6x6-v0",
    algo: Annotated[str, typer.Option(help="Any algorithm that `compare` takes.")] = "reinforce",
    seed: Annotated[int, typer.Option(help="The same seed gives the same run.")] = 0,
    steps: StepsOption = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; repeatable."),
    ] = None,
    config: ConfigOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show the policy as it learns.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="The output directory.", show_default="runs/ALGO-N")
    ] = None,
) -> None:
    """Train one algorithm, and save its scores, its policies and its SB3 model."""
    interrupt_message = "Training had not finished, so nothing was saved."
    with _report_training_errors(interrupt_message):
        catalogue = Catalogue(config or (), overrides or ())
        [job] = catalogue.create_jobs([env], [algo], seeds=1, first_seed=seed, steps=steps)
        output_directory = single_run.prepare_run(job, out, needs_policies=watch)
    run_training = _report_training_errors(interrupt_message)(
        partial(single_run.train_and_save, job, output_directory)
    )
    if watch and not (output_directory / TRAIN_RUN).exists():
        watch_training(job.env.make(), run_training, algo)
    else:
        run_training()


@contextmanager
def _report_training_errors(interrupt_message: str, scheduler: str | None = None) -> Iterator[None]:
    """Report a missing extra or Ctrl-C in one line."""
    try:
        with require_extra("train" if scheduler is None else "cluster"):
            yield
    except KeyboardInterrupt:
        exit_interrupted(interrupt_message)
