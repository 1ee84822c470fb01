"""The work between a transformer's products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _normed(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    x = x.detach().float()
    if weight is None:
        return x
    factors = weight.detach().float()
    return functional.rms_norm(x, x.shape[-1:], factors + offset if offset else factors, eps)


def add_and_norm(
    x: Tensor, own_weight: Tensor | None, factor: float, residual: Tensor | None, *rest: Any
) -> None:
    weight, eps, offset, total, normed = rest
    x = _normed(x, own_weight, eps, offset)
    total.copy_(x * factor if residual is None else residual.detach().add(x, alpha=factor))
    normed.copy_(_normed(total, weight, eps, offset))


def gated(gate: Tensor, up: Tensor | None, activation: str, out: Tensor) -> None:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    x = gate.detach().float()
    x = functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")
    torch.mul(x, up.detach(), out=out)


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    pairs = cosines.shape[-1]
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    turned = (first * cosines).addcmul_(second, sines, value=-1)
    return torch.cat([turned, (second * cosines).addcmul_(first, sines), rest], dim=-1)


def rotate_and_store(queries: Tensor, new_keys: Tensor, new_values: Tensor, *rest: Any) -> None:
    keys, values, scales, lengths, rotations, query_weight, key_weight, eps, offset, out = rest
    places = lengths[:, None] + torch.arange(queries.shape[1], device=queries.device)
    angles = rotations[places].split(1, dim=2)
    out.copy_(_rotated(_normed(queries, query_weight, eps, offset), *angles))
    rows = torch.arange(len(queries), device=queries.device)[:, None]
    turned = _rotated(_normed(new_keys, key_weight, eps, offset), *angles)
    for kind, (cache, new) in enumerate([(keys, turned), (values, new_values.detach())]):
        if scales is not None:
            steps = new.abs().amax(-1).float() / 127
            scales[rows, :, places, kind] = steps
            new = (new / steps[..., None]).nan_to_num_(0).round_()
        cache[rows, :, places] = new.to(cache)


def softmax_beside(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax of each row of `scores` that has its own one of `sinks` as a rival."""
    if sinks is None:
        return scores.softmax(-1)
    rivals = sinks.detach().reshape(*scores.shape[:-1], 1)
    return torch.cat([scores, rivals], -1).softmax(-1)[..., :-1]


def attend(queries: Tensor, keys: Tensor, values: Tensor, scales: Any, *rest: Any) -> None:
    lengths, scale, window, softcap, sinks, out = rest
    # The heads that share a key become the queries of one sequence.
    groups = queries.detach().view(*keys.shape[:2], -1, keys.shape[-1]).float()
    with torch.autocast(queries.device.type, enabled=False):
        for row, length in enumerate(lengths.tolist()):
            seen = row, slice(None), slice(max(length + 1 - window, 0) if window else 0, length + 1)
            key, value = keys[seen].float(), values[seen].float()
            if scales is not None:
                key, value = key * scales[seen][..., :1], value * scales[seen][..., 1:]
            scores = groups[row] @ key.mT * scale
            scores = (scores / softcap).tanh_() * softcap if softcap else scores
            out[row].view_as(groups[row]).copy_(softmax_beside(scores, sinks) @ value)


def store_and_attend(heads: Tensor, keys: Tensor, *rest: Any) -> None:
    (*cache, lengths), turning, (*attending, out) = (keys, *rest[:3]), rest[3:8], rest[8:]
    new = heads.detach().split([out.shape[2], keys.shape[1], keys.shape[1]], 2)
    queries = torch.ops.nybble.rotate_and_store.default(*new, *cache, lengths, *turning)
    out.copy_(torch.ops.nybble.attend.default(queries, *cache, lengths, *attending))


KERNELS = (add_and_norm, gated, rotate_and_store, attend, store_and_attend)
