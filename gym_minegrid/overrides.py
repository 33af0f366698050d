"""Detection of overridden and monkeypatched methods."""

from functools import cached_property
from inspect import isfunction
from typing import Any

_LIBRARY_PREFIXES = "gym_minegrid.", "gymnasium.", "stable_baselines3."


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_override(instance: object, base: type, entry_points: set[str]) -> str | None:
    """Return the name of a method or property that differs from `base`'s definition, or None.

    The search follows every name that the code of `entry_points` refers to, transitively, so it
    covers helpers without listing them. It skips `render`, which a subclass may override.
    """
    visited_names, pending_names = {"render"}, entry_points
    while unvisited_names := pending_names - visited_names:
        visited_names, pending_names = visited_names | unvisited_names, set()
        for cls in type(instance).__mro__[:-1]:
            for name in sorted(vars(cls).keys() & unvisited_names):
                attribute = vars(cls)[name]
                if not (callable(attribute) or hasattr(type(attribute), "__get__")):
                    continue
                function = _unwrap_descriptor(attribute)
                is_shadowed = isfunction(attribute) and name in vars(instance)
                if is_shadowed or cls not in base.__mro__ or _is_patched(function, cls, name):
                    return name
                if isfunction(function):
                    pending_names.update(function.__code__.co_names)
    return None


def _unwrap_descriptor(attribute: Any) -> Any:
    if isinstance(attribute, property):
        return attribute.fget
    if isinstance(attribute, cached_property):
        return attribute.func
    return getattr(attribute, "__func__", attribute)


def _is_patched(function: Any, cls: type, name: str) -> bool:
    # `functools.wraps` copies __module__ and __qualname__, but not the code or its globals.
    return cls.__module__.startswith(_LIBRARY_PREFIXES) and not (
        isfunction(function)
        and function.__globals__.get("__name__") == cls.__module__
        and function.__code__.co_qualname == f"{cls.__qualname__}.{name}"
    )
