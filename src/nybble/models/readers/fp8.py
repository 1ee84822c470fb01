"""FP8 weights with a scale for the tensor, for each row or for each block.

The scales are `weight_scale` or `weight_scale_inv`. Both multiply, whatever the name says, but in
GPTQModel's checkpoints they divide.
"""

import torch
from torch import Tensor

from nybble.formats.scales import FLOAT_DTYPES
from nybble.formats.untrusted import brief
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import grouped
from nybble.models.readers import stored
from nybble.models.readers.stored import Settings, Tensors, Weights, take

SCALE_DTYPES = (*FLOAT_DTYPES, torch.uint8, torch.float8_e8m0fnu)


def check(settings: Settings) -> None:
    stored.setting(settings, "fmt", ("e4m3",), "e4m3")
    stored.setting(settings, "weight_scale_semantics", ("inverse",), "inverse")
    if (block := settings.get("weight_block_size")) is not None:
        block_of(block)


def block_of(sizes: object) -> tuple[int, int]:
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise ValueError(f"its blocks must have two sizes, got {brief(sizes)}")
    return stored.group_size_of(sizes[0]), stored.group_size_of(sizes[1])


def take_floats(tensors: Tensors, key: str) -> Tensor:
    floats = take(tensors, key, torch.float8_e4m3fn)
    if floats.dim() not in (2, 3):
        raise ValueError(f"{key} has shape {tuple(floats.shape)}, but must be a matrix or a stack")
    return stored.finite(key, floats)


def float_weight(floats: Tensor, scales: Tensor, group_size: int) -> PackedWeight:
    codes = floats.view(torch.uint8).flatten(0, -2)
    return grouped(floats.shape, 8, group_size, is_float=True, codes=codes, scales=scales)


def read(settings: Settings, tensors: Tensors) -> Weights:
    for key in [key for key, x in tensors.items() if x.is_floating_point() and x.itemsize == 1]:
        if key.endswith(("_scale", "_scale_inv")):
            continue
        floats = take_floats(tensors, key)
        name = f"{key}_scale" if f"{key}_scale" in tensors else f"{key}_scale_inv"
        scales = take(tensors, name, SCALE_DTYPES)
        if settings.get("weight_scale_semantics"):
            scales = 1 / stored.finite(name, scales).float()
        if sizes := settings.get("weight_block_size"):
            block = block_of(sizes)
        else:
            block = int(scales.numel() > floats.shape[:-2].numel()), 0
        scales = stored.for_each_row(name, scales, floats.shape, block)
        yield key, float_weight(floats, scales, block[1])
