"""Check a whole trainer from outside: trace its update, and fall back to behavioural probes."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal

from gym_minegrid.testing.result import CheckResult
from gym_minegrid.testing.trainer.session import ENV_PLACEHOLDER, Session
from gym_minegrid.testing.trainer.settings import CheckSettings, RunTrainer
lazy from gym_minegrid.testing.trainer.probes.runner import run_probes
lazy from gym_minegrid.testing.trainer.trace.runner import build_trace_result, run_trace

Observations = Literal["box", "discrete"]
Actions = Literal["discrete", "multidiscrete", "box"]
Method = Literal["auto", "trace", "probes"]


def check_trainer(
    train: Callable[[str], object],
    gamma: float | None = None,
    *,
    observations: Observations = "box",
    actions: Actions = "discrete",
    time_limit_is_end: bool = False,
    gae_lambda: float | None = None,
    method: Method = "auto",
    timeout: float = 600,
) -> CheckResult:
    """Run `train(env_id)`, stop it as soon as the result is known, and report its faults.

    The check traces the first updates of a PyTorch policy-gradient trainer. If that does not
    explain the trainer, it calls `train` again and examines what it learns on a set of probes.

    :param train: makes a new model, and its envs from the id, and trains; the probes need about
        50,000 steps
    :param gamma: the discount that it should train with; the probes need 0.8 to 0.999
    :param observations: "box" is a vector; "discrete" is an index, which only the probes offer
    :param actions: the type of the action space
    :param time_limit_is_end: not bootstrapping at a truncation is intended, and so no fault
    :param gae_lambda: the λ that it should train with
    :param method: "trace" or "probes" runs only that method
    :param timeout: the seconds after which each run is stopped
    :return: a `CheckResult`, which is true only if the check passed
    :raises ValueError: if it never made the env
    """
    if not callable(train):
        raise TypeError(f"train must be a function of an env id, not {train!r}")
    settings = CheckSettings(
        gamma, gae_lambda, observations, actions, time_limit_is_end, method, timeout
    )
    return _run_check(partial(Session.run_function, train=train), settings, lambda _: None)


def check_command(
    command: Sequence[str | os.PathLike[str]],
    gamma: float | None = None,
    *,
    observations: Observations = "box",
    actions: Actions = "discrete",
    time_limit_is_end: bool = False,
    gae_lambda: float | None = None,
    method: Method = "auto",
    timeout: float = 600,
    progress: Callable[[str], object] = lambda _: None,
) -> CheckResult:
    """As `check_trainer`, with the same options, for a program. This is `minegrid check`.

    :param command: the program and its arguments, with "{env}" for the env id. No shell reads
        them, and the program's output goes to stderr
    :param gamma: the discount that it should train with
    :param observations: "box" or "discrete"
    :param actions: the type of the action space
    :param time_limit_is_end: not bootstrapping at a truncation is intended
    :param gae_lambda: the λ that it should train with
    :param method: "trace" or "probes" runs only that method
    :param timeout: the seconds after which each run is stopped
    :param progress: called with each progress message
    :return: a `CheckResult`, which is true only if the check passed
    :raises ChildProcessError: if it cannot be started, or exits with an error
    :raises ValueError: if it never made the env
    """
    if isinstance(command, str | bytes) or not isinstance(command, Iterable):
        raise TypeError(f"command must be a list of arguments, not {command!r}")
    arguments = [str(argument) for argument in command]
    if not any(ENV_PLACEHOLDER in argument for argument in arguments):
        raise ValueError(
            f"the command must have {ENV_PLACEHOLDER} where the env id goes, as in: python ppo.py "
            f"--env-id {ENV_PLACEHOLDER} (in PowerShell, write '{ENV_PLACEHOLDER}' with the quotes)"
        )
    settings = CheckSettings(
        gamma, gae_lambda, observations, actions, time_limit_is_end, method, timeout
    )
    return _run_check(partial(Session.run_command, command=arguments), settings, progress)


def _run_check(
    run_trainer: RunTrainer, settings: CheckSettings, progress: Callable[[str], object]
) -> CheckResult:
    if settings.method == "probes":
        return run_probes(run_trainer, settings, progress, {})
    findings = run_trace(run_trainer, settings)
    if findings.faults or not findings.unexplained or not settings.can_fall_back:
        return build_trace_result(findings)
    reason = f"cannot explain this trainer: {findings.unexplained[0]}"
    progress(f"The trace {reason}. Running the probes.")
    # A sampling mismatch may only reduce sample efficiency, which the probes do not detect, so it
    # disables `can_pass`.
    can_pass = "sampling" not in findings.examined
    return run_probes(run_trainer, settings, progress, {"Trace": reason}, can_pass)
