"""SwitchBack (Wortsman et al., 2023): int8 for the output and the input's gradient.

The weight's gradient sums over the whole batch, where int8 loses the most, and so "switches back"
to floating point.
"""

from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.gradients import bias_gradient, weight_gradient
from nybble.autograd.linear import linear
from nybble.formats.weights.int8 import Int8, with_scales
from nybble.functional.int8 import dequantize_rows


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, by_rows: bool) -> Tensor:
    values = weight.detach()
    if by_rows or not values.numel():
        codes, scales, _ = ops.int8_quantize_rows(values, 0.0)
    else:
        largest = values.abs().amax().float()
        codes = (values.float() / largest * 127).nan_to_num_(0).round_().to(torch.int8)
        scales = largest.expand(len(values))
    packed = with_scales(codes, scales, Int8())
    return linear(x, packed, bias, floats=weight, autocasts=False)


class _FromRoundedInput(torch.autograd.Function):
    """An input that was kept in int8 has left the graph, so a derivative would miss its share."""

    @staticmethod
    def forward(ctx: Any, grad_weight: Tensor, weight: Tensor) -> Tensor:
        return grad_weight.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("differentiating a weight's gradient needs mem_efficient=False")


class SwitchBack(torch.autograd.Function):
    """`x @ weight.T + bias`, with one scale for each vector of the weight or one for all of it.

    With `keeps_int8` the input is saved for the backward pass in int8.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, by_rows: bool, keeps_int8: bool
    ) -> Tensor:
        ctx.by_rows, ctx.bias_dtype = by_rows, None if bias is None else bias.dtype
        saved = ops.int8_quantize_rows(x, 0.0)[:2] if keeps_int8 else (x, None)
        ctx.save_for_backward(weight, *saved)
        return _multiply(x, weight, bias, by_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, x, x_scales), needed = ctx.saved_tensors, ctx.needs_input_grad
        grad_weight = None
        if needed[1]:
            x = x if x_scales is None else dequantize_rows(x, x_scales, grad.dtype)
            grad_weight = weight_gradient(grad, x).to(weight.dtype)
            if x_scales is not None and needed[0] and torch.is_grad_enabled():
                grad_weight = _FromRoundedInput.apply(grad_weight, weight)
        grad_input = _multiply(grad, weight.T, None, ctx.by_rows) if needed[0] else None
        grad_bias = bias_gradient(grad, ctx.bias_dtype) if needed[2] else None
        return grad_input, grad_weight, grad_bias, None, None
