"""Sparse matrices with int32 indices and floating-point values."""

import dataclasses

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.scales import FLOAT_DTYPES, check_sized


def _check(matrix: "COOSparseTensor | CSRSparseTensor | CSCSparseTensor", **sizes: int) -> None:
    values = matrix.values
    if min(matrix.rows, matrix.cols) < 0:
        raise ValueError(f"rows and cols must not be negative, got {matrix.rows}, {matrix.cols}")
    if values.dtype not in FLOAT_DTYPES:
        raise DtypeError(f"values must be float32, float16 or bfloat16, got {values.dtype}")
    check_sized("values", values, values.dtype, matrix.nnz, "nnz")
    for name, size in sizes.items():
        indices = getattr(matrix, name)
        purpose = "nnz" if name.endswith("idx") else "one more than it has lines"
        check_sized(name, indices, torch.int32, size, purpose)
        if indices.device != values.device:
            raise ValueError(f"{name} is on {indices.device}, but values is on {values.device}")


@dataclasses.dataclass(eq=False)
class COOSparseTensor:
    """Entry `i` of `nnz` is `values[i]` at `rowidx[i]`, `colidx[i]`. Repeated places add up.

    The indices are int32 [nnz], and `values` float32, float16 or bfloat16 [nnz].
    """

    rows: int
    cols: int
    nnz: int
    rowidx: Tensor
    colidx: Tensor
    values: Tensor

    def __post_init__(self) -> None:
        _check(self, rowidx=self.nnz, colidx=self.nnz)


@dataclasses.dataclass(eq=False)
class CSRSparseTensor:
    """Row `r` has the entries from `rowptr[r]` up to `rowptr[r + 1]`.

    `rowptr` is int32 [rows + 1], `colidx` int32 [nnz], and `values` float32, float16 or bfloat16
    [nnz].
    """

    rows: int
    cols: int
    nnz: int
    rowptr: Tensor
    colidx: Tensor
    values: Tensor

    def __post_init__(self) -> None:
        _check(self, rowptr=self.rows + 1, colidx=self.nnz)


@dataclasses.dataclass(eq=False)
class CSCSparseTensor:
    """Column `c` has the entries from `colptr[c]` up to `colptr[c + 1]`.

    `colptr` is int32 [cols + 1], `rowidx` int32 [nnz], and `values` float32, float16 or bfloat16
    [nnz].
    """

    rows: int
    cols: int
    nnz: int
    colptr: Tensor
    rowidx: Tensor
    values: Tensor

    def __post_init__(self) -> None:
        _check(self, colptr=self.cols + 1, rowidx=self.nnz)
