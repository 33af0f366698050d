"""The update against hand arithmetic, the exact gradient, and its own other implementations."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import stats

from gym_minegrid import exact
from minegrid_agents import PRESETS, REINFORCE, Episodes, action_probabilities, make_vec_env
from minegrid_agents.algorithm import estimator

LEFT_LEFT = Episodes([2, 1], [0, 0], [0, 0.4], [2])
UNIFORM_POLICY = np.full((7, 2), 0.5)


@pytest.fixture(params=["compiled", "torch"])
def both_backends(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setitem(PRESETS["textbook"], "backend", "torch")


def make_textbook_model(**changes):
    return REINFORCE("TabularPolicy", "Corridor7-v0", **PRESETS["textbook"] | changes)


def get_theta(model):
    return model.policy.theta.detach().numpy()


@pytest.mark.usefixtures("both_backends")
class TestDemonstrations:
    def test_1_a_revisited_state_gets_opposite_gradients(self):
        model = make_textbook_model()
        rewards, lengths = np.array([0, 0, 0, 0, 0, 1.0]), np.array([6])
        returns, options = np.empty(6), model._create_setup().options
        estimator.compute_lambda_returns(
            Episodes(None, None, rewards, lengths), rewards, 0 * rewards, None, options, returns
        )
        assert returns.round(2).tolist() == [0.59, 0.66, 0.73, 0.81, 0.9, 1]
        model.train(Episodes([2, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 1], rewards, lengths))
        assert get_theta(model)[2] == pytest.approx(-(0.9**5) / 2 + 0.9**3 / 2)
        assert get_theta(model)[2] == pytest.approx(0.07, abs=0.005)

    def test_2_the_worse_exit_is_reinforced(self):
        model = make_textbook_model()
        model.train(LEFT_LEFT)
        assert get_theta(model) == pytest.approx([0, -0.2, -0.18, 0, 0, 0, 0])

    @pytest.mark.parametrize(
        ("baseline", "expected_change", "left_probability", "value"),
        [("critic", 0.24, 0.16, 0.65 - 0.3 * 0.29), ("none", -0.29, 0.24, 0.65)],
    )
    def test_5_the_baseline_reverses_the_update(
        self, baseline, expected_change, left_probability, value
    ):
        model = make_textbook_model(baseline=baseline)
        get_theta(model)[2] = initial_logit = np.log(0.81 / 0.19)
        model.policy.value_table[2] = 0.65
        model.train(LEFT_LEFT)
        assert get_theta(model)[2] - initial_logit == pytest.approx(expected_change, abs=0.006)
        assert action_probabilities(model)[2, 0] == pytest.approx(left_probability, abs=0.005)
        assert model.policy.value_table[2] == pytest.approx(value)

    def test_the_textbook_loss_on_minegrid(self):
        options = {"policy_kwargs": {"optimizer_class": th.optim.SGD}, **PRESETS["textbook"]}
        model = REINFORCE("MlpPolicy", "MineGrid6x6-v0", 1e-3, seed=0, **options)
        shapes = [tuple(parameter.shape) for parameter in model.policy.parameters()]
        assert shapes == [(128, 36), (128,), (128, 128), (128,), (4, 128), (4,)]
        pi, bias = action_probabilities(model), model.policy.actor[-1].bias
        initial_bias = bias.detach().numpy().copy()
        model.train(Episodes([0, 1], [3, 1], [-1, -100], [2]))
        gradient = -100 * (pi[0] - np.eye(4)[3]) - 100 * (pi[1] - np.eye(4)[1])
        assert initial_bias - bias.detach().numpy() == pytest.approx(1e-3 * gradient, rel=1e-4)


def estimate_mean_updates(updates, n_envs=1, stepping=False, algorithm=REINFORCE, **options):
    """[seed, cell]: each seed's mean step, at a rate so small that the policy stays uniform."""
    settings = {"episodes_per_update": 3, "discount_gradient": True, **options}
    mean_updates = []
    for seed in range(30):
        env = make_vec_env("Corridor7-v0", n_envs)
        model = algorithm("TabularPolicy", env, 1e-7, seed=seed, **PRESETS["textbook"] | settings)
        callback = (lambda *_: True) if stepping else None
        model.learn(updates * 17, callback, log_interval=None)
        mean_updates.append(get_theta(model)[1:6] / 1e-7 / model._n_updates)
    return np.array(mean_updates)


def matches_gradient(steps, expected=None):
    if expected is None:
        expected = exact.policy_gradient(gym.make("Corridor7-v0"), UNIFORM_POLICY)[1:6, 1]
    return stats.ttest_1samp(steps, expected).pvalue.min() > 1e-4


OPTIONS = pytest.mark.parametrize(
    ("baseline", "returns", "n_envs"),
    list(
        itertools.product(
            ["none", "critic", "time-critic", "leave-one-out"], ["reward-to-go", "episode"], [1, 3]
        )
    ),
)


@OPTIONS
def test_the_compiled_loop_estimates_the_exact_gradient(baseline, returns, n_envs):
    steps = estimate_mean_updates(3000, n_envs, baseline=baseline, returns=returns)
    assert matches_gradient(steps)
    assert not matches_gradient(1.1 * steps)


def test_the_mean_update_is_biased_without_discount_gradient():
    steps = estimate_mean_updates(3000, discount_gradient=False)
    assert matches_gradient(steps, [-0.055045, -0.012756, 0.056430, 0.092621, 0.087355])
    assert not matches_gradient(steps)


class ShortestEpisodeREINFORCE(REINFORCE):
    def train(self, episodes):
        end_indices, shortest_index = episodes.lengths.cumsum(), episodes.lengths.argmin()
        step_slice = slice(
            end_indices[shortest_index] - episodes.lengths[shortest_index],
            end_indices[shortest_index],
        )
        super().train(
            Episodes(*(column[step_slice] for column in episodes[:3]), [episodes.lengths.min()])
        )


class LengthNormalizedREINFORCE(REINFORCE):
    def train(self, episodes):
        lengths = np.repeat(episodes.lengths, episodes.lengths)
        super().train(episodes._replace(rewards=episodes.rewards * lengths.mean() / lengths))


@pytest.mark.parametrize(
    ("algorithm", "is_unbiased"),
    [(REINFORCE, True), (ShortestEpisodeREINFORCE, False), (LengthNormalizedREINFORCE, False)],
)
def test_injected_faults_are_detected(algorithm, is_unbiased):
    assert matches_gradient(estimate_mean_updates(30, 3, True, algorithm)) == is_unbiased


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("MlpPolicy", {}),
        ("MlpPolicy", PRESETS["explore"]),
        ("MlpPolicy", {"baseline": "leave-one-out", "discount_gradient": True}),
        (
            "MlpPolicy",
            {"baseline": "none", "returns": "episode", "policy_kwargs": {"net_arch": [5]}},
        ),
        ("MlpPolicy", {"policy_kwargs": {"net_arch": [130, 300, 7]}}),
        ("MlpPolicy", {"gae_lambda": 0.8, "epochs": 3, "max_grad_norm": 0.5, "bonus": "entropy"}),
    ],
)
@pytest.mark.parametrize(
    "env_id", ["MineGrid6x6-v0", "Corridor7-v0", "one-hot", "CartPole-v1", "Pendulum-v1"]
)
def test_both_backends_agree_on_a_network(env_id, policy, options, monkeypatch):
    assert_backends_agree(env_id, policy, options, monkeypatch)


@pytest.mark.parametrize("options", [{}, {"natural_gradient": True, "max_grad_norm": 0.5}])
@pytest.mark.parametrize("env_id", ["MineGrid6x6-v0", "Corridor7-v0"])
def test_both_backends_agree_on_a_table(env_id, options, monkeypatch):
    assert_backends_agree(env_id, "TabularPolicy", options, monkeypatch)


def assert_backends_agree(env_id, policy, options, monkeypatch):
    def make_env():
        if env_id == "one-hot":
            return gym.make("Corridor7-v0", observation=env_id, max_episode_steps=4)
        return gym.make(env_id, max_episode_steps=12)

    compiled_model, torch_model = (
        REINFORCE(policy, make_env(), 1e-3, seed=1, backend=backend_name, **options)
        for backend_name in ("compiled", "torch")
    )
    monkeypatch.setattr("minegrid_agents.backends.torch_backend.CHUNK_SIZE", 16)
    for _ in range(3):
        episodes, torch_episodes = compiled_model.collect(), torch_model.collect()
        for actual, expected in zip(episodes, torch_episodes, strict=True):
            assert actual is expected or np.allclose(actual, expected, atol=1e-3)
        compiled_model.train(episodes)
        torch_model.train(episodes)
        assert compiled_model.logger.name_to_value == pytest.approx(
            torch_model.logger.name_to_value, 1e-3, 1e-6, nan_ok=True
        )
    for actual, expected in zip(
        compiled_model.policy.parameters(), torch_model.policy.parameters(), strict=True
    ):
        # Compare Adam's moments, since its normalisation amplifies rounding error
        # in near-zero gradients.
        for name, value in compiled_model.policy.optimizer_state[actual].items():
            assert th.allclose(
                value, torch_model.policy.optimizer.state[expected][name], 1e-2, 1e-5
            )
        assert (actual - expected).abs().mean() < 1e-6
        assert actual.grad is expected.grad or th.allclose(actual.grad, expected.grad, 1e-2, 1e-4)
    assert compiled_model.policy.value_table == pytest.approx(torch_model.policy.value_table)


@pytest.mark.parametrize("observation", ["position", "one-hot"])
def test_the_defaults_do_not_depend_on_the_size_of_rewards(observation):
    def train_policy(scale):
        rewards = {"left_reward": 0.4 * scale, "right_reward": scale}
        env = gym.make("Corridor7-v0", observation=observation, **rewards)
        return action_probabilities(REINFORCE("MlpPolicy", env, seed=0).learn(1000))

    assert np.array_equal(train_policy(2.0**-20), train_policy(2.0**20))


@pytest.mark.parametrize("observation", ["position", "one-hot"])
@pytest.mark.parametrize("reward", [0, 1])
@pytest.mark.parametrize(("baseline", "episodes"), [("critic", 1), ("leave-one-out", 2)])
def test_single_steps_with_equal_returns_give_no_nan(observation, reward, baseline, episodes):
    rewards = {"left_reward": reward, "right_reward": reward}
    env = gym.make("Corridor7-v0", length=3, observation=observation, **rewards)
    model = REINFORCE("MlpPolicy", env, baseline=baseline, episodes_per_update=episodes, seed=0)
    assert all(
        backend_name.isfinite().all()
        for backend_name in model.learn(20).policy.state_dict().values()
    )
