"""SB3's algorithm interface, apart from learning: seeding, envs, logging, saving and loading."""

import math
import os
import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import HumanOutputFormat, Logger
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, get_device
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gym_minegrid.env_model import EnvModel, get_declared_gamma
from gym_minegrid.validation import validate_float, validate_int
from minegrid_agents import settings
from minegrid_agents.algorithm.episodes import (
    Batch,
    BoolArray,
    Episodes,
    FloatArray,
    validate_action_masks,
    validate_episodes,
)
from minegrid_agents.algorithm.rng import seed_rng_states
from minegrid_agents.algorithm.rollout import RolloutQueue
from minegrid_agents.algorithm.update import METRICS
from minegrid_agents.backends.compiled.adapter import CompiledPolicyAdapter
from minegrid_agents.backends.compiled.envs import read_env_models
from minegrid_agents.backends.selection import (
    TrainingSetup,
    create_setup,
    get_backend_fallback_reason,
)
from minegrid_agents.callbacks import ProgressBar
from minegrid_agents.interrupts import defer_interrupt
from minegrid_agents.overrides import make_unmodified_check
from minegrid_agents.policies import MlpPolicy, TabularPolicy
from minegrid_agents.serialization import (
    MissingSchedule,
    PathOrFile,
    get_implicit_attributes,
    migrate_attributes,
    read_metadata,
    replace_foreign_code,
    write_file,
)
from minegrid_agents.vec_env import add_default_truncation, read_observation_masks

_TRANSIENT_ATTRIBUTES = (
    "_adapter",
    "_queue",
    "_n_rollouts",
    "_step_hook",
    "_cached_setup",
    "_step_callback_name",
)


class EpisodicAlgorithm(BaseAlgorithm):
    """An algorithm that trains on complete episodes, and has its own random number generator."""

    policy: MlpPolicy
    ent_coef: float | Schedule
    embedding_scale: float
    max_episode_length: int | None
    backend: str
    _is_device_auto: bool
    _adapter: CompiledPolicyAdapter | None = None
    _queue: RolloutQueue | None = None
    _n_rollouts = 0  # number of `collect` calls that stepped the env
    # Saved, so that a model loaded without an env still masks its actions.
    _uses_action_masks = False
    _observation_masks: BoolArray | None = None
    # `TrainingSession` sets the next three attributes.
    _step_hook: Callable[..., None] | None = None
    _cached_setup: TrainingSetup | None = None
    _step_callback_name = ""  # name of a per-step callback in the latest `learn` call

    @abstractmethod
    def scheduled(self) -> tuple[float, float]:
        """Return the current learning rate and exploration coefficient."""

    @abstractmethod
    def _has_default_methods(self) -> bool:
        """Whether the methods that the compiled loop bypasses are unmodified."""

    @property
    def lr_schedule(self) -> Schedule:
        """`learning_rate` as a function of the progress remaining. Setting either sets both."""
        learning_rate = self.learning_rate
        # SB3 rejects np.float32, so a constant is converted to float.
        return FloatSchedule(learning_rate if callable(learning_rate) else float(learning_rate))

    @lr_schedule.setter
    def lr_schedule(self, schedule: Any) -> None:
        schedule = getattr(schedule, "value_schedule", schedule)
        self.learning_rate = schedule.val if type(schedule) is ConstantSchedule else schedule

    def _setup_model(self) -> None:
        migrate_attributes(vars(self))
        for space in (self.observation_space, self.action_space):
            settings.validate_space(space, is_action=space is self.action_space)
        settings.parse_options(vars(self), issubclass(self.policy_class, TabularPolicy))
        settings.get_max_episode_length(self.max_episode_length, self.observation_space, 1)
        # A schedule that failed to load is required only by training, so `predict`
        # still works without it.
        has_schedules = not any(
            isinstance(setting, MissingSchedule) for setting in (self.learning_rate, self.ent_coef)
        )
        if has_schedules:
            self.scheduled()
        if self.seed is not None:
            self.seed = validate_int("seed", self.seed, 0, settings.MAX_SEED)
        saved_rng_state = vars(self).get("_stream")
        self.set_random_seed(self.seed)
        # Restore `saved_rng_state`, unless `load` was called with a different `seed`.
        if saved_rng_state is not None and self.seed == self._stream_seed:
            self._stream[:] = saved_rng_state
        self._stream_seed: int | None = self.seed
        lr_schedule = self.lr_schedule if has_schedules else ConstantSchedule(0.0)
        policy_arguments = self.observation_space, self.action_space, lr_schedule
        self.policy = self.policy_class(*policy_arguments, **self.policy_kwargs)  # type: ignore[assignment]
        self.policy.scale_embedding(self.embedding_scale)
        has_convolution = any(isinstance(module, th.nn.Conv2d) for module in self.policy.modules())
        if self._is_device_auto and has_convolution:
            self.device = get_device("auto")
        self.policy.to(self.device)
        self._load_action_masks()
        self._logger = Logger(None, [])
        if self.backend == "compiled":
            get_backend_fallback_reason(self.policy, self.backend)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the generator that samples actions, as well as everything that SB3 seeds.

        :param seed: None samples a seed from torch's generator
        """
        super().set_random_seed(seed)
        stream_seed = int(th.randint(2**62, ())) if seed is None else seed
        self._stream = seed_rng_states(stream_seed, self.num_timesteps)[0]

    def dump_logs(self) -> None:
        """Write the logs now."""
        elapsed_seconds = max((time.time_ns() - self.start_time) / 1e9, sys.float_info.epsilon)
        elapsed_steps = self.num_timesteps - self._num_timesteps_at_start
        record = self.logger.record
        record("time/iterations", self._n_updates, exclude="tensorboard")
        record("time/episodes", self._episode_num, exclude="tensorboard")
        record("time/fps", int(elapsed_steps / elapsed_seconds))
        record("time/time_elapsed", int(elapsed_seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        if infos := self.ep_info_buffer:
            for name, key in (("ep_rew_mean", "r"), ("ep_len_mean", "l")):
                record(f"rollout/{name}", float(sum(info[key] for info in infos) / len(infos)))
        if successes := self.ep_success_buffer:
            record("rollout/success_rate", float(sum(successes) / len(successes)))
        self.logger.dump(step=self.num_timesteps)

    def predict(
        self,
        observation: Any,
        state: tuple[NDArray[Any], ...] | None = None,
        episode_start: NDArray[Any] | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[NDArray[Any], tuple[NDArray[Any], ...] | None]:
        """Select actions, as in SB3.

        :param observation: one observation, or a batch
        :param state: unused, since the policy is not recurrent
        :param episode_start: likewise unused
        :param deterministic: return the most probable action instead of a sample
        :param action_masks: [action] or [env, action], True for the feasible actions; required if
            the training env has `action_masks()` and they are not in its tables
        :return: the actions, and `state`
        """
        if action_masks is not None:
            obs = self.policy.obs_to_tensor(observation)[0]
            n_rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
            action_masks = validate_action_masks(
                np.atleast_2d(action_masks), self.action_space, n_rows
            )
        elif self._uses_action_masks and self._observation_masks is None:
            raise ValueError(
                "this model was trained with action masks: pass action_masks=env.action_masks(), "
                "or evaluate it with sb3_contrib.common.maskable.evaluation.evaluate_policy"
            )
        with self.policy.use_action_masks(action_masks):
            return super().predict(observation, state, episode_start, deterministic)

    def save(
        self,
        path: PathOrFile,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Write the model for `load`, at any time. A failed write leaves the previous file.

        :param path: a file's name, which gets ".zip" if it has no suffix, or an open file
        :param exclude: attributes to leave out
        :param include: attributes to keep that would be left out
        """
        with defer_interrupt():
            self._sync_policy_weights()
            super().save(buffer := BytesIO(), exclude, include)
            write_file(path, buffer.getvalue(), ".zip")

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a model as SB3 does, but never unpickle another Python version's bytecode.

        A schedule that holds such bytecode must be assigned again before training. Any other
        attribute that does must be given in `custom_objects`.

        :param path: a file name, with or without ".zip", or an open file
        :param env: the env to train on; None is enough for `predict`
        :param device: where the policy runs
        :param custom_objects: attributes to use in place of the stored ones
        :param print_system_info: print the versions that saved the model, and the current ones
        :param force_reset: reset the env before training
        :param kwargs: attributes to set after loading
        :return: the model
        """
        python_version, saved_attributes = read_metadata(path)
        custom_objects = replace_foreign_code(
            python_version, saved_attributes, custom_objects or {}, kwargs
        )
        kwargs = get_implicit_attributes(saved_attributes) | kwargs
        return super().load(
            path, env, device, custom_objects, print_system_info, force_reset, **kwargs
        )

    def _validate_episodes(self, episodes: Episodes) -> Batch:
        model_spaces = self.observation_space, self.action_space
        batch = validate_episodes(episodes, *model_spaces)
        if batch.action_masks is None and self.policy.observation_masks is not None:
            masks = self.policy.get_action_masks(batch.observations)
            return validate_episodes(episodes._replace(action_masks=masks), *model_spaces)
        return batch

    def _create_setup(self) -> TrainingSetup:
        """Validate every setting again, since user code may have assigned any attribute."""
        self._validate_spaces(self.policy, "policy")
        setup = create_setup(vars(self), self.policy, self._adapter)
        if isinstance(setup.backend, CompiledPolicyAdapter):
            self._adapter = setup.backend
        return setup

    def _sync_policy_weights(self) -> None:
        if self._adapter:
            self._adapter.sync_to_policy()

    def _read_env_models(self) -> tuple[list[EnvModel], str]:
        """Return the envs' models if the compiled loop may simulate them, or else the reason."""
        if not self._has_default_methods():
            return [], f"{type(self).__name__} overrides a training method"
        if self._step_callback_name:
            return [], f"the callback {self._step_callback_name} runs at every step"
        return read_env_models(self._get_validated_env()) if self.env else ([], "there is none yet")

    def _start_learning(
        self,
        steps: float,
        callback: MaybeCallback,
        reset_num_timesteps: bool,
        log_name: str,
        progress_bar: bool,
    ) -> tuple[int, BaseCallback]:
        step_budget = math.ceil(validate_float("total_timesteps", steps, 0, settings.MAX_STEPS))
        _validate_callback(callback)
        for setting in (self.learning_rate, self.ent_coef):
            if isinstance(setting, MissingSchedule):
                setting(1.0)  # an invalid schedule raises before `num_timesteps` changes
        # With `n_envs` > 1, unfinished episodes can be resumed; otherwise
        # `_setup_learn` resets the envs.
        if needs_reset := reset_num_timesteps or self.n_envs == 1 or not self._has_current_queue():
            self._last_obs = self._queue = None
            self._allow_early_reset()
        # SB3's default logger would create an empty temporary directory at every call.
        has_custom_logger = self._custom_logger
        if (
            not has_custom_logger
            and self.tensorboard_log is None
            and "SB3_LOGDIR" not in os.environ
        ):
            self.set_logger(Logger(None, [HumanOutputFormat(sys.stdout)] if self.verbose else []))
        try:
            total_steps, callback = self._setup_learn(
                step_budget, callback, reset_num_timesteps, log_name
            )
        finally:
            self._custom_logger = has_custom_logger
        if needs_reset:
            self._queue = RolloutQueue(self._get_validated_env())
        self._save_original_obs()
        if progress_bar:
            callback = self._init_callback(CallbackList([callback, ProgressBar(step_budget)]))
        return total_steps, callback

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = max(0.0, 1 - num_timesteps / max(1, total_timesteps))

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, VectorEnv):  # SB3 would treat a VectorEnv as an OpenAI Gym env
            raise TypeError("SB3 does not support Gymnasium's VectorEnv; use make_vec_env")
        venv = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        add_default_truncation(venv)
        return venv

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the env to train on, as in SB3, and read its action masks.

        :param env: an env or VecEnv with the model's spaces
        :param force_reset: reset it before training
        """
        super().set_env(env, force_reset)
        self._load_action_masks()

    def _load_action_masks(self) -> None:
        if self.env is not None:
            self._uses_action_masks = self.env.has_attr("action_masks")
            if self._uses_action_masks and not isinstance(self.action_space, spaces.Discrete):
                raise ValueError(
                    "the env has action_masks(), which REINFORCE supports only for Discrete "
                    f"actions, not {self.action_space}"
                )
            masks = read_observation_masks(self.env) if self._uses_action_masks else None
            self._observation_masks = masks
        self.policy.observation_masks = self._observation_masks

    def _has_current_queue(self) -> bool:
        env = self._get_validated_env()
        return bool(self._last_obs is not None and self._queue and self._queue.is_current(env))

    def _get_rollout_queue(self) -> RolloutQueue:
        """Return the queue, after resetting the envs if its running episodes were interrupted."""
        if not self._has_current_queue():
            self._reset_envs()
        assert self._queue is not None
        return self._queue

    def _get_validated_env(self) -> VecEnv:
        """Return the env, after checking that its count and spaces still match the model."""
        if not isinstance(env := self.env, VecEnv):
            raise ValueError("training needs an env: pass one to the constructor, load or set_env")
        n_envs = len(env.envs) if isinstance(env, DummyVecEnv) else env.num_envs
        if not n_envs == env.num_envs == self.n_envs:
            raise ValueError(
                f"the model was made for {self.n_envs} envs, not {n_envs}; "
                "to change their number, save it and load it with the new ones"
            )
        self._validate_spaces(env, "env")
        return env

    def _validate_spaces(self, owner: Any, name: str) -> None:
        for attribute in ("observation_space", "action_space"):
            expected_space, actual_space = getattr(self, attribute), getattr(owner, attribute)
            if expected_space is not actual_space and expected_space != actual_space:
                raise ValueError(
                    f"the {name}'s {attribute} is {actual_space}, "
                    f"but the model's is {expected_space}"
                )

    def _reset_envs(self) -> None:
        if self.ep_info_buffer is None or self.ep_success_buffer is None:
            window_size = self._stats_window_size
            self.ep_info_buffer, self.ep_success_buffer = (
                deque(maxlen=window_size),
                deque(maxlen=window_size),
            )
        self._allow_early_reset()
        self._last_obs = self._get_validated_env().reset()  # type: ignore[assignment]
        self._queue = RolloutQueue(self._get_validated_env())
        self._save_original_obs()

    def _save_original_obs(self) -> None:
        """Set `_last_original_obs`, which marks a saved model as trained with normalisation."""
        normalizer = self._vec_normalize_env
        self._last_original_obs = (
            normalizer.get_original_obs() if normalizer and normalizer.norm_obs else None
        )

    def _allow_early_reset(self) -> None:
        """Let a Monitor with `allow_early_resets=False` discard its unfinished episode."""
        env, name = self._get_validated_env(), "allow_early_resets"
        if env.has_attr(name) and not all(env.get_attr(name)):
            env.env_method("set_wrapper_attr", "needs_reset", True)

    def _record_episode(self, info: dict[str, Any]) -> None:
        self._episode_num += 1
        self._update_info_buffer([info], np.ones(1, bool))

    def _record_episode_log(self, log: Any, reports_success: bool) -> None:
        assert self.ep_info_buffer is not None
        assert self.ep_success_buffer is not None
        self._episode_num += len(log)
        recent_episodes = log[-self._stats_window_size :]
        elapsed_seconds = (time.time_ns() - self.start_time) / 1e9
        reward_length_pairs = zip(
            recent_episodes["total_reward"].round(6).tolist(),
            recent_episodes["length"].tolist(),
            strict=True,
        )
        self.ep_info_buffer.extend(
            {"r": reward, "l": length, "t": elapsed_seconds}
            for reward, length in reward_length_pairs
        )
        self.ep_success_buffer.extend(
            recent_episodes["success"].tolist() if reports_success else ()
        )

    def _record_updates(self, metrics: FloatArray, n_updates: int) -> None:
        self._n_updates += n_updates
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in zip(METRICS, metrics.tolist(), strict=True):
            self.logger.record(f"train/{name}", value)

    def __getstate__(self) -> dict[str, Any]:
        self._sync_policy_weights()
        # As in `save`, the logger is excluded: it may hold open files.
        state = {
            name: value for name, value in vars(self).items() if name not in _TRANSIENT_ATTRIBUTES
        }
        return state | {"_logger": Logger(None, []), "_custom_logger": False}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TRANSIENT_ATTRIBUTES, "_is_device_auto"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


has_default_logging = make_unmodified_check(EpisodicAlgorithm, "dump_logs")


def _validate_callback(callback: Any) -> None:
    if callback is None or (callable(callback) and not isinstance(callback, type)):
        return
    for child_callback in callback if isinstance(callback, list) else [callback]:
        if not isinstance(child_callback, BaseCallback):
            raise TypeError(
                "callback must be a function, an instance of an SB3 callback, or a list of such "
                f"instances, not {callback!r:.80}"
            )


def get_vec_env_gamma(env: VecEnv | None) -> float | None:
    """Return the discount that the first env declares as `metadata["gamma"]`, or None."""
    if env is None:
        return None
    if isinstance(env.unwrapped, DummyVecEnv):
        return get_declared_gamma(env.unwrapped.envs[0])
    metadata = env.get_attr("metadata", 0)[0] if env.has_attr("metadata") else {}
    return metadata.get("gamma")
