"""Extraction of the MDP from an env, for the solver and the compiled training loop."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import gymnasium as gym
import numpy as np

from gym_minegrid.env import MDPEnv, get_max_episode_steps, iterate_wrappers
from gym_minegrid.mdp.model import MDP, NO_PICKUP, clip_rounding_errors
from gym_minegrid.overrides import find_override, get_qualified_name
from gym_minegrid.validation import validate_float, validate_int

# Classes are identified by qualified name, to avoid importing their packages.
_MONITOR = "stable_baselines3.common.monitor.Monitor"
_TIME_LIMIT = "gymnasium.wrappers.common.TimeLimit"
_FROZEN_LAKE = "gymnasium.envs.toy_text.frozen_lake.FrozenLakeEnv"
_KNOWN_ENVS = {
    get_qualified_name(MDPEnv),
    _FROZEN_LAKE,
    "gymnasium.envs.toy_text.cliffwalking.CliffWalkingEnv",
    "gymnasium.envs.toy_text.taxi.TaxiEnv",
}
# The compiled loop may bypass these wrappers.
_SKIPPABLE_WRAPPERS = {
    _MONITOR,
    _TIME_LIMIT,
    "gymnasium.wrappers.common.OrderEnforcing",
    "gymnasium.wrappers.common.PassiveEnvChecker",
}
# These wrappers do not change the dynamics.
_TRANSPARENT_WRAPPERS = _SKIPPABLE_WRAPPERS | {
    "gymnasium.core.Wrapper",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
    "gymnasium.wrappers.rendering.HumanRendering",
    "gymnasium.wrappers.rendering.RecordVideo",
    "gymnasium.wrappers.rendering.RenderCollection",
}
_ENV_METHODS = {"step", "reset", "_get_action_masks", "__getattribute__", "__setattr__"}
_MDP_METHODS = {"draw_outcome", "draw_starts", "read_outcome"}


class UnsolvableError(ValueError):
    """The env cannot be solved exactly. The message gives the reason."""


@dataclass(frozen=True, eq=False)
class EnvModel:
    """An env's MDP, with the behaviour that the env and its wrappers add to it."""

    env: gym.Env[Any, Any]
    mdp: MDP
    max_episode_steps: int | None
    one_hot: bool = False  # observations are one-hot vectors
    observes_pickups: bool = False  # the observation is `collected * n_states + state`
    # Whether each step calls `np_random.random()` once; if False, it is never called.
    draws_on_step: bool = True
    draws_on_reset: bool = True
    reports_success: bool = False  # whether a step's info contains "is_success"
    is_lossless: bool = True  # the env's tables were read without rounding or correction

    @property
    def state(self) -> int:
        """The env's current state."""
        base_env: Any = self.env.unwrapped
        state = base_env.state if isinstance(base_env, MDPEnv) else base_env.s
        return validate_int("the env's state", state, 0, self.mdp.n_states - 1)

    def set_start_state(self, state: int) -> None:
        """Reset the unwrapped env to `state` without consuming a random number."""
        base_env: Any = self.env.unwrapped
        if isinstance(base_env, MDPEnv):
            base_env.state, base_env.collected = int(state), 0
        else:
            base_env.s, base_env.lastaction = int(state), None

    @cached_property
    def monitors(self) -> tuple[Any, ...]:
        """The Stable-Baselines3 Monitor wrappers, outermost first."""
        return tuple(
            env_layer
            for env_layer in iterate_wrappers(self.env)
            if _find_base(env_layer, {_MONITOR})
        )

    @cached_property
    def rollout_fallback_reason(self) -> str:
        """Why rollouts must call `env.step`, as a clause.

        It is empty only if sampling the MDP with the env's `np_random` is equivalent to stepping,
        apart from the episode statistics of one Monitor outside every TimeLimit.
        """
        base_env, wrappers = self.env.unwrapped, list(iterate_wrappers(self.env))
        wrapper_names = [get_qualified_name(type(wrapper)) for wrapper in wrappers]
        if not _find_base(base_env, _KNOWN_ENVS):
            return f"{type(base_env).__name__}.step may have effects that its tables do not show"
        for wrapper, name in zip(wrappers, wrapper_names, strict=True):
            if name not in _SKIPPABLE_WRAPPERS:
                return f"the wrapper {type(wrapper).__name__} must run at every step"
        if len(self.monitors) > 1:
            return "the env has more than one Monitor"
        for monitor in self.monitors:
            if _TIME_LIMIT in wrapper_names[: wrapper_names.index(_MONITOR)]:
                return "a Monitor is inside a TimeLimit"
            if monitor.info_keywords or monitor.reset_keywords:
                return "the Monitor has info_keywords or reset_keywords"
        if base_env.render_mode == "human":
            return "the env renders every step in a window"
        if base_env._np_random is not None and type(base_env._np_random) is not np.random.Generator:
            return "the env's np_random is not a numpy.random.Generator"
        return "" if self.is_lossless else "the probabilities in the env's tables were rounded"


def read_env(env: gym.Env[Any, Any]) -> EnvModel:
    """Read an env through its wrappers, or raise `UnsolvableError` with the reason.

    :param env: one of this project's envs, or any with toy-text tables: `P`, and either
        `initial_state_distrib` or `isd`
    """
    if not isinstance(env, gym.Env):
        raise TypeError(f"expected one env, as gym.make returns, not a {type(env).__name__}")
    wrappers = list(iterate_wrappers(env))
    base_env = wrappers[-1].env if wrappers else env
    if base_env is not env.unwrapped:
        raise UnsolvableError(f"{type(base_env).__name__} is an adapter around another env")
    get_mdp_masks = base_env._get_action_masks if isinstance(base_env, MDPEnv) else None
    for env_layer in (*wrappers, base_env):
        get_masks = vars(env_layer).get(
            "action_masks", getattr(type(env_layer), "action_masks", None)
        )
        if get_masks not in (None, get_mdp_masks):
            raise UnsolvableError(
                f"{type(env_layer).__name__} has action masks that are not in the env's tables"
            )
    for wrapper in wrappers:
        if find_override(wrapper, _find_base(wrapper, _TRANSPARENT_WRAPPERS), _ENV_METHODS):
            raise UnsolvableError(
                f"the wrapper {type(wrapper).__name__} may change rewards, actions, observations "
                "or termination, which the env's tables do not show; pass the env without it"
            )
    _reject_overrides(base_env)
    expected_spaces = (
        base_env._initial_spaces if isinstance(base_env, MDPEnv) else _get_spaces(base_env)
    )
    if _get_spaces(env) != expected_spaces:
        raise UnsolvableError(f"the spaces of this {type(base_env).__name__} have been replaced")
    if not isinstance(base_env, MDPEnv):
        mdp, is_lossless = _read_toy_text(base_env)
        return EnvModel(env, mdp, get_max_episode_steps(env), is_lossless=is_lossless)
    return EnvModel(
        env,
        mdp := base_env._mdp,
        get_max_episode_steps(env),
        one_hot=base_env._observation_mode == "one-hot",
        observes_pickups=base_env._observation_mode == "state",
        draws_on_step=mdp.has_chance,
        draws_on_reset=len(mdp.starts) > 1,
        reports_success=mdp.has_goal,
    )


def get_declared_gamma(env: gym.Env[Any, Any]) -> float | None:
    """Return the discount that the unwrapped env declares as `metadata["gamma"]`, or None."""
    base_env = env.unwrapped
    gamma = base_env.gamma if isinstance(base_env, MDPEnv) else base_env.metadata.get("gamma")
    return None if gamma is None else validate_float('metadata["gamma"]', gamma, 0, 1)


def _find_base(instance: object, class_names: set[str]) -> Any:
    """Return the first class in the MRO whose qualified name is in `class_names`, or None."""
    matching_bases = (
        cls for cls in type(instance).__mro__ if get_qualified_name(cls) in class_names
    )
    return next(matching_bases, None)


def _get_spaces(env: gym.Env[Any, Any]) -> tuple[Any, Any]:
    return getattr(env, "observation_space", None), getattr(env, "action_space", None)


def _reject_overrides(base_env: Any) -> None:
    # For a third-party env, assume that `P` describes the base-most class that defines `step`.
    step_classes = (
        cls
        for cls in reversed(type(base_env).__mro__)
        if cls is not gym.Env
        and "step" in vars(cls)
        and "step" not in getattr(cls, "__abstractmethods__", ())
    )
    base_class = _find_base(base_env, _KNOWN_ENVS) or next(step_classes, type(base_env))
    override_name = find_override(base_env, base_class, _ENV_METHODS)
    if override_name is None and isinstance(base_env, MDPEnv):
        override_name = find_override(base_env._mdp, MDP, _MDP_METHODS)
    if override_name is not None:
        raise UnsolvableError(
            f"`{override_name}` has been replaced, so this {type(base_env).__name__} replaces "
            f"the step or reset logic of {base_class.__name__} and its tables may not describe "
            "it; to solve the modified problem, pass its arrays to FiniteMDP-v0"
        )


def _read_toy_text(env: Any) -> tuple[MDP, bool]:
    env_name = type(env).__name__
    start_distribution = getattr(env, "initial_state_distrib", getattr(env, "isd", None))
    if start_distribution is None or not hasattr(env, "P"):
        raise UnsolvableError(f"{env_name} has no tables `P` and `initial_state_distrib` to solve")
    spaces = _get_spaces(env)
    if not all(isinstance(space, gym.spaces.Discrete) and space.start == 0 for space in spaces):
        raise UnsolvableError(f"{env_name} needs Discrete observations and actions that start at 0")
    if getattr(env, "fickle_passenger", False):
        raise UnsolvableError(f"`P` of {env_name} does not model fickle_passenger=True")
    n_states, n_actions = (int(space.n) for space in spaces)
    # Read FrozenLake's `goals` from `desc`, not from the rewards: a goal can be
    # unreachable or penalised.
    goals = tuple(np.flatnonzero(env.desc == b"G")) if _find_base(env, {_FROZEN_LAKE}) else None
    try:
        # P is mutable, so its contents are the cache key.
        transition_table = env.P
        outcomes = tuple(
            tuple(map(tuple, transition_table[state][action]))
            for state in range(n_states)
            for action in range(n_actions)
        )
        if np.shape(start_distribution) != (n_states,):
            raise ValueError("initial_state_distrib must give each state a probability")
        start_bytes = np.asarray(start_distribution, float).tobytes()
        return _build_toy_text_mdp(outcomes, start_bytes, goals, get_declared_gamma(env))
    except (LookupError, TypeError) as error:
        raise UnsolvableError(
            f"the tables of {env_name} are not valid: each P[state][action] must list "
            "(probability, next state, reward, terminated). For arrays of probabilities, "
            "use FiniteMDP-v0"
        ) from error
    except ValueError as error:
        raise UnsolvableError(f"the tables of {env_name} are not valid: {error}") from error


@lru_cache(maxsize=4)
def _build_toy_text_mdp(
    outcomes: tuple[tuple[tuple[Any, ...], ...], ...],
    start_bytes: bytes,
    goals: tuple[int, ...] | None,
    gamma: float | None,
) -> tuple[MDP, bool]:
    start_distribution = clip_rounding_errors(np.frombuffer(start_bytes))
    n_states = len(start_distribution)
    outcome_rows = np.array(
        [(pair, *row) for pair, pair_outcomes in enumerate(outcomes) for row in pair_outcomes],
        float,
    )
    if outcome_rows.shape[1:] != (5,):
        raise TypeError("an outcome must have four fields")
    pair, probability, next_state, reward, terminal_flags = outcome_rows[
        clip_rounding_errors(outcome_rows[:, 1]) != 0
    ].T
    terminated, is_valid_state = terminal_flags != 0, np.isin(next_state, np.arange(n_states))
    if not (is_valid_state | terminated).all():
        raise ValueError("P leads to a state outside the observation space")
    has_max_reward = reward == reward[terminated].max(initial=-np.inf)
    mdp = MDP(
        n_actions=len(outcomes) // n_states,
        n_observations=n_states,
        gamma=1.0 if gamma is None else gamma,
        observation=np.arange(n_states),
        starts=np.flatnonzero(start_distribution),
        start_probability=start_distribution[start_distribution != 0],
        first_outcome=pair.searchsorted(np.arange(len(outcomes) + 1)),
        probability=probability,
        next_state=np.where(is_valid_state, next_state, 0).astype(np.intp),
        reward=reward,
        terminated=terminated,
        success=terminated & (has_max_reward if goals is None else np.isin(next_state, goals)),
        has_goal=bool(terminated.any()),
        pickup=np.full(n_states, NO_PICKUP),
    )
    return mdp, bool(
        is_valid_state.all()
        and np.array_equal(mdp.probability, outcome_rows[outcome_rows[:, 1] != 0, 1])
        and np.array_equal(mdp.start_probability, start_distribution[mdp.starts])
    )
