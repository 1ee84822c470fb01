"""Finding values in any 256-entry code, with tables that are built on the device.

The sorted code is three float32 rows of 256: the entries in ascending order, the midpoint below
each, and the code of each. A binary search of it costs nine lookups a value.

The table of cells costs one. A float's top 16 bits name its cell, and nearly every cell holds at
most one midpoint, so a word can describe it: `limit << 16 | outer << 8 | inner`. A value whose low
16 bits exceed `limit` gets the code `outer`, else `inner`. A crowded cell leads to the search.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.triton.launch import Launch
from nybble.backends.triton.replay import scratch

_ENTRIES, _MIDPOINTS, _CODES = tl.constexpr(0), tl.constexpr(256), tl.constexpr(512)
_CELLS, _CELLS_PER_PROGRAM = 1 << 16, 512
# No other cell has the last possible limit and two different codes.
_CROWDED = tl.constexpr(0xFFFF0100)


@triton.jit
def gather(table: tl.tensor, index: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return `table[index]` for a float32 table that this kernel does not write."""
    if PTX:
        # tl.load would move the indices to another layout and back, through shared memory.
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [table + index], tl.float32, is_pure=True, pack=1
        )
    else:
        values = tl.load(table + index)
    return values


@triton.jit
def _rank(values: tl.tensor, row: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Count the items of the ascending `row[1:256]` that are below each value."""
    rank = tl.zeros(values.shape, tl.int32)
    for level in tl.static_range(8):
        rank += tl.where(values > gather(row + (128 >> level), rank, PTX), 128 >> level, 0)
    return rank


@triton.jit
def _code_of(rank: tl.tensor, sorted_code: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return gather(sorted_code + _CODES, rank, PTX).to(tl.uint32)


@triton.jit
def encode_nearest(
    values: tl.tensor, sorted_code: tl.tensor, cells: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Return the nearest codes in the low byte. Ties go to the lower entry. `cells` may be None."""
    if cells is None:
        codes = _code_of(_rank(values, sorted_code + _MIDPOINTS, PTX), sorted_code, PTX)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        cell = gather(cells, bits >> 16, PTX).to(tl.uint32, bitcast=True)
        codes = tl.where(bits << 16 > cell, cell >> 8, cell)
        if tl.min(cell ^ _CROWDED) == 0:
            codes = encode_nearest(values, sorted_code, None, PTX)
    return codes


@triton.jit
def encode_stochastic(
    values: tl.tensor, draws: tl.tensor, sorted_code: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Return a neighbour of each value, such that the mean over uniform `draws` is the value."""
    entries = sorted_code + _ENTRIES
    rank = tl.minimum(_rank(values, entries, PTX), 254)
    low, high = gather(entries, rank, PTX), gather(entries + 1, rank, PTX)
    return _code_of(rank + (draws * (high - low) < values - low), sorted_code, PTX)


@triton.jit
def _sort(code: tl.tensor, sorted_code: tl.tensor) -> None:
    index = tl.arange(0, 256)
    entries = tl.load(code + index)
    rank = index
    if tl.min((tl.load(code + tl.maximum(index - 1, 0)) <= entries).to(tl.int32)) == 0:
        # Integers that order as the entries do, with the index to keep equal ones in their order.
        bits = tl.where(entries == 0, 0, entries.to(tl.int32, bitcast=True))
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) * 256 + index
        rank = tl.sum((keys[:, None] < keys[None, :]).to(tl.int32), axis=0)
    tl.store(sorted_code + _ENTRIES + rank, entries)
    tl.store(sorted_code + _CODES + rank, index.to(tl.float32))
    tl.debug_barrier()
    below = tl.load(sorted_code + _ENTRIES + tl.maximum(index - 1, 0))
    tl.store(
        sorted_code + _MIDPOINTS + index, (below + tl.load(sorted_code + _ENTRIES + index)) * 0.5
    )


@triton.jit
def _build_cells(sorted_code: tl.tensor, cells: tl.tensor, COUNT: tl.constexpr) -> None:
    cell = (tl.program_id(0) * COUNT + tl.arange(0, COUNT)).to(tl.uint32)
    midpoints = sorted_code + _MIDPOINTS
    inner = _rank((cell << 16).to(tl.float32, bitcast=True), midpoints, False)
    outer = _rank((cell << 16 | 0xFFFF).to(tl.float32, bitcast=True), midpoints, False)
    first = tl.load(midpoints + tl.minimum(tl.minimum(inner, outer) + 1, 255))
    last = tl.load(midpoints + tl.maximum(inner, outer))
    # A value on the midpoint belongs to the lower entry, which for a negative one is the outer.
    limit = first.to(tl.uint32, bitcast=True) - (cell >> 15)
    word = (
        limit << 16 | _code_of(outer, sorted_code, False) << 8 | _code_of(inner, sorted_code, False)
    )
    word = tl.where((inner != outer) & (first != last), _CROWDED, word)
    tl.store(cells + cell, word.to(tl.float32, bitcast=True))


_SORT = Launch(_sort, {"num_warps": 8})
_BUILD_CELLS = Launch(_build_cells, {"num_warps": 8}, COUNT=_CELLS_PER_PROGRAM)


def sort_code(code: Tensor) -> Tensor:
    sorted_code = scratch(3 * 256, torch.float32, code.device)
    _SORT((1, 1, 1), code, sorted_code)
    return sorted_code


def build_cells(sorted_code: Tensor) -> Tensor:
    cells = scratch(_CELLS, torch.float32, sorted_code.device)
    _BUILD_CELLS((_CELLS // _CELLS_PER_PROGRAM, 1, 1), sorted_code, cells)
    return cells
