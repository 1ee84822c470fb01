"""Blockwise 8-bit quantization."""

import functools

import torch
from torch import Tensor

from nybble.backends.centered import center_and_quantize
from nybble.backends.native.arguments import DTYPES, pointer, scale_arguments
from nybble.backends.native.library import LibraryFor
from nybble.formats.scales import Scales


def quantize_blockwise(
    library_for: LibraryFor,
    values: Tensor,
    code: Tensor,
    blocksize: int,
    noise: Tensor | None,
    codes: Tensor,
    absmax: Tensor,
) -> None:
    library_for(values).call(
        "quantize_blockwise",
        *(values.data_ptr(), DTYPES[values.dtype], values.numel(), code.data_ptr(), blocksize),
        *(pointer(noise), 0 if noise is None else noise.numel()),
        *(codes.data_ptr(), absmax.data_ptr()),
    )


def quantize_centered(
    library_for: LibraryFor, values: Tensor, code: Tensor, blocksize: int, *results: Tensor
) -> None:
    quantize = functools.partial(quantize_blockwise, library_for)
    center_and_quantize(quantize, values, code, blocksize, *results)


def dequantize_blockwise(
    library_for: LibraryFor,
    codes: Tensor,
    scales: Scales,
    code: Tensor,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    library_for(codes).call(
        "dequantize_blockwise",
        *(codes.data_ptr(), codes.numel(), *scale_arguments(scales), code.data_ptr()),
        *(out.data_ptr(), DTYPES[dtype]),
    )


BINDINGS = (quantize_blockwise, quantize_centered, dequantize_blockwise)
