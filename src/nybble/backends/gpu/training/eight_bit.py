"""Decoding a 4-bit weight straight to 8 bits, and rounding an input to FP8."""

from typing import Any

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import (
    decoding_settings,
    load_scales,
    magnitude_bits,
    shift_of,
)
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, decode_bytes
from nybble.backends.gpu.runtime.launch import launch, target_of
from nybble.backends.gpu.training.between import load_floats
from nybble.backends.plan import Operand, Plan
from nybble.backends.reference.eight_bit import FP8_MAX, TINY, fp8_product
from nybble.formats.scales import Scales, block_count
from nybble.formats.weight import PackedWeight

_FP8_MAX, _TINY = tl.constexpr(FP8_MAX), tl.constexpr(TINY)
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
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    out: tl.tensor,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    scales = load_scales(
        absmax, nested_absmax, nested_code, nested_offset, row * BLOCKS + k, k < BLOCKS, GROUP_SHIFT
    )
    largest = tl.max(tl.where(k < BLOCKS, magnitude_bits(scales), 0))
    tl.store(out + row, largest.to(tl.float32, bitcast=True))


@triton.jit
def _recode(
    packed: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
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
    blocks, inside = (rows * K + runs) >> BLOCK_SHIFT, (rows < N) & (runs < K)
    at = (rows * (K // 32) + runs // 32)[:, :, None] * 16 + tl.arange(0, 16)[None, None, :]
    pairs = tl.load(packed + at, mask=inside[:, :, None], other=0)
    scales = load_scales(
        absmax, nested_absmax, nested_code, nested_offset, blocks, inside, GROUP_SHIFT
    )
    largest = tl.maximum(tl.load(row_scales + rows, mask=rows < N, other=1), _TINY)
    factors = scales * ((_FP8_MAX if TO_FP8 else 127.0) / largest)
    values = decode_bytes(pairs, DECODER, tl.float32).reshape(ROWS, RUNS, 32) * factors[:, :, None]
    codes = _as_fp8(values, NATIVE) if TO_FP8 else tl.floor(values + 0.5).to(tl.int8)
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places = columns * N + rows if TRANSPOSE else rows * K + columns
    tl.store(out + places, codes.reshape(ROWS, COLUMNS), mask=(rows < N) & (columns < K))


def recode_4bit(
    plan: Plan, weight: PackedWeight, to_fp8: bool, transpose: bool, *outs: Operand
) -> None:
    (codes, row_scales), (rows, columns), scales = outs, weight.shape, Scales.of(weight)
    target, blocks = target_of(plan.device), columns // scales.blocksize
    settings: dict[str, Any] = {"BLOCKS": blocks, "PADDED": triton.next_power_of_2(blocks)}
    settings |= {"GROUP_SHIFT": shift_of(scales.nested_blocksize), "num_warps": 1}
    plan.prologue.append(launch(plan, _row_scales, rows, *scales.tensors(), row_scales, **settings))
    step = launch(
        plan,
        _recode,
        (block_count(columns, _COLUMNS), block_count(rows, _ROWS), 1),
        *(weight.codes, *scales.tensors(), row_scales, codes),
        N=rows,
        K=columns,
        DECODER=byte_decoder(weight.format.name, torch.float32, target.has_ptx),
        TO_FP8=to_fp8,
        NATIVE=target.is_hopper,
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
    rounded = _as_fp8(values * (_FP8_MAX / tl.maximum(largest, _TINY)), NATIVE)
    tl.store(codes + row * SIZE + k, rounded, mask=k < SIZE)


def fp8_linear(
    plan: Plan, x: Operand, codes: Operand, scales: Operand, by_column: bool, out: Operand
) -> None:
    (rows, size), padded = x.shape, triton.next_power_of_2(x.shape[1])
    rounded, steps = plan.temporary(x.shape, torch.int8), plan.temporary((rows,), torch.float32)
    before, after = (scales, None) if by_column else (None, scales)
    settings = {"SIZE": size, "PADDED": padded, "NATIVE": target_of(plan.device).is_hopper}
    settings["num_warps"] = min(max(padded // 512, 1), 16)
    plan.prologue.append(launch(plan, _round_rows, rows, x, before, rounded, steps, **settings))
    operands = rounded, steps, codes, after, out.dtype
    plan.main.append(plan.returned_by(out, "PyTorch's FP8 product", fp8_product, *operands))


PLANNERS = (recode_4bit, fp8_linear)
