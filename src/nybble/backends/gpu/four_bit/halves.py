"""Reading tiles of x by descriptor without passing its last row.

Hopper's copy engine fills rows that do not exist several times more slowly than it reads others.
So a tile is two halves that overlap where the batch is short, and the last tile overlaps the one
before. Some rows are then computed twice, to the same bits.
"""

import triton
import triton.language as tl


def halved_shape(batch: int, columns: int, tile_batch: int, step: int) -> list[list[int]]:
    """Return a descriptor's shape, strides and block. `batch` must exceed half a tile."""
    half = tile_batch // 2
    apart = min(half, batch - half)
    return [[2, batch - apart, columns], [apart * columns, columns, 1], [2, half, step]]


@triton.jit
def halved_rows(
    first: tl.tensor, places: tl.tensor, batch: tl.tensor, TILE_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For the tile that would start at `first`: where it does, and the row at each of `places`."""
    HALF: tl.constexpr = TILE_M // 2
    apart = tl.minimum(batch - HALF, HALF)
    first = tl.minimum(first, batch - apart - HALF)
    return first, first + places // HALF * apart + places % HALF
