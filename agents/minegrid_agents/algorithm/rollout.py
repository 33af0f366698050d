"""Collection of complete episodes from any VecEnv."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from minegrid_agents.algorithm.episodes import (
    BoolArray,
    Episodes,
    FloatArray,
    select_rows,
    validate_action_masks,
)

# Maps the envs' observations and action masks to a new array of actions.
ActionSampler = Callable[[Any, BoolArray | None], NDArray[Any]]


@dataclass(slots=True)
class EpisodeSpan:
    """The position of an episode in a `RolloutQueue`."""

    env_index: int
    start: int  # the vector step at which the episode started
    length: int = 0  # 0 while the episode is running
    truncated: bool = False
    final_observation: Any = None


class RolloutQueue:
    """The steps that have been collected but not trained on, for envs that were just reset.

    A batch is the next N episodes in order of their *start*. Membership is therefore decided before
    an episode is sampled, whereas taking the first N to finish would favour short ones. While the
    batch's longest episode runs, the other envs collect episodes for the following batches.
    """

    def __init__(self, env: VecEnv) -> None:
        self.env, self.n_envs = env, env.num_envs
        self.episodes = [EpisodeSpan(index, 0) for index in range(self.n_envs)]
        self.first_time = 0  # the vector step at index 0 of the lists below
        # One entry per vector step. Entries are copies, since a VecEnv may reuse its arrays.
        self.observations: list[Any] = []
        self.actions: list[NDArray[Any]] = []
        self.action_masks: list[BoolArray] = []
        # One entry per vector step and env. `log_probs` is unused with a single
        # env, whose data is on-policy.
        self.rewards: list[float] = []
        self.log_probs: list[float] = []
        self.reset_infos = list(env.unwrapped.reset_infos)

    def is_current(self, env: VecEnv) -> bool:
        """Whether the running episodes are still those of `env`: a reset replaces its infos."""
        pending_seeds = env.unwrapped._seeds if self.n_envs > 1 else []
        if env is not self.env or any(seed is not None for seed in pending_seeds):
            return False
        infos = zip(self.reset_infos, env.unwrapped.reset_infos, strict=True)
        return all(saved_info is current_info for saved_info, current_info in infos)

    def record_log_probs(self, compute_log_probs: Callable[[Episodes], FloatArray]) -> None:
        """Evaluate the steps that have no log-probability yet, before the policy is updated."""
        if len(self.log_probs) < len(self.rewards):
            unevaluated_steps = self._gather_steps(
                slice(len(self.log_probs) // self.n_envs, None), slice(None)
            )
            self.log_probs += compute_log_probs(unevaluated_steps).tolist()

    def pop_batch(self, n_episodes: int) -> Episodes:
        """Remove and return the first `n_episodes` episodes, which must be complete."""
        spans, self.episodes = self.episodes[:n_episodes], self.episodes[n_episodes:]
        lengths = np.array([span.length for span in spans])
        start_times = np.array([span.start for span in spans]) - self.first_time
        step_indices: Any = slice(None)
        if self.n_envs > 1:
            offsets = np.repeat(start_times - (lengths.cumsum() - lengths), lengths)
            env_indices = np.repeat([span.env_index for span in spans], lengths)
            step_indices = (np.arange(lengths.sum()) + offsets) * self.n_envs + env_indices
        n_times = int((start_times + lengths).max())
        log_probs = self.log_probs[: n_times * self.n_envs]
        batch = self._gather_steps(slice(0, n_times), step_indices)._replace(
            lengths=lengths,
            log_probabilities=np.array(log_probs)[step_indices] if self.n_envs > 1 else None,
            truncated=np.array([span.truncated for span in spans]),
            final_observations=_join_observations(
                np.array, [span.final_observation for span in spans]
            ),
        )
        n_expired = self.episodes[0].start - self.first_time
        self.first_time += n_expired
        del self.observations[:n_expired], self.actions[:n_expired], self.action_masks[:n_expired]
        del self.rewards[: n_expired * self.n_envs], self.log_probs[: n_expired * self.n_envs]
        return batch

    def _gather_steps(self, time_slice: slice, rows: Any) -> Episodes:
        """Return `rows` of the flattened [time, env] steps at `time_slice`, as one episode."""
        actions = np.concatenate(self.actions[time_slice])
        first_index = time_slice.start * self.n_envs
        # Cast to float32, so that `rewards` is identical for float32 and float64 VecEnvs.
        rewards = np.array(self.rewards[first_index : first_index + len(actions)], np.float32)[rows]
        masks = self.action_masks[time_slice]
        return Episodes(
            select_rows(_join_observations(np.concatenate, self.observations[time_slice]), rows),
            actions[rows],
            rewards.astype(np.float64),
            lengths=np.array([len(rewards)]),
            action_masks=np.concatenate(masks)[rows] if masks else None,
        )


def collect(
    queue: RolloutQueue,
    obs: Any,
    sample_actions: ActionSampler,
    step_env: Callable[[NDArray[Any]], VecEnvStepReturn],
    n_episodes: int,
    max_length: int,
    on_step: Callable[..., None],
    on_episode: Callable[[dict[str, Any]], None],
) -> None:
    """Step the queue's envs until its first `n_episodes` episodes are complete.

    :param queue: receives the steps
    :param obs: the envs' current observations
    :param sample_actions: the policy
    :param step_env: `queue.env.step`, or an equivalent
    :param n_episodes: at least one for each env
    :param max_length: a longer episode raises RuntimeError
    :param on_step: called with the actions, the clipped actions and the results of `env.step`
    :param on_episode: called with the final info of each episode
    """
    env, episodes = queue.env, queue.episodes
    action_space, is_masked, masks = env.action_space, env.has_attr("action_masks"), None
    low: Any = None
    if isinstance(action_space, spaces.Box):
        # Tile `low` and `high` to one row per env, since a broadcasting ufunc is slower.
        low, high = (
            np.stack([bound] * queue.n_envs) for bound in (action_space.low, action_space.high)
        )
    running_episodes = {span.env_index: span for span in episodes if not span.length}
    timestep, n_complete = queue.first_time + len(queue.actions), 0

    while n_complete < n_episodes:
        if (oldest_episode := episodes[n_complete]).length:
            n_complete += 1
            continue
        if timestep - oldest_episode.start >= max_length:
            raise RuntimeError(
                f"an episode has not ended after {max_length:,} steps, and REINFORCE trains only "
                "on complete episodes: wrap the env in TimeLimit, or raise max_episode_length"
            )
        if is_masked:
            masks = validate_action_masks(
                env.env_method("action_masks"), action_space, queue.n_envs
            )
            queue.action_masks.append(masks)
        queue.observations.append(_copy_observation(obs))
        actions = sample_actions(obs, masks)
        queue.actions.append(actions.copy())
        clipped_actions = actions if low is None else np.minimum(np.maximum(actions, low), high)
        obs, rewards, dones, infos = step_env(clipped_actions)
        on_step(actions, clipped_actions, obs, rewards, dones, infos)
        queue.rewards += rewards.tolist()
        timestep += 1

        for index in dones.nonzero()[0].tolist():
            span, info = running_episodes[index], infos[index]
            final_observation = info.get("terminal_observation")
            span.length = timestep - span.start
            span.truncated = final_observation is not None and bool(info.get("TimeLimit.truncated"))
            span.final_observation = _copy_observation(
                select_rows(obs, index) if final_observation is None else final_observation
            )
            on_episode(info)
            running_episodes[index] = EpisodeSpan(index, timestep)
            episodes.append(running_episodes[index])
    queue.reset_infos = list(env.unwrapped.reset_infos)


def _copy_observation(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: np.array(array) for key, array in observation.items()}
    return np.array(observation)


def _join_observations(join_arrays: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations[0], dict):
        return {
            key: join_arrays([observation[key] for observation in observations])
            for key in observations[0]
        }
    return join_arrays(observations)
