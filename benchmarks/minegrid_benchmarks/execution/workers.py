"""Local worker processes. A job whose worker dies is retried in a new one."""

import _thread
import multiprocessing
import os
import pkgutil
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from gym_minegrid.validation import validate_int

MAX_JOBS = 256
MAX_ATTEMPTS = 2
POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait that has no timeout
SHUTDOWN_TIMEOUT = 5  # seconds for an interrupted job to close its envs
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

# Held while a task runs. SB3 seeds the global generators, so tasks must not run concurrently.
_task_lock = threading.Lock()


class WorkerDied:
    """The result of a task whose worker died on every attempt."""


class WorkerPool(Protocol):
    def map(self, task: str, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield (index, result) in order of completion, and raise a task's exception.

        `task` is "module:function", so that only the workers import it.
        """

    def close(self) -> None: ...


def call_task(task: str, item: Any) -> Any:
    with _task_lock:
        return pkgutil.resolve_name(task)(item)


class LocalWorkers:
    """One single-process executor per thread, so that a crash is attributed to the right job."""

    def __init__(self, jobs: int | None = None) -> None:
        thread_count = cpu_count() if jobs is None else validate_int("jobs", jobs, 1, MAX_JOBS)
        self._threads = ThreadPool(thread_count)
        self._executors: dict[int, ProcessPoolExecutor] = {}  # keyed by thread id
        # Workers exit when `_writer` closes, including when this process is killed.
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def map(self, task: str, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        results = self._threads.imap_unordered(
            lambda index: (index, self._run_task(task, items[index])), range(len(items))
        )
        with suppress(StopIteration):
            while True:
                with suppress(multiprocessing.TimeoutError):
                    index, future = results.next(POLL_SECONDS)
                    yield index, WorkerDied() if future is None else future.result()

    def _run_task(self, task: str, item: Any) -> Future[Any] | None:
        """Return the completed future, or None if the worker died on every attempt."""
        thread_id = threading.get_ident()
        for _ in range(MAX_ATTEMPTS):
            if self._writer.closed:
                break
            if thread_id not in self._executors:
                self._executors[thread_id] = ProcessPoolExecutor(
                    1,
                    initializer=_initialize_worker,
                    initargs=(self._reader,),
                    env=ONE_THREAD,
                )
            with suppress(BrokenExecutor):  # raised if the worker died while idle
                future: Future[Any] = self._executors[thread_id].submit(call_task, task, item)
                if not isinstance(future.exception(), BrokenExecutor):
                    return future
            del self._executors[thread_id]
        return None

    def close(self) -> None:
        """Interrupt the running jobs, and wait until their workers have exited."""
        self._writer.close()
        self._threads.terminate()
        self._threads.join()
        for executor in self._executors.values():
            executor.shutdown()
        self._reader.close()


def _initialize_worker(reader: Connection) -> None:
    stop_event = threading.Event()

    def handle_interrupt(*_: object) -> None:
        if stop_event.is_set() and _task_lock.locked():  # the parent handles a terminal's SIGINT
            stop_event.clear()
            raise KeyboardInterrupt

    def exit_with_parent() -> None:
        multiprocessing.connection.wait([reader])
        stop_event.set()
        if hasattr(signal, "pthread_kill"):  # also interrupts a blocking system call
            signal.pthread_kill(main_thread_id, signal.SIGINT)
        else:
            _thread.interrupt_main()
        _task_lock.acquire(timeout=SHUTDOWN_TIMEOUT)
        os._exit(0)

    # Disable loky's leak detection, which restarts workers that load numba or a replay buffer.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    main_thread_id = threading.get_ident()
    signal.signal(signal.SIGINT, handle_interrupt)
    threading.Thread(target=exit_with_parent, daemon=True).start()
