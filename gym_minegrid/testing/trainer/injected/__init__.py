"""Copied into the trainer's interpreter: Python 3.10 syntax, and no import of gym_minegrid."""
