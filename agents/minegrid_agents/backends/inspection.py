"""Inspection of a policy that users may have subclassed, patched or modified."""

from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from torch import nn

from minegrid_agents.algorithm.update import get_statistic_sizes
from minegrid_agents.overrides import has_hooks, has_standard_layers, make_unmodified_check
from minegrid_agents.policies import MlpPolicy, TabularPolicy

_FORWARD_METHODS = (
    *("__call__", "forward", "_predict", "extract_features", "compute_outputs"),
    *("get_distribution", "evaluate_actions", "log_barrier", "predict_values", "_compute_values"),
    *("_compiled_call_impl", "set_training_mode", "_run_actor", "get_action_masks"),
    "_make_distribution",
)
_POLICY_CHECKS = [
    make_unmodified_check(cls, *_FORWARD_METHODS) for cls in (MlpPolicy, TabularPolicy)
]
_DISTRIBUTION_CHECKS = [
    make_unmodified_check(cls, "proba_distribution", "get_actions", "sample", "log_prob", "entropy")
    for cls in (CategoricalDistribution, DiagGaussianDistribution)
]


def is_softmax_or_gaussian(policy: MlpPolicy) -> bool:
    """Whether the policy provably uses `compute_outputs` only to parametrise one of these."""
    return (
        any(is_unmodified(policy) for is_unmodified in _POLICY_CHECKS)
        and any(is_unmodified(policy.action_dist) for is_unmodified in _DISTRIBUTION_CHECKS)
        and not has_hooks(policy)
    )


def validate_policy_shapes(policy: MlpPolicy) -> None:
    """Raise ValueError if the policy's arrays are inconsistent with its spaces or each other."""
    for name, statistic_size in get_statistic_sizes(policy.observation_space).items():
        array = getattr(policy, name)
        is_valid = type(array) is np.ndarray and array.dtype == np.float64 and array.flags.carray
        if not is_valid or array.shape != (statistic_size,):
            raise ValueError(f"policy.{name} must be a float64 array of {statistic_size:,} numbers")
    n_values, n_outputs = len(policy.value_table), spaces.flatdim(policy.action_space)
    if isinstance(policy, TabularPolicy):
        _validate_shape("theta", policy.theta, *[n_values, n_outputs][: 1 if n_outputs == 2 else 2])
        return
    if isinstance(policy.action_space, spaces.Box):
        _validate_shape("log_std", policy.log_std, n_outputs)
    for name, output_width in (("actor", n_outputs), ("value_net", 1)):
        network = getattr(policy, name)
        if network is not None and has_standard_layers(policy.features_extractor, network):
            layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
            hidden_widths = [len(layer.weight) for layer in layers[:-1]]
            layer_widths = [spaces.flatdim(policy.observation_space), *hidden_widths, output_width]
            for layer, (n_in, n_out) in zip(layers, pairwise(layer_widths), strict=False):
                _validate_shape(f"{name} has a layer whose weight", layer.weight, n_out, n_in)
                _validate_shape(f"{name} has a layer whose bias", layer.bias, n_out)


def _validate_shape(name: str, tensor: Any, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(
            f"policy.{name} has shape {tuple(tensor.shape)}, but the policy's spaces need {shape}"
        )
