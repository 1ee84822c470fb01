"""Which weights the CUDA kernels can read, and what their readers must know of them."""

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
# For codes of more than 4 bits, 8 warps are faster.
TALLEST = 8, 8, 2, 8
_GROUP_TENSORS = "scales", "zero_points", "offsets", "outer_scales", "outer_offsets", "high_bits"
_DTYPES = None, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
_KINDS = {dtype: number for number, dtype in enumerate(_DTYPES)}  # `Kind` in `group_scales.cuh`
SHALLOW = ("blocks",), ("trellis",)  # on Hopper, 16 warps of these are fastest with one slot each
_SCALING_SUMS = "group_scales", "group_levels", "groups"
_SCALING_WEIGHTS = "group_scales", "group_levels", "scaled_groups"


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


def decoder_of(weight: PackedWeight) -> Reader | None:
    """Return a reader that has a `decode_block`."""
    reader = reader_of(weight)
    if reader is None or reader.headers != _SCALING_SUMS:
        return reader
    can_scale = _can_scale_weights(Groups.of(weight))
    return reader._replace(headers=_SCALING_WEIGHTS) if can_scale else None


def _of_blocks(weight: PackedWeight) -> Reader | None:
    scales = Scales.of(weight)
    if scales.blocksize != 64 or scales.absmax.data_ptr() % 16:
        return None
    shift = struct.pack("I4x", max(scales.nested_blocksize.bit_length() - 1, 0))
    macros: dict[str, int] = {"BITS": 4, "NESTED": scales.nested_absmax is not None}
    return Reader(("blocks",), macros, TABLES[weight.format.name], (*scales.tensors(), shift))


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
    macros |= {"HAS_OUTER": groups.outer_scales is not None, "IS_FLOAT": groups.is_float}
    macros |= {"BITS": 8 if groups.bits == 8 else 4, "HIGH_BITS": groups.bits % 4}
    can_scale_sums = groups.bits in (4, 8) and (size == 32 or size % 64 == 0)
    is_small = size in (16, 32) and groups.bits < 8 and not groups.is_float
    if is_small and _can_scale_weights(groups) and not (can_scale_sums and is_single):
        tallest = 8, 8, 0, 7 if groups.bits == 4 else 0
        return Reader(_SCALING_WEIGHTS, macros, E2M1, tensors, tallest)
    if not can_scale_sums:
        return None
    two = 4 if size == 32 and (groups.bits == 8 or not groups.is_float) else 8
    tallest = 8, two, 0, 0 if groups.bits == 8 else 8 if groups.offsets is None else 7
    oldest = 89 if groups.is_float and groups.bits == 8 else 0
    return Reader(_SCALING_SUMS, macros, E2M1, tensors, tallest, oldest)


def _can_scale_weights(groups: Groups) -> bool:
    """A lane has one word for the factors of 32 columns, and loads 8 bytes of scales at most."""
    extras = sum(item is not None for item in (groups.zero_points, groups.offsets))
    if groups.group_size == 16:
        return not extras and groups.scales.dtype.itemsize < 4
    is_whole = groups.bits < 8 and not groups.is_float
    return extras < 2 and (is_whole or groups.offsets is None)


def _of_nvfp4(groups: Groups) -> Reader | None:
    others = (getattr(groups, name) for name in OPTIONAL if name != "divisors")
    kind = groups.bits, groups.is_float, groups.group_size, groups.zero_point, groups.scales.dtype
    if (
        kind != (4, True, 16, 0, torch.float8_e4m3fn)
        or any(item is not None for item in others)
        or groups.scales.data_ptr() % 16
    ):
        return None
    macros, scales = {"BITS": 4, "DIVIDEND": 1}, (groups.scales, groups.divisors)
    return Reader(("nvfp4",), macros, E2M1, scales, (8, 8, 0, 8))


def _of_trellis(groups: Groups) -> Reader | None:
    if groups.scales.data_ptr() % 4:
        return None
    macros = {"BITS": groups.bits, "IN_PLANES": 1, "NESTED": 1, "SIGNS": trellis.SIGNS}
    # What its `rotate` and `scale_in` divide by. Computed levels are 4 or 16 times too small.
    macros["DIVIDEND"] = 8 * 256 * 4 ** max(groups.bits - 4, 0)
    ranks = torch.arange(16, device="cpu")
    # The table of 4 bits has the levels below zero, from the middle down. Wider codes use none.
    levels = trellis.level_of(15 - ranks if groups.bits == 4 else ranks, groups.bits).tolist()
    tallest = 8, 4, 0, 8 if groups.bits <= 4 else 0
    return Reader(("trellis",), macros, levels, (groups.scales, groups.divisors), tallest)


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
