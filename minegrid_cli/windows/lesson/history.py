"""A training run of the lesson's learner, with every intermediate value recorded."""

from functools import cache
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from gym_minegrid import exact
from gym_minegrid.drawing.rollout import get_world_env
from gym_minegrid.env import get_max_episode_steps
from gym_minegrid.exact.task import read_task
from gym_minegrid.learner import LEFT, Floats, Learner

ENV = gym.make("Corridor7-v0")
WORLD = get_world_env(ENV).world
START_CELL = int(WORLD.mdp.starts[0])
HORIZON = get_max_episode_steps(ENV) or 0
OPTIMAL_VALUE = exact.solve(ENV).value
ALWAYS_LEFT_VALUE = exact.evaluate(ENV, np.tile([1, 0], (WORLD.n_cells, 1))).value

EPISODE_COUNT = 50
SEED_COUNT = 4000
FAILURE_THRESHOLD = 0.4  # a policy with a lower value has converged to the low-reward exit


class LessonConfig(NamedTuple):
    learning_rate: float = 1.0
    use_critic: bool = False
    seed: int = 0
    actions: tuple[int, ...] = ()  # fixed actions for the first episode, in place of sampling
    initial_theta: float = 0.0
    initial_value: float = 0.0

    def __str__(self) -> str:
        baseline_label = "critic" if self.use_critic else "no"
        action_source = "fixed actions" if self.actions else f"seed {self.seed}"
        return f"α = {self.learning_rate:g} · {baseline_label} baseline · {action_source}"


class Snapshot(NamedTuple):
    """The agent's parameters between two episodes."""

    theta: Floats  # [cell]
    policy: Floats  # [cell, action]
    values: Floats  # the critic's value estimates, indexed by cell
    expected_return: float  # the exact value J of `policy`


class StepRecord(NamedTuple):
    cell: int
    p_left: float
    sample: float | None  # uniform in [0, 1); the action is left if it is below p_left
    action: int
    next_cell: int
    reward: float
    return_: float
    baseline: float
    advantage: float
    gradient: float  # derivative of log π(action|cell) with respect to θ(cell)
    delta_theta: float


class History:
    """One agent's training run. `snapshots[i]` is the policy that sampled `episodes[i]`.

    A demonstration shows the first `episode_count` episodes; later ones are sampled on demand.
    """

    def __init__(self, config: LessonConfig, episode_count: int = 0) -> None:
        self.config, self.episode_count = config, episode_count
        self._learner = Learner(config.learning_rate, config.use_critic)
        self._learner.theta[0, START_CELL] = config.initial_theta
        self._learner.values[0, START_CELL] = config.initial_value if config.use_critic else 0
        self.episodes: list[list[StepRecord]] = []
        self.snapshots = [self._take_snapshot()]
        self.get_episode(max(episode_count - 1, 0))
        self.final_snapshot = self.snapshots[episode_count]

    def get_episode(self, index: int) -> list[StepRecord]:
        while len(self.episodes) <= index:
            self._train_episode()
        return self.episodes[index]

    def _take_snapshot(self) -> Snapshot:
        theta, values = self._learner.theta[0].copy(), self._learner.values[0].copy()
        policy = _get_policies(self._learner)[0]
        return Snapshot(theta, policy, values, exact.evaluate(ENV, policy).value)

    def _train_episode(self) -> None:
        index, seed = len(self.episodes), self.config.seed
        actions = () if index else self.config.actions
        # A sample of 0 selects the left action, and a sample of 1 selects the right action.
        samples = np.array(actions) if actions else _sample_uniform(index, seed + 1)[:, seed]
        episode = self._learner.play(samples[:, None])
        returns = self._learner.score(episode)
        update_terms = self._learner.push(episode, returns)
        records = []
        for t, step in enumerate(episode):
            cell, action, reward, next_cell, _ = (column.tolist()[0] for column in step)
            p_left = self.snapshots[-1].policy[cell, LEFT]
            sample = None if actions else samples[t]
            step_terms = (column.item() for column in (returns[t], *update_terms[t]))
            records.append(StepRecord(cell, p_left, sample, action, next_cell, reward, *step_terms))
        self.episodes.append(records)
        self.snapshots.append(self._take_snapshot())


@cache
def compute_failure_rate(learning_rate: float, use_critic: bool) -> float:
    """Return the fraction of `SEED_COUNT` seeds that end below `FAILURE_THRESHOLD`."""
    learner = Learner(learning_rate, use_critic, agents=SEED_COUNT)
    for index in range(EPISODE_COUNT):
        episode = learner.play(_sample_uniform(index, SEED_COUNT))
        learner.push(episode, learner.score(episode))
    # Read the env only once, because `read_task` costs as much as a policy evaluation.
    task = read_task(ENV, None)
    values = (exact.Evaluation(task, policy).value for policy in _get_policies(learner))
    return sum(value < FAILURE_THRESHOLD for value in values) / SEED_COUNT


def _sample_uniform(episode_index: int, seed_count: int) -> Floats:
    """Return samples [step, seed]. A seed's column does not depend on `seed_count`."""
    return np.random.default_rng(episode_index).random((seed_count, HORIZON)).T


def _get_policies(learner: Learner) -> Floats:
    """Return probabilities [agent, cell, action]."""
    return np.stack([1 - learner.p_right(), learner.p_right()], axis=-1)
