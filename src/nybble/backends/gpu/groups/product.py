"""Planning the products with weights in groups.

Small batches decode as they multiply, in the CUDA kernel if it has a reader for the weight, and
else in Triton. Others are bound by arithmetic: the weight is dequantized for the vendor's product.
"""

import math
from typing import Any

import torch

from nybble.backends import dequantized
from nybble.backends.gpu.experts import product as experts
from nybble.backends.gpu.four_bit import cuda, warpgroups
from nybble.backends.gpu.groups.decoding import has_kernel, layout_of, run_length, tensors_of
from nybble.backends.gpu.groups.kernels import (
    decode_groups,
    experts_in_groups,
    narrow_groups,
    pick_columns,
)
from nybble.backends.gpu.runtime import split_sum
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.hopper import early_launch
from nybble.backends.gpu.runtime.launch import all_registers, float_operands, launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.groups import in_stored_order, placed
from nybble.backends.plan import Operand, Plan, Step, aligned
from nybble.formats.groups import Groups
from nybble.formats.scales import block_count
from nybble.formats.weight import PackedWeight

MAX_FUSED_BATCH, MAX_CUDA_BATCH = 32, 64
_MIN_FUSED_RUN = 32  # Triton 3.6 and 3.7 compile runs of 16 to wrong sums
_DECODED = 16, 256  # the rows and columns of a program that dequantizes
_REORDERED = 512  # values of a program
_RESIDENT, _MIN_DEPTH = 4, 1024  # programs that fill a multiprocessor; the least share of a split


def dequantize_groups(plan: Plan, weight: PackedWeight, dtype: torch.dtype, out: Operand) -> None:
    if not has_kernel(groups := Groups.of(weight)):
        return dequantized.dequantize(plan, weight, dtype, out)
    _decode(plan, groups, placed(plan, groups, out))


def _decode(plan: Plan, groups: Groups, out: Operand) -> None:
    (height, width), layout = _DECODED, layout_of(groups)
    programs = block_count(groups.rows, height) * block_count(groups.columns, width)
    settings = {"ROWS": groups.rows, "LAYOUT": layout, "RUN": run_length(groups)}
    settings |= {"HEIGHT": height, "WIDTH": width, "enable_fp_fusion": False}
    plan.main.append(launch(plan, decode_groups, programs, *tensors_of(groups), out, **settings))


def matmul_groups(
    plan: Plan,
    x: Operand,
    weight: PackedWeight,
    bias: Operand | None,
    transpose: bool,
    out: Operand,
) -> None:
    if not has_kernel(groups := Groups.of(weight)):
        return dequantized.matmul_dequantized(plan, x, weight, bias, transpose, out)
    x, bias, out = in_stored_order(plan, groups, x, bias, transpose, out, _reordering)
    if transpose and _decode_while_multiplying(plan, aligned(plan, x), weight, bias, out):
        return
    _decode(plan, groups, matrix := plan.temporary(weight.shape, x.dtype))
    dequantized.multiply(plan, x, matrix, bias, transpose, out)


def _decode_while_multiplying(
    plan: Plan, x: Operand, weight: PackedWeight, bias: Operand | None, out: Operand
) -> bool:
    format: Any = weight.format
    target, batch, groups = target_of(plan.device), x.shape[:-1].numel(), Groups.of(weight)
    operands = x, (stored := format.in_stored_order(weight)), bias, out
    # Large groups are as cheap as NF4's blocks in the kernel for small batches.
    is_cheap = batch <= 16 and groups.group_size >= 64 and not groups.is_trellis
    pays = not is_cheap and warpgroups.pays(batch, *weight.shape)
    if (pays or batch > MAX_CUDA_BATCH) and warpgroups.attempted(plan, *operands):
        return True
    tile = cuda.tile_for(target, x, [stored], [bias]) if batch <= MAX_CUDA_BATCH else None
    if tile and attempt("CUDA 4-bit", cuda.matmul, plan, tile, *operands):
        return True
    fits = batch <= MAX_FUSED_BATCH and target.has_fast_dot and groups.columns % _MIN_FUSED_RUN == 0
    if fits:
        _fused(plan, x, groups, bias, out)
    return fits


def _reordering(plan: Plan, x: Operand, order: Operand, out: Operand) -> Step:
    columns, overlap = order.shape[1], early_launch(target_of(plan.device))
    programs = block_count(x.numel(), _REORDERED)
    sizes = {"COLUMNS": columns, "VALUES": _REORDERED}
    return launch(plan, pick_columns, programs, x, order, out, x.numel(), **sizes, **overlap)


def _fused(plan: Plan, x: Operand, groups: Groups, bias: Operand | None, out: Operand) -> None:
    target, batch, run = target_of(plan.device), x.shape[:-1].numel(), run_length(groups)
    # Trellis levels are too large for 16 bits, once they are rotated back.
    scaled_run = run if groups.is_trellis or run < _MIN_FUSED_RUN else 0
    run = math.gcd(groups.columns, 64) if scaled_run else run
    is_narrow = target.has_ptx and x.dtype != torch.float32
    tile_m, tile_n = 8 if is_narrow and batch <= 8 else 16, 16
    runs = min(8, (512 if is_narrow else 128) // run)
    tiles = block_count(batch, tile_m) * block_count(groups.rows, tile_n)
    limits = _RESIDENT * target.multiprocessors // tiles, groups.columns // _MIN_DEPTH
    splits = split_sum.split_count(*limits)
    step = launch(
        plan,
        narrow_groups,
        (tiles, splits, 1),
        *(*tensors_of(groups), x, bias, out),
        *(split_sum.workspace(plan, tiles, splits, tile_m * tile_n), batch, split_sum.STAMP),
        N=groups.rows,
        LAYOUT=layout_of(groups),
        RUN=run,
        RUNS=runs,
        SCALED_RUN=scaled_run,
        STEPS=block_count(groups.columns, runs * run * splits),
        SPLITS=splits,
        TILE_M=tile_m,
        TILE_N=tile_n,
        num_warps=4,
        num_stages=3 if is_narrow else 2,
        **float_operands(target, x.dtype) | all_registers(target),
    )
    plan.main.append(step)


def grouped_linear(plan: Plan, x: Operand, weight: PackedWeight, *rest: Any) -> None:
    """Leaves other formats to the planner of `experts/`, and also experts in activation order."""
    (bias, choices, transpose, out), (count, rows, _) = rest, weight.shape
    groups = Groups.of(weight) if weight.format.product_kernel(True) == "matmul_groups" else None
    if not (groups and has_kernel(groups) and groups.order is None and groups.rows == count * rows):
        return experts.grouped_linear(plan, x, weight, *rest)
    if experts.in_cuda(plan, x, weight, *rest):
        return
    target, pairs = target_of(plan.device), choices.numel()
    tile = experts.choose_tile(target, x.dtype, pairs / count, x.shape[-1], transpose)
    tiles, order, counts = experts.sorted_pairs(plan, tile, choices, count)
    step = launch(
        plan,
        experts_in_groups,
        tiles * block_count(out.shape[-1], tile.outputs),
        *(*tensors_of(groups), x, bias, choices, order, counts, out),
        EXPERTS=count,
        ROWS=rows,
        LAYOUT=layout_of(groups),
        RUN=run_length(groups),
        SHARE=choices.shape[1] // x.shape[1],
        TRANSPOSE=transpose,
        TILE_M=tile.pairs,
        TILE_N=tile.outputs,
        TILE_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **float_operands(target, x.dtype if tile.pairs > 1 else torch.float32)
        | all_registers(target),
    )
    plan.main.append(step)


PLANNERS = (dequantize_groups, matmul_groups, grouped_linear)
