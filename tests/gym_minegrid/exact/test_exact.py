"""The solver against published values, enumeration, finite differences and sampled episodes."""

import itertools
import tracemalloc
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_minegrid import exact, generate_layout
from gym_minegrid.exact import finite_horizon, graph

UP, DOWN, LEFT, RIGHT = range(4)


def make_uniform_policy(env):
    return np.full((env.observation_space.n, env.action_space.n), 1 / env.action_space.n)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def sample_logits(env, seed=0):
    return np.random.default_rng(seed).normal(size=make_uniform_policy(env).shape)


def make_constant_policy(env, action):
    return np.eye(env.action_space.n)[[action] * env.observation_space.n]


class ToyTextEnv(gym.Env):
    """A third-party toy-text env."""

    def __init__(self, transition_table):
        self.P = transition_table
        self.observation_space = gym.spaces.Discrete(len(transition_table))
        self.action_space = gym.spaces.Discrete(len(transition_table[0]))
        self.initial_state_distrib = np.eye(len(transition_table))[0]


def test_minegrid_optimum():
    env = gym.make("MineGrid6x6-v0")
    solution = exact.solve(env)
    assert solution.value == solution.policy_value == pytest.approx(94.115906, abs=1e-6)
    evaluation = exact.evaluate(env, solution.policy)
    assert (evaluation.undiscounted, evaluation.length, evaluation.success_rate) == (103, 10, 1)
    assert evaluation.regret == pytest.approx(0, abs=1e-12)
    assert {15, 27} <= {cell for cell, _ in solution.route}
    assert solution.values[0] == solution.value == solution.action_values[0].max()


def test_minegrid_reference_policies():
    env = gym.make("MineGrid6x6-v0")
    detour_policy = make_constant_policy(env, RIGHT)
    detour_policy[0:30:6] = np.eye(4)[DOWN]
    for policy, value, undiscounted_return in [
        (detour_policy, 82.703449, 91),
        (make_constant_policy(env, UP), -63.396766, -100),
        (make_uniform_policy(env), -99.382613, -107.284907),
    ]:
        evaluation = exact.evaluate(env, policy)
        assert (evaluation.value, evaluation.undiscounted) == pytest.approx(
            (value, undiscounted_return), abs=1e-6
        )
        assert evaluation.regret == pytest.approx(94.115906 - value, abs=2e-6)
    assert evaluation.success_rate == pytest.approx(0.001613, abs=1e-6)


def test_permanent_lightning_needs_a_time_dependent_policy():
    env = gym.make("MineGrid6x6-v0", permanent_lightning=True)
    solution = exact.solve(env)
    assert solution.value == pytest.approx(150.97, abs=0.005)
    assert solution.policy_value == exact.evaluate(env, solution.policy).value < solution.value - 1
    env.reset()
    rewards = [env.step(action)[1] for _, action in solution.route]
    assert np.polyval(rewards[::-1], 0.99) == pytest.approx(solution.value)


def test_a_detour_needs_the_full_state():
    options = {"layout": "LS.G"}
    position_solution = exact.solve(gym.make("MineGrid-v0", **options), 1)
    state_solution = exact.solve(gym.make("MineGrid-v0", observation="state", **options), 1)
    assert (position_solution.value, position_solution.policy_value) == (103, 99)
    assert (state_solution.value, state_solution.policy_value) == (103, 103)
    assert position_solution.route == [(1, LEFT), (0, RIGHT), (1, RIGHT), (2, RIGHT)]


def test_corridor_reference_values():
    env = gym.make("Corridor7-v0")
    assert exact.solve(env).value == pytest.approx(0.729)
    assert exact.evaluate(env, make_constant_policy(env, 1)).value == pytest.approx(0.729)
    assert exact.evaluate(env, make_constant_policy(env, 0)).value == pytest.approx(0.36)
    evaluation = exact.evaluate(env, make_uniform_policy(env))
    assert evaluation.value == pytest.approx(0.296470, abs=1e-6)
    infinite_horizon_env = gym.make("Corridor7-v0", max_episode_steps=-1)
    assert exact.evaluate(infinite_horizon_env, make_uniform_policy(env)).value == pytest.approx(
        0.316634, abs=1e-6
    )
    assert exact.policy_gradient(env, make_uniform_policy(env))[1:6, 1] == pytest.approx(
        [-0.035833, -0.005431, 0.039348, 0.053937, 0.044990], abs=1e-6
    )
    assert evaluation.gradient_without_gamma_t[1:6, 1] == pytest.approx(
        [-0.055045, -0.012756, 0.056430, 0.092621, 0.087355], abs=1e-6
    )


@pytest.mark.parametrize(
    ("env_id", "horizon", "value"),
    [
        ("FrozenLake-v1", None, 0.744190),
        ("FrozenLake-v1", -1, 14 / 17),
        ("FrozenLake8x8-v1", -1, 1),
        ("CliffWalking-v1", None, -13),
        ("CliffWalking-v1", 12, -12),
        ("Taxi-v4", None, 7.93),
        ("Taxi-v4", -1, 7.93),
    ],
)
def test_toy_text_optima(env_id, horizon, value):
    env = gym.make(env_id, max_episode_steps=horizon)
    solution = exact.solve(env)
    assert solution.value == pytest.approx(value, abs=1e-6)
    assert exact.evaluate(env, solution.policy).value == pytest.approx(solution.policy_value)
    assert solution.policy_value == solution.value or (env_id, horizon) == ("FrozenLake-v1", None)


@pytest.mark.parametrize("horizon", [12, -1])
def test_undiscounted_optimal_policy_reaches_the_goal(horizon):
    env = gym.make("Corridor7-v0", max_episode_steps=horizon)
    assert exact.evaluate(env, exact.solve(env, 1).policy, 1).success_rate == 1


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("MineGrid-v0", {"layout": "SL.\n.#M\nS.G", "slip": 0.3, "max_episode_steps": 9}),
        ("CliffWalkingSlippery-v1", {"max_episode_steps": 25}),
        ("Taxi-v4", {"is_rainy": True, "max_episode_steps": 25}),
        ("FrozenLake-v1", {"max_episode_steps": -1}),
    ],
)
def test_evaluation_matches_sampled_episodes(env_id, options):
    env = gym.make(env_id, **options)
    policy = 0.8 * exact.solve(env, 0.9).policy + 0.2 * make_uniform_policy(env)
    rng, thresholds, episodes = np.random.default_rng(0), policy.cumsum(axis=1), []
    visits = np.zeros((1000, len(policy)))
    env.reset(seed=0)
    for visit_counts in visits:
        observation, rewards, terminated, truncated = env.reset()[0], [], False, False
        while not (terminated or truncated):
            visit_counts[observation] += 1
            action = thresholds[observation].searchsorted(rng.random())
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards.append(reward)
        success = terminated and (reward > 0 or "Cliff" in env_id)
        episodes.append((np.polyval(rewards[::-1], 0.9), sum(rewards), success, len(rewards)))
    evaluation = exact.evaluate(env, policy, 0.9)
    expected_means = [
        evaluation.value,
        evaluation.undiscounted,
        evaluation.success_rate,
        evaluation.length,
    ]
    for samples, mean in ((np.array(episodes), expected_means), (visits, evaluation.visitation)):
        assert (
            abs(samples.mean(axis=0) - mean) < 4.5 * samples.std(axis=0) / 1000**0.5 + 0.01
        ).all()


small_map_options = st.fixed_dictionaries(
    {
        "layout": st.builds(
            generate_layout,
            st.integers(2, 3),
            st.integers(2, 4),
            walls=st.just(0.1),
            lightning=st.integers(0, 2),
            seed=st.integers(0, 1000),
        ),
        "slip": st.sampled_from([0, 0.3]),
        "permanent_lightning": st.booleans(),
    }
)


@settings(max_examples=40)
@given(small_map_options, st.integers(1, 6), st.sampled_from([0, 0.8, 1]))
def test_values_match_a_recursive_definition(options, horizon, gamma):
    env = gym.make("MineGrid-v0", max_episode_steps=horizon, **options)
    transition_table = gym.make("MineGrid-v0", observation="state", **options).unwrapped.P
    policy = softmax(sample_logits(env))

    @cache
    def compute_action_values(state, remaining_steps, is_optimal):
        def compute_value(state):
            next_values = compute_action_values(state, remaining_steps - 1, is_optimal)
            return max(next_values) if is_optimal else policy[state % len(policy)] @ next_values

        return [
            sum(
                p
                * (
                    r
                    + (
                        0
                        if terminated or remaining_steps == 1
                        else gamma * compute_value(next_state)
                    )
                )
                for p, next_state, r, terminated in outcomes
            )
            for outcomes in transition_table[state].values()
        ]

    evaluation, solution = exact.evaluate(env, policy, gamma), exact.solve(env, gamma)
    assert evaluation.action_values[0] == pytest.approx(compute_action_values(0, horizon, False))
    assert evaluation.value == pytest.approx(policy[0] @ compute_action_values(0, horizon, False))
    assert evaluation.values[0] == pytest.approx(evaluation.value)
    assert solution.action_values[0] == pytest.approx(compute_action_values(0, horizon, True))
    assert solution.value == pytest.approx(max(compute_action_values(0, horizon, True)))
    assert solution.policy_value <= solution.value + 1e-9


@settings(max_examples=30)
@given(small_map_options, st.sampled_from([1, 7, 30, -1]), st.sampled_from([0.9, 1]))
def test_gradient_matches_finite_differences(options, horizon, gamma):
    env = gym.make("MineGrid-v0", max_episode_steps=horizon, **options)
    logits, direction = sample_logits(env), sample_logits(env, seed=1)
    upper_value, lower_value = (
        exact.evaluate(env, softmax(logits + step * direction), gamma).value
        for step in (1e-5, -1e-5)
    )
    derivative = (exact.policy_gradient(env, softmax(logits), gamma) * direction).sum()
    assert derivative == pytest.approx((upper_value - lower_value) / 2e-5, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("gamma", [0.9, 1])
@pytest.mark.parametrize("slip", [0, 0.2])
def test_infinite_horizon_matches_a_long_finite_horizon(gamma, slip):
    options = {"layout": generate_layout(14, 17, mines=0.1, walls=0.1, seed=3), "slip": slip}
    infinite_horizon_env, finite_horizon_env = (
        gym.make("MineGrid-v0", max_episode_steps=n, **options) for n in (-1, 2000)
    )
    assert exact.solve(infinite_horizon_env, gamma).values == pytest.approx(
        exact.solve(finite_horizon_env, gamma).values
    )
    policy = softmax(sample_logits(finite_horizon_env) / 3)
    actual, expected = (
        exact.evaluate(infinite_horizon_env, policy, gamma),
        exact.evaluate(finite_horizon_env, policy, gamma),
    )
    for name in ("value", "length", "action_values", "discounted_visitation", "gradient"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-8), name


def test_dense_and_sparse_steps_agree(monkeypatch):
    env = gym.make("MineGrid6x6-v0", slip=0.1)
    dense_evaluation = exact.evaluate(env, make_uniform_policy(env))
    monkeypatch.setattr(finite_horizon, "MAX_DENSE_STATES", 0)
    sparse_evaluation = exact.evaluate(env, make_uniform_policy(env))
    assert sparse_evaluation.visitation == pytest.approx(dense_evaluation.visitation)
    assert sparse_evaluation.discounted_visitation == pytest.approx(
        dense_evaluation.discounted_visitation
    )


def compute_long_run_return(transition_table, actions):
    """A deterministic policy's return after 2^14 steps, and its range over four more."""
    n = len(transition_table)
    step = np.zeros((n + 1, n + 1))
    step[n, n] = 1
    for state, action in enumerate(actions):
        for p, next_state, reward, terminated in transition_table[state][action]:
            step[state, next_state] += p * (not terminated)
            step[state, n] += p * reward
    long_run_returns = [
        np.linalg.matrix_power(step, 2**14 + extra_steps)[0, n] for extra_steps in range(5)
    ]
    return long_run_returns[0], np.ptp(long_run_returns)


@pytest.mark.parametrize("seed", range(40))
def test_undiscounted_optimum_matches_policy_enumeration(seed):
    rng = np.random.default_rng(seed)

    def sample_outcomes():
        # Rewards -1 and 0.37 have no small common multiple, so no cycle with
        # nonzero rewards sums to 0.
        reward, outcome_count = rng.choice([0, 0, -1, -1, 0.37]), rng.integers(1, 3)
        return [
            (1 / outcome_count, rng.integers(4), reward, rng.random() < 0.15)
            for _ in range(outcome_count)
        ]

    transition_table = [[sample_outcomes(), sample_outcomes()] for _ in range(4)]
    env, policies = ToyTextEnv(transition_table), list(itertools.product(range(2), repeat=4))
    long_run_returns = [compute_long_run_return(transition_table, actions) for actions in policies]
    for actions, (long_run_return, return_range) in zip(policies, long_run_returns, strict=True):
        if return_range < 1e-9:
            assert exact.evaluate(env, np.eye(2)[list(actions)]).value == pytest.approx(
                long_run_return
            )
        else:
            with pytest.raises(exact.UnsolvableError, match="not finite"):
                exact.evaluate(env, np.eye(2)[list(actions)])
    long_run_return, return_range = max(long_run_returns)
    if return_range < 1e-9:
        assert (
            exact.solve(env).value
            == exact.solve(env).policy_value
            == pytest.approx(long_run_return)
        )
    else:
        with pytest.raises(exact.UnsolvableError, match=r"finite return|is infinite"):
            exact.solve(env)


def test_infinite_quantities_are_inf_or_raise():
    env = gym.make("MineGrid6x6-v0", max_episode_steps=-1)
    stalling_evaluation = exact.evaluate(env, make_constant_policy(env, UP))
    assert stalling_evaluation.value == pytest.approx(-100)
    assert (
        stalling_evaluation.undiscounted,
        stalling_evaluation.length,
        stalling_evaluation.success_rate,
    ) == (-np.inf, np.inf, 0)
    with pytest.raises(exact.UnsolvableError, match="not finite"):
        exact.evaluate(env, make_constant_policy(env, UP), gamma=1)
    permanent_lightning_env = gym.make(
        "MineGrid6x6-v0", max_episode_steps=-1, permanent_lightning=True
    )
    with pytest.raises(exact.UnsolvableError, match="optimum is infinite"):
        exact.solve(permanent_lightning_env, gamma=1)


def test_ill_conditioned_evaluation_is_accurate_or_raises():
    env = gym.make("MineGrid-v0", layout="S.G", max_episode_steps=-1)
    self_loop_policy = make_constant_policy(env, RIGHT)
    self_loop_policy[0] = [1, 0, 0, 1e-20]
    assert exact.evaluate(env, self_loop_policy, 1).length == pytest.approx(1e20)
    cycle_policy = make_constant_policy(env, RIGHT)
    cycle_policy[1] = [0, 0, 1, 1e-20]
    with pytest.raises(exact.UnsolvableError, match="accurately"):
        exact.evaluate(env, cycle_policy, 1)
    assert exact.evaluate(env, cycle_policy).value == pytest.approx(-100)


def test_every_observation_mode_gives_the_same_value():
    policy = softmax(sample_logits(gym.make("MineGrid6x6-v0")))
    position_evaluation, one_hot, state = (
        exact.evaluate(
            gym.make("MineGrid6x6-v0", observation=mode), np.tile(policy, (copy_count, 1))
        )
        for mode, copy_count in (("position", 1), ("one-hot", 1), ("state", 4))
    )
    assert position_evaluation.value == one_hot.value == pytest.approx(state.value)
    assert state.gradient.reshape(4, 36, 4).sum(axis=0) == pytest.approx(
        position_evaluation.gradient
    )


class DoubleRewardWrapper(wrappers.TimeLimit):
    def step(self, action):
        observation, reward, *step_fields = super().step(action)
        return observation, 2 * reward, *step_fields


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformReward(env, abs),
        lambda env: wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(env)),
        lambda env: wrappers.StickyAction(env, 0.1),
        lambda env: wrappers.TransformObservation(env, abs, env.observation_space),
        lambda env: DoubleRewardWrapper(env, 5),
        wrappers.FlattenObservation,
        wrappers.Autoreset,
    ],
)
def test_wrappers_that_may_change_the_problem_are_refused(wrap):
    with pytest.raises(exact.UnsolvableError, match="the wrapper"):
        exact.solve(wrap(gym.make("Corridor7-v0")))


def test_passive_wrappers_are_accepted_and_the_smallest_horizon_applies():
    from stable_baselines3.common.monitor import Monitor

    env = wrappers.RenderCollection(gym.make("Corridor7-v0", render_mode="ansi"))
    env = Monitor(wrappers.RecordEpisodeStatistics(gym.Wrapper(env)))
    assert exact.solve(wrappers.TimeLimit(env, 50)).value == pytest.approx(0.729)
    assert exact.solve(wrappers.TimeLimit(env, 3)).value == pytest.approx(0.36)


@pytest.mark.parametrize("env_id", ["Corridor7-v0", "FrozenLake-v1"])
def test_a_replaced_step_is_refused(env_id):
    env = gym.make(env_id)
    env.unwrapped.step = lambda action: (0, 1.0, True, False, {})
    with pytest.raises(exact.UnsolvableError, match="replaces the step"):
        exact.solve(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (gym.make("CartPole-v1"), "no tables"),
        (ToyTextEnv([[[(0.5, 0, 1, True)]]]), "sum to 1"),
        (ToyTextEnv([[[(1, 3, 1, False)]]]), "outside"),
        (ToyTextEnv([[[(1, 0, np.nan, True)]]]), "not finite"),
        (ToyTextEnv([[[(1, 0)]]]), "not valid"),
        (ToyTextEnv([[[]]]), "not valid"),
    ],
)
def test_invalid_transition_tables_are_refused(env, message):
    with pytest.raises(exact.UnsolvableError, match=message):
        exact.solve(env)


def test_editing_the_transition_table_invalidates_the_cache():
    env = ToyTextEnv([[[(1, 0, 1, True)]]])
    assert exact.solve(env).value == 1
    env.P[0][0] = [(1, 0, 2, True)]
    assert exact.solve(env).value == 2


@pytest.mark.parametrize(
    ("lightning", "horizon", "message"),
    [
        (11, 500, "up to 1,048,576 states"),
        (1000, 500, r"2\^1000"),
        (0, 10**9, "step limit"),
        (11, -1, "up to 1,048,576 states"),
    ],
)
def test_limits_are_refused_before_any_large_allocation(lightning, horizon, message):
    layout = generate_layout(32, 32, mines=0, lightning=lightning, seed=0)
    env = gym.make("MineGrid-v0", layout=layout, max_episode_steps=horizon)
    tracemalloc.start()
    with pytest.raises(exact.UnsolvableError, match=message):
        exact.solve(env)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e6


def test_many_pickups_are_solved_with_no_step_limit():
    layout = generate_layout(5, 5, mines=0, lightning=10, seed=0)
    infinite_horizon_env, finite_horizon_env = (
        gym.make("MineGrid-v0", layout=layout, max_episode_steps=n) for n in (-1, 99)
    )
    assert exact.solve(infinite_horizon_env).values == pytest.approx(
        exact.solve(finite_horizon_env).values
    )


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (np.full((2, 7), 1 / 7), ValueError, r"\(7, 2\), not \(2, 7\)"),
        ([1] * 7, ValueError, "shape"),
        (np.ones((7, 2)), ValueError, "row 0"),
        ([[0.5, 0.5]] * 6 + [[2, -1]], ValueError, "row 6"),
        (np.full((7, 2), np.nan), ValueError, "probabilities"),
        (np.full((7, 2), np.inf), ValueError, "probabilities"),
        (None, TypeError, "not an array"),
        ([["0.5", "0.5"]] * 7, TypeError, "not an array"),
    ],
)
def test_bad_policies_are_refused(policy, error, message):
    with pytest.raises(error, match=message):
        exact.evaluate(gym.make("Corridor7-v0"), policy)


def test_bad_envs_and_discounts_are_refused():
    for env in ("Corridor7-v0", gym.make_vec("Corridor7-v0", 2)):
        with pytest.raises(TypeError, match="one env"):
            exact.solve(env)
    for gamma in (-0.1, 1.01, np.nan):
        with pytest.raises(ValueError, match="gamma"):
            exact.solve(gym.make("Corridor7-v0"), gamma)


def test_a_tensor_that_requires_grad_is_a_policy():
    import torch

    policy = torch.zeros(7, 2, requires_grad=True).softmax(dim=1)
    for tensor in (policy, policy.bfloat16()):
        value = exact.evaluate(gym.make("Corridor7-v0"), tensor).value
        assert value == pytest.approx(0.296470, abs=1e-6)
    assert exact.greedy(policy).tolist() == [[1, 0]] * 7


def test_scipy_and_numpy_distances_agree(monkeypatch):
    rng = np.random.default_rng(0)
    graphs = [(*rng.integers(50, size=(2, n)), rng.random(50) < 0.04) for n in range(0, 400, 10)]
    expected = [graph.compute_distances(*arguments) for arguments in graphs]
    monkeypatch.setattr(graph, "MAX_NUMPY_EDGES", -1)
    np.testing.assert_equal([graph.compute_distances(*arguments) for arguments in graphs], expected)
    assert exact.solve(gym.make("MineGrid6x6-v0")).steps_to_goal == 10


def test_distance_beyond_the_numpy_level_limit():
    assert exact.solve(gym.make("Corridor7-v0", length=900)).steps_to_goal == 599


def test_greedy_takes_the_first_most_probable_action():
    assert exact.greedy(np.float32([[0.3, 0.7], [0.5, 0.5]])).tolist() == [[0, 1], [1, 0]]


def test_greedy_takes_action_values_too():
    assert exact.greedy([[-3, -1], [7, -np.inf]]).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="row 1 contains NaN"):
        exact.greedy([[0, 1], [np.nan, 1]])


def test_greedy_needs_no_more_memory_than_its_table():
    assert exact.greedy([np.arange(10**6)]).nonzero()[1].tolist() == [10**6 - 1]


@pytest.mark.parametrize(
    ("lake", "success"),
    [({"desc": ["SH", "HG"]}, 0), ({"reward_schedule": (-1, -10, -1)}, 0.0139398)],
)
def test_frozen_lake_success_is_independent_of_the_goal_reward(lake, success):
    env = gym.make("FrozenLake-v1", **lake)
    uniform_policy = np.full((env.observation_space.n, 4), 0.25)
    assert exact.evaluate(env, uniform_policy).success_rate == pytest.approx(success, abs=1e-7)
