"""REINFORCE wherever SB3 users expect an algorithm to work."""

import copy
import inspect
import tempfile
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common import env_util, envs
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm import tqdm

from gym_minegrid import exact, generate_layout
from minegrid_agents import (
    REINFORCE,
    Episodes,
    ExactEvalCallback,
    action_probabilities,
    make_vec_env,
)
from minegrid_agents.policies import MlpPolicy


def make_model(**options):
    return REINFORCE("MlpPolicy", options.pop("env", "Corridor7-v0"), **{"seed": 0, **options})


def get_weights(model):
    return model.policy.parameters_to_vector()


class BanditEnv(gym.Env):
    """A one-step env with two cues. The reward is minus the action's distance from the cue."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        distinct_cues = {str(cue): cue for cue in (observation_space.sample() for _ in range(9))}
        self.cues = list(distinct_cues.values())[:2]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.cues[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype))
        reward = -float(np.abs(action - self.cue).mean())
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Discrete(3),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
        spaces.Box(-1, 3, (2, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "observations",
    [
        spaces.Discrete(3),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(3),
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-1, 1, (2,))),
    ],
    ids=lambda space: type(space).__name__,
)
def test_it_learns_in_every_space(observations, actions):
    policy = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    env = env_util.make_vec_env(lambda: BanditEnv(observations, actions), 16)
    model = REINFORCE(policy, env, seed=0).learn(1200)
    for cue_index, cue in enumerate(env.get_attr("cues")[0]):
        assert np.abs(model.predict(cue, deterministic=True)[0] - cue_index).mean() < 0.35


@pytest.mark.parametrize(
    ("policy", "make_env"),
    [
        ("CnnPolicy", lambda: envs.FakeImageEnv(screen_height=36, screen_width=36)),
        ("MultiInputPolicy", envs.SimpleMultiObsEnv),
        ("MlpPolicy", lambda: gym.make("Pendulum-v1", max_episode_steps=10)),
        ("MlpPolicy", lambda: gym.make("CartPole-v1")),
        ("MlpPolicy", lambda: gym.make("MineGrid6x6-v0")),
        ("TabularPolicy", lambda: gym.make("FrozenLake-v1")),
    ],
)
def test_save_load_and_resume(policy, make_env, tmp_path):
    model = REINFORCE(policy, make_env(), episodes_per_update=2, seed=0)
    initial_weights = get_weights(model)
    model.learn(300 if policy == "TabularPolicy" else 30).save(tmp_path / "model")
    loaded_model = REINFORCE.load(tmp_path / "model", make_env())
    assert np.array_equal(get_weights(loaded_model), get_weights(model))
    # Training on `episodes` gives identical weights only if the optimizer and
    # critic states were restored.
    episodes = model.collect()
    episodes.rewards[-1] = 1
    for candidate_model in (model, loaded_model):
        candidate_model.train(episodes)
    assert np.array_equal(get_weights(loaded_model), get_weights(model))
    assert not np.array_equal(initial_weights, get_weights(model))

    initial_timesteps = loaded_model.num_timesteps
    assert loaded_model.learn(10, reset_num_timesteps=False).num_timesteps >= initial_timesteps + 10
    observation = make_env().reset(seed=0)[0]
    model.policy.save(tmp_path / "policy.pt")
    loaded_policy = type(model.policy).load(tmp_path / "policy.pt", "cpu")
    actions = [
        candidate_model.predict(observation, deterministic=True)[0]
        for candidate_model in (loaded_policy, model)
    ]
    assert np.array_equal(*actions)


class DropoutPolicy(MlpPolicy):
    def _make_actor(self):
        return th.nn.Sequential(th.nn.Dropout(0.2), *super()._make_actor())


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize(
    ("policy", "observation", "options"),
    [
        ("MlpPolicy", "position", {}),
        ("MlpPolicy", "one-hot", {"gae_lambda": 0.9, "epochs": 2}),
        ("MlpPolicy", "one-hot", {"backend": "torch"}),
        ("TabularPolicy", "position", {}),
        (DropoutPolicy, "position", {}),
    ],
)
def test_a_loaded_model_resumes_like_the_original(policy, observation, options, seed, tmp_path):
    env = gym.make("MineGrid6x6-v0", observation=observation)
    model = REINFORCE(policy, env, seed=seed, **options).learn(100)
    model.lr_schedule = lambda progress_remaining: 0.01 * progress_remaining
    model.save(tmp_path / "model")
    expected = get_weights(model.learn(100))
    assert np.array_equal(get_weights(REINFORCE.load(tmp_path / "model", env).learn(100)), expected)
    assert not np.array_equal(
        get_weights(REINFORCE.load(tmp_path / "model", env, seed=7).learn(100)), expected
    )


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_a_setting_that_is_assigned_is_applied(backend):
    model = make_model(backend=backend, learning_rate_decay=0).learn(100)
    model.learning_rate, initial_weights = 0, get_weights(model)
    assert np.array_equal(get_weights(model.learn(100)), initial_weights)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0

    def start_learning(values, _):
        values["self"].learning_rate = 0.01
        return True

    assert not np.array_equal(get_weights(model.learn(100, start_learning)), initial_weights)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.01
    assert all(parameter.grad.any() for parameter in model.policy.parameters())


def test_gamma_defaults_to_the_declared_discount():
    env = gym.make("CartPole-v1")
    assert make_model(env=gym.wrappers.NormalizeReward(env, gamma=0.5)).gamma == 0.99
    env.unwrapped.gamma = 0.1  # an attribute named gamma that is not a discount factor
    assert make_model(env=env).gamma == 0.99
    env.unwrapped.metadata = env.unwrapped.metadata | {"gamma": 0.95}
    assert make_model(env=gym.wrappers.NormalizeReward(env, gamma=0.5)).gamma == 0.95
    assert make_model(env=env, gamma=0).gamma == 0


@pytest.mark.parametrize("env_id", ["Corridor7-v0", "CartPole-v1"])
@pytest.mark.parametrize("shared", [True, False])
def test_the_policy_gives_values_as_sb3s_do(env_id, shared):
    options = {"share_features_extractor": shared, "ortho_init": True}
    model = make_model(env=env_id, policy_kwargs=options)
    initial_weights = model.policy.actor[0].weight
    th.testing.assert_close(
        initial_weights.T @ initial_weights, 2 * th.eye(initial_weights.shape[1])
    )
    obs, actions = map(th.as_tensor, model.learn(300).collect()[:2])
    values = model.policy.predict_values(obs)
    assert (values.shape, values.dtype, bool(values.any())) == ((len(obs), 1), th.float32, True)
    assert th.equal(model.policy.evaluate_actions(obs, actions)[0], values)


def test_a_strict_monitor_works_with_several_envs():
    env = env_util.make_vec_env("CartPole-v1", 2, monitor_kwargs={"allow_early_resets": False})
    assert make_model(env=env).learn(200).learn(200, reset_num_timesteps=False).num_timesteps >= 400


def test_sb3_logdir_is_respected(tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path / "logs"))
    assert make_model().learn(10).logger.get_dir() == str(tmp_path / "logs")


def test_load_needs_no_env_and_rejects_a_newer_format(tmp_path):
    make_model().learn(2000).save(tmp_path / "model")
    loaded_model = REINFORCE.load(tmp_path / "model")
    assert (loaded_model.predict(2, deterministic=True)[0].tolist(), loaded_model.gamma) == (1, 0.9)
    with pytest.raises(ValueError, match="needs an env"):
        loaded_model.learn(10)
    loaded_model.set_env(gym.make("Corridor7-v0", right_reward=9))
    assert loaded_model.learn(100).ep_info_buffer[-1]["r"] == 9
    with pytest.raises(ValueError, match="newer"):
        REINFORCE.load(tmp_path / "model", format_version=99)


@pytest.mark.parametrize("env_id", ["Corridor7-v0", "CartPole-v1"])
def test_a_deep_copy_trains_on_as_the_original_does(env_id):
    model = make_model(env=env_id, verbose=1).learn(100)
    model_copy = copy.deepcopy(model)
    assert np.array_equal(get_weights(model.learn(100)), get_weights(model_copy.learn(100)))


def test_set_parameters_copies_the_actor_and_critic():
    source_model, target_model = make_model().learn(500), make_model(seed=1).learn(100)
    target_model.set_parameters(source_model.get_parameters())
    assert np.array_equal(get_weights(target_model), get_weights(source_model))
    assert np.array_equal(target_model.policy.value_table, source_model.policy.value_table)


@pytest.mark.parametrize("env_id", ["MineGrid6x6-v0", "CartPole-v1", "Pendulum-v1"])
def test_the_seed_decides_the_result(env_id):
    run_weights = [get_weights(make_model(env=env_id, seed=seed).learn(300)) for seed in (0, 0, 1)]
    assert np.array_equal(run_weights[0], run_weights[1])
    assert not np.array_equal(run_weights[0], run_weights[2])


@pytest.mark.parametrize("callback", [None, lambda *_: True])
def test_schedules_see_the_progress_at_each_batch(callback):
    recorded_values = []
    model = make_model(
        learning_rate=lambda progress_remaining: recorded_values.append(progress_remaining) or 0.0,
        ent_coef=lambda progress_remaining: progress_remaining,
    )
    initial_weights = get_weights(model)
    model.learn(1000, callback)
    assert np.array_equal(get_weights(model), initial_weights)
    assert len(set(recorded_values)) == model._n_updates
    assert recorded_values == sorted(recorded_values, reverse=True)
    assert 0 < recorded_values[-1] < 0.1


def test_annealing_ends_at_80_percent_of_the_budget():
    bandit_env = gym.make("Corridor7-v0", length=3)
    model, coefficients = make_model(env=bandit_env, ent_coef=1.0, ent_schedule="anneal"), []
    model.learn(100, lambda *_: coefficients.append(model.scheduled()[1]) or True)
    assert [coefficients[0], coefficients[40], coefficients[80]] == pytest.approx([1, 0.5, 0])


def test_sb3_callbacks(tmp_path, monkeypatch):
    monkeypatch.setattr(sb3_callbacks, "tqdm", tqdm)  # SB3's tqdm.rich emits a warning
    threshold_callback = sb3_callbacks.StopTrainingOnRewardThreshold(0.95)
    eval_callback = sb3_callbacks.EvalCallback(
        Monitor(gym.make("Corridor7-v0")),
        threshold_callback,
        eval_freq=500,
        best_model_save_path=tmp_path,
    )
    other_callbacks = [
        sb3_callbacks.CheckpointCallback(400, tmp_path),
        sb3_callbacks.LogEveryNTimesteps(100),
    ]
    model = make_model().learn(
        50_000, [eval_callback, *other_callbacks, sb3_callbacks.ProgressBarCallback()]
    )
    assert model.num_timesteps in range(500, 5000, 500)
    assert REINFORCE.load(tmp_path / "rl_model_400_steps").num_timesteps == 400
    assert REINFORCE.load(tmp_path / "best_model").predict(2, deterministic=True)[0] == 1

    model.learn(50_000, sb3_callbacks.StopTrainingOnMaxEpisodes(20))
    assert 40 <= model.num_timesteps <= 240


def test_callback_order():
    events = []

    class EventRecorder(sb3_callbacks.BaseCallback):
        def _on_step(self):
            events.append("s")
            return True

    for hook, mark in zip(
        ["training_start", "rollout_start", "rollout_end", "training_end"], "<[]>", strict=True
    ):
        setattr(EventRecorder, f"_on_{hook}", lambda self, mark=mark: events.append(mark))
    env = make_vec_env("Corridor7-v0", 2, env_kwargs={"length": 3})
    make_model(env=env, episodes_per_update=4).learn(7, EventRecorder())
    assert "".join(events) == "<[ss][ss]>"


def test_logs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    make_model(verbose=1).learn(100, progress_bar=True)
    captured_output = capsys.readouterr()
    assert "ep_rew_mean" in captured_output.out
    assert "100/100" in captured_output.err
    assert not list(tmp_path.iterdir())

    make_model(tensorboard_log=str(tmp_path)).learn(3000, log_interval=10)
    event_accumulator = EventAccumulator(str(tmp_path / "REINFORCE_1")).Reload()
    assert {"train/policy_loss", "train/entropy_loss", "time/fps"} < set(
        event_accumulator.Tags()["scalars"]
    )
    assert event_accumulator.Scalars("rollout/success_rate")[-1].value > 0.9

    model = make_model()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(1000, log_interval=1)
    assert len((tmp_path / "progress.csv").read_text().splitlines()) == 1 + model._n_updates


def test_subprocesses_give_the_same_model():
    subprocess_env = env_util.make_vec_env(
        "gym_minegrid:Corridor7-v0", 2, vec_env_cls=SubprocVecEnv
    )
    remote_model, expected = (
        make_model(env=env).learn(300) for env in (subprocess_env, make_vec_env("Corridor7-v0", 2))
    )
    subprocess_env.close()
    assert remote_model.gamma == 0.9
    assert np.array_equal(get_weights(remote_model), get_weights(expected))


def test_vec_normalize(tmp_path):
    env = VecNormalize(make_vec_env("Corridor7-v0", 2, env_kwargs={"observation": "one-hot"}))
    model = make_model(env=env).learn(3000)
    policy = action_probabilities(model)
    assert exact.evaluate(gym.make("Corridor7-v0"), policy).value > 0.7
    model.save(tmp_path / "model")
    assert np.array_equal(action_probabilities(REINFORCE.load(tmp_path / "model", env)), policy)
    with pytest.raises(ValueError, match="VecNormalize"):
        action_probabilities(REINFORCE.load(tmp_path / "model"))


def test_wrappers_and_monitor_files_are_never_skipped(tmp_path):
    assert "from its tables" in make_model(env=gym.make("Corridor7-v0")).backend_reason
    transformed_env = gym.wrappers.TransformReward(
        gym.make("Corridor7-v0"), lambda reward: reward == 0.4
    )
    assert make_model(env=transformed_env).learn(2000).predict(2, deterministic=True)[0] == 0
    model = make_model(env=Monitor(gym.make("Corridor7-v0"), str(tmp_path / "run"))).learn(200)
    monitor_lines = (tmp_path / "run.monitor.csv").read_text().splitlines()[2:]
    assert sum(int(row.split(",")[1]) for row in monitor_lines) == model.num_timesteps


def test_frozen_layers_and_other_optimizers_are_respected():
    model = make_model()
    frozen_weight = model.policy.actor[0].requires_grad_(False).weight
    initial_weights = frozen_weight.clone()
    model.learn(100)
    assert th.equal(frozen_weight, initial_weights)
    for options in ({"optimizer_kwargs": {"weight_decay": 1.0}}, {"activation_fn": th.nn.Tanh}):
        other_model = make_model(policy_kwargs=options).learn(100)
        assert not np.allclose(get_weights(other_model), get_weights(make_model().learn(100)))


def test_a_large_map_trains_the_same_on_both_paths():
    env = gym.make("MineGrid-v0", layout=generate_layout(40, 40, seed=0))
    run_weights = [
        get_weights(make_model(env=env).learn(600, callback))
        for callback in (None, lambda *_: True)
    ]
    assert np.array_equal(*run_weights)


def test_an_endless_episode_is_an_error():
    env = gym.make("MineGrid-v0", layout="S" + "." * 500 + "G", max_episode_steps=-1)
    with pytest.raises(RuntimeError, match=r"not ended after 2,000 steps.*TimeLimit"):
        make_model(env=env, max_episode_length=2000).learn(10)


@pytest.mark.parametrize(
    "setting",
    [
        {"learning_rate": -1},
        {"learning_rate": float("nan")},
        {"learning_rate": lambda progress_remaining: None},
        {"ent_coef": lambda progress_remaining: -progress_remaining},
        {"gamma": 1.1},
        {"episodes_per_update": 0},
        {"episodes_per_update": 2.5},
        {"baseline": "critc"},
        {"baseline": "leave-one-out", "episodes_per_update": 1},
        {"critic_rate": 2},
        {"returns": None},
        {"ent_coef": "0.1"},
        {"discount_gradient": "no"},
        {"gae_lambda": 0.9, "baseline": "none"},
        {"gae_lambda": 2},
        {"epochs": 0},
        {"clip_range": -0.2},
        {"max_grad_norm": 0},
        {"natural_gradient": True},
        {"backend": "numba"},
        {"backend": "compiled", "policy_kwargs": {"activation_fn": th.nn.Tanh}},
        {"seed": -1},
    ],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        make_model(**setting)


@pytest.mark.parametrize(
    "option",
    [
        {"net_arch": 64},
        {"net_arch": {"qf": [8]}},
        {"net_arch": [100_000, 100_000]},
        {"activation_fn": th.nn.ReLU()},
        {"optimizer_class": "adam"},
        {"log_std_init": float("nan")},
        {"squash_output": True},
    ],
)
def test_bad_policy_options_are_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        make_model(policy_kwargs=option)


def test_a_table_warns_of_a_networks_options_and_of_nothing_else(tmp_path):
    with pytest.warns(UserWarning, match="ignores net_arch and ortho_init"):
        REINFORCE(
            "TabularPolicy", "Corridor7-v0", policy_kwargs={"net_arch": [8], "ortho_init": True}
        )
    with warnings.catch_warnings(action="error"):
        policy = REINFORCE("TabularPolicy", "Corridor7-v0").policy
        policy.save(tmp_path / "policy.pt")
        type(policy).load(tmp_path / "policy.pt", "cpu")


def test_invalid_arguments_are_rejected_before_training():
    with pytest.raises(TypeError, match="lr"):
        make_model(policy_kwargs={"optimizer_kwargs": {"lr": 1}})
    with pytest.raises(ValueError, match="FlattenObservation"):
        make_model(env="Blackjack-v1")
    with pytest.raises(ValueError, match="weights"):
        make_model(env=gym.make("MineGrid-v0", layout=f"S{'L' * 30}G", observation="state"))
    with pytest.raises(TypeError, match="make_vec_env"):
        make_model(env=gym.make_vec("Corridor7-v0", 2))
    for policy in ("CnnPolicy", "MultiInputPolicy"):
        with pytest.raises(ValueError, match="use MlpPolicy"):
            REINFORCE(policy, "Corridor7-v0")
    model = make_model()
    for callback in (5, ExactEvalCallback, [lambda *_: True]):
        with pytest.raises(TypeError, match="callback must be"):
            model.learn(10, callback)
    model.baseline = "None"
    with pytest.raises(ValueError, match="baseline"):
        model.learn(10)


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        (Episodes([2], [0], [0], [2]), "sum to"),
        (Episodes([2], [0], [0], [1.5]), "positive integers"),
        (Episodes([2, 2], [0, 0], [0, 0], [2**63 - 1, 2**63 - 1, 4]), "sum to"),
        (Episodes([7], [0], [0], [1]), "observations lie outside"),
        (Episodes([2], [-1], [0], [1]), "actions lie outside"),
        (Episodes([2], [1.0], [0], [1]), "actions .* must be integers"),
        (Episodes([2], [0], [np.nan], [1]), "NaN"),
        (Episodes([2], [0], ["1"], [1]), "rewards must be an array of numbers"),
        (Episodes([2], [0], [0], [1], [0.5]), "not probabilities"),
        (Episodes([2], [0], [0], [1], None, ["no"], [1]), "truncated must be"),
        (Episodes([2], [0], [0], [1], [0.0, 0.0]), "log_probabilities"),
        (Episodes([2], [0], [0], [1], truncated=[True]), "final_observations"),
        (Episodes([2], [0], [0], [1], None, [True], [9]), "final_observations lie outside"),
    ],
)
def test_bad_episodes_change_nothing(episodes, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        model.train(episodes)
    assert np.array_equal(get_weights(model), get_weights(make_model()))


VECTOR_SPACE, PAIR_SPACE = spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])


@pytest.mark.parametrize(
    ("observation_space", "action_space", "observations", "action", "message"),
    [
        (VECTOR_SPACE, PAIR_SPACE, [[0.0]], [1, 3], "actions lie outside"),
        (VECTOR_SPACE, PAIR_SPACE, [[0.0]], [1, 0.5], "actions lie outside"),
        (VECTOR_SPACE, spaces.MultiBinary(2), [[0.0]], [1, 2], "actions lie outside"),
        (PAIR_SPACE, PAIR_SPACE, [[-1, 0]], [0, 0], "observations lie outside"),
        (VECTOR_SPACE, VECTOR_SPACE, [[None]], [0], "observations must be an array of numbers"),
        (
            VECTOR_SPACE,
            VECTOR_SPACE,
            [[0], [0, 1]],
            [0],
            "observations must be an array of numbers",
        ),
        (VECTOR_SPACE, VECTOR_SPACE, [[np.nan]], [0], "observations are NaN"),
        (VECTOR_SPACE, VECTOR_SPACE, [[1e300]], [0], "infinite in float32"),
        (spaces.Dict(a=VECTOR_SPACE), PAIR_SPACE, {"b": [[0]]}, [0, 0], r"each of \['a'\]"),
    ],
)
def test_invalid_episodes_leave_the_statistics_unchanged(
    observation_space, action_space, observations, action, message
):
    policy = "MultiInputPolicy" if isinstance(observations, dict) else "MlpPolicy"
    model = REINFORCE(policy, BanditEnv(observation_space, action_space))
    with pytest.raises(ValueError, match=message):
        model.train(Episodes(observations, [action], [1], [1]))
    assert not model.policy.get_extra_state().any()


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_divergence_is_an_error(backend):
    options = {"optimizer_class": th.optim.SGD}
    with pytest.raises(ValueError, match="diverged"):
        make_model(learning_rate=1e30, policy_kwargs=options, backend=backend).learn(1000)


def test_a_policy_subclass_samples_the_actions():
    class AlwaysLeftPolicy(MlpPolicy):
        def _make_distribution(self, outputs):
            return super()._make_distribution(outputs + th.tensor([50, 0]))

    assert not REINFORCE(AlwaysLeftPolicy, "Corridor7-v0").collect().actions.any()


@pytest.mark.parametrize("algorithm", [REINFORCE, A2C, PPO, DQN])
@pytest.mark.parametrize("observation", ["position", "one-hot"])
def test_exact_evaluation_of_any_model(algorithm, observation):
    env = gym.make("Corridor7-v0", observation=observation)
    model = algorithm("MlpPolicy", env, seed=0, **{"n_steps": 64} if algorithm is PPO else {})
    model.set_logger(Logger(None, []))  # SB3's default logger creates a temp directory
    callback = ExactEvalCallback(env, every=100)
    policy = action_probabilities(model.learn(250, callback))
    recorded_values = (
        np.full(4000, 2) if observation == "position" else np.tile(np.eye(7)[2], (4000, 1))
    )
    fraction_right = model.predict(recorded_values, deterministic=algorithm is DQN)[0].mean()
    assert policy[2, 1] == pytest.approx(fraction_right, abs=0.03)
    assert [row["steps"] // 100 for row in callback.history][:3] == [0, 1, 2]
    assert callback.history[-1]["regret"] == pytest.approx(
        0.729 - exact.evaluate(env, policy).value
    )


def test_a_periodic_callback_does_not_change_the_result():
    with_callback = make_model().learn(3000, ExactEvalCallback("Corridor7-v0", 500))
    assert np.array_equal(get_weights(with_callback), get_weights(make_model().learn(3000)))


def test_a_periodic_callback_inside_an_event_visits_at_each_event():
    eval_callback = ExactEvalCallback("Corridor7-v0")
    make_model().learn(700, sb3_callbacks.EveryNTimesteps(300, eval_callback))
    assert [row["steps"] for row in eval_callback.history] == [300, 600]


def test_a_policy_array_needs_finite_spaces():
    with pytest.raises(ValueError, match="Discrete"):
        action_probabilities(make_model(env="CartPole-v1"))


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("env_id", ["Corridor7-v0", "CartPole-v1", "Pendulum-v1"])
def test_cuda(env_id, tmp_path):
    assert make_model(env=env_id).device.type == "cpu"
    assert REINFORCE("CnnPolicy", envs.FakeImageEnv()).learn(10).device.type == "cuda"
    gpu_model, cpu_model = (make_model(env=env_id, device=device) for device in ("cuda", "cpu"))
    episodes = gpu_model.collect()
    for model in (gpu_model, cpu_model):
        model.train(episodes)
    assert np.abs(get_weights(gpu_model) - get_weights(cpu_model)).mean() < 1e-6
    gpu_model.learn(500).save(tmp_path / "model")
    reloaded_model = REINFORCE.load(tmp_path / "model", gym.make(env_id))
    assert np.array_equal(get_weights(reloaded_model), get_weights(gpu_model))
    assert reloaded_model.learn(100).device.type == "cpu"


def test_a_large_map_skips_the_one_hot_product_and_gets_its_result():
    env = gym.make("MineGrid-v0", layout=["S" + "." * 599, "." * 599 + "G"])
    policy = REINFORCE("MlpPolicy", env, seed=0).policy
    observations, actions = th.tensor([7, 1100, 7, 0]), th.tensor([0, 1, 2, 3])

    def compute_log_probs_and_gradients():
        log_prob = policy.evaluate_actions(observations, actions)[1]
        return log_prob, th.autograd.grad(log_prob.sum(), list(policy.parameters()))

    assert policy.is_tabular()
    lookup_result, recorded_values = compute_log_probs_and_gradients(), []
    policy.actor[0].register_forward_hook(
        lambda _, inputs, __: recorded_values.append(inputs[0].shape)
    )
    th.testing.assert_close(lookup_result, compute_log_probs_and_gradients())
    assert recorded_values == [(4, 1200)]


@pytest.mark.parametrize(
    ("observation_space", "action_space", "wrapper"),
    [
        (VECTOR_SPACE, spaces.MultiDiscrete([[2, 3]]), "TransformAction"),
        (VECTOR_SPACE, spaces.MultiBinary([2, 2]), "TransformAction"),
        (spaces.MultiDiscrete([[2, 3]]), PAIR_SPACE, "TransformObservation"),
    ],
)
def test_multidimensional_discrete_spaces_are_refused(observation_space, action_space, wrapper):
    with pytest.raises(ValueError, match=f"flat space.*{wrapper}"):
        REINFORCE("MlpPolicy", BanditEnv(observation_space, action_space))


def test_every_ppo_or_a2c_argument_is_accepted_or_explained():
    parameter_names = {name for cls in (A2C, PPO) for name in inspect.signature(cls).parameters}
    for name in parameter_names - set(inspect.signature(REINFORCE).parameters):
        with pytest.raises(TypeError, match=rf"PPO or A2C arguments:\n{name}: "):
            make_model(**{name: 1})
    with pytest.raises(TypeError, match=r"n_steps: .*episodes_per_update\n.*use epochs"):
        make_model(n_steps=128, n_epochs=4)
