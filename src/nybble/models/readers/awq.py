"""AWQ with GEMM packing.

`qweight` is int32 [in, out / 8], `qzeros` [groups, out / 8], and `scales` [groups, out].
"""

import torch
from torch import Tensor

from nybble.formats.scales import FLOAT_DTYPES
from nybble.models.readers import stored
from nybble.models.readers.stored import Settings, Tensors, Weights, take


def check(settings: Settings) -> None:
    stored.setting(settings, "bits", (4,), 4)
    for name in ("version", "format", "checkpoint_format"):
        stored.setting(settings, name, ("gemm",), "gemm")
    stored.group_size_of(settings.get("group_size"))


def _by_output(words: Tensor) -> Tensor:
    """A word holds four even outputs, and then the odd ones."""
    return stored.fields_of(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)


def read(settings: Settings, tensors: Tensors) -> Weights:
    size = stored.group_size_of(settings.get("group_size", 128))
    for layer in stored.stems(tensors, ".qweight"):
        fields = _by_output(take(tensors, f"{layer}.qweight", torch.int32, None, None))
        rows, groups = len(fields), stored.groups_in(fields.shape[1], size)
        scales = take(tensors, key := f"{layer}.scales", FLOAT_DTYPES, groups, rows)
        zeros = _by_output(take(tensors, f"{layer}.qzeros", torch.int32, groups, rows // 8))
        factors = stored.finite(key, scales).T, zeros
        yield f"{layer}.weight", stored.integer_weight(fields, 4, size, *factors)
