"""Loading the user's code that a job names or contains: its algorithm class and its env."""

import importlib
import pickle
import sys
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm

from gym_minegrid.env_resolver import EnvDefinition
from gym_minegrid.validation import format_suggestion
from minegrid_benchmarks.config.objects import decode_value
from minegrid_benchmarks.jobs import Algorithm


def load_class(algorithm: Algorithm) -> type[BaseAlgorithm]:
    cls = decode_value(algorithm.cls, algorithm.pickles)
    if isinstance(cls, str):
        name, _, class_name = cls.rpartition(":")
        if algorithm.source is None:
            module = importlib.import_module(name)
        else:
            module = _execute_module(name, algorithm.source, algorithm.directory)
        if (cls := getattr(module, class_name, None)) is None:
            class_names = (key for key, value in vars(module).items() if isinstance(value, type))
            raise ValueError(
                f"{name} has no {class_name}{format_suggestion(class_name, class_names)}"
            )
    if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
        raise ValueError(f"{algorithm.cls} is not a subclass of Stable-Baselines3's BaseAlgorithm")
    return cls


def register_env(env: EnvDefinition) -> None:
    """Register the env from `env.content`, which is its module's source or its pickled spec."""
    if module := env.id.rpartition(":")[0]:
        if env.content and not _is_imported_from_file(module):
            _execute_env_module(module, env.content)
        importlib.import_module(module)
    elif env.content and not env.is_mdp_file:
        gym.registry[env.id] = pickle.loads(env.content)


# Cache one version only: a Dask worker may load several, and the latest must register the env id.
@lru_cache(maxsize=1)
def _execute_env_module(name: str, source: bytes) -> None:
    spec = PathFinder.find_spec(name)
    directory = str(Path(spec.origin).parent) if spec and spec.origin else None
    _execute_module.__wrapped__(f"{name}.py", source.decode(), directory)


def _is_imported_from_file(name: str) -> bool:
    return getattr(sys.modules.get(name), "__spec__", None) is not None


@cache
def _execute_module(file: str, source: str, directory: str | None) -> ModuleType:
    module = ModuleType(Path(file).stem)
    module.__file__ = str(Path(directory or "", file))
    if not _is_imported_from_file(module.__name__):
        sys.modules[module.__name__] = module
    if directory is not None:
        sys.path.append(directory)  # the file may import sibling modules
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), module.__dict__)
    except SystemExit:
        raise ValueError(
            f'{file} exits when it is imported; put its script under `if __name__ == "__main__":`'
        ) from None
    return module
