"""Whether the compiled loop may simulate a VecEnv, and the construction of its `Simulation`."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gym_minegrid.env_model import EnvModel, UnsolvableError, read_env
from gym_minegrid.mdp.model import MDP
from minegrid_agents.algorithm.episodes import IntArray
from minegrid_agents.backends.compiled.layout import ParameterLayout
from minegrid_agents.backends.compiled.simulation import (
    ENV_DTYPE,
    EPISODE_DTYPE,
    EPISODE_LOG_DTYPE,
    OUTCOME_DTYPE,
    STEP_DTYPE,
    RecordArray,
    Simulation,
)
from minegrid_agents.overrides import make_unmodified_check
from minegrid_agents.settings import UNBOUNDED_COUNT
from minegrid_agents.vec_env import MDPVecEnv, get_observation_masks

MAX_BATCH_STEPS = 10_000_000  # divided evenly among a batch's episodes
LOG_ROWS = 40_000

_VEC_ENV_CHECKS: dict[type, Any] = {
    cls: make_unmodified_check(cls, "step", "step_async", "step_wait", "reset")
    for cls in (DummyVecEnv, MDPVecEnv)
}
_is_unmodified_writer = make_unmodified_check(ResultsWriter, "write_row")
_NEXT_DOUBLE = np.random.PCG64().ctypes.next_double  # shared by all PCG64 instances
_packed_tables: WeakKeyDictionary[MDP, tuple[IntArray, RecordArray]] = WeakKeyDictionary()


def read_env_models(venv: VecEnv) -> tuple[list[EnvModel], str]:
    """Return each env's model if the loop can simulate them all, or else the reason as a clause."""
    if not (type(venv) in _VEC_ENV_CHECKS and _VEC_ENV_CHECKS[type(venv)](venv)):
        return [], f"it is behind {type(venv).__name__}, which may do more than step it"
    assert isinstance(venv, DummyVecEnv)
    env_models: list[EnvModel] = []
    for env in venv.envs:
        try:
            env_models.append(env_model := read_env(env))
        except UnsolvableError as error:
            return [], str(error).partition(";")[0].removesuffix(" to solve")
        if env_model.rollout_fallback_reason:
            return [], env_model.rollout_fallback_reason
        if type(env.np_random.bit_generator) is not np.random.PCG64:
            return [], "its np_random does not use PCG64"
        writers = (monitor.results_writer for monitor in env_model.monitors)
        if not all(_is_unmodified_writer(writer) for writer in writers if writer):
            return [], "its Monitor's results_writer has overridden methods"
        if not _are_equivalent(env_model, env_models[0]):
            return [], "the envs differ from one another"
    if len({id(env.np_random.bit_generator) for env in venv.envs}) < venv.num_envs:
        return [], "the envs share a random generator"
    return env_models, ""


def create_simulation(
    env_model: EnvModel, layout: ParameterLayout, n_envs: int, n_episodes: int, max_length: int
) -> Simulation:
    """Create a simulation with an empty queue. The caller sets each env's generator and state."""
    mdp = env_model.mdp
    n_observations = (
        mdp.n_states << mdp.n_pickups if env_model.observes_pickups else mdp.n_observations
    )
    if (n_observations, mdp.n_actions) != (layout.n_inputs, layout.n_actions) or layout.log_std:
        raise ValueError(
            f"the env has {n_observations:,} observations and {mdp.n_actions:,} actions, but the "
            f"policy was made for {layout.n_inputs:,} and {layout.n_actions:,}"
        )
    max_episode_steps = (
        UNBOUNDED_COUNT
        if env_model.max_episode_steps is None
        else max(1, int(env_model.max_episode_steps))
    )
    max_length = min(max_length, max_episode_steps, MAX_BATCH_STEPS // n_episodes)
    n_rows = LOG_ROWS + 2 * n_episodes + 200 * n_envs
    envs, episodes = np.zeros(n_envs, ENV_DTYPE), np.empty(n_rows, EPISODE_DTYPE)
    envs["episode"] = np.arange(n_envs)
    episodes[:n_envs] = [(index, 0, 0, False, 0) for index in range(n_envs)]
    return Simulation(
        *_pack_tables(mdp),
        pickup_reward=float(mdp.pickup_reward),
        n_states=mdp.n_states,
        max_episode_steps=min(max_episode_steps, UNBOUNDED_COUNT),
        max_length=max_length,
        observes_pickups=env_model.observes_pickups,
        draws_on_step=env_model.draws_on_step,
        draws_on_reset=env_model.draws_on_reset,
        next_double=_NEXT_DOUBLE,
        envs=envs,
        collected=np.zeros((n_envs, mdp.n_pickups), bool),
        # `steps` holds twice a batch's maximum vector step count, since compaction is lazy.
        steps=np.empty((2 * (n_episodes // n_envs + 2) * max_length, n_envs), STEP_DTYPE),
        episodes=episodes,
        cursors=np.array([0, 0, n_envs]),
        log=np.empty(n_rows, EPISODE_LOG_DTYPE),
    )


def get_state_address(generator: np.random.Generator) -> int:
    """Return the address that NumPy's C functions take for the generator's state."""
    return int(generator.bit_generator.ctypes.state_address)


def _are_equivalent(first_model: EnvModel, second_model: EnvModel) -> bool:
    def get_scalars(env_model: EnvModel) -> Any:
        return {name: value for name, value in vars(env_model).items() if isinstance(value, int)}

    def get_arrays(env_model: EnvModel) -> Any:
        mdp = env_model.mdp
        return *_pack_tables(mdp), mdp.pickup_reward, get_observation_masks(env_model)

    return get_scalars(first_model) == get_scalars(second_model) and (
        first_model.mdp is second_model.mdp
        or all(map(np.array_equal, get_arrays(first_model), get_arrays(second_model), strict=True))
    )


def _pack_tables(mdp: MDP) -> tuple[IntArray, RecordArray]:
    """Return a private, validated copy of the tables, with each outcome's fields contiguous."""
    if mdp not in _packed_tables:
        concatenate, n_outcomes = partial(np.concatenate, axis=None), len(mdp.threshold)
        first_outcome = concatenate([mdp.first_outcome, n_outcomes + len(mdp.starts)])
        outcomes = np.zeros(n_outcomes + len(mdp.starts), OUTCOME_DTYPE)
        outcomes["threshold"] = concatenate([mdp.threshold, mdp.start_threshold])
        outcomes["state"] = states = concatenate([mdp.next_state, mdp.starts])
        outcomes["observation"], outcomes["pickup"] = mdp.observation[states], mdp.pickup[states]
        for name in ("reward", "terminated", "success"):
            outcomes[name][:n_outcomes] = getattr(mdp, name)
        upper_bounds = {"state": mdp.n_states, "observation": mdp.n_observations}
        if not (
            len(first_outcome) == mdp.n_states * mdp.n_actions + 2
            and first_outcome[0] == 0
            and (first_outcome[1:] > first_outcome[:-1]).all()
            and all(
                outcomes[name].view(np.uint32).max() < upper_bounds[name] for name in upper_bounds
            )
            and -1 <= outcomes["pickup"].min() <= outcomes["pickup"].max() < mdp.n_pickups
        ):
            raise ValueError("the env's tables were modified, and are now inconsistent")
        _packed_tables[mdp] = first_outcome, outcomes
    return _packed_tables[mdp]
