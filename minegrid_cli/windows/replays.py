"""The viewer's input: the policy checkpoints of one or more runs."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from gym_minegrid import exact
from gym_minegrid.drawing.rollout import get_world_env, validate_env_policy
from gym_minegrid.env_resolver import EnvDefinition, resolve_env
from gym_minegrid.mdp.model import Floats
from gym_minegrid.validation import format_suggestion, validate_choice
lazy from minegrid_benchmarks.runs import Run, load_run, load_runs, select_median_run

DEFAULT_ENV = "MineGrid6x6-v0"
BUILTIN_SOURCES = "optimal", "random"


class Checkpoint(NamedTuple):
    label: str  # timeline label, such as "1,000 steps"
    policy: Floats  # [observation, action]


@dataclass
class Replay:
    """Runs on one env, shown side by side."""

    label: str
    env: gym.Env[Any, Any]
    checkpoints: dict[str, list[Checkpoint]]  # keyed by run name
    is_training: bool = False  # whether training is still appending checkpoints

    @property
    def timeline(self) -> list[Checkpoint]:
        """The checkpoints of the longest run."""
        return max(self.checkpoints.values(), key=len)

    @cached_property
    def optimum(self) -> float | None:
        with suppress(exact.UnsolvableError):
            return exact.solve(self.env).value
        return None


def get_env_label(env: gym.Env[Any, Any]) -> str:
    spec = get_world_env(env).spec
    return spec.id if spec else type(env.unwrapped).__name__


def make_policy_replay(label: str, env: gym.Env[Any, Any], name: str, policy: ArrayLike) -> Replay:
    return Replay(label, env, {name: [Checkpoint("", validate_env_policy(env, policy))]})


def load_replays(source: str | None, env_name: str | None) -> list[Replay]:
    if source is not None and source not in BUILTIN_SOURCES:
        if not Path(source).exists():
            hint = format_suggestion(source, BUILTIN_SOURCES)
            raise ValueError(f"{source!r} is not a file, a directory, 'optimal' or 'random'{hint}")
        return _load_stored_replays(Path(source), env_name)
    env_definition = resolve_env(env_name or DEFAULT_ENV)
    if not (source or env_name):
        return [make_ascent_replay(env_definition)]
    world = get_world_env(env := env_definition.make()).world
    if source == "random":
        policy = np.full((world.mdp.n_observations, world.n_actions), 1 / world.n_actions)
    else:
        # "state" observations include the pickup mask, on which the optimal policy depends.
        env = env_definition.make(observation="state")
        policy = exact.solve(env).policy
    return [make_policy_replay(env_definition.label, env, f"{source or 'optimal'} policy", policy)]


def make_ascent_replay(env_definition: EnvDefinition, update_count: int = 30) -> Replay:
    """Train by exact gradient ascent, which needs neither sampling nor torch."""
    env = env_definition.make(observation="state")
    policies = enumerate(exact.ascend(env, natural=True, updates=update_count))
    checkpoints = [Checkpoint(f"{i} update{'s' * (i != 1)}", policy) for i, policy in policies]
    return Replay(env_definition.label, env, {"exact natural policy gradient": checkpoints})


def _load_stored_replays(path: Path, env_name: str | None) -> list[Replay]:
    """Build a replay for each env from each algorithm's median seed. Grids come first."""
    runs_by_env: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in load_runs(path) if path.is_dir() else [load_run(path)]:
        if run.is_drawable:
            runs_by_env[run.env.label][run.algo].append(run)
    if not runs_by_env:
        raise ValueError(
            f"only runs on MineGrid and corridor envs can be drawn, and {path} has none; "
            "for another env, run `minegrid watch model.zip --env ID`"
        )
    if env_name is not None:
        aliases = Path(env_name).name, Path(env_name).stem, env_name.rpartition(":")[2]
        matching_labels = (label for label in runs_by_env if label in aliases)
        label = validate_choice("--env", next(matching_labels, env_name), runs_by_env)
        runs_by_env = {label: runs_by_env[label]}
    replays = [_make_median_replay(list(group.values())) for group in runs_by_env.values()]
    return sorted(replays, key=lambda replay: -get_world_env(replay.env).world.n_actions)


def _make_median_replay(runs_by_algorithm: list[list[Run]]) -> Replay:
    env_definition = runs_by_algorithm[0][0].env
    replay = Replay(env_definition.title, env_definition.make(), {})
    for runs in runs_by_algorithm:
        run = select_median_run(runs)
        assert run.policies is not None
        seed_label = f"median of {len(runs)} seeds" if len(runs) > 1 else f"seed {run.seed}"
        replay.checkpoints[f"{run.algo}, {seed_label}"] = [
            Checkpoint(f"{steps:,} steps", validate_env_policy(replay.env, policy))
            for steps, policy in zip(run.checkpoint_steps, run.policies, strict=True)
        ]
    return replay
