"""Time each window: seconds from the command to its first frame, and frames a second after it.

    xvfb-run -s "-screen 0 1600x1000x24" python benchmarks/speed/windows.py

On a desktop, leave out `xvfb-run`. Needs the `train` extra.
"""

import json
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
lazy from statistics import median

lazy import pygame
lazy from timing import print_environment, print_table

lazy from gym_minegrid import generate_layout

DURATION_SECONDS = 4.0
REPEAT_COUNT = 3
LOG_VARIABLE = "MINEGRID_FRAME_LOG"
COMMANDS = [
    "watch",
    "watch optimal",
    "watch optimal --env Corridor7-v0",
    "watch optimal --env 30x20.txt",
    "watch results --learning",
    "play",
    "play --env 30x20.txt",
    "lesson --demo 6",
    "train --watch --algo ppo --steps 50000 --out trained-{repeat}",
]


def install_frame_logger() -> None:
    """Patch pygame to log each frame's start and end, and to quit after `DURATION_SECONDS`."""
    clock, start_times, frames = pygame.Clock(), [], []

    class TimedClock:
        def tick(self, frame_rate: float) -> int:
            milliseconds = clock.tick(frame_rate)
            start_times.append(time.time())
            return milliseconds

    class TimedWindow(pygame.Window):
        def flip(self) -> None:
            super().flip()
            frames.append((start_times[-1], time.time()))
            if frames[-1][1] - frames[0][1] > DURATION_SECONDS:
                Path(os.environ[LOG_VARIABLE]).write_text(json.dumps(frames))
                pygame.event.post(pygame.Event(pygame.QUIT))

    pygame.Clock, pygame.Window = TimedClock, TimedWindow


def run_command(command: str, directory: Path) -> None:
    environment = os.environ | {LOG_VARIABLE: str(directory / "frames.json")}
    arguments = [sys.executable, Path(__file__).resolve(), *command.split()]
    subprocess.run(arguments, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)


def measure_command(command: str, directory: Path) -> tuple[float, float, float, float]:
    start_time = time.time()
    run_command(command, directory)
    frames = json.loads((directory / "frames.json").read_text())
    durations = sorted(1000 * (end_time - start) for start, end_time in frames[1:])
    first_frame_time = frames[0][1]
    return (
        first_frame_time - start_time,
        len(durations) / (frames[-1][1] - first_frame_time),
        durations[len(durations) // 2],
        durations[-1],
    )


def main() -> None:
    print_environment("pygame-ce")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "30x20.txt").write_text(generate_layout(20, 30, seed=0))
        run_command("compare --env MineGrid6x6-v0 --seeds 1 --steps 10000 --out results", directory)

        def measure_row(command: str) -> list[str | float]:
            runs = [
                measure_command(command.format(repeat=repeat_index), directory)
                for repeat_index in range(REPEAT_COUNT)
            ]
            return [f"`{command.partition(' --steps')[0]}`", *map(median, zip(*runs, strict=True))]

        header = ["Command", "Start, s", "Frames/s", "Median frame, ms", "Slowest frame, ms"]
        print_table(header, map(measure_row, COMMANDS))


if LOG_VARIABLE in os.environ:  # also true in the window subprocess of `train --watch`
    install_frame_logger()

if __name__ == "__main__":
    if LOG_VARIABLE in os.environ:
        runpy.run_path(str(Path(sysconfig.get_path("scripts"), "minegrid")))["main"]()
    else:
        main()
