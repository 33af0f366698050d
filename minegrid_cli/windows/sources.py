"""Construction of a scene from the arguments of `minegrid watch`."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
lazy from stable_baselines3.common.utils import set_random_seed

from gym_minegrid import exact
from gym_minegrid.env import WorldEnv
from gym_minegrid.env_resolver import EnvDefinition, resolve_env
from minegrid_cli.windows import replays
from minegrid_cli.windows.env_viewer import ActionSelector, EnvViewer
from minegrid_cli.windows.scene import Scene
from minegrid_cli.windows.viewer import Viewer
lazy from minegrid_agents import REINFORCE, action_probabilities
lazy from minegrid_cli.model_file import SpaceMismatchError, load_model


def load_scene(
    source: str | None, env_name: str | None, seed: int, greedy: bool, **options: Any
) -> Scene:
    """Use `Viewer`, with `options`, for grids and corridors, and `EnvViewer` for other envs."""
    is_builtin = source is None or source in replays.BUILTIN_SOURCES
    model_path = None if is_builtin else _find_model(Path(str(source)))
    if is_builtin or model_path:
        env_definition = resolve_env(env_name or replays.DEFAULT_ENV)
        env = env_definition.make()
        if not isinstance(env.unwrapped, WorldEnv):
            if "rgb_array" in env.metadata.get("render_modes", ()):
                env.close()
                env = env_definition.make(render_mode="rgb_array")
            label = (
                f"{env_definition.label}: {model_path.name if model_path else source or 'optimal'}"
            )
            policy = _load_policy(model_path or source, env, seed)
            return EnvViewer(label, env, policy, seed, greedy)
        if model_path:
            replay = _load_model_replay(model_path, env_definition, env)
            return Viewer([replay], seed=seed, greedy=greedy, **options)
    return Viewer(replays.load_replays(source, env_name), seed=seed, greedy=greedy, **options)


def _find_model(path: Path) -> Path | None:
    is_archive = path.suffix == ".zip" or (path.suffix != ".npz" and zipfile.is_zipfile(path))
    return path if path.is_file() and is_archive else None


def _load_policy(source: Path | str | None, env: gym.Env[Any, Any], seed: int) -> ActionSelector:
    has_masks = env.has_wrapper_attr("action_masks")
    if isinstance(source, Path):
        model: Any = load_model(source, env)
        set_random_seed(seed)
        if model.use_sde:
            model.policy.reset_noise()
        uses_masks = isinstance(model, REINFORCE) and has_masks

        def select_action(observation: Any, greedy: bool) -> Any:
            mask_kwargs = (
                {"action_masks": env.get_wrapper_attr("action_masks")()} if uses_masks else {}
            )
            action, _ = model.predict(observation, deterministic=greedy, **mask_kwargs)
            return action.item() if isinstance(env.action_space, gym.spaces.Discrete) else action

        return select_action
    if source == "random":
        env.action_space.seed(seed)
        if isinstance(env.action_space, gym.spaces.Discrete) and has_masks:
            get_masks, space = env.get_wrapper_attr("action_masks"), env.action_space
            return lambda *_: space.sample(np.asarray(get_masks(), np.int8))
        return lambda *_: env.action_space.sample()
    actions = exact.solve(env).policy.argmax(axis=1)
    return lambda observation, _: int(actions[observation])


def _load_model_replay(
    path: Path, env_definition: EnvDefinition, env: gym.Env[Any, Any]
) -> replays.Replay:
    """Load the model with whichever of the env's observation modes it was trained on."""
    try:
        model = load_model(path, env)
    except SpaceMismatchError:
        for observation_mode in ("one-hot", "state"):
            with suppress(SpaceMismatchError):
                model = load_model(path, env := env_definition.make(observation=observation_mode))
                break
        else:
            raise
    return replays.make_policy_replay(
        env_definition.label, env, path.name, action_probabilities(model)
    )
