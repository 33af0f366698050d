"""Episode collection on an MDP's tables. It matches `rollout.collect` sample for sample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.mdp.model import NO_PICKUP
from minegrid_agents.algorithm.episodes import Batch, BoolArray, IntArray
from minegrid_agents.algorithm.rng import RngState, sample_categorical
from minegrid_agents.backends.compiled.backend import ACTOR, VERSION, CompiledBackend, evaluate_row
from minegrid_agents.jit import jitable

RecordArray = NDArray[Any]


def _make_dtype(**fields: type) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


OUTCOME_DTYPE = _make_dtype(
    threshold=float,
    reward=float,
    state=np.int32,
    observation=np.int32,  # the observation of `state`
    pickup=np.int32,  # the pickup index of `state`
    terminated=bool,
    success=bool,
)
ENV_DTYPE = _make_dtype(
    generator=np.uint64,  # address of the env's bit generator state
    state=np.int64,
    observation=np.int64,
    pickup_offset=np.int64,  # the part of the observation that encodes the collected pickups
    episode=np.int64,  # index of the env's current episode
    total_reward=float,
)
STEP_DTYPE = _make_dtype(observation=np.int32, action=np.int32, reward=float, log_prob=float)
EPISODE_DTYPE = _make_dtype(  # the fields of `EpisodeSpan`
    env_index=np.int64, start=np.int64, length=np.int64, truncated=bool, final_observation=np.int64
)
EPISODE_LOG_DTYPE = _make_dtype(
    env_index=np.int64, total_reward=float, length=np.int64, success=bool
)
TIME, HEAD, TAIL = range(3)  # the entries of `cursors`


class Simulation(NamedTuple):
    """An MDP, its envs and their rollout queue. Resetting is the last (state, action) pair."""

    first_outcome: IntArray
    outcomes: RecordArray
    pickup_reward: float
    n_states: int
    max_episode_steps: int
    max_length: int  # maximum episode length that the buffers can hold
    observes_pickups: bool
    draws_on_step: bool
    draws_on_reset: bool
    next_double: Callable[[int], float]  # NumPy's C function: generator address → uniform sample
    envs: RecordArray
    collected: BoolArray  # [env, pickup]
    steps: RecordArray  # [time, env]
    episodes: RecordArray  # episode records, sorted by start time
    cursors: IntArray  # the next write index in `steps`, and the active index range of `episodes`
    log: RecordArray  # one row per completed episode


@jitable
def sample_outcome(simulation: Simulation, env_index: int, pair_index: int, is_random: bool) -> int:
    """Return the pair's first outcome whose threshold exceeds a sample from the env's generator."""
    low, high = simulation.first_outcome[pair_index], simulation.first_outcome[pair_index + 1] - 1
    if is_random:
        uniform_sample = simulation.next_double(simulation.envs[env_index]["generator"])
        while low < high:
            middle = (low + high) >> 1
            is_above = simulation.outcomes[middle]["threshold"] > uniform_sample
            low, high = (low, middle) if is_above else (middle + 1, high)
    return low  # type: ignore[no-any-return]


@jitable
def reset_env(simulation: Simulation, env_index: int) -> None:
    """Sample an env's initial state."""
    env, reset_pair = simulation.envs[env_index], len(simulation.first_outcome) - 2
    index = sample_outcome(simulation, env_index, reset_pair, simulation.draws_on_reset)
    env["state"] = simulation.outcomes[index]["state"]
    env["observation"] = simulation.outcomes[index]["observation"]
    env["total_reward"] = env["pickup_offset"] = 0
    for pickup in range(simulation.collected.shape[1]):
        simulation.collected[env_index, pickup] = False


@jitable
def collect_episodes(
    simulation: Simulation,
    backend: CompiledBackend,
    rng_state: RngState,
    n_episodes: int,
    max_steps: int,
    n_logged: int,
) -> tuple[bool, int, int]:
    """Step the envs until the queue's first `n_episodes` episodes are complete.

    Returns whether they are, the number of steps taken and the log's new length. It stops early
    rather than exceed `max_steps` or a buffer, and `rollout.collect` can then finish the batch.
    """
    envs, episodes, cursors = simulation.envs, simulation.episodes, simulation.cursors
    n_envs, n_actions = len(envs), backend.log_probs.shape[1]
    timestep, oldest_index, tail_index, n_steps = cursors[TIME], cursors[HEAD], cursors[TAIL], 0
    while oldest_index < cursors[HEAD] + n_episodes:
        if episodes[oldest_index]["length"]:
            oldest_index += 1
            continue
        if (
            n_steps + n_envs > max_steps
            or timestep - episodes[oldest_index]["start"] >= simulation.max_length
            or timestep == len(simulation.steps)
            or tail_index + n_envs > len(episodes)
            or n_logged + n_envs > len(simulation.log)
        ):
            break
        for index in range(n_envs):
            env, step = envs[index], simulation.steps[timestep, index]
            observation = env["observation"]
            if backend.versions[ACTOR, observation] != backend.counts[VERSION]:
                evaluate_row(backend, ACTOR, observation)
            action = sample_categorical(backend.probabilities, observation, rng_state)
            pair_index = env["state"] * n_actions + action
            outcome_index = sample_outcome(simulation, index, pair_index, simulation.draws_on_step)
            outcome = simulation.outcomes[outcome_index]
            reward, pickup = outcome["reward"], outcome["pickup"]
            if pickup != NO_PICKUP and not simulation.collected[index, pickup]:
                simulation.collected[index, pickup] = True
                reward = simulation.pickup_reward
                if simulation.observes_pickups:
                    env["pickup_offset"] += simulation.n_states << pickup
            env["state"] = outcome["state"]
            env["observation"] = outcome["observation"] + env["pickup_offset"]
            env["total_reward"] += reward
            step["observation"], step["action"] = observation, action
            step["reward"] = np.float32(reward)  # matches a VecEnv's float32 rewards
            step["log_prob"] = backend.log_probs[observation, action]

            episode = episodes[env["episode"]]
            episode_length = timestep + 1 - episode["start"]
            if outcome["terminated"] or episode_length >= simulation.max_episode_steps:
                episode["length"], episode["truncated"] = episode_length, not outcome["terminated"]
                episode["final_observation"] = env["observation"]
                log_entry = simulation.log[n_logged]
                log_entry["env_index"], log_entry["total_reward"] = index, env["total_reward"]
                log_entry["length"], log_entry["success"] = episode_length, outcome["success"]
                n_logged += 1
                reset_env(simulation, index)
                episode, env["episode"] = episodes[tail_index], tail_index
                episode["env_index"], episode["start"], episode["length"] = index, timestep + 1, 0
                tail_index += 1
        timestep += 1
        n_steps += n_envs
    cursors[TIME], cursors[TAIL] = timestep, tail_index
    return oldest_index == cursors[HEAD] + n_episodes, n_steps, n_logged


@jitable
def pop_batch(simulation: Simulation, buffer: Batch) -> Batch:
    """Move the queue's first episodes, which must be complete, to `buffer`. Returns a view."""
    steps, episodes, cursors = simulation.steps, simulation.episodes, simulation.cursors
    is_on_policy, n_steps = len(simulation.envs) == 1, 0
    for index in range(len(buffer.lengths)):
        episode = episodes[cursors[HEAD] + index]
        buffer.lengths[index], buffer.truncated[index] = episode["length"], episode["truncated"]
        buffer.final_observations[index] = episode["final_observation"]
        for timestep in range(episode["start"], episode["start"] + episode["length"]):
            step = steps[timestep, episode["env_index"]]
            buffer.observations[n_steps] = step["observation"]
            buffer.actions[n_steps], buffer.rewards[n_steps] = step["action"], step["reward"]
            buffer.log_probabilities[n_steps] = step["log_prob"]
            n_steps += 1
    cursors[HEAD] += len(buffer.lengths)

    # Compact `steps` only when half of its rows have expired, for an amortised O(1) cost per step.
    head_index, n_expired = cursors[HEAD], episodes[cursors[HEAD]]["start"]
    if 2 * n_expired >= cursors[TIME]:
        cursors[TIME], cursors[HEAD] = cursors[TIME] - n_expired, 0
        cursors[TAIL] -= head_index
        for index in range(cursors[TAIL]):
            episodes[index] = episodes[head_index + index]
            episodes[index]["start"] -= n_expired
        for index in range(len(simulation.envs)):
            simulation.envs[index]["episode"] -= head_index
            for timestep in range(cursors[TIME]):
                steps[timestep, index] = steps[n_expired + timestep, index]
    return Batch(
        observations=buffer.observations[:n_steps],
        actions=buffer.actions[:n_steps],
        rewards=buffer.rewards[:n_steps],
        lengths=buffer.lengths,
        log_probabilities=buffer.log_probabilities[: 0 if is_on_policy else n_steps],
        truncated=buffer.truncated,
        final_observations=buffer.final_observations,
        action_masks=None,  # the backend holds a mask for each row
    )
