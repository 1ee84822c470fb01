"""Blockwise 8-bit quantization with any 256-entry code."""

import torch
from torch import Tensor

from nybble.formats.codebooks import CODE_SIZE
from nybble.formats.scales import Scales, block_count, check_blocksize, check_sized
from nybble.ops.checks import check_dtype, check_float
from nybble.ops.op import Output, define_op


def _check_code(code: Tensor) -> None:
    check_sized("code", code, torch.float32, CODE_SIZE, "one for each byte value")


@define_op("(Tensor values, Tensor code, int blocksize, Tensor? noise) -> (Tensor, Tensor)")
def quantize_blockwise(
    values: Tensor, code: Tensor, blocksize: int, noise: Tensor | None
) -> tuple[Output, ...]:
    """Return uint8 codes shaped like `values`, and each block's largest magnitude.

    A value times the reciprocal of its block's absmax gets the nearest entry of `code`, which
    need not be sorted; ties go to the lower entry. With `noise`, uniforms that repeat along the
    values, it gets one of its two neighbours, the nearer one more often.
    """
    check_float("the tensor to quantize", values.dtype)
    check_blocksize(blocksize)
    _check_code(code)
    if noise is not None:
        check_dtype("rand", noise, torch.float32)
        if noise.numel() == 0:
            raise ValueError("rand is empty")
    return (values.shape, torch.uint8), ((block_count(values.numel(), blocksize),), torch.float32)


@define_op("(Tensor values, Tensor code, int blocksize) -> (Tensor, Tensor, Tensor, Tensor)")
def quantize_centered(values: Tensor, code: Tensor, blocksize: int) -> tuple[Output, ...]:
    """Return a copy of `code`, what `quantize_blockwise` does for float32 `values` less an offset,
    and the offset. Made apart, the copy would cost a GPU another launch.

    `code` must ascend; a GPU is quick only with the signed dynamic map.

    The offset is their sum times the reciprocal of their number, in float64 where the device has
    it. If float32 cannot hold the sum it is zero, so that one bad value spoils one block.
    """
    check_dtype("the tensor to quantize", values, torch.float32)
    check_blocksize(blocksize)
    _check_code(code)
    absmax = (block_count(values.numel(), blocksize),), torch.float32
    return (code.shape, torch.float32), (values.shape, torch.uint8), absmax, ((), torch.float32)


@define_op("(Tensor codes, Scales scales, Tensor code, ScalarType dtype) -> Tensor")
def dequantize_blockwise(
    codes: Tensor, scales: Scales, code: Tensor, dtype: torch.dtype
) -> tuple[Output, ...]:
    """Return `code[codes]` times each block's scale, computed in float32 and rounded to `dtype`."""
    check_dtype("the quantized tensor", codes, torch.uint8)
    check_float("the dequantized dtype", dtype)
    _check_code(code)
    scales.check(codes.numel())
    return ((codes.shape, dtype),)


@define_op("(Tensor values, Tensor code) -> Tensor")
def quantize_unscaled(values: Tensor, code: Tensor) -> tuple[Output, ...]:
    """Return the uint8 index of the entry of `code` that is nearest to each value as it is."""
    check_float("the tensor to quantize", values.dtype)
    _check_code(code)
    return ((values.shape, torch.uint8),)


@define_op("(Tensor codes, Tensor code) -> Tensor")
def dequantize_unscaled(codes: Tensor, code: Tensor) -> tuple[Output, ...]:
    """Return `code[codes]`, float32."""
    check_dtype("the quantized tensor", codes, torch.uint8)
    _check_code(code)
    return ((codes.shape, torch.float32),)
