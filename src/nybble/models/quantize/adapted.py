"""peft knows bitsandbytes' layers. It would take the codes of nybble's other layers for floats."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nybble import ops
from nybble.errors import ModelError
from nybble.internals.peft import around_layer_adapters
from nybble.nn.quantized_layer import QuantizedLayer


@functools.cache
def teach_peft() -> None:
    around_layer_adapters(_decoding, _merging)


def _packed(layer: Any) -> Any:
    is_generic = isinstance(layer, QuantizedLayer) and type(layer).__module__ == "nybble.nn.layers"
    return layer.packed_weight() if is_generic else None


def _decoding(decode: Callable[..., Any], layer: Any) -> Any:
    return ops.dequantize(weight, torch.float32) if (weight := _packed(layer)) else decode(layer)


def _merging(merge: Callable[..., None], adapted: Any, *args: Any, **kwargs: Any) -> None:
    if _packed(adapted.get_base_layer()):
        raise ModelError("peft cannot merge into these packed weights; use nybble.merge_lora")
    merge(adapted, *args, **kwargs)
