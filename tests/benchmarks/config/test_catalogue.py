from pathlib import Path

import pytest

from minegrid_agents import PRESETS
from minegrid_benchmarks.config.catalogue import FIRST_TUNING_SEED, Catalogue
from minegrid_benchmarks.execution import training
from minegrid_benchmarks.execution.models import make_envs


@pytest.fixture
def catalogue(tmp_path):
    def create_catalogue(text):
        (tmp_path / "user.toml").write_text(text)
        return Catalogue([tmp_path / "user.toml"])

    return create_catalogue


def test_default_jobs_share_seeds_and_budgets():
    jobs = Catalogue().create_jobs()
    assert len(jobs) == 2 * 6 * 10
    assert {(job.env.label, job.budget) for job in jobs} == {
        ("MineGrid6x6-v0", 100_000),
        ("Corridor7-v0", 10_000),
    }


def test_every_preset_builds_and_has_equal_tuning():
    builtin_catalogue = Catalogue()
    for job in builtin_catalogue.create_jobs(
        algorithms=builtin_catalogue.names, seeds=1, settings="both"
    ):
        assert bool(training.preview_job(job).error) == ("maskable" in job.algorithm.name)
        if job.algorithm.name in builtin_catalogue.names and builtin_catalogue.get_search_space(
            job.algorithm.name
        ):
            assert {"reward_scale", "n_envs"} <= builtin_catalogue.get_search_space(
                job.algorithm.name
            ).keys()
            trial_count = 48 if job.algorithm.name == "trpo" else 24
            expected = f"best of {trial_count} trials of {job.budget:,} steps on {job.env.label}"
            assert job.algorithm.origin == expected


def test_textbook_row_is_the_textbook_preset():
    [job] = Catalogue().create_jobs(["MineGrid6x6-v0"], ["reinforce-textbook"], seeds=1)
    assert PRESETS["textbook"].items() <= training.preview_job(job).settings.items()


def test_default_rows_are_added_once_per_class():
    names = ["reinforce", "reinforce-textbook", "ppo"]
    jobs = Catalogue().create_jobs(["Corridor7-v0"], names, seeds=1, settings="both")
    assert [job.algorithm.name for job in jobs] == [*names, "reinforce-default", "ppo-default"]
    assert jobs[-1].algorithm.settings == {}


def test_variant_overrides_only_its_own_keys(catalogue):
    user_catalogue = catalogue(
        '[algo.v]\nbase = "ppo"\nn_epochs = 9\nenv.Corridor7-v0.n_epochs = 7'
    )
    for env, epochs in zip(user_catalogue.get_envs(), (9, 7), strict=True):
        base_algorithm, variant_algorithm = (
            user_catalogue.get_algorithm("ppo", env),
            user_catalogue.get_algorithm("v", env),
        )
        assert variant_algorithm.settings == base_algorithm.settings | {"n_epochs": epochs}
        assert variant_algorithm.cls == base_algorithm.cls
    assert user_catalogue.get_default_names() == [*Catalogue().get_default_names(), "v"]


def test_tuned_settings_replace_presets(catalogue):
    user_catalogue = catalogue('[algo.ppo.env.Corridor7-v0]\ntuned = "by me"\nn_epochs = 7')
    assert user_catalogue.get_algorithm("ppo", user_catalogue.get_env("Corridor7-v0")).settings == {
        "n_epochs": 7
    }


def test_map_takes_the_settings_of_the_6x6_map(catalogue, tmp_path):
    (tmp_path / "m.csv").write_text("S,,\n,M,G\n")
    user_catalogue = catalogue('[env.icy]\nid = "m.csv"\nslip = 0.2\nsteps = 77')
    [job] = user_catalogue.create_jobs(algorithms=["ppo"], seeds=1)
    assert (job.env.label, job.budget, job.env.make().unwrapped.world.slip) == ("icy", 77, 0.2)
    assert job.algorithm == user_catalogue.get_algorithm(
        "ppo", user_catalogue.get_env("MineGrid6x6-v0")
    )


def test_env_without_horizon_gets_default_horizon():
    assert Catalogue().get_env("CliffWalking-v1").make().spec.max_episode_steps == 1000


@pytest.mark.parametrize("algo", ["a2c", "ppo", "maskable-ppo", "dqn", "q-learning"])
def test_untuned_peer_gets_suite_setting_or_library_defaults(algo):
    solvable_job, sampled_job = Catalogue().create_jobs(["Taxi-v4", "CartPole-v1"], [algo], seeds=1)
    [suite_job] = Catalogue(suite=True).create_jobs(["taxi"], [algo], seeds=1)
    assert solvable_job.algorithm.settings == suite_job.algorithm.settings != {}
    assert sampled_job.algorithm.settings == {}


def test_builtin_row_without_settings_reports_library_defaults():
    [job] = Catalogue(suite=True).create_jobs(["corridor"], ["reinforce"], seeds=1)
    assert job.algorithm.origin == "library defaults (not tuned on this env)"


def test_user_reward_scale_replaces_the_suite_normalisation():
    [job] = Catalogue(overrides=["reward_scale=0.5"]).create_jobs(["Taxi-v4"], ["a2c"], seeds=1)
    assert make_envs(job).scale == 0.5


def test_reported_seeds_cannot_reach_the_tuning_seeds():
    with pytest.raises(ValueError, match="first seed"):
        Catalogue().create_jobs(seeds=2, first_seed=FIRST_TUNING_SEED - 1)


PPO = '[algo.x]\nbase = "ppo"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[algos.x]", "did you mean 'algo'"),
        ("version = 2", "version cannot be 2"),
        ("[algo.x", "user.toml"),
        ("[algo.x]\nbase\u00a0= 'ppo'", "line 2, column 5.*NO-BREAK SPACE"),
        ("[algo.x]\nbase = “ppo”", "LEFT DOUBLE QUOTATION MARK"),
        ('[algo." "]', "cannot be ' '"),
        (PPO + "n_epochs = 2027-01-08", "n_epochs cannot be"),
        (PPO + "search.n_epochs = []", "search.n_epochs cannot be"),
        (PPO + "search.n_epochs = { low = 3 }", "search.n_epochs.high is missing"),
        ("algo = 3", "algo cannot be 3"),
        ("[algo.pppo]\nn_epochs = 1", "did you mean 'ppo'"),
        ('[algo.x]\nbse = "ppo"', "did you mean 'base'"),
        ('[algo.x]\nbase = "dqnn"', "did you mean 'dqn'"),
        ('[algo.x]\nbase = "y"\n[algo.y]\nbase = "x"', "circular base"),
        ('[algo.x]\nclass = "stable_baselines3:PP0"', "did you mean 'PPO'"),
        ('[algo.x]\nclass = "PPO"', "module:Class"),
        ('[algo.x]\nclass = "gone.py:X"', "no file"),
        ('[algo.x]\nclass = "no_such_module:X"', "no_such_module"),
        ('[algo.x]\nclass = "pathlib:Path"', "not a subclass"),
        (PPO + "learning_rte = 0.1", "did you mean 'learning_rate'"),
        (PPO + "n_env = 2", "did you mean 'n_envs'"),
        (PPO + 'policy = "MLPPolicy"', "did you mean 'MlpPolicy'"),
        (PPO + 'learning_rate = "fast"', "learning_rate cannot be 'fast'"),
        (PPO + "learning_rate = nan", "learning_rate cannot be nan"),
        (PPO + "n_steps = 1.5", "n_steps cannot be 1.5"),
        (PPO + 'normalize_advantage = "false"', "normalize_advantage cannot be"),
        (PPO + "n_epochs = -1", "n_epochs must be between"),
        (PPO + "gamma = 9.9", "gamma must be between"),
        (PPO + "n_envs = 1000000000", "n_envs must be between"),
        (PPO + "reward_scale = 0", "reward_scale must be between"),
        (PPO + "policy_kwargs.net_ach = [8]", "net_ach"),
        (PPO + "env.Coridor7-v0.n_epochs = 1", "did you mean 'Corridor7-v0'"),
        (PPO + "search.n_epochs = { low = 3, hihg = 4 }", "did you mean 'high'"),
        (PPO + "search.ent_coef = { low = 0, high = 1, log = true }", "above 0"),
        ('[algo.x]\nbase = "reinforce"\nbaseline = "critc"', "did you mean 'critic'"),
        (PPO + "[env.Corridor7-v0]\nsteps = -1", "steps cannot be -1"),
        (PPO + "[env.Corridor7-v0]\nstep = 5", "unexpected keyword argument 'step'"),
        (PPO + "[env.Corridor7-v0]\nlenght = 5", "Did you mean 'length'"),
    ],
)
def test_invalid_config_error_names_the_cause(catalogue, text, message):
    def preview_last_row():
        user_catalogue = catalogue(text)
        training.preview_job(
            user_catalogue.create_jobs(
                ["Corridor7-v0"], user_catalogue.get_default_names()[-1:], seeds=1
            )[0]
        )

    with pytest.raises(ValueError, match=message):
        preview_last_row()


def test_documented_file_works(catalogue, tmp_path):
    page = (Path(__file__).parents[3] / "docs/benchmark.md").read_text(encoding="utf-8")
    toml, source = (
        page.split(f"```{language}\n")[1].split("```")[0] for language in ("toml", "python")
    )
    (tmp_path / "decay.py").write_text(source.partition("result = compare(")[0])
    user_catalogue = catalogue(toml)
    jobs = user_catalogue.create_jobs(
        ["icy", "Corridor7-v0"], ["ppo-wide", "decaying-a2c"], seeds=1, steps=1
    )
    assert [training.preview_job(job).error for job in jobs] == [""] * 4
    assert [training.train_model(job)[1].decay for job in jobs[1::2]] == [0.99, 0.9]
