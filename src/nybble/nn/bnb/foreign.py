"""Reading the weight of a layer that the original bitsandbytes has quantized."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble import ops
from nybble.formats.quant_state import QuantState
from nybble.formats.weights.four_bit import with_state
from nybble.functional.int8 import dequantize_rows


def is_quantized_by_bitsandbytes(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    return getattr(weight, "quant_state", None) is not None or (
        weight is not None and weight.dtype == torch.int8
    )


@torch.no_grad()
def foreign_values(layer: Any, dtype: torch.dtype) -> Tensor:
    weight = layer.weight
    if weight.dtype == torch.int8 and not hasattr(weight, "quant_state"):
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        return dequantize_rows(weight.data, scales, dtype)
    if weight.shape[-1] == 1:
        state = QuantState.from_dict(weight.quant_state.as_dict(packed=True), weight.device)
        return ops.dequantize(with_state(weight.data, state), dtype)
    # It has been repacked for bitsandbytes' CPU kernel, which alone can read it.
    bias, layer.bias = layer.bias, None
    try:
        return layer(torch.eye(layer.in_features, device=weight.device)).T.contiguous().to(dtype)
    finally:
        layer.bias = bias
