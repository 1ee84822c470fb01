"""Tile shapes of the int8 product.

They are measured on Hopper GPUs, which also stood in for older ones.
"""

from typing import NamedTuple

import torch
import triton

from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.backends.gpu.runtime.target import Target
from nybble.formats.scales import block_count


class Tile(NamedTuple):
    batch: int
    rows: int
    step: int  # along K in int8
    float_step: int  # along K when nearly all columns hold outliers
    warps: int
    stages: int
    resident: int  # programs that fill a multiprocessor; K is split to reach as many
    picks: bool = True  # see `kernels.matmul`

    @property
    def name(self) -> str:
        names = {STREAMED: "streamed", VENDOR: "cuBLAS"}
        return names.get(self, f"tile {self.batch} x {self.rows}")


_TILE_16 = Tile(16, 64, 256, 128, 4, 3, resident=2)
_TILE_64 = Tile(64, 64, 128, 64, 4, 4, resident=2)
# Later releases of Triton run out of registers in the large tiles with four warps.
_IS_FRUGAL = triton.__version__.startswith("3.6.")
_TILE_128 = Tile(128, 64, 128, 64, 4 if _IS_FRUGAL else 8, 4, resident=2)
_SMALL_64 = Tile(64, 64, 128, 32, 4, 3, resident=2)
WIDE = Tile(128, 128, 64, 16, 4, 3, 1, picks=False)  # for Ampere and Ada
STREAMED = Tile(256, 128, 128, 64, 8, 4, resident=1)  # the Gluon kernel's, which is never split
VENDOR = Tile(64, 128, 16, 16, 8, 1, 1, picks=False)  # only finishes the sums that cuBLAS has made

# The largest batch for each tile; the last serves all larger ones too.
_HOPPER = {16: _TILE_16, 64: _TILE_64, 128: _TILE_128}
_NVIDIA = {16: _TILE_16._replace(float_step=64), 64: _SMALL_64}
_BLACKWELL = _NVIDIA | {64: _SMALL_64._replace(float_step=16)}  # which has registers for no more
# Outliers in float32 need several times the registers, and so do other GPUs' products.
_LEAN = {16: Tile(16, 64, 128, 16, 8, 3, resident=2), 64: Tile(64, 64, 64, 16, 8, 3, resident=2)}

_MIN_SPLIT_DEPTH = 1024
_MAX_DEPTH = 1 << 17  # so many products of 127 by -128 still fit in int32
_MIN_STREAMED_DEPTH = 256  # shorter rows are not padded, and have no room for gathered columns


def tiles_for(target: Target, dtype: torch.dtype) -> dict[int, Tile]:
    if not target.has_fast_dot:
        return {}
    if dtype == torch.float32 or not target.has_ptx:
        return _LEAN
    return _HOPPER if target.is_hopper else _BLACKWELL if target.capability >= 120 else _NVIDIA


def candidates(target: Target, dtype: torch.dtype) -> list[Tile]:
    tiles = tiles_for(target, dtype)
    large = [STREAMED] * (tiles is _HOPPER) + [WIDE] * _has_wide(target, dtype)
    return [*tiles.values(), *large, *[VENDOR] * target.has_ptx]


def _has_wide(target: Target, dtype: torch.dtype) -> bool:
    """It saves the pass that scales the vendor's sums. Later GPUs have wider instructions."""
    return _IS_FRUGAL and 80 <= target.capability < 90 and dtype.itemsize == 2


def preferred(
    target: Target, dtype: torch.dtype, batch: int, rows: int, columns: int
) -> list[Tile]:
    """Return the tiles to try, in order."""
    tiles = tiles_for(target, dtype)
    fitting = [tile for most, tile in tiles.items() if batch <= most] or [*tiles.values()][-1:]
    programs = block_count(batch, STREAMED.batch) * block_count(rows, STREAMED.rows)
    if tiles is _HOPPER:
        is_large = batch > max(tiles) and 2 * programs >= target.multiprocessors
        return [STREAMED] * is_large + fitting[:1]
    wide_programs = block_count(batch, WIDE.batch) * block_count(rows, WIDE.rows)
    is_wide = (
        _has_wide(target, dtype) and batch > WIDE.batch and wide_programs >= target.multiprocessors
    )
    # The vendor's sums take a pass of their own, which pays once one tile is too few.
    return (
        [WIDE] * is_wide
        + [VENDOR] * (target.has_ptx and batch > max(tiles, default=0))
        + fitting[:1]
    )


def suits(tile: Tile, columns: int) -> bool:
    if tile == STREAMED:
        return _MIN_STREAMED_DEPTH <= columns <= _MAX_DEPTH
    return tile not in (VENDOR, WIDE) or 0 < columns <= _MAX_DEPTH


def splits_for(target: Target, tile: Tile, batch: int, rows: int, columns: int) -> int:
    if tile in (STREAMED, VENDOR, WIDE):
        return 1
    programs = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    room = tile.resident * target.multiprocessors // programs
    # Each share of K is summed in int32 and then turned into a float.
    fewest = 1 << (block_count(columns, _MAX_DEPTH) - 1).bit_length() if columns else 1
    return max(split_count(room, columns // _MIN_SPLIT_DEPTH), fewest)
