"""The product of a sparse matrix and a dense one."""

import torch
from torch import Tensor


@torch.no_grad()
def sparse_matmul(
    dense: Tensor, rowptr: Tensor, colidx: Tensor, values: Tensor, out: Tensor
) -> None:
    # A row of the result is a weighted bag of rows of `dense`. Unlike PyTorch's sparse product,
    # this sums in a fixed order on every device.
    bags = torch.nn.functional.embedding_bag(
        colidx.view(-1),
        dense.float(),
        rowptr.view(-1),
        mode="sum",
        per_sample_weights=values.view(-1).float(),
        include_last_offset=True,
    )
    out.copy_(bags)


SHARED_KERNELS = (sparse_matmul,)
