"""No command deletes or replaces a finished run, and incompatible runs are never pooled."""

import errno
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from minegrid_agents import PRESETS, REINFORCE
from minegrid_agents.policies import MlpPolicy
from minegrid_benchmarks.execution.models import get_parameters
from minegrid_benchmarks.q_learning import QLearning
from minegrid_benchmarks.runs import Run, load_run, load_runs, read_run, save_run
from minegrid_benchmarks.storage.store import Store

pytestmark = pytest.mark.usefixtures("no_charts")

CLI_OPTIONS = "--env Corridor7-v0 --algo q-learning --steps 100"
COMPARE_COMMAND = f"compare {CLI_OPTIONS}"
RUN_DIRECTORY = Path("results/runs/Corridor7-v0/q-learning")


def snapshot_files(directory="."):
    paths = (path for path in Path(directory).rglob("*") if path.suffix in (".npz", ".zip"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}.items()


@pytest.fixture
def change_default(monkeypatch):
    """Change a default as a later release might."""

    def set_default(cls, name, value):
        monkeypatch.setitem(
            get_parameters(cls), name, get_parameters(cls)[name].replace(default=value)
        )
        original_init = cls.__init__
        monkeypatch.setattr(cls, "__init__", lambda *a, **k: original_init(*a, **{name: value} | k))

    return set_default


@pytest.mark.parametrize(
    ("other_options", "cause"),
    [
        ("--steps 300", "steps was 300, now 100"),
        ("--config env.toml", "length was 5, now unset"),
        ("--config algo.toml", "epsilon was 0.77, now"),
    ],
)
def test_incompatible_copied_runs_are_refused(minegrid, other_options, cause):
    Path("env.toml").write_text("[env.Corridor7-v0]\nlength = 5")
    Path("algo.toml").write_text("[algo.q-learning]\nepsilon = 0.77")
    minegrid(f"{COMPARE_COMMAND} --seeds 2 {other_options} --out other")
    command = f"{COMPARE_COMMAND} --seeds 2 --first-seed 2"
    minegrid(command)
    shutil.copytree("other/runs", "results/runs", dirs_exist_ok=True)
    initial_snapshot, csv_bytes = snapshot_files(), Path("results/runs.csv").read_bytes()
    for invocation in (
        command,
        "report",
        "watch results --out a.gif",
        f"train {CLI_OPTIONS} --out results",
    ):
        result = minegrid(invocation)
        assert (result.exit_code, cause in result.stderr) == (1, True)
        assert "seed-0.npz" in result.stderr
    with pytest.raises(ValueError, match="cannot be pooled"):
        load_runs("results")
    assert (snapshot_files(), Path("results/runs.csv").read_bytes()) == (
        initial_snapshot,
        csv_bytes,
    )


def test_renamed_run_keeps_its_file_and_a_copy_counts_once(minegrid, workspace):
    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    (RUN_DIRECTORY / "seed-0.npz").rename(RUN_DIRECTORY / "seed-1.npz")
    shutil.copy(RUN_DIRECTORY / "seed-1.npz", RUN_DIRECTORY / "seed-1 (copy).npz")
    initial_snapshot = snapshot_files()
    assert "Reusing 1 of 3" in minegrid(f"{COMPARE_COMMAND} --seeds 3").stderr
    assert initial_snapshot < snapshot_files()
    assert [row["seed"] for row in workspace.read_rows("results")] == ["0", "1", "2"]


def test_case_insensitive_directory_names_do_not_collide(fake_run, tmp_path, monkeypatch):
    monkeypatch.setattr("minegrid_benchmarks.storage.store.sanitize_file_name", str.lower)
    store = Store(tmp_path)
    for name in ("PPO", "ppo"):
        store.save(fake_run([1, 2], name))
    assert [run.algo for run in load_runs(tmp_path)] == ["PPO", "ppo"]


@pytest.mark.parametrize("directory", ["a", "z"])
def test_finished_run_takes_precedence_over_failure(fake_run, tmp_path, directory):
    run = fake_run([1, 2])
    save_run(run, tmp_path / "runs/World/m/seed-0.npz")
    save_run(Run(run.job, "failed"), tmp_path / f"runs/World/{directory}/seed-0.npz")
    assert Store(tmp_path).get_pending_jobs([run.job]) == []


def test_failure_with_other_settings_is_omitted_from_report(minegrid, workspace):
    command = "compare --env Corridor7-v0 --algo flaky --config flaky.toml --seeds 1"
    Path("raise").touch()
    assert minegrid(f"{command} --first-seed 2 --steps 100").exit_code == 1
    assert minegrid(f"{command} --steps 200").exit_code == 0
    assert [(row["seed"], row["budget"]) for row in workspace.read_rows("results")] == [
        ("0", "200")
    ]


def test_train_directory_is_not_overwritten(minegrid):
    minegrid(f"train {CLI_OPTIONS} --out results")
    initial_snapshot = snapshot_files()
    rerun_result = minegrid(f"train {CLI_OPTIONS} --out results")
    assert (rerun_result.exit_code, "already in results" in rerun_result.stdout) == (0, True)
    assert snapshot_files() == initial_snapshot
    assert "steps was 100, now 300" in minegrid(f"{COMPARE_COMMAND} --steps 300").stderr
    assert "Reusing 1 of 2" in minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr
    assert initial_snapshot < snapshot_files()


def test_removed_user_setting_is_refused(minegrid):
    Path("c.toml").write_text("[algo.q-learning]\nepsilon = 0.77")
    minegrid(f"{COMPARE_COMMAND} --seeds 1 --config c.toml")
    assert "epsilon was 0.77" in minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr


def test_changed_base_is_refused(minegrid):
    command = "compare --env Corridor7-v0 --algo x --config c.toml --steps 50"
    Path("c.toml").write_text('[algo.x]\nbase = "reinforce"')
    minegrid(f"{command} --seeds 1")
    Path("c.toml").write_text('[algo.x]\nbase = "reinforce-textbook"')
    assert "base was reinforce, now reinforce-textbook" in minegrid(f"{command} --seeds 2").stderr


def test_new_seeds_inherit_stored_defaults_and_presets(
    minegrid, workspace, monkeypatch, change_default
):
    algorithm_options = "--algo reinforce-default --algo reinforce-textbook"
    command = f"compare --env Corridor7-v0 {algorithm_options} --steps 300"
    minegrid(f"{command} --seeds 2 --out complete")
    minegrid(f"{command} --seeds 1")
    change_default(REINFORCE, "ent_coef", 0.777)
    monkeypatch.setattr(MlpPolicy, "default_learning_rate", staticmethod(lambda *_, **__: 0.05))
    monkeypatch.setitem(PRESETS, "textbook", {"policy_kwargs": {"net_arch": [3]}})
    assert minegrid(f"{command} --seeds 2").exit_code == 0
    assert workspace.read_scores("results") == workspace.read_scores("complete")

    minegrid(f"{command} --seeds 1 --first-seed 5 --out later")
    shutil.copytree("later/runs", "results/runs", dirs_exist_ok=True)
    assert "now 0.777" in minegrid("report").stderr


def test_new_seeds_inherit_stored_tuned_settings(minegrid):
    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    run = load_run(RUN_DIRECTORY / "seed-0.npz")
    row = replace(run.job.algorithm, settings=run.job.algorithm.settings | {"epsilon": 0.33})
    older_run = replace(
        run, job=replace(run.job, algorithm=row), settings=run.settings | row.settings
    )
    save_run(older_run, RUN_DIRECTORY / "seed-0.npz")
    assert "Keeping the settings" in minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr
    assert read_run(RUN_DIRECTORY / "seed-1.npz").settings == older_run.settings


def test_changed_scoring_discount_is_refused(minegrid):
    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    save_run(
        replace(load_run(RUN_DIRECTORY / "seed-0.npz"), gamma=1.0), RUN_DIRECTORY / "seed-0.npz"
    )
    assert "discount was 1.0, now 0.9" in minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr
    assert not (RUN_DIRECTORY / "seed-1.npz").exists()


def test_search_resumes_with_stored_defaults(minegrid, change_default):
    Path("c.toml").write_text(
        '[algo.q]\nclass = "minegrid_benchmarks.q_learning:QLearning"\nsearch.epsilon = [0.1, 0.5]'
    )
    command = "tune --env Corridor7-v0 --algo q --config c.toml --steps 100 --seeds 1"
    minegrid(f"{command} --trials 2")
    initial_snapshot = snapshot_files()
    change_default(QLearning, "learning_rate", 0.9)
    change_default(QLearning, "epsilon", 0.3)
    assert minegrid(f"{command} --trials 3").exit_code == 0
    assert initial_snapshot < snapshot_files()
    assert {run.settings["learning_rate"] for run in load_runs("tuned.trials")} == {0.1}
    tuned_settings = tomllib.loads(Path("tuned.toml").read_text("utf-8"))["algo"]["q"]["env"][
        "Corridor7-v0"
    ]
    assert tuned_settings["learning_rate"] == 0.1


def test_interrupted_train_saves_nothing(minegrid, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(QLearning, "learn", raise_interrupt)
    result = minegrid(f"train {CLI_OPTIONS}")
    assert (result.exit_code, "nothing was saved" in result.stderr) == (130, True)
    assert not snapshot_files()


def test_refusal_names_the_directory_whose_removal_allows_a_rerun(minegrid):
    Path("c.toml").write_text("[algo.q-learning]\nepsilon = 0.77")
    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    command = f"{COMPARE_COMMAND} --seeds 1 --config c.toml"
    assert "move or delete results/runs/*/q-learning;" in minegrid(command).stderr
    assert "delete results/runs/Corridor7-v0;" in minegrid(f"{COMPARE_COMMAND} --steps 9").stderr
    shutil.rmtree(RUN_DIRECTORY)
    assert minegrid(command).exit_code == 0
    assert load_runs("results")[0].settings["epsilon"] == 0.77


def test_edited_import_of_a_class_file_is_refused(minegrid, workspace):
    Path("flaky.py").write_text("import flaky_config\n" + Path("flaky.py").read_text())
    Path("flaky_config.py").write_text("RATE = 1")
    command = "compare --env Corridor7-v0 --algo flaky --config flaky.toml --steps 9 --seeds 1"
    assert minegrid(command).exit_code == 0
    Path("flaky_config.py").write_text("RATE = 2")
    assert "a module that the class imports has changed" in minegrid(command).stderr


def test_failed_write_stops_the_command_and_keeps_finished_runs(minegrid, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    minegrid(f"{COMPARE_COMMAND} --seeds 1")
    initial_snapshot = snapshot_files()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "write_plan", lambda *_: None)
        patch.setattr("gym_minegrid.files.os.fsync", raise_disk_full)
        assert "cannot write" in minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr
    assert snapshot_files() == initial_snapshot
    assert [path.name for path in RUN_DIRECTORY.iterdir()] == ["seed-0.npz"]
    assert "Reusing 1 of 2" in minegrid(f"{COMPARE_COMMAND} --seeds 2").stderr
