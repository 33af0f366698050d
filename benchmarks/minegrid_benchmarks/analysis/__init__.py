"""Metrics, estimates and significance tests, computed from stored runs."""
