"""Transfer of the envs' state and the rollout queue between a VecEnv and a `Simulation`."""

import time
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from gym_minegrid.env import iterate_wrappers
from gym_minegrid.env_model import EnvModel
from minegrid_agents.algorithm.episodes import IntArray, find_one_hot_indices
from minegrid_agents.algorithm.rollout import EpisodeSpan, RolloutQueue
from minegrid_agents.backends.compiled.envs import get_state_address
from minegrid_agents.backends.compiled.simulation import HEAD, TAIL, TIME, RecordArray, Simulation
from minegrid_agents.vec_env import MDPVecEnv, get_observation_masks


class EnvTransfer:
    """Loads real envs into a simulation, and later leaves them as stepping would have."""

    def __init__(
        self,
        simulation: Simulation,
        env_models: list[EnvModel],
        queue: RolloutQueue,
        n_observations: int,
    ) -> None:
        self._simulation, self._env_models, self._queue = simulation, env_models, queue
        self._n_observations = n_observations
        self._generators = [model.env.np_random for model in env_models]  # prevents deallocation
        self._last_log_time = time.time()

    def load_simulation_state(self, last_obs: Any) -> bool:
        """Copy the envs and the queue into the simulation. Returns False if they do not fit it."""
        simulation, queue = self._simulation, self._queue
        n_times = len(queue.actions)
        complete_spans = [span for span in queue.episodes if span.length]
        final_observations = [span.final_observation[None] for span in complete_spans]
        indices = self._to_indices(
            np.concatenate([last_obs, *queue.observations, *final_observations])
        )
        if (
            indices is None
            or n_times > len(simulation.steps)
            or len(queue.episodes) > len(simulation.episodes)
            or any(span.length > simulation.max_length for span in complete_spans)
        ):
            return False
        current_indices, observations, final_indices = np.split(
            indices, [queue.n_envs, queue.n_envs * (n_times + 1)]
        )
        steps = simulation.steps[:n_times].reshape(-1)
        steps["observation"], steps["reward"] = observations, np.array(queue.rewards, np.float32)
        steps["action"] = np.ravel(queue.actions)
        steps["log_prob"] = queue.log_probs if queue.n_envs > 1 else 0
        episodes = simulation.episodes[: len(queue.episodes)]
        episodes[:] = [
            (span.env_index, span.start, span.length, span.truncated, 0) for span in queue.episodes
        ]
        episodes["start"] -= queue.first_time
        episodes["final_observation"][episodes["length"] > 0] = final_indices
        simulation.cursors[[TIME, HEAD, TAIL]] = n_times, 0, len(episodes)

        for episode in np.flatnonzero(episodes["length"] == 0):
            index, start_step = episodes[episode]["env_index"], episodes[episode]["start"]
            env, model = simulation.envs[index], self._env_models[index]
            pickup_bitmask = getattr(model.env.unwrapped, "collected", 0)
            simulation.collected[index] = [
                pickup_bitmask >> i & 1 for i in range(model.mdp.n_pickups)
            ]
            env["pickup_offset"] = pickup_bitmask * simulation.n_states * model.observes_pickups
            env["generator"], env["episode"] = get_state_address(self._generators[index]), episode
            env["state"], env["observation"] = model.state, current_indices[index]
            queued_rewards = simulation.steps[start_step:n_times, index]["reward"].tolist()
            rewards = next(iter(self._get_reward_lists(index)), queued_rewards)
            env["total_reward"] = sum(rewards)
            expected_observation = (
                model.state + env["pickup_offset"]
                if model.observes_pickups
                else model.mdp.observation[model.state]
            )
            if (
                current_indices[index] != expected_observation
                or len(rewards) != n_times - start_step
            ):
                return False  # the env was stepped or modified externally
        return True

    def store_simulation_state(self) -> Any:
        """Copy the simulation back to the envs and the queue. Returns the current observations."""
        simulation, queue = self._simulation, self._queue
        n_times, head_index, tail_index = simulation.cursors[[TIME, HEAD, TAIL]].tolist()
        queue.episodes = [
            EpisodeSpan(*row) for row in simulation.episodes[head_index:tail_index].tolist()
        ]
        for span in queue.episodes:
            final_indices = np.array([span.final_observation if span.length else 0])
            span.final_observation = self._to_observations(final_indices)[0, ...]
        queue.first_time = queue.episodes[0].start
        steps = simulation.steps[queue.first_time : n_times]
        masks = get_observation_masks(self._env_models[0])
        queue.observations = list(self._to_observations(steps["observation"]))
        queue.actions = list(steps["action"].astype(np.int64))
        queue.action_masks = [] if masks is None else list(masks[steps["observation"]])
        queue.rewards = steps["reward"].ravel().tolist()
        queue.log_probs = steps["log_prob"].ravel().tolist()

        for index, (env, model) in enumerate(zip(simulation.envs, self._env_models, strict=True)):
            model.set_start_state(env["state"])
            if pickups := np.flatnonzero(simulation.collected[index]).tolist():
                model.env.unwrapped.collected = sum(1 << i for i in pickups)  # type: ignore[attr-defined]
            elapsed_steps = n_times - int(simulation.episodes[env["episode"]]["start"])
            for wrapper in iterate_wrappers(model.env):
                if isinstance(wrapper, TimeLimit):
                    wrapper._elapsed_steps = elapsed_steps
            # Only `len(rewards)` and `sum(rewards)` are read.
            for rewards in self._get_reward_lists(index):
                rewards[:] = (
                    [*[0.0] * (elapsed_steps - 1), float(env["total_reward"])]
                    if elapsed_steps
                    else []
                )
        return self._to_observations(simulation.envs["observation"])

    def update_monitors(self, log: RecordArray, n_steps: int) -> None:
        """Record in each Monitor the episodes of `log`, which ended within `n_steps` steps."""
        n_steps //= len(self._env_models)
        start_time, self._last_log_time = self._last_log_time, time.time()
        for index, model in enumerate(self._env_models):
            for monitor in model.monitors:
                episode_records = (
                    log[log["env_index"] == index] if len(self._env_models) > 1 else log
                )
                # Interpolate episode end times, since Monitor log readers sort rows by time.
                elapsed_fractions = episode_records["length"].cumsum() / max(
                    1, n_steps, episode_records["length"].sum()
                )
                duration = self._last_log_time - start_time
                end_times = start_time - monitor.t_start + duration * elapsed_fractions
                returns, lengths = (
                    episode_records["total_reward"],
                    episode_records["length"].tolist(),
                )
                monitor.episode_returns += returns.tolist()
                monitor.episode_lengths += lengths
                monitor.episode_times += end_times.tolist()
                monitor.total_steps += n_steps
                if writer := monitor.results_writer:
                    columns = returns.round(6).tolist(), lengths, end_times.round(9).tolist()
                    writer.logger.writer.writerows(zip(*columns, strict=True))
                    writer.file_handler.flush()

    def _get_reward_lists(self, index: int) -> list[list[Any]]:
        """Return the lists in which the running episode's rewards are accumulated for logging."""
        if isinstance(self._queue.env, MDPVecEnv):
            return [self._queue.env.episode_rewards[index]]
        return [monitor.rewards for monitor in self._env_models[index].monitors]

    def _to_indices(self, observations: Any) -> IntArray | None:
        is_one_hot = self._env_models[0].one_hot
        indices = find_one_hot_indices(observations) if is_one_hot else observations
        in_range = (
            indices is not None and 0 <= indices.min() <= indices.max() < self._n_observations
        )
        return indices if in_range else None

    def _to_observations(self, indices: Any) -> Any:
        if self._env_models[0].one_hot:
            return (indices[..., None] == np.arange(self._n_observations)).astype(np.float32)
        return indices.astype(np.int64)
