"""Exact means of estimators that use a critic or off-policy episodes."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from gym_minegrid.env_model import UnsolvableError
from gym_minegrid.exact.finite_horizon import FiniteHorizonChain
from gym_minegrid.exact.infinite_horizon import InfiniteHorizonChain
from gym_minegrid.exact.task import Task
from gym_minegrid.mdp.model import Floats, Indices

MAX_STORED_VALUES = 2 * 10**7  # limit on outcomes × steps, since one array is stored per step
NEGLIGIBLE_PROBABILITY = 1e-12


class TabularCritic(NamedTuple):
    """A critic for GAE. With zero values and λ = 1, GAE is plain REINFORCE."""

    values: Floats  # [observation]
    bootstraps_truncation: bool


class Expectations:
    """Exact means for `policy` under `behaviour`'s episodes. Both are [observation, action]."""

    def __init__(self, task: Task, policy: Floats, behaviour: Floats) -> None:
        self._problem, self._gamma, self._horizon = task
        self._policy = policy.T[:, self._problem.observation]
        self._behaviour = behaviour.T[:, self._problem.observation]
        self._max_steps = MAX_STORED_VALUES // len(self._problem.pair)

    def _validate_step_count(self, step_count: int) -> None:
        if step_count > self._max_steps:
            raise UnsolvableError(
                f"time-dependent values are limited to {self._max_steps:,} steps for an MDP of "
                "this size; lower max_episode_steps, or check on a smaller MDP"
            )

    @cached_property
    def _values(self) -> Floats:
        """[time, state], with a single row for an infinite horizon."""
        if self._horizon is None:
            return InfiniteHorizonChain(self._problem, self._policy, self._gamma).values[None]
        self._validate_step_count(self._horizon)
        chain = FiniteHorizonChain(self._problem, self._policy, self._gamma, self._horizon)
        return np.array([values for _, values in chain.iter_values()])[::-1]

    def get_state_values(self, states: Indices) -> Floats:
        """[step]: the time-dependent value of each of an episode's `states`."""
        timesteps = np.arange(len(states)).clip(max=len(self._values) - 1)
        return np.asarray(self._values[timesteps, states])

    def _iter_occupancies(self, action_weights: Floats) -> Iterator[Floats]:
        """[state] at each time, until the horizon or until the total vanishes or diverges."""
        occupancy = self._problem.start
        for timestep in islice(count(), self._horizon):
            if not NEGLIGIBLE_PROBABILITY < occupancy.sum() < 1 / NEGLIGIBLE_PROBABILITY:
                return
            self._validate_step_count(timestep + 1)
            yield occupancy
            occupancy = self._problem.advance(action_weights * occupancy)

    def compute_mean_square_weight(self) -> float:
        """E[ρ²] for the importance weight ρ of a whole episode."""
        weights = self._policy**2 / np.where(self._behaviour > 0, self._behaviour, 1)
        weight_growth = weights.sum(axis=0) - 1
        return 1 + sum(
            float(occupancy @ weight_growth) for occupancy in self._iter_occupancies(weights)
        )

    def compute_gae_means(self, critic: TabularCritic, lambdas: Floats) -> Floats:
        """[with γ^t or without, λ, observation, action]: the mean of Σ_t (π/b)·A_t·∇log π.

        A_t is the λ-return minus a baseline, which has no effect on the mean.
        """
        problem, gamma = self._problem, self._gamma
        values = critic.values[problem.observation]
        shape = problem.n_actions, problem.n_states, len(lambdas)
        transitions = problem.transitions[:, :-1]
        targets = np.outer(values * critic.bootstraps_truncation, np.ones_like(lambdas))
        return_sums = np.zeros((2, *shape))
        for timestep, occupancy in reversed(
            list(enumerate(self._iter_occupancies(self._behaviour)))
        ):
            next_targets = np.asarray(transitions @ targets).reshape(shape)
            returns = problem.mean_reward[..., None] + gamma * next_targets
            weighted_returns = occupancy[:, None] * returns
            return_sums[0] += gamma**timestep * weighted_returns
            return_sums[1] += weighted_returns
            state_returns = np.einsum("as,asl->sl", self._behaviour, returns)
            targets = (1 - lambdas) * values[:, None] + lambdas * state_returns
        return_sums -= np.einsum("as,dasl->dsl", self._policy, return_sums)[:, None]
        state_gradients = np.einsum("as,dasl->dlas", self._policy, return_sums)
        observation_gradients = problem.sum_by_observation(
            state_gradients.reshape(-1, problem.n_states)
        )
        return np.moveaxis(observation_gradients.reshape(-1, *state_gradients.shape[:-1]), 0, 2)
