"""The MDP type that the envs, the solver and the compiled training loop all read."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gym_minegrid.validation import validate_float

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

NO_PICKUP = -1
DEFAULT_TRUNCATION = 200  # training horizon for an MDP without `max_episode_steps`
MAX_REWARD = 1e12  # sums and squares of returns do not overflow float32
SUM_TOLERANCE = 1e-5  # allows for the rounding error of float32 probabilities
_NORMALIZATION_TOLERANCE = 1e-12
_OUTCOME_FIELDS = "probability", "next_state", "reward", "terminated", "success"
_DTYPES: dict[Any, Any] = {Floats: np.float64, Indices: np.intp, Mask: np.bool_}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MDP:
    """An immutable finite Markov decision process, stored as a list of outcomes.

    Each built-in env has one, as `env.unwrapped.mdp`. To make your own, pass arrays to
    `FiniteMDP-v0`.

    A *pair* is the index `state * n_actions + action`, and its outcomes are contiguous. Given a
    uniform sample u, a step takes the pair's first outcome whose `threshold` exceeds u, and an
    episode begins at the first start whose `start_threshold` exceeds u. Each last threshold is 1.

    Pickups are optional: the first time in an episode that a state with a pickup is entered,
    `pickup_reward` replaces the outcome's reward.

    :param n_actions: the number of actions in every state
    :param n_observations: the size of the observation space
    :param gamma: the discount
    :param observation: [state], the observation index
    :param starts: [start], the initial states
    :param start_probability: [start], the probability of each
    :param first_outcome: [pair + 1], the offset of each pair's outcomes
    :param probability: [outcome], the probability given the pair
    :param next_state: [outcome], the successor state
    :param reward: [outcome], the reward
    :param terminated: [outcome], whether it terminates the episode
    :param success: [outcome], whether it reaches the goal
    :param has_goal: whether `success` is defined
    :param pickup: [state], the index of the state's pickup, or -1 for none
    :param pickup_reward: the reward for a pickup
    :param action_masks: [state, action], True where the action is feasible; None for no masks. An
        infeasible action has the outcomes of its state's first feasible action
    :ivar n_states: the length of `observation`
    :ivar n_pickups: the number of states with a pickup
    """

    n_actions: int
    n_observations: int
    gamma: float
    observation: Indices
    starts: Indices
    start_probability: Floats
    first_outcome: Indices
    probability: Floats
    next_state: Indices
    reward: Floats
    terminated: Mask
    success: Mask
    has_goal: bool
    pickup: Indices
    pickup_reward: float = 0.0
    action_masks: Mask | None = None
    n_states: int = field(init=False)
    n_pickups: int = field(init=False)

    def __post_init__(self) -> None:
        attributes = vars(self)  # bypasses the frozen dataclass's __setattr__
        for field_spec in fields(self):
            if field_spec.type in _DTYPES:
                attributes[field_spec.name] = _copy_array(
                    field_spec.name, attributes[field_spec.name], field_spec.type
                )
            elif field_spec.init and isinstance(field_spec.type, type):
                attributes[field_spec.name] = field_spec.type(attributes[field_spec.name])
        validate_float("gamma", self.gamma, 0, 1)
        validate_float("pickup_reward", self.pickup_reward, -MAX_REWARD, MAX_REWARD)
        attributes["n_states"] = len(self.observation)
        attributes["n_pickups"] = int(np.count_nonzero(self.pickup != NO_PICKUP))
        if self.action_masks is not None:
            masks = _copy_array("action_masks", np.ravel(self.action_masks), Mask)
            attributes["action_masks"] = masks.reshape(self.n_states, self.n_actions)
        self._validate_sizes()
        if self.action_masks is not None:
            self._copy_feasible_outcomes(self.action_masks)
        self._validate_ranges()
        self._validate_observation_masks()
        attributes["probability"] = _normalize_groups(
            self.probability, self.first_outcome, self._format_pair
        )
        attributes["start_probability"] = _normalize_groups(
            self.start_probability, np.array([0, len(self.starts)]), lambda _: "the starts"
        )

    def __repr__(self) -> str:
        return f"MDP({self.n_states:,} states, {self.n_actions:,} actions, gamma={self.gamma:g})"

    def __deepcopy__(self, memo: dict[int, Any]) -> MDP:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = {
            field_spec.name: getattr(self, field_spec.name)
            for field_spec in fields(self)
            if field_spec.init
        }
        return partial(MDP, **arguments), ()

    @property
    def has_chance(self) -> bool:
        """Whether any pair has several outcomes. If none has, pair and outcome indices agree."""
        return len(self.probability) > self.n_states * self.n_actions

    @cached_property
    def shows_state(self) -> bool:
        """Whether each state's observation equals its index."""
        is_increasing = self.observation[1:] > self.observation[:-1]
        return self.n_observations == self.n_states and bool(is_increasing.all())

    @cached_property
    def threshold(self) -> Floats:
        """[outcome]: the cumulative probability within its pair."""
        return _accumulate_groups(self.probability, self.first_outcome)

    @cached_property
    def start_threshold(self) -> Floats:
        """[start]: the cumulative start probability."""
        return _accumulate_groups(self.start_probability, np.array([0, len(self.starts)]))

    @cached_property
    def observation_masks(self) -> Mask | None:
        """[observation, action]: `action_masks` by observation; all True for an unused one."""
        if self.action_masks is None or self.shows_state:
            return self.action_masks
        masks = np.ones((self.n_observations, self.n_actions), np.bool_)
        masks[self.observation] = self.action_masks
        return freeze_array(masks).reshape(masks.shape)

    @cached_property
    def pickup_states(self) -> Indices:
        """[pickup]: the state that has it."""
        states = np.flatnonzero(self.pickup != NO_PICKUP)
        return freeze_array(states[self.pickup[states].argsort()])

    def draw_outcome(self, pair: int, u: float) -> int:
        """Sample one of a pair's outcomes.

        :param pair: `state * n_actions + action`
        :param u: a uniform sample from [0, 1)
        :return: the outcome's index
        """
        offsets, threshold = self._sampling_views
        return bisect_right(threshold, u, offsets[pair], offsets[pair + 1] - 1)

    def read_outcome(self, outcome: int) -> tuple[int, float, bool, bool, int]:
        """Look up one outcome, as Python scalars.

        :param outcome: its index
        :return: its next state, reward, terminated and success, and the next state's pickup
        """
        next_states, reward, terminated, success, pickup = self._outcome_views
        state = next_states[outcome]
        return state, reward[outcome], terminated[outcome], success[outcome], pickup[state]

    def draw_outcomes(self, pairs: Indices, u: Floats) -> Indices:
        """Vectorised `draw_outcome`.

        :param pairs: [sample], each `state * n_actions + action`
        :param u: [sample], uniform in [0, 1)
        :return: [sample], the outcome indices
        """
        max_count, shared_thresholds = self._sampling_plan
        if shared_thresholds is not None:
            offsets = np.zeros(len(u), np.uint8)
            for threshold in shared_thresholds:
                offsets += (u >= threshold).view(np.uint8)
            return pairs * max_count + offsets
        low, high = self.first_outcome.take(pairs), self.first_outcome.take(pairs + 1) - 1
        for bit in reversed(range(int(max_count - 1).bit_length())):  # binary search
            midpoint = np.minimum(low + ((1 << bit) - 1), high)
            low += (self.threshold.take(midpoint) <= u) << bit
        return low

    def draw_starts(self, u: Floats | float) -> Any:
        """Sample initial states.

        :param u: a uniform sample from [0, 1), or an array of them
        :return: a state for each sample
        """
        return self.starts[self.start_threshold.searchsorted(u, "right")]

    def with_pickups(self) -> tuple[Indices, Floats, Indices, Floats, Mask, Mask]:
        """Expand the state space to include the set of collected pickups.

        An expanded state is `collected * n_states + state`, with one bit of `collected` per pickup.

        :return: `first_outcome`, `probability`, `next_state`, `reward`, `terminated` and `success`,
            over expanded states
        """
        offsets, next_state, reward = self.first_outcome, self.next_state, self.reward
        if not self.n_pickups:
            return offsets, self.probability, next_state, reward, self.terminated, self.success
        collected_bits = np.arange(1 << self.n_pickups)[:, None]
        pickup_bit = np.where(self.pickup == NO_PICKUP, 0, 1 << self.pickup.clip(0))[next_state]
        return (
            np.append(0, offsets[1:] + collected_bits * offsets[-1]),
            np.tile(self.probability, len(collected_bits)),
            ((collected_bits | pickup_bit) * self.n_states + next_state).ravel(),
            np.where(pickup_bit & ~collected_bits, self.pickup_reward, reward).ravel(),
            np.tile(self.terminated, len(collected_bits)),
            np.tile(self.success, len(collected_bits)),
        )

    # Scalar indexing is several times faster on a memoryview than on a NumPy array.
    @cached_property
    def _sampling_views(self) -> tuple[Any, Any]:
        return self.first_outcome.data, self.threshold.data

    @cached_property
    def _outcome_views(self) -> list[Any]:
        tables = self.next_state, self.reward, self.terminated, self.success, self.pickup
        return [table.data for table in tables]

    @cached_property
    def _sampling_plan(self) -> tuple[Indices, list[Floats] | None]:
        """The largest outcome count of a pair, and the thresholds if all pairs share a few."""
        max_count = np.diff(self.first_outcome).max()
        if max_count <= 8 and max_count * self.n_states * self.n_actions == len(self.threshold):
            threshold_rows = self.threshold.reshape(-1, max_count)
            if (
                threshold_rows == threshold_rows[0]
            ).all():  # NumPy broadcasts a 0-d array faster than a scalar
                return np.array(max_count), [
                    np.array(threshold) for threshold in threshold_rows[0, :-1]
                ]
        return max_count, None

    def _format_pair(self, pair: int) -> str:
        state, action = divmod(pair, self.n_actions)
        if self.action_masks is not None and not self.action_masks[state, action]:
            action = int(self.action_masks[state].argmax())  # the first feasible action
        return f"state {state}, action {action}"

    def _copy_feasible_outcomes(self, masks: Mask) -> None:
        """Give each infeasible action the outcomes of its state's first feasible action."""
        if not (has_action := masks.any(axis=1)).all():
            raise ValueError(
                f"state {has_action.argmin()} has no feasible action; allow one, or list the state "
                "in `terminal`"
            )
        pair_indices = np.arange(masks.size).reshape(masks.shape)
        source_pairs = np.where(
            masks, pair_indices, pair_indices[:, :1] + masks.argmax(axis=1, keepdims=True)
        ).ravel()
        outcome_counts = np.diff(self.first_outcome)[source_pairs]
        offsets = np.append(0, outcome_counts.cumsum())
        indices = (self.first_outcome[source_pairs] - offsets[:-1]).repeat(outcome_counts)
        indices += np.arange(len(indices))
        vars(self)["first_outcome"] = freeze_array(offsets)
        for name in _OUTCOME_FIELDS:
            vars(self)[name] = freeze_array(getattr(self, name).take(indices))

    def _validate_observation_masks(self) -> None:
        masks = self.observation_masks
        if (
            masks is not None
            and (mismatch_mask := masks[self.observation] != self.action_masks).any()
        ):
            state, action = divmod(mismatch_mask.argmax(), self.n_actions)
            raise ValueError(
                f"states with observation {self.observation[state]} must have equal action_masks, "
                f"but state {state} differs from another at action {action}"
            )

    def _validate_sizes(self) -> None:
        if not (self.n_states and self.n_actions > 0 and len(self.starts)):
            raise ValueError("an MDP needs at least one state, one action and one start")
        n_outcomes, offsets = len(self.probability), self.first_outcome
        expected_sizes = dict.fromkeys(_OUTCOME_FIELDS, n_outcomes)
        expected_sizes |= {
            "first_outcome": self.n_states * self.n_actions + 1,
            "pickup": self.n_states,
        }
        for name, expected_size in (
            expected_sizes | {"start_probability": len(self.starts)}
        ).items():
            if len(getattr(self, name)) != expected_size:
                raise ValueError(
                    f"{name} needs {expected_size:,} entries, not {len(getattr(self, name)):,}"
                )
        if offsets[0] != 0 or offsets[-1] != n_outcomes:
            raise ValueError(f"first_outcome must run from 0 to {n_outcomes:,}")
        is_empty = offsets[1:] <= offsets[:-1]
        if self.action_masks is not None:
            is_empty &= self.action_masks.ravel() | (offsets[1:] != offsets[:-1])
        if is_empty.any():
            state, action = divmod(is_empty.argmax(), self.n_actions)
            raise ValueError(
                f"the probabilities of state {state}, action {action} must sum to 1, not 0. If the "
                f"action is infeasible, set action_masks[{state}, {action}] to False"
            )

    def _validate_ranges(self) -> None:
        def format_outcome(index: int) -> str:
            return self._format_pair(int(self.first_outcome.searchsorted(index, "right")) - 1)

        max_probability, get_start = 1 + SUM_TOLERANCE, self.starts.item
        for values, low, high, label, format_index in (
            (self.probability, 0, max_probability, "a probability of", format_outcome),
            (self.reward, -MAX_REWARD, MAX_REWARD, "a reward of", format_outcome),
            (self.next_state, 0, self.n_states - 1, "a next state of", format_outcome),
            (self.observation, 0, self.n_observations - 1, "the observation of state", str),
            (self.starts, 0, self.n_states - 1, "the state of start", str),
            (self.start_probability, 0, max_probability, "the probability of state", get_start),
        ):
            if not low <= values.min() <= values.max() <= high:
                index = int(((values >= low) & (values <= high)).argmin())
                value = values[index]
                reason = f"outside {low:g} to {high:.5g}" if np.isfinite(value) else "not finite"
                raise ValueError(f"{label} {format_index(index)} is {value}, which is {reason}")
        if not np.array_equal(self.pickup[self.pickup_states], np.arange(self.n_pickups)):
            raise ValueError("pickups must be numbered 0, 1, 2 and so on, each in one state")


def freeze_array(array: NDArray[Any]) -> NDArray[Any]:
    """Make the array read-only and return a flat view, which `MDP` takes without a copy."""
    for base_or_view in (array.base, array):
        if isinstance(base_or_view, np.ndarray):
            base_or_view.flags.writeable = False
    return array.reshape(-1)


def clip_rounding_errors(probabilities: Floats) -> Floats:
    """Replace slightly negative values, such as the result of `1 - 0.9 - 0.1`, with 0."""
    return np.where((probabilities < 0) & (probabilities > -SUM_TOLERANCE / 10), 0, probabilities)


def _copy_array(name: str, value: Any, annotation: Any) -> NDArray[Any]:
    array, dtype = np.asarray(value), _DTYPES[annotation]
    if array.ndim != 1 or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ValueError(f"{name} must be a flat array of {np.dtype(dtype)}, not {value!r:.60}")
    is_frozen = isinstance(array.base, np.ndarray) and not array.base.flags.writeable
    return freeze_array(array.astype(dtype, order="C", copy=not is_frozen))


def _normalize_groups(
    probabilities: Floats, offsets: Indices, format_group: Callable[[int], str]
) -> Floats:
    """Rescale each group to sum to 1, or raise ValueError if it is not within SUM_TOLERANCE."""
    group_size = int(offsets[1])
    if group_size * (len(offsets) - 1) == offsets[-1] and np.diff(offsets).max() == group_size:
        group_sums = probabilities.reshape(-1, group_size) @ np.ones(
            group_size
        )  # faster than reduceat
    else:
        group_sums = np.add.reduceat(probabilities, offsets[:-1])
    max_sum_error = max(group_sums.max() - 1, 1 - group_sums.min())
    if max_sum_error > SUM_TOLERANCE:
        group_index = int((abs(group_sums - 1) > SUM_TOLERANCE).argmax())
        raise ValueError(
            f"the probabilities of {format_group(group_index)} must sum to 1, "
            f"not {group_sums[group_index]:.6g}"
        )
    if max_sum_error > _NORMALIZATION_TOLERANCE:
        return freeze_array(probabilities / group_sums.repeat(np.diff(offsets)))
    return probabilities


def _accumulate_groups(probabilities: Floats, offsets: Indices) -> Floats:
    """Compute a cumulative sum for each group, since one global sum would lose precision."""
    group_sizes, cumulative_sums = np.diff(offsets), np.empty_like(probabilities)
    if (group_size := group_sizes.max()) == group_sizes.min():
        # Groups of equal size are reshaped without a copy.
        probabilities.reshape(-1, group_size).cumsum(
            axis=1, out=cumulative_sums.reshape(-1, group_size)
        )
    else:
        for group_size in np.flatnonzero(np.bincount(group_sizes)):
            indices = offsets[:-1][group_sizes == group_size, None] + np.arange(group_size)
            cumulative_sums[indices] = probabilities[indices].cumsum(axis=1)
    cumulative_sums[offsets[1:] - 1] = 1
    return freeze_array(cumulative_sums)
