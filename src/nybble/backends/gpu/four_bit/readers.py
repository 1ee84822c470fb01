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

TALLEST = 8, 8, 2  # tiles of rows that have registers, beside 1, 2 and 4 tiles of inputs
_GROUP_TENSORS = "scales", "zero_points", "offsets", "outer_scales", "outer_offsets"
_DTYPES = None, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
_KINDS = {dtype: number for number, dtype in enumerate(_DTYPES)}  # `Kind` in `read_groups.cuh`


class Reader(NamedTuple):
    header: str
    macros: dict[str, int]
    levels: Sequence[float]  # of the 16 codes
    scales: tuple[Any, ...]  # the fields of its struct of scales
    tallest: tuple[int, int, int] = TALLEST
    oldest: int = 0  # capability


def reader_of(weight: PackedWeight) -> Reader | None:
    read = _BY_KERNEL.get(weight.format.product_kernel(True))
    return (
        read(weight)
        if read and 0 not in weight.shape and weight.codes.data_ptr() % 16 == 0
        else None
    )


def _of_blocks(weight: PackedWeight) -> Reader | None:
    scales = Scales.of(weight)
    if scales.blocksize != 64 or scales.absmax.data_ptr() % 16:
        return None
    shift = struct.pack("I4x", max(scales.nested_blocksize.bit_length() - 1, 0))
    macros: dict[str, int] = {"BITS": 4, "NESTED": scales.nested_absmax is not None}
    return Reader("read_blocks.cuh", macros, TABLES[weight.format.name], (*scales.tensors(), shift))


def _of_groups(weight: PackedWeight) -> Reader | None:
    groups, size = Groups.of(weight), Groups.of(weight).group_size
    if groups.columns != weight.shape[-1]:
        return None
    if groups.is_trellis:
        return _of_trellis(groups)
    if groups.divisors is not None:
        return _of_nvfp4(groups)
    tensors = [getattr(groups, name) for name in _GROUP_TENSORS]
    kinds = [
        _KINDS.get(None if item is None else item.dtype) for item in (groups.scales, groups.offsets)
    ]
    if (
        groups.bits not in (4, 8)
        or groups.order is not None
        or (size != 32 and size % 64)
        or groups.columns % size
        or None in kinds
        or any(item.data_ptr() % 8 for item in tensors if item is not None)
    ):
        return None
    macros: dict[str, Any] = {
        "BITS": groups.bits,
        "GROUP": size,
        "SCALES": kinds[0],
        "OFFSETS": kinds[1],
    }
    macros |= {"IS_FLOAT": groups.is_float, "ZERO_POINT": groups.zero_point}
    macros |= {"HAS_ZERO_POINTS": groups.zero_points is not None}
    macros |= {"HAS_OUTER": groups.outer_scales is not None}
    tallest = 8, 4 if size == 32 and (groups.bits == 8 or not groups.is_float) else 8, 0
    return Reader(
        "read_groups.cuh",
        macros,
        E2M1,
        tuple(tensors),
        tallest,
        89 * (groups.is_float and groups.bits == 8),
    )


def _of_nvfp4(groups: Groups) -> Reader | None:
    others = (getattr(groups, name) for name in OPTIONAL if name != "divisors")
    kind = groups.bits, groups.is_float, groups.group_size, groups.zero_point, groups.scales.dtype
    if (
        kind != (4, True, 16, 0, torch.float8_e4m3fn)
        or any(item is not None for item in others)
        or groups.scales.data_ptr() % 16
    ):
        return None
    return Reader("read_nvfp4.cuh", {"BITS": 4}, E2M1, (groups.scales, groups.divisors), (8, 8, 0))


def _of_trellis(groups: Groups) -> Reader | None:
    if groups.scales.data_ptr() % 4:
        return None
    macros = {"BITS": groups.bits, "IN_PLANES": 1, "NESTED": 1, "SIGNS": trellis.SIGNS}
    levels = trellis.level_of(torch.arange(16, device="cpu"), min(groups.bits, 3)).tolist()
    return Reader("read_trellis.cuh", macros, levels, (groups.scales, groups.divisors), (8, 4, 0))


_BY_KERNEL = {"matmul_4bit": _of_blocks, "matmul_groups": _of_groups}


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
