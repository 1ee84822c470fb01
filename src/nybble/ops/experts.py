"""The products of a mixture of experts."""

import torch
from torch import Tensor

from nybble.formats.weight import PackedWeight
from nybble.ops.checks import check_bias, check_dtype, check_features, check_float, check_matrix
from nybble.ops.op import Output, define_op


@define_op(
    "(Tensor x, PackedWeight weight, Tensor? bias, Tensor choices, bool transpose) -> Tensor"
)
def grouped_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, choices: Tensor, transpose: bool
) -> tuple[Output, ...]:
    """Return [tokens, chosen, outputs]: `linear` of each token by each expert that it chose.

    `weight` is a stack of matrices, and `bias` has a row for each. `choices` is int64 [tokens,
    chosen]. `x` is [tokens, chosen, inputs], or [tokens, 1, inputs] if all of a token's experts
    read the same. A choice that names no expert gives zeros.
    """
    check_float("the input", x.dtype)
    if len(weight.shape) != 3 or 0 in weight.shape:
        raise ValueError(f"the weight must be a stack of matrices, got shape {tuple(weight.shape)}")
    weight.format.check(weight)
    experts, *sizes = weight.shape
    outputs, inputs = sizes if transpose else reversed(sizes)
    check_features(x, inputs)
    check_dtype("choices", choices, torch.int64)
    if choices.dim() != 2 or x.shape[:-1] not in (choices.shape, (choices.shape[0], 1)):
        raise ValueError(
            f"an input of shape {tuple(x.shape)} does not fit choices of {tuple(choices.shape)}"
        )
    if bias is not None:
        check_float("bias", bias.dtype)
        if bias.shape != (experts, outputs):
            raise ValueError(f"bias must have shape {(experts, outputs)}, got {tuple(bias.shape)}")
    return (((*choices.shape, outputs), x.dtype),)


@define_op(
    "(Tensor x, Tensor router, Tensor? bias, int chosen, bool among_chosen) -> (Tensor, Tensor)"
)
def route(
    x: Tensor, router: Tensor, bias: Tensor | None, chosen: int, among_chosen: bool
) -> tuple[Output, ...]:
    """Return the experts of a few tokens, from the highest logit down, and their shares.

    The logits are `x @ router.T + bias`, in the dtype of `x`. The shares are the softmax of all
    logits or, `among_chosen`, of those of these experts. Of equal logits, the first wins.
    """
    for name, matrix in ("the input", x), ("router", router):
        check_float(name, matrix.dtype)
        check_matrix(name, matrix)
    check_features(x, router.shape[1])
    check_bias(bias, router.shape[0])
    if not 0 < chosen <= router.shape[0]:
        raise ValueError(f"cannot choose {chosen} of {router.shape[0]} experts")
    return ((x.shape[0], chosen), torch.int64), ((x.shape[0], chosen), x.dtype)


@define_op("(Tensor results, Tensor shares) -> Tensor")
def add_experts(results: Tensor, shares: Tensor) -> tuple[Output, ...]:
    """Return the sum of each token's `results` [tokens, chosen, size], times their shares."""
    check_float("results", results.dtype)
    check_float("shares", shares.dtype)
    if results.dim() != 3 or shares.shape != results.shape[:2]:
        raise ValueError(f"shares of shape {tuple(shares.shape)} do not fit {tuple(results.shape)}")
    return (((results.shape[0], results.shape[2]), results.dtype),)
