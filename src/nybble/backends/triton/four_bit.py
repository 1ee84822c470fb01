"""NF4 and FP4 quantization: value = table[nibble] * scale of its block."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.triton.blocks import (
    load_normalized,
    load_scales,
    shift_of,
    store_rounded,
)
from nybble.backends.triton.launch import Launch, Target, target_of
from nybble.backends.triton.nibbles import byte_decoder, decode_bytes
from nybble.backends.triton.replay import replayed
from nybble.formats.four_bit import encoding
from nybble.formats.scales import Scales, block_count

# Values and warps for one program, measured on an H100.
QUANTIZE_TILE = (4096, 4)
DEQUANTIZE_TILE = (4096, 4)

_STEEP = tl.constexpr(2.0**40)  # makes the least step past a threshold at least 1
_ROUNDER = tl.constexpr(2.0**23)  # adding it leaves a small integer in the low bits


@triton.jit
def _step(values: tl.tensor, offsets: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return 1.0 where a value exceeds `-offset / _STEEP`, else 0.0."""
    if PTX:
        # One instruction, and not in the unit that comparisons and selections keep busy.
        operands = [values, _STEEP, offsets]
        steps = tl.inline_asm_elementwise(
            "fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, tl.float32, True, 1
        )
    else:
        steps = (values * _STEEP > -offsets).to(tl.float32)
    return steps


@triton.jit
def _quantize(
    values: tl.tensor,
    packed: tl.tensor,
    absmax: tl.tensor,
    count: tl.tensor,
    THRESHOLDS: tl.constexpr,
    CODE_OF_RANK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    scaled, first, inside = load_normalized(values, absmax, count, BLOCKS, BLOCKSIZE)
    upper = scaled > THRESHOLDS[7]
    rank = tl.where(upper, _ROUNDER + 8, _ROUNDER)
    for index in tl.static_range(7):
        offsets = tl.where(upper, -_STEEP * THRESHOLDS[8 + index], -_STEEP * THRESHOLDS[index])
        rank += _step(scaled, offsets, PTX)
    codes = rank.to(tl.int32, bitcast=True)
    if CODE_OF_RANK is not None:
        codes = tl.where(upper, CODE_OF_RANK[1], CODE_OF_RANK[0]) >> (4 * (codes & 7)) & 15

    BYTES: tl.constexpr = BLOCKS * BLOCKSIZE // 2
    even, odd = tl.split(codes.reshape(BYTES, 2))
    index = tl.arange(0, BYTES)
    if inside == 2 * BYTES:
        tl.store(packed + first // 2 + index, even * 16 + odd)
    else:
        tl.store(packed + first // 2 + index, even * 16 + odd, mask=2 * index < inside)


@functools.cache
def _quantize_launch(target: Target, quant_type: str, blocksize: int) -> Launch:
    thresholds, codes = encoding(quant_type)
    nibbles = sum(code << 4 * rank for rank, code in enumerate(codes)).to_bytes(8, "little")
    words = tuple(int.from_bytes(nibbles[at : at + 4], "little", signed=True) for at in (0, 4))
    values, warps = QUANTIZE_TILE
    return Launch(
        _quantize,
        {"num_warps": warps},
        THRESHOLDS=tuple(min(threshold, 2.0) for threshold in thresholds),
        CODE_OF_RANK=None if codes == tuple(range(16)) else words,
        BLOCKS=block_count(values, blocksize),
        BLOCKSIZE=blocksize,
        PTX=target.has_ptx,
    )


@replayed
def quantize_4bit(
    values: Tensor, quant_type: str, blocksize: int, packed: Tensor, absmax: Tensor
) -> None:
    launch = _quantize_launch(target_of(values.device), quant_type, blocksize)
    programs = block_count(absmax.numel(), launch.constants["BLOCKS"])
    launch((programs, 1, 1), values, packed, absmax, values.numel())


@triton.jit
def _dequantize(
    packed: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    DECODER: tl.constexpr,
    BLOCK_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    VALUES: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    # A row of eight values is one thread's, so that a warp's stores are contiguous.
    first = tl.program_id(0).to(tl.int64) * VALUES
    inside = tl.minimum(count - first, VALUES).to(tl.int32)
    rows = 8 * tl.arange(0, VALUES // 8)[:, None]
    byte_index, index = rows // 2 + tl.arange(0, 4)[None, :], rows + tl.arange(0, 8)[None, :]
    row_mask = rows < inside
    byte_mask = row_mask if WHOLE_ROWS else 2 * byte_index < inside

    pairs = tl.load(packed + first // 2 + byte_index, mask=byte_mask, other=0)
    blocks = (first + rows) >> BLOCK_SHIFT
    scales = load_scales(
        absmax, nested_absmax, nested_code, nested_offset, blocks, row_mask, GROUP_SHIFT
    )
    values = decode_bytes(pairs, DECODER, tl.float32).reshape(VALUES // 8, 8) * scales
    store_rounded(out + first + index, values, row_mask if WHOLE_ROWS else index < inside)


@functools.cache
def _dequantize_launch(
    target: Target, quant_type: str, blocksize: int, nested_blocksize: int, whole_rows: bool
) -> Launch:
    values, warps = DEQUANTIZE_TILE
    return Launch(
        _dequantize,
        # Nested scales must round as the reference's do.
        {"num_warps": warps, "enable_fp_fusion": False},
        DECODER=byte_decoder(quant_type, torch.float32, target.has_ptx),
        VALUES=values,
        WHOLE_ROWS=whole_rows,
        BLOCK_SHIFT=shift_of(blocksize),
        GROUP_SHIFT=shift_of(nested_blocksize),
    )


@replayed
def dequantize_4bit(
    packed: Tensor,
    scales: Scales,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    count = out.numel()
    launch = _dequantize_launch(
        target_of(out.device), quant_type, scales.blocksize, scales.nested_blocksize, count % 8 == 0
    )
    programs = block_count(count, launch.constants["VALUES"])
    launch((programs, 1, 1), packed, *scales.tensors(), out, count)


KERNELS = (quantize_4bit, dequantize_4bit)
