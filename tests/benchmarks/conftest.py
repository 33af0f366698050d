import csv
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from gym_minegrid import exact
from gym_minegrid.env_resolver import EnvDefinition
from minegrid_benchmarks.execution.workers import call_task
from minegrid_benchmarks.jobs import Algorithm, Job
from minegrid_benchmarks.runs import Run, Span
from minegrid_cli.main import app

# On seed 2, `learn` raises if the file "raise" exists, and blocks while the file "block" exists.
FLAKY_SOURCE = """
import os, time
from pathlib import Path
from minegrid_benchmarks.q_learning import QLearning

class Flaky(QLearning):
    'Q-learning with injected failures.'

    def learn(self, total_timesteps, **options):
        directory = Path({directory!r})
        if total_timesteps > 1:
            self.env.close = (directory / f"closed-{{self.seed}}").touch
            with (directory / "started").open("a") as log:
                print(self.seed, os.getpid(), file=log)
            if self.seed == 2:
                if (directory / "raise").exists():
                    raise RuntimeError("injected failure")
                while (directory / "block").exists():
                    time.sleep(0.02)
        return super().learn(total_timesteps, **options)
"""


class Workspace:
    """A directory in which to run `minegrid` subprocesses."""

    def __init__(self, directory):
        self.directory, self.processes = directory, []
        (directory / "flaky.py").write_text(FLAKY_SOURCE.format(directory=str(directory)))
        (directory / "flaky.toml").write_text(
            '[algo.flaky]\nclass = "flaky.py:Flaky"\nsearch.epsilon = { low = 0.1, high = 0.9 }\n'
        )

    def spawn(self, *arguments, **options):
        default_options = {
            "cwd": self.directory,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        command = [sys.executable, *arguments]
        process = subprocess.Popen(
            command, text=True, start_new_session=True, **default_options | options
        )
        self.processes.append(process)
        return process

    def start_command(self, command):
        return self.spawn("-c", "from minegrid_cli.main import main; main()", *command.split())

    def wait_for_result(self, process):
        stdout, stderr = process.communicate(timeout=180)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def read_started_runs(self):
        """Return (seed, process id) for each run of `Flaky` that has started."""
        log_path = self.directory / "started"
        lines = log_path.read_text().splitlines() if log_path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def wait_for_blocked_worker(self):
        self.wait_until(lambda: 2 in dict(self.read_started_runs()))
        return dict(self.read_started_runs())[2]

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_for_exit(self, processes):
        def has_exited(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        assert processes
        self.wait_until(lambda: all(map(has_exited, processes)))

    def read_rows(self, out):
        with (self.directory / out / "runs.csv").open() as file:
            return list(csv.DictReader(file))

    def read_scores(self, out):
        run_records = self.read_rows(out)
        return [
            {key: cell for key, cell in row.items() if "seconds" not in key} for row in run_records
        ]


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    for process in workspace.processes:
        process.kill()
        process.communicate()


class InProcessWorkers:
    def __init__(self, jobs=None):
        pass

    def map(self, task, items):
        return ((index, call_task(task, task_input)) for index, task_input in enumerate(items))

    def close(self):
        pass


@pytest.fixture
def minegrid(tmp_path, monkeypatch):
    """Run a command in this process, in an empty directory and without worker processes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minegrid_benchmarks.execution.experiment.LocalWorkers", InProcessWorkers)
    monkeypatch.setattr("minegrid_benchmarks.execution.experiment.PROGRESS_INTERVAL", 1e9)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", os.environ | {"COLUMNS": "200"})
    return lambda command: CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("minegrid_benchmarks.report.figures.draw_env_charts", lambda *_: [])


@pytest.fixture
def fake_run():
    """A run of 4,000 steps with these values at even intervals. The optimum is 100."""

    def create_run(values, algo="a", seed=0, seconds=1.0, label="World"):
        values = np.array(values, dtype=float)
        curves = {
            "steps": np.linspace(0, 4000, len(values)),
            "seconds": np.linspace(0.01, seconds, len(values)),
            "value": values,
            "greedy_value": values,
            "success_rate": (values > 0) * 1.0,
            "greedy_success_rate": (values > 0) * 1.0,
        }
        job = Job(EnvDefinition(label, "Corridor7-v0"), Algorithm(algo, "module:Class"), seed, 4000)
        return Run(job, optimum=100.0, target=95.0, curves=curves, span=Span(0.0, 100.0))

    return create_run


@pytest.fixture
def scored_run():
    """A run on a real env, from the uniform policy to `policy`. It has no span, like format 1."""

    def create_run(definition, policy, algo="a", seed=0, seconds=1.0):
        env = definition.make()
        policies = np.array([np.full_like(policy, 1 / policy.shape[1]), policy], np.float32)
        stochastic_scores = [exact.evaluate(env, entry) for entry in policies]
        greedy_scores = [exact.evaluate(env, exact.greedy(entry)) for entry in policies]
        curves = {"steps": np.array([0.0, 4000]), "seconds": np.array([0.01, seconds])}
        for prefix, scores in (("", stochastic_scores), ("greedy_", greedy_scores)):
            for name in ("value", "success_rate"):
                curves[prefix + name] = np.array([getattr(entry, name) for entry in scores])
        solution, job = (
            exact.solve(env),
            Job(definition, Algorithm(algo, "module:Class"), seed, 4000),
        )
        scoring_fields = solution.value, solution.value - 0.05 * abs(solution.value), solution.gamma
        return Run(job, "finished", "", *scoring_fields, curves=curves, policies=policies)

    return create_run
