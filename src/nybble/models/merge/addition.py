"""Adding a LoRA's product to the weights of its base."""

import collections
import functools
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from nybble.internals.transformers import float32_names
from nybble.models.annotations import AdaptedModel
from nybble.models.hub import stored_config
from nybble.models.hub.deferred import Deferred, deferred_in, place, values_of
from nybble.models.merge.deferring import defer_decoding, merge_and_defer, parameter_adapters
from nybble.models.merge.survival import sketch
from nybble.models.quantize.dequantize import (
    dequantize_model,
    float_layer,
    float_weight,
    is_quantized,
)
from nybble.models.quantize.selection import is_conv1d, is_linear

Sketches = dict[str, tuple[Tensor, Tensor]]  # of each adapted weight, before and after


def check_mergeable(config: Any) -> None:
    """Raise if peft's configuration shows that its adapter cannot be merged."""
    if not isinstance(config, sys.modules["peft"].LoraConfig):
        raise ValueError(f"only LoRA adapters can be merged, not {config.peft_type.value}")
    if getattr(config, "alora_invocation_tokens", None):
        raise ValueError("an activated LoRA applies to some tokens only, and cannot be merged")


def adapted_layers(model: AdaptedModel) -> dict[str, Any]:
    """Return the layers with an active adapter, having checked that they can be merged."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        raise TypeError(f"model must be a peft.PeftModel, got {type(model).__name__}")
    for name in model.active_adapters:
        check_mergeable(model.peft_config[name])
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"cannot merge: {name} is on the meta device")
        if "lora_" in name and not parameter.isfinite().all():
            raise ValueError(f"cannot merge: {name} holds NaN or infinite values")
    layers = {
        name: module
        for name, module in model.get_base_model().named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
        and any(x in module.r for x in module.active_adapters)
    }
    if not layers:
        raise ValueError("the model has no active adapter; was it merged already?")
    if any(layer.merged or layer.disable_adapters for layer in layers.values()):
        raise ValueError("the adapter is merged or disabled; undo that first")
    for name, layer in layers.items():
        if any(layer.lora_bias.values()) and getattr(layer.base_layer, "bias", None) is None:
            raise ValueError(f"cannot merge: the adapter has a bias, but {name} has none")
    return layers


def add_adapters(
    model: AdaptedModel, dtype: torch.dtype, gains: dict[str, float], defers: bool
) -> tuple[nn.Module, Sketches]:
    base = model.get_base_model()
    holders = collections.Counter(x for _, x in base.named_parameters(remove_duplicate=False))
    shared = {id(parameter) for parameter, count in holders.items() if count > 1}
    del holders  # each float weight is to be freed when it is done
    finite = {name for name, buffer in base.named_buffers() if buffer.isfinite().all()}
    sketches = {}
    for name, layer in adapted_layers(model).items():
        if (
            is_linear(layer.base_layer)
            or isinstance(layer.base_layer, nn.Embedding)
            or type(layer.base_layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
        ):
            merge = functools.partial(_merge_layer, dtype, gains.get(name, 1.0), shared)
            sketches[name] = merge_and_defer(layer, merge) if defers else merge(layer)
    if defers:
        defer_decoding(base, dtype, shared)
    dequantize_model(base, dtype)
    for layer in parameter_adapters(base):
        merge_and_defer(layer, _merge_stack, layer.parameter_name)
    for layer in base.modules():
        if hasattr(layer, "merged_adapters") and hasattr(layer, "base_layer") and not layer.merged:
            _write_to_copies(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of merged layers and ties, both seen to
        merged = model.merge_and_unload(safe_merge=True)
    stored_config.forget_broken_ties(merged)
    cast_floats(merged, dtype)
    buffers = [item for item in merged.named_buffers() if item[0] in finite]
    for name, tensor in (*merged.named_parameters(), *buffers):
        if not values_of(tensor).isfinite().all():
            advice = "; bfloat16 has the range for it" if dtype == torch.float16 else ""
            raise ValueError(f"{name} would hold NaN or infinite values in {dtype}{advice}")
    if stored_config.is_transformers_model(merged):
        setattr(merged.config, stored_config.MERGED_MARK, True)
    return merged, sketches


def _merge_layer(
    dtype: torch.dtype, gain: float, shared: set[int], layer: Any
) -> tuple[Tensor, Tensor]:
    """Add in float32 and round once. Returns sketches of the weight before and after."""
    import peft

    old = layer.base_layer
    values = float_weight(old, torch.float32)
    before = sketch(values)
    if is_quantized(old):
        layer.base_layer = float_layer(old, nn.Parameter(values, False))
        layer.base_layer._forward_hooks = old._forward_hooks
        if is_linear(old):  # peft's wrappers for bitsandbytes would quantize the sum
            layer.__class__ = peft.tuners.lora.Linear
            layer.fan_in_fan_out = is_conv1d(layer.base_layer)
    elif id(old.weight) in shared:  # a twin without the adapter stays as it is
        old.weight = nn.Parameter(old.weight.float(), old.weight.requires_grad)
    unmerged = layer.float().base_layer.weight.data
    _write_to_copies(layer)
    layer.merge()
    if gain != 1:
        layer.base_layer.weight.data = unmerged.lerp(layer.base_layer.weight.data, gain)
    after = sketch(float_weight(layer.base_layer, torch.float32))
    layer.base_layer.to(dtype)
    return before, after


def _merge_stack(layer: Any) -> None:
    _write_to_copies(layer)
    layer.merge()


def _write_to_copies(layer: Any) -> None:
    """peft adds in place, where a `Snapshot` or a tied twin holds the same memory."""
    for parameter in layer.get_base_layer().parameters():
        if not isinstance(parameter, Deferred):
            parameter.data = parameter.data.clone()


def float_dtype(model: nn.Module) -> torch.dtype:
    for name, parameter in model.named_parameters():
        if (
            type(parameter) is nn.Parameter
            and parameter.is_floating_point()
            and "lora_" not in name
        ):
            return parameter.dtype
    return torch.float32


def cast_floats(model: nn.Module, dtype: torch.dtype) -> None:
    """Like `Module.to`, but for what is computed rather than stored, such as rotary frequencies."""
    kept = [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
    ]
    patterns = float32_names(model, strict=True)
    if dtype == torch.float16:
        patterns += float32_names(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(f".{pattern}." in f".{name}." for pattern in patterns):
            kept.append(tensor)
    kept_ids = {id(tensor) for tensor in kept}
    for module, name, weight in deferred_in(model):
        if id(weight) not in kept_ids:
            place(module, name, weight.cast(dtype))
    model._apply(lambda x: x.to(dtype) if x.is_floating_point() and id(x) not in kept_ids else x)
    if stored_config.is_transformers_model(model):
        model.config.dtype = dtype
