"""Converting and multiplying sparse matrices. Checking their indices waits for the GPU."""

import torch
from torch import Tensor
from torch.types import Device

from nybble import ops
from nybble.formats.scales import check_sized
from nybble.formats.sparse import COOSparseTensor, CSCSparseTensor, CSRSparseTensor
from nybble.ops.checks import check_float, check_indices, check_matrix, check_same_device


def coo_zeros(
    rows: int, cols: int, nnz: int, device: Device, dtype: torch.dtype = torch.half
) -> COOSparseTensor:
    """Return a [rows, cols] matrix of `dtype` with room for `nnz` entries, all zero."""
    rowidx, colidx = (torch.zeros(nnz, dtype=torch.int32, device=device) for _ in range(2))
    return COOSparseTensor(
        rows, cols, nnz, rowidx, colidx, torch.zeros(nnz, dtype=dtype, device=device)
    )


def _compress(matrix: COOSparseTensor, by_row: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(matrix, COOSparseTensor):
        raise TypeError(f"cooA must be a COOSparseTensor, got {type(matrix).__name__}")
    matrix.__post_init__()  # its fields may have been assigned since
    check_indices("rowidx", matrix.rowidx, matrix.rows)
    check_indices("colidx", matrix.colidx, matrix.cols)
    major, minor = (matrix.rowidx, matrix.colidx) if by_row else (matrix.colidx, matrix.rowidx)
    lines, order = major.flatten().sort(stable=True)
    starts = torch.arange((matrix.rows if by_row else matrix.cols) + 1, device=lines.device).int()
    pointers = torch.searchsorted(lines, starts, out_int32=True)
    return pointers, minor.flatten()[order], matrix.values.flatten()[order]


def coo2csr(cooA: COOSparseTensor) -> CSRSparseTensor:
    """Group the entries, which may be in any order, by row. Shape and dtype are kept."""
    parts = _compress(cooA, by_row=True)
    return CSRSparseTensor(cooA.rows, cooA.cols, cooA.nnz, *parts)


def coo2csc(cooA: COOSparseTensor) -> CSCSparseTensor:
    """Group the entries, which may be in any order, by column. Shape and dtype are kept."""
    parts = _compress(cooA, by_row=False)
    return CSCSparseTensor(cooA.rows, cooA.cols, cooA.nnz, *parts)


def _product(matrix: COOSparseTensor, B: Tensor, out: Tensor | None) -> Tensor:
    parts = _compress(matrix, by_row=True)
    check_matrix("B", B)
    if len(B) != matrix.cols:
        raise ValueError(
            f"cannot multiply {matrix.rows} x {matrix.cols} by B of shape {tuple(B.shape)}"
        )
    if out is not None:
        check_float("out", out.dtype)
        check_same_device(B=B, out=out)
        if out.shape != (matrix.rows, B.shape[1]):
            raise ValueError(
                f"out must have shape {(matrix.rows, B.shape[1])}, got {tuple(out.shape)}"
            )
    return ops.sparse_matmul(B, *parts)


def spmm_coo(cooA: COOSparseTensor, B: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `cooA @ B`, [rows, N] in the dtype of the float `B` [cols, N]. Sums are float32."""
    check_float("B", B.dtype)
    product = _product(cooA, B, out)
    return product.to(B.dtype) if out is None else out.copy_(product)


def spmm_coo_very_sparse(
    cooA: COOSparseTensor, B: Tensor, dequant_stats: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Add `cooA @ B` to `out`, by default zeros of the values' dtype, and return it.

    `B` [cols, N] is float or int8, and `out` [rows, N]. With int8 and `dequant_stats` [N], column
    `c` is scaled by `stats[c] / 127`.
    """
    product = _product(cooA, B, out)
    if dequant_stats is not None and B.dtype == torch.int8:
        stats = dequant_stats.float()
        check_sized("dequant_stats", stats, torch.float32, B.shape[1], "one for each column of B")
        check_same_device(B=B, dequant_stats=stats)
        product *= stats.reshape(1, -1) / 127
    return product.to(cooA.values.dtype) if out is None else out.copy_(product + out)
