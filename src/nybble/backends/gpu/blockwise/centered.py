"""Quantizing scales less their mean, in two kernels.

Both are so short that only their latency counts. So they build no table, and each starts early.
"""

import torch
import triton
import triton.language as tl

from nybble.backends.centered import LARGEST_SUM, center_and_quantize, has_float64
from nybble.backends.gpu.blockwise.blocks import locate_blocks, normalize
from nybble.backends.gpu.blockwise.byte_codes import encode_ascending
from nybble.backends.gpu.blockwise.codec import quantize_blockwise
from nybble.backends.gpu.runtime.hopper import (
    early_launch,
    let_next_kernel_start,
    wait_for_previous_kernel,
)
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

# Values and warps for one program, measured on an H100.
SUM_TILE = (8192, 8)
QUANTIZE_TILE = (1024, 4)
_MAX_PARTS, _LARGEST_SUM = tl.constexpr(128), tl.constexpr(LARGEST_SUM)


@triton.jit
def _sum_and_copy(
    values: tl.tensor,
    code: tl.tensor,
    sums: tl.tensor,
    code_copy: tl.tensor,
    count: tl.tensor,
    VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # In this order, so that `values` is complete by the time that `_quantize` starts.
    wait_for_previous_kernel(OVERLAP)
    let_next_kernel_start(OVERLAP)
    entries = tl.load(code + tl.arange(0, 256))
    total, index = tl.zeros([], tl.float64), tl.arange(0, VALUES)
    for first in range(tl.program_id(0).to(tl.int64) * VALUES, count, _MAX_PARTS * VALUES):
        loaded = tl.load(values + first + index, mask=first + index < count, other=0)
        total += tl.sum(loaded.to(tl.float64))
    tl.store(sums + tl.program_id(0), total)
    tl.store(code_copy + tl.arange(0, 256), entries, mask=tl.program_id(0) == 0)


@triton.jit
def _mean(sums: tl.tensor, parts: tl.tensor, count: tl.tensor) -> tl.tensor:
    index = tl.arange(0, _MAX_PARTS)
    total = tl.sum(tl.load(sums + index, mask=index < parts, other=0))
    mean = total * (1.0 / tl.cast(count, tl.float64))
    return tl.where(tl.abs(total) <= _LARGEST_SUM, mean.to(tl.float32), 0.0)


@triton.jit(do_not_specialize=["parts"])
def _quantize(
    values: tl.tensor,
    code: tl.tensor,
    sums: tl.tensor,
    codes: tl.tensor,
    absmax: tl.tensor,
    offset: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, index, inside = locate_blocks(count, BLOCKS, BLOCKSIZE)
    loaded = tl.load(values + first + index, mask=index < inside, other=0, cache_modifier=".cg")
    wait_for_previous_kernel(OVERLAP)
    mean = _mean(sums, parts, count)
    tl.store(offset, mean, mask=tl.program_id(0) == 0)
    scaled = normalize(tl.where(index < inside, loaded - mean, 0.0), absmax, inside)
    encoded = encode_ascending(scaled, code, PTX)
    tl.store(codes + first + index, encoded.to(tl.uint8), mask=index < inside)


def quantize_centered(
    plan: Plan, values: Operand, code: Operand, blocksize: int, *results: Operand
) -> None:
    if has_float64(plan.device) and values.numel():
        fused_centered(plan, values, code, blocksize, *results)
    else:
        center_and_quantize(quantize_blockwise, plan, values, code, blocksize, *results)


def fused_centered(
    plan: Plan, values: Operand, code: Operand, blocksize: int, *results: Operand
) -> None:
    (summed, sum_warps), (size, warps) = SUM_TILE, QUANTIZE_TILE
    (code_copy, codes, absmax, offset), count = results, values.numel()
    target, blocks = target_of(plan.device), block_count(size, blocksize)
    parts = min(_MAX_PARTS.value, block_count(count, summed))
    sums = plan.scratch((parts,), torch.float64)
    settings = {"VALUES": summed, "num_warps": sum_warps} | early_launch(target)
    arguments = values, code, sums, code_copy, count
    plan.prologue.append(launch(plan, _sum_and_copy, parts, *arguments, **settings))
    step = launch(
        plan,
        _quantize,
        block_count(absmax.numel(), blocks),
        *(values, code, sums, codes, absmax, offset, parts, count),
        BLOCKS=blocks,
        BLOCKSIZE=blocksize,
        PTX=target.has_ptx,
        num_warps=warps if target.is_hopper else 2 * warps,
        enable_fp_fusion=False,
        **early_launch(target),
    )
    plan.main.append(step)
