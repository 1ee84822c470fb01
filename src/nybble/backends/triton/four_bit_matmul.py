"""The product with a packed 4-bit weight: choosing and launching a kernel.

Small and middling batches are bound by memory, and decode as they multiply. Large ones are bound
by arithmetic: the weight is dequantized for the vendor's product.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nybble.backends.dequantized import matmul_dequantized
from nybble.backends.triton import split_sum
from nybble.backends.triton.blocks import plain_scales, shift_of
from nybble.backends.triton.four_bit import dequantize_4bit
from nybble.backends.triton.four_bit_kernels import narrow_matmul, wide_matmul
from nybble.backends.triton.four_bit_tiles import Tile, choose_tile
from nybble.backends.triton.launch import Launch, Target, float_operands, target_of
from nybble.backends.triton.nibbles import byte_decoder, word_decoder
from nybble.backends.triton.replay import replayed
from nybble.formats.scales import Scales, block_count

_MIN_RUN = 32


def _run_length(in_features: int, blocksize: int) -> int:
    """Return the longest run, up to 64, that neither a row's end nor a block's ever cuts."""
    return min(64, blocksize, in_features & -in_features)


@functools.cache
def _fused_launch(
    target: Target,
    tile: Tile,
    splits: int,
    rows: int,
    columns: int,
    dtype: torch.dtype,
    quant_type: str,
    blocksize: int,
    nested_blocksize: int,
) -> Launch:
    run = _run_length(columns, blocksize)
    constants = {
        "N": rows,
        "K": columns,
        "RUN": run,
        "RUN_SHIFT": shift_of(blocksize // run),
        "TILE_M": tile.batch,
        "TILE_N": tile.rows,
        "RUNS": tile.runs,
        "STEPS": block_count(columns // run, tile.runs * splits),
        "SPLITS": splits,
        **float_operands(target, dtype),
    }
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tile.wide:
        decoder = word_decoder(quant_type, dtype, target.has_ptx)
        return Launch(wide_matmul, options, DECODER=decoder, **constants)
    return Launch(
        narrow_matmul,
        options,
        X_IS_DESCRIPTOR=tile.uses_descriptor,
        DECODER=byte_decoder(quant_type, dtype, target.has_ptx),
        GROUP_SHIFT=shift_of(nested_blocksize),
        **constants,
    )


@replayed
def fused_matmul(
    tile: Tile,
    splits: int,
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Run one tile shape. Rows must be whole runs, `packed` aligned to 8 bytes and `x` to 16."""
    rows, columns = shape
    batch, device = out.numel() // rows, x.device
    if tile.wide:
        # Decoding nested scales inside this kernel costs more than a pass of their own.
        scales = plain_scales(scales)
    block_sizes = scales.blocksize, scales.nested_blocksize
    launch = _fused_launch(
        target_of(device), tile, splits, rows, columns, x.dtype, quant_type, *block_sizes
    )
    run = launch.constants["RUN"]
    inputs: Any = x
    if tile.wide:
        inputs = TensorDescriptor(x, [batch, columns], [columns, 1], [tile.batch, tile.runs * run])
    elif tile.uses_descriptor:
        by_runs = [columns // run, batch, run], [run, columns, 1], [tile.runs, tile.batch, run]
        inputs = TensorDescriptor(x, *by_runs)
    operands = packed, inputs, *([scales.absmax] if tile.wide else scales.tensors())
    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    workspace = split_sum.workspace(tiles, splits, tile.batch * tile.rows, device)
    launch((tiles, splits, 1), *operands, bias, out, workspace, batch, split_sum.STAMP)


def matmul_4bit(
    x: Tensor,
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    bias: Tensor | None,
    transpose: bool,
    out: Tensor,
) -> None:
    if transpose and (choice := _fused_choice(x, packed, scales, shape)) is not None:
        x = x.clone() if x.data_ptr() % 16 else x
        fused_matmul(*choice, x, packed, scales, quant_type, shape, bias, out)
    else:
        operand = packed, scales, quant_type, shape
        matmul_dequantized(dequantize_4bit, x, *operand, bias, transpose, out)


def _fused_choice(
    x: Tensor, packed: Tensor, scales: Scales, shape: Sequence[int]
) -> tuple[Tile, int] | None:
    rows, columns = shape
    if _run_length(columns, scales.blocksize) < _MIN_RUN or packed.data_ptr() % 8:
        return None
    return choose_tile(target_of(x.device), x.dtype, x.numel() // columns, rows, columns)


def _bind(x: Tensor, packed: Tensor, scales: Scales, *rest: Any) -> Any:
    """See `ops/shortcuts.py`."""
    quant_type, shape, bias, transpose, out = rest
    if not transpose or (choice := _fused_choice(x, packed, scales, shape)) is None:
        return None
    return vars(fused_matmul)["bind"](*choice, x, packed, scales, quant_type, shape, bias, out)


vars(matmul_4bit)["bind"] = _bind
KERNELS = (matmul_4bit,)
