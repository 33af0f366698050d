"""A trained model's policy as the array that the exact solver and the viewer take."""

import inspect
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from minegrid_agents import jit
from minegrid_agents.algorithm.episodes import FloatArray, find_one_hot_indices
from minegrid_agents.backends.compiled.adapter import CompiledPolicyAdapter
from minegrid_agents.backends.compiled.eligibility import get_inference_fallback_reason
from minegrid_agents.backends.inspection import validate_policy_shapes
from minegrid_agents.overrides import make_unmodified_check
from minegrid_agents.policies import MlpPolicy
from minegrid_agents.vec_env import read_observation_masks

_MAX_ONE_HOT_ENTRIES = 1 << 24  # one-hot entries per forward pass; bounds memory use on a large map
_has_default_policy_predict = make_unmodified_check(MlpPolicy, "predict", "obs_to_tensor")


def action_probabilities(model: BaseAlgorithm) -> FloatArray:
    """Read the policy of REINFORCE, A2C, PPO, DQN or any model like them as an array.

    A model without an action distribution, such as DQN, gives its greedy policy. Observations
    are Discrete, or one-hot vectors: then row s is the policy at the vector whose entry s is 1.

    :param model: one whose actions depend on the observation alone, with no memory, and with no
        action masks other than those in its env's tables
    :return: π(a|s) as [observation, action]
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"expected a Stable-Baselines3 model, not {type(model).__name__}")
    policy, space, action_space = model.policy, model.observation_space, model.action_space
    if not isinstance(action_space, spaces.Discrete) or not _is_finite(space):
        raise ValueError(
            "a policy array needs Discrete actions and Discrete or one-hot observations, "
            f"not {action_space} and {space}"
        )
    normalizer = _get_normalizer(model)
    if isinstance(policy, MlpPolicy):
        validate_policy_shapes(policy)
        if getattr(model, "_uses_action_masks", False) and policy.observation_masks is None:
            raise ValueError(
                "the model's action_masks are not in its env's tables, so no array "
                "[observation, action] describes its policy"
            )
        is_unmodified = (
            getattr(model.predict, "__module__", None) == f"{__package__}.base"  # not overridden
            and _has_default_policy_predict(policy)
            and not get_inference_fallback_reason(policy)
        )
        if is_unmodified and not (normalizer or jit.DISABLED):
            adapter = CompiledPolicyAdapter(policy)
            adapter.load_from_policy(moments=False)
            return adapter.compute_probabilities()

    n_observations, probability_chunks = spaces.flatdim(space), []
    masks = (
        read_observation_masks(model.get_env())
        if "action_masks" in _get_extra_parameters(policy)
        else None
    )
    chunk_size, was_training = max(1, _MAX_ONE_HOT_ENTRIES // n_observations), policy.training
    policy.set_training_mode(False)
    try:
        for chunk_start in range(0, n_observations, chunk_size):
            obs: Any = np.arange(chunk_start, min(n_observations, chunk_start + chunk_size))
            if isinstance(space, spaces.Box):
                obs = np.eye(len(obs), n_observations, chunk_start, np.float32)
                obs = normalizer.normalize_obs(obs) if normalizer else obs
            mask_arguments = (
                {}
                if masks is None
                else {"action_masks": masks[chunk_start : chunk_start + len(obs)].copy()}
            )
            probability_chunks.append(
                _compute_probabilities(model, obs, int(action_space.n), mask_arguments)
            )
    finally:
        policy.set_training_mode(was_training)
    probability_table: FloatArray = np.concatenate(probability_chunks)
    return probability_table / probability_table.sum(axis=1, keepdims=True)


def _is_finite(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return bool((space.low == 0).all() and (space.high == 1).all())
    return isinstance(space, spaces.Discrete)


def _get_normalizer(model: BaseAlgorithm) -> Any:
    """Return the VecNormalize applied to one-hot observations, if any. Rejects other vectors."""
    normalizer: Any = model.get_vec_normalize_env()
    if not isinstance(model.observation_space, spaces.Box):
        return None
    # On-policy SB3 models set `_last_original_obs` only when trained with VecNormalize.
    was_normalized = model._last_original_obs is not None and not isinstance(
        model, OffPolicyAlgorithm
    )
    # A Box space does not declare one-hot encoding, so inspect the latest observations.
    last_obs: Any = (
        model._last_original_obs if normalizer and normalizer.norm_obs else model._last_obs
    )
    if (was_normalized and not normalizer) or (
        last_obs is not None and find_one_hot_indices(last_obs) is None
    ):
        raise ValueError(
            "a policy array needs one-hot observations, and this model last saw other vectors; "
            "if it was trained behind VecNormalize, load it with the env from VecNormalize.load"
        )
    if not (normalizer and normalizer.norm_obs):
        return None
    if not _has_training_statistics(model, normalizer):
        raise ValueError(
            f"the model trained for {model.num_timesteps:,} steps, but its VecNormalize has "
            f"statistics of {normalizer.obs_rms.count:,.0f} observations; restore those of the "
            "training with VecNormalize.load, and load the model with that env"
        )
    return normalizer


def _has_training_statistics(model: BaseAlgorithm, normalizer: Any) -> bool:
    """Whether the normalizer's statistics can be those that the model was trained with."""
    # With `normalizer.training` False, the sample count may be below
    # `num_timesteps`, but must be nonzero.
    min_count = model.num_timesteps / 2 if normalizer.training else min(1, model.num_timesteps)
    if normalizer.obs_rms.count >= min_count:
        return True
    original_obs, normalized_obs = model._last_original_obs, model._last_obs
    return (
        isinstance(normalized_obs, np.ndarray)
        and original_obs is not None
        and np.allclose(normalizer.normalize_obs(original_obs), normalized_obs)
    )


def _get_extra_parameters(policy: Any) -> list[str]:
    """Return the parameters of `get_distribution` that follow the observation."""
    if not hasattr(policy, "get_distribution"):
        return []
    return list(inspect.signature(policy.get_distribution).parameters)[1:]


@th.no_grad()
def _compute_probabilities(
    model: Any, obs: Any, n_actions: int, mask_arguments: dict[str, Any]
) -> FloatArray:
    policy, name = model.policy, type(model).__name__
    if missing_arguments := [
        key for key in _get_extra_parameters(policy) if key not in mask_arguments
    ]:
        raise ValueError(
            f"the policy of {name} depends on its {missing_arguments[0]} as well as the "
            "observation, so no array [observation, action] describes it"
        )
    greedy_actions = model.predict(obs, deterministic=True, **mask_arguments)[0]
    if not hasattr(policy, "get_distribution"):
        return np.eye(n_actions)[greedy_actions]  # type: ignore[no-any-return]
    distribution = policy.get_distribution(
        th.as_tensor(obs, device=policy.device), **mask_arguments
    )
    probability_table = np.asarray(distribution.distribution.probs.cpu(), float)
    if (
        probability_table[np.arange(len(obs)), greedy_actions]
        < probability_table.max(axis=1) - 1e-5
    ).any():
        raise ValueError(f"this {name}'s `predict` does not follow its policy's `get_distribution`")
    return probability_table
