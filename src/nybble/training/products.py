"""Linear layers that share an input, with their adapters: the products and their gradients.

For each layer, `out = x @ W.T + bias + sum of scale * (dropout(x) @ A.T) @ B.T`. The layers count
as one, whose outputs lie side by side, and so do all their adapters: few large calls take the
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
from nybble.functional.paging import announce_batch, batch_watchers
from nybble.internals.pytorch import may_autocast
from nybble.ops.joined import can_join
from nybble.training import eight_bit
from nybble.training.reading import Linear

Masks = tuple[Any, ...]  # of each adapter's dropout, or None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Autocast leaves the slower form alone, wherever the backward pass is called from."""
    return a.new_empty(a.shape[0], b.shape[1]).addmm_(a, b, beta=0) if may_autocast() else a.mm(b)


class Products:
    def __init__(self, linears: Sequence[Linear], like: Tensor) -> None:
        if batch_watchers:
            announce_batch(like)
        self.linears, self._autocast = list(linears), autocast_dtype(like)
        self.dtype = self._autocast or like.dtype
        self.sizes = [item.weight.shape[0] for item in linears]
        firsts = [*itertools.accumulate(self.sizes, initial=0)]
        self._adapters = [adapter for item in linears for adapter in item.adapters]
        self._starts = tuple(firsts[at] for at, item in enumerate(linears) for _ in item.adapters)
        self._downs, self._ups, self._scales, self._dropouts = (
            zip(*self._adapters, strict=True) if self._adapters else [()] * 4
        )
        self._own: list[Any] = [
            (slice(firsts[at], firsts[at + 1]), tensor)
            for at, item in enumerate(linears)
            for tensor in item[:2]
            if getattr(tensor, "requires_grad", False)
        ]
        self._are_alike = can_join([item.weight for item in linears]) and (
            len({(item.compute_dtype, item.eight_bit) for item in linears}) == 1
        )
        self.mask_count = len(self._adapters)
        # In the order of `parameter_gradients`.
        self.parameters: list[Any] = [*self._downs, *self._ups, *(item for _, item in self._own)]

    def masks(self, rows: int) -> Masks:
        """Draw those of one call."""
        return tuple(
            down.new_empty(rows, down.shape[1], dtype=torch.bool).bernoulli_(1 - share)
            if share
            else None
            for down, share in zip(self._downs, self._dropouts, strict=True)
        )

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
        if first.eight_bit and eight_bit.pays(
            first.eight_bit, x, sum(item.shape[0] for item in weights), transpose
        ):
            out = eight_bit.product(x, weights, transpose, first.eight_bit)
        elif weights[1:]:
            out = ops.joined_linear(x, weights, transpose)
        else:
            out = ops.linear.eagerly(x, weights[0], None, transpose)
        return out if out.dtype is self.dtype else out.to(self.dtype)

    def _adapt(self, x: Tensor, out: Tensor | None, masks: Masks, backward: bool) -> Any:
        if not self._adapters:
            return None
        return ops.add_adapters(
            x, out, self._downs, self._ups, masks, self._starts, self._scales, backward
        )

    def low(self, x: Tensor, masks: Masks) -> Any:
        return self._adapt(x, None, masks, False)

    def forward(self, x: Tensor, masks: Masks) -> tuple[Tensor, Any]:
        """Return the outputs, and `low`."""
        out, biases = self._by_weights(x, True), [item.bias for item in self.linears]
        if any(bias is not None for bias in biases):
            pairs = zip(biases, self.sizes, strict=True)
            out += torch.cat([out.new_zeros(size) if own is None else own for own, size in pairs])
        return out, self._adapt(x, out, masks, False)

    def backward(self, grad: Tensor, masks: Masks, needs_input: bool = True) -> tuple[Any, Any]:
        """Return the gradients of the input and of `low`."""
        grad_x = self._by_weights(grad, False) if needs_input else None
        return grad_x, self._adapt(grad, grad_x, masks, True)

    def parameter_gradients(
        self, x: Tensor, low: Any, grad: Tensor, masks: Masks, grad_low: Any
    ) -> list[Tensor]:
        """Autograd casts those that are not in their parameter's dtype."""
        found: list[Tensor] = []
        if self._adapters:
            adapters = self._downs, self._ups, masks, self._starts, self._scales
            found += ops.adapter_gradients(x, low, grad, grad_low, *adapters)
        for columns, tensor in self._own:
            part = grad[:, columns]
            found.append(_product(part.T, x) if tensor.dim() == 2 else part.sum(0))
        return found


def of_rows(masks: Masks, rows: slice | Tensor) -> Masks:
    return tuple(None if mask is None else mask[rows] for mask in masks)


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
