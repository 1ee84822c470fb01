"""Blockwise 8-bit quantization."""

import torch
from torch import Tensor

from nybble.backends.reference.blocks import normalize, rescale, slabs
from nybble.formats.scales import Scales


def _sort(code: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the entries in order, the midpoints between them, and the code of each."""
    entries, order = code.detach().view(-1).sort(stable=True)
    return entries, (entries[:-1] + entries[1:]) * 0.5, order


def quantize_blockwise(
    values: Tensor,
    code: Tensor,
    blocksize: int,
    noise: Tensor | None,
    codes: Tensor,
    absmax: Tensor,
) -> None:
    entries, thresholds, order = _sort(code)
    for start, end in slabs(values.numel()):
        scaled = normalize(values.view(-1)[start:end], blocksize, absmax[start // blocksize :])
        scaled = scaled[: end - start]
        if noise is None:
            rank = torch.bucketize(scaled, thresholds)
        else:
            below = torch.bucketize(scaled, entries[1:-1])
            low, high = entries[below], entries[below + 1]
            draws = noise.view(-1)[torch.arange(start, end, device=noise.device) % noise.numel()]
            rank = below + (draws * (high - low) < scaled - low)
        codes.view(-1)[start:end] = order[rank]


def dequantize_blockwise(
    codes: Tensor, scales: Scales, code: Tensor, dtype: torch.dtype, out: Tensor
) -> None:
    for start, end in slabs(codes.numel()):
        normalized = code.view(-1)[codes.view(-1)[start:end].int()]
        out.view(-1)[start:end] = rescale(normalized, scales, start)


def quantize_unscaled(values: Tensor, code: Tensor, codes: Tensor) -> None:
    _, thresholds, order = _sort(code)
    codes.copy_(order.byte()[torch.bucketize(values.detach().float(), thresholds, out_int32=True)])


def dequantize_unscaled(codes: Tensor, code: Tensor, out: Tensor) -> None:
    torch.index_select(code.detach().view(-1), 0, codes.view(-1).int(), out=out.view(-1))


KERNELS = (quantize_blockwise, dequantize_blockwise)
SHARED_KERNELS = (quantize_unscaled, dequantize_unscaled)
