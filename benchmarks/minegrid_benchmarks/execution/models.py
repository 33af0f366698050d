"""Building a job's model: validating its settings, and creating its envs."""

import copy
import inspect
import json
import math
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from gymnasium import spaces
from pydantic import ConfigDict, TypeAdapter, ValidationError
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from gym_minegrid.validation import format_suggestion, validate_choice, validate_float, validate_int
from minegrid_agents import PRESETS, REINFORCE, make_vec_env
from minegrid_benchmarks.analysis.problem import compute_max_reward
from minegrid_benchmarks.config.objects import decode_value
from minegrid_benchmarks.config.schema import ALGORITHM_KEYS
from minegrid_benchmarks.execution.loading import load_class
from minegrid_benchmarks.jobs import Algorithm, Job, Settings
from minegrid_benchmarks.storage import migrations

MAX_ENVS = 4096
# Settings that the harness applies instead of passing them to the model's constructor.
HARNESS_DEFAULTS = {"n_envs": 1, "reward_scale": 1.0}
HARNESS_KEYS = (*HARNESS_DEFAULTS, "max_reward")
# SB3 does not validate these settings.
SETTING_BOUNDS = {
    **dict.fromkeys(("gamma", "gae_lambda", "tau"), (0, 1)),
    **dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), (0, 1)),
    **dict.fromkeys(("learning_rate", "ent_coef", "vf_coef", "clip_range"), (0, math.inf)),
    **dict.fromkeys(("n_steps", "n_epochs", "batch_size", "buffer_size", "train_freq"), (1, 10**8)),
}


class VecScaleReward(VecEnvWrapper):
    def __init__(self, venv: VecEnv, scale: float) -> None:
        super().__init__(venv)
        self.scale = scale

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards * self.scale, dones, infos


@cache
def get_parameters(cls: type[BaseAlgorithm]) -> dict[str, inspect.Parameter]:
    """Return the constructor's public parameters, following `**kwargs` to the base classes."""
    parameters: dict[str, inspect.Parameter] = {}
    for base_class in cls.__mro__:
        if "__init__" in vars(base_class):
            declared_parameters = list(
                inspect.signature(vars(base_class)["__init__"]).parameters.values()
            )[1:]
            named_parameters = (
                p for p in declared_parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            )
            parameters = {p.name: p for p in named_parameters} | parameters
            if all(p.kind is not p.VAR_KEYWORD for p in declared_parameters):
                break
    return {name: p for name, p in parameters.items() if not name.startswith("_")}


def _resolve_settings(algorithm: Algorithm) -> Settings:
    """Merge the row's settings over those of its stored runs, or else over its preset."""
    parameters = get_parameters(load_class(algorithm))
    settings = dict(algorithm.settings)
    preset = None if "preset" in parameters else settings.pop("preset", None)
    if not algorithm.inherited:
        return PRESETS[preset] | settings if preset else settings
    # Pass only inherited values that differ from the parameter's default, since a subclass may
    # already pass that argument to its base class.
    return {
        name: value
        for name, value in algorithm.inherited.items()
        if name in parameters and name != "gamma" and value != parameters[name].default
    } | settings


def get_effective_settings(algorithm: Algorithm, model: BaseAlgorithm) -> Settings:
    """Return the settings of a newly built model, including its scalar defaults."""
    defaults = {name: p.default for name, p in get_parameters(type(model)).items()}
    if type(model) is REINFORCE:  # REINFORCE derives some defaults from its policy class
        defaults |= {name: getattr(model, name, None) for name, v in defaults.items() if v is None}
    scalar_defaults = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, str | int | float) and name not in ("device", "seed")
    }
    settings = HARNESS_DEFAULTS | scalar_defaults | _resolve_settings(algorithm)
    if hasattr(model, "gamma"):
        settings["gamma"] = model.gamma
    return dict(json.loads(json.dumps(settings)))


def describe_parts(model: BaseAlgorithm) -> dict[str, str]:
    """Describe the layers of each of the model's networks, and each of its optimizers."""
    layers: dict[str, list[str]] = {}
    for path, module in model.policy.named_modules(prefix="policy"):
        parent_path, _, child_name = path.rpartition(".")
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        labels = [f"{name} {'×'.join(map(str, tensor.shape))}" for name, tensor in tensors]
        if isinstance(module, torch.nn.Linear):
            labels = [f"Linear({module.in_features}, {module.out_features})"]
        elif child_name.isdigit() and not list(module.children()):
            labels = [repr(module).removesuffix("()")]
        layers.setdefault(parent_path if child_name.isdigit() else path, []).extend(labels)
    descriptions = {path: ", ".join(labels) for path, labels in layers.items() if labels}
    for path in model._get_torch_save_params()[0]:
        # A subclass may lack an attribute that its base class serializes.
        with suppress(AttributeError):
            if isinstance(optimizer := recursive_getattr(model, path), torch.optim.Optimizer):
                options = (f"{key}={value}" for key, value in optimizer.defaults.items() if value)
                descriptions[path] = f"{type(optimizer).__name__}({', '.join(options)})"
    return {path.removeprefix("policy."): description for path, description in descriptions.items()}


def validate_settings(algorithm: Algorithm) -> None:
    cls = load_class(algorithm)
    parameters = {name: p for name, p in get_parameters(cls).items() if name not in ("env", "seed")}
    for key, value in decode_value(algorithm.settings, algorithm.pickles).items():
        if key == "preset" and key not in parameters and issubclass(cls, REINFORCE):
            validate_choice(key, value, PRESETS)
        elif key == "n_envs":
            validate_int(key, value, 1, MAX_ENVS)
        elif key in ("reward_scale", "max_reward"):
            validate_float(key, value, 1e-12, 1e12)
        elif key == "policy" and not isinstance(value, type):
            validate_choice(key, value, cls.policy_aliases)
        elif key in parameters:
            _validate_argument(parameters[key], value)
        else:
            hint = format_suggestion(key, {*parameters, *HARNESS_KEYS, *ALGORITHM_KEYS} - {key})
            raise ValueError(f"{cls.__name__} has no setting {key!r}{hint}")


def _validate_argument(parameter: inspect.Parameter, value: Any) -> None:
    if parameter.name in SETTING_BOUNDS and isinstance(value, int | float):
        validate_float(parameter.name, value, *SETTING_BOUNDS[parameter.name])
    expected_type = parameter.annotation
    if expected_type is parameter.empty or isinstance(expected_type, str):
        expected_type = {bool: bool, int: float, float: float}.get(type(parameter.default), Any)
    try:
        config = ConfigDict(arbitrary_types_allowed=True, strict=True)
        TypeAdapter(expected_type, config=config).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        choices = first_error.get("ctx", {}).get("expected", "").split("'")[1::2]
        raise ValueError(
            f"{parameter.name} cannot be {value!r}: "
            f"{first_error['msg'].removeprefix('Input ')}{format_suggestion(value, choices)}"
        ) from None


def make_envs(job: Job) -> VecEnv:
    settings = HARNESS_DEFAULTS | job.algorithm.settings
    scale = settings["reward_scale"]
    if "max_reward" in settings:
        scale *= settings["max_reward"] / compute_max_reward(job.env)
    envs = make_vec_env(job.env.id, int(settings["n_envs"]), env_kwargs=job.env.get_arguments())
    # Skip VecScaleReward if `scale` is 1, since a wrapper disables the compiled loop.
    return envs if scale == 1 else VecScaleReward(envs, scale)


def build_model(job: Job, envs: VecEnv, gamma: float | None) -> BaseAlgorithm:
    """Return the untrained model. `gamma` is the discount that the env declares, if any."""
    cls, inherited_settings = load_class(job.algorithm), job.algorithm.inherited
    parameters, defaults = get_parameters(cls), {"gamma": gamma, "device": "cpu"}
    arguments: Settings = {k: v for k, v in defaults.items() if v is not None and k in parameters}
    settings = _resolve_settings(job.algorithm)
    arguments |= {k: v for k, v in settings.items() if k not in HARNESS_KEYS}
    arguments = decode_value(arguments, job.algorithm.pickles)
    policy = arguments.pop("policy", _select_policy(envs.observation_space))
    if cls is REINFORCE and inherited_settings:
        learning_rates = migrations.FORMAT_1_RATES.get(policy, {})
        arguments = {
            name: rate for name, rate in learning_rates.items() if name not in inherited_settings
        } | arguments
    model = cls(policy, envs, seed=job.seed, **copy.deepcopy(arguments))
    # SB3 seeds env i with seed + i, so runs with adjacent seeds would share most env seeds.
    envs.seed(job.seed * envs.num_envs % 2**31)
    if not model.verbose and model.tensorboard_log is None:
        model.set_logger(Logger(None, []))  # SB3's default logger creates a temporary directory
    return model


def _select_policy(observation_space: spaces.Space[Any]) -> str:
    if isinstance(observation_space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observation_space) else "MlpPolicy"
