"""Turning quantized layers back into float ones: nybble's, and bitsandbytes' own."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from nybble import ops
from nybble.models.experts.installing import restore_implementation
from nybble.models.hub.stored_config import forget_in_config
from nybble.models.quantize.edits import allow_edits
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.selection import is_conv1d
from nybble.nn.bnb.foreign import foreign_values, is_quantized_by_bitsandbytes
from nybble.nn.parametrize import quantized_attributes, remove_codes
from nybble.nn.quantized_layer import QuantizedLayer


def is_quantized(layer: nn.Module) -> bool:
    if isinstance(layer, QuantizedLayer):
        return layer.packed_weight() is not None
    return is_quantized_by_bitsandbytes(layer)


def float_weight(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """Return the values of the weight of a layer, quantized or not; a linear one's as [out, in]."""
    if isinstance(layer, QuantizedLayer) and (packed := layer.packed_weight()) is not None:
        return ops.dequantize(packed, dtype)
    if is_quantized(layer):
        return foreign_values(layer, dtype)
    weight: Any = layer.weight
    return (weight.detach().T if is_conv1d(layer) else weight.detach()).to(dtype)


def float_layer(layer: Any, weight: nn.Parameter) -> nn.Module:
    """Return the plain layer that `layer` stands in for, around `weight` as [out, in]."""
    plain: nn.Module
    with torch.device("meta"):
        if isinstance(layer, nn.Embedding):
            plain = nn.Embedding(weight.shape[0], weight.shape[1], layer.padding_idx)
            plain._buffers = layer._buffers
            plain._non_persistent_buffers_set = layer._non_persistent_buffers_set
        elif getattr(layer, "source_cls", nn.Linear).__name__ == "Conv1D":
            plain = sys.modules["transformers"].Conv1D(*weight.shape)
            weight = nn.Parameter(weight.T.contiguous(), weight.requires_grad)
        else:
            plain = nn.Linear(weight.shape[1], weight.shape[0])
    plain.weight = weight
    if not isinstance(layer, nn.Embedding):
        plain.register_parameter("bias", layer.bias)
    return plain


def dequantize_model(model: nn.Module, dtype: torch.dtype) -> None:
    """Put float layers of `dtype` in the place of all quantized ones."""
    replacer = LayerReplacer(model)
    decoded: dict[Tensor, nn.Parameter] = {}  # ties are kept
    for module in list(model.modules()):
        if is_quantized(module):
            if (codes := module.get_parameter("weight")) not in decoded:
                decoded[codes] = nn.Parameter(float_weight(module, dtype), requires_grad=False)
            replacer.replace(module, float_layer(module, decoded[codes]), keeps_marks=False)
        for name in quantized_attributes(module):
            remove_codes(module, name, dtype)
        restore_implementation(module)
    forget_in_config(model)
    allow_edits(model)
