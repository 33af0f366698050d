"""Experiments, tuning, statistics and reports. `runs` needs only the plain install."""

lazy from minegrid_benchmarks.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
