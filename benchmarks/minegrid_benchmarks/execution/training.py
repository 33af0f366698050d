"""Running one job: timed training, with untimed scoring at each checkpoint."""

import gc
import math
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from gym_minegrid.env_resolver import EnvDefinition
from gym_minegrid.mdp.model import Floats
from minegrid_agents import PeriodicCallback
from minegrid_benchmarks.execution import models
from minegrid_benchmarks.execution.loading import register_env
from minegrid_benchmarks.execution.scoring import Policy, Score, Scorer
from minegrid_benchmarks.jobs import Job
from minegrid_benchmarks.runs import CURVES, Run

# No run uses PREVIEW_SEED, so a failure on one run's seed cannot reject an algorithm.
PREVIEW_SEED = 999_999_999
LIBRARIES = (
    "gym-minegrid",
    "gymnasium",
    "stable-baselines3",
    "sb3-contrib",
    "torch",
    "numpy",
    "numba",
)
LIBRARY_MODULES = ("stable_baselines3.", "sb3_contrib.", "minegrid_agents.", "minegrid_benchmarks.")

CheckpointHook = Callable[[int, Policy | None], None]  # takes the step count and the policy table

_scorers: dict[str, Scorer] = {}
_warmed_up_rows: set[tuple[str, str, str]] = set()


class _EarlyStop(Exception):
    """Stops a run. Returning False from `on_step` would disable REINFORCE's compiled loop."""


class CheckpointRecorder(PeriodicCallback):
    """Records the scores at each checkpoint, and the time spent outside scoring."""

    def __init__(self, job: Job, scorer: Scorer, hook: CheckpointHook | None = None) -> None:
        super().__init__(job.budget)
        self.job, self.scorer, self.hook = job, scorer, hook
        self.steps: list[int] = []
        self.times: list[Floats] = []  # wall and CPU seconds
        self.scores: list[Score] = []
        self.policies: list[Policy] = []
        self._start_times = _read_clocks()

    def visit(self) -> None:
        elapsed_seconds, steps = _read_clocks() - self._start_times, self.model.num_timesteps
        score, policy = self.scorer.score(self.model)
        if not math.isfinite(score.value):
            raise FloatingPointError(f"the policy's value is {score.value} after {steps:,} steps")
        self.steps.append(steps)
        self.times.append(elapsed_seconds)
        self.scores.append(score)
        if policy is not None:
            self.policies.append(policy)
        if self.hook is not None:
            self.hook(steps, policy)
        if self.job.stop is not None and steps >= self.job.stop:
            raise _EarlyStop
        self.due = self.job.get_next_checkpoint(steps, exact=policy is not None)
        self._start_times = _read_clocks() - elapsed_seconds


def _read_clocks() -> Floats:
    return np.array([time.perf_counter(), time.process_time()])


def train_model(job: Job, hook: CheckpointHook | None = None) -> tuple[Run, BaseAlgorithm]:
    """Return the finished run and its model. `hook` is called at each checkpoint."""
    torch.set_num_threads(1)
    scorer = get_scorer(job.env)
    _warm_up(job, scorer)
    with closing(scorer), closing(models.make_envs(job)) as envs:
        recorder = CheckpointRecorder(job, scorer, hook)
        model = models.build_model(job, envs, scorer.declared_gamma)
        run = _create_pending_run(job, model, scorer)
        with suppress(_EarlyStop):
            model.learn(job.budget, callback=recorder)
        scorer.check_envs(envs)
    if not recorder.steps:
        raise RuntimeError(f"{type(model).__name__}.learn never called its callback")
    wall_seconds, cpu_seconds = np.transpose(recorder.times)
    # CPU time is independent of system load, but excludes GPU time and env
    # subprocesses. Runs with the uniform schedule use wall time, to match stored
    # runs. Windows has a 16 ms CPU clock resolution.
    uses_cpu_time = (
        scorer.optimum is not None
        and model.device.type == "cpu"
        and job.schedule == "dense"
        and sys.platform != "win32"
    )
    seconds = cpu_seconds if uses_cpu_time else wall_seconds
    curves = np.array([recorder.steps, seconds, *np.transpose(recorder.scores)], float)
    run = replace(
        run,
        status="finished",
        parts=models.describe_parts(model),
        machine=describe_machine(),
        curves=dict(zip(CURVES, curves, strict=True)),
        policies=np.stack(recorder.policies) if recorder.policies else None,
        clock="cpu" if uses_cpu_time else "wall",
        cpu_seconds=float(cpu_seconds[-1]),
        wall_seconds=float(wall_seconds[-1]),
    )
    return run, model


def run_job(job: Job) -> Run:
    """Return the finished run, or a failed run with its traceback."""
    try:
        return train_model(job)[0]
    except (Exception, SystemExit) as error:
        return Run(job, "failed", describe_error(error), traceback=traceback.format_exc())
    finally:
        # Models have reference cycles and large buffers. gc.freeze() excludes the remaining
        # objects from later collections, which would inflate the next run's measured time.
        gc.collect()
        gc.freeze()


def preview_job(job: Job) -> Run:
    """Build the model and return a "missing" or "unsupported" run, or raise ValueError."""
    torch.set_num_threads(1)
    try:
        models.validate_settings(job.algorithm)
        scorer = get_scorer(job.env)
        with closing(models.make_envs(job)) as envs:
            scorer.check_envs(envs)
            model = models.build_model(replace(job, seed=PREVIEW_SEED), envs, scorer.declared_gamma)
            scorer.check_model(model)
        return _create_pending_run(job, model, scorer)
    except NotImplementedError as error:  # SB3 raises this for an unsupported observation space
        return Run(job, "unsupported", str(error) or "it does not support this env")
    except Exception as error:
        if isinstance(error, AssertionError) and "as action spaces" in str(error):
            return Run(job, "unsupported", f"it does not support {envs.action_space} actions")
        error_message = (
            str(error) if isinstance(error, ValueError | TypeError) else describe_error(error)
        )
        raise ValueError(f"{job.algorithm.name} on {job.env.label}: {error_message}") from None


def get_scorer(env: EnvDefinition) -> Scorer:
    register_env(env)
    if repr(env) not in _scorers:
        _scorers[repr(env)] = Scorer(env)
    return _scorers[repr(env)]


def _create_pending_run(job: Job, model: BaseAlgorithm, scorer: Scorer) -> Run:
    settings = models.get_effective_settings(job.algorithm, model)
    run = Run(job, "missing", "", scorer.optimum, scorer.target, scorer.gamma, settings)
    cls = type(model)
    docstring = "" if cls.__module__.startswith(LIBRARY_MODULES) else cls.__doc__ or ""
    return replace(run, span=scorer.span, description=docstring.strip().partition("\n")[0])


def _warm_up(job: Job, scorer: Scorer) -> None:
    """Run one update per row and process, so that imports and compilation are never timed."""
    key = job.env.label, job.algorithm.name, job.algorithm.cls
    if key not in _warmed_up_rows:
        with closing(models.make_envs(job)) as envs:
            model = models.build_model(job, envs, scorer.declared_gamma)
            recorder = CheckpointRecorder(replace(job, budget=1, stop=None), scorer)
            model.learn(1, callback=None if scorer.optimum is None else recorder)
        _warmed_up_rows.add(key)


def describe_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@cache
def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(errors="replace").splitlines() if cpuinfo.exists() else []
    processor_names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "processor": f"{next(processor_names, platform.processor())}, {os.cpu_count()} cores",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    } | {library: version(library) for library in LIBRARIES}
