"""Resolution of an `--env` argument to a picklable definition of that env."""

import hashlib
import importlib
import io
import json
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from textwrap import shorten
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from gym_minegrid.env import WorldEnv
from gym_minegrid.maps.layout import format_layout, read_layout
from gym_minegrid.mdp.model import DEFAULT_TRUNCATION
from gym_minegrid.mdp.npz import load_mdp, read_arrays
from gym_minegrid.validation import format_suggestion

MAP_ID, MDP_ID = "MineGrid-v0", "FiniteMDP-v0"
DEFAULT_MAX_EPISODE_STEPS = 1000  # training horizon for an env without a TimeLimit


@dataclass(frozen=True)
class EnvDefinition:
    """The arguments for `gym.make`, and the env's label in reports.

    An MDP's .npz file, or the user's module that registers the id, is embedded as `content`, so
    workers need no shared file system. `digest` distinguishes files with the same name.
    """

    label: str
    id: str
    options: dict[str, Any] = field(default_factory=dict)
    digest: str = ""
    content: bytes = field(default=b"", compare=False, repr=False)
    path: Path | None = field(default=None, compare=False)  # None if loaded from a stored run
    # False for a stored run, whose MDP may predate the checks of `start` and terminal rewards.
    is_strict: bool = field(default=False, compare=False)

    @property
    def plain_id(self) -> str:
        return self.id.rpartition(":")[2]

    @property
    def is_mdp_file(self) -> bool:
        return self.id == MDP_ID and bool(self.digest)

    @property
    def is_drawable(self) -> bool:
        """Whether its id is registered with a `WorldEnv`. No third-party module is imported."""
        env_creator: Any = getattr(gym.registry.get(self.plain_id), "entry_point", None)
        if isinstance(env_creator, str) and env_creator.startswith("gym_minegrid."):
            env_creator = load_env_creator(env_creator)
        return isinstance(env_creator, type) and issubclass(env_creator, WorldEnv)

    @property
    def changes(self) -> str:
        """The options that override the defaults of its id or file, as text."""
        options, spec = dict(self.options), gym.registry.get(self.plain_id)
        if self.plain_id == MAP_ID:
            options.pop("layout", None)
        if self.plain_id == MDP_ID:
            arrays = _load_mdp_arguments(self.content) if self.is_mdp_file and self.content else {}
            is_unlimited, default_horizon = (
                arrays.get("max_episode_steps", -1) == -1,
                DEFAULT_TRUNCATION,
            )
        else:
            is_unlimited = spec is None or spec.max_episode_steps is None
            default_horizon = DEFAULT_MAX_EPISODE_STEPS
        if is_unlimited and options.get("max_episode_steps") == default_horizon:
            del options["max_episode_steps"]
        return ", ".join(
            f"{name}={shorten(json.dumps(options[name]), 60, placeholder='...')}"
            for name in sorted(options)
        )

    @property
    def title(self) -> str:
        return f"{self.label} ({self.changes})" if self.changes else self.label

    def get_arguments(self) -> dict[str, Any]:
        if self.is_mdp_file and not self.content:
            raise ValueError(f"its file {self.digest}.npz is missing from the results directory")
        arguments = (_load_mdp_arguments(self.content) if self.is_mdp_file else {}) | self.options
        if self.plain_id == MDP_ID and not self.is_strict:
            return {"start": 0, "ignore_terminal_rewards": True} | arguments
        return arguments

    def make(self, **kwargs: Any) -> gym.Env[Any, Any]:
        """Build the env. A `module:` prefix is dropped, so a stored id cannot import anything."""
        try:
            return gym.make(self.plain_id, **self.get_arguments() | kwargs)
        except Exception as error:  # third-party envs may reject an option with any exception type
            error_message = (
                repr(error) if isinstance(error, LookupError | AssertionError) else str(error)
            )
            # Strip the constructor arguments that Gymnasium appends, which may
            # include an entire map or MDP.
            error_message = error_message.partition(" was raised from the environment creator")[0]
            raise ValueError(f"cannot make {self.label}: {error_message}") from error

    def matches_name(self, name: str, directory: Path = Path()) -> bool:
        """Whether `name` is its id, or its file relative to `directory` or the current one."""
        if (matches_id := name.rpartition(":")[2] == self.plain_id) or self.path is None:
            return matches_id
        candidate_paths = [file for file in (directory / name, Path(name)) if file.is_file()]
        return (
            any(map(self.path.samefile, candidate_paths))
            if candidate_paths
            else name == self.path.name
        )


def resolve_env(name: str, directory: Path = Path()) -> EnvDefinition:
    """Resolve a Gymnasium id, a `module:id`, a map file or an MDP's .npz file.

    :param name: the `--env` argument
    :param directory: searched for a file or a module before the current directory
    """
    if name in gym.registry:
        return EnvDefinition(name, name, is_strict=True)
    if path := next((file for file in (directory / name, Path(name)) if file.is_file()), None):
        if path.suffix.lower() != ".npz":
            layout = format_layout(read_layout(path))
            return EnvDefinition(path.name, MAP_ID, {"layout": layout}, path=path)
        digest = _hash_arrays(load_mdp(path))
        return EnvDefinition(path.name, MDP_ID, {}, digest, path.read_bytes(), path, is_strict=True)
    module, _, env_id = name.partition(":")
    if env_id and len(module) > 1 and all(map(str.isidentifier, module.split("."))):
        module_source = _import_local_module(module, [directory.resolve(), Path.cwd().resolve()])
        if env_id in gym.registry:
            digest = hashlib.sha256(module_source).hexdigest()[:12] if module_source else ""
            full_id = env_id if module == "gym_minegrid" else name
            return EnvDefinition(env_id, full_id, {}, digest, module_source, is_strict=True)
    suggestion = format_suggestion(env_id or name, gym.registry)
    raise ValueError(f"{name!r} is neither a Gymnasium id nor a map or .npz file{suggestion}")


def _import_local_module(module: str, directories: list[Path]) -> bytes:
    """Import a module, and return its source if it is a single file in one of `directories`."""
    sys.path += [path for path in dict.fromkeys(map(str, directories)) if path not in sys.path]
    try:
        module_path = Path(importlib.import_module(module).__file__ or "").resolve()
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot load the env's module {module}: {error!r}") from None
    is_local = module_path.parent in directories and module_path.suffix == ".py"
    return decode_source(module_path.read_bytes()).encode() if is_local else b""


@lru_cache(maxsize=2)
def _load_mdp_arguments(content: bytes) -> dict[str, Any]:
    return read_arrays(io.BytesIO(content), "its .npz file")


def _hash_arrays(arrays: dict[str, Any]) -> str:
    """Hash the values, independently of key order, dtype and compression."""
    hasher = hashlib.sha256()
    for name in sorted(arrays):
        hasher.update(f"{name}{np.shape(arrays[name])}".encode())
        hasher.update(np.ascontiguousarray(arrays[name], "<f8").data)
    return hasher.hexdigest()[:12]
