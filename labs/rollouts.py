"""Shows an episode in a notebook."""

from typing import Any

import gymnasium as gym
from numpy.typing import ArrayLike

from gym_minegrid.drawing import display_gif, rollout_gif


def show_episode(env: gym.Env[Any, Any], policy: ArrayLike, seed: int = 0) -> None:
    """Animate one episode of a policy [observation, action]."""
    display_gif(rollout_gif(env, policy, seed=seed), alt="One episode of the policy")
