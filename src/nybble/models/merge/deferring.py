"""Letting go of a weight that a merge has computed, and keeping only how to compute it again."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nybble.internals.peft import is_parameter_adapter
from nybble.models.experts.stack import stacks_of
from nybble.models.hub.deferred import Deferred, place, return_freed_memory, values_of
from nybble.models.quantize.dequantize import float_layer, float_weight, is_quantized
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.selection import is_linear
from nybble.nn.parametrize import remove_codes

T = TypeVar("T")


def merge_and_defer(layer: Any, merge: Callable[[Any], T], name: str = "weight") -> T:
    """Return `merge(layer)`, which changes the parameter `name` below this layer of peft's."""
    base = layer.get_base_layer()
    if not isinstance(getattr(base, name), Deferred) and not (
        is_quantized(base) and is_linear(base)
    ):
        return merge(layer)
    unmerged = _twin(layer)

    def merged(target: Any) -> T:
        if isinstance(weight := getattr(target.get_base_layer(), name), Deferred):
            place(target.get_base_layer(), name, values_of(weight))
        return merge(target)

    def again() -> Tensor:
        merged(twin := _twin(unmerged))
        return getattr(twin.get_base_layer(), name).data

    result, base = merged(layer), layer.get_base_layer()
    place(base, name, Deferred(again, getattr(base, name)))
    return_freed_memory(getattr(base, name))
    return result


def _twin(module: Any) -> Any:
    """Return a copy that shares only the tensors' memory, which a merge never writes to."""
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    twin._modules.update({key: _twin(x) for key, x in module._modules.items() if x is not None})
    for key, parameter in module._parameters.items():
        if type(parameter) is nn.Parameter:
            place(twin, key, parameter.data)
    return twin


def defer_decoding(model: nn.Module, dtype: torch.dtype, shared: set[int]) -> None:
    """`dequantize_model` for linear layers and experts. `shared` has the ids of tied weights."""
    replacer = LayerReplacer(model)
    for module in list(model.modules()):
        if is_quantized(module) and is_linear(module) and id(module.weight) not in shared:
            plain = _decoded(module, dtype)
            place(plain, "weight", Deferred(_reader(module, dtype), plain.weight))
            replacer.replace(module, plain, keeps_marks=False)
            return_freed_memory(plain.weight)
        for name, (stack, codes) in stacks_of(module).items():
            remove_codes(module, name, dtype)
            read = functools.partial(stack.values, codes, dtype)
            place(module, name, Deferred(read, getattr(module, name)))


def _decoded(layer: nn.Module, dtype: torch.dtype) -> Any:
    return float_layer(layer, nn.Parameter(float_weight(layer, dtype), requires_grad=False))


def _reader(layer: nn.Module, dtype: torch.dtype) -> Callable[[], Tensor]:
    twin = _twin(layer)
    return lambda: _decoded(twin, dtype).weight.data


def parameter_adapters(model: nn.Module) -> list[Any]:
    """Return peft's wrappers of deferred stacks of experts."""
    layers: list[Any] = list(filter(is_parameter_adapter, model.modules()))
    stacks = [getattr(layer.get_base_layer(), layer.parameter_name) for layer in layers]
    return [layer for layer, x in zip(layers, stacks, strict=True) if isinstance(x, Deferred)]
