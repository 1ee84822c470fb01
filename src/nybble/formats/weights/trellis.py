"""Weights of 2 to 6 bits, in the trellis codes of `formats/trellis.py`.

Rotating a block makes its values nearly Gaussian, and the levels are spaced for that. The scales
are the bytes of E4M3 floats [rows, blocks], each over its row's float32 divisor.
"""

import dataclasses
import math
from typing import ClassVar

import torch
from torch import Tensor

from nybble.formats import trellis
from nybble.formats.grid import Grid, Panel, as_divisor
from nybble.formats.groups import pack_bits
from nybble.formats.scales import block_count
from nybble.formats.trellis import BLOCK
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import InGroups
from nybble.ops.checks import check_matrix

# A block's highest level is the 16-norm of its values times this, by the number of bits.
_REACH = {2: 0.91, 3: 1.12, 4: 1.23, 5: 1.29, 6: 1.32}
_LARGEST_SCALE, _USUAL_SCALE = 448, 128  # errors that are fed back make values grow
_LARGEST_DIVISOR = 2.0**120
_CELLS = 4096  # of the table of nearest levels


@dataclasses.dataclass(frozen=True)
class Trellis(InGroups):
    bits: ClassVar[int]
    error: ClassVar[float]  # the mean square of the error that it leaves in Gaussian weights

    is_trellis = is_rotated = True
    is_float, zero_point, group_size = False, 0, BLOCK
    tensor_names = "codes", "scales", "divisors"

    def __init_subclass__(cls, bits: int, error: float) -> None:
        cls.bits, cls.error, cls.name = bits, error, f"trellis{bits}"
        cls.entry_prefix = f"{cls.name}_"
        cls.entry_names = cls.name, f"{cls.name}_scales", f"{cls.name}_divisors"

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "Trellis":
        if blocksize != BLOCK:
            raise ValueError(f"{cls.name} takes only a blocksize of {BLOCK}, got {blocksize}")
        return cls()

    @classmethod
    def bytes_for(cls, rows: int, columns: int) -> int:
        return rows * (block_count(columns, BLOCK) * (8 * cls.bits + 1) + 4)

    def encode(self, matrix: Tensor) -> PackedWeight:
        check_matrix(f"a {self.name} weight", matrix)
        grid = _Grid(self, matrix)
        grid.fit(matrix)
        return grid.pack(grid.round(matrix))

    def grid(self, matrix: Tensor) -> Grid:
        return _Grid(self, matrix)

    def gains_for(self, weight: PackedWeight) -> Tensor:
        """The scales of blocks are too coarse for small changes."""
        return torch.ones_like(weight.tensors[2])

    def rescaled(self, weight: PackedWeight, gains: Tensor) -> PackedWeight:
        return weight._replace(tensors=(*weight.tensors[:2], weight.tensors[2] / gains))


class Trellis2(Trellis, bits=2, error=0.090): ...


class Trellis3(Trellis, bits=3, error=0.024): ...


class Trellis4(Trellis, bits=4, error=0.0060): ...


class Trellis5(Trellis, bits=5, error=0.0015): ...


class Trellis6(Trellis, bits=6, error=0.00038): ...


WIDTHS = Trellis2, Trellis3, Trellis4, Trellis5, Trellis6


class _Grid(Grid):
    """`fit` sets the divisors. A block gets its scale as it is rounded, from its values by then."""

    def __init__(self, format: Trellis, matrix: Tensor) -> None:
        ranks = torch.arange(2 << format.bits, device=matrix.device)
        super().__init__(matrix, trellis.level_of(ranks, format.bits), BLOCK)
        self._format, self._top = (
            format,
            float(trellis.level_of(torch.tensor(0), format.bits).neg()),
        )
        # For each value of a rank's two lowest bits, the nearest level of those that have it.
        cells = ((torch.arange(_CELLS, device=self.device) + 0.5) * 2 / _CELLS - 1) * self._top
        subsets = self.levels.view(-1, 4).T
        self._nearest = subsets.gather(1, (cells[:, None] - subsets[:, None]).abs().argmin(2))

    def nearest(self, scaled: Tensor) -> Tensor:
        return torch.bucketize(scaled.contiguous(), (self.levels[1:] + self.levels[:-1]) / 2)

    def fit(self, matrix: Tensor, importance: Tensor | None = None, signed: bool = False) -> None:
        rows, blocks = len(matrix), block_count(matrix.shape[1], BLOCK)
        self.scales = matrix.new_zeros((rows, blocks), dtype=torch.float32)
        self._divisors = self.scales.new_ones(rows, 1)
        for piece in self.pieces() if blocks else ():
            peaks = _rotated(matrix[piece]).abs().amax(1, keepdim=True)
            divisors = (_USUAL_SCALE * self._top / peaks).clamp_(max=_LARGEST_DIVISOR)
            self._divisors[piece] = divisors + 0 * peaks  # what is not finite must show

    def shifted(self, values: Tensor, rows: slice) -> Tensor:
        return (_rotated(values) * self._divisors[rows]).nan_to_num_(0, 0, 0)

    def scales_of(self, rows: slice) -> Tensor:
        return self.scales[rows].repeat_interleave(BLOCK, dim=1)

    def round(self, matrix: Tensor) -> Tensor:
        ranks = matrix.new_empty((len(matrix), self.scales.shape[1] * BLOCK), dtype=torch.uint8)
        for rows in self.pieces() if ranks.numel() and not ranks.is_meta else ():
            wanted = self.shifted(matrix[rows], rows).view(-1, BLOCK).T.contiguous()
            scales = self._scales_for(wanted)
            levels = self._search(wanted / as_divisor(scales), wanted.new_ones(BLOCK), None)
            self.scales[rows] = scales.view_as(self.scales[rows])
            ranks[rows] = self.nearest(levels.T).view_as(ranks[rows])
        return ranks

    def round_panel(self, panel: Panel) -> Tensor:
        """The panel is one block, from its last column to its first."""
        weights, wanted = panel.weights.flip(0), panel.wanted.flip(0)
        feedback = panel.feedback.flip(0, 1).tril(-1)
        scales = self._scales_for(wanted)
        self.scales.index_copy_(1, panel.columns[:1] // BLOCK, scales[:, None])
        values = torch.addmm(wanted, feedback, weights) / as_divisor(scales)
        costs = (panel.costs / panel.costs.max()).flip(0)
        levels = self._search(values, costs, feedback).flip(0)
        panel.weights.addcmul_(levels, scales, value=-1)
        return self.nearest(levels)

    def _scales_for(self, blocks: Tensor) -> Tensor:
        """`blocks` are [64, count]."""
        peaks = blocks.abs().amax(0)
        powers = (blocks / as_divisor(peaks)).square_().square_().square_().square_()
        reach = peaks * powers.mean(0) ** (1 / 16) * _REACH[self._format.bits]
        return (reach / self._top).clamp_(max=_LARGEST_SCALE).to(torch.float8_e4m3fn).float()

    def _search(self, values: Tensor, costs: Tensor, feedback: Tensor | None) -> Tensor:
        """Return the levels [64, count] of the paths that cost least, by Viterbi's algorithm.

        A state is a path's last step and the one before it. With `feedback`, each level is taken
        off the later values, so each of the four surviving paths has values of its own.
        """
        count, bit = values.shape[1], torch.arange(2, device=self.device)
        # The dimensions are the next step, the last, the one before it, and the blocks.
        step, last, before = (bit.view(2, *[1] * after) for after in (3, 2, 1))
        tables = (2 * (step ^ before) + last) * _CELLS
        totals = values.new_full((2, 2, count), math.inf)
        totals[0, 0].zero_()
        paths = torch.zeros_like(totals, dtype=torch.int64)
        chosen, pending = values.new_empty(BLOCK, 2, 2, count), values[:, None, None]
        for column, cost in enumerate(costs):
            value, pending = pending[0], pending[1:]
            cells = (value * (_CELLS / 2 / self._top)).add_(_CELLS / 2).clamp_(0, _CELLS - 1)
            levels = self._nearest.take(cells.long() + tables)
            errors = value - levels
            zero, one = torch.addcmul(totals, errors * cost, errors).unbind(2)
            totals, was_one = torch.minimum(zero, one), one < zero
            paths = torch.where(was_one, paths[:, 1], paths[:, 0]) | step[..., 0] << column
            share = was_one.float()  # `lerp` is quicker than `where`
            torch.lerp(levels[:, :, 0], levels[:, :, 1], share, out=chosen[column])
            if feedback is not None:
                pending = torch.lerp(pending[:, None, :, 0], pending[:, None, :, -1], share)
                pending.addcmul_(
                    feedback[column + 1 :, column].view(-1, 1, 1, 1), chosen[column], value=-1
                )
        path = paths.view(4, -1).gather(0, totals.view(4, -1).argmin(0, keepdim=True))
        columns = torch.arange(BLOCK, device=self.device)[:, None]
        states = 2 * (path >> columns & 1) + (path << 1 >> columns & 1)
        return chosen.view(BLOCK, 4, -1).gather(1, states[:, None])[:, 0]

    def pack(self, ranks: Tensor) -> PackedWeight:
        bits = self._format.bits
        codes = ranks.new_empty(len(ranks), ranks.shape[1] // 8 * bits)
        for rows in self.pieces() if ranks.numel() else ():
            codes[rows] = pack_bits(trellis.planes_of(ranks[rows], bits).flatten(1), 1)
        tensors = codes, self.scales.to(torch.float8_e4m3fn).view(torch.uint8), self._divisors
        return PackedWeight(self._format, self.shape, self.dtype, tensors)


def _rotated(values: Tensor) -> Tensor:
    return trellis.rotate(values.float() / BLOCK)
