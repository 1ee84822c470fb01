"""Row-wise int8: a value is `code * absmax of its row / 127`.

With a positive `threshold`, an entry whose magnitude reaches it is an outlier.
"""

import math

import torch
from torch import Tensor

from nybble.formats.scales import check_sized
from nybble.moved import forward_to
from nybble.ops.checks import check_bias, check_dtype, check_float
from nybble.ops.op import Output, define_op

__getattr__ = forward_to("ops.call_forms", "int8_linear")

MAX_EXACT_DEPTH = 2**17 - 1  # so many products of -128 by -128 still fit an int32


def check_threshold(threshold: float) -> None:
    if not threshold >= 0:
        raise ValueError(f"threshold must be zero or positive, got {threshold}")


def _check_values(values: Tensor, threshold: float) -> tuple[int, int]:
    check_float("the tensor to quantize", values.dtype)
    check_threshold(threshold)
    if values.dim() == 0:
        raise ValueError("the tensor to quantize needs at least one dimension")
    return math.prod(values.shape[:-1]), values.shape[-1]


def _check_stats(row_stats: Tensor, col_stats: Tensor, rows: int, columns: int) -> None:
    check_sized("row_stats", row_stats, torch.float32, rows, "one for each row")
    check_sized("col_stats", col_stats, torch.float32, columns, "one for each column")


@define_op("(Tensor values, float threshold) -> (Tensor, Tensor, Tensor)")
def int8_quantize_rows(values: Tensor, threshold: float) -> tuple[Output, ...]:
    """Return int8 codes shaped like `values`, each row's absmax, and which columns hold outliers.

    Outliers stay out of the absmax and get the code 0, as does all of a row that is not finite.
    """
    rows, columns = _check_values(values, threshold)
    return (values.shape, torch.int8), ((rows,), torch.float32), ((columns,), torch.bool)


@define_op("(Tensor values, float threshold) -> (Tensor, Tensor)")
def int8_absmax(values: Tensor, threshold: float) -> tuple[Output, ...]:
    """Return the largest magnitude of each row and of each column, outliers left out."""
    rows, columns = _check_values(values, threshold)
    return ((rows,), torch.float32), ((columns,), torch.float32)


@define_op(
    "(Tensor values, Tensor row_stats, Tensor col_stats, float threshold) -> (Tensor, Tensor)"
)
def int8_quantize_both_ways(
    values: Tensor, row_stats: Tensor, col_stats: Tensor, threshold: float
) -> tuple[Output, ...]:
    """Return codes against the given row scales and against the column scales; outliers are 0."""
    _check_stats(row_stats, col_stats, *_check_values(values, threshold))
    return (values.shape, torch.int8), (values.shape, torch.int8)


@define_op("(Tensor a, Tensor b) -> Tensor")
def int8_matmul(a: Tensor, b: Tensor) -> tuple[Output, ...]:
    """Return `a @ b.mT` in int32, exactly: [..., K] by [N, K], or [G, M, K] by [G, N, K]."""
    check_dtype("A", a, torch.int8)
    check_dtype("B", b, torch.int8)
    batched = a.dim() == b.dim() == 3 and a.shape[0] == b.shape[0]
    if not (batched or (b.dim() == 2 and a.dim() > 0)) or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"cannot multiply A of shape {tuple(a.shape)} by the transpose of {tuple(b.shape)}"
        )
    if a.shape[-1] > MAX_EXACT_DEPTH:
        raise ValueError(
            f"a sum of {a.shape[-1]} products may not fit int32; use functional.int8_linear_matmul"
        )
    return (((*a.shape[:-1], b.shape[-2]), torch.int32),)


@define_op(
    "(Tensor product, Tensor row_stats, Tensor col_stats, Tensor? bias, ScalarType dtype) -> Tensor"
)
def int8_scale_product(
    product: Tensor, row_stats: Tensor, col_stats: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Output, ...]:
    """Return `product[r, c] * row_stats[r] * col_stats[c] / 127**2 + bias[c]` in `dtype`."""
    check_dtype("the product", product, torch.int32)
    check_float("the result", dtype)
    if product.dim() == 0:
        raise ValueError("the product needs at least one dimension")
    _check_stats(row_stats, col_stats, math.prod(product.shape[:-1]), product.shape[-1])
    check_bias(bias, product.shape[-1])
    return ((product.shape, dtype),)
