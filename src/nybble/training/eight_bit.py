"""Large products with a packed weight, in 8 bits.

The weight is decoded to 8 bits with a scale for each of its rows, and each row of the input gets a
scale too. In the backward product the weight's scales lie along the sum, so they go into the input.
"""

import torch
from torch import Tensor

from nybble import ops
from nybble.backends.nvidia import capability
from nybble.backends.reference.eight_bit import has_fp8
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.int8 import Int8, with_scales
from nybble.ops.eight_bit import has_one_pass, recode

COMPUTES = "fp8", "int8"
MIN_ROWS = 512  # for fewer, decoding the weight to 8 bits takes longer than it saves
_MIN_FUSED_ROWS, _MIN_FUSED_OUTPUTS = 256, 6144  # of the FP8 kernel that decodes as it multiplies
_OUTLIER = 6.0  # columns of an input that reach this stay in floating point, as in LLM.int8
_FP8_MULTIPLE = 16  # of the sizes that the vendor's product takes


def available(compute: str, weight: PackedWeight) -> str:
    """Return `compute`, or int8 if this weight cannot have FP8 on its device."""
    fits = (weight.shape[0] | weight.shape[1]) % _FP8_MULTIPLE == 0
    return compute if fits and has_fp8(weight.codes.device) else "int8"


def pays(compute: str, x: Tensor, outputs: int, transpose: bool) -> bool:
    """Whether the product with `x` is large enough to gain from 8 bits."""
    if (rows := x.shape[:-1].numel()) >= MIN_ROWS:
        return True
    is_large = rows >= _MIN_FUSED_ROWS and outputs >= _MIN_FUSED_OUTPUTS
    return is_large and transpose and compute == "fp8" and capability(x.device) == 90


def product(x: Tensor, weights: tuple[PackedWeight, ...], transpose: bool, compute: str) -> Tensor:
    """Like `ops.joined_linear`."""
    is_fp8 = all(available(compute, weight) == "fp8" for weight in weights)
    if is_fp8 and has_one_pass(weights[0]):
        return ops.fp8_linear_4bit(x, weights, transpose)
    codes, scales = recode(weights, is_fp8, not transpose)
    if is_fp8:
        return ops.fp8_linear(x, codes, scales, not transpose)
    if transpose:
        return ops.linear(x, with_scales(codes, scales, Int8.of(_OUTLIER, True)), None, True)
    largest = scales.max().clamp(min=torch.finfo(torch.float32).tiny)
    shares = (scales / largest).to(x.dtype)  # the scales themselves could underflow float16
    matrix = with_scales(codes, largest.repeat(len(codes)), Int8.of(0.0, True))
    return ops.linear(x * shares, matrix, None, True)
