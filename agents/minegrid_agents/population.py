"""Many independent REINFORCE agents, trained in one call on all cores."""

import copy
import math
import operator
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv

from gym_minegrid.validation import validate_float, validate_int
from minegrid_agents.algorithm.episodes import FloatArray, IntArray
from minegrid_agents.algorithm.rng import seed_rng_states
from minegrid_agents.algorithm.update import NOT_FINITE_MESSAGE, STATISTICS, get_statistic_sizes
from minegrid_agents.backends.compiled import envs, loop
from minegrid_agents.backends.compiled.adapter import CompiledPolicyAdapter
from minegrid_agents.backends.compiled.backend import ACTOR, CRITIC
from minegrid_agents.backends.compiled.layout import allocate_aligned_zeros
from minegrid_agents.backends.compiled.members import MemberStates, train_members
from minegrid_agents.backends.compiled.network import WEIGHT
from minegrid_agents.backends.compiled.simulation import ENV_DTYPE
from minegrid_agents.policies import MlpPolicy, TabularPolicy
from minegrid_agents.reinforce import REINFORCE
from minegrid_agents.settings import MAX_SEED, MAX_STEPS, UNBOUNDED_COUNT

MAX_MEMBERS = 1_000_000
MAX_BYTES = 8 << 30
_TASKS_PER_THREAD = 8  # keeps threads evenly loaded


class Population(Sequence[REINFORCE]):
    """What `train_population` returns: its agents, by variant and then by seed.

    `population[i]` builds member i as an ordinary model, with its own copy of the env.

    :ivar policies: each member's π(a|s), as [member, observation, action]
    :ivar steps: how many steps each member took
    """

    def __init__(self, groups: list[_VariantGroup]) -> None:
        self._groups = groups
        self.policies: FloatArray = np.concatenate([group.members.policies for group in groups])
        self.steps = np.concatenate([group.members.counters[:, loop.STEPS] for group in groups])

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[member_index] for member_index in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"a population of {len(self):,} has no member {index:,}")
        group, member = divmod(int(index) % len(self), len(self) // len(self._groups))
        return self._groups[group].build_model(member)


def train_population(
    policy: str | type[MlpPolicy],
    env: gym.Env[Any, Any] | str,
    total_timesteps: float | None = None,
    *,
    seeds: Iterable[int],
    variants: Sequence[Mapping[str, Any]] = ({},),
    updates: int | None = None,
    n_jobs: int | None = None,
    **settings: Any,
) -> Population:
    """Train one agent for each variant and seed, on an env that the compiled loop can simulate.

    Each ends exactly as `REINFORCE(policy, env, seed=seed, **settings | variant)` would.

    :param policy: "MlpPolicy" or "TabularPolicy"
    :param env: an env or a Gymnasium id; it is never stepped
    :param total_timesteps: each member's budget in steps
    :param seeds: such as `range(100)`
    :param variants: settings that differ between members, such as learning rates
    :param updates: each member's budget in updates, in place of `total_timesteps`
    :param n_jobs: threads; by default one per core
    :param settings: REINFORCE's options for all members; numbers, not schedules
    :return: the trained members
    """
    if (total_timesteps is None) == (updates is None):
        raise ValueError("give either total_timesteps or updates as the budget")
    if updates is None:
        budget = (
            math.ceil(validate_float("total_timesteps", total_timesteps, 1, MAX_STEPS)),
            UNBOUNDED_COUNT,
        )
    else:
        budget = UNBOUNDED_COUNT, validate_int("updates", updates, 1, MAX_STEPS)
    n_cores = os.process_cpu_count() or 1
    n_threads = n_cores if n_jobs is None else validate_int("n_jobs", n_jobs, 1, 1_024)
    if not (isinstance(variants, Sequence) and all(isinstance(v, Mapping) for v in variants)):
        raise TypeError(f"variants must be a list of dicts of settings, not {variants!r:.60}")
    if any("seed" in member_settings for member_settings in (settings, *variants)):
        raise TypeError("a population takes its seeds from `seeds`, not `seed`")
    seed_array = _validate_seeds(seeds, len(variants))
    env = gym.make(env) if isinstance(env, str) else env
    max_bytes = MAX_BYTES // len(variants)
    groups = [
        _VariantGroup(policy, env, {**settings, **variant}, seed_array, max_bytes)
        for variant in variants
    ]

    task_size = max(1, len(seed_array) * len(groups) // (_TASKS_PER_THREAD * n_threads))
    pool, stop_event = ThreadPoolExecutor(n_threads), threading.Event()
    try:
        tasks = {
            pool.submit(
                group.train,
                group.seed_members(range(len(seed_array))[start_index : start_index + task_size]),
                *budget,
                stop_event,
            )
            for group in groups
            for start_index in range(0, len(seed_array), task_size)
        }
        # Poll with a timeout, since Ctrl-C cannot interrupt a blocking wait on Windows.
        while tasks:
            finished_tasks, tasks = wait(tasks, 0.2, FIRST_EXCEPTION)
            for task in finished_tasks:
                task.result()
    finally:
        stop_event.set()
        pool.shutdown(cancel_futures=True)
    return Population(groups)


def _validate_seeds(seeds: Iterable[int], n_variants: int) -> IntArray:
    seed_array = np.array(
        list(islice(seeds, MAX_MEMBERS + 1)) if isinstance(seeds, Iterable) else seeds
    )
    if seed_array.ndim != 1 or (seed_array.size and seed_array.dtype.kind not in "iu"):
        raise TypeError(f"seeds must be integers, such as range(10), not {seeds!r:.60}")
    validate_int("the number of seeds × variants", len(seed_array) * n_variants, 1, MAX_MEMBERS)
    for seed in (seed_array.min(), seed_array.max()):
        validate_int("each seed", seed, 0, MAX_SEED)
    return seed_array


class _VariantGroup:
    """The members that share their settings."""

    def __init__(
        self,
        policy: Any,
        env: gym.Env[Any, Any],
        settings: dict[str, Any],
        seeds: Any,
        max_bytes: int,
    ) -> None:
        self._arguments, self._seeds = (policy, env, settings), seeds
        defaults: dict[str, Any] = {"backend": "compiled"}
        self._template = template = REINFORCE(policy, env, **defaults | settings)
        self._setup = template._create_setup()
        assert template.env is not None
        env_models, fallback_reason = envs.read_env_models(template.env)
        if not template._has_default_methods():
            fallback_reason = "a training method of REINFORCE has been replaced"
        if callable(template.learning_rate) or callable(template.ent_coef):
            fallback_reason = "it takes numbers for learning_rate and ent_coef, not schedules"
        adapter = self._setup.backend
        if fallback_reason or len(env_models) > 1 or not isinstance(adapter, CompiledPolicyAdapter):
            fallback_reason = fallback_reason or "it takes one env and the compiled backend"
            raise ValueError(f"a population needs the compiled loop, but {fallback_reason}")
        self._env_model = env_models[0]
        self._adapter = adapter
        layout = adapter.layout
        n_members = len(seeds)
        statistic_sizes = get_statistic_sizes(template.observation_space)
        statistic_sizes["time_values"] *= self._setup.options.time_critic
        n_floats = layout.n_inputs * layout.n_actions + sum(statistic_sizes.values())
        member_bytes = adapter.parameters.nbytes + 8 * n_floats
        if n_members * member_bytes > max_bytes:
            raise ValueError(
                f"the population would need over {MAX_BYTES >> 30} GiB; use fewer seeds"
            )
        # Keeps the generators alive, since members hold raw pointers to their state.
        self._generators: dict[int, np.random.Generator] = {}
        self.members = MemberStates(
            parameters=allocate_aligned_zeros(n_members, *adapter.parameters.shape),
            active_inputs=np.zeros((n_members, layout.n_inputs), bool),
            **{
                name: np.zeros((n_members, statistic_size))
                for name, statistic_size in statistic_sizes.items()
            },
            rng_states=seed_rng_states(seeds),
            envs=np.zeros(n_members, ENV_DTYPE),
            counters=np.zeros((n_members, loop.N_COUNTERS), np.int64),
            policies=np.empty((n_members, layout.n_inputs, layout.n_actions)),
        )

    def seed_members(self, members: range) -> range:
        """Initialise the members' weights and env generators as separately built models would."""
        policy, seeds = self._template.policy, self._seeds[members.start : members.stop].tolist()
        if type(policy) is not TabularPolicy:
            with th.random.fork_rng([]):
                for member, seed in zip(members, seeds, strict=True):
                    th.default_generator.manual_seed(seed)
                    self.members.parameters[member, WEIGHT] = self._initialize_weights()
        if self._env_model.draws_on_step or self._env_model.draws_on_reset:
            for member, seed in zip(members, seeds, strict=True):
                self._generators[member] = np.random.default_rng(seed)
                self.members.envs["generator"][member] = envs.get_state_address(
                    self._generators[member]
                )
        return members

    def _initialize_weights(self) -> Any:
        template = self._template
        policy_arguments = template.observation_space, template.action_space, template.lr_schedule
        policy = type(template.policy)(*policy_arguments, **template.policy_kwargs)
        policy.scale_embedding(template.embedding_scale)
        adapter = CompiledPolicyAdapter(policy)
        adapter.load_from_policy(moments=False)
        return adapter.parameters[WEIGHT]

    def train(self, members: range, steps: int, updates: int, stop: threading.Event) -> None:
        options, n_episodes, adapter = self._setup.options, self._setup.n_episodes, self._adapter
        simulation = envs.create_simulation(
            self._env_model, adapter.layout, 1, n_episodes, self._setup.max_episode_length
        )
        batch, template = loop.allocate_batch(simulation, n_episodes), self._template
        backend = adapter.layout.create_backend(
            adapter.parameters, adapter.counts.copy(), adapter.active_inputs
        )
        adapter.set_action_masks(backend, slice(None), template.policy.observation_masks)
        learning_rate, ent_coef = template.scheduled()[0], float(template.ent_coef)  # type: ignore[arg-type]
        plan = loop.LoopPlan(options, learning_rate, ent_coef, steps, updates)
        workspace = adapter.create_workspace(options, len(batch.rewards))
        member_range = np.array([members.start, members.stop])
        chunk_sizes = loop.generate_chunk_sizes()
        while member_range[0] < member_range[1] and not stop.is_set():
            loop_status = train_members(
                simulation,
                backend,
                workspace,
                batch,
                plan,
                self.members,
                member_range,
                next(chunk_sizes),
            )
            if loop_status == loop.DIVERGED:
                raise ValueError(NOT_FINITE_MESSAGE)
            if loop_status == loop.BATCH_INCOMPLETE:
                raise RuntimeError(
                    f"an episode has not ended after {simulation.max_length:,} steps: give the env "
                    "max_episode_steps, raise max_episode_length, or lower episodes_per_update "
                    f"(a member's batch is limited to {envs.MAX_BATCH_STEPS:,} steps)"
                )

    def build_model(self, member: int) -> REINFORCE:
        (policy, env, settings), members = self._arguments, self.members
        model = REINFORCE(policy, copy.deepcopy(env), seed=int(self._seeds[member]), **settings)
        n_steps, n_updates = members.counters[member, [loop.STEPS, loop.UPDATES]].tolist()
        model.num_timesteps, model._n_updates = n_steps, n_updates
        model._episode_num = n_updates * model.batch_episodes
        model._stream[:] = members.rng_states[member]
        for name in STATISTICS:
            if len(statistic := getattr(members, name)[member]):
                getattr(model.policy, name)[:] = statistic
        adapter, options = CompiledPolicyAdapter(model.policy), self._setup.options
        adapter.parameters[...] = members.parameters[member]
        adapter.counts[[ACTOR, CRITIC]] = n_updates * options.epochs
        adapter.pending_sync = model.scheduled()[0], options.critic
        adapter.sync_to_policy()
        if self._generators:
            assert isinstance(model.env, DummyVecEnv)
            model.env.reset()  # consumes the pending seed, which would replace the generator
            model.env.envs[0].np_random = copy.deepcopy(self._generators[member])
        return model
