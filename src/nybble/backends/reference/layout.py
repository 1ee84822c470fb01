"""Matrix layouts. Each is a view of the padded matrix with its axes in another order."""

import torch
from torch import Tensor

from nybble.formats.layouts import STRIP, TILINGS, buffer_shape


def _digits(order: str, rows: int, columns: int) -> tuple[list[int], list[int]]:
    """Return the shape that splits a padded matrix into digits, and their stored order."""
    if order not in TILINGS:
        return [rows, columns], [0, 1] if order == "row" else [1, 0]
    tile_rows, row_digits, column_digits, stored = TILINGS[order]
    strip_axis = 1 + len(row_digits)
    shape = [rows // tile_rows, *row_digits, columns // STRIP, *column_digits]
    inner = [axis for axis in range(1, len(shape)) if axis != strip_axis]
    return shape, [strip_axis, 0, *(inner[digit] for digit in stored)]


def to_layout(matrix: Tensor, order: str, out: Tensor) -> None:
    rows, columns = out.shape
    padding = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    padded = torch.nn.functional.pad(matrix, padding) if any(padding) else matrix
    shape, axes = _digits(order, rows, columns)
    stored = padded.detach().view(shape).permute(axes)
    out.view(stored.shape).copy_(stored)


def _unpacked(buffer: Tensor, order: str, rows: int, columns: int) -> Tensor:
    padded = buffer_shape(rows, columns, order)
    shape, axes = _digits(order, *padded)
    stored = buffer.detach().view([shape[axis] for axis in axes])
    return stored.permute([axes.index(axis) for axis in range(len(axes))]).reshape(padded)[:rows]


def from_layout(buffer: Tensor, order: str, rows: int, columns: int, out: Tensor) -> None:
    out.copy_(_unpacked(buffer, order, rows, columns)[:, :columns])


def columns_from_layout(
    buffer: Tensor, order: str, rows: int, columns: int, indices: Tensor, out: Tensor
) -> None:
    torch.index_select(_unpacked(buffer, order, rows, columns), 1, indices.view(-1), out=out)


SHARED_KERNELS = (to_layout, from_layout, columns_from_layout)
