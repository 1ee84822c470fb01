"""Large products on the 8-bit tensor cores.

Codes are int8, or the bytes of FP8 (E4M3) in an int8 tensor. A row's scale is the magnitude that
its largest code stands for, which is 127 for int8 and 448 for FP8.
"""

import torch
from torch import Tensor

from nybble.backends.reference.eight_bit import fp8_rows
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight
from nybble.ops.checks import check_dtype, check_features, check_float, check_matrix
from nybble.ops.decoder import check_like
from nybble.ops.int8 import int8_quantize_rows
from nybble.ops.joined import joined_shape
from nybble.ops.op import Output, define_op
from nybble.ops.weight import dequantize


def _has_whole_blocks(weight: PackedWeight) -> bool:
    if weight.format.dequantize_kernel != "dequantize_4bit" or len(weight.shape) != 2:
        return False
    return weight.shape[1] > 0 and weight.shape[1] % Scales.of(weight).blocksize == 0


def _recodable_shape(weights: tuple[PackedWeight, ...]) -> tuple[int, int]:
    shape = joined_shape(weights)
    if not _has_whole_blocks(weights[0]):
        raise ValueError("the weight must be a 4-bit matrix whose rows are whole blocks")
    return shape


@define_op("(PackedWeight[] weights, bool to_fp8, bool transpose) -> (Tensor, Tensor)")
def recode_4bit(
    weights: tuple[PackedWeight, ...], to_fp8: bool, transpose: bool
) -> tuple[Output, ...]:
    """Return the 8-bit codes of W, or of W.T, and for each row of W its largest block scale.

    W is the weights, one below the other.
    """
    shape = _recodable_shape(weights)
    return (shape[::-1] if transpose else shape, torch.int8), (shape[:1], torch.float32)


def has_one_pass(weight: PackedWeight) -> bool:
    """Whether a kernel decodes it straight to 8 bits."""
    return weight.codes.is_cuda and _has_whole_blocks(weight)


def recode(
    weights: tuple[PackedWeight, ...], to_fp8: bool, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Like `recode_4bit`, for any weights."""
    if has_one_pass(weights[0]):
        return recode_4bit(weights, to_fp8, transpose)
    parts = [dequantize(weight, torch.float32) for weight in weights]
    values = torch.cat(parts) if parts[1:] else parts[0]
    codes, scales = fp8_rows(values) if to_fp8 else int8_quantize_rows(values, 0.0)[:2]
    return codes.T.contiguous() if transpose else codes, scales


@define_op("(Tensor x, Tensor codes, Tensor scales, bool by_column) -> Tensor")
def fp8_linear(x: Tensor, codes: Tensor, scales: Tensor, by_column: bool) -> tuple[Output, ...]:
    """Return `x @ W.T` for the FP8 matrix W, after rounding each row of `x` to FP8.

    If the scales are `by_column` of W, they multiply `x` before it is rounded. A GPU's tensor cores
    need sizes of W that are multiples of 16.
    """
    check_float("the input", x.dtype)
    check_matrix("the input", x)
    check_matrix("codes", codes)
    check_dtype("codes", codes, torch.int8)
    check_features(x, codes.shape[1])
    check_like("scales", scales, (codes.shape[by_column],), torch.float32)
    if codes.shape[1] == 0:
        raise ValueError("fp8_linear needs at least one input feature")
    return (((x.shape[0], codes.shape[0]), x.dtype),)


@define_op("(Tensor x, PackedWeight[] weights, bool transpose) -> Tensor")
def fp8_linear_4bit(
    x: Tensor, weights: tuple[PackedWeight, ...], transpose: bool
) -> tuple[Output, ...]:
    """Like `joined_linear`, by way of `recode_4bit` and `fp8_linear`."""
    check_float("the input", x.dtype)
    check_matrix("the input", x)
    outputs, inputs = _recodable_shape(weights)[:: 1 if transpose else -1]
    check_features(x, inputs)
    return (((x.shape[0], outputs), x.dtype),)
