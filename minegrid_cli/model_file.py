"""Loading a saved Stable-Baselines3 model without unpickling anything.

The archive's `data` entry is JSON. An object that JSON cannot represent appears there as a pickle,
beside a description of its attributes. The model is rebuilt from those descriptions, using only
the classes listed here, and the weights are loaded with `weights_only`.
"""

import json
import pickletools
import warnings
import zipfile
from base64 import b64decode
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import A2C, DQN
from stable_baselines3.common import torch_layers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json

from minegrid_agents import REINFORCE

# PPO uses the same policy classes as A2C.
_POLICIES: dict[tuple[str, ...], tuple[Any, Any]] = {
    (policy.__module__, policy.__name__): (algorithm, policy)
    for algorithm in (REINFORCE, A2C, DQN)
    for policy in algorithm.policy_aliases.values()
}
_LAYERS = {
    str(value): value
    for module in (th.nn, torch_layers)
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, th.nn.Module)
}
_SPACE_FIELDS = "n", "start", "nvec", "_shape", "low", "high", "spaces"


class SpaceMismatchError(ValueError):
    """The env's observation or action space differs from the model's."""


def load_model(path: Path, env: gym.Env[Any, Any]) -> BaseAlgorithm:
    """Rebuild the model at `path` for inference on `env`, or raise ValueError with the reason."""
    try:
        # Suppress the constructors' warnings, which apply only to training.
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            model = _build_model(json.loads(archive.read("data")), env)
            with archive.open("policy.pth") as file:
                weights = th.load(file, map_location="cpu", weights_only=True)
        # REINFORCE's extra state holds training statistics, whose layout varies between releases.
        if isinstance(model, REINFORCE):
            weights["_extra_state"] = model.policy.get_extra_state()
        model.policy.load_state_dict(weights)
    except Exception as error:  # a corrupt archive can raise almost any exception type
        reason = str(error)
        if not isinstance(error, ValueError):
            reason = f"it is not a complete Stable-Baselines3 model ({type(error).__name__})"
        error_type = SpaceMismatchError if isinstance(error, SpaceMismatchError) else ValueError
        raise error_type(
            f"cannot load {path}: {reason}. If you trust the file, load it in Python with its "
            f"algorithm's class, as in PPO.load({str(path)!r}).predict(observation)"
        ) from error
    return model


def _build_model(model_data: dict[str, Any], env: gym.Env[Any, Any]) -> BaseAlgorithm:
    policy_key = tuple(_read_pickle_literals(model_data["policy_class"], str))
    if policy_key not in _POLICIES:
        module = model_data["policy_class"].get("__module__")
        raise ValueError(
            f"its policy, from {module}, is not standard for REINFORCE, A2C, PPO or DQN"
        )
    algorithm, policy_class = _POLICIES[policy_key]

    vec_env = BaseAlgorithm._wrap_env(env)  # transposes images, as in training
    for key in ("observation_space", "action_space"):
        env_space = json.loads(data_to_json({key: getattr(vec_env, key)}))[key]
        if _format_space(model_data[key]) != _format_space(env_space):
            raise SpaceMismatchError(
                f"its {key} is {_format_space(model_data[key])} and the env's is "
                f"{_format_space(env_space)}; pass the env that it was trained on as --env"
            )
    if _has_normalized_observations(model_data, vec_env.observation_space, algorithm is DQN):
        raise ValueError(
            "it was trained with VecNormalize, whose statistics are in a separate pickle; "
            "restore them with VecNormalize.load(path, env) and normalize_obs(observation)"
        )
    options: dict[str, Any] = {"buffer_size": 1} if algorithm is DQN else {}
    if model_data.get("use_sde"):
        options["use_sde"] = True
    options["policy_kwargs"] = _read_policy_kwargs(model_data["policy_kwargs"])
    model: BaseAlgorithm = algorithm(policy_class, vec_env, device="cpu", **options)
    return model


def _read_policy_kwargs(description: dict[str, Any]) -> dict[str, Any]:
    kwargs = {}
    for key, value in description.items():
        if not key.startswith((":", "optimizer_")):
            # Any value that JSON cannot represent was stored as its str().
            if isinstance(value, str) and value not in _LAYERS:
                raise ValueError(f"policy_kwargs[{key!r}] is {value}, which needs unpickling")
            kwargs[key] = _LAYERS[value] if isinstance(value, str) else value
    return kwargs


def _format_space(description: dict[str, Any]) -> str:
    class_name, *_ = description[":type:"].rpartition(".")[2].partition("'")
    fields = (key for key in _SPACE_FIELDS if description.get(key) not in (None, []))
    return f"{class_name}({', '.join(f'{key.strip("_")}={description[key]}' for key in fields)})"


def _has_normalized_observations(
    model_data: dict[str, Any], space: gym.Space[Any], is_dqn: bool
) -> bool:
    if (
        not isinstance(space, gym.spaces.Box | gym.spaces.Dict)
        or not model_data["_last_original_obs"]
    ):
        return False
    if not is_dqn:
        return True
    # DQN always stores `_last_original_obs`, so detect VecNormalize from an
    # out-of-bounds `_last_obs`.
    if (
        not isinstance(space, gym.spaces.Box)
        or space.dtype != np.float32
        or not model_data["_last_obs"]
    ):
        return False
    buffer = max(_read_pickle_literals(model_data["_last_obs"], bytes | bytearray), key=len)
    observations = np.frombuffer(buffer, np.float32).reshape(-1, *space.shape)
    return bool(((observations < space.low) | (observations > space.high)).any())


def _read_pickle_literals(description: dict[str, Any], literal_type: Any) -> list[Any]:
    """Return a pickle's literals of one type. `genops` disassembles it and executes nothing."""
    opcodes = pickletools.genops(b64decode(description[":serialized:"]))
    return [argument for _, argument, _ in opcodes if isinstance(argument, literal_type)]
