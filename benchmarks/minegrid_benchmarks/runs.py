"""A run and its file: a NumPy archive of arrays and one JSON header, with nothing pickled."""

import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.env_resolver import EnvDefinition
from gym_minegrid.files import write_atomically
from gym_minegrid.mdp.model import Floats
from minegrid_benchmarks.jobs import Job, JobKey, Settings
from minegrid_benchmarks.storage.migrations import FORMAT, migrate_env, migrate_header

TRAIN_RUN = "run.npz"
TRAIN_MODEL = "model.zip"
TARGET_PROGRESS = 0.95  # normalised progress threshold for a solved env
TIE_TOLERANCE = 1e-3  # relative tolerance for equality with the optimal value
SAMPLED_EPISODES = 20  # episodes per evaluation if an env has no exact solution
CURVES = ("steps", "seconds", "value", "greedy_value", "success_rate", "greedy_success_rate")

Status = Literal["finished", "failed", "unsupported", "missing"]


class Span(NamedTuple):
    """The values at a progress of 0 and 1."""

    uniform_value: float  # the value of the uniform random policy
    # The optimal value or, with aliased states, the value of the best memoryless policy found.
    best_value: float

    @property
    def target(self) -> float:
        """The value that counts as solving the env."""
        rounding_error = 1e-6 * abs(self.best_value)  # policies are stored as float32
        return self.best_value - max(
            (1 - TARGET_PROGRESS) * (self.best_value - self.uniform_value), rounding_error
        )

    def compute_progress(self, values: Floats) -> Floats:
        """Normalise `values` to [0, 1]."""
        if self.uniform_value >= self.target:  # the uniform policy is optimal
            return np.asarray(values >= self.target, float)
        return np.clip((values - self.uniform_value) / (self.best_value - self.uniform_value), 0, 1)


@dataclass(frozen=True, eq=False)
class Run:
    """The result of a job. Only a finished run has curves.

    :param job: the env, algorithm, seed, budget and checkpoint schedule
    :param status: "finished", "failed", "unsupported" or "missing"
    :param error: why it did not finish, in one line
    :param optimum: the optimal value; None where scores come from sampled episodes
    :param target: the value that counts as solving the env
    :param gamma: the discount of the scores
    :param settings: all the settings in effect, defaults included
    :param parts: a description of each of the model's networks and optimizers
    :param machine: the hardware and library versions
    :param curves: steps, seconds, value, greedy_value, success_rate and greedy_success_rate, each
        [checkpoint]
    :param policies: [checkpoint, observation, action], where scoring is exact
    :param span: the values at a progress of 0 and 1; None where scores are sampled, and in format 1
    :param traceback: of the exception that ended a failed run
    :param description: the first docstring line of a user's algorithm class
    :param clock: whether the `seconds` curve holds "cpu" or "wall" time
    :param cpu_seconds: the CPU time of the whole run; None in formats 1 and 2
    :param wall_seconds: the wall time of the whole run; None in formats 1 and 2
    """

    job: Job
    status: Status = "finished"
    error: str = ""
    optimum: float | None = None
    target: float | None = None
    gamma: float = 1.0
    settings: Settings = field(default_factory=dict)
    parts: dict[str, str] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    curves: dict[str, Floats] = field(default_factory=dict)
    policies: NDArray[np.floating[Any]] | None = None
    span: Span | None = None
    traceback: str = ""
    description: str = ""
    clock: Literal["cpu", "wall"] = "wall"
    cpu_seconds: float | None = None
    wall_seconds: float | None = None

    @property
    def env(self) -> EnvDefinition:
        return self.job.env

    @property
    def algo(self) -> str:
        return self.job.algorithm.name

    @property
    def seed(self) -> int:
        return self.job.seed

    @property
    def checkpoint_steps(self) -> NDArray[np.int64]:
        return self.curves["steps"].astype(np.int64)

    @property
    def is_drawable(self) -> bool:
        return self.policies is not None and self.env.is_drawable

    def drop_early_policies(self) -> Run:
        """Return a copy that keeps only `policies[-1]`, to save memory."""
        return self if self.policies is None else replace(self, policies=self.policies[-1:].copy())

    def get_final(self, curve: str) -> float:
        return float(self.curves[curve][-1])

    def compute_cost_to_target(self) -> tuple[float, float]:
        """Return the steps and seconds at the first checkpoint that meets the target, or infinity.

        The steps are rounded down to the schedule, so that batch sizes do not break ties.
        """
        is_target_reached = self.curves["value"] >= (
            math.inf if self.target is None else self.target
        )
        # Clear the leading True entries, unless `target` is met at every checkpoint.
        is_target_reached[: is_target_reached.argmin()] = False
        if not is_target_reached.any():
            return math.inf, math.inf
        index, steps, is_exact = is_target_reached.argmax(), 0, self.optimum is not None
        actual_steps = self.curves["steps"][index]
        while (
            scheduled_steps := self.job.get_next_checkpoint(steps, exact=is_exact)
        ) <= actual_steps:
            steps = scheduled_steps
        return float(steps), self.curves["seconds"][index]

    def compute_mean(self, curve: Floats) -> float:
        """Return the area under `curve` up to the budget, divided by the budget."""
        steps, budget = self.curves["steps"], self.job.budget
        integration_steps = np.append(steps[steps < budget], budget)
        return float(
            np.trapezoid(np.interp(integration_steps, steps, curve), integration_steps) / budget
        )

    def compute_mean_value(self) -> float:
        return self.compute_mean(self.curves["value"])

    def compute_progress(self) -> Floats:
        """Return the progress at each checkpoint; NaN without a span."""
        values = self.curves["value"]
        return self.span.compute_progress(values) if self.span else np.full_like(values, np.nan)

    def is_greedy_optimal(self) -> bool:
        """Whether the final greedy policy's value is within TIE_TOLERANCE of the optimum."""
        if self.optimum is None:
            return False
        return self.optimum - self.get_final("greedy_value") <= TIE_TOLERANCE * abs(self.optimum)


def save_run(run: Run, path: Path) -> None:
    names = [
        run_field.name
        for run_field in fields(run)
        if run_field.name not in ("job", "curves", "policies")
    ]
    header = {"format": FORMAT, "job": run.job.to_json()} | {n: getattr(run, n) for n in names}
    arrays: dict[str, Any] = {"header": np.bytes_(json.dumps(header)), **run.curves}
    if run.policies is not None:
        arrays["policies"] = run.policies
    mdp_path = _get_mdp_directory(path) / f"{run.env.digest}.npz"
    if run.env.is_mdp_file and run.env.content and not mdp_path.exists():
        write_atomically(mdp_path, run.env.content)
    archive = io.BytesIO()
    np.savez(archive, allow_pickle=False, **arrays)
    write_atomically(path, archive.getvalue())


def read_run(path: Path, mdp_cache: dict[str, bytes] | None = None) -> Run:
    """Read a run file of any status, with its MDP. Runs share the contents in `mdp_cache`."""
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays["header"].item())
            is_supported = (version := header.pop("format")) in range(1, FORMAT + 1)
            run = _parse_run(migrate_header(header, version), arrays) if is_supported else None
        except Exception:  # zipfile and NumPy raise many exception types for corrupt data
            raise ValueError(f"{path} is corrupt, or is not a run file") from None
    if run is None:
        raise ValueError(f"{path} has format {version}; this version reads up to format {FORMAT}")
    return replace(run, job=attach_mdp(run.job, _get_mdp_directory(path), mdp_cache))


def _parse_run(header: dict[str, Any], arrays: dict[str, Any]) -> Run:
    job = Job.from_json(header.pop("job"))
    if header.get("span") is not None:
        header["span"] = Span(*header["span"])
    if header["status"] != "finished":
        return Run(job, **header)
    curves = {name: arrays[name].astype(float) for name in CURVES}
    return Run(job, **header, curves=curves, policies=arrays.get("policies"))


def _get_mdp_directory(run_path: Path) -> Path:
    """An MDP is stored once: in the directory of a `train` run, or else in that of its env."""
    return run_path.parent if run_path.name == TRAIN_RUN else run_path.parent.parent


def attach_mdp(job: Job, directory: Path, cache: dict[str, bytes] | None = None) -> Job:
    """Return a stored job with its env migrated, and with its MDP file if `directory` has it."""
    env, cache = job.env, {} if cache is None else cache
    if env.is_mdp_file:
        path = directory / f"{env.digest}.npz"
        if not (re.fullmatch("[0-9a-f]+", env.digest) and path.is_file()):
            return job
        if env.digest not in cache:
            cache[env.digest] = path.read_bytes()
        env = replace(env, content=cache[env.digest])
    return replace(job, env=migrate_env(env))


def load_run(path: str | Path) -> Run:
    """Read a finished run from its file, or from the directory that `minegrid train` wrote."""
    path = Path(path)
    run = read_run(path / TRAIN_RUN if path.is_dir() else path)
    if run.status != "finished":
        raise ValueError(f"{path} contains a run that did not finish: {run.error}")
    return run


def read_directory(directory: Path, *, early_policies: bool = True) -> dict[JobKey, Run]:
    """Read runs by the keys in their headers, and reject finished ones that are incompatible."""
    runs: dict[JobKey, Run] = {}
    first_runs: dict[tuple[str, ...], tuple[Path, Run]] = {}
    mdp_cache: dict[str, bytes] = {}
    paths = [*directory.glob(TRAIN_RUN), *directory.glob("runs/*/*/seed-*.npz")]
    for path in sorted(paths, key=lambda path: (path.parent, len(path.name), path.name)):
        run = read_run(path, mdp_cache)
        run = run if early_policies else run.drop_early_policies()
        key = run.job.key
        for group in ((), key[:1], key[:2]) if run.status == "finished" else ():
            first_path, first_run = first_runs.setdefault(group, (path, run))
            if differences := describe_differences(first_run, run):
                raise ValueError(
                    f"{first_path} and {path} are incompatible runs ({differences}) and cannot "
                    "be pooled; move one kind to another directory"
                )
        if key not in runs or runs[key].status != "finished":
            runs[key] = run
    return runs


def load_runs(folder: str | Path) -> list[Run]:
    """Read stored runs. It needs only the plain install, and runs no code that the files name.

    :param folder: the directory that `compare` or `minegrid train` wrote
    :return: every finished run, sorted by env, algorithm and seed
    """
    runs = [run for run in read_directory(Path(folder)).values() if run.status == "finished"]
    if not runs:
        raise ValueError(f"{folder} contains no finished runs")
    return sorted(runs, key=lambda run: run.job.key)


def select_median_run(runs: Sequence[Run]) -> Run:
    """Return the run with the lower median final value."""
    return sorted(runs, key=lambda run: (run.get_final("value"), run.seed))[(len(runs) - 1) // 2]


def describe_differences(old_run: Run, new_run: Run) -> str:
    """Return why two runs cannot be in one directory, or "" if they can.

    Either run may be pending. A property that only one of them records is not compared.
    """
    if old_run.job.schedule != new_run.job.schedule:
        return f"their checkpoint schedules are {old_run.job.schedule} and {new_run.job.schedule}"
    if old_run.env.label != new_run.env.label:
        return ""
    if (differences := describe_env_differences(old_run, new_run)) or old_run.algo != new_run.algo:
        return differences
    algorithms = old_run.job.algorithm, new_run.job.algorithm
    if (
        algorithms[0].imports
        and algorithms[1].imports
        and algorithms[0].imports != algorithms[1].imports
    ):
        return "a module that the class imports has changed"
    property_names = {
        "class",
        "source file",
        "--screen's last step",
        *algorithms[0].chosen,
        *algorithms[1].chosen,
    }
    if algorithms[0].base is not None and not new_run.settings:
        property_names.add("base")
    if old_run.settings and new_run.settings:
        property_names |= {
            *algorithms[0].settings,
            *algorithms[1].settings,
            *(old_run.settings.keys() & new_run.settings),
        }
        property_names.discard("preset")  # a preset is compared through its expanded settings
    return _describe_changes(
        *(_select_properties(run, property_names) for run in (old_run, new_run))
    )


def describe_env_differences(old_run: Run, new_run: Run) -> str:
    """Return how the envs, budgets or scoring of two runs differ, or "" if they do not."""
    if old_run.env.digest and new_run.env.digest and old_run.env.digest != new_run.env.digest:
        return "the env's file or code has changed"
    envs = (
        {"id": r.env.plain_id, "steps": r.job.budget} | r.env.options for r in (old_run, new_run)
    )
    if (differences := _describe_changes(*envs)) or not (old_run.settings and new_run.settings):
        return differences
    scoring_properties = (
        {"the scores' discount": r.gamma, "the optimum": r.optimum} for r in (old_run, new_run)
    )
    return _describe_changes(*scoring_properties, tolerance=1e-6)


def _select_properties(run: Run, names: set[str]) -> Settings:
    row = run.job.algorithm
    properties = {"class": row.cls, "source file": row.source, "base": row.base}
    merged_properties = (
        properties | {"--screen's last step": run.job.stop} | row.settings | run.settings
    )
    return {name: merged_properties[name] for name in names & merged_properties.keys()}


def _describe_changes(old_fields: Settings, new_fields: Settings, *, tolerance: float = 0) -> str:
    def is_equal(old_value: Any, new_value: Any) -> bool:
        if isinstance(old_value, float) and isinstance(new_value, float):
            return math.isclose(old_value, new_value, rel_tol=tolerance, abs_tol=tolerance)
        return bool(old_value == new_value)

    return "; ".join(
        f"the {name} has changed"
        if name in ("layout", "source file")
        else f"{name} was {old_fields.get(name, 'unset')}, now {new_fields.get(name, 'unset')}"
        for name in sorted(old_fields | new_fields)
        if not is_equal(old_fields.get(name), new_fields.get(name))
    )
