"""Linear layers that share an input, with their adapters: the products and their gradients.

For each layer, `out = x @ W.T + bias + sum of scale * (dropout(x) @ A.T) @ B.T`. The layers count
as one, whose outputs lie side by side, and so do all their adapters: few large products take the
host less time than many small ones. `low` is the input of B. Nothing here is recorded by autograd,
and all tensors are matrices in one working dtype.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.ops.joined import can_join
from nybble.training import eight_bit
from nybble.training.reading import Linear

# The joined A and B, and each adapter's dropout mask or None. It is flat, so it can be saved.
Factors = Sequence[Any]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Autocast leaves this form alone, wherever the backward pass is called from."""
    return a.new_empty(a.shape[0], b.shape[1]).addmm_(a, b, beta=0)


class Products:
    def __init__(self, linears: Sequence[Linear], like: Tensor) -> None:
        self.linears, self._autocast = list(linears), autocast_dtype(like)
        self.dtype = self._autocast or like.dtype
        self.sizes = [item.weight.shape[0] for item in linears]
        firsts = [*itertools.accumulate(self.sizes, initial=0)]
        self._adapters = [adapter for item in linears for adapter in item.adapters]
        self._starts = tuple(firsts[at] for at, item in enumerate(linears) for _ in item.adapters)
        self._downs, self._ups, self._scales, drops = (
            zip(*self._adapters, strict=True) if self._adapters else [()] * 4
        )
        self._ranks, self._drops = tuple(down.shape[0] for down in self._downs), any(drops)
        self._own: list[Any] = [
            (slice(firsts[at], firsts[at + 1]), tensor)
            for at, item in enumerate(linears)
            for tensor in item[:2]
            if getattr(tensor, "requires_grad", False)
        ]
        self._are_alike = can_join([item.weight for item in linears]) and (
            len({(item.compute_dtype, item.eight_bit) for item in linears}) == 1
        )
        self.factor_count = 2 + self._drops * len(self._adapters)
        # In the order of `parameter_gradients`.
        self.parameters: list[Any] = [*self._downs, *self._ups, *(item for _, item in self._own)]

    def factors(self, rows: int) -> Factors:
        """Join the adapters, and draw the masks for one call."""
        if not self._adapters:
            return None, None
        places = self._starts, self._scales, sum(self.sizes)
        down, up = ops.join_adapters(self._downs, self._ups, *places, self.dtype)
        masks = (
            down.new_empty(rows, down.shape[1], dtype=torch.bool).bernoulli_(1 - item.dropout)
            if item.dropout
            else None
            for item in (self._adapters if self._drops else ())
        )
        return down, up, *masks

    def of_rows(self, factors: Factors, rows: slice | Tensor) -> Factors:
        return *factors[:2], *(None if mask is None else mask[rows] for mask in factors[2:])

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

    def _by_weights(self, x: Tensor, transpose: bool) -> Tensor:
        if self._are_alike or len(self.linears) == 1:
            return self._by_alike(x, self.linears, transpose)
        if transpose:
            return torch.cat([self._by_alike(x, [item], True) for item in self.linears], 1)
        parts = zip(x.split_with_sizes(self.sizes, 1), self.linears, strict=True)
        first, *others = (self._by_alike(part, [item], False) for part, item in parts)
        return sum(others, first)

    def _by_alike(self, x: Tensor, linears: Sequence[Linear], transpose: bool) -> Tensor:
        first, weights = linears[0], tuple[Any, ...](item.weight for item in linears)
        if not isinstance(first.weight, PackedWeight):
            return _product(x, (first.weight.T if transpose else first.weight).to(x.dtype))
        if self._autocast is None and first.compute_dtype not in (None, x.dtype):
            x = x.to(first.compute_dtype)
        if not transpose and (exact := first.weight.format.exact()) is not first.weight.format:
            weights = tuple(PackedWeight(exact, *weight[1:]) for weight in weights)
        if first.eight_bit and x.shape[0] >= eight_bit.MIN_ROWS:
            out = eight_bit.product(x, weights, transpose, first.eight_bit)
        elif weights[1:]:
            out = ops.joined_linear(x, weights, transpose)
        else:
            out = ops.linear.eagerly(x, weights[0], None, transpose)
        return out if out.dtype is self.dtype else out.to(self.dtype)

    def _dropped(self, factors: Factors, low: Tensor) -> Any:
        """Yield each adapter's mask, its A, and its columns of `low`."""
        parts = factors[0].split_with_sizes(self._ranks), low.split_with_sizes(self._ranks, 1)
        return zip(factors[2:], *parts, strict=True)

    def low(self, x: Tensor, factors: Factors) -> Any:
        if not self._drops:
            return _product(x, factors[0].T) if self._adapters else None
        low = x.new_empty(x.shape[0], sum(self._ranks))
        for mask, down, part in self._dropped(factors, low):
            part.addmm_(x if mask is None else x * mask, down.T, beta=0)
        return low

    def forward(self, x: Tensor, factors: Factors) -> tuple[Tensor, Any]:
        """Return the outputs, and `low`."""
        out, biases = self._by_weights(x, True), [item.bias for item in self.linears]
        if any(bias is not None for bias in biases):
            pairs = zip(biases, self.sizes, strict=True)
            out += torch.cat([out.new_zeros(size) if own is None else own for own, size in pairs])
        if (low := self.low(x, factors)) is not None:
            out.addmm_(low, factors[1].T)
        return out, low

    def low_gradient(self, grad: Tensor, factors: Factors) -> Any:
        return _product(grad, factors[1]) if self._adapters else None

    def input_gradient(self, grad: Tensor, factors: Factors, grad_low: Any) -> Tensor:
        total = self._by_weights(grad, False)
        if self._drops:
            for mask, down, part in self._dropped(factors, grad_low):
                own = _product(part, down)
                total += own if mask is None else own.mul_(mask)
        elif self._adapters:
            total.addmm_(grad_low, factors[0])
        return total

    def parameter_gradients(
        self, x: Tensor, low: Any, grad: Tensor, factors: Factors, grad_low: Any
    ) -> list[Tensor]:
        """Autograd casts those that are not in their parameter's dtype."""
        found: list[Tensor] = []
        if self._adapters:
            if self._drops:
                dropped = self._dropped(factors, grad_low)
                down = torch.cat(
                    [_product(part.T, x if mask is None else x * mask) for mask, _, part in dropped]
                )
            else:
                down = _product(grad_low.T, x)
            heights, dtypes = zip(*((up.shape[0], up.dtype) for up in self._ups), strict=True)
            dtype = dtypes[0] if len(set(dtypes)) == 1 else torch.float32
            places = self._ranks, heights, self._starts, self._scales
            found += ops.split_adapters(down, _product(grad.T, low), *places, dtype)
        for columns, tensor in self._own:
            part = grad[:, columns]
            found.append(_product(part.T, x) if tensor.dim() == 2 else part.sum(0))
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
