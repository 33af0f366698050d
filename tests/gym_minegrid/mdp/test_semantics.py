"""Action masks, state rewards, terminal states and the horizon, against published values."""

import copy
import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from scipy import sparse

from gym_minegrid import exact, load_mdp
from gym_minegrid.env_model import UnsolvableError, read_env
from gym_minegrid.env_resolver import resolve_env

# The two-state example of QuantEcon's DiscreteDP, from Puterman (2005), section 3.1.
PUTERMAN_ARRAYS = {
    "transitions": [[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]],
    "rewards": [[5, 10], [-1, -np.inf]],
    "gamma": 0.95,
}


def make_env(**arrays):
    return gym.make("FiniteMDP-v0", **arrays)


def iterate_values(env, gamma):
    """Run value iteration on the env's toy-text table."""
    transition_table = env.unwrapped.P
    rows = [
        (s, a, *outcome)
        for s in transition_table
        for a in transition_table[s]
        for outcome in transition_table[s][a]
    ]
    states, actions, probability, next_states, reward, terminated = map(
        np.array, zip(*rows, strict=True)
    )
    values = np.zeros(len(transition_table))
    for _ in range(20_000):
        action_values = np.zeros((len(transition_table), len(transition_table[0])))
        targets = reward + gamma * ~terminated * values[next_states]
        np.add.at(action_values, (states, actions), probability * targets)
        previous_values, values = values, action_values.max(axis=1)
        if abs(values - previous_values).max() < 1e-11:
            return values
    raise AssertionError("value iteration did not converge")


def make_masked_arrays(seed):
    rng = np.random.default_rng(seed)
    masks = rng.random((6, 4)) < 0.5
    masks[np.arange(6), rng.integers(4, size=6)] = True
    transitions = rng.dirichlet(np.ones(6), (6, 4)) * masks[..., None]
    return transitions, rng.normal(size=(6, 4)), masks


def make_grid_4x3():
    """Return the transitions and state rewards of Russell and Norvig's 4×3 world."""
    cells = [(x, y) for y in range(3) for x in range(4) if (x, y) != (1, 1)]
    directions, transitions = [(0, 1), (1, 0), (0, -1), (-1, 0)], np.zeros((11, 4, 11))
    for state, action in np.ndindex(11, 4):
        for rotation, probability in (0, 0.8), (1, 0.1), (3, 0.1):
            target_cell = tuple(np.add(cells[state], directions[(action + rotation) % 4]))
            transitions[
                state, action, cells.index(target_cell) if target_cell in cells else state
            ] += probability
    rewards = np.full(11, -0.04)
    rewards[[6, 10]] = -1, 1
    return transitions, rewards


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": None}])
def test_forest_has_no_default_horizon(options):
    wait_transitions = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    forest_arrays = {"transitions": np.transpose([wait_transitions, [[1, 0, 0]] * 3], (1, 0, 2))}
    env = make_env(**forest_arrays, rewards=[[0, 0], [0, 1], [4, 2]], **options)
    assert exact.solve(env).value == pytest.approx(317.552, abs=1e-3)
    assert exact.solve(env, 0.9).values == pytest.approx([26.244, 29.484, 33.484])  # pymdptoolbox
    envs = gym.make_vec("FiniteMDP-v0", 1, **forest_arrays, rewards=[0, 0, 0], **options)
    envs.reset(seed=0)
    assert not any(envs.step([0])[3].any() for _ in range(201))


def test_negative_infinite_reward_masks_the_action():
    env = make_env(**PUTERMAN_ARRAYS)
    assert env.unwrapped.mdp.action_masks.tolist() == [[True, True], [True, False]]
    assert exact.solve(env).values == pytest.approx([-8.57142857, -20])


@pytest.mark.parametrize("seed", range(5))
def test_mask_formats_match_value_iteration(seed, tmp_path):
    transitions, rewards, masks = make_masked_arrays(seed)
    masked_rewards, values = np.where(masks, rewards, -np.inf), np.zeros(6)
    for _ in range(200):
        values = (masked_rewards + 0.8 * transitions @ values).max(axis=1)
    by_transition = masked_rewards[..., None].repeat(6, axis=2)
    coords = np.indices(transitions.shape).reshape(3, -1)
    np.savez(tmp_path / "mdp.npz", transitions=transitions, rewards=rewards, action_masks=masks)
    for arrays in (
        load_mdp(tmp_path / "mdp.npz"),
        {"transitions": sparse.csr_array(transitions.reshape(24, 6)), "rewards": masked_rewards},
        {"transitions": transitions, "rewards": by_transition},
        {"transitions": transitions.ravel(), "rewards": by_transition.ravel(), "coords": coords},
    ):
        env = make_env(**arrays, gamma=0.8)
        assert np.array_equal(env.unwrapped.mdp.action_masks, masks)
        assert iterate_values(env, 0.8) == pytest.approx(values)
        assert exact.solve(env).values == pytest.approx(values)


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array])
def test_reward_of_an_impossible_transition_does_not_mask_the_action(convert):
    transitions = np.eye(2)[[[0, 1], [1, 0]]]
    rewards = np.where(transitions, 1, -np.inf)
    assert (
        make_env(transitions=transitions, rewards=convert(rewards)).unwrapped.mdp.action_masks
        is None
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_infeasible_action_executes_first_feasible_action(clone):
    transitions, rewards, masks = make_masked_arrays(0)
    env = make_env(transitions=transitions, rewards=rewards, action_masks=masks)
    other_env = clone(env)
    assert read_env(other_env).rollout_fallback_reason == ""
    state, _ = env.reset(seed=0)
    other_env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=100):
        mask = other_env.action_masks()
        assert np.array_equal(mask, masks[state])
        state, *_ = step_result = env.step(action if mask[action] else mask.argmax())
        assert other_env.step(action) == step_result
        mask[:] = False  # mutating the caller's `mask` must not affect the env


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_env_masks_follow_observations(mode):
    transitions, rewards, masks = make_masked_arrays(1)
    arrays = {"transitions": transitions, "rewards": rewards, "action_masks": masks}
    envs = gym.make_vec("FiniteMDP-v0", 5, autoreset_mode=mode, max_episode_steps=3, **arrays)
    with pytest.raises(gym.error.ResetNeeded):
        envs.action_masks()
    observations, _ = envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(4, size=(20, 5)):
        assert np.array_equal(envs.action_masks(), masks[observations])
        observations, *_ = envs.step(actions)


def test_only_masked_envs_have_action_masks():
    assert not hasattr(gym.make("Corridor7-v0").unwrapped, "action_masks")
    assert not hasattr(gym.make_vec("Corridor7-v0", 2), "action_masks")
    env = make_env(**PUTERMAN_ARRAYS)
    env.action_masks = lambda: [True, False]
    with pytest.raises(UnsolvableError, match="action masks"):
        read_env(env)


def test_aliased_terminal_state_adopts_the_shared_mask():
    masks = [[False, True], [False, False]]
    transitions = [[[0, 0], [0, 1]], [[0, 0], [0, 0]]]
    arrays = {"transitions": transitions, "rewards": np.zeros((2, 2)), "terminal": [1]}
    mdp = make_env(**arrays, action_masks=masks, observations=[0, 0]).unwrapped.mdp
    assert mdp.observation_masks.tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_masks": [[True, True], [False, True]]}, "state 1 has no feasible action"),
        ({"action_masks": [True, False]}, r"action_masks must .* \(2, 2\)"),
        ({"action_masks": [[0, 1], [2, 1]]}, "action_masks must be True or False"),
        ({"observations": [0, 0]}, "observation 0 must have equal action_masks"),
        ({"transitions": [[[1, 0], [0, 0]]] * 2}, r"set action_masks\[0, 1\] to False"),
        (
            {"transitions": [[[0, 0], [0, 0.5]], [[0, 1]] * 2], "action_masks": [[0, 1], [1, 1]]},
            "state 0, action 1 must sum to 1, not 0.5",
        ),
    ],
)
def test_invalid_masks_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_env(**PUTERMAN_ARRAYS | options)


def test_gamblers_problem_matches_ruin_formula():
    transitions, capital, stakes = np.zeros((101, 51, 101)), np.arange(101)[:, None], np.arange(51)
    masks = (stakes > 0) & (stakes <= np.minimum(capital, 100 - capital))
    for state, stake in np.argwhere(masks):
        transitions[state, stake, [state + stake, state - stake]] = 0.55, 0.45
    arrays = {"transitions": transitions, "rewards": transitions[..., 100], "action_masks": masks}
    solution = exact.solve(make_env(**arrays, terminal=[0, 100], start=50, gamma=1))
    assert solution.value == pytest.approx(1 / (1 + (0.45 / 0.55) ** 50))


def test_state_rewards_match_russell_and_norvig():
    transitions, rewards = make_grid_4x3()
    env = make_env(transitions=transitions, rewards=rewards, terminal=[6, 10], gamma=1)
    utilities = [0.705, 0.655, 0.611, 0.388, 0.762, 0.660, -1, 0.812, 0.868, 0.918, 1]
    assert iterate_values(env, 1) == pytest.approx(utilities, abs=5e-4)
    assert exact.solve(env).values == pytest.approx(utilities, abs=5e-4)
    assert exact.solve(env).value == pytest.approx(0.7053, abs=5e-5)
    values = np.zeros(11)
    transitions[[6, 10]] = 0
    for _ in range(200):
        values = rewards + 0.8 * (transitions @ values).max(axis=1)
    assert exact.solve(env, gamma=0.8).values == pytest.approx(values)


@pytest.mark.parametrize(
    "convert",
    [
        lambda rewards: rewards[..., 0],
        lambda rewards: rewards,
        sparse.coo_array,
    ],
)
def test_terminal_rewards_are_rejected_unless_fill_values(convert):
    transitions, state_rewards = make_grid_4x3()
    arrays = {"transitions": transitions, "terminal": [6, 10]}
    rewards = np.tile(state_rewards[:, None, None], (1, 4, 11))
    with pytest.raises(ValueError, match=r"reward -1 at state 6.* into state 6.*shape \(11,\)"):
        make_env(**arrays, rewards=convert(rewards))
    rewards[6] = -0.04
    with pytest.raises(ValueError, match="reward 1 at state 10"):
        make_env(**arrays, rewards=convert(rewards))
    rewards[:] = -np.arange(1, 5)[:, None]  # action a has reward -(a + 1)
    rewards[:, :, 10] = 1  # transitions into state 10 have reward 1
    assert make_env(**arrays, rewards=convert(rewards)).unwrapped.P[10][0] == [(1, 10, 0, True)]


def test_reward_of_an_exit_action_is_not_a_fill_value():
    transitions = np.eye(3)[[[1, 0], [1, 2], [2, 2]]]
    arrays = {"transitions": transitions, "action_masks": [[1, 0], [0, 1], [1, 0]]}
    rewards = np.array([[-1, 0], [0, 5], [0, 0]])
    for transition_table in rewards, rewards[..., None] * transitions:
        with pytest.raises(ValueError, match="reward 5 at state 1, action 1"):
            make_env(**arrays, rewards=transition_table, terminal=[1, 2])


@pytest.mark.parametrize("first_row", [[0, 0, 0], [1, 0, 0]])
def test_terminal_default_start_is_rejected(first_row):
    transitions = [[first_row], [[0.6, 0, 0.4]], [[0, 0, 0]]]
    arrays = {"transitions": transitions, "terminal": [0, 2], "gamma": 1}
    for rewards in [[0], [0.4], [0]], [0, 0, 1]:
        with pytest.raises(ValueError, match=r"state 0, which is terminal.*start=1"):
            make_env(**arrays, rewards=rewards)
        assert exact.solve(make_env(**arrays, rewards=rewards, start=1)).value == pytest.approx(0.4)


def test_stored_definition_keeps_its_released_meaning(tmp_path):
    arrays = {"transitions": [[[0, 0]], [[1, 0]]], "rewards": [[9], [1]], "terminal": [0]}
    np.savez(tmp_path / "mdp.npz", **arrays)
    definition = resolve_env(str(tmp_path / "mdp.npz"))
    with pytest.raises(ValueError, match="terminal"):
        definition.make()
    stored_definition = replace(definition, is_strict=False, options={"max_episode_steps": 200})
    assert (stored_definition.make().reset()[0], stored_definition.changes) == (0, "")
    assert stored_definition.make().unwrapped.P == {
        0: {0: [(1, 0, 0, True)]},
        1: {0: [(1, 0, 1, True)]},
    }
