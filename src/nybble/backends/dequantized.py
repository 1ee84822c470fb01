"""The 4-bit product for batches that are bound by arithmetic, at which a GPU's vendor is best."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.backends import Kernel
from nybble.formats.scales import Scales

# With other sizes, cuBLAS is so slow in 16 bits that padding everything pays.
ALIGNMENT = 8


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
    weight = x.new_empty(shape)
    if weight.numel():
        dequantize_4bit(packed, scales, quant_type, shape, x.dtype, weight)
    if not is_aligned(shape) and x.is_cuda and x.dtype != torch.float32:
        weight = pad(weight, (0, -shape[1] % ALIGNMENT, 0, -shape[0] % ALIGNMENT))
    matmul_dense(x, weight.T if transpose else weight, bias, out)


def is_aligned(shape: Sequence[int]) -> bool:
    return (shape[0] | shape[1]) % ALIGNMENT == 0


def matmul_dense(x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`matrix` may be padded with zeros."""
    (depth, width), outputs = matrix.shape, out.shape[-1]
    if depth != x.shape[-1]:
        x = pad(x.detach(), (0, depth - x.shape[-1]))
    if width != outputs:
        padded = out.new_empty(*out.shape[:-1], width)
        bias = None if bias is None else pad(bias.detach(), (0, width - outputs))
        matmul_dense(x, matrix, bias, padded)
        out.copy_(padded[..., :outputs])
        return
    # Autocast leaves calls with `out` alone.
    if bias is None and x.dim() > 1:
        torch.matmul(x.detach(), matrix, out=out)
        return
    rows = out.view(-1, out.shape[-1])
    operands = x.detach().view(len(rows), x.shape[-1]), matrix
    if bias is None:
        torch.mm(*operands, out=rows)
    else:
        torch.addmm(bias.detach().to(x.dtype), *operands, out=rows)
