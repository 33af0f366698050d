"""The fault record and the result type that all checks share."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from textwrap import fill
from typing import Any, Literal

Outcome = Literal["passed", "fault", "inconclusive"]

LINE_WIDTH = 96

# Results that did not pass, recorded only under pytest. The pytest plugin clears this list.
failed_results: list[CheckResult] = []


def wrap_text(text: str, prefix: str = "", indent: int = 2) -> str:
    return fill(text, LINE_WIDTH, initial_indent=prefix, subsequent_indent=" " * indent)


@dataclass(frozen=True)
class Fault:
    """One finding of a check.

    :param kind: a short name that programs can compare, such as "time limit"
    :param summary: what is wrong
    :param evidence: what was measured, and where
    :param fix: the change that usually corrects it
    :param expected: the correct value of the quantity that `evidence` names, if there is one
    :param measured: the value that the checked code gave
    :param file: the source file that the finding points to, if known
    :param line: the line number in `file`
    """

    kind: str
    summary: str
    evidence: str
    fix: str
    _: KW_ONLY
    expected: float | None = None
    measured: float | None = None
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        evidence = self.evidence
        if self.measured is not None and self.expected is not None:
            evidence += f" Measured {self.measured:.5g}, expected {self.expected:.5g}."
        lines = [
            wrap_text(f"FAULT ({self.kind}): {self.summary}."),
            wrap_text(evidence, "  Evidence: "),
            wrap_text(self.fix, "  Usual fix: "),
        ]
        if self.file:
            lines.append(f"  Location: {self.file}" + (f":{self.line}" if self.line else ""))
        return "\n".join(lines)


class CheckResult:
    """The result of a check. Print it for the report.

    It is true only if the check passed, so a test can assert it.

    :param faults: the findings
    :param advice: what to change if the check is inconclusive; it is kept as `advice`
    :param note: what a pass means
    :param table: measurements, printed above the outcome
    :param implementation: what the code implements, such as {"Estimator": "GAE, γ = 0.99"}
    :param examined: the properties that the check tested
    :param not_examined: the properties that it did not test. The last three are kept as attributes
    """

    def __init__(
        self,
        faults: Sequence[Fault] = (),
        advice: str = "",
        note: str = "",
        table: str = "",
        *,
        implementation: Mapping[str, str] | None = None,
        examined: Sequence[str] = (),
        not_examined: Sequence[str] = (),
    ) -> None:
        self._faults, self._note, self._table = list(faults), note, table
        self._outcome: Outcome = "fault" if faults else "inconclusive" if advice else "passed"
        self.advice, self.implementation = advice, dict(implementation or {})
        self.examined, self.not_examined = tuple(examined), tuple(not_examined)
        self.overlooked = self._outcome != "passed"  # reset when `outcome` is read
        self._record_failure()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Record a result that is unpickled from a worker process."""
        vars(self).update(state)
        self._record_failure()

    def _record_failure(self) -> None:
        if self.overlooked and "pytest" in sys.modules:
            failed_results.append(self)

    @property
    def outcome(self) -> Outcome:
        """One of "passed", "fault" and "inconclusive"."""
        self.overlooked = False
        return self._outcome

    @property
    def passed(self) -> bool:
        """Whether the outcome is "passed"."""
        return self.outcome == "passed"

    @property
    def faults(self) -> list[Fault]:
        """Each `Fault`. An inconclusive check has none either, so a test should assert `passed`."""
        self.overlooked &= not self._faults
        return self._faults

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        summary = "; ".join(fault.summary for fault in self._faults) or self.advice or self._note
        return f"<{self._outcome}: {summary}>"

    def __str__(self) -> str:
        outcome = wrap_text(f"{self._outcome.upper()}: {self.advice or self._note}")
        coverage_by_label = {"Examined": self.examined, "Not examined": self.not_examined}
        report_sections = [
            _format_rows(self.implementation),
            self._table,
            *(list(map(str, self._faults)) or [outcome]),
            _format_rows(
                {
                    label: "; ".join(descriptions)
                    for label, descriptions in coverage_by_label.items()
                    if descriptions
                }
            ),
        ]
        return "\n\n".join(filter(None, report_sections))


def _format_rows(rows: Mapping[str, str]) -> str:
    label_width = max(map(len, rows), default=0) + 2
    return "\n".join(
        wrap_text(text, label.ljust(label_width), label_width) for label, text in rows.items()
    )
