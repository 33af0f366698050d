"""The state of one hyperparameter search, and its proposals from Optuna."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import optuna
from optuna import distributions

from minegrid_benchmarks.config.catalogue import FIRST_TUNING_SEED, TUNING_SOURCE
from minegrid_benchmarks.config.schema import Dimension, SearchRange, SearchSpace
from minegrid_benchmarks.jobs import Algorithm, Job, Settings
from minegrid_benchmarks.runs import Run, Span

RANDOM_TRIALS = 12
# Score bonus in progress units, since mean regret is insensitive to near-optimal paths.
OPTIMAL_POLICY_BONUS = 0.1


@dataclass
class Trial:
    number: int
    settings: Settings
    runs: list[Run] = field(default_factory=list)
    stage: int = 0  # the number of final stages completed

    @property
    def error(self) -> str:
        return next((run.error for run in self.runs if run.error), "")

    @property
    def score(self) -> float:
        return -math.inf if self.error else float(np.mean([_score_run(run) for run in self.runs]))


def _score_run(run: Run) -> float:
    if run.span is None:
        return run.compute_mean_value()
    return run.compute_mean(run.compute_progress()) + OPTIMAL_POLICY_BONUS * run.is_greedy_optimal()


@dataclass
class Search:
    """The tuning of one algorithm, on one env or on several together."""

    initial_jobs: list[Job]  # one per env
    space: SearchSpace
    user_space: SearchSpace  # search dimensions defined in the user's files
    definition: Settings  # the algorithm's user-defined settings outside the search space
    is_shared: bool = False  # whether the tuned settings apply to every env
    trials: list[Trial] = field(default_factory=list)
    spans: dict[str, Span | None] = field(default_factory=dict)  # keyed by env label
    unsupported_reason: str = ""

    @property
    def row(self) -> Algorithm:
        return self.initial_jobs[0].algorithm

    @property
    def scope(self) -> str:
        if self.is_shared:
            return "one setting for " + ", ".join(job.env.label for job in self.initial_jobs)
        return self.initial_jobs[0].env.title

    @property
    def ranked_trials(self) -> list[Trial]:
        """The trials in descending order of stage and then of score, with failed trials last."""
        return sorted(self.trials, key=lambda t: (t.score == -math.inf, -t.stage, -t.score))

    @property
    def best_trial(self) -> Trial | None:
        return next((trial for trial in self.ranked_trials if trial.score > -math.inf), None)

    def select_finalists(self, finalist_count: int) -> list[Trial]:
        """Return the best trials. Trial 0 always enters the first stage, as a control for noise."""
        return sorted(self.ranked_trials, key=lambda trial: trial.number + trial.stage > 0)[
            :finalist_count
        ]

    def create_jobs(self, trial: Trial, seeds: int, screen: float) -> list[Job]:
        """Return the trial's jobs, which stop after the fraction `screen` of their budgets."""
        setting_sources = self.row.chosen | dict.fromkeys(
            self.space if trial.number else (), TUNING_SOURCE
        )
        name = f"{self.row.name}-trial-{trial.number}{'-screen' * (screen < 1)}"
        row = replace(self.row, name=name, settings=trial.settings, chosen=setting_sources)
        stop_steps = [
            math.ceil(screen * j.budget) if screen < 1 else None for j in self.initial_jobs
        ]
        return [
            replace(job, algorithm=row, seed=seed, stop=stop)
            for seed in range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seeds)
            for job, stop in zip(self.initial_jobs, stop_steps, strict=True)
        ]

    def propose_trials(self, trial_numbers: range) -> list[Trial]:
        """Return the next trials, as a pure function of the finished ones."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        space = {name: _to_distribution(dimension) for name, dimension in self.space.items()}
        sampler = optuna.samplers.TPESampler(
            seed=trial_numbers.start, n_startup_trials=RANDOM_TRIALS
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in self.trials:
            params = {
                n: v for n, v in trial.settings.items() if is_in_dimension(self.space.get(n, []), v)
            }
            trial_distributions = {name: space[name] for name in params}
            study.add_trial(
                optuna.create_trial(
                    params=params, distributions=trial_distributions, value=trial.score
                )
            )
        return [
            Trial(
                n, self.row.settings | (self._round_settings(study.ask(space).params) if n else {})
            )
            for n in trial_numbers
        ]

    def _round_settings(self, settings: Settings) -> Settings:
        """Round to three digits before training, so that the TOML file has the evaluated values."""
        rounded_settings = {
            n: float(f"{v:.3g}") for n, v in settings.items() if isinstance(v, float)
        }
        return settings | {
            n: v for n, v in rounded_settings.items() if is_in_dimension(self.space[n], v)
        }

    def describe_outcome(self) -> str:
        search_label = f"{self.row.name}{', ' if self.is_shared else ' on '}{self.scope}"
        if self.unsupported_reason:
            return f"{search_label} cannot run: {self.unsupported_reason}"
        errors = [trial.error for trial in self.trials if trial.error]
        failure_clause = f"; {len(errors)} failed, the first with {errors[0]}" if errors else ""
        if (best_trial := self.best_trial) is None:
            return f"{search_label}: no trial finished{failure_clause}"
        trial_label = f"trial {best_trial.number} of {len(self.trials)}"
        return (
            f"{search_label}: {trial_label} is best, scoring {best_trial.score:.4g}{failure_clause}"
        )


def is_in_dimension(dimension: Dimension, value: Any) -> bool:
    if isinstance(dimension, SearchRange):
        return isinstance(value, int | float) and dimension.low <= value <= dimension.high
    return value in dimension


def _to_distribution(dimension: Dimension) -> distributions.BaseDistribution:
    if isinstance(dimension, list):
        return distributions.CategoricalDistribution(dimension)
    if isinstance(dimension.low, int) and isinstance(dimension.high, int):
        return distributions.IntDistribution(dimension.low, dimension.high, log=dimension.log)
    return distributions.FloatDistribution(dimension.low, dimension.high, log=dimension.log)
