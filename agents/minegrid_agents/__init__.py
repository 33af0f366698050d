"""REINFORCE for Stable-Baselines3, and adapters between SB3 models and the exact solver."""

from minegrid_agents.algorithm.episodes import Episodes
from minegrid_agents.callbacks import ExactEvalCallback, PeriodicCallback
from minegrid_agents.population import Population, train_population
from minegrid_agents.probabilities import action_probabilities
from minegrid_agents.reinforce import REINFORCE
from minegrid_agents.settings import PRESETS
from minegrid_agents.vec_env import make_vec_env

__all__ = [
    "PRESETS",
    "REINFORCE",
    "Episodes",
    "ExactEvalCallback",
    "PeriodicCallback",
    "Population",
    "action_probabilities",
    "make_vec_env",
    "train_population",
]
