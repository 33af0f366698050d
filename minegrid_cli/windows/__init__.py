"""The windows of `minegrid watch`, `play`, `lesson` and `train --watch`."""

import gym_minegrid.drawing  # noqa: F401  (must precede pygame, to suppress its import banner)
