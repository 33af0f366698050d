"""Exact solutions by dynamic programming, for this package's envs and any toy-text env with `P`.

A policy is an array [observation, action] of probabilities. The discount defaults to the env's
declared one (1 if it has none) and the horizon is the env's `max_episode_steps`.
"""

from gym_minegrid.env_model import UnsolvableError
from gym_minegrid.exact.ascent import ascend
from gym_minegrid.exact.evaluation import Evaluation, evaluate, policy_gradient
from gym_minegrid.exact.policies import greedy
from gym_minegrid.exact.problem import MAX_STATES
from gym_minegrid.exact.solution import Solution, solve
lazy from gym_minegrid.testing.gradient.checker import GradientCheck, check_gradient
lazy from gym_minegrid.testing.gradient.sampling import Episode

__all__ = [
    "MAX_STATES",
    "Episode",
    "Evaluation",
    "GradientCheck",
    "Solution",
    "UnsolvableError",
    "ascend",
    "check_gradient",
    "evaluate",
    "greedy",
    "policy_gradient",
    "solve",
]
