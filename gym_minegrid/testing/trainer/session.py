"""One run of a trainer on a check's env, in this process or as a command."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from gym_minegrid.testing.trainer.injected.startup import PostImportHook

SOURCE_DIRECTORY = Path(__file__).parent
ENV_PLACEHOLDER = "{env}"
COMMAND_ENV_ID = "MineGridCheck-v0"
POLL_SECONDS = 0.05
ENV_REQUIREMENTS = (
    "it must pass the id to gymnasium.make (not the older gym), in a Python on this machine, and "
    "it may add to PYTHONPATH but not replace it"
)


class TrainingStopped(BaseException):
    """Unwinds a trainer in this process. `except Exception` does not catch it."""


def stop_training() -> NoReturn:
    raise TrainingStopped


class Session:
    """A directory with the injected modules and their configuration, and the logs they write."""

    def __init__(self, directory: Path, env_class: str) -> None:
        self.directory, self.env_class = directory, env_class

    @property
    def has_made_env(self) -> bool:
        return any(self.directory.glob("*.log"))

    def count_records(self, dtype: np.dtype[Any]) -> int:
        return sum(path.stat().st_size for path in self.directory.glob("*.log")) // dtype.itemsize

    def read_records(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """The records of every process, ordered by time."""
        logs = [path.read_bytes() for path in self.directory.glob("*.log")] or [b""]
        # Discard a trailing partial record, which a killed worker may have written.
        record_arrays = [
            np.frombuffer(log_bytes, dtype, len(log_bytes) // dtype.itemsize) for log_bytes in logs
        ]
        records = np.concatenate(record_arrays)
        return records[records["time"].argsort(kind="stable")]

    def run_function(self, should_stop: Callable[[], bool], train: Callable[[str], object]) -> None:
        """Call `train`. `should_stop` is polled by the envs that step in this process."""
        module_name, next_poll = self.directory.name, 0.0

        def poll_stop_condition() -> None:
            nonlocal next_poll
            if time.monotonic() > next_poll:
                if should_stop():
                    stop_training()
                next_poll = time.monotonic() + POLL_SECONDS

        # Gymnasium imports the module prefix of a "module:id" env id, which registers the env in
        # workers of any start method.
        unqualified_id = f"MineGridCheck_{module_name.removeprefix('minegrid_check_')}-v0"
        env_id = f"{module_name}:{unqualified_id}"
        with ExitStack() as exit_stack:
            exit_stack.callback(_set_python_path, os.environ.get("PYTHONPATH"))
            _set_python_path(self._write_modules(unqualified_id))
            sys.path.append(str(self.directory))
            exit_stack.callback(sys.path.remove, str(self.directory))
            env_module = import_module(module_name)
            exit_stack.callback(env_module.close_logs)
            env_module.step_callbacks[os.getpid()] = poll_stop_condition
            # `gym.spec` does not parse the "module:" prefix.
            gym.registry[env_id] = gym.spec(unqualified_id)
            exit_stack.callback(gym.registry.pop, env_id)
            exit_stack.callback(gym.registry.pop, unqualified_id)
            if self.env_class == "TraceEnv":
                self._install_recorder(exit_stack)
            try:
                train(env_id)
            except TrainingStopped:
                pass
            except SystemExit as error:
                if error.code not in (None, 0):  # a script's `main` may end with `sys.exit(0)`
                    raise
        if not self.has_made_env:
            raise ValueError(
                "the trainer never made the env; it must pass the id to gymnasium.make"
            )

    def run_command(self, should_stop: Callable[[], bool], command: list[str]) -> None:
        """Run `command` under the supervisor, with all of its output on stderr."""
        environment = os.environ | {"PYTHONPATH": self._write_modules(COMMAND_ENV_ID)}
        if self.env_class == "TraceEnv":
            environment["TORCHDYNAMO_DISABLE"] = "1"  # the recorder's hooks require eager execution
        shutil.copyfile(
            SOURCE_DIRECTORY / "injected/startup.py", self.directory / "sitecustomize.py"
        )
        request = {
            "arguments": [
                argument.replace(ENV_PLACEHOLDER, COMMAND_ENV_ID) for argument in command
            ],
            "environment": environment,
            "directory": str(self.directory),
        }
        supervisor = subprocess.Popen(
            [sys.executable, "-P", SOURCE_DIRECTORY / "supervisor.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            assert supervisor.stdin is not None
            supervisor.stdin.write(json.dumps(request).encode() + b"\n")
            supervisor.stdin.flush()
            while supervisor.poll() is None and not should_stop():
                time.sleep(POLL_SECONDS)
        finally:
            # `communicate` closes the supervisor's stdin, which terminates the command.
            supervisor_output, _ = supervisor.communicate()
        last_line = supervisor_output.rpartition(b"\n")[2] or b'"its supervisor process failed"'
        self._check_status(command[0], json.loads(last_line))

    def _check_status(self, program: str, exit_status: int | str | None) -> None:
        if isinstance(exit_status, str):
            raise ChildProcessError(
                f"cannot run {program!r}: {exit_status}. No shell reads the command, so begin "
                "with the program, such as python, and pass each argument separately"
            )
        if exit_status:
            reason = f"exited with status {exit_status}"
            if exit_status < 0:
                reason = f"was killed by signal {-exit_status}"
            if self.has_made_env:
                raise ChildProcessError(f"the command {reason}; its own output is above")
            raise ChildProcessError(
                f"the command {reason} before it made the env; its own output is above. If that "
                f"says that the env does not exist: {ENV_REQUIREMENTS}"
            )
        if exit_status == 0 and not self.has_made_env:
            raise ValueError(f"the command finished without making the env: {ENV_REQUIREMENTS}")

    def _write_modules(self, env_id: str) -> str:
        """Copy the injected modules, and return a PYTHONPATH that includes them."""
        module_name, injected_directory = self.directory.name, SOURCE_DIRECTORY / "injected"
        env_source = (injected_directory / "envs.py").read_text("utf-8")
        registration = f"register_env({env_id!r}, {self.env_class!r})"
        (self.directory / f"{module_name}.py").write_text(
            f"{env_source}\n{registration}\n", "utf-8"
        )
        if self.env_class == "TraceEnv":
            shutil.copyfile(
                injected_directory / "recorder.py", self.directory / f"{module_name}_recorder.py"
            )
        return os.pathsep.join(filter(None, [str(self.directory), os.environ.get("PYTHONPATH")]))

    def _install_recorder(self, exit_stack: ExitStack) -> None:
        def install_hooks() -> None:
            module_name = f"{self.directory.name}_recorder"
            recorder = import_module(module_name).Recorder(stop_training)
            del sys.modules[module_name]
            exit_stack.callback(recorder.exit_stack.close)
            exit_stack.callback(recorder.write_trace)
            recorder.install()

        if "torch" in sys.modules:
            install_hooks()
        else:
            sys.meta_path.insert(0, hook := PostImportHook("torch", install_hooks))
            exit_stack.callback(sys.meta_path.remove, hook)


def _set_python_path(python_path: str | None) -> None:
    if python_path is None:
        os.environ.pop("PYTHONPATH", None)
    else:
        os.environ["PYTHONPATH"] = python_path


@contextmanager
def open_session(env_class: str, config: dict[str, Any]) -> Iterator[Session]:
    # On Windows, deleting a log fails while an orphaned worker process has it open.
    with TemporaryDirectory(prefix="minegrid_check_", ignore_cleanup_errors=True) as directory_name:
        (Path(directory_name) / "config.json").write_text(json.dumps(config))
        yield Session(Path(directory_name), env_class)
