import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.runs import load_run, load_runs, save_run, select_median_run
from minegrid_benchmarks.storage.files import sanitize_file_name


def test_run_is_read_back_by_numpy_and_json_alone(fake_run, tmp_path):
    run = replace(fake_run([1, 2]), policies=np.full((2, 7, 2), 0.5, np.float32))
    save_run(run, tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz", allow_pickle=False) as file:
        assert json.loads(file["header"].item())["format"] == 3
        assert file["value"].tolist() == [1, 2]
    loaded_run = load_run(tmp_path)
    assert loaded_run.job == run.job
    assert loaded_run.checkpoint_steps.tolist() == [0, 4000]
    assert np.array_equal(loaded_run.policies, run.policies)


def test_every_truncation_is_refused(fake_run, tmp_path):
    path = tmp_path / "run.npz"
    save_run(fake_run([1, 2]), path)
    file_bytes = path.read_bytes()
    for length in range(0, len(file_bytes), 37):
        path.write_bytes(file_bytes[:length])
        with pytest.raises(ValueError, match="corrupt"):
            load_run(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [(np.bytes_('{"format": 4}'), "has format 4"), (np.array([{}]), "not a run file")],
)
def test_newer_and_pickled_files_are_refused(header, message, tmp_path):
    np.savez(tmp_path / "run.npz", header=header)
    with pytest.raises(ValueError, match=message):
        load_runs(tmp_path)


def test_stored_id_imports_nothing():
    EnvDefinition("x", "no_such_module:Corridor7-v0").make().reset()


def test_reading_runs_needs_only_the_plain_install():
    code = "import sys, minegrid_benchmarks.runs; print({'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_curve_metrics(fake_run):
    run = fake_run([0, 50, 96, 90, 100], seconds=4.01)
    assert run.compute_mean_value() == pytest.approx((25 + 73 + 93 + 95) / 4)
    assert run.compute_cost_to_target() == pytest.approx((2000, 2.01))
    assert fake_run([0, 94]).compute_cost_to_target() == (math.inf, math.inf)


def test_untrained_policy_counts_only_if_it_stays_at_target(fake_run):
    assert fake_run([100, 100, 100]).compute_cost_to_target()[0] == 0
    assert fake_run([100, 100, 0]).compute_cost_to_target()[0] == math.inf
    assert (
        fake_run([100, 0, 100]).compute_cost_to_target()
        == fake_run([0, 0, 100]).compute_cost_to_target()
    )


def test_steps_beyond_budget_or_checkpoint_are_ignored(fake_run):
    run = fake_run([0, 96, 96, -1000])
    run.curves["steps"][:] = [0, 2048, 4000, 4096]
    assert run.compute_cost_to_target()[0] == 2000
    assert run.compute_mean_value() == pytest.approx((48 * 2048 + 96 * 1952) / 4000)


@pytest.mark.parametrize(
    ("schedule", "exact", "expected"),
    [
        (
            "dense",
            True,
            [*range(100, 1000, 100), *range(1000, 5000, 500), *range(5000, 100_001, 2500)],
        ),
        ("uniform", True, range(2500, 100_001, 2500)),
        ("dense", False, range(10_000, 100_001, 10_000)),
    ],
)
def test_checkpoint_schedule(fake_run, schedule, exact, expected):
    job, steps = replace(fake_run([0]).job, budget=100_000, schedule=schedule), [0]
    while steps[-1] < job.budget:
        steps.append(job.get_next_checkpoint(steps[-1], exact=exact))
    assert steps[1:] == [*expected]


@pytest.mark.parametrize(("schedule", "expected"), [("dense", 140), ("uniform", 100)])
def test_cost_to_target_is_rounded_down_to_the_schedule(fake_run, schedule, expected):
    run = fake_run([0, 100])
    run.curves["steps"][1] = 150
    run = replace(run, job=replace(run.job, schedule=schedule))
    assert run.compute_cost_to_target()[0] == expected


def test_median_run_is_the_lower_median(fake_run):
    assert (
        select_median_run([fake_run([0, v], seed=i) for i, v in enumerate([9, 1, 5, 7])]).seed == 2
    )


@given(st.text(max_size=80), st.text(max_size=80))
def test_file_names_are_safe_and_distinct(first_name, second_name):
    name = sanitize_file_name(first_name or "..")
    assert name.isascii()
    assert not name.startswith(".")
    assert not set(name) & set("/\\:*?")
    assert (sanitize_file_name(first_name) == sanitize_file_name(second_name)) == (
        first_name == second_name
    )
