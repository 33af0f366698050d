"""Nothing that a user does to a model crashes the interpreter or leaves the model broken."""

import io
import signal
import threading
import traceback
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback
from torch import nn

from minegrid_agents import (
    REINFORCE,
    Episodes,
    action_probabilities,
    make_vec_env,
    train_population,
)
from minegrid_agents.interrupts import defer_interrupt

LARGE_MAP = {"layout": ["S" + "." * 39, *["." * 40] * 38, "." * 39 + "G"]}


def make_grid_model(policy="MlpPolicy", **options):
    return REINFORCE(policy, options.pop("env", "MineGrid6x6-v0"), seed=0, **options)


def assert_interrupted(seconds, function, *arguments, **options):
    timer = threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        function(*arguments, **options)
    timer.join()


@pytest.mark.parametrize(
    ("options", "repetitions"),
    [({}, 30), ({"env": "CartPole-v1"}, 10), ({"backend": "torch"}, 10)],
    ids=["loop", "stepped", "torch"],
)
def test_an_interrupted_model_saves_and_resumes(options, repetitions):
    # Warm-up run, so that SIGINT does not arrive during an import.
    make_grid_model(**options).learn(100).save(io.BytesIO())
    for seconds in np.random.default_rng(0).uniform(0.002, 0.04, repetitions):
        model, model_file = make_grid_model(**options), io.BytesIO()
        assert_interrupted(seconds, model.learn, 10**5 if options else 10**7)
        model.save(model_file)
        loaded_model = REINFORCE.load(model_file, gym.make(options.get("env", "MineGrid6x6-v0")))
        assert np.array_equal(*(m.policy.parameters_to_vector() for m in (model, loaded_model)))
        optimizer_step_counts = {
            int(state["step"]) for state in loaded_model.policy.optimizer.state.values()
        }
        assert len(optimizer_step_counts) <= 1
        if not options:
            assert sum(optimizer_step_counts) == model._n_updates
        for candidate_model in (model, loaded_model):
            assert np.isfinite(candidate_model.learn(30).policy.parameters_to_vector()).all()


def test_a_population_of_long_members_can_be_interrupted():
    train_population("MlpPolicy", "MineGrid6x6-v0", 10, seeds=[0])
    initial_thread_count = threading.active_count()
    assert_interrupted(0.1, train_population, "MlpPolicy", "MineGrid6x6-v0", 10**8, seeds=range(4))
    assert threading.active_count() == initial_thread_count


def test_a_second_sigint_is_not_deferred():
    completed_sections = []
    with pytest.raises(KeyboardInterrupt), defer_interrupt():  # noqa: PT012
        for count in range(3):
            completed_sections.append(count)
            signal.raise_signal(signal.SIGINT)
    assert completed_sections == [0, 1]


def make_assignment(path, value):
    """A change to a model. `value` is a function, so that no two models share what it makes."""
    return lambda model: exec(f"model.{path} = value", {"model": model, "value": value()})


SHAPE_MISMATCHES = {
    "policy": make_assignment("policy", lambda: make_grid_model(env="Corridor7-v0").policy),
    "larger env": make_assignment("env", lambda: make_vec_env("MineGrid-v0", env_kwargs=LARGE_MAP)),
    "more envs": make_assignment("env", lambda: make_vec_env("MineGrid6x6-v0", 64)),
    "inner envs": make_assignment(
        "env.envs", lambda: [gym.make("MineGrid6x6-v0") for _ in range(64)]
    ),
    "bare env": make_assignment("env", lambda: gym.make("MineGrid6x6-v0")),
    "critic": make_assignment("policy.value_table", lambda: np.zeros(3)),
    "float32 critic": make_assignment("policy.value_table", lambda: np.zeros(36, np.float32)),
    "scale": make_assignment("policy.advantage_rms", lambda: np.zeros(0)),
    "space": make_assignment("observation_space", lambda: gym.spaces.Discrete(3)),
    "count": make_assignment("n_envs", lambda: 9),
    "head": make_assignment("policy.actor[-1]", lambda: nn.Linear(128, 2)),
    "middle": make_assignment("policy.actor[2]", lambda: nn.Linear(300, 128)),
    "first": make_assignment("policy.actor[0].weight.data", lambda: th.zeros(128, 5)),
    "bias": make_assignment("policy.actor[2].bias.data", lambda: th.zeros(1)),
    "theta": make_assignment("policy.theta.data", lambda: th.zeros(3, 4)),
}


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("name", SHAPE_MISMATCHES)
def test_a_shape_mismatch_is_rejected(name, backend):
    model = make_grid_model(
        "TabularPolicy" if name == "theta" else "MlpPolicy", backend=backend
    ).learn(50)
    SHAPE_MISMATCHES[name](model)
    with pytest.raises(ValueError, match=r"policy|env"):
        model.learn(1000)


def resize_spaces(model):
    model.observation_space.n = model.policy.observation_space.n = 5


def widen_hidden_layer(model):
    model.policy.actor[2], model.policy.actor[4] = nn.Linear(128, 301), nn.Linear(301, 4)


def corrupt_transition_table(model):
    transition_table = model.env.envs[0].unwrapped.mdp.next_state
    transition_table.base.flags.writeable = transition_table.flags.writeable = True
    transition_table[:] = 10**6


# After these changes, the env's own bounds-checked indexing may raise IndexError.
ENV_CORRUPTIONS = [
    corrupt_transition_table,
    make_assignment("env.envs[0].unwrapped.state", lambda: 10**7),
]
MODEL_MUTATIONS = [
    *ENV_CORRUPTIONS,
    *SHAPE_MISMATCHES.values(),
    *(
        resize_spaces,
        widen_hidden_layer,
        action_probabilities,
        REINFORCE.collect,
    ),
    make_assignment("episodes_per_update", lambda: 300),
    make_assignment("max_episode_length", lambda: 2),
    make_assignment("learning_rate", lambda: 1e30),
    make_assignment("baseline", lambda: "leave-one-out"),
    make_assignment("gae_lambda", lambda: 0.5),
    make_assignment("natural_gradient", lambda: True),
    make_assignment("action_space.n", lambda: 9),
    make_assignment("env.envs[0].env._max_episode_steps", lambda: -3),
    make_assignment("env.envs[0].np_random", lambda: np.random.Generator(np.random.MT19937(0))),
    make_assignment("env.envs[0]", lambda: gym.make("MineGrid-v0", **LARGE_MAP)),
    make_assignment("env.envs", lambda: [gym.make("MineGrid6x6-v0") for _ in range(30)]),
    make_assignment("policy.actor[0].weight.data", lambda: th.zeros(36, 128).T),
    make_assignment("policy.optimizer", lambda: th.optim.Adam([nn.Parameter(th.zeros(2))])),
    lambda model: [s.update(exp_avg=th.zeros(2)) for s in model.policy.optimizer_state.values()],
    lambda model: model.policy.double(),
    lambda model: model.train(Episodes([35, 4], [3, 0], [1, 2], [2])),
]


class MutatingCallback(CheckpointCallback):
    """Makes a change in the middle of a batch, and is otherwise suspended like SB3's callback."""

    def __init__(self, change, directory):
        super().__init__(150, directory)
        self.change = change

    def _checkpoint_path(self, *_, **__):
        self.change(self.model)
        return io.BytesIO()


@pytest.mark.parametrize("seed", range(4))
def test_random_mutations_train_or_raise_a_clear_error(seed, tmp_path):
    """Each change either completes training or raises an error that `is_expected_error` accepts."""
    rng, finished_count = np.random.default_rng(seed), 0
    for _ in range(25):
        env = gym.make("MineGrid6x6-v0", slip=0.1, observation=rng.choice(["position", "one-hot"]))
        is_tabular = env.observation_space.shape == () and rng.random() < 0.5
        model = make_grid_model(
            "TabularPolicy" if is_tabular else "MlpPolicy", env=env, max_episode_length=200
        )
        for mutation in (mutations := rng.choice(MODEL_MUTATIONS, 3)):
            try:
                with np.errstate(all="ignore"):
                    use_callback = rng.random() < 0.3
                    if not use_callback:
                        mutation(model)
                    callback = MutatingCallback(mutation, tmp_path) if use_callback else None
                    model.learn(300, callback, reset_num_timesteps=bool(rng.integers(2)))
            except Exception as error:
                is_corrupt = any(applied_change in ENV_CORRUPTIONS for applied_change in mutations)
                if not (is_expected_error(error) or (is_corrupt and type(error) is IndexError)):
                    raise
            else:
                assert model.num_timesteps >= 300
                finished_count += 1
    assert finished_count >= 5


def is_expected_error(error):
    """Whether the change itself failed, or the project's code rejected it with a `raise`."""
    frames = traceback.extract_tb(error.__traceback__)
    mutations = {mutation.__code__.co_name for mutation in MODEL_MUTATIONS} - {
        "collect",
        "action_probabilities",
    }
    in_change = any(frame.filename == __file__ and frame.name in mutations for frame in frames)
    is_ours = {"minegrid_agents", "gym_minegrid"} & set(Path(frames[-1].filename).parts)
    if isinstance(error, RuntimeError) and "same dtype" in str(error):  # from `policy.double()`
        return True
    return in_change or (bool(is_ours) and frames[-1].line.startswith("raise "))
