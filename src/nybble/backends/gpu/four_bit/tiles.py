"""Tile shapes of the fused 4-bit product.

Hopper's are measured on an H100. Other GPUs get those that fit in 64 KiB of shared memory.
"""

from typing import Literal, NamedTuple

import torch

from nybble.backends.gpu.runtime.launch import Target
from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.formats.scales import block_count


class Tile(NamedTuple):
    kernel: Literal["narrow", "wide", "overlapped"]
    batch: int
    rows: int
    runs: int  # of up to 64 weights, in one step
    warps: int
    stages: int
    resident: int  # programs that fill a multiprocessor; K is split to reach as many
    min_depth: int  # the shortest share of K that is worth a split
    uses_descriptor: bool = True  # for x

    @property
    def is_halved(self) -> bool:
        """See `halves.py`. A smaller tile has too few missing rows to be slowed by them."""
        return self.batch > 64


_NARROW_8 = Tile("narrow", 8, 16, 8, 4, 3, resident=7, min_depth=4096, uses_descriptor=False)
_NARROW_16 = Tile("narrow", 16, 32, 4, 2, 3, resident=4, min_depth=1024)
_NARROW_FLOAT32 = Tile("narrow", 16, 32, 4, 4, 2, resident=4, min_depth=1024, uses_descriptor=False)
_WIDE_32 = Tile("wide", 32, 64, 2, 4, 3, resident=4, min_depth=512)
_WIDE_64 = Tile("wide", 64, 64, 2, 4, 3, resident=2, min_depth=512)
_WIDE_128 = Tile("wide", 128, 64, 2, 4, 3, resident=2, min_depth=512)
OVERLAPPED = Tile("overlapped", 256, 64, 1, 4, 3, resident=2, min_depth=2048)

# The largest batch for each tile. Beyond the last, dequantizing first is faster.
_HOPPER = {
    8: _NARROW_8,
    16: _NARROW_16,
    32: _WIDE_32,
    64: _WIDE_64,
    128: _WIDE_128,
    512: OVERLAPPED,
}
_OTHER = {16: _NARROW_16, 32: _WIDE_32, 128: _WIDE_64}
_FLOAT32 = {32: _NARROW_FLOAT32}


def tiles_for(target: Target, dtype: torch.dtype) -> dict[int, Tile]:
    if dtype == torch.float32:
        return _FLOAT32
    return _HOPPER if target.is_hopper else _OTHER


def choose_tile(
    target: Target, dtype: torch.dtype, batch: int, rows: int, columns: int
) -> tuple[Tile, int] | None:
    """Return the tile and the number of splits of K, or None if no fused kernel is the fastest."""
    tile = next((tile for most, tile in tiles_for(target, dtype).items() if batch <= most), None)
    if tile is None:
        return None
    programs = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    limits = tile.resident * target.multiprocessors // programs, columns // tile.min_depth
    if tile != OVERLAPPED:
        return tile, split_count(*limits)
    # This one takes equal shares only, and loses on a weight too small to occupy the GPU.
    splits = split_count(*limits, (columns & -columns) // 64)
    return (tile, splits) if 4 * programs * splits >= 3 * target.multiprocessors else None
