import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

CHECKS_DIRECTORY = Path(__file__).parents[4] / "benchmarks" / "checks"


@pytest.fixture(scope="session")
def numpy_trainers():
    return SimpleNamespace(**runpy.run_path(str(CHECKS_DIRECTORY / "numpy_trainers.py")))


@pytest.fixture(scope="session")
def torch_trainers():
    path = CHECKS_DIRECTORY / "torch_trainers.py"
    return SimpleNamespace(**runpy.run_path(str(path)), path=path)


@pytest.fixture(scope="session")
def independent_trainers():
    return SimpleNamespace(**runpy.run_path(str(CHECKS_DIRECTORY / "independent_trainers.py")))


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    """The directory for temporary files, in which no check may leave anything."""
    directory = tmp_path / "tëmp dir"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield directory
    assert list(directory.glob("minegrid*")) == []
