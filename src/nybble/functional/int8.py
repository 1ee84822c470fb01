"""Row-wise int8, as LLM.int8 uses it: a value is `code * absmax of its row / 127`."""

import math

import torch
from torch import Tensor

from nybble import ops
from nybble.errors import DtypeError
from nybble.formats.scales import check_sized
from nybble.formats.weights.int8 import Int8, with_scales
from nybble.ops.checks import check_dtype, check_same_device
from nybble.ops.int8 import MAX_EXACT_DEPTH


def int8_vectorwise_quant(
    A: Tensor, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantize each row of the float tensor `A` [..., K] to int8.

    With a positive `threshold`, entries of that magnitude or more stay out of their row's scale,
    and their whole columns become zero. Listing those columns waits for the device.

    Returns:
        int8 codes shaped like `A`; float32 [rows], each row's absmax; and the int64 indices of the
        outlier columns, or None without a threshold.
    """
    codes, absmax, is_outlier = ops.int8_quantize_rows(A, threshold)
    if threshold == 0:
        return codes, absmax, None
    return codes.masked_fill_(is_outlier, 0), absmax, is_outlier.nonzero().view(-1)


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    """Return `A * stats / 127` in float32, for int8 `A` [..., K] and one scale for each row."""
    return dequantize_rows(A, stats, torch.float32)


def dequantize_rows(codes: Tensor, stats: Tensor, dtype: torch.dtype) -> Tensor:
    """`int8_vectorwise_dequant`, rounded to `dtype` with no float32 copy on the way."""
    check_dtype("A", codes, torch.int8)
    rows = codes.shape[:-1]
    stats = stats.float() if isinstance(stats, Tensor) else stats
    check_sized("stats", stats, torch.float32, math.prod(rows), "one for each row")
    check_same_device(A=codes, stats=stats)
    return Int8().decode(with_scales(codes, stats, Int8()), dtype)


def int8_double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Quantize `A` [..., K] once by rows, as `int8_vectorwise_quant` does, and once by columns.

    The four buffers must be None. By columns, only the outliers themselves become zero.

    Returns:
        Codes by rows and by columns, the absmax of rows and of columns, and the outlier columns.
    """
    buffers = {
        "col_stats": col_stats,
        "row_stats": row_stats,
        "out_col": out_col,
        "out_row": out_row,
    }
    for name, buffer in buffers.items():
        if buffer is not None:
            raise ValueError(f"{name} must be None; `double_quant` is the form that takes buffers")
    by_row, row_stats, outliers = int8_vectorwise_quant(A, threshold)
    _, col_stats = ops.int8_absmax(A, threshold)
    _, by_column = ops.int8_quantize_both_ways(A, row_stats, col_stats, threshold)
    return by_row, by_column, row_stats, col_stats, outliers


def int8_linear_matmul(
    A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32
) -> Tensor:
    """Return `A @ B.T` exactly, in int32, for int8 `A` [..., K] and `B` [N, K].

    From a `K` of 2**17 on, it waits for the device, and raises OverflowError if a sum does not fit.
    """
    if dtype != torch.int32:
        raise DtypeError(f"dtype must be torch.int32, got {dtype}")
    buffers = None if out is None else (out,)
    if not (A.dim() and B.dim() and A.shape[-1] == B.shape[-1] > MAX_EXACT_DEPTH):
        return ops.int8_matmul(A, B, out=buffers)
    # Parts of a length that keeps the kernels' loads aligned.
    first, *others = zip(A.split(2**16, -1), B.split(2**16, -1), strict=True)
    product = ops.int8_matmul(*first, out=buffers)
    total = product.long()
    for part in others:
        total += ops.int8_matmul(*part).view_as(total)
    is_lost = product.copy_(total) != total
    if not total.is_meta and is_lost.any():
        raise OverflowError(
            f"a sum of {A.shape[-1]} int8 products is {total[is_lost][0]}, which does not fit "
            "int32: multiply fewer columns at a time, and add the results in int64"
        )
    return product


def int8_mm_dequant(
    A: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return float16 `A[r, c] * row_stats[r] * col_stats[c] / 127**2 + bias[c]` for int32 `A`."""
    return ops.int8_scale_product(A, row_stats, col_stats, bias, torch.float16, out=(out,))
