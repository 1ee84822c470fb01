"""NF4 and FP4: quantization, and the product with a packed weight."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.formats.four_bit import check_quant_type, packed_size
from nybble.formats.scales import Scales, block_count, check_blocksize, check_sized
from nybble.ops.checks import check_bias, check_features, check_float
from nybble.ops.op import Output, define_op


def check_packed(packed: Tensor, scales: Scales, quant_type: str, shape: Sequence[int]) -> None:
    """Raise unless `packed` and `scales` describe a tensor of `shape`."""
    check_quant_type(quant_type)
    if shape and min(shape) < 0:
        raise ValueError(f"shape must hold sizes of zero or more, got {tuple(shape)}")
    count = math.prod(shape)
    purpose = "a byte for every two values of the state's shape"
    check_sized("the packed data", packed, torch.uint8, packed_size(count), purpose)
    scales.check(count)


@define_op("(Tensor values, str quant_type, int blocksize) -> (Tensor, Tensor)")
def quantize_4bit(values: Tensor, quant_type: str, blocksize: int) -> tuple[Output, ...]:
    """Return the nearest codes, packed in a flat uint8 tensor, and each block's absmax."""
    check_float("the tensor to quantize", values.dtype)
    check_quant_type(quant_type)
    check_blocksize(blocksize)
    count = values.numel()
    return ((packed_size(count),), torch.uint8), ((block_count(count, blocksize),), torch.float32)


@define_op(
    "(Tensor packed, Scales scales, str quant_type, SymInt[] shape, ScalarType dtype) -> Tensor"
)
def dequantize_4bit(
    packed: Tensor, scales: Scales, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Output, ...]:
    """Return table value times block scale, computed in float32 and rounded to `dtype`."""
    check_float("the dequantized dtype", dtype)
    check_packed(packed, scales, quant_type, shape)
    return ((shape, dtype),)


@define_op(
    "(Tensor x, Tensor packed, Scales scales, str quant_type, SymInt[] shape, Tensor? bias, "
    "bool transpose) -> Tensor"
)
def matmul_4bit(
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    transpose: bool,
) -> tuple[Output, ...]:
    """Return `x @ W.T + bias` if `transpose`, else `x @ W + bias`, for the packed matrix W.

    `x` has any rank. Sums are float32, and the result has the dtype of `x`.
    """
    check_float("the input", x.dtype)
    if len(shape) != 2:
        raise ValueError(f"the weight must be a matrix, but has shape {tuple(shape)}")
    check_packed(packed, scales, quant_type, shape)
    out_features, in_features = shape if transpose else reversed(shape)
    check_features(x, in_features)
    check_bias(bias, out_features)
    return (((*x.shape[:-1], out_features), x.dtype),)
