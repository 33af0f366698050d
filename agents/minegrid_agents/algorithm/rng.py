"""The agent's random number generator, from which every backend samples its actions.

It is SplitMix64: NumPy's generators are slow to seed, and cannot be stacked in an array.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minegrid_agents.algorithm.episodes import FloatArray, IntArray
from minegrid_agents.jit import entry_point, jitable

RngState = NDArray[np.uint64]  # shape [1]

INVALID_OBSERVATION_MESSAGE = "the env returned an observation outside its observation_space"


def seed_rng_states(seeds: ArrayLike, num_timesteps: int = 0) -> RngState:
    """Return states [seed, 1]. `num_timesteps` keeps a reseeded model from repeating samples."""
    return _mix_bits(
        _mix_bits(np.array(seeds, np.uint64).reshape(-1, 1)) + np.uint64(num_timesteps)
    )


@jitable
def _mix_bits(bits: RngState) -> RngState:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jitable
def sample_uniform(rng_state: RngState) -> float:
    """Sample from the uniform distribution on [0, 1)."""
    rng_state[0] += np.uint64(0x9E3779B97F4A7C15)
    return float(_mix_bits(rng_state[0]) >> np.uint64(11)) / 2.0**53


@jitable
def sample_normal(rng_state: RngState) -> float:
    """Sample from the standard normal distribution, by the Box-Muller transform."""
    return math.sqrt(-2 * math.log(1 - sample_uniform(rng_state))) * math.cos(
        2 * math.pi * sample_uniform(rng_state)
    )


@jitable
def sample_categorical(probabilities: FloatArray, row: int, rng_state: RngState) -> int:
    """Sample an action from `probabilities[row]`, by inverting its CDF."""
    threshold, action, cumulative_probability = sample_uniform(rng_state), 0, 0.0
    for candidate_action in range(probabilities.shape[1] - 1):
        cumulative_probability += probabilities[row, candidate_action]
        action += cumulative_probability <= threshold
    return action


def sample_actions(probabilities: FloatArray, rows: IntArray, rng_state: RngState) -> IntArray:
    """Sample one action for each of `rows`, from `probabilities` [row, action]."""
    actions = np.empty(len(rows), np.int64)
    if not _sample_actions(probabilities, rows, rng_state, actions):
        raise ValueError(INVALID_OBSERVATION_MESSAGE)
    return actions


def sample_normals(shape: tuple[int, ...], rng_state: RngState) -> FloatArray:
    """Sample an array from the standard normal distribution."""
    normal_samples = np.empty(shape)
    _sample_normals(rng_state, normal_samples.reshape(-1))
    return normal_samples


@entry_point
def _sample_actions(
    probabilities: FloatArray, rows: IntArray, rng_state: RngState, out: IntArray
) -> bool:
    for env in range(len(rows)):
        if not 0 <= rows[env] < len(probabilities):
            return False
        out[env] = sample_categorical(probabilities, rows[env], rng_state)
    return True


@entry_point
def _sample_normals(rng_state: RngState, out: FloatArray) -> None:
    for i in range(len(out)):
        out[i] = sample_normal(rng_state)
