"""Codes with a scale for each group along a row: what most formats outside bitsandbytes are.

    value = (level of the code - zero point) * scale + offset

Each tensor has a row for each row of the weight, so rows can be picked, joined and stacked without
decoding. Kernels read this description, and serve every format that gives one.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.errors import DtypeError
from nybble.formats import trellis
from nybble.formats.scales import FLOAT_DTYPES, block_count, check_sized
from nybble.formats.weight import PackedWeight, count_of

OUTER_SIZE = 256  # columns that share an outer scale
# int8 holds a whole number, and uint8 the power of two 2 ** (byte - 127).
SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e4m3fn, torch.int8, torch.uint8)
# The tensors that a weight may have beside codes and scales.
OPTIONAL = (
    *("high_bits", "zero_points", "offsets"),
    *("outer_scales", "outer_offsets", "divisors", "order"),
)
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclasses.dataclass(frozen=True)
class Groups:
    """The tensors of a weight by name, or in a planner their operands. Most may be None."""

    rows: int
    columns: int
    bits: int
    is_float: bool  # the levels are E2M1 or E4M3 floats, and not the codes as unsigned integers
    group_size: int  # a row's last group may be short
    zero_point: int  # of all groups, if there are no `zero_points`
    codes: Any  # a byte for each, or the low four bits, with the even column in the low nibble
    scales: Any
    high_bits: Any = None  # the rest of 5 or 6 bits, from the low end of each byte
    zero_points: Any = None
    offsets: Any = None
    outer_scales: Any = None  # multiply the scales
    outer_offsets: Any = None  # multiply the offsets
    divisors: Any = None  # one for each row, which divides its scales
    order: Any = None  # for each matrix of a stack, the weight's column that each stored one is
    is_trellis: bool = False  # the codes and their levels are those of `trellis.py`

    TENSORS = "codes", "scales", *OPTIONAL

    @classmethod
    def of(cls, weight: PackedWeight) -> "Groups":
        format: Any = weight.format
        rows, columns = matrix_sizes(weight)
        size = format.group_size or max(columns, 1)
        tensors = dict(zip(format.tensor_names, weight.tensors, strict=True))
        settings = format.bits, format.is_float, size, format.zero_point
        return cls(rows, columns, *settings, is_trellis=format.is_trellis, **tensors)

    @property
    def per_row(self) -> int:
        return block_count(self.columns, self.group_size)

    @property
    def scale_dtype(self) -> torch.dtype:
        """Those of trellis codes are kept as bytes, since much of PyTorch does not know E4M3."""
        return torch.float8_e4m3fn if self.is_trellis else self.scales.dtype

    def check(self) -> None:
        rows, columns, high = self.rows, self.columns, self.bits % 4
        row_bytes = columns if self.bits == 8 else block_count(columns, 2)
        if self.is_trellis:
            row_bytes, high = self.per_row * trellis.BLOCK // 8 * self.bits, 0
        check_sized("codes", self.codes, torch.uint8, rows * row_bytes, f"of {self.bits} bits")
        if high and columns % 32:
            raise ValueError(f"rows of {self.bits} bits must be a multiple of 32, got {columns}")
        if self.outer_scales is not None and (columns % OUTER_SIZE or OUTER_SIZE % self.group_size):
            raise ValueError(f"no outer scales fit groups of {self.group_size} in {columns}")
        groups, outer, each = self.per_row, columns // OUTER_SIZE, "one for each group"
        for name, dtypes, count, purpose in (
            ("scales", (torch.uint8,) if self.is_trellis else SCALE_DTYPES, groups, each),
            ("high_bits", (torch.uint8,), columns * high // 8, f"{high} for each code"),
            ("zero_points", (torch.uint8,), groups, each),
            ("offsets", SCALE_DTYPES, groups, each),
            ("outer_scales", (torch.float16,), outer, f"one for {OUTER_SIZE} columns"),
            ("outer_offsets", (torch.float16,), outer, f"one for {OUTER_SIZE} columns"),
            ("divisors", (torch.float32,), 1, "one for each row"),
        ):
            if (tensor := getattr(self, name)) is not None:
                if tensor.dtype not in dtypes:
                    kinds = " or ".join(map(str, dtypes))
                    raise DtypeError(f"{name} must be {kinds}, got {tensor.dtype}")
                check_sized(name, tensor, tensor.dtype, rows * count, purpose)
        if self.order is not None:
            matrices = len(self.order) if self.order.dim() == 2 else 0
            if not matrices or rows % matrices:
                raise ValueError(f"order of shape {tuple(self.order.shape)} fits no {rows} rows")
            check_sized("order", self.order, torch.int32, matrices * columns, "one for each column")

    def decode(self) -> Tensor:
        """Return the float32 [rows, columns]. These roundings are those of every kernel."""
        levels = self._levels()
        levels = pad(levels, (0, -levels.shape[1] % self.group_size))
        values = levels.view(self.rows, self.per_row, self.group_size)
        if self.zero_points is not None:
            values -= self.zero_points.reshape(self.rows, self.per_row, 1)
        elif self.zero_point:
            values -= self.zero_point
        scales = self._factors(self.scales.view(self.scale_dtype), self.outer_scales)
        values *= scales if self.divisors is None else scales / self.divisors.reshape(-1, 1, 1)
        if self.offsets is not None:
            values += self._factors(self.offsets, self.outer_offsets)
        values = values.flatten(1)[:, : self.columns]
        if self.order is None:
            return values
        stack = values.unflatten(0, (len(self.order), -1))
        places = self.order.long()[:, None].expand_as(stack)
        return torch.zeros_like(stack).scatter_(2, places, stack).flatten(0, 1)

    def _levels(self) -> Tensor:
        if self.is_trellis:
            planes = unpack_bits(self.codes, 1).view(
                self.rows, self.bits, self.per_row * trellis.BLOCK
            )
            return trellis.rotate_back(trellis.level_of(trellis.ranks_of(planes), self.bits))
        if self.bits == 8:
            return (self.codes.view(torch.float8_e4m3fn) if self.is_float else self.codes).float()
        codes = unpack_bits(self.codes, 4)[:, : self.columns]
        if self.high_bits is not None:
            high = self.high_bits.reshape(self.rows, self.columns * (self.bits - 4) // 8)
            codes = codes | unpack_bits(high, self.bits - 4) << 4
        if self.is_float:
            return torch.tensor(E2M1, dtype=torch.float32, device=codes.device)[codes.int()]
        return codes.float()

    def _factors(self, stored: Tensor, outer: Tensor | None) -> Tensor:
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e8m0fnu)
        factors = stored.detach().float().reshape(self.rows, self.per_row)
        if outer is not None:
            outer = outer.reshape(self.rows, self.columns // OUTER_SIZE)
            factors = factors * outer.repeat_interleave(OUTER_SIZE // self.group_size, dim=1)
        return factors[..., None]


def matrix_sizes(weight: PackedWeight) -> tuple[int, int]:
    """Return the rows and columns of the matrix that was quantized, whatever it stands for."""
    if len(shape := weight.codes.shape) != 2:
        raise ValueError(f"codes must be a matrix, but have shape {tuple(shape)}")
    rows, count = shape[0], count_of(weight.shape)
    if count % rows if rows else count:
        raise ValueError(f"codes of {rows} rows cannot hold shape {tuple(weight.shape)}")
    return rows, count // rows if rows else weight.shape[-1] if weight.shape else 0


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """Spread the bytes of the last dimension into fields of 1, 2, 4 or 8 bits, lowest first."""
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def pack_bits(fields: Tensor, bits: int) -> Tensor:
    """Undo `unpack_bits`. Zeros fill the last byte."""
    count = 8 // bits
    fields = pad(fields, (0, -fields.shape[-1] % count))
    packed = fields[..., ::count].clone(memory_format=torch.contiguous_format)
    for index in range(1, count):
        packed |= fields[..., index::count] << index * bits
    return packed
