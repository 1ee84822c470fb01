"""The two-dimensional histogram."""

import torch
from torch import Tensor

from nybble import ops
from nybble.ops.checks import check_dtype, check_indices, check_matrix, check_same_device


def histogram_scatter_add_2d(
    histogram: Tensor, index1: Tensor, index2: Tensor, source: Tensor
) -> None:
    """Add each value of `source` to the float32 `histogram[index1, index2]`, in place.

    On a GPU the order of the additions, and so the rounding, may differ from run to run.
    """
    check_matrix("histogram", histogram)
    check_dtype("histogram", histogram, torch.float32)
    check_same_device(histogram=histogram, source=source)
    check_indices("index1", index1, histogram.shape[0])
    check_indices("index2", index2, histogram.shape[1])
    histogram += ops.histogram_2d(source, index1.long(), index2.long(), *histogram.shape)
