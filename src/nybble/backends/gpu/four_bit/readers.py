"""Which weights `four_bit_matmul.cu` can read, and what its readers must know of them."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nybble.backends.plan import Operand
from nybble.formats import trellis
from nybble.formats.four_bit import TABLES
from nybble.formats.groups import E2M1, OPTIONAL, Groups
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight

# Tiles of rows that have registers: beside 1, 2 and 4 tiles of inputs, and with 16 warps.
TALLEST = 8, 8, 2, 8
_GROUP_TENSORS = "scales", "zero_points", "offsets", "outer_scales", "outer_offsets", "high_bits"
_DTYPES = None, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
_KINDS = {dtype: number for number, dtype in enumerate(_DTYPES)}  # `Kind` in `group_scales.cuh`


class Reader(NamedTuple):
    headers: tuple[str, ...]
    macros: dict[str, int]
    levels: Sequence[float]  # of the 16 codes
    scales: tuple[Any, ...]  # the fields of its struct of scales
    tallest: tuple[int, int, int, int] = TALLEST
    oldest: int = 0  # capability


def reader_of(weight: PackedWeight, is_single: bool = False) -> Reader | None:
    """A weight that has a reader has one for a single input too, with the same `scales`."""
    kernel = weight.format.product_kernel(True)
    if 0 in weight.shape or weight.codes.data_ptr() % 16:
        return None
    if kernel == "matmul_groups":
        return _of_groups(weight, is_single)
    return _of_blocks(weight) if kernel == "matmul_4bit" else None


def _of_blocks(weight: PackedWeight) -> Reader | None:
    scales = Scales.of(weight)
    if scales.blocksize != 64 or scales.absmax.data_ptr() % 16:
        return None
    shift = struct.pack("I4x", max(scales.nested_blocksize.bit_length() - 1, 0))
    macros: dict[str, int] = {"BITS": 4, "NESTED": scales.nested_absmax is not None}
    return Reader(
        ("read_blocks.cuh",), macros, TABLES[weight.format.name], (*scales.tensors(), shift)
    )


def _of_groups(weight: PackedWeight, is_single: bool) -> Reader | None:
    groups, size = Groups.of(weight), Groups.of(weight).group_size
    if groups.columns != weight.shape[-1]:
        return None
    if groups.is_trellis:
        return _of_trellis(groups)
    if groups.divisors is not None:
        return _of_nvfp4(groups)
    tensors = tuple(getattr(groups, name) for name in _GROUP_TENSORS)
    kinds = [_KINDS.get(getattr(item, "dtype", None)) for item in (groups.scales, groups.offsets)]
    is_aligned = all(item.data_ptr() % 16 == 0 for item in tensors if item is not None)
    if groups.order is not None or groups.columns % size or None in kinds or not is_aligned:
        return None
    macros: dict[str, Any] = {"GROUP": size, "SCALES": kinds[0], "OFFSETS": kinds[1]}
    macros |= {"ZERO_POINT": groups.zero_point, "HAS_ZERO_POINTS": groups.zero_points is not None}
    macros |= {"HAS_OUTER": groups.outer_scales is not None}
    can_scale_sums = groups.bits in (4, 8) and (size == 32 or size % 64 == 0)
    if _can_scale_weights(groups) and not (can_scale_sums and is_single):
        macros |= {"BITS": 4, "HIGH_BITS": groups.bits - 4}
        tallest = 8, 8, 0, 7 if groups.bits < 6 else 4
        return Reader(("group_scales.cuh", "read_small_groups.cuh"), macros, E2M1, tensors, tallest)
    if not can_scale_sums:
        return None
    macros |= {"BITS": groups.bits, "IS_FLOAT": groups.is_float}
    tallest = 8, 4 if size == 32 and (groups.bits == 8 or not groups.is_float) else 8, 0, 8
    oldest = 89 if groups.is_float and groups.bits == 8 else 0
    return Reader(("group_scales.cuh", "read_groups.cuh"), macros, E2M1, tensors, tallest, oldest)


def _can_scale_weights(groups: Groups) -> bool:
    """A lane has one word for the factors of 32 columns, and loads 8 bytes of scales at most."""
    extras = sum(item is not None for item in (groups.zero_points, groups.offsets))
    fits = {16: not extras and groups.scales.dtype.itemsize < 4, 32: extras < 2}
    return groups.bits < 8 and not groups.is_float and fits.get(groups.group_size, False)


def _of_nvfp4(groups: Groups) -> Reader | None:
    others = (getattr(groups, name) for name in OPTIONAL if name != "divisors")
    kind = groups.bits, groups.is_float, groups.group_size, groups.zero_point, groups.scales.dtype
    if (
        kind != (4, True, 16, 0, torch.float8_e4m3fn)
        or any(item is not None for item in others)
        or groups.scales.data_ptr() % 16
    ):
        return None
    return Reader(
        ("read_nvfp4.cuh",), {"BITS": 4}, E2M1, (groups.scales, groups.divisors), (8, 8, 0, 8)
    )


def _of_trellis(groups: Groups) -> Reader | None:
    if groups.scales.data_ptr() % 4:
        return None
    macros = {"BITS": groups.bits, "IN_PLANES": 1, "NESTED": 1, "SIGNS": trellis.SIGNS}
    ranks = torch.arange(16, device="cpu")
    # The table of 4 bits has the levels below zero, from the middle down. Wider codes use none.
    levels = trellis.level_of(15 - ranks if groups.bits == 4 else ranks, groups.bits).tolist()
    return Reader(
        ("read_trellis.cuh",), macros, levels, (groups.scales, groups.divisors), (8, 4, 0, 8)
    )


def part_fields(weights: Sequence[PackedWeight], biases: Sequence[Operand | None]) -> Iterator[Any]:
    """Yield the fields of a struct `Part` for each weight."""
    firsts = itertools.accumulate((weight.shape[-2] for weight in weights), initial=0)
    for weight, bias, first in zip(weights, biases, firsts, strict=False):
        reader: Any = reader_of(weight)
        is_wide = bias is not None and bias.dtype == torch.float32
        yield from (
            *reader.scales,
            weight.codes,
            bias,
            struct.pack("3I4x", weight.shape[-2], first, is_wide),
        )
