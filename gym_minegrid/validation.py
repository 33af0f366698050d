"""Argument validation, with errors that name the parameter and its valid values."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray


def validate_int(name: str, value: object, low: float = 0, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    _validate_range(name, int(value), low, high)
    return int(value)


def validate_float(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    _validate_range(name, float(value), low, high)
    return float(value)


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_choice(name: str, value: object, choices: Iterable[str]) -> str:
    valid_choices = list(choices)
    if isinstance(value, str) and value in valid_choices:
        return value
    choices_text = ", ".join(map(repr, valid_choices))
    suggestion = format_suggestion(value, valid_choices)
    raise ValueError(f"{name} must be one of {choices_text}, not {value!r}{suggestion}")


def validate_array(name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be an array, but its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of numbers, not {value!r:.60}")
    return array


def validate_indices(name: str, value: Any, stop: int) -> NDArray[np.intp]:
    array = validate_array(name, value)
    if not (is_valid := (array >= 0) & (array < stop) & (array == np.floor(array))).all():
        invalid_value = array.flat[is_valid.argmin()]
        raise ValueError(f"{name} takes integers from 0 to {stop - 1:,}, not {invalid_value}")
    return array.astype(np.intp)


def format_suggestion(value: object, choices: Iterable[str]) -> str:
    """Return an error message suffix with the closest match in `choices`, or "" if none."""
    choice_by_casefold = {choice.casefold(): choice for choice in choices}
    close_matches = difflib.get_close_matches(str(value).casefold(), choice_by_casefold, n=1)
    return f"; did you mean {choice_by_casefold[close_matches[0]]!r}?" if close_matches else ""


def _validate_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        bounds_text = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        raise ValueError(f"{name} must be {bounds_text}, not {value:,}")
