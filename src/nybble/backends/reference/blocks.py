"""Scaling blocks to and from [-1, 1]."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nybble.formats.scales import Scales, block_count

# A multiple of every block size; it bounds the temporaries of a large tensor.
_SLAB = 1 << 22
_BOOST = 2.0**64


def slabs(count: int) -> Iterator[tuple[int, int]]:
    for start in range(0, count, _SLAB):
        yield start, min(start + _SLAB, count)


def boost_of(absmax: Tensor) -> Tensor:
    """The reciprocal of a subnormal overflows, so tiny values are first scaled up, exactly."""
    return torch.ones_like(absmax).masked_fill(absmax < 1 / _BOOST, _BOOST)


def normalize(values: Tensor, blocksize: int, absmax: Tensor) -> Tensor:
    """Scale flat `values`, padded with zeros to whole blocks; write the scales to `absmax`."""
    padded = torch.nn.functional.pad(values.detach().float(), (0, -values.numel() % blocksize))
    blocks = padded.view(-1, blocksize)
    largest = blocks.abs().amax(dim=1, keepdim=True)
    absmax[: len(largest)] = largest.view(-1)
    boost = boost_of(largest)
    reciprocal = torch.where(largest == 0, 0.0, 1 / (largest * boost))
    return (blocks * boost * reciprocal).view(-1)


def rescale(normalized: Tensor, scales: Scales, start: int) -> Tensor:
    """Multiply flat values, the first of which opens a block at index `start`, by their scales."""
    count, blocksize = normalized.numel(), scales.blocksize
    blocks = torch.arange(block_count(count, blocksize), device=normalized.device)
    factors = scales.decode(blocks + start // blocksize)
    return (normalized * factors.repeat_interleave(blocksize)[:count]).detach()
