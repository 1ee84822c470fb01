"""Row-wise int8."""

from torch import Tensor

from nybble.backends.native.arguments import DTYPES, bias_arguments
from nybble.backends.native.library import LibraryFor


def int8_quantize_rows(
    library_for: LibraryFor,
    values: Tensor,
    threshold: float,
    codes: Tensor,
    absmax: Tensor,
    outlier_columns: Tensor,
) -> None:
    library_for(values).call(
        "int8_quantize_rows",
        *(values.data_ptr(), DTYPES[values.dtype], absmax.numel(), values.shape[-1], threshold),
        *(codes.data_ptr(), absmax.data_ptr(), outlier_columns.data_ptr()),
    )


def int8_matmul(library_for: LibraryFor, a: Tensor, b: Tensor, out: Tensor) -> None:
    matrices, outputs, inputs = b.shape if b.dim() == 3 else (1, *b.shape)
    sizes = matrices, out.numel() // (matrices * outputs), inputs, outputs
    library_for(a).call("int8_matmul", a.data_ptr(), b.data_ptr(), *sizes, out.data_ptr())


def int8_linear(
    library_for: LibraryFor,
    x: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    out: Tensor,
) -> None:
    outputs, inputs = weight.shape
    library_for(x).call(
        "int8_linear",
        *(x.data_ptr(), DTYPES[x.dtype], out.numel() // outputs, inputs, outputs),
        *(weight.data_ptr(), row_scales.data_ptr(), threshold, *bias_arguments(bias)),
        out.data_ptr(),
    )


BINDINGS = (int8_quantize_rows, int8_matmul, int8_linear)
