"""Checks for third-party RL code: trainers, advantage functions and policy losses."""

from gym_minegrid.testing.functions.advantages import check_advantages
from gym_minegrid.testing.functions.policy_loss import check_policy_loss
from gym_minegrid.testing.result import CheckResult, Fault
from gym_minegrid.testing.trainer.checker import check_command, check_trainer

__all__ = [
    "CheckResult",
    "Fault",
    "check_advantages",
    "check_command",
    "check_policy_loss",
    "check_trainer",
]
