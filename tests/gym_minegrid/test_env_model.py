"""`read_env`, tested against stepping the env."""

import copy
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv
from stable_baselines3.common.monitor import Monitor

from gym_minegrid import exact
from gym_minegrid.env import CorridorEnv, MineGridEnv
from gym_minegrid.env_model import UnsolvableError, get_declared_gamma, read_env

_rng = np.random.default_rng(0)
_weights = _rng.random((9, 3, 9)) * (_rng.random((9, 3, 9)) < 0.5) + np.eye(9)[:, None] / 9
MDP_ARRAYS = {
    "transitions": _weights / _weights.sum(axis=2, keepdims=True),
    "rewards": _rng.normal(size=(9, 3, 9)),
    "start": [0.2, 0, 0.5, 0.3, 0, 0, 0, 0, 0],
    "terminal": [8],
    "ignore_terminal_rewards": True,
}
UNMODIFIED_ENVS = [
    ("FrozenLake-v1", {}),
    ("FrozenLake-v1", {"is_slippery": False}),
    ("FrozenLake-v1", {"success_rate": 1.0, "desc": ["SFS", "HFG"]}),
    ("FrozenLake8x8-v1", {"success_rate": 0.7, "reward_schedule": (3, -2, -0.1)}),
    ("CliffWalking-v1", {"max_episode_steps": 50}),
    ("CliffWalkingSlippery-v1", {"max_episode_steps": 50}),
    ("Taxi-v4", {}),
    ("Taxi-v4", {"is_rainy": True}),
    ("MineGrid6x6-v0", {}),
    ("MineGrid6x6-v0", {"slip": 1, "observation": "one-hot"}),
    ("MineGrid-v0", {"layout": "SLS\nL.M\nS.G", "slip": 0.3, "observation": "state"}),
    ("Corridor7-v0", {}),
    ("ShortCorridor-v0", {}),
    ("ShortCorridor-v0", {"observation": "state"}),
    ("FiniteMDP-v0", MDP_ARRAYS),
    ("FiniteMDP-v0", MDP_ARRAYS | {"observations": [0, 1, 2] * 3, "observation": "one-hot"}),
]


def find_first_above(thresholds, u):
    return next(
        (index for index, threshold in enumerate(thresholds) if threshold > u), len(thresholds) - 1
    )


@pytest.mark.parametrize(("env_id", "options"), UNMODIFIED_ENVS)
def test_sampling_the_tables_matches_stepping(env_id, options):
    env = Monitor(gym.make(env_id, **options))
    env.reset(seed=0)
    model, rng = read_env(env), copy.deepcopy(env.np_random)
    assert (model.rollout_fallback_reason, model.monitors) == ("", (env,))
    mdp, state, collected_mask, elapsed_steps = model.mdp, model.state, 0, 0
    for action in np.random.default_rng(1).integers(mdp.n_actions, size=1500).tolist():
        start, stop = mdp.first_outcome[state * mdp.n_actions + action :][:2]
        u = rng.random() if model.draws_on_step else 0
        outcome = start + find_first_above(mdp.threshold[start:stop], u)
        state, reward, elapsed_steps = (
            mdp.next_state[outcome],
            mdp.reward[outcome],
            elapsed_steps + 1,
        )
        if (pickup := mdp.pickup[state]) >= 0 and not collected_mask >> pickup & 1:
            collected_mask, reward = collected_mask | 1 << pickup, mdp.pickup_reward
        expected_observation = (
            collected_mask * mdp.n_states + state
            if model.observes_pickups
            else mdp.observation[state]
        )

        observation, *step_fields, info = env.step(action)
        assert (observation.argmax() if model.one_hot else observation) == expected_observation
        assert step_fields == [
            reward,
            mdp.terminated[outcome],
            elapsed_steps == model.max_episode_steps,
        ]
        assert info.get("is_success") == (mdp.success[outcome] if model.reports_success else None)
        if step_fields[1] or step_fields[2]:
            env.reset()
            u = rng.random() if model.draws_on_reset else 0
            state, collected_mask, elapsed_steps = (
                mdp.starts[find_first_above(mdp.start_threshold, u)],
                0,
                0,
            )
        assert model.state == state
    assert rng.random() == env.np_random.random()


@pytest.mark.parametrize("env_id", ["MineGrid6x6-v0", "FrozenLake-v1"])
def test_copies_share_one_mdp_and_accept_a_start_state(env_id):
    env = gym.make(env_id)
    env.reset(seed=0)
    assert read_env(copy.deepcopy(env)).mdp is read_env(env).mdp
    read_env(env).set_start_state(14)
    assert read_env(env).state == 14
    assert env.step(2)[0] in (10, 13, 14, 15)


class FrozenLakeSubclass(FrozenLakeEnv):
    pass


class TabularEnv(gym.Env):
    """A third-party env with toy-text tables: one step with reward 1."""

    def __init__(self):
        self.observation_space = self.action_space = gym.spaces.Discrete(1)
        self.P, self.initial_state_distrib = {0: {0: [(1, 0, 1, True)]}}, [1]

    def step(self, action):
        return 0, self.get_reward(action), True, False, {}

    def get_reward(self, action):
        return self.P[0][action][0][2]


def patch_method(env, name):
    setattr(env.unwrapped, name, lambda *_: None)
    return env


def make_rounded_env():
    env = gym.make("FrozenLake-v1")
    env.unwrapped.P[0][0] = [(0.333333, state, 0, False) for state in (0, 1, 4)]
    return env


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (TabularEnv, "TabularEnv.step may have effects"),
        (lambda: wrappers.RecordEpisodeStatistics(CorridorEnv()), "RecordEpisodeStatistics"),
        (lambda: type("Mine", (Monitor,), {})(CorridorEnv()), "wrapper Mine"),
        (lambda: wrappers.TimeLimit(Monitor(CorridorEnv()), 5), "inside a TimeLimit"),
        (lambda: Monitor(Monitor(CorridorEnv())), "more than one"),
        (lambda: Monitor(CorridorEnv(), info_keywords=("is_success",)), "keywords"),
        (lambda: CorridorEnv(render_mode="human"), "window"),
        (make_rounded_env, "rounded"),
    ],
)
def test_rollout_fallback_reason(make, reason):
    assert reason in read_env(make()).rollout_fallback_reason


def test_class_level_step_patch_is_rejected(monkeypatch):
    patched_step = functools.wraps(FrozenLakeEnv.step)(lambda self, action: (0, 1, True, False, {}))
    monkeypatch.setattr(FrozenLakeEnv, "step", patched_step)
    with pytest.raises(UnsolvableError, match="replaces the step"):
        read_env(gym.make("FrozenLake-v1"))


@pytest.mark.parametrize("target", ["subclass", "instance", "class"])
@pytest.mark.parametrize(
    ("env_class", "name"),
    [
        *((MineGridEnv, name) for name in ("step", "reset", "_observe", "_cache_outcome")),
        *((TaxiEnv, name) for name in ("step", "reset", "encode", "decode")),
        (FrozenLakeEnv, "step"),
    ],
)
def test_overridden_method_is_rejected(env_class, name, target, monkeypatch):
    original_method = getattr(env_class, name)
    patched_step = functools.wraps(original_method)(
        lambda *args, **kwargs: original_method(*args, **kwargs)
    )
    env = (type("Custom", (env_class,), {}) if target == "subclass" else env_class)()
    assert read_env(env).rollout_fallback_reason == ""
    monkeypatch.setattr(env if target == "instance" else type(env), name, patched_step)
    with pytest.raises(UnsolvableError, match=f"`{name}` has been replaced"):
        read_env(env)


@pytest.mark.parametrize(
    ("env_id", "target"),
    [
        ("FrozenLake-v1", "gymnasium.core.Env.reset"),
        ("FrozenLake-v1", "gymnasium.core.Wrapper.step"),
        ("Corridor7-v0", "gym_minegrid.mdp.model.MDP.read_outcome"),
        ("Corridor7-v0", "gym_minegrid.mdp.model.MDP.draw_starts"),
    ],
)
def test_patched_dependency_is_rejected(env_id, target, monkeypatch):
    read_env(env := gym.make(env_id))
    monkeypatch.setattr(target, lambda *args, **kwargs: 0)
    with pytest.raises(UnsolvableError):
        read_env(env)


@pytest.mark.parametrize(
    ("env_class", "name"),
    [
        (CorridorEnv, "state"),
        (CorridorEnv, "collected"),
        (FrozenLakeSubclass, "s"),
    ],
)
def test_property_that_intercepts_state_is_rejected(env_class, name):
    constant_property = property(lambda self: 0, lambda self, value: None)
    with pytest.raises(UnsolvableError, match=f"`{name}`"):
        read_env(type("Custom", (env_class,), {name: constant_property})())


@pytest.mark.parametrize("name", ["step", "reset", "get_reward"])
def test_override_in_third_party_subclass_is_rejected(name):
    assert exact.solve(TabularEnv()).value == 1
    with pytest.raises(UnsolvableError, match=f"`{name}`"):
        read_env(type("Penalised", (TabularEnv,), {name: lambda *_: -4})())


@pytest.mark.parametrize("env_class", [CorridorEnv, FrozenLakeEnv, TabularEnv])
def test_subclass_with_unchanged_dynamics_is_accepted(env_class):
    methods = dict.fromkeys(["render", "close", "describe"], lambda self: None)
    subclass = type("Custom", (env_class,), methods)
    assert exact.solve(subclass(), 0.9).value == exact.solve(env_class(), 0.9).value


def test_negative_rounding_error_in_p_is_zero():
    env = TabularEnv()
    env.P[0][0] = [(0.9, 0, 1, True), (0.1, 0, 2, True), (1 - 0.9 - 0.1, 0, 3, True)]
    assert exact.solve(env).value == pytest.approx(1.1)


def test_external_action_masks_are_rejected():
    from sb3_contrib.common.wrappers import ActionMasker

    class MaskedCorridorEnv(CorridorEnv):
        def action_masks(self):
            return np.array([True, False])

    bandit_env = ActionMasker(gym.make("Corridor7-v0", length=3), MaskedCorridorEnv.action_masks)
    for env in (
        bandit_env,
        Monitor(bandit_env),
        MaskedCorridorEnv(),
        patch_method(FrozenLakeSubclass(), "action_masks"),
    ):
        with pytest.raises(UnsolvableError, match="action masks"):
            exact.solve(env)


@pytest.mark.parametrize("clone", [lambda env: env, lambda env: pickle.loads(pickle.dumps(env))])
def test_dynamics_are_read_only(clone):
    env = gym.make("Corridor7-v0").unwrapped
    env.P[2][0]
    env, other_env = clone(env), CorridorEnv(length=5)
    mdp_arrays = [array for array in vars(env.mdp).values() if isinstance(array, np.ndarray)]
    mdp_arrays += [env.mdp.threshold, env.mdp.start_threshold]
    assert len(mdp_arrays) >= 12
    for array in (*mdp_arrays, env.world.tiles, env.initial_state_distrib):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
    with pytest.raises(TypeError, match="read-only"):
        env.P[2][0] = []
    for owner in (env, gym.make_vec("Corridor7-v0", 2)):
        for name in ("world", "mdp", "observation_mode"):
            with pytest.raises(AttributeError):
                setattr(owner, name, getattr(other_env, name))
    assert env.world.mdp is env.mdp


@pytest.mark.parametrize("name", ["action_space", "observation_space"])
def test_replaced_space_is_rejected(name):
    for env in (CorridorEnv(), gym.Wrapper(CorridorEnv()), gym.make("FrozenLake-v1")):
        setattr(env, name, gym.spaces.Discrete(1))
        with pytest.raises(UnsolvableError, match="spaces"):
            exact.solve(env)


def test_adapter_env_is_rejected():
    with pytest.raises(UnsolvableError, match="Adapter"):
        exact.solve(type("Adapter", (gym.Env,), {"unwrapped": CorridorEnv()})())


def test_out_of_range_state_raises():
    env = gym.make("FrozenLake-v1")
    env.unwrapped.s = 16
    with pytest.raises(ValueError, match="between 0 and 15"):
        _ = read_env(env).state


def test_assigned_gamma_is_propagated():
    env = gym.make("Corridor7-v0")
    exact.solve(env)
    env.unwrapped.gamma = 0.5
    assert (
        read_env(env).mdp.gamma == env.unwrapped.world.mdp.gamma == get_declared_gamma(env) == 0.5
    )
    assert exact.solve(env).value == pytest.approx(0.2)
    assert (env.metadata["gamma"], CorridorEnv().metadata["gamma"]) == (0.5, 0.9)
    with pytest.raises(ValueError, match="gamma"):
        env.unwrapped.gamma = 2


def test_discount_is_declared_in_metadata_only():
    frozen_lake_env = gym.make("FrozenLake-v1", is_slippery=False)
    assert get_declared_gamma(wrappers.NormalizeReward(frozen_lake_env, gamma=0.5)) is None
    frozen_lake_env.unwrapped.gamma = 0.1  # an attribute named gamma that is not a discount factor
    assert exact.solve(frozen_lake_env).value == 1
    frozen_lake_env.unwrapped.metadata = frozen_lake_env.metadata | {"gamma": 0.95}
    assert exact.solve(frozen_lake_env).value == pytest.approx(0.95**5)
    frozen_lake_env.unwrapped.metadata["gamma"] = 1.4
    with pytest.raises(ValueError, match="metadata"):
        get_declared_gamma(frozen_lake_env)


def test_legacy_isd_attribute_is_read():
    env = FrozenLakeSubclass(is_slippery=False)
    env.isd = np.eye(16)[14]
    del env.initial_state_distrib
    assert exact.solve(env, 0.5).value == 1


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, np.transpose])
def test_dense_p_error_suggests_finite_mdp(convert):
    env = FrozenLakeSubclass()
    env.P = convert(np.full((16, 4, 16), 1 / 16))
    with pytest.raises(UnsolvableError, match="FiniteMDP-v0"):
        exact.solve(env)
