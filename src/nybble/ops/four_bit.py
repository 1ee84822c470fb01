"""Quantizing to NF4 and FP4."""

import torch
from torch import Tensor

from nybble.formats.four_bit import check_quant_type, packed_size
from nybble.formats.scales import block_count, check_blocksize
from nybble.moved import forward_to
from nybble.ops.checks import check_float
from nybble.ops.op import Output, define_op

__getattr__ = forward_to("ops.call_forms", "dequantize_4bit", "matmul_4bit")


@define_op("(Tensor values, str quant_type, int blocksize) -> (Tensor, Tensor)")
def quantize_4bit(values: Tensor, quant_type: str, blocksize: int) -> tuple[Output, ...]:
    """Return the nearest codes, packed in a flat uint8 tensor, and each block's absmax."""
    check_float("the tensor to quantize", values.dtype)
    check_quant_type(quant_type)
    check_blocksize(blocksize)
    count = values.numel()
    return ((packed_size(count),), torch.uint8), ((block_count(count, blocksize),), torch.float32)
