"""Products with several weights that read the same input, as if they were one taller matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.formats.weight import PackedWeight
from nybble.ops.checks import check_bias, check_features, check_float, check_matrix
from nybble.ops.decoder import check_activation, check_like
from nybble.ops.op import Output, define_op


def can_join(weights: Sequence[object]) -> bool:
    return all(type(x) is PackedWeight and x.format == weights[0].format for x in weights)  # type: ignore[attr-defined]


def joined_shape(weights: Sequence[PackedWeight]) -> tuple[int, int]:
    if not weights or not can_join(weights):
        raise ValueError("there must be at least one weight, and all must have the same format")
    for weight in weights:
        if len(weight.shape) != 2 or weight.shape[1] != weights[0].shape[1]:
            shapes = ", ".join(str(tuple(item.shape)) for item in weights)
            raise ValueError(f"the weights must be matrices with the same columns, got {shapes}")
        weight.format.check(weight)
    return sum(weight.shape[0] for weight in weights), weights[0].shape[1]


@define_op("(Tensor x, PackedWeight[] weights, bool transpose) -> Tensor")
def joined_linear(
    x: Tensor, weights: tuple[PackedWeight, ...], transpose: bool
) -> tuple[Output, ...]:
    """Like `linear`, for a matrix `x` and the weights one below the other."""
    check_float("the input", x.dtype)
    check_matrix("the input", x)
    outputs, inputs = joined_shape(weights)[:: 1 if transpose else -1]
    check_features(x, inputs)
    return (((x.shape[0], outputs), x.dtype),)


@define_op(
    "(Tensor x, PackedWeight[] weights, Tensor?[] biases, Tensor? norm, float eps, float offset, "
    "str? activation, Tensor? residual, float factor) -> Tensor"
)
def project(
    x: Tensor,
    weights: tuple[PackedWeight, ...],
    biases: tuple[Tensor | None, ...],
    norm: Tensor | None,
    eps: float,
    offset: float,
    activation: str | None,
    residual: Tensor | None,
    factor: float,
) -> tuple[Output, ...]:
    """Return `residual + factor * gated(layers(norm of x))`, without the parts that are None.

    The layers' results lie side by side. With an `activation` there are two, the gate and up.
    """
    check_float("the input", x.dtype)
    outputs, inputs = joined_shape(weights)
    check_features(x, inputs)
    for weight, bias in zip(weights, biases, strict=True):
        check_bias(bias, weight.shape[0])
    check_like("norm", norm, (inputs,), x.dtype)
    if activation is not None:
        check_activation(activation)
        if len(weights) != 2 or weights[0].shape != weights[1].shape:
            raise ValueError("an activation needs two weights of the same shape")
        outputs //= 2
    check_like("residual", residual, shape := (*x.shape[:-1], outputs), x.dtype)
    return ((shape, x.dtype),)


def _check_places(
    heights: Sequence[int], starts: Sequence[int], scales: Sequence[float], outputs: int
) -> None:
    if not heights or not len(heights) == len(starts) == len(scales):
        raise ValueError("there must be at least one adapter, and a start and a scale for each")
    if any(not 0 <= start <= outputs - rows for start, rows in zip(starts, heights, strict=True)):
        raise ValueError(f"an adapter does not lie within the {outputs} outputs")


@define_op(
    "(Tensor[] downs, Tensor[] ups, int[] starts, float[] scales, int outputs, ScalarType dtype) "
    "-> (Tensor, Tensor)"
)
def join_adapters(
    downs: tuple[Tensor, ...],
    ups: tuple[Tensor, ...],
    starts: tuple[int, ...],
    scales: tuple[float, ...],
    outputs: int,
    dtype: torch.dtype,
) -> tuple[Output, ...]:
    """Return the A and B of one LoRA adapter that does what all of these do.

    A is the `downs`, one below the other. In B each of `ups`, times its scale, has columns of its
    own and the rows from its start on. The rest is zero.
    """
    _check_places([up.shape[0] for up in ups], starts, scales, outputs)
    for down, up in zip(downs, ups, strict=True):
        for name, matrix in ("an adapter's A", down), ("an adapter's B", up):
            check_float(name, matrix.dtype)
            check_matrix(name, matrix)
        check_like("an adapter's A", down, (up.shape[1], downs[0].shape[1]), down.dtype)
    check_float("the adapters", dtype)
    rank = sum(down.shape[0] for down in downs)
    return ((rank, downs[0].shape[1]), dtype), ((outputs, rank), dtype)


@define_op(
    "(Tensor down, Tensor up, int[] ranks, int[] heights, int[] starts, float[] scales, "
    "ScalarType dtype) -> Tensor[]"
)
def split_adapters(
    down: Tensor,
    up: Tensor,
    ranks: tuple[int, ...],
    heights: tuple[int, ...],
    starts: tuple[int, ...],
    scales: tuple[float, ...],
    dtype: torch.dtype,
) -> tuple[Output, ...]:
    """The gradient of `join_adapters`: return that of each A, and then that of each B."""
    for name, matrix in ("A", down), ("B", up):
        check_float(name, matrix.dtype)
        check_matrix(name, matrix)
    _check_places(heights, starts, scales, up.shape[0])
    check_float("the adapters", dtype)
    if not sum(ranks) == down.shape[0] == up.shape[1] or min(ranks) < 0:
        raise ValueError(f"the ranks {tuple(ranks)} do not add up to those of A and B")
    shapes = *((rank, down.shape[1]) for rank in ranks), *zip(heights, ranks, strict=True)
    return tuple((shape, dtype) for shape in shapes)
