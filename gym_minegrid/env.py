"""The Gymnasium environments: a base class that steps any MDP, and a subclass for each id."""

from array import array
from collections.abc import Iterator
from itertools import islice, pairwise
from operator import index
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

from gym_minegrid import grids
from gym_minegrid.env_base import METADATA, MDPEnvMixin, make_invalid_action_error
from gym_minegrid.maps.layout import Layout
from gym_minegrid.mdp.arrays import build_mdp
from gym_minegrid.mdp.model import MDP, Floats, freeze_array
from gym_minegrid.world import World

MAX_P_STATES = 200_000

_NOT_RESET = -1
_MAX_CACHE_SIZE = 2**16
_StepResult = tuple[int, float, bool, bool, int]  # state delta, reward, terminated, success, pickup
Transitions = dict[int, dict[int, list[tuple[float, int, float, bool]]]]


class MDPEnv(MDPEnvMixin, gym.Env[Any, Any]):
    """Steps any MDP. `state` is the current state, and `collected` has one bit per pickup."""

    metadata = METADATA

    def __init__(
        self, problem: World | MDP, observation: str = "position", render_mode: str | None = None
    ) -> None:
        self.observation_space = self._setup_problem(problem, observation, render_mode)
        mdp = self._mdp
        self.action_space = gym.spaces.Discrete(mdp.n_actions)
        self._initial_spaces = self.observation_space, self.action_space
        self.state = _NOT_RESET
        self.collected = 0
        # Cache outcomes lazily as Python scalars, since array indexing is slower. Equal results
        # share an entry, which reduces CPU cache misses on a large map.
        self._cache: list[_StepResult | None] = [None]
        self._index_by_result: dict[_StepResult, int] = {}
        # A step from state _NOT_RESET indexes the last n_actions entries, which stay 0.
        self._index_by_outcome = array("H", [0]) * (len(mdp.reward) + mdp.n_actions)
        self._n_actions, self._is_stochastic = mdp.n_actions, mdp.has_chance
        self._has_goal = mdp.has_goal
        self._fixed_start = mdp.starts.item() if len(mdp.starts) == 1 else None
        self._P: Transitions | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
        fixed_start = self._fixed_start
        self.state = (
            int(self._mdp.draw_starts(self.np_random.random()))
            if fixed_start is None
            else fixed_start
        )
        self.collected = 0
        if self.render_mode == "human":
            self.render()
        return self.state if self._observes_index else self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, n_actions = self.state, self._n_actions
        try:
            action_index = action if type(action) is int else index(action)
        except TypeError:
            action_index = -1
        if not 0 <= action_index < n_actions or type(action) is bool:
            raise make_invalid_action_error(self._problem, action)
        outcome = state * n_actions + action_index
        if self._is_stochastic and state >= 0:
            outcome = self._mdp.draw_outcome(outcome, (self._np_random or self.np_random).random())

        step_result = self._cache[self._index_by_outcome[outcome]] or self._cache_outcome(outcome)
        state_delta, reward, terminated, success, pickup_bit = step_result
        self.state = state = state + state_delta
        if pickup_bit and not self.collected & pickup_bit:
            self.collected |= pickup_bit
            reward = self._mdp.pickup_reward

        if self.render_mode == "human":
            self.render()
        info = {"is_success": success} if self._has_goal else {}
        return state if self._observes_index else self._observe(), reward, terminated, False, info

    def render(self) -> Any:
        return self._render_state(self._get_states(), self.collected)

    def close(self) -> None:
        self._close_renderer()

    @property
    def P(self) -> Transitions:
        """Toy-text transitions: `P[s][a]` lists (probability, next state, reward, terminated)."""
        if self._P is None:
            n_states = self._count_toy_text_states()
            offsets, *columns = (column.tolist() for column in self._mdp.with_pickups()[:5])
            outcomes = list(zip(*columns, strict=True))
            outcomes_by_pair = (outcomes[start:stop] for start, stop in pairwise(offsets))
            outcomes_by_state = (
                enumerate(islice(outcomes_by_pair, self._n_actions)) for _ in range(n_states)
            )
            self._P = _ReadOnlyDict(enumerate(map(_ReadOnlyDict, outcomes_by_state)))
        return self._P

    @property
    def initial_state_distrib(self) -> Floats:
        """Toy-text start probabilities, by state."""
        mdp, n_states = self._mdp, self._count_toy_text_states()
        return freeze_array(np.bincount(mdp.starts, mdp.start_probability, n_states))

    def _count_toy_text_states(self) -> int:
        # Raises AttributeError, so that `hasattr(env, "P")` returns False.
        mdp = self._mdp
        if self.observation_mode != "state" and (mdp.n_pickups or not self._observes_index):
            raise AttributeError(
                "P and initial_state_distrib need an observation that indexes the full state; "
                "make the env with observation='state'"
            )
        if (n_states := mdp.n_states << mdp.n_pickups) > MAX_P_STATES:
            raise AttributeError(f"P is limited to {MAX_P_STATES:,} states, not {n_states:,}")
        return n_states

    def _get_states(self) -> int:
        if self.state < 0:
            raise ResetNeeded("call reset() before step(), render() or action_masks()")
        return self.state

    def _cache_outcome(self, outcome: int) -> _StepResult:
        state = self._get_states()
        next_state, reward, terminated, success, pickup = self._mdp.read_outcome(outcome)
        step_result = next_state - state, reward, terminated, success, pickup >= 0 and 1 << pickup
        cache_index = self._index_by_result.get(step_result, 0)
        if not cache_index and len(self._cache) < _MAX_CACHE_SIZE:
            cache_index = self._index_by_result[step_result] = len(self._cache)
            self._cache.append(step_result)
        self._index_by_outcome[outcome] = cache_index
        return step_result

    def _observe(self) -> int | NDArray[np.float32]:
        mdp, observation_mode = self._mdp, self._observation_mode
        if observation_mode == "state":
            return self.collected * mdp.n_states + self.state
        observation = mdp.observation.item(self.state)
        if observation_mode == "position":
            return observation
        one_hot = np.zeros(mdp.n_observations, np.float32)
        one_hot[observation] = 1
        return one_hot


class _ReadOnlyDict(dict[int, Any]):
    """A level of `P`. Tools expect a `dict`, which `frozendict` does not subclass."""

    def __setitem__(self, key: int, value: Any) -> NoReturn:
        raise TypeError("P is read-only; for other dynamics, pass arrays to FiniteMDP-v0")

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReadOnlyDict, (dict(self),)


class WorldEnv(MDPEnv):
    """An env whose problem is a `World`, so that it can be drawn."""

    @property
    def cell(self) -> int:
        return self.state


class MineGridEnv(WorldEnv):
    """`MineGrid6x6-v0` and `MineGrid-v0`: a robot crosses a minefield to the goal.

    The actions are 0 up, 1 down, 2 left and 3 right. A mine or a goal terminates the episode, and
    `info["is_success"]` is true at a goal. See :doc:`/environments`.

    :param layout: the map, as text, a list of rows or a `pathlib.Path`: S start, G goal, M mine,
        L lightning, # wall and . floor. With several starts, one is sampled uniformly
    :param observation: "position" is the cell index `row * columns + column`, and "one-hot" its
        float32 vector. "state" is `collected * cells + cell`, where `collected` has one bit for
        each lightning cell in row-major order
    :param render_mode: "human", "rgb_array", "ansi" or None
    :param step_reward: for a step onto floor, or into a wall or the edge; -1 by default
    :param mine_reward: -100 by default
    :param lightning_reward: 5 by default, once per episode for each lightning cell
    :param goal_reward: 100 by default
    :param slip: the probability of moving perpendicular to the action, half to each side; 0 by
        default
    :param permanent_lightning: if true, lightning gives its reward every time that it is entered
    """

    def __init__(
        self,
        layout: Layout = grids.LAYOUT_6X6,
        *,
        observation: str = "position",
        render_mode: str | None = None,
        **dynamics_options: Any,
    ) -> None:
        super().__init__(grids.minegrid(layout, **dynamics_options), observation, render_mode)


class CorridorEnv(WorldEnv):
    """`Corridor7-v0`: a near exit with a low reward, and a far exit with a higher one.

    The actions are 0 left and 1 right. Either exit terminates the episode, and `info["is_success"]`
    is true at the right one. All other rewards are 0. See :doc:`/environments`.

    :param observation: "position" is the cell index from the left, and "one-hot" its float32 vector
    :param render_mode: "human", "rgb_array", "ansi" or None
    :param length: the number of cells, exits included; 7 by default, and 3 makes a two-armed bandit
    :param start: the initial cell; `length // 3` by default
    :param left_reward: 0.4 by default
    :param right_reward: 1 by default
    """

    def __init__(
        self,
        *,
        observation: str = "position",
        render_mode: str | None = None,
        **dynamics_options: Any,
    ) -> None:
        super().__init__(grids.corridor(**dynamics_options), observation, render_mode)


class ShortCorridorEnv(WorldEnv):
    """`ShortCorridor-v0`: three aliased cells, and then the goal.

    This is example 13.1 of Sutton and Barto, *Reinforcement Learning: An Introduction* (2018). The
    actions are 0 left and 1 right, reversed in the second cell, and every reward is -1. The best
    policy is stochastic: it goes right with probability 0.59. See :doc:`/environments`.

    :param observation: "position" is always 0, "one-hot" its float32 vector, and "state" the cell
    :param render_mode: "human", "rgb_array", "ansi" or None
    """

    def __init__(self, *, observation: str = "position", render_mode: str | None = None) -> None:
        super().__init__(grids.short_corridor(), observation, render_mode)


class FiniteMDPEnv(MDPEnv):
    """`FiniteMDP-v0`: any finite Markov decision process, given as arrays.

    The env keeps a read-only copy of the possible outcomes, as `env.unwrapped.mdp`. It has no goal,
    and so no `info["is_success"]`. See :doc:`/mdp`.

    :param transitions: probabilities [state, action, next state]. SciPy's sparse formats are a 3-D
        `coo_array`, a matrix [state * actions + action, next state], and a list with one matrix
        [state, next state] for each action
    :param rewards: [state], [state, action], or in any format of `transitions`. -inf marks an
        infeasible action. With [state], a terminal state gives its reward on a final step
    :param start: the initial state, or a probability for each state; state 0 by default
    :param terminal: the states that terminate the episode when entered, as indices or as a mask.
        Their own rows are not used, and may be 0, unless an episode can start there
    :param gamma: the discount, which `step` does not apply; 0.99 by default
    :param action_masks: [state, action], True where the action is feasible. The env then has
        `action_masks()`, and executes an infeasible action as the state's first feasible one
    :param observations: [state], each state's integer observation; its index by default
    :param coords: a sparse format for .npz files: [3, entry], each entry's state, action and next
        state. `transitions` is then [entry], and `rewards` may be
    :param ignore_terminal_rewards: discard the rewards in terminal states' own rows; by default
        any but 0 or the step cost raises `ValueError`
    :param observation: "position" is the entry of `observations`, "one-hot" its float32 vector, and
        "state" the state index
    :param render_mode: "ansi" or None
    """

    metadata = METADATA | {"render_modes": ["ansi"]}

    def __init__(
        self, *, observation: str = "position", render_mode: str | None = None, **arrays: Any
    ) -> None:
        super().__init__(build_mdp(**arrays), observation, render_mode)


def iterate_wrappers(env: gym.Env[Any, Any]) -> Iterator[gym.Wrapper[Any, Any, Any, Any]]:
    """Yield the wrappers around an env, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def get_max_episode_steps(env: gym.Env[Any, Any]) -> int | None:
    """Return the smallest `max_episode_steps` of the env's TimeLimit wrappers, or None."""
    time_limits = (wrapper for wrapper in iterate_wrappers(env) if isinstance(wrapper, TimeLimit))
    return min((wrapper._max_episode_steps for wrapper in time_limits), default=None)
