"""8-bit codes without scales."""

from torch import Tensor

from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.library import LibraryFor


def quantize_unscaled(library_for: LibraryFor, values: Tensor, code: Tensor, codes: Tensor) -> None:
    library_for(values).call(
        "quantize_unscaled",
        *(values.data_ptr(), DTYPES[values.dtype], values.numel()),
        *(code.data_ptr(), codes.data_ptr()),
    )


def dequantize_unscaled(library_for: LibraryFor, codes: Tensor, code: Tensor, out: Tensor) -> None:
    library_for(codes).call(
        "dequantize_unscaled", codes.data_ptr(), codes.numel(), code.data_ptr(), out.data_ptr()
    )


BINDINGS = (quantize_unscaled, dequantize_unscaled)
