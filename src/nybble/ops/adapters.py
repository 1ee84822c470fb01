"""The LoRA adapters of layers that share an input, and whose outputs lie side by side.

An adapter has its A in `downs` [rank, inputs] and its B in `ups` [its outputs, rank]. It adds
`scale * ((x * mask) @ A.T) @ B.T` to the outputs from its start on. A mask may be None. The inputs
of all the Bs are called `low`, and lie side by side too. Products are in the dtype of `x`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.ops.checks import check_float, check_matrix
from nybble.ops.decoder import check_like
from nybble.ops.op import Output, define_op

_ADAPTERS = "Tensor[] downs, Tensor[] ups, Tensor?[] masks, int[] starts, float[] scales"


def _checked_rank(rows: int, inputs: int | None, outputs: int | None, *adapters: Sequence) -> int:
    """Return the sum of the ranks. A size of None is not known."""
    if not adapters[0] or len(set(map(len, adapters))) != 1:
        raise ValueError("there must be at least one adapter, and an entry for each in every list")
    for down, up, mask, start, _ in zip(*adapters, strict=True):
        for name, matrix in ("an adapter's A", down), ("an adapter's B", up):
            check_float(name, matrix.dtype)
            check_matrix(name, matrix)
        inputs = down.shape[1] if inputs is None else inputs
        check_like("an adapter's A", down, (up.shape[1], inputs), down.dtype)
        check_like("a mask", mask, (rows, inputs), torch.bool)
        if start < 0 or (outputs is not None and start + len(up) > outputs):
            raise ValueError(f"an adapter does not lie within the {outputs} outputs")
    return sum(len(down) for down in adapters[0])


def _check_rows(x: Tensor, **others: Tensor | None) -> None:
    check_float("the input", x.dtype)
    check_matrix("the input", x)
    for name, other in others.items():
        if other is not None:
            check_matrix(name, other)
            check_like(name, other, (len(x), other.shape[1]), x.dtype)


@define_op(f"(Tensor x, Tensor(a!)? out, {_ADAPTERS}, bool backward) -> Tensor")
def add_adapters(
    x: Tensor,
    out: Tensor | None,
    downs: tuple[Tensor, ...],
    ups: tuple[Tensor, ...],
    masks: tuple[Tensor | None, ...],
    starts: tuple[int, ...],
    scales: tuple[float, ...],
    backward: bool,
) -> tuple[Output, ...]:
    """Add what the adapters make of `x` to `out`, and return `low`.

    Going `backward`, `x` is the outputs' gradient, `out` the input's, and the result that of `low`.
    """
    _check_rows(x, out=out)
    sizes = x.shape[1], None if out is None else out.shape[1]
    inputs, outputs = sizes[::-1] if backward else sizes
    rank = _checked_rank(len(x), inputs, outputs, downs, ups, masks, starts, scales)
    return (((len(x), rank), x.dtype),)


@define_op(f"(Tensor x, Tensor low, Tensor grad, Tensor grad_low, {_ADAPTERS}) -> Tensor[]")
def adapter_gradients(
    x: Tensor,
    low: Tensor,
    grad: Tensor,
    grad_low: Tensor,
    downs: tuple[Tensor, ...],
    ups: tuple[Tensor, ...],
    masks: tuple[Tensor | None, ...],
    starts: tuple[int, ...],
    scales: tuple[float, ...],
) -> tuple[Output, ...]:
    """Return the gradient of each A, and then that of each B. Only their shapes are read."""
    _check_rows(x, grad=grad)
    rank = _checked_rank(len(x), x.shape[1], grad.shape[1], downs, ups, masks, starts, scales)
    for name, matrix in ("low", low), ("grad_low", grad_low):
        check_like(name, matrix, (len(x), rank), x.dtype)
    return tuple((matrix.shape, matrix.dtype) for matrix in (*downs, *ups))
