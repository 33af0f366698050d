"""Tabular Q-learning with ε-greedy exploration, implementing Stable-Baselines3's interface."""

import math
import sys
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, PyTorchObs

from gym_minegrid.validation import validate_float

ROLLOUT_LENGTH = 64  # vector steps between `on_rollout_start` calls


class QTable(BasePolicy):
    """One value per observation and action, starting at 0. It acts greedily."""

    q: torch.Tensor

    def __init__(self, observation_space: spaces.Discrete[Any], action_space: spaces.Discrete[Any]):
        super().__init__(observation_space, action_space)
        shape = int(observation_space.n), int(action_space.n)
        self.register_buffer("q", torch.zeros(shape, dtype=torch.float64))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> torch.Tensor:
        assert isinstance(observation, torch.Tensor)
        return self.q[observation.long().flatten()].argmax(dim=1)


class QLearning(BaseAlgorithm):
    """Q(s, a) += learning_rate · (r + gamma · max Q(s', ·) − Q(s, a)) after every step.

    With probability `epsilon` the action is random, and otherwise greedy; ties are broken at
    random. Like DQN, it bootstraps at truncation. An action that the env's `action_masks()` marks
    as infeasible has the value −∞.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": QTable}
    policy: QTable

    def __init__(
        self,
        policy: str | type[QTable],
        env: GymEnv | str | None,
        learning_rate: float = 0.1,
        gamma: float = 0.99,
        epsilon: float = 0.1,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        _init_setup_model: bool = True,
    ) -> None:
        self.step_size = validate_float("learning_rate", learning_rate, 0, 1)
        self.gamma = validate_float("gamma", gamma, 0, 1)
        self.epsilon = validate_float("epsilon", epsilon, 0, 1)
        super().__init__(
            QTable,
            env,
            learning_rate,
            seed=seed,
            device="cpu",
            support_multi_env=True,
            supported_action_spaces=(spaces.Discrete,),
        )
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        observation_space = self.observation_space
        if not isinstance(observation_space, spaces.Discrete) or observation_space.start:
            raise NotImplementedError("a table needs Discrete observations that start at 0")
        assert isinstance(self.action_space, spaces.Discrete)
        self.set_random_seed(self.seed)
        self.rng = np.random.default_rng(self.seed)
        self.policy = QTable(observation_space, self.action_space)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "QLearning",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        assert self.env is not None
        self._has_masks = is_masking_supported(self.env)
        self._apply_masks(self._last_obs)
        continue_training = True
        while continue_training and self.num_timesteps < total_timesteps:
            callback.on_rollout_start()
            for _ in range(ROLLOUT_LENGTH):
                callback.update_locals(self._run_step())
                continue_training = callback.on_step()
                if not continue_training or self.num_timesteps >= total_timesteps:
                    break
            callback.on_rollout_end()
        callback.on_training_end()
        return self

    def _run_step(self) -> dict[str, Any]:
        """Step every env and update the table. Return the locals that callbacks read."""
        assert self.env is not None
        q = self.policy.q.numpy()
        states = np.asarray(self._last_obs).tolist()
        actions = [self._select_action(q[state].tolist()) for state in states]
        new_obs, rewards, dones, infos = self.env.step(np.array(actions))
        self._apply_masks(new_obs)
        for i, (state, action) in enumerate(zip(states, actions, strict=True)):
            if not math.isfinite(target := float(rewards[i])):
                raise ValueError(f"the reward for action {action} in state {state} is {target}")
            if not dones[i]:
                target += self.gamma * max(q[np.asarray(new_obs)[i]].tolist())
            elif infos[i].get("TimeLimit.truncated"):
                target += self.gamma * q[infos[i]["terminal_observation"]].max()
            q[state, action] += self.step_size * (target - q[state, action])
        self._last_obs = np.asarray(new_obs)
        self.num_timesteps += self.n_envs
        return {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}

    def _apply_masks(self, observations: Any) -> None:
        if self._has_masks and self.env is not None:
            q = self.policy.q.numpy()
            q[observations] = _mask_values(q[observations], get_action_masks(self.env))

    def predict(self, observation: Any, *args: Any, action_masks: Any = None, **kwargs: Any) -> Any:
        """As SB3's `predict`, and restricted to `action_masks` [env, action] if they are given."""
        if action_masks is None:
            return super().predict(observation, *args, **kwargs)
        return _mask_values(self.policy.q.numpy()[observation], action_masks).argmax(axis=-1), None

    def _select_action(self, values: list[float]) -> int:
        threshold = -sys.float_info.max if self.rng.random() < self.epsilon else max(values)
        candidate_actions = [action for action, value in enumerate(values) if value >= threshold]
        return candidate_actions[int(self.rng.random() * len(candidate_actions))]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy"], []

    def dump_logs(self) -> None:
        self.logger.record("time/total_timesteps", self.num_timesteps)
        self.logger.dump(self.num_timesteps)


def _mask_values(values: Any, masks: Any) -> Any:
    """Set infeasible actions to −∞, and reset to 0 any action that has become feasible."""
    return np.where(masks, np.nan_to_num(values, neginf=0), -np.inf)
