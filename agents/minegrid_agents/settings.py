"""REINFORCE's presets, and the validation of its parameters."""

import math
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_minegrid.validation import validate_bool, validate_choice, validate_float, validate_int
from minegrid_agents.algorithm.estimator import UpdateOptions

SUPPORTED_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)
BASELINES = ("none", "critic", "time-critic", "leave-one-out")
RETURNS = ("reward-to-go", "episode")
BONUSES = ("entropy", "log-barrier")
ENT_SCHEDULES = ("visits", "anneal", "constant")
BACKENDS = ("auto", "torch", "compiled")

MAX_EPISODES_PER_UPDATE = 1_000_000
MAX_EPOCHS = 1_000
MAX_SEED = 2**32 - 1
MAX_STEPS = 10**15
UNBOUNDED_COUNT = 1 << 62  # sentinel for an unlimited step or update count
DEFAULT_MAX_EPISODE_LENGTH = 100_000
MAX_BATCH_BYTES = 4 << 30

#: Settings to pass to REINFORCE, by name: "textbook", "explore", "actor-critic" and "clipped".
PRESETS: dict[str, dict[str, Any]] = {
    # REINFORCE (Williams, 1992): the loss is -Σ G_t log π, with one episode per update.
    "textbook": {
        "episodes_per_update": 1,
        "baseline": "none",
        "ent_coef": 0.0,
        "scale_advantages": False,
        "novelty_coef": 0.0,
        "learning_rate_decay": 0.0,
        "embedding_scale": 0.0,
        "ent_schedule": "anneal",
    },
    # Anneals `ent_coef` from 0.3 over 80% of the timesteps, which increases
    # exploration and lowers early returns.
    "explore": {"ent_schedule": "anneal", "ent_coef": 0.3},
    # Bootstraps from the critic, which reduces the variance of the returns.
    "actor-critic": {
        "gae_lambda": 0.65,
        "baseline": "critic",
        "equal_states": True,
        "learning_rate": 0.003,
        "ent_coef": 2.5,
        "novelty_coef": 0.3,
    },
    # PPO's clipped objective on complete episodes, with several gradient steps per batch.
    "clipped": {
        "gae_lambda": 0.92,
        "epochs": 8,
        "clip_range": 0.2,
        "equal_states": True,
        "episodes_per_update": 2,
        "learning_rate": 0.003,
        "max_grad_norm": 0.5,
    },
}


# Maps each unsupported parameter of SB3's PPO and A2C to the hint in its error message.
_SB3_EQUIVALENTS = {
    "n_steps": "batches are complete episodes, so set episodes_per_update",
    "batch_size": "there are no minibatches; episodes_per_update sets the size of a batch",
    "n_epochs": "use epochs",
    "vf_coef": "the critic has its own step size: critic_rate for Discrete observations, "
    "and otherwise learning_rate",
    "clip_range_vf": "the value loss is never clipped; clip_range clips the policy's ratio",
    "normalize_advantage": "use scale_advantages",
    "target_kl": "there is no early stop; limit an update with epochs and clip_range",
    **dict.fromkeys(
        ("use_rms_prop", "rms_prop_eps"),
        "set optimizer_class and optimizer_kwargs in policy_kwargs",
    ),
    **dict.fromkeys(("use_sde", "sde_sample_freq"), "gSDE is not supported; ent_coef explores"),
    **dict.fromkeys(
        ("rollout_buffer_class", "rollout_buffer_kwargs"),
        "there is no rollout buffer; override collect or compute_advantages",
    ),
}


def reject_sb3_arguments[**P](init: Callable[P, None]) -> Callable[P, None]:
    """Decorate a constructor to raise a TypeError that names the equivalent of a PPO argument."""

    @wraps(init)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        if hints := [
            f"{name}: {hint}" for name, hint in _SB3_EQUIVALENTS.items() if name in kwargs
        ]:
            raise TypeError(
                "REINFORCE does not take these PPO or A2C arguments:\n" + "\n".join(hints)
            )
        init(*args, **kwargs)

    return wrapper


def parse_options(attributes: Mapping[str, Any], tabular: bool) -> UpdateOptions:
    """Validate a model's `attributes`, and return those that the update uses."""

    def parse_limit(name: str) -> float:
        return (
            math.inf if attributes[name] is None else validate_float(name, attributes[name], 1e-12)
        )

    validate_int(
        "episodes_per_update", attributes["episodes_per_update"], 1, MAX_EPISODES_PER_UPDATE
    )
    ent_schedule = validate_choice("ent_schedule", attributes["ent_schedule"], ENT_SCHEDULES)
    validate_float("embedding_scale", attributes["embedding_scale"], 0)
    learning_rate_decay = validate_float(
        "learning_rate_decay", attributes["learning_rate_decay"], 0
    )
    validate_choice("backend", attributes["backend"], BACKENDS)
    baseline = validate_choice("baseline", attributes["baseline"], BASELINES)
    options = UpdateOptions(
        gamma=validate_float("gamma", attributes["gamma"], 0, 1),
        gae_lambda=validate_float("gae_lambda", attributes["gae_lambda"], 0, 1),
        reward_to_go=validate_choice("returns", attributes["returns"], RETURNS) == "reward-to-go",
        discount_gradient=validate_bool("discount_gradient", attributes["discount_gradient"]),
        leave_one_out=baseline == "leave-one-out",
        critic=baseline in ("critic", "time-critic"),
        time_critic=baseline == "time-critic",
        critic_rate=validate_float("critic_rate", attributes["critic_rate"], 0, 1),
        scale_advantages=validate_bool("scale_advantages", attributes["scale_advantages"]),
        equal_states=validate_bool("equal_states", attributes["equal_states"]),
        epochs=validate_int("epochs", attributes["epochs"], 1, MAX_EPOCHS),
        clip_range=parse_limit("clip_range"),
        natural_gradient=validate_bool("natural_gradient", attributes["natural_gradient"]),
        log_barrier=validate_choice("bonus", attributes["bonus"], BONUSES) == "log-barrier",
        # A callable `ent_coef` or `learning_rate` disables the corresponding built-in decay.
        visit_decay=ent_schedule == "visits" and not callable(attributes["ent_coef"]),
        anneals=ent_schedule == "anneal" and not callable(attributes["ent_coef"]),
        novelty_coef=validate_float("novelty_coef", attributes["novelty_coef"], 0),
        learning_rate_decay=0.0 if callable(attributes["learning_rate"]) else learning_rate_decay,
        max_grad_norm=parse_limit("max_grad_norm"),
    )
    if options.leave_one_out and get_batch_episodes(attributes) < 2:
        raise ValueError("baseline='leave-one-out' needs episodes_per_update of at least 2")
    if options.gae_lambda < 1 and not (options.critic and options.reward_to_go):
        raise ValueError(
            "gae_lambda below 1 needs a critic as the baseline, and returns='reward-to-go'"
        )
    if options.natural_gradient and not tabular:
        raise ValueError("natural_gradient needs TabularPolicy")
    return options


def get_batch_episodes(attributes: Mapping[str, Any]) -> int:
    """Return the episodes per batch, N, which is at least the number of envs."""
    return int(max(attributes["episodes_per_update"], attributes["n_envs"]))


def evaluate_schedule(name: str, setting: Any, progress_remaining: float) -> float:
    """Return the current value of a constant or a schedule."""
    if not callable(setting):
        return validate_float(name, setting, 0)
    value = setting(progress_remaining)
    is_scalar_array = getattr(value, "ndim", None) == 0  # NumPy's or torch's
    return validate_float(
        f"the value of the {name} schedule", value.item() if is_scalar_array else value, 0
    )


def validate_space(space: spaces.Space[Any], is_action: bool) -> None:
    """Raise ValueError for a space that SB3's policies reject or would misinterpret."""
    for subspace in _get_subspaces(space):
        if not isinstance(subspace, SUPPORTED_SPACES):
            raise ValueError(f"SB3 does not support {space}; wrap the env in FlattenObservation")
        if isinstance(subspace, spaces.Discrete | spaces.MultiDiscrete) and subspace.start.any():
            raise ValueError(
                f"SB3 requires discrete spaces with start=0, but the env has {subspace}"
            )
        is_binary_action = is_action and isinstance(subspace, spaces.MultiBinary)
        if (isinstance(subspace, spaces.MultiDiscrete) and subspace.nvec.ndim != 1) or (
            is_binary_action and not isinstance(getattr(subspace, "n", 0), int)
        ):
            wrapper = "TransformAction" if is_action else "TransformObservation"
            raise ValueError(
                f"SB3 needs a flat space such as MultiDiscrete([2, 3]) or MultiBinary(4), but the "
                f"env has {subspace}; flatten it with gymnasium.wrappers.{wrapper}"
            )


def get_max_episode_length(
    max_length: int | None, space: spaces.Space[Any], n_episodes: int, max_episode_steps: int = 0
) -> int:
    """Return `max_length`, or a default that allows `max_episode_steps` within MAX_BATCH_BYTES."""
    if max_length is not None:
        return validate_int("max_episode_length", max_length, 1)
    observation_size = sum(
        math.prod(subspace.shape) * np.dtype(subspace.dtype).itemsize
        for subspace in _get_subspaces(space)
    )
    return int(
        min(
            max(DEFAULT_MAX_EPISODE_LENGTH, max_episode_steps),
            max(1_000, MAX_BATCH_BYTES // (observation_size * n_episodes)),
        )
    )


def _get_subspaces(space: spaces.Space[Any]) -> list[Any]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]
