"""Statistics of whole tensors."""

import torch
from torch import Tensor

_CHUNK = 4096


def estimate_quantiles(values: Tensor, offset: float, out: Tensor) -> None:
    length = min(_CHUNK, values.numel())
    chunks = values.detach().view(-1)[: values.numel() // length * length].view(-1, length)
    levels = torch.linspace(offset, 1 - offset, out.numel(), dtype=torch.float64, device="cpu")
    ranks = (levels * (length - 1) + 0.5).long().to(values.device)
    out.copy_(chunks.sort(dim=1).values[:, ranks].float().mean(dim=0))


def histogram_2d(
    source: Tensor, index1: Tensor, index2: Tensor, rows: int, columns: int, out: Tensor
) -> None:
    places = index1.view(-1) * columns + index2.view(-1)
    out.zero_().view(-1).index_add_(0, places, source.detach().view(-1).float())


SHARED_KERNELS = (estimate_quantiles, histogram_2d)
