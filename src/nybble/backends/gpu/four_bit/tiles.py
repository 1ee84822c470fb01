"""The kernels of the 4-bit product, their tile shapes, and which one to prefer.

They are measured on Hopper GPUs, which also stood in for older ones. Those that are not Hopper's
alone fit in 64 KiB of shared memory.
"""

from typing import Literal, NamedTuple

import torch

from nybble.backends.gpu.four_bit import warpgroups
from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.backends.gpu.runtime.target import Target
from nybble.formats.scales import block_count

# The ways that have no `Tile`.
CUDA, BATCHES, DEQUANTIZE = "CUDA", "CUDA for batches", "dequantize"
WARPGROUPS = "CUDA for Hopper"
# The kernel for small batches is the fastest up to this batch, or on Turing up to half of it, and
# beyond that for products of at most so many multiplications.
_ANY_WEIGHT_BATCH, _MAX_WORK = 32, 1 << 30
MAX_CUDA_BATCH = 128


class Tile(NamedTuple):
    kernel: Literal["narrow", "wide", "overlapped"]
    batch: int
    rows: int
    runs: int  # of up to 64 weights, in one step
    warps: int
    stages: int
    resident: int  # programs that fill a multiprocessor; K is split to reach as many
    min_depth: int  # the shortest share of K that is worth a split
    uses_descriptor: bool = False  # for x; only Hopper loads through one quickly

    @property
    def name(self) -> str:
        return f"{self.kernel} {self.batch} x {self.rows}"

    @property
    def is_halved(self) -> bool:
        """See `halves.py`. A smaller tile has too few missing rows to be slowed by them."""
        return self.batch > 64


OVERLAPPED = Tile("overlapped", 256, 64, 1, 4, 3, 2, 2048, uses_descriptor=True)
_NARROW_8 = Tile("narrow", 8, 16, 8, 4, 3, resident=7, min_depth=4096)
_NARROW_16 = Tile("narrow", 16, 32, 4, 2, 3, resident=4, min_depth=1024)

# The largest batch for each tile. The wide kernel is for Hopper alone: built for Ampere, it is
# slow, and Triton 3.6 gives wrong results.
_HOPPER = {
    8: _NARROW_8,
    16: _NARROW_16._replace(uses_descriptor=True),
    32: Tile("wide", 32, 64, 2, 4, 3, resident=4, min_depth=512, uses_descriptor=True),
    64: Tile("wide", 64, 64, 2, 4, 3, resident=2, min_depth=512, uses_descriptor=True),
    128: Tile("wide", 128, 64, 2, 4, 3, resident=2, min_depth=512, uses_descriptor=True),
    512: OVERLAPPED,
}
_NVIDIA = {8: _NARROW_8, 32: _NARROW_16}
_OTHER = {32: Tile("narrow", 16, 16, 1, 4, 2, resident=8, min_depth=1024)}
_FLOAT32 = {32: Tile("narrow", 16, 16, 4, 4, 2, resident=4, min_depth=1024)}


def tiles_for(target: Target, dtype: torch.dtype) -> dict[int, Tile]:
    if not target.has_fast_dot:
        return {}
    if dtype == torch.float32:
        return _FLOAT32 if target.has_ptx else _OTHER
    return _HOPPER if target.is_hopper else _NVIDIA if target.has_ptx else _OTHER


def preferred(target: Target, dtype: torch.dtype, batch: int, rows: int, columns: int) -> list[str]:
    """Return the names of the ways to try, in order."""
    rounded, names = 1 << (batch - 1).bit_length(), []
    if target.is_hopper and batch > _NARROW_16.batch and warpgroups.pays(batch, rows, columns):
        names.append(WARPGROUPS)
    is_small = batch <= _ANY_WEIGHT_BATCH // (1 if target.has_fast_dot else 2)
    if is_small or rounded * rows * columns <= _MAX_WORK:
        names.append(CUDA)
    # Dequantizing costs as much as `balance` rows do. From Hopper on, the vendor's product also has
    # wider instructions than ours.
    is_outdone = target.is_stand_in or target.capability in (100, 103)
    most = target.balance // 2 if is_outdone else 2 * target.balance
    if not target.is_hopper and _NARROW_16.batch < batch <= most:
        names.append(BATCHES)
    names += [tile.name for most, tile in tiles_for(target, dtype).items() if batch <= most][:1]
    return [*names, DEQUANTIZE]


def splits_for(target: Target, tile: Tile, batch: int, rows: int, columns: int) -> int:
    """Return the number of splits of K, or 0 if the tile does not suit this product."""
    programs = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    limits = tile.resident * target.multiprocessors // programs, columns // tile.min_depth
    if tile != OVERLAPPED:
        return split_count(*limits)
    # This one takes equal shares only, and loses on a weight too small to occupy the GPU.
    splits = split_count(*limits, (columns & -columns) // 64)
    return splits if 4 * programs * splits >= 3 * target.multiprocessors else 0
