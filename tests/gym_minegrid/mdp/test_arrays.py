"""MDP construction from arrays and .npz files, tested against dense linear algebra."""

import dataclasses
import io
import pickle
import tracemalloc
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from scipy import sparse
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from gym_minegrid import exact, load_mdp
from gym_minegrid.mdp import npz


def make_random_arrays(seed=0, n=7, density=0.5):
    rng = np.random.default_rng(seed)
    weights = rng.random((n, 3, n)) * (rng.random((n, 3, n)) < density)
    weights[np.arange(n)[:, None], np.arange(3), rng.integers(n, size=(n, 3))] += 0.1
    transitions = weights / weights.sum(axis=2, keepdims=True)
    return transitions, rng.normal(size=transitions.shape).round()


P, R = make_random_arrays()
R[6] = 0  # state 6 is terminal in many tests
START_DISTRIBUTION = [0.5, 0.2, 0, 0.3, 0, 0, 0]


def make_env(**options):
    return gym.make("FiniteMDP-v0", **{"transitions": P, "rewards": R} | options)


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("seed", range(10))
def test_values_match_dense_linear_algebra(seed):
    transitions, rewards = make_random_arrays(seed, density=seed / 9)
    observations, rng = np.array([0, 1, 2, 0, 1, 2, 3]), np.random.default_rng(seed)
    options = {
        "transitions": transitions,
        "rewards": rewards,
        "start": START_DISTRIBUTION,
        "terminal": [2, 6],
    }
    options |= {"observations": observations, "gamma": 0.8, "ignore_terminal_rewards": True}
    policy, discounted_transitions = (
        rng.dirichlet([1] * 3, 4),
        0.8 * transitions * [1, 1, 0, 1, 1, 1, 0],
    )
    mean_rewards = (transitions * rewards).sum(axis=2)
    policy_transitions = np.einsum("sa,sat->st", policy[observations], discounted_transitions)
    value = START_DISTRIBUTION @ np.linalg.solve(
        np.eye(7) - policy_transitions, (policy[observations] * mean_rewards).sum(axis=1)
    )
    optimal_values = np.zeros(7)
    for _ in range(200):
        optimal_values = (mean_rewards + discounted_transitions @ optimal_values).max(axis=1)
    for horizon in (200, -1):
        env = make_env(**options, max_episode_steps=horizon)
        assert exact.evaluate(env, policy).value == pytest.approx(value)
        assert exact.solve(env).value == pytest.approx(START_DISTRIBUTION @ optimal_values)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        sparse.coo_array,
        lambda dense: sparse.csr_array(dense.reshape(21, 7)),
        lambda dense: sparse.csc_matrix(dense.reshape(21, 7)),
        lambda dense: [sparse.lil_array(dense[:, action]) for action in range(3)],
    ],
)
def test_input_formats_give_identical_tables(convert):
    expected = make_env(terminal=[6]).unwrapped.P
    assert expected == make_env(transitions=convert(P), terminal=[6]).unwrapped.P
    assert (
        expected == make_env(transitions=convert(P), rewards=convert(R), terminal={6}).unwrapped.P
    )
    assert expected == make_env(rewards=convert(R), terminal=np.arange(7) == 6).unwrapped.P


def test_pair_rewards_and_float32_probabilities():
    mean_rewards = (P * R).sum(axis=2)
    for rewards in (mean_rewards, sparse.csr_array(mean_rewards)):
        env = make_env(transitions=P.astype(np.float32), rewards=rewards)
        assert exact.solve(env).value == pytest.approx(exact.solve(make_env()).value, rel=1e-5)
    probability_sums = np.add.reduceat(
        env.unwrapped.mdp.probability, env.unwrapped.mdp.first_outcome[:-1]
    )
    assert probability_sums == pytest.approx(1, abs=1e-14)


def test_terminal_state_is_absorbing():
    env = make_env(transitions=[[[0, 1]], [[0, 0]]], rewards=[[3], [0]], terminal=1)
    env.reset()
    assert [env.step(0), env.step(0)] == [(1, 3, True, False, {}), (1, 0, True, False, {})]


def test_single_terminal_state_is_a_bandit():
    env = make_env(transitions=np.ones((1, 3, 1)), rewards=[[0.1, 0.7, 0.2]], terminal=[0])
    assert (exact.solve(env).value, exact.solve(env).route) == (0.7, [(0, 1)])


def test_success_metrics_are_undefined():
    env = make_env(terminal=[6])
    evaluation = exact.evaluate(env, np.full((7, 3), 1 / 3))
    assert np.isnan(evaluation.success_rate)
    assert "success" not in repr(evaluation)
    assert exact.solve(env).steps_to_goal is None


def test_input_arrays_are_copied():
    transitions, rewards, observations = P.copy(), R.copy(), np.arange(7)
    env = make_env(transitions=transitions, rewards=rewards, observations=observations)
    transitions[:], rewards[:], observations[:] = 0, 0, 0
    assert env.unwrapped.P == make_env().unwrapped.P


@pytest.mark.parametrize(
    "options", [{}, {"observation": "one-hot"}, {"observations": [0, 1, 1, 0, 2, 2, 2]}]
)
def test_env_checkers_pass_without_warnings(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make_env(start=START_DISTRIBUTION, terminal=[6], **options).unwrapped)
        sb3_check_env(make_env(start=START_DISTRIBUTION, terminal=[6], **options))


def test_pickled_copy_continues_the_episode():
    env = make_env(transitions=P.astype(np.float32))
    env.reset(seed=0)
    env.step(0)
    cloned_env = pickle.loads(pickle.dumps(env))
    assert [cloned_env.step(1) for _ in range(50)] == [env.step(1) for _ in range(50)]


@pytest.mark.parametrize("observation", ["position", "one-hot", "state"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_matches_sync_vector_env(mode, observation):
    # The random number sequences match only for one env, and only without next-step autoreset.
    is_stochastic = mode is not AutoresetMode.NEXT_STEP
    transitions, rewards = make_random_arrays(3, density=0.6 * is_stochastic)
    rewards[6] = 0
    options = {
        "transitions": transitions,
        "rewards": rewards,
        "start": START_DISTRIBUTION if is_stochastic else 1,
    }
    options |= {"terminal": [6], "observations": [0, 1, 1, 0, 2, 2, 3], "max_episode_steps": 5}
    options |= {"observation": observation, "render_mode": "ansi"}
    n = 1 if is_stochastic else 4
    native_envs = gym.make_vec("FiniteMDP-v0", n, autoreset_mode=mode, **options)
    sync_envs = gym.make_vec("FiniteMDP-v0", n, "sync", {"autoreset_mode": mode}, **options)
    assert type(native_envs).__module__ == "gym_minegrid.vector"
    np.testing.assert_equal(native_envs.reset(seed=0), sync_envs.reset(seed=0))
    for actions in np.random.default_rng(0).integers(3, size=(200, n)):
        native_step, sync_step = native_envs.step(actions), sync_envs.step(actions)
        assert data_equivalence(native_step[:4], sync_step[:4], exact=True)
        assert (native_step[4].keys(), native_envs.render()) == (
            sync_step[4].keys(),
            sync_envs.render(),
        )
        np.testing.assert_equal(
            *(
                list(policy_transitions[4].get("final_obs", ()))
                for policy_transitions in (native_step, sync_step)
            )
        )
        if mode is AutoresetMode.DISABLED and (done_mask := native_step[2] | native_step[3]).any():
            reset_observations = [
                envs.reset(options={"reset_mask": done_mask})[0]
                for envs in (native_envs, sync_envs)
            ]
            np.testing.assert_equal(*reset_observations)


@pytest.mark.parametrize(("n", "density"), [(2, 1), (5, 0.2), (9, 1), (40, 0.5), (300, 1)])
def test_vectorised_sampling_matches_scalar_sampling(n, density):
    transitions, rewards = make_random_arrays(n=n, density=density)
    mdp, rng = (
        make_env(transitions=transitions, rewards=rewards).unwrapped.mdp,
        np.random.default_rng(0),
    )
    pair_indices = rng.integers(3 * n, size=3000)
    boundary_samples = mdp.threshold[mdp.first_outcome[pair_indices]].clip(max=np.nextafter(1, 0))
    for samples in (rng.random(3000), np.zeros(3000), boundary_samples):
        expected = [
            first_outcome + np.argmax(mdp.threshold[first_outcome:] > u)
            for first_outcome, u in zip(
                mdp.first_outcome[pair_indices[:300]], samples, strict=False
            )
        ]
        assert mdp.draw_outcomes(pair_indices, samples)[:300].tolist() == expected
        assert (
            list(map(mdp.draw_outcome, pair_indices[:300].tolist(), samples, strict=False))
            == expected
        )


def test_sparse_and_dense_solver_paths_agree(monkeypatch):
    def compute_results():
        env = make_env(start=START_DISTRIBUTION, terminal=[6], max_episode_steps=20)
        evaluation = exact.evaluate(env, np.full((7, 3), 1 / 3))
        return np.c_[exact.solve(env).action_values, evaluation.gradient, evaluation.visitation]

    expected = compute_results()
    monkeypatch.setattr("gym_minegrid.exact.problem.MAX_NUMPY_EDGES", 0)
    monkeypatch.setattr("gym_minegrid.exact.finite_horizon.MAX_DENSE_STATES", 0)
    assert compute_results() == pytest.approx(expected)


def test_too_many_outcomes_for_the_horizon_are_rejected():
    transitions = np.full((300, 2, 300), 1 / 300)
    with pytest.raises(exact.UnsolvableError, match="180,000 outcomes"):
        exact.solve(
            make_env(transitions=transitions, rewards=transitions, max_episode_steps=100_000)
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_negative_rounding_errors_are_zero(dtype):
    row = np.array([0.9, 0.1, 1 - 0.9 - 0.1], dtype)
    assert row[2] < 0
    mdp = make_env(transitions=[[row]] * 3, rewards=np.ones((3, 1)), start=row).unwrapped.mdp
    assert (mdp.next_state.tolist(), mdp.starts.tolist()) == ([0, 1] * 3, [0, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"coords": [[0, 60_000_000], [0, 0], [0, 0]]},
        {"coords": [[0, 1], [0, 30_000_000], [0, 0]], "terminal": [1]},
        {"coords": [[0, 1], [0, 0], [0, 0]], "observations": [0, 30_000_000]},
    ],
)
def test_mistyped_index_is_rejected_before_allocation(options):
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"[36]0,?000,?00"):
        make_env(transitions=[1.0, 1.0], rewards=[1.0, 1.0], **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e6


def test_noncanonical_csr_is_read_without_being_modified():
    probabilities, indices = [0.25, 0.5, 0.25, 0, 1], [1, 0, 1, 0, 1]
    matrix = sparse.csr_array((probabilities, indices, [0, 3, 5]))
    env = make_env(transitions=matrix, rewards=[[1], [2]])
    assert (matrix.data.tolist(), matrix.indices.tolist()) == (probabilities, indices)
    matrix.data[:] = 0
    assert env.unwrapped.P == {
        0: {0: [(0.5, 0, 1, False), (0.5, 1, 1, False)]},
        1: {0: [(1, 1, 2, False)]},
    }


def test_memory_is_linear_in_outcomes():
    n = 200_000
    ring_transitions = [
        sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n),
        sparse.eye_array(n),
    ]
    tracemalloc.start()
    env = make_env(
        transitions=ring_transitions,
        rewards=np.tile([1.0, 0], (n, 1)),
        max_episode_steps=3,
        gamma=1,
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200 * 2 * n
    assert exact.solve(env).value == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transitions": replace_entry(P, (4, 1), P[4, 1] / 2)},
            "state 4, action 1 must sum to 1, not 0.5",
        ),
        ({"transitions": replace_entry(P, (6, 2), 0)}, "state 6, action 2 must sum to 1, not 0"),
        ({"transitions": replace_entry(P, (3, 2, 0), np.nan)}, "NaN at state 3, action 2"),
        (
            {"transitions": replace_entry(P, (3, 0), [-1, 2, 0, 0, 0, 0, 0])},
            "state 3, action 0 is -1",
        ),
        ({"rewards": replace_entry(R, (5, 1), np.inf)}, "reward of state 5, action 1 is inf"),
        ({"rewards": replace_entry(R[..., 0], (2, 0), np.nan)}, "NaN at state 2, action 0"),
        ({"rewards": replace_entry(R, (5, 1), 1e13)}, "reward of state 5, action 1"),
        ({"transitions": P.transpose(1, 0, 2)}, r"not \(3, 7, 7\).*transpose"),
        ({"transitions": P[:, 0]}, r"transitions must have shape .* not \(7, 7\)"),
        ({"transitions": sparse.eye_array(8, 7)}, "transitions must have shape"),
        ({"transitions": [sparse.eye_array(7), sparse.eye_array(6)]}, "one matrix"),
        ({"transitions": np.zeros((0, 3, 0))}, "transitions must have shape"),
        ({"transitions": [[[1], [0.5, 0.5]]]}, "differ in length"),
        ({"transitions": {0: {0: []}}}, "transitions must be an array of numbers"),
        ({"rewards": R[..., 0].T}, r"rewards must have shape .* not \(3, 7\)"),
        ({"rewards": [sparse.eye_array(7)]}, "rewards must have 7 states and 3 actions"),
        ({"start": 7}, "start takes integers from 0 to 6, not 7"),
        ({"start": -1}, "start takes"),
        ({"start": 0.5}, "start takes"),
        ({"start": [0, 1]}, "start must be one state, or 7 probabilities"),
        ({"start": [0.1] * 7}, "starts must sum to 1, not 0.7"),
        ({"start": replace_entry(np.eye(7)[0], 3, np.nan)}, "state 3 is nan"),
        ({"terminal": [7]}, "terminal takes"),
        ({"terminal": [0, 0, 0, 0, 0, 0, 1]}, "True or False"),
        ({"terminal": [True, False]}, "True or False"),
        ({"observations": [0, 1]}, r"observations must have shape \(7,\)"),
        ({"observations": [0] * 6 + [-1]}, "observations takes"),
        ({"observations": [0] * 6 + [10**12]}, "observations takes"),
        ({"gamma": 1.5}, "gamma"),
    ],
)
def test_invalid_arrays_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_env(**options)


@pytest.mark.parametrize(
    "change",
    [
        {"next_state": np.full(14, 7)},
        {"next_state": np.full(14, 0.5)},
        {"reward": np.zeros(13)},
        {"first_outcome": np.arange(15)[::-1]},
        {"first_outcome": np.r_[0, 99, 2:15]},
        {"n_actions": 3},
        {"n_observations": 6},
        {"starts": np.array([-1])},
        {"pickup": np.zeros(7, int)},
        {"pickup": np.full(7, -2)},
    ],
)
def test_inconsistent_mdp_is_rejected(change):
    with pytest.raises(ValueError, match=r"must|needs|outside"):
        dataclasses.replace(gym.make("Corridor7-v0").unwrapped.mdp, **change)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_round_trip(tmp_path, save):
    options = {"start": START_DISTRIBUTION, "terminal": [6], "gamma": 0.5, "max_episode_steps": 4}
    coo_transitions = sparse.coo_array(P)
    entry_order = np.random.default_rng(0).permutation(coo_transitions.nnz)
    coords = np.array(coo_transitions.coords)[:, entry_order]
    for stored_arrays in (
        {"transitions": P, "rewards": R},
        {"transitions": coo_transitions.data[entry_order], "coords": coords, "rewards": R},
        {"transitions": coo_transitions.data[entry_order], "coords": coords, "rewards": R[*coords]},
    ):
        save(tmp_path / "mine.npz", **stored_arrays, **options)
        env = gym.make("FiniteMDP-v0", **load_mdp(tmp_path / "mine.npz"))
        assert env.unwrapped.P == make_env(**options).unwrapped.P
        assert repr(exact.solve(env)) == repr(exact.solve(make_env(**options)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"reward": R}, "unknown key 'reward'; did you mean 'rewards'"),
        ({}, "no 'rewards'"),
        ({"rewards": sparse.coo_array(R)}, "'rewards' is a pickled object"),
        ({"rewards": R, "observations": None}, "'observations' is a pickled object"),
        ({"rewards": R, "gamma": "0.9"}, "gamma must be an array of numbers"),
        ({"rewards": R, "max_episode_steps": 0}, "max_episode_steps"),
        ({"rewards": R, "max_episode_steps": 2.5}, "max_episode_steps"),
        ({"rewards": np.zeros(2000)}, "the limit is 10,000"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, monkeypatch, arrays, message):
    monkeypatch.setattr(npz, "MAX_FILE_BYTES", 10_000)
    np.savez_compressed(tmp_path / "mine.npz", transitions=P, **arrays)
    with pytest.raises(ValueError, match=f"mine.npz.*{message}"):
        load_mdp(tmp_path / "mine.npz")


def test_corrupt_npz_is_rejected_or_loads_intact(tmp_path):
    path, rng = tmp_path / "mine.npz", np.random.default_rng(0)
    np.savez_compressed(path, transitions=P, rewards=R)
    file_bytes = path.read_bytes()
    bit_flipped_contents = (
        replace_entry(np.frombuffer(file_bytes, np.uint8), offset, rng.integers(256))
        for offset in range(0, len(file_bytes), 3)
    )
    for corrupt_content in (
        b"",
        b"S.G",
        *(file_bytes[:n] for n in range(0, len(file_bytes), 50)),
        *bit_flipped_contents,
    ):
        path.write_bytes(bytes(corrupt_content))
        try:
            loaded_arrays = load_mdp(path)
        except ValueError as error:
            assert "mine.npz" in str(error)  # noqa: PT017
        else:
            np.testing.assert_equal(loaded_arrays, {"transitions": P, "rewards": R})


def test_npz_header_with_huge_shape_is_rejected(tmp_path):
    header = io.BytesIO()
    header_fields = {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 3}
    np.lib.format.write_array_header_1_0(header, header_fields)
    with zipfile.ZipFile(tmp_path / "mine.npz", "w") as archive:
        for key in ("transitions", "rewards"):
            archive.writestr(f"{key}.npy", header.getvalue())
    with pytest.raises(ValueError, match="cannot read"):
        load_mdp(tmp_path / "mine.npz")
