"""The steps of the int8 toolkit."""

import torch
from torch import Tensor

from nybble.backends.native.arguments import DTYPES, bias_arguments
from nybble.backends.native.library import LibraryFor


def int8_absmax(
    library_for: LibraryFor, values: Tensor, threshold: float, row_stats: Tensor, col_stats: Tensor
) -> None:
    library_for(values).call(
        "int8_absmax",
        *(values.data_ptr(), DTYPES[values.dtype], row_stats.numel(), col_stats.numel()),
        *(threshold, row_stats.data_ptr(), col_stats.data_ptr()),
    )


def int8_quantize_both_ways(
    library_for: LibraryFor,
    values: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    threshold: float,
    by_row: Tensor,
    by_column: Tensor,
) -> None:
    library_for(values).call(
        "int8_quantize_both_ways",
        *(values.data_ptr(), DTYPES[values.dtype], row_stats.numel(), col_stats.numel()),
        *(row_stats.data_ptr(), col_stats.data_ptr(), threshold),
        *(by_row.data_ptr(), by_column.data_ptr()),
    )


def int8_scale_product(
    library_for: LibraryFor,
    product: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    library_for(product).call(
        "int8_scale_product",
        *(product.data_ptr(), row_stats.numel(), col_stats.numel()),
        *(row_stats.data_ptr(), col_stats.data_ptr(), *bias_arguments(bias)),
        *(out.data_ptr(), DTYPES[dtype]),
    )


BINDINGS = (int8_absmax, int8_quantize_both_ways, int8_scale_product)
