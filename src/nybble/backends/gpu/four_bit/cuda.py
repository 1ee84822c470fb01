"""Choosing a tile of `four_bit_matmul.cu`, and planning it. Its costs are measured on an H100.

Triton cannot express this kernel, nor that of `batches.py`.
"""

import functools
import itertools
import struct
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch

from nybble.backends.gpu.runtime import cuda
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.four_bit import TABLES
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

_WARPS, _SLICE, _BLOCKSIZE = 8, 256, 64
_TABLE_BYTES, _SLOT_BYTES, _SLOTS = 34 << 10, 2304, 4
_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_ACTIVATIONS = None, "silu", "gelu_pytorch_tanh"
MAX_WEIGHTS = 1 << 36  # blocks are counted in 32 bits
_MAX_COLUMNS = 1 << 22  # and so are places within a tile


class Tile(NamedTuple):
    row_tiles: int  # of 16
    batch_tiles: int  # of 8

    def slots(self, target: Target) -> int:
        return min(_SLOTS, (target.shared_bytes - _TABLE_BYTES) // (_WARPS * _SLOT_BYTES))

    def shared_bytes(self, target: Target) -> int:
        sums = 8 * self.batch_tiles * (16 * self.row_tiles + 4) * 4
        return max(_TABLE_BYTES + _WARPS * self.slots(target) * _SLOT_BYTES, _WARPS * sums)

    def blocks(self, batch: int, rows: int) -> int:
        return block_count(rows, 16 * self.row_tiles) * block_count(batch, 8 * self.batch_tiles)


class Extras(NamedTuple):
    """What `ops.project` does around its products, and the choices of `ops.grouped_linear`."""

    norm: Operand | None = None
    eps: float = 0.0
    offset: float = 0.0
    activation: str | None = None
    residual: Operand | None = None
    factor: float = 1.0
    choices: Operand | None = None


def tiles_for(target: Target) -> list[Tile]:
    """As many rows as the registers and the shared memory have room for."""
    limits = ((1, 8), (2, 8), (4, 2)) if target.capability >= 80 else ((1, 8), (2, 5))
    tiles = [Tile(rows, batch) for batch, most in limits for rows in range(1, most + 1)]
    return [tile for tile in tiles if tile.shared_bytes(target) <= target.shared_bytes]


def choose_tile(
    target: Target, batch: int, heights: Sequence[int], columns: int, is_gated: bool = False
) -> Tile | None:
    """Return the quickest tile for weights of so many rows, or None if it has none for them."""
    fits = min(heights) >= 16 and 0 < columns <= _MAX_COLUMNS and columns % _SLICE == 0
    if not fits or sum(heights) * columns > MAX_WEIGHTS:
        return None
    # One tile serves all batches up to a power of two, so that few are compiled.
    batch, heights = max(1 << (batch - 1).bit_length(), 8), heights[: 1 if is_gated else None]

    def nanoseconds(tile: Tile) -> int:
        a_slice = tile.row_tiles * (55 + 13 * tile.batch_tiles) + 45 * tile.batch_tiles
        blocks = sum(tile.blocks(batch, each) for each in heights)
        slices = columns // _SLICE * (1 + is_gated)
        return block_count(blocks, target.multiprocessors) * (1500 + slices * a_slice)

    return min((x for x in tiles_for(target) if 16 * x.row_tiles <= min(heights)), key=nanoseconds)


def has_element(target: Target, dtype: torch.dtype) -> bool:
    return dtype in _ELEMENTS and target.capability >= (80 if dtype == torch.bfloat16 else 75)


def accepts(target: Target, x: Operand, weight: PackedWeight, bias: Operand | None) -> bool:
    packed, scales = weight.codes, Scales.of(weight)
    return (
        has_element(target, x.dtype)
        and scales.blocksize == _BLOCKSIZE
        and (x.data_ptr() | packed.data_ptr() | scales.absmax.data_ptr()) % 16 == 0
        and (bias is None or bias.dtype in (x.dtype, torch.float32))
    )


def can_norm(tile: Tile, norm: Operand, offset: float) -> bool:
    """The input is multiplied by the norm's weight before its size is known: float16 overflows."""
    is_usual = offset in (0, 1) and norm.data_ptr() % 16 == 0
    return norm.dtype == torch.bfloat16 and is_usual and tile.batch_tiles == 1


def compile_tile(target: Target, tile: Tile, dtype: torch.dtype, **macros: int) -> bytes:
    """`macros` are NESTED and COLUMNS, and any of PARTS, NORM, ACTIVATION and CHOSEN."""
    definitions = {"PARTS": 1, "NORM": 0, "ACTIVATION": 0, "CHOSEN": 0} | macros
    definitions |= {"ROW_TILES": tile.row_tiles, "BATCH_TILES": tile.batch_tiles, "WARPS": _WARPS}
    definitions |= {"SLOTS": tile.slots(target), "SHARED_BYTES": tile.shared_bytes(target)}
    return compile_kernel("four_bit_matmul", target, dtype, definitions)


def compile_kernel(name: str, target: Target, dtype: torch.dtype, macros: dict[str, int]) -> bytes:
    options = [f"-D{macro}={int(value)}" for macro, value in macros.items()]
    files = [resources.files(__package__) / item for item in ("tensor_cores.cuh", f"{name}.cu")]
    source = "".join(file.read_text() for file in files)
    return cuda.compile_cached(source, target, [f'-DELEMENT="{_ELEMENTS[dtype]}"', *options])


@functools.cache
def _kernel(device: torch.device, tile: Tile, dtype: torch.dtype, **macros: int) -> cuda.Kernel:
    code = compile_tile(target := target_of(device), tile, dtype, **macros)
    return cuda.Kernel(device, code, "four_bit_matmul", 32 * _WARPS, tile.shared_bytes(target))


def matmul(plan: Plan, tile: Tile, x: Operand, weight: Any, bias: Any, out: Operand) -> None:
    project(plan, tile, x, [weight], [bias], Extras(), out)


def project(
    plan: Plan,
    tile: Tile,
    x: Operand,
    weights: Sequence[PackedWeight],
    biases: Sequence[Operand | None],
    extras: Extras,
    out: Operand,
) -> None:
    scales, batch, choices = Scales.of(weights[0]), out.shape[:-1].numel(), extras.choices
    macros = {"NESTED": scales.nested_absmax is not None, "COLUMNS": x.shape[-1]}
    macros |= {"PARTS": len(weights), "ACTIVATION": _ACTIVATIONS.index(extras.activation)}
    macros["NORM"] = 0 if extras.norm is None else 1 + int(extras.offset)
    kernel = _kernel(plan.device, tile, x.dtype, CHOSEN=choices is not None, **macros)
    heights = [weight.shape[-2] for weight in weights]

    # The kernel's struct `Arguments`: pointers as operands, and the rest as bytes.
    table = torch.tensor(TABLES[weights[0].format.name], dtype=x.dtype, device="cpu")
    sizes = batch, out.shape[-1], max(scales.nested_blocksize.bit_length() - 1, 0)
    routing = weights[0].shape[0], batch // x.shape[:-1].numel()
    floats = extras.eps, extras.factor, *table.view(torch.uint16).tolist()
    fields: list[Any] = [x, out, extras.norm, extras.residual, choices]
    fields.append(struct.pack("5I2f16H4x", *sizes, *routing, *floats))
    firsts = itertools.accumulate(heights, initial=0)
    for weight, bias, first in zip(weights, biases, firsts, strict=False):
        is_wide = bias is not None and bias.dtype == torch.float32
        numbers = struct.pack("3I4x", weight.shape[-2], first, is_wide)
        fields += weight.codes, *Scales.of(weight).tensors(), bias, numbers

    room = batch if choices is None else 8 * batch  # a pair takes a whole tile of inputs
    blocks = sum(tile.blocks(room, rows) for rows in heights[: 1 if extras.activation else None])
    step = Step(f"four_bit_matmul in CUDA (grid {blocks})", kernel.launcher(blocks, fields))
    plan.main.append(step)
