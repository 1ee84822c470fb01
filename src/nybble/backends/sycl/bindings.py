"""The C functions of `csrc/nybble_sycl.h`, and the choice of the 4-bit product."""

import struct
from typing import Any

import torch

from nybble.backends import dequantized
from nybble.backends.native import bindings
from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.bindings import Calls, typed
from nybble.backends.native.declarations import enum
from nybble.backends.plan import Operand, aligned
from nybble.backends.reference.statistics import chunks_and_ranks
from nybble.backends.sycl.builds import library_on
from nybble.formats.layouts import buffer_shape
from nybble.formats.weight import PackedWeight

# Larger batches are dequantized for PyTorch's product.
MAX_NARROW_BATCH, MAX_BATCH_ON_UNITS = 16, 128
MAX_FUSED_BATCH = {"cpu": float("inf"), "cuda": MAX_NARROW_BATCH, "xpu": MAX_NARROW_BATCH}
_ORDERS = enum("NybbleOrder")


def is_on_matrix_units(x: Operand, weight: PackedWeight, run: int = 32) -> bool:
    """These are the terms of `suits_matrix_units`. A lane reads `run` weights at a time."""
    is_aligned = weight.shape[1] % run == 0 and weight.codes.data_ptr() % (run // 2) == 0
    fits = x.dtype.itemsize == 2 and min(weight.shape) >= 8 and x.shape[-1] % 8 == 0 and is_aligned
    is_small = x.shape[:-1].numel() <= MAX_BATCH_ON_UNITS
    return fits and is_small and library_on(x.device).queue().matrix_columns > 0


def matmul_4bit(call: Calls, x: Operand, weight: PackedWeight, *rest: Any) -> None:
    if is_on_matrix_units(x, weight) or x.shape[:-1].numel() <= MAX_FUSED_BATCH[x.device.type]:
        # At an odd address it would take another kernel, which sums in another order.
        bindings.matmul_4bit(call, aligned(call.plan, x), weight, *rest)
        return
    matrix = call.plan.temporary(weight.shape, x.dtype)
    if matrix.numel():
        bindings.dequantize_4bit(call, weight, x.dtype, matrix)
    dequantized.multiply(call.plan, x, matrix, *rest)


def quantize_unscaled(call: Calls, values: Operand, code: Operand, codes: Operand) -> None:
    call("quantize_unscaled", *typed(values), values.numel(), code, codes)


def dequantize_unscaled(call: Calls, codes: Operand, code: Operand, out: Operand) -> None:
    call("dequantize_unscaled", codes, codes.numel(), code, out)


def int8_absmax(
    call: Calls, values: Operand, threshold: float, rows: Operand, columns: Operand
) -> None:
    call("int8_absmax", *typed(values), rows.numel(), columns.numel(), threshold, rows, columns)


def int8_quantize_both_ways(
    call: Calls, values: Operand, rows: Operand, columns: Operand, *rest: Any
) -> None:
    stats = rows.numel(), columns.numel(), rows, columns
    call("int8_quantize_both_ways", *typed(values), *stats, *rest)


def int8_scale_product(
    call: Calls, product: Operand, rows: Operand, columns: Operand, *rest: Any
) -> None:
    (bias, _, out), stats = rest, (rows.numel(), columns.numel(), rows, columns)
    call("int8_scale_product", product, *stats, *typed(bias), *typed(out))


def to_layout(call: Calls, matrix: Operand, order: str, out: Operand) -> None:
    source = matrix, matrix.dtype.itemsize, *matrix.shape
    call("to_layout", *source, _ORDERS[order], *out.shape, out)


def columns_from_layout(
    call: Calls, buffer: Operand, order: str, rows: int, columns: int, indices: Any, out: Operand
) -> None:
    source = buffer, buffer.dtype.itemsize, _ORDERS[order], *buffer_shape(rows, columns, order)
    call("from_layout", *source, indices, *out.shape, out)


def from_layout(
    call: Calls, buffer: Operand, order: str, rows: int, columns: int, out: Operand
) -> None:
    columns_from_layout(call, buffer, order, rows, columns, None, out)


def sparse_matmul(call: Calls, dense: Operand, *rest: Operand) -> None:
    rowptr, colidx, values, out = rest
    source = dense, dense.dtype == torch.int8, DTYPES.get(dense.dtype, 0)
    call("sparse_matmul", *source, rowptr, colidx, *typed(values), *out.shape, out)


def estimate_quantiles(call: Calls, values: Operand, offset: float, out: Operand) -> None:
    chunks, ranks = chunks_and_ranks(values.numel(), offset, out.numel())
    call("estimate_quantiles", *typed(values), *chunks, struct.pack(f"{len(ranks)}q", *ranks), out)


def histogram_2d(call: Calls, source: Operand, *rest: Any) -> None:
    call("histogram_2d", *typed(source), source.numel(), *rest)


OWN = (
    *(matmul_4bit, quantize_unscaled, dequantize_unscaled),
    *(int8_absmax, int8_quantize_both_ways, int8_scale_product),
    *(to_layout, from_layout, columns_from_layout),
    *(sparse_matmul, estimate_quantiles, histogram_2d),
)
