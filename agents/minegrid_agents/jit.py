"""Compilation with numba, cached on disk."""

import gc
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import overload, overload_method, register_jitable

from minegrid_agents.interrupts import defer_interrupt

DISABLED = bool(numba.config.DISABLE_JIT)  # NUMBA_DISABLE_JIT=1: kernels run as plain Python
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": False,
    "forceinline": True,
    "no_cfunc_wrapper": True,
    # No compiled function allocates, so reference counting is disabled. `_nrt` is a private option,
    # hence the upper bound on numba's version; docs/architecture.md gives the speedup.
    "_nrt": False,
}
# numba invalidates its cache only when a function's own file changes, not a callee's file.
_SOURCE_CHECKSUM = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
)


def jitable[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Make a Python function callable from compiled code too."""
    return cast(Function, register_jitable(**_OPTIONS | options)(function))


def jitable_methods(cls: Any) -> Any:
    """Make a NamedTuple's public methods callable from compiled code too."""

    def register_method(name: str, method: Any) -> None:
        @wraps(method)
        def select_overload(self: Any, *_: Any) -> Any:
            return method if self.instance_class is cls else None

        overload_method(numba.types.BaseNamedTuple, name, jit_options=_OPTIONS)(select_overload)

    for name, method in vars(cls).items():
        if callable(method) and not name.startswith("_"):
            register_method(name, method)
    return cls


def entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function for calls from Python. Indices are unchecked: callers validate sizes.

    It may return only scalars, since numba crashes on SIGINT while it boxes an object.
    """
    if DISABLED:
        return np.errstate(all="ignore")(function)
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"  # part of the cache file name
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
        dispatcher.enable_caching()

    @wraps(function)
    def wrapper(*arguments: Any) -> Any:
        if not dispatcher.overloads:
            _compile_or_load(dispatcher, tuple(map(numba.typeof, arguments)))
        return dispatcher(*arguments)

    wrapper.compiled = dispatcher  # type: ignore[attr-defined]
    # Compiled callers resolve `wrapper` to `function`, which they inline.
    overload(wrapper, jit_options=_OPTIONS, strict=False)(lambda *_: function)
    return cast(Function, wrapper)


def bind_arguments(entry_function: Any, *arguments: Any) -> Callable[[], Any]:
    """Bind an entry point's arguments, so that repeated calls skip numba's type dispatch.

    The entry point must have a single signature.
    """
    if DISABLED:
        return partial(entry_function, *arguments)
    if not entry_function.compiled.overloads:
        _compile_or_load(entry_function.compiled, tuple(map(numba.typeof, arguments)))
    return partial(next(iter(entry_function.compiled.overloads.values())).entry_point, *arguments)


def _compile_or_load(dispatcher: Any, signature: tuple[Any, ...]) -> None:
    gc_was_enabled = gc.isenabled()
    with defer_interrupt(), event.install_listener("numba:compile", _CompileListener()):
        try:
            gc.disable()  # numba's allocations trigger GC passes over all torch objects
            dispatcher.compile(signature)
        except Exception:  # unpickling a corrupt cache file can raise anything
            with suppress(OSError):
                dispatcher.recompile()  # clears the cache
            with suppress(OSError):  # compilation succeeds even if the cache write fails
                dispatcher.compile(signature)
        finally:
            if gc_was_enabled:
                gc.enable()


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, _: Any) -> None:
        _print_compile_notice()

    def on_end(self, _: Any) -> None:
        pass


@cache
def _print_compile_notice() -> None:
    print("Compiling REINFORCE for its first use, which takes some seconds.", file=sys.stderr)
