"""Row-wise int8."""

from torch import Tensor

from nybble.backends.cpu.builds import library
from nybble.backends.native import DTYPES, bias_arguments


def int8_quantize_rows(
    values: Tensor, threshold: float, codes: Tensor, absmax: Tensor, outlier_columns: Tensor
) -> None:
    library().call(
        "int8_quantize_rows",
        *(values.data_ptr(), DTYPES[values.dtype], absmax.numel(), values.shape[-1], threshold),
        *(codes.data_ptr(), absmax.data_ptr(), outlier_columns.data_ptr()),
    )


def int8_matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    matrices, outputs, inputs = b.shape if b.dim() == 3 else (1, *b.shape)
    sizes = matrices, out.numel() // (matrices * outputs), inputs, outputs
    library().call("int8_matmul", a.data_ptr(), b.data_ptr(), *sizes, out.data_ptr())


def int8_linear(
    x: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    out: Tensor,
) -> None:
    outputs, inputs = weight.shape
    library().call(
        "int8_linear",
        *(x.data_ptr(), DTYPES[x.dtype], out.numel() // outputs, inputs, outputs),
        *(weight.data_ptr(), row_scales.data_ptr(), threshold, *bias_arguments(bias)),
        out.data_ptr(),
    )


KERNELS = (int8_quantize_rows, int8_matmul, int8_linear)
