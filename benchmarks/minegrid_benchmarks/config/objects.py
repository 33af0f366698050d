"""Python objects in a job: the classes, functions and envs that a script or a notebook defines.

An object is pickled to the workers, and never to a file. A run stores a token instead: the
object's name and, for the user's own code, a digest of that pickle.
"""

import ast
import dis
import functools
import io
import json
import math
import operator
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from os import PathLike, fspath
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.storage.files import compute_digest

_PACKAGES = ("gym_minegrid", "minegrid_agents", "minegrid_benchmarks")
# Attributes of a pickled module, class or function that depend on its file path or import state.
_METADATA_KEYS = {"__file__", "__cached__", "__spec__", "__loader__", "__package__", "__doc__"}
_METADATA_KEYS |= {"__firstlineno__", "__annotations_cache__", "__slotnames__"}
_METADATA_KEYS |= {"_cloudpickle_submodules"}


def encode_value(value: Any, pickles: dict[str, bytes] | None = None) -> Any:
    """Convert `value` to JSON types. With `pickles`, any other object becomes a key of it."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and pickles is None):
        return value.tolist()
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode_value(element, pickles) for key, element in value.items()}
    if isinstance(value, list) or (isinstance(value, tuple) and pickles is None):
        return [encode_value(element, pickles) for element in value]
    if pickles is None or (isinstance(value, str | int | float | None) and value != math.inf):
        return value
    token = _create_token(value)
    pickles[token] = _serialize(value, _JobPickler)
    return token


def decode_value(value: Any, pickles: dict[str, bytes]) -> Any:
    """Replace each token in `value` with its object."""
    if isinstance(value, dict):
        return {key: decode_value(element, pickles) for key, element in value.items()}
    if isinstance(value, list):
        return [decode_value(element, pickles) for element in value]
    is_token = isinstance(value, str) and value in pickles
    return cloudpickle.loads(pickles[value]) if is_token else value


def attach_registration(env: EnvDefinition) -> EnvDefinition:
    """Add the env's `EnvSpec`, which a worker's registry lacks, and a digest of its code."""
    spec = gym.spec(env.plain_id)
    if str(spec.vector_entry_point).startswith("gym_minegrid."):
        return env
    if module := env.id.rpartition(":")[0]:  # the worker imports `module`, which registers `env.id`
        if env.content:
            imports = digest_user_modules(list_imports(env.content))
            return replace(env, digest=env.digest + imports)
        return replace(env, digest=digest_user_modules([module]))
    env_creator: Any = spec.entry_point
    env_creator = load_env_creator(env_creator) if isinstance(env_creator, str) else env_creator
    wrappers = [(load_env_creator(w.entry_point), w.kwargs) for w in spec.additional_wrappers]
    digest = _compute_fingerprint([env_creator, spec.kwargs, spec.max_episode_steps, wrappers])
    if isinstance(spec.entry_point, str) and not wrappers and _is_library_object(env_creator):
        with suppress(TypeError):  # a digest of JSON arguments is stable across Python versions
            arguments = json.loads(json.dumps([*spec.kwargs.items()]))
            digest = compute_digest(repr([None, arguments, spec.max_episode_steps]).encode())
    elif _is_user_script(env_creator.__module__):
        spec = replace(spec, entry_point=env_creator)
    return replace(env, digest=digest, content=_serialize(spec, _JobPickler))


def list_imports(source: str | bytes) -> list[str]:
    """Return the modules that `source` imports by an absolute name."""
    names = []
    with suppress(SyntaxError, ValueError):  # these errors are reported when the file is imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return names


def digest_user_modules(names: Iterable[str], directory: str | None = None) -> str:
    """Digest the user's modules among `names`, and all that they import; "" if there are none.

    :param directory: searched after `sys.path`
    """
    sources: dict[Path, bytes] = {}
    pending_modules = sorted(names)
    while pending_modules:
        name = pending_modules.pop().partition(".")[0]
        spec = PathFinder.find_spec(name, [*sys.path, *filter(None, [directory])])
        if not (spec and spec.origin and _is_user_file(spec.origin)) or name in _PACKAGES:
            continue
        origin = Path(spec.origin)
        is_package = spec.submodule_search_locations is not None
        for path in sorted(origin.parent.rglob("*.py")) if is_package else [origin]:
            if path not in sources:
                sources[path] = path.read_bytes()
                pending_modules += list_imports(sources[path])
    return compute_digest(b"\0".join(sources.values())) if sources else ""


class _JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles lazy imports, and sends the user's cached functions by value."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is dict:  # such as cloudpickle's copy of a function's globals
            value |= {k: v.resolve() for k, v in value.items() if isinstance(v, LazyImportType)}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, functools._lru_cache_wrapper) and _is_user_script(value.__module__):
            decorator = functools.lru_cache(**value.cache_parameters())
            return operator.call, (decorator, value.__wrapped__)
        return super().reducer_override(value)


class _FingerprintPickler(_JobPickler):
    """A `_JobPickler` that omits process-specific data. Its output cannot be unpickled."""

    def persistent_id(self, value: Any) -> Any:
        super().persistent_id(value)
        if type(value) is str:
            return sys.intern(value)  # pickle memoises by identity
        if type(value) in (set, frozenset):
            return sorted(map(_compute_fingerprint, value))
        if type(value) is dict and value.keys() & _METADATA_KEYS:
            return [item for item in value.items() if item[0] not in _METADATA_KEYS]
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            imports = [i.argval for i in dis.get_instructions(value) if i.opname == "IMPORT_NAME"]
            return tuple, (
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_varnames,
                digest_user_modules(imports),
            )
        if hasattr(type(value), "untyped_storage"):  # a tensor's pickle contains its address
            return list, (value.tolist(),)
        if isinstance(value, type | FunctionType | ModuleType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            is_local = "<" in getattr(value, "__qualname__", "") or _is_user_script(module)
            if not is_local and (digest := digest_user_modules([module])):
                return str, (module, value.__name__, digest)
        reduce_value = super().reducer_override(value)
        if isinstance(value, type) and reduce_value is not NotImplemented and len(reduce_value) > 2:
            return (
                reduce_value[0],
                reduce_value[1][:-2],
                *reduce_value[2:],
            )  # omits cloudpickle's random class id
        return reduce_value


def _serialize(value: Any, pickler: type[_JobPickler]) -> bytes:
    """Pickle the user's scripts by value, so that workers run the code that was fingerprinted."""
    buffer = io.BytesIO()
    with ExitStack() as stack:
        names = sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
        for module in (sys.modules[name] for name in names if _is_user_script(name)):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler(buffer).dump(value)
        except Exception as error:  # `__reduce__` may raise any exception type
            raise ValueError(f"{value!r:.80} cannot be sent to a worker: {error}") from error
    return buffer.getvalue()


def _compute_fingerprint(value: Any) -> str:
    return compute_digest(_serialize(value, _FingerprintPickler))


def _create_token(value: Any) -> str:
    with suppress(TypeError):
        json.dumps(value)
        return repr(value)  # a tuple of plain values, or infinity
    named_object = value if isinstance(value, type | FunctionType) else type(value)
    is_library_name = named_object is value and _is_library_object(value)
    suffix = "" if is_library_name else f"@{_compute_fingerprint(value)}"
    return f"{named_object.__module__}{suffix}:{named_object.__name__}"


def _is_library_object(value: Any) -> bool:
    is_local = "<" in getattr(value, "__qualname__", "<") or _is_user_script(value.__module__)
    return not (is_local or digest_user_modules([value.__module__]))


def _is_user_script(name: str) -> bool:
    """Whether module `name` is the running script, or a user's file outside any package."""
    module = sys.modules.get(name)
    if name == "__main__" or "." in name or not isinstance(module, ModuleType):
        return name == "__main__"
    file = vars(module).get("__file__")
    is_alias = module.__name__ != name  # such as multiprocessing's __mp_main__
    return bool(file) and not (module.__package__ or is_alias) and _is_user_file(str(file))


def _is_user_file(file: str) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    is_standard = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return file.endswith(".py") and not (is_installed or is_standard)
