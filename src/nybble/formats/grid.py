"""The values that a quantized weight can take: a format's levels times its blocks' scales."""

import abc
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

PIECE = 1 << 20  # weights that are worked on at a time, which bounds the temporaries
_CANDIDATES = 64


class Panel(NamedTuple):
    """Columns that are rounded from the last to the first, each making up for those after it."""

    columns: Tensor  # their places in the matrix
    weights: Tensor  # [columns, rows], which rounding replaces with their errors
    wanted: Tensor  # the weights, plus what makes up for the errors of other panels
    feedback: Tensor  # [i, j] is how much of column j's error is added to column i, for j > i
    costs: Tensor  # of a squared error in each column


class Grid(abc.ABC):
    """For one [rows, columns] matrix. A weight's rank is the index of its level, ascending.

    `fit` comes first; `scales` then holds them as they will be stored. By default, blocks run over
    the flattened matrix.
    """

    # The first multiple of absmax that the search tries and its step, in 64ths; and the rows of its
    # table for a unit.
    search: ClassVar[tuple[float, float, int]] = 36, 1, 512
    scales: Tensor

    def __init__(self, matrix: Tensor, levels: Tensor, blocksize: int) -> None:
        self.shape, self.dtype, self.device = matrix.shape, matrix.dtype, matrix.device
        self.levels, self.blocksize = levels, blocksize

    @abc.abstractmethod
    def nearest(self, scaled: Tensor) -> Tensor:
        """Return the int64 ranks of the levels nearest to `scaled`."""

    @abc.abstractmethod
    def pack(self, ranks: Tensor) -> Any:
        """Return the `PackedWeight` of the uint8 `ranks`."""

    def fit(self, matrix: Tensor, importance: Tensor | None = None, signed: bool = False) -> None:
        """Give each block the scale s that minimizes sum(importance * (w - s * nearest(w / s))**2).

        `importance` is [columns]. With `signed`, scales may be negative.

        The candidates are fixed multiples of the block's absmax. A weight's error under each of
        them then depends only on w / absmax, so one table holds them all, and a block's errors
        are a weighted sum of its rows: one `embedding_bag` tries every candidate.
        """
        first, step, resolution = self.search
        multiples = (first + step * torch.arange(_CANDIDATES, device=self.device).float()) / 64
        if signed:
            multiples = torch.cat([multiples, -multiples])
        points = torch.arange(-resolution, resolution + 1).to(multiples)[:, None] / resolution
        table = (points - self.levels[self.nearest(points / multiples)] * multiples).square()

        found = []
        for rows in self.pieces():
            values = matrix[rows].float()
            blocks = self.as_blocks(values)
            absmax = blocks.abs().amax(1, keepdim=True)
            entries = (blocks / as_divisor(absmax)).mul_(resolution).add_(resolution + 0.5).int()
            weights = None if importance is None else self.as_blocks(importance.expand_as(values))
            errors = torch.nn.functional.embedding_bag(
                entries, table, mode="sum", per_sample_weights=weights
            )
            found.append(multiples[errors.argmin(1)] * absmax[:, 0])
        self.scales = torch.cat(found).nan_to_num()  # a multiple of the largest floats overflows

    def pieces(self) -> Iterator[slice]:
        """Yield runs of rows that begin with a block."""
        rows, columns = self.shape
        unit = self.blocksize // math.gcd(self.blocksize, columns)
        step = unit * max(1, PIECE // (unit * columns or 1))
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def as_blocks(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1)
        if padding := -len(flat) % self.blocksize:
            flat = torch.nn.functional.pad(flat, (0, padding))
        return flat.view(-1, self.blocksize)

    def scales_of(self, rows: slice) -> Tensor:
        """Return the scale of each weight in one of the `pieces`."""
        start, stop = rows.start * self.shape[1], rows.stop * self.shape[1]
        scales = self.scales[start // self.blocksize : -(-stop // self.blocksize)]
        each = scales[:, None].expand(-1, self.blocksize).reshape(-1)
        return each[: stop - start].view(-1, self.shape[1])

    def shifted(self, values: Tensor, rows: slice) -> Tensor:
        """Return what the levels times the scales stand for: `values` less any offsets, say."""
        return values

    def round(self, matrix: Tensor) -> Tensor:
        """Return the uint8 rank nearest to each weight."""
        ranks = torch.empty(self.shape, dtype=torch.uint8, device=self.device)
        for rows in self.pieces():
            values = self.shifted(matrix[rows], rows)
            ranks[rows] = self.nearest(values / as_divisor(self.scales_of(rows)))
        return ranks

    def round_panel(self, panel: Panel) -> Tensor:
        """Return the ranks [columns, rows] of `panel`."""
        errors, scales = panel.weights, self._scales_by_column[panel.columns]
        divisors, ranks = as_divisor(scales), []
        for column in reversed(range(len(errors))):
            done = slice(column + 1, None)
            value = torch.addmv(panel.wanted[column], errors[done].T, panel.feedback[column, done])
            ranks.append(self.nearest(value.div_(divisors[column])))
            errors[column].addcmul_(self.levels.take(ranks[-1]), scales[column], value=-1)
        return torch.stack(ranks[::-1])

    @functools.cached_property
    def _scales_by_column(self) -> Tensor:
        return torch.cat([self.scales_of(rows) for rows in self.pieces()]).T.contiguous()


def as_divisor(scales: Tensor) -> Tensor:
    """A scale of zero divides as infinity, which gives its weights the level zero."""
    return scales.masked_fill(scales == 0, math.inf)
