"""The report's sentences and tables, on synthetic runs with known results."""

from dataclasses import replace

import numpy as np
import pytest

from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.analysis.overall import aggregate_tasks
from minegrid_benchmarks.analysis.statistics import compute_ranks
from minegrid_benchmarks.analysis.summary import summarise_runs
from minegrid_benchmarks.config.catalogue import Catalogue
from minegrid_benchmarks.report import format_answer, write_report
from minegrid_benchmarks.report.sections import build_env_section, build_overall_section
from minegrid_benchmarks.runs import Run, Span

FAST_CURVE, SLOW_CURVE, UNSOLVED_CURVE = (
    [0, 100, 100, 100, 100],
    [0, 0, 0, 0, 100],
    [0, 0, 0, 0, -63],
)


@pytest.fixture
def make_runs(fake_run):
    def make_runs(name, curves, seconds=1.0, label="Env"):
        return [
            fake_run(curve, name, seed, seconds + seed / 100, label)
            for seed, curve in enumerate(curves)
        ]

    return make_runs


def build_section(runs):
    [env] = summarise_runs(runs)
    return build_env_section(env)


def get_column(section, heading):
    return [(name, row[heading].text) for name, row in section.rows.items() if heading in row]


def mark_runs_failed(runs):
    return [Run(run.job, "failed", "RuntimeError") for run in runs]


def test_summary_quotes_the_table(make_runs):
    runs = make_runs("c", [FAST_CURVE] * 10, 90) + make_runs(
        "b", [SLOW_CURVE] * 9 + [UNSOLVED_CURVE]
    )
    section = build_section(runs + make_runs("a", [UNSOLVED_CURVE] * 10))
    assert get_column(section, "Rank") == [("c", "1"), ("b", "2"), ("a", "3")]
    assert get_column(section, "Mean regret") == [("c", "12.5"), ("b", "87.5"), ("a", "107.9")]
    assert get_column(section, "Seconds to 95%") == [("c", "22.5"), ("b", "1.04"), ("a", "never")]
    assert section.summary == (
        "c (12.5) ranks first on mean regret; b reaches 95% in 1.04 s, 22× as fast as c."
    )
    assert section.notes[0].endswith("optimal 100.0, random 0.0. Tie tolerance 0.1.")


@pytest.mark.parametrize(
    ("first_scores", "second_scores"),
    [
        ([FAST_CURVE] * 6 + [SLOW_CURVE] * 4, [FAST_CURVE] * 4 + [SLOW_CURVE] * 6),
        ([[0, 99.99]] * 10, [[0, 99.98]] * 10),
    ],
    ids=["not significant", "within tolerance"],
)
def test_ties(make_runs, first_scores, second_scores):
    runs = make_runs("a", first_scores) + make_runs("b", second_scores)
    assert build_section(runs).summary.endswith(") tie for first on mean regret.")
    assert "10 seeds cannot detect; 21 seeds" in format_answer(summarise_runs(runs))


def test_too_few_seeds_give_no_ranks(make_runs, tmp_path, capsys, no_charts):
    runs = make_runs("a", [FAST_CURVE] * 7) + make_runs("b", [SLOW_CURVE] * 7)
    write_report(runs, tmp_path, quiet=False)
    files = [(tmp_path / name).read_text() for name in ("report.html", "table.md")]
    for text in (" ".join(capsys.readouterr().out.split()), *files):
        assert "There are too few seeds to rank a (12.5) and b (87.5) on mean regret." in text
        assert text.count("need 8 seeds; 21 seeds") == 1
    assert "Rank" not in build_section(runs).headings


def test_summary_mentions_an_unranked_algorithm(make_runs):
    runs = (
        make_runs("a", [FAST_CURVE] * 2)
        + make_runs("b", [SLOW_CURVE] * 8)
        + make_runs("c", [UNSOLVED_CURVE] * 8)
    )
    summary = build_section(runs).summary
    assert summary.startswith("b (87.5) ranks first on mean regret, of those with enough seeds")


def test_near_random_algorithms_have_no_winner(make_runs):
    runs = make_runs("a", [[0, 5]] * 10) + make_runs("b", [[0, 1]] * 10, 50)
    assert compute_ranks(summarise_runs(runs)[0].get_ranking_scores()) == {"a": 1, "b": 2}
    section = build_section(runs)
    assert section.summary.endswith("than a random policy, so there is no winner.")
    assert "Rank" not in section.headings
    assert "ranks first" in build_section(runs + make_runs("c", [[0, 20]] * 10)).summary


def test_near_random_is_relative_to_the_span(scored_run):
    """In a long maze, the uniform policy is within 2% of the optimum."""
    walls = ["#" * 28 + ".", "." + "#" * 28]
    layout_rows = [walls[y // 2 % 2] if y % 2 else "." * 29 for y in range(29)]
    maze = EnvDefinition(
        "maze", "MineGrid-v0", {"layout": "S" + "\n".join(layout_rows)[1:-1] + "G"}
    )
    run = scored_run(maze, np.full((29 * 29, 4), 0.25))
    assert "optimal -97.76, random -99.34" in build_section([run]).notes[0]
    assert get_column(build_section([run]), "Steps to 95%") == [("a", "never")]
    assert "no winner" in build_section([run]).summary


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        ((SLOW_CURVE, FAST_CURVE), "b (87.5) ranks first on mean value."),
        (([9, 9], [22, 21]), "No algorithm does much better than a random policy, so there"),
    ],
)
def test_sampled_env_summary(make_runs, curves, expected):
    runs = make_runs("a", [curves[0]] * 8) + make_runs("b", [curves[1]] * 8)
    section = build_section([replace(run, optimum=None, target=None, span=None) for run in runs])
    assert section.summary.startswith(expected)


def test_failed_and_missing_runs_are_counted(make_runs):
    runs = make_runs("a", [FAST_CURVE] * 11)
    section = build_section(
        [*mark_runs_failed(runs[:6]), *runs[6:10], Run(runs[10].job, "missing")]
    )
    row = {heading: cell.text for heading, cell in section.rows["a"].items()}
    assert row["Seeds"] == "4, 6 failed, 1 missing"
    assert (row["Optimal greedy policy"], row["Steps to 95%"]) == ("4/10", "never")
    assert row["Final value"] == "100.0"
    assert section.notes[1].startswith("a: 6 of 11 runs failed (RuntimeError).")


def test_failed_runs_rank_last(make_runs):
    runs = make_runs("a", [FAST_CURVE] * 16)
    section = build_section(
        [*mark_runs_failed(runs[:8]), *runs[8:], *make_runs("b", [SLOW_CURVE] * 16)]
    )
    assert get_column(section, "Rank") == [("b", "1"), ("a", "1")]
    assert build_section(mark_runs_failed(runs)).summary == "No run finished."


@pytest.mark.parametrize(
    ("timing", "clock", "caveats"),
    [
        ({"clock": "cpu", "cpu_seconds": 1, "wall_seconds": 3}, "CPU time.", []),
        ({"clock": "wall", "cpu_seconds": 1, "wall_seconds": 1.05}, "wall time", []),
        ({"clock": "wall", "cpu_seconds": 1, "wall_seconds": 3}, "wall time", ["3.0× CPU time."]),
        ({"clock": "wall"}, "wall time, which depends on machine load", []),
    ],
)
def test_notes_state_the_clock_and_machine_load(fake_run, timing, clock, caveats):
    notes = build_section([replace(fake_run(FAST_CURVE), **timing)]).notes
    assert f"Seconds are {clock}" in notes[0]
    assert [note.partition("a's seconds to ")[2] for note in notes if "inflated" in note] == caveats


def test_terminal_output_is_short(make_runs, tmp_path, capsys, monkeypatch, no_charts):
    monkeypatch.setenv("COLUMNS", "80")
    names = ["reinforce", "reinforce-textbook", "actor-critic", "a2c", "ppo", "dqn"]
    runs = [*make_runs(name, [FAST_CURVE] * 10, label=label) for label in "XY" for name in names]
    write_report(runs, tmp_path, quiet=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 45
    assert sum(line.startswith("reinforce-textbook  ") for line in lines) == 2


@pytest.fixture
def task_runs(fake_run):
    """`steady` has progress 0.5 on three tasks, and `uneven` solves one. Value scales differ."""
    runs = []
    for task, scale in {"x": 1, "y": 1000, "z": 0.01}.items():
        for seed in range(8):
            for name, progress in {"steady": 0.5, "uneven": 1.0 if task == "y" else -3}.items():
                run = fake_run(
                    [scale * (1 + progress)] * 3, name, seed, 1 + (name == "uneven"), task
                )
                runs.append(replace(run, optimum=2 * scale, span=Span(scale, 2 * scale)))
    return runs


def test_overall_section_matches_hand_computation(task_runs):
    section = build_overall_section(aggregate_tasks(summarise_runs(task_runs)))
    assert section.headings[2:5] == ["Mean progress", "Final progress", "Seconds"]
    # The IQM of 16 zeros and 8 ones averages the middle 12 values, of which 2 are ones.
    cell_texts = [cell.text for cell in section.rows["uneven"].values()]
    assert cell_texts == ["2", "8", "0.17", "0.17", "6", "0.00", "1.00", "0.00"]
    assert section.rows["steady"]["Mean progress"] == ("0.50", "[0.50 to 0.50]")
    assert section.summary == "steady (0.50) ranks first on mean progress."


@pytest.mark.parametrize(
    ("name", "has_caveat"),
    [("reinforce", True), ("actor-critic", True), ("reinforce-textbook", False), ("ppo", False)],
)
def test_overall_section_discloses_reinforces_larger_search(task_runs, name, has_caveat):
    [job] = Catalogue(suite=True).create_jobs(["corridor"], [name], seeds=1)
    steady_runs = (run for run in task_runs if run.algo == "steady")
    runs = [replace(run, job=replace(run.job, algorithm=job.algorithm)) for run in steady_runs]
    section = build_overall_section(aggregate_tasks(summarise_runs(runs)))
    assert any("far larger search" in note for note in section.notes) == has_caveat


@pytest.mark.parametrize("labels", ["X", "XY", "XYZ"])
@pytest.mark.parametrize(
    ("names", "expected_count"), [(["reinforce", "ppo"], 1), (["reinforce-textbook", "ppo"], 0)]
)
def test_report_discloses_reinforces_larger_search_once(fake_run, labels, names, expected_count):
    runs = []
    for job in Catalogue(suite=True).create_jobs(["corridor"], names, seeds=1):
        for run in (fake_run(FAST_CURVE, label=label) for label in labels):
            runs.append(replace(run, job=replace(run.job, algorithm=job.algorithm)))
    assert format_answer(summarise_runs(runs)).count("far larger search") == expected_count


def test_overall_scores_count_failures_as_zero_and_need_every_task(task_runs, fake_run):
    failing_runs = [run for run in task_runs if run.job.key[:2] == ("x", "steady")]
    runs = [
        run for run in task_runs if run not in failing_runs and run.job.key != ("z", "steady", 7)
    ]
    envs = summarise_runs(
        [*mark_runs_failed(failing_runs), *runs, fake_run([2, 2], "partial", label="x")]
    )
    expected = np.repeat([[0], [0.5], [0.5]], 7, axis=1)
    assert aggregate_tasks(envs).get_scores("steady") == pytest.approx(expected)
    assert "Excluded, with no runs on some tasks: partial." in format_answer(envs)
    assert aggregate_tasks(envs[:2]) is None


def test_overall_section_is_first_in_files_and_last_in_the_terminal(
    task_runs, tmp_path, capsys, no_charts
):
    write_report(task_runs, tmp_path, quiet=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines.index("z") < lines.index("All 3 tasks")
    assert (tmp_path / "table.md").read_text().startswith("### All 3 tasks")
    html = (tmp_path / "report.html").read_text()
    assert html.index("All 3 tasks") < html.index('href="#details-1"')
    assert '"At least 0.60", [[0, "0%"], [1, "33%"]]' in html
    assert (tmp_path / "figures/overall-profile.pdf").exists()
