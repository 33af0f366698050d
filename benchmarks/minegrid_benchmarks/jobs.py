"""The specification of a run: its env, algorithm, seed, budget and checkpoint schedule."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from gym_minegrid.env_resolver import EnvDefinition

Settings = dict[str, Any]
JobKey = tuple[str, str, int]
Schedule = Literal["dense", "uniform"]


@dataclass(frozen=True)
class Algorithm:
    """A row of a comparison: a class and its settings."""

    name: str
    cls: str  # "module:Class" or "file.py:Class"
    settings: Settings = field(default_factory=dict)
    source: str | None = None  # source code of file.py, so that workers need no shared file system
    imports: str = ""  # a digest of the user's other modules that the class imports
    origin: str = field(default="", compare=False)  # describes the source of the settings
    # Name of the built-in algorithm that this one extends, or "".
    base: str | None = field(default=None, compare=False)
    # Maps each user-specified setting to its source. Other settings are defaults,
    # which may change between releases.
    chosen: dict[str, str] = field(default_factory=dict, compare=False)

    # The remaining fields are not stored.
    directory: str | None = field(default=None, compare=False)  # the directory of file.py
    inherited: Settings = field(default_factory=dict, compare=False)  # stored runs' settings
    pickles: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)  # by token


@dataclass(frozen=True)
class Job:
    """All the inputs that determine a run's scores."""

    env: EnvDefinition
    algorithm: Algorithm
    seed: int
    budget: int  # in env steps
    stop: int | None = None  # the step at which `tune --screen` stops the run early
    schedule: Schedule = "dense"
    # True if the env defines no horizon.
    has_default_horizon: bool = field(default=False, compare=False)

    @property
    def key(self) -> JobKey:
        return self.env.label, self.algorithm.name, self.seed

    def get_next_checkpoint(self, steps: int, *, exact: bool) -> int:
        """Return the step count at which the checkpoint after one at `steps` is due."""
        if not exact:
            interval_count = 10
        elif self.schedule == "uniform" or steps >= self.budget / 20:
            interval_count = 40
        else:
            interval_count = 1000 if steps < self.budget / 100 else 200
        interval = math.ceil(self.budget / interval_count)
        return (steps // interval + 1) * interval

    def to_json(self) -> dict[str, Any]:
        job_fields = asdict(self)
        del job_fields["env"]["content"], job_fields["env"]["path"]
        for name in ("directory", "inherited", "pickles"):
            del job_fields["algorithm"][name]
        return job_fields

    @classmethod
    def from_json(cls, job_fields: dict[str, Any]) -> Job:
        env, algorithm = EnvDefinition(**job_fields["env"]), Algorithm(**job_fields["algorithm"])
        return replace(cls(**job_fields), env=env, algorithm=algorithm)
