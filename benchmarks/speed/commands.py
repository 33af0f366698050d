"""Time the commands, and the functions that no other script times, with their peak memory.

    python benchmarks/speed/commands.py

Each row is a whole process, imports included. Needs the `train` extra, on Linux.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from timing import print_environment, print_table

# Runs in a subprocess, because a child's peak RSS includes that of its parent at fork.
WRITE_MAPS = """
for name, side, lightning in ("small", 12, 2), ("medium", 100, 1), ("large", 1000, 0):
    layout = generate_layout(side, side, mines=0.05, lightning=lightning, seed=7)
    Path(f"{name}.txt").write_text(layout)
"""
COMMANDS = [
    "--help",
    "solve",
    "solve --env medium.txt --out best.png",
    "solve --env large.txt --out best.png",
    "watch --out episode.gif",
    "watch optimal --env medium.txt --out episode.gif",
    "watch random --env large.txt --out episode.gif",
    "lesson --demo 1",
    "lesson --demo 4 --out episode.gif",
    "train",
    "train --env medium.txt",
    "train --env large.txt",
    "train --env CartPole-v1",
    "compare --env small.txt --seeds 2",
    "report",
    "tune --env small.txt --algo reinforce",
]
IMPORTS = """
from pathlib import Path
import gymnasium as gym
from gym_minegrid import exact, generate_layout
def make(name): return gym.make("MineGrid-v0", layout=Path(name), render_mode="rgb_array")
"""
PYTHON_SNIPPETS = {
    "`generate_layout(1000, 1000)`": "generate_layout(1000, 1000)",
    "`gym.make`, `reset` and `render`, large.txt": "e = make('large.txt'); e.reset(); e.render()",
    **{
        f"`check_gradient`, {name}": f"exact.check_gradient(make({name!r}), lambda _, p: 0 * p)"
        for name in ("small.txt", "medium.txt")
    },
    "`train_population`, 1,000 seeds × 100,000 steps": (
        "from minegrid_agents import train_population; "
        "train_population('MlpPolicy', 'MineGrid6x6-v0', 100_000, seeds=range(1000))"
    ),
}


def measure_process(code: str, arguments: list[str], directory: Path) -> tuple[float, float]:
    """Return the elapsed seconds, and the peak RSS of the largest process in megabytes."""
    start_time = perf_counter()
    command = [sys.executable, "-c", code, *arguments]
    headless_environment = {
        name: value for name, value in os.environ.items() if "DISPLAY" not in name
    }
    process = subprocess.Popen(
        command, cwd=directory, env=headless_environment, stdout=subprocess.DEVNULL
    )
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"{command} failed")
    return perf_counter() - start_time, resource_usage.ru_maxrss / 1000


def main() -> None:
    print_environment("numpy", "torch", "numba")
    cli_code = "from minegrid_cli.main import main; main()"
    commands_by_label = {f"`minegrid {line}`": (cli_code, line.split()) for line in COMMANDS}
    commands_by_label |= {name: (IMPORTS + code, []) for name, code in PYTHON_SNIPPETS.items()}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        measure_process(IMPORTS + WRITE_MAPS, [], directory)
        for env in ("MineGrid6x6-v0", "CartPole-v1"):  # warm-up runs that populate numba's cache
            measure_process(cli_code, ["train", "--steps=1", f"--env={env}"], directory)
        measured_rows = (
            [name, *measure_process(*command, directory)]
            for name, command in commands_by_label.items()
        )
        print_table(["Command", "Seconds", "Peak MB"], measured_rows)


if __name__ == "__main__":
    main()
