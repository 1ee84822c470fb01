"""The product of a sparse matrix and a dense one."""

import torch
from torch import Tensor

from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.library import LibraryFor


def sparse_matmul(
    library_for: LibraryFor,
    dense: Tensor,
    rowptr: Tensor,
    colidx: Tensor,
    values: Tensor,
    out: Tensor,
) -> None:
    library_for(dense).call(
        "sparse_matmul",
        *(dense.data_ptr(), dense.dtype == torch.int8, DTYPES.get(dense.dtype, 0)),
        *(rowptr.data_ptr(), colidx.data_ptr(), values.data_ptr(), DTYPES[values.dtype]),
        *(*out.shape, out.data_ptr()),
    )


BINDINGS = (sparse_matmul,)
