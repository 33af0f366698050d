"""A fast path runs where it cannot change the outcome, and nowhere else."""

import copy
import io
from functools import cached_property

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common import env_util
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize
from torch import nn

from minegrid_agents import (
    REINFORCE,
    ExactEvalCallback,
    PeriodicCallback,
    action_probabilities,
    make_vec_env,
    train_population,
)
from minegrid_agents import reinforce as agent
from minegrid_agents.policies import MlpPolicy


def continue_training(*_):
    return True


def get_state_vector(model):
    saved_parameters = model.get_parameters()
    moments = [
        t for item in saved_parameters["policy.optimizer"]["state"].values() for t in item.values()
    ]
    return np.concatenate(
        [t.numpy().ravel() for t in [*saved_parameters["policy"].values(), *moments]]
    )


@pytest.fixture
def step_counts(monkeypatch):
    """For each batch that `collect` completed, the number of steps that it took in the env."""
    steps, original_function = [], agent.collect

    def collect(queue, *arguments):
        n_queued = len(queue.rewards)
        original_function(queue, *arguments)
        steps.append(len(queue.rewards) - n_queued)

    monkeypatch.setattr(agent, "collect", collect)
    return steps


def make_random_mdp():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.full(30, 0.2), (30, 3))
    arrays = {"rewards": rng.normal(size=probabilities.shape), "start": rng.dirichlet(np.ones(30))}
    return {
        "transitions": probabilities,
        "terminal": [4],
        "ignore_terminal_rewards": True,
        "max_episode_steps": 200,
        "observations": np.arange(30) // 2,
        **arrays,
    }


PICKUP_MAP = {
    "layout": "SL.S\n.ML.\nL..G",
    "slip": 0.2,
    "step_reward": -0.1,
    "max_episode_steps": 9,
}
TASKS = {
    "plain": ("MineGrid6x6-v0", {}),
    "state": ("MineGrid-v0", PICKUP_MAP | {"observation": "state"}),
    "one-hot": ("MineGrid-v0", PICKUP_MAP | {"observation": "one-hot"}),
    "no limit": ("ShortCorridor-v0", {"max_episode_steps": -1}),
    "arrays": (
        "FiniteMDP-v0",
        make_random_mdp() | {"render_mode": None},
    ),  # SB3 defaults to rgb_array
    "lake": ("FrozenLake-v1", {}),
    "taxi": ("Taxi-v4", {"is_rainy": True, "max_episode_steps": 30}),
    "cliff": ("CliffWalking-v1", {"max_episode_steps": 30}),
}
PPO_OPTIONS = {"gae_lambda": 0.8, "epochs": 2, "max_grad_norm": 1.0}


@pytest.mark.parametrize(
    ("make_env", "n_envs", "options"),
    [(make_vec_env, 1, {}), (make_vec_env, 3, PPO_OPTIONS), (env_util.make_vec_env, 3, {})],
)
@pytest.mark.parametrize("task", TASKS)
def test_the_compiled_loop_changes_nothing(task, make_env, n_envs, options, step_counts):
    def train_model(callback):
        env = make_env(TASKS[task][0], n_envs, env_kwargs=TASKS[task][1])
        model = REINFORCE("MlpPolicy", env, seed=5, **options).learn(600, callback)
        return model.learn(600, callback, reset_num_timesteps=False)

    def get_bookkeeping(model):
        episodes = [(round(item["r"], 6), item["l"]) for item in model.ep_info_buffer]
        attribute_names = ("episode_returns", "episode_lengths", "total_steps")
        monitors = [
            np.round(item, 9).tolist()
            for name in filter(model.env.has_attr, attribute_names)
            for item in model.env.get_attr(name)
        ]
        next_observations = [model.env.step(np.zeros(n_envs, int))[0].tolist() for _ in range(5)]
        counts = model.num_timesteps, model._episode_num, model._last_obs.tolist()
        return counts, episodes, model.ep_success_buffer, monitors, next_observations

    compiled_result = train_model(None)
    assert not step_counts
    assert (
        compiled_result.backend_reason
        == "The compiled backend runs, and simulates the env from its tables."
    )
    stepped_result = train_model(continue_training)
    assert sum(step_counts) == stepped_result.num_timesteps
    assert "the callback continue_training runs at every step" in stepped_result.backend_reason
    assert np.array_equal(get_state_vector(compiled_result), get_state_vector(stepped_result))
    assert get_bookkeeping(compiled_result) == get_bookkeeping(stepped_result)


@pytest.mark.parametrize(
    "options",
    [
        {"ent_coef": lambda progress_remaining: th.tensor(progress_remaining)},
        {"learning_rate": np.float32(0.01), "ent_coef": np.float32(0.3)},
    ],
)
def test_compiled_loop_accepts_numpy_scalars_and_tensor_schedules(options):
    def train_model(callback):
        return get_state_vector(
            REINFORCE("MlpPolicy", "Corridor7-v0", seed=0, **options).learn(300, callback)
        )

    assert np.array_equal(train_model(None), train_model(continue_training))


def test_the_compiled_loop_follows_a_schedule_that_is_assigned_later():
    def train_model(callback):
        model = REINFORCE("MlpPolicy", "MineGrid6x6-v0", seed=0)
        model.lr_schedule = lambda progress_remaining: 0.01 * progress_remaining
        return get_state_vector(model.learn(1000, callback))

    assert np.array_equal(train_model(None), train_model(continue_training))


@pytest.mark.parametrize("task", TASKS)
def test_a_population_member_equals_the_single_model(task):
    def make_env():
        return gym.make(TASKS[task][0], **TASKS[task][1])

    options = PPO_OPTIONS | {"policy_kwargs": {"ortho_init": task == "one-hot"}}
    member = train_population("MlpPolicy", make_env(), 6000, seeds=[1, 2], **options)[1]
    single_model = REINFORCE("MlpPolicy", make_env(), seed=2, **options).learn(6000)
    for model in (member, single_model):
        model.learn(100, reset_num_timesteps=False)
    assert np.array_equal(get_state_vector(member), get_state_vector(single_model))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_sb3_callbacks_are_suspended_between_due_calls(n_envs, step_counts, tmp_path):
    def train_model(name, *extra_callbacks):
        stop_callback = sb3_callbacks.StopTrainingOnNoModelImprovement(3)
        callbacks = [
            sb3_callbacks.CheckpointCallback(701, tmp_path / name),
            sb3_callbacks.EvalCallback(
                make_vec_env("Corridor7-v0"), None, stop_callback, eval_freq=450, verbose=0
            ),
            sb3_callbacks.EveryNTimesteps(1000, ExactEvalCallback("Corridor7-v0")),
            ExactEvalCallback("Corridor7-v0", 900),
        ]
        env = make_vec_env("Corridor7-v0", n_envs, env_kwargs={"start": 1})
        model = REINFORCE("MlpPolicy", env, seed=0).learn(10**6, [*callbacks, *extra_callbacks])
        saved_models = {
            model_path.name: REINFORCE.load(model_path)
            for model_path in (tmp_path / name).iterdir()
        }
        saved_parameters = {
            name: (get_state_vector(m).tolist(), m._stream.tolist())
            for name, m in saved_models.items()
        }
        counts = [(item.n_calls, item.num_timesteps) for item in callbacks]
        return (
            get_state_vector(model).tolist(),
            saved_parameters,
            counts,
            callbacks[2].callback.history,
            callbacks[3].history,
        )

    compiled_result = train_model("fast")
    assert len(compiled_result[1]) >= 3
    assert 0 < sum(step_counts) < 0.2 * compiled_result[2][0][1]
    assert compiled_result == train_model("slow", sb3_callbacks.ConvertCallback(continue_training))


def test_a_callback_due_mid_batch_preserves_the_env_generator(tmp_path):
    def train_model(*extra_callbacks):
        callbacks = [sb3_callbacks.CheckpointCallback(333, tmp_path), *extra_callbacks]
        return get_state_vector(
            REINFORCE("MlpPolicy", make_vec_env("FrozenLake-v1", 2), seed=0).learn(3000, callbacks)
        )

    assert np.array_equal(
        train_model(), train_model(sb3_callbacks.ConvertCallback(continue_training))
    )


def test_an_overridden_monitor_is_stepped():
    class CustomMonitor(Monitor):
        def step(self, action):
            return super().step(action)

    model = REINFORCE("MlpPolicy", CustomMonitor(gym.make("Corridor7-v0")))
    assert "stepped because the wrapper CustomMonitor" in model.backend_reason


def test_a_monitors_file_is_written_as_stepping_writes_it(step_counts, tmp_path):
    def read_monitor_rows(name, callback):
        env = Monitor(gym.make("MineGrid-v0", **PICKUP_MAP), str(tmp_path / name / "run"))
        REINFORCE("MlpPolicy", env, seed=0).learn(3000, callback)
        return load_results(str(tmp_path / name))[["r", "l"]].to_numpy().tolist()

    compiled_result = read_monitor_rows("fast", None)
    assert not step_counts
    assert compiled_result == read_monitor_rows("slow", continue_training)


class FunctionCallback(PeriodicCallback):
    def __init__(self, function):
        super().__init__(700)
        self.function = function

    def visit(self):
        if self.num_timesteps:
            self.function(self.model)


def move_next_to_goal(model):
    model.env.envs[0].unwrapped.s = model._last_obs[0] = 14


@pytest.mark.parametrize(
    ("env_id", "n_envs", "function"),
    [
        ("FrozenLake-v1", 1, move_next_to_goal),
        ("FrozenLake-v1", 3, lambda model: model.set_random_seed(3)),
        ("Taxi-v4", 1, lambda model: model.env.reset()),
        ("Corridor7-v0", 1, lambda model: model.set_env(gym.make("Corridor7-v0", start=4))),
        ("Corridor7-v0", 1, lambda model: model.train(model.collect())),
    ],
)
def test_a_mutating_callback_gives_the_same_model_on_both_paths(env_id, n_envs, function):
    def train_model(*extra_callbacks):
        model = REINFORCE("MlpPolicy", make_vec_env(env_id, n_envs), seed=0)
        return get_state_vector(model.learn(3000, [FunctionCallback(function), *extra_callbacks]))

    assert np.array_equal(
        train_model(), train_model(sb3_callbacks.ConvertCallback(continue_training))
    )


def test_learn_inside_learn_is_refused():
    with pytest.raises(ValueError, match="inside learn"):
        REINFORCE("MlpPolicy", "Corridor7-v0").learn(
            2000, FunctionCallback(lambda model: model.learn(5))
        )


def test_logs_and_copies_in_the_middle_of_the_loop_see_the_model_as_it_is():
    def train_model(callback):
        checksums = []

        class LoggingREINFORCE(REINFORCE):
            def dump_logs(self):
                checksums.append(get_state_vector(self).sum())

        def copying_schedule(progress_remaining):
            if 0.4 < progress_remaining < 0.5:
                checksums.append(get_state_vector(copy.deepcopy(scheduled_model)).sum())
            return 0.001

        model = LoggingREINFORCE("MlpPolicy", "Corridor7-v0", seed=0).learn(
            600, callback, log_interval=5
        )
        scheduled_model = REINFORCE("MlpPolicy", "Corridor7-v0", copying_schedule, seed=0)
        return (
            get_state_vector(model).sum(),
            get_state_vector(scheduled_model.learn(600, callback)).sum(),
            checksums,
        )

    assert train_model(None) == train_model(continue_training)


def mask_up_action(logits):
    return logits - th.tensor([50, 0, 0, 0])


class NoUpNetwork(nn.Sequential):
    def forward(self, features):
        return mask_up_action(super().forward(features))


def patch_method(module, name):
    original_function = getattr(module, name)
    setattr(module, name, lambda *arguments: mask_up_action(original_function(*arguments)))


def patch_class(policy, monkeypatch):
    original_function = nn.Sequential.forward
    monkeypatch.setattr(
        nn.Sequential, "forward", lambda self, x: mask_up_action(original_function(self, x))
    )


def register_global_hook(policy, _):
    output_layer = policy.actor[-1]
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, out: mask_up_action(out) if module is output_layer else None
    )


def patch_distribution(policy, _):
    original_function = policy.action_dist.proba_distribution
    policy.action_dist.proba_distribution = lambda logits: original_function(mask_up_action(logits))


@pytest.mark.parametrize(
    "modify_policy",
    [
        lambda policy, _: setattr(policy, "actor", NoUpNetwork(*policy.actor)),
        lambda policy, _: patch_method(policy.actor, "forward"),
        lambda policy, _: patch_method(policy.actor[-1], "forward"),
        lambda policy, _: policy.actor[-1].register_forward_hook(
            lambda _, __, out: mask_up_action(out)
        ),
        patch_class,
        register_global_hook,
        patch_distribution,
    ],
)
def test_a_modified_actor_is_used_for_sampling_training_and_scoring(
    modify_policy, monkeypatch, request
):
    model = REINFORCE("MlpPolicy", "MineGrid6x6-v0", seed=0).learn(50)
    if hook := modify_policy(model.policy, monkeypatch):
        request.addfinalizer(hook.remove)
    assert model.backend_reason.startswith("The torch backend")
    assert model.learn(100).collect().actions.all()
    assert model.predict(np.arange(36))[0].all()
    assert action_probabilities(model)[:, 0].max() < 1e-15
    model.backend = "compiled"
    with pytest.raises(ValueError, match="cannot be used, because"):
        model.learn(10)


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda policy, hook: policy.actor[0].weight.register_hook(hook),
        lambda policy, hook: policy.actor[0].bias.register_post_accumulate_grad_hook(hook),
        lambda policy, hook: policy.actor[2].register_full_backward_pre_hook(hook),
        lambda policy, hook: policy.optimizer.register_step_post_hook(hook),
        lambda policy, hook: setattr(policy.optimizer, "step", hook),
    ],
)
def test_a_hook_on_the_update_is_called(register_hook):
    model, calls = REINFORCE("MlpPolicy", "Corridor7-v0", seed=0), []
    register_hook(model.policy, lambda *_: calls.append(1))
    assert model.learn(100)._n_updates == len(calls)


def test_overriding_collect_or_train_changes_learn():
    class InvertedREINFORCE(REINFORCE):
        def collect(self):
            episodes = super().collect()
            return episodes._replace(rewards=-episodes.rewards)

    class NoUpdateREINFORCE(REINFORCE):
        def train(self, episodes):
            pass

    model = InvertedREINFORCE("TabularPolicy", gym.make("Corridor7-v0", length=3), seed=0).learn(
        200
    )
    assert action_probabilities(model)[1, 0] > 0.9
    assert "InvertedREINFORCE overrides" in model.backend_reason
    assert model.learn(200, lambda *_: False).num_timesteps == 1
    assert not NoUpdateREINFORCE("TabularPolicy", "Corridor7-v0").learn(200).policy.theta.any()


def test_external_episodes_count_as_timesteps():
    model = REINFORCE("TabularPolicy", "Corridor7-v0", seed=0)
    episodes = model.collect()
    model.collect = lambda: episodes
    assert model.learn(10 * len(episodes.rewards))._n_updates == 10


def test_collect_copies_reused_step_buffers():
    class BufferReusingWrapper(VecEnvWrapper):
        observations, rewards = np.zeros(1, int), np.zeros(1)

        def reset(self):
            self.observations[:] = self.venv.reset()
            return self.observations

        def step_wait(self):
            self.observations[:], self.rewards[:], dones, infos = self.venv.step_wait()
            return self.observations, self.rewards, dones, infos

    env = make_vec_env("MineGrid6x6-v0")
    np.testing.assert_equal(
        *(REINFORCE("MlpPolicy", e, seed=0).collect() for e in (env, BufferReusingWrapper(env)))
    )


def test_a_model_that_no_array_describes_is_not_scored():
    masked_env = ActionMasker(gym.make("Corridor7-v0", length=3), lambda _: np.array([True, False]))
    with pytest.raises(ValueError, match="action_masks"):
        action_probabilities(MaskablePPO("MlpPolicy", masked_env))
    with pytest.raises(ValueError, match="masks"):
        ExactEvalCallback(masked_env)
    with pytest.raises(ValueError, match="lstm_states"):
        action_probabilities(RecurrentPPO("MlpLstmPolicy", "Corridor7-v0"))

    class InvertedPolicy(MlpPolicy):
        def forward(self, obs, deterministic=False):
            return 1 - super().forward(obs, deterministic)

    model = REINFORCE(InvertedPolicy, "Corridor7-v0")
    with pytest.raises(ValueError, match="does not follow"):
        action_probabilities(model)
    assert model.policy.training


@pytest.mark.parametrize("algorithm", [REINFORCE, PPO])
def test_a_model_that_was_normalised_is_not_scored_without_its_normaliser(algorithm):
    env, model_file = (
        make_vec_env("Corridor7-v0", env_kwargs={"observation": "one-hot"}),
        io.BytesIO(),
    )
    options = {"n_steps": 64} if algorithm is PPO else {}
    model = algorithm("MlpPolicy", VecNormalize(env), **options)
    model.set_logger(Logger(None, []))  # SB3's default logger creates a temp directory
    model.learn(10).save(model_file)
    with pytest.raises(ValueError, match="VecNormalize"):
        action_probabilities(algorithm.load(model_file, env))


class CustomOptimizerProperty(MlpPolicy):
    @cached_property
    def optimizer(self):
        return th.optim.SGD(self.parameters(), 0.1)


class CustomOptimizerFactory(MlpPolicy):
    def _make_optimizer(self, parameters):
        return th.optim.SGD(parameters, 0.1)


class CustomLearningRate(MlpPolicy):
    def set_learning_rate(self, rate):
        super().set_learning_rate(rate / 10)


@pytest.mark.parametrize(
    "policy", [CustomOptimizerProperty, CustomOptimizerFactory, CustomLearningRate]
)
def test_an_overridden_optimizer_is_used(policy):
    actual, expected = (
        REINFORCE(policy, "Corridor7-v0", seed=0, backend=backend).learn(100)
        for backend in ("auto", "torch")
    )
    assert "overrides how its optimizer" in actual.backend_reason
    assert np.array_equal(get_state_vector(actual), get_state_vector(expected))


@pytest.mark.parametrize("callback", [None, continue_training])
def test_a_changed_time_limit_applies_on_both_paths(callback):
    env = make_vec_env("MineGrid6x6-v0", 2)
    env.env_method("set_wrapper_attr", "_max_episode_steps", 5)
    model = REINFORCE("MlpPolicy", env, seed=0).learn(300, callback)
    assert max(info["l"] for info in model.ep_info_buffer) == 5


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_stepping_without_deep_copies_equals_dummy_vec_env(env_id, n_envs):
    def train_model(callback):
        env = env_util.make_vec_env(env_id, n_envs, env_kwargs={"max_episode_steps": 20})
        model = REINFORCE("MlpPolicy", env, seed=0, **PPO_OPTIONS).learn(300, callback)
        return get_state_vector(model).tolist(), [info["r"] for info in model.ep_info_buffer]

    assert train_model(None) == train_model(continue_training)
