"""The 4-bit product for batches that are bound by arithmetic, at which a GPU's vendor is best."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.backends import Kernel
from nybble.formats.scales import Scales


def matmul_dequantized(
    dequantize_4bit: Kernel,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    transpose: bool,
    out: Tensor,
) -> None:
    weight, batch = x.new_empty(shape), out.numel() // out.shape[-1]
    if weight.numel():
        dequantize_4bit(packed, scales, quant_type, shape, x.dtype, weight)
    operands = x.detach().view(batch, x.shape[-1]), weight.T if transpose else weight
    # Autocast leaves calls with `out` alone.
    if bias is None:
        torch.mm(*operands, out=out.view(batch, -1))
    else:
        torch.addmm(bias.detach().to(x.dtype), *operands, out=out.view(batch, -1))
