import csv
import shutil
import tomllib
from pathlib import Path

import pytest
from stable_baselines3 import A2C

from minegrid_agents import action_probabilities
from minegrid_benchmarks.config.catalogue import FIRST_TUNING_SEED
from minegrid_benchmarks.runs import load_run, load_runs, read_run
from minegrid_benchmarks.storage.store import open_store

COMPARE_COMMAND = "compare --env Corridor7-v0 --algo q-learning --steps 200"
USER_CLASS_SOURCE = """
from stable_baselines3 import A2C

class Mine(A2C):
    def __init__(self, *args, boost: float = 1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.ent_coef *= boost
"""


def read_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("results").rglob("*.npz")}


def get_error_line(result):
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.usefixtures("no_charts")
def test_changing_seed_count_keeps_finished_runs(minegrid, workspace):
    assert minegrid(f"{COMPARE_COMMAND} --seeds 2").exit_code == 0
    initial_mtimes = read_modification_times()
    assert "Reusing 2 of 3" in minegrid(f"{COMPARE_COMMAND} --seeds 3").stderr
    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    assert initial_mtimes.items() < read_modification_times().items()
    run_records = workspace.read_rows("results")
    assert [row["seed"] for row in run_records] == ["0", "1", "2"]
    assert all(float(r["regret"]) == pytest.approx(0.729 - float(r["value"])) for r in run_records)


@pytest.mark.usefixtures("no_charts")
def test_changed_settings_are_neither_reused_nor_overwritten(minegrid):
    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    initial_mtimes = read_modification_times()
    Path("c.toml").write_text("[algo.q-learning]\nepsilon = 0.77")
    assert "now 0.77" in get_error_line(minegrid(f"{COMPARE_COMMAND} --config c.toml"))
    assert "now 0.77" in get_error_line(
        minegrid(f"{COMPARE_COMMAND} --config c.toml --first-seed 50")
    )
    assert "steps was 200, now 300" in get_error_line(minegrid(f"{COMPARE_COMMAND} --steps 300"))
    assert read_modification_times() == initial_mtimes


def test_user_class_on_csv_map(minegrid, workspace):
    Path("map.csv").write_bytes(b"\xef\xbb\xbfS,,L\r\n,M,G\r\n")
    Path("mine.py").write_text(USER_CLASS_SOURCE)
    Path("c.toml").write_text('[algo.mine]\nbase = "a2c"\nclass = "mine.py:Mine"\nboost = 2.0')
    command = "compare --env map.csv --algo mine --config c.toml --steps 300 --seeds 2"
    assert minegrid(command).exit_code == 0
    assert load_runs("results")[0].settings["boost"] == 2

    Path("map.csv").write_text("S,,\n,M,G\n")
    assert "the layout has changed" in get_error_line(minegrid(command))
    Path("map.csv").write_text("s.l\n.mg")
    Path("mine.py").write_text(USER_CLASS_SOURCE.replace("*=", "/="))
    assert "the source file has changed" in get_error_line(minegrid(command))

    page = Path("results/report.html").read_text(encoding="utf-8")
    assert page.count("data-episode") == 1
    for path in ("mine.py", "map.csv", "results/report.html"):
        Path(path).unlink()
    assert minegrid("report results").exit_code == 0
    assert Path("results/report.html").read_text(encoding="utf-8") == page


@pytest.mark.usefixtures("no_charts")
def test_failed_run_is_reported_and_retried(minegrid, workspace):
    command = "compare --env Corridor7-v0 --algo flaky --config flaky.toml --steps 200 --seeds 4"
    Path("raise").touch()
    result = minegrid(command)
    assert result.exit_code == 1
    assert result.stderr.endswith("seed 2: RuntimeError: injected failure\n")
    traceback = read_run(Path("results/runs/Corridor7-v0/flaky/seed-2.npz")).traceback
    assert 'flaky.py", line' in traceback
    assert traceback in result.stderr
    assert load_runs("results")[0].description == "Q-learning with injected failures."
    assert [r["status"] for r in workspace.read_rows("results")] == ["finished"] * 2 + [
        "failed",
        "finished",
    ]
    assert "1 of 4 runs failed" in Path("results/report.html").read_text(encoding="utf-8")
    Path("raise").unlink()
    assert minegrid(command).exit_code == 0
    assert [seed for seed, _ in workspace.read_started_runs()] == [0, 1, 2, 3, 2]


def test_sampled_env_with_unsupported_algorithm(minegrid, workspace):
    result = minegrid("compare --env CartPole-v1 --algo q-learning --algo a2c --steps 99 --seeds 1")
    assert result.exit_code == 0
    assert "q-learning cannot run on this env" in result.stdout
    assert "Not scored exactly" in Path("results/report.html").read_text(encoding="utf-8")
    assert "Mean value is the" in Path("results/table.tex").read_text(encoding="utf-8")
    sampled_row, unsupported_row = workspace.read_rows("results")
    assert (unsupported_row["status"], sampled_row["scoring"]) == ("unsupported", "sampled")
    assert sampled_row["regret"] == ""
    unsupported_result = minegrid("compare --env CartPole-v1 --algo q-learning --out other")
    assert "cannot run" in get_error_line(unsupported_result)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare --algo pppo", "did you mean 'ppo'"),
        ("compare --env Coridor7-v0", "did you mean 'Corridor7-v0'"),
        ("compare --settings defaults", "did you mean 'default'"),
        ("compare --seeds 0", "seeds must be"),
        ("compare --seeds 99999999999", "seeds must be"),
        ("compare --steps -5", "steps must be"),
        ("compare --config gone.toml", "error: gone.toml: No such file"),
        ("train --seed -1", "the seed must be"),
        ("compare --config typo.toml", "did you mean 'n_epochs'"),
        ("compare --out typo.toml/x", "cannot use"),
        ("compare --jobs 2 --scheduler tcp://127.0.0.1:1", "--jobs cannot be used"),
        ("tune --algo reinforce-textbook", "no search space"),
        ("tune --algo dqn --config typo.toml", "did you mean 'tau'"),
        ("tune --trials 0", "trials must be"),
        ("tune --screen 0", "screen must be"),
        ("compare --suite --env CartPole-v1 --algo ppo", "needs an env that can be solved"),
        ("tune --suite --env CartPole-v1 --algo reinforce", "can be scored exactly"),
        ("tune --out directory", ".toml file"),
        ("train --set baseline", "key=value"),
        ("train --set baselin=critic", "did you mean 'baseline'"),
        ("train --algo dqn --env Pendulum-v1", "cannot run"),
        ("train --env CartPole-v1 --watch", "--watch needs"),
        ("report nowhere", "contains no runs"),
        ("report .", "contains no runs"),
    ],
)
def test_invalid_arguments_fail_before_training(minegrid, command, message):
    Path("typo.toml").write_text("[algo.ppo]\nn_epoch = 3\n[algo.dqn.search]\ntaux = [0.5]")
    command += " --algo ppo" if command == "compare --config typo.toml" else ""
    assert message in get_error_line(minegrid(command))
    assert not list(Path().rglob("*.npz"))


@pytest.mark.parametrize(
    ("config", "source", "message"),
    [
        ('[algo.x]\nclass = "x.py:X"', b"\xff\xfe", "cannot be read as Python"),
        ('[algo.x]\nclass = "x.py:X"', b"raise SystemExit", "exits when it is imported"),
        ('[env.e]\nid = "FrozenLake-v1"\nmap_name = "9x9"', b"", "cannot make e: KeyError"),
        pytest.param("a = " + "[" * 5000, b"", "c.toml: ", id="nested"),
    ],
)
def test_invalid_class_or_env_gives_one_line_error(minegrid, config, source, message):
    Path("c.toml").write_text(config)
    Path("x.py").write_bytes(source)
    assert message in get_error_line(minegrid("compare --config c.toml --algo x"))


@pytest.mark.usefixtures("no_charts")
def test_unrelated_files_are_not_overwritten(minegrid):
    train_command = "train --env Corridor7-v0 --algo q-learning --steps 200"
    for command in (f"{COMPARE_COMMAND} --seeds 1", train_command):
        output_directory = Path(command.split()[0])
        assert minegrid(f"{command} --out {output_directory}").exit_code == 0
        for name in (path.name for path in output_directory.glob("[!.]*") if path.is_file()):
            unrelated_file = Path(f"has-{name}", name)
            unrelated_file.parent.mkdir()
            unrelated_file.write_text("mine")
            assert name in get_error_line(minegrid(f"{command} --out {unrelated_file.parent}"))
            assert unrelated_file.read_text("utf-8") == "mine"
    shutil.rmtree("compare/runs")
    assert minegrid(f"{COMPARE_COMMAND} --seeds 1 --out compare").exit_code == 0


def test_locked_directory_is_refused(minegrid):
    with open_store(Path("results")):
        assert "another command is using" in get_error_line(minegrid(COMPARE_COMMAND))


def test_train_saves_a_model_and_never_replaces_another_run(minegrid):
    command = "train --env Corridor7-v0 --algo a2c --steps 300"
    assert "Saved in runs/a2c-1" in minegrid(f"{command} --set ent_coef=0.5").stdout
    run, model = load_run("runs/a2c-1"), A2C.load("runs/a2c-1/model.zip")
    assert model.ent_coef == 0.5
    assert action_probabilities(model) == pytest.approx(run.policies[-1], abs=1e-6)
    assert "a different run" in get_error_line(minegrid(f"{command} --out runs/a2c-1"))
    assert "Saved in runs/a2c-2" in minegrid(command).stdout


@pytest.mark.usefixtures("no_charts")
def test_tune_output_is_valid_compare_config(minegrid, workspace):
    options = "--env Corridor7-v0 --algo flaky --algo q-learning --steps 150"
    command = f"tune {options} --config flaky.toml --trials 10 --seeds 1 --out new/best.toml"
    assert minegrid(command).exit_code == 0
    text = Path("new/best.toml").read_text("utf-8")
    with Path("new/best.trials/trials.csv").open(encoding="utf-8") as file:
        trials = list(csv.DictReader(file))
    assert [t["algo"] for t in trials] == ["flaky"] * 10 + ["q-learning"] * 10
    assert [t["seeds"] for t in trials[:10]] == ["6"] * 3 + ["2"] * 5 + ["1"] * 2
    assert "0" in [t["trial"] for t in trials[:8]]
    assert float(trials[0]["score"]) == max(float(t["score"]) for t in trials[:3])
    best_settings = tomllib.loads(text)["algo"]["flaky"]["env"]["Corridor7-v0"]
    assert best_settings["epsilon"] == float(trials[0]["epsilon"])
    assert min(run.seed for run in load_runs("new/best.trials")) == FIRST_TUNING_SEED

    assert minegrid(f"compare {options} --seeds 1 --config new/best.toml").exit_code == 0
    assert load_runs("results")[0].settings["epsilon"] == best_settings["epsilon"]

    started_count = len(workspace.read_started_runs())
    shutil.rmtree("new/best.trials/runs/Corridor7-v0/flaky-trial-" + trials[9]["trial"])
    Path("new/best.toml").write_text("# my notes")
    minegrid(command)
    assert len(workspace.read_started_runs()) == started_count + 1
    assert Path("new/best.toml").read_text("utf-8") == text
    assert [p.read_text("utf-8") for p in Path("new/best.trials").glob("earlier-*")] == [
        "# my notes"
    ]


# SB3 emits an overflow warning before it raises.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_failed_train_prints_its_traceback(minegrid):
    result = minegrid("train --algo a2c --set learning_rate=1e30 --steps 500")
    assert (result.exit_code, result.stderr.startswith("Traceback")) == (1, True)
    assert "error: training failed" in result.stderr


@pytest.mark.usefixtures("no_charts")
def test_progress_lines_are_printed_without_a_terminal(minegrid, monkeypatch):
    monkeypatch.setattr("minegrid_benchmarks.execution.experiment.PROGRESS_INTERVAL", 0)
    lines = minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr.splitlines()
    assert [line.partition(",")[0] for line in lines] == [
        f"Training: {n} of 2 runs" for n in (1, 2)
    ]
