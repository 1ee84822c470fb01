"""The values that a quantized weight can take: a format's levels times its blocks' scales."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nybble.formats.four_bit import NESTED_BLOCKSIZE, as_storage, encoding
from nybble.formats.quant_state import QuantState
from nybble.functional.blockwise import nest_scales
from nybble.functional.tables import shared_table, table_on
from nybble.models.quantize.recipe import Recipe
from nybble.nn.int8params import Int8Params
from nybble.nn.params4bit import Params4bit

_PIECE = 1 << 20  # weights that are worked on at a time, which bounds the temporaries


class Grid:
    """For one [rows, columns] matrix. A weight's rank is the index of its level, ascending.

    `set_scales` comes first; `scales` then holds them as they will be stored.
    """

    blocksize: int
    levels: Tensor
    scales: Tensor

    def __init__(self, quant: str, matrix: Tensor) -> None:
        self.quant, self.shape, self.device = quant, matrix.shape, matrix.device

    def nearest(self, scaled: Tensor) -> Tensor:
        """Return the int64 ranks of the levels nearest to `scaled`."""
        raise NotImplementedError

    def set_scales(self, scales: Tensor) -> None:
        self.scales = scales

    def parameter(self, ranks: Tensor, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
        """Return the weight of the uint8 `ranks`, which decodes to `shape` and `dtype`."""
        raise NotImplementedError

    def pieces(self) -> Iterator[slice]:
        """Yield runs of rows that begin with a block."""
        rows, columns = self.shape
        unit = self.blocksize // math.gcd(self.blocksize, columns)
        step = unit * max(1, _PIECE // (unit * columns))
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def as_blocks(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1)
        if padding := -len(flat) % self.blocksize:
            flat = nn.functional.pad(flat, (0, padding))
        return flat.view(-1, self.blocksize)

    def scales_of(self, rows: slice) -> Tensor:
        """Return the scale of each weight in one of the `pieces`."""
        start, stop = rows.start * self.shape[1], rows.stop * self.shape[1]
        scales = self.scales[start // self.blocksize : -(-stop // self.blocksize)]
        each = scales[:, None].expand(-1, self.blocksize).reshape(-1)
        return each[: stop - start].view(-1, self.shape[1])

    def round(self, matrix: Tensor) -> Tensor:
        """Return the uint8 rank nearest to each weight."""
        ranks = torch.empty(self.shape, dtype=torch.uint8, device=self.device)
        for rows in self.pieces():
            ranks[rows] = self.nearest(matrix[rows] / as_divisor(self.scales_of(rows)))
        return ranks


def as_divisor(scales: Tensor) -> Tensor:
    """A scale of zero divides as infinity, which gives its weights the level zero."""
    return scales.masked_fill(scales == 0, math.inf)


class Grid4bit(Grid):
    def __init__(self, quant: str, matrix: Tensor, recipe: Recipe) -> None:
        super().__init__(quant, matrix)
        self.blocksize, self._recipe = recipe.blocksize, recipe
        thresholds, codes = encoding(quant)
        self._thresholds = torch.tensor(thresholds, dtype=torch.float32, device=self.device)
        self._codes = torch.tensor(codes, dtype=torch.uint8, device=self.device)
        self.levels = shared_table(quant, matrix)[self._codes.int()]

    def nearest(self, scaled: Tensor) -> Tensor:
        return torch.bucketize(scaled.contiguous(), self._thresholds)

    def set_scales(self, scales: Tensor) -> None:
        table = table_on(self.quant, scales)
        self._state = QuantState(scales, self.shape, table, self.blocksize, self.quant)
        self.scales = scales
        if not self._recipe.compress_statistics:
            return
        self._state = nest_scales(self._state, NESTED_BLOCKSIZE)
        blocks = torch.arange(len(scales), device=self.device)
        self.scales = self._state.scales().decode(blocks)
        # A scale far below its neighbours can round to zero or less. The nested codes ascend.
        while (too_low := (self.scales <= 0) & (scales >= 0) & (self._state.absmax < 255)).any():
            self._state.absmax += too_low
            self.scales = self._state.scales().decode(blocks)

    def parameter(self, ranks: Tensor, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
        flat = ranks.reshape(-1)
        if len(flat) % 2:
            flat = torch.cat([flat, self.nearest(self.levels.new_zeros(1)).to(torch.uint8)])
        byte_of_pair = (self._codes[:, None] * 16 + self._codes).view(-1)
        packed = flat.new_empty(len(flat) // 2)
        for pairs, out in zip(flat.view(-1, 2).split(_PIECE), packed.split(_PIECE), strict=True):
            torch.index_select(byte_of_pair, 0, (pairs[:, 0] * 16 + pairs[:, 1]).int(), out=out)
        self._state.shape, self._state.dtype = shape, dtype
        return Params4bit.from_state(as_storage(packed, self._recipe.quant_storage), self._state)


class Grid8bit(Grid):
    """Each row is one block."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__("int8", matrix)
        self.blocksize = matrix.shape[1]
        self.levels = torch.arange(-127, 128, dtype=torch.float32, device=self.device) / 127

    def nearest(self, scaled: Tensor) -> Tensor:
        return (scaled * 127).round_().clamp_(-127, 127).add_(127).long()

    def parameter(self, ranks: Tensor, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
        codes = (ranks - 127).view(torch.int8)  # wraps around
        return Int8Params(codes.reshape(shape), SCB=self.scales)


def grid_for(quant: str, matrix: Tensor, recipe: Recipe) -> Grid:
    return Grid8bit(matrix) if quant == "int8" else Grid4bit(quant, matrix, recipe)
