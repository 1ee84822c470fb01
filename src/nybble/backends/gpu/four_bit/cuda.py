"""Choosing a tile of `four_bit_matmul.cu`, and planning it. Its costs are measured on an H100.

Triton cannot express this kernel, nor that of `batches.py`.
"""

import functools
import math
import struct
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple, cast

import torch

from nybble.backends.gpu.four_bit import readers
from nybble.backends.gpu.four_bit.nibbles import planes_of
from nybble.backends.gpu.runtime import cuda
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count
from nybble.formats.weight import PackedWeight

SLICE = 256
_TABLE_BYTES, _DIVISOR_BYTES, _SLOT_BYTES, _ALL_SLOTS = 34 << 10, 1024, 2304, 32
_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_ACTIVATIONS = None, "silu", "gelu_pytorch_tanh"
_PREFETCHED_BYTES = 4 << 20  # more would hold up the kernel that is still running
MAX_WEIGHTS = 1 << 36  # groups of 32 are counted in 32 bits
MAX_COLUMNS = 1 << 22  # and so are places within a tile


class Tile(NamedTuple):
    row_tiles: int  # of 16
    batch_tiles: int  # of 8
    is_single: bool = False  # it takes one input instead
    warps: int = 8

    def slots(self, target: Target) -> int:
        """For each warp."""
        room = (target.shared_bytes - _TABLE_BYTES - _DIVISOR_BYTES) // _SLOT_BYTES
        slots = min(_ALL_SLOTS, room) // self.warps
        # On Hopper, more requests only delay a warp's first tile.
        return min(slots, 3) if target.is_hopper else slots

    def shared_bytes(self, target: Target) -> int:
        sums = 8 * self.batch_tiles * (16 * self.row_tiles + 4) * 4
        rings = self.warps * self.slots(target) * _SLOT_BYTES
        # With less, Hopper may start two of these on one multiprocessor and leave another idle.
        may_double = target.is_hopper and self.warps == 8 and (self.is_single or self.row_tiles > 4)
        least = target.shared_bytes // 2 if may_double else 0
        return max(_TABLE_BYTES + rings, self.warps * sums, least) + _DIVISOR_BYTES

    def blocks(self, batch: int, rows: int) -> int:
        inputs = 1 if self.is_single else 8 * self.batch_tiles
        return block_count(rows, 16 * self.row_tiles) * block_count(batch, inputs)


class Extras(NamedTuple):
    """What `ops.project` does around its products, and the choices of `ops.grouped_linear`."""

    norm: Operand | None = None
    eps: float = 0.0
    offset: float = 0.0
    activation: str | None = None
    residual: Operand | None = None
    factor: float = 1.0
    choices: Operand | None = None


def tiles_for(target: Target, tallest: Sequence[int] = readers.TALLEST) -> list[Tile]:
    """As many rows as the registers and the shared memory have room for."""
    one, two, four, single = tallest
    if target.capability < 80:  # where the copies wait in registers
        two, four = two - 3, 0
    if target.shared_bytes < _TABLE_BYTES + _ALL_SLOTS * _SLOT_BYTES:
        single = 0
    kinds = Tile(one, 1), Tile(two, 2), Tile(four, 4), Tile(one, 1, True), Tile(single, 1, True, 16)
    tiles = [x._replace(row_tiles=rows) for x in kinds for rows in range(1, x.row_tiles + 1)]
    return [tile for tile in tiles if tile.shared_bytes(target) <= target.shared_bytes]


def tile_for(
    target: Target,
    x: Operand,
    weights: Sequence[PackedWeight],
    biases: Sequence[Operand | None],
    is_gated: bool = False,
    choices: int = 0,
) -> Tile | None:
    """Return the tile for these operands, or None if the kernel cannot read them.

    With `choices`, the one weight is a stack, of which each choice multiplies a single input.
    """
    if not all(accepts(target, x, *pair) for pair in zip(weights, biases, strict=True)):
        return None
    heights, batch = [weight.shape[-2] for weight in weights], x.shape[:-1].numel()
    sizes = (1, heights * choices) if choices else (batch, heights)
    found = [readers.reader_of(weight, is_single=sizes[0] == 1) for weight in weights]
    first, *others = cast(list[readers.Reader], found)
    if (
        any(other.macros != first.macros for other in others)
        or math.prod(weights[0].shape) > MAX_WEIGHTS
    ):
        return None
    return choose_tile(target, *sizes, x.shape[-1], is_gated, first.tallest)


def choose_tile(
    target: Target,
    batch: int,
    heights: Sequence[int],
    columns: int,
    is_gated: bool = False,
    tallest: Sequence[int] = readers.TALLEST,
) -> Tile | None:
    """Return the quickest tile for weights of so many rows, or None if it has none for them."""
    fits = min(heights) >= 16 and 0 < columns <= MAX_COLUMNS and columns % SLICE == 0
    if not fits or sum(heights) * columns > MAX_WEIGHTS:
        return None
    # One tile serves all batches up to a power of two, so that few are compiled.
    batch = 1 if batch == 1 else max(1 << (batch - 1).bit_length(), 8)
    heights = heights[: 1 if is_gated else None]
    slices = columns // SLICE * (1 + is_gated)

    def cost(tile: Tile) -> tuple[int, int]:
        """Nanoseconds first. Then, more warps hide more latency, if each has a slice."""
        a_slice = tile.row_tiles * (55 + 13 * tile.batch_tiles) + 45 * tile.batch_tiles
        waves = block_count(sum(tile.blocks(batch, x) for x in heights), target.multiprocessors)
        nanoseconds = waves * (1500 + slices * a_slice)
        return nanoseconds, -tile.warps if tile.warps <= slices else tile.warps

    tiles = (tile for tile in tiles_for(target, tallest) if tile.is_single == (batch == 1))
    return min((tile for tile in tiles if 16 * tile.row_tiles <= min(heights)), key=cost)


def has_element(target: Target, dtype: torch.dtype) -> bool:
    return dtype in _ELEMENTS and target.capability >= (80 if dtype == torch.bfloat16 else 75)


def accepts(target: Target, x: Operand, weight: PackedWeight, bias: Operand | None) -> bool:
    return (
        has_element(target, x.dtype)
        and x.data_ptr() % 16 == 0
        and (reader := readers.reader_of(weight)) is not None
        and target.capability >= reader.oldest
        and (bias is None or bias.dtype in (x.dtype, torch.float32))
    )


def can_norm(tile: Tile, norm: Operand, offset: float) -> bool:
    """The input is multiplied by the norm's weight before its size is known: float16 overflows."""
    is_usual = offset in (0, 1) and norm.data_ptr() % 16 == 0
    return norm.dtype == torch.bfloat16 and is_usual and tile.batch_tiles == 1


def compile_tile(
    target: Target, tile: Tile, dtype: torch.dtype, reader: tuple[str, ...], **macros: int
) -> bytes:
    """`macros` are COLUMNS, the `reader`'s, and any of PARTS, NORM, ACTIVATION and CHOSEN."""
    macros = {"PARTS": 1, "NORM": 0, "ACTIVATION": 0, "CHOSEN": 0} | macros
    macros |= zip(("ROW_TILES", "BATCH_TILES", "SINGLE", "WARPS"), tile, strict=True)
    macros |= {"TEAM": tile.warps >> bool(macros["ACTIVATION"]), "FEEDS_INPUTS": not tile.is_single}
    is_shallow = target.is_hopper and tile.warps == 16 and reader in readers.SHALLOW
    macros |= {
        "SLOTS": 1 if is_shallow else tile.slots(target),
        "SHARED_BYTES": tile.shared_bytes(target),
    }
    return compile_sliced("four_bit_matmul", target, dtype, macros, reader)


def compile_sliced(
    name: str, target: Target, dtype: torch.dtype, macros: dict[str, int], reader: Sequence[str]
) -> bytes:
    """Compile a kernel that builds on `slices.cuh`."""
    unset = "HIGH_BITS", "IN_PLANES", "NESTED", "DIVIDEND", "SINGLE", "ACTIVATION", "FEEDS_INPUTS"
    defaults = {"BITS": 4, "ROW_TILES": 1, "BATCH_TILES": 1} | dict.fromkeys(unset, 0)
    own = (f"readers/{header}.cuh" for header in ("common", *reader))
    headers = "hopper.cuh", "copier.cuh", "slices.cuh", *own, "feeder.cuh"
    return compile_kernel(name, target, dtype, defaults | macros, *headers)


def compile_kernel(
    name: str, target: Target, dtype: torch.dtype, macros: dict[str, int], *headers: str
) -> bytes:
    options = [f"-D{macro}={int(value)}" for macro, value in macros.items()]
    folder, names = (
        resources.files(__package__) / "sources",
        ("tensor_cores.cuh", *headers, f"{name}.cu"),
    )
    source = "".join((folder / item).read_text() for item in names)
    return cuda.compile_cached(source, target, [f'-DELEMENT="{_ELEMENTS[dtype]}"', *options])


@functools.cache
def _kernel(
    device: torch.device, tile: Tile, dtype: torch.dtype, reader: tuple[str, ...], **macros: int
) -> cuda.Kernel:
    code = compile_tile(target := target_of(device), tile, dtype, reader, **macros)
    return cuda.Kernel(device, code, "four_bit_matmul", 32 * tile.warps, tile.shared_bytes(target))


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
    reader: Any = readers.reader_of(weights[0], tile.is_single)
    batch, columns, choices = out.shape[:-1].numel(), x.shape[-1], extras.choices
    macros = reader.macros | {"COLUMNS": columns, "CHOSEN": choices is not None}
    macros |= {"PARTS": len(weights), "ACTIVATION": _ACTIVATIONS.index(extras.activation)}
    macros["NORM"] = 0 if extras.norm is None else 1 + int(extras.offset)
    kernel = _kernel(plan.device, tile, x.dtype, reader.headers, **macros)
    heights = [weight.shape[-2] for weight in weights]

    # The kernel's struct `Arguments`: pointers as operands, and the rest as bytes.
    sizes = batch, out.shape[-1], weights[0].shape[0], batch // x.shape[:-1].numel()
    prefetched = min(
        round_up(8 * _PREFETCHED_BYTES // (sum(heights) * macros["BITS"]) + 1, SLICE), columns
    )
    low, high = planes_of(reader.levels, x.dtype)
    numbers = struct.pack("5I2f8I4x", *sizes, prefetched, extras.eps, extras.factor, *low, *high)
    fields: list[Any] = [x, out, extras.norm, extras.residual, choices, numbers]
    fields += readers.part_fields(weights, biases)

    blocks = sum(tile.blocks(batch, rows) for rows in heights[: 1 if extras.activation else None])
    step = Step(f"four_bit_matmul in CUDA (grid {blocks})", kernel.launcher(blocks, fields))
    plan.main.append(step)
