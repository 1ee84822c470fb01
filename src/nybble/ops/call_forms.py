"""The older forms of `dequantize` and `linear`, which exported programs name too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.formats.four_bit import check_quant_type
from nybble.formats.scales import Scales
from nybble.formats.weight import FORMATS, PackedWeight
from nybble.ops.buffers import Buffers
from nybble.ops.op import LIBRARY, SCALES_SCHEMA
from nybble.ops.weight import dequantize, linear


def _four_bit(packed: Tensor, scales: Scales, name: str, shape: Sequence[int]) -> PackedWeight:
    check_quant_type(name)
    is_nested = scales.nested_absmax is not None
    format = FORMATS[name].of(scales.blocksize, scales.nested_blocksize if is_nested else 0)
    tensors = packed, *(scales.tensors() if is_nested else [scales.absmax])
    return PackedWeight(format, tuple(shape), torch.float32, tensors)


def dequantize_4bit(*args: Any, out: Buffers | None = None) -> Tensor:
    """`dequantize` as `(packed, scales, quant_type, shape, dtype)`."""
    return dequantize(_four_bit(*args[:4]), *args[4:], out=out)


def matmul_4bit(x: Tensor, *args: Any, out: Buffers | None = None) -> Tensor:
    """`linear` as `(x, packed, scales, quant_type, shape, bias, transpose)`."""
    return linear(x, _four_bit(*args[:4]), *args[4:], out=out)


def int8_linear(x: Tensor, *args: Any, out: Buffers | None = None) -> Tensor:
    """`linear` as `(x, codes, row_scales, bias, threshold)`."""
    codes, scales, bias, threshold = args
    format = FORMATS["int8"].of(threshold, True)
    weight = PackedWeight(format, codes.shape, torch.float32, (codes, scales))
    return linear(x, weight, bias, True, out=out)


def _define(function: Any, arguments: str, scales_at: int | None) -> None:
    def run(*flat: Any) -> Tensor:
        if scales_at is None:
            return function(*flat)
        end = scales_at + len(Scales._fields)
        return function(*flat[:scales_at], Scales(*flat[scales_at:end]), *flat[end:])

    LIBRARY.define(f"{function.__name__}({arguments}) -> Tensor")
    LIBRARY.impl(function.__name__, run, "CompositeImplicitAutograd")


_FOUR_BIT = f"Tensor packed, {SCALES_SCHEMA}, str quant_type, SymInt[] shape"
_define(dequantize_4bit, f"{_FOUR_BIT}, ScalarType dtype", 1)
_define(matmul_4bit, f"Tensor x, {_FOUR_BIT}, Tensor? bias, bool transpose", 2)
_define(
    int8_linear, "Tensor x, Tensor weight, Tensor row_scales, Tensor? bias, float threshold", None
)
