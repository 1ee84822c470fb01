"""LoRA adapters. Those without masks share the products that read or write the input."""

from typing import Any

import torch
from torch import Tensor


def _sharing(downs: tuple[Tensor, ...], masks: Any, low: Tensor) -> list[Any]:
    """Return, for each set of adapters that share a product, its A, its mask and its `low`."""
    if all(mask is None for mask in masks):
        return [((torch.cat(downs) if downs[1:] else downs[0]).to(low.dtype), None, low)]
    narrow = [down.to(low.dtype) for down in downs]
    return list(zip(narrow, masks, low.split([*map(len, downs)], 1), strict=True))


def _own_columns(wide: Tensor, low: Tensor, ups: Any, starts: Any) -> list[tuple[Tensor, Tensor]]:
    outputs = [wide[:, start : start + len(up)] for start, up in zip(starts, ups, strict=True)]
    return list(zip(outputs, low.split([up.shape[1] for up in ups], 1), strict=True))


@torch.no_grad()
def add_adapters(
    x: Tensor, out: Tensor | None, downs: Any, ups: Any, masks: Any, *rest: Any
) -> None:
    """Autocast leaves products in place alone, wherever the backward pass is called from."""
    starts, scales, backward, low = rest
    scaled = (torch.mul(up, scale).to(x.dtype) for up, scale in zip(ups, scales, strict=True))
    if backward:
        for up, (grad, part) in zip(scaled, _own_columns(x, low, ups, starts), strict=True):
            part.addmm_(grad, up, beta=0)
    for down, mask, part in _sharing(downs, masks, low):
        if not backward:
            part.addmm_(x if mask is None else x * mask, down.T, beta=0)
        elif out is not None and mask is None:
            out.addmm_(part, down)
        elif out is not None:
            out.addcmul_(torch.empty_like(out).addmm_(part, down, beta=0), mask)
    if out is not None and not backward:
        for up, (own, part) in zip(scaled, _own_columns(out, low, ups, starts), strict=True):
            own.addmm_(part, up.T)


@torch.no_grad()
def adapter_gradients(x: Tensor, low: Tensor, grad: Tensor, grad_low: Tensor, *rest: Any) -> None:
    downs, ups, masks, starts, scales, *outs = rest
    of_downs: list[Tensor] = []
    for down, mask, part in _sharing(downs, masks, grad_low):
        of_downs.append(
            torch.empty_like(down).addmm_(part.T, x if mask is None else x * mask, beta=0)
        )
    for out, own in zip(outs, torch.cat(of_downs).split([*map(len, downs)]), strict=False):
        out.copy_(own)
    pairs = _own_columns(grad, low, ups, starts)
    for out, scale, (own, part) in zip(outs[len(downs) :], scales, pairs, strict=True):
        out.copy_(x.new_empty(out.shape).addmm_(own.T, part, beta=0)).mul_(scale)


KERNELS = (add_adapters, adapter_gradients)
