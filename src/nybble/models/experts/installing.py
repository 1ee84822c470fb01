"""Giving a module of fused experts a packed stack, and taking it back."""

import copy
import functools
from typing import Any

import torch

from nybble.formats.weight import PackedWeight
from nybble.internals.peft import around_parameter_adapters
from nybble.internals.transformers import (
    experts_implementation,
    has_experts_interface,
    register_experts,
    use_experts,
)
from nybble.models.experts import adapters
from nybble.models.experts.mixing import mix_experts
from nybble.models.experts.stack import Stack, swapped
from nybble.nn.parametrize import register_codes

_NAME = "nybble"  # among transformers' implementations of experts


@functools.cache
def enable() -> None:
    """Teach transformers and peft about packed stacks. Other weights are treated as before."""
    register_experts(_NAME, mix_experts)
    around_parameter_adapters(adapters.injecting, adapters.activating, adapters.merging)


def install_stack(
    module: Any,
    name: str,
    weight: PackedWeight,
    transposed: bool,
    compute_dtype: torch.dtype | None,
) -> None:
    """Put `weight` in the place of the float parameter `name`. `transposed` is as for `Stack`."""
    floats = getattr(module, name)
    if (shape := swapped(weight.shape) if transposed else weight.shape) != floats.shape:
        raise ValueError(f"{name} has shape {tuple(floats.shape)}, but its codes {tuple(shape)}")
    enable()
    stack = Stack(weight, floats.dtype, transposed, compute_dtype)
    register_codes(module, name, weight.codes, stack)
    if has_experts_interface(module) and (old := experts_implementation(module.config)) != _NAME:
        module.config = copy.deepcopy(module.config)  # other blocks may keep their floats
        module.config.experts_for_floats = old
        use_experts(module.config, _NAME)


def restore_implementation(module: Any) -> None:
    """For a module whose stacks are floats again."""
    if has_experts_interface(module) and experts_implementation(module.config) == _NAME:
        use_experts(module.config, vars(module.config).pop("experts_for_floats"))
