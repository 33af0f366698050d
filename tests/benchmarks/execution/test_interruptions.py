"""Crashes and interruptions of real worker processes."""

import os
import signal
import threading
from contextlib import closing

import psutil
import pytest

from minegrid_benchmarks.execution.training import run_job
from minegrid_benchmarks.execution.workers import LocalWorkers, WorkerDied

pytestmark = pytest.mark.usefixtures("no_charts")

COMPARE_COMMAND = (
    "compare --env FrozenLake-v1 --algo flaky --config flaky.toml --steps 2000 --seeds 5"
)
KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)  # SIGTERM is uncatchable on Windows


@pytest.fixture
def reference_scores(minegrid, workspace):
    assert minegrid(f"{COMPARE_COMMAND} --out reference").exit_code == 0
    (workspace.directory / "started").unlink()
    scores = workspace.read_scores("reference")
    assert len({row["mean_value"] for row in scores}) > 1
    return scores


def test_worker_crash_does_not_affect_other_tasks():
    workers = LocalWorkers(1)
    try:
        results = dict(
            workers.map("signal:raise_signal", [signal.SIGINT, KILL_SIGNAL, signal.SIGINT])
        )
    finally:
        workers.close()
    assert (results[0], type(results[1]), results[2]) == (None, WorkerDied, None)


def test_waits_have_timeouts_so_windows_can_interrupt(monkeypatch):
    original_wait, timeouts = threading.Condition.wait, []

    def wait(condition, timeout=None):
        if threading.current_thread() is threading.main_thread():
            timeouts.append(timeout)
        return original_wait(condition, timeout)

    workers = LocalWorkers(1)
    try:
        assert dict(workers.map("time:sleep", [0])) == {0: None}  # starts the executor threads
        monkeypatch.setattr(threading.Condition, "wait", wait)
        assert dict(workers.map("time:sleep", [0.3])) == {0: None}
        monkeypatch.undo()
    finally:
        workers.close()
    assert timeouts
    assert None not in timeouts


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="it signals a process group")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, KILL_SIGNAL])
def test_interrupted_comparison_stops_workers_and_resumes(
    workspace, minegrid, reference_scores, signal_number
):
    (workspace.directory / "block").touch()
    process = workspace.start_command(f"{COMPARE_COMMAND} --jobs 1")
    workspace.wait_for_blocked_worker()
    workspace.wait_until(lambda: len(list(workspace.directory.glob("results/runs/*/*/*.npz"))) == 2)
    assert "another command is using" in minegrid(COMPARE_COMMAND).stderr
    children = psutil.Process(process.pid).children(recursive=True)
    # A terminal sends SIGINT to the process group; `kill` signals only the parent process.
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    result = workspace.wait_for_result(process)
    workspace.wait_for_exit(children)
    if signal_number == signal.SIGINT:
        assert (result.returncode, "Traceback" in result.stderr) == (130, False)
    assert (workspace.directory / "closed-2").exists()

    assert "3 of 5 runs are pending" in minegrid("report").stdout
    (workspace.directory / "block").unlink()
    assert minegrid(COMPARE_COMMAND).exit_code == 0
    assert [seed for seed, _ in workspace.read_started_runs()] == [0, 1, 2, 2, 3, 4]
    assert workspace.read_scores("results") == reference_scores


def test_exit_in_a_task_is_raised_in_the_caller():
    with closing(LocalWorkers(1)) as workers, pytest.raises(SystemExit, match="3"):
        dict(workers.map("sys:exit", [3]))


def test_task_is_retried_after_its_worker_dies(tmp_path):
    marker = str(tmp_path / "first-attempt")
    code = f"import os\nif not os.path.exists({marker!r}): os.mkdir({marker!r}); os._exit(1)"
    with closing(LocalWorkers(1)) as workers:
        assert dict(workers.map("builtins:exec", [code])) == {0: None}
    assert (tmp_path / "first-attempt").exists()


def test_run_whose_worker_always_dies_is_stored_as_failed(minegrid, workspace, monkeypatch):
    def simulate_crash(job):
        return WorkerDied() if job.seed == 2 else run_job(job)

    monkeypatch.setattr("minegrid_benchmarks.execution.training.run_job", simulate_crash)
    assert "1 of 5 runs failed" in minegrid(COMPARE_COMMAND).stderr
    assert [row["seed"] for row in workspace.read_rows("results") if row["status"] == "failed"] == [
        "2"
    ]
