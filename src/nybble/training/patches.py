"""Giving single modules another `forward`. Their classes, and the tree of modules, stay.

A patch is a function of the module and its arguments. It keeps nothing of the module, so it also
serves a deep copy, and whatever is done to the module later. Where it cannot run, its attribute
`plain` does, or else the module's own `forward`.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from nybble.internals.forwards import EARLIER, forward_slot, has_own_forward, patch_of
from nybble.internals.pytorch import hooks_of, is_transformed
from nybble.internals.transformers import records_outputs

Patch = Callable[..., Any]


class Unserved(Exception):
    """Says why a module must run as it did before."""


@functools.cache
def _forward_for(patch: Patch, own: Callable[..., Any]) -> Callable[..., Any]:
    plain = getattr(patch, "plain", call_original)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses by itself, and `torch.func` needs derivatives that patches lack.
        if torch.compiler.is_compiling() or is_transformed():
            return plain(self, *args, **kwargs)
        return patch(self, *args, **kwargs)

    # Trainers read the signature. With `__wrapped__`, accelerate would unwrap the patch.
    vars(forward).update(nybble_patch=(patch, forward), __signature__=inspect.signature(own))
    return forward


def install(module: nn.Module, patch: Patch) -> None:
    remove(module)
    held, slot = vars(module), forward_slot(module)
    held[EARLIER] = held.get(slot)
    held[slot] = MethodType(_forward_for(patch, type(module).forward), module)


def remove(module: nn.Module) -> None:
    """A patch that another library has wrapped since cannot be reached, and stays."""
    if patch_of(module) is not None:
        held, slot = vars(module), forward_slot(module)
        del held[slot]
        if (earlier := held.pop(EARLIER)) is not None:
            held[slot] = earlier


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library has put its `forward` around a patch."""
    return EARLIER in vars(module) and patch_of(module) is None and has_own_forward(module)


def call_original(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (earlier := module.__dict__.get(EARLIER)) is not None:
        return earlier(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def is_altered(module: nn.Module) -> bool:
    """Whether calling `module` may do more than its class's `forward`, or a patch for it, does."""
    return has_own_forward(module) or not all(map(records_outputs, hooks_of(module)))


def check_unaltered(*modules: nn.Module) -> None:
    for module in modules:
        if is_altered(module):
            raise Unserved(f"a {type(module).__name__} has a hook, or a `forward` of its own")


def is_training(module: nn.Module) -> bool:
    """Reentrant checkpoints first run without gradients, and both runs must take the same way."""
    return module.training or torch.is_grad_enabled()
