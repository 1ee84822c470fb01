"""gpt-oss' experts: E2M1 floats, with a power of two for each 32.

`_blocks` is uint8 [experts, out, in / 32, 16], and `_scales` [experts, out, in / 32].
"""

import torch

from nybble.formats.weights.grouped import grouped
from nybble.models.readers import stored
from nybble.models.readers.stored import Settings, Tensors, Weights, take

_GROUP_SIZE = 32


def check(settings: Settings) -> None:
    """It has no variants."""


def read(settings: Settings, tensors: Tensors) -> Weights:
    for key in stored.stems(tensors, "_blocks"):
        blocks = take(tensors, f"{key}_blocks", torch.uint8, None, None, None, _GROUP_SIZE // 2)
        experts, rows, groups, _ = blocks.shape
        scales = take(tensors, name := f"{key}_scales", torch.uint8, experts, rows, groups)
        codes, scales = blocks.view(experts * rows, -1), stored.finite(name, scales).flatten(0, 1)
        shape = experts, rows, groups * _GROUP_SIZE
        yield key, grouped(shape, 4, _GROUP_SIZE, is_float=True, codes=codes, scales=scales)
