"""Tiles of 4-bit optimizer state. `formats/state/nibbles.py` explains the codes.

`pairs` points at a tile's first byte. `inside` counts its values, and is None for a whole tile.
"""

import triton
import triton.language as tl

from nybble.formats.state import nibbles
from nybble.formats.state.codecs import BLOCKSIZE

_BYTES = tl.constexpr(BLOCKSIZE // 2)
_LOWEST, _SPAN = tl.constexpr(nibbles.LOWEST), tl.constexpr(nibbles.SPAN)
_SQUARE_SHIFT, _SQUARE_BASE = tl.constexpr(nibbles.SQUARE_SHIFT), tl.constexpr(nibbles.SQUARE_BASE)
_MEAN_SHIFT, _MEAN_BASE = tl.constexpr(nibbles.MEAN_SHIFT), tl.constexpr(nibbles.MEAN_BASE)


@triton.jit
def _byte_index(BLOCKS: tl.constexpr) -> tl.tensor:
    # Four bytes are the eight values that a thread has of every other tensor.
    columns = tl.max_contiguous(tl.arange(0, _BYTES), 4)
    return tl.arange(0, BLOCKS)[:, None] * _BYTES + columns[None, :]


@triton.jit
def load_nibbles(
    pairs: tl.tensor, inside: tl.tensor, BLOCKS: tl.constexpr, SQUARE: tl.constexpr
) -> tl.tensor:
    """Return [BLOCKS, 256] fractions of their blocks' scales."""
    index = _byte_index(BLOCKS)
    if inside is None:
        stored = tl.load(pairs + index).to(tl.uint32)
    else:
        stored = tl.load(pairs + index, mask=2 * index < inside, other=0).to(tl.uint32)
    codes = tl.interleave(stored >> 4, stored & 15)
    if SQUARE:
        bits = (codes + _SQUARE_BASE) << _SQUARE_SHIFT
    else:
        size = (((codes & 7) + _MEAN_BASE) << _MEAN_SHIFT).to(tl.float32, bitcast=True)
        bits = ((size - _LOWEST) * (1 / _SPAN)).to(tl.uint32, bitcast=True) | (codes & 8) << 28
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def store_nibbles(
    pairs: tl.tensor, scaled: tl.tensor, draws: tl.tensor, inside: tl.tensor, SQUARE: tl.constexpr
) -> None:
    """Values past the tensor's end must be 0."""
    if SQUARE:
        bits = scaled.to(tl.int32, bitcast=True) + (draws >> 32 - _SQUARE_SHIFT).to(tl.int32)
        codes = tl.minimum(tl.maximum((bits >> _SQUARE_SHIFT) - _SQUARE_BASE, 0), 15)
    else:
        bits = tl.fma(tl.abs(scaled), _SPAN, _LOWEST).to(tl.int32, bitcast=True)
        bits += (draws >> 32 - _MEAN_SHIFT).to(tl.int32)
        codes = tl.minimum((bits >> _MEAN_SHIFT) - _MEAN_BASE, 7)
        codes |= scaled.to(tl.int32, bitcast=True) >> 28 & 8
    even, odd = tl.split(tl.reshape(codes, (scaled.shape[0], _BYTES, 2)))
    index = _byte_index(scaled.shape[0])
    mask = None if inside is None else 2 * index < inside
    tl.store(pairs + index, (even << 4 | odd).to(tl.uint8), mask=mask)
