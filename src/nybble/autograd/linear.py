"""The differentiable product with a `PackedWeight` of any format."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.gradients import bias_gradient, weight_gradient
from nybble.formats.weight import PackedWeight
from nybble.functional.paging import announce_batch, batch_watchers
from nybble.internals.pytorch import is_transformed, may_autocast


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    transpose: bool = True,
    floats: Tensor | None = None,
    autocasts: bool = True,
) -> Tensor:
    """Return `x @ W.T + bias`, or without `transpose` `x @ W + bias`.

    `floats`, if given, is the matrix that `weight` was quantized from. It gets the gradient of W.
    """
    if autocasts and may_autocast():
        x = autocast_input(x)
    is_eager = not is_compiling()
    if is_eager and is_transformed():
        return _TransformableProduct.apply(x, bias, floats, weight, transpose)
    if is_eager and batch_watchers:
        announce_batch(x)
    # An autograd.Function costs more than a small product, so it is used only if need be.
    if torch.is_grad_enabled():
        if floats is not None and floats.requires_grad:
            return _Product.apply(x, bias, floats, weight, transpose)
        if x.requires_grad or getattr(bias, "requires_grad", False):
            return _Product.apply(x, bias, None, weight, transpose)
    return (ops.linear.eagerly if is_eager else ops.linear)(x, weight, bias, transpose)


def save(
    ctx: Any, x: Tensor, bias: Tensor | None, floats: Any, weight: PackedWeight, transpose: bool
) -> None:
    """Keep what `gradients` needs: the packed weight, and the input only if W is trained."""
    bias_dtype = None if bias is None else bias.dtype
    # The values of `floats` are never read, so an optimizer may change them in the meantime.
    ctx.product = weight.format.exact(), weight.shape, transpose, bias_dtype, floats
    ctx.save_for_backward(None if floats is None else x, *weight.tensors)


def gradients(
    ctx: Any, grad: Tensor, needs_input: bool, needs_bias: bool, needs_floats: bool
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, the bias and the floats. They can be differentiated."""
    (x, *tensors), (format, shape, transpose, bias_dtype, floats) = ctx.saved_tensors, ctx.product
    grad_input = grad_floats = None
    if needs_input:
        weight = PackedWeight(format, shape, grad.dtype, tuple(tensors))
        grad_input = linear(grad, weight, None, not transpose, floats, False)
    if needs_floats:
        pair = (grad, x) if transpose else (x, grad)
        grad_floats = weight_gradient(*pair).to(floats.dtype)
    return grad_input, bias_gradient(grad, bias_dtype) if needs_bias else None, grad_floats


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, floats: Any, weight: Any, transpose: bool) -> Any:
        save(ctx, x, bias, floats, weight, transpose)
        return (ops.linear if is_compiling() else ops.linear.eagerly)(x, weight, bias, transpose)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, grad, *ctx.needs_input_grad[:3]), None, None


class _TransformableProduct(_Product):
    """For forward mode and `torch.func`. This form is slower to call, and cannot be compiled."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, bias: Any, floats: Any, weight: Any, transpose: bool) -> Any:  # type: ignore[override]
        return ops.linear(x, weight, bias, transpose)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, _, weight, _ = inputs
        save(ctx, *inputs)
        ctx.save_for_forward(x, *weight.tensors)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dbias: Any, dfloats: Any, *_: None) -> Tensor:
        (x, *tensors), (format, shape, transpose, _, floats) = ctx.saved_tensors, ctx.product
        weight = PackedWeight(format, shape, x.dtype, tuple(tensors))
        tangent = linear(dx, weight, dbias, transpose, floats, autocasts=False)
        if dfloats is None:
            return tangent
        return tangent + x @ (dfloats.T if transpose else dfloats).to(x.dtype)
