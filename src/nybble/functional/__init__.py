"""The tensor API, under the names of `bitsandbytes.functional`."""

from nybble.formats.codebooks import (
    create_dynamic_map,
    create_fp8_map,
    create_linear_map,
    create_normal_map,
)
from nybble.formats.four_bit import get_4bit_type
from nybble.formats.quant_state import QuantState
from nybble.functional.blockwise import dequantize_blockwise, quantize_blockwise
from nybble.functional.four_bit import (
    dequantize_4bit,
    dequantize_fp4,
    dequantize_nf4,
    gemv_4bit,
    quantize_4bit,
    quantize_fp4,
    quantize_nf4,
)
from nybble.functional.legacy.quantiles import create_quantile_map, estimate_quantiles

__all__ = [
    "QuantState",
    "create_dynamic_map",
    "create_fp8_map",
    "create_linear_map",
    "create_normal_map",
    "create_quantile_map",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_fp4",
    "dequantize_nf4",
    "estimate_quantiles",
    "gemv_4bit",
    "get_4bit_type",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_fp4",
    "quantize_nf4",
]
