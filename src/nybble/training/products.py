"""Linear layers that share an input, with their adapters: the products and their gradients.

For each layer, `out = x @ W.T + bias + sum of scale * (dropout(x) @ A.T) @ B.T`. All the A are
stacked, so one product gives `low`, the inputs of all the B side by side. Nothing here is recorded
by autograd, and all tensors are matrices in one working dtype.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.training import eight_bit
from nybble.training.reading import Linear

# The stacked A, each B, and each adapter's dropout mask or None. It is flat, so it can be saved.
Factors = Sequence[Any]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _product(a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """Autocast leaves this form alone, wherever the backward pass is called from."""
    return a.new_empty(a.shape[0], b.shape[1]).addmm_(a, b, beta=0, alpha=scale)


class Products:
    def __init__(self, linears: Sequence[Linear], like: Tensor) -> None:
        self.linears, self._autocast = list(linears), autocast_dtype(like)
        self.dtype = self._autocast or like.dtype
        self._adapters = [
            (index, adapter) for index, item in enumerate(linears) for adapter in item.adapters
        ]
        self._ranks = [adapter.down.shape[0] for _, adapter in self._adapters]
        self._drops = any(adapter.dropout for _, adapter in self._adapters)
        self._own: list[Any] = [
            (index, tensor)
            for index, item in enumerate(linears)
            for tensor in (item.weight, item.bias)
            if getattr(tensor, "requires_grad", False)
        ]
        self.factor_count = 1 + 2 * len(self._adapters)
        # In the order of `parameter_gradients`.
        self.parameters: list[Any] = [
            *itertools.chain.from_iterable(adapter[:2] for _, adapter in self._adapters),
            *(tensor for _, tensor in self._own),
        ]

    def factors(self, rows: int) -> Factors:
        """Cast the adapters, and draw the masks for one call."""
        adapters = [adapter for _, adapter in self._adapters]
        if not adapters:
            return (None,)
        down = torch.cat([item.down for item in adapters]) if adapters[1:] else adapters[0].down
        masks = [
            down.new_empty(rows, down.shape[1], dtype=torch.bool).bernoulli_(1 - item.dropout)
            if item.dropout
            else None
            for item in adapters
        ]
        return down.to(self.dtype), *(item.up.to(self.dtype) for item in adapters), *masks

    def of_rows(self, factors: Factors, rows: slice | Tensor) -> Factors:
        first = 1 + len(self._adapters)
        return *factors[:first], *(None if mask is None else mask[rows] for mask in factors[first:])

    def with_cast_weights(self) -> "Products":
        """For one who calls many times, and can spare the memory."""
        twin = copy.copy(self)
        twin.linears = [
            item._replace(weight=item.weight.to(self.dtype))
            if isinstance(item.weight, Tensor)
            else item
            for item in self.linears
        ]
        return twin

    def _base(self, x: Tensor, linear: Linear, transpose: bool) -> Tensor:
        weight, bias = linear.weight, linear.bias if transpose else None
        if not isinstance(weight, PackedWeight):
            out = _product(x, (weight.T if transpose else weight).to(x.dtype))
            return out if bias is None else out.add_(bias)
        if self._autocast is None and linear.compute_dtype not in (None, x.dtype):
            x = x.to(linear.compute_dtype)
        if linear.eight_bit and x.shape[0] >= eight_bit.MIN_ROWS:
            out = eight_bit.product(x, weight, bias, transpose, linear.eight_bit)
        else:
            weight = weight if transpose else PackedWeight(weight.format.exact(), *weight[1:])
            out = ops.linear.eagerly(x, weight, bias, transpose)
        return out if out.dtype is self.dtype else out.to(self.dtype)

    def _columns(self, low: Tensor) -> Sequence[Tensor]:
        return low.split_with_sizes(self._ranks, 1) if len(self._ranks) > 1 else (low,)

    def _dropped(self, factors: Factors, low: Tensor) -> Any:
        """Yield each adapter's mask, its A, and its columns of `low`."""
        masks, downs = factors[-len(self._ranks) :], factors[0].split_with_sizes(self._ranks)
        return zip(masks, downs, self._columns(low), strict=True)

    def low(self, x: Tensor, factors: Factors) -> Any:
        if not self._drops:
            return _product(x, factors[0].T) if self._adapters else None
        low = x.new_empty(x.shape[0], sum(self._ranks))
        for mask, down, part in self._dropped(factors, low):
            part.addmm_(x if mask is None else x * mask, down.T, beta=0)
        return low

    def forward(self, x: Tensor, factors: Factors) -> tuple[list[Tensor], Any]:
        """Return each layer's output, and `low`."""
        outs = [self._base(x, linear, True) for linear in self.linears]
        if (low := self.low(x, factors)) is not None:
            parts = zip(self._adapters, factors[1:], self._columns(low), strict=False)
            for (index, adapter), up, part in parts:
                outs[index].addmm_(part, up.T, alpha=adapter.scale)
        return outs, low

    def low_gradient(self, grads: Sequence[Tensor], factors: Factors) -> Any:
        if not self._adapters:
            return None
        grad_low = grads[0].new_empty(grads[0].shape[0], sum(self._ranks))
        parts = zip(self._adapters, factors[1:], self._columns(grad_low), strict=False)
        for (index, adapter), up, part in parts:
            part.addmm_(grads[index], up, beta=0, alpha=adapter.scale)
        return grad_low

    def input_gradient(self, grads: Sequence[Tensor], factors: Factors, grad_low: Any) -> Tensor:
        total = self._base(grads[0], self.linears[0], False)
        for grad, linear in zip(grads[1:], self.linears[1:], strict=True):
            total += self._base(grad, linear, False)
        if self._drops:
            for mask, down, part in self._dropped(factors, grad_low):
                own = _product(part, down)
                total += own if mask is None else own.mul_(mask)
        elif self._adapters:
            total.addmm_(grad_low, factors[0])
        return total

    def parameter_gradients(
        self, x: Tensor, low: Any, grads: Sequence[Tensor], factors: Factors, grad_low: Any
    ) -> list[Tensor]:
        """They are in the working dtype, and autograd casts them."""
        found: list[Tensor] = []
        if self._adapters:
            if self._drops:
                downs: Sequence[Tensor] = [
                    _product(part.T, x if mask is None else x * mask)
                    for mask, _, part in self._dropped(factors, grad_low)
                ]
            else:
                downs = _product(grad_low.T, x).split_with_sizes(self._ranks)
            parts = zip(self._adapters, downs, self._columns(low), strict=True)
            for (index, adapter), down, part in parts:
                found += down, _product(grads[index].T, part, adapter.scale)
        for index, tensor in self._own:
            found.append(_product(grads[index].T, x) if tensor.dim() == 2 else grads[index].sum(0))
        return found


def row_chunks(rows: int, most: int) -> list[slice]:
    """Cut `rows` into as few equal parts as keep each within `most`."""
    size = -(-rows // -(-rows // max(most, 1)))
    return [slice(start, start + size) for start in range(0, rows, size)]


class Sums:
    """Joins the gradients of chunks: those of the input end to end, and the others by adding."""

    def __init__(self, like: Tensor, count: int) -> None:
        self._like, self._is_whole = like, count == 1
        self.input: Any = None
        self.parameters: list[Tensor] = []

    def add(self, rows: slice, grad_x: Tensor | None, grads: list[Tensor]) -> None:
        if self._is_whole:
            self.input, self.parameters = grad_x, grads
            return
        if rows.start == 0:
            self.input = None if grad_x is None else grad_x.new_empty(self._like.shape)
            self.parameters = [grad.float() for grad in grads]
        else:
            for total, grad in zip(self.parameters, grads, strict=True):
                total += grad
        if grad_x is not None:
            self.input[rows] = grad_x
