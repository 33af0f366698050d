"""The compiled training loop: collect a batch, update, repeat."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minegrid_agents.algorithm.episodes import Batch, IntArray
from minegrid_agents.algorithm.estimator import UpdateOptions
from minegrid_agents.algorithm.exploration import compute_annealed_value
from minegrid_agents.algorithm.rng import RngState
from minegrid_agents.algorithm.update import UpdateWorkspace, apply_advantages, estimate_advantages
from minegrid_agents.backends.compiled.backend import CompiledBackend
from minegrid_agents.backends.compiled.simulation import Simulation, collect_episodes, pop_batch
from minegrid_agents.jit import entry_point
from minegrid_agents.settings import UNBOUNDED_COUNT

# Indices into `counters`. BATCH_START holds the timestep at which the current batch started.
N_COUNTERS = 4
STEPS, UPDATES, LOG_LENGTH, BATCH_START = range(N_COUNTERS)
PAUSED, BATCH_INCOMPLETE, DIVERGED = range(3)  # the statuses that `run_loop` returns


class LoopPlan(NamedTuple):
    """The settings and the stopping conditions of `run_loop`."""

    options: UpdateOptions
    learning_rate: float
    ent_coef: float  # before annealing
    total_steps: int
    total_updates: int = UNBOUNDED_COUNT
    pause_updates: int = UNBOUNDED_COUNT  # return at this update count, so that Python can log
    # `run_loop` returns mid-batch instead of exceeding this timestep.
    last_step: int = UNBOUNDED_COUNT


@entry_point
def run_loop(
    simulation: Simulation,
    backend: CompiledBackend,
    workspace: UpdateWorkspace,
    rng_state: RngState,
    buffer: Batch,
    plan: LoopPlan,
    counters: IntArray,
    pause_step: int,
) -> int:
    """Train until a counter reaches its total or its pause, or the episode log is half full."""
    counters[LOG_LENGTH] = 0
    options = plan.options
    while (
        counters[STEPS] < plan.total_steps
        and counters[STEPS] < pause_step
        and counters[UPDATES] < plan.total_updates
        and counters[UPDATES] < plan.pause_updates
        and 2 * counters[LOG_LENGTH] < len(simulation.log)
    ):
        counters[BATCH_START], max_steps = counters[STEPS], plan.last_step - counters[STEPS]
        is_complete, n_steps, counters[LOG_LENGTH] = collect_episodes(
            simulation, backend, rng_state, len(buffer.lengths), max_steps, counters[LOG_LENGTH]
        )
        counters[STEPS] += n_steps
        if not is_complete:
            return BATCH_INCOMPLETE
        # Evaluate schedules at timestep `counters[BATCH_START]`, as the Python loop does.
        progress_fraction = counters[BATCH_START] / plan.total_steps
        if plan.total_updates < UNBOUNDED_COUNT:
            progress_fraction = counters[UPDATES] / plan.total_updates
        ent_coef = plan.ent_coef
        if options.anneals:
            ent_coef = compute_annealed_value(ent_coef, 1 - progress_fraction)
        batch = pop_batch(simulation, buffer)
        estimate_advantages(backend, workspace, batch, options)
        if not apply_advantages(backend, workspace, batch, options, plan.learning_rate, ent_coef):
            return DIVERGED
        counters[UPDATES] += 1
    return PAUSED


def allocate_batch(simulation: Simulation, n_episodes: int) -> Batch:
    """Allocate the buffer of `pop_batch`. The OS commits its pages only when they are written."""
    n_steps = n_episodes * simulation.max_length
    return Batch(
        observations=np.empty(n_steps, np.int64),
        actions=np.empty(n_steps, np.int64),
        rewards=np.empty(n_steps),
        lengths=np.empty(n_episodes, np.int64),
        log_probabilities=np.empty(n_steps),
        truncated=np.empty(n_episodes, bool),
        final_observations=np.empty(n_episodes, np.int64),
        action_masks=None,
    )


def generate_chunk_sizes() -> Iterator[int]:
    """Yield step counts such that the caller's work between yields takes about 50 ms."""
    n_steps = 4_000
    while True:
        start_time = time.perf_counter()
        yield n_steps
        elapsed_seconds = time.perf_counter() - start_time
        n_steps = max(1, min(8 * n_steps, 200_000, int(n_steps * 0.05 / (elapsed_seconds + 1e-9))))
