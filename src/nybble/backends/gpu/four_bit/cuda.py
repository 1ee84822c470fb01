"""Choosing a tile of `four_bit_matmul.cu`, and planning it. Its costs are measured on an H100.

This is the one kernel that Triton cannot express.
"""

import functools
import struct
from collections.abc import Sequence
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


def choose_tile(
    multiprocessors: int, batch: int, heights: int | Sequence[int], columns: int
) -> Tile | None:
    """Return the quickest tile for weights of so many rows, or None to use another kernel."""
    heights = [heights] if isinstance(heights, int) else heights
    rows, fewest = sum(heights), min(heights)
    # One tile serves all batches up to a power of two, so that few are compiled.
    batch = max(1 << (batch - 1).bit_length(), 8)
    fits = fewest >= 16 and 0 < columns <= _MAX_COLUMNS and rows * columns <= _MAX_WEIGHTS
    if not fits or columns % _SLICE:
        return None
    if batch > _ANY_WEIGHT_BATCH and (batch > _MAX_BATCH or batch * rows * columns > _MAX_WORK):
        return None

    def nanoseconds(tile: Tile) -> int:
        a_slice = tile.row_tiles * (55 + 13 * tile.batch_tiles) + 45 * tile.batch_tiles
        waves = block_count(sum(tile.blocks(batch, each) for each in heights), multiprocessors)
        return waves * (1500 + columns // _SLICE * a_slice)

    return min((tile for tile in TILES if 16 * tile.row_tiles <= fewest), key=nanoseconds)


def accepts(x: Operand, weight: PackedWeight, bias: Operand | None) -> bool:
    packed, scales = weight.codes, Scales.of(weight)
    return (
        x.dtype in _ELEMENTS
        and scales.blocksize == _BLOCKSIZE
        and (packed.data_ptr() | scales.absmax.data_ptr()) % 16 == 0
        and (bias is None or bias.dtype in (x.dtype, torch.float32))
    )


def compile_tile(
    tile: Tile, dtype: torch.dtype, columns: int, nested: bool, parts: int = 1
) -> bytes:
    macros = {
        "ELEMENT": f'"{_ELEMENTS[dtype]}"',
        "NESTED": int(nested),
        "COLUMNS": columns,
        "PARTS": parts,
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
def _kernel(device: torch.device, tile: Tile, *choices: Any) -> cuda.Kernel:
    code = compile_tile(tile, *choices)
    return cuda.Kernel(device.index, code, "four_bit_matmul", 32 * _WARPS, tile.shared_bytes)


def _arguments(x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand) -> list[Any]:
    """Return the kernel's struct `Arguments`: its pointers, and then the rest as bytes."""
    (rows, columns), scales = weight.shape, Scales.of(weight)
    table = torch.tensor(TABLES[weight.format.name], dtype=x.dtype, device="cpu")
    numbers = struct.pack(
        "4I16H",
        *(x.numel() // columns, rows, max(scales.nested_blocksize.bit_length() - 1, 0)),
        bias is not None and bias.dtype == torch.float32,
        *table.view(torch.uint16).tolist(),
    )
    return [x, out, weight.codes, *scales.tensors(), bias, numbers]


def matmul(plan: Plan, tile: Tile, x: Operand, *weight_bias_and_out: Any) -> None:
    matmuls(plan, tile, x, [weight_bias_and_out])


def matmuls(plan: Plan, tile: Tile, x: Operand, parts: Sequence[Sequence[Any]]) -> None:
    """A part is a weight, its bias and its output. The address of `x` must be a multiple of 16."""
    weights, batch = [weight for weight, _, _ in parts], x.shape[:-1].numel()
    is_nested = Scales.of(weights[0]).nested_absmax is not None
    kernel = _kernel(plan.device, tile, x.dtype, x.shape[-1], is_nested, len(parts))
    blocks = sum(tile.blocks(batch, weight.shape[0]) for weight in weights)
    run = kernel.launcher(blocks, [field for part in parts for field in _arguments(x, *part)])
    plan.main.append(Step(f"four_bit_matmul in CUDA (grid {blocks})", run))
