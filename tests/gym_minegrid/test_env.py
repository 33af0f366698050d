import copy
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from gym_minegrid import generate_layout

UP, DOWN, LEFT, RIGHT = range(4)
ENV_IDS = ["MineGrid6x6-v0", "MineGrid-v0", "Corridor7-v0", "ShortCorridor-v0"]


def run_actions(env, actions):
    env.reset(seed=0)
    return [env.step(action) for action in actions]


def collect_rewards(env, actions):
    return [step_result[1] for step_result in run_actions(env, actions)]


@pytest.mark.parametrize("observation", ["position", "one-hot", "state"])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env_checkers_pass_without_warnings(env_id, observation, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(env_id, observation=observation).unwrapped)
        sb3_check_env(gym.make(env_id, observation=observation))


def test_optimal_trajectory_has_reference_return():
    actions = [DOWN, DOWN, RIGHT, RIGHT, RIGHT, DOWN, DOWN, DOWN, RIGHT, RIGHT]
    step_results = run_actions(gym.make("MineGrid6x6-v0"), actions)
    assert [step_result[0] for step_result in step_results] == [
        6,
        12,
        13,
        14,
        15,
        21,
        27,
        33,
        34,
        35,
    ]
    assert sum(
        step_result[1] * 0.99**t for t, step_result in enumerate(step_results)
    ) == pytest.approx(94.115906)
    assert step_results[-1][1:] == (100, True, False, {"is_success": True})


def test_mine_reward_replaces_step_reward():
    step_results = run_actions(gym.make("MineGrid6x6-v0"), [RIGHT, DOWN])
    assert [step_result[1:3] for step_result in step_results] == [(-1, False), (-100, True)]
    assert step_results[-1][4] == {"is_success": False}


def test_edge_gives_step_reward_until_truncation():
    step_results = run_actions(gym.make("MineGrid6x6-v0"), [UP] * 100)
    assert {step_result[:3] for step_result in step_results} == {(0, -1, False)}
    assert [step_result[3] for step_result in step_results] == [False] * 99 + [True]


@pytest.mark.parametrize(
    ("permanent", "expected"), [(False, [5, -1, -1, -1, -1]), (True, [5, -1, -1, -1, 5])]
)
def test_lightning_reward_requires_entering_the_cell(permanent, expected):
    env = gym.make("MineGrid-v0", layout="SL#\n..G", permanent_lightning=permanent)
    for _ in range(2):
        assert collect_rewards(env, [RIGHT, RIGHT, UP, LEFT, RIGHT]) == expected


def test_reward_options():
    reward_options = {"step_reward": 1, "mine_reward": 2, "lightning_reward": 3, "goal_reward": 4}
    env = gym.make("MineGrid-v0", layout="MS.LG", **reward_options)
    assert collect_rewards(env, [RIGHT] * 3) + collect_rewards(env, [LEFT]) == [1, 3, 4, 2]


def test_corridor_terminates_on_final_step():
    env = gym.make("Corridor7-v0")
    assert collect_rewards(env, [0, 0]) == [0, 0.4]
    assert run_actions(env, [0, 1] * 4 + [1] * 4)[-1] == (6, 1, True, True, {"is_success": True})


def test_corridor_of_length_three_is_a_bandit():
    env = gym.make("Corridor7-v0", length=3, left_reward=2, right_reward=-1)
    assert [run_actions(env, [arm])[0][1:3] for arm in (0, 1)] == [(2, True), (-1, True)]


def test_start_and_slip_frequencies():
    env = gym.make("MineGrid-v0", layout="S..\n.S.\n..G", slip=0.3)
    env.reset(seed=0)
    transitions = np.array([(env.reset()[0], env.step(RIGHT)[0]) for _ in range(8000)])
    from_centre = transitions[transitions[:, 0] == 4, 1]
    assert len(from_centre) / len(transitions) == pytest.approx(0.5, abs=0.02)
    frequencies = [np.mean(from_centre == cell) for cell in (5, 1, 7)]
    assert frequencies == pytest.approx([0.7, 0.15, 0.15], abs=0.02)


@pytest.mark.parametrize("action", [1, np.int8(1), np.uint64(1), np.array(1)])
def test_integer_action_types_are_accepted(action):
    assert run_actions(gym.make("MineGrid6x6-v0"), [action])[0][0] == 6


@pytest.mark.parametrize("action", [-1, 4, 1.5, 1.0, None, "1", True, [1], np.array([1])])
def test_invalid_action_raises_and_keeps_state(action):
    env, other_env = (gym.make("MineGrid6x6-v0", slip=0.5, max_episode_steps=3) for _ in range(2))
    env.reset(seed=0)
    with pytest.raises(ValueError, match=r"0 \(up\), 1 \(down\), 2 \(left\), 3 \(right\)"):
        env.step(action)
    assert [env.step(UP) for _ in range(3)] == run_actions(other_env, [UP] * 3)


@pytest.mark.parametrize("slip", [0, 0.5])
@pytest.mark.parametrize("action", [UP, RIGHT])
def test_step_before_reset_raises(slip, action):
    with pytest.raises(gym.error.ResetNeeded):
        gym.make("MineGrid6x6-v0", slip=slip).step(action)


def test_seed_reproduces_released_trajectory():
    env = gym.make("MineGrid-v0", layout="S.S.\n.S..\n...G", slip=0.5)
    cells = [env.reset(seed=7)[0]]
    for _ in range(4):
        cells += [env.step(action)[0] for action in (LEFT, DOWN, UP)] + [env.reset()[0]]
    assert cells == [2, 1, 5, 4, 0, 0, 0, 0, 5, 9, 10, 11, 0, 4, 8, 4, 5]


def test_short_corridor_reverses_actions_and_aliases_states():
    env = gym.make("ShortCorridor-v0")
    step_results = run_actions(env, [0, 1, 1, 1, 0, 1])
    assert [step_result[:3] for step_result in step_results] == [(0, -1, False)] * 5 + [
        (0, -1, True)
    ]
    state_steps = run_actions(gym.make("ShortCorridor-v0", observation="state"), [0, 1, 1, 1, 0, 1])
    assert [step_result[0] for step_result in state_steps] == [0, 1, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("env_id", "option"),
    [
        ("MineGrid-v0", {"slip": 1.5}),
        ("MineGrid-v0", {"slip": "0.1"}),
        ("MineGrid-v0", {"goal_reward": float("nan")}),
        ("MineGrid-v0", {"observation": "onehot"}),
        ("MineGrid-v0", {"permanent_lightning": "no"}),
        ("MineGrid-v0", {"layout": 5}),
        ("Corridor7-v0", {"length": 2}),
        ("Corridor7-v0", {"length": 10**12}),
        ("Corridor7-v0", {"start": 6}),
    ],
)
def test_invalid_option_is_named(env_id, option):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(option))} must be"):
        gym.make(env_id, **option)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_continues_the_episode(clone):
    env = gym.make("MineGrid-v0", layout="SL...\n....G", slip=0.2, render_mode="rgb_array")
    run_actions(env, [RIGHT])
    frame = env.render()
    other_env = clone(env)
    assert np.array_equal(other_env.render(), frame)
    actions = [LEFT, RIGHT] * 10
    assert [other_env.step(action) for action in actions] == [
        env.step(action) for action in actions
    ]


def test_observations_match_ansi_rendering():
    def collect_lightning(**options):
        env = gym.make("MineGrid-v0", layout="L.#\nLSG", render_mode="ansi", **options)
        return run_actions(env, [LEFT, RIGHT])[-1][0], env.render()

    assert collect_lightning() == (4, "L.#\n.RG\n")
    assert collect_lightning(observation="state")[0] == 0b10 * 6 + 4
    assert collect_lightning(observation="one-hot")[0].tolist() == [0, 0, 0, 0, 1, 0]


def test_toy_text_tables_match_frozen_lake():
    frozen_lake_env = gym.make("FrozenLake-v1").unwrapped
    layout = ["S...", ".M.M", "...M", "M..G"]
    reward_options = {"step_reward": 0, "mine_reward": 0, "goal_reward": 1}
    minegrid_env = gym.make("MineGrid-v0", layout=layout, slip=2 / 3, **reward_options).unwrapped

    def merge_outcomes(outcomes):
        return {
            outcome[1:]: sum(
                other_outcome[0] for other_outcome in outcomes if other_outcome[1:] == outcome[1:]
            )
            for outcome in outcomes
        }

    assert np.array_equal(minegrid_env.initial_state_distrib, frozen_lake_env.initial_state_distrib)
    for state in range(16):
        for action, lake_action in enumerate([3, 1, 0, 2]):
            assert merge_outcomes(minegrid_env.P[state][action]) == pytest.approx(
                merge_outcomes(frozen_lake_env.P[state][lake_action])
            )


def test_toy_text_tables_need_full_state():
    with pytest.raises(AttributeError, match="observation='state'"):
        _ = gym.make("MineGrid6x6-v0").unwrapped.P
    transition_table = gym.make("MineGrid6x6-v0", observation="state").unwrapped.P
    assert len(transition_table) == 144
    assert transition_table[14][RIGHT] == [(1, 36 + 15, 5, False)]
    assert transition_table[36 + 14][RIGHT] == [(1, 36 + 15, -1, False)]


def test_largest_map_steps_and_renders():
    layout = generate_layout(1000, 1000, lightning=1000, seed=0)
    env = gym.make("MineGrid-v0", layout=layout, render_mode="rgb_array")
    assert run_actions(env, [DOWN])[0][0] == 1000
    assert max(env.render().shape) <= 2000
    with pytest.raises(ValueError, match="64 bits"):
        gym.make("MineGrid-v0", layout="S" + "L" * 70 + "G", observation="state")


def test_builtin_envs_import_no_heavy_modules():
    script_source = """
import sys, gymnasium as gym
from gym_minegrid import exact
for name in "Corridor7-v0", "ShortCorridor-v0", "MineGrid6x6-v0":
    env = gym.make(name); env.reset(); env.step(0); exact.solve(env).steps_to_goal
print({"torch", "pygame", "numba", "scipy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script_source], text=True) == "set()\n"
