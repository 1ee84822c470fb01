"""What layers with a quantized `weight` share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nybble.nn.quantized_parameter import QuantizedParameter


class QuantizedLayer(torch.nn.Module):
    """Lets the weight decide how it moves and is cast; PyTorch would treat codes as numbers."""

    weight: Any

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizedParameter):
            return super()._apply(fn, recurse)
        with torch.no_grad():
            moved = fn(weight)
        if weight._is_quantized() and moved.dtype != weight.dtype:
            moved = weight.to(moved.device)
        elif not isinstance(moved, QuantizedParameter):
            moved = weight.with_data(moved)
        if weight.grad is not None:
            moved.grad, weight.grad = fn(weight.grad), None if moved is not weight else weight.grad
        self._replace_weight(moved)
        with self._weight_hidden():
            return super()._apply(fn, recurse)

    def _replace_weight(self, new: QuantizedParameter) -> None:
        """Keep the parameter's identity where that is possible, as others may refer to it."""
        old = self.weight
        if type(old) is type(new) and torch._has_compatible_shallow_copy_type(old, new):
            old.requires_grad = new.requires_grad
            old.data, old.grad = new, new.grad
        else:
            self.weight = new

    @contextlib.contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = weight


def probe(fn: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Show the dtype and device that `Module._apply(fn)` would give a float tensor."""
    return fn(torch.empty(0, dtype=dtype, device=device))
