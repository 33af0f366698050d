"""Whether the compiled backend is provably equivalent to torch for a policy, and if not, why."""

import sys
from itertools import chain
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from minegrid_agents.backends.compiled.backend import BETAS, EPSILON
from minegrid_agents.backends.inspection import is_softmax_or_gaussian
from minegrid_agents.overrides import has_standard_layers, make_unmodified_check
from minegrid_agents.policies import MlpPolicy, TabularPolicy

# Above this weight count, torch's matmul is faster than the compiled loops.
MAX_HIDDEN_WEIGHTS = 300_000
MOMENTS = ("exp_avg", "exp_avg_sq")

# Optimizer options that are not listed here must be disabled, unless they only
# select an implementation.
_DEFAULT_OPTIONS: dict[type, dict[str, Any]] = {
    th.optim.Adam: {"betas": BETAS, "eps": EPSILON},
    th.optim.SGD: {},
}
_IGNORED_OPTIONS = {"params", "param_names", "lr", "initial_lr", "foreach"}
_has_default_optimizer_methods = make_unmodified_check(
    MlpPolicy,
    "_make_optimizer",
    "set_learning_rate",
    "optimizer_state",
    "has_optimizer",
    "parameters",
)
_DEFAULT_OPTIMIZER_PROPERTY = vars(MlpPolicy)["optimizer"]


def get_parameters(policy: MlpPolicy) -> tuple[list[Any], list[Any]]:
    """Return the actor's and the critic's parameters, in layer order."""
    if isinstance(policy, TabularPolicy):
        return [policy.theta], []
    actor_parameters, critic_parameters = (
        _get_layer_parameters(policy.actor),
        _get_layer_parameters(policy.value_net),
    )
    if isinstance(policy.action_space, spaces.Box):
        actor_parameters.append(policy.log_std)
    return actor_parameters, critic_parameters


def _get_layer_parameters(network: nn.Sequential | None) -> list[Any]:
    linear_layers = list(network or ())[::2]  # linear layers alternate with activations
    return [parameter for layer in linear_layers for parameter in (layer.weight, layer.bias)]


def get_inference_fallback_reason(policy: MlpPolicy) -> str:
    """Return why the compiled networks cannot replace the policy's, as a clause, or ""."""
    observation_space, action_space = policy.observation_space, policy.action_space
    is_discrete = isinstance(observation_space, spaces.Discrete)
    if is_image_space(observation_space):
        return "the observations are images"
    if not isinstance(observation_space, spaces.Discrete | spaces.Box | spaces.MultiBinary):
        return f"the observations are {type(observation_space).__name__}"
    if not isinstance(
        action_space, spaces.Discrete if is_discrete else spaces.Discrete | spaces.Box
    ):
        return (
            f"the actions are {type(action_space).__name__}, "
            f"with {type(observation_space).__name__} observations"
        )
    if not is_softmax_or_gaussian(policy) or (policy.value_net is None) != is_discrete:
        return "the policy has overridden methods or hooks"
    networks = [policy.actor, *([] if policy.value_net is None else [policy.value_net])]
    extractors = [policy.features_extractor]
    if not (is_discrete or policy.share_features_extractor):
        extractors.append(policy.vf_features_extractor)
    only_flattens = {*map(type, extractors)} == {FlattenExtractor}
    if not (only_flattens and has_standard_layers(*extractors, *networks)):
        return "a layer is not one of torch's own, or has been patched or hooked"
    for network in [] if isinstance(policy, TabularPolicy) else networks:
        layer_types = [type(network), *map(type, network._modules.values())]
        expected_types = [nn.Sequential, *[nn.Linear, nn.ReLU] * (len(layer_types) // 2)][:-1]
        if len(layer_types) < 4 or layer_types != expected_types:
            return "a network is not Linear layers with ReLU between them"
        hidden_weights = _get_layer_parameters(network)[2::2]
        if sum(weight.numel() for weight in hidden_weights) > MAX_HIDDEN_WEIGHTS:
            return f"a network has over {MAX_HIDDEN_WEIGHTS:,} weights past its first layer"
    for tensor in chain(*get_parameters(policy)):
        if type(tensor) is not nn.Parameter or not tensor.is_cpu or tensor.dtype != th.float32:
            return "a weight or bias is missing, or is not float32 on the CPU"
    return ""


def get_training_fallback_reason(policy: MlpPolicy) -> str:
    """Return why the compiled backend cannot also replace autograd and the optimizer, or ""."""
    if fallback_reason := get_inference_fallback_reason(policy):
        return fallback_reason
    optimizer_property: Any = type(policy).optimizer
    if not (
        _has_default_optimizer_methods(policy) and optimizer_property is _DEFAULT_OPTIMIZER_PROPERTY
    ):
        return "the policy overrides how its optimizer is built or its learning rate is set"
    actor_parameters, critic_parameters = get_parameters(policy)
    parameter_ids = set(map(id, actor_parameters + critic_parameters))
    for parameter in actor_parameters + critic_parameters:
        has_hook = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        if has_hook or not parameter.requires_grad:
            return "a parameter is frozen or has a hook"
    if len(parameter_ids) < len(actor_parameters + critic_parameters):
        return "layers share their weights"
    if not _is_default_optimizer(policy, parameter_ids):
        return "the optimizer is not Adam or SGD at its default settings"
    for network in (actor_parameters, critic_parameters):
        optimizer_states = (policy.optimizer_state.get(parameter, {}) for parameter in network)
        if len({float(state.get("step", 0)) for state in optimizer_states}) > 1:
            return "the layers have taken different numbers of Adam steps"
    return ""


def _is_default_optimizer(policy: MlpPolicy, parameter_ids: set[int]) -> bool:
    optimizer_module = sys.modules["torch.optim.optimizer"]
    if (
        optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    ):
        return False
    if not (policy.has_optimizer or policy.optimizer_kwargs):
        return policy.optimizer_class in _DEFAULT_OPTIONS
    optimizer = policy.optimizer
    param_group, *other_groups = optimizer.param_groups
    return (
        _DEFAULT_OPTIONS.get(type(optimizer))
        == {
            key: value
            for key, value in param_group.items()
            if key not in _IGNORED_OPTIONS and value
        }
        and not other_groups
        and set(map(id, param_group["params"])) == parameter_ids
        and not {"step", "zero_grad"} & vars(optimizer).keys()
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    )
