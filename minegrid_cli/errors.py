"""Error reporting: one line that names the cause, and a non-zero exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer


def exit_with_error(message: str) -> NoReturn:
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    raise typer.Exit(1)


def exit_interrupted(message: str = "") -> NoReturn:
    """Exit after SIGINT. `message` says which results were saved."""
    print(f"Stopped. {message}".strip(), file=sys.stderr)
    raise typer.Exit(130) from None


@contextmanager
def report_errors() -> Iterator[None]:
    """Report invalid input, I/O errors and failed lazy imports without a traceback."""
    try:
        with require_extra("train"):
            yield
    except OSError as error:
        exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ValueError as error:
        exit_with_error(str(error))
    except KeyboardInterrupt:
        exit_interrupted()


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Report a missing module as a missing optional dependency group, `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        exit_with_error(
            f"this needs the '{extra}' extra ({error.name} is missing): "
            f'in a clone of gym-minegrid, run pip install ".[{extra}]"'
        )
