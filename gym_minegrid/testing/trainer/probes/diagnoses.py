"""What each probe tests, and the mistake that a wrong action there indicates."""

from typing import NamedTuple

from gym_minegrid.testing.mistakes import MISTAKES, Mistake
from gym_minegrid.testing.trainer.probes.mdp import LONG_DELAY

REWARD_PROBES = ("small reward", "unit reward")


class ProbeDiagnosis(NamedTuple):
    """A wrong action counts only once the `controls`, which the fault does not affect, are learned.

    `backup_count` is the number of steps that value must propagate before the better action shows.
    `also_affects` lists the other probes that this fault fails.
    """

    expected_behaviour: str
    mistake: Mistake
    controls: tuple[str, ...] = REWARD_PROBES
    backup_count: int = 0
    also_affects: tuple[str, ...] = ()


WRONG_SIGN = Mistake(
    "wrong sign",
    "it learns to take the smaller reward",
    "minimise the negative objective. Check the sign of the loss and of the advantage, argmax "
    "against argmin, and that the stored action is the one that the env received.",
)
NO_CREDIT = Mistake(
    "no credit",
    "a reward is not credited to the steps before it",
    "compute returns and advantages backwards in time, from this step's done flag: not the "
    "previous step's, and not inverted. With a target network, check that it is updated.",
)
SHORT_CREDIT = Mistake(
    "short credit",
    "credit for a reward decays faster than γ",
    "give the trainer and the check the same γ, and apply it once per step. Check that the critic "
    "learns returns, not rewards or advantages.",
)
NO_DISCOUNT = Mistake(
    "no discount",
    "later rewards are discounted too little, or not at all",
    "multiply by γ at each step back, and give the trainer and the check the same γ.",
)
NEXT_ACTION = Mistake(
    "next action",
    "a state is not valued by the action that the agent would take there",
    "in the target, take the max over the next state's actions, or follow the policy; not their "
    "mean, their min or the action just taken.",
)
CLIPPED_REWARDS = Mistake(
    "clipped rewards",
    "rewards are clipped or squashed, which changes the optimal policy",
    "divide rewards by a constant or a running std, instead of clipping them or taking their sign.",
)
TIME_LIMIT = MISTAKES["truncation_as_termination"]._replace(
    fix="on truncation, add γ·V(final observation) to the reward; only termination makes the next "
    "value 0. If the code does that, check that the critic learns. If it is intended, pass "
    "--time-limit-is-end (time_limit_is_end=True)."
)
RESET_OBSERVATION = MISTAKES["truncation_uses_reset_value"]._replace(
    fix="bootstrap from the final observation, which a vector env with same-step autoreset puts in "
    "`info`. With next-step autoreset, Gymnasium's default, exclude the reset step from training."
)

DIAGNOSES = {
    "small reward": ProbeDiagnosis("the larger of two rewards", WRONG_SIGN, controls=()),
    "unit reward": ProbeDiagnosis("the same, with rewards further apart", WRONG_SIGN, controls=()),
    "delay": ProbeDiagnosis(
        "a large reward next step over a small one now", NO_CREDIT, backup_count=1
    ),
    "long delay": ProbeDiagnosis(
        "the same, several steps later",
        SHORT_CREDIT,
        controls=(*REWARD_PROBES, "delay"),
        backup_count=LONG_DELAY,
    ),
    "discount": ProbeDiagnosis(
        "a reward now over a slightly larger one later",
        NO_DISCOUNT,
        controls=(*REWARD_PROBES, "delay", "long delay"),
        backup_count=1,
    ),
    "second choice": ProbeDiagnosis(
        "a reward that needs a second correct action",
        NEXT_ACTION,
        controls=(*REWARD_PROBES, "delay"),
        backup_count=1,
    ),
    "large reward": ProbeDiagnosis("one large reward over two small gains", CLIPPED_REWARDS),
    "termination": ProbeDiagnosis(
        "to ignore the observation after a termination", MISTAKES["termination_uses_final_value"]
    ),
    "next episode": ProbeDiagnosis(
        "to ignore the episode after a termination",
        MISTAKES["termination_uses_reset_value"],
        also_affects=("truncation", "reset value", "reset reward"),
    ),
    "truncation": ProbeDiagnosis(
        "the higher-value state at a truncation",
        TIME_LIMIT,
        controls=(*REWARD_PROBES, "delay"),
        backup_count=1,
    ),
    "reset value": ProbeDiagnosis(
        "to ignore the first state after a truncation",
        RESET_OBSERVATION,
        also_affects=("truncation", "reset reward"),
    ),
    "reset reward": ProbeDiagnosis(
        "to ignore the rewards after a truncation", MISTAKES["sum_crosses_truncation"]
    ),
}
