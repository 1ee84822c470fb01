"""Products with several weights. Each weight's own product runs on the fastest backend."""

import itertools
from collections.abc import Iterator, Sequence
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


def _blocks(up: Tensor, own: Sequence[Tensor], starts: Sequence[int]) -> Iterator[Tensor]:
    """Yield each adapter's part of the joined B."""
    firsts = itertools.accumulate((item.shape[1] for item in own), initial=0)
    for item, start, first in zip(own, starts, firsts, strict=False):
        yield up[start : start + item.shape[0], first : first + item.shape[1]]


@torch.no_grad()
def join_adapters(downs: Any, ups: Any, starts: Any, scales: Any, *rest: Any) -> None:
    *_, down, up = rest
    down.copy_(torch.cat(downs) if downs[1:] else downs[0])
    for block, own, scale in zip(_blocks(up.zero_(), ups, starts), ups, scales, strict=True):
        torch.mul(own, scale, out=block)


@torch.no_grad()
def split_adapters(down: Tensor, up: Tensor, ranks: Any, _: Any, *rest: Any) -> None:
    starts, scales, dtype, *outs = rest
    downs, ups = outs[: len(ranks)], outs[len(ranks) :]
    for out, part in zip(downs, down.split(ranks), strict=True):
        out.copy_(part)
    for out, block, scale in zip(ups, _blocks(up, ups, starts), scales, strict=True):
        torch.mul(block.to(dtype), scale, out=out)


KERNELS = (joined_linear, project, join_adapters, split_adapters)
