"""The 16 values of 4-bit optimizer state, as fractions of a block's scale.

A mean square has the powers of two from 2^-15 to 1, and no zero. An average has a sign bit and
eight sizes: the floats from 1.5 to 16 with one bit of mantissa, moved and shrunk onto [0, 1].

So a code is the top of a float's bits. Adding a uniform draw to the bits below rounds such that the
result is right on average. Without that, an average that moves by less than a code in each step
would never move at all.
"""

import functools

import torch
from torch import Tensor

LOWEST, SPAN = 1.5, 14.5
# The bits that are dropped, and what is left of the float with the code 0.
SQUARE_SHIFT, SQUARE_BASE = 23, 127 - 15
MEAN_SHIFT, MEAN_BASE = 22, 2 * 127 + 1
HALFWAY = 1 << 31  # the draw that rounds to nearest


@functools.cache
def nibble_map(is_square: bool) -> Tensor:
    """Return the shared CPU copy of the values by code, which nothing may change."""
    codes = torch.arange(16, dtype=torch.int32, device="cpu")
    if is_square:
        return ((codes + SQUARE_BASE) << SQUARE_SHIFT).view(torch.float32)
    sizes = (((codes[:8] + MEAN_BASE) << MEAN_SHIFT).view(torch.float32) - LOWEST) * (1 / SPAN)
    return torch.cat([sizes, -sizes])


def nibble_codes(scaled: Tensor, draws: Tensor | int, is_square: bool) -> Tensor:
    """Return uint8 codes for float32 values in [-1, 1]. The draws are 32-bit numbers."""
    if is_square:
        rounded = (scaled.view(torch.int32) + (draws >> 32 - SQUARE_SHIFT)) >> SQUARE_SHIFT
        return (rounded - SQUARE_BASE).clamp(0, 15).byte()
    bits = (scaled.abs() * SPAN + LOWEST).view(torch.int32)
    sizes = ((bits + (draws >> 32 - MEAN_SHIFT)) >> MEAN_SHIFT) - MEAN_BASE
    return (sizes.clamp(0, 7) + 8 * scaled.signbit()).byte()


def packed(codes: Tensor) -> Tensor:
    """Put the codes of the last dimension two to a byte, the even one in the high nibble."""
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] << 4 | codes[..., 1::2]


def unpacked(pairs: Tensor, count: int) -> Tensor:
    """Return the first `count` codes, in one dimension."""
    return torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten()[:count]
