"""The compiled loop for a population: each thread trains a range of members in turn."""

from typing import NamedTuple

from minegrid_agents.algorithm.episodes import Batch, BoolArray, FloatArray, IntArray
from minegrid_agents.algorithm.rng import RngState
from minegrid_agents.algorithm.update import UpdateWorkspace
from minegrid_agents.backends.compiled import loop
from minegrid_agents.backends.compiled.backend import (
    ACTOR,
    CRITIC,
    VERSION,
    CompiledBackend,
    evaluate_row,
)
from minegrid_agents.backends.compiled.network import Float32Array, Networks
from minegrid_agents.backends.compiled.simulation import RecordArray, Simulation, reset_env
from minegrid_agents.jit import entry_point, jitable


class MemberStates(NamedTuple):
    """The state of every member. Each array's first axis is the member."""

    parameters: Float32Array
    active_inputs: BoolArray
    advantage_rms: FloatArray
    return_rms: FloatArray
    value_table: FloatArray
    visit_counts: FloatArray
    time_values: FloatArray
    aggregates: FloatArray
    rng_states: RngState
    envs: RecordArray
    counters: IntArray
    policies: FloatArray  # [member, observation, action], filled when a member finishes


@entry_point
def train_members(
    simulation: Simulation,
    shared_backend: CompiledBackend,
    shared_workspace: UpdateWorkspace,
    batch: Batch,
    plan: loop.LoopPlan,
    members: MemberStates,
    member_range: IntArray,
    step_budget: int,
) -> int:
    """Train the members in `member_range` [start, stop] for about `step_budget` steps in total.

    The range's start advances as members finish. They reuse the first four arguments' buffers.
    """
    env = simulation.envs[0]  # between batches, the queue of a single env is empty
    while member_range[0] < member_range[1] and step_budget > 0:
        member = member_range[0]
        counters, saved_env = members.counters[member], members.envs[member]
        backend = _bind_member(shared_backend, members, member)
        backend.counts[ACTOR] = backend.counts[CRITIC] = (
            counters[loop.UPDATES] * plan.options.epochs
        )
        backend.counts[VERSION] += 1
        workspace = UpdateWorkspace(
            advantage_rms=members.advantage_rms[member],
            return_rms=members.return_rms[member],
            value_table=members.value_table[member],
            visit_counts=members.visit_counts[member],
            time_values=members.time_values[member],
            aggregates=members.aggregates[member],
            buffers=shared_workspace.buffers,
        )
        start_step, rng_state = counters[loop.STEPS], members.rng_states[member]
        env["generator"] = saved_env["generator"]
        env["state"], env["observation"] = saved_env["state"], saved_env["observation"]
        if not start_step:
            reset_env(simulation, 0)

        pause_step = start_step + step_budget
        loop_status = loop.run_loop(
            simulation, backend, workspace, rng_state, batch, plan, counters, pause_step
        )
        if loop_status != loop.PAUSED:
            return loop_status
        saved_env["state"], saved_env["observation"] = env["state"], env["observation"]
        step_budget -= counters[loop.STEPS] - start_step
        if counters[loop.STEPS] >= plan.total_steps or counters[loop.UPDATES] >= plan.total_updates:
            for row in range(len(backend.probabilities)):
                evaluate_row(backend, ACTOR, row)
                for action in range(backend.probabilities.shape[1]):
                    members.policies[member, row, action] = backend.probabilities[row, action]
            member_range[0] += 1
    return loop.PAUSED


@jitable
def _bind_member(
    shared_backend: CompiledBackend, members: MemberStates, member: int
) -> CompiledBackend:
    """Return `shared_backend` with the member's parameters. numba lacks `_replace`."""
    networks = Networks(
        layers=shared_backend.networks.layers,
        parameters=members.parameters[member],
        activations=shared_backend.networks.activations,
        one_hot=shared_backend.networks.one_hot,
        nonzero_indices=shared_backend.networks.nonzero_indices,
        nonzero_values=shared_backend.networks.nonzero_values,
    )
    return CompiledBackend(
        networks=networks,
        head=shared_backend.head,
        log_std=shared_backend.log_std,
        counts=shared_backend.counts,
        versions=shared_backend.versions,
        probabilities=shared_backend.probabilities,
        log_probs=shared_backend.log_probs,
        sums=shared_backend.sums,
        rows=shared_backend.rows,
        action_masks=shared_backend.action_masks,
        active_inputs=members.active_inputs[member],
    )
