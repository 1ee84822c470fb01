"""The linear layers of a decoder's block, and the residual stream that they read and add to.

For one token a row, each launch costs as much as a small layer does. So a norm, the layers, the
activation and the residual go into one op wherever the layers allow that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.nn import QuantizedLinear
from nybble.ops.joined import can_join

Norming = tuple[float, float]  # a norm's eps, and what it adds to its weight


class Layers:
    """Linear layers that read the same input. With an `activation` they are a gate and its up."""

    def __init__(self, owner: Any, names: Sequence[str], activation: str | None = None) -> None:
        self._layers, self._activation = [getattr(owner, name) for name in names], activation

    def apart(self, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self._layers]

    def __call__(self, x: Tensor) -> Tensor:
        """Return the layers' results side by side, or else what the gate makes of them."""
        first, *others = self.apart(x)
        if self._activation is not None:
            return ops.gated(first, others[0] if others else None, self._activation)
        return torch.cat([first, *others], -1) if others else first

    def fused(
        self,
        x: Tensor,
        norm: Tensor | None = None,
        norming: Norming = (0.0, 0.0),
        residual: Tensor | None = None,
        factor: float = 1.0,
    ) -> Tensor | None:
        """Return what `ops.project` makes of these, or None if the layers must be called."""
        are_plain = all(
            type(layer).forward is QuantizedLinear.forward
            and layer.compute_dtype in (None, x.dtype)
            for layer in self._layers
        )
        if x.shape[1] > 1 or not are_plain:
            return None
        weights, biases = zip(*((y.packed_weight(), y.bias) for y in self._layers), strict=True)
        if not can_join(weights):
            return None
        gate = self._activation if weights[1:] else None
        out = ops.project(x, weights, biases, norm, *norming, gate, residual, factor)
        return out if gate == self._activation else ops.gated(out, None, self._activation)


class Stream:
    """The sum of what the blocks have added. A term may wait for the next norm to add it."""

    def __init__(self, embeddings: Tensor, factor: float, norming: Norming) -> None:
        self._total: Any = None
        self._waiting: tuple[Tensor, Tensor | None, float] | None = embeddings, None, factor
        self._norming = norming

    def normed(self, norm: Tensor) -> Tensor:
        terms = (*self._waiting, self._total) if self._waiting else (self._total, None, 1.0, None)
        (self._total, x), self._waiting = ops.add_and_norm(*terms, norm, *self._norming), None
        return x

    def read(self, norm: Tensor, layers: Layers) -> Tensor:
        """Return what `layers` make of the stream's norm."""
        if (
            not self._waiting
            and (out := layers.fused(self._total, norm, self._norming)) is not None
        ):
            return out
        out = layers.fused(x := self.normed(norm))
        return layers(x) if out is None else out

    def add(self, x: Tensor, layers: Layers | None, own_norm: Tensor | None, factor: float) -> None:
        """Add `factor` times `x`, which first goes through `layers` and its own norm."""
        total = None
        if layers is not None and own_norm is None:
            total = layers.fused(x, residual=self._total, factor=factor)
        if total is None:
            self._waiting = x if layers is None else layers(x), own_norm, factor
        else:
            self._total = total


def mixed(mixture: Any, router: Any, x: Tensor) -> Tensor:
    """Return what a mixture of experts makes of `x`. The experts' own call has their adapters."""
    is_plain = type(router).__module__ == type(mixture).__module__ and hasattr(router, "top_k")
    if x.shape[1] > 1 or not is_plain:
        return out[0] if isinstance(out := mixture(x), tuple) else out
    choosing = router.top_k, bool(getattr(router, "norm_topk_prob", True))
    routing = ops.route(x[:, 0], router.weight, getattr(router, "bias", None), *choosing)
    return mixture.experts(x[:, 0], *routing).view(x.shape)
