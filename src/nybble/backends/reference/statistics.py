"""Statistics of whole tensors."""

import torch
from torch import Tensor

_CHUNK = 4096


def chunks_and_ranks(values: Tensor, offset: float, quantiles: int) -> tuple[Tensor, Tensor]:
    """Return the chunks as rows, and on the CPU the place of each quantile in a sorted chunk."""
    length = min(_CHUNK, values.numel())
    chunks = values.detach().view(-1)[: values.numel() // length * length].view(-1, length)
    levels = torch.linspace(offset, 1 - offset, quantiles, dtype=torch.float64, device="cpu")
    return chunks, (levels * (length - 1) + 0.5).long()


def estimate_quantiles(values: Tensor, offset: float, out: Tensor) -> None:
    chunks, ranks = chunks_and_ranks(values, offset, out.numel())
    out.copy_(chunks.sort(dim=1).values[:, ranks.to(values.device)].float().mean(dim=0))


def histogram_2d(
    source: Tensor, index1: Tensor, index2: Tensor, rows: int, columns: int, out: Tensor
) -> None:
    places = index1.view(-1) * columns + index2.view(-1)
    out.zero_().view(-1).index_add_(0, places, source.detach().view(-1).float())


SHARED_KERNELS = (estimate_quantiles, histogram_2d)
