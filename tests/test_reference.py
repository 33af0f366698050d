"""Every object in the API reference documents its parameters and return value."""

import inspect
import pkgutil
import re
from annotationlib import Format
from pathlib import Path

import pytest

from gym_minegrid import env, grids
from gym_minegrid.mdp import arrays

REFERENCE = Path(__file__).parent.parent / "docs/reference"
# Maps each class to the function that receives its `**kwargs`, whose parameters the
# class documents.
KWARGS_TARGETS = {
    env.MineGridEnv: grids.minegrid,
    env.CorridorEnv: grids.corridor,
    env.FiniteMDPEnv: arrays.build_mdp,
}
# Return types, whose constructors are not public.
RESULT_TYPES = {"Evaluation", "Solution", "Population"}


def find_documented_objects():
    """Yield each class, method and function that the reference's directives name."""
    text = "".join(page.read_text("utf-8") for page in sorted(REFERENCE.glob("*.rst")))
    directive_pattern = r"^\.\. auto(module|class|function):: (\S+)(\n +:no-members:)?"
    for kind, name, no_members in re.findall(directive_pattern, text, re.M):
        target = pkgutil.resolve_name(name)
        exported_members = (
            [getattr(target, key) for key in target.__all__] if kind == "module" else [target]
        )
        for member in filter(callable, exported_members):
            yield member
            if inspect.isclass(member) and not no_members:
                attributes = (getattr(member, key) for key in vars(member) if key[0] != "_")
                yield from filter(callable, attributes)


def get_parameter_names(member):
    parameters = inspect.signature(member, annotation_format=Format.STRING).parameters
    names = {name for name in parameters if name != "self" and name[0] != "_"}
    if member in KWARGS_TARGETS:
        names = {name for name in names if parameters[name].kind != inspect.Parameter.VAR_KEYWORD}
        return names | get_parameter_names(KWARGS_TARGETS[member])
    return names


def find_docstring_errors(member):
    """Return the missing and extraneous fields of the docstring."""
    if not (text := member.__doc__):
        return ["no docstring"]
    documented_names = set(re.findall(r"^\s*:param (\w+): \S", text, re.M))
    if inspect.isclass(member):
        has_constructor = {"__init__", "__new__"} & set(vars(member))
        if not documented_names and (member.__name__ in RESULT_TYPES or not has_constructor):
            return []
        has_return_value = False
    else:
        signature = inspect.signature(member, annotation_format=Format.STRING)
        has_return_value = signature.return_annotation != "None"
    errors = [
        f"no :param {name}:" for name in sorted(get_parameter_names(member) - documented_names)
    ]
    errors += [
        f"{name} is not a parameter"
        for name in sorted(documented_names - get_parameter_names(member))
    ]
    if has_return_value != (":return: " in text):
        errors.append("no :return:" if has_return_value else "unexpected :return:")
    return errors


@pytest.mark.parametrize(
    "member", list(find_documented_objects()), ids=lambda member: member.__qualname__
)
def test_docstring_matches_signature(member):
    assert find_docstring_errors(member) == []


def test_every_directive_type_is_found():
    names = {member.__qualname__ for member in find_documented_objects()}
    assert {"solve", "REINFORCE", "REINFORCE.learn", "MineGridEnv", "watch"} <= names


def test_docstring_errors_are_detected():
    def scale(values, factor) -> list:
        """Multiply.

        :param values: numbers
        :param size: the factor's old name
        """

    class Scaler:
        """Multiplies."""

        def __init__(self, factor): ...

    assert find_docstring_errors(scale) == [
        "no :param factor:",
        "size is not a parameter",
        "no :return:",
    ]
    assert find_docstring_errors(Scaler) == ["no :param factor:"]
