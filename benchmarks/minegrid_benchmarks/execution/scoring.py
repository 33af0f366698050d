"""Scoring a model: exactly where the env can be solved, and otherwise from sampled episodes."""

import copy
import inspect
import pickle
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage

from gym_minegrid import exact
from gym_minegrid.env_model import get_declared_gamma, read_env
from gym_minegrid.env_resolver import EnvDefinition
from minegrid_agents import action_probabilities, make_vec_env
from minegrid_benchmarks.analysis.problem import compute_span
from minegrid_benchmarks.execution.models import VecScaleReward
from minegrid_benchmarks.runs import SAMPLED_EPISODES, Span

MAX_TABLE_ROWS = 20_000
EVALUATION_SEED = 2**31  # greater than the seed of every training env
EVALUATION_ENVS = 5  # must be a divisor of SAMPLED_EPISODES
PROBE_STEPS = 100
ENV_MISMATCH_MESSAGE = (
    "instances of the env differ, so scores would not describe the env that was trained on. Fix "
    "the random choice with an option (FrozenLake's `desc`), or draw it in `reset` from `np_random`"
)

Policy = NDArray[np.float32]


class Score(NamedTuple):
    value: float
    greedy_value: float
    success_rate: float
    greedy_success_rate: float


class Scorer:
    """Scores models on one env, without affecting their training."""

    def __init__(self, definition: EnvDefinition) -> None:
        self._definition = definition
        self._evaluation_envs: VecEnv | None = None
        self._greedy_cache: dict[bytes, tuple[float, float]] = {}
        with definition.make() as self._env:
            self.declared_gamma = get_declared_gamma(self._env)
            self.gamma = 1.0 if self.declared_gamma is None else self.declared_gamma
            self.optimum = self._compute_optimum()
        self.span: Span | None = None
        self.target: float | None = None
        if self.optimum is not None:
            self.span = compute_span(self._env, self.gamma, self.optimum)
            self.target = self.span.target
        elif self._env.spec and self.gamma == 1:  # the threshold is an undiscounted return
            self.target = self._env.spec.reward_threshold

    def _compute_optimum(self) -> float | None:
        space = self._env.observation_space
        if not space.is_np_flattenable or gym.spaces.flatdim(space) > MAX_TABLE_ROWS:
            return None
        try:
            return exact.solve(self._env, self.gamma).value
        except exact.UnsolvableError:
            return None

    def check_envs(self, envs: VecEnv) -> None:
        """Raise ValueError unless the training `envs` are the env that is scored."""
        if self.optimum is None:
            if self._has_differing_instances:
                raise ValueError(ENV_MISMATCH_MESSAGE)
            return
        expected_mdp = read_env(self._env).mdp
        field_names = [mdp_field.name for mdp_field in fields(expected_mdp) if mdp_field.init]
        for mdp in {read_env(env).mdp for env in envs.unwrapped.envs}:  # type: ignore[attr-defined]
            if not all(
                np.array_equal(getattr(mdp, n), getattr(expected_mdp, n)) for n in field_names
            ):
                raise ValueError(ENV_MISMATCH_MESSAGE)

    @cached_property
    def _has_differing_instances(self) -> bool:
        with closing(self._make_envs(1)) as first_envs, closing(self._make_envs(1)) as second_envs:
            return _rollouts_differ(first_envs, second_envs, compare_rewards=True)

    def check_model(self, model: BaseAlgorithm) -> None:
        """Raise NotImplementedError if scoring cannot reproduce how `model` acts."""
        if self.optimum is not None and hasattr(model.policy, "lstm_actor"):
            raise NotImplementedError("exact scoring needs a policy with no recurrent state")
        wrapper: Any = model.get_env()
        if isinstance(model, MaskablePPO) and not is_masking_supported(wrapper):
            raise NotImplementedError("it needs an env with action_masks()")
        while isinstance(wrapper, VecEnvWrapper):
            is_known = type(wrapper) in (VecNormalize, VecTransposeImage, VecScaleReward)
            if not is_known and _rollouts_differ(wrapper.venv, wrapper, compare_rewards=False):
                raise NotImplementedError(
                    f"its {type(wrapper).__name__} changes observations or actions, and scoring "
                    "would omit it; register the env with such a wrapper instead"
                )
            wrapper = wrapper.venv

    def score(self, model: BaseAlgorithm) -> tuple[Score, Policy | None]:
        with _preserve_random_state():
            if self.optimum is None:
                stochastic_score = greedy_score = self._sample_episodes(model, deterministic=True)
                # A Q-network's policy excludes ε-greedy exploration.
                if not hasattr(model, "exploration_rate"):
                    stochastic_score = self._sample_episodes(model, deterministic=False)
                return Score(
                    stochastic_score[0], greedy_score[0], stochastic_score[1], greedy_score[1]
                ), None
            policy = action_probabilities(model).astype(np.float32)
        greedy_actions = policy.argmax(axis=1).tobytes()
        if greedy_actions not in self._greedy_cache:
            self._greedy_cache = {greedy_actions: self._evaluate_policy(exact.greedy(policy))}
        greedy_score = self._greedy_cache[greedy_actions]
        stochastic_score = (
            greedy_score if (policy.max(axis=1) == 1).all() else self._evaluate_policy(policy)
        )
        return Score(
            stochastic_score[0], greedy_score[0], stochastic_score[1], greedy_score[1]
        ), policy

    def close(self) -> None:
        """Close the envs of sampled scoring. The next score creates new ones."""
        if self._evaluation_envs is not None:
            self._evaluation_envs.close()
            self._evaluation_envs = None

    def _make_envs(self, env_count: int) -> VecEnv:
        return make_vec_env(
            self._definition.id, env_count, env_kwargs=self._definition.get_arguments()
        )

    def _evaluate_policy(self, policy: NDArray[Any]) -> tuple[float, float]:
        evaluation = exact.evaluate(self._env, policy, self.gamma)
        return evaluation.value, evaluation.success_rate

    def _sample_episodes(self, model: Any, *, deterministic: bool) -> tuple[float, float]:
        """Return the mean return and the success rate of SAMPLED_EPISODES episodes."""
        envs = self._evaluation_envs = self._evaluation_envs or self._make_envs(EVALUATION_ENVS)
        first_seed = EVALUATION_SEED + (model.seed or 0) * SAMPLED_EPISODES
        outcomes = []
        for offset in range(0, SAMPLED_EPISODES, EVALUATION_ENVS):
            _copy_running_statistics(model.get_env(), envs)
            envs.seed(first_seed + offset)
            with _resample_exploration_noise(model):
                outcomes.append(self._run_episodes(model, envs, deterministic))
        mean_return, success_rate = np.mean(outcomes, axis=(0, 2))
        return float(mean_return), float(success_rate)

    def _run_episodes(self, model: Any, envs: VecEnv, deterministic: bool) -> NDArray[Any]:
        """Run one episode in each env. Return [return or success, env]."""
        returns, successes = np.zeros(envs.num_envs), np.full(envs.num_envs, np.nan)
        is_active, episode_starts = np.ones((2, envs.num_envs), bool)
        normalizer, state, discount = model.get_vec_normalize_env(), None, 1.0
        takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        uses_masks = takes_masks and is_masking_supported(envs)
        observations: Any = envs.reset()
        while is_active.any():
            actions, state = model.predict(
                normalizer.normalize_obs(observations) if normalizer else observations,
                state=state,
                episode_start=episode_starts,
                deterministic=deterministic,
                **({"action_masks": get_action_masks(envs)} if uses_masks else {}),
            )
            observations, rewards, episode_starts, infos = envs.step(actions)
            if not np.isfinite(rewards).all():
                raise ValueError(f"the env's rewards must be finite, but include {rewards.sum()}")
            returns += discount * rewards * is_active
            discount *= self.gamma
            for index in np.flatnonzero(episode_starts & is_active):
                successes[index] = infos[index].get("is_success", np.nan)
            is_active &= ~episode_starts
        return np.array([returns, successes])


def _rollouts_differ(reference: VecEnv, candidate_envs: VecEnv, *, compare_rewards: bool) -> bool:
    """Whether `reference` is reproducible from a seed and `candidate_envs` differs from it."""
    space, has_masks = copy.deepcopy(reference.action_space), is_masking_supported(reference)
    if has_masks and not isinstance(space, gym.spaces.Discrete):
        return False  # a sampled action could be infeasible

    def record_rollout(envs: VecEnv) -> list[bytes]:
        space.seed(0)
        envs.seed(0)
        pickled_transitions = [pickle.dumps(envs.reset())]
        for _ in range(PROBE_STEPS):
            masks = get_action_masks(envs).astype(np.int8) if has_masks else [None] * envs.num_envs
            observations, rewards, dones, _ = envs.step(np.array([*map(space.sample, masks)]))
            pickled_transitions.append(
                pickle.dumps((observations, rewards if compare_rewards else 0, dones))
            )
        return pickled_transitions

    return record_rollout(reference) == record_rollout(reference) != record_rollout(candidate_envs)


def _copy_running_statistics(source: VecEnv, target: VecEnv) -> None:
    """Copy the state of Gymnasium's NormalizeObservation and NormalizeReward wrappers."""
    for name in ("obs_rms", "return_rms"):
        if target.has_attr(name):
            for index in range(target.num_envs):
                statistics = copy.deepcopy(source.get_attr(name, 0)[0])
                target.env_method("set_wrapper_attr", name, statistics, indices=index)


@contextmanager
def _resample_exploration_noise(model: Any) -> Iterator[None]:
    """Give each episode its own gSDE noise, then restore the noise of the training envs."""
    if not getattr(model, "use_sde", False):
        yield
        return
    actor = getattr(model.policy, "actor", model.policy)
    attributes = dict(vars(actor.action_dist))
    actor.reset_noise(EVALUATION_ENVS)
    yield
    vars(actor.action_dist).update(attributes)


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global generators, which SB3 also uses for training."""
    rng_states = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(rng_states[0])
        np.random.set_state(rng_states[1])  # noqa: NPY002
        torch.set_rng_state(rng_states[2])
