"""Records the outputs and gradients of a PyTorch trainer's policy and value heads.

A head is a `Linear` layer with one output, or one for each action. The recorder intervenes twice:

- It adds a fixed function of a head's input to its output, so that the policy is not uniform and
  values differ between observations.
- It reverts every optimizer step, so that values stay constant. Some steps instead add noise to
  the policy head's weights, which moves the probability ratios outside the clip range. Every fourth
  minibatch after that also has its values shifted, to test value clipping.
"""

from __future__ import annotations

import base64
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

DIRECTORY = Path(__file__).parent
INTERNAL_PATHS = (f"{Path(torch.__file__).parent}{os.sep}", __file__)
POLICY, VALUE = 1, 2  # bit flags: the heads that an autograd node depends on
MIN_ENV_EVENTS, MIN_PERTURBED_STEPS, MAX_BACKWARD_CALLS = 1200, 8, 6000
MAX_RECORDED_STEPS = 24  # maximum perturbed steps per update; further epochs add no information
# The first std keeps the KL divergence below a typical `target_kl`.
LOGIT_NOISE_STDS = (0.12, 0.35, 0.35)
VALUE_MEAN = 1.5  # nonzero, to distinguish centred returns from centred advantages
VALUE_SHIFT = 0.6  # exceeds typical value clip ranges
DIFFERENCE_NODES = ("SubBackward", "MseLoss", "SmoothL1Loss", "HuberLoss")
PRODUCT_NODES = ("MulBackward", "DotBackward", "MmBackward", "MvBackward")


def convert_to_numpy(tensor: Any) -> Any:
    """A float32 copy on the CPU. Under `vmap`, the mapped dimension comes first."""
    functorch = torch._C._functorch
    with torch._C._DisableFuncTorch():
        while functorch.is_batchedtensor(tensor):
            tensor = functorch.get_unwrapped(tensor).movedim(functorch.maybe_get_bdim(tensor), 0)
        return tensor.detach().to("cpu", torch.float32).numpy().copy()


def encode_array(array: Any) -> dict[str, Any]:
    encoded_bytes = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": encoded_bytes}


def find_caller() -> str:
    """The innermost `file:line` on the stack outside torch, this file and a module's methods."""
    frame: Any = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(INTERNAL_PATHS)
        or isinstance(frame.f_locals.get("self"), torch.nn.Module)
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def has_gradient(parameter: Any) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())


def inspect_graph(roots: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Probability ratios and undetached terms in a loss's autograd graph, and its parameters."""
    graph_summary: dict[str, Any] = {"exponentials": [], "clipped_ratios": [], "undetached": []}
    dependencies: dict[Any, int] = {None: 0}
    parameters, stack = [], [root.grad_fn for root in roots]
    while stack:
        node = stack.pop()
        if node in dependencies:
            continue
        input_nodes = [child for child, _ in node.next_functions]
        unvisited_nodes = [child for child in input_nodes if child not in dependencies]
        if unvisited_nodes:
            stack += [node, *unvisited_nodes]
            continue
        input_flags, node_name = [dependencies[child] for child in input_nodes], node.name()
        inherited_flags = POLICY * any(f & POLICY for f in input_flags) | VALUE * any(
            f & VALUE for f in input_flags
        )
        dependencies[node] = node.metadata.get("minegrid_head", inherited_flags)
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            parameters.append(node.variable)
        elif node_name.startswith(PRODUCT_NODES) and sorted(input_flags) == [POLICY, VALUE]:
            graph_summary["undetached"].append("advantage")
        elif node_name.startswith(DIFFERENCE_NODES) and input_flags == [VALUE, VALUE]:
            graph_summary["undetached"].append("target")
        elif (
            node_name == "ExpBackward0"
            and inherited_flags == POLICY
            and len(graph_summary["exponentials"]) < 8
        ):
            graph_summary["exponentials"].append(convert_to_numpy(node._saved_result).ravel())
        elif node_name == "ClampBackward1" and inherited_flags == POLICY:
            is_clip_range = 0.3 < (node._saved_min or 0) < 1 < (node._saved_max or 0) < 3
            if is_clip_range and input_nodes[0].name().startswith(("Exp", "Div")):
                graph_summary["clipped_ratios"].append(convert_to_numpy(node._saved_self).ravel())
    return graph_summary, parameters


class Recorder:
    """Writes `trace.json` and calls `stop` once it has recorded enough.

    :param stop: must not return; by default it waits for the supervisor to end the process
    """

    def __init__(self, stop: Callable[[], object] = lambda: time.sleep(60)) -> None:
        self.stop, self.config = stop, json.loads((DIRECTORY / "config.json").read_text())
        self.exit_stack, self.generator = ExitStack(), np.random.default_rng(0)
        self.outputs: list[dict[str, Any]] = []  # one record per call of a head or a distribution
        self.backward_calls: list[dict[str, Any]] = []
        self.current_backward: dict[str, Any] | None = None
        self.row_keys = self.policy_keys = np.zeros(0, np.int64)  # current observation keys
        self.heads: dict[Any, dict[str, Any]] = {}  # keyed by weight tensor
        self.projections: dict[Any, Any] = {}
        self.saved_parameters: list[list[tuple[Any, Any]]] = []  # `step` calls may nest
        self.graph_parameters: dict[Any, None] = {}
        self.optimizer_parameters: set[Any] = set()
        self.trained_keys: set[int] = set()
        self.action_std = 1.0
        self.is_std_differentiable = self.is_recurrent = self.is_repeating = False
        self.policy_version = self.update_count = self.event_count = self.perturbed_step_count = 0

    def install(self) -> None:
        for handle in (
            torch.nn.modules.module.register_module_forward_hook(self.record_forward),
            register_optimizer_step_pre_hook(self.save_parameters),
            register_optimizer_step_post_hook(self.revert_step),
        ):
            self.exit_stack.callback(handle.remove)
        self.wrap_function(torch.autograd, "backward", self.record_backward)
        if self.config["actions"] == "box":
            for name in ("Normal", "MultivariateNormal", "Beta"):
                distribution = getattr(torch.distributions, name)
                self.wrap_function(distribution, "__init__", self.tag_distribution)
                self.wrap_function(distribution, "log_prob", self.record_log_prob)
                self.wrap_function(distribution, "entropy", self.record_entropy)

    def wrap_function(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original_function = getattr(owner, name)
        setattr(
            owner,
            name,
            wraps(original_function)(lambda *a, **k: wrapper(original_function, *a, **k)),
        )
        self.exit_stack.callback(setattr, owner, name, original_function)

    def record_forward(self, module: Any, inputs: Any, output: Any) -> Any:
        self.is_recurrent |= isinstance(module, (torch.nn.RNNBase, torch.nn.RNNCellBase))
        if not (inputs and torch.is_tensor(inputs[0]) and torch.is_tensor(output)):
            return None
        features, observation_size = inputs[0], self.config["observation_size"]
        is_linear = isinstance(module, torch.nn.Linear)
        if is_linear and module.in_features == observation_size:
            if not self.outputs:
                (DIRECTORY / "forward_seen").touch()
            is_positive = convert_to_numpy(features).reshape(-1, observation_size) > 0
            self.row_keys = is_positive @ (1 << np.arange(observation_size, dtype=np.int64))
        elif not module._modules and features.shape[-1:] != (observation_size,):
            self.row_keys = getattr(features, "minegrid_keys", self.row_keys)
        if is_linear and module.out_features in (1, *self.config["policy_sizes"]):
            output = self.record_head(module, features, output)
        output.minegrid_keys = self.row_keys
        return output

    def record_head(self, module: Any, features: Any, output: Any) -> Any:
        head_role, weight = VALUE if module.out_features == 1 else POLICY, module.weight
        projection_key = (weight.shape, output.device)
        # Seed the noise by shape, so that copies of a head produce identical outputs.
        if projection_key not in self.projections:
            std = 0.3 if self.config["actions"] == "box" else 1.0
            std = std if head_role == POLICY else 0.6  # value normalisers clip at about ±5
            projection_matrix = np.random.default_rng(weight.shape).normal(0, std, weight.shape)
            self.projections[projection_key] = torch.tensor(
                projection_matrix.T, dtype=torch.float32
            ).to(output.device)
        features = features.detach().float()
        feature_norms = features.norm(dim=-1, keepdim=True) + 1e-6
        offsets = features / feature_norms @ self.projections[projection_key] + VALUE_MEAN * (
            head_role == VALUE
        )
        output = output + offsets.to(output.dtype)
        is_repeat = self.perturbed_step_count > 0 and self.trained_keys.issuperset(
            self.row_keys.tolist()
        )
        if is_repeat and self.perturbed_step_count > MAX_RECORDED_STEPS:
            self.policy_keys = self.row_keys[:0]
            return output
        output_kind = "value" if head_role == VALUE else "policy"
        if (
            head_role == VALUE
            and is_repeat
            and output.requires_grad
            and self.perturbed_step_count % 4 == 3
        ):
            output_kind, output = "shifted_value", output + VALUE_SHIFT
        values = convert_to_numpy(output).reshape(-1, module.out_features)
        if len(values) != len(self.row_keys):
            return output
        record = self.add_output(output_kind, self.row_keys, values)
        if head_role == POLICY:
            self.policy_keys = self.row_keys
        if output.requires_grad:
            head = self.heads.setdefault(weight, {"role": head_role, "pending": []})
            head["norms"] = feature_norms
            output.grad_fn.metadata["minegrid_head"] = head_role
            self.register_gradient_hook(output, record, head["pending"])
        return output

    def add_output(self, kind: str, keys: Any, values: Any, **extra_fields: Any) -> dict[str, Any]:
        record = {"kind": kind, "keys": keys, "values": values, "gradients": [], **extra_fields}
        record.update(time=time.monotonic_ns(), version=self.policy_version, caller=find_caller())
        self.outputs.append(record)
        return record

    def register_gradient_hook(
        self, tensor: Any, record: dict[str, Any], pending_gradients: list[Any]
    ) -> None:
        def record_gradient(gradient: Any) -> None:
            if self.current_backward is not None and gradient is not None:
                values = convert_to_numpy(gradient).reshape(len(record["keys"]), -1)
                gradient_record = {"call": len(self.backward_calls) - 1, "values": values}
                gradient_record.update(optimizers=[], is_effective=False)
                record["gradients"].append(gradient_record)
                pending_gradients.append(gradient_record)
                if record["kind"] == "policy":
                    self.current_backward["keys"].update(record["keys"].tolist())

        if tensor.requires_grad:
            tensor.register_hook(record_gradient)

    def tag_distribution(
        self, original_function: Any, distribution: Any, *args: Any, **kwargs: Any
    ) -> None:
        original_function(distribution, *args, **kwargs)
        distribution.minegrid_keys = self.policy_keys

    def record_log_prob(self, original_function: Any, distribution: Any, action_tensor: Any) -> Any:
        log_probs = original_function(distribution, action_tensor)
        keys = getattr(distribution, "minegrid_keys", ())
        if len(keys) and action_tensor.numel() == distribution.mean.numel() == 3 * len(keys):
            tensors = action_tensor, distribution.mean, distribution.stddev, log_probs
            action, mean, std, values = (
                convert_to_numpy(t).reshape(len(keys), -1) for t in tensors
            )
            if values.shape[1] <= 3:
                self.action_std = float(std.mean())
                self.is_std_differentiable |= distribution.stddev.requires_grad
                extra_fields = {"action": action, "z_score": (action - mean) / std}
                record = self.add_output("log_prob", keys, values, **extra_fields)
                record["is_reparameterised"] = action_tensor.requires_grad
                self.register_gradient_hook(log_probs, record, [])
        return log_probs

    def record_entropy(self, original_function: Any, distribution: Any) -> Any:
        entropy, keys = original_function(distribution), getattr(distribution, "minegrid_keys", ())
        if entropy.requires_grad and len(keys) and entropy.numel() % len(keys) == 0:
            self.register_gradient_hook(entropy, self.add_output("entropy", keys, None), [])
        return entropy

    def record_backward(
        self, original_function: Any, tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.outputs or self.current_backward is not None:
            return original_function(tensors, *args, **kwargs)
        event_count = sum(path.stat().st_size for path in DIRECTORY.glob("*.log"))
        event_count //= self.config["event_size"]
        if event_count > self.event_count:  # the env has stepped, so a new update begins
            if self.has_enough_data() and (self.update_count > 2 or self.policy_version):
                self.finish_trace()
            self.update_count += 1
            self.event_count, self.perturbed_step_count = event_count, 0
            self.trained_keys, self.is_repeating = set(), False
        for weight, head in self.heads.items():
            if not (weight.is_leaf and has_gradient(weight)):
                while head["pending"]:
                    head["pending"].pop()["is_cleared"] = True
        backward_call, parameters = inspect_graph(
            [tensors] if torch.is_tensor(tensors) else list(tensors)
        )
        self.graph_parameters.update(dict.fromkeys(parameters))
        backward_call.update(time=time.monotonic_ns(), caller=find_caller(), keys=set())
        self.backward_calls.append(backward_call)
        self.current_backward = backward_call
        try:
            return original_function(tensors, *args, **kwargs)
        finally:
            self.current_backward, keys = None, backward_call.pop("keys")
            self.is_repeating |= len(keys & self.trained_keys) > 0.9 * len(keys)
            self.trained_keys |= keys
            if len(self.backward_calls) >= MAX_BACKWARD_CALLS:
                self.finish_trace()

    def save_parameters(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.optimizer_parameters.update(parameters)
        self.saved_parameters.append([(p, p.detach().clone()) for p in parameters])

    def revert_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        parameter_snapshots = self.saved_parameters.pop()
        if self.saved_parameters:
            return
        # If `update_count` is odd, the first epoch uses the unperturbed rollout policy.
        should_perturb, was_perturbed = self.is_repeating or self.update_count % 2 == 0, False
        for parameter, previous_value in parameter_snapshots:
            head = self.heads.get(parameter)
            if head and head["pending"] and has_gradient(parameter):
                for gradient_record in head["pending"]:
                    gradient_record["optimizers"].append(id(optimizer))
                    gradient_record["maximize"] = bool(optimizer.param_groups[0].get("maximize"))
                    gradient_record["is_effective"] |= not parameter.equal(previous_value)
                del head["pending"][:-4096]
                if head["role"] == POLICY and should_perturb:
                    previous_value, was_perturbed = self.perturb_weight(head, previous_value), True
            parameter.data.copy_(previous_value)
        self.policy_version += was_perturbed
        self.perturbed_step_count += was_perturbed
        if self.has_enough_data() and self.perturbed_step_count >= MIN_PERTURBED_STEPS:
            self.finish_trace()

    def perturb_weight(self, head: dict[str, Any], weight: Any) -> Any:
        std = LOGIT_NOISE_STDS[self.perturbed_step_count % len(LOGIT_NOISE_STDS)]
        if self.config["actions"] == "box":
            std *= 0.6 * min(self.action_std, 1.0)
        noise = self.generator.normal(0, std / float(head["norms"].mean()), tuple(weight.shape))
        return head.setdefault("initial_weight", weight) + weight.new_tensor(noise)

    def has_enough_data(self) -> bool:
        return self.update_count >= 2 and self.event_count >= MIN_ENV_EVENTS

    def write_trace(self) -> None:
        if not self.backward_calls or (DIRECTORY / "trace.json").exists():
            return
        trace = {
            "outputs": self.outputs,
            "backward_calls": self.backward_calls,
            "is_recurrent": self.is_recurrent,
            "is_std_differentiable": self.is_std_differentiable,
            "has_optimizer": bool(self.optimizer_parameters),
            "unoptimized_shapes": [
                p.shape for p in self.graph_parameters if p not in self.optimizer_parameters
            ],
            "unused_shapes": [
                p.shape for p in self.optimizer_parameters if p not in self.graph_parameters
            ],
            "policy_head_count": sum(head["role"] == POLICY for head in self.heads.values()),
        }
        (DIRECTORY / "trace.partial").write_text(json.dumps(trace, default=encode_array))
        (DIRECTORY / "trace.partial").replace(DIRECTORY / "trace.json")

    def finish_trace(self) -> None:
        self.write_trace()
        self.exit_stack.close()
        self.stop()
