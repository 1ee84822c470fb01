"""Decoding a 4-bit weight straight to 8 bits, and rounding an input to FP8."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import (
    decoding_settings,
    magnitude_bits,
    scales_of,
    shift_of,
)
from nybble.backends.gpu.four_bit import fp8
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, decode_bytes
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.gpu.training import fp8_product
from nybble.backends.gpu.training.between import load_floats
from nybble.backends.plan import Operand, Plan
from nybble.backends.reference import eight_bit as reference
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

_FP8_MAX, _TINY = tl.constexpr(reference.FP8_MAX), tl.constexpr(reference.TINY)
_ROWS, _COLUMNS = 64, 128  # of a tile; either way round, its rows fill two sectors of memory


@triton.jit
def _as_fp8(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Return the bytes of the E4M3 values nearest to `x`, which is within their range."""
    if NATIVE:
        codes = x.to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        bits, size = magnitude_bits(x), tl.abs(x)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # Floats near 2^14 are as far apart as E4M3's smallest ones.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        codes = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.int8)
    return codes


@triton.jit
def _row_scales(
    weights: tl.tuple,
    out: tl.tensor,
    EDGES: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Axis 1 of the grid is the weight. `EDGES` has each one's first row, and then the end."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.arange(0, triton.next_power_of_2(BLOCKS))[None, :]
    for i in tl.static_range(len(weights)):
        if tl.program_id(1) == i:
            wanted = rows < EDGES[i + 1] - EDGES[i]
            scales = scales_of(weights[i], rows * BLOCKS + k, wanted & (k < BLOCKS), GROUP_SHIFT)
            largest = tl.max(tl.where(k < BLOCKS, magnitude_bits(scales), 0), 1, keep_dims=True)
            tl.store(out + EDGES[i] + rows, largest.to(tl.float32, bitcast=True), mask=wanted)


@triton.jit
def _recode(
    weights: tl.tuple,
    row_scales: tl.tensor,
    out: tl.tensor,
    EDGES: tl.constexpr,
    K: tl.constexpr,
    DECODER: tl.constexpr,
    BLOCK_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    TO_FP8: tl.constexpr,
    NATIVE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A run of 32 values lies in one block.
    RUNS: tl.constexpr = COLUMNS // 32
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    runs = tl.program_id(0) * COLUMNS + 32 * tl.arange(0, RUNS)[None, :]
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at = (rows * (K // 32) + runs // 32)[:, :, None] * 16 + tl.arange(0, 16)[None, None, :]
    for i in tl.static_range(len(weights)):
        if (tl.program_id(2) == i) & (tl.program_id(1) * ROWS < EDGES[i + 1] - EDGES[i]):
            wanted, joined = rows < EDGES[i + 1] - EDGES[i], EDGES[i] + rows
            blocks, inside = (rows * K + runs) >> BLOCK_SHIFT, wanted & (runs < K)
            pairs = tl.load(weights[i][0] + at, mask=inside[:, :, None], other=0)
            largest = tl.maximum(tl.load(row_scales + joined, mask=wanted, other=1), _TINY)
            factors = scales_of(weights[i], blocks, inside, GROUP_SHIFT)
            factors *= tl.div_rn(_FP8_MAX if TO_FP8 else 127.0, largest)
            values = decode_bytes(pairs, DECODER, tl.float32).reshape(ROWS, RUNS, 32)
            values *= factors[:, :, None]
            codes = _as_fp8(values, NATIVE) if TO_FP8 else tl.floor(values + 0.5).to(tl.int8)
            places = columns * EDGES[len(weights)] + joined if TRANSPOSE else joined * K + columns
            tl.store(out + places, codes.reshape(ROWS, COLUMNS), mask=wanted & (columns < K))


def recode_4bit(
    plan: Plan, weights: Sequence[PackedWeight], to_fp8: bool, transpose: bool, *outs: Operand
) -> None:
    (codes, row_scales), columns, scales = outs, weights[0].shape[1], Scales.of(weights[0])
    heights, target = [weight.shape[0] for weight in weights], target_of(plan.device)
    tensors = tuple(weight.tensors for weight in weights)
    edges, rows = tuple(itertools.accumulate(heights, initial=0)), 8
    settings: dict[str, Any] = {"EDGES": edges, "BLOCKS": columns // scales.blocksize, "ROWS": rows}
    settings["GROUP_SHIFT"] = shift_of(scales.nested_blocksize)
    grid = block_count(max(heights), rows), len(weights), 1
    plan.prologue.append(launch(plan, _row_scales, grid, tensors, row_scales, **settings))
    step = launch(
        plan,
        _recode,
        (block_count(columns, _COLUMNS), block_count(max(heights), _ROWS), len(weights)),
        *(tensors, row_scales, codes),
        EDGES=edges,
        K=columns,
        DECODER=byte_decoder(weights[0].format.name, torch.float32, target.has_ptx),
        TO_FP8=to_fp8,
        NATIVE=target.capability >= 89,
        TRANSPOSE=transpose,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=8,
        **decoding_settings(scales),
    )
    plan.main.append(step)


@triton.jit
def _round_rows(
    x: tl.tensor,
    factors: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = load_floats(x + row * SIZE + k, k < SIZE)
    if factors is not None:
        values *= load_floats(factors + k, k < SIZE)
    largest = tl.max(magnitude_bits(values)).to(tl.float32, bitcast=True)
    tl.store(steps + row, largest / (_FP8_MAX * _FP8_MAX))
    rounded = _as_fp8(values * tl.div_rn(_FP8_MAX, tl.maximum(largest, _TINY)), NATIVE)
    tl.store(codes + row * SIZE + k, rounded, mask=k < SIZE)


def fp8_linear(
    plan: Plan, x: Operand, codes: Operand, scales: Operand, by_column: bool, out: Operand
) -> None:
    (rows, size), padded = x.shape, triton.next_power_of_2(x.shape[1])
    rounded, steps = plan.temporary(x.shape, torch.int8), plan.temporary((rows,), torch.float32)
    before, after = (scales, None) if by_column else (None, scales)
    settings = {"SIZE": size, "PADDED": padded, "NATIVE": target_of(plan.device).capability >= 89}
    settings["num_warps"] = min(max(padded // 512, 1), 16)
    plan.prologue.append(launch(plan, _round_rows, rows, x, before, rounded, steps, **settings))
    operands = rounded, steps, codes, after
    if fp8_product.pays(target_of(plan.device), rows, codes):
        fp8_product.multiply(plan, *operands, out)
    else:
        product = reference.fp8_product, *operands, out.dtype
        plan.main.append(plan.returned_by(out, "PyTorch's FP8 product", *product))


def fp8_linear_4bit(
    plan: Plan, x: Operand, weights: Sequence[PackedWeight], transpose: bool, out: Operand
) -> None:
    target = target_of(plan.device)
    may_fuse = transpose and fp8.accepts(target, x, weights, out) and fp8.pays(target, *out.shape)
    if may_fuse and attempt("CUDA FP8", fp8.matmul, plan, x, weights, out):
        return
    codes = plan.temporary((out.shape[1], x.shape[1]), torch.int8)
    scales = plan.temporary((codes.shape[not transpose],), torch.float32)
    recode_4bit(plan, weights, True, not transpose, codes, scales)
    fp8_linear(plan, x, codes, scales, not transpose, out)


PLANNERS = (recode_4bit, fp8_linear, fp8_linear_4bit)
