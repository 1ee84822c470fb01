"""Moving a matrix into and out of the layouts of `nybble.formats.layouts`."""

import torch
from torch import Tensor

from nybble.formats.layouts import buffer_shape
from nybble.ops.checks import check_dtype, check_matrix
from nybble.ops.op import Output, define_op


def _check_buffer(buffer: Tensor, order: str, rows: int, columns: int) -> None:
    shape = buffer_shape(rows, columns, order)
    if min(rows, columns) < 0 or buffer.numel() != shape[0] * shape[1]:
        raise ValueError(
            f"a {rows} x {columns} matrix in {order} order takes a buffer of shape {shape}, "
            f"got {tuple(buffer.shape)}"
        )


@define_op("(Tensor matrix, str order) -> Tensor")
def to_layout(matrix: Tensor, order: str) -> tuple[Output, ...]:
    """Return the buffer that holds `matrix`, of any dtype, in `order`."""
    check_matrix("the tensor", matrix)
    return ((buffer_shape(matrix.shape[0], matrix.shape[1], order), matrix.dtype),)


@define_op("(Tensor buffer, str order, SymInt rows, SymInt columns) -> Tensor")
def from_layout(buffer: Tensor, order: str, rows: int, columns: int) -> tuple[Output, ...]:
    """Return the row-major matrix that `buffer` holds in `order`."""
    _check_buffer(buffer, order, rows, columns)
    return (((rows, columns), buffer.dtype),)


@define_op("(Tensor buffer, str order, SymInt rows, SymInt columns, Tensor indices) -> Tensor")
def columns_from_layout(
    buffer: Tensor, order: str, rows: int, columns: int, indices: Tensor
) -> tuple[Output, ...]:
    """Return the columns `indices` of that matrix. The caller checks that they are in range."""
    _check_buffer(buffer, order, rows, columns)
    check_dtype("idx", indices, torch.int64)
    return (((rows, indices.numel()), buffer.dtype),)
