"""REINFORCE on the corridor in plain NumPy: the learner that `minegrid lesson` shows.

An update has three phases: roll out an episode (`play`), compute its returns (`score`), and take a
gradient step on θ (`push`). Several agents can learn in parallel, each from its own episodes, so
every array has an agent axis. On a first reading, assume one agent and ignore that axis.
"""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

LEFT, RIGHT = 0, 1
N_CELLS, GAMMA = 7, 0.9  # the corridor's length and discount
CRITIC_LEARNING_RATE = 0.3


class Step(NamedTuple):
    """One time step of every agent."""

    cell: NDArray[np.intp]
    action: NDArray[np.intp]
    reward: Floats
    next_cell: NDArray[np.intp]
    is_active: NDArray[np.bool_]  # False for an agent whose episode has already ended


class Learner:
    """Agents with one parameter θ per cell, which go right with probability σ(θ).

    :param learning_rate: α, the step size
    :param critic: learn V, the expected return from each cell, and use it as the baseline
    :param agents: the number of independent agents
    """

    def __init__(self, learning_rate: float = 1.0, critic: bool = False, agents: int = 1) -> None:
        self.learning_rate, self.critic = learning_rate, critic
        self.envs = gym.make_vec("Corridor7-v0", agents)
        self.agent_indices = np.arange(agents)
        self.theta = np.zeros((agents, N_CELLS))  # [agent, cell]
        self.values = np.zeros((agents, N_CELLS))  # V(s); all zeros without a critic

    def p_right(self) -> Floats:
        """π(right|cell) = σ(θ), as [agent, cell]."""
        return np.asarray(1 / (1 + np.exp(-self.theta)))

    def play(self, draws: Floats) -> list[Step]:
        """Roll out the episodes from uniform samples [step, agent]: left if u < π(left)."""
        p_left, episode = 1 - self.p_right(), []
        cell, _ = self.envs.reset()
        is_active = np.ones(len(cell), bool)
        for u in draws:
            action = np.where(u < p_left[self.agent_indices, cell], LEFT, RIGHT)
            next_cell, reward, terminated, truncated, _ = self.envs.step(action)
            episode.append(Step(cell, action, reward * is_active, next_cell, is_active))
            cell, is_active = next_cell, is_active & ~(terminated | truncated)
            if not is_active.any():
                break
        return episode

    def score(self, episode: list[Step]) -> Floats:
        """Compute the returns [step, agent], backward in time: G_t = r_t + γ G_{t+1}."""
        returns = np.zeros((len(episode) + 1, len(self.agent_indices)))
        for t in reversed(range(len(episode))):
            returns[t] = episode[t].reward + GAMMA * returns[t + 1]
        return returns[:-1]

    def push(self, episode: list[Step], returns: Floats) -> list[tuple[Floats, ...]]:
        """Update θ and V. Return each step's baseline, advantage, gradient and Δθ."""
        # Snapshot `p_right` and `baselines`, so that every step uses the pre-update parameters.
        p_right, baselines = self.p_right(), self.values.copy()
        update_terms: list[tuple[Floats, ...]] = []
        for step, return_ in zip(episode, returns, strict=True):
            index = self.agent_indices, step.cell
            advantage = (return_ - baselines[index]) * step.is_active
            gradient = (step.action == RIGHT) - p_right[index]  # ∇log π(action|cell)
            delta = self.learning_rate * advantage * gradient
            self.theta[index] += delta
            if self.critic:
                self.values[index] += (
                    CRITIC_LEARNING_RATE * (return_ - self.values[index]) * step.is_active
                )
            update_terms.append((baselines[index], advantage, gradient, delta))
        return update_terms
