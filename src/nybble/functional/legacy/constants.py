"""Small names that programs have imported from `bitsandbytes.functional`."""

from math import prod

import torch
from torch import Tensor

from nybble.formats.codebooks import create_dynamic_map

__all__ = ["C", "dtype2bytes", "name2qmap", "prod"]

C = 127.0  # the largest int8 code
dtype2bytes = {
    dtype: dtype.itemsize
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.int8)
}
name2qmap: dict[str, Tensor] = {"dynamic": create_dynamic_map()}
