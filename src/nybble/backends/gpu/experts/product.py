"""Planning the grouped product: how the weights are read, and in which tiles."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.gpu.blockwise.blocks import plain_scales, shift_of
from nybble.backends.gpu.experts.kernels import grouped_matmul, sort_pairs
from nybble.backends.gpu.four_bit import cuda
from nybble.backends.gpu.four_bit.nibbles import byte_decoder
from nybble.backends.gpu.four_bit.product import MIN_RUN, is_four_bit, run_length
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.launch import float_operands, launch
from nybble.backends.gpu.runtime.target import Target, target_of
from nybble.backends.plan import Operand, Plan
from nybble.backends.reference.experts import decode_experts
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

# Pairs are left unsorted up to this share of the experts, where few choose the same one.
_UNSORTED_SHARE = 0.5


class Tile(NamedTuple):
    pairs: int
    outputs: int
    depth: int
    warps: int
    stages: int


def choose_tile(
    target: Target, dtype: torch.dtype, load: float, depth: int, transpose: bool
) -> Tile:
    """`load` is the mean number of pairs for an expert, and `depth` the number of inputs."""
    if load <= _UNSORTED_SHARE:
        step = 1024 if depth % 1024 == 0 else 256
        return Tile(1, 8, step, 4 if step > 256 else 2, 1) if transpose else Tile(1, 64, 128, 4, 1)
    if not target.has_fast_dot:
        return Tile(16, 64, 64, 8, 2)
    if dtype == torch.float32:
        return Tile(32, 64, 64, 8, 2)
    if load <= 12:
        return Tile(16, 64, 128, 4, 3)
    return Tile(64, 128, 64, 4, 3) if target.has_ptx else Tile(64, 64, 64, 8, 2)


def grouped_linear(plan: Plan, x: Operand, weight: PackedWeight, *rest: Any) -> None:
    (bias, choices, transpose, out), (experts, rows, columns) = rest, weight.shape
    target, pairs = target_of(plan.device), choices.numel()
    if in_cuda(plan, x, weight, *rest):
        return
    tile = choose_tile(target, x.dtype, pairs / experts, x.shape[-1], transpose)
    tiles, order, counts = sorted_pairs(plan, tile, choices, experts)
    operand = x.dtype if tile.pairs > 1 else torch.float32
    tensors, reading = _readable(plan, weight, choices, tile.pairs == 1, x.dtype)
    if reading["RUN"]:
        reading["DECODER"] = byte_decoder(weight.format.name, operand, target.has_ptx)
    step = launch(
        plan,
        grouped_matmul,
        tiles * block_count(out.shape[-1], tile.outputs),
        *(x, *tensors, bias, choices, order, counts, out),
        EXPERTS=experts,
        ROWS=rows,
        COLUMNS=columns,
        SHARE=choices.shape[1] // x.shape[1],
        TRANSPOSE=transpose,
        TILE_M=tile.pairs,
        TILE_ROWS=tile.outputs if transpose else tile.depth,
        TILE_COLUMNS=tile.depth if transpose else tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **reading | float_operands(target, operand),
    )
    plan.main.append(step)


def sorted_pairs(plan: Plan, tile: Tile, choices: Operand, experts: int) -> tuple[int, Any, Any]:
    """Return how many tiles the pairs may take, their order, and each expert's count."""
    pairs = choices.numel()
    if tile.pairs == 1:
        return pairs, None, None
    order, counts = (plan.scratch((size,), torch.int32) for size in (pairs, experts + 1))
    sorting = choices, order, counts, pairs
    plan.prologue.append(launch(plan, sort_pairs, experts + 1, *sorting, EXPERTS=experts))
    return min(pairs // tile.pairs + experts + 1, pairs), order, counts


def in_cuda(plan: Plan, x: Operand, weight: PackedWeight, *rest: Any) -> bool:
    """Plan the kernel for small batches, if the pairs are few and it can read the weight."""
    (bias, choices, transpose, out), target = rest, target_of(plan.device)
    if choices.numel() > _UNSORTED_SHARE * weight.shape[0] or not transpose:
        return False
    if (tile := cuda.tile_for(target, x, [weight], [bias], choices=choices.numel())) is None:
        return False
    operands = x, [weight], [bias], cuda.Extras(choices=choices), out
    return attempt("CUDA 4-bit", cuda.project, plan, tile, *operands)


def _readable(
    plan: Plan, weight: PackedWeight, choices: Operand, is_few: bool, dtype: torch.dtype
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the kernel's five tensors of the weight, and the constants that describe them."""
    reading = {"BY_PAIR": False, "DECODER": None, "RUN": 0, "RUN_SHIFT": 0, "GROUP_SHIFT": 0}
    if is_four_bit(weight) and (run := run_length(weight)) >= MIN_RUN:
        scales = Scales.of(weight)
        reading |= {"RUN": run, "RUN_SHIFT": shift_of(scales.blocksize // run)}
        if is_few or choices.numel() < 16 * weight.shape[0]:
            return (weight.codes, *scales.tensors()), reading | {
                "GROUP_SHIFT": shift_of(scales.nested_blocksize)
            }
        return (weight.codes, plain_scales(plan, scales), None, None, None), reading
    if weight.codes.dtype == torch.int8 and weight.tensors[1].numel() > weight.shape[0]:
        return (*weight.tensors, None, None, None), reading

    count, *shape = weight.shape
    values = plan.temporary((choices.numel() if is_few else count, *shape), dtype)
    decoding = _decode, weight, choices if is_few else None, dtype
    plan.prologue.append(plan.returned_by(values, "decoding experts in PyTorch", *decoding))
    return (values, None, None, None, None), reading | {"BY_PAIR": is_few}


def _decode(stack: PackedWeight, choices: Tensor | None, dtype: torch.dtype) -> Tensor:
    every = torch.arange(stack.shape[0], device=stack.codes.device)
    wanted = every if choices is None else choices.view(-1).clamp(0, len(every) - 1)
    return decode_experts(stack, wanted, dtype).contiguous()
