"""Detection of overridden methods and hooks, which a fast path would otherwise bypass."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_get_module_hooks = attrgetter(*(f"_{name}" for name in _HOOKS))
_get_global_hooks = attrgetter(*(f"_global_{name}" for name in _HOOKS))
_CALL_METHODS = ("forward", "__call__", "_call_impl", "_compiled_call_impl")


def make_unmodified_check(cls: type, *method_names: str) -> Callable[[Any], bool]:
    """Return a predicate: an object's methods `method_names` are those that `cls` has now.

    It is false for an overriding subclass, a patched class and a patched instance.
    """
    get_methods, name_set = attrgetter(*method_names), frozenset(method_names)
    original_methods = get_methods(cls)
    return lambda instance: (
        isinstance(instance, cls)
        and get_methods(type(instance)) == original_methods
        and name_set.isdisjoint(vars(instance))
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling this module would run a hook, its own or a global one."""
    return any(_get_module_hooks(module)) or any(_get_global_hooks(torch_module))


# These layer types compute each output row from its input row, independently of the batch.
_STANDARD_LAYER_CHECKS: dict[type, Callable[[Any], bool]] = {
    cls: make_unmodified_check(cls, *_CALL_METHODS)
    for cls in (
        *(FlattenExtractor, nn.Flatten, nn.Sequential, nn.Linear, nn.LayerNorm, nn.Identity),
        *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    )
}


def has_standard_layers(*modules: Any) -> bool:
    """Whether all modules and submodules are unpatched, deterministic and stateless."""
    for module in modules:
        is_unmodified = _STANDARD_LAYER_CHECKS.get(type(module))
        if not (is_unmodified and is_unmodified(module)) or has_hooks(module):
            return False
        if module._modules and not has_standard_layers(*module._modules.values()):
            return False
    return True
