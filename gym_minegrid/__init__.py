"""Exactly solvable Gymnasium environments. Importing this package registers them."""

from gymnasium import register

lazy from gym_minegrid.maps.generation import generate_layout
lazy from gym_minegrid.mdp.model import MDP
lazy from gym_minegrid.mdp.npz import load_mdp

__all__ = ["MDP", "generate_layout", "load_mdp"]


def _register_env(
    env_id: str,
    class_name: str,
    max_episode_steps: int | None = None,
    reward_threshold: float | None = None,
) -> None:
    register(
        env_id,
        entry_point=f"gym_minegrid.env:{class_name}",
        vector_entry_point=f"gym_minegrid.vector:{class_name}",
        max_episode_steps=max_episode_steps,
        reward_threshold=reward_threshold,
        # The envs validate their own input; OrderEnforcing and PassiveEnvChecker
        # would double the step time.
        order_enforce=False,
        disable_env_checker=True,
    )


_register_env("MineGrid6x6-v0", "MineGridEnv", max_episode_steps=100, reward_threshold=100)
_register_env("MineGrid-v0", "MineGridEnv", max_episode_steps=500)
_register_env("Corridor7-v0", "CorridorEnv", max_episode_steps=12, reward_threshold=0.95)
_register_env(
    "ShortCorridor-v0", "ShortCorridorEnv", max_episode_steps=1000, reward_threshold=-11.8
)
_register_env("FiniteMDP-v0", "FiniteMDPEnv")
