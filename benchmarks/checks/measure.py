"""Measure `check_trainer` on correct and faulty trainers, and time it against the probes.

    python benchmarks/checks/measure.py [MODULE ...] [--only TEXT] [--no-timing] [--verbose]

A module in this directory, or on PYTHONPATH, defines:

- CORRECT_CASES, a list of case names;
- FAULTY_CASES, a dict from a case name to the kind of fault expected, or to None for any kind;
- build_case(name), which returns a function of an env id and the options for `check_trainer`.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from importlib import import_module

import numpy as np
import torch

from gym_minegrid.testing import check_trainer

DEFAULT_MODULES = ["torch_trainers", "library_trainers", "independent_trainers"]
SB3_SCRIPT = (
    "import sys, stable_baselines3 as sb3; "
    "sb3.PPO('MlpPolicy', sys.argv[1], gamma=0.9, seed=0, device='cpu').learn(50_000)"
)


def measure_module(module, arguments):
    """Only the trace runs, so a case that would fall back to the probes is inconclusive."""
    for label, case_names in (("correct", module.CORRECT_CASES), ("faulty", module.FAULTY_CASES)):
        outcome_counts = Counter()
        for case_name in (case_name for case_name in case_names if arguments.only in case_name):
            train, options = module.build_case(case_name)
            torch.manual_seed(arguments.seed)
            np.random.seed(arguments.seed)  # noqa: NPY002  (some libraries use the global state)
            start_time = time.process_time()
            result = check_trainer(train, method="trace", **options)
            cpu_time, kinds = (
                time.process_time() - start_time,
                [fault.kind for fault in result.faults],
            )
            outcome_counts[result.outcome] += 1
            is_expected = result.passed
            if label == "faulty":
                is_expected = bool(kinds) and case_names[case_name] in (None, *kinds)
                outcome_counts["with the expected kind"] += is_expected
            print(
                f"{case_name:47} {result.outcome:14}{cpu_time:5.1f} CPU s  {', '.join(kinds)}",
                flush=True,
            )
            if arguments.verbose or not is_expected:
                print(f"\n{result}\n")
        print(f"{module.__name__}, {label}: {dict(outcome_counts)}\n")


def measure_process_times():
    """The wall time of the whole command on SB3's default PPO, startup included."""
    cli_arguments = [sys.executable, "-c", "from minegrid_cli.main import main; main()", "check"]
    for method in ("trace", "probes"):
        options = ["--gamma", "0.9", "--method", method]
        start_time = time.perf_counter()
        command = [*cli_arguments, *options, "--", sys.executable, "-c", SB3_SCRIPT, "{env}"]
        exit_status = subprocess.run(command, capture_output=True).returncode
        wall_time = time.perf_counter() - start_time
        print(f"SB3 PPO, {method}: {wall_time:.1f} s, exit status {exit_status}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modules", nargs="*", default=DEFAULT_MODULES)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print every report")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for module_name in arguments.modules:
        measure_module(import_module(module_name), arguments)
    if not arguments.no_timing:
        measure_process_times()
