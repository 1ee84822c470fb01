"""The differentiable grouped product with a frozen stack of experts."""

from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.weight import PackedWeight


def grouped_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, choices: Tensor, transpose: bool
) -> Tensor:
    """Like `ops.grouped_linear`. Only the packed weight and the choices are kept for backward."""
    if not torch.is_grad_enabled():
        return ops.grouped_linear(x, weight, bias, choices, transpose)
    if bias is not None and bias.requires_grad:
        known = choices.clamp(0, len(bias) - 1)
        own = torch.nn.functional.embedding(known, bias).to(x.dtype) * (known == choices)[..., None]
        return grouped_linear(x, weight, None, choices, transpose) + own
    return _Product.apply(x, weight, bias, choices, transpose)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, choices: Any, transpose: bool) -> Any:
        ctx.product = weight.format.exact(), weight.shape, transpose, x.shape
        ctx.save_for_backward(choices, *weight.tensors)
        return ops.grouped_linear(x, weight, bias, choices, transpose)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (choices, *tensors), (format, shape, transpose, x_shape) = ctx.saved_tensors, ctx.product
        weight = PackedWeight(format, shape, grad.dtype, tuple(tensors))
        by_choice = grouped_linear(grad, weight, None, choices, not transpose)
        return by_choice.sum_to_size(x_shape), None, None, None, None
