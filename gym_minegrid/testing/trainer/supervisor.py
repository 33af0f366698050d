"""A supervisor process that runs the user's command and terminates all of its descendants.

It does so when the command exits or when its own stdin closes, which also happens if the check is
killed. It runs as a script, reads one line of JSON, and writes one line of JSON to stdout.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

POLL_SECONDS, GRACE_SECONDS = 0.05, 2
PR_SET_CHILD_SUBREAPER = 36


def find_descendants(known_processes: set[psutil.Process]) -> set[psutil.Process]:
    """Return running descendants. Without a subreaper, orphans must be in `known_processes`."""
    running_processes = set()
    for process in known_processes | set(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running_processes.add(process)
    return running_processes


def stop_descendants(known_processes: set[psutil.Process]) -> None:
    for process in (known_processes := find_descendants(known_processes)):
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    while (
        known_processes := find_descendants(known_processes)
    ) and time.monotonic() < deadline + GRACE_SECONDS:
        for process in known_processes if time.monotonic() > deadline else ():
            with suppress(psutil.Error):
                process.kill()
        time.sleep(POLL_SECONDS / 5)


def supervise_command(arguments: list[str], environment: dict[str, str]) -> int | str | None:
    """The exit status; None if the command was stopped; or why it could not be started."""
    if sys.platform == "linux":  # reparent all orphaned descendants to this process
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command_process = subprocess.Popen(
            arguments,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,
        )
    except OSError as error:
        return str(error.strerror)
    stdin_reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    stdin_reader.start()
    known_processes: set[psutil.Process] = set()
    while (exit_status := command_process.poll()) is None and stdin_reader.is_alive():
        if sys.platform != "linux":
            known_processes = find_descendants(known_processes)
        stdin_reader.join(POLL_SECONDS)
    stop_descendants(known_processes)
    if sys.platform != "win32":  # kill processes that were orphaned between two polls
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(command_process.pid, signal.SIGKILL)
    return exit_status


if __name__ == "__main__":
    request = json.loads(sys.stdin.readline())
    exit_status = supervise_command(request["arguments"], request["environment"])
    try:
        # The leading newline separates the JSON from any output of `sitecustomize`.
        os.write(1, b"\n" + json.dumps(exit_status).encode())
    except OSError:  # the parent process was killed and cannot remove its temporary directory
        shutil.rmtree(request["directory"], ignore_errors=True)
