"""`minegrid check` runs an unmodified program, and always removes its processes and files."""

import ast
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from gym_minegrid.testing import check_command
from gym_minegrid.testing.trainer.injected import startup
from minegrid_cli.main import app

MINEGRID_COMMAND = [sys.executable, "-c", "from minegrid_cli.main import main; main()"]
CHECK_ARGUMENTS = ["check", "--gamma", "0.9"]
Q_LEARNING_SCRIPT = """
import random, sys, gymnasium as gym
env, steps, no_bootstrap = gym.make(sys.argv[1]), int(sys.argv[2]), "--no-bootstrap" in sys.argv
q = [[0, 0] for _ in range(env.observation_space.n)]
random.seed(0)
state, _ = env.reset(seed=0)
for _ in range(steps):
    action = random.randrange(2) if random.random() < 0.3 else int(q[state][1] > q[state][0])
    next_state, reward, terminated, truncated, _ = env.step(action)
    future = 0 if terminated or (truncated and no_bootstrap) else max(q[next_state])
    q[state][action] += 0.3 * (reward + 0.9 * future - q[state][action])
    state = env.reset()[0] if terminated or truncated else next_state
"""
# Starts a worker that ignores SIGTERM, and prints both process ids.
PARENT_SCRIPT = """
import os, subprocess, sys, time
code = "import signal as s, time; s.signal(15, s.SIG_IGN); print(flush=True); time.sleep(99)"
worker = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
worker.stdout.readline()
print(os.getpid(), worker.pid, flush=True)
"""


@pytest.fixture
def run_check(monkeypatch):
    """`minegrid check` in this process, whose signal handlers are not modified."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, [*CHECK_ARGUMENTS, *map(str, arguments)])


def build_command(source_code):
    return [sys.executable, "-c", source_code, "{env}"]


def find_running_pids(pid_line):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = list(map(int, pid_line.split()))
    assert len(pids) == 2
    for _ in range(100):  # process termination is asynchronous
        if any(map(is_alive, pids)):
            time.sleep(0.05)
    return list(filter(is_alive, pids))


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ([15_000], 0, "PASSED"),
        ([15_000, "--no-bootstrap"], 3, "FAULT (time limit)"),
        ([1000], 4, "INCONCLUSIVE"),
    ],
)
def test_exit_status_matches_outcome(run_check, options, status, expected):
    # Without `--`, unknown options are still forwarded to the command.
    result = run_check("--observations", "discrete", *build_command(Q_LEARNING_SCRIPT), *options)
    assert result.exit_code == status
    assert expected in result.stdout


def test_command_makes_env_without_importing_the_package(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("print('user sitecustomize')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source_code = """
import importlib.util, os, sys
from functools import partial
assert "gymnasium" not in sys.modules and importlib.util.find_spec("gymnasium")
import gymnasium as gym
env_id = sys.argv[1]
assert gym.spec(env_id).id == env_id and not set(env_id) & set(':/\\\\')
assert sys.argv[2] == "$HOME; {other} *"
envs = gym.vector.AsyncVectorEnv([partial(gym.make, env_id)] * 2, context="spawn")
envs.reset()
for _ in range(50):
    envs.step(envs.action_space.sample())
assert "gym_minegrid" not in sys.modules
sys.stdout.flush()
os._exit(0)
"""
    result = check_command([*build_command(source_code), "$HOME; {other} *"], 0.9, method="probes")
    assert result.outcome == "inconclusive"
    assert 50 < int(result.advice.split()[0]) <= 100
    captured_output = capfd.readouterr()
    assert (captured_output.out, "user sitecustomize" in captured_output.err) == ("", True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (build_command("import gymnasium"), "finished without making the env"),
        (
            build_command("import gymnasium, sys; gymnasium.make(sys.argv[1]); 1/0"),
            "status 1; its own",
        ),
        (["no-such-trainer", "{env}"], "cannot run 'no-such-trainer'"),
        (["python ppo.py {env}"], "No shell reads the command"),
        ([sys.executable, "-I", *build_command(Q_LEARNING_SCRIPT)[1:]], "may add to PYTHONPATH"),
        ([sys.executable, "ppo.py"], "must have {env}"),
    ],
)
def test_failed_command_prints_error_message(run_check, command, message):
    result = run_check("--", *command)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["python ppo.py {env}", None])
def test_non_list_command_raises_type_error(command):
    with pytest.raises(TypeError, match="list of arguments"):
        check_command(command, 0.9)


def test_workers_do_not_outlive_a_crash(capfd):
    sleep_statement = (
        "time.sleep(1)\n" if sys.platform == "win32" else ""
    )  # Windows requires polling
    with pytest.raises(ChildProcessError, match="status 7 before it made the env"):
        check_command(build_command(f"{PARENT_SCRIPT}{sleep_statement}os._exit(7)"), 0.9)
    assert find_running_pids(capfd.readouterr().err) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot signal a single process")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_terminates_all_child_processes(name):
    def enable_sigint():  # a background process inherits SIG_IGN for SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [
        *MINEGRID_COMMAND,
        *CHECK_ARGUMENTS,
        "--",
        *build_command(f"{PARENT_SCRIPT}time.sleep(99)"),
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=enable_sigint
    ) as cli_process:
        pids = cli_process.stderr.readline()
        cli_process.send_signal(getattr(signal, name))
        assert "Stopped. The command" in cli_process.stderr.read()
    assert (cli_process.returncode, find_running_pids(pids)) == (130, [])


def test_the_checks_and_the_help_import_no_large_library():
    source_code = (
        "import sys, minegrid_cli.main, minegrid_cli.pytest_plugin\n"
        "assert 'numpy' not in sys.modules\n"
        "import gym_minegrid.testing\n"
        "assert not {'torch', 'jax', 'numba', 'scipy', 'pygame'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", source_code], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a subreaper")
def test_a_detached_child_does_not_outlive_a_check(capfd):
    source_code = """
import gymnasium, os, subprocess, sys
gymnasium.make(sys.argv[1])
print(os.getpid(), subprocess.Popen(["sleep", "99"], start_new_session=True).pid, flush=True)
os._exit(0)
"""
    assert check_command(build_command(source_code), 0.9).outcome == "inconclusive"
    assert find_running_pids(capfd.readouterr().err.splitlines()[-1]) == []


def test_killing_the_check_stops_the_trainer():
    command = [
        *MINEGRID_COMMAND,
        *CHECK_ARGUMENTS,
        "--",
        *build_command(f"{PARENT_SCRIPT}time.sleep(99)"),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as cli_process:
        pids = cli_process.stderr.readline()
        cli_process.kill()
        cli_process.stderr.read()  # returns when the supervisor has exited
    assert find_running_pids(pids) == []


@pytest.mark.parametrize(
    "path", sorted(Path(startup.__file__).parent.glob("*.py")), ids=lambda p: p.name
)
def test_injected_code_is_python_3_10_and_does_not_import_the_package(path):
    syntax_tree = ast.parse(path.read_text(), feature_version=(3, 10))
    import_nodes = [
        node for node in ast.walk(syntax_tree) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert not any("minegrid" in ast.unparse(node) for node in import_nodes)
