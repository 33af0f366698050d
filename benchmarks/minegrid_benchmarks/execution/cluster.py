"""Workers on a Dask cluster. Jobs and results use its connections, so no disk is shared."""

# mypy: allow-untyped-calls

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice
from typing import Any

from distributed import Client, KilledWorker, as_completed

from minegrid_benchmarks.execution.workers import WorkerDied, call_task

CONNECT_TIMEOUT = 10  # seconds
QUEUE_SIZE = 64  # jobs submitted beyond the capacity of the current workers


class ClusterWorkers:
    def __init__(self, address: str) -> None:
        self._address = address
        try:
            self._client = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OSError(f"cannot connect to the Dask scheduler at {address}: {error}") from None

    def map(self, task: str, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        pending_items = enumerate(items)
        futures: dict[Any, int] = {}
        completed_futures = as_completed(loop=self._client.loop)

        def submit_jobs() -> None:
            # Each job contains its MDP, so limiting the queue bounds the scheduler's memory.
            free_slots = QUEUE_SIZE + 2 * sum(self._client.nthreads().values()) - len(futures)
            for index, task_input in islice(pending_items, max(free_slots, 0)):
                # Dask traverses and rebuilds dataclass arguments, but not those inside a partial.
                task_call = partial(call_task, task, task_input)
                future = self._client.submit(task_call, pure=False, priority=-index)
                futures[future] = index
                completed_futures.add(future)

        submit_jobs()
        for future in completed_futures:
            try:
                result = future.result()
            except KilledWorker:
                result = WorkerDied()
            except CancelledError:
                raise OSError(f"lost the Dask scheduler at {self._address}") from None
            except ImportError as error:
                raise OSError(f"the workers need gym-minegrid[cluster]: {error}") from None
            future.release()  # prevents Dask from recomputing the result if its worker dies
            yield futures.pop(future), result
            submit_jobs()

    def close(self) -> None:
        self._client.close()
