"""A Gymnasium VectorEnv that steps many copies of an MDP with a few array operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from gym_minegrid import env as single_envs
from gym_minegrid.env_base import METADATA, MDPEnvMixin, make_invalid_action_error
from gym_minegrid.mdp.model import MDP, NO_PICKUP
from gym_minegrid.validation import validate_int
from gym_minegrid.world import World

MAX_ENVS = 1 << 22
MAX_ENTRIES = 1 << 28  # limit on envs × pickups, and on envs × one-hot observation size

_INFINITE_HORIZON = 1 << 62
_Array = NDArray[Any]


class MDPVectorEnv(MDPEnvMixin, VectorEnv[_Array, _Array, _Array]):
    """`num_envs` copies of an MDP, which share one random generator."""

    def __init__(
        self,
        problem: World | MDP,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        observation: str = "position",
        render_mode: str | None = None,
    ) -> None:
        self.single_observation_space = self._setup_problem(problem, observation, render_mode)
        mdp = self._mdp
        entries_per_env = max(mdp.n_pickups, mdp.n_observations if observation == "one-hot" else 1)
        self.num_envs = validate_int(
            "num_envs", num_envs, 1, min(MAX_ENVS, MAX_ENTRIES // entries_per_env)
        )
        self.single_action_space = spaces.Discrete(mdp.n_actions)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**METADATA, **self.metadata, "autoreset_mode": self.autoreset_mode}
        horizon = _INFINITE_HORIZON if max_episode_steps in (None, -1) else max_episode_steps
        self._max_episode_steps = validate_int("max_episode_steps", horizon, 1, _INFINITE_HORIZON)

        # Append a no-op outcome to each table, for an env's autoreset step.
        self._next_state = np.append(mdp.next_state, mdp.starts[0])
        self._reward = np.append(mdp.reward, 0)
        self._terminated = np.append(mdp.terminated, False)
        self._success = np.append(mdp.success, False)
        self._has_pickup = np.append((mdp.pickup != NO_PICKUP)[mdp.next_state], False)
        # NumPy broadcasts a 0-d array faster than a Python scalar.
        self._autoreset_outcome = np.array(len(mdp.reward))  # index -1 slows `take`
        self._n_actions, self._n_pickups = np.array(mdp.n_actions), np.array(mdp.n_pickups)

        self._step_count = 0
        self._states = np.zeros(self.num_envs, np.intp)
        # `_truncation_step` also serves as an episode id, so a reset need not clear
        # the collected pickups.
        self._truncation_step = np.zeros(self.num_envs, np.int64)
        self._pickup_episode = np.full((self.num_envs, mdp.n_pickups), -1, np.int64)
        self._done_mask = np.ones(self.num_envs, np.bool_)
        self._was_reset = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_Array, dict[str, Any]]:
        reset_mask = np.ones(self.num_envs, np.bool_)
        if options and "reset_mask" in options:
            self._require_reset()
            reset_mask = np.asarray(options["reset_mask"])
            if reset_mask.shape != (self.num_envs,) or reset_mask.dtype != np.bool_:
                raise ValueError(
                    f"reset_mask must be {self.num_envs} booleans, not {reset_mask!r:.60}"
                )
        super().reset(seed=seed)
        self._was_reset = True
        self._reset_envs(reset_mask.nonzero()[0])
        self._done_mask[reset_mask] = False
        if self.render_mode == "human":
            self.render()
        return self._get_observations(), {}

    def step(self, actions: _Array) -> tuple[_Array, _Array, _Array, _Array, dict[str, Any]]:
        self._require_reset()
        actions = self._validate_actions(actions)
        autoreset_mode, mdp = self.autoreset_mode, self._mdp
        if autoreset_mode is AutoresetMode.DISABLED and self._done_mask.any():
            raise ResetNeeded("autoreset is disabled: reset finished envs through 'reset_mask'")

        self._step_count += 1
        outcomes = self._states * self._n_actions
        outcomes += actions
        if mdp.has_chance:
            outcomes = mdp.draw_outcomes(outcomes, self.np_random.random(self.num_envs))
        autoreset_envs = self._done_mask.nonzero()[0]
        outcomes[autoreset_envs] = self._autoreset_outcome
        self._states = self._next_state.take(outcomes)
        rewards = self._reward.take(outcomes)
        if mdp.n_pickups:
            self._collect_pickups(outcomes, rewards)
        if autoreset_mode is AutoresetMode.NEXT_STEP:
            self._reset_envs(autoreset_envs, is_at_start=True)
        terminated = self._terminated.take(outcomes)
        truncated = self._truncation_step <= self._step_count
        infos: dict[str, Any] = {}
        if mdp.has_goal:
            infos = {"is_success": self._success.take(outcomes), "_is_success": ~self._done_mask}

        self._done_mask = terminated | truncated
        observations = self._get_observations()
        if self.render_mode == "human":
            self.render()
        if autoreset_mode is AutoresetMode.SAME_STEP and len(
            done_envs := self._done_mask.nonzero()[0]
        ):
            infos = self._make_final_infos(observations, infos, done_envs)
            self._reset_envs(done_envs)
            self._done_mask[done_envs] = False
            observations = self._get_observations()
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        """Return one frame per env; in `human` mode, show the first env in a window."""
        self._require_reset()
        returns_frames = self.render_mode in ("rgb_array", "ansi")
        frames = []
        for index, collected_mask in enumerate(
            self._get_collected()[: None if returns_frames else 1]
        ):
            collected_bits = sum(1 << pickup for pickup in np.flatnonzero(collected_mask).tolist())
            frames.append(self._render_state(self._states.item(index), collected_bits))
        return tuple(frames) if returns_frames else None

    def close_extras(self, **kwargs: Any) -> None:
        self._close_renderer()

    def _get_states(self) -> _Array:
        self._require_reset()
        return self._states

    def _require_reset(self) -> None:
        if not self._was_reset:
            raise ResetNeeded("call reset() on all envs first")

    def _validate_actions(self, actions: _Array) -> NDArray[np.int64]:
        actions = np.asarray(actions)
        if actions.shape != (self.num_envs,):
            raise ValueError(f"expected {self.num_envs} actions, not shape {actions.shape}")
        if actions.dtype.kind not in "iu":
            raise make_invalid_action_error(self._problem, actions)
        actions = actions.astype(np.int64, copy=False)
        max_action = actions.item(actions.view(np.uint64).argmax())  # negative values wrap around
        if not 0 <= max_action < self._mdp.n_actions:
            raise make_invalid_action_error(self._problem, max_action)
        return actions

    def _collect_pickups(self, outcomes: _Array, rewards: _Array) -> None:
        envs = self._has_pickup.take(outcomes).nonzero()[0]
        if len(envs):
            flat_indices = envs * self._n_pickups + self._mdp.pickup[self._states[envs]]
            episode_ids, pickup_episode = self._truncation_step[envs], self._pickup_episode.ravel()
            rewards[envs[pickup_episode[flat_indices] != episode_ids]] = self._mdp.pickup_reward
            pickup_episode[flat_indices] = episode_ids

    def _get_collected(self) -> NDArray[np.bool_]:
        return np.equal(self._pickup_episode, self._truncation_step[:, None])

    def _reset_envs(self, envs: _Array, is_at_start: bool = False) -> None:
        """Start new episodes. `is_at_start` means that these envs are already in `starts[0]`."""
        start_states = self._mdp.starts
        if len(start_states) > 1:
            self._states[envs] = self._mdp.draw_starts(self.np_random.random(len(envs)))
        elif not is_at_start:
            self._states[envs] = start_states[0]
        self._truncation_step[envs] = self._step_count + self._max_episode_steps

    def _get_observations(self) -> _Array:
        if self._observes_index:
            return self._states.copy()
        mdp = self._mdp
        if self.observation_mode == "state":
            pickup_strides = mdp.n_states << np.arange(mdp.n_pickups)
            return np.asarray(self._get_collected() @ pickup_strides + self._states)
        observations = mdp.observation.take(self._states)
        if self.observation_mode == "position":
            return observations
        one_hot = np.zeros((self.num_envs, mdp.n_observations), np.float32)
        one_hot[np.arange(self.num_envs), observations] = 1
        return one_hot

    def _make_final_infos(
        self, observations: _Array, infos: dict[str, Any], envs: _Array
    ) -> dict[str, Any]:
        """Return the step's infos, with those of finished envs moved under `final_info`."""
        final_obs, done_mask = np.full(self.num_envs, None, object), self._done_mask
        final_obs[envs] = np.fromiter(observations[envs], object, len(envs))
        return {
            **(infos and {"is_success": np.zeros_like(done_mask), "_is_success": ~done_mask}),
            "final_obs": final_obs,
            "_final_obs": done_mask.copy(),
            "final_info": infos and {**infos, "_is_success": done_mask.copy()},
            "_final_info": done_mask.copy(),
        }


def __getattr__(name: str) -> Callable[..., MDPVectorEnv]:
    """Resolve the entry point `gym_minegrid.vector:<class>` for each class in `gym_minegrid.env`.

    An entry point must be a string for `EnvSpec.to_json` to work.
    """
    env_class = getattr(single_envs, name, None)
    if not (isinstance(env_class, type) and issubclass(env_class, single_envs.MDPEnv)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def make_vector_env(**kwargs: Any) -> MDPVectorEnv:
        option_names = (
            "num_envs",
            "max_episode_steps",
            "autoreset_mode",
            "observation",
            "render_mode",
        )
        options = {key: kwargs.pop(key) for key in option_names if key in kwargs}
        return MDPVectorEnv(env_class(**kwargs)._problem, **options)

    return make_vector_env
