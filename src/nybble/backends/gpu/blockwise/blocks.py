"""Block scales and rounding, shared by the 4-bit and 8-bit kernels."""

from typing import Any

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.runtime.launch import INTERPRETED, launch
from nybble.backends.plan import Plan
from nybble.formats.scales import Scales, block_count

_INTERPRETED = tl.constexpr(INTERPRETED)
_BOOST = tl.constexpr(2.0**64)


def shift_of(power_of_two: int) -> int:
    return max(power_of_two.bit_length() - 1, 0)


@triton.jit
def load_scales(
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    blocks: tl.tensor,
    mask: tl.tensor,
    GROUP_SHIFT: tl.constexpr,
) -> tl.tensor:
    """Return the float32 scales of `blocks`. A masked one is some finite value."""
    scales = tl.load(absmax + blocks, mask=mask, other=0)
    if nested_absmax is not None:
        group_scales = tl.load(nested_absmax + (blocks >> GROUP_SHIFT), mask=mask, other=0)
        offset = tl.load(nested_offset)
        scales = tl.load(nested_code + scales.to(tl.int32)) * group_scales + offset
    return scales


@triton.jit
def scales_of(
    weight: tl.tuple, blocks: tl.tensor, mask: tl.tensor, GROUP_SHIFT: tl.constexpr
) -> tl.tensor:
    """`load_scales` for the tensors of a 4-bit `PackedWeight`."""
    if len(weight) > 2:
        scales = load_scales(weight[1], weight[2], weight[3], weight[4], blocks, mask, GROUP_SHIFT)
    else:
        scales = tl.load(weight[1] + blocks, mask=mask, other=0)
    return scales


@triton.jit
def _decode_scales(
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    GROUP_SHIFT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    scales = load_scales(
        absmax, nested_absmax, nested_code, nested_offset, blocks, blocks < count, GROUP_SHIFT
    )
    tl.store(out + blocks, scales, mask=blocks < count)


def plain_scales(plan: Plan, scales: Scales) -> Any:
    """Return the operand of the float32 scales, with any nesting undone."""
    if scales.nested_absmax is None:
        return scales.absmax
    count, blocks = scales.absmax.numel(), 1024
    absmax, programs = plan.scratch((count,), torch.float32), block_count(count, blocks)
    settings = {"GROUP_SHIFT": shift_of(scales.nested_blocksize), "BLOCKS": blocks, "num_warps": 8}
    arguments = *scales.tensors(), absmax, count
    plan.prologue.append(launch(plan, _decode_scales, programs, *arguments, **settings))
    return absmax


def decoding_settings(scales: Scales) -> dict[str, Any]:
    """Return what a kernel that calls `load_scales` and writes the values needs to know."""
    return {
        "BLOCK_SHIFT": shift_of(scales.blocksize),
        "GROUP_SHIFT": shift_of(scales.nested_blocksize),
        "enable_fp_fusion": False,  # nested scales must round as the reference's do
    }


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes order like floats, with NaN above infinity: a maximum keeps it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def boost_of(absmax: tl.tensor) -> tl.tensor:
    """The reciprocal of a subnormal overflows, so tiny values are first scaled up, exactly."""
    return tl.where(absmax < 1 / _BOOST, _BOOST, 1.0)


@triton.jit
def locate_blocks(
    count: tl.tensor, BLOCKS: tl.constexpr, BLOCKSIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's first value, the index of each from there, and how many exist."""
    first = tl.program_id(0).to(tl.int64) * BLOCKS * BLOCKSIZE
    index = tl.arange(0, BLOCKS)[:, None] * BLOCKSIZE + tl.arange(0, BLOCKSIZE)[None, :]
    return first, index, tl.minimum(count - first, BLOCKS * BLOCKSIZE).to(tl.int32)


@triton.jit
def normalize(values: tl.tensor, absmax: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Store the scales of this program's blocks of float32 `values`, and divide by them."""
    blocks = tl.arange(0, values.shape[0])
    largest = tl.max(magnitude_bits(values), axis=1).to(tl.float32, bitcast=True)
    absmax += tl.program_id(0).to(tl.int64) * values.shape[0]
    tl.store(absmax + blocks, largest, mask=blocks * values.shape[1] < inside)

    boost = boost_of(largest)
    reciprocal = tl.div_rn(1.0, tl.where(largest == 0, 1.0, largest * boost))
    return values * boost[:, None] * reciprocal[:, None]


@triton.jit
def load_normalized(
    values: tl.tensor,
    absmax: tl.tensor,
    count: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load and `normalize` values. Also returns the index of the first, and how many exist."""
    first, index, inside = locate_blocks(count, BLOCKS, BLOCKSIZE)
    loaded = tl.load(values + first + index, mask=index < inside, other=0).to(tl.float32)
    return normalize(loaded, absmax, inside), first, inside


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values, rounded to nearest."""
    if _INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        # The interpreter's own conversion truncates.
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values, mask=mask)
