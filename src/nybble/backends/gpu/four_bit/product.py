"""The product with a packed 4-bit weight: choosing a kernel, and planning it.

Small and middling batches are bound by memory, and decode as they multiply. Large ones are bound
by arithmetic: the weight is dequantized for the vendor's product.
"""

from collections.abc import Sequence
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from nybble.backends import dequantized
from nybble.backends.gpu.blockwise.blocks import plain_scales, shift_of
from nybble.backends.gpu.four_bit import cuda
from nybble.backends.gpu.four_bit.codec import dequantize_4bit
from nybble.backends.gpu.four_bit.halves import halved_shape
from nybble.backends.gpu.four_bit.kernels import narrow_matmul, wide_matmul
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, word_decoder
from nybble.backends.gpu.four_bit.padding import dequantize_padded
from nybble.backends.gpu.four_bit.tiles import OVERLAPPED, Tile, choose_tile
from nybble.backends.gpu.runtime import split_sum
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.launch import ROW_MULTIPLE, float_operands, launch, target_of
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
    if transpose and _decode_while_multiplying(plan, x, weight, bias, out):
        return
    if dequantized.is_aligned(weight.shape) or 0 in weight.shape:
        matrix = plan.temporary(weight.shape, x.dtype)
        if matrix.numel():
            dequantize_4bit(plan, weight, x.dtype, matrix)
    else:
        matrix = plan.temporary([round_up(size, ROW_MULTIPLE) for size in weight.shape], x.dtype)
        dequantize_padded(plan, weight, matrix)
    dequantized.multiply(plan, x, matrix, bias, transpose, out)


def matmuls_4bit(
    plan: Plan, x: Operand, weights: Sequence[PackedWeight], *biases_and_outs: Sequence[Any]
) -> bool:
    """Plan the products of one input with several weights as one launch, if that is faster."""
    target, parts = target_of(plan.device), list(zip(weights, *biases_and_outs, strict=True))
    is_alike = len({weight.format for weight in weights}) == 1 and x.data_ptr() % 16 == 0
    if not (target.is_hopper and is_alike and all(cuda.accepts(x, *part[:2]) for part in parts)):
        return False
    heights, batch = [weight.shape[0] for weight in weights], x.shape[:-1].numel()
    tile = cuda.choose_tile(target.multiprocessors, batch, heights, x.shape[-1])
    # A second wave of blocks cannot fetch its weights early, as a second launch does.
    if tile is None or sum(tile.blocks(batch, rows) for rows in heights) > target.multiprocessors:
        return False
    return attempt("CUDA 4-bit", cuda.matmuls, plan, tile, x, parts)


def _decode_while_multiplying(
    plan: Plan, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> bool:
    """Plan the fastest fused kernel. Returns False if dequantizing first is faster than all."""
    target, (rows, columns), operands = target_of(plan.device), weight.shape, (x, weight, bias, out)
    batch, address, run = out.numel() // rows, weight.codes.data_ptr(), run_length(weight)
    if target.is_hopper and cuda.accepts(x, weight, bias):
        tile = cuda.choose_tile(target.multiprocessors, batch, rows, columns)
        if tile is not None and attempt("CUDA 4-bit", cuda.matmul, plan, tile, *operands):
            return True
    if run < MIN_RUN or address % 8:
        return False
    if (choice := choose_tile(target, x.dtype, batch, rows, columns)) is None:
        return False
    if choice[0] != OVERLAPPED:
        fused_matmul(plan, *choice, x, weight, bias, out)
        return True
    may_overlap = run == 64 and address % 16 == 0 and gluon_kernels(_OVERLAPPED) is not None
    return may_overlap and attempt("Gluon 4-bit", fused_matmul, plan, *choice, *operands)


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
    settings["DECODER"] = decoder(name, x.dtype, target.has_ptx)

    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    workspace = split_sum.workspace(plan, tiles, splits, tile.batch * tile.rows)
    inputs = weight.codes, _as_read_by(tile, x, batch, run), *scale_tensors, bias
    arguments = *inputs, out, workspace, batch, split_sum.STAMP
    plan.main.append(launch(plan, kernel, (tiles, splits, 1), *arguments, **settings))


def _as_read_by(tile: Tile, x: Operand, batch: int, run: int) -> Any:
    columns = x.shape[-1]
    if tile.is_halved:
        describe = gluon_descriptor if tile == OVERLAPPED else TensorDescriptor
        return describe(x, *halved_shape(batch, columns, tile.batch, tile.runs * run))
    if tile.kernel == "wide":
        return TensorDescriptor(x, [batch, columns], [columns, 1], [tile.batch, tile.runs * run])
    by_runs = [columns // run, batch, run], [run, columns, 1], [tile.runs, tile.batch, run]
    return TensorDescriptor(x, *by_runs) if tile.uses_descriptor else x
