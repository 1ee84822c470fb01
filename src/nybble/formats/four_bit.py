"""The 4-bit tables, and how their codes are packed.

Blocks run over the row-major flattened tensor. A byte holds two neighbours, the even one in the
high nibble; an odd tail is padded with the code of zero.
"""

import functools
import itertools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from nybble.formats.untrusted import brief

QUANT_TYPES = ("fp4", "nf4")
DEFAULT_BLOCKSIZE = 64
NESTED_BLOCKSIZE = 256
STORAGE_DTYPES = (torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32)


def _float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


_FP4_MAGNITUDES = [_float32(value / 12) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]

# fmt: off
TABLES: dict[str, tuple[float, ...]] = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": (*_FP4_MAGNITUDES, *(0.0 - value for value in _FP4_MAGNITUDES)),
    "int4": tuple(step / 7 for step in (*range(7, -1, -1), *range(0, -8, -1))),
    "af4": (
        1.0, 0.72424863, 0.55496234, 0.42563882, 0.31675666, 0.21961274, 0.12934483, 0.04273164,
        0.0, -0.04934812, -0.14982478, -0.25607552, -0.3736951, -0.51243739, -0.69441008, -1.0,
    ),
}
# fmt: on


class Encoding(NamedTuple):
    """Nearest-code search: a value above exactly `rank` thresholds gets `codes[rank]`."""

    thresholds: tuple[float, ...]  # 15, ascending
    codes: tuple[int, ...]  # 16


@functools.cache
def encoding(quant_type: str) -> Encoding:
    """Return the search table of `quant_type`. Ties go to the lower value."""
    table = TABLES[quant_type]
    values = sorted(set(table))
    thresholds = [_float32(low + high) / 2 for low, high in itertools.pairwise(values)]
    codes = [table.index(value) for value in values]
    repeated = len(table) - len(values)  # FP4 holds zero twice
    return Encoding((*thresholds, *[math.inf] * repeated), (*codes, *[codes[-1]] * repeated))


def get_4bit_type(typename: str, device: Device = None, blocksize: int = 64) -> Tensor:
    """Return the float32 [16] table of "nf4", "fp4", "int4" or "af4", indexed by code."""
    if typename not in TABLES:
        raise ValueError(f"typename must be one of {', '.join(TABLES)}, got {typename!r}")
    if typename == "af4" and blocksize != 64:
        raise ValueError(f"the af4 table is defined for blocksize 64 only, got {blocksize}")
    return torch.tensor(TABLES[typename], dtype=torch.float32, device=device)


def check_quant_type(quant_type: object) -> None:
    if quant_type not in QUANT_TYPES:
        raise ValueError(f"quant_type must be 'nf4' or 'fp4', got {brief(quant_type)}")


def check_storage_dtype(quant_storage: object) -> None:
    if quant_storage not in STORAGE_DTYPES:
        raise ValueError(f"quant_storage must be one of {STORAGE_DTYPES}, got {quant_storage!r}")


def packed_size(count: int) -> int:
    """Return the bytes that hold `count` codes."""
    return (count + 1) // 2


def as_storage(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterpret flat bytes as a column of `dtype`, padded with zeros to a whole element."""
    padding = -packed.numel() % dtype.itemsize
    if padding:
        packed = torch.cat([packed, packed.new_zeros(padding)])
    return packed.view(dtype).unsqueeze(1)


def as_bytes(stored: Tensor, count: int) -> Tensor:
    """Undo `as_storage` for a tensor of `count` codes, without copying."""
    if stored.dtype == torch.uint8:
        return stored
    packed = stored.detach().contiguous().view(-1).view(torch.uint8)
    size = packed_size(count)
    # Drop the padding only; a size that is wrong in another way is for the op to report.
    return packed[:size] if 0 < packed.numel() - size < stored.element_size() else packed
