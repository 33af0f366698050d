import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gym_minegrid.files import write_atomically


def test_failed_write_keeps_previous_content(tmp_path):
    path = tmp_path / "new" / "model.zip"
    write_atomically(path, "π")
    script_source = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
module = runpy.run_path({write_atomically.__code__.co_filename!r})
module["write_atomically"]({str(path)!r}, bytes(999))
"""
    result = subprocess.run([sys.executable, "-c", script_source], capture_output=True, text=True)
    assert f"cannot write {path}: File too large" in result.stderr
    assert path.read_text() == "π"
    assert list(path.parent.iterdir()) == [path]


def test_symlink_and_permissions_are_kept(tmp_path):
    target_path, link_path = tmp_path / ("x" * 255), tmp_path / "link"
    link_path.symlink_to(target_path)
    write_atomically(link_path, "first")
    target_path.chmod(0o640)
    write_atomically(str(link_path), "second")
    assert link_path.is_symlink()
    assert (target_path.read_text(), stat.S_IMODE(target_path.stat().st_mode)) == ("second", 0o640)


def test_concurrent_writers_do_not_interleave(tmp_path):
    path, contents = tmp_path / "file", [bytes([index]) * 100_000 for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_atomically, [path] * 16, contents))
    assert path.read_bytes() in contents
    assert list(tmp_path.iterdir()) == [path]


def test_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe_path := tmp_path / "pipe")
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(pipe_path, "text")
        assert reader.read() == "text"
    assert pipe_path.is_fifo()


def test_redirected_stdout_is_appended_to(capfd):
    os.write(1, b"before ")
    write_atomically("/dev/stdout", "after")
    assert capfd.readouterr().out == "before after"


def test_errors_name_the_path(tmp_path, monkeypatch):
    write_atomically(path := tmp_path / "file", "content")
    with pytest.raises(IsADirectoryError, match="cannot write"):
        write_atomically(tmp_path, "")
    with pytest.raises(NotADirectoryError, match="file/child"):
        write_atomically(path / "child", "")
    # Simulates a read-only file, even when run as root.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError, match="cannot write"):
        write_atomically(path, "")
    assert path.read_text() == "content"
