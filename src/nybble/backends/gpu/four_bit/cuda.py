"""Choosing a tile of `four_bit_matmul.cu`, and planning it. Its costs are measured on an H100.

This is the one kernel that Triton cannot express.
"""

import functools
import struct
from importlib import resources
from typing import Any, NamedTuple

import torch

from nybble.backends.gpu.runtime import cuda
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.four_bit import TABLES
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

_WARPS, _SLICE, _BLOCKSIZE = 8, 256, 64
_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
# Beyond this batch, it is the fastest for products of at most so many multiplications.
_ANY_WEIGHT_BATCH, _MAX_BATCH, _MAX_WORK = 32, 128, 1 << 30
_MAX_WEIGHTS = 1 << 36  # blocks are counted in 32 bits
_MAX_COLUMNS = 1 << 22  # and so are places within a tile


class Tile(NamedTuple):
    row_tiles: int  # of 16
    batch_tiles: int  # of 8

    @property
    def slots(self) -> int:
        return 6 if self.batch_tiles == 1 else 8

    @property
    def shared_bytes(self) -> int:
        return 33 * 1024 + _WARPS * self.slots * 2304

    def blocks(self, batch: int, rows: int) -> int:
        return block_count(rows, 16 * self.row_tiles) * block_count(batch, 8 * self.batch_tiles)


# As many rows as the registers have room for.
TILES = [
    Tile(row_tiles, batch_tiles)
    for batch_tiles, most in ((1, 8), (2, 8), (4, 4))
    for row_tiles in range(1, most + 1)
]


def choose_tile(multiprocessors: int, batch: int, rows: int, columns: int) -> Tile | None:
    """Return the quickest tile, or None if this kernel is not the one for the shape."""
    # One tile serves all batches up to a power of two, so that few are compiled.
    batch = max(1 << (batch - 1).bit_length(), 8)
    fits = rows >= 16 and 0 < columns <= _MAX_COLUMNS and rows * columns <= _MAX_WEIGHTS
    if not fits or columns % _SLICE:
        return None
    if batch > _ANY_WEIGHT_BATCH and (batch > _MAX_BATCH or batch * rows * columns > _MAX_WORK):
        return None

    def nanoseconds(tile: Tile) -> int:
        a_slice = tile.row_tiles * (55 + 13 * tile.batch_tiles) + 45 * tile.batch_tiles
        waves = block_count(tile.blocks(batch, rows), multiprocessors)
        return waves * (1500 + columns // _SLICE * a_slice)

    return min((tile for tile in TILES if 16 * tile.row_tiles <= rows), key=nanoseconds)


def accepts(x: Operand, weight: PackedWeight, bias: Operand | None) -> bool:
    packed, scales = weight.codes, Scales.of(weight)
    return (
        x.dtype in _ELEMENTS
        and scales.blocksize == _BLOCKSIZE
        and (packed.data_ptr() | scales.absmax.data_ptr()) % 16 == 0
        and (bias is None or bias.dtype in (x.dtype, torch.float32))
    )


def compile_tile(tile: Tile, dtype: torch.dtype, columns: int, nested: bool) -> bytes:
    macros = {
        "ELEMENT": f'"{_ELEMENTS[dtype]}"',
        "NESTED": int(nested),
        "COLUMNS": columns,
        "ROW_TILES": tile.row_tiles,
        "BATCH_TILES": tile.batch_tiles,
        "WARPS": _WARPS,
        "SLOTS": tile.slots,
        "SHARED_BYTES": tile.shared_bytes,
    }
    source = resources.files(__package__).joinpath("four_bit_matmul.cu").read_text()
    definitions = (f"-D{name}={value}" for name, value in macros.items())
    return cuda.compile_cached(source, ["-arch=sm_90", "-std=c++17", *definitions])


@functools.cache
def _kernel(
    device: torch.device, tile: Tile, dtype: torch.dtype, columns: int, nested: bool
) -> cuda.Kernel:
    code = compile_tile(tile, dtype, columns, nested)
    return cuda.Kernel(device.index, code, "four_bit_matmul", 32 * _WARPS, tile.shared_bytes)


def matmul(
    plan: Plan, tile: Tile, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> None:
    """The address of `x` must be a multiple of 16."""
    (rows, columns), scales = weight.shape, Scales.of(weight)
    batch, is_nested = x.numel() // columns, scales.nested_absmax is not None
    table = torch.tensor(TABLES[weight.format.name], dtype=x.dtype, device="cpu")
    # The struct `Arguments` of the kernel: its pointers, and then these.
    numbers = struct.pack(
        "4I16H",
        *(batch, rows, max(scales.nested_blocksize.bit_length() - 1, 0)),
        bias is not None and bias.dtype == torch.float32,
        *table.view(torch.uint16).tolist(),
    )
    pointers: Any = x, out, weight.codes, *scales.tensors(), bias
    blocks = tile.blocks(batch, rows)
    kernel = _kernel(plan.device, tile, x.dtype, columns, is_nested)
    run = kernel.launcher(blocks, pointers, numbers)
    plan.main.append(Step(f"four_bit_matmul in CUDA (grid {blocks})", run))
