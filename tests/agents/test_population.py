import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy

from gym_minegrid import exact
from minegrid_agents import PRESETS, REINFORCE, action_probabilities, train_population


def evaluate_corridor_policies(policies):
    """J of many policies at once, by Bellman's equation backward from the horizon."""
    env, (left_probabilities, right_probabilities) = gym.make("Corridor7-v0"), policies[:, 1:6].T
    next_values = np.zeros((7, len(policies)))  # the reward for entering each cell
    next_values[0], next_values[6] = 0.4, 1
    for _ in range(env.spec.max_episode_steps):
        values = left_probabilities * next_values[:-2] + right_probabilities * next_values[2:]
        next_values[1:6] = 0.9 * values
    assert values[1, 0] == pytest.approx(exact.evaluate(env, policies[0]).value)
    return values[1]


@pytest.mark.parametrize("policy", ["MlpPolicy", "TabularPolicy"])
def test_each_member_is_the_model_that_its_seed_gives(policy):
    env = gym.make("MineGrid-v0", layout="SL.\n.MS\nL.G", slip=0.1)
    variants = [
        {"baseline": "none", "ent_schedule": "constant"},
        {"episodes_per_update": 2, "gamma": 0.5},
    ]
    population = train_population(policy, env, 2000, seeds=[3, 9], variants=variants, ent_coef=0.3)
    assert len(population) == 4
    assert [member.seed for member in (population[-1], *population[1:3])] == [9, 9, 3]
    with pytest.raises(IndexError, match="no member 4"):
        population[4]
    for index, member in enumerate(population):
        options = {"seed": [3, 9][index % 2], "ent_coef": 0.3, **variants[index // 2]}
        single_model = REINFORCE(policy, env, **options).learn(2000)
        assert np.array_equal(population.policies[index], action_probabilities(single_model))
        assert member.num_timesteps == single_model.num_timesteps == population.steps[index]
        for model in (member, single_model):
            model.learn(500, reset_num_timesteps=False)
        assert np.array_equal(action_probabilities(member), action_probabilities(single_model))


@pytest.mark.parametrize(
    ("rate", "baseline", "mean", "stuck_fraction"),
    [
        (1, "none", 0.584, 0.185),
        (1, "critic", 0.620, 0.076),
        (2, "none", 0.589, 0.282),
        (2, "critic", 0.630, 0.162),
    ],
)
def test_the_corridor_outcome_distribution(rate, baseline, mean, stuck_fraction):
    settings = PRESETS["textbook"] | {"learning_rate": rate, "baseline": baseline}
    population = train_population(
        "TabularPolicy", "Corridor7-v0", updates=50, seeds=range(10_000), **settings
    )
    values = evaluate_corridor_policies(population.policies)
    # The tolerances are three standard errors, for samples of 4,000 and 10,000 seeds.
    assert values.mean() == pytest.approx(mean, abs=0.009)
    assert np.mean(values < 0.4) == pytest.approx(stuck_fraction, abs=0.025)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "CartPole-v1"}, "compiled loop"),
        ({"learning_rate": lambda progress: progress}, "numbers for learning_rate"),
        ({"updates": 5}, "either"),
        ({"seeds": 5}, "range"),
        ({"seeds": "abc"}, "range"),
        ({"seeds": [[0, 1]]}, "range"),
        ({"seed": 3}, "not `seed`"),
        ({"variants": [{"seed": 3}]}, "not `seed`"),
        ({"variants": {"gamma": 0.5}}, "list of dicts"),
        ({"seeds": []}, "number of seeds"),
        ({"seeds": range(10**12)}, "number of seeds"),
        ({"seeds": [0, -1]}, "each seed"),
        ({"seeds": [0.5]}, "integers"),
        ({"seeds": range(500_000)}, "GiB"),
    ],
)
def test_bad_populations_are_refused(arguments, message):
    defaults = {"env": "Corridor7-v0", "total_timesteps": 10, "seeds": [0]}
    with pytest.raises((TypeError, ValueError), match=message):
        train_population("MlpPolicy", **defaults | arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_episode_length": 1}, "after 1 steps.*raise max_episode_length"),
        ({"episodes_per_update": 1_000_000}, "after 10 steps.*lower episodes_per_update"),
    ],
)
def test_an_episode_that_does_not_fit_is_an_error_that_says_why(settings, message):
    with pytest.raises(RuntimeError, match=message):
        train_population("TabularPolicy", "Corridor7-v0", 10, seeds=[0], **settings)


def test_a_population_rejects_a_patched_train(monkeypatch):
    monkeypatch.setattr(REINFORCE, "train", lambda *_: None)
    with pytest.raises(ValueError, match="has been replaced"):
        train_population("TabularPolicy", "Corridor7-v0", 10, seeds=[0])


N_SEEDS = 15


def test_the_defaults_reach_the_goal_and_explore_is_optimal():
    population = train_population(
        "MlpPolicy",
        "MineGrid6x6-v0",
        100_000,
        seeds=range(N_SEEDS),
        variants=[{}, PRESETS["explore"]],
    )
    env = gym.make("MineGrid6x6-v0")
    evaluations = [exact.evaluate(env, exact.greedy(policy)) for policy in population.policies]
    assert sum(evaluation.success_rate == 1 for evaluation in evaluations[:N_SEEDS]) >= N_SEEDS - 1
    assert sum(evaluation.regret < 1e-6 for evaluation in evaluations[N_SEEDS:]) >= int(
        0.95 * N_SEEDS
    )


def test_the_defaults_solve_the_corridor():
    population = train_population("MlpPolicy", "Corridor7-v0", 20_000, seeds=range(N_SEEDS))
    assert np.sum(evaluate_corridor_policies(population.policies) >= 0.72) >= N_SEEDS - 1


def test_the_defaults_learn_cartpole():
    model = REINFORCE("MlpPolicy", "CartPole-v1", seed=0).learn(15_000)
    # A uniform random policy has a mean return of 22.
    assert evaluate_policy(model, model.get_env(), 5)[0] >= 150
