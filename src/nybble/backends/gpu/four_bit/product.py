"""The product with a packed 4-bit weight: choosing a kernel, and planning it.

Small and middling batches are bound by memory, and decode as they multiply. Large ones are bound
by arithmetic: the weight is dequantized for the vendor's product.
"""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from nybble.backends import dequantized
from nybble.backends.gpu.blockwise.blocks import plain_scales, shift_of
from nybble.backends.gpu.four_bit import batches, cuda, warpgroups
from nybble.backends.gpu.four_bit.codec import dequantize_4bit
from nybble.backends.gpu.four_bit.halves import halved_shape
from nybble.backends.gpu.four_bit.kernels import narrow_matmul, wide_matmul
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, word_decoder
from nybble.backends.gpu.four_bit.padding import dequantize_padded
from nybble.backends.gpu.four_bit.tiles import (
    BATCHES,
    CUDA,
    DEQUANTIZE,
    MAX_CUDA_BATCH,
    OVERLAPPED,
    WARPGROUPS,
    Tile,
    preferred,
    splits_for,
    tiles_for,
)
from nybble.backends.gpu.runtime import choices, split_sum
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.launch import ROW_MULTIPLE, all_registers, float_operands, launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan, aligned
from nybble.formats.layouts import round_up
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight
from nybble.internals.triton import gluon_descriptor, gluon_kernels

MIN_RUN = 32
_OVERLAPPED = f"{__package__}.overlapped"


def matmul_4bit(
    plan: Plan,
    x: Operand,
    weight: PackedWeight,
    bias: Operand | None,
    transpose: bool,
    out: Operand,
) -> None:
    x = aligned(plan, x)
    if transpose and 0 not in weight.shape:
        for way in ways_for(plan.device, x.dtype, x.shape[:-1].numel(), *weight.shape):
            if way == DEQUANTIZE:
                break
            if _decode_while_multiplying(plan, way, x, weight, bias, out):
                return
    if dequantized.is_aligned(weight.shape) or 0 in weight.shape:
        matrix = plan.temporary(weight.shape, x.dtype)
        if matrix.numel():
            dequantize_4bit(plan, weight, x.dtype, matrix)
    else:
        matrix = plan.temporary([round_up(size, ROW_MULTIPLE) for size in weight.shape], x.dtype)
        dequantize_padded(plan, weight, matrix)
    dequantized.multiply(plan, x, matrix, bias, transpose, out)


def is_four_bit(weight: PackedWeight) -> bool:
    """Whether the kernels of this package can read it."""
    return weight.format.product_kernel(True) == "matmul_4bit" and 0 not in weight.shape


def ways_for(device: torch.device, dtype: torch.dtype, *sizes: int) -> list[str]:
    """Return the names of the kernels to try. `sizes` are the batch, the rows and the columns."""
    tuned = choices.chosen(device, dtype, "4-bit", *sizes)
    return [*filter(None, [tuned]), *preferred(target_of(device), dtype, *sizes)]


def _decode_while_multiplying(
    plan: Plan, way: str, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> bool:
    """Plan the fused kernel of this name. Returns False if it cannot do this product."""
    target, (rows, columns), operands = target_of(plan.device), weight.shape, (x, weight, bias, out)
    batch, address, run = out.numel() // rows, weight.codes.data_ptr(), run_length(weight)
    if way == CUDA:
        own = cuda.tile_for(target, x, [weight], [bias]) if batch <= MAX_CUDA_BATCH else None
        return own is not None and attempt("CUDA 4-bit", cuda.matmul, plan, own, *operands)
    if way == WARPGROUPS:
        return warpgroups.attempted(plan, *operands)
    if way == BATCHES:
        fits = batches.accepts(target, *operands)
        return fits and attempt("CUDA 4-bit", batches.matmul, plan, *operands)
    tile = next((tile for tile in tiles_for(target, x.dtype).values() if tile.name == way), None)
    if tile is None or run < MIN_RUN or address % 8 or (tile.is_halved and 2 * batch <= tile.batch):
        return False
    if not (splits := splits_for(target, tile, batch, rows, columns)):
        return False
    if tile != OVERLAPPED:
        fused_matmul(plan, tile, splits, *operands)
        return True
    may_overlap = run == 64 and address % 16 == 0 and gluon_kernels(_OVERLAPPED) is not None
    return may_overlap and attempt("Gluon 4-bit", fused_matmul, plan, tile, splits, *operands)


def run_length(weight: PackedWeight) -> int:
    """Return the longest run, up to 64, that neither a row's end nor a block's ever cuts."""
    columns = weight.shape[-1]
    return min(64, Scales.of(weight).blocksize, columns & -columns)


def fused_matmul(
    plan: Plan,
    tile: Tile,
    splits: int,
    x: Operand,
    weight: PackedWeight,
    bias: Operand | None,
    out: Operand,
) -> None:
    """Plan one tile shape. Rows must be whole runs, the codes aligned to 8 bytes and `x` to 16."""
    target, (rows, columns), scales = target_of(plan.device), weight.shape, Scales.of(weight)
    batch, run, name = out.numel() // rows, run_length(weight), weight.format.name
    constants = {
        "N": rows,
        "K": columns,
        "RUN": run,
        "RUN_SHIFT": shift_of(scales.blocksize // run),
        "GROUP_SHIFT": shift_of(scales.nested_blocksize),
        "TILE_M": tile.batch,
        "TILE_N": tile.rows,
        "RUNS": tile.runs,
        "STEPS": block_count(columns // run, tile.runs * splits),
        "STAGES": tile.stages,
        "SPLITS": splits,
        "HALVED": tile.is_halved,
        "X_IS_DESCRIPTOR": tile.uses_descriptor,
        **float_operands(target, x.dtype),
    }
    if tile.kernel == "narrow":
        kernel, decoder, scale_tensors = narrow_matmul, byte_decoder, scales.tensors()
    else:
        gluon: Any = tile == OVERLAPPED and gluon_kernels(_OVERLAPPED)
        kernel, decoder = gluon.overlapped_matmul if gluon else wide_matmul, word_decoder
        # Decoding nested scales inside these kernels costs more than a pass of their own.
        scale_tensors = (plain_scales(plan, scales),)
    settings = {key: constants[key] for key in kernel.arg_names if key in constants}
    settings |= {"num_warps": tile.warps, "num_stages": tile.stages}
    settings |= all_registers(target) if tile.kernel == "narrow" else {}
    settings["DECODER"] = decoder(name, x.dtype, target.has_ptx)

    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    workspace = split_sum.workspace(plan, tiles, splits, tile.batch * tile.rows)
    inputs = weight.codes, _as_read_by(tile, x, batch, run), *scale_tensors, bias
    arguments = *inputs, out, workspace, batch, split_sum.STAMP
    plan.main.append(launch(plan, kernel, (tiles, splits, 1), *arguments, **settings))


def _as_read_by(tile: Tile, x: Operand, batch: int, run: int) -> Any:
    columns = x.shape[-1]
    if not tile.uses_descriptor:
        return x
    if tile.is_halved:
        describe = gluon_descriptor if tile == OVERLAPPED else TensorDescriptor
        return describe(x, *halved_shape(batch, columns, tile.batch, tile.runs * run))
    if tile.kernel == "wide":
        return TensorDescriptor(x, [batch, columns], [columns, 1], [tile.batch, tile.runs * run])
    by_runs = [columns // run, batch, run], [run, columns, 1], [tile.runs, tile.batch, run]
    return TensorDescriptor(x, *by_runs)
