"""Unsigned 4-bit integers: value = (code - zero point) * scale, for each group along a row.

The codes are uint8 [rows, ceil(columns / 2)], with the even column in the low nibble. The scales
are float32 [rows, groups], and the zero points uint8 [rows, groups]. A row's last group may be
short. Every group's range takes in zero, so that a weight of zero stays exactly zero.

The symmetric form stores no zero points: all are 8.
"""

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.formats.grid import Grid, as_divisor
from nybble.formats.groups import pack_bits
from nybble.formats.scales import block_count
from nybble.formats.untrusted import brief
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import InGroups, rounded_up
from nybble.ops.checks import check_matrix

GROUP_SIZES = (32, 64, 128)
_LARGEST_CODE = 15
# What the search multiplies each end of a group's range by.
_SHRINKS = [1 - step / 50 for step in range(16)]


@dataclasses.dataclass(frozen=True)
class Int4(InGroups):
    group_size: int = 64

    name = "int4"
    bits, is_float, zero_point = 4, False, 0
    tensor_names: ClassVar[tuple[str, ...]] = "codes", "scales", "zero_points"
    entry_prefix = ""
    entry_names: ClassVar[tuple[str, ...]] = "int4", "scales", "zero_points"

    def __post_init__(self) -> None:
        if not isinstance(self.group_size, int) or self.group_size not in GROUP_SIZES:
            raise ValueError(
                f"{self.name} takes a blocksize of 32, 64 or 128, got {brief(self.group_size)}"
            )

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "Int4":
        return cls(blocksize)

    def encode(self, matrix: Tensor) -> PackedWeight:
        check_matrix("an int4 weight", matrix)
        grid = _Grid(self, matrix)
        grid.search_among([1.0], matrix, None)
        return grid.pack(grid.round(matrix))

    def grid(self, matrix: Tensor) -> Grid:
        return _Grid(self, matrix)


@dataclasses.dataclass(frozen=True)
class SymmetricInt4(Int4):
    """It has more error, but some readers of compressed-tensors take no zero points."""

    name, zero_point = "int4_symmetric", 8
    tensor_names = "codes", "scales"
    entry_prefix = "int4_symmetric_"
    entry_names = "int4_symmetric", "int4_symmetric_scales"


class _Grid(Grid):
    """The levels are 0 to 15, and each group is shifted by its zero point."""

    def __init__(self, format: Int4, matrix: Tensor) -> None:
        levels = torch.arange(_LARGEST_CODE + 1, dtype=torch.float32, device=matrix.device)
        super().__init__(matrix, levels, format.group_size)
        self._format = format

    def nearest(self, scaled: Tensor) -> Tensor:
        return scaled.round().clamp_(0, _LARGEST_CODE).long()

    def fit(self, matrix: Tensor, importance: Tensor | None = None, signed: bool = False) -> None:
        self.search_among(_SHRINKS, matrix, importance)

    def search_among(self, shrinks: list[float], matrix: Tensor, importance: Tensor | None) -> None:
        """Give each group the share of its range that leaves the least weighted error."""
        sizes = len(matrix), block_count(matrix.shape[1], self.blocksize)
        self.scales = matrix.new_empty(sizes, dtype=torch.float32)
        self._zero_points = torch.empty_like(self.scales)
        weights = 1.0 if importance is None else self.as_blocks(importance[None])
        for rows in self.pieces():
            groups = self.as_blocks(matrix[rows].float())
            low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
            full, zeros = self._covering(low, high)
            steps, errors = groups / as_divisor(full)[..., None], []
            for shrink in shrinks:
                rounded = (steps / shrink).round_().clamp_(-zeros, _LARGEST_CODE - zeros)
                errors.append(((steps - rounded * shrink).square_() * weights).sum(-1))
            best = full * full.new_tensor(shrinks)[torch.stack(errors).argmin(0)]
            self.scales[rows] = rounded_up(best, self.dtype)
            self._zero_points[rows] = zeros[..., 0]

    def _covering(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and the zero points whose levels reach both ends of each group."""
        if zero := self._format.zero_point:
            full = torch.maximum(high / (_LARGEST_CODE - zero), low.abs() / zero)
            return full, torch.full_like(full, zero)[..., None]
        full = high / _LARGEST_CODE - low / _LARGEST_CODE  # the difference could overflow
        return full, (-low / as_divisor(full)).round_().clamp_(0, _LARGEST_CODE)[..., None]

    def as_blocks(self, rows: Tensor) -> Tensor:
        return pad(rows, (0, -rows.shape[1] % self.blocksize)).unflatten(1, (-1, self.blocksize))

    def scales_of(self, rows: slice) -> Tensor:
        return self._for_each_weight(self.scales[rows])

    def shifted(self, values: Tensor, rows: slice) -> Tensor:
        return values + self._for_each_weight(self._zero_points[rows] * self.scales[rows])

    def _for_each_weight(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.blocksize, dim=1)[:, : self.shape[1]]

    def pack(self, ranks: Tensor) -> PackedWeight:
        tensors = pack_bits(ranks, 4), self.scales, self._zero_points.byte()
        stored = tensors[: len(self._format.tensor_names)]
        return PackedWeight(self._format, self.shape, self.dtype, stored)
