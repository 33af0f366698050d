"""Rendering of environments, policies and episodes. Only `Renderer.show` needs a display."""

import os

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

from gym_minegrid.drawing.pictures import display_gif, draw_policy, rollout_gif

__all__ = ["display_gif", "draw_policy", "rollout_gif"]
