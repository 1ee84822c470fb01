"""For each block, the scale s that minimizes sum(importance * (w - s * nearest(w / s))**2).

The candidates are fixed multiples of the block's absmax. A weight's error under each of them then
depends only on w / absmax, so one table holds them all, and a block's errors are a weighted sum
of its rows: one `embedding_bag` tries every candidate.
"""

import torch
from torch import Tensor

from nybble.models.grids import Grid, as_divisor

# For each format: the first multiple and the step, in 64ths; and the table's rows for a unit.
_SEARCHES = {"nf4": (36, 1, 512), "fp4": (36, 1, 512), "int8": (56.25, 0.125, 4096)}
_CANDIDATES = 64


def search_scales(
    matrix: Tensor, grid: Grid, importance: Tensor | None = None, signed: bool = False
) -> Tensor:
    """Return float32 [blocks]. `importance` is [columns]; with `signed`, scales may be negative."""
    first, step, resolution = _SEARCHES[grid.quant]
    multiples = (first + step * torch.arange(_CANDIDATES, device=matrix.device).float()) / 64
    if signed:
        multiples = torch.cat([multiples, -multiples])
    points = torch.arange(-resolution, resolution + 1).to(multiples)[:, None] / resolution
    table = (points - grid.levels[grid.nearest(points / multiples)] * multiples).square()

    found = []
    for rows in grid.pieces():
        values = matrix[rows].float()
        blocks = grid.as_blocks(values)
        absmax = blocks.abs().amax(1, keepdim=True)
        entries = (blocks / as_divisor(absmax)).mul_(resolution).add_(resolution + 0.5).int()
        weights = None if importance is None else grid.as_blocks(importance.expand_as(values))
        errors = torch.nn.functional.embedding_bag(
            entries, table, mode="sum", per_sample_weights=weights
        )
        found.append(multiples[errors.argmin(1)] * absmax[:, 0])
    return torch.cat(found).nan_to_num()  # a multiple of the largest floats overflows
