"""`watch` and `play`, with no display."""

import ast
import base64
import errno
import io
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from gym_minegrid import exact
from gym_minegrid.env_resolver import EnvDefinition, resolve_env
from minegrid_benchmarks.jobs import Algorithm, Job
from minegrid_benchmarks.runs import CURVES, Run, save_run
from minegrid_cli import watch
from minegrid_cli.main import app
from minegrid_cli.windows import replays
from minegrid_cli.windows.game import Game
from minegrid_cli.windows.viewer import Viewer

GRID, CORRIDOR = "MineGrid6x6-v0", "Corridor7-v0"
OPTIMAL_KEYS = "→→↓↓→↓↓↓→→"


@pytest.fixture(autouse=True)
def no_display(monkeypatch, tmp_path):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def results_directory(tmp_path):
    """A `compare` directory in which seed n ends with weight n/2 on the optimal policy."""
    for name in (CORRIDOR, GRID, "FrozenLake-v1"):
        optimal_policy = exact.solve(gym.make(name)).policy
        for algo, seed in [("a", 0), ("a", 1), ("a", 2), ("b", 2)]:
            weights = np.linspace(0, seed / 2, 3)[:, None, None]
            curves = dict.fromkeys(CURVES, np.full(3, seed)) | {"steps": np.array([0, 500, 1000])}
            job = Job(EnvDefinition(name, name), Algorithm(algo, "unused:Class"), seed, 1000)
            run = Run(
                job,
                curves=curves,
                policies=weights * optimal_policy + (1 - weights) / optimal_policy.shape[1],
            )
            save_run(run, tmp_path / f"results/runs/{name}/{algo}/seed-{seed}.npz")
    return tmp_path / "results"


def press_keys(scene, *keys):
    for key in keys:
        next(control for control in scene.get_controls() if control.key == key).callback()


def run_until_finished(viewer):
    for _ in range(10_000):
        if viewer.finished:
            return
        viewer.update(0.1)
    pytest.fail("the viewer never finished")


def test_optimal_rollout_attains_the_optimum():
    viewer = Viewer(replays.load_replays("optimal", None))
    run_until_finished(viewer)
    [panel], [rollout] = viewer.panels, viewer.rollouts
    assert (rollout.steps, rollout.episode_return, rollout.outcome) == (10, 103, "reached the goal")
    assert [rollout.discounted_return, panel.evaluation.value] == pytest.approx([94.115906] * 2)


def test_optimal_policy_depends_on_collected_pickups(tmp_path):
    (tmp_path / "detour.txt").write_text("LS.G")
    viewer = Viewer(replays.load_replays("optimal", "detour.txt"))
    run_until_finished(viewer)
    assert viewer.rollouts[0].trail == [1, 0, 1, 2, 3]


def test_default_source_ascends_from_uniform_to_optimal():
    viewer = Viewer(replays.load_replays(None, None), learning=True)
    assert viewer.panels[0].evaluation.value == pytest.approx(-99.382613)
    run_until_finished(viewer)
    assert viewer.panels[0].evaluation.value == pytest.approx(94.115906, abs=0.05)


def test_directory_shows_median_seeds_in_lockstep(results_directory):
    viewer = Viewer(replays.load_replays(str(results_directory), None))
    assert [replay.label for replay in viewer.replays] == [GRID, CORRIDOR]
    assert list(viewer.replay.checkpoints) == ["a, median of 3 seeds", "b, seed 2"]
    assert viewer.panels[0].policy.max() == pytest.approx(0.625)
    press_keys(viewer, "G", "N", "N")
    viewer.update(5)
    assert [rollout.steps for rollout in viewer.rollouts] == [2, 2]
    assert viewer.panels[0].evaluation.value == pytest.approx(94.115906)
    press_keys(viewer, "G", "E", "←", "←", "←")
    assert viewer.panels[1].evaluation.value == pytest.approx(0.296470, abs=1e-6)


def test_batched_checkpoints_are_shown_individually():
    replay = replays.make_policy_replay(CORRIDOR, gym.make(CORRIDOR), "live", [[0.5, 0.5]] * 7)
    replay.is_training = True
    viewer, shown_indices = Viewer([replay], learning=True), set()
    viewer.update(5)
    replay.checkpoints["live"] += [replays.Checkpoint("later", np.tile([0.0, 1.0], (7, 1)))] * 20
    replay.is_training = False
    while viewer.is_autoplaying:
        viewer.update(1 / 60)
        shown_indices.add(viewer.checkpoint_index)
    assert shown_indices == set(range(21))
    assert viewer.panels[0].evaluation.value == pytest.approx(0.729)


def test_unsolvable_map_can_be_watched_and_played(tmp_path):
    (tmp_path / "large.txt").write_text("SG" + "L" * 70)
    assert CliRunner().invoke(app, "watch random --env large.txt --out a.gif").exit_code == 0
    game = Game("large", resolve_env("large.txt").make())
    press_keys(game, "→")
    game.solver_thread.join()
    assert game.format_result().endswith("return 100.00; this map is too large to solve")


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        (GRID, OPTIMAL_KEYS, "You reached the goal with return 94.12; that is the optimum!"),
        (GRID, "→↓↓↓", "You hit a mine with return −100.00; the optimum is 94.12"),
        (GRID, "↑" * 101, "You hit the step limit with return −63.40; the optimum is 94.12"),
        (CORRIDOR, "←←R←←", "You took the small exit with return 0.360; the optimum is 0.729"),
    ],
)
def test_play_compares_return_with_optimum(name, keys, expected):
    game = Game(name, gym.make(name))
    press_keys(game, *keys)
    game.solver_thread.join()
    assert game.format_result() == expected


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("watch", "no display to open a window on; write a GIF with --out"),
        ("play", "--out"),
        ("lesson", "--demo"),
        ("watch optimum --out a.gif", "did you mean 'optimal'"),
        ("watch optimal --out notes.txt", "must end in .gif"),
        ("watch optimal --env Corridor7-v0 --out notes.txt/a.gif", "notes.txt"),
        ("watch notes.txt --out a.gif", "not a run file"),
        ("watch . --out a.gif", "no finished runs"),
        ("watch random --overlays arows --out a.gif", "did you mean 'arrows'"),
        ("watch optimal --env CartPole-v1 --out a.gif", "no tables"),
        ("watch results/runs/FrozenLake-v1/a/seed-0.npz --out a.gif", "can be drawn"),
        ("watch results --env Coridor7-v0 --out a.gif", "did you mean 'Corridor7-v0'"),
        ("play --env CartPole-v1", "can be drawn"),
    ],
)
def test_invalid_input_gives_one_line_error(command, expected_message, tmp_path, results_directory):
    (tmp_path / "notes.txt").write_text("user data")
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert result.stderr.count("\n") == 1
    assert (tmp_path / "notes.txt").read_text() == "user data"


def test_stored_run_is_recorded_without_train_extra(results_directory):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "scipy", "matplotlib",  "numba", "joblib"]))
from minegrid_cli.main import main
main()
"""
    command = [sys.executable, "-c", script]
    run_path = results_directory / f"runs/{CORRIDOR}/b/seed-2.npz"
    subprocess.run([*command, "watch", run_path, "--out", "a.gif"], check=True)
    assert Image.open("a.gif").n_frames > 10


def test_base_commands_import_no_training_packages():
    script = """
import sys
from typer.testing import CliRunner
from minegrid_cli.main import app
for line in sys.argv[1:]:
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0 or "no display" in result.stderr, result.output
print({"minegrid_benchmarks", "minegrid_agents", "torch"} & set(sys.modules))
"""
    command_lines = ["--help", "solve --out a.png", "play", "watch", "lesson --demo 1"]
    command_lines.append(f"watch optimal --env {CORRIDOR} --out a.gif")
    assert (
        subprocess.check_output([sys.executable, "-c", script, *command_lines], text=True)
        == "set()\n"
    )


def test_model_is_watched_on_its_own_env(monkeypatch):
    from stable_baselines3 import DQN

    from minegrid_agents import action_probabilities

    shown_scenes, model = [], DQN("MlpPolicy", CORRIDOR, buffer_size=10, seed=0)
    monkeypatch.setattr(
        "minegrid_cli.windows.window.show_scene", lambda scene, _: shown_scenes.append(scene)
    )
    watch(model, out="unused.gif")
    assert shown_scenes[0].replay.label == CORRIDOR
    assert (shown_scenes[0].panels[0].policy == action_probabilities(model)).all()


def test_notebook_displays_gif_inline(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    watch([[0, 1]] * 7, CORRIDOR)
    # IPython prints the display data if no kernel is running.
    html = ast.literal_eval(capsys.readouterr().out)["text/html"]
    gif_bytes = base64.b64decode(html.split('"data:image/gif;base64,')[1].partition('"')[0])
    assert Image.open(io.BytesIO(gif_bytes)).n_frames > 10


def test_python_api_errors_name_the_cause():
    with pytest.raises(OSError, match="out="):
        watch([[0, 1]] * 7, CORRIDOR)
    with pytest.raises(TypeError, match="env must be"):
        watch([[0, 1]] * 7)
    with pytest.raises(ValueError, match=r"\(36, 4\)"):
        watch([[0, 1]] * 7, GRID)


def test_missing_lazy_import_names_the_train_extra():
    script = "import sys; sys.modules['torch'] = None; from minegrid_cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "train"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "needs the 'train' extra" in result.stderr


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("solve", "a.png"),
        (f"watch optimal --env {CORRIDOR}", "a.gif"),
        ("lesson --demo 2", "a.gif"),
    ],
)
def test_failed_write_preserves_the_existing_file(command, path, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / path).write_text("previous")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    result = CliRunner().invoke(app, f"{command} --out {path}")
    assert (result.exit_code, "No space left" in result.stderr) == (1, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]
