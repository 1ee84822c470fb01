"""The kernel contract: one function an op, which checks its arguments and picks a backend."""

from nybble.ops.adapters import adapter_gradients, add_adapters
from nybble.ops.blockwise import (
    dequantize_blockwise,
    dequantize_unscaled,
    quantize_blockwise,
    quantize_centered,
    quantize_unscaled,
)
from nybble.ops.call_forms import dequantize_4bit, int8_linear, matmul_4bit
from nybble.ops.decoder import add_and_norm, attend, gated, rotate_and_store, store_and_attend
from nybble.ops.eight_bit import fp8_linear, fp8_linear_4bit, recode_4bit
from nybble.ops.experts import add_experts, grouped_linear, route
from nybble.ops.four_bit import quantize_4bit
from nybble.ops.int8 import (
    int8_absmax,
    int8_matmul,
    int8_quantize_both_ways,
    int8_quantize_rows,
    int8_scale_product,
)
from nybble.ops.joined import joined_linear, project
from nybble.ops.layout import columns_from_layout, from_layout, to_layout
from nybble.ops.op import OPS
from nybble.ops.optimizer import optimizer_measure, optimizer_step
from nybble.ops.sparse import sparse_matmul
from nybble.ops.statistics import estimate_quantiles, histogram_2d
from nybble.ops.training import (
    cross_entropy,
    gated_backward,
    rms_norm,
    rms_norm_backward,
    rotate,
    rotate_backward,
)
from nybble.ops.weight import dequantize, linear

__all__ = [
    "OPS",
    "adapter_gradients",
    "add_adapters",
    "add_and_norm",
    "add_experts",
    "attend",
    "columns_from_layout",
    "cross_entropy",
    "dequantize",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_unscaled",
    "estimate_quantiles",
    "fp8_linear",
    "fp8_linear_4bit",
    "from_layout",
    "gated",
    "gated_backward",
    "grouped_linear",
    "histogram_2d",
    "int8_absmax",
    "int8_linear",
    "int8_matmul",
    "int8_quantize_both_ways",
    "int8_quantize_rows",
    "int8_scale_product",
    "joined_linear",
    "linear",
    "matmul_4bit",
    "optimizer_measure",
    "optimizer_step",
    "project",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_centered",
    "quantize_unscaled",
    "recode_4bit",
    "rms_norm",
    "rms_norm_backward",
    "rotate",
    "rotate_and_store",
    "rotate_backward",
    "route",
    "sparse_matmul",
    "store_and_attend",
    "to_layout",
]
