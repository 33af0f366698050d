"""Shared utilities of the timing scripts: interleaved repeats and Markdown tables."""

import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from time import perf_counter
from typing import NamedTuple

Work = Callable[[], object]


class Comparison(NamedTuple):
    """Two throughputs of the same workload; higher is faster."""

    work_label: str
    peer_label: str
    own_rate: float
    peer_rate: float


def measure_seconds(
    workloads: Mapping[str, Work], repeats: int = 7, warm: bool = True
) -> dict[str, float]:
    """Return each workload's minimum wall time. Interleaving spreads CPU contention evenly.

    With `warm`, each first runs once untimed, which compiles it and fills its caches.
    """
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(warm + repeats):
        for name, workload in workloads.items():
            start_time = perf_counter()
            workload()
            durations[name].append(perf_counter() - start_time)
    return {name: min(seconds[warm:]) for name, seconds in durations.items()}


def measure_rates(
    workloads: Mapping[str, tuple[Work, float]], repeats: int = 7
) -> dict[str, float]:
    """Return units per second, for workloads given as (function, units per call)."""
    seconds = measure_seconds(
        {name: workload for name, (workload, _) in workloads.items()}, repeats
    )
    return {name: unit_count / seconds[name] for name, (_, unit_count) in workloads.items()}


def format_number(number: float) -> str:
    """Three significant digits, with thousands separated."""
    rounded_number = float(f"{number:.3g}")
    return f"{rounded_number:,.0f}" if abs(rounded_number) >= 100 else f"{rounded_number:g}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Print a Markdown table a row at a time, as the rows are measured."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        cells = (cell if isinstance(cell, str) else format_number(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def print_comparisons(comparisons: Iterable[Comparison], unit: str = "steps/s") -> None:
    header = ["Work", "Peer", f"Ours, {unit}", f"Peer, {unit}", "Ratio"]
    print_table(
        header, ([*row, f"{format_number(row.own_rate / row.peer_rate)}×"] for row in comparisons)
    )


def print_environment(*packages: str) -> None:
    """Print the machine and the versions that the figures belong to."""
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    machine_description = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine_description}; Python {platform.python_version()}, {versions}\n")
