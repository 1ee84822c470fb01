"""Tile shapes of the int8 product.

Hopper's are measured on an H100. Other GPUs get those that fit in 64 KiB of shared memory.
"""

from typing import NamedTuple

import torch

from nybble.backends.gpu.runtime.launch import Target
from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.formats.scales import block_count


class Tile(NamedTuple):
    batch: int
    rows: int
    step: int  # along K in int8
    float_step: int  # along K when nearly all columns hold outliers
    warps: int
    stages: int
    resident: int  # programs that fill a multiprocessor; K is split to reach as many


_TILE_16 = Tile(16, 64, 256, 128, 4, 3, resident=2)
_TILE_64 = Tile(64, 64, 128, 64, 4, 4, resident=2)
_TILE_128 = Tile(128, 64, 128, 64, 4, 4, resident=2)
_SMALL_64 = Tile(64, 64, 128, 32, 4, 3, resident=2)
STREAMED = Tile(256, 128, 128, 64, 8, 4, resident=1)  # the Gluon kernel's, which is never split

# The largest batch for each tile; the last serves all larger ones too.
_HOPPER = {16: _TILE_16, 64: _TILE_64, 128: _TILE_128}
_OTHER = {16: _TILE_16, 64: _SMALL_64}

_MIN_SPLIT_DEPTH = 1024
_MAX_DEPTH = 1 << 17  # so many products of 127 by -128 still fit in int32
_MIN_STREAMED_DEPTH = 256  # shorter rows are not padded, and have no room for gathered columns


def tiles_for(target: Target, dtype: torch.dtype) -> dict[int, Tile]:
    # Outliers in float32 need several times the registers.
    return _HOPPER if target.is_hopper and dtype != torch.float32 else _OTHER


def choose_tile(
    target: Target, dtype: torch.dtype, batch: int, rows: int, columns: int
) -> tuple[Tile, int]:
    """Return the tile and the number of splits of K."""
    tiles = tiles_for(target, dtype)
    tile = tiles[min((most for most in tiles if batch <= most), default=max(tiles))]
    programs = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    room = tile.resident * target.multiprocessors // programs
    # Each share of K is summed in int32 and then turned into a float.
    fewest = 1 << (block_count(columns, _MAX_DEPTH) - 1).bit_length() if columns else 1
    return tile, max(split_count(room, columns // _MIN_SPLIT_DEPTH), fewest)


def suits_streaming(
    target: Target, dtype: torch.dtype, batch: int, rows: int, columns: int
) -> bool:
    programs = block_count(batch, STREAMED.batch) * block_count(rows, STREAMED.rows)
    is_large = batch > max(_HOPPER) and 2 * programs >= target.multiprocessors
    fits = _MIN_STREAMED_DEPTH <= columns <= _MAX_DEPTH
    return is_large and fits and tiles_for(target, dtype) is _HOPPER
