"""Products with several weights that read the same input, as if they were one taller matrix."""

from collections.abc import Sequence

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
