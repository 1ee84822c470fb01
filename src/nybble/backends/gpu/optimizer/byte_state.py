"""8-bit optimizer state, coded by tables of the dynamic maps.

The step is limited by its instructions, and a lookup takes a quarter of those that arithmetic does.
Encoding uses cells, as `blockwise/byte_codes.py` does. None of them is crowded for these maps.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.blockwise.byte_codes import gather
from nybble.formats.state.codecs import dynamic_map

# A cell is named by a float's top 16 bits, or for the signed map by 15.
_CELLS = tl.constexpr(1 << 16)


def _cells(is_signed: bool, is_square: bool) -> Tensor:
    entries, shift = dynamic_map(is_signed), 16 + is_signed
    midpoints, last = (entries[:-1] + entries[1:]) * 0.5, (1 << shift) - 1
    if is_square:  # only zero gets the code of zero
        midpoints[entries[:-1] == 0] = 0
    firsts = torch.arange(_CELLS.value, device="cpu") << shift
    ends = torch.stack([firsts, firsts + last]).int()
    low, high = torch.bucketize(ends.view(torch.float32), midpoints).aminmax(dim=0)
    # Within a cell, the absolute value of a float's bits rises as the float does.
    top = (ends.long().abs() if is_signed else ends.long()).amax(0)
    edge = torch.where(low == high, top, midpoints[low.clamp(max=254)].view(torch.int32).abs())
    return (((low + 1) << 24) - ((edge + 1) << 24 - shift)).int().view(torch.float32)


@functools.cache
def tables_on(device: torch.device) -> Tensor:
    """The unsigned map and the signed one, then the cells of each for other values and squares."""
    cells = [
        _cells(is_signed, is_square) for is_signed in (False, True) for is_square in (False, True)
    ]
    return torch.cat([dynamic_map(False), dynamic_map(True), *cells]).to(device)


@triton.jit
def decode(
    codes: tl.tensor, tables: tl.tensor, SIGNED: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    return gather(tables + 256 * SIGNED, codes.to(tl.uint32), PTX)


@triton.jit
def encode(
    values: tl.tensor,
    tables: tl.tensor,
    SIGNED: tl.constexpr,
    SQUARE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Return the uint8 codes nearest to `values`. Ties go to the lower entry."""
    bits, cells = values.to(tl.int32, bitcast=True), tables + (512 + (2 * SIGNED + SQUARE) * _CELLS)
    words = gather(cells, bits.to(tl.uint32) >> (16 + SIGNED), PTX).to(tl.int32, bitcast=True)
    rising = tl.abs(bits) if SIGNED else bits
    return ((rising * (128 if SIGNED else 256) + words) >> 24).to(tl.uint8)
