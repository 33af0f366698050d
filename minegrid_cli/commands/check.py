"""`minegrid check`: run a user's training command, and report its faults."""

import signal
from functools import partial
from typing import Annotated, Literal

import typer

from minegrid_cli.errors import exit_interrupted
lazy from gym_minegrid.testing import check_command

# Statuses 1 and 2 are reserved for runtime and usage errors.
EXIT_STATUS = {"passed": 0, "fault": 3, "inconclusive": 4}


def check(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND",
            help="After --, your training command, with {env} where the env id goes.",
        ),
    ],
    gamma: Annotated[
        float | None, typer.Option(help="The discount that it should train with.")
    ] = None,
    gae_lambda: Annotated[
        float | None, typer.Option(help="The GAE λ that it should train with.")
    ] = None,
    observations: Annotated[
        Literal["box", "discrete"],
        typer.Option(help="The observation space. Only the probes offer a discrete one."),
    ] = "box",
    actions: Annotated[
        Literal["discrete", "multidiscrete", "box"], typer.Option(help="The action space.")
    ] = "discrete",
    time_limit_is_end: Annotated[
        bool,
        typer.Option("--time-limit-is-end", help="Not bootstrapping at a truncation is intended."),
    ] = False,
    method: Annotated[
        Literal["auto", "trace", "probes"],
        typer.Option(help="auto traces the update, and runs the probes if it cannot explain it."),
    ] = "auto",
    timeout: Annotated[float, typer.Option(help="Stop each run after this many seconds.")] = 600,
) -> None:
    """Find the faults in your own RL training code, by tracing its first updates.

    \b
    minegrid check -- python ppo.py --env-id {env}

    The check stops the command as soon as it has a result. The exit status is 0 if it passed, 3
    for a fault, 4 if the check is inconclusive, and 1 if the command failed.
    """
    # Handle termination signals like SIGINT, so that cleanup runs, unless they are
    # ignored, as under `nohup`.
    for signal_name in {"SIGTERM", "SIGHUP", "SIGBREAK"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, signal_name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, signal_name), signal.default_int_handler)
    try:
        result = check_command(
            command,
            gamma,
            observations=observations,
            actions=actions,
            time_limit_is_end=time_limit_is_end,
            gae_lambda=gae_lambda,
            method=method,
            timeout=timeout,
            progress=partial(typer.echo, err=True),
        )
    except KeyboardInterrupt:
        exit_interrupted("The command and its workers were terminated, and there is no result.")
    print(result)
    raise typer.Exit(EXIT_STATUS[result.outcome])
