"""Converts names, TOML files and Python objects to the jobs of an experiment."""
