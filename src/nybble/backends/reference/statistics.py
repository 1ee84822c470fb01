"""Statistics of whole tensors."""

import torch
from torch import Tensor

_CHUNK = 4096


def chunks_and_ranks(count: int, offset: float, levels: int) -> tuple[tuple[int, int], list[int]]:
    """Return the number and length of the chunks, and each quantile's place in a sorted one."""
    length = min(_CHUNK, count)
    shares = torch.linspace(offset, 1 - offset, levels, dtype=torch.float64, device="cpu")
    return (count // length, length), (shares * (length - 1) + 0.5).long().tolist()


def estimate_quantiles(values: Tensor, offset: float, out: Tensor) -> None:
    (count, length), ranks = chunks_and_ranks(values.numel(), offset, out.numel())
    chunks = values.detach().view(-1)[: count * length].view(count, length)
    out.copy_(chunks.sort(dim=1).values[:, ranks].float().mean(dim=0))


def histogram_2d(
    source: Tensor, index1: Tensor, index2: Tensor, rows: int, columns: int, out: Tensor
) -> None:
    places = index1.view(-1) * columns + index2.view(-1)
    out.zero_().view(-1).index_add_(0, places, source.detach().view(-1).float())


SHARED_KERNELS = (estimate_quantiles, histogram_2d)
