"""Portability: output encoding, and no POSIX-only names at import time."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from minegrid_cli.main import app


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_text_prints(command):
    result = CliRunner().invoke(app, [command, "--help"], prog_name="minegrid")
    assert (result.exit_code, f"Usage: minegrid {command}" in result.stdout) == (0, True)


def test_redirected_output_is_utf8_in_an_ascii_locale():
    script = "from minegrid_cli.main import main; main()"
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script, "solve"], env=environment)
    assert "γ = 0.99" in output.decode("utf-8")


def test_lesson_table_is_aligned(monkeypatch):
    monkeypatch.setattr("minegrid_cli.windows.window.has_display", lambda: False)
    table_lines = (
        CliRunner().invoke(app, "lesson --demo 1").stdout.split("\n\n")[2].splitlines()[1:]
    )
    assert len(table_lines) == 11
    assert len({len(line) for line in table_lines}) == 1


ROOT = Path(__file__).parents[2]
POSIX_MODULES = "resource fcntl termios tty pty pwd grp posix curses readline syslog"
POSIX_NAMES = {
    "os": "fork forkpty killpg setsid getpgid setpgid sched_getaffinity sched_setaffinity nice "
    "wait4",
    "signal": "SIGKILL SIGALRM SIGHUP SIGQUIT SIGSTOP SIGUSR1 SIGPIPE alarm setitimer pthread_kill",
}


def iterate_import_time_names(node):
    """Yield each module and `module.name` that `node` references outside function bodies."""
    match node:
        case ast.Import(is_lazy=1) | ast.ImportFrom(is_lazy=1):
            pass
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        case ast.Attribute(value=ast.Name()):
            yield f"{node.value.id}.{node.attr}"
        case ast.FunctionDef() | ast.Lambda():
            for child_node in (node.args, *getattr(node, "decorator_list", ())):
                yield from iterate_import_time_names(child_node)
        case _:
            for child_node in ast.iter_child_nodes(node):
                yield from iterate_import_time_names(child_node)


def test_no_module_needs_posix_at_import_time():
    posix_only_names = set(POSIX_MODULES.split())
    posix_only_names |= {
        f"{module}.{name}" for module in POSIX_NAMES for name in POSIX_NAMES[module].split()
    }

    def find_posix_names(source):
        return posix_only_names.intersection(iterate_import_time_names(ast.parse(source)))

    faulty_source = "import pty\ndef stop(how=signal.SIGKILL): os.killpg(0, how)"
    assert find_posix_names(faulty_source) == {"pty", "signal.SIGKILL"}
    for directory in (
        "gym_minegrid",
        "agents",
        "benchmarks/minegrid_benchmarks",
        "minegrid_cli",
        "tests",
    ):
        for path in (ROOT / directory).rglob("*.py"):
            assert not find_posix_names(path.read_bytes()), path
