"""Compiled code runs whatever the state of numba's cache, and with numba turned off."""

import os
import subprocess
import sys
import tempfile

import numba
import pytest

from minegrid_agents import jit


@pytest.fixture
def run_entry_point(tmp_path, monkeypatch, capsys):
    """Runs an entry point as a new process would, and gives the lines that it printed."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run():
        jit._print_compile_notice.cache_clear()

        @jit.entry_point
        def double(number):
            return 2 * number

        assert double(21) == 42
        return capsys.readouterr().err.splitlines()

    return run


def test_it_runs_without_a_writable_cache_directory(run_entry_point, tmp_path, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError

    # numba calls this function to test whether a directory is writable.
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)
    assert len(run_entry_point()) == len(run_entry_point()) == 1
    assert not list(tmp_path.rglob("*.nb?"))


def test_a_corrupt_cache_is_replaced(run_entry_point, tmp_path):
    (notice,) = run_entry_point()
    assert notice.startswith("Compiling")
    assert run_entry_point() == []
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:50])
    assert run_entry_point() == [notice]
    assert run_entry_point() == []


SMALL_RUNS = """
from minegrid_agents import REINFORCE
for backend in ("auto", "compiled"):
    model = REINFORCE("TabularPolicy", "Corridor7-v0", seed=0, backend=backend).learn(2000)
    print(model.predict(2, deterministic=True)[0])
"""


def test_it_runs_with_numba_turned_off():
    command, environment_variables = (
        [sys.executable, "-c", SMALL_RUNS],
        os.environ | {"NUMBA_DISABLE_JIT": "1"},
    )
    result = subprocess.run(
        command, env=environment_variables, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n1\n", "")
