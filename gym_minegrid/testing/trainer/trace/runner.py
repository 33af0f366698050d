"""Run a trainer under the recorder, and build the result."""

import time

from gym_minegrid.testing.result import CheckResult
from gym_minegrid.testing.trainer.injected import envs
from gym_minegrid.testing.trainer.session import open_session
from gym_minegrid.testing.trainer.settings import CheckSettings, RunTrainer
from gym_minegrid.testing.trainer.trace.data import Trace, UnexplainedError
from gym_minegrid.testing.trainer.trace.findings import (
    PROPERTIES,
    PROPERTY_BY_MISTAKE,
    TraceFindings,
)
lazy from gym_minegrid.testing.trainer.trace.analysis import analyse_trace

# A trainer may first take random steps, for example to estimate observation statistics.
MAX_EVENTS_WITHOUT_FORWARD, MAX_EVENTS = 6_000, 300_000
POLICY_HEAD_SIZES = {
    "discrete": [envs.ACTION_COUNT],
    "multidiscrete": [envs.ACTION_COUNT, *envs.ACTION_NVEC],
    "box": [envs.ACTION_SIZE, 2 * envs.ACTION_SIZE],
}


def run_trace(run_trainer: RunTrainer, settings: CheckSettings) -> TraceFindings:
    if settings.observations == "discrete":
        return TraceFindings(unexplained=["it needs vector observations"])
    config = settings.get_env_config() | {
        "observation_size": envs.OBSERVATION_SIZE,
        "policy_sizes": POLICY_HEAD_SIZES[settings.actions],
        "event_size": envs.EVENT_DTYPE.itemsize,
    }
    with open_session("TraceEnv", config) as session:
        trace_path, deadline = session.directory / "trace.json", time.monotonic() + settings.timeout

        def should_stop() -> bool:
            has_forward = (session.directory / "forward_seen").exists()
            max_event_count = MAX_EVENTS if has_forward else MAX_EVENTS_WITHOUT_FORWARD
            is_over_limit = session.count_records(envs.EVENT_DTYPE) > max_event_count
            return trace_path.exists() or is_over_limit or time.monotonic() > deadline

        try:
            run_trainer(session, should_stop)
        except Exception as error:
            # The trainer may require the probe env's spaces, so fall back to the probes, which
            # re-raise a repeated failure.
            if not (session.has_made_env and settings.can_fall_back):
                raise
            return TraceFindings(unexplained=[f"it failed on the trace's env ({error!r})"])
        if not trace_path.exists():
            head_sizes = " or ".join(map(str, POLICY_HEAD_SIZES[settings.actions]))
            reason = (
                "it made no PyTorch update through a policy head (a Linear layer with "
                f"{head_sizes} outputs) or a separate value head (a Linear layer with 1 output)"
            )
            if time.monotonic() > deadline:
                reason = f"it reached the timeout of {settings.timeout:g} s"
            return TraceFindings(unexplained=[reason])
        try:
            trace = Trace(session.read_records(envs.EVENT_DTYPE), trace_path)
        except UnexplainedError as error:
            return TraceFindings(unexplained=[str(error)])
    return analyse_trace(trace, settings)


def build_trace_result(findings: TraceFindings) -> CheckResult:
    advice = ""
    if findings.unexplained and not findings.faults:
        advice = f"the trace cannot explain this trainer: {'; '.join(findings.unexplained)}. "
        advice += "Run the probes (--method probes), with a γ from 0.8 to 0.999."
    examined_properties = findings.examined | {
        PROPERTY_BY_MISTAKE[name] for name in findings.faults
    }
    labels = ("Estimator", "Rewards", "Policy loss", "Value loss")
    return CheckResult(
        list(findings.faults.values()),
        advice,
        "its first updates are a correct policy gradient, in all that was examined.",
        implementation={
            label: findings.implementation[label]
            for label in labels
            if label in findings.implementation
        },
        examined=[
            description for name, description in PROPERTIES.items() if name in examined_properties
        ],
        not_examined=[
            *(
                description
                for name, description in PROPERTIES.items()
                if name not in examined_properties
            ),
            "gradient clipping, step sizes and later updates",
        ],
    )
