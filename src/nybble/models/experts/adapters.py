"""peft's LoRA on `target_parameters`, where those are packed stacks.

peft looks for plain parameters, and adds the adapter to a dense copy of each at every call. So it
is shown stand-ins while it looks, and its factors are then multiplied beside the packed weight.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from nybble.internals.peft import delta_factors
from nybble.models.experts.stack import Stack, stacks_of


@contextlib.contextmanager
def _holding(module: Any, values: dict[str, Tensor]) -> Iterator[None]:
    """Let `module` be a plain one for a while, with these `values` for its packed stacks."""
    kind, held = type(module), module.parametrizations
    module.__class__ = type_before_parametrizations(module)
    del module._modules["parametrizations"]
    # The order decides how peft nests its wrappers, and so the names in an adapter's file.
    for name in sorted(values, key=lambda name: name == "down_proj"):
        module._parameters[name] = nn.Parameter(values[name], requires_grad=False)
    try:
        yield
    finally:
        for name in values:
            del module._parameters[name]
        module.__class__, module._modules["parametrizations"] = kind, held


def injecting(inject: Callable[..., Any], tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as undoing:
        for module in list(model.modules()):
            if weights := {name: getattr(module, name) for name in stacks_of(module)}:
                stand_ins = {
                    name: torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
                    for name, x in weights.items()
                }
                undoing.enter_context(_holding(module, stand_ins))
        return inject(tuner, model, *args, **kwargs)


def activating(activate: Callable[..., Any], wrapper: Any, adapters: list[str]) -> Any:
    if (found := stacks_of(wrapper.get_base_layer()).get(wrapper.parameter_name)) is None:
        return activate(wrapper, adapters)
    updates = [delta_factors(wrapper, name) for name in adapters if name in wrapper.lora_A]
    return _updated(found[0], tuple(updates))


@contextlib.contextmanager
def _updated(stack: Stack, updates: tuple[tuple[Tensor, Tensor], ...]) -> Iterator[None]:
    stack.updates = updates
    try:
        yield
    finally:
        stack.updates = ()


def merging(merge: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """As peft does for 4-bit linear layers: decode, add, and quantize again."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    if (found := stacks_of(module).get(name)) is None:
        return merge(wrapper, *args, **kwargs)
    (stack, codes), before = found, list(wrapper.merged_adapters)
    with _holding(module, {name: stack.values(codes, stack.dtype)}):
        merge(wrapper, *args, **kwargs)
        merged = getattr(module, name).data
    if wrapper.merged_adapters != before:
        warnings.warn(
            "rounding packed experts again may undo much of an adapter; nybble.merge_lora keeps it",
            stacklevel=1,
        )
        codes.data = stack.load(name, merged, {}, codes)
