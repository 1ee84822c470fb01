"""The pieces of a block as autograd functions.

They save their inputs, and never a norm's result, a gate's or a dequantized weight. Those are cheap
to compute again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nybble import ops
from nybble.training.products import Masks, Products, Sums, of_rows, row_chunks
from nybble.training.reading import Linear, Mlp, Norm

# Values of the gate in a chunk of a checkpointed MLP. Each chunk dequantizes the weights anew.
MLP_CHUNK = 1 << 26


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        ctx.norm, x = norm, x.contiguous()
        ctx.save_for_backward(x)
        return ops.rms_norm(x, *norm, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        return ops.rms_norm_backward(x, *ctx.norm, grad.contiguous())[0], None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, key_heads: int, *angles: Tensor) -> Any:
        ctx.angles = angles  # all blocks share them, so they are not worth offloading
        return ops.rotate(heads.contiguous(), key_heads, *angles)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return ops.rotate_backward(*map(Tensor.contiguous, grads), *ctx.angles), None, None, None


normalize, rotate = _Normalize.apply, _Rotate.apply


class Projection(NamedTuple):
    """A norm or none, and the layers that read its result."""

    norm: Norm | None
    products: Products

    def forward(self, x: Tensor, masks: Masks) -> tuple[Tensor, Any]:
        return self.products.forward(self._input(x), masks)

    def _input(self, x: Tensor) -> Tensor:
        dtype = self.products.dtype
        return x.to(dtype) if self.norm is None else ops.rms_norm(x, *self.norm, dtype)

    def backward(
        self, x: Tensor, low: Any, grad: Tensor, masks: Masks, needs_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        products = self.products
        grad_x, grad_low = products.backward(grad, masks, needs_input)
        if needs_input and self.norm is not None:
            grad_x, x = ops.rms_norm_backward(x, *self.norm, grad_x)
        elif products.parameters:
            x = self._input(x)
        return grad_x, products.parameter_gradients(x, low, grad, masks, grad_low)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *parameters: Tensor) -> Any:
        masks = projection.products.masks(x.shape[0])
        x = x.contiguous() if projection.norm else x.to(projection.products.dtype).contiguous()
        out, low = projection.forward(x, masks)
        ctx.projection = projection
        # The parameters are saved so that autograd notices if they change.
        ctx.save_for_backward(
            x if parameters or projection.norm else None, low, *masks, *parameters
        )
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, low, *rest), dense = ctx.saved_tensors, grad.contiguous()
        masks = tuple(rest[: ctx.projection.products.mask_count])
        grad_x, others = ctx.projection.backward(x, low, dense, masks, ctx.needs_input_grad[0])
        return grad_x, None, *others


def project(x: Tensor, norm: Norm | None, linears: Sequence[Linear]) -> Tensor:
    """Return what the layers make of the norm of the matrix `x`, side by side."""
    products = Products(linears, x)
    return _Project.apply(x, Projection(norm, products), *products.parameters)


class _FeedForward(NamedTuple):
    first: Projection
    second: Products
    activation: str
    chunks: list[slice] | None  # if given, the backward pass computes gate and up again
    skips: bool

    def forward(self, x: Tensor, first: Masks, second: Masks) -> tuple[Tensor, list[Any]]:
        """Return the result, and what `backward` can use."""
        both, low = self.first.forward(x, first)
        out, second_low = self.second.forward(ops.gated(both, None, self.activation), second)
        return out, [both, low, second_low]

    def backward(
        self, x: Tensor, first: Masks, second: Masks, grad: Tensor, kept: Any, needs_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        both, low = kept[:2] if kept else self.first.forward(x, first)
        pull, grad_low = self.second.backward(grad, second)
        grad_both, gated = ops.gated_backward(both, self.activation, pull)
        second_low = kept[2] if kept else self.second.low(gated, second)
        later = self.second.parameter_gradients(gated, second_low, grad, second, grad_low)
        del both, pull, gated  # the largest tensors of a block
        grad_x, earlier = self.first.backward(x, low, grad_both, first, needs_input)
        return grad_x, earlier + later

    def of_rows(self, rows: slice, x: Tensor, first: Masks, second: Masks) -> Any:
        return x[rows], of_rows(first, rows), of_rows(second, rows)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mlp: _FeedForward, *parameters: Tensor) -> Tensor:
        x, kept = x.contiguous(), list[Any]()
        first, second = mlp.first.products.masks(len(x)), mlp.second.masks(len(x))
        if mlp.chunks is None:
            out, kept = mlp.forward(x, first, second)
        elif mlp.skips:
            out = torch.empty_like(x, dtype=mlp.second.dtype)
        else:
            outs = [mlp.forward(*mlp.of_rows(rows, x, first, second))[0] for rows in mlp.chunks]
            out = torch.cat(outs) if outs[1:] else outs[0]
        ctx.mlp = mlp
        ctx.save_for_backward(x, *first, *second, *kept, *parameters)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        mlp, (x, *saved), grad = ctx.mlp, ctx.saved_tensors, grad.contiguous()
        middle, needs_input = mlp.first.products.mask_count, ctx.needs_input_grad[0]
        end = middle + mlp.second.mask_count
        operands = x, tuple(saved[:middle]), tuple(saved[middle:end])
        if mlp.chunks is None:
            grad_x, others = mlp.backward(*operands, grad, saved[end : end + 3], needs_input)
            return grad_x, None, *others
        sums = Sums(x, len(mlp.chunks))
        for rows in mlp.chunks:
            part = mlp.of_rows(rows, *operands)
            sums.add(rows, *mlp.backward(*part, grad[rows], None, needs_input))
        return sums.input, None, *sums.parameters


def feed_forward(
    x: Tensor, norm: Norm | None, mlp: Mlp, keeps: bool = True, skips: bool = False
) -> Tensor:
    """Return the gated MLP of the norm of the matrix `x`.

    Unless it `keeps` gate and up, it works on a few rows at a time, and computes them again for
    the gradients. Then it `skips` its forward pass for one who wants only those.
    """
    first, second = Products(mlp.inputs, x), Products([mlp.output], x)
    chunks = None if keeps else row_chunks(len(x), MLP_CHUNK // mlp.output.weight.shape[1])
    whole = _FeedForward(Projection(norm, first), second, mlp.activation, chunks, skips)
    return _Mlp.apply(x, whole, *first.parameters, *second.parameters)
