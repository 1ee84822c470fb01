"""The product with a packed 4-bit weight: choosing how it is done."""

import functools
from collections.abc import Sequence

from torch import Tensor

from nybble.backends.dequantized import matmul_dequantized
from nybble.backends.native import four_bit
from nybble.backends.native.library import LibraryFor
from nybble.formats.scales import Scales

# The fused kernels do not use matrix units, so on a GPU larger batches are faster dequantized.
MAX_FUSED_BATCH = 16


def matmul_4bit(
    library_for: LibraryFor,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    transpose: bool,
    out: Tensor,
) -> None:
    rest = packed, scales, quant_type, shape, bias, transpose, out
    if not x.is_cpu and out.numel() > MAX_FUSED_BATCH * out.shape[-1]:
        matmul_dequantized(functools.partial(four_bit.dequantize_4bit, library_for), x, *rest)
    else:
        # At an odd address it would take another kernel, which sums in another order.
        four_bit.matmul_4bit(library_for, x.clone() if x.data_ptr() % 16 else x, *rest)


BINDINGS = (matmul_4bit,)
