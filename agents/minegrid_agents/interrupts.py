"""Deferral of SIGINT until the model is in a consistent state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def defer_interrupt() -> Iterator[list[Any]]:
    """Defer the first SIGINT until the block exits; a second one is delivered immediately.

    Yields the list of pending signals, so that a long-running block can exit early.
    """
    pending_signals: list[Any] = []
    previous_handler = signal.getsignal(signal.SIGINT)
    if not callable(previous_handler) or threading.current_thread() is not threading.main_thread():
        yield pending_signals
        return

    def record_signal(*arguments: Any) -> None:
        pending_signals.append(arguments)
        if len(pending_signals) > 1:
            previous_handler(*arguments)

    signal.signal(signal.SIGINT, record_signal)
    try:
        yield pending_signals
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if len(pending_signals) == 1:
        previous_handler(*pending_signals[0])
