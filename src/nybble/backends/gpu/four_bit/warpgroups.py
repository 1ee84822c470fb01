"""Planning `warpgroups.cu`, which multiplies middling batches on Hopper, for any format's reader."""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch

from nybble.backends.gpu.four_bit import cuda, readers
from nybble.backends.gpu.four_bit.batches import add_shares
from nybble.backends.gpu.four_bit.nibbles import planes_of
from nybble.backends.gpu.runtime.cuda import Kernel
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count
from nybble.formats.weight import PackedWeight

NAME = "warpgroups"
_SHARED_BYTES = 227 << 10


class Tile(NamedTuple):
    inputs: int
    slots: int  # for each warp's weights
    stage_blocks: int  # of 64 columns of x
    stages: int
    overlaps: bool  # whether a warp decodes during its own products
    shares: int = 2
    splits: int = 1
    warps: int = 16
    prefetched: int = 4 << 20
    early: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.warps // self.shares


TILES = Tile(16, 2, 4, 4, True), Tile(32, 2, 4, 3, True), Tile(64, 2, 2, 3, True)
TILES += (Tile(128, 2, 1, 3, False),)


def pays(target: Target, batch: int, rows: int, columns: int) -> bool:
    return target.is_hopper and 16 < batch <= 256


def tile_for(
    target: Target, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> Tile | None:
    """Return the tile for these operands, or None if the kernel cannot read them."""
    (rows, columns), batch = weight.shape, x.shape[:-1].numel()
    tile = next((tile for tile in TILES if batch <= tile.inputs), TILES[-1])
    if not (
        target.is_hopper
        and not target.is_stand_in
        and cuda.accepts(target, x, weight, bias)
        and readers.decoder_of(weight)
        and tile.rows <= rows
        and rows % 4 == columns % cuda.SLICE == out.data_ptr() % 16 == 0
        and columns <= cuda.MAX_COLUMNS
        and math.prod(weight.shape) <= cuda.MAX_WEIGHTS
    ):
        return None
    blocks = block_count(batch, tile.inputs) * block_count(rows, tile.rows)
    limits = target.multiprocessors // blocks, columns // (cuda.SLICE * tile.shares)
    return tile._replace(splits=split_count(*limits))


def compile_tile(
    target: Target, tile: Tile, dtype: torch.dtype, reader: tuple[str, ...], **macros: int
) -> bytes:
    """`macros` are COLUMNS and the `reader`'s."""
    names = "INPUTS", "SLOTS", "STAGE_BLOCKS", "STAGES", "OVERLAPS", "SHARES"
    macros["EARLY"] = tile.early
    macros |= zip(names, tile, strict=False)
    macros |= {
        "TEAM": tile.shares * tile.splits,
        "WARPS": tile.warps,
        "SHARED_BYTES": _SHARED_BYTES,
    }
    return cuda.compile_sliced(NAME, target, dtype, macros, reader)


@functools.cache
def _kernels(
    device: torch.device, tile: Tile, dtype: torch.dtype, reader: tuple[str, ...], **macros: int
) -> tuple[Kernel, Kernel]:
    code = compile_tile(target_of(device), tile, dtype, reader, **macros)
    arranging = Kernel(device, code, "arrange_inputs", 32, 0)
    return arranging, Kernel(device, code, NAME, 32 * tile.warps, _SHARED_BYTES)


def attempted(plan: Plan, *operands: Any) -> bool:
    """Plan `matmul`, or return False if it cannot do this product."""
    tile = tile_for(target_of(plan.device), *operands)
    return tile is not None and attempt("CUDA 4-bit", matmul, plan, tile, *operands)


def matmul(
    plan: Plan, tile: Tile, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> None:
    reader: Any = readers.decoder_of(weight)
    (rows, columns), batch = weight.shape, x.shape[:-1].numel()
    macros = reader.macros | {"COLUMNS": columns}
    arranging, product = _kernels(plan.device, tile, x.dtype, reader.headers, **macros)
    inputs = round_up(batch, tile.inputs)
    arranged = plan.scratch((inputs, columns), x.dtype)
    sums = out if tile.splits == 1 else plan.scratch((tile.splits, batch, rows), torch.float32)

    prefetched = cuda.columns_within(tile.prefetched, rows * macros["BITS"], columns) * bool(
        tile.prefetched
    )
    low, high = planes_of(reader.levels, x.dtype)
    numbers = struct.pack("10I", batch, prefetched, *low, *high)
    fields: Any = x, arranged, sums, numbers, *readers.part_fields([weight], [bias])
    warps = block_count(batch, 8) * columns // cuda.SLICE
    blocks = inputs // tile.inputs * block_count(rows, tile.rows) * tile.splits
    plan.prologue.append(Step("arrange_inputs in CUDA", arranging.launcher(warps, fields)))
    plan.main.append(Step(f"{NAME} in CUDA (grid {blocks})", product.launcher(blocks, fields)))
    if tile.splits > 1:
        add_shares(plan, sums, out)
