"""Planning `four_bit_batches.cu`, which multiplies middling batches on any GPU from Turing on."""

import functools
import struct
from typing import Any

import torch

from nybble.backends.gpu.blockwise.blocks import plain_scales, shift_of
from nybble.backends.gpu.four_bit.cuda import compile_kernel, has_element
from nybble.backends.gpu.four_bit.nibbles import byte_planes
from nybble.backends.gpu.runtime.cuda import Kernel
from nybble.backends.gpu.runtime.shares import add_shares
from nybble.backends.gpu.runtime.split_sum import split_count
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan, Step
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

NAME = "four_bit_batches"
_THREADS, _ROWS, _STEP = 256, 256, 128
_MIN_DEPTH = 512  # the shortest share of K that is worth a split


def accepts(
    target: Target, x: Operand, weight: PackedWeight, *bias_and_out: Operand | None
) -> bool:
    (bias, out), (rows, columns) = bias_and_out, weight.shape
    return (
        has_element(target, x.dtype)
        and rows % 4 == columns % _STEP == 0
        and all(item is not None and item.data_ptr() % 16 == 0 for item in (x, weight.codes, out))
        and (bias is None or bias.dtype in (x.dtype, torch.float32))
    )


def most_inputs(target: Target) -> int:
    """The widest tile uses every register, and the code for sm_120 needs a few more."""
    return 64 if target.capability >= 120 else 128


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, **macros: int) -> Kernel:
    code = compile_kernel(NAME, target_of(device), dtype, macros)
    return Kernel(device, code, NAME, _THREADS, 2 * 8 * macros["BATCH_TILES"] * _STEP * 2)


def matmul(
    plan: Plan, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> None:
    (rows, columns), batch, scales = weight.shape, x.shape[:-1].numel(), Scales.of(weight)
    target = target_of(plan.device)
    inputs = 32 if batch <= 32 else 64 if batch <= 64 else most_inputs(target)
    tiles = block_count(batch, inputs) * block_count(rows, _ROWS)
    splits = split_count(target.multiprocessors // tiles, columns // _MIN_DEPTH)
    macros = {"BATCH_TILES": inputs // 8, "SPLITS": splits, "COLUMNS": columns}
    kernel = _kernel(plan.device, x.dtype, BLOCK_SHIFT=shift_of(scales.blocksize), **macros)

    sums = out if splits == 1 else plan.scratch((splits, batch, rows), torch.float32)
    low, high = byte_planes(weight.format.name, x.dtype)
    is_wide = bias is not None and bias.dtype == torch.float32
    numbers = struct.pack("11I4x", batch, rows, is_wide, *low, *high)
    fields: Any = x, sums, weight.codes, plain_scales(plan, scales), bias, numbers
    run = kernel.launcher(tiles * splits, fields)
    plan.main.append(Step(f"{NAME} in CUDA (grid {tiles * splits})", run))
    if splits > 1:
        add_shares(plan, sums, out)
