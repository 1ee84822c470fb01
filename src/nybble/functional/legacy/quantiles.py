"""Quantiles of a tensor, and the codebook made from them."""

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.codebooks import CODE_SIZE, check_total_bits, fill_and_sort

_DEFAULT_OFFSET = 1 / (2 * CODE_SIZE)


def estimate_quantiles(
    A: Tensor, out: Tensor | None = None, offset: float = _DEFAULT_OFFSET, num_quantiles: int = 256
) -> Tensor:
    """Estimate evenly spaced quantiles of a float tensor of 256 or more values.

    Returns float32 [num_quantiles], from `offset` to `1 - offset`. With fewer than 256 quantiles
    the default offset is half their spacing. `out` holds 256 values in either case.
    """
    if A.numel() < CODE_SIZE:
        raise NotImplementedError(f"quantiles need at least 256 values, got {A.numel()}")
    if num_quantiles > CODE_SIZE:
        raise NotImplementedError(f"num_quantiles must be at most 256, got {num_quantiles}")
    if num_quantiles < 1:
        raise ValueError(f"num_quantiles must be positive, got {num_quantiles}")
    if offset == _DEFAULT_OFFSET:
        offset = 1 / (2 * num_quantiles)
    quantiles = ops.estimate_quantiles(A, offset, out=(out,))
    if num_quantiles == CODE_SIZE:
        return quantiles
    return quantiles[torch.linspace(0, CODE_SIZE - 1, num_quantiles, device=A.device).long()]


def create_quantile_map(A: Tensor, total_bits: int = 8) -> Tensor:
    """Return zero and `2**total_bits - 1` quantiles of `A`, scaled into [-1, 1]; float32 [256]."""
    check_total_bits(total_bits)
    values = fill_and_sort(estimate_quantiles(A, num_quantiles=2**total_bits - 1).cpu())
    largest = values.abs().max()
    if not 0 < largest < torch.inf:
        raise ValueError(f"the quantiles of A must be finite and not all zero; got up to {largest}")
    return values / largest
