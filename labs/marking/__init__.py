"""Marks the exercises of the labs. You need not read or change this directory."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gym_minegrid.testing import CheckResult

# Takes the student's answers. Raises IncorrectAnswer, or returns a description of what it verified.
Grader = Callable[..., str]


class IncorrectAnswer(Exception):
    """Raised for an incorrect answer. It stops "Run All" at the first failing exercise."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through the marking code."""
        return [str(self)]


class Gradebook:
    """One lab's exercises, and which of them passed when they were last checked."""

    def __init__(self) -> None:
        self._graders: dict[str, Grader] = {}
        self.passed: dict[str, bool] = {}

    def register_exercise(self, number: str) -> Callable[[Grader], Grader]:
        """A decorator that makes a function the grader of this exercise."""

        def register_grader(grader: Grader) -> Grader:
            self._graders[number], self.passed[number] = grader, False
            return grader

        return register_grader

    def check(self, number: str, *answers: Any) -> None:
        """Mark an exercise. An error in the student's own code keeps its traceback."""
        __tracebackhide__ = True  # hides this frame from IPython tracebacks
        grader, self.passed[number] = self._graders[number], False
        try:
            if any(item is ... for item in answers):
                raise NotImplementedError
            message = grader(*answers)
        except NotImplementedError:
            raise IncorrectAnswer(f"✗ Exercise {number} still has a blank to fill in.") from None
        except IncorrectAnswer as failure:
            raise IncorrectAnswer(f"✗ Exercise {number}: {failure}") from None
        except Exception as error:
            # Remove the graders' frames, so that the traceback starts in the student's code.
            traceback_entry = error.__traceback__
            while (
                traceback_entry.tb_next
                and traceback_entry.tb_frame.f_globals.get("__package__") == __package__
            ):
                traceback_entry = traceback_entry.tb_next
            raise error.with_traceback(traceback_entry)  # noqa: B904  (it is the same error)
        self.passed[number] = True
        print(f"✓ Exercise {number}: {message}")

    def report(self) -> None:
        remaining_exercises = [
            exercise_number for exercise_number, has_passed in self.passed.items() if not has_passed
        ]
        summary = (
            f"{len(self.passed) - len(remaining_exercises)} of {len(self.passed)} exercises passed."
        )
        print(
            f"{summary} Still to do: {', '.join(remaining_exercises)}."
            if remaining_exercises
            else summary
        )


def to_array(answer: Any, label: str, shape: tuple[int, ...]) -> np.ndarray:
    """Convert a number, list, array or tensor to a finite array of this `shape`."""
    if answer is None:
        raise IncorrectAnswer(f"{label} is None. Is a `return` missing?")
    try:
        array = np.array(answer.tolist() if hasattr(answer, "tolist") else answer, float)
    except TypeError, ValueError:
        raise IncorrectAnswer(f"{label} should be made of numbers, not {answer!r:.60}.") from None
    if array.shape != shape:
        requirement = f"have shape {shape}" if shape else "be one number"
        raise IncorrectAnswer(f"{label} should {requirement}, but yours has shape {array.shape}.")
    if not np.isfinite(array).all():
        raise IncorrectAnswer(f"{label} has NaN or infinity in it. Is something divided by 0?")
    return array


def assert_close(
    answer: Any,
    expected: ArrayLike,
    label: str,
    mistakes: Mapping[str, ArrayLike] | None = None,
    *,
    hint: str = "",
    tolerance: float = 1e-4,
    reveal: bool = True,
) -> None:
    """Raise IncorrectAnswer unless `answer` equals `expected`, with a hint for a known mistake.

    :param label: the quantity, as the subject of a sentence
    :param mistakes: maps each hint to the wrong answer that it explains
    :param hint: the advice for any other wrong answer
    :param reveal: include `expected` in the message
    """
    expected = np.asarray(expected, float)
    actual = to_array(answer, label, expected.shape)
    if (is_wrong := abs(actual - expected) > tolerance).any():
        matching_hints = (
            text for text, item in (mistakes or {}).items() if abs(actual - item).max() <= tolerance
        )
        is_close = abs(actual - expected).max() <= 10 * tolerance
        advice = next(
            matching_hints, "It is close, though. Is it rounded too much?" if is_close else hint
        )
        if reveal:
            raise IncorrectAnswer(
                f"{label} should be\n    {expected.round(4) + 0}\nbut yours is\n    "
                f"{actual.round(4) + 0}\n{advice}"
            )
        indices = ", ".join(map(str, np.flatnonzero(is_wrong)))
        location = f" at index {indices}" if expected.ndim == 1 else ""
        raise IncorrectAnswer(f"{label} is not right{location}. {advice}")


def assert_passed(result: CheckResult) -> str:
    """Return the report of a check that passed, or raise IncorrectAnswer with it."""
    if not result.passed:
        raise IncorrectAnswer(f"the check did not pass.\n\n{result}")
    return f"\n{result}"
