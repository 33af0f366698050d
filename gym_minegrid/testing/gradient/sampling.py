"""Vectorised sampling of episodes from an MDP's tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np

from gym_minegrid.exact.task import Task
from gym_minegrid.mdp.model import Floats, Indices, Mask


class _EpisodeArrays(NamedTuple):
    observations: Indices
    actions: Indices
    rewards: Floats


class Episode(_EpisodeArrays):
    """One complete episode, as `check_gradient` passes it to an estimator.

    It unpacks as `observations, actions, rewards`.

    :param observations: [step], the observation before each action
    :param actions: [step], the actions
    :param rewards: [step], the reward of each action
    :ivar truncated: whether it reached the horizon without terminating
    :ivar final_observation: the observation after the last step
    """

    truncated: bool
    final_observation: int
    _get_values: Callable[[], Floats]

    @property
    def terminated(self) -> bool:
        """Whether it reached a terminal state. Exactly one of this and `truncated` is true."""
        return not self.truncated

    @property
    def values(self) -> Floats:
        """[step + 1]: each state's exact value, given the remaining time. The last is 0."""
        return np.append(self._get_values(), 0.0)


@dataclass(frozen=True)
class SampledSteps:
    """Concatenated episodes. Episode i is `offsets[i]:offsets[i + 1]` of each [step] array."""

    offsets: Indices
    indices_by_time: list[Indices]
    times: Indices
    states: Indices
    observations: Indices
    actions: Indices
    rewards: Floats
    next_observations: Indices
    terminated: Mask

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def dones(self) -> Mask:
        return np.append(self.times[1:] == 0, True)

    def sum_discounted(self, terms: Floats, decay: float) -> Floats:
        """[step]: Σ_{k≥t} decay^(k-t)·terms[k], within the step's episode."""
        discounted_sums, decays = np.append(terms, 0.0), decay * ~self.dones
        for indices in reversed(self.indices_by_time):
            discounted_sums[indices] += decays[indices] * discounted_sums[indices + 1]
        return discounted_sums[:-1]

    def accumulate_product(self, factors: Floats) -> Floats:
        """[step]: Π_{k≤t} factors[k], within the step's episode."""
        products = factors.copy()
        for indices in self.indices_by_time[1:]:
            products[indices] *= products[indices - 1]
        return products

    def sum_per_episode(self, terms: Floats) -> Floats:
        """[step]: the sum over the step's whole episode."""
        return np.add.reduceat(terms, self.offsets[:-1]).repeat(self.lengths)

    def iter_episodes(self, get_state_values: Callable[[Indices], Floats]) -> Iterator[Episode]:
        for start, stop in pairwise(self.offsets.tolist()):
            episode_slice = slice(start, stop)
            episode = Episode(
                self.observations[episode_slice],
                self.actions[episode_slice],
                self.rewards[episode_slice],
            )
            episode.truncated = not self.terminated[stop - 1]
            episode.final_observation = self.next_observations.item(stop - 1)
            episode._get_values = partial(get_state_values, self.states[episode_slice])
            yield episode


def sample_episodes(
    task: Task, policy: Floats, episode_count: int, rng: np.random.Generator
) -> SampledSteps:
    problem, _, horizon = task
    # With outcomes sorted by state, state s covers [s, s + 1) of their cumulative probability, so
    # one uniform sample selects both the action and the next state.
    probabilities = problem.compute_flow(policy[problem.observation].T)
    support = np.flatnonzero(probabilities)
    support = support[np.argsort(problem.state[support], kind="stable")]
    cumulative_probabilities = probabilities[support].cumsum()
    state_offsets = np.searchsorted(problem.state[support], np.arange(problem.n_states + 1))

    active_episodes = np.arange(episode_count)
    states = rng.choice(problem.n_states, episode_count, p=problem.start)
    active_by_time, outcomes_by_time = [], []
    for _ in islice(count(), horizon):
        sampled_indices = np.searchsorted(
            cumulative_probabilities, states + rng.random(len(states))
        )
        outcomes = support[
            sampled_indices.clip(state_offsets[states], state_offsets[states + 1] - 1)
        ]
        active_by_time.append(active_episodes)
        outcomes_by_time.append(outcomes)
        nonterminal_mask = problem.successor[outcomes] < problem.n_states
        active_episodes, states = (
            active_episodes[nonterminal_mask],
            problem.successor[outcomes[nonterminal_mask]],
        )
        if not active_episodes.size:
            break

    lengths = np.bincount(np.concatenate(active_by_time))
    offsets = np.r_[0, lengths.cumsum()]
    indices_by_time = [
        offsets[active_episodes] + timestep
        for timestep, active_episodes in enumerate(active_by_time)
    ]
    outcomes = np.empty(offsets[-1], np.intp)
    outcomes[np.concatenate(indices_by_time)] = np.concatenate(outcomes_by_time)
    actions, states = np.divmod(problem.pair[outcomes], problem.n_states)
    return SampledSteps(
        offsets,
        indices_by_time,
        times=np.arange(offsets[-1]) - offsets[:-1].repeat(lengths),
        states=states,
        observations=problem.observation[states],
        actions=actions,
        rewards=problem.reward[outcomes],
        next_observations=problem.next_observation[outcomes].astype(np.intp),
        terminated=problem.successor[outcomes] == problem.n_states,
    )
