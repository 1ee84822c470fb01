"""NF4 and FP4."""

import torch
from torch import Tensor

from nybble.backends.reference.blocks import normalize, rescale, slabs
from nybble.formats.four_bit import encoding, get_4bit_type, packed_size
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight


def quantize_4bit(
    values: Tensor, quant_type: str, blocksize: int, packed: Tensor, absmax: Tensor
) -> None:
    search = encoding(quant_type)
    thresholds = absmax.new_tensor(search.thresholds)
    code_of_rank = packed.new_tensor(search.codes)
    for start, end in slabs(values.numel()):
        scaled = normalize(values.view(-1)[start:end], blocksize, absmax[start // blocksize :])
        codes = code_of_rank[torch.bucketize(scaled, thresholds)]
        pairs = codes[0::2] << 4 | codes[1::2]
        packed[start // 2 : packed_size(end)] = pairs[: packed_size(end - start)]


def dequantize_4bit(weight: PackedWeight, dtype: torch.dtype, out: Tensor) -> None:
    packed, scales = weight.codes, Scales.of(weight)
    table = get_4bit_type(weight.format.name, packed.device)
    for start, end in slabs(out.numel()):
        pairs = packed.view(-1)[start // 2 : packed_size(end)].int()
        codes = torch.stack([pairs >> 4, pairs & 15], dim=1).view(-1)[: end - start]
        out.view(-1)[start:end] = rescale(table[codes], scales, start)


def matmul_4bit(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, transpose: bool, out: Tensor
) -> None:
    matrix = x.new_empty(weight.shape, dtype=torch.float32)
    dequantize_4bit(weight, torch.float32, matrix)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        product = x.float() @ (matrix.T if transpose else matrix)
        out.copy_(product if bias is None else product + bias)


KERNELS = (quantize_4bit, dequantize_4bit, matmul_4bit)
