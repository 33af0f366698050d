"""The policies: an SB3 features extractor, a network and an SB3 distribution, and a critic."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from io import BytesIO
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from gym_minegrid.validation import validate_bool, validate_choice, validate_float, validate_int
from minegrid_agents.algorithm.episodes import MASKED_LOGIT, BoolArray, FloatArray
from minegrid_agents.algorithm.estimator import get_rms
from minegrid_agents.algorithm.update import STATISTICS, get_statistic_sizes
from minegrid_agents.overrides import has_standard_layers
from minegrid_agents.serialization import PathOrFile, write_file

OptimizerState = defaultdict[th.Tensor, Any]

MAX_WEIGHTS = 500_000_000  # 8 GB in float32, including gradients and Adam's two moments
MAX_ONE_HOT_SIZE = 1_000  # above this input size, column indexing is faster than a one-hot matmul


class MlpPolicy(BasePolicy):
    """A ReLU network with two hidden layers of 128, and a critic beside it.

    The critic is a table for Discrete observations and otherwise a second network.

    :param observation_space: Discrete, Box, MultiDiscrete or MultiBinary
    :param action_space: Discrete, MultiDiscrete, MultiBinary, or Box for a Gaussian
    :param lr_schedule: the learning rate, as a function of the progress remaining
    :param net_arch: the hidden layers' widths, or `dict(pi=..., vf=...)` to set each separately
    :param activation_fn: the activation's module class
    :param log_std_init: the Gaussian's initial log standard deviation, for Box actions
    :param ortho_init: start from orthogonal weights and zero biases, as SB3's A2C and PPO do
    :param share_features_extractor: whether a critic network uses the actor's extractor
    :param observation_masks: [observation, action]: the feasible actions; REINFORCE sets them
        from the env's tables
    :param kwargs: SB3's `features_extractor_class`, `features_extractor_kwargs`,
        `normalize_images`, `optimizer_class` and `optimizer_kwargs`
    """

    default_net_arch: ClassVar[dict[str, list[int]]] = {"pi": [128, 128], "vf": [64, 64]}
    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    advantage_rms: FloatArray
    return_rms: FloatArray
    value_table: FloatArray
    _batch_masks: BoolArray | None = None

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        log_std_init: float = 0.0,
        ortho_init: bool = False,
        share_features_extractor: bool = True,
        observation_masks: BoolArray | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("features_extractor_class", self.default_extractor)
        super().__init__(observation_space, action_space, **kwargs)
        self.net_arch = {**self.default_net_arch, **_parse_net_arch(net_arch)}
        self.activation_fn, self.observation_masks = activation_fn, observation_masks
        self.log_std_init = validate_float("log_std_init", log_std_init)
        self.ortho_init = validate_bool("ortho_init", ortho_init)
        self.share_features_extractor = validate_bool(
            "share_features_extractor", share_features_extractor
        )
        self._learning_rate = lr_schedule(1)
        self._validate_options()
        self._pending_optimizer_state: OptimizerState = defaultdict(dict)

        self.features_extractor = self.make_features_extractor()
        self.action_dist = distributions.make_proba_distribution(action_space)
        if (n_weights := self._count_weights()) > MAX_WEIGHTS:
            raise ValueError(
                f"a policy for {observation_space} would have {n_weights:,} weights, and the "
                f"limit is {MAX_WEIGHTS:,}; use fewer observations or a smaller net_arch"
            )
        self.actor = self._make_actor()
        self.value_net: nn.Sequential | None = None
        if not isinstance(observation_space, spaces.Discrete):
            features = self.features_extractor.features_dim
            self.value_net = nn.Sequential(
                *create_mlp(features, 1, self.net_arch["vf"], activation_fn)
            )
            if not share_features_extractor:
                self.vf_features_extractor = self.make_features_extractor()
        if ortho_init:  # with SB3's gains
            self.apply(partial(self.init_weights, gain=2**0.5))
            for network, gain in ((self.actor, 0.01), (self.value_net, 1)):
                if network:
                    self.init_weights(network[-1], gain)
        # The statistics are NumPy arrays on every device, since the estimator
        # updates them in place.
        for name, statistic_size in get_statistic_sizes(observation_space).items():
            setattr(self, name, np.zeros(statistic_size))

    @staticmethod
    def default_learning_rate(n_episodes: int, decays: bool) -> float:
        """Return the rate for `learning_rate=None`. A constant rate grows with the batch."""
        return 0.005 if decays else min(max(0.001, 3 * n_episodes / 8_000), 0.006)

    def scale_embedding(self, scale: float) -> None:
        """Rescale a new one-hot input layer to weights within ±`scale`. 0 leaves it as it is.

        torch's ±1/√n is so small that all observations start with nearly the same features.
        """
        is_one_hot = len(self.value_table) and type(self.features_extractor) is FlattenExtractor
        layers = [module for module in self.actor.modules() if isinstance(module, nn.Linear)]
        if scale and is_one_hot and len(layers) > 1 and not self.ortho_init:
            layers[0].weight.data *= scale * layers[0].in_features ** 0.5

    def _validate_options(self) -> None:
        for name in ("activation_fn", "optimizer_class"):
            if not callable(value := getattr(self, name)) or isinstance(value, nn.Module):
                raise TypeError(f"{name} must be a class, not {value!r}")
        required_spaces = {NatureCNN: spaces.Box, CombinedExtractor: spaces.Dict}
        extractor_class, space = self.features_extractor_class, self.observation_space
        if extractor_class in required_spaces and not isinstance(
            space, required_spaces[extractor_class]
        ):
            raise ValueError(
                f"{extractor_class.__name__} needs "
                f"{required_spaces[extractor_class].__name__} observations, "
                f"not {space}; use MlpPolicy for vectors, CnnPolicy for images, and "
                "MultiInputPolicy for a Dict"
            )
        if self.squash_output:
            raise ValueError("squash_output needs gSDE, which REINFORCE does not support")
        if self.optimizer_kwargs:  # validate eagerly, since the optimizer is built lazily
            self._make_optimizer([nn.Parameter(th.zeros(1, 1))])

    def _count_weights(self) -> int:
        n_features, outputs = (
            self.features_extractor.features_dim,
            spaces.flatdim(self.action_space),
        )
        network_widths = [[n_features, *self.net_arch["pi"], outputs]]
        if not isinstance(self.observation_space, spaces.Discrete):
            network_widths.append([n_features, *self.net_arch["vf"], 1])
        return sum(
            int(n_inputs) * int(n_outputs)
            for widths in network_widths
            for n_inputs, n_outputs in pairwise(widths)
        )

    def __getstate__(self) -> dict[str, Any]:
        # `action_dist` references non-leaf autograd tensors, which cannot be deep-copied.
        action_dist = copy.copy(self.action_dist)
        vars(action_dist).pop("distribution", None)
        return {**vars(self), "action_dist": action_dist}

    def save(self, path: PathOrFile) -> None:
        """Write the policy for `load`. A failed write leaves the previous file.

        :param path: a file name or an open file
        """
        super().save(buffer := BytesIO())  # type: ignore[arg-type]
        write_file(path, buffer.getvalue())

    def get_extra_state(self) -> th.Tensor:
        """Return the update's statistics, concatenated, for `state_dict`."""
        return th.from_numpy(np.hstack([getattr(self, name) for name in STATISTICS]))

    def set_extra_state(self, state: th.Tensor) -> None:
        """Restore the result of `get_extra_state`. Formats 1 and 2 end after `value_table`."""
        arrays = [getattr(self, name) for name in STATISTICS]
        components = np.split(state.cpu().numpy(), np.cumsum([len(array) for array in arrays[:-1]]))
        for array, component in zip(arrays, components, strict=True):
            array[:] = component if len(component) else 0

    def _make_actor(self) -> nn.Sequential:
        n_features, widths = self.features_extractor.features_dim, self.net_arch["pi"]
        hidden_layers = create_mlp(n_features, -1, widths, self.activation_fn)
        output_head = self.action_dist.proba_distribution_net([n_features, *widths][-1])
        if isinstance(output_head, tuple):
            output_head, self.log_std = output_head
            nn.init.constant_(self.log_std, self.log_std_init)
        return nn.Sequential(*hidden_layers, output_head)

    def _make_optimizer(self, parameters: Any) -> th.optim.Optimizer:
        optimizer_class: Any = self.optimizer_class
        optimizer: th.optim.Optimizer = optimizer_class(
            parameters, lr=self._learning_rate, **self.optimizer_kwargs
        )
        return optimizer

    @cached_property
    def optimizer(self) -> th.optim.Optimizer:  # type: ignore[override]
        """Built lazily, since importing torch's optimizers takes longer than most runs."""
        optimizer = self._make_optimizer(self.parameters())
        pending_state = self._pending_optimizer_state
        optimizer.state.update(
            {p: pending_state[p] for p in self.parameters() if p in pending_state}
        )
        pending_state.clear()
        return optimizer

    @property
    def has_optimizer(self) -> bool:
        """Whether `optimizer` has been built yet."""
        return "optimizer" in vars(self)

    @property
    def optimizer_state(self) -> OptimizerState:
        """The optimizer's state, which the compiled update keeps even before there is one."""
        return self.optimizer.state if self.has_optimizer else self._pending_optimizer_state

    def set_learning_rate(self, rate: float) -> None:
        """Set the learning rate of every parameter group, whether or not `optimizer` is built."""
        self._learning_rate = rate
        for group in self.optimizer.param_groups if self.has_optimizer else ():
            group["lr"] = rate

    def get_distribution(self, obs: PyTorchObs) -> distributions.Distribution:
        """The distribution π over the actions.

        :param obs: a batch of observations
        :return: an SB3 distribution, with a row for each observation
        """
        return self._make_distribution(self.compute_outputs(obs)[0])

    def evaluate_actions(
        self, obs: PyTorchObs, actions: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Evaluate the actions under the current policy, with gradients.

        :param obs: a batch of observations
        :param actions: the action taken at each
        :return: V(s) as `predict_values` gives it, log π(a|s), and the entropy
        """
        outputs, features = self.compute_outputs(obs)
        distribution = self._make_distribution(outputs)
        entropy = distribution.entropy()
        assert entropy is not None
        if isinstance(self.action_space, spaces.Box):
            actions = actions.reshape(outputs.shape)
        return self._compute_values(obs, features), distribution.log_prob(actions), entropy

    def log_barrier(self) -> th.Tensor:
        """The mean of log π over the feasible actions, at the observations last evaluated.

        A multi-component action sums them. A Gaussian's barrier is log σ, as in its entropy.

        Paper: Agarwal et al. (2021), "On the theory of policy gradient methods",
        https://arxiv.org/abs/1908.00261

        :return: the bonus at each observation
        """
        components: Any = self.action_dist.distribution
        if isinstance(self.action_space, spaces.Box):
            barrier_terms = components.scale.log()
        elif isinstance(self.action_space, spaces.MultiBinary):
            barrier_terms = nn.functional.logsigmoid(components.logits) - components.logits / 2
        else:
            components = components if isinstance(components, list) else [components]
            barrier_terms = th.stack(
                [_average_feasible(component.logits) for component in components], dim=1
            )
        barrier_sum: th.Tensor = barrier_terms.flatten(1).sum(dim=1)
        return barrier_sum

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        """Evaluate the critic.

        :param obs: a batch of observations
        :return: V(s) in units of reward, as float32 [observation, 1]
        """
        return self._compute_values(obs, None)

    def _compute_values(self, obs: PyTorchObs, features: th.Tensor | None) -> th.Tensor:
        if self.value_net is None:
            assert isinstance(obs, th.Tensor)
            values = self.value_table[obs.long().cpu().numpy().reshape(-1, 1)]
            return th.as_tensor(values.astype(np.float32), device=obs.device)
        if not self.share_features_extractor:
            features = self.extract_features(obs, self.vf_features_extractor)
        elif features is None:
            features = self.extract_features(obs, self.features_extractor)
        # `value_net` predicts in units of the returns' RMS, so hyperparameters are
        # invariant to the reward scale.
        outputs: th.Tensor = self.value_net(features)
        return outputs * get_rms(self.return_rms)

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """Select actions.

        :param obs: a batch of observations
        :param deterministic: return the mode instead of a sample
        :return: an action for each observation
        """
        actions = self.get_distribution(obs).get_actions(deterministic)
        return actions.reshape(-1, *self.action_space.shape or ())

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        actions: th.Tensor = self(observation, deterministic)
        return actions

    @contextmanager
    def use_action_masks(self, masks: BoolArray | None) -> Iterator[None]:
        """Apply `masks` [row, action] to the batch of observations evaluated in this context."""
        self._batch_masks = masks
        try:
            yield
        finally:
            self._batch_masks = None

    def get_action_masks(self, obs: Any) -> BoolArray | None:
        """Return the masks [row, action] that apply to a batch of observations, if any."""
        if self._batch_masks is not None or self.observation_masks is None:
            return self._batch_masks
        obs = th.as_tensor(obs).cpu().reshape(len(obs), -1)
        indices = obs[:, 0].long() if self.value_net is None else obs.argmax(dim=1)
        masks: BoolArray = self.observation_masks[indices.numpy()]
        return masks

    def compute_outputs(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        """Return the actor's masked logits or its means, and the features that it received."""
        outputs, features = self._run_actor(obs)
        if (masks := self.get_action_masks(obs)) is not None:
            outputs = th.where(th.tensor(masks, device=outputs.device), outputs, MASKED_LOGIT)
        return outputs, features

    def _run_actor(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        inverse_indices: th.Tensor | slice = slice(None)
        is_large = len(self.value_table) > MAX_ONE_HOT_SIZE
        if isinstance(obs, th.Tensor) and (is_large or len(obs) > 1) and self.is_tabular():
            unique_obs, inverse_indices = th.unique(obs.flatten(), return_inverse=True)
            if (
                is_large
                and type(first_layer := self.actor[0]) is nn.Linear
                and first_layer.bias is not None
            ):
                preactivations = (
                    first_layer.weight.index_select(1, unique_obs.long()).T + first_layer.bias
                )
                return self.actor[1:](preactivations)[inverse_indices], obs
            obs = unique_obs
        features = self.extract_features(obs, self.features_extractor)
        return self.actor(features)[inverse_indices], features

    def is_tabular(self) -> bool:
        """Whether the actor's output provably depends on a Discrete observation alone."""
        return self.value_net is None and has_standard_layers(self.features_extractor, self.actor)

    def _make_distribution(self, outputs: th.Tensor) -> distributions.Distribution:
        if isinstance(self.action_space, spaces.Box):
            return self.action_dist.proba_distribution(outputs, self.log_std)
        return self.action_dist.proba_distribution(outputs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameter_names = (
            "net_arch",
            "activation_fn",
            "log_std_init",
            "ortho_init",
            "share_features_extractor",
            "observation_masks",
            "features_extractor_class",
            "features_extractor_kwargs",
            "optimizer_class",
            "optimizer_kwargs",
        )
        arguments = {name: getattr(self, name) for name in parameter_names}
        return {
            **super()._get_constructor_parameters(),
            **arguments,
            "lr_schedule": self._dummy_schedule,
        }


def _average_feasible(log_probs: th.Tensor) -> th.Tensor:
    is_feasible = log_probs > MASKED_LOGIT / 2
    return (log_probs * is_feasible).sum(dim=1) / is_feasible.sum(dim=1)


def _parse_net_arch(net_arch: Any) -> dict[str, list[int]]:
    if net_arch is None:
        return {}
    components = net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "vf": net_arch}
    if not all(isinstance(widths, list | tuple) for widths in components.values()):
        raise TypeError(f"net_arch must be a list of widths or a dict of them, not {net_arch!r}")
    return {
        validate_choice("each key of net_arch", key, ("pi", "vf")): [
            validate_int("each width in net_arch", width, 1) for width in widths
        ]
        for key, widths in components.items()
    }


class CnnPolicy(MlpPolicy):
    """For images: SB3's NatureCNN, shared by the policy and the critic.

    Its parameters are those of `MlpPolicy`, with no hidden layers after the CNN by default.

    Paper: Mnih et al. (2015), "Human-level control through deep reinforcement learning",
    https://doi.org/10.1038/nature14236
    """

    default_net_arch: ClassVar[dict[str, list[int]]] = {"pi": [], "vf": []}
    default_extractor = NatureCNN

    @staticmethod
    def default_learning_rate(n_episodes: int, decays: bool) -> float:
        return 3e-4


class MultiInputPolicy(MlpPolicy):
    """For Dict observations: SB3's CombinedExtractor, then the network.

    Its parameters are those of `MlpPolicy`.
    """

    default_extractor = CombinedExtractor


class TabularPolicy(MlpPolicy):
    """A table `theta` that starts at 0 and learns by plain gradient ascent.

    With two actions it has one number per observation, and π(1|s) = σ(θ[s]). With more it is
    [observation, action], and the policy at s is softmax(θ[s]).

    :param observation_space: Discrete
    :param action_space: Discrete
    :param lr_schedule: the learning rate, as a function of the progress remaining
    :param kwargs: `optimizer_class`, by default SGD, and `optimizer_kwargs`; a network's
        arguments are ignored, with a warning
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        **kwargs: Any,
    ) -> None:
        if not all(isinstance(s, spaces.Discrete) for s in (observation_space, action_space)):
            raise ValueError(
                "TabularPolicy needs Discrete observations and actions, "
                f"not {observation_space} and {action_space}"
            )
        kwargs.setdefault("optimizer_class", th.optim.SGD)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        # Non-default values of these arguments do not raise, so that models saved
        # with them still load.
        defaults = {
            "net_arch": self.default_net_arch,
            "activation_fn": nn.ReLU,
            "ortho_init": False,
            "features_extractor_class": self.default_extractor,
        }
        if ignored_options := [
            name for name, value in defaults.items() if getattr(self, name) != value
        ]:
            message = f"TabularPolicy has no network, so it ignores {' and '.join(ignored_options)}"
            warnings.warn(message, stacklevel=2)

    @staticmethod
    def default_learning_rate(n_episodes: int, decays: bool) -> float:
        return 1.0

    def _count_weights(self) -> int:
        return spaces.flatdim(self.observation_space) * spaces.flatdim(self.action_space)

    def _make_actor(self) -> nn.Sequential:
        n_rows, n_columns = (
            spaces.flatdim(self.observation_space),
            spaces.flatdim(self.action_space),
        )
        self.theta = nn.Parameter(
            th.zeros(n_rows) if n_columns == 2 else th.zeros(n_rows, n_columns)
        )
        return nn.Sequential()

    def _run_actor(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        assert isinstance(obs, th.Tensor)
        logits = self.theta.index_select(0, obs.long().flatten())  # rejects negative indices
        return nn.functional.pad(logits[:, None], (1, 0)) if logits.ndim == 1 else logits, obs
