"""Selection of the backend for a policy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from minegrid_agents import jit, settings
from minegrid_agents.algorithm.estimator import UpdateOptions
from minegrid_agents.backends.compiled.adapter import CompiledPolicyAdapter
from minegrid_agents.backends.compiled.eligibility import get_training_fallback_reason
from minegrid_agents.backends.inspection import validate_policy_shapes
from minegrid_agents.backends.torch_backend import TorchBackend
from minegrid_agents.policies import MlpPolicy, TabularPolicy
from minegrid_agents.vec_env import get_vec_env_horizon


class TrainingSetup(NamedTuple):
    """The settings and the backend, validated against the policy and each other."""

    options: UpdateOptions
    n_episodes: int  # per batch
    max_episode_length: int
    backend: CompiledPolicyAdapter | TorchBackend


def create_setup(
    attributes: Mapping[str, Any], policy: MlpPolicy, adapter: CompiledPolicyAdapter | None = None
) -> TrainingSetup:
    """Validate a model's `attributes` and prepare a backend, reusing `adapter` if it matches."""
    options = settings.parse_options(attributes, isinstance(policy, TabularPolicy))
    n_episodes = settings.get_batch_episodes(attributes)
    max_length = settings.get_max_episode_length(
        attributes["max_episode_length"],
        policy.observation_space,
        n_episodes,
        get_vec_env_horizon(attributes["env"]),
    )
    if get_backend_fallback_reason(policy, attributes["backend"]):
        return TrainingSetup(options, n_episodes, max_length, TorchBackend(policy))
    if adapter is None or not adapter.matches_policy(policy):
        adapter = CompiledPolicyAdapter(policy)
    adapter.load_from_policy()
    return TrainingSetup(options, n_episodes, max_length, adapter)


def get_backend_fallback_reason(policy: MlpPolicy, requested_backend: str) -> str:
    """Return why the torch backend must run, as a clause, or "" if the compiled one can."""
    validate_policy_shapes(policy)
    if requested_backend == "torch":
        return "backend='torch' was requested"
    if jit.DISABLED and requested_backend == "auto":
        return "NUMBA_DISABLE_JIT is set"
    if (
        fallback_reason := get_training_fallback_reason(policy)
    ) and requested_backend == "compiled":
        raise ValueError(f"backend='compiled' cannot be used, because {fallback_reason}")
    return fallback_reason
