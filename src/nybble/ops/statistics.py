"""Statistics of whole tensors."""

import torch
from torch import Tensor

from nybble.formats.codebooks import CODE_SIZE
from nybble.formats.scales import check_sized
from nybble.ops.checks import check_float
from nybble.ops.op import Output, define_op


@define_op("(Tensor values, float offset) -> Tensor")
def estimate_quantiles(values: Tensor, offset: float) -> tuple[Output, ...]:
    """Return 256 evenly spaced quantiles from `offset` to `1 - offset`, float32.

    They are averaged over chunks of 4096 values. A partial chunk counts only if it is the only one.
    """
    check_float("the tensor", values.dtype)
    if values.numel() == 0:
        raise ValueError("an empty tensor has no quantiles")
    if not 0 <= offset <= 0.5:
        raise ValueError(f"offset must be from 0 to 0.5, got {offset}")
    return (((CODE_SIZE,), torch.float32),)


@define_op("(Tensor source, Tensor index1, Tensor index2, SymInt rows, SymInt columns) -> Tensor")
def histogram_2d(
    source: Tensor, index1: Tensor, index2: Tensor, rows: int, columns: int
) -> tuple[Output, ...]:
    """Return float32 [rows, columns] with each value of `source` added at its two indices.

    On a GPU the order of the additions, and so the rounding, may differ from run to run. The
    caller checks that the indices are in range.
    """
    check_float("source", source.dtype)
    for name, index in (("index1", index1), ("index2", index2)):
        check_sized(name, index, torch.int64, source.numel(), "one for each value of source")
    return (((rows, columns), torch.float32),)
