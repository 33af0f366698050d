"""The envs that a trainer is checked on. Each process appends its records to its own log file."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium as gym
import numpy as np

DIRECTORY = Path(__file__).parent
# Training scripts read this limit from `env.spec`. Actual episodes are shorter.
MAX_EPISODE_STEPS = 100

# Uncommon sizes let the recorder identify layers by their weight shapes.
OBSERVATION_SIZE, ACTION_COUNT, ACTION_NVEC, ACTION_SIZE = 47, 7, (3, 4), 3

# The `steps` field is the number of env steps since the previous recorded choice.
CHOICE_DTYPE = np.dtype(
    [("time", "<i8"), ("env", "<u4"), ("steps", "<u4"), ("state", "u1"), ("action", "u1")]
)
EVENT_DTYPE = np.dtype(
    [
        *[("time", "<i8"), ("env", "<u8"), ("key", "<i8"), ("reward", "<f8")],
        *[("action", "<f4", ACTION_SIZE), ("mask", "?", ACTION_COUNT)],
        *[("is_reset", "?"), ("terminated", "?"), ("truncated", "?")],
    ]
)

# Keyed by process id, so that a forked worker does not use its parent's entries.
step_callbacks: dict[int, Callable[[], None]] = {}
_logs: dict[int, BinaryIO] = {}
_generators: dict[int, np.random.Generator] = {}


def _open_log() -> None:
    """Create this process's log. Its index seeds the process's random generator."""
    for index in itertools.count():
        with suppress(FileExistsError):
            # Unbuffered, since workers are often killed without `close`.
            _logs[os.getpid()] = (DIRECTORY / f"{index}.log").open("xb", buffering=0)
            _generators[os.getpid()] = np.random.default_rng(index)
            return


def _write_record(record: bytes) -> None:
    pid = os.getpid()
    if pid not in _logs:
        if not (DIRECTORY / "config.json").exists():
            return  # the check has finished, but a model is still stepping the env
        _open_log()
    _logs[pid].write(record)
    if pid in step_callbacks:
        step_callbacks[pid]()


def _get_generator() -> np.random.Generator:
    _write_record(b"")
    return _generators.get(os.getpid()) or np.random.default_rng()


def close_logs() -> None:
    step_callbacks.clear()
    while _logs:
        _logs.popitem()[1].close()


class CheckEnv(gym.Env[Any, Any]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self._config = json.loads((DIRECTORY / "config.json").read_text())
        self.render_mode, self.gamma = render_mode, self._config["gamma"]
        if self.gamma is not None:
            self.metadata = {**self.metadata, "gamma": self.gamma}
        self._id = int.from_bytes(os.urandom(4), "little")
        _write_record(b"")  # creates the log file, which signals that the env was constructed

    def render(self) -> Any:
        """A blank frame, for scripts that always record video."""
        return np.zeros((16, 16, 3), np.uint8) if self.render_mode else None


class TraceEnv(CheckEnv):
    """Episodes of 3 to 10 steps, with unique observations and random rewards.

    An observation is a vector of ±1. Its signs are its key, which normalisation preserves.
    Three episodes in six have zero rewards, which reward scaling preserves.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = gym.spaces.Box(-1, 1, (OBSERVATION_SIZE,), np.float32)
        action_spaces: dict[str, gym.Space[Any]] = {
            "discrete": gym.spaces.Discrete(ACTION_COUNT),
            "multidiscrete": gym.spaces.MultiDiscrete(list(ACTION_NVEC)),
            "box": gym.spaces.Box(-1, 1, (ACTION_SIZE,), np.float32),
        }
        self.action_space = action_spaces[self._config["actions"]]
        self._episode_index = int(_get_generator().integers(6))
        self._remaining_steps = self._step_count = 0
        self._mask = np.ones(ACTION_COUNT, bool)

    def action_masks(self) -> Any:
        """A trainer may ignore the mask: `step` accepts every action."""
        return self._mask.copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode_index += 1
        self._remaining_steps = int(_get_generator().integers(3, 11))
        # Extend an episode that would end at a multiple of 50 or 64 steps, so that typical rollouts
        # end mid-episode and must bootstrap.
        episode_end_step = self._step_count + self._remaining_steps
        self._remaining_steps += episode_end_step >= 200 and (
            episode_end_step % 64 == 0 or episode_end_step % 50 == 0
        )
        return self._emit_observation(0.0, np.zeros(ACTION_SIZE), True, False, False)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action_components = np.asarray(action, float).ravel()
        if action_components.size != np.prod(self.action_space.shape or ()):
            raise ValueError(f"the action must be in {self.action_space}, not {action!r}")
        # A trainer that collects batches of episodes may step an env after `done`.
        if not self._remaining_steps:
            observation = np.ones(OBSERVATION_SIZE, np.float32)
            return observation, 0.0, True, False, {"action_mask": self.action_masks()}
        generator = _get_generator()
        self._remaining_steps -= 1
        self._step_count += 1
        uniform_sample, is_last = generator.random(), not self._remaining_steps
        terminated, truncated = is_last and uniform_sample < 0.55, is_last and uniform_sample > 0.45
        reward = float(generator.normal(1, 1.5)) if self._episode_index % 6 < 3 else 0.0
        padded_action = np.resize(action_components, ACTION_SIZE)
        observation, info = self._emit_observation(
            reward, padded_action, False, terminated, truncated
        )
        return observation, reward, terminated, truncated, info

    def _emit_observation(self, reward: float, action: Any, *event_flags: bool) -> tuple[Any, Any]:
        generator = _get_generator()
        key = int(generator.integers(2**OBSERVATION_SIZE))
        self._mask = np.arange(ACTION_COUNT) != generator.integers(ACTION_COUNT)
        env_instance_id = self._id << 32 | id(self) % 2**32  # `id` distinguishes deep copies
        record_fields = (
            time.monotonic_ns(),
            env_instance_id,
            key,
            reward,
            action,
            self._mask,
            *event_flags,
        )
        _write_record(np.array(record_fields, EVENT_DTYPE).tobytes())
        key_bits = np.int64(key) >> np.arange(OBSERVATION_SIZE, dtype=np.int64) & 1
        return (2 * key_bits - 1).astype(np.float32), {"action_mask": self.action_masks()}


class ProbeEnv(CheckEnv):
    """Each episode is one probe, drawn at random. A Box action is thresholded at 0."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        observation_count = max(self._config["state_observations"]) + 1
        self.observation_space = gym.spaces.Discrete(observation_count)
        if self._config["observations"] == "box":
            self.observation_space = gym.spaces.Box(0, 1, (observation_count,), np.float32)
        action_spaces: dict[str, gym.Space[Any]] = {
            "discrete": gym.spaces.Discrete(2),
            "multidiscrete": gym.spaces.MultiDiscrete([2]),
            "box": gym.spaces.Box(-1, 1, (1,), np.float32),
        }
        self.action_space = action_spaces[self._config["actions"]]
        self._one_hot = np.eye(observation_count, dtype=np.float32)
        self._state, self._step_count = self._config["start_states"][0], 0
        self._next_start: int | None = None
        self._seed: int | None = None

    def action_masks(self) -> Any:
        return np.ones(2, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._next_start is None or (seed is not None and seed == self._seed):
            start_states = self._config["start_states"]
            self._next_start = start_states[int(self.np_random.random() * len(start_states))]
        self._state, self._next_start, self._seed = self._next_start, None, seed
        return self._get_observation(), {"action_mask": self.action_masks()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action_value = np.asarray(action).item() if np.size(action) == 1 else np.nan
        if not (
            np.isfinite(action_value)
            if self._config["actions"] == "box"
            else action_value in (0, 1)
        ):
            raise ValueError(f"the action must be in {self.action_space}, not {action!r}")
        action_index = int(action_value > 0)
        self._step_count += 1
        if self._state in self._config["choice_states"]:
            record_fields = (
                time.monotonic_ns(),
                self._id,
                self._step_count,
                self._state,
                action_index,
            )
            _write_record(np.array(record_fields, CHOICE_DTYPE).tobytes())
            self._step_count = 0
        transition = self._config["transitions"][self._state][action_index]
        self._state, reward, terminated, truncated, next_start = transition
        if next_start is not None:  # persists across steps taken before the next reset
            self._next_start = next_start
        info = {"action_mask": self.action_masks()}
        return self._get_observation(), reward, terminated, truncated, info

    def _get_observation(self) -> Any:
        index = self._config["state_observations"][self._state]
        return self._one_hot[index].copy() if self._config["observations"] == "box" else index


def register_env(env_id: str, class_name: str) -> None:
    gym.register(env_id, f"{__name__}:{class_name}", max_episode_steps=MAX_EPISODE_STEPS)
