"""Reading trellis codes in Triton; `formats/trellis.py` describes them."""

import triton
import triton.language as tl

from nybble.formats import trellis

_BLOCK, _SIGNS = tl.constexpr(trellis.BLOCK), tl.constexpr(trellis.SIGNS)


@triton.jit
def load_rotated_back(
    codes: tl.tensor, rows: tl.tensor, starts: tl.tensor, COLUMNS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Return [n, blocks, 64] in float32, for `rows` [n, 1] and the blocks' `starts` [1, blocks]."""
    BLOCKS: tl.constexpr = COLUMNS // _BLOCK
    planes = codes.to(tl.pointer_type(tl.uint64)) + rows * (BITS * BLOCKS)
    planes += tl.minimum(starts // _BLOCK, BLOCKS - 1)
    path = tl.load(planes)
    ranks = _bits_of(path << 1) | _bits_of(path ^ path << 2) << 1
    for plane in tl.static_range(1, BITS):
        ranks |= _bits_of(tl.load(planes + plane * BLOCKS)) << (plane + 1)
    odd = 2 * ranks + (1 - (2 << BITS))
    levels = odd * (tl.abs(odd) + (2 << BITS))
    for stage in tl.static_range(6):
        levels = _sums_and_differences(levels, 1 << stage)
    is_negated = _bits_of(tl.full((1, 1), _SIGNS, tl.uint64)) == 1
    return tl.where(is_negated, -levels, levels).to(tl.float32)


@triton.jit
def _bits_of(words: tl.tensor) -> tl.tensor:
    return (words[:, :, None] >> tl.arange(0, _BLOCK).to(tl.uint64)).to(tl.int32) & 1


@triton.jit
def _sums_and_differences(values: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """One stage of the Hadamard transform. A sum works wherever the compiler has put the two."""
    pairs = values.reshape(values.numel // (2 * GAP), 2, GAP)
    both = tl.sum(pairs, axis=1, keep_dims=True) - 2 * tl.arange(0, 2)[None, :, None] * pairs
    return both.reshape(values.shape)
