"""Trellis codes of rotated weights. A block is 64 columns of a row, and is decoded by itself.

A weight of k bits has twice the 2^k levels that its bits could name. Its lowest bit is a step of
the block's `path`, and that step and the two before it give the two lowest bits of its rank:

    rank[t] = 4 * (the other k - 1 bits) + 2 * (path[t] ^ path[t - 2]) + path[t - 1]
    level = odd * (2^(k + 1) + |odd|), where odd = 2 * rank + 1 - 2^(k + 1)
    the block's values = (levels @ rotation) * scale

Steps before the block's first are 0. The rotation is Sylvester's Hadamard matrix of ones and minus
ones, with the columns negated whose bit in `SIGNS` is set. A row of codes is k planes, the path
first. A plane has one bit for each column, from the low end of each byte, and fills whole blocks.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 64
SIGNS = 0x9E3779B97F4A7C15  # the fraction of the golden ratio, as bits that have no pattern


def level_of(ranks: Tensor, bits: int) -> Tensor:
    odd = 2 * ranks.float() + (1 - (2 << bits))
    return odd * (odd.abs() + (2 << bits))


def rotate(x: Tensor) -> Tensor:
    """Return `x @ rotation.T` for each block of the last dimension, which zeros fill up."""
    blocks = pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    return _hadamard(blocks * _signs_like(x)).flatten(-2)


def rotate_back(levels: Tensor) -> Tensor:
    """Return `levels @ rotation` for each block. It undoes `rotate`, but for a factor of 64."""
    blocks = _hadamard(levels.unflatten(-1, (-1, BLOCK))) * _signs_like(levels)
    return blocks.flatten(-2) + 0.0  # which turns -0 into 0


def _hadamard(blocks: Tensor) -> Tensor:
    """A product would be quicker, but autocast and TF32 would round it."""
    for _ in range(BLOCK.bit_length() - 1):
        even, odd = blocks[..., ::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], dim=-1)
    return blocks


def _signs_like(x: Tensor) -> Tensor:
    return x.new_tensor([-1 if SIGNS >> column & 1 else 1 for column in range(BLOCK)])


def ranks_of(planes: Tensor) -> Tensor:
    """Return the uint8 ranks [rows, columns] of the bits [rows, k, columns]."""
    path = planes[:, 0]
    ranks = 2 * (path ^ _delayed(path, 2)) + _delayed(path, 1)
    for plane in range(1, planes.shape[1]):
        ranks += planes[:, plane] << plane + 1
    return ranks


def planes_of(ranks: Tensor, bits: int) -> Tensor:
    """Undo `ranks_of`."""
    path = (ranks >> 1 ^ _delayed(ranks, 1)) & 1
    return torch.stack([path, *(ranks >> plane + 1 & 1 for plane in range(1, bits))], dim=1)


def _delayed(steps: Tensor, by: int) -> Tensor:
    return pad(steps.unflatten(-1, (-1, BLOCK)), (by, -by)).flatten(-2)
