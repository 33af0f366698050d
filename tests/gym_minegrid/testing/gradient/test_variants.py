"""The checker recognises critics, horizons, per-step means, behaviour policies and networks."""

import pickle
from itertools import batched

import gymnasium as gym
import numpy as np
import pytest
import torch

from gym_minegrid import exact
from gym_minegrid.exact.task import read_task
from gym_minegrid.testing.gradient.expectations import Expectations, TabularCritic
from gym_minegrid.testing.gradient.sampling import sample_episodes

GAMMA = 0.9
FINITE_HORIZON_ENV = gym.make("Corridor7-v0", max_episode_steps=5)  # most episodes are truncated
INFINITE_HORIZON_ENV = gym.make("Corridor7-v0", max_episode_steps=-1)
POLICY = np.array([[0.3 + 0.04 * state, 0.7 - 0.04 * state] for state in range(7)])
UNIFORM_POLICY = np.full((7, 2), 0.5)
INEXACT_CRITIC = np.array([0, 0.9, -0.4, 0.8, -0.7, 0.5, 0])


def sum_discounted(terms, decay):
    discounted_sums = np.zeros(len(terms) + 1)
    for t in reversed(range(len(terms))):
        discounted_sums[t] = terms[t] + decay * discounted_sums[t + 1]
    return discounted_sums[:-1]


def make_estimator(get_weights, gamma=GAMMA, per_step=False):
    """Σ_t γ^t·get_weights(episode)[t]·∇log π, averaged over episodes or over steps."""

    def estimate_gradient(episodes, policy):
        weight_sums = np.zeros_like(policy)
        for episode in episodes:
            np.add.at(
                weight_sums, episode[:2], get_weights(episode) * gamma ** np.arange(len(episode[0]))
            )
        divisor = sum(len(episode.rewards) for episode in episodes) if per_step else len(episodes)
        return (weight_sums - policy * weight_sums.sum(axis=1, keepdims=True)) / divisor

    return estimate_gradient


def compute_returns(episode):
    return sum_discounted(episode.rewards, GAMMA)


def make_gae_weight_function(critic, decay, bootstraps_truncation=True, gamma=GAMMA):
    def get_weights(episode):
        if critic is None:
            values = episode.values
        else:
            final_value = critic[episode.final_observation] * (
                episode.truncated and bootstraps_truncation
            )
            values = np.append(critic[episode.observations], final_value)
        return sum_discounted(episode.rewards + gamma * values[1:] - values[:-1], decay)

    return get_weights


def check_estimator(estimator, env=FINITE_HORIZON_ENV, batches=1500, **options):
    return exact.check_gradient(env, estimator, POLICY, batches=batches, **options)


def collect_episodes(env, policy):
    episodes = []
    assert not exact.check_gradient(
        env, lambda batch, policy: episodes.extend(batch) or policy, policy, batches=100
    )
    return episodes


def test_episodes_report_termination_and_truncation():
    episodes = collect_episodes(gym.make("Corridor7-v0", max_episode_steps=4), UNIFORM_POLICY)
    for episode in episodes:
        observations, actions, _ = episode
        assert episode.final_observation == observations[-1] + 2 * actions[-1] - 1
        assert episode.terminated == (episode.final_observation in (0, 6)) != episode.truncated
    assert {episode.truncated for episode in episodes if len(episode.rewards) == 4} == {True, False}
    assert pickle.loads(pickle.dumps(episodes[0])).truncated == episodes[0].truncated


def test_values_depend_on_the_remaining_time():
    values_by_horizon = {
        horizon: exact.evaluate(gym.make("Corridor7-v0", max_episode_steps=horizon), POLICY).values
        for horizon in range(1, 6)
    }
    for episode in collect_episodes(FINITE_HORIZON_ENV, POLICY)[:50]:
        values = [values_by_horizon[5 - t][state] for t, state in enumerate(episode.observations)]
        assert episode.values == pytest.approx([*values, 0])


@pytest.mark.parametrize("gae_lambda", [0, 0.6, 1])
@pytest.mark.parametrize("bootstraps_truncation", [True, False])
def test_the_mean_of_gae_matches_enumeration(gae_lambda, bootstraps_truncation):
    get_weights, expected_gradient = (
        make_gae_weight_function(INEXACT_CRITIC, GAMMA * gae_lambda, bootstraps_truncation),
        0,
    )
    stack = [([2], [])]
    while stack:
        states, actions = stack.pop()
        if states[-1] not in (0, 6) and len(actions) < 5:
            stack += [([*states, states[-1] + 2 * a - 1], [*actions, a]) for a in (0, 1)]
            continue
        rewards = np.array([{0: 0.4, 6: 1}.get(state, 0) for state in states[1:]])
        episode = exact.Episode(np.array(states[:-1]), np.array(actions), rewards)
        episode.truncated, episode.final_observation = states[-1] not in (0, 6), states[-1]
        expected_gradient += POLICY[episode[:2]].prod() * make_estimator(get_weights)(
            [episode], POLICY
        )
    expectations = Expectations(read_task(FINITE_HORIZON_ENV, None), POLICY, POLICY)
    means = expectations.compute_gae_means(
        TabularCritic(INEXACT_CRITIC, bootstraps_truncation), np.array([gae_lambda])
    )
    assert means[0, 0] == pytest.approx(expected_gradient)


@pytest.mark.parametrize(
    "env", [FINITE_HORIZON_ENV, INFINITE_HORIZON_ENV], ids=["finite", "infinite"]
)
@pytest.mark.parametrize("gae_lambda", [0, 0.9])
def test_gae_with_the_exact_critic_is_unbiased(env, gae_lambda):
    result = check_estimator(
        make_estimator(make_gae_weight_function(None, GAMMA * gae_lambda)),
        env,
        gae_lambda=gae_lambda,
    )
    assert result, result


def test_the_exact_critic_uses_the_hidden_state():
    grid_env = gym.make("MineGrid-v0", layout="LS.G", max_episode_steps=8)
    result = exact.check_gradient(
        grid_env, make_estimator(make_gae_weight_function(None, 0, gamma=0.99), 0.99), batches=1500
    )
    assert result, result


@pytest.mark.parametrize(
    "critic_env", [FINITE_HORIZON_ENV, INFINITE_HORIZON_ENV], ids=["finite", "infinite"]
)
@pytest.mark.parametrize(
    ("gae_lambda", "bootstraps_truncation", "options"),
    [(1, True, {}), (0.333, False, {"gamma": 1}), (0.95, True, {"per_step": True})],
)
def test_a_time_independent_critic_is_recognised(
    critic_env, gae_lambda, bootstraps_truncation, options
):
    critic = exact.evaluate(critic_env, POLICY).values
    result = check_estimator(
        make_estimator(
            make_gae_weight_function(critic, GAMMA * gae_lambda, bootstraps_truncation), **options
        )
    )
    assert (result.verdict, bool(result)) == ("bootstrapped", False), result


def test_any_critic_may_be_declared():
    estimator = make_estimator(make_gae_weight_function(INEXACT_CRITIC, GAMMA * 0.5))
    assert check_estimator(estimator).verdict == "biased"
    assert check_estimator(estimator, critic=INEXACT_CRITIC, batches=4000).verdict == "bootstrapped"
    assert (
        check_estimator(estimator, critic=INEXACT_CRITIC, gae_lambda=0.9, batches=4000).verdict
        == "biased"
    )


@pytest.mark.parametrize("critic", [None, INEXACT_CRITIC], ids=["exact", "inexact"])
def test_lambda_in_place_of_gamma_lambda_is_identified(critic):
    result = check_estimator(
        make_estimator(make_gae_weight_function(critic, 0.8)),
        critic=critic,
        gae_lambda=0.8,
        batches=100,
    )
    assert (result.verdict, result.causes, result.passed) == ("wrong decay", ("decay",), False)


@pytest.mark.parametrize("gamma", [GAMMA, 1])
def test_a_mean_over_the_batchs_steps_is_recognised(gamma):
    estimator = make_estimator(compute_returns, gamma, per_step=True)
    result = check_estimator(estimator, INFINITE_HORIZON_ENV, batch_size=3)
    assert (result.verdict, result.scale) == ("per step", 1), result
    single_episode_result = check_estimator(
        estimator, INFINITE_HORIZON_ENV, batch_size=1, batches=4000
    )
    assert single_episode_result.verdict == "biased", single_episode_result


def test_a_known_mistake_overrides_an_approximate_fit():
    taxi_env = gym.make("Taxi-v4")
    policy = 0.6 * exact.solve(taxi_env, 0.95).policy + 0.4 / 6
    length_normalised_estimator = make_estimator(
        lambda episode: sum_discounted(episode.rewards, 0.95) / len(episode.rewards), 0.95
    )
    result = exact.check_gradient(taxi_env, length_normalised_estimator, policy, 0.95, batches=400)
    assert "nor a usual variant" not in str(result), "the mean alone should not decide the verdict"
    assert (result.verdict, result.causes) == ("biased", ("episode length",)), result


def test_too_few_batches_do_not_reject_the_omission_of_gamma_t():
    results = [
        check_estimator(make_estimator(compute_returns, 1), batches=100, seed=seed)
        for seed in range(5)
    ]
    assert {result.verdict for result in results} <= {"inconclusive", "no gamma^t"}


def get_ratios(episode):
    return (POLICY / UNIFORM_POLICY)[episode[:2]]


IMPORTANCE_WEIGHTINGS = {
    "whole episode": (
        lambda episode: get_ratios(episode).prod() * compute_returns(episode),
        "unbiased",
    ),
    "per decision": (
        lambda episode: sum_discounted(get_ratios(episode).cumprod() * episode.rewards, GAMMA),
        "unbiased",
    ),
    "one step": (lambda episode: get_ratios(episode) * compute_returns(episode), "surrogate"),
    "none": (compute_returns, "biased"),
    "inverted": (lambda episode: compute_returns(episode) / get_ratios(episode).prod(), "biased"),
}


@pytest.mark.parametrize("name", IMPORTANCE_WEIGHTINGS)
def test_importance_sampling(name):
    get_weights, verdict = IMPORTANCE_WEIGHTINGS[name]
    result = check_estimator(make_estimator(get_weights), behaviour=UNIFORM_POLICY, batches=2000)
    assert result.verdict == verdict, result


def test_large_importance_weights_raise_no_false_positive():
    behaviour = np.tile([0.95, 0.05], (7, 1))
    estimator = make_estimator(
        lambda episode: (POLICY / behaviour)[episode[:2]].prod() * compute_returns(episode)
    )
    for seed in range(20):
        result = check_estimator(estimator, behaviour=behaviour, batches=100, seed=seed)
        assert result.verdict == "inconclusive", result


@pytest.mark.parametrize(
    ("get_weights", "cause"),
    [
        (compute_returns, None),
        (lambda episode: compute_returns(episode) / len(episode[0]), "episode length"),
    ],
)
def test_a_networks_parameter_gradient(get_weights, cause):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    inputs, parameters = torch.eye(7), dict(network.named_parameters())
    jacobian = torch.func.jacrev(lambda p: torch.func.functional_call(network, p, inputs))(
        parameters
    )

    def estimate_gradient(episodes, _):
        weights = [
            get_weights(episode) * GAMMA ** np.arange(len(episode[0])) for episode in episodes
        ]
        observations, actions, _ = map(np.concatenate, zip(*episodes, strict=True))
        log_probs = network(inputs[observations]).log_softmax(-1)[range(len(actions)), actions]
        objective = log_probs.double() @ torch.tensor(np.concatenate(weights)) / len(episodes)
        return torch.autograd.grad(objective, list(network.parameters()))

    options = {"jacobian": jacobian, "batches": 700, "batch_size": 8}
    result = exact.check_gradient(
        FINITE_HORIZON_ENV, estimate_gradient, network(inputs).softmax(-1), **options
    )
    assert result.verdict == ("biased" if cause else "unbiased"), result
    assert cause in (result.causes or [None])

    def perturb_and_evaluate(delta):
        with torch.no_grad():
            network[0].weight[0, 2] += delta
        return exact.evaluate(FINITE_HORIZON_ENV, network(inputs).softmax(-1)).value

    derivative = (perturb_and_evaluate(0.02) - perturb_and_evaluate(-0.04)) / 0.04
    assert result.exact[2] == pytest.approx(derivative, rel=0.01)


@pytest.mark.parametrize(
    ("get_weights", "cause"),
    [
        (lambda episode: -compute_returns(episode), "wrong sign"),
        (lambda episode: sum_discounted(episode.rewards, 1), "no discount"),
        (lambda episode: episode.rewards, "no credit"),
        (lambda episode: compute_returns(episode)[::-1], "reversed"),
        (lambda episode: compute_returns(episode) / len(episode.rewards), "episode length"),
        (lambda episode: compute_returns(episode).mean(), "averaged first"),
        (
            lambda episode: (
                (compute_returns(episode) - compute_returns(episode).mean())
                / (compute_returns(episode).std() + 1e-8)
            ),
            "standardised",
        ),
        (lambda episode: compute_returns(episode) ** 3, None),
    ],
)
def test_the_cause_of_a_bias_is_identified(get_weights, cause):
    result = check_estimator(
        make_estimator(get_weights, gamma=1), INFINITE_HORIZON_ENV, batches=400
    )
    assert result.verdict == "biased", result
    assert cause in (result.causes or [None])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"behaviour": np.eye(2)[[0] * 7]}, "never takes action 1 at observation 0"),
        ({"behaviour": UNIFORM_POLICY[:3]}, r"shape \[observation, action\]"),
        ({"critic": np.zeros(3)}, "the critic must have shape"),
        ({"critic": np.full(7, np.nan)}, "only finite numbers"),
        ({"gae_lambda": 95}, "gae_lambda must be between"),
        ({"jacobian": np.ones((14, 3))}, "the jacobian must have shape"),
        ({"jacobian": np.ones((7, 2, 3))}, r"shape \[parameter\] = \(3,\)"),
        ({"jacobian": np.ones((7, 2, 3)), "policy": None}, "needs `policy`"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        exact.check_gradient(
            FINITE_HORIZON_ENV, lambda _, policy: policy, **{"policy": POLICY, **options}
        )


CORRIDOR = gym.make("Corridor7-v0")
RIGHTWARD_POLICY = np.tile([0.3, 0.7], (7, 1))


@pytest.mark.parametrize(
    ("uses_std", "uses_length", "verdict", "causes"),
    [
        (False, False, "rescaled", ()),
        (True, False, "biased", ("group std",)),
        (False, True, "biased", ("episode length",)),
        (True, True, "biased", ("episode length", "group std")),
    ],
)
def test_group_normalisations_are_identified(uses_std, uses_length, verdict, causes):
    def estimate_gradient(episodes, policy):
        episode_returns = np.array([compute_returns(episode)[0] for episode in episodes])
        advantages = (episode_returns - episode_returns.mean()) / (
            episode_returns.std(ddof=1) + 1e-4 if uses_std else 1
        )
        if uses_length:
            advantages /= [len(episode.rewards) for episode in episodes]
        weights = iter(advantages)
        return make_estimator(lambda _: next(weights), gamma=1)(episodes, policy)

    result = exact.check_gradient(CORRIDOR, estimate_gradient, batches=1500)
    assert (result.verdict, result.causes) == (verdict, causes), result


@pytest.mark.parametrize("gamma", [1, GAMMA])
@pytest.mark.parametrize("batch_count", [500, 1000])
def test_a_mean_that_fits_a_variant_by_coincidence_is_not_identified(gamma, batch_count):
    tempered_policy = RIGHTWARD_POLICY ** (1 / 0.6)
    tempered_policy /= tempered_policy.sum(axis=1, keepdims=True)
    steps = sample_episodes(
        read_task(CORRIDOR, None), tempered_policy, 9000, np.random.default_rng(1)
    )
    batches = batched(steps.iter_episodes(np.zeros_like), 8, strict=True)
    estimator = make_estimator(compute_returns, gamma)

    def estimate_gradient(_, policy):
        return estimator(next(batches), policy)

    result = exact.check_gradient(
        CORRIDOR, estimate_gradient, RIGHTWARD_POLICY, batches=batch_count
    )
    assert result.verdict in ("biased", "inconclusive"), result


def test_a_mean_over_steps_is_confirmed_with_an_arbitrary_baseline():
    def get_weights(episode):
        return compute_returns(episode) - 0.3 * INEXACT_CRITIC[episode.observations] - 0.2

    result = check_estimator(make_estimator(get_weights, per_step=True), CORRIDOR, batch_size=3)
    assert result.verdict == "per step", result
