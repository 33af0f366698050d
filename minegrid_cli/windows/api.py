"""The viewer's Python interface."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym

from gym_minegrid.drawing import display_gif
from gym_minegrid.env_resolver import resolve_env
from minegrid_cli.windows import window
from minegrid_cli.windows.replays import get_env_label, make_policy_replay
from minegrid_cli.windows.viewer import DEFAULT_OVERLAYS, Viewer
lazy from minegrid_agents import action_probabilities


def watch(
    policy: Any,
    env: gym.Env[Any, Any] | str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    greedy: bool = False,
    overlays: Iterable[str] = DEFAULT_OVERLAYS,
    seed: int = 0,
) -> None:
    """Watch a policy in a window; in a notebook, inline; or with `out`, as a GIF file.

    With a window, it returns when that is closed.

    :param policy: a Stable-Baselines3 model, or an array [observation, action] of probabilities
    :param env: an env, its id or a map file; by default the model's own. It is never stepped
    :param out: the GIF file to write, which needs no display
    :param greedy: always take the most probable action
    :param overlays: any of "arrows", "values", "visits" and "trail"
    :param seed: the random seed of the first episode
    """
    policy_name = "policy"
    if hasattr(policy, "get_env"):
        if env is None and (env := getattr(policy.get_env(), "envs", [None])[0]) is None:
            raise ValueError("this model has no env in this process; pass one as `env`")
        policy_name, policy = type(policy).__name__, action_probabilities(policy)
    if isinstance(env, str | os.PathLike):
        env = resolve_env(os.fspath(env)).make()
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must be one env, its id or a map file, not {type(env).__name__}")
    replay = make_policy_replay(get_env_label(env), env, policy_name, policy)
    viewer = Viewer([replay], seed=seed, greedy=greedy, overlays=overlays)
    if out is None and "ipykernel" in sys.modules:
        display_gif(window.record_gif(viewer))
    else:
        output_path = None if out is None else Path(out)
        window.validate_output(output_path, 'out="FILE.gif"')
        window.show_scene(viewer, output_path)
