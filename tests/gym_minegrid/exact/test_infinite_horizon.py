"""Large MDPs and unreachable states, against closed forms and value iteration."""

import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
from scipy.sparse import csr_array

from gym_minegrid import exact, generate_layout
from gym_minegrid.exact import linear_system, policy_iteration


def make_env(successors, probabilities, rewards, gamma, **options):
    """`successors` is [state, action, outcome], and `probabilities` is [outcome]."""
    state_count, action_count, outcome_count = successors.shape
    row_indices = np.arange(state_count * action_count).repeat(outcome_count)
    transition_probabilities = np.broadcast_to(probabilities, successors.shape).ravel()
    shape = state_count * action_count, state_count
    transitions = csr_array((transition_probabilities, (row_indices, successors.ravel())), shape)
    arrays = {"transitions": transitions, "rewards": rewards}
    return gym.make("FiniteMDP-v0", **arrays, gamma=gamma, max_episode_steps=-1, **options)


def make_gambler_env(goal, win_probability, max_stake, ruin_reward=0):
    capital = np.arange(goal + 1)[:, None]
    stakes = np.minimum(np.arange(1, max_stake + 1), np.minimum(capital, goal - capital))
    successors = np.stack([capital + stakes, capital - stakes], axis=-1)
    probabilities = np.array([win_probability, 1 - win_probability])
    rewards = ((successors == goal) + ruin_reward * (successors == 0)) @ probabilities
    rewards[[0, goal]] = 0
    return make_env(successors, probabilities, rewards, 1, terminal=[0, goal], start=goal // 2)


@pytest.fixture
def linear_solves(monkeypatch):
    """One entry for each linear solve. Iterations are capped, so a regression fails quickly."""
    solve_calls, original_solve = [], linear_system.LinearSystem.solve

    def record_solve(*arguments):
        solve_calls.append(None)
        return original_solve(*arguments)

    monkeypatch.setattr(linear_system.LinearSystem, "solve", record_solve)
    monkeypatch.setattr(policy_iteration, "MAX_ITERATIONS", 300)
    return solve_calls


@pytest.mark.parametrize("terminal", [[], [1, 2, 3]])
def test_random_mdp_matches_value_iteration(terminal):
    rng, probabilities = np.random.default_rng(0), [0.5, 0.3, 0.2]
    successors, rewards = rng.integers(5000, size=(5000, 4, 3)), rng.normal(size=(5000, 4))
    rewards[terminal] = 0
    env = make_env(successors, probabilities, rewards, 0.9, terminal=terminal)
    optimal_values, uniform_values = np.zeros((2, 5000))
    for _ in range(330):
        optimal_values = (rewards + 0.9 * optimal_values[successors] @ probabilities).max(axis=1)
        uniform_values = (rewards + 0.9 * uniform_values[successors] @ probabilities).mean(axis=1)
        optimal_values[terminal] = uniform_values[terminal] = 0
    solution, evaluation = exact.solve(env), exact.evaluate(env, np.full((5000, 4), 0.25))
    assert abs(solution.values - optimal_values).max() <= solution.error_bound < 1e-7
    assert abs(evaluation.values - uniform_values).max() <= evaluation.error_bound < 1e-10
    assert evaluation.discounted_visitation @ rewards.mean(axis=1) == pytest.approx(
        uniform_values[0]
    )


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_chain_needs_few_linear_solves(is_shuffled, linear_solves):
    state_count, gamma, rng = 6000, 0.999, np.random.default_rng(0)
    states = np.arange(state_count)
    # Randomise the action order of each state, and optionally permute the state indices.
    state_offsets = rng.choice([-1, 1], (state_count, 1)) * [1, -1]
    state_indices = rng.permutation(state_count) if is_shuffled else states
    successors, rewards = np.zeros((state_count, 2, 1), int), np.zeros((state_count, 2))
    successors[state_indices, :, 0] = state_indices[
        (states[:, None] + state_offsets).clip(0, state_count - 1)
    ]
    rewards[state_indices[[0, -1]]] = [[1], [20]]
    solution = exact.solve(make_env(successors, [1.0], rewards, gamma))
    expected = np.maximum(gamma**states, 20 * gamma ** states[::-1]) / (1 - gamma)
    assert solution.values[state_indices] == pytest.approx(expected, rel=1e-9)
    assert len(linear_solves) < 25


def test_a_slippery_chain_needs_few_linear_solves(linear_solves):
    successors = (np.arange(6000)[:, None, None] + [[-1, 1], [1, -1]]).clip(0, 5999)
    rewards = np.zeros((6000, 2))
    rewards[[0, -1]] = [[1], [3]]
    values = exact.solve(make_env(successors, [0.8, 0.2], rewards, 0.999)).values
    backup_values = (rewards + 0.999 * values[successors] @ [0.8, 0.2]).max(axis=1)
    assert values == pytest.approx(backup_values, rel=1e-12)
    assert len(linear_solves) < 40


@pytest.mark.parametrize(("goal", "max_stake"), [(100, 50), (20_000, 2)])
def test_favourable_gambler_matches_the_ruin_formula(goal, max_stake, linear_solves):
    solution = exact.solve(make_gambler_env(goal, 0.55, max_stake))
    odds_ratio = 0.45 / 0.55
    expected = (1 - odds_ratio ** np.arange(goal)) / (1 - odds_ratio**goal)
    assert abs(solution.values[:-1] - expected).max() <= solution.error_bound < 1e-7
    assert solution.policy[50].argmax() == 0
    assert len(linear_solves) < 60


@pytest.mark.parametrize("ruin_reward", [0, -1])
def test_unfavourable_gambler_matches_bold_play(ruin_reward):
    values = exact.solve(make_gambler_env(100, 0.4, 50, ruin_reward)).values[[25, 50, 75]]
    expected = np.array([0.16, 0.4, 0.64])
    assert values == pytest.approx(expected + ruin_reward * (1 - expected))


def test_sparse_lu_evaluates_a_slowly_mixing_grid():
    layout = generate_layout(70, 70, mines=0, lightning=0, seed=0)
    env = gym.make("MineGrid-v0", layout=layout, goal_reward=-1, max_episode_steps=-1)
    evaluation = exact.evaluate(env, np.full((4900, 4), 0.25), gamma=1)
    assert evaluation.value == pytest.approx(-evaluation.length, rel=1e-9)
    assert evaluation.success_rate == pytest.approx(1)


@pytest.mark.parametrize("horizon", [-1, 200])
def test_values_cover_unreachable_states(horizon):
    arrays = {
        "transitions": np.eye(3)[[[0, 0], [0, 2], [2, 2]]],
        "rewards": [[1, 1], [0, 0], [2, 4]],
    }
    env = gym.make("FiniteMDP-v0", **arrays, gamma=0.5, max_episode_steps=horizon)
    solution = exact.solve(env)
    assert solution.values == pytest.approx([2, 4, 8])
    assert solution.policy[1:].tolist() == [[0, 1], [0, 1]]
    assert exact.evaluate(env, np.full((3, 2), 0.5)).values == pytest.approx([2, 2, 6])


@pytest.mark.parametrize("horizon", [-1, 50])
def test_values_cover_cells_behind_a_wall(horizon):
    env = gym.make("MineGrid-v0", layout="SLG#.\n...#.", max_episode_steps=horizon)
    values = exact.solve(env).values
    assert values[0] == pytest.approx(5 + 0.99 * 100)
    step_count = np.inf if horizon == -1 else horizon
    assert values[4] == pytest.approx(-(1 - 0.99**step_count) / 0.01)


def test_unreachable_infinite_values_do_not_affect_the_start():
    successors = np.array([[1, 1], [1, 1], [2, 1], [3, 3], [3, 0]])[..., None]
    rewards = [[1, 2], [0, 0], [1, 0], [-1, -1], [9, 1]]
    env = make_env(successors, [1.0], rewards, 1, terminal=[1])
    assert exact.solve(env).values.tolist() == [2, 0, np.inf, -np.inf, 3]
    evaluation = exact.evaluate(env, np.eye(2)[[0] * 5])
    assert evaluation.values.tolist() == [1, 0, np.inf, -np.inf, -np.inf]
    assert np.isfinite(evaluation.gradient).all()


def test_unreachable_ill_conditioned_states_do_not_affect_an_evaluation():
    successors = np.array([[1, 1], [1, 1], [3, 1], [2, 1]])[:, None]
    env = make_env(successors, [1 - 2**-50, 2**-50], [[3], [0], [1], [1]], 1, terminal=[1])
    evaluation = exact.evaluate(env, np.ones((4, 1)))
    assert evaluation.value == 3
    assert np.isnan(evaluation.values[2:]).all()
    with pytest.raises(exact.UnsolvableError, match="accurately"):
        exact.solve(env)


def test_a_sparse_factorization_can_be_interrupted(monkeypatch):
    release_event, caller_thread_id = threading.Event(), threading.get_ident()

    def interrupt_and_block(*_, **__):
        assert threading.get_ident() != caller_thread_id
        signal.pthread_kill(caller_thread_id, signal.SIGINT)
        release_event.wait(60)

    monkeypatch.setattr(linear_system, "splu", interrupt_and_block)
    with pytest.raises(KeyboardInterrupt):
        linear_system.SparseLU(None)
    release_event.set()


def test_sparse_factors_are_freed_by_the_thread_that_allocated_them(monkeypatch):
    thread_ids = []

    class Factors:
        def __init__(self, *_, **__):
            thread_ids.append(threading.current_thread())

        __del__ = __init__

    monkeypatch.setattr(linear_system, "splu", Factors)
    linear_system.SparseLU(None)
    allocating_thread_id, freeing_thread_id = thread_ids
    assert allocating_thread_id is freeing_thread_id
    assert not freeing_thread_id.is_alive()
