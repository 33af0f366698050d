"""The native SB3 VecEnv for this project's envs, and what training reads from any VecEnv."""

import copy
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from gym_minegrid.env import FiniteMDPEnv, MDPEnv, get_max_episode_steps, iterate_wrappers
from gym_minegrid.env_base import make_invalid_action_error
from gym_minegrid.env_model import EnvModel, UnsolvableError, read_env
from gym_minegrid.mdp.model import DEFAULT_TRUNCATION
from gym_minegrid.validation import validate_int
from minegrid_agents.algorithm.episodes import BoolArray
from minegrid_agents.overrides import make_unmodified_check

MAX_ENVS = 100_000
_is_unmodified_dummy = make_unmodified_check(
    DummyVecEnv, "step", "step_async", "step_wait", "_save_obs", "_obs_from_buf"
)


class MDPVecEnv(DummyVecEnv):
    """Copies of an MDPEnv in a TimeLimit, stepped with no wrapper, buffer or deep copy between.

    It applies the horizon and reports episodes as a Monitor would. SB3 needs a dict per env and
    step, so array operations would not be faster at the sizes that it trains with.

    :param env: the env to copy
    :param n_envs: how many copies
    :param seed: as in `make_vec_env`
    """

    def __init__(self, env: gym.Env[Any, Any], n_envs: int, seed: int | None = None) -> None:
        base_env = env.unwrapped
        assert isinstance(base_env, MDPEnv)
        self._problem = getattr(base_env, "world", base_env.mdp)
        super().__init__([lambda: copy.deepcopy(env)] * n_envs)  # the tables are shared
        self.set_envs(self.envs)
        self._valid_actions = frozenset(range(base_env.mdp.n_actions))
        # The rewards of each env's running episode.
        self.episode_rewards: list[list[Any]] = [[] for _ in self.envs]
        self._start_time = time.time()
        if seed is not None:
            for rank, env_copy in enumerate(self.envs):
                env_copy.action_space.seed(seed + rank)
            self.seed(seed)

    def set_envs(self, envs: Any) -> None:
        """Use `envs`, which may have no wrapper other than TimeLimit."""
        # `envs` is immutable, since stepping would bypass a wrapper that is assigned to it later.
        self.envs = tuple(envs)  # type: ignore[assignment]
        self._base_envs = [env_copy.unwrapped for env_copy in self.envs]
        # Keep references to the TimeLimit wrappers, since `set_wrapper_attr` can
        # change a horizon between steps.
        self._time_limits = [
            [wrapper for wrapper in iterate_wrappers(env_copy) if isinstance(wrapper, TimeLimit)]
            for env_copy in self.envs
        ]

    def reset(self) -> VecEnvObs:
        for rewards in self.episode_rewards:
            rewards.clear()
        return super().reset()

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        actions = np.asarray(actions)
        if actions.shape != (self.num_envs,):
            raise ValueError(f"expected {self.num_envs} actions, not shape {actions.shape}")
        self._actions = actions.tolist()
        # Validated before any env steps, so that an invalid action leaves all envs unchanged.
        if actions.dtype.kind not in "iu" or not self._valid_actions.issuperset(self._actions):
            raise make_invalid_action_error(self._problem, actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards = [], []
        infos: list[dict[str, Any]] = []
        dones = np.zeros(self.num_envs, np.bool_)
        for base_env, action, episode_rewards, time_limits in zip(
            self._base_envs, self._actions, self.episode_rewards, self._time_limits, strict=True
        ):
            observation, reward, terminated, _, info = base_env.step(action)
            episode_rewards.append(reward)
            truncated = False
            for time_limit in time_limits:
                truncated |= len(episode_rewards) >= time_limit._max_episode_steps
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                dones[len(infos)] = True
                info["episode"] = {
                    "r": sum(episode_rewards),
                    "l": len(episode_rewards),
                    "t": time.time() - self._start_time,
                }
                info["terminal_observation"] = observation
                episode_rewards.clear()
                observation, self.reset_infos[len(infos)] = base_env.reset()
            observations.append(observation)
            rewards.append(reward)
            infos.append(info)
        dtype = self.observation_space.dtype
        return np.array(observations, dtype), np.array(rewards, np.float32), dones, infos

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        wrapped_flags = super().env_is_wrapped(wrapper_class, indices)
        return [is_wrapped or wrapper_class is Monitor for is_wrapped in wrapped_flags]


def make_vec_env(
    env_id: str | Callable[..., gym.Env[Any, Any]],
    n_envs: int = 1,
    seed: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """Make a VecEnv with the same trajectories as SB3's `make_vec_env`, but faster on our envs.

    For Monitor objects or files, wrappers or subprocesses, use SB3's own function.

    :param env_id: a Gymnasium id, or a function that makes an env
    :param n_envs: how many copies
    :param seed: env i and its action space are seeded with `seed + i`
    :param env_kwargs: for `gym.make` or the function
    :return: an SB3 VecEnv that reports its episodes as a Monitor would
    """
    validate_int("n_envs", n_envs, 1, MAX_ENVS)
    seed = None if seed is None else validate_int("seed", seed)
    if not (isinstance(env_id, str) or callable(env_id)):
        type_name = type(env_id).__name__
        raise TypeError(f"env_id must be an id or a function that makes an env, not a {type_name}")
    if not isinstance(env_kwargs or {}, dict):
        raise TypeError(f"env_kwargs must be a dict, not {env_kwargs!r:.60}")
    if isinstance(env_id, str):
        spec = gym.registry.get(env_id.rpartition(":")[2])
        if spec and str(spec.entry_point).startswith("gym_minegrid.env:"):
            default_kwargs: dict[str, Any] = (
                {} if spec.id == "FiniteMDP-v0" else {"render_mode": "rgb_array"}
            )
            env = gym.make(env_id, **default_kwargs | (env_kwargs or {}))
            has_only_time_limits = {*map(type, iterate_wrappers(env))} <= {TimeLimit}
            with suppress(UnsolvableError):
                if has_only_time_limits and not read_env(env).rollout_fallback_reason:
                    return MDPVecEnv(env, n_envs, seed)
    return env_util.make_vec_env(env_id, n_envs, seed, env_kwargs=env_kwargs)


def get_step_function(venv: VecEnv) -> Callable[[Any], VecEnvStepReturn]:
    """Return `venv.step`, or a faster equivalent for a caller that keeps only final infos.

    DummyVecEnv deep-copies its results at every step, which takes longer than a simple env's step.
    """
    if not isinstance(venv, DummyVecEnv) or not _is_unmodified_dummy(venv) or venv.keys != [None]:
        return venv.step
    observations, rewards, dones = next(iter(venv.buf_obs.values())), venv.buf_rews, venv.buf_dones

    def step(actions: Any) -> VecEnvStepReturn:
        infos = []
        for index, env in enumerate(venv.envs):
            obs, rewards[index], terminated, truncated, info = env.step(actions[index])
            dones[index] = terminated or truncated
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info = copy.deepcopy(info | {"terminal_observation": obs})
                obs, venv.reset_infos[index] = env.reset()
            observations[index] = obs
            infos.append(info)
        return observations.copy(), rewards, dones, infos

    return step


def add_default_truncation(venv: VecEnv) -> None:
    """Wrap each FiniteMDP that has no time limit in one, since its episodes may never end."""
    if not isinstance(venv := venv.unwrapped, DummyVecEnv):
        return
    envs = list(venv.envs)
    for index, env in enumerate(envs):
        if isinstance(env.unwrapped, FiniteMDPEnv) and get_max_episode_steps(env) is None:
            warnings.warn(
                f"this FiniteMDP-v0 has no max_episode_steps, so training truncates its episodes "
                f"at {DEFAULT_TRUNCATION} steps",
                stacklevel=1,
            )
            if isinstance(env, Monitor):  # Monitor must wrap TimeLimit to record truncations
                env.env = TimeLimit(env.env, DEFAULT_TRUNCATION)
            else:
                envs[index] = TimeLimit(env, DEFAULT_TRUNCATION)
    if isinstance(venv, MDPVecEnv):
        venv.set_envs(envs)
    else:
        venv.envs = envs


def get_vec_env_horizon(venv: VecEnv | None) -> int:
    """Return the first env's `max_episode_steps`, or 0 if it has none that can be read."""
    if isinstance(venv, VecEnv) and isinstance(venv.unwrapped, DummyVecEnv):
        return get_max_episode_steps(venv.unwrapped.envs[0]) or 0
    return 0


def get_observation_masks(env_model: EnvModel) -> BoolArray | None:
    """Return the masks [observation, action] in an env's tables, if it has any."""
    mdp = env_model.mdp
    if mdp.action_masks is not None and env_model.observes_pickups:
        return np.tile(mdp.action_masks, (1 << mdp.n_pickups, 1))
    return mdp.observation_masks


def read_observation_masks(venv: VecEnv | None) -> BoolArray | None:
    """Return the masks [observation, action] that the tables of all of `venv`'s envs share."""
    if venv is None or not isinstance(venv.unwrapped, DummyVecEnv):
        return None
    try:
        first_masks, *remaining_masks = (
            get_observation_masks(read_env(env)) for env in venv.unwrapped.envs
        )
    except UnsolvableError:
        return None
    if first_masks is None or len(first_masks) != gym.spaces.flatdim(venv.observation_space):
        return None
    are_equal = all(np.array_equal(first_masks, masks) for masks in remaining_masks)  # type: ignore[arg-type]
    return first_masks if are_equal else None
