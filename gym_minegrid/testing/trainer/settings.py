"""The validated options of one check."""

from collections.abc import Callable
from dataclasses import dataclass

from gym_minegrid.testing.trainer.session import Session
from gym_minegrid.validation import validate_bool, validate_choice, validate_float

MIN_PROBE_GAMMA, MAX_PROBE_GAMMA = 0.8, 0.999

# Runs the trainer in a Session until the trainer exits or the stop predicate returns True.
type RunTrainer = Callable[[Session, Callable[[], bool]], None]


@dataclass(frozen=True)
class CheckSettings:
    gamma: float | None
    gae_lambda: float | None
    observations: str
    actions: str
    time_limit_is_end: bool
    method: str
    timeout: float

    def __post_init__(self) -> None:
        validate_choice("observations", self.observations, ["box", "discrete"])
        validate_choice("actions", self.actions, ["discrete", "multidiscrete", "box"])
        validate_choice("method", self.method, ["auto", "trace", "probes"])
        validate_bool("time_limit_is_end", self.time_limit_is_end)
        validate_float("timeout", self.timeout, 0)
        if self.gae_lambda is not None:
            validate_float("gae_lambda", self.gae_lambda, 0, 1)
        if self.gamma is not None:
            needs_probes = self.method == "probes" or self.observations == "discrete"
            gamma_bounds = (MIN_PROBE_GAMMA, MAX_PROBE_GAMMA) if needs_probes else (0, 1)
            validate_float("gamma", self.gamma, *gamma_bounds)

    @property
    def can_fall_back(self) -> bool:
        """Whether the probes may run after a trace that explains nothing."""
        return self.method == "auto" and (self.gamma is None or self.gamma >= MIN_PROBE_GAMMA)

    def get_env_config(self) -> dict[str, object]:
        gamma = None if self.gamma is None else float(self.gamma)
        return {"gamma": gamma, "observations": self.observations, "actions": self.actions}
