"""Calls a user's function, binding inputs by parameter name and converting array types."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.mdp.model import Floats
from gym_minegrid.testing.result import CheckResult, Fault

RELATIVE_TOLERANCE = 3e-5  # float32 rounding, as a fraction of the largest value
MASK_ALIASES = "response_mask completion_mask action_mask loss_mask attention_mask eos_mask"


def _normalise_name(name: str) -> str:
    return name.lower().replace("_", "")


class FunctionAdapter:
    """Matches a function's parameters to the inputs of a check, ignoring case and underscores.

    :param aliases: maps each input to its other names, separated by spaces
    """

    def __init__(self, function: Callable[..., Any], aliases: Mapping[str, str]) -> None:
        if not callable(function):
            raise TypeError(f"expected the function to check, not {function!r}")
        self._function, self._aliases = function, aliases
        # A torch module's `__call__` takes *args, and passes them to `forward`.
        self._signature = inspect.signature(getattr(function, "forward", function))
        self._parameters = {
            name: parameter
            for name, parameter in self._signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        self.bind_inputs(aliases)

    def bind_inputs(self, input_names: Iterable[str]) -> None:
        """Supply only `input_names`. Every other parameter must have a default."""
        self._inputs = list(input_names)
        inputs_by_alias = {
            _normalise_name(alias): name
            for name in self._inputs
            for alias in [name, *self._aliases[name].split()]
        }
        self.bindings: dict[str, str] = {}  # parameter name -> input name
        for name, parameter in self._parameters.items():
            input_name = inputs_by_alias.get(_normalise_name(name))
            if input_name and not self.has_input(input_name):
                self.bindings[name] = input_name
            elif parameter.default is parameter.empty:
                raise self._make_naming_error(f"it has no input for {name!r}")

    def _make_naming_error(self, reason: str) -> TypeError:
        return TypeError(
            f"the check fills the function's parameters by name, and {reason}. Set a parameter "
            f"with functools.partial, or rename it to one of: {', '.join(self._inputs)}"
        )

    def has_input(self, *input_names: str) -> bool:
        """Whether the function takes any of `input_names`."""
        return not set(input_names).isdisjoint(self.bindings.values())

    def require_input(self, *input_names: str) -> None:
        if not self.has_input(*input_names):
            raise self._make_naming_error(f"none is called {' or '.join(input_names)}")

    def __call__(self, get_input: Callable[[str], Any]) -> Any:
        bound_arguments = self._signature.bind_partial()
        bound_arguments.arguments.update(
            {name: get_input(key) for name, key in self.bindings.items()}
        )
        return self._function(*bound_arguments.args, **bound_arguments.kwargs)

    def make_result(
        self,
        faults: list[Fault],
        implementation: dict[str, str],
        examined: list[str],
        not_examined: list[str],
    ) -> CheckResult:
        """Return the check's result, adding the optional parameters that were not exercised."""
        if unbound_parameters := [name for name in self._parameters if name not in self.bindings]:
            not_examined = [*not_examined, f"other values of {', '.join(unbound_parameters)}"]
        return CheckResult(
            faults,
            note="its output matches the reference implementation.",
            implementation=implementation,
            examined=examined,
            not_examined=not_examined,
        )


def get_imported_libraries() -> list[str]:
    """Return the imported array libraries, which are the only ones the function can use."""
    return [name for name in ("torch", "jax") if name in sys.modules]


def iter_libraries(attempts: Sized) -> Iterator[str]:
    """Yield the input libraries. JAX is slow to compile, so it is skipped after any `attempts`."""
    for library in "numpy", *get_imported_libraries(), "list":
        if not (library == "jax" and attempts):
            yield library


def to_library(array: NDArray[Any], library: str) -> Any:
    """Convert `array` to `library`, copying it because the checked function may modify it."""
    if library == "list":
        return array.tolist()
    if library == "numpy":
        return array.copy()
    array = array.astype(np.float32) if array.dtype.kind == "f" else array
    module = sys.modules[library]
    return module.tensor(array) if library == "torch" else module.numpy.array(array)


def to_floats(value: Any) -> Floats:
    if isinstance(value, list):
        return np.array([to_floats(element) for element in value])
    if value is None:
        raise TypeError("it returned None")
    return np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float64)


def is_close(actual: Floats, expected: Floats, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    return actual.shape == expected.shape and bool(
        abs(actual - expected).max() <= tolerance * abs(expected).max()
    )


def fit_scale(actual: Floats, expected: Floats, tolerance: float = RELATIVE_TOLERANCE) -> float:
    """Return the positive c for which `actual` is c·`expected`, or 0 if there is none."""
    if actual.shape != expected.shape or not expected.any():
        return 0
    scale = float(np.vdot(actual, expected) / np.vdot(expected, expected))
    return scale if scale > 0 and is_close(actual, scale * expected, tolerance) else 0


def standardise(array: Floats, ddof: int, mask: Any = True, axis: int | None = None) -> Floats:
    """Standardise `array` with the statistics of the entries where `mask` is true."""
    centred_array = array - array.mean(axis, keepdims=True, where=mask)
    std = array.std(axis, ddof=ddof, keepdims=True, where=mask)
    return np.asarray(centred_array / np.maximum(std, 1e-12))


def iter_outputs[Format, Output](
    formats: Iterable[Format], call_function: Callable[[Format], Output]
) -> Iterator[tuple[Format, Output]]:
    """Yield each input format that the function accepts, with the output of `call_function`."""
    errors: dict[str, tuple[Format, Exception]] = {}
    has_output = False
    for input_format in formats:
        try:
            with warnings.catch_warnings(action="ignore"):
                output = call_function(input_format)
        except Exception as error:  # the exception type depends on the array library
            errors.setdefault(repr(error), (input_format, error))
        else:
            has_output = True
            yield input_format, output
    if not has_output:
        error_details = "".join(
            f"\n  given {key}: {error_text:.200}" for error_text, (key, _) in errors.items()
        )
        _, first_error = next(iter(errors.values()))
        raise ValueError(
            f"the function failed on every input format:{error_details}"
        ) from first_error
