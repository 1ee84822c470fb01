"""NF4 and FP4 quantization: value = table[nibble] * scale of its block."""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import (
    decoding_settings,
    load_normalized,
    scales_of,
    store_rounded,
)
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, decode_bytes
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.formats.four_bit import encoding
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

# Values and warps for one program, measured on an H100.
QUANTIZE_TILE = (4096, 4)
DEQUANTIZE_TILE = (4096, 4)

# [-1, 1] is cut into cells this narrow, one for each lane of a warp. None holds two thresholds.
_CELLS_PER_UNIT = tl.constexpr(14.5)
_MIDDLE_CELL = tl.constexpr(16)


@triton.jit
def _from_lane(held: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [held, lane], held.dtype, True, 1
    )


@triton.jit
def _codes_by_cell(scaled: tl.tensor, THRESHOLDS: tl.constexpr, CODES: tl.constexpr) -> tl.tensor:
    """Each lane holds its cell's threshold, and the codes below and above it in two bytes."""
    lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
    start = lane.to(tl.float32) - _MIDDLE_CELL
    threshold = tl.full((), THRESHOLDS[0], tl.float32)
    pair = tl.full((), CODES[0] | CODES[1] << 8, tl.int32)
    for rank in tl.static_range(1, 15):
        is_past = start > THRESHOLDS[rank - 1] * _CELLS_PER_UNIT
        threshold = tl.where(is_past, THRESHOLDS[rank], threshold)
        pair = tl.where(is_past, CODES[rank] | CODES[rank + 1] << 8, pair)

    # Adding 2**23 leaves the integer in the low bits, which are all that a shuffle reads.
    operands = [scaled, _CELLS_PER_UNIT, 2.0**23 + _MIDDLE_CELL]
    cell = tl.inline_asm_elementwise(
        "fma.rm.f32 $0, $1, $2, $3;", "=r,f,f,f", operands, tl.int32, True, 1
    )
    pairs = _from_lane(pair, cell)
    return tl.where(scaled <= _from_lane(threshold, cell), pairs, pairs >> 8)


@triton.jit
def _codes_by_comparison(
    scaled: tl.tensor, THRESHOLDS: tl.constexpr, CODES: tl.constexpr
) -> tl.tensor:
    codes = tl.full(scaled.shape, CODES[15], tl.int32)
    for rank in tl.static_range(14, -1, -1):
        codes = tl.where(scaled <= THRESHOLDS[rank], CODES[rank], codes)
    return codes


@triton.jit
def _quantize(
    values: tl.tensor,
    packed: tl.tensor,
    absmax: tl.tensor,
    count: tl.tensor,
    THRESHOLDS: tl.constexpr,
    CODES: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    scaled, first, inside = load_normalized(values, absmax, count, BLOCKS, BLOCKSIZE)
    if PTX:
        codes = _codes_by_cell(scaled, THRESHOLDS, CODES)
    else:
        codes = _codes_by_comparison(scaled, THRESHOLDS, CODES)

    BYTES: tl.constexpr = BLOCKS * BLOCKSIZE // 2
    even, odd = tl.split(codes.reshape(BYTES, 2))
    index = tl.arange(0, BYTES)
    if inside == 2 * BYTES:
        tl.store(packed + first // 2 + index, even * 16 + odd)
    else:
        tl.store(packed + first // 2 + index, even * 16 + odd, mask=2 * index < inside)


def quantize_4bit(
    plan: Plan, values: Operand, quant_type: str, blocksize: int, packed: Operand, absmax: Operand
) -> None:
    (thresholds, codes), (size, warps) = encoding(quant_type), QUANTIZE_TILE
    blocks = block_count(size, blocksize)
    step = launch(
        plan,
        _quantize,
        block_count(absmax.numel(), blocks),
        *(values, packed, absmax, values.numel()),
        THRESHOLDS=tuple(min(threshold, 2.0) for threshold in thresholds),
        CODES=codes,
        BLOCKS=blocks,
        BLOCKSIZE=blocksize,
        PTX=target_of(plan.device).has_ptx,
        num_warps=warps,
    )
    plan.main.append(step)


@triton.jit
def _dequantize(
    weights: tl.tuple,
    outs: tl.tuple,
    counts: tl.tuple,
    DECODER: tl.constexpr,
    BLOCK_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    VALUES: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    """Axis 1 of the grid is the weight."""
    # A row of eight values is one thread's, so that a warp's stores are contiguous.
    first, rows = tl.program_id(0).to(tl.int64) * VALUES, 8 * tl.arange(0, VALUES // 8)[:, None]
    byte_index, index = rows // 2 + tl.arange(0, 4)[None, :], rows + tl.arange(0, 8)[None, :]
    for i in tl.static_range(len(weights)):
        if len(weights) == 1 or (tl.program_id(1) == i) & (first < counts[i]):
            inside = tl.minimum(counts[i] - first, VALUES).to(tl.int32)
            row_mask = rows < inside
            byte_mask = row_mask if WHOLE_ROWS else 2 * byte_index < inside
            pairs = tl.load(weights[i][0] + first // 2 + byte_index, mask=byte_mask, other=0)
            scales = scales_of(weights[i], (first + rows) >> BLOCK_SHIFT, row_mask, GROUP_SHIFT)
            values = decode_bytes(pairs, DECODER, tl.float32).reshape(VALUES // 8, 8) * scales
            mask = row_mask if WHOLE_ROWS else index < inside
            store_rounded(outs[i] + first + index, values, mask)


def dequantize_4bit(plan: Plan, weight: PackedWeight, dtype: torch.dtype, out: Operand) -> None:
    dequantize_joined(plan, (weight,), out)


def dequantize_joined(plan: Plan, weights: Sequence[PackedWeight], out: Operand) -> None:
    """Decode weights of one format, one after the other."""
    (size, warps), counts = DEQUANTIZE_TILE, tuple(math.prod(item.shape) for item in weights)
    starts = itertools.accumulate(counts, initial=0)
    outs = tuple(out.part((count,), start) for count, start in zip(counts, starts, strict=False))
    step = launch(
        plan,
        _dequantize,
        (block_count(max(counts), size), len(weights), 1),
        *(tuple(weight.tensors for weight in weights), outs, counts),
        DECODER=byte_decoder(weights[0].format.name, torch.float32, target_of(plan.device).has_ptx),
        VALUES=size,
        WHOLE_ROWS=all(count % 8 == 0 for count in counts),
        num_warps=warps,
        **decoding_settings(Scales.of(weights[0])),
    )
    plan.main.append(step)
