"""The product of a sparse matrix and a dense one."""

import torch
from torch import Tensor

from nybble.formats.scales import check_sized
from nybble.ops.checks import check_float, check_matrix
from nybble.ops.op import Output, define_op


@define_op("(Tensor dense, Tensor rowptr, Tensor colidx, Tensor values) -> Tensor")
def sparse_matmul(
    dense: Tensor, rowptr: Tensor, colidx: Tensor, values: Tensor
) -> tuple[Output, ...]:
    """Return the CSR matrix times `dense`, which is float or int8, in float32.

    The caller checks that the indices are in range.
    """
    check_matrix("B", dense)
    if dense.dtype != torch.int8:
        check_float("B, unless int8,", dense.dtype)
    check_float("values", values.dtype)
    check_sized("rowptr", rowptr, torch.int32, max(rowptr.numel(), 1), "one more than the rows")
    check_sized("colidx", colidx, torch.int32, values.numel(), "one for each value")
    return (((rowptr.numel() - 1, dense.shape[1]), torch.float32),)
