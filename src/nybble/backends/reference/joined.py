"""Products with several weights. Each weight's own product runs on the fastest backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.formats.weight import PackedWeight


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None, transpose: bool) -> Tensor:
    format, shape, _, tensors = weight
    flat = list(tensors), format.name, format.settings, shape
    return torch.ops.nybble.linear.default(x, *flat, bias, transpose)


@torch.no_grad()
def joined_linear(x: Tensor, weights: Sequence[PackedWeight], transpose: bool, out: Tensor) -> None:
    if transpose:
        torch.cat([linear(x, weight, None, True) for weight in weights], 1, out=out)
        return
    parts = zip(x.split([weight.shape[0] for weight in weights], 1), weights, strict=True)
    first, *others = (linear(part, weight, None, False) for part, weight in parts)
    out.copy_(sum(others, first))


@torch.no_grad()
def project(x: Tensor, weights: Sequence[PackedWeight], biases: Any, *rest: Any) -> None:
    (norm, eps, offset, activation, residual, factor, out), ops = rest, torch.ops.nybble
    if norm is not None:
        _, x = ops.add_and_norm.default(x, None, 1.0, None, norm, eps, offset)
    parts = [linear(x, *pair, True) for pair in zip(weights, biases, strict=True)]
    parts = parts if activation is None else [ops.gated.default(*parts, activation)]
    if residual is None and factor == 1:
        torch.cat(parts, -1, out=out)
    else:
        joined = torch.cat(parts, -1) if parts[1:] else parts[0]
        torch.add(x.new_zeros(()) if residual is None else residual, joined, alpha=factor, out=out)


KERNELS = (joined_linear, project)
