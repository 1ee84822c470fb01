"""Turning quantized layers back into float ones: nybble's, and bitsandbytes' own."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from nybble import ops
from nybble.formats.quant_state import QuantState
from nybble.functional.four_bit import packed_operand
from nybble.functional.int8 import dequantize_rows
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.selection import is_conv1d
from nybble.nn.parametrize import quantized_attributes, remove_codes


def is_quantized(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    return getattr(weight, "quant_state", None) is not None or (
        weight is not None and weight.dtype == torch.int8
    )


def float_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """Return the values of the weight of a layer, quantized or not; a linear one's as [out, in]."""
    weight = layer.weight
    if (state := getattr(weight, "quant_state", None)) is not None:
        if not isinstance(state, QuantState):
            if weight.shape[-1] != 1:
                return _weight_by_products(layer).to(dtype)
            state = QuantState.from_dict(state.as_dict(packed=True), weight.device)
        return ops.dequantize_4bit(*packed_operand(weight.data, state), dtype)
    if weight.dtype == torch.int8:
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        return dequantize_rows(weight.data, scales, dtype)
    return (weight.detach().T if is_conv1d(layer) else weight.detach()).to(dtype)


@torch.no_grad()
def _weight_by_products(layer: Any) -> Tensor:
    """For a layer that bitsandbytes has repacked for its CPU kernel, which alone can read it."""
    bias, layer.bias = layer.bias, None
    try:
        return layer(torch.eye(layer.in_features, device=layer.weight.device)).T.contiguous()
    finally:
        layer.bias = bias


def float_layer(layer: Any, weight: nn.Parameter) -> nn.Module:
    """Return the plain layer that `layer` stands in for, around `weight` as [out, in]."""
    plain: nn.Module
    with torch.device("meta"):
        if isinstance(layer, nn.Embedding):
            plain = nn.Embedding(weight.shape[0], weight.shape[1], layer.padding_idx)
            plain._buffers = layer._buffers
            plain._non_persistent_buffers_set = layer._non_persistent_buffers_set
        elif getattr(layer, "source_cls", nn.Linear).__name__ == "Conv1D":
            plain = sys.modules["transformers.pytorch_utils"].Conv1D(*weight.shape)
            weight = nn.Parameter(weight.T.contiguous(), weight.requires_grad)
        else:
            plain = nn.Linear(weight.shape[1], weight.shape[0])
    plain.weight = weight
    if not isinstance(layer, nn.Embedding):
        plain.register_parameter("bias", layer.bias)
    return plain


def dequantize_model(model: nn.Module, dtype: torch.dtype) -> None:
    replacer = LayerReplacer(model)
    decoded: dict[Tensor, nn.Parameter] = {}  # ties are kept
    for module in list(model.modules()):
        if is_quantized(module):
            if (codes := module.get_parameter("weight")) not in decoded:
                decoded[codes] = nn.Parameter(float_weight(module, dtype), requires_grad=False)
            replacer.replace(module, float_layer(module, decoded[codes]), keeps_marks=False)
        for name in quantized_attributes(module):
            remove_codes(module, name, dtype)
