"""Run a trainer on the probes, until its result is stable or it ends."""

import time
from collections.abc import Callable

from gym_minegrid.testing.result import CheckResult
from gym_minegrid.testing.trainer.injected.envs import CHOICE_DTYPE
from gym_minegrid.testing.trainer.probes.mdp import ProbeMDP
from gym_minegrid.testing.trainer.probes.statistics import ProbeHistory
from gym_minegrid.testing.trainer.probes.verdict import build_probe_result, classify_probes
from gym_minegrid.testing.trainer.session import open_session
from gym_minegrid.testing.trainer.settings import MAX_PROBE_GAMMA, CheckSettings, RunTrainer

# The choice count of the first evaluation, about 10,000 steps. It doubles for each
# later evaluation.
FIRST_CHECKPOINT = 5_000
CRASH_HINT = (
    "Many episodes of the probes last one step, where the std of an episode's returns is NaN or 0."
)


def run_probes(
    run_trainer: RunTrainer,
    settings: CheckSettings,
    progress: Callable[[str], object],
    implementation: dict[str, str],
    can_pass: bool = True,
) -> CheckResult:
    # At MAX_PROBE_GAMMA the discount probe is omitted; the other probes are valid for any γ > 0.8.
    mdp = ProbeMDP(min(settings.gamma or 1, MAX_PROBE_GAMMA))
    with open_session("ProbeEnv", settings.get_env_config() | mdp.get_env_config()) as session:
        next_checkpoint, deadline = FIRST_CHECKPOINT, time.monotonic() + settings.timeout
        previous_statuses: dict[str, str] = {}

        def should_stop() -> bool:
            nonlocal next_checkpoint, previous_statuses
            if time.monotonic() > deadline:
                implementation["Timeout"] = f"stopped after {settings.timeout:g} s"
                return True
            if (choice_count := session.count_records(CHOICE_DTYPE)) < next_checkpoint:
                return False
            history = ProbeHistory(mdp, session.read_records(CHOICE_DTYPE))
            statuses = classify_probes(history, settings.time_limit_is_end)
            undecided_count = list(statuses.values()).count("undecided")
            progress(
                f"{history.step_count:,} steps: {undecided_count} of {len(statuses)} "
                "probes undecided"
            )
            is_stable = statuses == previous_statuses and not undecided_count
            next_checkpoint, previous_statuses = 2 * choice_count, statuses
            return is_stable

        try:
            run_trainer(session, should_stop)
        except Exception as error:
            if session.count_records(CHOICE_DTYPE):
                if isinstance(error, ChildProcessError):
                    raise ChildProcessError(f"{error}. {CRASH_HINT}") from None
                error.add_note(CRASH_HINT)
            raise
        history = ProbeHistory(mdp, session.read_records(CHOICE_DTYPE))
    return build_probe_result(history, settings.time_limit_is_end, implementation, can_pass)
