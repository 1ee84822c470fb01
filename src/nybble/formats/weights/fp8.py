"""Floats of 8 bits (E4M3): value = float * the scale of its row.

The codes are the floats' bytes, as uint8 [rows, columns], so that no cast of a layer changes them.
"""

import dataclasses

import torch
from torch import Tensor

from nybble.formats.grid import Grid
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import InGroups, rounded_up
from nybble.ops.checks import check_matrix

_LARGEST, _LARGEST_CODE, _SIGN = 448, 126, 128


@dataclasses.dataclass(frozen=True)
class FP8(InGroups):
    name = "fp8"
    bits, is_float, group_size, zero_point = 8, True, 0, 0
    tensor_names = "codes", "scales"
    entry_prefix = "fp8_"
    entry_names = "fp8", "fp8_scales"

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "FP8":
        return cls()

    def encode(self, matrix: Tensor) -> PackedWeight:
        check_matrix("an fp8 weight", matrix)
        grid = _Grid(self, matrix)
        if not matrix.numel():
            scales = matrix.new_zeros(len(matrix), min(matrix.shape[1], 1)).float()
            return PackedWeight(self, matrix.shape, matrix.dtype, (matrix.byte(), scales))
        least, most = matrix.aminmax(dim=1, keepdim=True)
        grid.set_range(torch.maximum(-least, most).float())
        return grid.pack(grid.round(matrix))

    def grid(self, matrix: Tensor) -> Grid:
        return _Grid(self, matrix)


class _Grid(Grid):
    """Each row is one block. The levels are the floats over their largest."""

    search = 60, 1, 4096  # the levels repeat with each doubling of the scale

    def __init__(self, format: FP8, matrix: Tensor) -> None:
        ranks = torch.arange(2 * _LARGEST_CODE + 1, dtype=torch.uint8, device=matrix.device)
        levels = _codes_of(ranks).view(torch.float8_e4m3fn).float() / _LARGEST
        super().__init__(matrix, levels, max(matrix.shape[1], 1))
        self._format = format

    def nearest(self, scaled: Tensor) -> Tensor:
        floats = (scaled * _LARGEST).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
        codes = floats.view(torch.uint8).long()
        return torch.where(codes < _SIGN, codes, _SIGN - codes).add_(_LARGEST_CODE)

    def fit(self, matrix: Tensor, importance: Tensor | None = None, signed: bool = False) -> None:
        super().fit(matrix, importance)
        self.set_range(self.scales[:, None])

    def set_range(self, largest: Tensor) -> None:
        self._stored = rounded_up(largest / _LARGEST, self.dtype)
        self.scales = (self._stored[:, 0] * _LARGEST).clamp_(max=torch.finfo(torch.float32).max)

    def pack(self, ranks: Tensor) -> PackedWeight:
        tensors = _codes_of(ranks), self._stored
        return PackedWeight(self._format, self.shape, self.dtype, tensors)


def _codes_of(ranks: Tensor) -> Tensor:
    return torch.where(ranks < _LARGEST_CODE, _SIGN + _LARGEST_CODE - ranks, ranks - _LARGEST_CODE)
