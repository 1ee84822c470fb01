"""NF4 and FP4."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.backends.native.arguments import DTYPES, bias_arguments, scale_arguments, table_argument
from nybble.backends.native.library import LibraryFor
from nybble.formats.scales import Scales


def quantize_4bit(
    library_for: LibraryFor,
    values: Tensor,
    quant_type: str,
    blocksize: int,
    packed: Tensor,
    absmax: Tensor,
) -> None:
    library_for(values).call(
        "quantize_4bit",
        *(values.data_ptr(), DTYPES[values.dtype], values.numel()),
        *(table_argument(quant_type), blocksize, packed.data_ptr(), absmax.data_ptr()),
    )


def dequantize_4bit(
    library_for: LibraryFor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    library_for(packed).call(
        "dequantize_4bit",
        *(packed.data_ptr(), out.numel(), *scale_arguments(scales), table_argument(quant_type)),
        *(out.data_ptr(), DTYPES[dtype]),
    )


def matmul_4bit(
    library_for: LibraryFor,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    transpose: bool,
    out: Tensor,
) -> None:
    outputs, inputs = shape if transpose else reversed(shape)
    library_for(x).call(
        "matmul_4bit",
        *(x.data_ptr(), DTYPES[x.dtype], out.numel() // outputs, inputs, outputs),
        *(packed.data_ptr(), *scale_arguments(scales), table_argument(quant_type), transpose),
        *bias_arguments(bias),
        out.data_ptr(),
    )


BINDINGS = (quantize_4bit, dequantize_4bit, matmul_4bit)
