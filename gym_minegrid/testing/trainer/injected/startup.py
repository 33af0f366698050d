"""Registers the env and installs the recorder in each Python process of a checked command.

A copy is on the command's PYTHONPATH as `sitecustomize`, which Python imports at startup. Nothing
is imported early: each action waits until the script itself imports Gymnasium or torch.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

DIRECTORY = Path(__file__).parent


class PostImportHook:
    """An entry of `sys.meta_path` that calls `callback` after the module `name` is imported."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name, self.callback, self.is_searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            exec_module = spec.loader.exec_module

            def exec_module_with_callback(module: Any) -> None:
                exec_module(module)
                self.callback()

            spec.loader.exec_module = exec_module_with_callback
        return spec


def install_recorder() -> None:
    recorder = import_module(f"{DIRECTORY.name}_recorder").Recorder()
    recorder.install()
    # Writes the trace if the trainer exits before the recorder stops it.
    atexit.register(recorder.write_trace)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, PostImportHook("gymnasium", lambda: import_module(DIRECTORY.name)))
    if (DIRECTORY / f"{DIRECTORY.name}_recorder.py").exists():
        sys.meta_path.insert(0, PostImportHook("torch", install_recorder))
    # This module shadows any existing `sitecustomize`, so find it in `other_paths` and execute it.
    other_paths = [entry for entry in sys.path if Path(entry) != DIRECTORY]
    shadowed_spec = PathFinder.find_spec(__name__, other_paths)
    if shadowed_spec and shadowed_spec.loader:
        shadowed_spec.loader.exec_module(module_from_spec(shadowed_spec))
