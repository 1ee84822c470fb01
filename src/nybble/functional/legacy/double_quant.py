"""LLM.int8's first form: statistics of rows and columns, and outliers as a sparse matrix."""

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.layouts import round_up
from nybble.formats.scales import check_sized
from nybble.formats.sparse import COOSparseTensor
from nybble.ops.checks import check_same_device

_TILE_ROWS, _TILE_COLUMNS = 16, 256


def _outliers(A: Tensor, threshold: float) -> Tensor:
    return A.detach().unsqueeze(0).flatten(end_dim=-2).float().abs() >= threshold


def _merged(name: str, found: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return found
    check_sized(name, given, torch.float32, found.numel(), "one for each line of A")
    check_same_device(A=found, **{name: given})
    return given.copy_(torch.maximum(given, found.view(given.shape)))


def get_colrow_absmax(
    A: Tensor,
    row_stats: Tensor | None = None,
    col_stats: Tensor | None = None,
    nnz_block_ptr: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the float32 absmax of each row and column of `A` [..., K], and counts of outliers.

    Given statistics are raised to the new ones in place. With a positive `threshold`, outliers
    count as zero, and the third result is their running count, from 0, over each row of each
    16 x 256 tile (int32); else it is None.
    """
    rows, columns = ops.int8_absmax(A, threshold)
    stats = _merged("row_stats", rows, row_stats), _merged("col_stats", columns, col_stats)
    if threshold == 0:
        return *stats, None
    height, width = round_up(len(rows), _TILE_ROWS), round_up(len(columns), _TILE_COLUMNS)
    padding = (0, width - len(columns), 0, height - len(rows))
    marks = torch.nn.functional.pad(_outliers(A, threshold), padding)
    tiles = marks.view(height // _TILE_ROWS, _TILE_ROWS, width // _TILE_COLUMNS, _TILE_COLUMNS)
    counts = tiles.sum(dim=3).transpose(1, 2).flatten()
    running = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    if nnz_block_ptr is None:
        return *stats, running
    check_sized(
        "nnz_block_ptr", nnz_block_ptr, torch.int32, len(running), "one for each tile row, and one"
    )
    return *stats, nnz_block_ptr.copy_(running.view(nnz_block_ptr.shape))


def double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, COOSparseTensor | None]:
    """Quantize `A` [..., K] to int8 by rows and by columns, against given or measured statistics.

    Outliers, of magnitude `threshold` or more, become zero in both.

    Returns:
        The codes by rows and by columns, the statistics of rows and of columns, and the outliers
        in row order, or None if there are none.
    """
    if row_stats is None or col_stats is None:
        rows, columns = ops.int8_absmax(A, threshold)
        row_stats = rows if row_stats is None else row_stats
        col_stats = columns if col_stats is None else col_stats
    codes = ops.int8_quantize_both_ways(A, row_stats, col_stats, threshold, out=(out_row, out_col))
    sparse = None
    if threshold > 0 and (marks := _outliers(A, threshold)).any():
        rowidx, colidx = marks.nonzero().int().T.contiguous()
        values = A.detach().reshape(marks.shape)[marks]
        sparse = COOSparseTensor(len(marks), marks.shape[1], len(values), rowidx, colidx, values)
    return codes[0], codes[1], row_stats, col_stats, sparse
