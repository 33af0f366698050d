"""Runs the compiled loop for one model, in chunks short enough to handle Ctrl-C promptly."""

from typing import Any

import numpy as np

from gym_minegrid.env_model import EnvModel
from minegrid_agents.algorithm.rng import RngState
from minegrid_agents.algorithm.rollout import RolloutQueue
from minegrid_agents.algorithm.update import LEARNING_RATE, NOT_FINITE_MESSAGE
from minegrid_agents.backends.compiled import loop
from minegrid_agents.backends.compiled.adapter import CompiledPolicyAdapter
from minegrid_agents.backends.compiled.envs import create_simulation
from minegrid_agents.backends.compiled.simulation import RecordArray
from minegrid_agents.backends.compiled.transfer import EnvTransfer
from minegrid_agents.backends.selection import TrainingSetup
from minegrid_agents.vec_env import get_observation_masks


class CompiledLoopDriver:
    """Owns the weights and the envs' states until `close`.

    `can_continue` is False if the current batch must be completed by stepping the envs.
    `counters` and `metrics` are those of the latest chunk.
    """

    def __init__(
        self,
        env_models: list[EnvModel],
        setup: TrainingSetup,
        rng_state: RngState,
        queue: RolloutQueue,
        last_obs: Any,
    ) -> None:
        adapter = setup.backend
        assert isinstance(adapter, CompiledPolicyAdapter)
        self.options, self._adapter, self._rng_state = setup.options, adapter, rng_state
        self._simulation = create_simulation(
            env_models[0],
            adapter.layout,
            len(env_models),
            setup.n_episodes,
            setup.max_episode_length,
        )
        self._transfer = EnvTransfer(self._simulation, env_models, queue, adapter.layout.n_inputs)
        self._batch = loop.allocate_batch(self._simulation, setup.n_episodes)
        self._workspace = adapter.create_workspace(setup.options, len(self._batch.rewards))
        self.counters = np.zeros(loop.N_COUNTERS, np.int64)
        self.metrics = self._workspace.buffers.metrics
        self._chunk_sizes = loop.generate_chunk_sizes()
        adapter.set_action_masks(adapter.table, slice(None), get_observation_masks(env_models[0]))
        self.can_continue = self._transfer.load_simulation_state(last_obs)

    def run(
        self, plan: loop.LoopPlan, num_timesteps: int, n_updates: int, stop_step: int
    ) -> RecordArray:
        """Train for one chunk, starting no batch after `stop_step`. Returns the episode log."""
        simulation, counters = self._simulation, self.counters
        counters[loop.STEPS], counters[loop.UPDATES] = num_timesteps, n_updates
        pause_step = min(stop_step, num_timesteps + next(self._chunk_sizes))
        loop_status = loop.run_loop(
            simulation,
            self._adapter.table,
            self._workspace,
            self._rng_state,
            self._batch,
            plan,
            counters,
            pause_step,
        )
        self.can_continue = loop_status == loop.PAUSED
        if counters[loop.UPDATES] > n_updates:
            self._adapter.pending_sync = self.metrics.item(LEARNING_RATE), plan.options.critic
        if loop_status == loop.DIVERGED:
            raise ValueError(NOT_FINITE_MESSAGE)
        episode_log = simulation.log[: counters[loop.LOG_LENGTH]]
        self._transfer.update_monitors(episode_log, counters.item(loop.STEPS) - num_timesteps)
        return episode_log

    def close(self) -> Any:
        """Write the weights and the envs' states back, and return the current observations."""
        self._adapter.sync_to_policy()
        return self._transfer.store_simulation_state()
