"""Finding values in any 256-entry code, with tables that are built on the device.

The sorted code is three float32 rows of 256: the entries in ascending order, the midpoint below
each, and the code of each. A binary search of it costs nine lookups a value.

The table of cells costs one. A float's top bits name its cell, and nearly every cell holds at most
one midpoint, between consecutive codes. Its word has the lower code in the top byte, and below that
a number to which the value's other bits add a carry if the value is past the midpoint. Any other
cell is crowded: its word is odd, and leads to the search.
"""

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.dynamic_map import dynamic_code
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.plan import Operand, Plan

_ENTRIES, _MIDPOINTS, _CODES = tl.constexpr(0), tl.constexpr(256), tl.constexpr(512)
_CELLS, _CELLS_PER_PROGRAM = 1 << 16, 512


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
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turn the bits of floats into integers that order as the floats do, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def cell_shift(sorted_code: tl.tensor) -> tl.tensor:
    """A signed code is half as fine. With fewer cells, a warp's lookups touch fewer cache lines."""
    return tl.where(tl.load(sorted_code + _ENTRIES) < 0, 17, 16).to(tl.uint32)


@triton.jit
def _carry_unit(shift: tl.tensor) -> tl.tensor:
    """Written so that it stays a multiplication, which does not crowd the unit that shifts."""
    return 256 - 128 * (shift.to(tl.int32) - 16)


@triton.jit
def encode_nearest(values: tl.tensor, sorted_code: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return the nearest codes. Ties go to the lower entry."""
    return _code_of(_rank(values, sorted_code + _MIDPOINTS, PTX), sorted_code, PTX)


@triton.jit
def encode_ascending(values: tl.tensor, code: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return what `encode_nearest` does, without tables, for a code that is in ascending order.

    It walks there from the signed dynamic map's codes, so any other code takes many more steps.
    """
    codes, is_moving = dynamic_code(values).to(tl.int32), True
    while is_moving:
        entry = gather(code, codes, PTX)
        below = (gather(code, tl.maximum(codes - 1, 0), PTX) + entry) * 0.5
        above = (entry + gather(code, tl.minimum(codes + 1, 255), PTX)) * 0.5
        is_high, is_low = (values <= below) & (codes > 0), (values > above) & (codes < 255)
        steps = tl.where(is_low, 1, tl.where(is_high, -1, 0))
        codes += steps
        is_moving = tl.reduce_or(steps.ravel(), 0) != 0
    return codes


@triton.jit
def encode_by_cells(
    values: tl.tensor, shift: tl.tensor, cells: tl.tensor, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return what `encode_nearest` does, and words of which an odd one means that it is wrong."""
    keys = _ordered(values.to(tl.int32, bitcast=True))
    words = gather(cells, keys.to(tl.uint32) >> shift, PTX).to(tl.int32, bitcast=True)
    return (keys * _carry_unit(shift) + words).to(tl.uint32) >> 24, words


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
def _keys(code: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The index keeps equal entries in their order."""
    entries = tl.load(code + index)
    bits = tl.where(entries == 0, 0, entries.to(tl.int32, bitcast=True))
    return _ordered(bits).to(tl.int64) * 256 + index


@triton.jit
def _sort(code: tl.tensor, sorted_code: tl.tensor) -> None:
    index = tl.arange(0, 256)
    entries = tl.load(code + index)
    rank = index
    if tl.min((tl.load(code + tl.maximum(index - 1, 0)) <= entries).to(tl.int32)) == 0:
        keys, rank = _keys(code, index), 0 * index
        for first in range(0, 256, 32):
            others = _keys(code, first + tl.arange(0, 32))
            rank += tl.sum((others[:, None] < keys[None, :]).to(tl.int32), axis=0)
    tl.store(sorted_code + _ENTRIES + rank, entries)
    tl.store(sorted_code + _CODES + rank, index.to(tl.float32))
    tl.debug_barrier()
    below = tl.load(sorted_code + _ENTRIES + tl.maximum(index - 1, 0))
    tl.store(
        sorted_code + _MIDPOINTS + index, (below + tl.load(sorted_code + _ENTRIES + index)) * 0.5
    )


@triton.jit
def _fill_tables(
    code: tl.tensor, sorted_code: tl.tensor, cells: tl.tensor, COUNT: tl.constexpr
) -> None:
    # Every program sorts, and writes the same values: that is quicker than another launch.
    _sort(code, sorted_code)
    if cells is not None:
        tl.debug_barrier()
        shift, midpoints = cell_shift(sorted_code), sorted_code + _MIDPOINTS
        cell, span = tl.program_id(0) * COUNT + tl.arange(0, COUNT), (1 << shift).to(tl.int32) - 1
        first = cell << shift.to(tl.int32)
        low = _rank(_ordered(first).to(tl.float32, bitcast=True), midpoints, False)
        high = _rank(_ordered(first + span).to(tl.float32, bitcast=True), midpoints, False)
        midpoint = tl.load(midpoints + tl.minimum(low + 1, 255))
        bits = tl.where(midpoint == 0, 0, midpoint.to(tl.int32, bitcast=True))
        limit = tl.where(low == high, first + span, _ordered(bits))
        below = _code_of(low, sorted_code, False).to(tl.int32)
        step = _code_of(high, sorted_code, False).to(tl.int32) - below
        is_crowded = (low != high) & ((high != low + 1) | (step != 1))
        words = (below << 24) + (span - limit) * _carry_unit(shift) + is_crowded
        tl.store(cells + cell, words.to(tl.float32, bitcast=True))


def build_tables(plan: Plan, code: Operand, with_cells: bool) -> tuple[Operand, Operand | None]:
    """Return the sorted code and, if wanted, the table of cells."""
    sorted_code = plan.scratch((3 * 256,), torch.float32)
    cells = plan.scratch((_CELLS,), torch.float32) if with_cells else None
    programs = _CELLS // _CELLS_PER_PROGRAM if with_cells else 1
    settings = {"COUNT": _CELLS_PER_PROGRAM, "num_warps": 8}
    plan.prologue.append(launch(plan, _fill_tables, programs, code, sorted_code, cells, **settings))
    return sorted_code, cells
