"""Row-wise int8."""

import math
from typing import Any

import torch
from torch import Tensor

from nybble.backends.reference.blocks import boost_of

# Sums of this many int8 products stay within 2**24, where float32 is exact.
_EXACT_DEPTH = 1024


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().view(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _split(values: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the values as a float32 matrix with zeros for the outliers, and where those are."""
    matrix = _as_matrix(values).float()
    if threshold == 0:
        return matrix, torch.zeros_like(matrix, dtype=torch.bool)
    outliers = matrix.abs() >= threshold
    return matrix.masked_fill(outliers, 0), outliers


def _absmax(matrix: Tensor, dim: int) -> Tensor:
    return matrix.abs().amax(dim) if matrix.shape[dim] else matrix.sum(dim)


def _encode(matrix: Tensor, absmax: Tensor) -> Tensor:
    boost = boost_of(absmax)
    factor = torch.full_like(absmax, 127) / (absmax * boost)
    return (matrix * boost * factor).nan_to_num(0).round().clamp(-127, 127)


def int8_quantize_rows(
    values: Tensor, threshold: float, codes: Tensor, absmax: Tensor, outlier_columns: Tensor
) -> None:
    inliers, outliers = _split(values, threshold)
    absmax.copy_(_absmax(inliers, 1))
    _as_matrix(codes).copy_(_encode(inliers, absmax[:, None]))
    outlier_columns.copy_(outliers.any(dim=0))


def int8_absmax(values: Tensor, threshold: float, row_stats: Tensor, col_stats: Tensor) -> None:
    inliers, _ = _split(values, threshold)
    row_stats.copy_(_absmax(inliers, 1))
    col_stats.copy_(_absmax(inliers, 0))


def int8_quantize_both_ways(
    values: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    threshold: float,
    by_row: Tensor,
    by_column: Tensor,
) -> None:
    inliers, _ = _split(values, threshold)
    _as_matrix(by_row).copy_(_encode(inliers, row_stats.view(-1, 1)))
    _as_matrix(by_column).copy_(_encode(inliers, col_stats.view(1, -1)))


def int8_matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    # PyTorch has no integer product on every device, and its fast one is inexact on some CPUs.
    out.zero_()
    with torch.autocast(a.device.type, enabled=False):
        for left, right in zip(a.split(_EXACT_DEPTH, -1), b.split(_EXACT_DEPTH, -1), strict=True):
            out += (left.float() @ right.float().mT).int()


def int8_scale_product(
    product: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    scaled = _as_matrix(product) * (row_stats.view(-1, 1) / 127) * (col_stats.view(1, -1) / 127)
    _as_matrix(out).copy_((scaled if bias is None else scaled + bias).detach())


def int8_linear(x: Tensor, packed: Any, bias: Tensor | None, transpose: bool, out: Tensor) -> None:
    """LLM.int8: columns of `x` that hold an outlier are multiplied in floats, the rest in int8."""
    (weight, row_scales), threshold = packed.tensors, packed.format.threshold
    inliers, outliers = _split(x, threshold)
    in_float = outliers.any(dim=0)
    absmax = _absmax(inliers, 1)[:, None]
    product = torch.empty_like(_as_matrix(out), dtype=torch.int64)
    int8_matmul(_encode(inliers, absmax).masked_fill(in_float, 0), weight, product)
    sums = product * (absmax / 127)
    if threshold > 0:
        with torch.autocast(x.device.type, enabled=False):
            sums += _as_matrix(x).float().masked_fill(~in_float, 0) @ weight.float().T
    scaled = sums * (row_scales.view(-1) / 127)
    _as_matrix(out).copy_((scaled if bias is None else scaled + bias).detach())


KERNELS = (int8_quantize_rows, int8_matmul, int8_linear)
SHARED_KERNELS = (int8_absmax, int8_quantize_both_ways, int8_scale_product)
