"""The kernel contract: one function an op, which checks its arguments and picks a backend."""

from nybble.ops.blockwise import dequantize_blockwise, quantize_blockwise
from nybble.ops.four_bit import dequantize_4bit, matmul_4bit, quantize_4bit
from nybble.ops.op import OPS
from nybble.ops.statistics import estimate_quantiles

__all__ = [
    "OPS",
    "dequantize_4bit",
    "dequantize_blockwise",
    "estimate_quantiles",
    "matmul_4bit",
    "quantize_4bit",
    "quantize_blockwise",
]
