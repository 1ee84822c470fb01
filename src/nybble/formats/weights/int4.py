"""Unsigned 4-bit integers: value = (code - zero point) * scale, for each group along a row.

The codes are uint8 [rows, ceil(columns / 2)], with the even column in the low nibble. The scales
are float32 [rows, groups], and the zero points uint8 [rows, groups]. A row's last group may be
short. Every group's range takes in zero, so that a weight of zero stays exactly zero.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.formats.grid import Grid, as_divisor
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.scales import block_count, check_sized
from nybble.formats.untrusted import brief, stored_dtype, stored_floats, stored_shape
from nybble.formats.weight import PackedWeight, WeightFormat, count_of
from nybble.ops.checks import check_matrix

GROUP_SIZES = (32, 64, 128)
_VERSION = 1
_LARGEST_CODE = 15
# What the search multiplies each end of a group's range by.
_SHRINKS = [1 - step / 50 for step in range(16)]


@dataclasses.dataclass(frozen=True)
class Int4(WeightFormat):
    group_size: int = 64

    name = "int4"
    tensor_names = "codes", "scales", "zero_points"
    entry_names = "int4", "scales", "zero_points"

    def __post_init__(self) -> None:
        if not isinstance(self.group_size, int) or self.group_size not in GROUP_SIZES:
            raise ValueError(
                f"int4 takes a blocksize of 32, 64 or 128, got {brief(self.group_size)}"
            )

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "Int4":
        return cls(blocksize)

    def check(self, weight: PackedWeight) -> None:
        codes, scales, zero_points = weight.tensors
        rows, columns = _sizes(weight)
        groups, each = rows * block_count(columns, self.group_size), "one for each group"
        check_sized("codes", codes, torch.uint8, rows * block_count(columns, 2), "two to a byte")
        check_sized("scales", scales, torch.float32, groups, each)
        check_sized("zero_points", zero_points, torch.uint8, groups, each)

    def encode(self, matrix: Tensor) -> PackedWeight:
        check_matrix("an int4 weight", matrix)
        grid = _Grid(self, matrix)
        grid.search_among([1.0], matrix, None)
        return grid.pack(grid.round(matrix))

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        (packed, scales, zero_points), (rows, columns) = weight.tensors, _sizes(weight)
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
        codes = pad(codes, (0, -codes.shape[1] % self.group_size))
        groups = rows, block_count(columns, self.group_size)
        steps = codes.view(*groups, self.group_size).float() - zero_points.reshape(*groups, 1)
        values = steps.mul_(scales.detach().reshape(*groups, 1)).flatten(1)[:, :columns]
        return values.to(dtype).contiguous().view(weight.shape)

    def grid(self, matrix: Tensor) -> Grid:
        return _Grid(self, matrix)

    def entries(self, weight: PackedWeight) -> dict[str, Tensor]:
        settings = {
            "version": _VERSION,
            "group_size": self.group_size,
            "shape": list(weight.shape),
            "dtype": str(weight.dtype).removeprefix("torch."),
        }
        tensors = pack_dict_to_tensor(settings), *weight.tensors[1:]
        return dict(zip(self.entry_names, tensors, strict=True))

    def read(
        self, codes: Tensor, entries: Mapping[str, Any], shape: Sequence[int] | None, device: Any
    ) -> PackedWeight:
        if missing := [name for name in self.entry_names if name not in entries]:
            raise ValueError(f"the checkpoint lacks {missing[0]!r}, which an int4 weight needs")
        settings: Any = unpack_tensor_to_dict(entries["int4"])
        if (version := settings.get("version")) != _VERSION:
            raise ValueError(f"this nybble reads int4 of version {_VERSION}, not {brief(version)}")
        format, dtype = Int4(settings.get("group_size")), stored_dtype(settings.get("dtype"))
        tensors = [stored_floats(name, entries[name], device) for name in self.entry_names[1:]]
        weight = PackedWeight(format, stored_shape(settings.get("shape")), dtype, (codes, *tensors))
        format.check(weight)
        groups = len(codes), block_count(_sizes(weight)[1], format.group_size)
        return weight._replace(tensors=(codes, *(tensor.view(groups) for tensor in tensors)))


def _sizes(weight: PackedWeight) -> tuple[int, int]:
    """Return the rows and columns of the matrix that was quantized, whatever it stands for."""
    check_matrix("codes", weight.codes)
    rows, count = weight.codes.shape[0], count_of(weight.shape)
    if count % rows if rows else count:
        raise ValueError(f"codes of {rows} rows cannot hold shape {tuple(weight.shape)}")
    return rows, count // rows if rows else weight.shape[-1] if weight.shape else 0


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
            full = high / _LARGEST_CODE - low / _LARGEST_CODE  # the difference could overflow
            zeros = (-low / as_divisor(full)).round_().clamp_(0, _LARGEST_CODE)[..., None]
            steps, errors = groups / as_divisor(full)[..., None], []
            for shrink in shrinks:
                rounded = (steps / shrink).round_().clamp_(-zeros, _LARGEST_CODE - zeros)
                errors.append(((steps - rounded * shrink).square_() * weights).sum(-1))
            self.scales[rows] = full * full.new_tensor(shrinks)[torch.stack(errors).argmin(0)]
            self._zero_points[rows] = zeros[..., 0]

    def as_blocks(self, rows: Tensor) -> Tensor:
        return pad(rows, (0, -rows.shape[1] % self.blocksize)).unflatten(1, (-1, self.blocksize))

    def scales_of(self, rows: slice) -> Tensor:
        return self._for_each_weight(self.scales[rows])

    def shifted(self, values: Tensor, rows: slice) -> Tensor:
        return values + self._for_each_weight(self._zero_points[rows] * self.scales[rows])

    def _for_each_weight(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.blocksize, dim=1)[:, : self.shape[1]]

    def pack(self, ranks: Tensor) -> PackedWeight:
        codes = pad(ranks, (0, ranks.shape[1] % 2))
        tensors = codes[:, 0::2] | codes[:, 1::2] << 4, self.scales, self._zero_points.byte()
        return PackedWeight(self._format, self.shape, self.dtype, tensors)
