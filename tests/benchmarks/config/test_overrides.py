"""Equivalent env names match, and each setting is applied and shown, or refused."""

import json
from pathlib import Path

import pytest

from minegrid_agents import PRESETS
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.execution import training
from minegrid_benchmarks.runs import load_run

MAP_NAMES = ["m.txt", "./m.txt", "maps/../m.txt", "{here}/m.txt"]
GRID_IDS = ["MineGrid6x6-v0", "gym_minegrid:MineGrid6x6-v0"]


@pytest.fixture(autouse=True)
def map_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("maps").mkdir()
    for name in ("m.txt", "maps/maze.txt", "maps/m.txt"):
        Path(name).write_text("S.\n.G")


def create_job(text, env, algo="ppo", file="c.toml", overrides=(), encoding="utf-8"):
    Path(file).write_text(text, encoding)
    return Catalogue([Path(file)], overrides).create_jobs([env], [algo], seeds=1)[0]


def format_config(key):
    return f"[env.'{key}']\nslip = 0.5\nsteps = 3000\n[algo.ppo]\nenv.'{key}'.n_epochs = 7"


def get_applied_settings(job):
    return job.env.options.get("slip"), job.budget, job.algorithm.settings["n_epochs"]


@pytest.mark.parametrize(
    ("keys", "spellings"),
    [
        ([*MAP_NAMES, "MineGrid-v0"], MAP_NAMES),
        (GRID_IDS, GRID_IDS),
        (["maze.txt", "maps/maze.txt"], ["maps/maze.txt"]),
    ],
)
def test_equivalent_env_names_give_equal_jobs(keys, spellings, tmp_path):
    jobs = [
        create_job(format_config(key.format(here=tmp_path)), spelling.format(here=tmp_path))
        for key in keys
        for spelling in spellings
    ]
    assert get_applied_settings(jobs[0]) == (0.5, 3000, 7)
    assert all(job == jobs[0] for job in jobs)


def test_env_key_resolves_relative_to_toml_file():
    assert get_applied_settings(
        create_job(format_config("./maze.txt"), "maps/maze.txt", file="maps/c.toml")
    ) == (0.5, 3000, 7)
    assert Catalogue([Path("maps/c.toml")]).get_envs()[0].title == "maze.txt (slip=0.5)"
    assert get_applied_settings(
        create_job(format_config("./m.txt"), "maps/m.txt")
    ) == get_applied_settings(create_job("", "maps/m.txt"))


def test_named_env_takes_its_files_algorithm_settings_but_not_its_options():
    alias_job = create_job(format_config("m.txt") + '\n[env.dry]\nid = "m.txt"', "dry")
    assert get_applied_settings(alias_job) == (None, 100_000, 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[algo.ppo]\nenv.m.txt.learning_rate = 0.1", r"env\.m matches no env.*in quotes"),
        ("[algo.ppo]\nenv.grid.learning_rate = 0.1", r"env\.grid matches no env"),
        ("[algo.a2c]\nenv.'gone/m.txt'.n_steps = 1", "gone/m.txt matches no env"),
        ("[env.m.txt]\nslip = 0.5", r"\[env\.m\] matches no env"),
        ("[env.MineGrid6x6]\nslip = 0.5", "did you mean 'MineGrid6x6-v0'"),
        ("[algo.pppo]\nn_epochs = 1", "did you mean 'ppo'"),
        ("[algo.ppo-default]\nn_epochs = 1", "needs a class or a base"),
    ],
)
def test_unmatched_table_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        create_job(text, "m.txt")


def test_tuned_table_keeps_manual_settings():
    text = '[algo.ppo]\nn_epochs = 9\n[algo.ppo.env."m.txt"]\ntuned = "by me"\nn_steps = 8'
    assert create_job(text, "m.txt").algorithm.settings == {"n_epochs": 9, "n_steps": 8}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_byte_order_mark(encoding):
    assert get_applied_settings(
        create_job("# γ\r\n" + format_config("m.txt"), "m.txt", encoding=encoding)
    ) == (0.5, 3000, 7)


def test_code_page_error_suggests_utf8():
    with pytest.raises(ValueError, match="save it as UTF-8"):
        create_job("# café", "m.txt", encoding="cp1252")


@pytest.mark.parametrize("name", PRESETS)
def test_preset_replaces_builtin_settings_and_is_expanded(name):
    text = f'[algo.x]\nbase = "reinforce"\npreset = "{name}"\ngamma = 0.5'
    config_job = create_job(text, "m.txt", "x")
    assert config_job.algorithm.settings == {"preset": name, "gamma": 0.5}
    assert create_job(
        "", "m.txt", "reinforce", overrides=[f"preset={name}"]
    ).algorithm.settings == {"preset": name}
    expected = json.loads(json.dumps(PRESETS[name])) | {"gamma": 0.5}
    assert expected.items() <= training.preview_job(config_job).settings.items()


@pytest.mark.parametrize(
    ("algo", "message"), [("reinforce", "did you mean 'textbook'"), ("ppo", "no setting 'preset'")]
)
def test_wrong_preset_is_refused(algo, message):
    with pytest.raises(ValueError, match=message):
        training.preview_job(create_job(f'[algo.{algo}]\npreset = "textbok"', "m.txt", algo))


def test_tuned_file_preserves_variant_definition(minegrid):
    Path("c.toml").write_text(
        '[env.icy]\nid = "m.txt"\nslip = 0.2\n'
        '[algo.half]\nbase = "q-learning"\nepsilon = 0.5\nenv."maps/maze.txt".epsilon = 0.4\n'
        '[algo.v]\nbase = "half"\nn_envs = 2\nenv.icy.n_envs = 3\nenv."./m.txt".gamma = 0.5\n'
    )
    command = "tune --env Corridor7-v0 --algo v --config c.toml --steps 50 --trials 1 --seeds 1"
    assert minegrid(f"{command} --out new/t.toml").exit_code == 0
    user_config, tuned_config = Path("c.toml"), Path("new/t.toml")
    for files, env in [([tuned_config], e) for e in (GRID_IDS[0], "m.txt", "maps/maze.txt")] + [
        ([user_config, tuned_config], "icy")
    ]:
        assert Catalogue(files).create_jobs([env], ["v"]) == Catalogue([user_config]).create_jobs(
            [env], ["v"]
        )


@pytest.mark.usefixtures("no_charts")
def test_changed_options_and_settings_are_shown(minegrid, workspace):
    Path("c.toml").write_text("[env.MineGrid6x6-v0]\nslip = 0.5")
    train_result = minegrid(
        "train --algo q-learning --steps 50 --config c.toml --set epsilon=0.3 --out a"
    )
    assert "on MineGrid6x6-v0 (slip=0.5)" in train_result.stdout
    assert "epsilon=0.3 from --set" in train_result.stdout
    assert load_run("a").settings["epsilon"] == 0.3
    terminal_output = " ".join(minegrid("report a").stdout.split())
    report_texts = (
        Path("a", name).read_text("utf-8") for name in ("table.md", "table.tex", "report.html")
    )
    for text in (terminal_output, *report_texts):
        assert "MineGrid6x6-v0 (slip=0.5)" in text
        assert "overridden settings: epsilon=0.3" in text
        assert "Settings not tuned on this env: q-learning" in text
    [row] = workspace.read_rows("a")
    assert row["env_options"] == "slip=0.5"
    assert row["settings"].endswith("epsilon=0.3 from --set")

    options = "--algo q-learning --steps 50 --seeds 1 --config c.toml"
    minegrid(f"tune {options} --trials 1")
    assert "not tuned" not in minegrid(f"compare {options} --config tuned.toml").stdout
    base_command = "compare --env MineGrid6x6-v0 --algo q-learning --steps 50 --seeds 1"
    assert "not tuned" in minegrid(f"{base_command} --config tuned.toml --out b").stdout
    assert "not tuned" not in minegrid(f"{base_command} --out c").stdout
