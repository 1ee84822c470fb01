"""Planning `warpgroups.cu`, which multiplies middling batches on Hopper, in any format."""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch

from nybble.backends.gpu.four_bit import cuda, readers
from nybble.backends.gpu.four_bit.nibbles import planes_of
from nybble.backends.gpu.runtime.cuda import Kernel
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.shares import add_shares
from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count
from nybble.formats.weight import PackedWeight

NAME = "warpgroups"
MAX_BATCH, WIDTHS = 512, (16, 32, 64, 128)
_WARPS, _SHARED_BYTES = 16, 227 << 10
_MIN_WORK = 3 << 28  # multiplications that repay its longer start


class Tile(NamedTuple):
    inputs: int
    shares: int = 2  # of K, within a block
    splits: int = 1  # of K, among blocks

    @property
    def rows(self) -> int:
        return 16 * _WARPS // self.shares

    def blocks(self, batch: int, rows: int) -> int:
        return block_count(batch, self.inputs) * block_count(rows, self.rows) * self.splits


def pays(batch: int, rows: int, columns: int) -> bool:
    """Whether it is faster than `four_bit_matmul.cu`, which rounds a batch up alike."""
    work = (1 << (batch - 1).bit_length()) * rows * columns
    return WIDTHS[0] // 2 < batch <= MAX_BATCH and work >= _MIN_WORK


def tile_for(
    target: Target, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> Tile | None:
    """Return the tile for these operands, or None if the kernel cannot read them."""
    (rows, columns), batch = weight.shape, x.shape[:-1].numel()
    tile = Tile(next((width for width in WIDTHS if batch <= width), WIDTHS[-1]))
    if not (
        target.is_hopper
        and not target.is_stand_in
        and cuda.accepts(target, x, weight, bias)
        and readers.decoder_of(weight)
        and 0 < batch <= MAX_BATCH
        and tile.rows <= rows
        and rows % 4 == columns % cuda.SLICE == out.data_ptr() % 16 == 0
        and columns <= cuda.MAX_COLUMNS
        and math.prod(weight.shape) <= cuda.MAX_WEIGHTS
    ):
        return None
    room = target.multiprocessors // tile.blocks(batch, rows)
    splits = split_count(room, columns // (cuda.SLICE * tile.shares))
    # Half the rows make as many blocks as two splits, and need no pass that adds those up.
    return tile._replace(shares=4) if splits == 2 else tile._replace(splits=splits)


def compile_tile(
    target: Target, tile: Tile, dtype: torch.dtype, reader: tuple[str, ...], **macros: int
) -> bytes:
    """`macros` are COLUMNS and the `reader`'s."""
    # A ring holds one tile. More would delay the first, and the other warps hide the wait.
    slots = block_count(macros["BITS"] + macros.get("HIGH_BITS", 0), 4)
    macros |= {"INPUTS": tile.inputs, "SHARES": tile.shares, "TEAM": tile.shares * tile.splits}
    macros |= {"SLOTS": slots, "WARPS": _WARPS, "SHARED_BYTES": _SHARED_BYTES}
    return cuda.compile_sliced(NAME, target, dtype, macros, reader)


@functools.cache
def _kernels(
    device: torch.device, tile: Tile, dtype: torch.dtype, reader: tuple[str, ...], **macros: int
) -> tuple[Kernel, Kernel]:
    code = compile_tile(target_of(device), tile, dtype, reader, **macros)
    arranging = Kernel(device, code, "arrange_inputs", 32, 0)
    return arranging, Kernel(device, code, NAME, 32 * _WARPS, _SHARED_BYTES)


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
    arranged = plan.scratch((round_up(batch, tile.inputs), columns), x.dtype)
    sums = out if tile.splits == 1 else plan.scratch((tile.splits, batch, rows), torch.float32)

    low, high = planes_of(reader.levels, x.dtype)
    numbers = struct.pack("9I4x", batch, *low, *high)
    fields: Any = x, arranged, sums, numbers, *readers.part_fields([weight], [bias])
    warps = block_count(batch, 8) * columns // cuda.SLICE
    blocks = tile.blocks(batch, rows)
    plan.prologue.append(Step("arrange_inputs in CUDA", arranging.launcher(warps, fields)))
    plan.main.append(Step(f"{NAME} in CUDA (grid {blocks})", product.launcher(blocks, fields)))
    if tile.splits > 1:
        add_shares(plan, sums, out)
