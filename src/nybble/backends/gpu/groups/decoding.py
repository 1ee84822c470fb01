"""Reading a tile of a weight in groups. A run is a part of a row that lies within one group.

`tensors` are those of `Groups`, without the order. Codes become floats by being put into the bits
of one, two at a time, since the GPU converts integers slowly.
"""

import math
from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.groups.trellis import load_rotated_back
from nybble.formats.groups import OUTER_SIZE, Groups

MIN_RUN = 16  # the least depth of a product on the tensor cores
_BOTH = tl.constexpr(0x10001)  # times a half, gives a word with that in both halves
_OUTER_SIZE = tl.constexpr(OUTER_SIZE)


def run_length(groups: Groups, most: int = 64) -> int:
    return math.gcd(groups.group_size, groups.columns, most)


def has_kernel(groups: Groups) -> bool:
    is_aligned = groups.bits < 8 or groups.codes.data_ptr() % 2 == 0
    if groups.is_trellis:
        is_aligned = groups.codes.data_ptr() % 8 == 0 and groups.columns % groups.group_size == 0
    return groups.rows * groups.columns > 0 and is_aligned and run_length(groups) >= MIN_RUN


def tensors_of(groups: Groups) -> tuple[Any, ...]:
    """E4M3 scales go as bytes, because Triton knows that type only from sm_89 on."""
    held = (getattr(groups, name) for name in Groups.TENSORS if name != "order")
    return tuple(x.part(x.shape, dtype=groups.codes.dtype) if _is_e4m3(x) else x for x in held)


def _is_e4m3(factors: Any) -> bool:
    return factors is not None and factors.dtype.is_floating_point and factors.dtype.itemsize == 1


def layout_of(groups: Groups) -> tuple[int, ...]:
    """Return the constant `LAYOUT`."""
    sizes = groups.columns, groups.group_size, groups.bits, groups.is_float, groups.zero_point
    return (
        *sizes,
        groups.is_trellis or _is_e4m3(groups.scales),
        _is_e4m3(groups.offsets),
        groups.is_trellis,
    )


@triton.jit
def load_pairs(
    tensors: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return a word for each two codes of `rows` [n, 1], with the even column's in its low half."""
    PAIRS: tl.constexpr = LAYOUT[0] // 2
    HIGH: tl.constexpr = LAYOUT[2] - 4
    if LAYOUT[2] == 8:
        codes = tensors[0].to(tl.pointer_type(tl.uint16))
        both = _load_fields(codes, rows, first // 2, PAIRS, WIDTH // 2, 1)
        pairs = (both | both << 8) & 0x00FF00FF
    else:
        pairs = _load_fields(tensors[0], rows, first // 2, PAIRS, WIDTH // 2, 1) * 0x1001
        pairs &= 0x000F000F
        if HIGH > 0:
            both = _load_fields(tensors[2], rows, first // 2, PAIRS, WIDTH // 2, 4 // HIGH)
            pairs |= both * (16 + (1 << (20 - HIGH))) & ((16 << HIGH) - 16) * _BOTH
    return pairs


@triton.jit
def _load_fields(
    packed: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    IN_ROW: tl.constexpr,
    COUNT: tl.constexpr,
    EACH: tl.constexpr,
) -> tl.tensor:
    """Return COUNT fields of each row as uint32. An element of `packed` has EACH of them."""
    at = tl.multiple_of(first // EACH, COUNT // EACH) + tl.arange(0, COUNT // EACH)[None, :]
    fields = tl.load(packed + rows * (IN_ROW // EACH) + at, at < IN_ROW // EACH, other=0)
    if EACH > 1:
        fields = tl.join(fields & 15, fields >> 4)
    if EACH > 2:
        fields = tl.join(fields & 3, fields >> 2)
    return fields.reshape(rows.shape[0], COUNT).to(tl.uint32)


@triton.jit
def load_factors(
    tensors: tl.tuple, rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the float32 scale, zero point and offset at these places. Past the end, the last."""
    _, scales, _, zero_points, offsets, outer_scales, outer_offsets, divisors = tensors
    COLUMNS: tl.constexpr = LAYOUT[0]
    SIZE: tl.constexpr = LAYOUT[1]
    columns = tl.minimum(columns, COLUMNS - 1)
    group = rows * ((COLUMNS + SIZE - 1) // SIZE) + columns // SIZE
    outer = rows * (COLUMNS // _OUTER_SIZE) + columns // _OUTER_SIZE
    scale = _load_factor(scales, outer_scales, group, outer, LAYOUT[5])
    if divisors is not None:
        scale = tl.div_rn(scale, tl.load(divisors + rows).broadcast_to(scale.shape))
    zero = tl.full(scale.shape, LAYOUT[4], tl.float32)
    if zero_points is not None:
        zero = tl.load(zero_points + group).to(tl.float32)
    offset = tl.zeros(scale.shape, tl.float32)
    if offsets is not None:
        offset = _load_factor(offsets, outer_offsets, group, outer, LAYOUT[6])
    return scale, zero, offset


@triton.jit
def _load_factor(
    inner: tl.tensor, outer: tl.tensor, group: tl.tensor, block: tl.tensor, IS_E4M3: tl.constexpr
) -> tl.tensor:
    stored = tl.load(inner + group)
    if IS_E4M3:
        small = _float_bits(stored.to(tl.uint32), 8, tl.float16).to(tl.uint16)
        factor = tl.where(stored & 127 == 127, 0x7E00, small).to(tl.float16, bitcast=True)
        factor = factor.to(tl.float32) * 256
    elif stored.dtype == tl.uint8:  # a power of two; the ends are 2^-127 and NaN
        is_end = ((stored == 0) | (stored == 255)).to(tl.uint32)
        factor = (stored.to(tl.uint32) << 23 | is_end << 22).to(tl.float32, bitcast=True)
    else:
        factor = stored.to(tl.float32)
    if outer is not None:
        factor *= tl.load(outer + block).to(tl.float32)
    return factor


@triton.jit
def _float_bits(pairs: tl.tensor, BITS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """E2M1 or E4M3 bits are those of a wider float that is too small by a power of two."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    SHIFT: tl.constexpr = HALF.fp_mantissa_width - (3 if BITS == 8 else 1)
    return (pairs & (SIGN - 1) * _BOTH) << SHIFT | (pairs & SIGN * _BOTH) << (16 - BITS)


@triton.jit
def levels_of(
    pairs: tl.tensor, zero: tl.tensor, LAYOUT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return the levels of `pairs` [a, b, c], less `zero` [a, b]. Every DTYPE holds them."""
    BITS: tl.constexpr = LAYOUT[2]
    FITS: tl.constexpr = LAYOUT[3] or BITS < 8
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE and FITS else tl.float16
    PLACES: tl.constexpr = HALF.fp_mantissa_width
    if LAYOUT[3]:
        bits = _float_bits(pairs, BITS, HALF)
    else:  # in the floats from 2^PLACES on, the last bit counts one
        bits = pairs | ((HALF.exponent_bias + PLACES) << PLACES) * _BOTH
    halves = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(HALF, bitcast=True)
    halves = halves.reshape(pairs.shape[0], pairs.shape[1], 2 * pairs.shape[2])
    if LAYOUT[3]:
        levels = halves * tl.full((), 2.0 ** (HALF.exponent_bias - (7 if BITS == 8 else 1)), HALF)
    elif HALF == DTYPE:
        levels = halves - (zero + (1 << PLACES)).to(HALF)[:, :, None]
    else:
        levels = halves.to(tl.float32) - (zero + (1 << PLACES))[:, :, None]
    return levels.to(DTYPE)


@triton.jit
def load_values(
    tensors: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Return the float32 weights of `rows` [n, 1]. Those past a row's end mean nothing."""
    starts = first + tl.arange(0, WIDTH // RUN)[None, :] * RUN
    scale, zero, offset = load_factors(tensors, rows, starts, LAYOUT)
    if LAYOUT[7]:
        levels = load_rotated_back(tensors[0], rows, starts, LAYOUT[0], LAYOUT[2])
    else:
        pairs = load_pairs(tensors, rows, first, WIDTH, LAYOUT)
        pairs = pairs.reshape(rows.shape[0], WIDTH // RUN, RUN // 2)
        levels = levels_of(pairs, zero, LAYOUT, tl.float32)
    values = levels * scale[:, :, None]
    if tensors[4] is not None:
        values += offset[:, :, None]
    return values.reshape(rows.shape[0], WIDTH)
