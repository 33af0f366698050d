"""Parsing, validating and generating map layouts."""
